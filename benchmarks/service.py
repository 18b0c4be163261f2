"""Measure the service's rate against the detector's, then soak-test it with invalid requests and a promotion."""

import argparse
import io
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import PIL.Image
import psutil

from fire_core import Detector
from fire_core.inference.bundle import Bundle
from fire_core.vision.images import find_files
from pipelines.serving.admission import MAX_UPLOAD_BYTES, THREAD_COUNT
from pipelines.workspace import layout
from pipelines.workspace.files import write_link

CLIENT_COUNT = 32
MONITORING_ROUND_SIZE = 40  # requests
BOUNDARY = "5f0c1d9a7b3e48c2a6d4"
LOOKOUT = Path(sys.executable).with_name("lookout")


class Service:
    """Each thread keeps a connection of the standard library's client, which leaves the most CPU to the server."""

    def __init__(self, port: int, process: psutil.Process) -> None:
        self.port, self._local = port, threading.local()
        self._processes = [process, *process.children(recursive=True)]

    def post_form(self, form: bytes) -> tuple[int, dict[str, Any]]:
        if not hasattr(self._local, "connection"):
            self._local.connection = HTTPConnection("127.0.0.1", self.port, timeout=120)
        headers = {"Content-Type": f"multipart/form-data; boundary={BOUNDARY}"}
        self._local.connection.request("POST", "/detect", form, headers)
        response = self._local.connection.getresponse()
        return response.status, json.load(response)

    def get_cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self._processes)

    def get_resident_mib(self) -> float:
        return sum(process.memory_info().rss for process in self._processes) / 1024**2


def encode_form(image: bytes, camera: str = "") -> bytes:
    camera_part = f'--{BOUNDARY}\r\nContent-Disposition: form-data; name="camera"\r\n\r\n{camera}\r\n' if camera else ""
    part_header = f'--{BOUNDARY}\r\nContent-Disposition: form-data; name="image"; filename="a.jpg"\r\n\r\n'
    return (camera_part + part_header).encode() + image + f"\r\n--{BOUNDARY}--\r\n".encode()


def link_champion(workspace: Path, bundle: Bundle) -> None:
    write_link(workspace / layout.CHAMPION, Path(bundle.directory.name))


