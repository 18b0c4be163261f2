"""The one inference path for single images, used by evaluation, the command line, the service and the watcher."""

import math
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from functools import cached_property
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from fire_core.errors import LookoutError
from fire_core.fingerprint import exclude_from_fingerprint
from fire_core.inference.bundle import VERIFIER, Bundle
from fire_core.inference.openvino_backend import OpenVinoBackend
from fire_core.inference.verifier import Verifier, VerifierCache
from fire_core.vision.detections import CLASS_NAMES, MAX_DETECTIONS, SCORE_FLOOR, Detections, suppress_non_maxima
from fire_core.vision.images import (
    DecodedImage,
    Image,
    decode_reduced,
    get_size_wh,
    pad_to_stride,
    read_file,
    resize_long_side,
)
from fire_core.vision.retinex import EnhancementPolicy, enhance_image

ImageLike = Image | DecodedImage | bytes | str | os.PathLike[str]
Window = tuple[int, int, int, int]  # xyxy
# Enhances a frame by a policy, pads it and runs the network.
_Backend = Callable[[Image, EnhancementPolicy], list[NDArray[np.float32]]]

DEVICE_VARIABLE = "LOOKOUT_DEVICE"
MIN_TILE_OVERLAP = 0.2  # of a tile's side
MERGE_IOU = 0.5  # boxes of two windows are one object at this IoU, measured inside both windows
MIN_MERGE_SCORE_FRACTION = 0.5  # of a box's score, which another box needs in order to extend it
EDGE_MARGIN = 0.02  # of a tile's side: a box this near its edge may be truncated


