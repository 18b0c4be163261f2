"""Test clips with a simulated ignition, for judging a change model on footage that has few or no fires."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fire_core.data.clip import Clip
from fire_core.data.plumes import Plume, blend_smoke, find_skyline, sample_smoke_colour
from fire_core.fingerprint import compute_digest
from fire_core.vision.images import read_image, write_image

MIN_FRAME_COUNT, MAX_FRAME_COUNT = 8, 24  # of a simulated clip, whose fire starts in the middle

_MIN_FRAME_INTERVAL = 50  # seconds; faster footage is subsampled
_REFERENCE_WIDTH = 640  # above it, plumes are scaled with the frame
_DENSITY_RANGE = 0.25, 1.5  # the peak optical density five minutes after ignition


def simulate_fires(clips: Sequence[Clip], fire_count: int, output_directory: Path) -> list[Clip]:
    """Return `fire_count` seeded clips that add a plume to negative frames of `clips`, or none if all are too short."""
    rng = np.random.default_rng(0)
    backgrounds = [(clip, indices) for clip in clips if len(indices := _subsample_negatives(clip)) >= MIN_FRAME_COUNT]
    order, fires = rng.permutation(len(backgrounds)), []
    for number in range(fire_count if backgrounds else 0):
        clip, indices = backgrounds[order[number % len(order)]]
        start = rng.integers(max(1, len(indices) - MAX_FRAME_COUNT + 1))
        fires.append(_add_plume(rng, clip, indices[start : start + MAX_FRAME_COUNT], output_directory / str(number)))
    return fires


def _subsample_negatives(clip: Clip) -> list[int]:
    indices: list[int] = []
    for index in range(clip.negative_count):
        if not indices or clip.times[index] - clip.times[indices[-1]] >= _MIN_FRAME_INTERVAL:
            indices.append(index)
    return indices


def _add_plume(rng: np.random.Generator, clip: Clip, indices: list[int], directory: Path) -> Clip:
    images, times = [clip.images[index] for index in indices], [clip.times[index] for index in indices]
    first_index, (width, height) = len(indices) // 2, clip.size_wh
    ignition_time = (times[first_index - 1] + times[first_index]) / 2
    frames = np.stack([read_image(image) for image in images[: first_index : first_index // 4]])
    x, scale = int(rng.uniform(0.1, 0.9) * width), max(1, width / _REFERENCE_WIDTH)
    skyline = find_skyline(frames)[x]
    y = int(skyline + rng.uniform(0.02, 0.4) * (height - 1 - skyline))
    plume = Plume.sample(rng, (x, y), (times[-1] - ignition_time) / 60, scale)
    background = frames[-1, max(0, y - 6) : y + 1, max(0, x - 3) : x + 4].mean((0, 1), np.float32)
    colour = sample_smoke_colour(rng, background, min(1, float(frames[-1].mean()) / 60))
    gain = rng.uniform(*_DENSITY_RANGE) / max(float(plume.render_density(rng, 5, (height, width)).max()), 1e-3)
    for index in range(first_index, len(images)):
        frame = read_image(images[index]).astype(np.float32)
        density = plume.render_density(rng, (times[index] - ignition_time) / 60, (height, width)) * np.float32(gain)
        images[index] = directory / f"{index}.png"  # lossless, so that only the plume differs from the original
        write_image(images[index], (frame + blend_smoke(frame, density, colour)).round().clip(0, 255).astype(np.uint8))
    digests = tuple(compute_digest(image.read_bytes()) for image in images)
    box = np.array([[x - 16 * scale, y - 24 * scale, x + 16 * scale, y]], np.float32)
    name = f"simulated/{directory.name}"
    return Clip(name, tuple(images), digests, tuple(times), clip.size_wh, ignition_time, {first_index: box}, clip.scene)
