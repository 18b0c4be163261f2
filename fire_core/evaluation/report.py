"""The report on one set of detections: scores with confidence intervals, slices, and each image's errors."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import zip_longest
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fire_core.data.sample import Sample
from fire_core.evaluation.bootstrap import SceneScores, compute_intervals
from fire_core.evaluation.matching import (
    Matches,
    PrecisionRecallCurve,
    apply_thresholds,
    get_scene,
    match_boxes,
    select_labelled_classes,
)
from fire_core.evaluation.metrics import score_detections
from fire_core.fingerprint import compute_digest
from fire_core.vision.detections import CLASS_NAMES, Detections, compute_pairwise_iou
from fire_core.vision.images import decode_reduced, read_file

CONFUSION_LABELS = (*CLASS_NAMES, "background")
MAX_DARK_BRIGHTNESS = 80  # out of 255
_BACKGROUND = len(CLASS_NAMES)
_BRIGHTNESS_GRID_SIZE = 32
_MAIN_METRICS = ("map50", "recall", "false_alarm_rate")


class ImageErrors(NamedTuple):
    """One image's detections and errors at the thresholds."""

    sample: Sample
    detections: Detections
    false_negatives: Detections
    false_positives: Detections

    @classmethod
    def from_detections(cls, sample: Sample, detections: Detections, thresholds: Mapping[str, float]) -> Self:
        """Match the `detections` above `thresholds` to the sample's ground truth."""
        ground_truth = select_labelled_classes(sample, sample.ground_truth)
        detections = apply_thresholds(select_labelled_classes(sample, detections), thresholds)
        matched = match_boxes(ground_truth, detections)
        return cls(sample, detections, _select_unmatched(ground_truth, matched), detections[matched < 0])


@dataclass(frozen=True)
class Slice:
    """The counts and scores of a subset of the images or boxes. The field names are JSON keys."""

    images: int
    scenes: int
    boxes: int
    negatives: int
    scores: dict[str, float]
    intervals: dict[str, tuple[float, float]]  # for the scores that are measured on enough scenes

    @classmethod
    def from_matches(cls, matches: Matches) -> Self:
        """Score `matches` and bootstrap the intervals."""
        scores, negative_count = SceneScores(matches), int(matches.is_negative.sum())
        counts = len(matches.scene_indices), matches.scene_count, len(matches.ground_truth), negative_count
        return cls(*counts, scores.point_estimates, compute_intervals(scores))


@dataclass(frozen=True)
class Report:
    scores: dict[str, float]
    thresholds: dict[str, float]
    curves: dict[str, PrecisionRecallCurve]
    overall: Slice
    slices: dict[str, Slice]  # "small", "dark" and "source/NAME", where not empty
    image_errors: list[ImageErrors]

    @classmethod
    def from_detections(
        cls,
        samples: Sequence[Sample],
        predictions: Sequence[Detections],
        thresholds: Mapping[str, float],
        brightness: Sequence[float] | None = None,
    ) -> Self:
        """Score each sample's `predictions`. Without each sample's `brightness`, the images are read to measure it."""
        scores = score_detections(samples, predictions, thresholds)
        matches, slices = Matches.from_detections(samples, predictions, thresholds), {}
        names, source_indices = np.unique([sample.source for sample in samples], return_inverse=True)
        if len(names) > 1:
            slices = {f"source/{name}": matches.select_images(source_indices == i) for i, name in enumerate(names)}
        if matches.ground_truth["small"].any():
            slices["small"] = matches.select_small_targets()
        is_dark = np.array(brightness or [measure_brightness(sample) for sample in samples]) < MAX_DARK_BRIGHTNESS
        if is_dark.any():
            slices["dark"] = matches.select_images(is_dark)
        return cls(
            scores,
            dict(thresholds),
            matches.compute_curves(),
            Slice.from_matches(matches),
            {name: Slice.from_matches(subset) for name, subset in slices.items()},
            [ImageErrors.from_detections(*pair, thresholds) for pair in zip(samples, predictions, strict=True)],
        )

    def to_json(self) -> dict[str, Any]:
        """Return the JSON of `lookout evaluate`."""
        rows = zip(CONFUSION_LABELS, compute_confusion_matrix(self.image_errors).tolist(), strict=True)
        return self.scores | {
            "scenes": self.overall.scenes,
            "boxes": self.overall.boxes,
            "negatives": self.overall.negatives,
            "thresholds": self.thresholds,
            "intervals": self.overall.intervals,
            "slices": {name: asdict(subset) for name, subset in self.slices.items()},
            "confusion": {label: dict(zip(CONFUSION_LABELS, row, strict=True)) for label, row in rows},
        }

    def flatten_metrics(self) -> dict[str, float]:
        """Return the main metrics, under names that are valid in MLflow and DVC."""
        metrics = self.scores | {"scenes": self.overall.scenes}
        metrics |= {f"{name}_threshold": threshold for name, threshold in self.thresholds.items()}
        for key, (low, high) in self.overall.intervals.items():
            if key.endswith(_MAIN_METRICS):
                metrics |= {f"{key}_low": low, f"{key}_high": high}
        for name, subset in self.slices.items():
            values = {key: score for key, score in subset.scores.items() if key.endswith(_MAIN_METRICS)}
            values |= {"images": subset.images, "boxes": subset.boxes}
            metrics |= {f"{_sanitize_name(name)}/{key}": value for key, value in values.items()}
        return metrics


