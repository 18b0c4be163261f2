"""A clip: consecutive frames of one fixed view, with what is known about a fire in them."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fire_core.fingerprint import compute_digest, fingerprint_code
from fire_core.logs import show_progress
from fire_core.storage import open_atomic
from fire_core.vision.history import ShakeTracker, StoredFrame, bin_frame
from fire_core.vision.images import Image, read_image


@dataclass(frozen=True, eq=False)
class Clip:
    name: str  # "<source>/<path inside the source>"
    images: tuple[Path, ...]
    digests: tuple[str, ...]  # of the image files
    times: tuple[float, ...]  # seconds, ascending
    size_wh: tuple[int, int]  # of every frame
    ignition_time: float = float("inf")  # frames before it are negatives; later ones without a box are unlabelled
    boxes: dict[int, NDArray[np.float32]] = field(default_factory=dict)  # (N, 4) xyxy smoke boxes, by frame index
    scene: str = ""  # clips and samples of one scene share a split
    # (N, 4) xyxy boxes that a person called false, by frame index. They say nothing about the rest of the frame.
    dismissed_boxes: dict[int, NDArray[np.float32]] = field(default_factory=dict)

    @property
    def negative_count(self) -> int:
        """The number of leading frames that are known to show no fire."""
        return int(np.searchsorted(self.times, self.ignition_time))


class PackedClip:
    """A clip's binned frames and shake offsets, memory-mapped from files that are written on first use."""

    def __init__(self, clip: Clip, max_size: int, directory: Path) -> None:
        code = fingerprint_code(f"{__name__}:{_write_pack.__name__}")
        key = compute_digest(code, repr((max_size, clip.times)), *clip.digests)
        self.files = directory / f"{key}.frames.npy", directory / f"{key}.offsets.npy"
        if not all(file.exists() for file in self.files):
            _write_pack(clip, max_size, *self.files)
        self.clip = clip
        self.frames: Image = np.asarray(np.load(self.files[0], mmap_mode="r"))  # (T, H, W, 3)
        self.offsets_xy: NDArray[np.float64] = np.load(self.files[1])  # (T, 2)
        self.size_wh = np.array(self.frames.shape[2:0:-1])
        scale = np.tile(self.size_wh / clip.size_wh, 2)
        self.boxes = {index: xyxy * scale for index, xyxy in sorted(clip.boxes.items())}  # in binned pixels
        self.dismissed_boxes = {index: xyxy * scale for index, xyxy in sorted(clip.dismissed_boxes.items())}

    def get_frame(self, index: int) -> StoredFrame:
        return StoredFrame(self.clip.times[index], self.frames[index], self.offsets_xy[index])


def pack_clips(clips: Sequence[Clip], max_size: int, directory: Path) -> list[PackedClip]:
    """Return the packed clips. Only new clips are decoded, and the files of all others are deleted."""
    with ThreadPoolExecutor(os.cpu_count()) as executor:
        results = executor.map(lambda clip: PackedClip(clip, max_size, directory), clips)
        packed_clips = list(show_progress(results, "Preparing footage", len(clips)))
    for file in set(directory.glob("*.npy")) - {file for clip in packed_clips for file in clip.files}:
        file.unlink(missing_ok=True)
    return packed_clips


def _write_pack(clip: Clip, max_size: int, frames_file: Path, offsets_file: Path) -> None:
    tracker, offsets_xy = ShakeTracker(), list[NDArray[np.float64]]()
    with open_atomic(frames_file) as file:
        for time, image in zip(clip.times, clip.images, strict=True):
            frame = bin_frame(read_image(image), max_size)
            if not offsets_xy:
                header = {"descr": "|u1", "fortran_order": False, "shape": (len(clip.times), *frame.shape)}
                np.lib.format.write_array_header_1_0(file, header)
            file.write(frame.tobytes())
            offsets_xy.append(tracker.measure_offset(time, frame))
    with open_atomic(offsets_file) as file:
        np.save(file, np.array(offsets_xy))
