"""One labelled image, and the JSON Lines manifests that list them."""

import base64
import json
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from fire_core.vision.detections import CLASS_NAMES, Detections

ALL_CLASSES = tuple(range(len(CLASS_NAMES)))
KINDS = ("negative", "smoke", "fire", "both")  # bit c of the index is set where class c has a box


@dataclass(frozen=True)
class Mask:
    """Semantic masks of the upright image. They are compressed because all of a data set's masks stay in memory."""

    png: bytes  # bit c of a pixel is set where class c is
    classes: tuple[int, ...]  # the segmented classes; the others are unlabelled

    @classmethod
    def from_planes(cls, planes: NDArray[np.bool_], classes: tuple[int, ...]) -> "Mask":
        """Encode `planes` of shape (len(CLASS_NAMES), H, W)."""
        bits = np.packbits(planes, axis=0, bitorder="little")[0]
        return cls(cv2.imencode(".png", bits, [cv2.IMWRITE_PNG_COMPRESSION, 3])[1].tobytes(), classes)

    def decode_bits(self) -> NDArray[np.uint8]:
        """Return the (H, W) bit field."""
        return np.asarray(cv2.imdecode(np.frombuffer(self.png, np.uint8), cv2.IMREAD_GRAYSCALE))

    def decode_planes(self) -> NDArray[np.bool_]:
        """Return one boolean (H, W) plane per class."""
        return np.unpackbits(self.decode_bits()[None], axis=0, count=len(CLASS_NAMES), bitorder="little").astype(bool)


@dataclass(frozen=True, slots=True)
class Sample:
    name: str  # "<source>/<path inside the source>"
    image: Path
    digest: str  # of the image file's bytes
    size_wh: tuple[int, int]  # upright
    ground_truth: Detections
    labelled: tuple[int, ...] = ALL_CLASSES  # classes whose every object has a box; the others may be there unlabelled
    mask: Mask | None = None
    scene: str = ""  # samples of one scene share a split
    unboxed: tuple[int, ...] = ()  # classes that an image with no box is known to show, as from its directory's name

    @property
    def source(self) -> str:
        return self.name.partition("/")[0]

    @property
    def kind(self) -> str:
        return KINDS[sum(1 << class_id for class_id in {*self.ground_truth.class_ids.tolist(), *self.unboxed})]

    @property
    def is_negative(self) -> bool:
        """Whether the image shows none of the `labelled` classes. It may still show another class."""
        return len(self.ground_truth) == 0 and not self.unboxed


def count_boxes(samples: Iterable[Sample]) -> dict[str, int]:
    """Return the number of boxes by class name."""
    counts = Counter(class_id for sample in samples for class_id in sample.ground_truth.class_ids.tolist())
    return {name: counts[class_id] for class_id, name in enumerate(CLASS_NAMES)}


def write_samples(manifest: Path, samples: Iterable[Sample]) -> None:
    """Write `samples` to `manifest`. Image paths are relative to it, so that a workspace can move."""
    manifest.parent.mkdir(parents=True, exist_ok=True)
    with manifest.open("w", encoding="utf-8", newline="\n") as lines:
        for sample in samples:
            mask = sample.mask
            record = {
                "name": sample.name,
                "image": Path(os.path.relpath(sample.image, manifest.parent)).as_posix(),
                "digest": sample.digest,
                "size_wh": sample.size_wh,
                "xyxy": sample.ground_truth.xyxy.astype(float).round(2).tolist(),
                "class_ids": sample.ground_truth.class_ids.tolist(),
                "labelled": sample.labelled,
                "mask": mask and {"png": base64.b64encode(mask.png).decode(), "classes": mask.classes},
                "scene": sample.scene,
            }
            lines.write(json.dumps(record | ({"unboxed": sample.unboxed} if sample.unboxed else {})) + "\n")


def read_samples(manifest: Path) -> list[Sample]:
    """Read a manifest that `write_samples` wrote."""
    with manifest.open(encoding="utf-8") as lines:
        return [
            Sample(
                name=record["name"],
                image=Path(os.path.normpath(manifest.parent / record["image"])),
                digest=record["digest"],
                size_wh=tuple(record["size_wh"]),
                ground_truth=Detections.from_arrays(record["xyxy"], record["class_ids"]),
                labelled=tuple(record["labelled"]),
                mask=(mask := record["mask"]) and Mask(base64.b64decode(mask["png"]), tuple(mask["classes"])),
                scene=record["scene"],
                unboxed=tuple(record.get("unboxed", ())),
            )
            for record in map(json.loads, lines)
        ]


def read_unboxed_samples(splits_directory: Path, split: str) -> list[Sample]:
    """Return the positives of `split` that have no box. They are in no other manifest of the split."""
    manifest = splits_directory / f"{split}.unboxed.jsonl"
    return read_samples(manifest) if manifest.exists() else []
