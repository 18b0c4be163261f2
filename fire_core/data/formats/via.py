"""VGG Image Annotator 1 and 2: a JSON export or project, with regions in pixels and attributes that the user named."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

from fire_core.data.class_map import ClassNames, normalise_name
from fire_core.data.discovery import Problem, SourceFiles
from fire_core.data.formats.annotation import (
    Annotation,
    Label,
    Record,
    Shape,
    Size,
    create_box_shape,
    create_ellipse_shape,
    create_listed_label,
    create_polygon_shape,
    parse_json_files,
    parse_number,
    wrap_label_errors,
)

_CLASS_ATTRIBUTES = ("label", "labels", "class", "classname", "category", "name", "type", "object")


def find_labels(files: SourceFiles, names: ClassNames) -> Iterator[Label | Problem]:
    """Yield a label for each image that a VIA file lists."""
    return parse_json_files(files, "VGG Image Annotator", partial(_parse_labels, files, names))


def _parse_labels(files: SourceFiles, names: ClassNames, document: Any, file: str) -> Iterator[Label | Problem]:
    if isinstance(document, dict):
        document = document.get("_via_img_metadata", document)
    entries = _list_values(document) if isinstance(document, dict | list) else []
    entries = [entry for entry in entries if isinstance(entry, dict) and {"filename", "regions"} <= entry.keys()]
    regions = [region for entry in entries for region in _list_values(entry["regions"])]
    if entries and not (regions or any(entry.get("file_attributes") for entry in entries)):
        raise ValueError("it has no region, so its images may not have been labelled yet")
    attribute = _choose_class_attribute(regions, names)
    for entry in entries:
        yield create_listed_label(files, entry["filename"], file, partial(_read_annotation, entry, attribute, names))


def _list_values(container: Record | list[Any]) -> list[Any]:
    """Return the items of a list, or the values of the object that VIA 1 writes in its place."""
    return list(container.values()) if isinstance(container, dict) else list(container or ())


def _list_selected(value: Any) -> list[str]:
    """Return the text of an attribute, or the ticked options of a checkbox."""
    options = [option for option, is_set in value.items() if is_set] if isinstance(value, dict) else [value]
    return [text for option in options if option is not None and (text := str(option).strip())]


def _choose_class_attribute(regions: list[Record], names: ClassNames) -> str | None:
    """Return the region attribute that holds the class, or None if no region has an attribute."""
    values: dict[str, set[str]] = {}
    for region in regions:
        for key, value in (region.get("region_attributes") or {}).items():
            if selected := _list_selected(value):
                values.setdefault(key, set()).update(selected)
    with_classes = [key for key in values if names.get_covered_classes(values[key])]
    candidates = with_classes or list(values)
    conventional = [key for key in candidates if normalise_name(key) in _CLASS_ATTRIBUTES]
    if len(candidates := conventional or candidates) > 1:
        raise ValueError(f"the class could be the attribute {' or '.join(candidates)}; keep one, and name it label")
    return candidates[0] if candidates else None


def _read_annotation(entry: Record, attribute: str | None, names: ClassNames, size_wh: Size) -> Annotation:
    shapes = []
    for index, region in enumerate(_list_values(entry["regions"]), 1):
        with wrap_label_errors(location := f"region {index} of {entry['filename']}"):
            selected = _list_selected(region["region_attributes"].get(attribute)) if attribute else [names.get_name(0)]
            if not selected:
                raise KeyError(attribute)
            shapes += [_parse_shape(name, region["shape_attributes"], location) for name in selected]
    with wrap_label_errors(f"file attributes of {entry['filename']}"):
        values = [text for value in (entry.get("file_attributes") or {}).values() for text in _list_selected(value)]
    return Annotation(shapes, tags=[text for text in values if not text.isdecimal() and names.is_known(text)])


def _parse_shape(name: str, geometry: Record, location: str) -> Shape:
    match geometry["name"].strip().lower():
        case "rect":
            x, y, width, height = (parse_number(geometry[key]) for key in ("x", "y", "width", "height"))
            return create_box_shape(name, (x, y, x + width, y + height), location)
        case "polygon" | "polyline":
            points = list(zip(geometry["all_points_x"], geometry["all_points_y"], strict=True))
            return create_polygon_shape(name, [points], location)
        case "circle" | "ellipse" as kind:
            keys = ("cx", "cy", "r", "r") if kind == "circle" else ("cx", "cy", "rx", "ry")
            degrees = math.degrees(parse_number(geometry.get("theta", 0)))
            return create_ellipse_shape(name, [parse_number(geometry[key]) for key in keys], degrees, location)
    raise ValueError(f"a {geometry['name']} has no area")
