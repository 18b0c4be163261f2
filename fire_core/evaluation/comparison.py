"""Paired statistical tests of whether one detector is better than another on the same images."""

import math
from collections.abc import Mapping
from typing import TypedDict

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fire_core.evaluation.bootstrap import Ranking, Resamples, SceneScores, resample_scores, widen_tail
from fire_core.evaluation.false_alarms import EQUAL_RECALL, FALSE_ALARMS_AT_RECALL_KEY
from fire_core.evaluation.matching import Matches
from fire_core.settings import Settings
from fire_core.vision.detections import CLASS_NAMES

MAP50_CHECK, P_VALUE_CHECK, FALSE_ALARM_CHECK = "mAP50", "chance of that gain", "false alarms"
FALSE_ALARMS_AT_RECALL_CHECK = f"false alarms at {EQUAL_RECALL:.0%} recall"
FALSE_ALARM_CHECKS = (FALSE_ALARM_CHECK, FALSE_ALARMS_AT_RECALL_CHECK)

# A rate has collapsed if it worsens by this much, or if the candidate loses this fraction of the champion's successes.
COLLAPSE_CHANGE, COLLAPSE_FRACTION = 0.5, 0.75

ImageSubsets = Mapping[str, NDArray[np.bool_]]  # an image mask for each subset name

_GUARD_KEYS = {f"{name} recall": f"{name}_recall" for name in CLASS_NAMES} | {
    FALSE_ALARM_CHECK: "false_alarm_rate",
    FALSE_ALARMS_AT_RECALL_CHECK: FALSE_ALARMS_AT_RECALL_KEY,  # on all images only
}


class ComparisonSettings(Settings):
    confidence: float = Field(0.95, ge=0.5, le=0.995)  # one-sided, for the gain and for each guard
    max_recall_drop: float = Field(0.02, ge=0, le=1)  # in either class
    max_false_alarm_rise: float = Field(0.01, ge=0, le=1)
    resamples: int = Field(1000, ge=200, le=100_000)

    @property
    def min_scenes(self) -> int:
        """The fewest scenes in which winning all of them is significant at `confidence`."""
        return math.ceil(-math.log2(1 - self.confidence))


class GateSettings(ComparisonSettings):
    floor: float = Field(0.2, ge=0, le=1)  # the test mAP50 that a first champion must reach
    min_images: int = Field(30, ge=0)  # test images with a box, in scenes that neither model trained on
    max_latency_ms: float | None = Field(None, gt=0)  # the median for one frame, on the machine that runs the gate


class Check(TypedDict):
    """One condition of a promotion. A plain dictionary, since decisions are stored as JSON."""

    name: str
    on: str  # the subset of the test images; empty for all of them
    candidate: float
    champion: float | None
    bound: float | None  # of the change, from the bootstrap
    needs: str  # the condition on the bound, or else on the candidate's value
    passed: bool


def create_check(
    name: str, candidate: float, needs: str, passed: bool, champion: float | None = None, bound: float | None = None
) -> Check:
    """Return a check on all test images, with rounded values."""
    return Check(
        name=name,
        on="",
        candidate=round(candidate, 4),
        champion=champion and round(champion, 4),
        bound=bound and round(bound, 4),
        needs=needs,
        passed=bool(passed),
    )


def compare_models(
    candidate: Matches,
    champion: Matches,
    settings: ComparisonSettings,
    subsets: ImageSubsets,
    sources: ImageSubsets | None = None,
) -> list[Check]:
    """Return the checks that a better candidate passes: on all images, on each of `subsets` and on each source.

    Of the subsets and sources, only the worst result of each guard is returned, so that a decision's size is bounded.
    """
    new, old = SceneScores(candidate), SceneScores(champion)
    changes = _resample_changes(new, old, settings, with_map=True)
    lower_bound = float(
        np.nanquantile(changes["map50"], widen_tail(1 - settings.confidence, new.get_scene_sizes("map50")))
    )
    checks = [
        create_check(
            MAP50_CHECK, new.point_estimates["map50"], "> 0", lower_bound > 0, old.point_estimates["map50"], lower_bound
        )
    ]
    if lower_bound > 0:
        p_value, alpha = estimate_p_value(new, old, settings.resamples), round(1 - settings.confidence, 6)
        checks.append(create_check(P_VALUE_CHECK, p_value, f"<= {alpha:g}", p_value <= alpha))
    checks += _check_guards(new, old, changes, settings)

    worst_guards: dict[str, Check] = {}
    for named_masks, check_subset in ((subsets, _check_subset), (sources or {}, _check_source)):
        for subset_name, image_mask in named_masks.items():
            new, old = SceneScores(candidate.select_images(image_mask)), SceneScores(champion.select_images(image_mask))
            for guard in check_subset(new, old, settings):
                is_collapse = not guard["passed"] and guard["bound"] is None
                if image_mask.all() and not is_collapse:  # it would repeat the row for all images
                    continue
                guard["on"] = subset_name
                worst_guards[guard["name"]] = max(worst_guards.get(guard["name"], guard), guard, key=_get_severity)
    return checks + list(worst_guards.values())


