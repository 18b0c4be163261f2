"""Crops of a clip for training the change model: which earlier frames they use, and how they are cut and aligned."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from fire_core.data.clip import PackedClip
from fire_core.data.plumes import Floats
from fire_core.vision.history import LAGS, MAX_AGE, OUTPUT_STRIDE, select_lagged_indices

CROP_SIZE = 64  # binned pixels
CELL_COUNT = CROP_SIZE // OUTPUT_STRIDE  # along each side

_SLOW_CAMERA_FRACTION, _SHORT_HISTORY_FRACTION = 0.12, 0.12


@dataclass
class Crop:
    frames: Floats  # (1 + len(LAGS), CROP_SIZE, CROP_SIZE, 3), newest first
    ages: Floats  # (1 + len(LAGS),) seconds
    origin_xy: NDArray[np.float64]  # of the crop in the frame
    zoom: float

    def fill_box(self, cells: NDArray[np.uint8], xyxy: NDArray[np.floating], value: int) -> None:
        """Set the `cells` that a box of the frame touches."""
        low, high = ((xyxy.reshape(2, 2) - self.origin_xy) * self.zoom / OUTPUT_STRIDE).clip(0, CELL_COUNT)
        cells[int(low[1]) : int(np.ceil(high[1])), int(low[0]) : int(np.ceil(high[0]))] = value


def sample_indices(rng: np.random.Generator, times: Sequence[float], index: int) -> list[int]:
    """Return `index` and its earlier frames, sometimes with the lags of a slow or a newly started camera."""
    lags, kind = np.array(LAGS) * rng.lognormal(0, 0.2, len(LAGS)), rng.random()
    if kind < _SLOW_CAMERA_FRACTION:
        interval = rng.uniform(120, 960)
        lags = np.maximum(1, np.round(lags / interval)) * interval
    elif kind < _SLOW_CAMERA_FRACTION + _SHORT_HISTORY_FRACTION:
        lags = np.minimum(lags, rng.uniform(120, 900))
    return [index, *select_lagged_indices(times, index, sorted(lags))]


def sample_negative_indices(rng: np.random.Generator, clip: PackedClip) -> list[int]:
    """Return frames from before ignition. Half are in reverse order, which doubles the variety of negative changes."""
    count = clip.clip.negative_count
    index = 1 + int((count - 1) * rng.random() ** 0.6)  # later frames have a full history
    if rng.random() < 0.5:
        return sample_indices(rng, clip.clip.times, index)
    start = count - 1 - index
    end = min(count, bisect_right(clip.clip.times, clip.clip.times[start] + MAX_AGE))
    reversed_times = [-time for time in reversed(clip.clip.times[start:end])]
    return [end - 1 - reversed_index for reversed_index in sample_indices(rng, reversed_times, end - 1 - start)]


def cut_crop(rng: np.random.Generator, clip: PackedClip, indices: list[int], point_xy: NDArray[np.floating]) -> Crop:
    """Return a randomly zoomed crop of the frames at `indices` that contains `point_xy`."""
    zoom = 1.0 if rng.random() < 0.5 else float(np.exp(rng.uniform(-0.6, 0.35)))
    extent = CROP_SIZE / zoom
    origin_xy = (point_xy - extent * rng.uniform(0.2, 0.8, 2)).clip(0, np.maximum(0, clip.size_wh - extent)).round()
    ages = np.abs([clip.clip.times[indices[0]] - clip.clip.times[index] for index in indices]).astype(np.float32)
    shake = rng.uniform(0.1, 0.5) if rng.random() < 0.2 else 0  # what alignment leaves of rotation and parallax
    errors_xy = rng.normal(0, shake, (len(indices), 2))[[indices.index(index) for index in indices]]
    return Crop(warp_frames(clip, indices, origin_xy + errors_xy - errors_xy[0], zoom), ages, origin_xy, zoom)


def warp_frames(clip: PackedClip, indices: list[int], origins_xy: NDArray[np.float64], zoom: float) -> Floats:
    """Return the crops of the frames at `indices`, aligned to the first. `origins_xy` is (2,), or one for each."""
    shifts_xy = clip.offsets_xy[indices] - clip.offsets_xy[indices[0]]
    shifts_xy *= np.abs(shifts_xy).max(1, keepdims=True) >= 0.1
    crops = np.empty((len(indices), CROP_SIZE, CROP_SIZE, 3), np.uint8)
    for crop, index, (x, y) in zip(crops, indices, origins_xy + shifts_xy, strict=True):
        matrix, flags = np.array([[1 / zoom, 0, x], [0, 1 / zoom, y]]), cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        cv2.warpAffine(clip.frames[index], matrix, (CROP_SIZE,) * 2, crop, flags, cv2.BORDER_REPLICATE)
    return crops.astype(np.float32)


def subtract_background(frame: Floats, background: Floats) -> Floats:
    """Return `frame` minus `background`, without the change of colour that the whole crop shares."""
    difference = frame - background
    return np.asarray(cv2.subtract(difference, (*np.median(difference[::6, ::6], (0, 1)).tolist(), 0.0)))  # type: ignore[call-overload]


def measure_cell_contrast(difference: Floats) -> Floats:
    """Return the (CELL_COUNT, CELL_COUNT) mean absolute value of a crop-sized `difference`, in grey levels."""
    contrast = cv2.transform(np.abs(difference), np.full((1, 3), 1 / 3))
    return np.asarray(cv2.resize(contrast, (CELL_COUNT,) * 2, interpolation=cv2.INTER_AREA), np.float32)
