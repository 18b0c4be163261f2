"""A fixed view's recent frames: downscaled, aligned to each other, and selected by their age in seconds."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from fire_core.vision.images import Image

LAGS = (60, 240, 600, 1500)  # seconds before the current frame
MAX_AGE = 3000  # seconds; across a longer gap the light has changed too much to compare frames
PIXEL_BINNING = 2  # averaging 2x2 pixels halves sensor and JPEG noise, which is as strong as a young plume
OUTPUT_STRIDE = 4  # binned pixels per cell of the model's output
SIZE_MULTIPLE = 8  # of the height and width of its input

_DIFFERENCE_GAIN = 4  # a byte then saturates at 32 grey levels, so a passing vehicle does not outweigh faint smoke
_LAG_TOLERANCE = 0.75  # a frame serves a lag from this fraction of it, because frame intervals jitter
_KEYFRAME_SECONDS = 300
_MIN_TRACKED_POINTS = 8
_MIN_SHIFT = 0.1  # pixels; below it, interpolation adds more error than it removes


@dataclass(frozen=True, eq=False)
class StoredFrame:
    time: float
    image: Image  # binned
    offset_xy: NDArray[np.float64]


def compute_binned_size(size_wh: tuple[int, int], max_size: int) -> tuple[int, int]:
    """Return the size at which frames of `size_wh` are compared, by a model trained up to a long side of `max_size`."""
    scale = min(1, max_size / max(size_wh)) / PIXEL_BINNING
    return max(1, round(size_wh[0] * scale)), max(1, round(size_wh[1] * scale))


def bin_frame(image: Image, max_size: int) -> Image:
    """Return `image` at its binned size."""
    size_wh = compute_binned_size((image.shape[1], image.shape[0]), max_size)
    return np.asarray(cv2.resize(image, size_wh, interpolation=cv2.INTER_AREA))


def select_lagged_indices(times: Sequence[float], index: int, lags: Sequence[float] = LAGS) -> list[int]:
    """Return, for each lag, the index of the earlier frame to compare `times[index]` with. `times` is ascending.

    A lag that is longer than the history gets the oldest frame within MAX_AGE, which may be `index` itself.
    """
    oldest = bisect_right(times, times[index] - MAX_AGE)
    indices = []
    for lag in lags:
        end = max(oldest + 1, bisect_right(times, times[index] - _LAG_TOLERANCE * lag, hi=index))
        after = min(end - 1, max(oldest, bisect_right(times, times[index] - lag, hi=index)))
        indices.append(min(max(oldest, after - 1), after, key=lambda i: abs(times[index] - times[i] - lag)))
    return indices


def shift_image(image: Image, shift_xy: NDArray[np.float64]) -> Image:
    """Return `image` translated by `shift_xy` pixels, with its edge pixels repeated."""
    if np.abs(shift_xy).max() < _MIN_SHIFT:
        return image
    matrix = np.array([[1, 0, shift_xy[0]], [0, 1, shift_xy[1]]])
    return np.asarray(cv2.warpAffine(image, matrix, image.shape[1::-1], borderMode=cv2.BORDER_REPLICATE))


class ShakeTracker:
    """Measures a view's translation as the median flow of corners, which ignores clouds and text overlays."""

    def __init__(self, last_frame: StoredFrame | None = None) -> None:
        """`last_frame` continues the offsets of an earlier tracker."""
        self._offset_xy = self._keyframe_offset_xy = last_frame.offset_xy if last_frame else np.zeros(2)
        self._keyframe: Image | None = None
        self._keyframe_time = 0.0
        self._corners: NDArray[np.float32] | None = None
        if last_frame:
            self.measure_offset(last_frame.time, last_frame.image)

    def measure_offset(self, time: float, image: Image) -> NDArray[np.float64]:
        """Return how far the scene in `image` is displaced, in pixels. Only differences between offsets are defined."""
        grey = np.asarray(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY), np.uint8)
        shift_xy = self._measure_shift(grey)
        if shift_xy is not None:
            self._offset_xy = self._keyframe_offset_xy + shift_xy
        if shift_xy is None or time - self._keyframe_time >= _KEYFRAME_SECONDS:
            self._keyframe, self._keyframe_time, self._keyframe_offset_xy = grey, time, self._offset_xy
            self._corners = cv2.goodFeaturesToTrack(grey, 48, 0.003, max(grey.shape) / 20)  # type: ignore[assignment]
        return self._offset_xy

    def _measure_shift(self, grey: Image) -> NDArray[np.float64] | None:
        if self._keyframe is None or self._corners is None:
            return None
        # Lucas-Kanade assumes constant brightness, so an exposure change would read as motion.
        gain = cv2.mean(self._keyframe)[0] / max(1.0, cv2.mean(grey)[0])
        moved, is_tracked, _ = cv2.calcOpticalFlowPyrLK(  # type: ignore[call-overload]
            self._keyframe, cv2.convertScaleAbs(grey, alpha=gain), self._corners, None, winSize=(11, 11), maxLevel=2
        )
        flows = (moved - self._corners)[is_tracked > 0]
        return np.median(flows, axis=0).astype(np.float64) if len(flows) >= _MIN_TRACKED_POINTS else None


def encode_frames(frames: Sequence[Image]) -> Image:
    """Return the change model's (H, W, 3 * len(frames)) input from aligned frames, the current one first.

    The channels are the current frame, then its difference from each earlier frame, amplified and centred on 128.
    """
    current, *earlier = frames
    size_wh = current.shape[1], current.shape[0]
    current_level, *earlier_levels = (_compute_local_level(frame) for frame in frames)
    channels: list[cv2.typing.MatLike] = [current]
    for frame, level in zip(earlier, earlier_levels, strict=True):
        # Exposure, haze and sunlight change whole regions at once, so each region is matched to the current frame.
        matched = cv2.multiply(frame, cv2.resize(current_level / level, size_wh), dtype=cv2.CV_32F)
        channels.append(cv2.addWeighted(current, _DIFFERENCE_GAIN, matched, -_DIFFERENCE_GAIN, 128, dtype=cv2.CV_8U))
    return np.asarray(cv2.merge(channels))


def _compute_local_level(frame: Image) -> NDArray[np.float32]:
    """Return the positive mean colour of the 56 x 56 pixels around each 8 x 8 block."""
    size_wh = [max(1, side // 8) for side in frame.shape[1::-1]]
    blocks = cv2.resize(frame, size_wh, interpolation=cv2.INTER_AREA)
    return np.asarray(cv2.boxFilter(blocks, cv2.CV_32F, (7, 7)) + 1, np.float32)


def build_model_inputs(current: StoredFrame, earlier: Sequence[StoredFrame]) -> tuple[Image, NDArray[np.float32]]:
    """Return the encoded frames, padded to SIZE_MULTIPLE, and the earlier frames' ages in seconds."""
    frames = [current.image, *(shift_image(frame.image, current.offset_xy - frame.offset_xy) for frame in earlier)]
    bottom, right = (-side % SIZE_MULTIPLE for side in current.image.shape[:2])
    if bottom or right:
        frames = [np.asarray(cv2.copyMakeBorder(frame, 0, bottom, 0, right, cv2.BORDER_REPLICATE)) for frame in frames]
    return encode_frames(frames), np.array([current.time - frame.time for frame in earlier], np.float32)
