"""Synchronise the workspace's copy of a source with its origin, which is only read.

A journal records what was last copied, to distinguish a change at the origin from an edit of the copy.
"""

import hashlib
import shlex
import shutil
import time
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from fire_core.data.archives import is_archive, open_source
from fire_core.data.discovery import SourceFiles, get_suffix
from fire_core.data.source import SourceSettings, list_source_files
from fire_core.errors import LookoutError
from fire_core.logs import log_message, show_progress
from fire_core.storage import get_temporary_path
from fire_core.vision.images import walk_files
from fire_core.vision.video import VIDEO_SUFFIXES
from pipelines.workspace import layout
from pipelines.workspace.disk import remove_temporary_files, require_free_space
from pipelines.workspace.errors import TransientError
from pipelines.workspace.files import is_within, read_json, write_json

BACKUPS = layout.STATE / "overwritten"

# A deletion needs confirmation if it exceeds both of these, or half of the files, or empties a large directory.
_MAX_DELETED_COUNT = 10
_MAX_DELETED_FRACTION = 0.2
_MULTI_IMAGE_SUFFIXES = VIDEO_SUFFIXES | {".json"}  # one video or COCO file can account for any number of images


class FileStat(NamedTuple):
    """Equal values imply equal content. Different values imply nothing: `cp -al`, chmod and touch change them."""

    size: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def from_path(cls, path: Path) -> FileStat:
        """Stat `path`, following symbolic links."""
        result = path.stat()
        return cls(result.st_size, result.st_mtime_ns, result.st_ctime_ns)


# Recorded before a file is copied. It equals no real value, so an interrupted copy is compared again.
PENDING = FileStat(-1, -1, -1)


class JournalEntry(NamedTuple):
    origin_stat: FileStat
    sha256: str | None  # of the content that was last copied; None if unknown


Journal = dict[str, JournalEntry]  # by POSIX path relative to the source


