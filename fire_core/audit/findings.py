"""Judge each image's labels with a head and a ranker that trained on neither the image nor its scene."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.special import expit

from fire_core.audit.features import FeatureCache
from fire_core.audit.head import Array, predict_samples, train_head
from fire_core.audit.ranker import Disagreement, Ranker, measure_disagreement, simulate_errors
from fire_core.data.corrections import format_box
from fire_core.data.sample import Sample
from fire_core.errors import LookoutError
from fire_core.evaluation.matching import get_scene
from fire_core.logs import log_message, show_progress
from fire_core.vision.detections import CLASS_NAMES

FOLD_COUNT = 5
MIN_IMAGES_PER_FOLD = 10  # with a box
MIN_SCORE = 0.7


@dataclass(frozen=True)
class Finding:
    """The likeliest error in one image's labels."""

    sample: Sample
    reason: str
    score: float  # from 0 to 1; it orders the findings, and is not a calibrated probability
    xyxy: Array  # the box that is wrong or missing, in pixels
    correction: dict[str, list[str]]  # a suggestion, for a person to check

    def to_json(self) -> dict[str, Any]:
        return {
            "file": self.sample.name,
            "reason": self.reason,
            "score": round(self.score, 6),
            "box": self.xyxy.round().astype(int).tolist(),
            "correction": self.correction,
        }


def audit_samples(samples: Sequence[Sample], cache_directory: Path) -> list[Finding]:
    """Return a Finding for each of `samples` that scores at least MIN_SCORE, worst first.

    Each head leaves out two adjacent folds, and a ranker that learns on one of the two judges the other. So each
    image is judged twice, and the two results are averaged.
    """
    folds = assign_folds(samples)
    features = FeatureCache(cache_directory)
    features.update_features(samples)
    log_message(f"Judging {len(samples):,} images in {FOLD_COUNT} folds")
    judgements: dict[str, list[tuple[Array, Array, Disagreement]]] = defaultdict(list)
    rng = np.random.default_rng(0)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for index in show_progress(range(FOLD_COUNT), "Judging folds"):
            first, second, *training_folds = folds[index:] + folds[:index]
            head = train_head([sample for fold in training_folds for sample in fold], features)
            held_out = [list(zip(fold, predict_samples(head, fold, features), strict=True)) for fold in (first, second)]
            for fitted, judged in held_out, held_out[::-1]:
                ranker = Ranker([simulate_errors(sample, prediction, rng) for sample, prediction in fitted])
                for sample, prediction in judged:
                    disagreement = measure_disagreement(sample, prediction)
                    judgements[sample.name].append((*ranker.compute_log_odds(disagreement), disagreement))
    findings = []
    for sample in samples:
        box_log_odds, missing_log_odds, disagreements = zip(*judgements[sample.name], strict=True)
        # Each class's suggested box comes from the head that is surer that one is missing.
        predicted_xyxy = np.stack([
            disagreements[head_index].unlabelled_xyxy[class_id]
            for class_id, head_index in enumerate(np.argmax(missing_log_odds, 0))
        ])  # fmt: skip
        findings.append(_build_finding(sample, np.mean(box_log_odds, 0), np.mean(missing_log_odds, 0), predicted_xyxy))
    return sorted((f for f in findings if f.score >= MIN_SCORE), key=lambda f: (-f.score, f.sample.name))


def assign_folds(samples: Sequence[Sample]) -> list[list[Sample]]:
    """Divide whole scenes into FOLD_COUNT folds, with about equal numbers of images with and without a box.

    Raise LookoutError if a fold would have fewer than MIN_IMAGES_PER_FOLD images with a box.
    """
    scenes = defaultdict(list)
    for sample in sorted(samples, key=lambda sample: sample.digest):
        scenes[get_scene(sample)].append(sample)
    folds: list[list[Sample]] = [[] for _ in range(FOLD_COUNT)]
    positive_counts: Counter[int] = Counter()
    for scene in sorted(scenes.values(), key=len, reverse=True):
        positive_count = sum(not sample.is_negative for sample in scene)
        index = min(range(FOLD_COUNT), key=lambda i: positive_counts[i] if positive_count else len(folds[i]))
        folds[index] += scene
        positive_counts[index] += positive_count
    if min(positive_counts[index] for index in range(FOLD_COUNT)) < MIN_IMAGES_PER_FOLD:
        raise LookoutError(
            f"too little data to audit: {positive_counts.total():,} images with a box, of {len(scenes):,} scenes, do "
            f"not fill {FOLD_COUNT} folds of whole scenes with {MIN_IMAGES_PER_FOLD} each; add another labelled source"
        )
    return folds


def _build_finding(sample: Sample, box_log_odds: Array, missing_log_odds: Array, predicted_xyxy: Array) -> Finding:
    """Describe the error with the highest log-odds. The arguments are as `Ranker.compute_log_odds` returns them."""
    boxes = sample.ground_truth
    labels = [[format_box(box) for box in boxes.xyxy[boxes.class_ids == c]] for c in range(len(CLASS_NAMES))]
    predicted_xyxy = predicted_xyxy * (2 * sample.size_wh)
    is_labelled = np.isin(range(len(CLASS_NAMES)), sample.labelled)
    missing_log_odds = np.where(is_labelled, missing_log_odds, -np.inf)

    if missing_log_odds.max() >= box_log_odds.max(initial=-np.inf):
        class_id = int(missing_log_odds.argmax())
        name, xyxy = CLASS_NAMES[class_id], predicted_xyxy[class_id]
        reason = f"a negative that shows {name}" if sample.is_negative else f"{name} with no box"
        missing_ids = {class_id, *np.flatnonzero(expit(missing_log_odds) >= MIN_SCORE).tolist()}
        correction = {CLASS_NAMES[c]: [*labels[c], format_box(predicted_xyxy[c])] for c in sorted(missing_ids)}
        return Finding(sample, reason, float(expit(float(missing_log_odds.max()))), xyxy, correction)

    index = box_log_odds.max(1).argmax()
    class_id, xyxy = int(boxes.class_ids[index]), boxes.xyxy[index]
    name, other_name = CLASS_NAMES[class_id], CLASS_NAMES[1 - class_id]
    shape = "mask" if sample.mask and class_id in sample.mask.classes else "box"
    labels[class_id].remove(format_box(xyxy))
    correction = {name: labels[class_id]}
    misplaced_log_odds, swapped_log_odds = box_log_odds[index]
    if swapped_log_odds > misplaced_log_odds:
        reason = f"a {name} {shape} on {other_name}"
        correction[other_name] = [*labels[1 - class_id], format_box(xyxy)]
    else:
        reason = f"a {name} {shape} that is misplaced or on no {name}"
        if missing_log_odds[class_id] > 0:
            labels[class_id].append(format_box(predicted_xyxy[class_id]))
    return Finding(sample, reason, float(expit(float(box_log_odds.max()))), xyxy, correction)
