"""Assign new images to splits: with the ledger entries that they resemble, or else by balancing whole scenes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fire_core.data import time_segments
from fire_core.data.filenames import parse_date
from fire_core.data.ledger import HELD_OUT, SPLITS, LedgerEntry
from fire_core.data.sample import KINDS
from fire_core.data.scenes import UNASSIGNED, SceneFeatures, find_scenes, find_similar_scenes
from fire_core.data.similarity import (
    BASE_SIGNATURE_BYTES,
    Indices,
    compute_paired_similarity,
    find_components,
    stack_signatures,
)
from fire_core.fingerprint import compute_digest

Stratum = tuple[str, str]  # source and kind, where "" matches any
StratumCounts = Counter[Stratum]

TOTAL = ("", "")
_POSITIVES = ("", "positive")
_SOURCE_WEIGHT = 0.3  # spreading a source matters less than balancing the classes
_MIN_FILL_FRACTION = 1 / 3  # of a split's target count
_SUFFICIENT_COUNT = 100  # a stratum with this count in a split is never underfilled

MIN_COPY_SIMILARITY = 0.99
_SEGMENTED_CAMERA = len(SPLITS)  # the split index of images whose camera spans the splits by design


def balance_splits(
    scenes: Sequence[StratumCounts],
    assigned: Sequence[StratumCounts],
    required_strata: Sequence[Stratum],
    fractions: Sequence[float],
    optional_strata: Sequence[Stratum] = (),
) -> tuple[list[int], int]:
    """Return each scene's split index, and how many of `required_strata` are underfilled, summed over the splits.

    `assigned` has each split's counts so far. Largest first, each scene goes where it adds least to the
    chi-squared distance from the target `fractions`. Scenes then move to fill the required and `optional_strata`.
    """
    totals: StratumCounts = Counter()
    for counts in (*assigned, *scenes):
        totals.update(counts)
    split_counts = [counts.copy() for counts in assigned]
    strata = [*required_strata, *optional_strata]
    enabled_splits = [split for split, fraction in enumerate(fractions) if fraction > 0]

    def compute_cost(counts: StratumCounts, split: int) -> float:
        return (
            sum(
                (_SOURCE_WEIGHT if key[0] else 1) * count * (2 * split_counts[split][key] + count) / totals[key]
                for key, count in counts.items()
                if key != _POSITIVES  # the kinds already count them
            )
            / fractions[split]
        )

    def find_underfilled(counts: StratumCounts, split: int) -> set[Stratum]:
        minimum_fraction = _MIN_FILL_FRACTION * fractions[split]
        return {key for key in strata if counts[key] < min(minimum_fraction * totals[key], _SUFFICIENT_COUNT)}

    choices = [0] * len(scenes)
    largest_first = sorted(range(len(scenes)), key=lambda index: (-scenes[index][TOTAL], -scenes[index].total()))
    for index in largest_first:
        choices[index] = min(enabled_splits, key=lambda split: compute_cost(scenes[index], split))
        split_counts[choices[index]].update(scenes[index])

    # A scene that exceeds a split's target is better than an underfilled split or a segmented camera.
    for split in enabled_splits:
        for stratum in strata:
            for index in reversed(largest_first):
                if stratum not in find_underfilled(split_counts[split], split):
                    break
                counts, donor = scenes[index], choices[index]
                remainder = split_counts[donor] - counts
                if donor != split and counts[stratum] and find_underfilled(remainder, donor).isdisjoint(counts):
                    split_counts[donor], choices[index] = remainder, split
                    split_counts[split] += counts
    return choices, sum(len(find_underfilled(split_counts[s], s) & {*required_strata}) for s in enabled_splits)


@dataclass
class Scene:
    entries: list[LedgerEntry]
    camera: str = ""  # set if this is a time segment of a camera
    joined_entry: LedgerEntry | None = None  # an assigned image whose scene this one joins


def build_scene_name(entries: Iterable[LedgerEntry]) -> str:
    """Return the first image's name with a digest of its signature, since another image can reuse a name."""
    first = min(entries, key=lambda entry: entry.name)
    return f"{first.name}@{compute_digest(first.signature[:BASE_SIGNATURE_BYTES])[:6]}"


