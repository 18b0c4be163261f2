"""Split the merged data into train, val and test. An image's split is permanent."""

import json
import re
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

from pydantic import NonNegativeFloat, PositiveFloat
from threadpoolctl import threadpool_limits

from fire_core.data.assignment import assign_splits, build_scene_features, build_scene_name
from fire_core.data.clip import Clip
from fire_core.data.footage import count_footage, number_clips, slice_clip, write_clips
from fire_core.data.footage_assignment import assign_footage
from fire_core.data.ledger import (
    HELD_OUT,
    SPLITS,
    Ledger,
    LedgerEntry,
    SplitFileRow,
    normalise_path,
    read_ledger,
    read_split_file,
    write_ledger,
)
from fire_core.data.merge import MergedData, read_merged
from fire_core.data.sample import KINDS, Sample, count_boxes, write_samples
from fire_core.data.scenes import UNASSIGNED, find_scenes
from fire_core.data.view_groups import get_sequence_key
from fire_core.errors import LookoutError
from fire_core.fingerprint import compute_digest
from fire_core.settings import Settings


class SplitSettings(Settings):
    ratios: tuple[PositiveFloat, NonNegativeFloat, NonNegativeFloat] = (7, 2, 1)  # applied to new scenes only
    seed: int = 0
    file: str | None = None  # a CSV with the columns image, split and, optionally, scene
    resplit: int = 0  # a changed value discards the ledger


# The search is thousands of small matrix products, whose BLAS threads busy-wait on a loaded machine.
@threadpool_limits.wrap(limits=1, user_api="blas")
def split_merged(merged_directory: Path, ledger_path: Path, output_directory: Path, settings: SplitSettings) -> None:
    """Assign the images that the ledger lacks, add them to it, and write a manifest for each split."""
    data = read_merged(merged_directory)
    split_rows = read_split_file(Path(settings.file)) if settings.file else {}
    ledger, notes = _open_ledger(ledger_path, settings.resplit, split_rows)

    new_entries = {}
    # Stills are last, so that a file which is both a still and a frame has the still's name.
    for sample, signature in zip(data.frames + data.samples, [*data.frame_signatures, *data.signatures], strict=True):
        if (entry := ledger.entries.get(sample.digest)) is None:
            entry = ledger.entries[sample.digest] = new_entries[sample.digest] = LedgerEntry("", b"", [])
        entry.name, entry.groups = sample.name, sorted({*entry.groups, *data.groups.get(sample.name, ())})
        entry.signature = signature.tobytes()  # an older entry lacks the extension, or has the wrong orientation
    if settings.file:
        notes += _apply_split_file(settings.file, split_rows, data, new_entries)
    fractions = [ratio / sum(settings.ratios) for ratio in settings.ratios]
    _assign_new_entries(ledger, new_entries, data, fractions, settings.seed)
    write_ledger(ledger_path, ledger)

    members: dict[str, list[Sample]] = {split: [] for split in (*SPLITS, HELD_OUT)}
    unboxed: dict[str, list[Sample]] = {split: [] for split in SPLITS} | {HELD_OUT: members[HELD_OUT]}
    for sample in data.samples:
        entry = ledger.entries[sample.digest]
        (unboxed if sample.unboxed else members)[entry.split].append(replace(sample, scene=entry.scene))
    clips = _group_clips_by_split(data.clips, ledger)
    for split in SPLITS:
        write_samples(output_directory / f"{split}.jsonl", members[split])
        write_samples(output_directory / f"{split}.unboxed.jsonl", unboxed[split])
        write_clips(output_directory / f"{split}.clips.jsonl", clips[split])
    footage = {split: count_footage(clips[split]) for split in SPLITS}
    enabled_splits = [split for split, fraction in zip(SPLITS, fractions, strict=True) if fraction]
    notes += _describe_leaks([ledger.entries[sample.digest] for sample in data.samples + data.frames])
    if held_out_count := len(members[HELD_OUT]):
        notes.append(f"{held_out_count} images are held out, because each links scenes that are in different splits.")
    if held_out_count := len(clips[HELD_OUT]):
        notes.append(f"{held_out_count} clips are held out, because their views are already in more than one split.")
    notes += [f"The {split} split is empty." for split in enabled_splits if data.samples and not members[split]]
    for key, subject in ("fires", "a fire"), ("negative_seconds", "no fire"):
        if any(counts[key] for counts in footage.values()):
            notes += [f"The {s} split lacks footage with {subject}." for s in enabled_splits if not footage[s][key]]
    summary = {
        "splits": {split: _count_samples(members[split]) for split in SPLITS},
        "footage": footage,
        "held_out": [item.name for item in members[HELD_OUT] + clips[HELD_OUT]],
        "notes": notes,
    }
    (output_directory / "summary.json").write_text(json.dumps(summary, indent=1) + "\n", encoding="utf-8", newline="\n")


