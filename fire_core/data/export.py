"""Export the merged, split data set in YOLO or COCO format."""

import json
import posixpath
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import numpy as np
import yaml

from fire_core.data.discovery import get_suffix
from fire_core.data.ledger import SPLITS
from fire_core.data.sample import ALL_CLASSES, Sample, read_samples
from fire_core.errors import LookoutError
from fire_core.fingerprint import compute_digest
from fire_core.logs import log_message, show_progress
from fire_core.vision.detections import CLASS_NAMES
from fire_core.vision.images import decode_image, read_orientation, write_image

_MAX_STEM_BYTES = 250  # file systems allow 255 bytes, and the longest suffix has 5


def export_dataset(splits_directory: Path, output_directory: Path, format: Literal["yolo", "coco"]) -> None:
    """Write `images/{train,val,test}` and their boxes into `output_directory`, which must be new or empty."""
    if not all((splits_directory / f"{split}.jsonl").is_file() for split in SPLITS):
        raise LookoutError(f"{splits_directory}: there is no split yet; lookout run makes one")
    if not any((splits_directory / f"{split}.jsonl").stat().st_size for split in SPLITS):
        raise LookoutError("the sources have no stills, and footage is not exported")
    # Files of an earlier export could put one image in two splits, and unrelated files must not be overwritten.
    if output_directory.exists() and (not output_directory.is_dir() or any(output_directory.iterdir())):
        raise LookoutError(f"{output_directory}: exists and is not an empty directory")
    try:
        _write_dataset(splits_directory, output_directory, format)
    except BaseException:
        # A partial export would look like a complete data set, and would block the next attempt.
        for name in "images", "labels", "annotations":
            shutil.rmtree(output_directory / name, ignore_errors=True)
        (output_directory / "data.yaml").unlink(missing_ok=True)
        raise


def _write_dataset(splits_directory: Path, output_directory: Path, format: Literal["yolo", "coco"]) -> None:
    partial_count = 0
    for split in SPLITS:
        samples = read_samples(splits_directory / f"{split}.jsonl")
        directory = output_directory / "images" / split
        directory.mkdir(parents=True)
        files = {_copy_image(sample, directory): sample for sample in show_progress(samples, f"Exporting {split}")}
        {"yolo": _write_yolo, "coco": _write_coco}[format](files, output_directory, split)
        partial_count += sum(sample.labelled != ALL_CLASSES for sample in samples)
    if partial_count:
        log_message(
            f"{partial_count} images are labelled for one class only; other tools will take the rest as background."
        )


def get_exported_stem(sample: Sample) -> str:
    """Return SOURCE_DIGEST_STEM, truncated to _MAX_STEM_BYTES of UTF-8. The digest makes it unique."""
    source = re.sub(r"[^\w-]", "_", sample.source)[:32]
    stem = posixpath.splitext(posixpath.basename(sample.name))[0]
    return f"{source}_{sample.digest[:12]}_{stem}".encode()[:_MAX_STEM_BYTES].decode(errors="ignore")


def _copy_image(sample: Sample, directory: Path) -> str:
    """Write the upright image into `directory`, and return its file name."""
    name, suffix = get_exported_stem(sample), get_suffix(sample.name)
    content = sample.image.read_bytes()
    if compute_digest(content) != sample.digest:
        raise LookoutError(f"{sample.image}: has changed since the data was split; lookout run brings it up to date")
    if read_orientation(content) != 1:  # many tools ignore EXIF, and the boxes are for the upright image
        write_image(directory / f"{name}.png", decode_image(content, sample.name))
        return f"{name}.png"
    (directory / f"{name}{suffix}").write_bytes(content)
    return f"{name}{suffix}"


def _iterate_boxes_xywh(sample: Sample) -> Iterator[tuple[int, list[float]]]:
    xyxy = sample.ground_truth.xyxy.astype(float).round(2)
    xywh = np.c_[xyxy[:, :2], xyxy[:, 2:] - xyxy[:, :2]].round(2)
    return zip(sample.ground_truth.class_ids.tolist(), xywh.tolist(), strict=True)


def _write_yolo(files: dict[str, Sample], output_directory: Path, split: str) -> None:
    directory = output_directory / "labels" / split
    directory.mkdir(parents=True)
    for file, sample in files.items():
        width, height = sample.size_wh
        lines = [
            f"{class_id} {(x + w / 2) / width:.6f} {(y + h / 2) / height:.6f} {w / width:.6f} {h / height:.6f}\n"
            for class_id, (x, y, w, h) in _iterate_boxes_xywh(sample)
        ]
        (directory / file).with_suffix(".txt").write_text("".join(lines), encoding="utf-8")
    description = {**{name: f"images/{name}" for name in SPLITS}, "names": dict(enumerate(CLASS_NAMES))}
    (output_directory / "data.yaml").write_text(yaml.safe_dump(description, sort_keys=False), encoding="utf-8")


def _write_coco(files: dict[str, Sample], output_directory: Path, split: str) -> None:
    images, annotations = [], []
    for image_id, (file, sample) in enumerate(files.items(), 1):
        images.append({"id": image_id, "file_name": file, "width": sample.size_wh[0], "height": sample.size_wh[1]})
        for class_id, box in _iterate_boxes_xywh(sample):
            area = round(box[2] * box[3], 2)
            annotations.append({"image_id": image_id, "category_id": class_id + 1, "bbox": box, "area": area})
    document = {
        "info": {"description": f"Smoke and fire, {split} split"},
        "images": images,
        "annotations": [{"id": record_id, **record, "iscrowd": 0} for record_id, record in enumerate(annotations, 1)],
        "categories": [{"id": record_id, "name": name} for record_id, name in enumerate(CLASS_NAMES, 1)],
    }
    (output_directory / "annotations").mkdir(exist_ok=True)
    (output_directory / "annotations" / f"instances_{split}.json").write_text(json.dumps(document), encoding="utf-8")
