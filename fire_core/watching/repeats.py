"""Detection of a repeated image: identical, re-encoded, or changed only by a clock overlay."""

from collections import deque
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np
from numpy.typing import NDArray

from fire_core.vision.images import Image

_BLOCK_SIZE = 8
_MAX_CODEC_ERROR = 4  # grey levels by which JPEG at quality 40, or H.264 at CRF 28, changes the mean of a block
_AREA_BLOCKS = 7  # codec error averages out over an area of this many blocks square; a change of light does not
_MAX_AREA_ERROR = 0.4  # grey levels, plus _AREA_ERROR_SLOPE times the pixel error in flat areas
_AREA_ERROR_SLOPE = 0.7
_OVERLAY_FRACTION = 0.12  # of the frame height, at the top and at the bottom
_MIN_SENSOR_NOISE = 0.7  # mean absolute difference in grey levels
_MAX_NOISE_RATIO = 2  # between the 90th and the 10th percentile of the local differences


@dataclass(frozen=True, eq=False)
class FrameDigest:
    block_means: NDArray[np.float32]
    pixel_sample: NDArray[np.uint8]  # subsampled without averaging, to preserve sensor noise

    @classmethod
    def from_image(cls, image: Image) -> Self:
        grey = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
        height, width = grey.shape
        grid_wh = max(1, width // _BLOCK_SIZE), max(1, height // _BLOCK_SIZE)
        # Cropping to whole blocks aligns them with the codec's blocks and selects OpenCV's fast path.
        blocks = grey[: grid_wh[1] * _BLOCK_SIZE, : grid_wh[0] * _BLOCK_SIZE]
        block_means = cv2.resize(blocks.astype(np.float32), grid_wh, interpolation=cv2.INTER_AREA)
        pixel_sample = cv2.resize(grey[_get_scene_rows(height)], (160, 96), interpolation=cv2.INTER_NEAREST)
        return cls(np.asarray(block_means), np.asarray(pixel_sample))

    def is_repeat_of(self, other: Self, boxes_xyxy: NDArray[np.float32] | None = None) -> bool:
        """Return whether both digests come from one exposure. `boxes_xyxy` are compared even in the overlay rows."""
        if self.block_means.shape != other.block_means.shape:
            return False
        block_changes = self.block_means - other.block_means
        is_changed, scene_rows = np.abs(block_changes) > _MAX_CODEC_ERROR, _get_scene_rows(len(block_changes))
        if is_changed[scene_rows].any():
            return False
        block_boxes = [] if boxes_xyxy is None else (boxes_xyxy // _BLOCK_SIZE).astype(int).tolist()
        if any(is_changed[top : bottom + 1, left : right + 1].any() for left, top, right, bottom in block_boxes):
            return False
        pixel_changes = cv2.absdiff(self.pixel_sample, other.pixel_sample).astype(np.float32)
        local_errors = cv2.resize(pixel_changes, (10, 6), interpolation=cv2.INTER_AREA)
        flat_error, textured_error = np.percentile(local_errors, [10, 90])
        # Sensor noise covers the frame evenly, whereas codec error is concentrated in textured areas.
        if flat_error >= _MIN_SENSOR_NOISE and textured_error <= _MAX_NOISE_RATIO * flat_error:
            return False
        # Zero padding: reflection would count the border blocks twice and inflate their error.
        area_changes = cv2.blur(block_changes[scene_rows], (_AREA_BLOCKS,) * 2, borderType=cv2.BORDER_CONSTANT)
        return bool(np.abs(area_changes).max() <= _MAX_AREA_ERROR + _AREA_ERROR_SLOPE * flat_error)


class RepeatDetector:
    """Compares one view's images with its last `window` distinct images that had detections."""

    def __init__(self, window: int) -> None:
        self._digests: deque[tuple[int, FrameDigest]] = deque(maxlen=window)

    def identify_image(self, frame_id: int, image: Image, boxes_xyxy: NDArray[np.float32]) -> int:
        """Return the id of the frame that `image` repeats, or else `frame_id`. An image without boxes is skipped."""
        if len(boxes_xyxy):
            digest = FrameDigest.from_image(image)
            for earlier_id, earlier_digest in reversed(self._digests):
                if digest.is_repeat_of(earlier_digest, boxes_xyxy):
                    return earlier_id
            self._digests.append((frame_id, digest))
        return frame_id


def _get_scene_rows(height: int) -> slice:
    """Return the rows between the top and bottom overlay areas."""
    margin = int(height * _OVERLAY_FRACTION + 0.5)
    return slice(margin, height - margin)
