"""A small detection head on frozen features, which is cheap enough to train once for each fold."""

from collections.abc import Callable, Iterator, Sequence
from itertools import batched
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from fire_core.audit.features import COARSE_SHAPE, FINE_SHAPE, GRID_HEIGHT, GRID_WIDTH, FeatureCache
from fire_core.data.sample import ALL_CLASSES, Sample
from fire_core.losses.targets import compute_iou

Array = NDArray[np.float32]

CELL_COUNT = GRID_HEIGHT * GRID_WIDTH
_GRID_WH = np.array([GRID_WIDTH, GRID_HEIGHT], np.float32)
_CELL_CORNERS = np.indices((GRID_HEIGHT, GRID_WIDTH), np.float32)[::-1].reshape(2, -1).T  # (cells, 2): x, y in cells
_CELL_CENTRES = (_CELL_CORNERS + 0.5) / _GRID_WH

_CHANNELS = 32
_BATCH_SIZE = 16
_EPOCHS = 5
_MIN_STEPS, _MAX_STEPS = 200, 3000
_STATISTICS_IMAGE_COUNT = 64


class DensePrediction(NamedTuple):
    """What the head predicts for each class and cell of one image."""

    coverage: Array  # (classes, cells): the probability that a box covers the cell
    centreness: Array  # (classes, cells): near 1 at the centre of a box
    xyxy: Array  # (classes, cells, 4): that box, in fractions of the image


def get_relative_boxes(sample: Sample) -> Array:
    """Return the (N, 4) boxes of `sample` in fractions of the image."""
    return np.asarray(sample.ground_truth.xyxy / np.tile(sample.size_wh, 2), np.float32)


def rasterise_boxes(relative_xyxy: Array) -> Array:
    """Return the (N, cells) fraction of each cell that each box covers."""
    left, top, right, bottom = (relative_xyxy * np.tile(_GRID_WH, 2)).T[:, :, None]
    x, y = _CELL_CORNERS.T
    return ((right - x).clip(0, 1) - (left - x).clip(0, 1)) * ((bottom - y).clip(0, 1) - (top - y).clip(0, 1))


