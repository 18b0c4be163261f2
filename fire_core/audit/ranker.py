"""Turn the disagreement between an image's labels and its prediction into evidence of a label error.

A fixed formula would list every image that the head finds hard, such as a faint plume. Two small classifiers learn
instead which disagreements are usual in this data set, and which follow from simulated errors.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from fire_core.audit.head import CELL_COUNT, Array, DensePrediction, get_relative_boxes, minimise_loss, rasterise_boxes
from fire_core.data.sample import ALL_CLASSES, Sample
from fire_core.vision.detections import Detections, compute_pairwise_iou

CORRECT, MISPLACED, SWAPPED = range(3)  # the box classifier's classes
MISSING = 1  # the image classifier's other class

_MAX_SIMULATED_IOU = 0.4  # a box that moved less is still nearly right
_STEP_COUNT = 300
_BATCH_SIZE = 256


class Disagreement(NamedTuple):
    """Measures of how far an image's labels are from its prediction."""

    by_box: Array  # (boxes, measures)
    by_class: Array  # (classes, measures), of what is predicted outside the boxes
    unlabelled_xyxy: Array  # (classes, 4): the most confident predicted box that matches no label, in fractions


def measure_disagreement(sample: Sample, prediction: DensePrediction) -> Disagreement:
    """Compare the labels of `sample` with `prediction`."""
    coverage, centreness, predicted_xyxy = prediction
    boxes, class_ids, classes = get_relative_boxes(sample), sample.ground_truth.class_ids, np.array(ALL_CLASSES)
    inside = rasterise_boxes(boxes)[:, None]  # (boxes, 1, cells)
    has_class = (class_ids[:, None] == classes)[..., None]  # (boxes, classes, 1)
    iou = compute_pairwise_iou(boxes, predicted_xyxy.reshape(-1, 4)).reshape(-1, len(classes), CELL_COUNT)
    labelled_area = (inside * has_class).max(0, initial=0)
    uncovered = coverage * (1 - labelled_area)
    unmatched = centreness * (1 - (iou * has_class).max(0, initial=0)) ** 2
    unlabelled = unmatched * (1 - labelled_area)
    class_measures = np.column_stack([
        *(values.max(1) for values in (uncovered, unmatched, unlabelled, coverage, centreness)),
        has_class.any((0, 2)),
        *(np.sqrt(values.mean(1)) for values in (uncovered, uncovered**2, labelled_area)),
    ])  # fmt: skip

    def compute_weighted_mean(values: Array, weights: Array) -> Array:
        return (values * weights).sum(2) / (weights.sum(2) + 1e-6)

    peak_coverage = (inside * coverage).max(2) / (inside.max(2) + 1e-6)
    box_measures = np.stack([
        peak_coverage, compute_weighted_mean(coverage, inside), compute_weighted_mean(uncovered, inside),
        compute_weighted_mean(iou, inside * centreness),
        *(values.max(2) for values in (iou * centreness, iou**3 * centreness, iou * unmatched)),
    ], 2)  # fmt: skip
    indices, other_ids = np.arange(len(boxes)), 1 - class_ids
    by_box = np.column_stack([
        box_measures[indices, class_ids], box_measures[indices, other_ids],
        class_measures[class_ids], class_measures[other_ids], class_ids, np.sqrt(inside.mean((1, 2))),
    ])  # fmt: skip
    is_other_labelled = [1 - class_id in sample.labelled for class_id in ALL_CLASSES]
    by_class = np.column_stack([class_measures, class_measures[::-1], classes, is_other_labelled])
    unlabelled_xyxy = predicted_xyxy[classes, unlabelled.argmax(1)]
    return Disagreement(by_box.astype(np.float32), by_class.astype(np.float32), unlabelled_xyxy)


class Examples(NamedTuple):
    """Rows of measures, each with its class."""

    by_box: list[tuple[Array, int]]
    by_class: list[tuple[Array, int]]


def simulate_errors(sample: Sample, prediction: DensePrediction, rng: np.random.Generator) -> Examples:
    """Return the measures of the real labels as CORRECT, and those of a few boxes removed, swapped and displaced."""
    boxes = sample.ground_truth
    actual = measure_disagreement(sample, prediction)
    examples = Examples(
        [(row, CORRECT) for row in actual.by_box], [(actual.by_class[c], CORRECT) for c in sample.labelled]
    )

    def measure_altered(altered_boxes: Detections) -> Disagreement:
        return measure_disagreement(replace(sample, ground_truth=altered_boxes), prediction)

    for index in rng.permutation(len(boxes))[:2]:
        is_altered, box, class_id = np.arange(len(boxes)) == index, boxes.xyxy[index], boxes.class_ids[index]
        examples.by_class.append((measure_altered(boxes[~is_altered]).by_class[class_id], MISSING))
        swapped = replace(boxes, class_ids=boxes.class_ids ^ is_altered)
        examples.by_box.append((measure_altered(swapped).by_box[index], SWAPPED))
        # The centre stays inside the image, and the rest is clipped, as when a label has a wrong offset.
        offset = rng.random(2) * sample.size_wh - (box[:2] + box[2:]) / 2
        moved_box = np.clip(box + np.tile(offset, 2), 0, 2 * sample.size_wh).astype(np.float32)
        if compute_pairwise_iou(box[None], moved_box[None]).item() < _MAX_SIMULATED_IOU:
            moved = replace(boxes, xyxy=np.where(is_altered[:, None], moved_box, boxes.xyxy))
            examples.by_box.append((measure_altered(moved).by_box[index], MISPLACED))
    return examples


class Ranker:
    """The two classifiers, trained on the `examples` of images that the head did not train on."""

    def __init__(self, examples: Sequence[Examples]) -> None:
        self._box_classifier = _Classifier([row for image in examples for row in image.by_box], 3)
        self._image_classifier = _Classifier([row for image in examples for row in image.by_class], 2)

    def compute_log_odds(self, disagreement: Disagreement) -> tuple[Array, Array]:
        """Return the (boxes, 2) log-odds of MISPLACED and SWAPPED, and the (classes,) log-odds of MISSING."""
        missing = self._image_classifier.compute_log_odds(disagreement.by_class)[:, 0]
        return self._box_classifier.compute_log_odds(disagreement.by_box), missing


class _Classifier:
    def __init__(self, rows: list[tuple[Array, int]], class_count: int) -> None:
        measures, targets = np.stack([row for row, _ in rows]), torch.tensor([target for _, target in rows])
        self._mean, self._deviation = measures.mean(0), measures.std(0) + 0.02
        self._network = nn.Sequential(nn.Linear(measures.shape[1], 32), nn.SiLU(), nn.Linear(32, class_count))
        inputs = self._standardise(measures)

        def compute_loss() -> torch.Tensor:
            batch = torch.randint(len(rows), (_BATCH_SIZE,))
            return functional.cross_entropy(self._network(inputs[batch]), targets[batch])

        minimise_loss(self._network, compute_loss, _STEP_COUNT, learning_rate=0.01)

    def compute_log_odds(self, measures: Array) -> Array:
        """Return the log-odds of each class after the first, against CORRECT."""
        with torch.inference_mode():
            logits = self._network(self._standardise(measures)).numpy()
        return logits[:, 1:] - logits[:, :1]

    def _standardise(self, measures: Array) -> torch.Tensor:
        return torch.from_numpy((measures - self._mean) / self._deviation)
