"""Alarms by image: false alarms at equal recall, and thresholds that meet a false alarm rate.

An image raises an alarm if it has any detection above its threshold. It is positive if it has a true box.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from fire_core.data.sample import Sample
from fire_core.evaluation.matching import select_labelled_classes
from fire_core.vision.detections import CLASS_NAMES, Detections, compute_pairwise_iou

EQUAL_RECALL = 0.9  # the fraction of the positive images that raise an alarm
FALSE_ALARMS_AT_RECALL_KEY = "false_alarms_at_90_recall"
MIN_IMAGE_RECALL = 0.5  # no threshold is raised past it: a few mislabelled negatives could otherwise disable a model
_MAX_SMALL_PLUME_FRACTION = 0.03  # of the image's area
_MAX_BACKGROUND_IOU = 0.01


def has_negative_background(sample: Sample) -> bool:
    """Return whether `sample` shows only small plumes. Beside flames or a large plume, smoke is often unlabelled."""
    boxes = sample.ground_truth
    area_fraction = np.prod((boxes.xyxy[:, 2:] - boxes.xyxy[:, :2]) / sample.size_wh, axis=1).sum()
    return sample.kind == "smoke" and bool(0 < area_fraction <= _MAX_SMALL_PLUME_FRACTION)


def find_background_boxes(xyxy: NDArray[np.float32], ground_truth: Detections) -> NDArray[np.bool_]:
    """Return whether each box misses every true box, or is so much larger that it cannot mean one of them."""
    return compute_pairwise_iou(xyxy, ground_truth.xyxy).max(1, initial=0) < _MAX_BACKGROUND_IOU


def get_top_scores(samples: Sequence[Sample], predictions: Sequence[Detections]) -> NDArray[np.float32]:
    """Return each image's highest score among the classes that it labels, or 0."""
    pairs = zip(samples, predictions, strict=True)
    return np.array([select_labelled_classes(*pair).scores.max(initial=0) for pair in pairs], np.float32)


def compute_false_alarms_at_recall(
    top_scores: NDArray[np.float32], is_negative: NDArray[np.bool_], weights: NDArray[np.float32] | None = None
) -> NDArray[np.float64]:
    """Return the false alarm rate at the highest threshold that reaches EQUAL_RECALL, or 1 if none does.

    There is one result for each column of the (images, resamples) `weights`. It is NaN without both kinds of image.
    """
    order = np.lexsort((~is_negative, -top_scores))  # in a tie, the negatives come first
    weights = np.ones((len(order), 1), np.float32) if weights is None else weights[order]
    negatives, positives = (np.cumsum(weights * mask[order, None], 0, float) for mask in (is_negative, ~is_negative))
    index = (positives >= EQUAL_RECALL * positives[-1] - 1e-9).argmax(0)
    false_alarms = negatives[index, np.arange(len(index))]
    return np.where(negatives[-1] * positives[-1] > 0, false_alarms / np.maximum(negatives[-1], 1), np.nan)


def raise_thresholds(
    thresholds: Mapping[str, float],
    negative_scores: NDArray[np.float32],
    positive_scores: NDArray[np.float32],
    false_alarm_rate: float,
) -> dict[str, float]:
    """Return `thresholds`, raised until at most `false_alarm_rate` of the negative images raise an alarm.

    The arrays hold each image's top score. MIN_IMAGE_RECALL of the positive images takes precedence over the rate.
    """
    allowed_count = int(false_alarm_rate * len(negative_scores) + 1e-9)
    if allowed_count >= len(negative_scores):
        return dict(thresholds)
    # The margin covers the rounding differences between machines.
    minimum = float(np.sort(negative_scores)[::-1][allowed_count]) + 1e-3
    if len(positive_scores):
        minimum = min(minimum, float(np.quantile(positive_scores, 1 - MIN_IMAGE_RECALL, method="lower")))
    return {name: max(thresholds[name], minimum) for name in CLASS_NAMES}