class DetectionHead(nn.Module):
    """Merges the two feature maps, and mixes them along rows and columns to see the extent of a large plume."""

    def __init__(self, fine: Tensor, coarse: Tensor) -> None:
        """`fine` and `coarse` are training features, from which the inputs' means and deviations are taken."""
        super().__init__()
        self._fine_statistics, self._coarse_statistics = (torch.std_mean(maps, (0, 1, 2)) for maps in (fine, coarse))
        self.coarse_projection = nn.Linear(COARSE_SHAPE[2], 2 * _CHANNELS)
        self.coarse_conv = nn.Conv2d(2 * _CHANNELS, _CHANNELS, 3, padding=1)
        self.image_projection = nn.Linear(2 * _CHANNELS, _CHANNELS)
        self.fine_projection = nn.Linear(FINE_SHAPE[2], _CHANNELS)
        self.fine_conv = nn.Conv2d(_CHANNELS, _CHANNELS, 3, padding=1)
        self.norm = nn.LayerNorm(_CHANNELS)
        self.row_mixer, self.column_mixer = _create_mixer(GRID_WIDTH), _create_mixer(GRID_HEIGHT)
        self.mlp = nn.Sequential(nn.Linear(3 * _CHANNELS, _CHANNELS), nn.ReLU(), nn.Linear(_CHANNELS, _CHANNELS))
        self.output = nn.Linear(_CHANNELS, 6 * len(ALL_CLASSES))
        self.output.bias.data = torch.tensor([-2.0, -3, 0, 0, 0, 0] * len(ALL_CLASSES))  # most cells are background

    def forward(self, fine: Tensor, coarse: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (N, classes, cells, 2) coverage and centreness logits, and the (N, classes, cells, 4) boxes."""
        coarse = _standardise(coarse, *self._coarse_statistics)
        coarse = coarse * functional.dropout(torch.ones_like(coarse[:, :1, :1]), 0.2, self.training)
        coarse = self.coarse_projection(coarse).relu()
        context = self.coarse_conv(coarse.permute(0, 3, 1, 2))
        context = context + self.image_projection(coarse.mean((1, 2)))[:, :, None, None]
        cells = self.fine_projection(_standardise(fine, *self._fine_statistics)).permute(0, 3, 1, 2)
        cells = (cells + functional.interpolate(context, scale_factor=2)).relu()
        cells = (cells + self.fine_conv(cells).relu()).permute(0, 2, 3, 1)
        normed = self.norm(cells)
        mixed = [normed, self.row_mixer @ normed, (self.column_mixer @ normed.flatten(2)).view_as(normed)]
        outputs = self.output(cells + self.mlp(torch.cat(mixed, 3))).view(len(cells), CELL_COUNT, -1, 6).transpose(1, 2)
        distances, centres = functional.softplus(outputs[..., 2:]) / 4, torch.from_numpy(_CELL_CENTRES)
        return outputs[..., :2], torch.cat([centres - distances[..., :2], centres + distances[..., 2:]], 3)


def train_head(samples: Sequence[Sample], features: FeatureCache) -> DetectionHead:
    """Train a head on `samples`. A class that an image's source does not label adds nothing to the loss."""
    step_count = min(max(_EPOCHS * len(samples) // _BATCH_SIZE, _MIN_STEPS), _MAX_STEPS)
    epoch_count = -(-step_count * _BATCH_SIZE // len(samples))
    order = torch.cat([torch.randperm(len(samples)) for _ in range(epoch_count)]).tolist()
    head = DetectionHead(*features.read_features([samples[index] for index in order[:_STATISTICS_IMAGE_COUNT]]))
    batches = batched((samples[index] for index in order), _BATCH_SIZE)

    def compute_loss() -> Tensor:
        batch = next(batches)
        logits, xyxy = head(*features.read_features(batch))
        targets = torch.from_numpy(np.stack([_build_targets(sample) for sample in batch]))
        is_labelled = torch.tensor([[class_id in sample.labelled for class_id in ALL_CLASSES] for sample in batch])
        errors = functional.binary_cross_entropy_with_logits(logits, targets[..., :2], reduction="none")
        is_central = targets[..., 1] > 0.3
        target_xyxy = targets[..., 2:][is_central]
        # A large box has more central cells, and would otherwise outweigh the small ones.
        weights = targets[..., 1][is_central] / (target_xyxy[:, 2:] - target_xyxy[:, :2]).prod(1).clamp(0.004).sqrt()
        box_loss = ((1 - compute_iou(xyxy[is_central], target_xyxy)) * weights).sum() / weights.sum().clamp(1e-6)
        return ((errors[..., 0] + 2 * errors[..., 1]) * is_labelled[..., None]).mean() + box_loss / 2

    minimise_loss(head, compute_loss, step_count, learning_rate=0.01)
    return head.eval()


def predict_samples(
    head: DetectionHead, samples: Sequence[Sample], features: FeatureCache
) -> Iterator[DensePrediction]:
    """Yield the prediction of `head` for each of `samples`."""
    for batch in batched(samples, _BATCH_SIZE):
        with torch.inference_mode():
            logits, xyxy = head(*features.read_features(batch))
        probabilities = logits.sigmoid().numpy()
        yield from map(DensePrediction, probabilities[..., 0], probabilities[..., 1], xyxy.numpy().clip(0, 1))


def minimise_loss(model: nn.Module, compute_loss: Callable[[], Tensor], step_count: int, learning_rate: float) -> None:
    """Take `step_count` AdamW steps, with a short warm-up and a linear decay of `learning_rate`."""
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1, fused=True)
    for step in range(step_count):
        optimizer.param_groups[0]["lr"] = learning_rate * min((step + 1) / 30, 1 - step / step_count)
        optimizer.zero_grad()
        compute_loss().backward()
        optimizer.step()


def _build_targets(sample: Sample) -> Array:
    """Return the (classes, cells, 6) coverage, centreness, and box whose centreness is highest at the cell."""
    targets, boxes = np.zeros((len(ALL_CLASSES), CELL_COUNT, 6), np.float32), get_relative_boxes(sample)
    for box, coverage, class_id in zip(boxes, rasterise_boxes(boxes), sample.ground_truth.class_ids, strict=True):
        deviation = np.maximum((box[2:] - box[:2]) / 5, 0.5 / _GRID_WH)
        centreness = np.exp(-np.square((_CELL_CENTRES - (box[:2] + box[2:]) / 2) / deviation).sum(1) / 2)
        centreness /= centreness.max()
        target = targets[class_id]
        target[centreness > target[:, 1], 2:] = box
        target[:, 0], target[:, 1] = np.maximum(target[:, 0], coverage), np.maximum(target[:, 1], centreness)
    return targets


def _create_mixer(length: int) -> nn.Parameter:
    """Return a (length, length) matrix that starts as a blur over a tenth of `length`."""
    positions = torch.arange(length)
    return nn.Parameter(torch.softmax(-(positions[:, None] - positions).abs() * 10 / length, 1))


def _standardise(maps: Tensor, deviation: Tensor, mean: Tensor) -> Tensor:
    return (maps - mean) / (deviation + 1e-3)