class Detector:
    """Detects smoke and fire in a path, the bytes of an image file, or a BGR array as OpenCV gives. Thread-safe."""

    def __init__(self, bundle: Bundle, tiled: bool = False, device: str = "cpu") -> None:
        """With `tiled`, a large image is also processed in tiles at its own resolution. `device` is cpu or cuda."""
        self.bundle, self.tiled, self.device = bundle, tiled, device
        self.info = bundle.get_detector_info()
        self._backend = self._open_backend(["boxes", "scores"])
        has_verifier = VERIFIER in bundle.info.components
        self._verifier = Verifier(bundle.get_component_directory(VERIFIER)) if has_verifier else None

    @classmethod
    def load(cls, model: str | int | Path = "champion", tiled: bool = False, device: str | None = None) -> "Detector":
        """Load `champion` or a version (3, "3" or "v3") of the current directory's workspace, or a bundle directory."""
        return cls(Bundle.find(model), tiled, device or get_default_device())

    @property
    def name(self) -> str:
        return self.bundle.info.name

    @property
    def thresholds(self) -> dict[str, float]:
        """The bundle's thresholds by class name; with `tiled`, those for tiles."""
        return self.info.get_thresholds(self.tiled)

    def __call__(
        self, image: ImageLike, threshold: float | None = None, *, cache: VerifierCache | None = None
    ) -> Detections:
        """Return boxes in pixels of the upright image, best first. `threshold` replaces those of the bundle.

        With one `cache` for the frames of a fixed view, a region that has not changed is not verified again.
        """
        return self._detect_image(self.decode_image(image), threshold, cache=cache)

    def report(
        self,
        image: ImageLike,
        threshold: float | None = None,
        masks: bool = False,
        *,
        cancel_event: threading.Event | None = None,
    ) -> dict[str, Any]:
        """Return the JSON of `lookout detect`; with `masks`, also each class's outlines, as [x, y] lists (even-odd).

        Setting `cancel_event` stops a tiled detection at the next tile, with `concurrent.futures.CancelledError`.
        """
        image = self.decode_image(image)
        (width, height), detections = image.size_wh, self._detect_image(image, threshold, cancel_event)
        report = {"width": width, "height": height, "model": self.name, "detections": detections.to_json()}
        if masks:
            mask_scores = self._predict_mask_scores(image)
            report["masks"] = {name: _trace_outlines(scores, image.size_wh) for name, scores in mask_scores.items()}
        return report

    def masks(self, image: ImageLike) -> dict[str, NDArray[np.bool_]]:
        """Return an (H, W) mask for each class that had masks in training."""
        image = self.decode_image(image)
        mask_scores = self._predict_mask_scores(image)
        return {name: cv2.resize(scores, image.size_wh) > 0.5 for name, scores in mask_scores.items()}

    def decode_image(self, image: ImageLike) -> DecodedImage:
        """Decode `image` at the lowest resolution that this detector needs."""
        min_side = None if self.tiled else self.info.size
        if isinstance(image, DecodedImage):
            return image
        if isinstance(image, bytes):
            return decode_reduced(image, "image", min_side)
        if isinstance(image, str | os.PathLike):
            return decode_reduced(read_file(Path(image)), str(image), min_side)
        pixels = _convert_to_bgr(image)
        return DecodedImage(pixels, get_size_wh(pixels))

    def _detect_image(
        self,
        image: DecodedImage,
        threshold: float | None,
        cancel_event: threading.Event | None = None,
        cache: VerifierCache | None = None,
    ) -> Detections:
        thresholds = [self.thresholds[name] if threshold is None else threshold for name in CLASS_NAMES]
        floors = np.maximum(thresholds, SCORE_FLOOR).astype(np.float32)
        frame = resize_long_side(image.pixels, self.info.size)
        if windows := compute_tile_windows(image.size_wh, self.info.size) if self.tiled else []:
            detections = self._detect_tiles(image, frame, windows, floors, cancel_event)
        else:
            detections = self._detect_frame(frame, self.info.enhancement, floors, image.size_wh)
        if self._verifier:  # at the detector's resolution, which is the same for a file and for its decoded array
            pixels = image.pixels if windows else frame
            detections = self._verifier.rescore_detections(pixels, detections, image.size_wh, cache)
            detections = detections[detections.scores >= floors[detections.class_ids]]
        return detections

    def _detect_tiles(
        self,
        image: DecodedImage,
        frame: Image,
        windows: Sequence[Window],
        floors: NDArray[np.float32],
        cancel_event: threading.Event | None,
    ) -> Detections:
        policy = self.info.enhancement
        # Enhanced before tiling, or a shaded tile would be enhanced as a night image.
        enhanced, merge_floors = enhance_image(image.pixels, policy), floors * MIN_MERGE_SCORE_FRACTION
        by_window = [self._detect_frame(frame, policy, merge_floors, image.size_wh)]
        for left, top, right, bottom in windows:
            _raise_if_cancelled(cancel_event)
            tile = enhanced[top:bottom, left:right]
            by_window.append(self._detect_frame(tile, "off", merge_floors, get_size_wh(tile)))
        detections = merge_window_detections(by_window, [(0, 0, *image.size_wh), *windows], cancel_event)
        return detections[detections.scores >= floors[detections.class_ids]]

    def _detect_frame(
        self, frame: Image, policy: EnhancementPolicy, floors: NDArray[np.float32], original_wh: tuple[int, int]
    ) -> Detections:
        xyxy, scores = self._backend(frame, policy)
        detections = suppress_non_maxima(xyxy, scores, self.info.suppression, floors)
        detections = detections.rescale_boxes(get_size_wh(frame), original_wh)
        return detections[(detections.xyxy[:, 2:] - detections.xyxy[:, :2]).min(1) > 0]  # 0 if wholly in the padding

    def _predict_mask_scores(self, image: DecodedImage) -> dict[str, NDArray[np.float32]]:
        if not self.info.mask_classes:
            return {}
        frame = resize_long_side(image.pixels, self.info.size)
        scores = self._mask_backend(frame, self.info.enhancement)[0][:, : frame.shape[0], : frame.shape[1]]
        return {CLASS_NAMES[class_id]: scores[class_id] for class_id in self.info.mask_classes}

    @cached_property
    def _mask_backend(self) -> _Backend:
        return self._open_backend(["masks"])

    def _open_backend(self, outputs: Sequence[str]) -> _Backend:
        if self.device == "cpu":
            # Export validates only the boxes at the bundle's precision.
            precision = "float32" if "masks" in outputs else self.info.precision
            graph = OpenVinoBackend(self.bundle.directory, outputs, precision)
            return lambda frame, policy: graph(pad_to_stride(enhance_image(frame, policy)))
        return self._open_torch_backend(outputs)

    @exclude_from_fingerprint  # results on the CPU depend on no torch code
    def _open_torch_backend(self, outputs: Sequence[str]) -> _Backend:
        if self.device != "cuda":
            raise LookoutError(f"device {self.device!r}: expected cpu or cuda")
        try:
            from fire_core.inference.torch_backend import TorchBackend
        except ModuleNotFoundError as error:
            raise LookoutError(f"device cuda: it needs {error.name}, which is not installed") from error
        return TorchBackend(self.bundle.directory, outputs, self.device)


def get_default_device() -> str:
    """Return the device that LOOKOUT_DEVICE names, or "cpu"."""
    return os.environ.get(DEVICE_VARIABLE) or "cpu"