def estimate_p_value(new: SceneScores, old: SceneScores, resample_count: int) -> float:
    """Return the p-value of the gain in mAP50, from a paired permutation test that swaps the models in random scenes.

    It complements the bootstrap, which is overconfident when scenes are few or one outweighs the rest.
    """
    scene_count, rng = new.matches.scene_count, np.random.default_rng(0)
    rankings = []
    for name, box_counts in new.box_counts.items():
        (new_scenes, new_flags), (old_scenes, old_flags) = (
            new.get_ranked_detections(name),
            old.get_ranked_detections(name),
        )
        # Merged by rank, because two models' scores are not on one scale.
        order = np.argsort(np.append(np.arange(len(new_flags)), np.arange(len(old_flags))), kind="stable")
        rows, flags = np.append(new_scenes, old_scenes + scene_count), np.append(new_flags, old_flags)
        rankings.append((Ranking(rows[order], flags[order], 2 * scene_count), float(box_counts.sum())))

    def compute_map50(from_new: NDArray[np.bool_]) -> Resamples:
        weights = np.vstack([from_new, ~from_new]).astype(np.float32)
        by_class = [ranking.compute_ap(weights, np.full(weights.shape[1], total)) for ranking, total in rankings]
        return np.mean(by_class, axis=0)

    map50_delta, extreme_count = new.point_estimates["map50"] - old.point_estimates["map50"], 0
    for size in new.split_batches(resample_count):
        swaps = rng.integers(2, size=(scene_count, size), dtype=bool)
        extreme_count += int((compute_map50(swaps) - compute_map50(~swaps) >= map50_delta - 1e-9).sum())
    # The count is raised by its standard error, so that sampling noise does not pass a borderline gain.
    return min(1, (extreme_count + math.sqrt(extreme_count) + 1) / (resample_count + 1))


def _resample_changes(
    new: SceneScores, old: SceneScores, settings: ComparisonSettings, *, with_map: bool
) -> dict[str, Resamples]:
    after, before = resample_scores([new, old], settings.resamples, with_map=with_map)
    return {key: after[key] - before[key] for key in after}


def _check_guards(
    new: SceneScores, old: SceneScores, changes: Mapping[str, Resamples], settings: ComparisonSettings
) -> list[Check]:
    """Fail each rate whose most favourable bound is past its limit. The bound is not widened, which would hide harm."""
    guards = []
    for name, key in _GUARD_KEYS.items():
        if key not in changes:
            continue
        if name in FALSE_ALARM_CHECKS:
            bound = round(float(np.nanquantile(changes[key], 1 - settings.confidence)), 9)
            condition, passed = f"<= {settings.max_false_alarm_rise:g}", bound <= settings.max_false_alarm_rise
        else:
            bound = round(float(np.nanquantile(changes[key], settings.confidence)), 9)
            condition, passed = f">= -{settings.max_recall_drop:g}", bound >= -settings.max_recall_drop
        guards.append(create_check(name, new.point_estimates[key], condition, passed, old.point_estimates[key], bound))
    return guards


def _check_subset(new: SceneScores, old: SceneScores, settings: ComparisonSettings) -> list[Check]:
    return _check_guards(new, old, _resample_changes(new, old, settings, with_map=False), settings)


def _check_source(new: SceneScores, old: SceneScores, settings: ComparisonSettings) -> list[Check]:
    """Check each rate of one source for a collapse and, if it is measured on enough scenes, with the bootstrap.

    On fewer scenes the bootstrap cannot estimate the variance between scenes: it fails any small change in a single
    scene, and passes a collapse in one scene of two.
    """
    guards = []
    for guard in _check_subset(new, old, settings):
        collapse_guard = _check_collapse(new, old, guard["name"], settings)
        scene_count = np.count_nonzero(new.get_scene_sizes(_GUARD_KEYS[guard["name"]]))
        guards.append(guard if collapse_guard["passed"] and scene_count >= settings.min_scenes else collapse_guard)
    return guards


def _check_collapse(new: SceneScores, old: SceneScores, name: str, settings: ComparisonSettings) -> Check:
    """Fail if the pooled rate has collapsed, on enough boxes or images for Fisher's exact test to confirm a change."""
    key = _GUARD_KEYS[name]
    (new_successes, total), (old_successes, _) = new.get_counts(key), old.get_counts(key)
    tolerance = settings.max_recall_drop
    if name == FALSE_ALARM_CHECK:  # a success is a negative image without a detection
        new_successes, old_successes = total - new_successes, total - old_successes
        tolerance = settings.max_false_alarm_rise
    lost_count = old_successes - new_successes
    limit_count = max(min(COLLAPSE_CHANGE * total, COLLAPSE_FRACTION * old_successes), tolerance * total + 1e-6)
    has_collapsed = lost_count >= limit_count
    if has_collapsed:
        from scipy.stats import fisher_exact  # slow to import, and every command that reads settings imports this file

        table = [[new_successes, total - new_successes], [old_successes, total - old_successes]]
        has_collapsed = round(fisher_exact(table, "less").pvalue, 9) < round(1 - settings.confidence, 9)
    return create_check(name, new.point_estimates[key], "no collapse", not has_collapsed, old.point_estimates[key])


def _get_severity(guard: Check) -> tuple[bool, float]:
    """Return a sort key that puts failed guards last, and then those with the most harmful measured change."""
    change = guard["candidate"] - (guard["champion"] or 0)
    return not guard["passed"], change if guard["name"] == FALSE_ALARM_CHECK else -change
