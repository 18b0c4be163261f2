import os
import time
from pathlib import Path

import pytest

from fire_core.watching import uploads
from fire_core.watching.model import ModelReloader
from fire_core.watching.settings import Camera
from fire_core.watching.uploads import UploadDirectory, get_camera_key
from pipelines.config.cameras import CameraFile
from tests.watching.fake_camera import (
    IGNITION,
    LEFT,
    RIGHT,
    encode_h264,
    encode_jpeg,
    generate_frame,
    run_watcher,
    wait_until,
    write_fake_bundle,
)

CAMERA = Camera(name="tower", source="ftp", follow_directory=True, interval=0.05)


@pytest.fixture(autouse=True)
def create_workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(uploads, "_SCAN_DUTY_CYCLE", 1)
    Path("ftp").mkdir()


def upload_file(name, content):
    path = Path("ftp", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def read_new_frames(directory):
    time.sleep(0.25)
    directory.scan_if_due()
    queued = [queue.popleft() for queue in directory.queues.values() for _ in range(len(queue))]
    return [frame for upload in queued for frame in directory.read_upload(upload)]


@pytest.mark.parametrize(
    ("directory", "key"),
    [
        ("2027-01-08", ""),
        ("2027/01/08/13", ""),
        ("08.01.2027", ""),
        ("north/20270108", "north"),
        ("2027-01-08/north", "north"),
        ("north_20270108_13", "north"),
        ("2/2027-01-08/001/jpg/12", "2/jpg"),
    ],
)
def test_camera_key_omits_dates(directory, key):
    assert get_camera_key(directory) == key


def test_partial_file_is_read_once_when_complete():
    directory, content = UploadDirectory(CAMERA), encode_jpeg(generate_frame())
    for size in (0, 100, len(content) - 200):
        upload_file(f"{IGNITION}.jpg", content[:size])
        assert read_new_frames(directory) == []
    upload_file(f"{IGNITION}.jpg", content)
    assert [frame.time for frame in read_new_frames(directory)] == [IGNITION]
    assert read_new_frames(directory) == []


def test_overwritten_file_is_read_again_even_with_an_earlier_modification_time():
    directory = UploadDirectory(CAMERA)
    for modified_time in (IGNITION, IGNITION + 60, IGNITION - 3600):
        os.utime(upload_file("latest.JPG", encode_jpeg(generate_frame())), (modified_time, modified_time))
        assert [frame.time for frame in read_new_frames(directory)] == [modified_time]


def test_archive_is_skipped_at_startup_and_when_it_is_moved():
    os.utime(upload_file("old/a.jpg", encode_jpeg(generate_frame())), (IGNITION, IGNITION))
    upload_file(f"{IGNITION + 5}.jpg", encode_jpeg(generate_frame()))
    directory = UploadDirectory(CAMERA)
    assert [frame.time for frame in read_new_frames(directory)] == [IGNITION + 5]
    Path("ftp/old").rename("ftp/archive")
    assert read_new_frames(directory) == []


def test_uploaded_clip_is_read_when_it_stops_growing(monkeypatch):
    monkeypatch.setattr(uploads, "_VIDEO_SETTLE_SECONDS", 0.1)
    directory = UploadDirectory(CAMERA.model_copy(update={"interval": 0.2}))
    upload_file(f"{IGNITION}.ts", encode_h264(map(generate_frame, range(18))))
    assert read_new_frames(directory) == []
    assert [frame.time - IGNITION for frame in read_new_frames(directory)] == pytest.approx([0, 0.2, 0.4], abs=0.01)


def test_dated_subdirectories_are_one_camera_and_named_ones_are_separate():
    model = ModelReloader(str(write_fake_bundle(Path("model"))))
    with run_watcher([CAMERA.model_copy(update={"dead_after": 0.5})], model) as listener:
        wait_until(lambda: listener.states == [("tower", "dead")])
        for count, (name, box) in enumerate([("north", LEFT), ("south", RIGHT)], 1):
            for tick in range(3):
                upload_file(
                    f"{name}/2027-01-0{tick + 1}/{IGNITION + 60 * tick}.jpg", encode_jpeg(generate_frame(tick, box))
                )
            wait_until(lambda count=count: len(listener.alerts) == count)
    assert [(alert.camera, alert.frame.time) for alert in listener.alerts] == [
        ("tower", IGNITION + 120),
        ("tower/south", IGNITION + 120),
    ]
    assert listener.states[1] == ("tower", "ok")


@pytest.mark.parametrize(
    ("sources", "is_followed"),
    [([], True), (["tower"], True), (["ftp", "rtsp://127.0.0.1/live"], True), (["ftp"], False)],
)
def test_directory_is_followed_when_listed_or_beside_a_live_camera(sources, is_followed):
    upload_file("1.jpg", encode_jpeg(generate_frame()))
    Path("cameras.yaml").write_text("cameras:\n  tower: ftp\n")
    camera = CameraFile.load().select_cameras(sources, {})[0]
    assert (camera.name, camera.follow_directory) == ("tower", is_followed)
