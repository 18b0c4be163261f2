"""`watch --record`: keeps negative footage from live cameras, to train the change model on.

A segment is about an hour of one view, at one frame a minute, in CAMERA/START_VIEW_WEATHER/<Unix time>.jpg. Frames
wait in a hidden directory until ALERT_LEAD_SECONDS have passed without an event.
"""

import os
import re
import shutil
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import cv2

from fire_core.data.footage import build_directory_name
from fire_core.logs import log_message
from fire_core.storage import open_atomic
from fire_core.vision.history import MAX_AGE
from fire_core.vision.images import Image, encode_image, get_size_wh, resize_long_side
from fire_core.watching.streams import Frame

FRAME_INTERVAL_SECONDS = 55  # a camera that gives a frame a minute is not exact
SEGMENT_SECONDS, MIN_SEGMENT_SECONDS = 3600, 600
ALERT_LEAD_SECONDS = 1800  # a plume can be visible for this long before it raises an alert
EVENT_COOLDOWN_SECONDS = 3 * 3600  # and it can outlast the model's last detection

_MAX_SIDE = 1920
_JPEG_QUALITY = 92
_HOURS_PER_STRATUM = 3
_SEGMENT_NAME = re.compile(r"\.?(\d+)_(view\d+_[a-z]+-[a-z]+)")  # a leading dot hides it from training


class FootageArchive:
    """The segments of all cameras in `directory`, limited to `max_bytes`. Thread-safe."""

    def __init__(self, directory: Path, max_bytes: float) -> None:
        self.directory, self._max_bytes = directory, max_bytes
        self._lock = threading.Lock()

    def add_segment(self, source: Path, destination: Path) -> bool:
        """Move `source` to `destination`, after evicting segments to fit. Return False if it is itself evicted."""
        with self._lock:
            segments = _list_segments(self.directory)
            sizes = {path: _measure_bytes(path) for path in segments} | {destination: _measure_bytes(source)}
            is_kept = not destination.exists() and sizes[destination] <= self._max_bytes
            while is_kept and sum(sizes.values()) > self._max_bytes:
                evicted = _select_redundant_segment(list(sizes))
                del sizes[evicted]
                if is_kept := evicted != destination:
                    shutil.rmtree(evicted.rename(source.with_name("evicted")))  # a reader never sees half a segment
            if is_kept:
                source.rename(destination)
            else:
                shutil.rmtree(source)
            return is_kept


def withhold_segments(directory: Path, smoke_periods: Sequence[tuple[str | None, float, float]]) -> int:
    """Hide the segments near `smoke_periods`, restore the others, and return how many are hidden.

    A period is a camera's name, or None for all cameras, with a start and an end.
    """
    periods = [(camera and build_directory_name(camera), start, end) for camera, start, end in smoke_periods]
    hidden_count = 0
    for path in _list_segments(directory):
        name = path.name.lstrip(".")
        first_time = int(name.partition("_")[0])
        is_hidden = any(
            camera in (None, path.parent.name)
            and start - EVENT_COOLDOWN_SECONDS - SEGMENT_SECONDS < first_time < end + EVENT_COOLDOWN_SECONDS
            for camera, start, end in periods
        )
        with suppress(FileNotFoundError):  # the recorder has just evicted it
            path.rename(path.with_name("." * is_hidden + name))
            hidden_count += is_hidden
    return hidden_count


def _list_segments(directory: Path) -> list[Path]:
    return [path for path in directory.glob("*/*") if _SEGMENT_NAME.fullmatch(path.name)]


def _measure_bytes(directory: Path) -> int:
    return sum(entry.stat().st_size for entry in os.scandir(directory))


def _select_redundant_segment(segments: list[Path]) -> Path:
    """Return the segment that is closest to its predecessor, in the largest stratum of view, weather and hour."""
    strata = defaultdict(list)
    for path in segments:
        start, conditions = path.name.lstrip(".").split("_", 1)
        hour_index = time.localtime(int(start)).tm_hour // _HOURS_PER_STRATUM
        strata[path.parent, conditions, hour_index].append((int(start), path))
    ranks = {}
    for members in map(sorted, strata.values()):
        for index, (start_time, path) in enumerate(members):
            ranks[path] = -len(members), start_time - members[index - 1][0] if index else float("inf"), start_time
    return min(ranks, key=ranks.__getitem__)


def _classify_weather(image: Image) -> str:
    """Return a coarse class of the brightness and the contrast of `image`."""
    mean, deviation = (value.item() for value in cv2.meanStdDev(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)))
    brightness = "dark" if mean < 40 else "dim" if mean < 100 else "bright"
    return f"{brightness}-{'foggy' if deviation < 20 else 'hazy' if deviation < 45 else 'clear'}"


