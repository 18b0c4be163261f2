"""YOLOv5's loss: a box is assigned to the anchors that match its shape, in its own cell and the two nearest."""

import torch
from torch import Tensor
from torch.nn import functional

from fire_core.losses.targets import Targets, compute_ciou
from fire_core.models.layers.heads import (
    ANCHORS_PER_CELL,
    FIELDS_PER_ANCHOR,
    RATIO_LIMIT,
    STRIDES,
    decode_anchor_logits,
    flatten_levels,
)

BOX_LOSS_WEIGHT, OBJECT_LOSS_WEIGHT, CLASS_LOSS_WEIGHT = 0.05, 1.0, 0.0125
LEVEL_WEIGHTS = (4.0, 1.0, 0.4)
CELLS_AT_640 = 80 * 80


def compute_anchor_based_loss(levels: list[Tensor], targets: Targets, anchors_wh: Tensor) -> dict[str, Tensor]:
    """Return the weighted box, objectness and class losses of an AnchorHead's outputs."""
    size = (targets.xyxy[..., 2:] - targets.xyxy[..., :2]).clamp(min=1e-3)
    ratio = size[:, :, None, None] / anchors_wh
    max_ratio = torch.maximum(ratio, 1 / ratio).amax(-1)  # (B, G, levels, anchors)
    # A box that matches no anchor is assigned its best one, or it would be learnt as background.
    is_best = max_ratio == max_ratio.amin((2, 3), keepdim=True)
    is_match = ((max_ratio < RATIO_LIMIT) | is_best) & targets.is_valid[..., None, None]

    per_level = [
        _compute_level_loss(level, STRIDES[index], anchors_wh[index], is_match[:, :, index], targets)
        for index, level in enumerate(levels)
    ]
    box, objectness, classes = zip(*per_level, strict=True)
    # Objectness is a mean over cells; this keeps its weight per object what it is at 640 px.
    object_weight = OBJECT_LOSS_WEIGHT * levels[0].shape[2] * levels[0].shape[3] / CELLS_AT_640
    weighted = [weight * loss for weight, loss in zip(LEVEL_WEIGHTS, objectness, strict=True)]
    return {
        "box": BOX_LOSS_WEIGHT * torch.stack(box).sum(),
        "object": object_weight * torch.stack(weighted).sum(),
        "class": CLASS_LOSS_WEIGHT * torch.stack(classes).sum(),
    }


def _compute_level_loss(
    level: Tensor, stride: int, anchors_wh: Tensor, is_match: Tensor, targets: Targets
) -> tuple[Tensor, Tensor, Tensor]:
    batch, _, rows, columns = level.shape
    fields = flatten_levels([level]).float().reshape(batch, -1, FIELDS_PER_ANCHOR)

    box_centres = (targets.xyxy[..., :2] + targets.xyxy[..., 2:]) / (2 * stride)
    x, y = box_centres.floor().unbind(-1)
    step_x, step_y = ((box_centres % 1 >= 0.5) * 2 - 1).unbind(-1)
    x, y = torch.stack([x, x + step_x, x], -1), torch.stack([y, y, y + step_y], -1)  # (B, G, 3 cells)
    in_bounds = (x >= 0) & (x < columns) & (y >= 0) & (y < rows)
    assigned = in_bounds[..., None] & is_match[:, :, None]  # (B, G, 3 cells, anchors)
    cells = ((y * columns + x) * in_bounds).long()
    flat_indices = (cells[..., None] * ANCHORS_PER_CELL + torch.arange(ANCHORS_PER_CELL, device=level.device)).flatten(
        1
    )
    selected = fields.gather(1, flat_indices[..., None].expand(-1, -1, FIELDS_PER_ANCHOR)).view(
        *assigned.shape, FIELDS_PER_ANCHOR
    )
    positive_count = assigned.sum().clamp(min=1)

    centres = (torch.stack([x, y], -1)[:, :, :, None] + 0.5) * stride
    boxes = decode_anchor_logits(selected[..., :4], centres, stride, anchors_wh)
    iou = compute_ciou(boxes, targets.xyxy[:, :, None, None])

    is_class = targets.class_ids[..., None, None, None] == torch.arange(FIELDS_PER_ANCHOR - 5, device=level.device)
    class_logits = selected[..., 5:]
    class_loss = functional.binary_cross_entropy_with_logits(
        class_logits, is_class.float().expand_as(class_logits), reduction="none"
    ).mean(-1)

    with torch.no_grad():
        quality = (iou.clamp(min=0) * assigned).flatten(1)
        target = torch.zeros_like(fields[..., 4]).scatter_reduce(1, flat_indices, quality, "amax")
        # A negative cell's weight is its predicted probability of the classes that are labelled there.
        labelled = flatten_levels([targets.labelled[..., :: stride // 8, :: stride // 8]])
        class_weights = fields[..., 5:].softmax(-1) * labelled.repeat_interleave(ANCHORS_PER_CELL, 1)
        weight = torch.where(target > 0, 1.0, class_weights.sum(-1))
    objectness = functional.binary_cross_entropy_with_logits(fields[..., 4], target, weight)
    return ((1 - iou) * assigned).sum() / positive_count, objectness, (class_loss * assigned).sum() / positive_count
