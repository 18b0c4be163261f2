"""Match detections to ground truth: precision-recall curves, thresholds, and tables of matches for resampling."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fire_core.data.sample import ALL_CLASSES, Sample
from fire_core.vision.detections import CLASS_NAMES, Detections, compute_pairwise_iou

MATCH_IOU = 0.5
DEFAULT_THRESHOLD = 0.25  # for a class with no true positive to tune on
SMALL_AREA_FRACTION = 0.01  # of the image; a size in pixels would be meaningless, since every frame is resized
COCO_MAX_DETECTIONS = 100  # of one class in one image, for average precision

GROUND_TRUTH_DTYPE = np.dtype([("image", "i4"), ("class_id", "i1"), ("small", "?")])
# A true positive has its true box's `small`. `ranked` is within COCO_MAX_DETECTIONS.
DETECTION_DTYPE = np.dtype(
    [*GROUND_TRUTH_DTYPE.descr, ("score", "f4"), ("is_true_positive", "?"), ("above_threshold", "?"), ("ranked", "?")]
)


class PrecisionRecallCurve(NamedTuple):
    """One class's detection scores, descending, with the precision and recall at each."""

    scores: NDArray[np.float32]
    precision: NDArray[np.float64]
    recall: NDArray[np.float64]

    def get_precision_recall(self, threshold: float) -> tuple[float, float]:
        """Return the precision and recall at `threshold`; zeros if no detection reaches it."""
        count = int((self.scores >= np.float32(threshold)).sum())
        return (float(self.precision[count - 1]), float(self.recall[count - 1])) if count else (0.0, 0.0)


@dataclass(frozen=True)
class Matches:
    """Detections matched to ground truth once, in flat tables that are fast to slice and to resample."""

    scene_indices: NDArray[np.int64]  # of each image, from 0 without gaps
    is_negative: NDArray[np.bool_]  # of each image
    ground_truth: NDArray[np.void]  # GROUND_TRUTH_DTYPE
    detections: NDArray[np.void]  # DETECTION_DTYPE, best first

    @classmethod
    def from_detections(
        cls, samples: Sequence[Sample], predictions: Sequence[Detections], thresholds: Mapping[str, float]
    ) -> Self:
        """Match each sample's `predictions` to its ground truth."""
        truth_tables, detection_tables = [np.empty(0, GROUND_TRUTH_DTYPE)], [np.empty(0, DETECTION_DTYPE)]
        for image_index, (sample, detections) in enumerate(zip(samples, predictions, strict=True)):
            ground_truth = select_labelled_classes(sample, sample.ground_truth)
            detections = select_labelled_classes(sample, detections)
            truth_rows = _build_rows(GROUND_TRUTH_DTYPE, image_index, ground_truth, sample)
            rows = _build_rows(DETECTION_DTYPE, image_index, detections, sample)
            matched = match_boxes(ground_truth, detections)
            rows["is_true_positive"] = is_true_positive = matched >= 0
            rows["small"][is_true_positive] = truth_rows["small"][matched[is_true_positive]]
            rows["score"], rows["above_threshold"] = detections.scores, is_above_threshold(detections, thresholds)
            rows["ranked"] = _is_within_coco_limit(detections)
            truth_tables.append(truth_rows)
            detection_tables.append(rows)
        all_rows = np.concatenate(detection_tables, dtype=DETECTION_DTYPE)
        return cls(
            _encode_as_indices(np.array([get_scene(sample) for sample in samples])),
            np.array([sample.is_negative for sample in samples], bool),
            np.concatenate(truth_tables, dtype=GROUND_TRUTH_DTYPE),
            all_rows[np.argsort(-all_rows["score"], kind="stable")],
        )

    @property
    def scene_count(self) -> int:
        return int(self.scene_indices.max(initial=-1)) + 1

    def compute_curves(self) -> dict[str, PrecisionRecallCurve]:
        """Return the curve of each class that has true boxes."""
        curves = {}
        for class_id, name in enumerate(CLASS_NAMES):
            if box_count := int((self.ground_truth["class_id"] == class_id).sum()):
                rows = self.detections[self.detections["class_id"] == class_id]
                true_positives = rows["is_true_positive"].cumsum()
                precision = true_positives / np.arange(1, len(rows) + 1)
                curves[name] = PrecisionRecallCurve(rows["score"], precision, true_positives / box_count)
        return curves

    def select_images(self, image_mask: NDArray[np.bool_]) -> "Matches":
        """Return the matches of the images in `image_mask`, with images and scenes renumbered."""
        new_indices = np.cumsum(image_mask) - 1
        tables = [rows[image_mask[rows["image"]]] for rows in (self.ground_truth, self.detections)]
        for rows in tables:
            rows["image"] = new_indices[rows["image"]]
        return Matches(_encode_as_indices(self.scene_indices[image_mask]), self.is_negative[image_mask], *tables)

    def select_small_targets(self) -> "Matches":
        """Return the matches of small boxes; larger ones are ignored, as in COCO. No image counts as negative."""
        ground_truth, detections = (rows[rows["small"]] for rows in (self.ground_truth, self.detections))
        is_negative = np.zeros_like(self.is_negative)
        return replace(self, is_negative=is_negative, ground_truth=ground_truth, detections=detections)