def hash_file(path: Path) -> str:
    """Return the SHA-256 of the file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def save_journal(path: Path, journal: Journal) -> None:
    """Write `journal` to `path` atomically."""
    write_json(path, {name: [*entry.origin_stat, entry.sha256] for name, entry in sorted(journal.items())})


def load_journal(path: Path, origin: Path, copy: Path) -> Journal:
    """Read the journal at `path`. One in the earlier format, without digests, is migrated and saved."""
    rows = read_json(path)
    if all(len(row) > len(PENDING) for row in rows.values()):
        return {name: JournalEntry(FileStat(*file_stat), sha256) for name, (*file_stat, sha256) in rows.items()}
    saved_at_ns = path.stat().st_mtime_ns
    journal = {
        name: _migrate_entry(FileStat(*row), origin / name, copy / name, saved_at_ns)
        for name, row in show_progress(rows.items(), f"Hashing {copy.name}", len(rows))
    }
    save_journal(path, journal)
    return journal


def _migrate_entry(recorded: FileStat, original: Path, copy: Path, saved_at_ns: int) -> JournalEntry:
    """Take the digest from whichever of `original` and `copy` is unmodified since the journal was saved."""
    with suppress(OSError):
        current = FileStat.from_path(original)
        if (current.size, current.mtime_ns) == (recorded.size, recorded.mtime_ns):
            return JournalEntry(current, hash_file(original))
    is_unmodified = copy.is_file() and copy.stat().st_mtime_ns <= saved_at_ns
    return JournalEntry(recorded, hash_file(copy) if is_unmodified else None)


class LargeDeletionError(TransientError):
    """Much of a source is missing at its origin. A schedule retries, since a mount may return."""


def sync_source(
    origin: Path, copy: Path, journal_path: Path, settings: SourceSettings, accept_deletions: bool = False
) -> bool:
    """Apply to `copy` what has changed at `origin` since the last call, for the files that reading the source uses.

    What changed in the copy alone, by hand or by `dvc checkout`, stays, unless the whole copy was deleted. Returns
    False, and changes nothing, if `origin` is missing or empty. Raises LargeDeletionError, and changes nothing, if
    much of it is missing, unless `accept_deletions` is set.
    """
    if not has_files(origin):
        return False
    # An unchanged archive is not unpacked again.
    state_path = journal_path.with_suffix(".archive.json")
    state = {"stat": list(FileStat.from_path(origin)), "settings": settings.model_dump_json()}
    if not (is_archive(origin) and copy.exists() and read_json(state_path) == state):
        state_path.unlink(missing_ok=True)
        with open_source(origin) as directory:
            _sync_directory(directory, origin, copy, journal_path, settings, accept_deletions)
        if is_archive(origin):
            write_json(state_path, state)
    return True


def _sync_directory(
    origin: Path, user_path: Path, copy: Path, journal_path: Path, settings: SourceSettings, accept_deletions: bool
) -> None:
    """Synchronise `copy` with the directory `origin`. Messages name `user_path`, which may be its archive."""
    excluded_directories = _list_workspace_directories()
    if not copy.exists():
        journal_path.unlink(missing_ok=True)
    listed_names = list_source_files(origin, settings, excluded_directories)
    origin_stats = {name: FileStat.from_path(origin / name) for name in listed_names if _is_copyable(origin / name)}
    mirror = _Mirror(origin, user_path, copy, settings, load_journal(journal_path, origin, copy))
    if any(entry.origin_stat == PENDING for entry in mirror.journal.values()):
        remove_temporary_files()

    unlisted_names = mirror.journal.keys() - origin_stats.keys()
    deleted_names = {name for name in unlisted_names if not mirror.is_available(name)}
    if deleted_names and not accept_deletions:
        mirror.refuse_large_deletion(deleted_names)
    if deleted_names and not origin_stats:
        raise LookoutError(
            f"{origin}: no images are left, so the copy is unchanged. To remove the source:"
            f" lookout run --set {shlex.quote(f'sources.{copy.name}=null')}"
        )
    changed_names = mirror.mark_changes_pending(origin_stats)
    new_bytes = sum(origin_stats[name].size for name in changed_names if not (copy / name).exists())
    require_free_space(new_bytes, f"copying {origin}")
    if changed_names:
        save_journal(journal_path, mirror.journal)  # first, so that even SIGKILL leaves no untracked file in the copy
    try:
        mirror.remove_files(deleted_names, f"missing or excluded at {user_path}")
        for name in show_progress(changed_names, f"Copying {copy.name}"):
            mirror.update_file(name, origin_stats[name])
        mirror.remove_unread_files(unlisted_names - deleted_names)
    finally:
        mirror.report_backups()
        save_journal(journal_path, mirror.journal)
    if problems := SourceFiles(origin, settings.follow_links, excluded_directories).problems:
        log_message(
            f"{user_path}: {len(problems):,} path(s) are not copied, such as {problems[0].file}: {problems[0].reason}."
        )


def has_files(origin: Path) -> bool:
    """Return whether `origin` is an archive, or a directory that contains any file, unlike an empty mount point."""
    return is_archive(origin) or (origin.is_dir() and any(walk_files(origin, _list_workspace_directories())))


def _list_workspace_directories() -> list[Path]:
    """Return the directories that a symbolic link in a source must not lead into."""
    return [Path.cwd(), *Path.cwd().parents]


def is_dvc_file(name: str) -> bool:
    """Return whether DVC would take a copy of this file for part of the workspace's own graph."""
    return name == "dvc.yaml" or name.endswith(".dvc")


def _is_copyable(file: Path) -> bool:
    return not is_dvc_file(file.name) and file.is_file()  # reading a pipe would block


def copy_file(original: Path, copy: Path) -> None:
    """Replace `copy` atomically. It is never overwritten, since it may be a link into DVC's cache."""
    copy.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = get_temporary_path(copy)
    try:
        shutil.copyfile(original, temporary_path)
        temporary_path.replace(copy)
    finally:
        temporary_path.unlink(missing_ok=True)


