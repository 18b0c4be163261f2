"""Build clips from the frames of a footage source: their times, their views, and which of them are negatives.

A sequence is the frames of one video, or those in one directory that have the same text before their timestamp.
"""

import math
import posixpath
import re
import struct
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import groupby, pairwise

import numpy as np
from PIL.ExifTags import IFD, Base

from fire_core.data.clip import Clip
from fire_core.data.discovery import Problem, get_stem
from fire_core.data.filenames import parse_ignition_time, parse_timestamp
from fire_core.data.footage import FOOTAGE_KEY_PREFIX, MIN_CLIP_FRAME_COUNT, get_frame_interval, slice_clip
from fire_core.data.sample import ALL_CLASSES, Sample
from fire_core.data.similarity import compute_paired_similarity, stack_signatures
from fire_core.vision.detections import CLASS_NAMES
from fire_core.vision.images import open_header, read_image
from fire_core.vision.views import ViewRecognizer, ViewSignature

_SMOKE = CLASS_NAMES.index("smoke")
_VIDEO_FRAME = re.compile(r".*_frame_(\d{9,})\.jpg")  # milliseconds from the video's start
_SIGNED_OFFSET = re.compile(r"\d{10}_[+-]\d+\.")
_IGNITION_TOLERANCE_SECONDS = 60  # between the ignition times that the names of one sequence give
_MAX_GAP_SECONDS = 3600  # a clip ends at a gap that exceeds both this and _MAX_GAP_INTERVALS frame intervals
_MAX_GAP_INTERVALS = 5
_FIRE_SECONDS = 3600  # no frame is a negative for this long after a box, since labellers miss faint smoke
_CERTAIN_VIEW_SIMILARITY = 0.8  # layout correlation at which consecutive frames need no decoding to compare views
_UNLABELLED_REASON = "nothing says whether some frames show a fire, so they are not negatives. If they show none, "


@dataclass(frozen=True, slots=True)
class Frame:
    sample: Sample  # `labelled` is empty if the frame has no label
    signature: bytes
    is_video_frame: bool
    time: float = math.nan
    ignition_time: float | None = None  # from the name
    dismissed_boxes: tuple[list[float], ...] = ()  # xyxy

    @property
    def recording(self) -> str:
        """The directory or the video, as "<source>/<path>"."""
        return posixpath.dirname(self.sample.name)


@dataclass(frozen=True)
class Footage:
    clips: list[Clip]
    frames: list[Frame]  # those of each clip, in the same order
    problems: list[Problem]
    groups: dict[str, str]  # a frame's name -> the group key of its sequence


def build_footage(frames: Sequence[Frame], negatives: bool, suspect_recordings: Collection[str]) -> Footage:
    """Return the clips in `frames`.

    `negatives` applies to each directory or video in which no box or name shows a fire. It does not apply to
    `suspect_recordings`, in which a label was unreadable.
    """
    footage = Footage([], [], [], {})
    sequences = dict(_find_sequences(frames, footage.problems))
    fire_recordings = {
        frame.recording
        for sequence in sequences.values()
        for frame in sequence
        if frame.ignition_time is not None and frame.time >= frame.ignition_time
    }
    fire_recordings.update(suspect_recordings, (frame.recording for frame in frames if len(frame.sample.ground_truth)))
    for key, sequence in sequences.items():
        recording = sequence[0].recording
        is_negative = negatives and recording not in fire_recordings
        clip_count = len(footage.clips)
        for view_frames in _separate_views(sequence):
            for clip, clip_frames in _build_clips(_drop_repeated_times(view_frames, footage.problems), is_negative):
                footage.clips.append(clip)
                for index, frame in enumerate(clip_frames):
                    labelled = ALL_CLASSES if index < clip.negative_count else ()
                    footage.frames.append(replace(frame, sample=replace(frame.sample, labelled=labelled)))
                    footage.groups[frame.sample.name] = FOOTAGE_KEY_PREFIX + key
        unlabelled_clips = (clip for clip in footage.clips[clip_count:] if not (clip.boxes or clip.dismissed_boxes))
        if any(clip.ignition_time == -math.inf for clip in unlabelled_clips):
            hint = "move them to a directory that has no fire" if negatives else "use --negatives"
            footage.problems.append(Problem(recording, _UNLABELLED_REASON + hint))
    accounted_names = footage.groups.keys() | {problem.file for problem in footage.problems}
    footage.problems.extend(
        Problem(frame.sample.name, "no frame close to it in time has the same view, size and kind of label")
        for frame in frames
        if frame.sample.name not in accounted_names
    )
    return footage


