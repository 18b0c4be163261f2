"""Count what sources hold, for `data add` and `data check`."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from fire_core.data.discovery import NO_LABEL_REASON
from fire_core.data.footage import count_footage, describe_footage
from fire_core.data.sample import count_boxes
from fire_core.data.source import SourceContents


def summarise_readings(all_contents: Iterable[SourceContents]) -> dict[str, Any]:
    """Return the total counts and the problems of several sources, as JSON data."""
    all_contents = list(all_contents)
    samples = [sample for contents in all_contents for sample in contents.samples]
    clips = [clip for contents in all_contents for clip in contents.clips]
    unboxed_count = sum(len(contents.unboxed) for contents in all_contents)
    return {
        "images": len(samples),
        "negatives": sum(len(sample.ground_truth) == 0 for sample in samples),
        "masks": sum(sample.mask is not None for sample in samples),
        "boxes": count_boxes(samples),
        **({"unboxed_positives": unboxed_count} if unboxed_count else {}),
        **({"footage": count_footage(clips)} if clips else {}),
        "problems": [problem for contents in all_contents for problem in _list_problems(contents)],
    }


def _list_problems(contents: SourceContents) -> list[dict[str, Any]]:
    """Return the problems as JSON data, with one for all the images that have no label, which lists them as `files`."""
    problems = [asdict(problem) for problem in contents.problems if problem.reason != NO_LABEL_REASON]
    if files := [problem.file for problem in contents.problems if problem.reason == NO_LABEL_REASON]:
        problems.append({"file": files[0], "reason": contents.unlabelled_message, "files": files})
    return problems


def describe_counts(summary: dict[str, Any]) -> str:
    """Format the result of `summarise_readings` as one line."""
    boxes = " and ".join(f"{count:,} {label}" for label, count in summary["boxes"].items())
    images = f"{summary['images']:,} images ({summary['negatives']:,} negatives, {summary['masks']:,} with masks)"
    parts = [f"{images}, {boxes} boxes"] if summary["images"] else []
    if "unboxed_positives" in summary:
        parts.append(f"{summary['unboxed_positives']:,} positives with no box")
    if "footage" in summary:
        parts.append(describe_footage(summary["footage"]))
    return ", ".join([*parts, f"{len(summary['problems']):,} problems"])