@dataclass
class _Mirror:
    """One synchronisation. A `name` is a POSIX path relative to `origin` and `copy`."""

    origin: Path
    user_path: Path
    copy: Path
    settings: SourceSettings
    journal: Journal
    _backup_directory: Path = field(default_factory=lambda: BACKUPS / time.strftime("%Y-%m-%dT%H-%M-%S"))
    _backup_names: list[str] = field(default_factory=list)

    def is_available(self, name: str) -> bool:
        return (self.origin / name).is_file() and not self._is_behind_excluded_link(name)

    def refuse_large_deletion(self, deleted_names: set[str]) -> None:
        """Raise LargeDeletionError if the copy would lose much of what it reads by losing `deleted_names`."""
        read_names = self.journal.keys() & list_source_files(self.copy, self.settings)
        lost_names = sorted(deleted_names & read_names)
        directory = _find_lost_directory(lost_names, read_names)
        max_count = min(len(read_names) / 2, max(_MAX_DELETED_COUNT, _MAX_DELETED_FRACTION * len(read_names)))
        if directory is None and len(lost_names) <= max_count and ".parquet" not in map(get_suffix, lost_names):
            return
        command = f"lookout data add {shlex.quote(str(self.user_path))}"
        if linked_names := [name for name in lost_names if self._is_behind_excluded_link(name)]:
            raise LookoutError(
                f"{self.origin}: {len(linked_names):,} files, such as {linked_names[0]}, are behind symbolic links that"
                f" leave the source. The copy is unchanged. To keep reading them: {command} --follow-links"
                f" (to delete them from the copy: {command} --accept-deletions)"
            )
        example = f"including all of {directory}/" if directory else f"such as {lost_names[0]}"
        raise LargeDeletionError(
            f"{self.origin}: {len(lost_names):,} of {len(read_names):,} files are missing, {example}. The copy is"
            f" unchanged. Check that every disk is mounted; if the files were deleted or moved on purpose:"
            f" {command} --accept-deletions"
        )

    def mark_changes_pending(self, origin_stats: dict[str, FileStat]) -> list[str]:
        """Return the names whose content at the origin is new, and mark them as pending in the journal."""
        changed_names = []
        for name, origin_stat in show_progress(origin_stats.items(), f"Checking {self.copy.name}", len(origin_stats)):
            recorded_stat, sha256 = self.journal.get(name, JournalEntry(PENDING, None))
            if recorded_stat == origin_stat:
                continue
            if recorded_stat.size == origin_stat.size and hash_file(self.origin / name) == sha256:
                self.journal[name] = JournalEntry(origin_stat, sha256)
            else:
                self.journal[name] = JournalEntry(PENDING, sha256)
                changed_names.append(name)
        return changed_names

    def update_file(self, name: str, origin_stat: FileStat) -> None:
        original, copy = self.origin / name, self.copy / name
        if not (copy.is_file() and hash_file(copy) == hash_file(original)):
            self._back_up_if_edited(name)
            copy_file(original, copy)
        self.journal[name] = JournalEntry(origin_stat, hash_file(copy))

    def remove_unread_files(self, names: set[str]) -> None:
        """Remove those of `names`, which exist at the origin but are not read there, that the copy does not need."""
        if not names:
            return
        read_names = names.intersection(list_source_files(self.copy, self.settings))
        for name in sorted(read_names):
            if FileStat.from_path(self.origin / name) != self.journal[name].origin_stat:
                log_message(f"{self.user_path / name} is no longer readable as a label file; using the earlier copy.")
        # An edited file stays, since a corrected setting may make the source read it again.
        edited_names = {name for name in names if self.journal[name].sha256 and self._is_edited(name)}
        self.remove_files(names - read_names - edited_names, "not read as media or labels")

    def remove_files(self, names: set[str], reason: str) -> None:
        existing_names = sorted(name for name in names if (self.copy / name).is_file())
        for name in existing_names:
            if self.journal[name] != JournalEntry(PENDING, None):  # otherwise an interrupted call copied it
                self._back_up_if_edited(name)
            (self.copy / name).unlink()
            directory = (self.copy / name).parent
            while directory != self.copy and not any(directory.iterdir()):
                directory.rmdir()
                directory = directory.parent
        for name in names:
            del self.journal[name]
        if existing_names:
            log_message(
                f"Removed {len(existing_names):,} file(s) from {self.copy}, such as {existing_names[0]}: {reason}."
            )

    def report_backups(self) -> None:
        if self._backup_names:
            log_message(
                f"{len(self._backup_names):,} file(s), such as {self._backup_names[0]}, changed both in {self.copy} and"
                f" at {self.user_path}. The origin wins; the edited versions are in {self._backup_directory}."
            )

    def _is_behind_excluded_link(self, name: str) -> bool:
        original = self.origin / name
        return not self.settings.follow_links and original.is_file() and not is_within(original, self.origin)

    def _is_edited(self, name: str) -> bool:
        return (self.copy / name).is_file() and hash_file(self.copy / name) != self.journal[name].sha256

    def _back_up_if_edited(self, name: str) -> None:
        if self._is_edited(name):
            copy_file(self.copy / name, self._backup_directory / self.copy.name / name)
            self._backup_names.append(name)


def _find_lost_directory(lost_names: Collection[str], all_names: Collection[str]) -> PurePosixPath | None:
    """Return the outermost large subdirectory whose files are all in `lost_names`, as after an unmount, or None."""
    lost_counts, total_counts = (
        Counter(parent for name in names for parent in PurePosixPath(name).parents[:-1])
        for names in (lost_names, all_names)
    )
    candidates = {parent for parent, count in lost_counts.items() if count > _MAX_DELETED_COUNT}
    candidates |= {
        parent
        for name in lost_names
        if get_suffix(name) in _MULTI_IMAGE_SUFFIXES
        for parent in PurePosixPath(name).parents[:-1]
    }
    return min((parent for parent in candidates if lost_counts[parent] == total_counts[parent]), default=None)
