"""Detection metrics with an integer weight for each scene, and bootstrap intervals from them.

Frames of one scene are correlated, so scenes are resampled, never images. Weights are
(scenes, resamples) arrays. Detections are sorted once, and a resample costs one pass.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.special import ndtr, stdtrit

from fire_core.evaluation.false_alarms import FALSE_ALARMS_AT_RECALL_KEY, compute_false_alarms_at_recall
from fire_core.evaluation.matching import Matches
from fire_core.vision.detections import CLASS_NAMES

Weights = NDArray[np.float32]
Resamples = NDArray[np.float64]  # a metric for each resample; NaN where it is undefined

RECALL_POINTS = np.linspace(0, 1, 101)  # where COCO reads precision
INTERVAL_RESAMPLES, INTERVAL_TAIL = 1000, 0.025
MIN_INTERVAL_SCENES = 5
_BATCH_CELLS = 1_000_000


class Ranking:
    """One class's detections, best first, each with the row of the weights that applies to it."""

    def __init__(self, rows: NDArray[np.int64], is_true_positive: NDArray[np.bool_], row_count: int) -> None:
        self._true_positive_rows = rows[is_true_positive]
        # Precision peaks at true positives, so the detections between two of them are summed in one step.
        starts = np.append(0, np.flatnonzero(is_true_positive) + 1)
        steps = (np.ones(starts[-1], np.float32), rows[: starts[-1]], starts)
        self._steps = csr_array(steps, shape=(len(self._true_positive_rows), row_count))

    def compute_ap(self, weights: Weights, box_counts: Resamples) -> Resamples:
        """Return COCO's 101-point AP for each resample. `box_counts` holds its number of ground truth boxes."""
        resample_count, true_positive_count = weights.shape[1], len(self._true_positive_rows)
        true_positives = np.cumsum(weights[self._true_positive_rows].T, axis=1, dtype=np.float64)
        precision = np.zeros((resample_count, true_positive_count + 1))  # the last column is for unreached recalls
        np.divide(true_positives, np.maximum(np.cumsum((self._steps @ weights).T, axis=1), 1), out=precision[:, :-1])
        envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]

        total = np.maximum(box_counts, 1)[:, None]
        required = np.rint(RECALL_POINTS * total)
        required += required / total < RECALL_POINTS
        # Each row is offset above the previous one, so that a single sorted search covers all rows.
        row = np.arange(resample_count)[:, None]
        offsets = row * (total.max() + 1)
        reached = np.searchsorted((true_positives + offsets).ravel(), required + offsets) - row * true_positive_count
        return np.where(box_counts > 0, envelope[row, reached].mean(1), np.nan)


