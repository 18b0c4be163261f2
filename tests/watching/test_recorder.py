"""`watch --record`: which frames are kept as negatives, and which segments are evicted."""

import time
from collections import Counter

import cv2
import numpy as np
import pytest

from fire_core.vision.images import encode_image, find_files
from fire_core.watching.recorder import CameraRecorder, FootageArchive
from fire_core.watching.streams import Frame
from fire_core.watching.watcher import WatchStorage
from tests.watching.landscapes import collect_alerts, generate_landscape

START = 1_700_000_000
IMAGE = generate_landscape(0, 80, 60)


@pytest.fixture(autouse=True)
def skip_fsync(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)


def record_minutes(directory, minutes, event_minutes=(), max_bytes=10**9, get_image=lambda _: IMAGE, close=True):
    """Record a frame at each of `minutes`, and return the minutes of each archived segment."""
    recorder = CameraRecorder(FootageArchive(directory, max_bytes), "north/../1")
    for minute in minutes:
        recorder.record_frame(Frame(START + 60 * minute, get_image(minute)), 0, True, minute in event_minutes)
    if close:
        recorder.close()
    return read_segments(directory)


def read_segments(directory):
    segments = {}
    for file in find_files(directory):
        segments.setdefault(file.parent, []).append((int(file.stem) - START) // 60)
    return list(segments.values())


def test_fast_camera_gives_hour_long_segments_at_about_a_frame_a_minute(tmp_path):
    segments = record_minutes(tmp_path, np.arange(0, 170, 0.25).tolist())
    assert segments == [list(range(61)), list(range(61, 122)), list(range(122, 139))]
    assert len(list(tmp_path.rglob("*.jpg"))) == 139


def test_frames_around_an_event_are_not_kept_even_after_a_restart(tmp_path):
    assert record_minutes(tmp_path, range(100), event_minutes=range(60, 70)) == [list(range(29))]
    assert record_minutes(tmp_path, range(100, 300)) == [list(range(29)), list(range(250, 269))]


def test_frames_before_an_outage_or_a_kill_are_not_kept(tmp_path):
    assert record_minutes(tmp_path, [*range(50), *range(200, 260)], close=False) == [list(range(19))]
    assert record_minutes(tmp_path, range(260, 270)) == [list(range(19))]
    assert len(list(tmp_path.rglob("*.jpg"))) == 19


def test_full_archive_keeps_every_hour_and_rare_weather(tmp_path):
    segment_bytes = 5 * len(encode_image(IMAGE, ".jpg", [cv2.IMWRITE_JPEG_QUALITY, 92]))
    max_bytes, fog = 12 * segment_bytes, np.full_like(IMAGE, 180)

    def get_image(minute):
        return fog if 600 <= minute < 750 else IMAGE

    record_minutes(tmp_path, range(0, 4 * 24 * 60, 15), max_bytes=max_bytes, get_image=get_image)
    files = find_files(tmp_path)
    assert 0.8 * max_bytes < sum(file.stat().st_size for file in files) <= max_bytes
    names = {file.parent.name for file in files if "foggy" not in file.parent.name}
    counts = Counter(time.localtime(int(name.partition("_")[0])).tm_hour // 3 for name in names)
    assert len(counts) == 8 and max(counts.values()) <= 2
    assert any("foggy" in file.parent.name for file in files)


def test_write_error_is_logged_once_and_not_raised(tmp_path, capsys):
    (tmp_path / "file").touch()
    recorder = CameraRecorder(FootageArchive(tmp_path / "file", 10**9), "north")
    for minute in range(3):
        recorder.record_frame(Frame(START + 60 * minute, IMAGE), 0, True, minute == 2)
    assert capsys.readouterr().err.count("cannot record") == 1


def test_watcher_records_until_half_an_hour_before_its_alert(tmp_path):
    frames = [(generate_landscape(0), [(100, 100, 130, 130)] * (index >= 12)) for index in range(20)]
    storage = WatchStorage(footage=FootageArchive(tmp_path, 10**9))
    [(index, _)] = collect_alerts(frames, [START + 300 * index for index in range(20)], storage=storage)
    assert (index, read_segments(tmp_path)) == (14, [list(range(0, 35, 5))])
