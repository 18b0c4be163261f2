"""The change model's gate, and the versions that combine components."""

import numpy as np
import pytest

from fire_core.data.clip import Clip
from fire_core.data.simulated_fires import simulate_fires
from fire_core.evaluation.comparison import GateSettings
from fire_core.vision.images import read_image, write_image
from pipelines.promotion.change_gate import FootageScores, judge_footage_scores

MISSED = np.inf
DELAYS = [120, 300, 300, 600, 900, 1500, MISSED, MISSED]
FASTER = [60, 180, 240, 300, 400, 900, 1200, MISSED]


def create_scores(delays, false_alert_count=0, camera_days=1, real_fire_count=None, repeated_count=0):
    real_fire_count = len(delays) if real_fire_count is None else real_fire_count
    return FootageScores(np.array(delays, float), real_fire_count, false_alert_count, camera_days, repeated_count)


@pytest.mark.parametrize(
    ("new", "old", "expected", "expected_text"),
    [
        (create_scores(FASTER), create_scores(DELAYS), True, "a gain at 95% confidence"),
        (create_scores(DELAYS), create_scores(DELAYS), False, "which is no gain"),
        (create_scores([60, *DELAYS[1:]]), create_scores(DELAYS), False, "could be chance"),
        (create_scores(FASTER, 9), create_scores(DELAYS, 1), False, "over the budget"),
        (create_scores(FASTER, 9), create_scores(DELAYS, 9), True, "a gain"),
        (create_scores(DELAYS, 1), create_scores(DELAYS, 12), True, "fewer false alerts"),
        (create_scores([MISSED] * 8), create_scores(DELAYS, 12), False, "misses fires"),
        (create_scores(DELAYS, repeated_count=2), create_scores(DELAYS, repeated_count=4), True, "repeats 2 dismissed"),
        (create_scores(DELAYS, repeated_count=3), create_scores(DELAYS, repeated_count=4), False, "no gain"),
        (create_scores([600, *DELAYS[1:]]), create_scores(DELAYS, repeated_count=4), False, "no gain"),
        (create_scores(DELAYS, 9), create_scores(DELAYS, repeated_count=4), False, "over the budget"),
        (create_scores(FASTER[:4]), create_scores(DELAYS[:4]), False, "too little test footage"),
        (
            create_scores([MISSED] + [60] * 16, real_fire_count=1),
            create_scores([900] * 17, real_fire_count=1),
            False,
            "misses fires",
        ),
        (create_scores(DELAYS, 1, camera_days=0.01), None, True, "clears the floor"),
        (create_scores(DELAYS, 2, camera_days=0.3), None, True, "clears the floor"),
        (create_scores(DELAYS, 6, camera_days=0.1), None, False, "over the budget"),
        (create_scores([MISSED] * 16, real_fire_count=0), None, False, "(16 simulated), which is under the floor"),
        (create_scores(DELAYS, camera_days=0), None, True, "no test footage shows its false alerts"),
        (create_scores([]), None, False, "too little test footage"),
    ],
)
def test_decision_and_reason(new, old, expected, expected_text):
    decision = judge_footage_scores(new, old, 1, GateSettings())
    assert (decision.promote, expected_text in decision.reason) == (expected, True), decision.reason
    assert ("FAILS" not in str(decision.format_table())) == expected


def test_equal_models_are_seldom_promoted():
    rng, settings = np.random.default_rng(0), GateSettings()

    def count_promotions(speedup):
        count = 0
        for _ in range(300):
            new, old = rng.lognormal(6, 1, 12) * rng.lognormal(0, 0.5, (2, 12))
            count += judge_footage_scores(create_scores(new / speedup), create_scores(old), 1, settings).promote
        return count

    assert count_promotions(1) <= 0.075 * 300 and count_promotions(2) >= 0.6 * 300


def test_simulated_fires_change_only_frames_after_ignition_and_are_seeded(tmp_path):
    write_image(image := tmp_path / "view.png", np.random.default_rng(0).integers(60, 120, (96, 128, 3), np.uint8))
    clip = Clip("towers/view", (image,) * 60, ("view",) * 60, tuple(range(0, 1800, 30)), (128, 96))
    fires, again = (simulate_fires([clip], 3, tmp_path / name) for name in ("first", "second"))
    assert [fire.digests for fire in fires] == [fire.digests for fire in again] and len(fires) == 3
    for fire in fires:
        is_changed = [(read_image(file) != read_image(image)).any() for file in fire.images]
        assert not any(is_changed[: fire.negative_count]) and is_changed[-1] and min(np.diff(fire.times)) == 60
    short_clip = Clip("towers/short", clip.images[:5], clip.digests[:5], clip.times[:5], clip.size_wh)
    assert simulate_fires([short_clip], 3, tmp_path) == []
