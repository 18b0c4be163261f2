"""Read the sources that a command adds before anything is written, so that a refusal leaves nothing behind."""

import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path

from fire_core.data.metadata import get_temporary_cache, move_cache
from fire_core.data.source import read_source
from fire_core.data.source_summary import describe_counts, summarise_readings
from fire_core.logs import log_message
from pipelines.config.params import Params
from pipelines.workspace import layout


class SourceChecker:
    """Reads each source once. What it decodes is cached outside the workspace until `keep_cache`."""

    def __init__(self) -> None:
        self._checked: set[tuple[str, str]] = set()  # names, with their settings as JSON
        self._cache_directory: Path | None = None

    def check_sources(self, paths: Mapping[str, Path], params: Params, old_params: Params) -> None:
        """Read and count those of `paths`, by name, whose settings are new. Raise LookoutError if one is unusable."""
        for name, path in paths.items():
            settings = params.sources.get(name)
            if settings is None or settings == old_params.sources.get(name):
                continue
            if (key := (name, settings.model_dump_json())) not in self._checked:
                was_read = name in old_params.sources or path in (layout.RECORDED_FOOTAGE, layout.VERDICTS)
                cache_directory = layout.CACHE if was_read and layout.CACHE.is_dir() else self._get_cache_directory()
                summary = summarise_readings([read_source(name, path, settings, cache_directory)])
                hint = " `lookout data check` lists the problems." if summary["problems"] else ""
                log_message(f"Source {name}: {describe_counts(summary)}.{hint}")
                self._checked.add(key)

    def keep_cache(self) -> None:
        """Move the cache into the workspace, so that the merge decodes no image again."""
        if self._cache_directory:
            move_cache(self._cache_directory, layout.CACHE)
            shutil.rmtree(self._cache_directory)

    def _get_cache_directory(self) -> Path:
        self._cache_directory = self._cache_directory or get_temporary_cache() / uuid.uuid4().hex
        return self._cache_directory