class SceneScores:
    """Computes the metrics of `score_detections` at IoU 0.5, under the same keys, for any scene weights."""

    def __init__(self, matches: Matches) -> None:
        self.matches = matches
        detections, ground_truth = matches.detections, matches.ground_truth
        reported = detections[detections["above_threshold"]]
        has_detection = np.zeros_like(matches.is_negative)
        has_detection[reported["image"]] = True
        self.box_counts: dict[str, Weights] = {}  # by scene, for the classes that have ground truth boxes
        self._rates: dict[str, tuple[Weights, Weights]] = {}  # numerators and denominators, by scene
        for class_id, name in enumerate(CLASS_NAMES):
            if (boxes := ground_truth["class_id"] == class_id).any():
                in_class = reported[reported["class_id"] == class_id]
                true_positives = self._count_by_scene(in_class["image"][in_class["is_true_positive"]])
                self.box_counts[name] = self._count_by_scene(ground_truth["image"][boxes])
                self._rates[f"{name}_precision"] = true_positives, self._count_by_scene(in_class["image"])
                self._rates[f"{name}_recall"] = true_positives, self.box_counts[name]
        is_positive = np.bincount(ground_truth["image"], minlength=len(has_detection)) > 0
        for key, image_mask in {"image_recall": is_positive, "false_alarm_rate": matches.is_negative}.items():
            if image_mask.any():
                self._rates[key] = self._count_by_scene(has_detection & image_mask), self._count_by_scene(image_mask)

    def __call__(self, weights: Weights, *, with_map: bool = True) -> dict[str, Resamples]:
        scores = {
            key: _divide(_sum_weighted(numerator, weights), _sum_weighted(denominator, weights))
            for key, (numerator, denominator) in self._rates.items()
        }
        for name, by_scene in self.box_counts.items():
            box_counts, precision = _sum_weighted(by_scene, weights), f"{name}_precision"
            scores[precision] = np.where(box_counts > 0, np.nan_to_num(scores[precision]), np.nan)
            if with_map:
                scores[f"{name}_ap50"] = self._rankings[name].compute_ap(weights, box_counts)
        for mean, key in {"map50": "ap50", "precision": "precision", "recall": "recall"}.items():
            if by_class := [scores[class_key] for name in self.box_counts if (class_key := f"{name}_{key}") in scores]:
                scores[mean] = _divide(np.nansum(by_class, 0), np.isfinite(by_class).sum(0))
        if with_map and {"image_recall", "false_alarm_rate"} <= self._rates.keys():
            scores[FALSE_ALARMS_AT_RECALL_KEY] = compute_false_alarms_at_recall(
                self._top_scores, self.matches.is_negative, weights[self.matches.scene_indices]
            )
        return scores

    @cached_property
    def point_estimates(self) -> dict[str, float]:
        """The metrics with a weight of 1 for each scene."""
        return {
            key: float(values[0]) for key, values in self(np.ones((self.matches.scene_count, 1), np.float32)).items()
        }

    def get_scene_sizes(self, key: str) -> Resamples:
        """Return each scene's sample size for the metric `key`: its negative images or its ground truth boxes."""
        if key.startswith("false_alarm"):
            return self._rates["false_alarm_rate"][1].astype(np.float64)
        counts = [count for name, count in self.box_counts.items() if key.startswith(f"{name}_")]
        return np.sum(counts or list(self.box_counts.values()), axis=0, dtype=np.float64)

    def get_counts(self, key: str) -> tuple[int, int]:
        """Return the numerator and denominator of a rate, such as `smoke_recall`, summed over all scenes."""
        numerators, denominators = self._rates[key]
        return int(numerators.sum()), int(denominators.sum())

    def get_ranked_detections(self, name: str) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """Return the scene index and the true positive flag of each detection of the class `name`, best first."""
        detections = self.matches.detections
        mask = (detections["class_id"] == CLASS_NAMES.index(name)) & detections["ranked"]
        return self.matches.scene_indices[detections["image"][mask]], detections["is_true_positive"][mask]

    def split_batches(self, resample_count: int) -> Iterator[int]:
        """Split `resample_count` into batch sizes, so that memory depends on the size of the data alone."""
        row_count = max(len(self.matches.scene_indices), len(self.matches.ground_truth), len(RECALL_POINTS))
        size = max(16, _BATCH_CELLS // row_count)
        return (min(size, resample_count - start) for start in range(0, resample_count, size))

    @cached_property
    def _rankings(self) -> dict[str, Ranking]:
        return {name: Ranking(*self.get_ranked_detections(name), self.matches.scene_count) for name in self.box_counts}

    @cached_property
    def _top_scores(self) -> NDArray[np.float32]:
        top_scores = np.zeros(len(self.matches.is_negative), np.float32)
        np.maximum.at(top_scores, self.matches.detections["image"], self.matches.detections["score"])
        return top_scores

    def _count_by_scene(self, images: NDArray[np.int32] | NDArray[np.bool_]) -> Weights:
        return np.bincount(self.matches.scene_indices[images], minlength=self.matches.scene_count).astype(np.float32)


def resample_scores(
    models: Sequence[SceneScores], resample_count: int, *, with_map: bool = True
) -> list[dict[str, Resamples]]:
    """Return each model's metrics on the same resamples of their scenes. Seeded, so that decisions are repeatable."""
    rng, scene_count = np.random.default_rng(0), models[0].matches.scene_count
    batches = []
    for size in models[0].split_batches(resample_count):
        cells = rng.integers(scene_count, size=(scene_count, size)) * size + np.arange(size)
        weights = np.bincount(cells.ravel(), minlength=scene_count * size).reshape(scene_count, size).astype(np.float32)
        batches.append([model(weights, with_map=with_map) for model in models])
    return [
        {key: np.concatenate([batch[key] for batch in column]) for key in column[0]}
        for column in zip(*batches, strict=True)
    ]


def compute_intervals(scores: SceneScores) -> dict[str, tuple[float, float]]:
    """Return the 95% interval of each metric that is measured on at least MIN_INTERVAL_SCENES scenes."""
    intervals = {}
    for key, values in resample_scores([scores], INTERVAL_RESAMPLES)[0].items():
        sizes = scores.get_scene_sizes(key)
        if np.count_nonzero(sizes) < MIN_INTERVAL_SCENES:
            continue
        tail = widen_tail(INTERVAL_TAIL, sizes)
        low, high = np.nanquantile(values, [tail, 1 - tail]).tolist()
        # A rate of 0 in 18 images is 0 in every resample, yet its binomial upper bound is 19%.
        binomial_bound = float(1 - INTERVAL_TAIL ** (1 / _count_effective_scenes(sizes)))
        intervals[key] = (1 - binomial_bound if low == 1 else low, binomial_bound if high == 0 else high)
    return intervals


def compute_paired_intervals(models: Sequence[SceneScores], reference: int) -> list[tuple[float, float] | None]:
    """Return the 95% interval of each model's mAP50 minus that of `models[reference]`, or None on too few scenes."""
    sizes = models[reference].get_scene_sizes("map50")
    if np.count_nonzero(sizes) < MIN_INTERVAL_SCENES:
        return [None] * len(models)
    tail, resamples = widen_tail(INTERVAL_TAIL, sizes), resample_scores(models, INTERVAL_RESAMPLES)
    deltas = [scores["map50"] - resamples[reference]["map50"] for scores in resamples]
    return [tuple(np.nanquantile(delta, [tail, 1 - tail]).tolist()) for delta in deltas]


def widen_tail(tail: float, sizes: Resamples) -> float:
    """Return `tail` adjusted by Student's t, since plain percentile intervals are too narrow on few scenes."""
    scene_count = _count_effective_scenes(sizes)
    return float(ndtr(np.sqrt(scene_count / (scene_count - 1)) * stdtrit(scene_count - 1, tail)))


def _count_effective_scenes(sizes: Resamples) -> float:
    """Return Kish's effective sample size, but at least MIN_INTERVAL_SCENES."""
    return max(float(sizes.sum() ** 2 / (sizes**2).sum()), MIN_INTERVAL_SCENES)


def _sum_weighted(by_scene: Weights, weights: Weights) -> Resamples:
    return np.einsum("s,sd->d", by_scene, weights).astype(np.float64)  # `@` would wake a pool of BLAS threads


def _divide(numerator: Resamples, denominator: Resamples) -> Resamples:
    return np.divide(numerator, denominator, out=np.full(len(numerator), np.nan), where=denominator > 0)
