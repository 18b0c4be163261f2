"""The ground truth of a batch, and the IoU functions that compare predictions with it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

EPSILON = 1e-7


class Targets(NamedTuple):
    """The labels of a batch. Boxes are padded to a fixed count G, so that no shape depends on the data."""

    xyxy: Tensor  # (B, G, 4) in pixels
    class_ids: Tensor  # (B, G)
    is_valid: Tensor  # (B, G), False for padding
    labelled: Tensor  # (B, classes, H / 8, W / 8), True where the absence of a box means background
    masks: Tensor | None  # (B, classes, H, W)
    has_mask_label: Tensor | None  # (B, classes, H, W), True where `masks` comes from a label


def compute_iou(first: Tensor, second: Tensor) -> Tensor:
    """Return the IoU of xyxy boxes, broadcasting over all but the last axis."""
    left, top, right, bottom = first.unbind(-1)
    other_left, other_top, other_right, other_bottom = second.unbind(-1)
    width = (torch.minimum(right, other_right) - torch.maximum(left, other_left)).clamp(min=0)
    height = (torch.minimum(bottom, other_bottom) - torch.maximum(top, other_top)).clamp(min=0)
    intersection = width * height
    areas = (right - left) * (bottom - top) + ((other_right - other_left) * (other_bottom - other_top) + EPSILON)
    return intersection / (areas - intersection)


def compute_ciou(first: Tensor, second: Tensor) -> Tensor:
    """Return the complete IoU: IoU minus penalties for centre distance and aspect ratio (Zheng et al., 2020)."""
    iou = compute_iou(first, second)
    enclosing_wh = torch.maximum(first[..., 2:], second[..., 2:]) - torch.minimum(first[..., :2], second[..., :2])
    offset = (first[..., :2] + first[..., 2:] - second[..., :2] - second[..., 2:]) / 2
    aspect_penalty = (_compute_diagonal_angle(first) - _compute_diagonal_angle(second)).square() * (4 / math.pi**2)
    aspect_weight = (aspect_penalty / (1 - iou + aspect_penalty + 1e-6)).detach()
    return iou - offset.square().sum(-1) / (enclosing_wh.square().sum(-1) + EPSILON) - aspect_weight * aspect_penalty


def _compute_diagonal_angle(xyxy: Tensor) -> Tensor:
    return torch.atan((xyxy[..., 2] - xyxy[..., 0]) / (xyxy[..., 3] - xyxy[..., 1] + 1e-4))
