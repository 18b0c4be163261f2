"""Running the change model on a fixed view's frames, and confirming its output over time."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from zipfile import BadZipFile

import cv2
import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, ValidationError

from fire_core.errors import LookoutError
from fire_core.inference.file_names import CHANGE_INFO_FILE, CHANGE_ONNX_FILE
from fire_core.inference.openvino_backend import CompiledGraph, read_graph
from fire_core.vision.detections import CLASS_NAMES, Detections
from fire_core.vision.history import (
    LAGS,
    MAX_AGE,
    OUTPUT_STRIDE,
    ShakeTracker,
    StoredFrame,
    bin_frame,
    build_model_inputs,
    select_lagged_indices,
)
from fire_core.vision.images import Image, get_size_wh

FORMAT_VERSION = 2  # the thresholds of format 1 were chosen without the noise floor
MIN_FRAME_INTERVAL = 28  # seconds; a distant plume does not change faster, and each frame is a chance of a false alert
MIN_LOGIT = -2.5
MAX_DETECTIONS = 8

_BOX_LOGIT_RANGE = 3  # a box covers the connected cells whose logits are within this of its peak
_THINNING_FRACTION = 0.3  # an older frame is dropped if the gap that it leaves is below this fraction of its age
# The noise floor is a region's usual logit, within these limits. The upper one keeps a slow plume from fading into it.
_FLOOR_LIMITS = -3, 0
_NEUTRAL_FLOOR, _INITIAL_FLOOR = -2, -1.5  # the first changes no score; the second applies without a history
_FLOOR_MIN_AGE = 450  # seconds; later frames may show the young plume that is being scored
_FLOOR_KERNEL = np.ones((5, 5), np.uint8)  # cells
_VIEW_FLOOR_WEIGHT = 0.2  # of the whole view's usual maximum, against the region's own logits

Logits = NDArray[np.float32]


class ChangeInfo(BaseModel):
    """The metadata of a trained change model."""

    format_version: int = FORMAT_VERSION
    width: int
    size: int  # the longest side that it trained at; larger frames are downscaled to it, so that its threshold holds
    trained_on: list[str] = Field(repr=False)  # digests of its training frames
    demo: bool = False


def read_change_info(directory: Path) -> ChangeInfo:
    """Return the metadata of the change model in `directory`."""
    file = directory / CHANGE_INFO_FILE
    try:
        info = ChangeInfo.model_validate_json(file.read_bytes())
    except (OSError, ValidationError) as error:
        raise LookoutError(f"{file}: missing, damaged, or not from Fire Lookout") from error
    if info.format_version > FORMAT_VERSION:
        raise LookoutError(f"{file}: format {info.format_version} is from a newer Fire Lookout; upgrade to open it")
    return info


@dataclass(frozen=True, eq=False)
class _Entry:
    frame: StoredFrame
    logits: Logits | None  # None until the history is long enough to compare the frame


class ChangeHistory:
    """One view's recent frames, thinned with age so that it holds at most about 20. Not thread-safe."""

    def __init__(self, entries: list[_Entry] | None = None) -> None:
        self.entries = entries or []  # oldest first
        self._tracker = ShakeTracker(self.entries[-1].frame if self.entries else None)

    def is_frame_due(self, time: float) -> bool:
        """Return whether a frame at `time` is far enough from the last one to be processed."""
        return not (self.entries and 0 <= time - self.entries[-1].frame.time < MIN_FRAME_INTERVAL)

    def add_frame(self, time: float, image: Image) -> list[_Entry]:
        """Append a binned frame, and return the earlier entry for each of LAGS. The history restarts if it is stale."""
        last = self.entries[-1].frame if self.entries else None
        if last and not (0 <= time - last.time < MAX_AGE and last.image.shape == image.shape):
            self.entries, self._tracker = [], ShakeTracker()
        self.entries.append(_Entry(StoredFrame(time, image, self._tracker.measure_offset(time, image)), None))
        self._drop_old_entries(time)
        times = [entry.frame.time for entry in self.entries]
        return [self.entries[index] for index in select_lagged_indices(times, len(times) - 1)]

    def estimate_noise_floor(self, confirming_entry: _Entry) -> Logits | float:
        """Return each cell's usual logit, which is high where clouds, glints or foliage have resembled smoke before."""
        end_time = min(self.entries[-1].frame.time - _FLOOR_MIN_AGE, confirming_entry.frame.time)
        earlier = [entry.logits for entry in self.entries if entry.logits is not None and entry.frame.time < end_time]
        if not earlier:
            return _INITIAL_FLOOR
        region_floor = np.mean([cv2.dilate(logits, _FLOOR_KERNEL) for logits in earlier], 0).clip(*_FLOOR_LIMITS)
        view_floor = np.median([logits.max() for logits in earlier]).clip(*_FLOOR_LIMITS)
        return np.asarray(region_floor + _VIEW_FLOOR_WEIGHT * (view_floor - region_floor), np.float32)

    def to_bytes(self) -> bytes:
        """Return the frames as an npz file. Logits are left out, because the model may differ after a restart."""
        frames, file = [entry.frame for entry in self.entries], io.BytesIO()
        np.savez(
            file,
            times=[frame.time for frame in frames],
            images=[frame.image for frame in frames],
            offsets_xy=[frame.offset_xy for frame in frames],
        )
        return file.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """Return the history that `to_bytes` stored, or an empty one if `content` is damaged."""
        try:
            with np.load(io.BytesIO(content)) as stored:
                columns = zip(stored["times"].tolist(), stored["images"], stored["offsets_xy"], strict=True)
                return cls([_Entry(StoredFrame(*row), None) for row in columns])
        except (BadZipFile, EOFError, KeyError, ValueError):
            return cls()

    def _drop_old_entries(self, time: float) -> None:
        ages = [time - entry.frame.time for entry in self.entries]
        for index in range(len(ages) - 2, -1, -1):
            is_expired = ages[index + 1] >= LAGS[-1]
            if is_expired or (index and ages[index - 1] - ages[index + 1] < _THINNING_FRACTION * ages[index]):
                ages[index] = ages[index + 1]  # so that the next older entry sees its real neighbour
                del self.entries[index]


