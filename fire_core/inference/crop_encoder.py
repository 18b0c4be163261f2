"""A frozen image encoder for the regions around boxes: crops in, features out. It runs with OpenVINO."""

from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from fire_core.inference.openvino_backend import CompiledGraph, read_graph
from fire_core.vision.detections import compute_pairwise_iou
from fire_core.vision.images import Image, get_size_wh

# Stored verifiers were fitted on windows with these two values.
CONTEXT_FACTOR = 1.5  # the side of a crop's window, relative to the longer side of its box
MIN_WINDOW_SIDE = 48  # pixels; a smaller window would be mostly interpolation
MIN_GROUP_IOU = 0.5


class CropEncoder:
    """Maps (N, crop_size, crop_size, 3) BGR crops to (N, feature_count) features. Thread-safe."""

    def __init__(self, file: Path) -> None:
        graph = read_graph(file, ["features"])
        self.file, self._graph = file, CompiledGraph(graph)
        self.crop_size: int = graph.input().partial_shape[1].get_length()
        self.feature_count: int = graph.output().partial_shape[1].get_length()

    def __call__(self, crops: NDArray[np.uint8]) -> NDArray[np.float32]:
        # One at a time: a batch costs as much for each crop, and each batch size takes a second to compile.
        return np.array([self._graph(crop)[0] for crop in crops], np.float32).reshape(-1, self.feature_count)

    def encode_windows(self, image: Image, windows: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return the features of the (N, 4) xyxy `windows` of `image`."""
        return self(extract_crops(image, windows, self.crop_size))


def compute_crop_windows(xyxy: NDArray[np.float32], size_wh: tuple[int, int]) -> NDArray[np.float32]:
    """Return a square xyxy window around each box, shifted into an image of `size_wh` and clipped to it."""
    sides = np.maximum(CONTEXT_FACTOR * (xyxy[:, 2:] - xyxy[:, :2]).max(1, keepdims=True), MIN_WINDOW_SIDE)
    window_wh = np.minimum(sides, size_wh).round()
    corners = np.clip((xyxy[:, :2] + xyxy[:, 2:] - window_wh) / 2, 0, size_wh - window_wh).round()
    return np.hstack([corners, corners + window_wh]).astype(np.float32)


def group_windows(windows: NDArray[np.float32]) -> NDArray[np.int64]:
    """Return for each window the index of its group's first one, which it overlaps by MIN_GROUP_IOU."""
    leaders, is_similar = np.full(len(windows), -1), compute_pairwise_iou(windows, windows) >= MIN_GROUP_IOU
    for index in range(len(windows)):
        if leaders[index] < 0:
            leaders[is_similar[index] & (leaders < 0)] = index
    return leaders


def extract_crops(image: Image, windows: NDArray[np.float32], crop_size: int) -> NDArray[np.uint8]:
    """Return the (N, 4) xyxy `windows` of `image`, each resized to a square of `crop_size`."""
    crops = np.empty((len(windows), crop_size, crop_size, 3), np.uint8)
    for crop, (left, top, right, bottom) in zip(crops, windows.astype(int).tolist(), strict=True):
        region = image[top:bottom, left:right]
        interpolation = cv2.INTER_AREA if min(get_size_wh(region)) > crop_size else cv2.INTER_CUBIC
        crop[:] = cv2.resize(region, (crop_size, crop_size), interpolation=interpolation)
    return crops
