"""COCO: JSON files that each list many images, with boxes and polygon or run-length outlines."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fire_core.data.class_map import ClassNames
from fire_core.data.discovery import Problem, SourceFiles
from fire_core.data.formats.annotation import (
    Annotation,
    Label,
    Record,
    Shape,
    Size,
    create_box_shape,
    create_listed_label,
    create_polygon_shape,
    create_region_shape,
    parse_json_files,
    parse_number,
    parse_size,
    wrap_label_errors,
)


def find_labels(files: SourceFiles, names: ClassNames) -> Iterator[Label | Problem]:
    """Yield a label for each image that a COCO file lists."""
    return parse_json_files(files, "COCO", partial(_parse_labels, files))


def find_coco_files(files: SourceFiles) -> list[Path]:
    """Return the paths of the source's readable COCO annotation files."""
    return [files.root / file for file, document in files.json_documents.items() if _is_coco(document)]


def _is_coco(document: Any) -> bool:
    return isinstance(document, dict) and {"images", "annotations"} <= document.keys()


def _parse_labels(files: SourceFiles, document: Any, file: str) -> Iterator[Label | Problem]:
    if not _is_coco(document):
        return
    categories = _parse_categories(document)
    objects: dict[str, list[Record]] = {_normalise_id(image["id"]): [] for image in document["images"]}
    if len(objects) < len(document["images"]):
        raise ValueError("two images have the same id")
    image_ids = set(objects)
    for record in document["annotations"]:
        objects.setdefault(_normalise_id(record["image_id"]), []).append(record)
    for image_id in objects:
        if image_id not in image_ids:
            yield Problem(file, f"annotations refer to image id {image_id}, which it does not list")
    for image in document["images"]:
        size = parse_size(image.get("width"), image.get("height"))
        read = partial(_read_annotation, objects[_normalise_id(image["id"])], categories, size)
        yield create_listed_label(files, image["file_name"], file, read)


def _parse_categories(document: Record) -> dict[str, str]:
    """Return names by id, without Roboflow's root category: a project called "wildfire" may label only smoke."""
    categories = {_normalise_id(category["id"]): category for category in document.get("categories", ())}
    parents = [category.get("supercategory") for key, category in categories.items() if key != "0"]
    is_root = (
        "0" in categories and categories["0"].get("supercategory") == "none" and categories["0"]["name"] in parents
    )
    if is_root and all(_normalise_id(record.get("category_id")) != "0" for record in document["annotations"]):
        del categories["0"]
    # An id with no name is called by its digits, which --map accepts.
    used_ids = {_normalise_id(record["category_id"]) for record in document["annotations"] if "category_id" in record}
    return {key: key for key in used_ids} | {key: str(category["name"]) for key, category in categories.items()}


def _normalise_id(identifier: Any) -> str:
    """Return one key for 1, 1.0 and "1", which exporters mix."""
    return str(identifier).removesuffix(".0")


def _read_annotation(
    records: list[Record], categories: dict[str, str], label_size_wh: Size | None, size_wh: Size
) -> Annotation:
    shapes: list[Shape] = []
    for record in records:
        location = f"annotation {record.get('id', len(shapes) + 1)}"
        with wrap_label_errors(location):
            category = _normalise_id(record["category_id"])
            shapes.append(_parse_shape(categories[category], record, size_wh, location))
    return Annotation(shapes, categories.values(), label_size_wh)


def _parse_shape(name: str, record: Record, size_wh: Size, location: str) -> Shape:
    segmentation, outline = record.get("segmentation"), None
    if segmentation and isinstance(segmentation, dict):
        outline = create_region_shape(name, _decode_runs(segmentation, size_wh), 0, 0, location)
    elif segmentation:
        rings = segmentation if isinstance(segmentation[0], list) else [segmentation]
        if rings := [ring for ring in rings if np.size(ring) >= 6]:
            outline = create_polygon_shape(name, rings, location)
    if outline and not record.get("bbox"):
        return outline
    x, y, width, height = map(parse_number, record["bbox"])
    xyxy = x, y, x + width, y + height
    if outline:
        return replace(outline, xyxy=xyxy)
    attributes = record.get("attributes")
    degrees = attributes.get("rotation") if isinstance(attributes, dict) else None
    return create_box_shape(name, xyxy, location, parse_number(degrees)) if degrees else Shape(name, xyxy, location)


def _decode_runs(encoded: Record, size_wh: Size) -> NDArray[np.bool_]:
    import hotcoco

    width, height = size_wh
    counts = encoded["counts"] if isinstance(encoded["counts"], str) else list(map(int, encoded["counts"]))
    if list(encoded["size"]) == [height, width] and not _is_truncated(counts, width * height):
        return np.asarray(hotcoco.mask.decode({"size": [height, width], "counts": counts}), bool, order="C")
    raise ValueError(f"its run-length mask does not cover a {width} x {height} image")


def _is_truncated(counts: str | list[int], pixel_count: int) -> bool:
    """Return whether the runs fit a mask of `pixel_count` - 1 pixels. The decoder would pad them silently."""
    import hotcoco

    try:
        hotcoco.mask.decode({"size": [pixel_count - 1, 1], "counts": counts})
    except ValueError:
        return False
    return True
