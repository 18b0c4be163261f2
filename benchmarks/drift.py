"""Count the drift flags on calm footage: unchanged, and with a simulated fault in its last hours."""

import argparse
import statistics
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np

from fire_core.data.filenames import parse_timestamp
from fire_core.drift import DriftMonitor, summarize_images
from fire_core.vision.images import Image, find_files, read_image, resize_long_side

FAULT_HOURS = (4, 8, 12, 24)  # before the last frame
FAULTS: dict[str, Callable[[Image], Image]] = {
    "blurred, sigma 2 px of 640": lambda image: cv2.GaussianBlur(image, (0, 0), 2),
    "fogged, 60% opacity": lambda image: cv2.addWeighted(image, 0.4, image, 0, 0.6 * min(255, 1.5 * image.mean())),
    "blacked out": np.zeros_like,
    "panned by 20%": lambda image: np.roll(image, image.shape[1] // 5, 1),
}


def replay_frames(frames: list[tuple[float, Image]], training_summary: dict[str, list[float]]) -> dict[float, bool]:
    """Return, by frame time, whether the camera is flagged after that frame."""
    monitor, flags = DriftMonitor(), {}
    for unix_time, image in frames:
        monitor.record_frame("camera", unix_time, image, 0, False, "")
        flags[unix_time] = monitor.assess_camera("camera", training_summary).is_drifting
    return flags


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cameras", type=Path, nargs="+", help="directories of timestamped frames, two days or more")
    parser.add_argument("--training-images", type=Path, help="a directory of images to compare with")
    options = parser.parse_args()
    training_summary = summarize_images(find_files(options.training_images)) if options.training_images else {}
    print("| Camera | Frames | Flagged | Median delay, h |\n|---|---|---|---|")
    for directory in options.cameras:
        frames = [
            (parse_timestamp(file.stem).unix_time, resize_long_side(read_image(file), 640))
            for file in find_files(directory)
        ]
        flags = replay_frames(frames, training_summary)
        print(f"| {directory.name} | unchanged | after {sum(flags.values())} of {len(flags)} frames | |", flush=True)
        for name, apply_fault in FAULTS.items():
            delays = []
            for hours in FAULT_HOURS:
                start_time = frames[-1][0] - 3600 * hours
                altered = [(time, apply_fault(image) if time >= start_time else image) for time, image in frames]
                flags = replay_frames(altered, training_summary)
                if flags[frames[-1][0]]:
                    delays.append(min(time for time in flags if flags[time] and time >= start_time) - start_time)
            delay = f"{statistics.median(delays) / 3600:.1f}" if delays else ""
            print(f"| {directory.name} | {name} | {len(delays)} of {len(FAULT_HOURS)} faults | {delay} |", flush=True)


if __name__ == "__main__":
    main()
