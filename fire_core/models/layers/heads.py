"""Detection and segmentation heads, and the cell grid that they predict on. A is the number of candidates."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fire_core.models.layers.blocks import ConvUnit
from fire_core.vision.detections import CLASS_NAMES

STRIDES = (8, 16, 32)
BIN_COUNT = 16
LOGIT_LIMIT = 40  # above any trained logit, and low enough that exp() fits float32
ANCHORS_PER_CELL = 3
FIELDS_PER_ANCHOR = 5 + len(CLASS_NAMES)  # x, y, width, height, objectness, classes
RATIO_LIMIT = 4.0  # a box is at most this many times as wide or as tall as its anchor


def compute_cell_centres(levels: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the (A, 2) centres in pixels and the (A, 1) strides of all cells, by level and then by row."""
    centres, strides = [], []
    for level, stride in zip(levels, STRIDES, strict=True):
        rows, columns = (torch.arange(side, device=level.device).float() + 0.5 for side in level.shape[2:])
        y, x = torch.meshgrid(rows, columns, indexing="ij")
        centres.append(torch.stack([x, y], -1).reshape(-1, 2) * stride)
        strides.append(torch.full_like(centres[-1][:, :1], stride))
    return torch.cat(centres), torch.cat(strides)


def flatten_levels(levels: list[Tensor]) -> Tensor:
    """Reshape and concatenate the feature maps to (B, A, channels), in the order of `compute_cell_centres`."""
    return torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in levels], 1)


