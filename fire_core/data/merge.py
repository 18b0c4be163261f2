"""Merge sources into one list of distinct images, with the features that group them into scenes."""

import json
import shutil
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fire_core.data.clip import Clip
from fire_core.data.corrections import apply_corrections
from fire_core.data.discovery import Problem, get_suffix
from fire_core.data.filenames import check_group_by, get_group_keys
from fire_core.data.footage import number_clips, read_clips, slice_clip, write_clips
from fire_core.data.sample import Sample, read_samples, write_samples
from fire_core.data.sequences import Footage, Frame
from fire_core.data.similarity import Signatures, stack_signatures
from fire_core.data.source import SourceSettings, read_source
from fire_core.errors import LookoutError
from fire_core.logs import log_message
from fire_core.vision.detections import CLASS_NAMES, Detections

_BOX_TOLERANCE_PIXELS = 1.01  # label formats round differently, and Pascal VOC may count from 1


@dataclass(frozen=True)
class MergedData:
    samples: list[Sample]  # includes the positives with no box
    signatures: Signatures
    groups: dict[str, list[str]]  # a sample's name -> its group keys, if it has any
    duplicates: dict[str, list[str]]  # a sample's name -> the names of its exact duplicates
    problems: list[Problem]
    clips: list[Clip]
    frames: list[Sample]  # of the clips; `groups` and `duplicates` cover them too
    frame_signatures: Signatures


def merge_sources(
    sources: Mapping[str, tuple[Path, SourceSettings]], output_directory: Path, cache_directory: Path
) -> None:
    """Write the merged data set. For identical images, the labels of the last of `sources` are used.

    The output bytes depend only on `sources`, their order, and their paths relative to `output_directory`.
    """
    if not sources:
        raise LookoutError("there is no data to merge: lookout data add PATH")
    shutil.rmtree(output_directory / "frames", ignore_errors=True)
    copies: dict[str, list[Sample]] = defaultdict(list)
    signatures, problems, footage = {}, [], {}
    for name, (root, settings) in sorted(sources.items()):
        contents = read_source(name, root, settings, cache_directory)
        problems += contents.problems + check_group_by(contents.image_names, settings.group_by)
        if contents.footage:
            footage[name] = contents.footage
        for sample, signature in [*zip(contents.samples, contents.signatures, strict=True), *contents.unboxed]:
            copies[sample.digest].append(_persist_frame(sample, cache_directory, output_directory))
            signatures[sample.digest] = signature

    samples, groups, duplicates = [], {}, {}
    priorities = {name: index for index, name in enumerate(sources)}
    conflicts = []
    for identical in copies.values():
        selected, image_conflicts = _merge_duplicates(identical, priorities)
        samples.append(selected)
        conflicts += image_conflicts
        if keys := {key for copy in identical for key in get_group_keys(copy.name, sources[copy.source][1].group_by)}:
            groups[selected.name] = sorted(keys)
        if len(identical) > 1:
            duplicates[selected.name] = [copy.name for copy in identical if copy.name != selected.name]
    if conflicts:
        problems += conflicts
        log_message(
            f"Label conflicts between identical images: {len(conflicts):,}, listed in the data report. "
            f"For example, {conflicts[0].file} {conflicts[0].reason}."
        )

    corrections = {name: settings.corrections for name, (_, settings) in sources.items()}
    samples, correction_problems = apply_corrections(samples, duplicates, corrections)
    problems += correction_problems

    ranked_footage = [(footage[name], sources[name][1].group_by) for name in reversed(list(sources)) if name in footage]
    _merge_footage(ranked_footage, groups, duplicates, cache_directory, output_directory)
    write_samples(output_directory / "samples.jsonl", samples)
    np.save(output_directory / "signatures.npy", stack_signatures([signatures[sample.digest] for sample in samples]))
    for file, content in ("groups", groups), ("duplicates", duplicates), ("problems", list(map(asdict, problems))):
        (output_directory / f"{file}.json").write_text(
            json.dumps(content, indent=1) + "\n", encoding="utf-8", newline="\n"
        )


def read_merged(directory: Path) -> MergedData:
    """Read the output of `merge_sources`."""
    groups, duplicates, problems = (
        json.loads((directory / f"{file}.json").read_bytes()) for file in ("groups", "duplicates", "problems")
    )
    samples, signatures = read_samples(directory / "samples.jsonl"), np.load(directory / "signatures.npy")
    clips = read_clips(directory / "clips.jsonl")
    frames = read_samples(directory / "frames.jsonl") if clips else []
    frame_signatures = np.load(directory / "frame_signatures.npy") if clips else signatures[:0]
    problems = [Problem(**problem) for problem in problems]
    return MergedData(samples, signatures, groups, duplicates, problems, clips, frames, frame_signatures)