def _find_sequences(frames: Sequence[Frame], problems: list[Problem]) -> Iterator[tuple[str, list[Frame]]]:
    """Yield each sequence's key and its frames in time order. Frames with no time are added to `problems`."""
    by_camera = defaultdict(list)
    for frame in frames:
        stem = "" if frame.is_video_frame else get_stem(frame.sample.name)
        timestamp = parse_timestamp(stem)
        by_camera[f"{frame.recording}/{stem[: timestamp.start_index] if timestamp else ''}"].append(frame)
    for camera, camera_frames in by_camera.items():
        by_ignition: dict[float | None, list[Frame]] = defaultdict(list)
        for frame in _add_times(camera_frames):
            if math.isnan(frame.time):
                problems.append(Problem(frame.sample.name, "has no time, in its name or in its EXIF data"))
            else:
                by_ignition[frame.ignition_time].append(frame)
        sequences = {camera: by_ignition.pop(None, [])}
        first_ignition_time = -math.inf
        for ignition_time in sorted(time for time in by_ignition if time is not None):
            if ignition_time > first_ignition_time + _IGNITION_TOLERANCE_SECONDS:
                first_ignition_time = ignition_time
            sequences.setdefault(f"{camera}@{first_ignition_time:.0f}", []).extend(by_ignition[ignition_time])
        yield from (
            (key, sorted(members, key=lambda frame: frame.time)) for key, members in sequences.items() if members
        )


def _add_times(frames: list[Frame]) -> list[Frame]:
    """Return `frames` with times from their names or, if that distinguishes more of them, from EXIF."""

    def count_distinct_times(timed_frames: list[Frame]) -> int:
        return len({frame.time for frame in timed_frames if not math.isnan(frame.time)})

    named = list(map(_add_name_time, frames))
    # Unless some name has a sign, the number after the time may be a counter or milliseconds.
    if not any(frame.ignition_time and _SIGNED_OFFSET.search(frame.sample.name) for frame in named):
        named = [replace(frame, ignition_time=None) for frame in named]
    if count_distinct_times(named) == len(frames) or any(frame.ignition_time is not None for frame in named):
        return named
    from_exif = [replace(frame, time=_read_exif_time(frame.sample)) for frame in frames]
    return max(named, from_exif, key=count_distinct_times)


def _add_name_time(frame: Frame) -> Frame:
    name, offset = frame.sample.name, 0.0
    if frame.is_video_frame and (match := _VIDEO_FRAME.fullmatch(name)):
        name, offset = frame.recording, int(match[1]) / 1000
    stem = get_stem(name)
    # The date may be the directory's name, as in 2024-07-01/10-00-00.jpg.
    for text in stem, f"{posixpath.basename(posixpath.dirname(name))} {stem}":
        if (timestamp := parse_timestamp(text)) and timestamp.unix_time is not None:
            return replace(frame, time=timestamp.unix_time + offset, ignition_time=parse_ignition_time(stem))
    return replace(frame, time=offset if frame.is_video_frame else math.nan)


def _read_exif_time(sample: Sample) -> float:
    """Return the Unix time at which the image was taken, or NaN. It is local time unless EXIF gives an offset."""
    try:
        exif = open_header(sample.image.read_bytes(), sample.name).getexif()
        tags = {**exif, **exif.get_ifd(IFD.Exif)}
        text, fraction, zone = (
            str(tags.get(tag, "")).strip("\0 :")
            for tag in (Base.DateTimeOriginal, Base.SubsecTimeOriginal, Base.OffsetTimeOriginal)
        )
        text = text or str(tags.get(Base.DateTime)).strip("\0 ")
        return datetime.fromisoformat(f"{text[:10].replace(':', '-')}{text[10:]}.{fraction or 0}{zone}").timestamp()
    except (SyntaxError, ValueError, TypeError, OSError, struct.error):
        return math.nan


