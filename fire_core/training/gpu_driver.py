"""Detecting a GPU driver without importing torch, which takes seconds."""

import ctypes
from pathlib import Path


def has_gpu_driver() -> bool:
    """Return whether NVIDIA's or AMD's driver is installed on this Linux machine. Without one, torch has no GPU."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return Path("/dev/kfd").exists()
    return True
