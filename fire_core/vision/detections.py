"""Boxes with classes and scores, for both ground truth and predictions; their IoU, and non-maximum suppression."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fire_core.settings import Settings

CLASS_NAMES = ("smoke", "fire")
SCORE_FLOOR = 0.001
MAX_CANDIDATES = 1000
MAX_DETECTIONS = 100


@dataclass(frozen=True, eq=False)
class Detections:
    xyxy: NDArray[np.float32]  # (N, 4), in pixels of the upright image
    class_ids: NDArray[np.int64]  # (N,), indices into CLASS_NAMES
    scores: NDArray[np.float32]  # (N,), 1 for ground truth

    @classmethod
    def from_arrays(
        cls, xyxy: ArrayLike = (), class_ids: ArrayLike = (), scores: ArrayLike | None = None
    ) -> "Detections":
        """Create detections from array-like values. `scores` defaults to 1."""
        ids = np.asarray(class_ids, np.int64)
        score_array = np.ones(len(ids), np.float32) if scores is None else np.asarray(scores, np.float32)
        return cls(np.asarray(xyxy, np.float32).reshape(len(ids), 4), ids, score_array)

    def __len__(self) -> int:
        return len(self.class_ids)

    def __getitem__(self, selection: NDArray[Any] | slice) -> "Detections":
        return Detections(self.xyxy[selection], self.class_ids[selection], self.scores[selection])

    def rescale_boxes(self, from_wh: tuple[int, int], to_wh: tuple[int, int]) -> "Detections":
        """Return the boxes scaled from an image of `from_wh` to one of `to_wh`, clipped to its edges."""
        limit = np.tile(to_wh, 2)
        xyxy = np.clip(self.xyxy * (limit / np.tile(from_wh, 2)), 0, limit)
        return Detections(xyxy.astype(np.float32), self.class_ids, self.scores)

    def to_json(self) -> list[dict[str, Any]]:
        """Return each box as an object with `label`, `score` and `box`."""
        return [
            {"label": CLASS_NAMES[class_id], "score": round(score, 4), "box": _round_box(box)}
            for box, class_id, score in zip(
                self.xyxy.tolist(), self.class_ids.tolist(), self.scores.tolist(), strict=True
            )
        ]


def _round_box(xyxy: list[float]) -> list[float]:
    """Round to tenths of a pixel. A side that would become zero is a tenth, and stays inside the image."""
    tenths = [round(round(edge, 1) * 10) for edge in xyxy]
    for start, end in (0, 2), (1, 3):
        if tenths[start] == tenths[end]:
            tenths[end] = max(tenths[end], 1)
            tenths[start] = tenths[end] - 1
    return [edge / 10 for edge in tenths]


def compute_pairwise_iou(first_xyxy: NDArray[np.float32], second_xyxy: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the (N, M) intersection over union of (N, 4) and (M, 4) boxes."""
    left, top, right, bottom = first_xyxy.T[:, :, None]
    other_left, other_top, other_right, other_bottom = second_xyxy.T
    width = np.maximum(np.minimum(right, other_right) - np.maximum(left, other_left), 0)
    height = np.maximum(np.minimum(bottom, other_bottom) - np.maximum(top, other_top), 0)
    areas = (right - left) * (bottom - top) + (other_right - other_left) * (other_bottom - other_top)
    return width * height / np.maximum(areas - width * height, 1e-9)


class Suppression(Settings):
    """Settings of hard or Gaussian non-maximum suppression (SPS-YOLOv5, equations 2 and 4)."""

    soft: bool = False
    iou: float = 0.5  # hard: a box is removed at this IoU with a higher-scoring one
    sigma: float = 0.5  # soft: its score is multiplied by exp(-IoU ** 2 / sigma)


def suppress_non_maxima(
    xyxy: NDArray[np.float32], class_scores: NDArray[np.float32], method: Suppression, floor: ArrayLike = SCORE_FLOOR
) -> Detections:
    """Apply NMS to (A, 4) boxes with (A, classes) scores, and return the remaining boxes by descending score.

    `floor` is one minimum score, or one for each class. Raising it does not change the boxes above it.
    """
    floors = np.broadcast_to(np.asarray(floor, np.float32), class_scores.shape[1:])
    anchors, class_ids = np.nonzero(class_scores >= floors)
    order = np.argsort(-class_scores[anchors, class_ids], kind="stable")[:MAX_CANDIDATES]
    anchors, class_ids = anchors[order], class_ids[order]
    boxes, scores = np.asfortranarray(xyxy[anchors]), class_scores[anchors, class_ids]
    candidate_floors = floors[class_ids]

    kept: list[int] = []
    kept_scores: list[float] = []
    while len(kept) < min(MAX_DETECTIONS, len(scores)) and scores[best := int(scores.argmax())] > 0:
        kept.append(best)
        kept_scores.append(scores[best])
        overlap = compute_pairwise_iou(boxes[best : best + 1], boxes)[0] * (class_ids == class_ids[best])
        scores *= np.exp(overlap * overlap / -method.sigma) if method.soft else overlap < method.iou
        scores[scores < candidate_floors] = 0
        scores[best] = 0
    return Detections.from_arrays(boxes[kept], class_ids[kept], kept_scores)
