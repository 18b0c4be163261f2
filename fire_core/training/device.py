"""The device, dtype and process group that a run trains on."""

import ctypes
import os
import platform
import shutil
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil
import torch
from torch import distributed
from torch.utils._triton import has_triton

from fire_core.errors import LookoutError
from fire_core.inference.openvino_backend import is_precision_supported
from fire_core.logs import log_message
from fire_core.training.gpu_probe import find_driver_fault, find_precision_fault, list_fast_dtypes
from fire_core.training.recipe import TrainerSettings

_CGROUP_LIMIT_FILES = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype
    rank: int = 0
    world_size: int = 1

    @property
    def is_gpu(self) -> bool:
        return self.device.type == "cuda"

    def autocast(self) -> torch.autocast:
        # The cast cache would keep tensors from outside a CUDA graph alive inside it.
        enabled = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if enabled else None, enabled, cache_enabled=False)

    def get_total_memory(self) -> int:
        """Return this process's memory limit in bytes. Free memory would make decisions unrepeatable."""
        if self.is_gpu:
            return torch.cuda.get_device_properties(self.device).total_memory
        limits = [psutil.virtual_memory().total]
        limits += [
            int(text) for file in _CGROUP_LIMIT_FILES if file.exists() and (text := file.read_text().strip()).isdigit()
        ]
        return min(limits) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))

    def can_compile(self) -> bool:
        """Return whether Triton, a GPU that it supports and a C toolchain are all present."""
        headers = Path(sysconfig.get_path("include"), "Python.h")
        return self.is_gpu and has_triton() and headers.exists() and any(map(shutil.which, ("gcc", "clang")))

    def __str__(self) -> str:
        name = torch.cuda.get_device_name(self.device) if self.is_gpu else "the CPU"
        processes = f", {self.world_size} processes" if self.world_size > 1 else ""
        return f"{name} in {str(self.dtype).removeprefix('torch.')}{processes}"


def find_gpu_fault() -> str | None:
    """Return why this machine's GPU cannot train, or None if it can or if there is none."""
    if fault := find_driver_fault():
        return f"torch cannot use the NVIDIA GPU ({fault}); update the driver, or install the torch build for it"
    if torch.cuda.is_available() and (fault := find_precision_fault(_get_local_gpu(), torch.float32)):
        return f"a test kernel failed on {_get_local_gpu()} ({fault}); check that it is free and that torch supports it"
    return None


def select_hardware(settings: TrainerSettings) -> Hardware:
    """Return the device and dtype to train with, and configure torch for them. A GPU is tried before it is used."""
    if _should_use_gpu(settings):
        device = _get_local_gpu()
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
        fastest_dtype = next(dtype for dtype in list_fast_dtypes(device) if not find_precision_fault(device, dtype))
    else:
        device = torch.device("cpu")
        fastest_dtype = torch.bfloat16 if is_precision_supported("bfloat16") else torch.float32
        _disable_heap_trimming()
    dtype = fastest_dtype if settings.precision == "auto" else getattr(torch, settings.precision)
    if device.type == "cuda" and (fault := find_precision_fault(device, dtype)):
        raise LookoutError(f"precision {settings.precision} fails on {device} ({fault}); set precision to auto")
    torch.backends.cudnn.allow_tf32 = dtype != torch.float32  # or convolutions would round as float16 does
    return Hardware(device, dtype)


def _should_use_gpu(settings: TrainerSettings) -> bool:
    if settings.device == "cpu":
        return False
    if fault := find_gpu_fault():
        # The other ranks would not fall back with this one.
        if settings.device == "cuda" or int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise LookoutError(f"{fault}. `--preset quick` trains on the CPU")
        _warn_once(f"Training on the CPU: {fault}")
        return False
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise LookoutError("device is cuda, but torch finds no GPU; restore it, or choose `--preset quick` for a CPU")
    return torch.cuda.is_available()


_warn_once = cache(log_message)


def _get_local_gpu() -> torch.device:
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))


@contextmanager
def claim_hardware(settings: TrainerSettings) -> Iterator[Hardware]:
    """Select the hardware and, under torchrun, join the process group."""
    hardware = select_hardware(settings)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield hardware
        return
    distributed.init_process_group("nccl" if hardware.is_gpu else "gloo")
    try:
        yield Hardware(hardware.device, hardware.dtype, distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()


def _disable_heap_trimming() -> None:
    """Stop glibc from returning large blocks to the kernel, which makes every step page-fault its activations."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        for option, value in ((trim_threshold, 2**31 - 1), (mmap_max, 0)):
            ctypes.CDLL(None).mallopt(option, value)
