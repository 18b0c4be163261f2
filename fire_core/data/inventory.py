"""List the images of each source in a merged data set, and compare two such lists."""

import json
from collections import Counter
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from fire_core.data.discovery import NO_LABEL_REASON, Problem
from fire_core.data.sample import Sample, read_samples
from fire_core.fingerprint import compute_digest

CHANGE_KINDS = ("added", "removed", "relabelled", "skipped")
_DIGEST_LENGTH = 12  # digests are compared only between two versions of one path


class Inventory(BaseModel):
    """Both mappings are keyed by source, then by the path inside the source."""

    images: dict[str, dict[str, tuple[str, str]]] = {}  # the digests of the image and of its labels
    skipped: dict[str, dict[str, str]] = {}  # the reasons, one per line

    @classmethod
    def from_merged(cls, directory: Path) -> Self:
        """Read the output of `merge_sources`. A missing `directory` gives an empty inventory."""
        inventory = cls()
        if not (directory / "samples.jsonl").exists():
            return inventory
        duplicates = json.loads((directory / "duplicates.json").read_bytes())
        for manifest in filter(Path.exists, (directory / "samples.jsonl", directory / "frames.jsonl")):
            for sample in read_samples(manifest):
                digests = sample.digest[:_DIGEST_LENGTH], _digest_labels(sample)
                for name in sample.name, *duplicates.get(sample.name, ()):
                    source, _, path = name.partition("/")
                    inventory.images.setdefault(source, {})[path] = digests
        reasons: dict[tuple[str, str], list[str]] = {}
        for problem in json.loads((directory / "problems.json").read_bytes()):
            source, _, path = problem["file"].partition("/")
            if path not in inventory.images.get(source, ()):  # an image with a label conflict is still used
                reasons.setdefault((source, path), []).append(problem["reason"].replace("\n", " "))
        for (source, path), lines in reasons.items():
            inventory.skipped.setdefault(source, {})[path] = "\n".join(lines)
        return inventory

    def count_unlabelled(self) -> dict[str, int]:
        """Return the number of images that are skipped for having no label, for each source that has any."""
        return Counter(
            source for source, files in self.skipped.items() for reason in files.values() if reason == NO_LABEL_REASON
        )


class SourceDiff(BaseModel):
    added: list[str]
    removed: list[str]
    relabelled: list[str]
    skipped: list[Problem]  # only those that the old inventory lacks
    recovered: list[str]  # files that only the old inventory skips


class DataDiff(BaseModel):
    sources: dict[str, SourceDiff] = {}  # only those that changed

    def count_changes(self) -> dict[str, dict[str, int]]:
        """Return the number of images for each source and each of CHANGE_KINDS."""
        return {name: {kind: len(getattr(diff, kind)) for kind in CHANGE_KINDS} for name, diff in self.sources.items()}

    def describe(self) -> str:
        """Return the non-zero counts as one line, which is empty if there are none."""
        return "; ".join(
            f"{name}: {', '.join(f'{count:,} {kind}' for kind, count in counts.items() if count)}"
            for name, counts in self.count_changes().items()
            if any(counts.values())
        )


def diff_inventories(old: Inventory, new: Inventory) -> DataDiff:
    """Return the changes from `old` to `new`. A path whose image content changed is both removed and added."""
    sources = {}
    for source in sorted({*old.images, *old.skipped, *new.images, *new.skipped}):
        old_images, new_images = old.images.get(source, {}), new.images.get(source, {})
        old_skipped, new_skipped = old.skipped.get(source, {}), new.skipped.get(source, {})
        retained = {path for path in old_images.keys() & new_images if old_images[path][0] == new_images[path][0]}
        diff = SourceDiff(
            added=sorted(new_images.keys() - retained),
            removed=sorted(old_images.keys() - retained - new_skipped.keys()),
            relabelled=sorted(path for path in retained if old_images[path] != new_images[path]),
            skipped=[
                Problem(path, reason)
                for path, reasons in sorted(new_skipped.items())
                for reason in sorted(set(reasons.split("\n")) - set(old_skipped.get(path, "").split("\n")))
            ],
            recovered=sorted(old_skipped.keys() - new_skipped.keys()),
        )
        if any(changes for _, changes in diff):
            sources[source] = diff
    return DataDiff(sources=sources)


def _digest_labels(sample: Sample) -> str:
    """Return a digest that does not depend on the order of the boxes."""
    boxes = sorted(zip(sample.ground_truth.class_ids.tolist(), sample.ground_truth.xyxy.tolist(), strict=True))
    return compute_digest(repr((boxes, sample.labelled, *sample.unboxed)), sample.mask.png if sample.mask else b"")[
        :_DIGEST_LENGTH
    ]
