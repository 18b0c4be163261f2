"""Apply a command's sources and settings to the workspace, and undo them if a stage rejects them."""

import json
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from fire_core.data.archives import remove_unpacked_archives
from fire_core.errors import LookoutError
from fire_core.storage import open_atomic
from pipelines.config.inputs import add_input_files, add_source, discard_copy, refresh_copies
from pipelines.config.origins import Origins
from pipelines.config.params import Params, apply_assignments, apply_preset, load_params, save_params
from pipelines.config.source_check import SourceChecker
from pipelines.config.warm_start import check_warm_start, get_weights_path
from pipelines.config.watch_sources import update_watch_sources
from pipelines.workspace import layout
from pipelines.workspace.disk import translate_disk_full_errors
from pipelines.workspace.errors import StageError
from pipelines.workspace.lifecycle import lock_workspace

# An input error in these stages is caused by a source, and in a later stage by a setting.
_DATA_STAGES = ("merge", "split")


@dataclass(frozen=True)
class ConfigChanges:
    """The sources and settings on one command line."""

    directories: Sequence[Path] = ()
    source_flags: dict[str, object] = field(default_factory=dict)
    preset: str | None = None
    assignments: Sequence[str] = ()
    needs_models: bool = False
    add_recordings: bool = True  # add the footage of `watch --record`, and the verdicts, as sources
    accept_deletions: bool = False  # mirror even a large deletion at the origins in `directories`


@contextmanager
def configure_workspace(changes: ConfigChanges) -> Iterator[Params]:
    """Lock the workspace, save `changes`, refresh the input copies, and yield the settings."""
    checker = SourceChecker()
    if not layout.MARKER.exists():
        # A mistake, such as naming the current directory as a source, must not leave a workspace behind.
        params, added_directories = _add_sources(load_params(), Origins(), changes)
        if added_directories and changes.needs_models:
            params = apply_assignments(apply_preset(params, changes.preset), changes.assignments)
        checker.check_sources(added_directories, params, load_params())
    with translate_disk_full_errors(), lock_workspace():
        old_contents = {path: path.read_bytes() for path in (layout.PARAMS, layout.ORIGINS) if path.exists()}
        old_params = load_params()
        params = _apply_changes(changes, old_params, checker)
        edited_during_copy = layout.PARAMS.exists() and layout.PARAMS.read_bytes() != old_contents.get(layout.PARAMS)
        save_params(params, base=old_params)
        written_content = layout.PARAMS.read_bytes()
        try:
            yield load_params()
        except StageError as failure:
            is_rejected = failure.is_input_error and (failure.stage in _DATA_STAGES or changes.assignments)
            if is_rejected and params != old_params:
                is_edited = edited_during_copy or layout.PARAMS.read_bytes() != written_content
                if is_edited:
                    save_params(old_params, base=params)
                _restore_files(old_contents, restore_params=not is_edited)
                raise LookoutError(f"{failure} (this command's changes to {layout.PARAMS} are undone)") from failure
            raise


def _add_sources(params: Params, origins: Origins, changes: ConfigChanges) -> tuple[Params, dict[str, Path]]:
    added_directories = {}
    for directory in changes.directories:
        params, name = add_source(params, origins, directory, changes.source_flags)
        added_directories[name] = directory
    return params, added_directories


def _apply_changes(changes: ConfigChanges, old_params: Params, checker: SourceChecker) -> Params:
    origins = Origins.load()
    params, added_directories = _add_sources(old_params, origins, changes)
    if changes.add_recordings:
        params, watch_directories = update_watch_sources(params, origins)
        added_directories |= watch_directories
    if changes.needs_models:
        params = apply_assignments(apply_preset(params, changes.preset), changes.assignments)
        _check_training(params, old_params)
    params = add_input_files(params, origins)
    checker.check_sources(added_directories, params, old_params)
    old_origins = Origins.load()
    # Before copying, so that after an interruption the same command resumes this copy and starts no second one.
    replace(old_origins, sources=origins.sources).save()
    # The recorder's size limit and an undone verdict delete files, which must not stop a scheduled run.
    watch_names = map(origins.find_source_name, (layout.RECORDED_FOOTAGE, layout.VERDICTS))
    confirmed_names = list(added_directories) if changes.accept_deletions else []
    try:
        refresh_copies(params, origins, [*confirmed_names, *filter(None, watch_names)])
    except LookoutError:
        for name in added_directories.keys() - old_origins.sources.keys() - old_params.sources.keys():
            discard_copy(name)
        old_origins.save()
        raise
    finally:
        remove_unpacked_archives()
    origins.save()
    checker.keep_cache()
    return params


def _check_training(params: Params, old_params: Params) -> None:
    """Raise LookoutError, before they are saved, for settings that would stop a train stage."""
    has_footage = any(source.footage for source in params.sources.values())
    if not (params.models or (params.change and has_footage)):
        raise LookoutError("models: there is none to train; add one with --set models.NAME.architecture=scout")
    for recipe in params.models.values():
        params.resolve_recipe(recipe)
    if params.launcher is not None:
        _check_launcher(params.launcher)
    weights = get_weights_path(params.warm_start)
    if params.warm_start != old_params.warm_start or (weights and weights.exists()):
        check_warm_start(params.warm_start, params.models)
    for name, recipe in params.models.items():
        if recipe.device == "cuda" and getattr(old_params.models.get(name), "device", None) != "cuda":
            import torch

            if not torch.cuda.is_available():
                raise LookoutError(f"models.{name}.device: cuda is set, but this machine has no usable GPU")


def _check_launcher(launcher: str) -> None:
    try:
        program = shlex.split(launcher)[0]
    except ValueError, IndexError:
        raise LookoutError(f"launcher: {launcher!r} is not a command") from None
    if not (shutil.which(program, path=Path(sys.executable).parent) or shutil.which(program)):
        raise LookoutError(f"launcher: {program}: no such program")


def _restore_files(old_contents: dict[Path, bytes], restore_params: bool) -> None:
    """Restore the file origins, and params.yaml if `restore_params` is set, from `old_contents`."""
    if restore_params and layout.PARAMS in old_contents:
        with open_atomic(layout.PARAMS) as file:
            file.write(old_contents[layout.PARAMS])
    elif restore_params:
        layout.PARAMS.unlink()
    # The origins of new sources stay, so that adding the directory again finds its copy.
    origins = Origins.load()
    origins.files = Origins(**json.loads(old_contents.get(layout.ORIGINS, b"{}"))).files
    origins.save()
