"""Milliseconds from a 1280x720 array to boxes at 640 px, ours beside Ultralytics'. See docs/benchmarks.md."""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cv2

from fire_core.inference.bundle import Bundle
from fire_core.inference.detector import Detector
from fire_core.inference.openvino_backend import resolve_precision
from fire_core.vision.images import Image, read_image, write_image

ROUNDS = 7  # the timers alternate, since a machine's speed drifts
DARK_DIVISOR = 5  # of the photo's values, which then get BF-MSR at full strength


def build_lookout_timers(
    directory: Path, frame: Image, options: argparse.Namespace
) -> dict[str, Callable[[], list[float]]]:
    bundle, timers = Bundle.open(directory), {}
    settings = bundle.get_detector_info().model_copy(update={"size": 640, "enhancement": "when_dark"})
    info = bundle.info.model_copy(update={"detector": settings})
    detector = Detector(Bundle(bundle.directory, info), device=options.device)
    precision = resolve_precision(settings.precision)[0] if options.device == "cpu" else "float16"
    clock = time.process_time if options.cpu_time else time.perf_counter
    for light, image in (("daylight", frame), ("dark", frame // DARK_DIVISOR)):
        call = partial(detector, image)
        label = f"{directory}: {info.architecture}, {precision}, {light} ({len(call())} boxes)"
        timers[label] = partial(timeit.repeat, call, timer=clock, number=1, repeat=options.calls)
    return timers


def build_peer_timers(peer: subprocess.Popen[str]) -> dict[str, Callable[[], list[float]]]:
    assert peer.stdin and peer.stdout

    def request_timings(label: str) -> list[float]:
        print(label, file=peer.stdin, flush=True)
        return json.loads(peer.stdout.readline())

    return {label: partial(request_timings, label) for label in json.loads(peer.stdout.readline())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", type=Path, help="a daylight one, with smoke in it")
    parser.add_argument("bundles", type=Path, nargs="+")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--peer-python", type=Path, default=Path(".venv-peer/bin/python"))
    parser.add_argument(
        "--peer-weights", type=Path, help="a trained YOLOv8n; without it, the peer has no box to handle"
    )
    parser.add_argument("--peer-cache", type=Path, help="a directory that keeps the peer's exports for later runs")
    parser.add_argument("--calls", type=int, default=25, help="in each round")
    parser.add_argument(
        "--cpu-time", action="store_true", help="CPU time on one core, and only the peer's exports: for a busy machine"
    )
    options = parser.parse_args()
    if options.cpu_time:
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # the peer inherits it
        cv2.setNumThreads(1)

    frame = cv2.resize(read_image(options.photo), (1280, 720))
    with tempfile.TemporaryDirectory() as temporary_directory:
        working_directory = options.peer_cache or temporary_directory
        write_image(Path(working_directory, "images/frame.png"), frame)
        job = {key: getattr(options, key) for key in ("device", "calls", "cpu_time")}
        job["weights"] = str(Path(options.peer_weights or "").resolve())
        command = [options.peer_python.absolute(), Path(__file__).with_name("infer_peer.py"), json.dumps(job)]
        with subprocess.Popen(
            command, cwd=working_directory, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as peer:
            timers = build_peer_timers(peer)
            for directory in options.bundles:
                timers |= build_lookout_timers(directory, frame, options)
            rounds = [{label: statistics.median(timer()) for label, timer in timers.items()} for _ in range(ROUNDS)]

    times = {label: [1000 * timings[label] for timings in rounds] for label in timers}
    medians = {label: statistics.median(timings) for label, timings in times.items()}
    default, fastest = (
        next(iter(medians.values())),
        min(ms for label, ms in medians.items() if label.startswith("Peer ")),
    )
    print("| Model | ms | Range | Against the peer's first row | Against its fastest |\n|---|---|---|---|---|")
    for label, ms in medians.items():
        spread = f"{min(times[label]):.1f} to {max(times[label]):.1f}"
        print(f"| {label} | {ms:.1f} | {spread} | {default / ms:.2f}x | {fastest / ms:.2f}x |")


if __name__ == "__main__":
    main()
