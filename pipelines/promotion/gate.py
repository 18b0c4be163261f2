"""The gate: decides on the test split whether a candidate may replace the champion."""

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from fire_core.data.sample import Sample
from fire_core.evaluation.bootstrap import SceneScores
from fire_core.evaluation.comparison import (
    FALSE_ALARM_CHECKS,
    FALSE_ALARMS_AT_RECALL_CHECK,
    MAP50_CHECK,
    P_VALUE_CHECK,
    Check,
    GateSettings,
    ImageSubsets,
    compare_models,
    create_check,
)
from fire_core.evaluation.matching import Matches, get_scene
from fire_core.export.thresholds import choose_frame_thresholds
from fire_core.inference.bundle import DETECTOR, VERIFIER, Bundle
from fire_core.inference.detector import Detector
from fire_core.inference.predictions import measure_latency_ms, select_unseen_samples
from pipelines.workspace.predictions import load_predictions, open_prediction_store

_IMAGE_COUNT_CHECK, _SCENE_COUNT_CHECK, _LATENCY_CHECK = "labelled images", "labelled scenes", "latency, ms"
FIRE_COUNT_CHECK, DETECTED_CHECK, REAL_DETECTED_CHECK = "test fires", "fires detected", "real fires detected"
DELAY_CHECK, FALSE_ALERT_CHECK = "mean delay, minutes", "false alerts"
_COUNT_CHECKS = (
    _IMAGE_COUNT_CHECK,
    _SCENE_COUNT_CHECK,
    FIRE_COUNT_CHECK,
    DETECTED_CHECK,
    REAL_DETECTED_CHECK,
    FALSE_ALERT_CHECK,
)
_FORMAT_SPECS = dict.fromkeys(_COUNT_CHECKS, ",.0f") | {_LATENCY_CHECK: ",.1f", DELAY_CHECK: ".1f"}
_CHAMPION_SUBSET = "the champion's own test images"
_LATENCY_ATTEMPTS, _LATENCY_RETRY_SECONDS = 3, 1
_MAX_MAP50_DROP = 0.01  # of a candidate that wins by its verifier
_MAX_NAME_LENGTH = 50  # of a subset, since a decision must fit in an MLflow description


@dataclass(frozen=True)
class Decision:
    promote: bool
    reason: str  # follows "because"
    figures: list[Check] = field(default_factory=list)

    @property
    def was_scored(self) -> bool:
        """False if there was too little test data, or the model was blocked."""
        return any(row["name"] in (MAP50_CHECK, DETECTED_CHECK) for row in self.figures)

    @property
    def is_too_slow(self) -> bool:
        """Whether the latency check failed. That depends on the machine's load, so the decision must not be cached."""
        return any(row["name"] == _LATENCY_CHECK and not row["passed"] for row in self.figures)

    def format_table(self) -> tuple[list[str], list[list[str]]]:
        """Return a header and a row for each check. `needs` applies to the bound where there is one."""
        rows = []
        for row in self.figures:
            format_spec = _FORMAT_SPECS.get(row["name"], ".3f")
            champion = "" if row["champion"] is None else format(row["champion"], format_spec)
            bound = "" if row["bound"] is None else format(row["bound"], "+.3f")
            verdict = "passes" if row["passed"] else "FAILS"
            rows.append(
                [_format_check_name(row), format(row["candidate"], format_spec), champion, bound, row["needs"], verdict]
            )
        return ["check", "candidate", "champion", "bound of change", "needs", "result"], rows


def combine_decisions(decisions: Mapping[str, Decision]) -> Decision:
    """Return the decision on a version from those on its components. One component that wins is enough."""
    promote = any(decision.promote for decision in decisions.values())
    reasons = [
        decision.reason
        if decision.promote == promote
        else f"the new {name} component is left out, as {decision.reason}"
        for name, decision in sorted(decisions.items(), key=lambda item: not item[1].promote)
    ]
    return Decision(promote, "; ".join(reasons), [row for decision in decisions.values() for row in decision.figures])


def compute_common_map50(bundles: list[Bundle], samples: list[Sample]) -> tuple[list[float], int]:
    """Return each bundle's mAP50 on the scenes that none of them trained on, and the number of those images.

    The list is empty if those images have no ground truth box.
    """
    common = select_unseen_samples(samples, *(bundle.info for bundle in bundles))
    if not any(len(sample.ground_truth) for sample in common):
        return [], len(common)
    return [SceneScores(match_predictions(bundle, common)).point_estimates["map50"] for bundle in bundles], len(common)


