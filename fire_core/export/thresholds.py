"""Choose a bundle's thresholds on val, for a stated rate of false alarms on whole frames and on tiles."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fire_core.data.clip_samples import select_evenly
from fire_core.data.sample import Sample
from fire_core.evaluation.false_alarms import (
    EQUAL_RECALL,
    find_background_boxes,
    get_top_scores,
    has_negative_background,
    raise_thresholds,
)
from fire_core.evaluation.matching import choose_thresholds, compute_curves
from fire_core.inference.bundle import Bundle
from fire_core.inference.detector import compute_tile_windows
from fire_core.inference.predictions import CachedDetector, PredictionStore
from fire_core.inference.verifier import MIN_CANDIDATE_SCORE

_MAX_TILE_COUNT, _MIN_TILED_IMAGE_COUNT = 3000, 34  # for each kind of negative


def choose_frame_thresholds(
    bundle: Bundle, samples: Sequence[Sample], frames: Sequence[Sample], store: PredictionStore
) -> dict[str, float]:
    """Return the thresholds of highest F1 on `samples`, moved to meet the bundle's `false_alarm_rate`.

    They are first lowered until EQUAL_RECALL of the positive images raise an alarm, and then raised for the rate.
    `frames` are negative frames of footage. They count only if `samples` has no negative.
    """
    detector, rate = CachedDetector(bundle, store), _get_rate(bundle)
    thresholds = choose_f1_thresholds(bundle, samples, store)
    negatives = [sample for sample in samples if sample.is_negative] or frames
    negative_scores = get_top_scores(negatives, detector.predict_samples(negatives))
    positive_scores = _load_positive_scores(detector, samples)
    if len(positive_scores) and rate < 1 <= rate * len(negatives):  # fewer negatives cannot justify a lower threshold
        limit = max(float(np.quantile(positive_scores, 1 - EQUAL_RECALL, method="lower")), MIN_CANDIDATE_SCORE)
        thresholds = {name: min(threshold, limit) for name, threshold in thresholds.items()}
    return raise_thresholds(thresholds, negative_scores, positive_scores, rate)


def choose_tile_thresholds(
    bundle: Bundle, samples: Sequence[Sample], frames: Sequence[Sample], store: PredictionStore
) -> dict[str, float]:
    """Return the bundle's thresholds, raised until each kind of negative meets its rate in tiled detection.

    The kinds are negative images, `frames`, and the backgrounds of small plumes, which are what tiling is used on.
    """
    info, detector = bundle.get_detector_info(), CachedDetector(bundle, store)
    thresholds, positive_scores = info.thresholds, _load_positive_scores(detector, samples)
    for group in ([s for s in samples if s.is_negative], frames, list(filter(has_negative_background, samples))):
        if tile_count := sum(len(compute_tile_windows(sample.size_wh, info.size)) for sample in group):
            group = select_evenly(group, max(_MAX_TILE_COUNT * len(group) // tile_count, _MIN_TILED_IMAGE_COUNT))
        predictions = (CachedDetector(bundle, store, tiled=True) if tile_count else detector).predict_samples(group)
        false_detections = [
            detections[find_background_boxes(detections.xyxy, sample.ground_truth)]
            for sample, detections in zip(group, predictions, strict=True)
        ]
        negative_scores = get_top_scores(group, false_detections)
        thresholds = raise_thresholds(thresholds, negative_scores, positive_scores, _get_rate(bundle))
    return thresholds


def choose_f1_thresholds(bundle: Bundle, samples: Sequence[Sample], store: PredictionStore) -> dict[str, float]:
    """Return each class's threshold of highest F1 on `samples`."""
    return choose_thresholds(compute_curves(samples, CachedDetector(bundle, store).predict_samples(samples)))


def _get_rate(bundle: Bundle) -> float:
    rate = bundle.get_detector_info().false_alarm_rate
    return 1 if rate is None else rate


def _load_positive_scores(detector: CachedDetector, samples: Sequence[Sample]) -> NDArray[np.float32]:
    positives = [sample for sample in samples if not sample.is_negative]
    return get_top_scores(positives, detector.predict_samples(positives))
