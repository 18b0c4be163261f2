"""The CPU time and memory of the statistics alone, on synthetic detections: 50 for each image, every image a scene.

python benchmarks/evaluation.py [IMAGES]
"""

import resource
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from fire_core.data.sample import Sample
from fire_core.evaluation.comparison import ComparisonSettings, compare_models
from fire_core.evaluation.matching import Matches
from fire_core.evaluation.report import Report
from fire_core.vision.detections import Detections
from fire_core.vision.images import write_image

THRESHOLDS = {"smoke": 0.3, "fire": 0.3}


def generate_boxes(rng: np.random.Generator, count: int) -> Detections:
    corner = rng.uniform(0, 400, (count, 2))
    xyxy = np.hstack([corner, corner + rng.uniform(20, 200, (count, 2))])
    return Detections.from_arrays(xyxy, rng.integers(2, size=count), 0.35 * rng.random(count) ** 8)


def simulate_detections(rng: np.random.Generator, ground_truth: Detections, error: float) -> Detections:
    detections = generate_boxes(rng, 50)
    detections.xyxy[: len(ground_truth)] = ground_truth.xyxy + rng.uniform(-error, error, ground_truth.xyxy.shape)
    detections.class_ids[: len(ground_truth)], detections.scores[: len(ground_truth)] = (
        ground_truth.class_ids,
        rng.random(len(ground_truth)),
    )
    return detections


def measure_cpu_time(name: str, function: Callable[[], object]) -> None:
    start_time = time.process_time()
    function()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{name}: {time.process_time() - start_time:.1f} s of CPU, {peak:,.0f} MB at the peak so far", flush=True)


def main(images: int, image: Path) -> None:
    rng = np.random.default_rng(0)
    write_image(image, np.full((8, 8, 3), 128, np.uint8))
    samples = [
        Sample(f"{i % 4}/{i}", image, str(i), (640, 640), generate_boxes(rng, i % 3 + i % 2)) for i in range(images)
    ]
    better, worse = ([simulate_detections(rng, sample.ground_truth, error) for sample in samples] for error in (8, 10))

    def run_gate() -> None:
        models = [Matches.from_detections(samples, detections, THRESHOLDS) for detections in (better, worse)]
        compare_models(*models, ComparisonSettings(), {"older": np.arange(images) < images // 2})

    measure_cpu_time("gate", run_gate)
    measure_cpu_time("report", lambda: Report.from_detections(samples, better, THRESHOLDS).to_json())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(int(sys.argv[1]) if sys.argv[1:] else 25_000, Path(temporary_directory, "grey.png"))