def evaluate_candidate(
    candidate: Bundle,
    champion: Bundle | None,
    samples: list[Sample],
    settings: GateSettings,
    champion_tested_on: Collection[str] | None = None,
    val_samples: Sequence[Sample] = (),
) -> Decision:
    """Compare two detectors, each with its verifier.

    `champion_tested_on` holds the digests of the test images at the champion's promotion. `val_samples` give the
    champion new thresholds for the comparison, if its own are for another false alarm rate than the candidate's.
    """
    common = _select_unseen_by_detectors(samples, *filter(None, (candidate, champion)))
    count_checks, shortage = _count_test_data(common, settings, has_champion=champion is not None)
    if shortage:
        return Decision(False, f"there is too little test data: {shortage}", count_checks)

    latency_checks = []
    if budget_ms := settings.max_latency_ms:  # first, so that a model that is too slow is not scored on the test split
        latency = _measure_latency_ms(Detector(candidate), common, budget_ms)
        latency_checks = [create_check(_LATENCY_CHECK, latency, f"<= {budget_ms:g}", latency <= budget_ms)]
        if latency > budget_ms:
            reason = f"a frame takes {latency:,.1f} ms, over the budget of {budget_ms:g}"
            return Decision(False, reason, count_checks + latency_checks)

    matches = match_predictions(candidate, common)
    if champion is None:
        map50 = SceneScores(matches).point_estimates["map50"]
        checks = [create_check(MAP50_CHECK, map50, f">= {settings.floor:g}", map50 >= settings.floor)]
        verb = "clears" if checks[0]["passed"] else "is under"
        verdict = f"which {verb} the floor of {settings.floor:g} for a first champion"
    else:
        champion_matches = match_predictions(_align_thresholds(champion, candidate, val_samples), common)
        champion_subset = _select_champion_images(common, champion_tested_on)
        checks = compare_models(matches, champion_matches, settings, champion_subset, _group_by_source(common))
        for row in checks:  # after the comparison, since two sources may have the same short name
            row["on"] = _shorten_name(row["on"])
        checks, gain = _judge_gain(candidate, champion, checks, settings)
        verdict = f"against {checks[0]['champion']:.3f} for {champion.info.name}, {gain}"

    reason = f"its mAP50 on {len(common):,} test images is {checks[0]['candidate']:.3f}, {verdict}"
    # A guard that fails on all images is not reported again for a subset.
    failed_guards = {
        row["name"]: row
        for row in reversed(checks)
        if not row["passed"] and row["name"] not in (MAP50_CHECK, P_VALUE_CHECK)
    }
    if failed_guards:
        reason += "; " + " and ".join(_describe_failed_guard(row) for row in checks if row in failed_guards.values())
    return Decision(all(row["passed"] for row in checks), reason, count_checks + checks + latency_checks)


def _select_unseen_by_detectors(samples: Sequence[Sample], *bundles: Bundle) -> list[Sample]:
    components = (component for bundle in bundles for component in bundle.info.select_components(DETECTOR).values())
    return select_unseen_samples(samples, *components)


def _align_thresholds(champion: Bundle, candidate: Bundle, val_samples: Sequence[Sample]) -> Bundle:
    """Return `champion` with thresholds for the candidate's false alarm rate, or a stricter rate would cost recall."""
    rate, samples = candidate.get_detector_info().false_alarm_rate, _select_unseen_by_detectors(val_samples, champion)
    if not samples or rate == champion.get_detector_info().false_alarm_rate:
        return champion
    aligned = Bundle(champion.directory, champion.info.model_copy(deep=True))
    aligned.get_detector_info().false_alarm_rate = rate
    aligned.get_detector_info().thresholds = choose_frame_thresholds(aligned, samples, (), open_prediction_store())
    return aligned


def _judge_gain(
    candidate: Bundle, champion: Bundle, checks: list[Check], settings: GateSettings
) -> tuple[list[Check], str]:
    """Return the checks that decide, and a description of the gain.

    Without a gain in mAP50, a candidate can still win by its verifier or its thresholds. Test splits have too few
    negatives to prove that, and val has already shown it, so it has to be no worse here in the point estimates.
    """
    gain_checks = [row for row in checks if row["name"] in (MAP50_CHECK, P_VALUE_CHECK)]
    if all(row["passed"] for row in gain_checks):
        return checks, f"a gain at {100 * settings.confidence:g}% confidence"
    map50, champion_map50 = checks[0]["candidate"], checks[0]["champion"] or 0
    false_alarms = next((row for row in checks if row["name"] == FALSE_ALARMS_AT_RECALL_CHECK), None)
    if map50 >= champion_map50 - _MAX_MAP50_DROP and (gain := _describe_other_gain(candidate, champion, false_alarms)):
        no_loss = create_check(MAP50_CHECK, map50, f">= {champion_map50 - _MAX_MAP50_DROP:.3f}", True, champion_map50)
        return [no_loss, *(row for row in checks if row not in gain_checks)], gain
    return checks, "a gain that could be chance" if map50 > champion_map50 else "which is no gain"


