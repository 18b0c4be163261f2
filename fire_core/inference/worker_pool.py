"""Running a detector on many image files in worker processes, each on its own cores. As a script, it is one worker.

One inference uses many cores poorly, and decoding and suppression use one, so throughput needs several detectors.
Workers are plain subprocesses because `multiprocessing` would import, and so rerun, the calling script.
"""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from itertools import cycle, islice
from pathlib import Path

from fire_core.errors import LookoutError
from fire_core.vision.detections import SCORE_FLOOR, Detections

MIN_IMAGES_PER_WORKER = 300  # fewer take less time than a worker needs to start and compile its graphs
MAX_WORKERS = 8  # each holds its own compiled graphs in memory

DetectorFactory = Callable[[], Callable[[Path, float], Detections]]


def choose_worker_count(image_count: int) -> int:
    """Return how many workers `image_count` images justify. Below 2, the caller should detect in its own process."""
    core_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1
    return min(core_count, MAX_WORKERS, image_count // MIN_IMAGES_PER_WORKER)


def detect_in_workers(
    build_detector: DetectorFactory, files: Sequence[Path], worker_count: int
) -> Iterator[Detections]:
    """Yield each file's detections down to SCORE_FLOOR, in order. `build_detector` must be picklable."""
    cores = sorted(os.sched_getaffinity(0))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with ExitStack() as stack:
        workers = []
        for _ in range(worker_count):
            command = [sys.executable, "-P", "-m", __name__]
            worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        for index, worker in enumerate(workers):
            assert worker.stdin
            pickle.dump(cores[index % len(cores) :: worker_count], worker.stdin)
            pickle.dump((build_detector, files[index::worker_count]), worker.stdin)
            worker.stdin.close()
        for worker in islice(cycle(workers), len(files)):
            assert worker.stdout
            try:
                result = pickle.load(worker.stdout)
            except (EOFError, pickle.UnpicklingError) as error:
                raise LookoutError(f"a prediction worker exited with status {worker.wait()}") from error
            if isinstance(result, Exception):
                raise result
            yield result


def _run_worker() -> None:
    for signal_number in (signal.SIGINT, signal.SIGPIPE):  # exit without a traceback when the parent does
        signal.signal(signal_number, signal.SIG_DFL)
    os.sched_setaffinity(0, pickle.load(sys.stdin.buffer))  # before OpenVINO and OpenCV size their thread pools
    build_detector, files = pickle.load(sys.stdin.buffer)
    with os.fdopen(os.dup(1), "wb") as results:
        os.dup2(2, 1)  # a library's output would corrupt the results
        try:
            detector = build_detector()
            for file in files:
                pickle.dump(detector(file, SCORE_FLOOR), results)
                results.flush()
        except (LookoutError, OSError) as error:
            pickle.dump(error, results)


if __name__ == "__main__":
    _run_worker()