class ChangeDetector:
    """Finds new smoke in fixed views. Thread-safe, given one ChangeHistory for each view."""

    def __init__(self, directory: Path) -> None:
        self.info = read_change_info(directory)
        self._graph = CompiledGraph(read_graph(directory / CHANGE_ONNX_FILE, ["logits"]))

    def detect(self, history: ChangeHistory, time: float, image: Image) -> Detections | None:
        """Add a frame to `history` and return its smoke, best first, or None if the frame was not compared.

        The scores are confirmed by the previous frame, so one detection above a threshold is an alert.
        """
        if not history.is_frame_due(time):
            return None
        binned = bin_frame(image, self.info.size)
        earlier = history.add_frame(time, binned)
        current = history.entries[-1].frame
        if earlier[0].frame is current:
            return None
        (logits,) = self._graph(*build_model_inputs(current, [entry.frame for entry in earlier]))
        history.entries[-1] = _Entry(current, logits)
        if earlier[0].logits is None:
            return None
        confirmed = _confirm_logits(logits, earlier[0].logits)
        if self.info.format_version > 1:
            confirmed -= history.estimate_noise_floor(earlier[0]) - _NEUTRAL_FLOOR
        return _find_peaks(logits, confirmed).rescale_boxes(get_size_wh(binned), get_size_wh(image))


def _confirm_logits(logits: Logits, previous_logits: Logits) -> Logits:
    """Lower each cell to its mean with the previous frame's neighbourhood, since birds and glints last one frame."""
    return np.minimum(logits, (logits + cv2.dilate(previous_logits, np.ones((3, 3), np.uint8))) / 2)


def _find_peaks(logits: Logits, confirmed: Logits) -> Detections:
    """Return a box, in binned pixels, around each separate peak of `confirmed`. Modifies `confirmed`."""
    boxes, scores = list[NDArray[np.int_]](), list[float]()
    while len(boxes) < MAX_DETECTIONS and (peak := float(confirmed.max())) > MIN_LOGIT:
        row, column = np.unravel_index(confirmed.argmax(), confirmed.shape)
        min_logit = min(logits[row, column], max(MIN_LOGIT, logits[row, column] - _BOX_LOGIT_RANGE))
        is_near_peak = (logits >= min_logit).astype(np.uint8)
        left, top, width, height = cv2.floodFill(is_near_peak, None, (int(column), int(row)), 2, flags=8)[3]  # type: ignore[call-overload]
        confirmed[max(0, top - 2) : top + height + 2, max(0, left - 2) : left + width + 2] = MIN_LOGIT
        boxes.append(np.array([left, top, left + width, top + height]) * OUTPUT_STRIDE)
        scores.append(1 / (1 + np.exp(-peak)))
    return Detections.from_arrays(boxes, [CLASS_NAMES.index("smoke")] * len(boxes), scores)