def get_scene(sample: Sample) -> str:
    """Return the sample's scene. An image without one is a scene by itself."""
    return sample.scene or sample.digest or sample.name


def select_labelled_classes(sample: Sample, boxes: Detections) -> Detections:
    """Drop the boxes of classes that `sample` does not label, which are neither true nor false positives."""
    return boxes if sample.labelled == ALL_CLASSES else boxes[(boxes.class_ids[:, None] == sample.labelled).any(1)]


def is_above_threshold(detections: Detections, thresholds: Mapping[str, float]) -> NDArray[np.bool_]:
    """Return whether each detection's score is at least its class's threshold."""
    return detections.scores >= np.array([thresholds[name] for name in CLASS_NAMES], np.float32)[detections.class_ids]


def apply_thresholds(detections: Detections, thresholds: Mapping[str, float]) -> Detections:
    """Return the detections whose score is at least their class's threshold."""
    return detections[is_above_threshold(detections, thresholds)]


def match_boxes(ground_truth: Detections, detections: Detections, *, any_class: bool = False) -> NDArray[np.int64]:
    """Return the index of each detection's true box, or -1. Matching is greedy by score, and one to one."""
    matched = np.full(len(detections), -1)
    if not (len(ground_truth) and len(detections)):
        return matched
    is_eligible = any_class | (detections.class_ids[:, None] == ground_truth.class_ids)
    ious = compute_pairwise_iou(detections.xyxy, ground_truth.xyxy) * is_eligible
    candidates = np.flatnonzero((ious >= MATCH_IOU).any(1))
    for index in candidates[np.argsort(-detections.scores[candidates], kind="stable")]:
        if ious[index, best := ious[index].argmax()] >= MATCH_IOU:
            matched[index] = best
            ious[:, best] = 0
    return matched


def compute_curves(samples: Sequence[Sample], predictions: Sequence[Detections]) -> dict[str, PrecisionRecallCurve]:
    """Return the curve of each class that has true boxes."""
    return Matches.from_detections(samples, predictions, dict.fromkeys(CLASS_NAMES, 0.0)).compute_curves()


def choose_thresholds(curves: Mapping[str, PrecisionRecallCurve]) -> dict[str, float]:
    """Return each class's threshold of highest F1."""
    thresholds = dict.fromkeys(CLASS_NAMES, DEFAULT_THRESHOLD)
    for name, (scores, precision, recall) in curves.items():
        if recall.any():
            is_last_of_tie = np.append(scores[1:] < scores[:-1], True)
            f1 = 2 * precision * recall / np.maximum(precision + recall, 1e-12)
            thresholds[name] = float(scores[(f1 * is_last_of_tie).argmax()])
    return thresholds


def _build_rows(dtype: np.dtype[np.void], image_index: int, boxes: Detections, sample: Sample) -> NDArray[np.void]:
    rows = np.empty(len(boxes), dtype)
    left, top, right, bottom = boxes.xyxy.T
    rows["image"], rows["class_id"] = image_index, boxes.class_ids
    rows["small"] = (right - left) * (bottom - top) < SMALL_AREA_FRACTION * sample.size_wh[0] * sample.size_wh[1]
    return rows


def _is_within_coco_limit(detections: Detections) -> NDArray[np.bool_]:
    is_within = np.ones(len(detections), bool)
    if len(detections) > COCO_MAX_DETECTIONS:
        best_first = np.argsort(-detections.scores, kind="stable")
        for class_id in np.unique(detections.class_ids):
            is_within[best_first[detections.class_ids[best_first] == class_id][COCO_MAX_DETECTIONS:]] = False
    return is_within


def _encode_as_indices(values: NDArray[np.generic]) -> NDArray[np.int64]:
    return np.unique(values, return_inverse=True)[1]
