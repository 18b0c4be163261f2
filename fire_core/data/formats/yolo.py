"""YOLO: a text file per image, with a line per box or polygon, in fractions of the image's size."""

import re
from codecs import BOM_UTF8
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from fire_core.data.class_map import ClassNames
from fire_core.data.discovery import Problem, SourceFiles
from fire_core.data.formats.annotation import (
    Annotation,
    Label,
    Shape,
    Size,
    create_polygon_shape,
    pair_labels_by_name,
    parse_number,
    wrap_label_errors,
)
from fire_core.documents import MAX_IMAGE_LABEL_BYTES, MAX_SETTINGS_BYTES, DocumentError, read_limited, read_text

_KEYPOINT_SHAPE = re.compile(rb"^kpt_shape\s*:\D*(\d{1,9})\D+(\d{1,9})", re.MULTILINE | re.IGNORECASE)


def find_labels(files: SourceFiles, names: ClassNames) -> list[Label | Problem]:
    """Return a label for each text file that has an image's stem."""
    return pair_labels_by_name(
        files, files.list_by_suffix(".txt"), partial(_read_annotation, files.root, names, _read_pose_lengths(files))
    )


def _read_pose_lengths(files: SourceFiles) -> set[int]:
    """Return the value counts of lines with keypoints. Only `kpt_shape` distinguishes them from polygons."""
    lengths = set()
    for file in files.list_by_suffix(".yaml", ".yml"):
        with suppress(DocumentError):  # reading the class names reports it
            shapes = _KEYPOINT_SHAPE.findall(read_limited(files.root / file, MAX_SETTINGS_BYTES).removeprefix(BOM_UTF8))
            lengths |= {4 + int(points) * int(dimensions) for points, dimensions in shapes}
    return lengths


def _read_annotation(root: Path, names: ClassNames, pose_lengths: set[int], file: str, size_wh: Size) -> Annotation:
    shapes = parse_shapes(read_text(root / file, MAX_IMAGE_LABEL_BYTES), names, size_wh, pose_lengths)
    return Annotation(shapes, names.by_id_with_mapped.values())


def parse_shapes(
    text: str, names: ClassNames, size_wh: Size, pose_lengths: Collection[int] = (), prefix: str = ""
) -> list[Shape]:
    """Return the shapes of a label file's `text`. `prefix` starts each shape's location."""
    return [
        create_shape(names.get_name(class_id), values, size_wh, location)
        for location, class_id, values, _ in parse_lines(text, pose_lengths, prefix)
    ]


def parse_lines(
    text: str, pose_lengths: Collection[int] = (), prefix: str = "", has_scores: bool = False
) -> Iterator[tuple[str, int, list[float], float | None]]:
    """Yield each line's location, class id, coordinates, and a model's score if it has one.

    `has_scores` says that a model wrote `text`, so that six coordinates are a tracked box rather than a triangle.
    """
    for line_number, line in enumerate(text.splitlines(), 1):
        if fields := _split_fields(line):
            with wrap_label_errors(location := f"{prefix}line {line_number}"):
                class_id, *values = map(parse_number, fields)
                if len(values) in pose_lengths:
                    del values[4:]
                # A track id follows a box in CVAT, and a score in a tracker's output. 1 may also be a score.
                if (
                    len(values) in (5, 6)
                    and fields[-1].isdigit()
                    and (values[-1] > 1 or (has_scores and len(values) == 6))
                ):
                    values.pop()
                score = values.pop() if len(values) > 4 and len(values) % 2 else None
                if len(values) < 4:
                    raise ValueError(f"{len(fields)} values, where a box has 5 and a polygon 7, 9 and so on")
                if class_id < 0 or not class_id.is_integer():
                    raise ValueError(f"{fields[0]} is not a class id")
                if max(values) > 2:
                    raise ValueError("coordinates must be fractions of the image's size, from 0 to 1")
                if score is not None and not 0 <= score <= 1:
                    raise ValueError(f"the last value, {score:g}, is neither a score from 0 to 1 nor a track id")
            yield location, int(class_id), values, score


def _split_fields(line: str) -> list[str]:
    """Split `line`. Commas are separators only if there is no other separator; otherwise they are decimal commas."""
    fields = [field.rstrip(",") for field in re.findall(r"[^\s;]+", line.partition("#")[0])]
    return [field for field in (fields[0].split(",") if len(fields) == 1 else fields) if field]


def create_shape(name: str, values: list[float], size_wh: Size, location: str) -> Shape:
    """Return the box (centre and size) or the polygon whose coordinates are `values`, in fractions of `size_wh`."""
    if len(values) > 4:
        return create_polygon_shape(name, [np.reshape(values, (-1, 2)) * size_wh], location)
    x, y, width, height = (value * side for value, side in zip(values, size_wh * 2, strict=True))
    return Shape(name, (x - width / 2, y - height / 2, x + width / 2, y + height / 2), location)
