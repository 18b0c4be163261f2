"""End-to-end tests of `lookout watch`."""

import base64
import json
import os
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from fire_core.inference import reloader
from fire_core.vision.images import decode_image, write_image
from fire_core.watching.model import ModelReloader
from fire_core.watching.settings import Camera
from fire_core.watching.watcher import watch_cameras
from pipelines.workspace.files import write_link
from tests.watching.fake_camera import (
    IGNITION,
    LEFT,
    RIGHT,
    MjpegCamera,
    Receiver,
    encode_h264,
    encode_jpeg,
    generate_frame,
    serve_http,
    wait_until,
    write_fake_bundle,
    write_sequence,
)


@pytest.fixture(autouse=True)
def create_workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_fake_bundle(tmp_path / "models/1", version=1)
    write_link(Path("models/champion"), Path("1"))


@contextmanager
def run_watch_command(*arguments):
    command = [sys.executable, "-P", "-c", "from pipelines.cli.main import main; main()", "watch", "--json", *arguments]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    with Path("stdout.log").open("w") as stdout, Path("stderr.log").open("w") as stderr:
        process = subprocess.Popen(command, stdout=stdout, stderr=stderr, env=environment)
    try:
        yield process
    finally:
        process.kill()
        process.wait()
        print(read_stderr())


def read_stderr():
    return Path("stderr.log").read_text()


def read_alerts():
    return [json.loads(line) for line in Path("stdout.log").read_text().split("\n")[:-1]]


def test_watch_recovers_from_disconnect_stall_and_freeze():
    camera, receiver = MjpegCamera(smoke=LEFT), Receiver(503)
    with serve_http(camera) as host, serve_http(receiver) as webhook_host:
        Path("cameras.yaml").write_text(
            f"webhook: http://{webhook_host}/hunter2\ninterval: 0.05\ndead_after: 2\nfrozen_after: 1\n"
            f"cameras:\n  tower: http://admin:hunter2@{host}/video?key=hunter2\n"
        )
        with run_watch_command() as process:
            wait_until(lambda: read_alerts() and receiver.attempt_count and camera.tick > 20)
            receiver.status = 200
            for mode, state in (("cut", "dead"), ("stalled", "dead"), ("frozen", "frozen")):
                start, camera.mode = len(read_stderr()), mode
                wait_until(lambda start=start, state=state: f"tower is {state}" in read_stderr()[start:])
                camera.mode, tick = "live", camera.tick
                wait_until(lambda start=start, state=state: f"recovered: no longer {state}" in read_stderr()[start:])
                wait_until(lambda tick=tick: camera.tick > tick + 20)

            write_link(Path("models/champion"), Path(write_fake_bundle(Path("models/2"), version=2).name))
            wait_until(lambda: "Model: patches v2" in read_stderr())
            camera.patches["fire"] = RIGHT
            wait_until(lambda: sum(message["type"] == "alert" for message in receiver.messages) == 2)
            process.terminate()
            assert process.wait(60) == 0

    alerts = read_alerts()
    assert [(entry["camera"], entry["label"], entry["model"]) for entry in alerts] == [
        ("tower", "smoke", "patches v1"),
        ("tower", "fire", "patches v2"),
    ]
    assert alerts[1]["box"] == pytest.approx(RIGHT, abs=2)
    assert camera.connection_count >= 3
    first_message = next(message for message in receiver.messages if message["type"] == "alert")
    assert first_message.items() >= alerts[0].items()
    assert decode_image(base64.b64decode(first_message["snapshot"]), "snapshot").shape == (192, 320, 3)
    assert {message.get("state") for message in receiver.messages} == {None, "dead", "frozen", "ok"}
    assert "hunter2" not in read_stderr() + json.dumps([alerts, receiver.messages]) and "Traceback" not in read_stderr()


