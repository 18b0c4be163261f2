"""A camera's state (ok, dead, behind, dark or frozen), and the record of it that survives a restart."""

import os
import statistics
import zlib
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, get_args

import cv2
import numpy as np
from numpy.typing import NDArray

from fire_core.fingerprint import compute_digest
from fire_core.logs import log_message
from fire_core.storage import open_atomic
from fire_core.vision.images import Image
from fire_core.watching.settings import AlertSettings

State = Literal["ok", "dead", "behind", "dark", "frozen"]

_ASSUMED_FRAME_INTERVAL = 60.0  # seconds, until the camera's own is measured
_STALL_FRAME_COUNT = 2.5
_OVERRUN_INTERVAL_COUNT = 3
_MIN_OVERRUN_SECONDS = 2

_OVERLAY_FRACTION = 0.15  # of the height, at the top and at the bottom, where cameras draw their clock
_GRID_WH = (32, 16)
# In grey levels. H.264 moves a frozen image's cell means by up to about 1.2; on calm tower footage, some cell
# moves by at least 1.3 in five minutes.
_CELL_TOLERANCE = 1.25
# Sensor noise leaves at most 52% of the pixels of consecutive frames equal on that footage.
_DUPLICATE_PIXEL_FRACTION = 0.6
_CHECKSUM_HISTORY = 256  # a camera can be stuck in a loop of several images
_DARK_LEVEL, _LIT_LEVEL = 24, 32  # two thresholds, so that the state does not oscillate at dusk


