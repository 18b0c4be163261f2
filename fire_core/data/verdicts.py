"""People's verdicts as labels of footage: one `.verdict` file for each event, beside the frames of its view."""

import posixpath
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, ValidationError

from fire_core.data.discovery import SourceFiles
from fire_core.data.sequences import Frame
from fire_core.errors import LookoutError
from fire_core.vision.detections import CLASS_NAMES, Detections, compute_pairwise_iou

VERDICT_SUFFIX = ".verdict"

# Limits on what one wrong `false` can teach. A box over much of the frame may hold a real plume beside its cause.
_MAX_DISMISSED_AREA = 0.25  # fraction of the frame
_CONFLICT_SECONDS = 3600  # around a confirmed event, in which no box that touches it is a negative


class ReviewedBox(BaseModel, allow_inf_nan=False):
    label: Literal["smoke", "fire"]
    box: tuple[float, float, float, float]


class VerdictRecord(BaseModel):
    verdict: Literal["fire", "false", "expected"]
    camera: str
    start: float
    end: float
    revision: int = 0  # of the event in its store
    frames: dict[str, list[ReviewedBox]]  # by file name; a frame without boxes is unlabelled history

    @classmethod
    def from_file(cls, path: Path) -> Self:
        try:
            return cls.model_validate_json(path.read_bytes())
        except ValidationError as error:
            raise LookoutError(f"{path}: not a valid verdict ({error.errors()[0]['msg']}); delete it") from None


def apply_verdicts(frames: Sequence[Frame], source_name: str, files: SourceFiles) -> list[Frame]:
    """Add to `frames` the boxes of the source's verdicts: `false` as dismissed, and the others as ground truth."""
    by_name = {frame.sample.name: frame for frame in frames}
    records_by_directory = defaultdict(list)
    for file in files.list_by_suffix(VERDICT_SUFFIX):
        directory = posixpath.dirname(f"{source_name}/{file}")
        records_by_directory[directory].append(VerdictRecord.from_file(files.root / file))
    for directory, records in records_by_directory.items():
        confirmed_records = [record for record in records if record.verdict != "false"]
        for record in records:
            smoke_xyxy = _convert_boxes(
                [
                    box
                    for other in confirmed_records
                    if max(record.start, other.start) - min(record.end, other.end) <= _CONFLICT_SECONDS
                    for boxes in other.frames.values()
                    for box in boxes
                ]
            ).xyxy
            for file_name, boxes in record.frames.items():
                if not (boxes and (frame := by_name.get(f"{directory}/{file_name}"))):
                    continue
                detections, sample = _convert_boxes(boxes), frame.sample
                if record.verdict == "false":
                    xyxy = detections.xyxy
                    is_small = (xyxy[:, 2:] - xyxy[:, :2]).prod(1) <= _MAX_DISMISSED_AREA * np.prod(sample.size_wh)
                    xyxy = xyxy[is_small & ~compute_pairwise_iou(xyxy, smoke_xyxy).any(1)]
                    by_name[sample.name] = replace(frame, dismissed_boxes=(*frame.dismissed_boxes, *xyxy.tolist()))
                else:
                    ground_truth = Detections.from_arrays(
                        np.r_[sample.ground_truth.xyxy, detections.xyxy],
                        np.r_[sample.ground_truth.class_ids, detections.class_ids],
                    )
                    by_name[sample.name] = replace(frame, sample=replace(sample, ground_truth=ground_truth))
    return list(by_name.values())


def _convert_boxes(boxes: Sequence[ReviewedBox]) -> Detections:
    return Detections.from_arrays([box.box for box in boxes], [CLASS_NAMES.index(box.label) for box in boxes])
