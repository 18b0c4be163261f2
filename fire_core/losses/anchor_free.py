"""YOLOv8's objective: task-aligned assignment (TOOD), CIoU, distribution focal loss and class cross-entropy."""

import torch
from torch import Tensor
from torch.nn import functional

from fire_core.losses.targets import Targets, compute_ciou, compute_iou
from fire_core.models.layers.heads import (
    BIN_COUNT,
    STRIDES,
    compute_cell_centres,
    decode_side_logits,
    flatten_levels,
    split_logits,
)

BOX_LOSS_WEIGHT, CLASS_LOSS_WEIGHT, DFL_LOSS_WEIGHT = 7.5, 0.5, 1.5
TOP_CELLS, ALPHA, BETA = 10, 0.5, 6


def compute_anchor_free_loss(levels: list[Tensor], targets: Targets) -> dict[str, Tensor]:
    """Return the weighted box, class and distribution focal losses of an AnchorFreeHead's outputs."""
    side_logits, class_logits = split_logits(levels)
    centres, strides = compute_cell_centres(levels)
    with torch.no_grad():
        cells, quality = assign_cells(decode_side_logits(side_logits, centres, strides), class_logits, centres, targets)
    cells_per_box = cells.shape[2]
    cells, quality = cells.flatten(1), quality.flatten(1)
    total_quality = quality.sum().clamp(min=1)

    class_count = class_logits.shape[2]
    flat_indices = cells * class_count + targets.class_ids.repeat_interleave(cells_per_box, 1)
    target = torch.zeros_like(class_logits).flatten(1).scatter_add(1, flat_indices, quality).view_as(class_logits)
    labelled = flatten_levels([targets.labelled[..., :: stride // 8, :: stride // 8] for stride in STRIDES])
    class_loss = functional.binary_cross_entropy_with_logits(class_logits, target, reduction="none")

    # Only the few assigned cells have a box loss, so they are gathered first.
    side_logits = side_logits.gather(1, cells[..., None].expand(-1, -1, 4 * BIN_COUNT))
    centres, strides, xyxy = centres[cells], strides[cells], targets.xyxy.repeat_interleave(cells_per_box, 1)
    box_loss = 1 - compute_ciou(decode_side_logits(side_logits, centres, strides), xyxy)
    distances = (torch.cat([centres - xyxy[..., :2], xyxy[..., 2:] - centres], -1) / strides).clamp(0, BIN_COUNT - 1)
    two_nearest_bins = (1 - (distances[..., None] - torch.arange(BIN_COUNT, device=xyxy.device)).abs()).clamp(min=0)
    dfl_loss = -(side_logits.unflatten(2, (4, BIN_COUNT)).log_softmax(3) * two_nearest_bins).sum(3).mean(2)

    return {
        "box": BOX_LOSS_WEIGHT * (box_loss * quality).sum() / total_quality,
        "class": CLASS_LOSS_WEIGHT * (class_loss * (labelled | (target > 0))).sum() / total_quality,
        "dfl": DFL_LOSS_WEIGHT * (dfl_loss * quality).sum() / total_quality,
    }


def assign_cells(xyxy: Tensor, class_logits: Tensor, centres: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
    """Return the (B, G, TOP_CELLS) best cells of each ground-truth box and their target scores, 0 if unassigned."""
    ground_truth = targets.xyxy[:, :, None]
    box_centres = (ground_truth[..., :2] + ground_truth[..., 2:]) / 2
    # A distant plume can fall between cell centres, so every box covers at least its nearest cell.
    half_size = ((ground_truth[..., 2:] - ground_truth[..., :2]) / 2).clamp(min=STRIDES[0] / 2)
    inside = targets.is_valid[..., None]
    for axis in range(2):
        inside = inside & ((centres[:, axis] - box_centres[..., axis]).abs() <= half_size[..., axis])

    planar = xyxy.transpose(1, 2).contiguous().transpose(1, 2)  # each edge contiguous, which lets the IoU vectorise
    iou = compute_iou(ground_truth, planar[:, None]) * inside
    class_scores = class_logits.sigmoid().pow(ALPHA).transpose(1, 2)
    scores = class_scores.gather(1, targets.class_ids[..., None].expand_as(iou))
    alignment, cells = (scores * (iou * iou).pow(BETA // 2)).topk(TOP_CELLS, 2)

    # A cell selected by several boxes goes to the one with the highest IoU; ties go to the lowest index.
    iou = iou.gather(2, cells)
    priorities = (iou * 2**20).long() * iou.shape[1] - torch.arange(iou.shape[1], device=xyxy.device)[:, None]
    priorities, cell_indices = priorities.flatten(1), cells.flatten(1)
    max_priorities = priorities.new_zeros(xyxy.shape[:2]).scatter_reduce(1, cell_indices, priorities, "amax")
    is_assigned = (priorities == max_priorities.gather(1, cell_indices)).view_as(iou)
    alignment, iou = alignment * is_assigned, iou * is_assigned
    return cells, alignment / alignment.amax(2, keepdim=True).clamp(min=1e-30) * iou.amax(2, keepdim=True)
