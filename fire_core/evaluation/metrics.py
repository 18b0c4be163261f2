"""COCO's average precision, and precision, recall and the false alarm rate at a threshold."""

import contextlib
import io
from collections.abc import Mapping, Sequence

import numpy as np
from hotcoco import COCO, COCOeval
from numpy.typing import NDArray

from fire_core.data.sample import Sample
from fire_core.errors import LookoutError
from fire_core.evaluation.false_alarms import FALSE_ALARMS_AT_RECALL_KEY, compute_false_alarms_at_recall, get_top_scores
from fire_core.evaluation.matching import apply_thresholds, choose_thresholds, compute_curves, select_labelled_classes
from fire_core.vision.detections import CLASS_NAMES, Detections


def score_detections(
    samples: Sequence[Sample], predictions: Sequence[Detections], thresholds: Mapping[str, float] | None = None
) -> dict[str, float]:
    """Return each class's metrics, and their means over the classes that have true boxes.

    Without `thresholds`, those of highest F1 on `samples` are used.
    """
    if not samples:
        raise LookoutError("there are no images to score")
    curves = compute_curves(samples, predictions)
    thresholds = thresholds or choose_thresholds(curves)
    average_precision = _compute_average_precision(samples, predictions)

    by_class = {}
    for name, curve in curves.items():
        by_iou = average_precision[:, CLASS_NAMES.index(name)]
        precision, recall = curve.get_precision_recall(thresholds[name])
        by_class[name] = {
            "ap50": by_iou[0],
            "ap75": by_iou[5],
            "ap50_95": by_iou.mean(),
            "precision": precision,
            "recall": recall,
        }
    means = {"map50": "ap50", "map75": "ap75", "map50_95": "ap50_95", "precision": "precision", "recall": "recall"}
    scores = {mean: float(np.mean([row[key] for row in by_class.values()] or [0])) for mean, key in means.items()}
    scores |= {f"{name}_{key}": float(value) for name, row in by_class.items() for key, value in row.items()}

    pairs, is_negative = zip(samples, predictions, strict=True), np.array([sample.is_negative for sample in samples])
    has_alarm = np.array([len(apply_thresholds(select_labelled_classes(*pair), thresholds)) > 0 for pair in pairs])
    is_positive = np.array([len(select_labelled_classes(sample, sample.ground_truth)) > 0 for sample in samples])
    for key, image_mask in {"image_recall": is_positive, "false_alarm_rate": is_negative}.items():
        if image_mask.any():
            scores[key] = float(has_alarm[image_mask].mean())
    if is_negative.any() and is_positive.any():
        top_scores = get_top_scores(samples, predictions)
        scores[FALSE_ALARMS_AT_RECALL_KEY] = float(compute_false_alarms_at_recall(top_scores, is_negative)[0])
    return scores | {"images": len(samples)}


def _compute_average_precision(samples: Sequence[Sample], predictions: Sequence[Detections]) -> NDArray[np.float64]:
    """Return a (10 IoU thresholds, classes) array, with COCO's limit of 100 detections per image and class."""
    results = _build_coco_rows(samples, predictions)
    boxes = _build_coco_rows(samples, [sample.ground_truth for sample in samples])
    if not (len(results) and len(boxes)):
        return np.zeros((10, len(CLASS_NAMES)))
    images = [{"id": i + 1, "width": s.size_wh[0], "height": s.size_wh[1]} for i, s in enumerate(samples)]
    categories = [{"id": i + 1, "name": name} for i, name in enumerate(CLASS_NAMES)]
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO.from_arrays(images, categories, boxes[:, 0].astype(int), boxes[:, 6].astype(int), boxes[:, 1:5])
        evaluation = COCOeval(coco, coco.loadRes(results), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
    all_areas, max_detections = 0, -1
    assert evaluation.eval is not None
    return np.asarray(evaluation.eval["precision"])[:, :, :, all_areas, max_detections].mean(1)


def _build_coco_rows(samples: Sequence[Sample], predictions: Sequence[Detections]) -> NDArray[np.float64]:
    """Return (N, 7) rows: image id, left, top, width, height, score and category id."""
    labelled = [
        select_labelled_classes(sample, detections) for sample, detections in zip(samples, predictions, strict=True)
    ]
    xyxy = np.concatenate([boxes.xyxy for boxes in labelled], dtype=np.float64)
    image_ids = np.repeat(np.arange(len(labelled)), [len(boxes) for boxes in labelled]) + 1
    scores = np.concatenate([boxes.scores for boxes in labelled])
    class_ids = np.concatenate([boxes.class_ids for boxes in labelled])
    return np.column_stack([image_ids, xyxy[:, :2], xyxy[:, 2:] - xyxy[:, :2], scores, class_ids + 1])
