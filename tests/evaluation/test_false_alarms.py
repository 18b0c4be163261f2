"""False alarms at equal recall, and thresholds for a false alarm rate."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fire_core.evaluation.false_alarms import compute_false_alarms_at_recall, raise_thresholds
from fire_core.export.thresholds import choose_frame_thresholds, choose_tile_thresholds
from fire_core.inference.detector import Detector
from fire_core.inference.predictions import PredictionStore
from fire_core.vision.images import read_image, write_image
from tests.evaluation.fake_model import BOX, OTHER_BOX, SIDE, create_fake_bundle, create_fake_sample

SCORES = st.lists(st.integers(0, 20), min_size=1, max_size=40).map(lambda values: np.float32(values) / 20)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(SCORES, SCORES)
def test_false_alarms_at_recall_match_the_best_threshold(positives, negatives):
    expected = min((negatives >= score).mean() for score in positives if (positives >= score).mean() >= 0.9)
    scores = np.concatenate([positives, negatives])
    assert compute_false_alarms_at_recall(scores, np.arange(len(scores)) >= len(positives)) == pytest.approx([expected])


@settings(derandomize=True, max_examples=50, deadline=None)
@given(SCORES, SCORES, st.sampled_from([0, 0.03, 0.1, 0.5]))
def test_thresholds_meet_the_rate_unless_half_of_the_positives_would_be_lost(positives, negatives, rate):
    threshold = raise_thresholds({"smoke": 0, "fire": 0}, negatives, positives, rate)["smoke"]
    assert (positives >= threshold).mean() >= 0.5
    assert (negatives >= threshold).mean() <= rate or (positives > threshold).mean() <= 0.5


@pytest.fixture
def bundle(tmp_path):
    return create_fake_bundle(tmp_path / "bundle", 0, false_alarm_rate=0.1)


def create_positives(directory, scores):
    return [create_fake_sample(directory, f"p{i}", [(BOX, 1)], [(BOX, 1, score)]) for i, score in enumerate(scores)]


def test_frame_thresholds_allow_only_the_stated_fraction_of_negatives(bundle, tmp_path):
    scores = [0.7, 0.4, *[0.1] * 8]
    negatives = [create_fake_sample(tmp_path, f"n{i}", [], [(BOX, 0, score)]) for i, score in enumerate(scores)]
    positives = create_positives(tmp_path, [0.9, 0.9, 0.9, 0.2])
    expected = pytest.approx({"smoke": 0.401, "fire": 0.401})
    assert choose_frame_thresholds(bundle, positives + negatives, [], PredictionStore()) == expected
    assert choose_frame_thresholds(bundle, positives, negatives, PredictionStore()) == expected  # from footage


@pytest.mark.parametrize("kind", ["negative", "frame", "small plume"])
def test_tile_thresholds_exclude_a_false_alarm_that_only_a_tile_raises(bundle, tmp_path, kind):
    ground_truth = [([0, 0, 8, 8], 0)] if kind == "small plume" else []
    sample = create_fake_sample(tmp_path, "wide", ground_truth, [(OTHER_BOX, 0, 0.7)], brightness=0)
    write_image(sample.image, np.pad(read_image(sample.image), ((0, 0), (SIDE, 0), (0, 0))))
    sample, positives = replace(sample, size_wh=(2 * SIDE, SIDE)), create_positives(tmp_path, [0.9, 0.9])
    samples, frames = (positives, [sample]) if kind == "frame" else ([*positives, sample], [])
    assert len(Detector(bundle, tiled=True)(sample.image)) == 1
    bundle.info.detector.tile_thresholds = choose_tile_thresholds(bundle, samples, frames, PredictionStore())
    assert len(Detector(bundle, tiled=True)(sample.image)) == 0
    assert Detector(bundle).thresholds == {"smoke": 0.5, "fire": 0.5}
    assert bundle.info.use_tile_thresholds().detector.thresholds["smoke"] == pytest.approx(0.701)