@dataclass(frozen=True)
class _PendingFrame:
    time: float
    file: Path
    size_wh: tuple[int, int]
    weather: str


class CameraRecorder:
    """Collects one camera's frames into segments. Errors are logged, and never stop the camera's alerts."""

    def __init__(self, archive: FootageArchive, camera: str) -> None:
        self._archive, self._camera = archive, camera
        self._directory = archive.directory / build_directory_name(camera)
        self._pending_directory, self._event_file = self._directory / ".pending", self._directory / ".last-event"
        self._pending: dict[int, list[_PendingFrame]] = {}  # by view
        self._last_event_time, self._last_error = float("-inf"), ""
        shutil.rmtree(self._pending_directory, ignore_errors=True)  # left by a process that was killed
        with suppress(OSError, ValueError):
            self._last_event_time = float(self._event_file.read_text())

    def record_frame(self, frame: Frame, view_id: int, is_usable: bool, has_open_event: bool) -> None:
        """Store `frame` if one is due. An unusable frame, moved or frozen, ends the segment of its view."""
        try:
            if has_open_event:
                self._record_event(frame.time)
            for pending_id, frames in list(self._pending.items()):
                is_changed = pending_id == view_id and (not is_usable or frames[-1].size_wh != get_size_wh(frame.image))
                if is_changed or not 0 <= frame.time - frames[-1].time < MAX_AGE:
                    self._end_segment(pending_id)
            if is_usable and abs(frame.time - self._last_event_time) > EVENT_COOLDOWN_SECONDS:
                self._add_frame(frame, view_id)
        except OSError as error:
            self._discard_pending(error)

    def close(self) -> None:
        """Keep the frames that are older than ALERT_LEAD_SECONDS, and delete the others."""
        try:
            for view_id in list(self._pending):
                self._end_segment(view_id)
        except OSError as error:
            self._discard_pending(error)

    def _record_event(self, frame_time: float) -> None:
        if abs(frame_time - self._last_event_time) >= FRAME_INTERVAL_SECONDS:
            self._last_event_time = frame_time
            self.close()
            with open_atomic(self._event_file) as file:
                file.write(repr(frame_time).encode())

    def _add_frame(self, frame: Frame, view_id: int) -> None:
        frames = self._pending.get(view_id, [])
        if frames and frame.time - frames[-1].time < FRAME_INTERVAL_SECONDS:
            return
        image = resize_long_side(frame.image, min(_MAX_SIDE, max(frame.image.shape[:2])))
        path = self._pending_directory / str(view_id) / f"{frame.time:.0f}.jpg"
        with open_atomic(path) as file:
            file.write(encode_image(image, ".jpg", [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY]))
        frames.append(_PendingFrame(frame.time, path, get_size_wh(frame.image), _classify_weather(image)))
        if frame.time - frames[0].time > SEGMENT_SECONDS + ALERT_LEAD_SECONDS:
            frames = self._publish_frames(view_id, frames)
        self._pending[view_id] = frames

    def _end_segment(self, view_id: int) -> None:
        self._publish_frames(view_id, self._pending.pop(view_id))
        shutil.rmtree(self._pending_directory / str(view_id))

    def _publish_frames(self, view_id: int, frames: list[_PendingFrame]) -> list[_PendingFrame]:
        """Archive the `frames` that precede the last by over ALERT_LEAD_SECONDS, and return the others."""
        negatives = [frame for frame in frames if frames[-1].time - frame.time > ALERT_LEAD_SECONDS]
        if len(negatives) > 2 and negatives[-1].time - negatives[0].time >= MIN_SEGMENT_SECONDS:
            segment = self._pending_directory / "segment"
            segment.mkdir()
            for frame in negatives:
                frame.file.rename(segment / frame.file.name)
            name = f"{negatives[0].time:.0f}_view{view_id}_{negatives[len(negatives) // 2].weather}"
            if self._archive.add_segment(segment, self._directory / name):
                log_message(f"{self._camera}: recorded {len(negatives)} frames in {self._directory / name}")
            return frames[len(negatives) :]
        for frame in negatives:
            frame.file.unlink()
        return frames[len(negatives) :]

    def _discard_pending(self, error: OSError) -> None:
        self._pending.clear()
        shutil.rmtree(self._pending_directory, ignore_errors=True)
        if (message := f"{self._camera}: cannot record in {self._directory}: {error.strerror}") != self._last_error:
            self._last_error = message
            log_message(message)