class AnchorFreeHead(nn.Module):
    """YOLOv8's head: per cell, class scores and a distribution over the distance to each side of the box."""

    def __init__(self, channels: Sequence[int], box_width: int = 0, class_width: int = 0, depth: int = 2) -> None:
        """Build a box and a class branch for each level, each with `depth` hidden layers."""
        super().__init__()
        # The biases initialise boxes to a few cells wide and scores to near zero, the most common targets.
        box_bias, class_bias = (-0.4 * torch.arange(BIN_COUNT)).repeat(4), torch.full((len(CLASS_NAMES),), -5.5)
        self.box_branches = nn.ModuleList(
            _build_branch(in_channels, box_width, depth, box_bias) for in_channels in channels
        )
        self.class_branches = nn.ModuleList(
            _build_branch(in_channels, class_width, depth, class_bias) for in_channels in channels
        )

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        branches = zip(features, self.box_branches, self.class_branches, strict=True)
        return [torch.cat([boxes(x), classes(x)], 1) for x, boxes, classes in branches]

    def decode(self, levels: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Return (B, A, 4) xyxy boxes in pixels and (B, A, classes) scores."""
        side_logits, class_logits = split_logits(levels)
        return decode_side_logits(side_logits, *compute_cell_centres(levels)), class_logits.sigmoid()


def split_logits(levels: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Return (B, A, 4 * BIN_COUNT) logits of the left, top, right and bottom distances, and the class logits."""
    cells = flatten_levels(levels).float()
    return cells[..., : 4 * BIN_COUNT], cells[..., 4 * BIN_COUNT :]


def decode_side_logits(side_logits: Tensor, centres: Tensor, strides: Tensor) -> Tensor:
    """Return xyxy boxes. Each distance is its softmax's mean, computed five times faster as one matrix product."""
    bin_index, side = (
        torch.arange(4 * BIN_COUNT, device=side_logits.device)[:, None],
        torch.arange(4, device=side_logits.device),
    )
    side_mask = ((bin_index >= side * BIN_COUNT) & (bin_index < (side + 1) * BIN_COUNT)).float()
    sums = side_logits.clamp(-LOGIT_LIMIT, LOGIT_LIMIT).exp() @ torch.cat(
        [side_mask * (bin_index - side * BIN_COUNT), side_mask], 1
    )
    distances = sums[..., :4] / sums[..., 4:] * strides
    return torch.cat([centres - distances[..., :2], centres + distances[..., 2:]], -1)


def _build_branch(in_channels: int, width: int, depth: int, bias: Tensor) -> nn.Module:
    predictor = nn.Conv2d(width if depth else in_channels, len(bias), 1)
    predictor.bias = nn.Parameter(bias.clone())
    return nn.Sequential(*(ConvUnit(width if index else in_channels, width, 3) for index in range(depth)), predictor)


class AnchorHead(nn.Module):
    """YOLOv5's head: per cell and anchor, a box relative to that anchor, an objectness and class scores."""

    anchors_wh: Tensor  # (levels, ANCHORS_PER_CELL, 2) in pixels

    def __init__(self, channels: Sequence[int]) -> None:
        super().__init__()
        self.predictors = nn.ModuleList()
        for in_channels, objectness in zip(channels, (-6.5, -5.5, -4.5), strict=True):  # the prior for a few objects
            predictor = nn.Conv2d(in_channels, ANCHORS_PER_CELL * FIELDS_PER_ANCHOR, 1)
            bias = torch.zeros(ANCHORS_PER_CELL, FIELDS_PER_ANCHOR)
            bias[:, 4] = objectness
            predictor.bias = nn.Parameter(bias.flatten())
            self.predictors.append(predictor)
        shapes = torch.tensor([[2.0, 2.0], [3.0, 5.0], [6.0, 4.0]])
        self.register_buffer("anchors_wh", torch.tensor(STRIDES)[:, None, None] * shapes)

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        return [predictor(x) for x, predictor in zip(features, self.predictors, strict=True)]

    def decode(self, levels: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Return (B, A, 4) xyxy boxes in pixels and (B, A, classes) scores."""
        fields = flatten_levels(levels).float().reshape(levels[0].shape[0], -1, ANCHORS_PER_CELL, FIELDS_PER_ANCHOR)
        centres, strides = compute_cell_centres(levels)
        anchors = [self.anchors_wh[i].expand(level.shape[2] * level.shape[3], -1, -1) for i, level in enumerate(levels)]
        boxes = decode_anchor_logits(fields[..., :4], centres[:, None], strides[:, None], torch.cat(anchors))
        return boxes.flatten(1, 2), (fields[..., 4:5].sigmoid() * fields[..., 5:].sigmoid()).flatten(1, 2)

    def fit_anchors(self, box_wh: Tensor) -> None:
        """Fit the anchors to (N, 2) box sizes by k-means, in log space because anchors are matched by ratio."""
        anchor_count = len(STRIDES) * ANCHORS_PER_CELL
        if len(box_wh) < anchor_count:
            return
        sizes = box_wh.clamp(min=2).log()
        sizes = sizes[sizes.sum(1).argsort(stable=True)]
        centroids = sizes[((torch.arange(anchor_count) + 0.5) * len(sizes) / anchor_count).long()]
        for _ in range(50):
            members = nn.functional.one_hot(torch.cdist(sizes, centroids).argmin(1), anchor_count).float().T
            cluster_sizes = members.sum(1, keepdim=True)
            centroids = torch.where(cluster_sizes > 0, members @ sizes / cluster_sizes, centroids)
        self.anchors_wh.copy_(centroids[centroids.sum(1).argsort()].exp().view_as(self.anchors_wh))


def decode_anchor_logits(box_logits: Tensor, centres: Tensor, strides: Tensor | int, anchors_wh: Tensor) -> Tensor:
    """Return xyxy boxes in pixels from offsets and sizes relative to their cells and anchors."""
    bounded = box_logits.sigmoid()
    box_centres = centres + (bounded[..., :2] * 2 - 1) * strides
    half_size = bounded[..., 2:] ** 2 * anchors_wh * (RATIO_LIMIT / 2)
    return torch.cat([box_centres - half_size, box_centres + half_size], -1)


class SegmentationHead(nn.Module):
    """MTL-FSFDet's auxiliary head (section 2.3.6): from the stride-8 map to a logit per class and pixel.

    Separating smoke from haze needs context, so most weights are in a stride-32 branch, which has a large receptive
    field at low cost.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        half = channels // 2
        self.context = nn.Sequential(
            ConvUnit(channels, 2 * channels, 3, 2),
            ConvUnit(2 * channels, 4 * channels, 3, 2),
            ConvUnit(4 * channels, 6 * channels, 3),
            ConvUnit(6 * channels, half),
            nn.Upsample(scale_factor=4, mode="bilinear"),
        )
        self.detail = ConvUnit(channels, half, 3)
        self.decode = nn.Sequential(
            nn.Upsample(scale_factor=2),
            ConvUnit(half, half // 2, 3),
            nn.Conv2d(half // 2, len(CLASS_NAMES), 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        logits = self.decode(self.detail(x) + self.context(x)).float().contiguous()
        return nn.functional.interpolate(logits, scale_factor=4, mode="bilinear")