def measure_brightness(sample: Sample) -> float:
    """Return the mean of each pixel's brightest channel, on a coarse grid."""
    pixels = decode_reduced(read_file(sample.image), str(sample.image), _BRIGHTNESS_GRID_SIZE).pixels
    step = max(1, min(pixels.shape[:2]) // _BRIGHTNESS_GRID_SIZE)
    return float(pixels[::step, ::step].max(2).mean())


def compute_confusion_matrix(images: Iterable[ImageErrors]) -> NDArray[np.int64]:
    """Count boxes by label (rows) and by detected class (columns), both in the order of CONFUSION_LABELS."""
    counts = np.zeros((len(CONFUSION_LABELS), len(CONFUSION_LABELS)), np.int64)
    for _, detections, false_negatives, false_positives in images:
        np.add.at(counts, (detections.class_ids, detections.class_ids), 1)
        np.add.at(counts, (false_positives.class_ids, false_positives.class_ids), -1)
        matched = match_boxes(false_negatives, false_positives, any_class=True)
        np.add.at(counts, (np.append(false_negatives.class_ids, _BACKGROUND)[matched], false_positives.class_ids), 1)
        np.add.at(counts[:, _BACKGROUND], _select_unmatched(false_negatives, matched).class_ids, 1)
    return counts


def select_worst_false_negatives(images: Sequence[ImageErrors], count: int) -> list[ImageErrors]:
    """Return `count` images: first those with no detection, then by the largest box that no detection overlaps."""

    def compute_severity(image: ImageErrors) -> tuple[bool, bool, float]:
        xyxy, is_disjoint = image.false_negatives.xyxy, _find_disjoint(image.false_negatives, image.detections)
        area_fractions = np.prod((xyxy[:, 2:] - xyxy[:, :2]) / image.sample.size_wh, axis=1)
        return not image.detections, *max(zip(is_disjoint, area_fractions.tolist(), strict=True))

    ranked = sorted((image for image in images if image.false_negatives), key=compute_severity, reverse=True)
    return _interleave_sources(ranked)[:count]


def select_worst_false_positives(images: Sequence[ImageErrors], count: int) -> list[ImageErrors]:
    """Return `count` images: first the negative ones, then by the best detection that overlaps no true box."""

    def compute_severity(image: ImageErrors) -> tuple[bool, bool, float]:
        is_disjoint = _find_disjoint(image.false_positives, image.sample.ground_truth)
        return image.sample.is_negative, *max(zip(is_disjoint, image.false_positives.scores.tolist(), strict=True))

    ranked = sorted((image for image in images if image.false_positives), key=compute_severity, reverse=True)
    return _interleave_sources(ranked)[:count]


def _select_unmatched(ground_truth: Detections, matched_indices: NDArray[np.int64]) -> Detections:
    is_unmatched = np.ones(len(ground_truth), bool)
    is_unmatched[matched_indices[matched_indices >= 0]] = False
    return ground_truth[is_unmatched]


def _find_disjoint(boxes: Detections, others: Detections) -> list[bool]:
    return (compute_pairwise_iou(boxes.xyxy, others.xyxy).max(1, initial=0) == 0).tolist()


def _interleave_sources(images: Iterable[ImageErrors]) -> list[ImageErrors]:
    """Keep each scene's first image and alternate the sources, so that no video or source dominates."""
    by_source: dict[str, dict[str, ImageErrors]] = {}
    for image in images:
        by_source.setdefault(image.sample.source, {}).setdefault(get_scene(image.sample), image)
    rounds = zip_longest(*(by_scene.values() for by_scene in by_source.values()))
    return [image for round_images in rounds for image in round_images if image]


def _sanitize_name(name: str) -> str:
    """Replace the characters that a metric name cannot have. A digest suffix keeps changed names distinct."""
    sanitized = re.sub(r"[^A-Za-z0-9_/-]+", "_", name)[:80]
    return sanitized if sanitized == name else f"{sanitized}-{compute_digest(name.encode(errors='replace'))[:6]}"
