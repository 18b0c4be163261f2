"""`lookout watch` with failing standard streams, and with names and output paths that it must handle."""

import fcntl
import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.watching.fake_camera import (
    LEFT,
    RIGHT,
    MjpegCamera,
    Receiver,
    serve_http,
    wait_until,
    write_fake_bundle,
    write_sequence,
)

COMMAND = [sys.executable, "-P", "-c", "from pipelines.cli.main import main; main()", "watch", "--model", "model"]


@pytest.fixture(autouse=True)
def create_workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    write_fake_bundle(Path("model"))


@contextmanager
def open_failing_output(failure):
    """Yield a file descriptor on which writes fail or block."""
    read_end, write_end = os.pipe()
    with os.fdopen(read_end, "rb") as reader, os.fdopen(write_end, "wb"), Path("/dev/full").open("wb") as full_device:
        if failure == "broken pipe":
            reader.close()
        elif failure == "blocked":
            os.write(write_end, bytes(fcntl.fcntl(write_end, fcntl.F_GETPIPE_SZ)))
        yield full_device.fileno() if failure == "full disk" else write_end


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize("failure", ["full disk", "broken pipe", "blocked", "closed"])
def test_alerts_reach_the_webhook_when_stdout_and_stderr_fail(failure):
    camera, receiver = MjpegCamera(smoke=LEFT), Receiver()

    def get_labels():
        return [message["label"] for message in receiver.messages if message["type"] == "alert"]

    with serve_http(camera) as host, serve_http(receiver) as webhook_host, open_failing_output(failure) as output:
        command = [*COMMAND, f"http://{host}/", "--interval", "0.05", "--webhook", f"http://{webhook_host}/"]
        if failure == "closed":
            command = ["sh", "-c", 'exec "$@" >&- 2>&-', "sh", *command]
        process = subprocess.Popen(command, stdout=output, stderr=output)
        try:
            wait_until(get_labels)
            camera.patches["fire"] = RIGHT
            wait_until(lambda: get_labels() == ["smoke", "fire"])
            process.terminate()
            assert process.wait(60) == 0
        finally:
            process.kill()
            process.wait()


def test_unprintable_camera_name_is_escaped_in_every_output():
    directory, receiver = Path(os.fsdecode(b"s\xfcd\x1b[2J\n")), Receiver()
    write_sequence(directory, range(4), smoke=range(4))
    with serve_http(receiver) as host:
        arguments = [str(directory), "--json", "--save", "snapshots", "--webhook", f"http://{host}/"]
        result = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, check=True)
    alert = json.loads(result.stdout)
    assert alert["camera"] == receiver.messages[0]["camera"] == r"s\xfcd\x1b[2J\n"
    assert "\x1b" not in result.stderr and Path(alert["file"]).is_file()


@pytest.mark.parametrize("source", ["towers", "listed"])
def test_save_is_refused_anywhere_under_an_input_directory(source):
    write_sequence(Path("towers/east"), range(3))
    Path("cameras.yaml").write_text("cameras:\n  listed: towers\n")
    command = [*COMMAND, source, "--save", "towers/alerts"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert result.returncode == 1 and "towers/alerts" in result.stderr and not Path("towers/alerts").exists()


def test_recording_fails_and_logs_its_alert_when_stdout_is_broken():
    write_sequence(Path("tower"), range(4), smoke=range(4))
    with open_failing_output("broken pipe") as output:
        result = subprocess.run([*COMMAND, "tower"], stdout=output, stderr=subprocess.PIPE, text=True, timeout=90)
    assert result.returncode == 1 and "Cannot write to stdout: tower at" in result.stderr
