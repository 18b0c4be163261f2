from pathlib import Path

import pytest

from fire_core.errors import LookoutError
from fire_core.watching.recordings import parse_frame_time, read_recording
from pipelines.config.cameras import CameraFile
from tests.watching.fake_camera import IGNITION, encode_jpeg, generate_frame

FILE = """
interval: 5
ignore: [[0, 0, 1, 0.1]]
cameras:
  north:
    source: rtsp://admin:${NORTH}@127.0.0.1/live
    interval: 2
    ignore: [[10, 20, 30, 40]]
  7: http://127.0.0.1:8080/now.jpg
"""


@pytest.fixture(autouse=True)
def create_workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NORTH", "hunter2")


@pytest.mark.parametrize("content", [FILE.encode(), FILE.replace("\n", "\r\n").encode("utf-8-sig")])
def test_flags_override_camera_settings_which_override_shared_settings(content):
    Path("cameras.yaml").write_bytes(content)
    north, seven = CameraFile.load().select_cameras([], {})
    assert (north.name, north.interval, len(north.ignore)) == ("north", 2, 2)
    assert (seven.name, seven.interval, len(seven.ignore)) == ("7", 5, 1)
    assert "hunter2" not in repr(north)
    assert CameraFile.load().select_cameras(["rtsp://admin:hunter2@127.0.0.1/live"], {}) == [north]
    assert [each.interval for each in CameraFile.load().select_cameras(["north"], {"interval": 9})] == [9]


def test_camera_names_are_unique_and_contain_no_secret():
    sources = ["rtsp://a:hun@ter2@127.0.0.1/1", "rtsp://127.0.0.1/user=a_password=hunter2", "http://127.0.0.1:81?k=x"]
    names = [camera.name for camera in CameraFile.load().select_cameras(sources, {})]
    assert names == ["127.0.0.1", "127.0.0.1-2", "127.0.0.1:81"]


@pytest.mark.parametrize(
    ("text", "source", "reason"),
    [
        ("", "rtsp://admin:hunter2/x@127.0.0.1/", "%2F"),
        ("", "rtsp://hunter2:12#3@127.0.0.1/", "%23"),
        ("", "admin:hunter2@127.0.0.1/live", "source 1: no such file"),
        ("", "ftp://admin:hunter2@127.0.0.1/", "begins with rtsp://"),
        ("", None, "nothing to watch"),
        ("cameras:\n  a: [rtsp://a:hunter2@127.0.0.1", None, "not valid YAML at line 2"),
        ("cameras:\n  a: rtsp://a:hunter2@127.0.0.1\n  a: b", None, "given twice at line 3"),
        ("cameras:\n  rtsp://a:hunter2@127.0.0.1: {}", None, "give each a name"),
        ("cameras:\n  a: {source: x, url:rtsp://a:hunter2@127.0.0.1}", None, "no such setting"),
        ("cameras:\n  a: rtsp://a:${UNSET_HERE}@127.0.0.1", None, "UNSET_HERE is not set"),
        ("cameras:\n  a: {source: x, ignore: [1, 2, 3, 4]}", None, "cameras.a.ignore.0: each zone"),
        ("ignore: [[30, 40, 10, 10]]", None, "x1 < x2"),
        ("agree: 6", None, "more than window"),
    ],
)
def test_configuration_error_names_cause_and_omits_password(text, source, reason):
    Path("cameras.yaml").write_text(text)
    with pytest.raises(LookoutError, match=reason) as exception_info:
        CameraFile.load().select_cameras([source] if source else [], {})
    assert "hunter2" not in str(exception_info.value)


@pytest.mark.parametrize(
    ("name", "seconds"),
    [
        ("1700000000_-00060.jpg", 0),
        ("north-1700000000250.JPG", 0.25),
        ("1700000000.5.png", 0.5),
        ("cam2_2023-11-14T22-13-21Z.jpg", 1),
        ("20231114_221320Z.jpg", 0),
    ],
)
def test_frame_time_is_parsed_from_file_name(name, seconds):
    assert parse_frame_time(Path(name)) == IGNITION + seconds


def test_numbered_frames_are_sorted_and_corrupt_frame_is_skipped(tmp_path, capsys):
    for number in (1, 2, 10):
        Path(f"frame{number}.jpg").write_bytes(encode_jpeg(generate_frame(number)))
    Path("frame3.jpg").write_bytes(b"")
    assert [frame.time for frame in read_recording(tmp_path, 2)] == [0, 2, 6]
    assert "frame3.jpg" in capsys.readouterr().err
