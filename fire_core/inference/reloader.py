"""Reload a model when the link to a workspace's champion changes."""

import os
import time
from collections.abc import Callable
from pathlib import Path

from fire_core.errors import LookoutError

RETRY_SECONDS = 30


class BundleReloader[Model]:
    def __init__(self, link: Path, load: Callable[[Path], Model], log: Callable[[str], None]) -> None:
        """`load` takes a bundle directory. `log` receives each distinct load error once."""
        self.error: str | None = None  # why the champion failed to load
        self._link, self._load, self._log = link, load, log
        self._attempted_state: object = None
        self._retry_time = float("inf")

    def load_initial(self) -> Model:
        """Load the champion, raising any error: the caller has no previous model to fall back on."""
        directory, _ = self._attempted_state = self._read_state()
        return self._load(directory)

    def load_if_changed(self) -> Model | None:
        """Return the new champion, or None if it is unchanged or fails to load. A failure is retried later."""
        directory, _ = state = self._read_state()
        if state == self._attempted_state and time.monotonic() < self._retry_time:
            return None
        self._attempted_state, self._retry_time = state, float("inf")
        try:
            model = self._load(directory)
        except Exception as error:  # no error in the new model may stop the current one
            self._retry_time = time.monotonic() + RETRY_SECONDS
            reason = str(error) if isinstance(error, LookoutError) else f"{type(error).__name__}: {error}"
            relative_reason = reason.replace(f"{directory.parent.parent}/", "")
            message = f"the champion cannot be loaded: {' '.join(relative_reason.splitlines())}"
            if message != self.error:
                self._log(f"Keeping the last model, as {message}")
            self.error = message
            return None
        self.error = None
        return model

    def _read_state(self) -> tuple[Path, object]:
        directory = Path(os.path.realpath(self._link))
        return directory, _read_file_stats(directory)


def _read_file_stats(directory: Path) -> set[tuple[str, int, int]] | None:
    """Return each file's name, inode and mtime: a version can be downloaded again under the same path."""
    try:
        return {(entry.name, entry.inode(), entry.stat().st_mtime_ns) for entry in os.scandir(directory)}
    except OSError:
        return None
