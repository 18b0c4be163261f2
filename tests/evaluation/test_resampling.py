from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.gate import run_trials
from fire_core.data.sample import Sample
from fire_core.evaluation.bootstrap import SceneScores, compute_intervals
from fire_core.evaluation.comparison import ComparisonSettings, compare_models, estimate_p_value
from fire_core.evaluation.matching import Matches
from fire_core.evaluation.metrics import score_detections
from fire_core.vision.detections import Detections
from tests.evaluation.fake_model import BOX

THRESHOLDS = {"smoke": 0.4, "fire": 0.6}
SMOKE, NOTHING = Detections.from_arrays([BOX], [0]), Detections.from_arrays()


def sample(scene, truth=SMOKE):
    return Sample("s/a.jpg", Path("a.jpg"), "", (400, 400), truth, scene=f"{scene:03}")


def scores_of(samples, found):
    return SceneScores(Matches.from_detections(samples, found, THRESHOLDS))


def random_set(seed, copies=2):
    random = np.random.default_rng(seed)
    samples, found = [], []
    for index, count in enumerate([3, *random.integers(0, 4, 17)]):
        corner = random.uniform(0, 200, (count + 2, 2))
        xyxy = np.hstack([corner, corner + random.uniform(40, 150, corner.shape)])
        class_ids = random.integers(0, 2, count + 2)
        labelled = (0,) if index % 7 == 6 else (0, 1)
        samples.append(
            replace(sample(index // 3, Detections.from_arrays(xyxy[:count], class_ids[:count])), labelled=labelled)
        )
        picks = random.integers(0, count + 2, count * copies + 1)
        jittered = xyxy[picks] + random.uniform(-14, 14, (len(picks), 4))
        found.append(Detections.from_arrays(jittered, class_ids[picks], random.random(len(picks))))
    return samples, found


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(0, 1000), st.lists(st.integers(0, 3), min_size=5, max_size=5), st.sampled_from([1, 3, 90]))
def test_a_weight_counts_as_that_many_copies_of_a_scene(seed, others, copies):
    samples, found = random_set(seed, copies)
    weights = np.array([[2, *others], [1] * 6], np.float32).T
    weighted = scores_of(samples, found)(weights)
    for draw in range(2):
        chosen = [index for index in range(len(samples)) for _ in range(int(weights[index // 3, draw]))]
        expected = score_detections([samples[i] for i in chosen], [found[i] for i in chosen], THRESHOLDS)
        measured = {key: draws[draw] for key, draws in weighted.items() if not np.isnan(draws[draw])}
        assert measured == pytest.approx({key: expected[key] for key in expected if key in weighted}, abs=1e-6)


@settings(derandomize=True, max_examples=15, deadline=None)
@given(st.integers(0, 1000), st.lists(st.booleans(), min_size=18, max_size=18))
def test_a_slice_scores_as_its_images_alone_would(seed, chosen):
    samples, found = random_set(seed)
    part = Matches.from_detections(samples, found, THRESHOLDS).select_images(np.array(chosen))
    indices = np.flatnonzero(chosen)
    assert (
        SceneScores(part).point_estimates
        == scores_of([samples[i] for i in indices], [found[i] for i in indices]).point_estimates
    )


def test_frames_of_one_scene_are_not_independent_evidence():
    found = [SMOKE] * 200 + [NOTHING] * 200

    def recall_interval(frames):
        return compute_intervals(scores_of([sample(i // frames) for i in range(400)], found)).get("recall")

    assert recall_interval(1) == pytest.approx((0.451, 0.549), abs=0.01)  # the binomial interval
    assert recall_interval(40) == pytest.approx((0.15, 0.85), abs=0.06)
    assert recall_interval(100) is None


def test_a_clean_sheet_on_few_images_is_not_certainty():
    samples = [sample(i, NOTHING if i < 18 else SMOKE) for i in range(36)]
    intervals = compute_intervals(scores_of(samples, [each.ground_truth for each in samples]))
    assert intervals["false_alarm_rate"] == pytest.approx((0, 0.185), abs=1e-3)
    assert intervals["smoke_recall"] == pytest.approx((0.815, 1), abs=1e-3)


@pytest.mark.parametrize(("scenes", "promoted"), [(3, False), (4, False), (5, True), (9, True)])
def test_winning_every_scene_counts_from_the_fewest_scenes_on(scenes, promoted):
    samples = [sample(index // 10) for index in range(10 * scenes)]
    new, old = (scores_of(samples, [boxes] * len(samples)) for boxes in (SMOKE, NOTHING))
    assert estimate_p_value(new, old, 4000) == pytest.approx(2**-scenes, abs=0.015)
    assert (
        all(check["passed"] for check in compare_models(new.matches, old.matches, ComparisonSettings(), {})) == promoted
    )
    assert (scenes >= ComparisonSettings().min_scenes) == promoted


@settings(derandomize=True, max_examples=5, deadline=None)
@given(st.integers(0, 1000))
def test_another_scale_of_scores_is_no_gain(seed):
    samples, found = random_set(seed)
    bolder = [replace(boxes, scores=np.sqrt(boxes.scores)) for boxes in found]
    assert estimate_p_value(scores_of(samples, bolder), scores_of(samples, found), 200) > 0.4


def test_in_simulation_equal_models_are_seldom_promoted_and_better_ones_are():
    standards = ComparisonSettings(resamples=200)
    assert run_trials("6 cameras of 100 down to 2", 0, 400, standards)[0] <= 0.05 * 400
    assert run_trials("the corpus: 2 cameras of 20, 294 photos", 0, 200, standards)[0] <= 0.05 * 200
    assert run_trials("the corpus: 2 cameras of 20, 294 photos", 0.8, 20, standards)[0] >= 18
    assert run_trials("the corpus: 2 cameras of 20, 294 photos", 0.8, 20, standards, collapse=True)[0] <= 1
