"""Helpers for end-to-end tests: data that a tiny model can learn, background commands, and a webhook receiver."""

import json
import os
import sqlite3
import subprocess
import threading
import time
import uuid
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import cv2
import numpy as np
import psutil

from tests.pipelines.cli_runner import build_set_options

ONE_TINY_MODEL = build_set_options(
    "models.scout=null",
    "models.mtl-fsfdet=null",
    "models.sps-yolov5=null",
    "models.tiny.architecture=yolov8",
    "size=64",
    "mosaic=0",
    "distil=0",
    "enhancement=off",
    "split.ratios=5:2:3",
    "gate.floor=0",
)
UNDERTRAINED, TRAINED = build_set_options("epochs=1"), build_set_options("epochs=14")

_BGR = ((220, 220, 220), (20, 60, 250))  # of smoke and fire


def write_patches(directory, count, seed, *, swapped=False):
    """Write a YOLO source of unrelated dark images, each with a grey or a red patch."""
    rng = np.random.default_rng(seed)
    for kind in ("images", "labels"):
        (directory / kind).mkdir(parents=True, exist_ok=True)
    for index in range(count):
        stem, label = "".join(rng.choice(list("abcdefghijklmnopqrstuvwxyz"), 10)), index % 2
        image = cv2.resize(rng.integers(0, 140, (12, 12, 3), np.uint8), (64, 64))
        width, height = rng.integers(18, 30, 2)
        x, y = rng.integers(0, (64 - width, 64 - height))
        patch = image[y : y + height, x : x + width]
        patch[:] = 0.3 * patch + 0.7 * np.array(_BGR[label])
        cv2.imwrite(str(directory / "images" / f"{stem}.png"), image)
        box = np.array([x + width / 2, y + height / 2, width, height]) / 64
        (directory / "labels" / f"{stem}.txt").write_text(f"{label ^ swapped} {' '.join(map(str, box))}\n")
    (directory / "classes.txt").write_text("smoke\nfire\n")
    return directory


def wait_until(condition, description, seconds=600):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {description}"
        time.sleep(0.1)
    return result


class BackgroundCommand:
    """A command whose output can be watched, and whose descendants can be found after it has died."""

    def __init__(self, workspace, *arguments, log_directory=None, **environment):
        self.process_tag = uuid.uuid4().hex
        self.log = (log_directory or workspace.root.parent) / f"{self.process_tag}.log"
        environment = workspace.build_environment(TEST_MARK=self.process_tag, **environment)
        with self.log.open("wb") as output:
            self.process = subprocess.Popen(
                workspace.build_command(*arguments), cwd=workspace.root, env=environment, stdout=output, stderr=output
            )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()
        self.process.wait()

    @property
    def output(self):
        return self.log.read_text()

    def wait_for_line(self, text, count=1):
        wait_until(lambda: self.output.count(text) >= count or self.process.poll() is not None, text)
        assert self.output.count(text) >= count, self.output

    def processes(self):
        all_processes = psutil.process_iter(["environ"])
        return [
            process for process in all_processes if (process.info["environ"] or {}).get("TEST_MARK") == self.process_tag
        ]

    def stop(self, signal):
        """Send `signal` to this process alone, require that its descendants exit too, and return its status."""
        self.process.send_signal(signal)
        status = self.process.wait(120)
        with suppress(AssertionError):
            wait_until(lambda: not self.processes(), "its children", 60)
        assert [process.cmdline() for process in self.processes()] == []
        return status


def read_prefect_runs(workspace, table="flow_run"):
    """Return the names and states of the runs that have started, oldest first."""
    with closing(sqlite3.connect(workspace.root / ".lookout/prefect/prefect.db")) as database:
        query = f"SELECT name, state_type FROM {table} WHERE state_type != 'SCHEDULED' ORDER BY expected_start_time"
        return database.execute(query).fetchall()


def find_unfinished_runs(workspace):
    runs = [*read_prefect_runs(workspace), *read_prefect_runs(workspace, "task_run")]
    runs += [(run.info.run_name, run.info.status) for run in workspace.list_mlflow_runs()]
    return [name for name, state in runs if state in ("RUNNING", "PENDING")]


def get_served_version(workspace):
    """Return the version behind models/champion, which must load, and whose `latest` bento must hold the same files."""
    from fire_core import Detector

    link = workspace.root / "models/champion"
    detector = Detector.load(link)
    assert detector.report(np.zeros((64, 64, 3), np.uint8))["model"] == detector.name
    bentos = workspace.root / ".lookout/bentoml/bentos/fire-lookout"
    bento = bentos / (bentos / "latest").read_text()
    assert bento.name.startswith(f"v{link.readlink()}-") and (bento / "bento.yaml").exists()
    for name in ("model.onnx", "bundle.json"):
        assert [copy.read_bytes() for copy in bento.rglob(name)] == [(link / name).read_bytes()]
    return int(os.fspath(link.readlink()))


@contextmanager
def start_webhook():
    """Yield a receiver's URL, and the list of the payloads that it has received."""
    payloads = []

    class Listener(BaseHTTPRequestHandler):
        def do_POST(self):
            payloads.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Listener) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/hook-secret", payloads
        finally:
            server.shutdown()