def _describe_other_gain(candidate: Bundle, champion: Bundle, false_alarms: Check | None) -> str | None:
    """Return how the candidate's verifier or thresholds improve on the champion's, or None."""
    new, old = candidate.info.components, champion.info.components
    new_verifier, old_verifier = (parts[VERIFIER].digest if VERIFIER in parts else None for parts in (new, old))
    is_same_detector = new[DETECTOR].weights_digest == old[DETECTOR].weights_digest
    if new_verifier == old_verifier:
        new_rate, old_rate = (bundle.get_detector_info().false_alarm_rate for bundle in (candidate, champion))
        is_new_rate = is_same_detector and old_rate not in (None, new_rate)
        return f"and false_alarm_rate changed from {old_rate:g} to {new_rate:g}" if is_new_rate else None
    if not (new_verifier and false_alarms):
        return None
    after, before = false_alarms["candidate"], false_alarms["champion"] or 0
    is_better = after <= before if is_same_detector else old_verifier is None and after < before
    change = f"{FALSE_ALARMS_AT_RECALL_CHECK} go from {before:.1%} to {after:.1%}"
    return f"and with its verifier {change}" if is_better else None


def _measure_latency_ms(detector: Detector, samples: list[Sample], budget_ms: float) -> float:
    """Return the lowest median latency of a few attempts. Other load on the machine can only raise a measurement."""
    lowest_ms = measure_latency_ms(detector, samples)
    for _ in range(_LATENCY_ATTEMPTS - 1):
        if lowest_ms <= budget_ms:
            break
        time.sleep(_LATENCY_RETRY_SECONDS)
        lowest_ms = min(lowest_ms, measure_latency_ms(detector, samples))
    return lowest_ms


def match_predictions(bundle: Bundle, samples: list[Sample]) -> Matches:
    """Match the detector's stored predictions on `samples` to the ground truth, at its own thresholds."""
    return Matches.from_detections(samples, load_predictions(bundle, samples), bundle.get_detector_info().thresholds)


def _count_test_data(common: list[Sample], settings: GateSettings, *, has_champion: bool) -> tuple[list[Check], str]:
    """Return the checks on the amount of test data, and the reason if one fails."""
    labelled = [sample for sample in common if len(sample.ground_truth)]
    image_count, min_count = len(labelled), max(settings.min_images, 1)
    counts = [create_check(_IMAGE_COUNT_CHECK, image_count, f">= {min_count}", image_count >= min_count)]
    if not image_count:
        return counts, "the test split has no labelled scene that is new to the models compared"
    if image_count < min_count:
        return (
            counts,
            f"gate.min_images asks for {min_count:,} labelled images new to the models, and there are {image_count:,}",
        )
    if has_champion:
        scene_count, min_count = len({get_scene(sample) for sample in labelled}), settings.min_scenes
        counts.append(create_check(_SCENE_COUNT_CHECK, scene_count, f">= {min_count}", scene_count >= min_count))
        if scene_count < min_count:
            return counts, (
                f"it takes {min_count} labelled scenes to show a gain, and the test split has {scene_count}; "
                "add other cameras or fires, or decide with `lookout promote`"
            )
    return counts, ""


def _select_champion_images(samples: list[Sample], champion_tested_on: Collection[str] | None) -> ImageSubsets:
    """Return the subset that the champion was tested on, unless it has no labelled image or is all of `samples`."""
    digests = set(champion_tested_on or ())
    image_mask = np.array([sample.digest in digests for sample in samples])
    has_labels = any(len(sample.ground_truth) for sample in samples if sample.digest in digests)
    return {_CHAMPION_SUBSET: image_mask} if has_labels and not image_mask.all() else {}


def _group_by_source(samples: list[Sample]) -> ImageSubsets:
    """Return a subset for each source."""
    sources = np.array([sample.source for sample in samples])
    return {f"source {source}": sources == source for source in np.unique(sources)}


def _shorten_name(name: str) -> str:
    half = _MAX_NAME_LENGTH // 2
    return name if len(name) <= _MAX_NAME_LENGTH else f"{name[:half]}...{name[-half:]}"


def _format_check_name(row: Check) -> str:
    return f"{row['name']} on {row['on']}" if row["on"] else row["name"]


def _describe_failed_guard(row: Check) -> str:
    verb = "rise" if row["name"] in FALSE_ALARM_CHECKS else "falls"
    return f"{_format_check_name(row)} {verb} from {row['champion']:.1%} to {row['candidate']:.1%}"
