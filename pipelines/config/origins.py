"""The original paths of the workspace's inputs, and the check that keeps every command from writing to an input."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path

from fire_core.errors import LookoutError
from pipelines.workspace import layout
from pipelines.workspace.files import is_within, read_json, write_json

MANAGED_DIRECTORIES = (layout.STORE, layout.STATE, Path(".dvc"))

# A real path, or (st_dev, st_ino), which also matches through a hard link, a bind mount or a case-insensitive name.
FileKey = Path | tuple[int, int]


@dataclass
class Origins:
    """The original path of each copy. These are specific to this machine, so not in params.yaml."""

    sources: dict[str, str] = field(default_factory=dict)  # by source name
    files: dict[str, str] = field(default_factory=dict)  # by the copy's path

    @classmethod
    def load(cls) -> Origins:
        """Read origins.json."""
        return cls(**read_json(layout.ORIGINS))

    def save(self) -> None:
        """Write origins.json."""
        write_json(layout.ORIGINS, asdict(self))

    def find_source_name(self, directory: Path) -> str | None:
        """Return the name of the source that was added from `directory`, or None."""
        return next((name for name, origin in self.sources.items() if origin == get_portable_path(directory)), None)


def get_portable_path(path: Path) -> str:
    """Return the real path, relative if it is inside the workspace so that it stays valid after a move."""
    real_path = path.resolve()
    return str(real_path.relative_to(Path.cwd()) if is_within(real_path, Path()) else real_path)


def check_output_paths(*outputs: Path, inputs: Iterable[Path] = ()) -> None:
    """Raise LookoutError if writing any of `outputs` would modify an input.

    Protected are the files and directories in `inputs`, the originals and copies of the workspace's inputs, the
    targets of symbolic links under those, and hard links to their files. `outputs` must list the output directory,
    and each file in it that is opened for writing rather than replaced by a rename.
    """
    origins = Origins.load()
    # Listing every file takes a stat call each, and only an output with several hard links needs it.
    include_files = any(output.is_file() and output.stat().st_nlink > 1 for output in outputs)
    protected = {key: root for root in MANAGED_DIRECTORIES for key in _get_file_keys(root)}
    # A source's link to the workspace is not followed when it is read, so it must not protect the whole workspace.
    workspace_paths = {Path.cwd(), *Path.cwd().parents}
    workspace_inputs = [layout.INPUTS, *map(Path, (*origins.sources.values(), *origins.files.values()))]
    for roots, visited in ((workspace_inputs, workspace_paths), (inputs, set())):
        for root in roots:
            paths = (root, *_list_aliasable_paths(root, visited, include_files))
            protected |= {key: root for path in paths for key in _get_file_keys(path)}

    get_keys = cache(_get_file_keys)
    for output in outputs:
        real_path = output.resolve()
        for key in (key for path in (real_path, *real_path.parents) for key in get_keys(path)):
            if key in protected:
                raise LookoutError(
                    f"{output}: this is in the input {protected[key]}, which is only read and never overwritten;"
                    " choose another output path"
                )


def _get_file_keys(path: Path) -> list[FileKey]:
    keys: list[FileKey] = [path.resolve()]
    with suppress(OSError):
        file_stat = path.stat()
        keys.append((file_stat.st_dev, file_stat.st_ino))
    return keys


def _list_aliasable_paths(root: Path, visited: set[Path], include_files: bool) -> Iterator[Path]:
    """Yield the directories and symbolic links under `root`, and its regular files if `include_files` is set.

    Directories whose real_path path is in `visited` are skipped, and the others are added to it.
    """
    visited.add(root.resolve())
    pending = [root]
    while pending:
        entries = []
        with suppress(OSError):  # the command cannot read a directory that cannot be listed
            entries = list(os.scandir(pending.pop()))
        for entry in entries:
            if not (include_files or entry.is_symlink() or entry.is_dir(follow_symlinks=False)):
                continue
            path = Path(entry.path)
            if not path.is_dir():
                yield path
            elif not entry.name.startswith(".") and (real_path := path.resolve()) not in visited:
                visited.add(real_path)
                pending.append(path)
                yield path
