"""Label Studio: its JSON and JSON-MIN exports, in percent of the image. Predictions and drafts are not labels."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np

from fire_core.data.class_map import ClassNames
from fire_core.data.discovery import Problem, SourceFiles, get_stem, get_suffix
from fire_core.data.formats.annotation import (
    Annotation,
    BadLabelError,
    Label,
    Record,
    Shape,
    Size,
    UnlabelledError,
    create_box_shape,
    create_ellipse_shape,
    create_listed_label,
    create_polygon_shape,
    parse_json_files,
    parse_number,
    parse_size,
    rotate_points,
    wrap_label_errors,
)
from fire_core.vision.images import IMAGE_SUFFIXES

_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")
_GEOMETRY_KEYS = {"x", "points", "rle"}
_MAX_ASPECT_ERROR = 0.02


def find_labels(files: SourceFiles, names: ClassNames) -> Iterator[Label | Problem]:
    """Yield a label for each task of a Label Studio file."""
    return parse_json_files(files, "Label Studio", partial(_parse_labels, files, names, {}))


def _parse_labels(
    files: SourceFiles, names: ClassNames, original_stems: dict[str, str], document: Any, file: str
) -> Iterator[Label | Problem]:
    tasks = [task for task in (document if isinstance(document, list) else [document]) if isinstance(task, dict)]
    if any("annotation_id" in task and "annotator" in task for task in tasks):
        tasks = [_expand_minimal_task(task, names) for task in tasks]
    elif not any(isinstance(task.get("data"), dict) and task.keys() & {"annotations", "completions"} for task in tasks):
        return
    if not original_stems:  # an upload's name has underscores for spaces, and loses other punctuation
        original_stems |= {re.sub(r"[^-\w.]", "", stem.replace(" ", "_")): stem for stem in files.images_by_stem}
    tasks_by_path = defaultdict(list)
    for task in tasks:
        paths = [_parse_url(url) for url in (task["data"].get("image"), *task["data"].values()) if isinstance(url, str)]
        if path := next((path for path in paths if get_suffix(path) in IMAGE_SUFFIXES), None):
            tasks_by_path[path].append(task)
        else:
            yield Problem(file, f"task {task.get('id')} names no image file")
    for path, path_tasks in tasks_by_path.items():
        if (stem := get_stem(path)) not in files.images_by_stem:
            stem = _UPLOAD_PREFIX.sub("", stem)
            stem = stem if stem in files.images_by_stem else original_stems.get(stem, stem)
            path = posixpath.join(posixpath.dirname(path), stem + get_suffix(path))
        yield create_listed_label(files, path, file, partial(_read_tasks, path_tasks, names))


def _parse_url(url: str) -> str:
    """Return the path of an upload, of local storage (`?d=`), or of a URL."""
    if not url.startswith(("/data/", "http://", "https://")):
        return url
    parts = urlsplit(url)
    return parse_qs(parts.query.replace("+", "%2B")).get("d", [unquote(parts.path)])[0]


def _expand_minimal_task(task: Record, names: ClassNames) -> Record:
    """Convert an entry of JSON-MIN, which has one annotation's values beside the task's data."""
    results = []
    for value in task.values():
        if isinstance(value, list):
            results += [{"value": region, **region} for region in value if isinstance(region, dict)]
        choices = value.get("choices", []) if isinstance(value, dict) else [value]
        if known := [text for text in choices if isinstance(text, str) and text.isalpha() and names.is_known(text)]:
            results.append({"value": {"choices": known}})
    return {
        "id": task.get("id"),
        "data": task,
        "annotations": [{"result": results}] if task.get("annotation_id") else [],
    }


def _read_tasks(tasks: list[Record], names: ClassNames, size_wh: Size) -> Annotation:
    """Return the annotation that is marked as ground truth, or else the latest, if all agree on the classes."""
    with wrap_label_errors(location := f"task {tasks[0].get('id')}"):
        records = [record for task in tasks for record in task.get("annotations") or task.get("completions") or ()]
        submitted = [record for record in records if not (record.get("was_cancelled") or record.get("skipped"))]
        if not submitted:
            raise UnlabelledError(f"Label Studio's {location} {'was skipped' if records else 'has no annotation'}")
        submitted = [record for record in submitted if record.get("ground_truth")] or submitted
        submitted.sort(key=lambda record: str(record.get("updated_at") or ""))
        annotations = [_parse_results(record["result"], names, size_wh, location) for record in submitted]
    classes = {names.get_covered_classes([*(shape.name for shape in each.shapes), *each.tags]) for each in annotations}
    if len(classes) > 1:
        raise BadLabelError(f"{location}: its annotations differ in their classes; mark one as ground truth")
    return annotations[-1]


def _parse_results(results: list[Record], names: ClassNames, size_wh: Size, location: str) -> Annotation:
    regions: dict[object, Record] = defaultdict(dict)  # a shape, its labels and its choices share an id
    label_size_wh = None
    for index, result in enumerate(results):
        region_id = result.get("id") or index
        is_repeated = result.get("type") == regions[region_id].get("type", "")  # scripts may give every shape one id
        regions[(region_id, index) if is_repeated else region_id] |= result.get("value", {}) | {
            "type": result.get("type")
        }
        size = parse_size(result.get("original_width"), result.get("original_height"))
        # Percentages hold for a resized image, but not for a cropped or turned one.
        if size and abs(size[0] * size_wh[1] / (size[1] * size_wh[0]) - 1) > _MAX_ASPECT_ERROR:
            label_size_wh = size
    shapes, tags = [], []
    for region in regions.values():
        labels = [str(name) for key, values in region.items() if key.endswith("labels") for name in values]
        taxonomy = [str(name) for path in region.get("taxonomy", ()) for name in path]
        known_taxonomy = [name for name in taxonomy if names.get_covered_classes([name])]
        labels = labels or list(map(str, region.get("choices", ()))) or known_taxonomy or taxonomy
        if region.keys() & _GEOMETRY_KEYS:
            if not labels:
                raise ValueError("a region has no label")
            shapes += [
                _parse_shape(name, region, size_wh, location) for name in labels if not _is_skipped(name, region, names)
            ]
        else:
            tags += labels
    return Annotation(shapes, image_size_wh=label_size_wh, tags=tags)


def _is_skipped(name: str, region: Record, names: ClassNames) -> bool:
    """Return whether `region` is a key point or a brush stroke of a class to ignore."""
    return not region.keys() & {"height", "radiusX", "points"} and names.is_ignored(name)


def _parse_shape(name: str, region: Record, size_wh: Size, location: str) -> Shape:
    scale = size_wh[0] / 100, size_wh[1] / 100
    if "points" in region:
        return create_polygon_shape(name, [np.asarray(region["points"], float) * scale], location)
    if not region.keys() & {"height", "radiusX"}:
        raise ValueError(f"{name} is a brush stroke or a key point; export brush strokes as COCO or PNG")
    keys = ("x", "y", "radiusX", "radiusY") if "radiusX" in region else ("x", "y", "width", "height")
    x, y, width, height = (parse_number(region[key]) * factor for key, factor in zip(keys, scale * 2, strict=True))
    degrees = parse_number(region.get("rotation") or 0)
    if "radiusX" in region:
        return create_ellipse_shape(name, (x, y, width, height), degrees, location)
    if not degrees:
        return create_box_shape(name, (x, y, x + width, y + height), location)
    corners = rotate_points([(0, 0), (width, 0), (width, height), (0, height)], degrees, (x, y))  # about the top left
    return Shape(name, [*corners.min(0), *corners.max(0)], location)
