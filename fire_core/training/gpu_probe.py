"""Trying the GPU's driver, kernels and precisions. Each `find_*_fault` returns a one-line cause, or None."""

import os
import re
import warnings
from functools import cache
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

PRECISION_TOLERANCES = {torch.bfloat16: 0.05, torch.float16: 0.02, torch.float32: 0.01}  # relative; fastest first

_GPU_FILE_PATTERNS = ("dev/nvidia[0-9]*", "usr/lib/wsl/lib/nvidia-smi")
# TU116 and TU117 report compute capability 7.5 but have no tensor cores, and cuDNN's float16 can return NaN on them.
_TURING_WITHOUT_TENSOR_CORES = re.compile(r"GTX 16\d\d|\bMX ?[45]50\b|\bT(400|500|550|600|1000|1200|2000)\b")


def find_driver_fault() -> str | None:
    """Return why torch does not see the NVIDIA GPU that this machine has. A hidden or absent GPU is no fault."""
    with warnings.catch_warnings(action="ignore"):  # the warning has the same text as the error below
        if torch.cuda.is_available() or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not _has_gpu_files():
            return None
        try:
            torch.cuda.init()
        except (RuntimeError, AssertionError) as error:  # AssertionError: a build of torch without CUDA
            return summarize_error(error)
    return "torch.cuda.is_available() is false"


@cache
def find_precision_fault(device: torch.device, dtype: torch.dtype) -> str | None:
    """Run a convolution and a matrix product, with gradients, in `dtype` on `device`, and compare with the CPU's."""
    try:
        with warnings.catch_warnings(action="ignore"):  # for an unsupported GPU, torch warns before the kernel fails
            actual = _run_kernels(device, dtype)
    except RuntimeError as error:
        return summarize_error(error)
    expected = _run_kernels(torch.device("cpu"), torch.float32)
    relative_error = float(
        torch.stack([(a - e).norm() / e.norm() for a, e in zip(actual, expected, strict=True)]).max()
    )
    if not relative_error <= PRECISION_TOLERANCES[dtype]:
        return f"its results differ from the CPU's by {relative_error:.0%}"
    return None


def list_fast_dtypes(device: torch.device) -> list[torch.dtype]:
    """Return the dtypes that the GPU computes natively, fastest first."""
    capability, name = torch.cuda.get_device_capability(device), torch.cuda.get_device_name(device)
    if capability < (7, 0) or _TURING_WITHOUT_TENSOR_CORES.search(name):
        return [torch.float32]
    return list(PRECISION_TOLERANCES)[capability < (8, 0) :]


def summarize_error(error: BaseException) -> str:
    """Return the first line of `error`'s message. CUDA appends several lines of debugging advice."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def _has_gpu_files() -> bool:
    return any(any(Path("/").glob(pattern)) for pattern in _GPU_FILE_PATTERNS)


@torch.enable_grad()
def _run_kernels(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    images, filters, matrix = inputs = [
        (torch.randn(shape, generator=generator) / 4).to(device, dtype).requires_grad_()
        for shape in ((2, 16, 16, 16), (32, 16, 3, 3), (256, 32))
    ]
    maps = functional.conv2d(images.contiguous(memory_format=torch.channels_last), filters, padding=1)
    output = functional.silu(maps).flatten(2) @ matrix
    gradients = torch.autograd.grad(output.float().square().mean(), inputs)
    return [tensor.detach().float().cpu() for tensor in (output, *gradients)]
