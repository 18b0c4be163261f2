"""Validate annotations and convert them to ground truth, and compare them across formats."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fire_core.data.class_map import ClassNames
from fire_core.data.formats.annotation import MAX_OVERHANG, Annotation, BadLabelError, Shape, Size
from fire_core.data.metadata import ImageMetadata
from fire_core.data.sample import ALL_CLASSES, Mask, Sample
from fire_core.vision.detections import CLASS_NAMES, Detections

MAX_FRACTION = 2.0  # the largest corner that fractions give, as x + width; no real box ends this close to the origin
NO_CLASS_REASON = "the labels name neither smoke nor fire, so they do not show that either is absent"

# Converters round to whole pixels or to two decimals of the image's side, and Pascal VOC counts from 1.
_TOLERANCE_PIXELS, _TOLERANCE_FRACTION = 2.0, 0.01
_IGNORED, _UNKNOWN = -1, -2  # in place of a class id


def apply_annotation(
    sample: Sample,
    annotation: Annotation,
    metadata: ImageMetadata,
    names: ClassNames,
    declared_classes: tuple[int, ...] | None,
) -> Sample:
    """Return `sample` with the boxes, the classes that they cover fully, and the mask. Shapes' names must be known.

    `declared_classes` overrides the covered classes. They are empty if the format has no list of names.
    """
    classified = [(names.get_class_id(shape.name), shape) for shape in annotation.shapes]
    objects = [(class_id, shape) for class_id, shape in classified if class_id is not None]
    if objects:
        _check_size(annotation, metadata)
    boxes = [_clip_box(shape, metadata.size_wh) for _, shape in objects]
    class_ids = [class_id for class_id, _ in objects]

    if unboxed := tuple(
        class_id for class_id in names.get_covered_classes(annotation.tags) if class_id not in class_ids
    ):
        if objects:
            raise BadLabelError(
                f"{objects[0][1].location}: its image is tagged as {CLASS_NAMES[unboxed[0]]}, but no shape shows where"
            )
        return replace(sample, labelled=(), unboxed=unboxed)
    labelled = declared_classes or names.get_covered_classes(annotation.class_names)
    if not labelled and any(annotation.class_names):
        raise BadLabelError(NO_CLASS_REASON)
    unsegmented = {class_id for class_id, shape in objects if shape.rasterize is None}
    segmented = tuple(class_id for class_id in labelled or ALL_CLASSES if class_id not in unsegmented)
    mask = None
    if annotation.is_mask or set(segmented) & set(class_ids):
        planes = np.zeros((len(ALL_CLASSES), *metadata.size_wh[::-1]), np.uint8)
        for class_id, shape in objects:
            if shape.rasterize and class_id in segmented:
                shape.rasterize(planes[class_id])
        mask = Mask.from_planes(planes.view(bool), segmented)
    return replace(sample, ground_truth=Detections.from_arrays(boxes, class_ids), labelled=labelled, mask=mask)


def _check_size(annotation: Annotation, metadata: ImageMetadata) -> None:
    label_size_wh, (width, height) = annotation.image_size_wh, metadata.size_wh
    if label_size_wh is None or label_size_wh == metadata.size_wh:
        return
    if metadata.is_transposed and label_size_wh == (height, width):
        raise BadLabelError("it gives the image's size before EXIF rotation, so its boxes may or may not be upright")
    raise BadLabelError(
        f"drawn on a {label_size_wh[0]} x {label_size_wh[1]} image, but this one is {width} x {height}; use the "
        "original image, or scale the labels"
    )


def _clip_box(shape: Shape, size_wh: Size) -> tuple[float, float, float, float]:
    (x1, y1, x2, y2), (width, height) = shape.xyxy, size_wh
    if 0 < max(x2, y2) <= MAX_FRACTION:
        raise BadLabelError(
            f"{shape.location}: the box ends at ({x2:g}, {y2:g}), so its coordinates are fractions of the image's "
            "size; convert them to pixels"
        )
    if max(-x1 / width, -y1 / height, x2 / width - 1, y2 / height - 1) > MAX_OVERHANG + 1e-6:
        raise BadLabelError(f"{shape.location}: the box reaches far outside the {width} x {height} image")
    x1, y1, x2, y2 = max(x1, 0), max(y1, 0), min(x2, width), min(y2, height)
    if min(x2 - x1, y2 - y1) < 0.02:  # manifests keep two decimals
        raise BadLabelError(f"{shape.location}: the box has no area inside the image")
    return x1, y1, x2, y2


def annotations_agree(first: Annotation, second: Annotation, names: ClassNames, size_wh: Size) -> bool:
    """Return whether both have the same smoke and fire. A shape of an unknown class matches a shape of any class."""
    first_ids, second_ids = _get_class_ids(first, names), _get_class_ids(second, names)
    for one, other, other_ids in (first, second, second_ids), (second, first, first_ids):
        if set(names.get_covered_classes(one.tags)) - {*other_ids.tolist(), *names.get_covered_classes(other.tags)}:
            return False
    if first.is_mask or second.is_mask:
        return _has_classes(first, first_ids, second_ids, names) and _has_classes(second, second_ids, first_ids, names)
    limits = np.tile(size_wh, 2)
    tolerance = np.maximum(_TOLERANCE_PIXELS, _TOLERANCE_FRACTION * limits)
    first_boxes, second_boxes = (
        np.clip(np.reshape([shape.xyxy for shape in annotation.shapes], (-1, 4)), 0, limits) / tolerance
        for annotation in (first, second)
    )
    return _contains_boxes(first_boxes, first_ids, second_boxes, second_ids) and _contains_boxes(
        second_boxes, second_ids, first_boxes, first_ids
    )


def _get_class_ids(annotation: Annotation, names: ClassNames) -> NDArray[np.int64]:
    class_ids = [
        names.get_class_id(shape.name) if names.is_known(shape.name) else _UNKNOWN for shape in annotation.shapes
    ]
    return np.array([_IGNORED if class_id is None else class_id for class_id in class_ids], np.int64)


def _has_classes(
    annotation: Annotation, class_ids: NDArray[np.int64], expected_ids: NDArray[np.int64], names: ClassNames
) -> bool:
    """Compare classes only, since the connected parts of a mask need not be the objects that have boxes."""
    expected = set(expected_ids.tolist()) - {_IGNORED, _UNKNOWN}
    if annotation.is_mask:
        expected &= set(names.get_covered_classes(annotation.class_names))
    return _UNKNOWN in class_ids or expected <= set(class_ids.tolist())


def _contains_boxes(
    boxes: NDArray[np.float64],
    class_ids: NDArray[np.int64],
    expected_boxes: NDArray[np.float64],
    expected_ids: NDArray[np.int64],
) -> bool:
    """Return whether every expected box is among `boxes`. Coordinates are in units of the tolerance."""
    for box, class_id in zip(expected_boxes, expected_ids, strict=True):
        same_class = (class_ids == class_id) | (class_ids == _UNKNOWN) | (class_id == _UNKNOWN)
        if class_id != _IGNORED and not (same_class & (np.abs(boxes - box) <= 1).all(1)).any():
            return False
    return True
