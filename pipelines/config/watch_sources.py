"""The two sources that watching produces: recorded footage and verdicts.

Neither the watcher nor the console can take the workspace lock, so each run brings these up to date and adds them.
"""

from contextlib import closing
from pathlib import Path
from typing import Any

from fire_core.data.source import SourceSettings, read_source
from fire_core.data.verdicts import VerdictRecord
from fire_core.errors import LookoutError
from fire_core.events.verdict_source import copy_verdicts, read_verdicts
from fire_core.logs import log_message
from fire_core.watching.recorder import withhold_segments
from pipelines.config.event_store import open_event_store
from pipelines.config.inputs import add_source
from pipelines.config.mirror import has_files
from pipelines.config.origins import Origins
from pipelines.config.params import Params
from pipelines.workspace import layout


def update_watch_sources(params: Params, origins: Origins) -> tuple[Params, dict[str, Path]]:
    """Return `params` with those of the two sources that have footage, and their directories by source name."""
    verdicts = _update_verdicts()
    # Any camera may have a fire in view without alerting. Expected smoke is small, and recurs daily.
    periods = [
        (None if verdict.verdict == "fire" else verdict.camera, verdict.start, verdict.end)
        for verdict in verdicts
        if verdict.verdict != "false"
    ]
    withheld_count = withhold_segments(layout.RECORDED_FOOTAGE, periods)
    if withheld_count:
        log_message(f"Recorded segments that are not used, because smoke was confirmed near them: {withheld_count:,}")

    directories: dict[str, Path] = {}
    recordings, flags = layout.RECORDED_FOOTAGE, {"footage": True, "negatives": True}
    if withheld_count and not has_files(recordings):  # the workspace's copy would be used in its place
        params = _remove_source(params, origins, recordings)
    elif recordings.is_dir() and origins.find_source_name(recordings) not in params.sources:
        params = _add_if_readable(params, origins, recordings, flags, directories)
    if verdicts and params.is_demo:
        log_message("Not using the verdicts yet: the demo trains on generated data only. Add a source.")
    elif verdicts:
        params = _add_if_readable(params, origins, layout.VERDICTS, {"footage": True}, directories)
    elif layout.VERDICTS.is_dir() and not has_files(layout.VERDICTS):  # each one was undone
        params = _remove_source(params, origins, layout.VERDICTS)
    return params, directories


def _update_verdicts() -> list[VerdictRecord]:
    """Copy the store's verdicts to their directory, and return all that it has. A failing store stops no run."""
    try:
        with closing(open_event_store()) as store:
            if store.exists:
                copy_verdicts(store, layout.VERDICTS)
    except LookoutError as error:
        log_message(f"Not taking up new verdicts: {error}")
    return list(read_verdicts(layout.VERDICTS).values())


def _add_if_readable(
    params: Params, origins: Origins, directory: Path, flags: dict[str, Any], directories: dict[str, Path]
) -> Params:
    try:
        read_source(directory.name, directory, SourceSettings(**flags), layout.CACHE)
    except LookoutError as error:  # such as a recording that has only just begun
        log_message(f"Not using {directory}/ yet: {error}")
        return _remove_source(params, origins, directory)
    params, name = add_source(params, origins, directory, flags)
    directories[name] = directory
    return params


def _remove_source(params: Params, origins: Origins, directory: Path) -> Params:
    removed_name = origins.find_source_name(directory)
    sources = {name: settings for name, settings in params.sources.items() if name != removed_name}
    return params.model_copy(update={"sources": sources})
