"""The verifier: it multiplies each box's score by the probability that the crop around it shows smoke or fire."""

from collections import deque
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fire_core.errors import LookoutError
from fire_core.inference.crop_encoder import CropEncoder, compute_crop_windows, extract_crops, group_windows
from fire_core.inference.file_names import ENCODER_FILES, HEAD_FILE
from fire_core.vision.detections import Detections, compute_pairwise_iou
from fire_core.vision.images import Image, get_size_wh

MIN_CANDIDATE_SCORE = 0.05  # a box below it is not verified
UNVERIFIED_FACTOR = 0.5  # replaces the probability of such a box

_MAX_CACHED_WINDOWS = 16
_MIN_CACHED_IOU = 0.7
_THUMBNAIL_SIZE = 24
_MAX_PIXEL_CHANGE = 6  # levels of any thumbnail pixel, beyond the change in mean
_MAX_MEAN_CHANGE = 10


class _CachedWindow(NamedTuple):
    window: NDArray[np.float32]  # (1, 4)
    thumbnail: NDArray[np.int16]
    probability: float


class VerifierCache:
    """The latest results for one fixed view, so that a region whose pixels have not changed is verified once."""

    def __init__(self) -> None:
        self._entries: deque[_CachedWindow] = deque(maxlen=_MAX_CACHED_WINDOWS)
        self._owner: tuple[object, tuple[int, ...]] | None = None

    def bind_owner(self, verifier: object, image: Image) -> None:
        """Clear the cache if its entries are of another verifier or of another image size."""
        if self._owner != (verifier, image.shape):
            self._owner = verifier, image.shape
            self._entries.clear()

    def find_result(self, image: Image, window: NDArray[np.float32]) -> float | None:
        """Return the result for nearly the same `window`, if that region of `image` is as it was when verified."""
        for entry in reversed(self._entries):
            if compute_pairwise_iou(window, entry.window)[0, 0] >= _MIN_CACHED_IOU:
                change = _create_thumbnail(image, entry.window) - entry.thumbnail
                mean = change.mean((0, 1))
                if np.abs(mean).max() <= _MAX_MEAN_CHANGE and np.abs(change - mean).max() <= _MAX_PIXEL_CHANGE:
                    return entry.probability
        return None

    def add_result(self, image: Image, window: NDArray[np.float32], probability: float) -> None:
        self._entries.append(_CachedWindow(window, _create_thumbnail(image, window), probability))


class Verifier:
    """A frozen encoder and a logistic head, from a bundle's verifier directory. Thread-safe."""

    def __init__(self, directory: Path) -> None:
        self._encoder = CropEncoder(directory / ENCODER_FILES[0])
        try:
            self._head = np.load(directory / HEAD_FILE).reshape(self._encoder.feature_count + 1)
        except (OSError, ValueError, EOFError) as error:
            raise LookoutError(f"{directory / HEAD_FILE}: not a readable model file") from error

    def rescore_detections(
        self, image: Image, detections: Detections, original_wh: tuple[int, int], cache: VerifierCache | None = None
    ) -> Detections:
        """Return `detections`, best first, with new scores. They come best first, in the pixels of `original_wh`.

        No score rises, and none depends on a lower one, so the caller may leave out the boxes below its threshold.
        """
        if not len(detections):
            return detections
        candidates = detections[detections.scores >= MIN_CANDIDATE_SCORE]
        size_wh = get_size_wh(image)
        windows = compute_crop_windows(candidates.rescale_boxes(original_wh, size_wh).xyxy, size_wh)
        leaders, group_indices = np.unique(group_windows(windows), return_inverse=True)
        factors = np.full(len(detections), UNVERIFIED_FACTOR, np.float32)
        factors[: len(candidates)] = self._classify_windows(image, windows[leaders], cache)[group_indices]
        rescored = replace(detections, scores=detections.scores * factors)
        return rescored[np.argsort(-rescored.scores, kind="stable")]

    def _classify_windows(
        self, image: Image, windows: NDArray[np.float32], cache: VerifierCache | None
    ) -> NDArray[np.float32]:
        probabilities = np.full(len(windows), np.nan, np.float32)
        if cache:
            cache.bind_owner(self, image)
            probabilities[:] = [cache.find_result(image, window[None]) for window in windows]  # None becomes NaN
        missing = np.flatnonzero(np.isnan(probabilities))
        logits = (self._encoder.encode_windows(image, windows[missing]) * self._head[:-1]).sum(1) + self._head[-1]
        probabilities[missing] = (1 + np.tanh(logits / 2)) / 2  # the sigmoid, without overflow
        if cache:
            for index in missing:
                cache.add_result(image, windows[index, None], float(probabilities[index]))
        return probabilities


def _create_thumbnail(image: Image, window: NDArray[np.float32]) -> NDArray[np.int16]:
    return extract_crops(image, window, _THUMBNAIL_SIZE)[0].astype(np.int16)
