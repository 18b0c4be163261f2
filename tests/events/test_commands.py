"""`lookout watch` and `lookout events` together, outside a workspace."""

import json
import time
from pathlib import Path

import pytest
from typer.testing import CliRunner

from fire_core.errors import LookoutError
from pipelines.cli import events
from pipelines.config.cameras import CameraFile
from tests.events.test_notifications import Receiver
from tests.watching.fake_camera import (
    IGNITION,
    LEFT,
    MjpegCamera,
    serve_http,
    wait_until,
    write_fake_bundle,
    write_sequence,
)
from tests.watching.test_watch import read_alerts, run_watch_command


@pytest.fixture(autouse=True)
def enter_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_fake_bundle(Path("model"))


def run_events(*arguments):
    return CliRunner().invoke(events.app, arguments, catch_exceptions=False).stdout


def list_events(*arguments):
    return json.loads(run_events("--json", *arguments))


def test_replayed_recording_is_stored_once_and_keeps_its_verdict():
    assert list_events() == [] and not Path(".lookout").exists()
    write_sequence(Path("north"), range(6), smoke=range(5))
    for expected_verdict in (None, "false"):
        with run_watch_command("north", "--model", "model") as process:
            assert process.wait(120) == 0
        [alert], [event] = read_alerts(), list_events()
        expected = {key: alert[key] for key in ("camera", "label", "score", "box")}
        expected |= {"id": alert["event"], "start": alert["time"], "end": IGNITION + 240, "verdict": expected_verdict}
        assert expected.items() <= event.items()
        assert run_events("review", event["id"], "--verdict", "false").endswith(": false\n")
    assert list_events("--since", "2023-11-14T22:16Z", "--camera", "north", "--verdict", "false")
    assert not list_events("--since", "1d") and not list_events("--camera", "south")
    assert all(event["id"] in run_events(*options) for options in ([], ["--csv"], ["--geojson"]))


def test_watch_inside_its_source_writes_nothing_there(tmp_path, monkeypatch):
    monkeypatch.chdir(write_sequence(tmp_path / "north", range(3), smoke=range(3)))
    with run_watch_command(".", "--model", "../model") as process:
        assert process.wait(120) == 0
    assert len(read_alerts()) == 1 and not Path(".lookout").exists()


def test_killed_watch_notifies_once_and_sends_heartbeats(postgresql_url, monkeypatch):
    monkeypatch.setenv("EVENTS_URL", postgresql_url)
    camera, receiver, monitor = MjpegCamera(smoke=LEFT), Receiver(), Receiver()
    with serve_http(camera) as host, serve_http(receiver) as notify_host, serve_http(monitor) as monitor_host:
        Path("cameras.yaml").write_text(
            f"events: {{url: '${{EVENTS_URL}}'}}\nnotify: [json://{notify_host}/]\nheartbeat: http://{monitor_host}/ping\n"
            f"console_url: https://lookout.example.org/\ninterval: 0.05\ncameras:\n  north: http://{host}/\n"
        )
        with run_watch_command("--model", "model"):
            wait_until(lambda: receiver.requests and monitor.requests and not list(Path().glob(".lookout/outbox/*/*")))
            [event], kill_time = wait_until(list_events), time.time()
        monitor.requests.clear()
        with run_watch_command("--model", "model") as process:
            wait_until(lambda: monitor.requests and list_events()[-1]["end"] > kill_time)
            tick = camera.tick
            wait_until(lambda: camera.tick > tick + 30)
            process.terminate()
            assert process.wait(120) == 0
    assert not read_alerts() and [each["id"] for each in list_events()] == [event["id"]]
    [message] = [message for _, _, body in receiver.requests if (message := json.loads(body))["attachments"]]
    assert f"https://lookout.example.org/#event={event['id']}" in message["message"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("notify: [nonsense://hunter2]", "notify, URL 1: not a valid Apprise URL"),
        ("heartbeat: hunter2", "heartbeat is not a valid"),
        ("events: {keep: 3}", "events.keep: no such setting"),
        ("cameras: {a: {source: x, azimuth: 3}}", "only together with field_of_view"),
        ("position: [120, 45]", "position.0"),
    ],
)
def test_invalid_setting_is_named(text, expected):
    Path("cameras.yaml").write_text(text)
    with pytest.raises(LookoutError, match=expected) as error:
        CameraFile.load().resolve_notifications()
    assert "hunter2" not in str(error.value)
