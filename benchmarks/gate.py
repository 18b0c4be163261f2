"""How often the gate promotes a model that is the champion's equal, and one that is better, in simulation.

    python benchmarks/gate.py [--trials 1000] [--power-trials 100]

Each trial draws a new test split and two detectors. Both find the same scenes and boxes hard, and each has its own
random effect in every scene, its own noise on every box and its own scale of scores. In the last column the candidate's
recall collapses in the first source. Rates in parentheses are those without the source guards.
"""

import argparse
import time
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit
from scipy.stats import binomtest

from fire_core.evaluation.bootstrap import SceneScores
from fire_core.evaluation.comparison import ComparisonSettings, ImageSubsets, compare_models
from fire_core.evaluation.matching import DETECTION_DTYPE, GROUND_TRUTH_DTYPE, Matches

# For each source, the sizes of its scenes that have boxes; and the number of single negative images, a source too.
SPLITS = {
    "the corpus: 2 cameras of 20, 294 photos": ([[20, 20, 2], [1] * 293], 18),
    "the demo: 34 single images": ([[1] * 34], 6),
    "5 cameras of 20": ([[20] * 5], 10),
    "6 cameras of 100 down to 2": ([[100, 40, 10, 5, 3, 2]], 10),
    "12 cameras of 60 down to 2, in 3 sources": ([[60], [50, 20], [20, 10, 10, 5, 5, 3, 3, 2, 2]], 10),
    "1 camera of 150, 40 photos": ([[150], [1] * 40], 10),
    "4 sources of 1 camera of 20, 4 of 75 photos": ([[20]] * 4 + [[1] * 75] * 4, 18),
}
SKILL_DELTAS = (0.3, 0.8)
COLLAPSED_RECALL = 0.09  # as a fraction of the champion's


def simulate_models(rng: np.random.Generator, sizes: list[int], negatives: int, skill_delta: float) -> list[Matches]:
    """Return the matches of a candidate whose skill is `skill_delta` above the champion's, and that champion."""
    scene = np.repeat(np.arange(len(sizes) + negatives), sizes + [1] * negatives)
    negative, scenes = scene >= len(sizes), len(sizes) + negatives
    image = np.repeat(np.flatnonzero(~negative), 1 + rng.poisson(0.4, sum(sizes)))
    ground_truth = np.zeros(len(image), GROUND_TRUTH_DTYPE)
    ground_truth["image"] = image
    ground_truth["class_id"] = rng.random(len(image)) < rng.beta(0.5, 0.5, scenes)[scene[image]]
    ease = rng.normal(0, 1, scenes)[scene[image]] + rng.normal(0, 1, len(image))
    clutter = rng.normal(0, 0.5, scenes)

    models = []
    for skill in (skill_delta, 0):
        evidence = ease + skill + rng.normal(0, 0.7, scenes)[scene[image]] + rng.normal(0, 0.7, len(image))
        located = evidence > -1.2
        false_positives = np.repeat(np.arange(len(scene)), rng.poisson(2, len(scene)))
        confusion = (clutter + rng.normal(0, 0.4, scenes))[scene[false_positives]] + rng.normal(
            -1.4, 1, len(false_positives)
        )
        logits = np.append(evidence[located], confusion)
        detections = np.zeros(len(logits), DETECTION_DTYPE)
        detections["image"] = np.append(image[located], false_positives)
        detections["class_id"] = np.append(
            ground_truth["class_id"][located], rng.integers(2, size=len(false_positives))
        )
        detections["score"] = expit(logits * rng.uniform(0.7, 1.4) + rng.normal(0, 0.5))
        detections["is_true_positive"][: located.sum()], detections["above_threshold"], detections["ranked"] = (
            True,
            logits > 0,
            True,
        )
        models.append(Matches(scene, negative, ground_truth, detections[np.argsort(-logits)]))
    return models


def simulate_collapse(candidate: Matches, champion: Matches, image_mask: NDArray[np.bool_]) -> Matches:
    """Return `candidate` with under a tenth of the champion's true positives above its threshold in `image_mask`."""
    detections = candidate.detections.copy()
    for class_id in range(2):
        new_hits, old_hits = (
            np.flatnonzero(
                rows["is_true_positive"]
                & rows["above_threshold"]
                & (rows["class_id"] == class_id)
                & image_mask[rows["image"]]
            )
            for rows in (detections, champion.detections)
        )
        detections["above_threshold"][new_hits[int(COLLAPSED_RECALL * len(old_hits)) :]] = False
    return replace(candidate, detections=detections)


def run_trials(
    split: str, skill_delta: float, trial_count: int, settings: ComparisonSettings, *, collapse: bool = False
) -> tuple[int, int, float]:
    """Return the number of promotions, the number without the source guards, and the mean gain in mAP50."""
    source_scenes, negative_count = SPLITS[split]
    scene_sizes = [size for sizes in source_scenes for size in sizes]
    source_index = np.repeat(np.arange(len(source_scenes) + 1), [*map(sum, source_scenes), negative_count])
    sources = {f"source {index}": source_index == index for index in np.unique(source_index)}
    rng, promoted_count, unguarded_count, gains = np.random.default_rng(1), 0, 0, []
    for _ in range(trial_count):
        candidate, champion = simulate_models(rng, scene_sizes, negative_count, skill_delta)
        if collapse:
            candidate = simulate_collapse(candidate, champion, sources["source 0"])
        gains.append(SceneScores(candidate).point_estimates["map50"] - SceneScores(champion).point_estimates["map50"])
        # Each later condition is slower to evaluate, and matters only if the earlier ones hold.
        if gains[-1] > 0 and is_promoted(candidate, champion, settings, {}):
            unguarded_count += 1
            promoted_count += is_promoted(candidate, champion, settings, sources)
    return promoted_count, unguarded_count, float(np.mean(gains))


def is_promoted(candidate: Matches, champion: Matches, settings: ComparisonSettings, sources: ImageSubsets) -> bool:
    return all(check["passed"] for check in compare_models(candidate, champion, settings, {}, sources))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--power-trials", type=int, default=100)
    arguments, settings = parser.parse_args(), ComparisonSettings()
    print("| Test split | Equal: promoted (95% interval) | Better | Much better | Much better, but collapsed |")
    print("|---|---|---|---|---|")
    for split in SPLITS:
        promoted_count, _, _ = run_trials(split, 0, arguments.trials, settings)
        low, high = binomtest(promoted_count, arguments.trials).proportion_ci()
        cells, trial_count = (
            [split, f"{promoted_count / arguments.trials:.1%} ({low:.1%} to {high:.1%})"],
            arguments.power_trials,
        )
        for skill_delta, collapse in [
            *((skill_delta, False) for skill_delta in SKILL_DELTAS),
            (SKILL_DELTAS[-1], True),
        ]:
            promoted_count, unguarded_count, gain = run_trials(
                split, skill_delta, trial_count, settings, collapse=collapse
            )
            rates = f"{promoted_count / trial_count:.0%} ({unguarded_count / trial_count:.0%})"
            cells.append(rates if collapse else f"{rates} at {100 * gain:+.0f} points")
        print(f"| {' | '.join(cells)} |", flush=True)
    print(f"{time.process_time():.0f} s of CPU")


if __name__ == "__main__":
    main()
