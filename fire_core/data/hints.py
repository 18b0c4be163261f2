"""Say why a source has no usable labels, and which command helps.

A hint is a whole command. None makes smoke or fire into background unless the files state that there is none.
"""

import posixpath
import re
import shlex
from collections import Counter
from pathlib import Path

from fire_core.data.archives import ARCHIVE_SUFFIX
from fire_core.data.class_map import ClassNames
from fire_core.data.discovery import SourceFiles, get_stem
from fire_core.data.formats import list_detected_formats
from fire_core.data.formats.directories import get_directory_tags
from fire_core.vision.video import VIDEO_SUFFIXES

NEGATIVES_CAUTION = "--negatives is only for images and footage with no smoke or fire in them"

_LABEL_SUFFIXES = (
    *(".json", ".jsonl", ".ndjson", ".geojson", ".xml", ".txt", ".csv", ".tsv", ".xlsx", ".xls", ".ods"),
    *(".parquet", ".arrow", ".tfrecord", ".record", ".mat", ".npy", ".npz", ".h5", ".pkl", ".zip"),
)
_DOCUMENTATION_STEM = re.compile(r"(readme|licen[cs]e|copying|notice|credits|citation).*")
_MAX_LISTED = 5


def find_possible_label_files(files: SourceFiles) -> list[str]:
    """Return the masks, and the files of any type that labelling tools export."""
    candidates = [
        file for file in files.list_by_suffix(*_LABEL_SUFFIXES) if not _DOCUMENTATION_STEM.fullmatch(get_stem(file))
    ]
    return candidates + files.masks


def describe_missing_images(files: SourceFiles, origin: Path) -> str:
    """Return the command that reads the archives in a directory with no images, as the end of a message."""
    archives = [
        file
        for file in files.list_by_suffix(".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz")
        if ARCHIVE_SUFFIX.search(file)
    ]
    if not archives:
        return ""
    if not origin.is_dir():
        return f". Archives inside an archive are not read: {join_truncated(archives)}"
    return f". To read its archives: {_format_add_command(origin, archives)}"


def _format_add_command(origin: Path, paths: list[str]) -> str:
    return shlex.join(["lookout", "data", "add", *(str(origin.absolute() / path) for path in paths)])


def describe_missing_labels(names: ClassNames, origin: Path, format_name: str | None) -> str:
    """Return why the source that the user named `origin` has no labels and what can be done, for an error message."""
    files, formats = names.files, format_name or ", ".join(list_detected_formats())
    label_files = find_possible_label_files(files)
    unread = f"cannot read {join_truncated(label_files)} as labels of its images"
    if (description := _describe_class_directories(names, origin)) and not format_name:
        return f"{unread}. {description}" if label_files else description
    if label_files:
        return f"{unread}. Export the labels in a supported format ({formats}), with file names that match the images"
    counts = {"image": len(files.images), "video": len(files.list_by_suffix(*VIDEO_SUFFIXES))}
    media = " and ".join(f"{count:,} {kind}{'s' * (count > 1)}" for kind, count in counts.items() if count)
    verb = "has" if sum(counts.values()) == 1 else "have"
    return f"its {media} {verb} no labels in a supported format ({formats}). {NEGATIVES_CAUTION}"


def _describe_class_directories(names: ClassNames, origin: Path) -> str:
    """Return how to read directories such as fire/ and no_fire/, or "" if there are none."""
    image_counts = Counter(map(posixpath.dirname, names.files.images))
    tags = {directory: get_directory_tags(directory, names) for directory in image_counts}
    positives = [directory for directory in tags if names.get_covered_classes(tags[directory])]
    negatives = [directory for directory in tags if any(map(names.is_ignored, tags[directory]))]
    if not (positives or negatives):
        return ""
    counts = [
        f"{directory}/ has {image_counts[directory]:,} images and no boxes" for directory in positives or negatives
    ]
    description = (
        f"{join_truncated(counts)}. A detector trains on boxes or masks, and the verifier also on positives without "
        f"them. To take the directory names as labels: `{names.command} --format directories`"
    )
    if negatives and origin.is_dir():
        command = f"{_format_add_command(origin, negatives)} --negatives"
        description += f". To add only the negatives, once you have checked that they show no smoke or fire: {command}"
    return description


def describe_unlabelled(images: list[str], names: ClassNames, has_backgrounds: bool) -> str:
    """Return one message for the `images` that have no label. `has_backgrounds` says that --backgrounds reads some."""
    subject = "1 image has" if len(images) == 1 else f"{len(images):,} images have"
    advice = "Label them; an empty label marks a negative"
    if has_backgrounds:
        advice = f"They are left out. If they show neither smoke nor fire: {names.command} --backgrounds"
    return f"{subject} no label ({join_truncated(images)}). {advice}"


def join_truncated(items: list[str]) -> str:
    """Return the first few `items`, and the number of the others."""
    remainder = f" and {len(items) - _MAX_LISTED:,} more" if len(items) > _MAX_LISTED else ""
    return ", ".join(items[:_MAX_LISTED]) + remainder