def test_record_keeps_uploaded_frames_and_metrics_count_them():
    for minute in range(0, 100, 10):
        write_image(Path(f"ftp/{IGNITION + 60 * minute}.jpg"), generate_frame(minute))
    Path("cameras.yaml").write_text("cameras:\n  ridge: ftp\n")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    with run_watch_command("--record", "--metrics-port", str(port)) as process:
        wait_until(lambda: "following" in read_stderr())
        wait_until(lambda: len(list(Path("recorded-footage").rglob("*.jpg"))) == 10)
        assert 'camera="ridge"' in httpx.get(f"http://127.0.0.1:{port}/metrics", timeout=60).text
        process.terminate()
        assert process.wait(60) == 0
    times = sorted(int(file.stem) - IGNITION for file in Path("recorded-footage").rglob("*.jpg"))
    assert times == list(range(0, 3600, 600)) and "ridge: recorded 6 frames" in read_stderr()


def test_unreadable_recording_does_not_stop_other_sources():
    brief_smoke_frames, fire_frames = (
        range(10, 25),
        range(75, 180),
    )  # 0.5 s is below `agree` sampled frames at any frame rate
    Path("clip.ts").write_bytes(
        encode_h264(
            generate_frame(i, LEFT if i in brief_smoke_frames else None, RIGHT if i in fire_frames else None)
            for i in range(180)
        )
    )
    Path("bad.mp4").write_text("no video")
    for name in ("east", "west"):
        write_sequence(Path("towers", name), range(-2, 6), smoke=range(6))
    Path("cameras.yaml").write_text("cameras:\n  chimney: {source: towers/west, ignore: [[0, 0, 100, 100]]}\n")
    with run_watch_command("clip.ts", "bad.mp4", "towers", "--save", "snapshots") as process:
        assert process.wait(120) == 1
    assert sorted((entry["camera"], entry["time"], entry["label"]) for entry in read_alerts()) == [
        ("clip.ts", 5, "fire"),
        ("east", IGNITION + 120, "smoke"),
    ]
    assert all(Path(entry["file"]).is_file() for entry in read_alerts())
    assert "error: bad.mp4" in read_stderr() and "chimney: ended after 8 sampled frames" in read_stderr()


def test_repeated_snapshot_does_not_confirm_alert():
    stop, requests, alerts = threading.Event(), [], []

    class Listener:
        def report_alert(self, alert):
            alerts.append(len(requests))
            stop.set()

        def report_state(self, *_):
            stop.set()

    def handle_request(request):
        requests.append(1)
        request.send_reply(
            content=encode_jpeg(generate_frame(max(len(requests), 15), smoke=LEFT)), Content_Type="image/jpeg"
        )

    with serve_http(handle_request) as host:
        camera = Camera(name="tower", source=f"http://{host}/now.jpg", interval=0.05)
        watch_cameras([camera], ModelReloader("1"), Listener(), stop)
    assert len(alerts) == 1 and alerts[0] >= 17


def test_champion_reloads_except_when_corrupt_and_pinned_version_does_not():
    champion, pinned = ModelReloader("champion"), ModelReloader("1")
    write_fake_bundle(Path("models/2"), version=2)
    (write_fake_bundle(Path("models/3"), version=3) / "model.onnx").write_text("damaged")
    names = []
    for version in "2321":
        write_link(Path("models/champion"), Path(version))
        names.append((champion.get_model().info.name[-1], pinned.get_model().info.name[-1]))
    assert names == [("2", "1"), ("2", "1"), ("2", "1"), ("1", "1")]


def test_champion_is_loaded_once_and_each_load_error_is_logged_once(monkeypatch, capsys):
    loaded, load = [], ModelReloader._load_model
    monkeypatch.setattr(ModelReloader, "_load_model", lambda self, path: loaded.append(path.name) or load(self, path))
    monkeypatch.setattr(reloader, "RETRY_SECONDS", 0)
    champion = ModelReloader("champion")
    assert champion.get_model() is champion.get_model() and loaded == ["1"]
    for version in "99199":
        write_link(Path("models/champion"), Path(version))
        assert champion.get_model().info.name == "patches v1"
    assert "".join(loaded) == "199199" and capsys.readouterr().err.count("Keeping the last model") == 2