def compute_tile_windows(size_wh: tuple[int, int], side: int) -> list[Window]:
    """Return evenly spaced windows of one shape that cover the frame; none if it fits in one tile."""
    if max(size_wh) <= side:
        return []

    def compute_spans(length: int) -> list[tuple[int, int]]:
        last_start = max(0, length - side)
        count = 1 + math.ceil(last_start / (side * (1 - MIN_TILE_OVERLAP)))
        starts = np.linspace(0, last_start, count).round().astype(int).tolist()
        return [(start, min(length, start + side)) for start in starts]

    columns, rows = map(compute_spans, size_wh)
    return [(left, top, right, bottom) for top, bottom in rows for left, right in columns]


def merge_window_detections(
    by_window: Sequence[Detections], windows: Sequence[Window], cancel_event: threading.Event | None = None
) -> Detections:
    """Return one box for each object: its best, extended by its other boxes if a tile's edge truncated that one.

    `by_window[i]` is in the pixels of `windows[i]`. The first window is the whole frame.
    """
    window_indices = np.repeat(np.arange(len(by_window)), [len(detections) for detections in by_window])
    bounds = np.array(windows, np.float32)[window_indices]  # of each box's window
    xyxy = np.concatenate([detections.xyxy for detections in by_window]) + np.tile(bounds[:, :2], 2)
    class_ids = np.concatenate([detections.class_ids for detections in by_window])
    scores = np.concatenate([detections.scores for detections in by_window])
    is_truncated = np.abs(xyxy - bounds) <= EDGE_MARGIN * np.tile(bounds[:, 2:] - bounds[:, :2], 2)
    is_truncated &= bounds != windows[0]

    is_unassigned = np.ones(len(scores), bool)
    merged: dict[int, NDArray[np.float32]] = {}
    for best in np.argsort(-scores, kind="stable"):
        if not is_unassigned[best] or len(merged) == MAX_DETECTIONS:
            continue
        is_unassigned[best], group = False, [best]
        for member in group:  # breadth-first: a long plume crosses many tiles
            _raise_if_cancelled(cancel_event)
            is_other_window = window_indices != window_indices[member]
            others = np.flatnonzero(is_unassigned & (class_ids == class_ids[best]) & is_other_window)
            ious = _compute_clipped_iou(xyxy[member], bounds[member], xyxy[others], bounds[others])
            matches = others[ious >= MERGE_IOU]
            is_unassigned[matches] = False
            group += matches[scores[matches] >= MIN_MERGE_SCORE_FRACTION * scores[best]].tolist()
        enclosing_box = np.concatenate([xyxy[group, :2].min(0), xyxy[group, 2:].max(0)])
        merged[best] = enclosing_box if is_truncated[best].any() else xyxy[best]
    return Detections.from_arrays(list(merged.values()), class_ids[list(merged)], scores[list(merged)])


def _compute_clipped_iou(
    box: NDArray[np.float32], window: NDArray[np.float32], boxes: NDArray[np.float32], windows: NDArray[np.float32]
) -> NDArray[np.float32]:
    """Return the IoU of `box` with each of `boxes`, each pair clipped to the intersection of its two windows."""

    def compute_common_area(*rectangles: NDArray[np.float32]) -> NDArray[np.float32]:
        stacked = np.stack(np.broadcast_arrays(*rectangles))
        return np.maximum(stacked[..., 2:].min(0) - stacked[..., :2].max(0), 0).prod(1)

    intersection = compute_common_area(box, boxes)
    union = compute_common_area(box, windows) + compute_common_area(boxes, window) - intersection
    return np.asarray(intersection / np.maximum(union, 1e-9))


def _raise_if_cancelled(cancel_event: threading.Event | None) -> None:
    if cancel_event and cancel_event.is_set():
        raise CancelledError


def _convert_to_bgr(image: Image) -> Image:
    if not isinstance(image, np.ndarray):
        raise LookoutError(f"image: a {type(image).__name__} is not a path, bytes or a BGR array")
    channels = image.shape[2] if image.ndim == 3 else 1
    if image.dtype != np.uint8 or image.ndim not in (2, 3) or channels not in (1, 3, 4) or not image.size:
        raise LookoutError(f"image: expected a uint8 array of shape (H, W, 3), not {image.dtype} {image.shape}")
    if channels == 3:
        return image
    return np.asarray(cv2.cvtColor(image, cv2.COLOR_GRAY2BGR if channels == 1 else cv2.COLOR_BGRA2BGR))


def _trace_outlines(scores: NDArray[np.float32], size_wh: tuple[int, int]) -> list[list[list[float]]]:
    contours, _ = cv2.findContours((scores > 0.5).view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    scale = np.divide(size_wh, scores.shape[::-1])
    return [((contour[:, 0] + 0.5) * scale).round(1).tolist() for contour in contours if len(contour) > 2]
