"""The gate for the change model: fires detected and how soon, paired by fire, at the budget of false alerts."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtr, pdtrc

from fire_core.data.ledger import SPLITS
from fire_core.data.simulated_fires import simulate_fires
from fire_core.evaluation.comparison import Check, GateSettings, create_check
from fire_core.inference.bundle import CHANGE, Bundle
from fire_core.watching.scoring import (
    DEADLINES,
    SECONDS_PER_DAY,
    ClipScore,
    count_repeated_dismissals,
    detect_clips,
    score_clips,
)
from pipelines.promotion.assembly import choose_val_thresholds, load_clip_detections, read_unseen_clips
from pipelines.promotion.gate import (
    DELAY_CHECK,
    DETECTED_CHECK,
    FALSE_ALERT_CHECK,
    FIRE_COUNT_CHECK,
    REAL_DETECTED_CHECK,
    Decision,
)

SIMULATED_FIRE_COUNT = 16
MAX_DELAY = DEADLINES[-1]  # seconds; a fire that is missed, or detected later, counts as this delay
BUDGET_TOLERANCE = 2  # a threshold that is chosen on other views cannot meet the budget more closely than this factor
MAX_DELAY_INCREASE = 30  # seconds of mean delay that a model may cost for repeating fewer dismissed alerts


@dataclass(frozen=True)
class FootageScores:
    """One change model's results on the test footage."""

    delays: NDArray[np.float64]  # for each fire, real ones first; inf if missed
    real_fire_count: int
    false_alert_count: int
    camera_days: float  # of negative footage
    repeated_dismissal_count: int = 0  # events that a person called false, and that it would raise again

    @classmethod
    def from_clip_scores(cls, real: Sequence[ClipScore], simulated: Sequence[ClipScore]) -> FootageScores:
        """Combine the scores of real and simulated clips. False alerts are counted on the real ones."""
        delays = [np.inf if score.delay is None else score.delay for score in (*real, *simulated) if score.has_fire]
        return cls(
            np.array(delays),
            sum(score.has_fire for score in real),
            sum(score.false_alert_count for score in real),
            sum(score.negative_seconds for score in real) / SECONDS_PER_DAY,
        )

    @property
    def is_detected(self) -> NDArray[np.bool_]:
        return self.delays <= MAX_DELAY

    @property
    def capped_delays(self) -> NDArray[np.float64]:
        return np.minimum(self.delays, MAX_DELAY)


def evaluate_change_candidate(
    candidate: Bundle, champion: Bundle | None, budget: float, settings: GateSettings
) -> Decision:
    """Compare the change components of both bundles on the test footage, each at its own threshold for `budget`."""
    bundles = [_select_change_component(bundle) for bundle in (candidate, champion) if bundle]
    test_clips = read_unseen_clips("test", *(bundle.info for bundle in bundles))
    thresholds = [choose_val_thresholds(bundle, budget) for bundle in bundles]
    real_scores = [
        score_clips(load_clip_detections(bundle, test_clips), threshold)
        for bundle, threshold in zip(bundles, thresholds, strict=True)
    ]
    needs_simulation = sum(score.has_fire for score in real_scores[0]) < (settings.min_scenes if champion else 1)
    backgrounds = test_clips
    if not (champion or test_clips):  # too little footage to split; the plumes at least are new to the model
        backgrounds = read_unseen_clips("val") or read_unseen_clips("train")
    with tempfile.TemporaryDirectory() as directory:
        fires = simulate_fires(backgrounds, SIMULATED_FIRE_COUNT, Path(directory)) if needs_simulation else []
        scores = [
            FootageScores.from_clip_scores(real, score_clips(detect_clips(bundle, fires), threshold))
            for bundle, threshold, real in zip(bundles, thresholds, real_scores, strict=True)
        ]
    # Trained on or not: a fixed camera repeats its false alerts, so those are the ones that its operator will see.
    dismissed_clips = [clip for split in SPLITS for clip in read_unseen_clips(split) if clip.dismissed_boxes]
    for index, (bundle, threshold) in enumerate(zip(bundles, thresholds, strict=True)):
        count = count_repeated_dismissals(load_clip_detections(bundle, dismissed_clips), threshold)
        scores[index] = replace(scores[index], repeated_dismissal_count=count)
    return judge_footage_scores(scores[0], scores[1] if champion else None, budget, settings)


