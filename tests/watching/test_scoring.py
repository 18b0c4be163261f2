"""Scoring clips through the alert rule, and choosing thresholds for a false alert budget."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import expit, logit
from scipy.stats import binomtest

from fire_core.data.clip import Clip
from fire_core.inference.bundle import CHANGE, DETECTOR, Bundle, assemble_bundle
from fire_core.vision.detections import Detections
from fire_core.vision.images import write_image
from fire_core.watching.model import ModelReloader, WatchModel, get_alert_thresholds
from fire_core.watching.scoring import (
    ClipDetections,
    compute_curve,
    count_repeated_dismissals,
    detect_clips,
    score_clips,
    summarize_scores,
)
from fire_core.watching.settings import Camera
from fire_core.watching.thresholds import choose_alert_thresholds, extrapolate_threshold, find_false_event_peaks
from fire_core.watching.tracker import Observation
from tests.watching.fake_camera import IGNITION, run_watcher, wait_until, write_fake_bundle, write_fake_change_bundle
from tests.watching.landscapes import add_plume, add_sensor_noise, generate_landscape

PLUME, ELSEWHERE, FRAME = (100, 100, 120, 120), (400, 100, 420, 120), (0, 0, 640, 480)


def create_detections(changes=(), detections=(), minutes=range(-30, 31), ignition_time=0, boxes=(PLUME,), name="a/b"):
    """Return a clip with `changes` of (minute, box, score), and `detections` of (minute, box, class id, score)."""
    times = tuple(60.0 * minute for minute in minutes)
    labels = {index: np.array([box], np.float32) for index, box in enumerate(boxes)}
    observations = []
    for minute in minutes:
        change_rows = [(box, 0, score) for row_minute, box, score in changes if row_minute == minute]
        detector_rows = [row[1:] for row in detections if row[0] == minute]
        change_boxes, detector_boxes = (
            Detections.from_arrays(*zip(*rows, strict=True)) for rows in (change_rows, detector_rows)
        )
        observations.append(Observation(60.0 * minute, (640, 480), detector_boxes, minute, changes=change_boxes))
    clip = Clip(name, (), (), times, (640, 480), ignition_time, labels)
    return ClipDetections(clip, Camera(name=name, source=name), observations)


@pytest.mark.parametrize(
    ("box", "expected_delay"), [(ELSEWHERE, None), ((131, 100, 150, 120), 120), ((133, 100, 150, 120), None)]
)
def test_only_alert_within_margin_of_first_three_boxes_detects_fire(box, expected_delay):
    entry = create_detections([(2, box, 0.9)], boxes=[PLUME] * 3 + [FRAME])
    [score] = score_clips([entry], {CHANGE: 0.5})
    assert (score.has_fire, score.delay, score.false_alert_count) == (True, expected_delay, 0)
    assert score.alerts[0]["on_plume"] == (expected_delay is not None)


@pytest.mark.parametrize(("change", "expected"), [((2, PLUME, 0.9), 1), ((2, PLUME, 0.4), 0), ((2, ELSEWHERE, 0.9), 0)])
def test_dismissal_is_repeated_only_on_its_box_and_above_the_threshold(change, expected):
    entry = create_detections([change, (5, PLUME, 0.9)], minutes=range(10), boxes=())
    entry.clip.dismissed_boxes[2] = np.float32([PLUME])
    assert count_repeated_dismissals([entry], {CHANGE: 0.5}) == expected


def test_fire_without_box_counts_only_in_source_without_boxes():
    unboxed = [create_detections([(2, ELSEWHERE, 0.9)], boxes=(), name=name) for name in ("a/hidden", "other/fire")]
    unknown = create_detections([(2, PLUME, 0.9)], ignition_time=-math.inf)
    scores = score_clips([create_detections(), *unboxed, unknown], {CHANGE: 0.5})
    assert [(score.has_fire, score.delay) for score in scores] == [
        (True, None),
        (False, None),
        (True, 120),
        (False, None),
    ]
    assert [(score.negative_seconds, score.false_alert_count) for score in scores] == [(1800, 0)] * 3 + [(0, 0)]


def test_summary_counts_deadlines_and_has_exact_intervals():
    entries = [create_detections([(minute, PLUME, 0.9)]) for minute in (5, 6, 30, -1)]
    summary = summarize_scores(score_clips(entries, {CHANGE: 0.5}))
    assert (summary["fires"], summary["detected_within"]) == (4, {"300": 1, "600": 2, "1800": 3})
    assert (summary["false_alerts"], summary["false_alerts_per_camera_day"]) == (1, pytest.approx(12))
    assert summary["intervals"]["false_alerts_per_camera_day"] == pytest.approx([12 * 0.025318, 12 * 5.571643], 1e-4)
    assert summary["intervals"]["detected_within"]["300"] == pytest.approx(
        4 * np.array(binomtest(1, 4).proportion_ci())
    )


def test_curve_contains_operating_point_and_never_lowers_detector_beside_change_model():
    entry = create_detections([(-20, ELSEWHERE, 0.3), (1, PLUME, 0.4), (8, PLUME, 0.9)])
    thresholds = {"smoke": 0.5, "fire": 0.5, CHANGE: 0.8}
    curve = compute_curve([entry], thresholds)
    points = dict.fromkeys((point["time_to_detection"], point["false_alerts"]) for point in curve)
    assert list(points) == [(None, 0), (480, 0), (60, 0), (60, 1)]
    assert thresholds in [point["thresholds"] for point in curve]
    assert min(point["thresholds"]["smoke"] for point in curve) == 0.5


def test_stored_detections_give_the_watchers_alerts_and_load_no_model(tmp_path, monkeypatch):
    files = tuple(tmp_path / f"frames/{IGNITION + 60 * minute}.png" for minute in range(10))
    for minute, file in enumerate(files):
        image = add_sensor_noise(generate_landscape(0), minute)
        image[180:200, 40:60] = (0, 0, 255)
        write_image(file, add_plume(image) if minute >= 5 else image)
    clip = Clip("a/b", files, tuple(map(str, files)), tuple(float(file.stem) for file in files), (320, 240))
    sources = {
        DETECTOR: Bundle.open(write_fake_bundle(tmp_path / "1")),
        CHANGE: write_fake_change_bundle(tmp_path / "2"),
    }
    bundle = assemble_bundle(sources, tmp_path / "both")
    with run_watcher(
        [Camera(name="a/b", source=str(files[0].parent))], ModelReloader(str(bundle.directory))
    ) as listener:
        wait_until(lambda: len(listener.alerts) == 2)
    for source in sources.values():
        detect_clips(source, [clip], tmp_path / "cache")
    monkeypatch.setattr(WatchModel, "load", pytest.fail)
    [score] = score_clips(detect_clips(bundle, [clip], tmp_path / "cache"), get_alert_thresholds(bundle.info))
    keys = ("time", "component", "label", "score", "box")
    expected = [[alert.to_json()[key] for key in keys] for alert in listener.alerts]
    assert [[alert[key] for key in keys] for alert in score.alerts] == expected
    assert [row[1] for row in expected] == [DETECTOR, CHANGE]


@pytest.mark.parametrize(("scale", "days"), [(0.75, 1 / 6), (1, 1 / 6), (1.3, 1 / 6), (0.5, 10), (2, 10)])
def test_extrapolated_threshold_meets_budget_from_hours_near_its_prior_and_from_days_far_from_it(scale, days):
    rng, daily_count, peak_count, rates = np.random.default_rng(0), 100, max(10, int(3 * days)), []
    for _ in range(300):
        *peaks, floor = np.sort(rng.exponential(scale, 1 + rng.poisson(days * daily_count)))[::-1][: peak_count + 1]
        rates.append(daily_count * np.exp(-extrapolate_threshold(peaks, floor, days, 1) / scale))
    assert 0.4 < np.median(rates) < 1.7 and np.quantile(rates, 0.9) < 4


def test_peak_of_false_event_is_its_highest_confirmed_score():
    detections = [(-9 + index, PLUME, 0, score) for index, score in enumerate([0.9, 0.6, 0.7, 0.2])]
    entry = create_detections([(-25, PLUME, 0.6), (-24, PLUME, 0.95), (-5, ELSEWHERE, 0.5)], detections)
    assert find_false_event_peaks([entry], CHANGE, 10)[0] == pytest.approx(logit([0.95, 0.5]), abs=0.06)
    assert find_false_event_peaks([entry], "smoke", 10)[0] == pytest.approx([logit(0.6)], abs=0.06)


def test_thresholds_rise_with_stricter_budget_but_detector_keeps_plain_smoke_and_flames():
    detector = SimpleNamespace(thresholds={"smoke": 0.3, "fire": 0.4}, f1_thresholds={})
    info = SimpleNamespace(detector=detector, components={CHANGE: SimpleNamespace(demo=False)})
    false_smoke = [(minute, ELSEWHERE, 0, 0.9) for minute in range(-9, -5)]
    entry = create_detections([(-20, PLUME, 0.5), (3, PLUME, 0.9999)], false_smoke)
    samples = [SimpleNamespace(ground_truth=Detections.from_arrays([PLUME], [0]))] * 4
    predictions = [Detections.from_arrays([PLUME], [0], [score]) for score in (0.1, 0.5, 0.625, 0.8)]
    strict, lenient = (choose_alert_thresholds(info, [entry], budget, samples, predictions) for budget in (1, 10))
    assert 0.5 < lenient[CHANGE] < strict[CHANGE] < 0.9999
    assert (strict["smoke"], lenient["fire"]) == (0.625, 0.4) and strict["fire"] < expit(logit(0.4) + 1.01)
    no_negatives = replace(entry, clip=replace(entry.clip, ignition_time=-math.inf))
    assert choose_alert_thresholds(info, [no_negatives]) == {"smoke": 0.3, "fire": 0.4, CHANGE: 0.98}


def test_short_quiet_footage_lowers_the_change_threshold_less_than_long_footage():
    info = SimpleNamespace(detector=None, components={CHANGE: SimpleNamespace(demo=False)})
    short, long = (
        choose_alert_thresholds(info, [create_detections(minutes=range(-count, 0))])[CHANGE] for count in (30, 3000)
    )
    assert long < 0.5 < 0.95 < short < 0.98
