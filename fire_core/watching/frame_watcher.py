"""The watcher for a Python program that reads a camera's frames itself."""

import math
import time
from pathlib import Path

import numpy as np

from fire_core.errors import LookoutError
from fire_core.logs import log_message
from fire_core.vision.images import Image
from fire_core.watching.alerts import Alert
from fire_core.watching.health import State
from fire_core.watching.model import ModelReloader
from fire_core.watching.settings import AlertSettings, Camera
from fire_core.watching.streams import Frame
from fire_core.watching.watcher import CameraMonitor, WatchStorage

_INTERVAL_TOLERANCE = 0.9  # frames that are one interval apart jitter, and must not be skipped alternately


class Watcher:
    """Applies the alert rule of `lookout watch` to one camera's frames, in the calling thread. Not thread-safe."""

    def __init__(
        self,
        model: "str | int | Path | Watcher" = "champion",
        name: str = "camera",
        settings: AlertSettings | None = None,
        *,
        tiled: bool = False,
    ) -> None:
        """`model` is as in `Detector.load`, or another Watcher, whose loaded model and tiling are then shared."""
        self._reloader: ModelReloader = (
            model._reloader if isinstance(model, Watcher) else ModelReloader(_format_model(model), tiled)
        )
        camera = Camera(name=name, source=name, **(settings or AlertSettings()).model_dump())  # type: ignore[arg-type]
        self._listener = _AlertCollector()
        self._monitor = CameraMonitor(camera, self._reloader, self._listener, WatchStorage())
        self._last_timestamp = -math.inf

    def process_frame(self, image: Image, timestamp: float | None = None) -> list[Alert]:
        """Return the alerts that `image` starts. `timestamp` is its Unix time, by default now.

        A frame that follows the last processed one by less than the `interval` setting is skipped.
        """
        if not (isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.shape[2:] == (3,) and image.size):
            raise LookoutError("image: expected a BGR uint8 array of shape (H, W, 3), as cv2.imread returns")
        timestamp = time.time() if timestamp is None else timestamp
        if not math.isfinite(timestamp):
            raise LookoutError(f"timestamp: expected seconds since the Unix epoch, not {timestamp}")
        if 0 <= timestamp - self._last_timestamp < _INTERVAL_TOLERANCE * self._monitor.camera.interval:
            return []
        frame = Frame(timestamp, image.copy())  # a capture library may reuse its buffer
        self._last_timestamp, self._listener.alerts = timestamp, []
        self._monitor.process_frame(frame, timestamp)
        return self._listener.alerts


class _AlertCollector:
    def __init__(self) -> None:
        self.alerts: list[Alert] = []

    def report_alert(self, alert: Alert) -> None:
        self.alerts.append(alert)

    def report_state(self, camera: str, state: State, reason: str) -> None:
        log_message(f"{camera}: {state}, {reason}")


def _format_model(model: str | int | Path) -> str:
    """Return `model` as text. A Path is made absolute, so that one named `3` is not read as a version."""
    return str(model.absolute()) if isinstance(model, Path) else str(model)
