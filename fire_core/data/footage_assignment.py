"""Assign new footage, and the stills that show its views, to splits: by view, or else by day or by time block."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

import numpy as np

from fire_core.data.assignment import TOTAL, Scene, StratumCounts, assign_scenes, build_scene_name, copy_assignment
from fire_core.data.clip import Clip
from fire_core.data.filenames import parse_date, parse_timestamp
from fire_core.data.footage import get_frame_interval
from fire_core.data.ledger import HELD_OUT, SPLITS, LedgerEntry
from fire_core.data.sample import Sample
from fire_core.data.similarity import compute_similarity, stack_signatures
from fire_core.data.view_groups import get_assignment, get_sequence_key, group_by_view

_FIRES = TOTAL  # so that the views with the most fires are assigned first
_NEGATIVE_MINUTES, _STILLS = ("footage", "negative minutes"), ("stills", "positive")
# Clips with no fire bring nights and bad weather, which val needs for its thresholds, but justify no split by day.
_FIRE_FREE_MINUTES = ("footage", "minutes in clips with no fire")
_FIRE_LEAD_SECONDS = 3600  # frames from this long before an ignition are never divided from the fire
_MIN_UNIX_TIME = 1e8  # a lower time counts from the start of an undated video
_MIN_COPY_LAYOUT = 0.97
_CHUNK_SIZE = 1024


@dataclass(frozen=True, slots=True)
class _FrameRecord:
    day: str  # an ISO date, or the name of an undated video
    time: float
    fire: str  # the clip's name, if the frame must stay with its fire
    counts: StratumCounts


def assign_footage(
    entries: Mapping[str, LedgerEntry],
    clips: Sequence[Clip],
    stills: Sequence[Sample],
    fractions: Sequence[float],
    seed: int,
) -> set[str]:
    """Assign the `entries` whose split is HELD_OUT and that show a view of any footage. Return their digests.

    They stay held out if the view is already in two splits.
    """
    records = {id(entries[digest]): record for digest, record in _describe_frames(clips, entries) if digest in entries}
    images = {digest: image for clip in clips for digest, image in zip(clip.digests, clip.images, strict=True)}
    images |= {sample.digest: sample.image for sample in stills}
    positive_ids = {id(entries[s.digest]) for s in stills if s.digest in entries and not s.is_negative}
    handled_digests: set[str] = set()
    scenes, followers = [], []
    for group in group_by_view(entries, images, clips):
        handled_digests.update(digest for digest in group if entries[digest].split == HELD_OUT)
        members = [entries[digest] for digest in group]
        assigned = [entry for entry in members if entry.split != HELD_OUT]
        unassigned = [entry for entry in members if entry.split == HELD_OUT]
        if len(set(map(get_assignment, assigned))) > 1:
            continue
        if assigned and not assigned[0].camera:
            for entry in unassigned:
                copy_assignment(entry, assigned[0])
            continue
        frames = [entry for entry in unassigned if id(entry) in records]
        targets = [entry for entry in members if get_sequence_key(entry)]
        followers += _match_stills([entry for entry in unassigned if id(entry) not in records], targets, records)
        if assigned:
            _follow_assigned_days(frames, assigned, records)
            remaining = [entry for entry in frames if entry.split == HELD_OUT]
            scenes += [Scene(day, assigned[0].camera) for day in _split_by_day(remaining, records)]
        else:
            scenes.append(Scene(frames))

    still_counts = Counter(id(frame) for still, frame in followers if id(still) in positive_ids)

    def count_strata(members: Iterable[LedgerEntry]) -> StratumCounts:
        counts: StratumCounts = Counter()
        for key in map(id, members):
            counts.update(records[key].counts if key in records else {})
            counts[_STILLS] += still_counts[key]
        return +counts

    # Stills of other views can fill the splits afterwards, unless they are the minority.
    required_strata = [_FIRES, _NEGATIVE_MINUTES] + [_STILLS] * (2 * still_counts.total() > len(positive_ids))
    groupings = _generate_groupings(scenes, records, fractions)
    reviewed_ids = {id(entries.get(clip.digests[index])) for clip in clips for index in clip.dismissed_boxes}
    assign_scenes(
        (_pin_to_train(grouping, reviewed_ids) for grouping in groupings),
        list(entries.values()),
        count_strata,
        required_strata,
        fractions,
        seed,
        [_FIRE_FREE_MINUTES],
    )
    for still, frame in followers:
        copy_assignment(still, frame)
    return handled_digests


def _pin_to_train(scenes: list[Scene], reviewed_ids: set[int]) -> list[Scene]:
    """Assign the scenes that have a dismissed box to train, since elsewhere the verdict would teach nothing."""
    for scene in scenes:
        if not reviewed_ids.isdisjoint(map(id, scene.entries)):
            scene.joined_entry = LedgerEntry("", b"", [], SPLITS[0], build_scene_name(scene.entries), scene.camera)
    return scenes


def _describe_frames(clips: Sequence[Clip], entries: Mapping[str, LedgerEntry]) -> Iterator[tuple[str, _FrameRecord]]:
    for clip in clips:
        interval_minutes, negative_count = get_frame_interval(clip.times) / 60, clip.negative_count
        has_fire, fire_day = math.isfinite(clip.ignition_time), None
        for index, (digest, time) in enumerate(zip(clip.digests, clip.times, strict=True)):
            day = clip.name.partition("#")[0]
            if time >= _MIN_UNIX_TIME:
                name = entries[digest].name if digest in entries else ""
                day = parse_date(name) or datetime.fromtimestamp(time).date().isoformat()
            if is_with_fire := has_fire and time >= clip.ignition_time - _FIRE_LEAD_SECONDS:
                day = fire_day = fire_day or day
            minutes = math.ceil((index + 1) * interval_minutes) - math.ceil(index * interval_minutes)
            counts = Counter({_NEGATIVE_MINUTES: minutes * (index < negative_count)})
            counts[_FIRE_FREE_MINUTES] = minutes * (clip.ignition_time == math.inf)
            counts[_FIRES] = int(has_fire and index == negative_count)
            yield digest, _FrameRecord(day, time, clip.name if is_with_fire else "", counts)


def _find_most_similar(queries: list[LedgerEntry], targets: list[LedgerEntry]) -> Iterator[tuple[LedgerEntry, float]]:
    """Yield, for each of `queries`, the target with the highest layout correlation, and that correlation."""
    target_signatures = stack_signatures(entry.signature for entry in targets)
    for start in range(0, len(queries), _CHUNK_SIZE):
        signatures = stack_signatures(entry.signature for entry in queries[start : start + _CHUNK_SIZE])
        scores = compute_similarity(signatures, target_signatures)
        yield from zip((targets[index] for index in scores.argmax(1)), scores.max(1).tolist(), strict=True)


def _match_stills(
    stills: list[LedgerEntry], frames: list[LedgerEntry], records: Mapping[int, _FrameRecord]
) -> list[tuple[LedgerEntry, LedgerEntry]]:
    """Pair each still with the most similar frame, of the same day if its name has a date that has frames."""
    frames_by_day, stills_by_day = defaultdict(list), defaultdict(list)
    for frame in frames:
        frames_by_day[records[id(frame)].day if id(frame) in records else parse_date(frame.name)].append(frame)
    for still in stills:
        stills_by_day[parse_date(still.name)].append(still)
    return [
        (still, frame)
        for day, members in stills_by_day.items()
        for still, (frame, _) in zip(
            members, _find_most_similar(members, (day and frames_by_day.get(day)) or frames), strict=True
        )
    ]


def _follow_assigned_days(
    frames: list[LedgerEntry], assigned: list[LedgerEntry], records: Mapping[int, _FrameRecord]
) -> None:
    """Assign each of `frames` like the `assigned` image of the same day that is nearest in time, if there is one."""
    timelines: dict[str, list[tuple[float, LedgerEntry]]] = defaultdict(list)
    undated = []
    for entry in assigned:
        if record := records.get(id(entry)):
            timelines[record.day].append((record.time, entry))
        elif day := parse_date(entry.name):
            timestamp = parse_timestamp(entry.name.rpartition("/")[2])
            timelines[day].append(((timestamp and timestamp.unix_time) or 0.0, entry))
        elif frames:
            undated.append(entry)
    for entry, (frame, layout) in zip(undated, _find_most_similar(undated, frames), strict=True):
        if layout >= _MIN_COPY_LAYOUT:
            timelines[records[id(frame)].day].append((records[id(frame)].time, entry))
    for timeline in timelines.values():
        timeline.sort(key=lambda item: item[0])
    for frame in frames:
        record = records[id(frame)]
        if timeline := timelines[record.day]:
            index = bisect_left(timeline, record.time, key=lambda item: item[0])
            _, nearest = min(timeline[max(index - 1, 0) : index + 1], key=lambda item: abs(item[0] - record.time))
            copy_assignment(frame, nearest)


def _generate_groupings(
    scenes: list[Scene], records: Mapping[int, _FrameRecord], fractions: Sequence[float]
) -> Iterator[list[Scene]]:
    """Yield `scenes` as whole views, then divided into days, then into time blocks."""
    yield scenes
    cameras = [(scene.camera or build_scene_name(scene.entries), scene.entries) for scene in scenes]
    yield [Scene(day, camera) for camera, frames in cameras for day in _split_by_day(frames, records)]
    yield [Scene(block, camera) for camera, frames in cameras for block in _split_by_time(frames, records, fractions)]


def _split_by_day(frames: list[LedgerEntry], records: Mapping[int, _FrameRecord]) -> list[list[LedgerEntry]]:
    days = defaultdict(list)
    for frame in frames:
        days[records[id(frame)].day].append(frame)
    return list(days.values())


def _split_by_time(
    frames: list[LedgerEntry], records: Mapping[int, _FrameRecord], fractions: Sequence[float]
) -> list[list[LedgerEntry]]:
    """Return each fire, and one contiguous block per split, since a change model needs a frame's history.

    The block with train's fraction is the last, so that frames added later on that day extend it.
    """
    fires = defaultdict(list)
    for frame in sorted(frames, key=lambda frame: (records[id(frame)].day, records[id(frame)].time)):
        fires[records[id(frame)].fire].append(frame)
    others = fires.pop("", [])
    bounds = np.round(np.cumsum([0, *fractions[::-1]]) * len(others)).astype(int)
    blocks = [others[bounds[index] : bounds[index + 1]] for index in range(len(SPLITS))]
    return [*fires.values(), *filter(None, blocks)]
