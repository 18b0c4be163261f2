"""Reading and atomically writing the workspace's small files and links."""

import json
from pathlib import Path
from typing import Any

from fire_core.errors import LookoutError
from fire_core.storage import get_temporary_path, open_atomic
from pipelines.workspace import layout


def write_text(path: Path, text: str) -> None:
    """Write `text` atomically, unless the file already holds it. A new mtime would make DVC hash the file again."""
    if path.is_file() and path.read_bytes() == text.encode():
        return
    with open_atomic(path) as file:
        file.write(text.encode())


def write_json(path: Path, content: Any) -> None:
    """Write `content` as JSON, atomically."""
    write_text(path, json.dumps(content, indent=1) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`, or {} if the file is missing."""
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise LookoutError(f"{path}: not valid JSON ({error})") from error


def write_link(link: Path, target: Path) -> None:
    """Point the symbolic link `link` at the directory `target`, atomically."""
    if link.is_symlink() and link.readlink() == target:
        return
    link.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = get_temporary_path(link)
    temporary_path.unlink(missing_ok=True)
    temporary_path.symlink_to(target, target_is_directory=True)
    temporary_path.replace(link)


def copy_file(source: Path, destination: Path) -> None:
    """Copy the content of `source` to `destination`, atomically."""
    with open_atomic(destination) as file:
        file.write(source.read_bytes())


def read_linked_version() -> int | None:
    """Return the version that models/champion links to, or None."""
    return int(layout.CHAMPION.resolve().name) if layout.CHAMPION.exists() else None


def is_within(path: Path, directory: Path) -> bool:
    """Return whether `path` is `directory` or below it, after resolving links."""
    return path.resolve().is_relative_to(directory.resolve())
