"""Measure the console's response times over HTTP, with a store of 100,000 events."""

import argparse
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import httpx
import psutil
from sqlalchemy import insert

from fire_core.events.schema import CameraStatus, EventFrame, StoredEvent, ViewImage, Watcher
from fire_core.events.store import EventStore
from pipelines.workspace import layout

LOOKOUT = Path(sys.executable).with_name("lookout")
TARGET_MILLISECONDS = 200
CAMERA_COUNT = 50
DAY_SECONDS = 86400
VERDICT_WEIGHTS = {
    "reviewed": {"false": 90, "expected": 7, "fire": 1, None: 2},
    "unreviewed": {None: 1},  # the worst case for the queue, whose filters then match everything or nothing
}


def fill_store(store: EventStore, event_count: int, verdict_weights: dict[str | None, int], jpeg: bytes) -> None:
    """Add 30 days of events, with the ids 0 (the newest) to `event_count` - 1. Only event 0 has frames."""
    rng, now = random.Random(0), time.time()
    fields = {"label": "smoke", "score": 0.9, "box": [100, 100, 160, 140], "width": 1024, "height": 768}
    fields |= {"model": "scout v1", "component": "detector"}
    rows = []
    for index, verdict in enumerate(rng.choices([*verdict_weights], [*verdict_weights.values()], k=event_count)):
        start, camera = now - 30 * DAY_SECONDS * index / event_count, f"camera-{rng.randrange(CAMERA_COUNT)}"
        row = {"id": str(index), "camera": camera, "start": start, "end": start + 600}
        rows.append(fields | row | {"verdict": verdict, "is_open": verdict is None})
    with store.begin_transaction(write=True) as session:
        session.execute(insert(StoredEvent), rows)
        session.add_all(EventFrame(event_id="0", time=now + 60 * minute, jpeg=jpeg) for minute in range(-25, 60))
    store.save_watcher(Watcher(id="watcher", host="tower", model="scout v1", start_time=now, is_stopped=False))
    for name in (f"camera-{index}" for index in range(CAMERA_COUNT)):
        times = {"first_frame_time": now - 30 * DAY_SECONDS, "last_frame_time": now}
        status = CameraStatus(name=name, watcher_id="watcher", state="ok", reason="", **times)
        store.save_camera(status, [ViewImage(camera=name, view_key="", time=now, jpeg=jpeg)])


def measure_requests(client: httpx.Client, server: psutil.Process, repeat_count: int) -> bool:
    """Print each request's median and slowest time, and return whether every median meets the target."""
    start = client.get("api/events/0").json()["start"]
    old_time = start - 29 * DAY_SECONDS
    requests = {
        "Alerts, cameras and mutes": ("api/status", None),
        "History": ("api/events", None),
        "History, 29 days back": (f"api/events?before_start={old_time}&before_id=0", None),
        "History of a camera": ("api/events?camera=camera-7", None),
        "History of a verdict": ("api/events?verdict=fire", None),
        "History of a camera, verdict and day": (
            f"api/events?camera=camera-7&verdict=false&since={old_time}&until={old_time + DAY_SECONDS}",
            None,
        ),
        "An event": ("api/events/0", None),
        "Its frame": (f"api/events/0/frame?time={start}", None),
        "Its thumbnail": ("api/events/0/thumbnail", None),
        "A camera's picture": ("api/view-image?camera=camera-7&view_key=&reduced=true", None),
        "A verdict": ("api/events/0/reviews", {"verdict": "false"}),
    }
    print("| Request | Median, ms | Slowest, ms | Server CPU, ms |\n|---|---|---|---|")
    medians = []
    for name, (path, body) in requests.items():
        start_cpu_seconds = sum(server.cpu_times()[:2])
        responses = [client.request("POST" if body else "GET", path, json=body) for _ in range(repeat_count)]
        durations = [1000 * response.raise_for_status().elapsed.total_seconds() for response in responses]
        medians.append(statistics.median(durations))
        cpu_milliseconds = 1000 * (sum(server.cpu_times()[:2]) - start_cpu_seconds) / repeat_count
        print(f"| {name} | {medians[-1]:.0f} | {max(durations):.0f} | {cpu_milliseconds:.0f} |", flush=True)
    return max(medians) < TARGET_MILLISECONDS


def measure_console(workspace: Path, repeat_count: int) -> bool:
    """Start `lookout console` in `workspace`, and return the result of `measure_requests`."""
    command = [LOOKOUT, "console", "--port", "0"]
    with subprocess.Popen(command, cwd=workspace, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+", process.stdout.readline())[0]
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
                return measure_requests(client, psutil.Process(process.pid), repeat_count)
        finally:
            process.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("frame", type=Path, help="a camera's JPEG")
    parser.add_argument("--events", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=15, help="of each request")
    options = parser.parse_args()
    meets_target = True
    for name, verdict_weights in VERDICT_WEIGHTS.items():
        print(f"\n{options.events:,} {name} events of {CAMERA_COUNT} cameras\n")
        with tempfile.TemporaryDirectory() as directory:
            with closing(EventStore(directory / layout.EVENT_DATABASE)) as store:
                fill_store(store, options.events, verdict_weights, options.frame.read_bytes())
            meets_target &= measure_console(Path(directory), options.repeats)
    if not meets_target:
        sys.exit(f"A median is over {TARGET_MILLISECONDS} ms.")


if __name__ == "__main__":
    main()
