"""Plant label errors of four kinds in the corpus, and count how many the audit lists among its worst images."""

import argparse
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from fire_core.audit.findings import audit_samples
from fire_core.data.ledger import SPLITS
from fire_core.data.sample import ALL_CLASSES, Sample, read_samples
from fire_core.vision.detections import CLASS_NAMES, Detections, compute_pairwise_iou

MAX_MOVED_IOU = 0.3


def remove_box(sample: Sample, index: int, rng: np.random.Generator) -> Sample | None:
    """Remove one of several boxes. Removing the only one is the easier `file_as_negative`."""
    boxes = sample.ground_truth
    return replace(sample, ground_truth=boxes[np.arange(len(boxes)) != index]) if len(boxes) > 1 else None


def move_box(sample: Sample, index: int, rng: np.random.Generator) -> Sample | None:
    """Move a box to a random position inside the image, with an IoU under MAX_MOVED_IOU with the original."""
    xyxy = sample.ground_truth.xyxy.copy()
    box_wh = xyxy[index, 2:] - xyxy[index, :2]
    corners = rng.random((20, 2)) * (sample.size_wh - box_wh)
    candidates = np.hstack([corners, corners + box_wh])
    candidates = candidates[compute_pairwise_iou(xyxy[index, None], candidates)[0] < MAX_MOVED_IOU]
    if not len(candidates):
        return None
    xyxy[index] = candidates[0]
    return replace(sample, ground_truth=replace(sample.ground_truth, xyxy=xyxy))


def swap_class(sample: Sample, index: int, rng: np.random.Generator) -> Sample | None:
    """Give one box the other class."""
    class_ids = sample.ground_truth.class_ids.copy()
    class_ids[index] = 1 - class_ids[index]
    return replace(sample, ground_truth=replace(sample.ground_truth, class_ids=class_ids))


def file_as_negative(sample: Sample, index: int, rng: np.random.Generator) -> Sample | None:
    """Remove all boxes of an image with flames."""
    has_fire = CLASS_NAMES.index("fire") in sample.ground_truth.class_ids
    return replace(sample, ground_truth=Detections.from_arrays(), labelled=ALL_CLASSES) if has_fire else None


ERRORS = {
    "box removed": remove_box,
    "box moved": move_box,
    "class swapped": swap_class,
    "fire filed as a negative": file_as_negative,
}


def plant_errors(samples: list[Sample], error_count: int, seed: int) -> tuple[list[Sample], dict[str, str]]:
    """Return `samples` with one error in each of `error_count` random images, and each error's kind by image name."""
    rng, samples, kinds = np.random.default_rng(seed), list(samples), {}
    for index in rng.permutation(len(samples)):
        sample, kind = samples[index], list(ERRORS)[len(kinds) % len(ERRORS)]
        if not sample.is_negative and (changed := ERRORS[kind](sample, rng.integers(len(sample.ground_truth)), rng)):
            samples[index], kinds[sample.name] = replace(changed, mask=None), kind
            if len(kinds) == error_count:
                return samples, kinds
    raise SystemExit(f"the images allow only {len(kinds)} of {error_count} errors")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("splits", type=Path, help="store/splits of a workspace that has the corpus")
    parser.add_argument("--cache", type=Path, required=True, help="a directory for the features")
    parser.add_argument("--seeds", type=int, nargs="+", default=[100], help="the audit was tuned on 1 to 6")
    parser.add_argument("--errors", type=int, default=100)
    parser.add_argument("--worst", type=int, default=200)
    options = parser.parse_args()
    samples = [sample for split in SPLITS for sample in read_samples(options.splits / f"{split}.jsonl")]
    print(f"| Seed | {' | '.join(ERRORS)} | Among the {options.worst} worst | Listed at all | Images listed |")
    print("|---" * (len(ERRORS) + 4) + "|")
    for seed in options.seeds:
        planted, kinds = plant_errors(sorted(samples, key=lambda sample: sample.digest), options.errors, seed)
        names = [finding.sample.name for finding in audit_samples(planted, options.cache)]
        detected = Counter(kinds[name] for name in names[: options.worst] if name in kinds)
        cells = [seed, *(detected[kind] for kind in ERRORS), detected.total(), len(kinds.keys() & names), len(names)]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