@contextmanager
def run_service(workspace: Path, checkout: Path | None = None) -> Iterator[Service]:
    """Start `lookout serve`, with the code in `checkout` or else the installed code."""
    environment = os.environ | ({"PYTHONPATH": str(checkout.resolve())} if checkout else {})
    with subprocess.Popen(
        [LOOKOUT, "serve", "--port", "0"], cwd=workspace, env=environment, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield Service(
                int(re.search(r"127\.0\.0\.1:(\d+)", process.stdout.readline())[1]), psutil.Process(process.pid)
            )
        finally:
            process.terminate()


def measure_rates(service: Service, detector: Detector, images: list[bytes], rounds: int, count: int) -> None:
    """Print the rate of each method. They alternate, so that a change in machine load affects all of them."""
    forms = {image: encode_form(image) for image in images}
    client = httpx.Client(base_url=f"http://127.0.0.1:{service.port}", trust_env=False, timeout=120)

    def post_image(image: bytes) -> None:
        assert service.post_form(forms[image])[0] == 200

    single_thread, multi_thread = "In process, 1 thread", f"In process, {THREAD_COUNT} threads"
    methods: dict[str, tuple[Callable[[bytes], object], int, str]] = {
        single_thread: (detector.report, 1, single_thread),
        "HTTP, 1 client": (post_image, 1, single_thread),
        "HTTP, 1 httpx client": (
            lambda image: client.post("/detect", files={"image": image}).raise_for_status(),
            1,
            single_thread,
        ),
        multi_thread: (detector.report, THREAD_COUNT, multi_thread),
        "HTTP, 4 clients": (post_image, 4, multi_thread),
        f"HTTP, {CLIENT_COUNT} clients": (post_image, CLIENT_COUNT, multi_thread),
    }
    measurements: dict[str, list[tuple[float, float, float]]] = {name: [] for name in methods}
    for _ in range(rounds + 1):
        for name, (call, threads, _) in methods.items():
            start = time.perf_counter(), service.get_cpu_seconds(), time.process_time()
            run_in_threads(lambda index, call=call: call(images[index % len(images)]), count, threads)
            end = time.perf_counter(), service.get_cpu_seconds(), time.process_time()
            wall, server_ms, client_ms = ((after - before) / count for before, after in zip(start, end, strict=True))
            measurements[name].append((1 / wall, 1000 * server_ms, 1000 * client_ms))
    medians = {name: [*map(statistics.median, zip(*rows[1:], strict=True))] for name, rows in measurements.items()}
    print("| Way | Images/s | Of in-process | Server CPU, ms | Caller CPU, ms |\n|---|---|---|---|---|")
    for name, (rate, server_ms, client_ms) in medians.items():
        paired_rounds = zip(measurements[name][1:], measurements[methods[name][2]][1:], strict=True)
        fraction = statistics.median(row[0] / in_process[0] for row, in_process in paired_rounds)
        print(f"| {name} | {rate:.0f} | {fraction:.0%} | {server_ms:.2f} | {client_ms:.2f} |")


def measure_monitoring_cost(service: Service, baseline: Service | None, images: list[bytes], rounds: int) -> None:
    """Print the rate and CPU time with and without `camera`, relative to `baseline` or else to no `camera`.

    The cases alternate in short rounds and in rotating order, and each ratio is the median of the rounds' own.
    """
    forms = [encode_form(image) for image in images]
    camera_forms = [encode_form(image, f"camera-{index % 8}") for index, image in enumerate(images)]
    cases = {"Baseline checkout": (baseline, forms)} if baseline else {}
    cases |= {"Without `camera`": (service, forms), "With `camera`": (service, camera_forms)}

    def measure_round(server: Service, round_forms: list[bytes], client_count: int) -> tuple[float, float]:
        def post_form(index: int) -> None:
            assert server.post_form(round_forms[index % len(round_forms)])[0] == 200

        start_time, start_cpu_seconds = time.perf_counter(), server.get_cpu_seconds()
        run_in_threads(post_form, MONITORING_ROUND_SIZE, client_count)
        rate = MONITORING_ROUND_SIZE / (time.perf_counter() - start_time)
        return rate, 1000 * (server.get_cpu_seconds() - start_cpu_seconds) / MONITORING_ROUND_SIZE

    print("\n| Clients | Case | Images/s | Of the first | Server CPU, ms | Images per CPU second, of the first |")
    print("|---|---|---|---|---|---|")
    for client_count in (1, 4):
        names, measurements = deque(cases), {name: [] for name in cases}
        for _ in range(rounds + 1):  # the first round warms up
            for name in names:
                measurements[name].append(measure_round(*cases[name], client_count))
            names.rotate()
        results = {name: np.array(rows[1:]).T for name, rows in measurements.items()}
        first_rates, first_cpu_ms = next(iter(results.values()))
        for name, (rates, cpu_ms) in results.items():
            print(
                f"| {client_count} | {name} | {np.median(rates):.0f} | {np.median(rates / first_rates):.1%} "
                f"| {cpu_ms.mean():.2f} | {first_cpu_ms.mean() / cpu_ms.mean():.1%} |"
            )


def run_in_threads(call: Callable[[int], object], count: int, threads: int) -> None:
    indices = iter(range(count))

    def run_worker() -> None:
        for index in indices:
            call(index)

    with ThreadPoolExecutor(threads) as pool:
        for worker in [pool.submit(run_worker) for _ in range(threads)]:
            worker.result()


def run_soak_test(
    service: Service, detectors: list[Detector], images: list[bytes], count: int, promote_model: Callable[[], None]
) -> bool:
    """Return whether every invalid request got a 4xx, and every valid one the in-process result of its model."""
    oversized_image = io.BytesIO()
    PIL.Image.new("1", (9000, 9000)).save(oversized_image, "PNG")
    invalid_images = {
        "empty": b"",
        "truncated": images[0][: len(images[0]) // 2],
        "not an image": b"not an image" * 1000,
        "too many bytes": bytes(MAX_UPLOAD_BYTES),
        "too many pixels": oversized_image.getvalue(),
    }
    invalid_forms = [(kind, encode_form(image)) for kind, image in invalid_images.items()]
    valid_forms = [(encode_form(image), [detector.report(image) for detector in detectors]) for image in images]
    outcomes: list[tuple[str, int, str, bool]] = []
    memory: dict[int, float] = {}

    def send_request(index: int) -> None:
        if index == count // 2:
            promote_model()
        if index % 10 == 9:
            kind, form = invalid_forms[index // 10 % len(invalid_forms)]
            status, response = service.post_form(form)
            outcomes.append((kind, status, response.get("error", ""), 400 <= status < 500 and bool(response["error"])))
        else:
            form, expected = valid_forms[index % len(valid_forms)]
            status, response = service.post_form(form)
            outcomes.append(("good", status, response.get("model") or response["error"], response in expected))
        if (index + 1) % (count // 10) == 0:
            memory[index + 1] = service.get_resident_mib()

    start = time.perf_counter()
    run_in_threads(send_request, count, CLIENT_COUNT)
    print(f"\n{count:,} requests from {CLIENT_COUNT} clients in {time.perf_counter() - start:.0f} s\n")
    print("| Request | Status | Model or reason | Right | Count |\n|---|---|---|---|---|")
    for outcome, outcome_count in sorted(Counter(outcomes).items()):
        print("|", " | ".join(map(str, [*outcome, outcome_count])), "|")
    print("\nResident MiB after each tenth:", ", ".join(f"{memory[index]:.0f}" for index in sorted(memory)))
    models = {name for kind, _, name, _ in outcomes if kind == "good"}
    return all(is_correct for *_, is_correct in outcomes) and models == {detector.name for detector in detectors}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images_directory", type=Path, help="a directory of camera JPEGs")
    parser.add_argument("--model", default="champion")
    parser.add_argument("--promoted", help="the model that takes over in the soak; by default a copy of the first")
    parser.add_argument("--rounds", type=int, default=15, help="of the rates; 0 skips them")
    parser.add_argument("--images", type=int, default=200, help="in each round")
    parser.add_argument("--monitoring-rounds", type=int, default=30, help="of the cost of monitoring; 0 skips it")
    parser.add_argument(
        "--baseline", type=Path, help="another checkout, such as one without monitoring, to compare with"
    )
    parser.add_argument("--soak", type=int, default=10_000, help="requests; 0 skips it")
    options = parser.parse_args()
    images = [file.read_bytes() for file in find_files(options.images_directory)]
    with tempfile.TemporaryDirectory() as temporary_directory:
        workspace = Path(temporary_directory)
        bundles = [
            Bundle.find(model).copy_to(workspace / layout.REGISTERED / str(version), version=version)
            for version, model in enumerate((options.model, options.promoted or options.model), 1)
        ]
        detectors = [Detector(bundle) for bundle in bundles]
        link_champion(workspace, bundles[0])
        with run_service(workspace) as service:
            if options.monitoring_rounds:
                with run_service(workspace, options.baseline) if options.baseline else nullcontext() as baseline:
                    measure_monitoring_cost(service, baseline, images, options.monitoring_rounds)
            if options.rounds:
                measure_rates(service, detectors[0], images, options.rounds, options.images)
            if options.soak and not run_soak_test(
                service, detectors, images, options.soak, lambda: link_champion(workspace, bundles[1])
            ):
                sys.exit("The soak failed.")


if __name__ == "__main__":
    main()
