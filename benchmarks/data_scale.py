"""Time and memory to merge and split generated YOLO data sets, from a cold cache.

    python benchmarks/data_scale.py --images 25000 --size 1280x720
    python benchmarks/data_scale.py --images 25000 250000 --size 96x64

A tenth of the images are frames of fixed cameras, and a twentieth are mirrored, resized copies of other images. No
name identifies either, so the fraction found in one scene measures the search for similar images at that scale.
"""

import argparse
import json
import multiprocessing
import resource
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import cv2
import numpy as np

from fire_core.data.ledger import SPLITS
from fire_core.data.merge import merge_sources
from fire_core.data.sample import read_samples
from fire_core.data.source import SourceSettings
from fire_core.data.split import SplitSettings, split_merged
from fire_core.fingerprint import compute_digest

BLOCK_SIZE = 1000
CAMERA_FRAME_COUNT = 100
COPY_COUNT = 50
LABELS = ("", "0 .4 .4 .2 .2\n", "1 .6 .6 .1 .1\n", "0 .4 .4 .2 .2\n1 .6 .6 .1 .1\n")


def get_original_index(index: int) -> int:
    """Return the index of the image whose scene image `index` shows."""
    block_index = index % BLOCK_SIZE
    if block_index < CAMERA_FRAME_COUNT:
        return index - block_index
    return index - COPY_COUNT if block_index >= BLOCK_SIZE - COPY_COUNT else index


def generate_stem(index: int) -> str:
    return compute_digest(str(index))[:16] + "x"


def write_block(root: Path, start: int, stop: int, size_wh: tuple[int, int]) -> None:
    cv2.setNumThreads(1)
    grain = np.random.default_rng(0).integers(0, 16, (*size_wh[::-1], 3), np.uint8)  # gives JPEG a photo's workload
    for index in range(start, stop):
        coarse = np.random.default_rng(get_original_index(index)).integers(0, 230, (18, 24, 3), np.uint8)
        if index % BLOCK_SIZE < CAMERA_FRAME_COUNT:
            coarse = cv2.add(coarse, np.random.default_rng([index, 1]).integers(0, 60, coarse.shape, np.uint8))
        image = cv2.add(cv2.resize(coarse, size_wh), grain)
        if index % BLOCK_SIZE >= BLOCK_SIZE - COPY_COUNT:
            image = cv2.resize(cv2.flip(image, 1), None, fx=0.75, fy=0.75)
        cv2.imwrite(str(root / "images" / f"{generate_stem(index)}.jpg"), image, [cv2.IMWRITE_JPEG_QUALITY, 80])
        (root / "labels" / f"{generate_stem(index)}.txt").write_text(LABELS[get_original_index(index) % len(LABELS)])


def measure_stages(directory: Path, count: int) -> dict[str, float]:
    """Time merge and split. Call it in a new process, so that the peak memory is theirs alone."""
    start, cpu_start = time.perf_counter(), time.process_time()
    sources = {"source": (directory / "source", SourceSettings(classes=["smoke", "fire"]))}
    merge_sources(sources, directory / "merged", directory / "cache")
    merged = time.perf_counter()
    split_merged(directory / "merged", directory / "ledger.jsonl", directory / "splits", SplitSettings())
    result = {
        "merge_s": round(merged - start, 1),
        "split_s": round(time.perf_counter() - merged, 1),
        "wall_s": round(time.perf_counter() - start, 1),
        "cpu_s": round(time.process_time() - cpu_start, 1),
        "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
    }
    scenes_by_stem = {
        sample.image.stem: sample.scene
        for split in SPLITS
        for sample in read_samples(directory / "splits" / f"{split}.jsonl")
    }
    scenes_by_original = defaultdict(list)
    for index in range(count):
        scenes_by_original[get_original_index(index)].append(scenes_by_stem[generate_stem(index)])
    for name, size in ("copies_found", 2), ("cameras_whole", CAMERA_FRAME_COUNT):
        result[name] = round(
            np.mean([len(set(scenes)) == 1 for scenes in scenes_by_original.values() if len(scenes) == size]), 4
        )
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, nargs="+", default=[25_000])
    parser.add_argument("--size", default="1280x720")
    arguments = parser.parse_args()
    width, height = map(int, arguments.size.split("x"))
    spawn = multiprocessing.get_context("spawn")
    for count in arguments.images:
        with tempfile.TemporaryDirectory() as temporary:
            root = Path(temporary, "source")
            for name in "images", "labels":
                (root / name).mkdir(parents=True)
            with ProcessPoolExecutor(mp_context=spawn) as pool:
                blocks = [(start, min(start + BLOCK_SIZE, count)) for start in range(0, count, BLOCK_SIZE)]
                for job in [pool.submit(write_block, root, *block, (width, height)) for block in blocks]:
                    job.result()
            with ProcessPoolExecutor(1, spawn) as pool:
                result = pool.submit(measure_stages, Path(temporary), count).result()
            print(json.dumps({"images": count, "size": arguments.size, **result}), flush=True)


if __name__ == "__main__":
    main()
