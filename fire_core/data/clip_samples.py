"""Frames of clips as single labelled images."""

from collections.abc import Sequence

import numpy as np

from fire_core.data.clip import Clip
from fire_core.data.sample import Sample
from fire_core.vision.detections import CLASS_NAMES, Detections


def select_evenly[Item](items: Sequence[Item], count: int) -> list[Item]:
    """Return at most `count` of `items`, at even intervals."""
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def create_frame_sample(clip: Clip, index: int) -> Sample:
    """Return the frame `index` of `clip`, with its smoke boxes."""
    xyxy = clip.boxes.get(index, np.empty((0, 4)))
    boxes = Detections.from_arrays(xyxy, [CLASS_NAMES.index("smoke")] * len(xyxy))
    name = f"{clip.name}/{clip.images[index].name}"
    return Sample(name, clip.images[index], clip.digests[index], clip.size_wh, boxes, scene=clip.scene)


def sample_negative_frames(clips: Sequence[Clip], count: int) -> list[Sample]:
    """Return at most `count` of the frames that are known to show no fire."""
    frames = [(clip, index) for clip in clips for index in range(clip.negative_count) if index not in clip.boxes]
    return [create_frame_sample(*frame) for frame in select_evenly(frames, count)]


def sample_boxed_frames(clips: Sequence[Clip], count: int) -> list[Sample]:
    """Return at most `count` of the frames that have a box."""
    frames = [(clip, index) for clip in clips for index in sorted(clip.boxes) if len(clip.boxes[index])]
    return [create_frame_sample(*frame) for frame in select_evenly(frames, count)]