def build_scene_features(entries: Sequence[LedgerEntry], split_indices: Sequence[int]) -> SceneFeatures:
    """Return the inputs of `find_scenes` for `entries`."""
    names, groups = [entry.name for entry in entries], [entry.groups for entry in entries]
    return SceneFeatures(
        names, stack_signatures([entry.signature for entry in entries]), groups, np.array(split_indices, np.int64)
    )


def assign_splits(
    new_entries: list[LedgerEntry],
    old_entries: list[LedgerEntry],
    strata: Mapping[int, Stratum],
    fractions: Sequence[float],
    seed: int,
) -> None:
    """Set the split and scene of `new_entries`. `strata` has, by `id`, the entries whose image is present."""
    if not new_entries:
        return
    old_entries = [entry for entry in old_entries if entry.split != HELD_OUT]
    entries = new_entries + old_entries
    split_indices = [UNASSIGNED] * len(new_entries) + [
        _SEGMENTED_CAMERA if entry.camera else SPLITS.index(entry.split) for entry in old_entries
    ]
    features = build_scene_features(entries, split_indices)
    cameras = defaultdict(list)
    for entry in old_entries:
        if entry.camera:
            cameras[entry.camera].append(entry)
    timelines = {camera: time_segments.Timeline(frames) for camera, frames in cameras.items()}

    unassigned = []
    for members, links in _find_assignable_scenes(features):
        scene_entries = [entries[index] for index in members]
        if not len(links):
            unassigned.append(Scene(scene_entries))
        elif not (linked_entry := entries[links[0, 1]]).camera:
            for entry in scene_entries:
                copy_assignment(entry, linked_entry)
        else:
            copies = links[compute_paired_similarity(features.signatures, links) >= MIN_COPY_SIMILARITY]
            originals = {id(entries[index]): entries[other] for index, other in copies}
            timeline = timelines[linked_entry.camera]
            for entry in scene_entries:
                original = None if parse_date(entry.name) else originals.get(id(entry))
                if neighbour := timeline.find_neighbour(entry) or original:
                    copy_assignment(entry, neighbour)
            remaining = [entry for entry in scene_entries if entry.split == HELD_OUT]
            unassigned += [
                Scene(part, linked_entry.camera)
                for part in time_segments.split_by_day(remaining, len(timeline.entries))
            ]

    def count_strata(members: Iterable[LedgerEntry]) -> StratumCounts:
        counts: StratumCounts = Counter()
        for source, kind in (strata[id(entry)] for entry in members if id(entry) in strata):
            counts.update([(source, kind), ("", kind), TOTAL] + [_POSITIVES] * (kind != KINDS[0]))
        return counts

    groupings = _generate_groupings(unassigned, old_entries)
    assign_scenes(groupings, entries, count_strata, [_POSITIVES, TOTAL], fractions, seed)


def copy_assignment(entry: LedgerEntry, linked_entry: LedgerEntry) -> None:
    """Put `entry` in the split and scene of `linked_entry`."""
    entry.split, entry.scene, entry.camera = linked_entry.split, linked_entry.scene, linked_entry.camera


def _find_assignable_scenes(features: SceneFeatures) -> Iterator[tuple[Indices, Indices]]:
    """Yield each scene of new images with its links, which all lead to one split. Other images stay held out."""
    for members, links in _find_new_scenes(features):
        if len(set(features.split_indices[links[:, 1]].tolist())) < 2:
            yield members, links
            continue
        # Without the images that link to two splits, the scene may separate into pieces that each link to one.
        linked_indices, linked_split_counts = np.unique(
            np.unique(np.c_[links[:, 0], features.split_indices[links[:, 1]]], axis=0)[:, 0], return_counts=True
        )
        rest = np.setdiff1d(members, linked_indices[linked_split_counts > 1])
        for piece, _ in _find_new_scenes(features.select_rows(rest)) if len(rest) else ():
            piece_links = links[np.isin(links[:, 0], rest[piece])]
            if len(set(features.split_indices[piece_links[:, 1]].tolist())) < 2:
                yield rest[piece], piece_links