class ImageMonitor:
    """Measures for how long a camera's images have been dark or unchanged, ignoring the overlay rows."""

    def __init__(self) -> None:
        self.has_changed = self.is_dark = False
        self._checksums: deque[int] = deque(maxlen=_CHECKSUM_HISTORY)
        self._previous_pixels: NDArray[np.uint8] = np.empty(0, np.uint8)
        self._reference_cells: NDArray[np.float32] | None = None
        self._last_time = self._last_lit_time = self._last_change_time = 0.0
        self._last_duplicate_time = -np.inf

    def record_image(self, image: Image, now: float) -> None:
        """Update the times at which the images were last lit, changed and duplicated."""
        margin, stride = int(image.shape[0] * _OVERLAY_FRACTION), max(1, image.shape[1] // 640)
        scene = image[margin : -margin or None : stride, ::stride]
        pixels = np.asarray(cv2.cvtColor(scene, cv2.COLOR_BGR2GRAY), np.uint8)
        cells = np.asarray(cv2.resize(pixels.astype(np.float32), _GRID_WH, interpolation=cv2.INTER_AREA), np.float32)
        checksum = zlib.crc32(pixels.tobytes())
        is_first, is_repeat = self._reference_cells is None, checksum in self._checksums
        if not is_repeat:
            self._checksums.append(checksum)
        if is_repeat or (
            pixels.shape == self._previous_pixels.shape
            and np.mean(pixels == self._previous_pixels) >= _DUPLICATE_PIXEL_FRACTION
        ):
            self._last_duplicate_time = now
        # The reference is the image at the last change, so slow drift in the lighting accumulates.
        if self._reference_cells is None or (
            not is_repeat and np.abs(cells - self._reference_cells).max() > _CELL_TOLERANCE
        ):
            self._reference_cells, self._last_change_time, self.has_changed = cells, now, not is_first
        self.is_dark = bool(np.percentile(cells, 99) < (_LIT_LEVEL if self.is_dark else _DARK_LEVEL))
        if is_first or not self.is_dark:
            self._last_lit_time = now
        if self.is_dark:  # black frames are identical on a working camera too
            self._last_change_time = now
        self._previous_pixels, self._last_time = pixels, now

    def get_state(self, duration: float) -> State:
        """Return `dark` or `frozen` if the images have been so for more than `duration` seconds, else `ok`."""
        if self._last_time - self._last_lit_time > duration:
            return "dark"
        is_unchanged = self._last_time - self._last_change_time > duration
        return "frozen" if is_unchanged and self._last_time - self._last_duplicate_time <= duration else "ok"


class Health:
    """Derives one camera's state from its frames. Times are seconds on a monotonic clock, or on a recording's own."""

    def __init__(
        self, settings: AlertSettings, now: float, previous_state: State = "ok", frame_intervals: Iterable[float] = ()
    ) -> None:
        self._settings, self._previous_state = settings, previous_state
        self._images = ImageMonitor()
        self._frame_intervals = deque(frame_intervals, maxlen=3)
        self._overruns: deque[bool] = deque(maxlen=3)
        self._is_behind = False
        self._last_frame_time = self._idle_start_time = now
        self._busy_start_time: float | None = None
        self.frame_count = 0

    @property
    def measured_stall_timeout(self) -> float:
        """`dead_after`, or 2.5 times the camera's measured frame interval if that is longer."""
        frame_interval = statistics.median_low(self._frame_intervals or [0])
        return max(self._settings.dead_after, _STALL_FRAME_COUNT * frame_interval)

    @property
    def stall_timeout(self) -> float:
        """The seconds without a frame after which the camera is dead. An unmeasured camera is assumed to be slow."""
        if self.frame_count and len(self._frame_intervals) < 2:
            frame_interval = max(_ASSUMED_FRAME_INTERVAL, self._settings.interval)
            return max(self.measured_stall_timeout, _STALL_FRAME_COUNT * frame_interval)
        return self.measured_stall_timeout

    def record_frame(self, image: Image, now: float, is_backlog: bool = False) -> None:
        """Record a frame. One that arrived together with the previous one (`is_backlog`) gives no frame interval."""
        if self.frame_count and not is_backlog:
            self._frame_intervals.append(now - self._last_frame_time)
        self.frame_count += 1
        self._last_frame_time = now
        if self._busy_start_time is None:  # a recording, whose clock is unrelated to the constructor's
            self._idle_start_time = now
        self._images.record_image(image, now)

    def start_processing(self, now: float) -> None:
        """Record that decoding and inference of a frame began at `now`."""
        self._busy_start_time = now

    def cancel_processing(self) -> None:
        """End processing that produced no frame, which must not reset the stall timer."""
        self._busy_start_time = None

    def finish_processing(self, now: float, has_dropped_frames: bool = False) -> None:
        """Two overruns in the last three frames set the `behind` state, and none in three clears it."""
        self._overruns.append(has_dropped_frames or self._is_overrun(now))
        self._is_behind = sum(self._overruns) >= (1 if self._is_behind else 2)
        self._idle_start_time, self._busy_start_time = now, None

    def get_state(self, now: float) -> State | None:
        """Return the state, or None while there is no evidence for or against `previous_state`."""
        if self._busy_start_time is None:
            if now - self._idle_start_time > self.stall_timeout:
                return "dead"
        elif self._is_overrun(now, factor=_OVERRUN_INTERVAL_COUNT):  # do not wait for a very slow frame to finish
            self._is_behind = True
        if self._is_behind:
            return "behind"
        if (state := self._images.get_state(self._settings.frozen_after)) != "ok":
            return state
        is_unresolved = {
            "frozen": not self._images.has_changed,
            "dark": self._images.is_dark,
            "behind": len(self._overruns) < 3,
        }
        if not self.frame_count or is_unresolved.get(self._previous_state, False):
            return None
        self._previous_state = "ok"
        return "ok"

    def reset_baseline(self, reported_state: State) -> None:
        """Stop waiting for evidence about `previous_state`, because `reported_state` has replaced it."""
        if reported_state != self._previous_state:
            self._previous_state = "ok"

    def _is_overrun(self, now: float, factor: float = 1) -> bool:
        """Return whether the current frame has taken several intervals, and longer than the wait for it."""
        if self._busy_start_time is None:
            return False
        limit = factor * max(_MIN_OVERRUN_SECONDS, _OVERRUN_INTERVAL_COUNT * self._settings.interval)
        return now - self._busy_start_time > max(limit, self._busy_start_time - self._idle_start_time)


class StateStore:
    """The last reported state of each camera, as one file for each camera that is not `ok`."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def load_state(self, camera: str) -> State:
        """Return the last reported state of `camera`, or `ok` if none is stored."""
        try:
            stored = self._get_path(camera).read_text(errors="replace")
        except OSError:
            return "ok"
        return next((state for state in get_args(State) if state == stored), "ok")

    def save_state(self, camera: str, state: State) -> None:
        """Store `state`. A write error is logged, and not raised."""
        try:
            if state == "ok":
                self._get_path(camera).unlink(missing_ok=True)
            else:
                with open_atomic(self._get_path(camera)) as file:
                    file.write(state.encode())
        except OSError as error:
            log_message(f"{camera}: cannot save the state in {self._directory}: {error.strerror}")

    def _get_path(self, camera: str) -> Path:
        return self._directory / compute_digest(os.fsencode(camera))
