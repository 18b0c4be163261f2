"""Choosing the watcher's alert thresholds on val, for a budget of false alerts per camera-day."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import expit, logit

from fire_core.data.sample import Sample
from fire_core.inference.bundle import CHANGE, BundleInfo
from fire_core.inference.change import MIN_LOGIT
from fire_core.vision.detections import CLASS_NAMES, Detections
from fire_core.watching.model import get_default_thresholds
from fire_core.watching.scoring import DETECTOR_FLOOR, SECONDS_PER_DAY, ClipDetections

DEFAULT_FALSE_ALERT_BUDGET = 1.0  # per camera-day, for all components together

# Divided among the keys that a bundle has. The change model detects the most fires for each false alert.
_BUDGET_WEIGHTS = {CHANGE: 0.7, "smoke": 0.2, "fire": 0.1}
_TAIL_PEAK_COUNT = 10
_PRIOR_SCALES = {CHANGE: 0.8, "smoke": 0.4, "fire": 0.4}  # logits per factor of e in the rate, where peaks are few
_PRIOR_PEAK_COUNT = 10
_PRIOR_DAYS = 0.25  # of negative footage, at which it outweighs the default threshold of the change model
_LOGIT_STEP = 0.1
_MAX_LOGIT = 12
# The fraction of the val images detected at the detector's own thresholds that must still be detected.
_MIN_RETAINED_FRACTIONS = {"smoke": 0.5, "fire": 0.75}
_MAX_LOGIT_INCREASE = 1  # of a detector's threshold, without val images of its class


def extrapolate_threshold(peaks: Sequence[float], floor: float, allowed_count: float, prior_scale: float) -> float:
    """Return the logit that `allowed_count` false events are expected to exceed, by peaks over threshold.

    `peaks` are the logits of all false events above `floor`. Val has only hours of negative footage, so `allowed_count`
    is usually below one, and the result lies beyond every peak. The tail is modelled as exponential, and its
    scale is shrunk toward `prior_scale`, because the extrapolation multiplies the error of an estimate from few peaks.
    """
    excesses = np.array(peaks) - floor
    scale = (excesses.sum() + _PRIOR_PEAK_COUNT * prior_scale) / (len(peaks) + _PRIOR_PEAK_COUNT)
    return floor + float(scale) * max(0, math.log((len(peaks) + 1) / allowed_count))


def find_false_event_peaks(
    clip_detections: Sequence[ClipDetections], key: str, min_count: int
) -> tuple[list[float], float]:
    """Return the peak logits of at least `min_count` of the highest false events of `key`, and a floor below them.

    A peak is the highest threshold at which the alert rule starts the event. With fewer events, all are returned.
    """
    lowest = MIN_LOGIT if key == CHANGE else float(logit(DETECTOR_FLOOR))
    counts, peaks = np.zeros(len(clip_detections), int), list[float]()
    for level in np.arange(_MAX_LOGIT, lowest - 1e-6, -_LOGIT_STEP).tolist():
        new_counts = [len(entry.replay_events({key: float(expit(level))})) for entry in clip_detections]
        # Events merge at low thresholds, so a count can fall.
        counts = np.maximum(counts, new_counts)
        peaks += [level + _LOGIT_STEP / 2] * (counts.sum() - len(peaks))
        if len(peaks) >= min_count:
            return peaks, level
    return peaks, lowest


def choose_alert_thresholds(
    info: BundleInfo,
    clip_detections: Sequence[ClipDetections],
    budget: float = DEFAULT_FALSE_ALERT_BUDGET,
    val_samples: Sequence[Sample] = (),
    val_predictions: Sequence[Detections] = (),
) -> dict[str, float]:
    """Return the thresholds that are expected to give `budget` false alerts per camera-day in total.

    The detector's are never below its own, nor so high that it misses plain smoke and flames in `val_samples`; that
    limit takes precedence over the budget. Without negative footage, every threshold keeps its default.
    """
    thresholds = get_default_thresholds(info)
    days = sum(entry.negative_seconds for entry in clip_detections) / SECONDS_PER_DAY
    if not days:
        return thresholds
    negatives = [
        replace(entry, observations=[item for item in entry.observations if item.time < entry.clip.ignition_time])
        for entry in clip_detections
        if entry.negative_seconds
    ]
    total_weight = sum(_BUDGET_WEIGHTS[key] for key in thresholds)
    for key, default in thresholds.items():
        allowed_count = budget * days * _BUDGET_WEIGHTS[key] / total_weight
        peaks, floor = find_false_event_peaks(negatives, key, max(_TAIL_PEAK_COUNT, math.ceil(3 * allowed_count)))
        estimate = extrapolate_threshold(peaks, floor, allowed_count, _PRIOR_SCALES[key])
        if key == CHANGE and not info.components[key].demo:
            # A few hours of a few views are often free of the clouds and glints that cause most false alerts.
            prior = float(logit(default)) - _PRIOR_SCALES[key] * math.log(allowed_count / days)
            estimate += max(0, prior - estimate) * _PRIOR_DAYS / (_PRIOR_DAYS + days)
        threshold = float(expit(min(_MAX_LOGIT, estimate)))
        if key != CHANGE:
            threshold = max(default, min(threshold, _compute_ceiling(key, default, val_samples, val_predictions)))
        thresholds[key] = threshold
    return thresholds


def _compute_ceiling(name: str, default: float, samples: Sequence[Sample], predictions: Sequence[Detections]) -> float:
    """Return the highest threshold for the class `name` that retains _MIN_RETAINED_FRACTIONS of its detected images."""
    class_id = CLASS_NAMES.index(name)
    top_scores = [
        detections.scores[detections.class_ids == class_id].max(initial=0)
        for sample, detections in zip(samples, predictions, strict=True)
        if class_id in sample.ground_truth.class_ids
    ]
    if detected_scores := [score for score in top_scores if score >= default]:
        return float(np.quantile(detected_scores, 1 - _MIN_RETAINED_FRACTIONS[name], method="lower"))
    return float(expit(logit(default) + _MAX_LOGIT_INCREASE))