def _find_new_scenes(features: SceneFeatures) -> Iterator[tuple[Indices, Indices]]:
    scenes, links = find_scenes(features)
    members, rows = defaultdict(list), defaultdict(list)
    for index in np.flatnonzero(features.split_indices == UNASSIGNED).tolist():
        members[scenes[index]].append(index)
    for row, scene in enumerate(scenes[links[:, 0]].tolist()):
        rows[scene].append(row)
    for scene, indices in members.items():
        yield np.array(indices), links[rows[scene]] if scene in rows else links[:0]


def _generate_groupings(scenes: list[Scene], old_entries: list[LedgerEntry]) -> Iterator[list[Scene]]:
    """Yield groupings of the same images, from the coarsest, which is the safest against leaks, to the finest."""
    yield _join_similar_scenes(scenes, old_entries)
    yield scenes
    for split_entries in time_segments.split_by_day, time_segments.split_by_time:
        parts = []
        for scene in scenes:
            if len(scene.entries) < time_segments.SEGMENT_COUNT:
                parts.append(scene)
            else:
                camera = scene.camera or build_scene_name(scene.entries)
                parts += [Scene(part, camera) for part in split_entries(scene.entries)]
        yield parts


def _join_similar_scenes(scenes: list[Scene], old_entries: list[LedgerEntry]) -> list[Scene]:
    unsegmented = [scene.entries for scene in scenes if not scene.camera]
    assigned = defaultdict(list)
    for entry in old_entries:
        if not entry.camera:
            assigned[entry.scene, entry.split].append(entry)
    all_scenes = [*unsegmented, *assigned.values()]
    partners = find_similar_scenes([stack_signatures(entry.signature for entry in entries) for entries in all_scenes])
    # Only new scenes pick a partner, and one each, so no group can reach two assigned scenes.
    links = np.array([link for link in partners.items() if link[0] < len(unsegmented)], np.int64).reshape(-1, 2)
    joined: dict[int, Scene] = defaultdict(lambda: Scene([]))
    for index, group in enumerate(find_components(links, len(all_scenes)).tolist()):
        if index < len(unsegmented):
            joined[group].entries += unsegmented[index]
        elif group in joined:
            joined[group].joined_entry = all_scenes[index][0]
    return [*joined.values(), *(scene for scene in scenes if scene.camera)]


def assign_scenes(
    groupings: Iterable[list[Scene]],
    entries: list[LedgerEntry],
    count_strata: Callable[[Iterable[LedgerEntry]], StratumCounts],
    required_strata: Sequence[Stratum],
    fractions: Sequence[float],
    seed: int,
    optional_strata: Sequence[Stratum] = (),
) -> None:
    """Apply the first grouping with the fewest underfilled strata. `entries` includes the assigned ones."""
    assigned = [count_strata(entry for entry in entries if entry.split == split) for split in SPLITS]
    attempts = []
    for scenes in groupings:
        split_counts = [counts.copy() for counts in assigned]
        for scene in scenes:
            if scene.joined_entry:
                split_counts[SPLITS.index(scene.joined_entry.split)].update(count_strata(scene.entries))
        unassigned = [(build_scene_name(scene.entries), scene) for scene in scenes if not scene.joined_entry]
        unassigned.sort(key=lambda named: compute_digest(ascii((seed, named[0]))))
        choices, underfilled_count = balance_splits(
            [count_strata(scene.entries) for _, scene in unassigned],
            split_counts,
            required_strata,
            fractions,
            optional_strata,
        )
        attempts.append((underfilled_count, scenes, unassigned, choices))
        if not underfilled_count:
            break
    _, scenes, unassigned, choices = min(attempts, key=lambda attempt: attempt[0])
    for (name, scene), split in zip(unassigned, choices, strict=True):
        for entry in scene.entries:
            entry.split, entry.scene, entry.camera = SPLITS[split], name, scene.camera
    for scene in scenes:
        for entry in scene.entries:
            if scene.joined_entry:
                copy_assignment(entry, scene.joined_entry)
