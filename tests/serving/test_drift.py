"""Drift statistics, their limits, and the comparisons, on generated days."""

import contextlib
import sqlite3

import cv2
import httpx
import numpy as np
import pytest

from fire_core import drift
from fire_core.drift import DAY_SECONDS, DriftMonitor, assess_database, summarize_images
from fire_core.errors import LookoutError
from fire_core.vision.images import write_image
from pipelines.serving.camera_metrics import start_metrics_server

MIDNIGHT = 20_000 * DAY_SECONDS


def generate_view(seed):
    """Return a grey image with strong texture in a random half of its regions."""
    rng = np.random.default_rng(seed)
    regions = cv2.resize(rng.integers(0, 2, (6, 8), np.uint8), (256, 192), interpolation=cv2.INTER_NEAREST)
    grey = 70 + 100 * regions + (2 + 15 * regions) * rng.normal(size=regions.shape)
    return cv2.cvtColor(grey.clip(0, 255).astype(np.uint8), cv2.COLOR_GRAY2BGR)


VIEW = generate_view(0)
FAULTS = {
    "blurred": (lambda image: cv2.GaussianBlur(image, (0, 0), 1.5), {"sharpness"}),
    "fogged": (lambda image: image // 3 + 120, {"contrast", "sharpness"}),
    "blocked": (np.zeros_like, {"brightness", "contrast", "sharpness"}),
    "moved": (lambda image: np.roll(image, 48, 1), {"view"}),
}


def record_hours(monitor, start_hour, end_hour, alter=np.copy, has_detection=False, model="v1"):
    """Record a frame every 20 minutes. The view is black from 18:00 to 06:00."""
    for hour in np.arange(start_hour, end_hour, 1 / 3):
        image = alter(VIEW) if 6 <= hour % 24 < 18 else np.zeros_like(VIEW)
        monitor.record_frame("north", MIDNIGHT + 3600 * hour, image, 0.9 * has_detection, has_detection, model)


def get_reasons(monitor, training_summary=None):
    return set(monitor.assess_camera("north", training_summary or {}).reasons)


def test_nightfall_is_not_drift():
    monitor = DriftMonitor()
    for hour in range(54):
        record_hours(monitor, hour, hour + 1)
        assert not get_reasons(monitor)
        assert hour >= 30 or not monitor.assess_camera("north", {}).has_baseline
    assert monitor.assess_camera("north", {}).has_baseline


@pytest.mark.parametrize(("alter", "expected"), FAULTS.values(), ids=FAULTS)
def test_fault_is_flagged_through_the_night_until_it_ends(alter, expected):
    monitor = DriftMonitor()
    record_hours(monitor, 0, 38)
    record_hours(monitor, 38, 38.5, alter)
    assert not get_reasons(monitor)
    for start_hour, end_hour in ((38.5, 41), (41, 50), (50, 56)):
        record_hours(monitor, start_hour, end_hour, alter)
        assert get_reasons(monitor) == expected
    record_hours(monitor, 56, 58)
    assert not get_reasons(monitor)


@pytest.mark.parametrize(("model", "expected"), [("v1", {"detections"}), ("v2", set())])
def test_rise_in_detections_is_drift_only_for_the_same_model(model, expected):
    monitor = DriftMonitor()
    record_hours(monitor, 0, 24)
    record_hours(monitor, 24, 48, has_detection=True, model=model)
    assert get_reasons(monitor) == expected


@pytest.mark.parametrize(("alter", "expected"), [(np.copy, set()), (FAULTS["blurred"][0], {"training_sharpness"})])
def test_camera_without_history_is_compared_with_training_images(tmp_path, alter, expected):
    paths = [tmp_path / f"{seed}.png" for seed in range(5)]
    for seed, path in enumerate(paths):
        write_image(path, generate_view(seed))
    monitor, summary = DriftMonitor(), summarize_images(paths)
    record_hours(monitor, 0, 5, alter)
    assert not get_reasons(monitor, summary)
    record_hours(monitor, 5, 24, alter)
    assert get_reasons(monitor, summary) == expected


@pytest.mark.parametrize("shape", [(1, 1, 3), (3, 9000, 3), (9000, 2, 3)])
def test_any_image_shape_is_recorded(shape):
    monitor = DriftMonitor()
    statistics = monitor.record_frame("north", MIDNIGHT, np.full(shape, 7, np.uint8), 0, False, "v1")
    assert statistics == pytest.approx((7, 0, 0), abs=1e-3) and not get_reasons(monitor)


def test_camera_limit_replaces_only_idle_cameras(monkeypatch):
    monkeypatch.setattr(drift, "MAX_CAMERAS", 2)
    monitor = DriftMonitor()
    for camera in "abcac":
        monitor.record_frame(camera, MIDNIGHT, VIEW, 0, False, "v1")
    assert (set(monitor.get_distributions()), monitor.untracked_frame_count) == ({"a", "b"}, 2)
    monitor._cameras["b"].update_time -= DAY_SECONDS
    monitor.record_frame("c", MIDNIGHT, VIEW, 0, False, "v1")
    assert set(monitor.get_distributions()) == {"a", "c"}


def test_history_survives_restart_and_expires(tmp_path):
    database = tmp_path / "monitoring/drift.db"
    record_hours(DriftMonitor(database), 9, 13)
    record_hours(DriftMonitor(database), 33, 37, np.zeros_like)
    assert [camera.is_drifting for camera in assess_database(database, {})] == [True]
    with contextlib.closing(sqlite3.connect(database, autocommit=True)) as connection:
        connection.execute("UPDATE samples SET write_time = write_time - ?", (15 * DAY_SECONDS,))
        assert assess_database(database, {}) == []
        for unix_time in (5, MIDNIGHT, MIDNIGHT + 1):  # a video offset, and two frames of one interval
            DriftMonitor(database).record_frame("south", unix_time, VIEW, 0, False, "v1")
        assert connection.execute("SELECT camera FROM samples").fetchall() == [("south",)]


def test_corrupt_database_is_reported_once_and_does_not_stop_recording(tmp_path, capsys):
    (database := tmp_path / "drift.db").write_text("not a database" * 100)
    record_hours(monitor := DriftMonitor(database), 0, 1)
    assert monitor.get_distributions()["north"].frame_count == 3 and capsys.readouterr().err.count("warning") == 1
    with pytest.raises(LookoutError, match="deleting it"):
        assess_database(database, {})


def test_metrics_server_exports_drift():
    monitor = DriftMonitor()
    port = start_metrics_server(monitor, 0)
    for start_hour, alter, expected in ((9, np.copy, 0), (33, np.zeros_like, 1)):
        record_hours(monitor, start_hour, start_hour + 4, alter)
        metrics = httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False, timeout=60).text
        assert f'lookout_camera_drift{{camera="north"}} {expected}.0' in metrics
    assert 'lookout_camera_brightness_bucket{camera="north",le="8.0"} 12.0' in metrics
    with pytest.raises(LookoutError, match=f"--metrics-port {port}"):
        start_metrics_server(monitor, port)
