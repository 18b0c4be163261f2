"""Recognizing failed allocations, and making every rank of a process group see one, so that all retry together."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fire_core.training.device import Hardware

# cuBLAS, cuDNN, Inductor, torch's CPU allocator, C++ and OpenCV each have their own text.
_MESSAGE_PATTERN = re.compile(
    r"out of memory|ALLOC\w*_FAILED|can(?:'t|not) allocate memory|bad_alloc|Insufficient memory", re.I
)


class CollectiveMemoryError(MemoryError):
    """Some rank ran out of memory, and every rank raised this at the same point."""


def is_out_of_memory(error: Exception) -> bool:
    """Return whether `error` is a failed allocation, on the GPU or on the host."""
    if isinstance(error, OSError) and error.errno == errno.ENOMEM:
        return True
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(_MESSAGE_PATTERN.search(str(error)))


@contextmanager
def broadcast_memory_errors(hardware: Hardware) -> Iterator[None]:
    """Raise CollectiveMemoryError on every rank if the body ran out of memory on any. It must run no collective."""
    if hardware.world_size == 1:
        yield
        return
    failure_count = torch.zeros(1, device=hardware.device)
    torch.distributed.all_reduce(failure_count)  # NCCL allocates its buffers at first use, while memory is still free
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        failure_count += 1
    torch.distributed.all_reduce(failure_count)
    if failure_count.item():
        raise CollectiveMemoryError
