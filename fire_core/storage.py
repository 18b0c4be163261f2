"""Atomic file writes: after a kill, a full disk or a power failure, a file has its old or its new content."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

TEMPORARY_PREFIX = ".partial-"


def get_temporary_path(path: Path) -> Path:
    """Return a hidden sibling of `path`, unique to this thread, to write and then rename to `path`."""
    return path.with_name(f"{TEMPORARY_PREFIX}{os.getpid()}-{threading.get_native_id()}")


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` when the block exits without an exception."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = get_temporary_path(path)
    try:
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())  # otherwise a power failure could leave `path` empty
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
