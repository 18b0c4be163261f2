"""Disk space: checking it, reporting a full disk consistently, and removing files."""

import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from fire_core.storage import TEMPORARY_PREFIX, get_temporary_path
from pipelines.workspace import layout
from pipelines.workspace.errors import TransientError

_MEGABYTE = 2**20
_MIN_FREE_BYTES = 64 * _MEGABYTE
_LOW_FREE_BYTES = 5000 * _MEGABYTE
_RESERVE_FILE, _RESERVE_BYTES = layout.STATE / "reserve", 16 * _MEGABYTE


class DiskFullError(TransientError):
    """The workspace's file system has too little free space."""

    def __init__(self, cause: str = "the disk is full") -> None:
        super().__init__(
            f"{Path.cwd()}: {cause} ({_get_free_bytes() // _MEGABYTE:,} MB free). Free some space, for example with"
            " `lookout prune`; the next run resumes here"
        )


def _get_free_bytes() -> int:
    return shutil.disk_usage(".").free


def is_disk_space_low() -> bool:
    """Return whether free space is low enough for a run to prune."""
    return _get_free_bytes() < _LOW_FREE_BYTES


def require_min_free_space() -> None:
    """Raise DiskFullError if free space is below _MIN_FREE_BYTES."""
    if _get_free_bytes() < _MIN_FREE_BYTES:
        raise DiskFullError


def require_free_space(byte_count: int, purpose: str) -> None:
    """Raise DiskFullError unless `byte_count` bytes can be written and _MIN_FREE_BYTES still remain."""
    required_bytes = byte_count + _MIN_FREE_BYTES
    if byte_count > 0 and _get_free_bytes() < required_bytes:
        raise DiskFullError(f"{purpose} needs {math.ceil(required_bytes / _MEGABYTE):,} MB of disk space")


@contextmanager
def translate_disk_full_errors() -> Iterator[None]:
    """Re-raise any exception as DiskFullError if free space is below _MIN_FREE_BYTES. Each tool has its own for it."""
    try:
        yield
    except Exception as error:
        if isinstance(error, DiskFullError) or _get_free_bytes() >= _MIN_FREE_BYTES:
            raise
        disk_full_error = DiskFullError()  # its message gives the free space before the reserve is released
        release_reserve_if_full()
        raise disk_full_error from error


def create_reserve_file() -> None:
    """Allocate space that, once released, lets a failure be recorded and `rollback` or `prune` run on a full disk."""
    with _RESERVE_FILE.open("ab") as reserve:
        os.posix_fallocate(reserve.fileno(), 0, _RESERVE_BYTES)


def release_reserve_if_full() -> None:
    """Delete the reserve file if free space is below _MIN_FREE_BYTES."""
    if _get_free_bytes() < _MIN_FREE_BYTES:
        _RESERVE_FILE.unlink(missing_ok=True)


def get_size_bytes(path: Path) -> int:
    """Return the size of a file or directory tree, without following links."""
    files = path.rglob("*") if path.is_dir() and not path.is_symlink() else [path]
    return sum(file.lstat().st_size for file in files)


def remove_path(path: Path) -> None:
    """Delete a file, link or directory tree. A kill cannot leave a partial tree at `path`."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path.rename(get_temporary_path(path)))
    else:
        path.unlink(missing_ok=True)


def find_temporary_files() -> list[Path]:
    """Return the temporary files whose writing process no longer exists."""
    pattern = f"{TEMPORARY_PREFIX}*"
    directories = (Path(), layout.REGISTERED, layout.STATE)
    matches = [*layout.STORE.rglob(pattern), *(path for directory in directories for path in directory.glob(pattern))]
    matches += [*layout.STATE.glob(f"*/{pattern}"), *layout.CHECKPOINTS.glob(f"*/{pattern}")]
    pids = {path: path.name.removeprefix(TEMPORARY_PREFIX).partition("-")[0] for path in matches}
    return [path for path, pid in pids.items() if pid.isdecimal() and not psutil.pid_exists(int(pid))]


def remove_temporary_files() -> None:
    """Delete the temporary files of killed processes. DVC would version one in store/inputs as data."""
    for path in find_temporary_files():
        remove_path(path)
