"""LabelMe: a JSON file per image, with named shapes in pixels."""

import base64
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fire_core.data.class_map import ClassNames
from fire_core.data.discovery import ORPHAN_REASON, Problem, SourceFiles
from fire_core.data.formats.annotation import (
    Annotation,
    BadLabelError,
    Label,
    Shape,
    Size,
    create_ellipse_shape,
    create_polygon_shape,
    create_region_shape,
    parse_number,
    parse_size,
    wrap_label_errors,
)
from fire_core.data.formats.masks import decode_mask
from fire_core.documents import read_json


def find_labels(files: SourceFiles, names: ClassNames) -> Iterator[Label | Problem]:
    """Yield a label for each JSON file that has an image's stem."""
    for file, document in files.json_documents.items():
        if isinstance(document, dict) and "shapes" in document:
            yield Problem(file, ORPHAN_REASON)
    for image, file in files.pair_labels(files.list_by_suffix(".json"))[0]:
        yield Label(image, file, partial(_read_annotation, files.root, names, file))


def _read_annotation(root: Path, names: ClassNames, file: str, size_wh: Size) -> Annotation:
    document = read_json(root / file)
    with wrap_label_errors("not a LabelMe file"):
        records = list(document["shapes"])
        flagged = [flag for flag, is_set in (document.get("flags") or {}).items() if is_set]
    if not records and names.get_covered_classes(flagged):
        raise BadLabelError(f"flagged as {', '.join(flagged)}, but no shape shows where")
    objects: dict[object, list[Shape]] = defaultdict(list)
    for index, record in enumerate(records, 1):
        with wrap_label_errors(f"shape {index}"):
            shape, group = _parse_shape(record, f"shape {index}"), record.get("group_id")
            objects[index if group in (None, "") else (shape.name, group)].append(shape)
    size = parse_size(document.get("imageWidth"), document.get("imageHeight"))
    return Annotation(list(map(_join_parts, objects.values())), image_size_wh=size)


def _join_parts(parts: list[Shape]) -> Shape:
    """Return one object from shapes with the same label and group id, such as a plume behind a mast."""
    corners = np.reshape([part.xyxy for part in parts], (-1, 2))
    rasterizers = [part.rasterize for part in parts if part.rasterize]
    rasterize = (
        (lambda plane: [draw_part(plane) for draw_part in rasterizers]) if len(rasterizers) == len(parts) else None
    )
    return Shape(parts[0].name, [*corners.min(0), *corners.max(0)], parts[0].location, rasterize)


def _parse_shape(record: dict[str, Any], location: str) -> Shape:
    name, kind = str(record["label"]), (record.get("shape_type") or "polygon").strip().lower()
    points = np.array([(parse_number(x), parse_number(y)) for x, y in record["points"]])
    if kind == "polygon":
        return create_polygon_shape(name, [points], location)
    if kind in ("rectangle", "oriented_rectangle", "rotation"):  # the last is X-AnyLabeling's
        return Shape(name, [*points.min(0), *points.max(0)], location)
    if kind == "circle":
        centre, rim = points
        radius = float(np.hypot(*(rim - centre)))
        return create_ellipse_shape(name, [*centre, radius, radius], 0, location)
    if kind == "mask":
        left, top = points.min(0).astype(int).tolist()
        return create_region_shape(name, decode_mask(base64.b64decode(record["mask"])) > 0, left, top, location)
    raise ValueError(f"a {kind} is not a polygon, rectangle, circle or mask")
