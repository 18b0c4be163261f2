"""Unpack a source that is one file: a ZIP or tar archive, or a Parquet file."""

import lzma
import os
import posixpath
import re
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from fire_core.data.metadata import fill_directory, get_temporary_cache
from fire_core.errors import LookoutError
from fire_core.fingerprint import compute_digest
from fire_core.logs import log_message, show_progress

ARCHIVE_SUFFIX = re.compile(r"\.(zip|tar|tgz|tar\.(gz|bz2|xz)|parquet)$", re.IGNORECASE)
MAX_ENTRY_COUNT = 1_000_000
MAX_UNPACKED_BYTES = 500 * 2**30
MAX_RATIO = 100  # of unpacked to packed size; photos barely compress
_MIN_SIZE_LIMIT = 256 * 2**20  # below it any ratio is accepted, since generated images compress well
_UTF8_FLAG = 0x800


def is_archive(path: Path) -> bool:
    """Return whether `path` is a file that `open_source` unpacks."""
    return ARCHIVE_SUFFIX.search(path.name) is not None and path.is_file()


def require_source(path: Path) -> None:
    """Raise LookoutError unless `path` is a directory or an archive."""
    if not path.exists():
        raise LookoutError(f"{path}: no such {'file' if ARCHIVE_SUFFIX.search(path.name) else 'directory'}")
    if not (path.is_dir() or is_archive(path)):
        raise LookoutError(f"{path}: not a directory, or a .zip, .tar.gz or .parquet file")


@contextmanager
def open_source(path: Path) -> Iterator[Path]:
    """Yield the directory with the files of the source `path`. An archive's is temporary, and errors name `path`."""
    require_source(path)
    if path.is_dir():
        yield path
        return
    file_stat = path.stat()
    key = compute_digest(str(path.resolve()), str((file_stat.st_size, file_stat.st_mtime_ns, file_stat.st_ctime_ns)))
    directory = get_temporary_cache() / "archives" / key
    fill_directory(directory, lambda output_directory: _unpack_archive(path, output_directory))
    try:
        yield directory
    except LookoutError as error:
        error.args = (str(error).replace(str(directory), str(path)),)
        raise


def remove_unpacked_archives() -> None:
    """Delete the directories that `open_source` unpacked, which otherwise last until the process ends."""
    if get_temporary_cache.cache_info().currsize:
        shutil.rmtree(get_temporary_cache() / "archives", ignore_errors=True)


def _unpack_archive(path: Path, output_directory: Path) -> None:
    writer = _EntryWriter(path, output_directory)
    try:
        if path.suffix.lower() == ".parquet":
            shutil.copyfile(path, output_directory / path.name)
        elif path.suffix.lower() == ".zip":
            _unpack_zip(path, writer)
        else:
            _unpack_tar(path, writer)
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, ValueError) as error:
        raise LookoutError(f"{path}: not a readable archive; it is damaged or cut short") from error
    except (RuntimeError, OSError) as error:  # encryption, an unknown compression method, or conflicting entries
        reason = "it is encrypted" if "encrypted" in str(error) else getattr(error, "strerror", None) or error
        raise LookoutError(f"{path}: cannot be unpacked: {reason}") from error
    if writer.links:
        log_message(
            f"{path}: {len(writer.links):,} link(s) or special file(s) are not read, such as {writer.links[0]}."
        )


def _unpack_zip(path: Path, writer: "_EntryWriter") -> None:
    with zipfile.ZipFile(path) as archive:
        entries = archive.infolist()
        # zipfile yields no more bytes than an entry declares.
        writer.reserve_space(len(entries), sum(entry.file_size for entry in entries))
        for entry in show_progress(entries, f"Unpacking {path.name}"):
            name = entry.filename
            if not entry.flag_bits & _UTF8_FLAG:  # macOS writes UTF-8 without the flag
                with suppress(UnicodeError):
                    name = name.encode("cp437").decode()
            if stat.S_ISLNK(entry.external_attr >> 16):
                writer.links.append(name)
            elif not name.endswith(("/", "\\")):
                with archive.open(entry) as content:
                    writer.write_entry(name, content)


def _unpack_tar(path: Path, writer: "_EntryWriter") -> None:
    with tarfile.open(path) as archive:
        for entry in archive:
            writer.reserve_space(1, entry.size)
            # A hard link is copied from the earlier entry's file, since seeking back would decompress everything again.
            if entry.islnk() and (original := writer.get_output_path(entry.linkname)) and original.is_file():
                writer.reserve_space(0, original.stat().st_size)
                with original.open("rb") as content:
                    writer.write_entry(entry.name, content)
            elif entry.isfile() and (member := archive.extractfile(entry)):
                writer.write_entry(entry.name, member)
            elif not entry.isdir():
                writer.links.append(entry.name)
        # tarfile takes a truncated header for the end. The decompressor checks the length and CRC only at its end.
        while archive.fileobj and archive.fileobj.read(2**20):
            writer.reserve_space(0, 2**20)


class _EntryWriter:
    """Writes regular files only, so that no later entry can leave `output_directory` through a link."""

    def __init__(self, archive: Path, output_directory: Path) -> None:
        self.links: list[str] = []
        self._archive, self._output_directory = archive, output_directory
        self._entry_count = self._byte_count = 0
        self._max_bytes = min(MAX_UNPACKED_BYTES, max(_MIN_SIZE_LIMIT, MAX_RATIO * archive.stat().st_size))
        self._free_bytes = shutil.disk_usage(output_directory).free

    def reserve_space(self, entry_count: int, byte_count: int) -> None:
        """Add to the totals. Raise LookoutError if one is past its limit."""
        self._entry_count += entry_count
        self._byte_count += byte_count
        if self._entry_count > MAX_ENTRY_COUNT:
            reason = f"has more than the limit of {MAX_ENTRY_COUNT:,} entries"
        elif self._byte_count > self._max_bytes:
            reason = f"unpacks to more than the limit of {self._max_bytes // 2**20:,} MiB for an archive of its size"
        elif self._byte_count > self._free_bytes:
            reason = f"does not fit unpacked in {get_temporary_cache().parent}, which TMPDIR can change"
        else:
            return
        raise LookoutError(f"{self._archive}: {reason}. If you trust it, unpack it yourself and add the directory")

    def get_output_path(self, name: str) -> Path | None:
        """Return where the entry `name` is written, or None for hidden files and those that macOS adds."""
        parts = posixpath.normpath(name.replace("\\", "/")).split("/")
        if parts[0] in ("", "..") or re.fullmatch("[A-Za-z]:", parts[0]):
            raise LookoutError(f"{self._archive}: the path of the entry {name} leaves the archive")
        if any(part.startswith(".") or part == "__MACOSX" for part in parts):
            return None
        return self._output_directory.joinpath(*parts)

    def write_entry(self, name: str, content: IO[bytes]) -> None:
        """Write `content`. Of entries with one name, the last is kept, as tar does."""
        if (path := self.get_output_path(name)) and os.fspath(path) != getattr(content, "name", None):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                shutil.copyfileobj(content, file)