def _merge_footage(
    sources: list[tuple[Footage, str | None]],
    groups: dict[str, list[str]],
    duplicates: dict[str, list[str]],
    cache_directory: Path,
    output_directory: Path,
) -> None:
    """Write the clips of `sources`, each given with its `group_by`, and add their frames to `groups` and `duplicates`.

    Of identical frames, such as those of a frozen camera, only the first is kept.
    """
    clips = []
    frames: dict[str, Frame] = {}
    for footage, group_by in sources:
        source_frames = iter(footage.frames)
        for clip in footage.clips:
            clip_frames, indices = list(islice(source_frames, len(clip.times))), []
            for index, frame in enumerate(clip_frames):
                name, sample = frame.sample.name, _persist_frame(frame.sample, cache_directory, output_directory)
                clip_frames[index] = replace(frame, sample=sample)
                keys = {footage.groups[name], *get_group_keys(name, group_by)}
                if original := frames.get(sample.digest):
                    duplicates.setdefault(original.sample.name, []).append(name)
                else:
                    frames[sample.digest], groups[name] = clip_frames[index], sorted(keys)
                    indices.append(index)
            clips += slice_clip(replace(clip, images=tuple(frame.sample.image for frame in clip_frames)), [indices])
    clips = number_clips(sorted(clips, key=lambda clip: clip.name))
    selected = [frames[digest] for clip in clips for digest in clip.digests]
    write_clips(output_directory / "clips.jsonl", clips)
    write_samples(output_directory / "frames.jsonl", (frame.sample for frame in selected))
    np.save(output_directory / "frame_signatures.npy", stack_signatures(frame.signature for frame in selected))


def _persist_frame(sample: Sample, cache_directory: Path, output_directory: Path) -> Sample:
    """Copy a video's frame or an embedded image out of `cache_directory`, which may be deleted at any time."""
    if not str(sample.image).startswith(str(cache_directory / "frames")):
        return sample
    frame = output_directory / "frames" / f"{sample.digest}{get_suffix(sample.name)}"
    frame.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(sample.image, frame)
    return replace(sample, image=frame)


def _merge_duplicates(duplicates: list[Sample], priorities: Mapping[str, int]) -> tuple[Sample, list[Problem]]:
    """Return one sample for identical images, and a Problem for each class of a copy whose labels it overrides.

    Each class comes from the highest-priority source that labels it. Within a source the most complete labels are
    preferred, since a missed object is a likelier error than an invented one.
    """
    if len(duplicates) == 1:
        return duplicates[0], []

    def get_rank(sample: Sample) -> tuple[int, int, int, bool]:
        class_count = len({*sample.ground_truth.class_ids.tolist(), *sample.unboxed})
        return priorities[sample.source], class_count, len(sample.labelled), sample.mask is not None

    ranked = sorted(duplicates, key=get_rank, reverse=True)
    boxes, class_ids, labelled, unboxed, conflicts = [], [], [], [], []
    overridden: set[tuple[str, int]] = set()
    for class_id, class_name in enumerate(CLASS_NAMES):
        candidates = [copy for copy in ranked if class_id in copy.labelled or class_id in copy.ground_truth.class_ids]
        # A tag adds nothing to boxes, and overrides only a negative of lower rank.
        first = next((copy for copy in ranked if copy in candidates or class_id in copy.unboxed), None)
        if first and first.unboxed and not (candidates and len(_get_class_boxes(candidates[0], class_id))):
            unboxed.append(class_id)
            reason = f"has no {class_name}, but the identical {first.name} is tagged with it, which is used"
            conflicts += [Problem(copy.name, reason) for copy in candidates]
            overridden.update((copy.name, class_id) for copy in candidates)
            continue
        if not candidates:
            continue
        selected, *others = candidates
        selected_boxes = _get_class_boxes(selected, class_id)
        boxes += selected_boxes.tolist()
        class_ids += [class_id] * len(selected_boxes)
        agreeing = [selected]
        for other in others:
            if difference := _describe_difference(_get_class_boxes(other, class_id), selected_boxes):
                overridden.add((other.name, class_id))
                reason = f"disagrees about {class_name} ({difference}) with the identical {selected.name}"
                conflicts.append(Problem(other.name, f"{reason}, whose labels are used"))
            else:
                agreeing.append(other)
        if not len(selected_boxes):
            reason = f"is tagged as {class_name}, but the identical {selected.name} has none, and its labels are used"
            conflicts += [Problem(copy.name, reason) for copy in ranked if class_id in copy.unboxed]
        if any(class_id in copy.labelled for copy in agreeing):
            labelled.append(class_id)

    # A mask is stale if the boxes derived from it were overridden.
    masks = (
        copy.mask
        for copy in ranked
        if copy.mask and overridden.isdisjoint((copy.name, class_id) for class_id in copy.mask.classes)
    )
    ground_truth = Detections.from_arrays(boxes, class_ids)
    merged = replace(ranked[0], ground_truth=ground_truth, labelled=tuple(labelled), mask=next(masks, None), unboxed=())
    return replace(
        merged, labelled=(), mask=None, unboxed=tuple(unboxed)
    ) if unboxed and not boxes else merged, conflicts


def _get_class_boxes(sample: Sample, class_id: int) -> NDArray[np.float32]:
    return sample.ground_truth.xyxy[sample.ground_truth.class_ids == class_id]


def _describe_difference(boxes: NDArray[np.float32], selected_boxes: NDArray[np.float32]) -> str | None:
    """Describe how two (N, 4) box arrays differ, ignoring order. Return None if they are equal within tolerance."""
    if len(boxes) != len(selected_boxes):
        return f"box count {len(boxes)} versus {len(selected_boxes)}"
    if not len(boxes):
        return None
    distances = np.abs(boxes[:, None] - selected_boxes).max(2)
    max_distance = max(distances.min(0).max(), distances.min(1).max())
    return f"box edges differ by up to {max_distance:.0f} px" if max_distance > _BOX_TOLERANCE_PIXELS else None
