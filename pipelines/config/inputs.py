"""Copy the user's sources, split file and parent weights into store/inputs, which DVC versions."""

import filecmp
import itertools
import os
from collections.abc import Collection
from pathlib import Path

from fire_core.data.archives import ARCHIVE_SUFFIX, require_source
from fire_core.data.source import SourceContents, SourceSettings, read_source
from fire_core.errors import LookoutError
from fire_core.fingerprint import compute_digest
from fire_core.logs import log_message
from pipelines.config.mirror import copy_file, has_files, is_dvc_file, sync_source
from pipelines.config.origins import MANAGED_DIRECTORIES, Origins, get_portable_path
from pipelines.config.params import Params, load_params
from pipelines.config.warm_start import get_weights_path
from pipelines.workspace import layout
from pipelines.workspace.disk import remove_path
from pipelines.workspace.files import is_within

_MAX_SOURCE_NAME_BYTES = 250


def add_source(params: Params, origins: Origins, directory: Path, flags: dict[str, object]) -> tuple[Params, str]:
    """Add `directory` to the settings and `origins`, and return its name. An existing source keeps its settings."""
    require_source(directory)
    if is_within(Path(), directory):
        raise LookoutError(f"{directory}: a source cannot hold the workspace; run lookout from a directory outside it")
    # The merge stage knows only the workspace's copy, so its messages tell the user to add that directory.
    name = next((name for name in params.sources if (layout.SOURCES / name).resolve() == directory.resolve()), None)
    if name is None:
        if any(is_within(directory, managed) for managed in MANAGED_DIRECTORIES):
            raise LookoutError(f"{directory}: this is the workspace's own store; add the original directory")
        name = origins.find_source_name(directory) or _find_unused_name(derive_source_name(directory), params, origins)
        origins.sources[name] = get_portable_path(directory)
    settings = _merge_flags(params.sources.get(name), flags)
    return params.model_copy(update={"sources": params.sources | {name: settings}}), name


def read_source_directory(directory: Path, flags: dict[str, object]) -> SourceContents:
    """Read `directory` as a source, without copying it or writing anything."""
    name, settings = get_source_settings(directory, flags)
    return read_source(name, directory, settings, command_words=("data", "check"))


def get_source_settings(directory: Path, flags: dict[str, object]) -> tuple[str, SourceSettings]:
    """Return the source name and settings of `directory`: the stored ones if it was added, updated by `flags`."""
    require_source(directory)
    name = Origins.load().find_source_name(directory)
    stored_settings = load_params().sources.get(name) if name else None
    return name or derive_source_name(directory), _merge_flags(stored_settings, flags)


def _merge_flags(settings: SourceSettings | None, flags: dict[str, object]) -> SourceSettings:
    stored = (settings or SourceSettings()).model_dump()
    class_map = stored["class_map"] | flags.get("class_map", {})  # each --map adds to those of earlier commands
    return SourceSettings.model_validate(stored | flags | {"class_map": class_map})


def add_input_files(params: Params, origins: Origins) -> Params:
    """Point the settings that name a file outside the workspace at its future copy."""
    if params.split.file is not None:
        copy = _add_input_file(Path(params.split.file), layout.INPUT_SPLIT, origins, "split.file")
        params = params.model_copy(update={"split": params.split.model_copy(update={"file": copy})})
    if weights := get_weights_path(params.warm_start):
        params = params.model_copy(
            update={"warm_start": _add_input_file(weights, layout.INPUT_PARENT, origins, "warm_start")}
        )
    return params


def refresh_copies(params: Params, origins: Origins, accept_deletions_in: Collection[str] = ()) -> None:
    """Apply the changes at every origin to its copy. Where an origin is missing, the copy is kept.

    `accept_deletions_in` names the sources in which even a large deletion is applied.
    """
    # Those go first, or two sources with large deletions would each block the command that accepts the other's.
    for name in sorted(params.sources, key=lambda name: name not in accept_deletions_in):
        copy, origin = layout.SOURCES / name, origins.sources.get(name)
        is_synced = origin is not None and sync_source(
            Path(origin), copy, _get_journal_path(name), params.sources[name], name in accept_deletions_in
        )
        _require_copy(copy)
        if origin is not None and not is_synced:
            log_message(f"{origin} is gone or empty; using the workspace's copy of {name}.")
    for copy in [Path(file) for file in (params.split.file, get_weights_path(params.warm_start)) if file]:
        original = Path(origins.files.get(str(copy), copy))
        if original.is_file() and not (copy.exists() and filecmp.cmp(original, copy, shallow=False)):
            copy_file(original, copy)
        _require_copy(copy)


def discard_copy(name: str) -> None:
    """Delete the copy of the source `name`, and its journal."""
    remove_path(layout.SOURCES / name)
    for path in _get_journal_path(name).parent.glob(f"{_get_journal_path(name).stem}.*"):
        path.unlink()


def _get_journal_path(name: str) -> Path:
    return layout.STATE / "journals" / f"{compute_digest(name)}.json"


def find_missing_sources(params: Params) -> dict[str, str]:
    """Return the origin of each source, by name, that is missing or empty, so that its last copy is used."""
    origins = Origins.load().sources
    return {name: origins[name] for name in params.sources if name in origins and not has_files(Path(origins[name]))}


def derive_source_name(directory: Path) -> str:
    """Return the name of the directory or archive as valid UTF-8, short enough for `-NUMBER` to fit in a file name."""
    name = Path(os.path.abspath(directory)).name.lstrip(".")  # noqa: PTH100 (a link keeps its own name)
    valid_name = os.fsencode(name if directory.is_dir() else ARCHIVE_SUFFIX.sub("", name)).decode(errors="replace")
    return valid_name.encode()[:_MAX_SOURCE_NAME_BYTES].decode(errors="ignore") or "source"


def _find_unused_name(requested_name: str, params: Params, origins: Origins) -> str:
    names = itertools.chain([requested_name], (f"{requested_name}-{number}" for number in itertools.count(2)))
    used_names = params.sources.keys() | origins.sources.keys()
    return next(name for name in names if name not in used_names and not (layout.SOURCES / name).exists())


def _add_input_file(file: Path, directory: Path, origins: Origins, setting: str) -> str:
    if is_within(file, directory):
        return str(directory / file.name)
    file = file.expanduser()
    if not file.is_file():
        raise LookoutError(f"{setting}: {file}: no such file")
    if file.name.startswith(".") or is_dvc_file(file.name) or not file.name.isprintable():
        raise LookoutError(f"{setting}: {file}: DVC cannot version a file of this name; rename it")
    origins.files[str(directory / file.name)] = get_portable_path(file)
    return str(directory / file.name)


def _require_copy(copy: Path) -> None:
    if not copy.exists():
        raise LookoutError(
            f"{copy}: params.yaml needs it and it is missing; restore it with `dvc pull` or `dvc checkout`"
        )
