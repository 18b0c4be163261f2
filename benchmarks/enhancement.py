"""BF-MSR's time on one core, and its distance from the exact filter, on a directory of images."""

import argparse
import statistics
import timeit
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.exact_retinex import compute_exact_bf_msr
from fire_core.vision.images import find_files, read_image
from fire_core.vision.retinex import apply_bf_msr, compute_psnr

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    files = find_files(parser.parse_args().photos)
    frames = [cv2.resize(read_image(file), (640, 360)) for file in files[:: -(-len(files) // 20)]]
    cv2.setNumThreads(1)
    with threadpool_limits(1):
        times = [
            1000 * statistics.median(timeit.repeat(partial(apply_bf_msr, frame), number=1, repeat=15))
            for frame in frames
        ]
    print(f"{len(frames)} frames of 640x360: median {statistics.median(times):.1f} ms, slowest {max(times):.1f} ms")
    coordinates = tuple(np.random.default_rng(0).integers((360, 640), size=(300, 2)).T)
    psnrs = [
        compute_psnr(apply_bf_msr(frame)[coordinates][None], compute_exact_bf_msr(frame, *coordinates))
        for frame in frames
    ]
    print(f"From the exact filter, at 300 pixels each: median {np.median(psnrs):.1f} dB, worst {min(psnrs):.1f} dB")
