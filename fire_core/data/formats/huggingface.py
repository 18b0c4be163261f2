"""Hugging Face: a row per image, in `metadata.jsonl` beside the images or in Parquet files that may embed them."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from fire_core.data import parquet
from fire_core.data.class_map import ClassNames, list_negated_names
from fire_core.data.discovery import Problem, SourceFiles, get_stem, get_suffix
from fire_core.data.formats.annotation import (
    MAX_OVERHANG,
    Annotation,
    BadLabelError,
    Label,
    Record,
    Shape,
    Size,
    UnlabelledError,
    create_listed_label,
    parse_number,
    parse_size,
    wrap_label_errors,
)
from fire_core.data.formats.yolo import parse_shapes
from fire_core.documents import MAX_LABEL_BYTES, DocumentError, parse_json, read_text
from fire_core.errors import LookoutError
from fire_core.vision.images import IMAGE_SUFFIXES

_NAME_KEYS = ("file_name", "image_name", "filename", "image_path")
_OBJECT_KEYS = ("objects", "annotations")
_BOX_KEYS = ("bbox", "bboxes", "boxes")
_CLASS_KEYS = ("category", "categories", "category_id", "label", "labels", "class", "classes")
_LABEL_KEYS = (*_OBJECT_KEYS, *_BOX_KEYS, *_CLASS_KEYS)
_SHARD_NUMBER = re.compile(r"-?\d{4,5}(-of-\d{5}.*)?$")


def find_labels(files: SourceFiles, names: ClassNames, is_xyxy: bool = False) -> Iterator[Label | Problem]:
    """Yield a label for each row. A box is x, y, width and height in pixels or, if `is_xyxy`, two corners."""
    used_names = set(files.images)
    for file in files.list_by_suffix(".jsonl", ".parquet"):
        try:
            table = _read_table(files, names, file, is_xyxy)
            with wrap_label_errors("not a Hugging Face data set"):
                labels = list(table.create_labels(used_names))
            yield from labels
        except (BadLabelError, DocumentError) as error:
            yield Problem.from_error(file, error)


find_corner_labels = partial(find_labels, is_xyxy=True)


def _read_table(files: SourceFiles, names: ClassNames, file: str, is_xyxy: bool) -> "_Table":
    path, is_embedded = files.root / file, False
    features: Record = {}
    if get_suffix(file) == ".parquet":
        columns, image_column, features = parquet.read_layout(path)
        is_embedded = image_column is not None
        if not set(columns) & set(_LABEL_KEYS):
            raise BadLabelError(f"has none of the label columns {', '.join(_LABEL_KEYS)}")
        keys = (*_NAME_KEYS, "image.path", "width", "height", *_LABEL_KEYS)
        rows = list(parquet.iterate_rows(path, [key for key in keys if key in columns]))
    elif get_stem(file) == "metadata":
        lines = enumerate(re.split(r"\r\n?|\n", read_text(path, MAX_LABEL_BYTES)), 1)
        rows = [parse_json(line, path, number) for number, line in lines if line.strip()]
        if not any(isinstance(row, dict) and row.keys() & set(_LABEL_KEYS) for row in rows):
            rows = []  # captions
    else:
        rows = []
    return _Table(files, names, file, rows, is_embedded, _find_class_names(features), is_xyxy)


def _find_class_names(feature: Any, key: str = "") -> list[str]:
    """Return the names of the ClassLabel under a class key of Hugging Face's `features`, an object's first."""
    if isinstance(feature, dict) and key in _CLASS_KEYS and isinstance(feature.get("names"), list):
        return list(map(str, feature["names"]))
    if isinstance(feature, dict):
        children = [(feature[name], name) for name in _LABEL_KEYS if name in feature] + [(feature.get("feature"), key)]
    else:
        children = [(child, key) for child in feature] if isinstance(feature, list) else []
    return next((names for child in children if (names := _find_class_names(*child))), [])


def _get_first(record: Record, keys: tuple[str, ...]) -> Any:
    return next((record[key] for key in keys if record.get(key) is not None), None)


def _list_objects(row: Record) -> list[tuple[Any, Any]] | None:
    """Return each box with its class, from parallel lists or a list of objects. Return None if there is no list."""
    objects = _get_first(row, _OBJECT_KEYS)
    if isinstance(objects, list):
        return [(_get_first(each, _BOX_KEYS), _get_first(each, _CLASS_KEYS)) for each in objects]
    record = objects if isinstance(objects, dict) else row
    if (boxes := _get_first(record, _BOX_KEYS)) is None:
        return None
    if len(classes := _get_first(record, _CLASS_KEYS) or [0] * len(boxes)) != len(boxes):
        raise ValueError(f"{len(boxes)} boxes have {len(classes)} classes")
    return list(zip(boxes, classes, strict=True))


@dataclass
class _Table:
    files: SourceFiles
    names: ClassNames
    file: str
    rows: list[Record]
    is_embedded: bool
    feature_names: list[str]
    is_xyxy: bool

    def create_labels(self, used_names: set[str]) -> Iterator[Label | Problem]:
        """Yield a label for each row. The names that embedded images are given are added to `used_names`."""
        stem = posixpath.splitext(self.file)[0]
        for index, row in enumerate(self.rows):
            name, read = (
                _get_first(row, _NAME_KEYS) or (row.get("image") or {}).get("path"),
                partial(self._read_row, index),
            )
            if not self.is_embedded:
                yield create_listed_label(self.files, name or f"row {index + 1}", self.file, read)
                continue
            name = "/".join(part for part in re.split(r"[\\/]", str(name or "")) if part.strip("."))
            name = name or f"{posixpath.basename(stem)}-{index + 1}"
            name += "" if get_suffix(name) in IMAGE_SUFFIXES else ".jpg"
            # One camera's images are in many shards, and only those of one directory are grouped by name.
            if (image := posixpath.join(_SHARD_NUMBER.sub("", stem), name)) in used_names:
                image = f"{stem}/{index + 1}/{name}"
            used_names.add(image)
            yield Label(image, self.file, read, row_index=index)

    @cached_property
    def _names_by_id(self) -> dict[int, str]:
        return self.names.complete_names(dict(enumerate(self.feature_names)), self.file)

    def _get_name(self, value: Any) -> str:
        if value is None:
            raise KeyError("category")
        text = str(value).removesuffix(".0")
        return self._names_by_id.get(int(text), text) if text.isdecimal() else text

    def _read_row(self, index: int, size_wh: Size) -> Annotation:
        row, class_names = self.rows[index], self._names_by_id.values()
        with wrap_label_errors(location := f"row {index + 1}"):
            if isinstance(text := row.get("annotations", ()) or row.get("objects", ()), str) or (
                row.get("annotations", ()) in ("", None) and self._has_yolo_text
            ):
                return Annotation(parse_shapes(text or "", self.names, size_wh, prefix=f"{location}, "), class_names)
            if (objects := _list_objects(row)) is not None:
                shapes = [self._parse_shape(box, value, size_wh, location) for box, value in objects]
                return Annotation(shapes, class_names, parse_size(row.get("width"), row.get("height")))
            if (values := _get_first(row, _CLASS_KEYS)) in (None, -1):  # -1 marks a test set's hidden label
                raise UnlabelledError(f"{location} of {self.file} has no labels")
            tags = list(map(self._get_name, values if isinstance(values, list) else [values]))
        return Annotation([], [name for tag in tags for name in list_negated_names(tag)] or class_names, tags=tags)

    @cached_property
    def _has_yolo_text(self) -> bool:
        return any(isinstance(row.get("annotations"), str) for row in self.rows)

    def _parse_shape(self, box: Any, value: Any, size_wh: Size, location: str) -> Shape:
        x, y, third, fourth = map(parse_number, box)
        if self.is_xyxy:
            return Shape(self._get_name(value), (x, y, third, fourth), location)
        is_outside = max((x + third) / size_wh[0], (y + fourth) / size_wh[1]) > 1 + MAX_OVERHANG
        if is_outside and third <= size_wh[0] + 1 and fourth <= size_wh[1] + 1 and self._may_be_xyxy:
            raise LookoutError(
                f"{self.file}: {location}: as x, y, width and height, the box {list(box)} lies outside its image, and "
                f"every box could be two corners. If they are: {self.names.command} --format huggingface-xyxy"
            )
        return Shape(self._get_name(value), (x, y, x + third, y + fourth), location)

    @cached_property
    def _may_be_xyxy(self) -> bool:
        boxes = (list(map(parse_number, box)) for row in self.rows for box, _ in _list_objects(row) or ())
        return all(x1 < x2 and y1 < y2 for x1, y1, x2, y2 in boxes)
