"""Exclude or relabel single images through a source's `corrections` setting, so that its files never change."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BeforeValidator

from fire_core.data.discovery import Problem
from fire_core.data.sample import Mask, Sample
from fire_core.errors import LookoutError
from fire_core.logs import log_message
from fire_core.vision.detections import CLASS_NAMES, Detections

EXCLUDED_REASON = "excluded by a correction"
_BOX_PATTERN = re.compile(",".join([r"\s*(\d+(?:\.\d+)?)\s*"] * 4))


def parse_box(text: str) -> list[float]:
    """Parse "LEFT,TOP,RIGHT,BOTTOM" in pixels. Raise ValueError if it is malformed or has no area."""
    match = _BOX_PATTERN.fullmatch(text)
    xyxy = [float(edge) for edge in match.groups()] if match else []
    if not xyxy or xyxy[2] - xyxy[0] < 1 or xyxy[3] - xyxy[1] < 1:
        raise ValueError(f"{text!r} is not a box LEFT,TOP,RIGHT,BOTTOM in pixels, at least 1 pixel wide and high")
    return xyxy


def format_box(xyxy: ArrayLike) -> str:
    """Return the text for `parse_box` of the smallest box of whole pixels that contains `xyxy`."""
    corners = (
        np.asarray(xyxy, float).round(2).reshape(2, 2)
    )  # a float error must not extend a box past the image's edge
    top_left = np.floor(corners[0])
    return ",".join(str(int(edge)) for edge in (*top_left, *np.maximum(np.ceil(corners[1]), top_left + 1)))


def _validate_correction(correction: Any) -> Any:
    if correction in ("exclude", "keep"):
        return correction
    if not (isinstance(correction, dict) and correction and set(correction) <= set(CLASS_NAMES)):
        raise ValueError("must be exclude, keep, or a mapping with the keys smoke, fire or both")
    for class_name, boxes in correction.items():
        if boxes != "unlabelled":
            if not (isinstance(boxes, list) and all(isinstance(box, str) for box in boxes)):
                raise ValueError(f'{class_name} must be unlabelled, or a list of boxes such as ["10,20,110,90"]')
            for box in boxes:
                parse_box(box)
    return correction


ClassLabels = Literal["unlabelled"] | list[str]  # each string is a box for `parse_box`
# "keep" changes no label; it marks the image as reviewed. A mapping replaces all labels of the classes that it names.
Correction = Annotated[Literal["exclude", "keep"] | dict[str, ClassLabels], BeforeValidator(_validate_correction)]


def apply_corrections(
    samples: Sequence[Sample], duplicates: Mapping[str, list[str]], corrections: Mapping[str, Mapping[str, Correction]]
) -> tuple[list[Sample], list[Problem]]:
    """Return the corrected `samples`, and a Problem for each excluded file and each correction that matches none.

    `corrections` is keyed by source, then by path. That of a file also applies to its identical `duplicates`; if
    several apply, they do so in the order of `corrections`.
    """
    by_name: dict[str, Sample | None] = {sample.name: sample for sample in samples}
    originals = {name: original for original in by_name for name in (original, *duplicates.get(original, ()))}
    unmatched = []
    for source, source_corrections in corrections.items():
        for path, correction in sorted(source_corrections.items()):
            if (original := originals.get(name := f"{source}/{path}")) is None:
                unmatched.append(Problem(name, "has a correction, but is not a usable still image of the source"))
            elif sample := by_name[original]:
                by_name[original] = correct_sample(sample, correction)
    if unmatched:
        log_message(f"Corrections that match no image: {len(unmatched):,}, such as {unmatched[0].file}.")
    excluded = [Problem(name, EXCLUDED_REASON) for name, original in originals.items() if by_name[original] is None]
    return [sample for sample in by_name.values() if sample], excluded + unmatched


def correct_sample(sample: Sample, correction: Correction) -> Sample | None:
    """Return `sample` with `correction` applied, or None if it is excluded or has no label left."""
    if isinstance(correction, str):
        return sample if correction == "keep" else None
    corrected_ids = [CLASS_NAMES.index(class_name) for class_name in correction]
    retained = sample.ground_truth[~np.isin(sample.ground_truth.class_ids, corrected_ids)]
    xyxy, class_ids = retained.xyxy.tolist(), retained.class_ids.tolist()
    labelled = set(sample.labelled).difference(corrected_ids)
    for class_id in sorted(corrected_ids):
        if isinstance(boxes := correction[CLASS_NAMES[class_id]], list):
            labelled.add(class_id)
            xyxy += [_parse_box_within(box, sample) for box in boxes]
            class_ids += [class_id] * len(boxes)
    unboxed = () if class_ids else tuple(class_id for class_id in sample.unboxed if class_id not in labelled)
    if not (labelled or class_ids or unboxed):
        return None
    mask = None
    if sample.mask and (mask_classes := tuple(c for c in sample.mask.classes if c not in corrected_ids)):
        planes = sample.mask.decode_planes()
        planes[corrected_ids] = False
        mask = Mask.from_planes(planes, mask_classes)
    ground_truth = Detections.from_arrays(xyxy, class_ids)
    return replace(sample, ground_truth=ground_truth, labelled=tuple(sorted(labelled)), mask=mask, unboxed=unboxed)


def _parse_box_within(text: str, sample: Sample) -> list[float]:
    xyxy, (width, height) = parse_box(text), sample.size_wh
    if xyxy[2] > width or xyxy[3] > height:
        raise LookoutError(f"{sample.name}: the corrected box {text} is outside the image of {width} x {height} pixels")
    return xyxy