def _assign_new_entries(
    ledger: Ledger, new_entries: dict[str, LedgerEntry], data: MergedData, fractions: list[float], seed: int
) -> None:
    """Assign footage first, so that it is balanced on its own, and then the stills that show none of its views."""
    # An entry that an earlier run held out stays so, and attracts no new image.
    entries = {key: entry for key, entry in ledger.entries.items() if entry.split != HELD_OUT or key in new_entries}
    unassigned = {digest: entry for digest, entry in new_entries.items() if entry.split == HELD_OUT}
    if unassigned and any(map(get_sequence_key, entries.values())):
        for digest in assign_footage(entries, data.clips, data.samples, fractions, seed):
            del unassigned[digest]
    # Positives with no box are balanced last and on their own, so that they cannot leave a split without boxes.
    unboxed = {sample.digest for sample in data.samples if sample.unboxed}
    for is_unboxed in False, True:
        samples = (sample for sample in data.samples if bool(sample.unboxed) == is_unboxed)
        strata = {id(ledger.entries[sample.digest]): (sample.source, sample.kind) for sample in samples}
        pending = [entry for digest, entry in unassigned.items() if (digest in unboxed) == is_unboxed]
        assign_splits(pending, list(entries.values()), strata, fractions, seed)


def _group_clips_by_split(clips: list[Clip], ledger: Ledger) -> dict[str, list[Clip]]:
    """Return `clips` with their scenes, each divided where its frames' split or time block changes."""
    slices = []
    for clip in clips:
        keys = [(entry.split, entry.camera and entry.scene) for entry in map(ledger.entries.__getitem__, clip.digests)]
        runs = [list(indices) for _, indices in groupby(range(len(keys)), key=keys.__getitem__)]
        slices += slice_clip(replace(clip, name=re.sub(r"#\d+$", "", clip.name)), runs)
    clips_by_split: dict[str, list[Clip]] = {split: [] for split in (*SPLITS, HELD_OUT)}
    for clip in number_clips(slices):
        entry = ledger.entries[clip.digests[0]]
        clips_by_split[entry.split].append(replace(clip, scene=entry.scene))
    return clips_by_split


def _open_ledger(path: Path, resplit: int, split_rows: dict[str, SplitFileRow]) -> tuple[Ledger, list[str]]:
    ledger = read_ledger(path)
    row_texts = (ascii((name, row.split, row.scene)) for name, row in sorted(split_rows.items()))
    split_file = compute_digest(*row_texts) if split_rows else ledger.split_file  # unsetting it keeps the ledger
    if (resplit, split_file) == (ledger.resplit, ledger.split_file):
        return ledger, []
    notes = ["The split was started afresh, so any earlier model may have trained on today's test images."]
    return Ledger(resplit, split_file if split_rows else ""), notes if ledger.entries or resplit else []


def _apply_split_file(
    file: str, split_rows: dict[str, SplitFileRow], data: MergedData, new_entries: dict[str, LedgerEntry]
) -> list[str]:
    """Assign the new images that the split file lists, directly or by directory or video. Return notes."""
    listed, matched_paths = [], set()
    for sample in data.samples + data.frames:
        names = [normalise_path(name) for name in (sample.name, *data.duplicates.get(sample.name, ()))]
        paths = [path for name in names if (path := _find_listed_path(name, split_rows))]
        matched_paths.update(paths)
        if paths and (entry := new_entries.get(sample.digest)):
            # Identical files listed in two splits go to the earlier, which keeps the test set clean.
            rows = [split_rows[path] for path in paths] + [SplitFileRow(entry.split, entry.scene)]
            row = min(rows, key=lambda row: (*SPLITS, HELD_OUT).index(row.split))
            entry.split, entry.scene = row.split, row.scene
            listed.append(entry)
    if not matched_paths:
        example = (data.samples + data.frames)[0].name
        raise LookoutError(f"{file}: lists none of the images. Write their names like {example}")

    if unnamed := [entry for entry in listed if not entry.scene]:
        scenes = defaultdict(list)
        for entry, scene in zip(
            unnamed, find_scenes(build_scene_features(unnamed, [UNASSIGNED] * len(unnamed)))[0].tolist(), strict=True
        ):
            scenes[scene].append(entry)
        for entries in scenes.values():
            name = build_scene_name(entries)
            for entry in entries:
                entry.scene = name
    missing_count = len(split_rows) - len(matched_paths)
    return [f"{missing_count} of the images in {file} are missing or unusable."] if missing_count > 0 else []


def _find_listed_path(name: str, split_rows: dict[str, SplitFileRow]) -> str:
    """Return `name`, or else its innermost directory, that the split file lists; "" if there is none."""
    while name and name not in split_rows:
        name = name.rpartition("/")[0]
    return name


def _count_samples(samples: list[Sample]) -> dict[str, Any]:
    kinds = Counter(sample.kind for sample in samples)
    return {
        "images": len(samples),
        "scenes": len({sample.scene for sample in samples}),
        "kinds": {kind: kinds[kind] for kind in KINDS},
        "boxes": count_boxes(samples),
    }


def _describe_leaks(entries: list[LedgerEntry]) -> list[str]:
    notes = []
    if any(entry.camera for entry in entries):
        notes.append(
            "There were too few cameras to fill three splits, so they are split by day or by time segment. "
            "The scores are for known cameras, and will be lower on a new one."
        )
    splits_by_key = defaultdict(set)
    for entry in entries:
        if entry.split != HELD_OUT and not entry.camera:
            for key in (entry.scene, *entry.groups):
                splits_by_key[key].add(entry.split)
    if leaked_count := sum(len(splits) > 1 for splits in splits_by_key.values()):
        notes.append(
            f"A split file or an earlier grouping has put {leaked_count} of the scenes in more than one split, which "
            "inflates the scores. To split afresh, unset split.file and raise split.resplit."
        )
    return notes
