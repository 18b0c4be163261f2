"""A bundle as a ZIP archive, which watchers on other machines download from the service."""

import hashlib
import io
import threading
import zipfile
from functools import lru_cache
from pathlib import Path

from fire_core.inference.file_names import SIGNATURES_FILE

_LOCK = threading.Lock()  # after a promotion, every watcher asks for the same archive


def list_bundle_files(directory: Path) -> list[Path]:
    """Return a bundle's files without the training signatures, which are thumbnails that only evaluation needs."""
    return sorted(file for file in directory.rglob("*") if file.is_file() and file.name != SIGNATURES_FILE)


def get_bundle_archive(directory: Path) -> tuple[bytes, str]:
    """Return the archive of the bundle in `directory` and its ETag. Raise OSError if the bundle was deleted."""
    if not (files := list_bundle_files(directory)):
        raise FileNotFoundError(directory)
    with _LOCK:
        return _build_archive(directory, tuple((file, file.stat().st_mtime_ns) for file in files))


@lru_cache(1)
def _build_archive(directory: Path, files: tuple[tuple[Path, int], ...]) -> tuple[bytes, str]:
    """Archive `files`, whose modification times are only a cache key. Equal contents give equal ETags on any host."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for file, _ in files:
            entry = zipfile.ZipInfo(file.relative_to(directory).as_posix())  # dated 1980
            entry.external_attr = 0o644 << 16
            archive.writestr(entry, file.read_bytes())
    return buffer.getvalue(), f'"{hashlib.sha256(buffer.getbuffer()).hexdigest()}"'