def _separate_views(frames: list[Frame]) -> list[list[Frame]]:
    """Group `frames` by size and by view, which the watcher's recogniser decides wherever the layout changes."""
    pairs = np.c_[: len(frames) - 1, 1 : len(frames)]
    similarities = compute_paired_similarity(stack_signatures(frame.signature for frame in frames), pairs)
    # Names with an ignition time state that the frames are one view, however much the smoke hides.
    is_changed = (similarities < _CERTAIN_VIEW_SIMILARITY) & (frames[0].ignition_time is None)
    recognizer = ViewRecognizer()
    view = recognizer.assign_view(read_image(frames[0].sample.image))[0] if is_changed.any() else None
    groups = defaultdict(list)
    for index, frame in enumerate(frames):
        if view and index and is_changed[index - 1]:
            if index > 1 and not is_changed[index - 2]:  # the recogniser has not seen the previous frame
                signature = ViewSignature.from_image(read_image(frames[index - 1].sample.image))
                view.signature = signature if signature.is_textured else view.signature
            view = recognizer.assign_view(read_image(frame.sample.image))[0]
        groups[view, frame.sample.size_wh].append(frame)
    return list(groups.values())


def _drop_repeated_times(frames: list[Frame], problems: list[Problem]) -> list[Frame]:
    distinct = frames[:1]
    for frame in frames[1:]:
        if frame.time > distinct[-1].time:
            distinct.append(frame)
        else:
            problems.append(Problem(frame.sample.name, f"has the same time and view as {distinct[-1].sample.name}"))
    return distinct


def _build_clips(frames: list[Frame], is_negative: bool) -> Iterator[tuple[Clip, list[Frame]]]:
    """Yield the clips of one view, each with its frames."""
    if frames[0].ignition_time is not None:
        # A box overrides a name that puts the ignition after it.
        times = [frame.time for frame in frames if len(frame.sample.ground_truth)]
        runs = [(frames, min(times + [frame.ignition_time or math.inf for frame in frames]))]
    else:
        max_gap = max(_MAX_GAP_SECONDS, _MAX_GAP_INTERVALS * get_frame_interval([frame.time for frame in frames]))
        starts = [index for index in range(1, len(frames)) if frames[index].time - frames[index - 1].time > max_gap]
        parts = [frames[start:stop] for start, stop in pairwise([0, *starts, len(frames)])]
        runs = [run for part in parts for run in ([(part, math.inf)] if is_negative else _split_by_labels(part))]
    for run, ignition_time in runs:
        samples = [frame.sample for frame in run]
        boxes = (sample.ground_truth.xyxy[sample.ground_truth.class_ids == _SMOKE] for sample in samples)
        clip = Clip(
            name=run[0].recording,
            images=tuple(sample.image for sample in samples),
            digests=tuple(sample.digest for sample in samples),
            times=tuple(frame.time for frame in run),
            size_wh=samples[0].size_wh,
            ignition_time=ignition_time,
            boxes={index: xyxy for index, xyxy in enumerate(boxes) if len(xyxy)},
            dismissed_boxes={
                index: np.array(frame.dismissed_boxes, np.float32)
                for index, frame in enumerate(run)
                if frame.dismissed_boxes
            },
        )
        yield from ((complete_clip, run) for complete_clip in slice_clip(clip, [range(len(run))]))


def _split_by_labels(frames: list[Frame]) -> list[tuple[list[Frame], float]]:
    """Return runs of `frames` with their ignition times. That is known only where negatives precede a box."""
    states, last_box_time = [], -math.inf
    for frame in frames:
        if len(frame.sample.ground_truth):
            last_box_time = frame.time
        is_fire = frame.time - last_box_time <= _FIRE_SECONDS
        states.append("fire" if is_fire else "negative" if _SMOKE in frame.sample.labelled else "unknown")
    runs: list[tuple[list[Frame], float]] = []
    for state, members in groupby(zip(states, frames, strict=True), key=lambda pair: pair[0]):
        run = [frame for _, frame in members]
        if state == "negative" and len(run) >= MIN_CLIP_FRAME_COUNT:
            runs.append((run, math.inf))
        elif runs and runs[-1][1] == math.inf and state == "fire":
            runs[-1] = runs[-1][0] + run, run[0].time
        elif runs and runs[-1][1] == -math.inf:
            runs[-1][0].extend(run)
        else:
            runs.append((run, -math.inf))
    return runs
