"""Manifests, slices and counts of clips."""

import json
import math
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fire_core.data.clip import Clip
from fire_core.fingerprint import compute_digest

MIN_CLIP_FRAME_COUNT = 2  # a single frame shows no change
FOOTAGE_KEY_PREFIX = "footage:"  # of the group key that the frames of one sequence share; stored in ledgers

_BoxesByFrame = dict[int, NDArray[np.float32]]


def build_directory_name(name: str) -> str:
    """Return a portable file name for a camera's `name`. Different names give different results."""
    safe_name = re.sub(r"[^\w-]+", "-", name, flags=re.ASCII)[-100:]
    return name if safe_name == name else f"{safe_name}-{compute_digest(os.fsencode(name))[:8]}"


def write_clips(manifest: Path, clips: Iterable[Clip]) -> None:
    """Write `clips` as JSON Lines. Image paths are relative to `manifest`, so that a workspace can move."""
    manifest.parent.mkdir(parents=True, exist_ok=True)
    with manifest.open("w", encoding="utf-8", newline="\n") as lines:
        for clip in clips:
            record = {
                "name": clip.name,
                "scene": clip.scene,
                "size_wh": clip.size_wh,
                "ignition_time": str(clip.ignition_time),  # JSON has no infinity
                "times": clip.times,
                "images": [Path(os.path.relpath(image, manifest.parent)).as_posix() for image in clip.images],
                "digests": clip.digests,
                "boxes": _encode_boxes(clip.boxes),
            }
            if clip.dismissed_boxes:
                record["dismissed_boxes"] = _encode_boxes(clip.dismissed_boxes)
            lines.write(json.dumps(record) + "\n")


def read_clips(manifest: Path) -> list[Clip]:
    """Read a manifest that `write_clips` wrote. A missing file has no clips."""
    if not manifest.exists():
        return []
    with manifest.open(encoding="utf-8") as lines:
        return [
            Clip(
                name=record["name"],
                images=tuple(Path(os.path.normpath(manifest.parent / image)) for image in record["images"]),
                digests=tuple(record["digests"]),
                times=tuple(record["times"]),
                size_wh=tuple(record["size_wh"]),
                ignition_time=float(record["ignition_time"]),
                boxes=_decode_boxes(record["boxes"]),
                scene=record["scene"],
                dismissed_boxes=_decode_boxes(record.get("dismissed_boxes", {})),
            )
            for record in map(json.loads, lines)
        ]


def _encode_boxes(boxes: _BoxesByFrame) -> dict[int, list[list[float]]]:
    return {index: xyxy.astype(float).round(2).tolist() for index, xyxy in boxes.items()}


def _decode_boxes(encoded: dict[str, list[list[float]]]) -> _BoxesByFrame:
    return {int(index): np.array(xyxy, np.float32) for index, xyxy in encoded.items()}


def _select_boxes(boxes: _BoxesByFrame, indices: Sequence[int]) -> _BoxesByFrame:
    return {position: boxes[index] for position, index in enumerate(indices) if index in boxes}


def slice_clip(clip: Clip, index_groups: Iterable[Sequence[int]]) -> list[Clip]:
    """Return a clip for each group of ascending frame indices, without groups below MIN_CLIP_FRAME_COUNT.

    Only the first slice that has frames after ignition keeps the ignition time, so that one fire counts once.
    """
    slices: list[Clip] = []
    ignition_time = clip.ignition_time
    for indices in index_groups:
        if len(indices) < MIN_CLIP_FRAME_COUNT:
            continue
        is_negative = clip.times[indices[-1]] < clip.ignition_time
        slices.append(
            replace(
                clip,
                images=tuple(clip.images[index] for index in indices),
                digests=tuple(clip.digests[index] for index in indices),
                times=tuple(clip.times[index] for index in indices),
                ignition_time=math.inf if is_negative else ignition_time,
                boxes=_select_boxes(clip.boxes, indices),
                dismissed_boxes=_select_boxes(clip.dismissed_boxes, indices),
            )
        )
        if not is_negative:
            ignition_time = -math.inf
    return slices


def number_clips(clips: Iterable[Clip]) -> list[Clip]:
    """Make the names unique, by appending #2, #3 and so on to repeated ones."""
    counts: dict[str, int] = {}
    numbered = []
    for clip in clips:
        count = counts[clip.name] = counts.get(clip.name, 0) + 1
        numbered.append(clip if count == 1 else replace(clip, name=f"{clip.name}#{count}"))
    return numbered


def get_frame_interval(times: Sequence[float]) -> float:
    """Return the median gap between `times`, which outages do not inflate."""
    return float(np.median(np.diff(times))) if len(times) > 1 else 0.0


def count_footage(clips: Sequence[Clip]) -> dict[str, int]:
    """Return the totals of `clips`, as JSON data."""
    dismissed_count = sum(len(xyxy) for clip in clips for xyxy in clip.dismissed_boxes.values())
    return {
        "clips": len(clips),
        "scenes": len({clip.scene or clip.name for clip in clips}),
        "frames": sum(len(clip.times) for clip in clips),
        "fires": sum(math.isfinite(clip.ignition_time) for clip in clips),
        "boxes": sum(len(xyxy) for clip in clips for xyxy in clip.boxes.values()),
        "negative_seconds": round(sum(clip.negative_count * get_frame_interval(clip.times) for clip in clips)),
        **({"dismissed_boxes": dismissed_count} if dismissed_count else {}),
    }


def describe_footage(counts: dict[str, int]) -> str:
    """Format the result of `count_footage` as one line."""
    frames, clips, fires, boxes = (
        f"{counts[key]:,} {singular if counts[key] == 1 else key}"
        for key, singular in {"frames": "frame", "clips": "clip", "fires": "fire", "boxes": "box"}.items()
    )
    boxes += f", {counts['dismissed_boxes']:,} dismissed" if "dismissed_boxes" in counts else ""
    seconds = counts["negative_seconds"]
    duration = f"{seconds / 3600:,.1f} hours" if seconds >= 7200 else f"{seconds / 60:.3g} minutes"
    return f"{frames} in {clips} ({fires}, {boxes}, {duration} with no fire)"