def judge_footage_scores(
    new: FootageScores, old: FootageScores | None, budget: float, settings: GateSettings
) -> Decision:
    """Decide whether the change model with the scores `new` may replace the one with `old`, or be the first."""
    fire_count, min_count = len(new.delays), settings.min_scenes if old else 1
    checks = [create_check(FIRE_COUNT_CHECK, fire_count, f">= {min_count}", fire_count >= min_count)]
    if fire_count < min_count:
        shortage = f"it takes {min_count} fires, or 8 minutes of negative footage to simulate them in"
        return Decision(False, f"there is too little test footage for the change model: {shortage}", checks)

    detected_count, simulated_count = int(new.is_detected.sum()), fire_count - new.real_fire_count
    reason = f"its change model detects {detected_count} of {fire_count} test fires"
    reason += f" ({simulated_count} simulated)" if simulated_count else ""
    if old is None:
        min_detected = int(np.ceil(settings.floor * fire_count - 1e-9))
        checks.append(
            create_check(DETECTED_CHECK, detected_count, f">= {min_detected}", detected_count >= min_detected)
        )
        reason += f", which {'clears' if checks[-1]['passed'] else 'is under'} the floor of {settings.floor:.0%}"
    else:
        comparison_checks, verdict = _compare_fires(new, old, budget, settings)
        checks += comparison_checks
        reason += (
            f" with a mean delay of {new.capped_delays.mean() / 60:.1f} minutes, against {old.is_detected.sum()} and "
            f"{old.capped_delays.mean() / 60:.1f} for the champion's, {verdict}"
        )
    if not new.camera_days:
        return Decision(
            all(check["passed"] for check in checks), f"{reason}; no test footage shows its false alerts", checks
        )
    old_count = old.false_alert_count if old else None
    passed = not _exceeds_budget(new, budget, settings) or (
        old_count is not None and new.false_alert_count <= old_count
    )
    checks.append(create_check(FALSE_ALERT_CHECK, new.false_alert_count, f"~ {budget:g} a day", passed, old_count))
    reason += f"; its false alerts in {24 * new.camera_days:,.1f} camera-hours number {new.false_alert_count}"
    reason += "" if passed else f", over the budget of {budget:g} a day"
    return Decision(all(check["passed"] for check in checks), reason, checks)


def _compare_fires(
    new: FootageScores, old: FootageScores, budget: float, settings: GateSettings
) -> tuple[list[Check], str]:
    """Require earlier detection or, without later detection, fewer false alerts: on test, or among dismissed ones."""
    alpha, savings = 1 - settings.confidence, old.capped_delays - new.capped_delays
    is_faster = _estimate_p_value(savings, settings.resamples) <= alpha
    has_fewer_false_alerts = (
        _exceeds_budget(old, budget, settings)
        and bdtr(new.false_alert_count, new.false_alert_count + old.false_alert_count, 0.5) <= alpha
        and _estimate_p_value(-savings, settings.resamples) > alpha
    )
    has_learned_dismissals = bool(
        2 * new.repeated_dismissal_count <= old.repeated_dismissal_count > 0
        and new.is_detected.sum() >= old.is_detected.sum()
        and savings.mean() >= -MAX_DELAY_INCREASE
    )
    is_gain = is_faster or has_fewer_false_alerts
    lost_count, gained_count = (old.is_detected & ~new.is_detected).sum(), (new.is_detected & ~old.is_detected).sum()
    is_worse = bdtr(gained_count, lost_count + gained_count, 0.5) <= alpha  # McNemar's exact test
    new_minutes, old_minutes = (float(scores.capped_delays.mean()) / 60 for scores in (new, old))
    checks = [
        create_check(DELAY_CHECK, new_minutes, "a gain", is_gain or has_learned_dismissals, old_minutes),
        create_check(DETECTED_CHECK, int(new.is_detected.sum()), "no fall", not is_worse, int(old.is_detected.sum())),
    ]
    verdict = "a gain that could be chance" if savings.sum() > 0 else "which is no gain"
    if is_gain:
        verdict = f"{'a gain' if is_faster else 'and has fewer false alerts'} at {settings.confidence:.1%} confidence"
    elif has_learned_dismissals:
        verdict = f"and repeats {new.repeated_dismissal_count} dismissed alerts, not {old.repeated_dismissal_count}"
    if 0 < new.real_fire_count < len(new.delays):  # simulated fires must not outweigh real ones
        new_count, old_count = (int(scores.is_detected[: new.real_fire_count].sum()) for scores in (new, old))
        checks.append(
            create_check(REAL_DETECTED_CHECK, new_count, f">= {old_count}", new_count >= old_count, old_count)
        )
    if not all(check["passed"] for check in checks[1:]):
        verdict += ", but it misses fires that the champion's detects"
    return checks, verdict.replace(".0%", "%")


def _estimate_p_value(differences: NDArray[np.float64], resample_count: int) -> float:
    """Return the one-sided p-value of a positive mean, from a paired permutation test."""
    signs = np.random.default_rng(0).choice([-1, 1], (resample_count, len(differences)))
    return (int(((signs * differences).sum(1) >= differences.sum() - 1e-9).sum()) + 1) / (resample_count + 1)


def _exceeds_budget(scores: FootageScores, budget: float, settings: GateSettings) -> bool:
    """Return whether a Poisson rate of BUDGET_TOLERANCE * `budget` a day is unlikely to give so many false alerts."""
    count = scores.false_alert_count
    # One alert is always tolerated: test footage is often so short that any at all would be significant.
    return count > 1 and pdtrc(count - 1, BUDGET_TOLERANCE * budget * scores.camera_days) <= 1 - settings.confidence


def _select_change_component(bundle: Bundle) -> Bundle:
    component = bundle.info.components[CHANGE]
    fields = {"detector": None, "components": {CHANGE: component}, "trained_on": component.trained_on}
    return Bundle(bundle.directory, bundle.info.model_copy(update=fields))
