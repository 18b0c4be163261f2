"""The total loss of a network: its detection head's terms and the segmentation term."""

from torch import Tensor
from torch.nn import functional

from fire_core.losses.anchor_based import compute_anchor_based_loss
from fire_core.losses.anchor_free import compute_anchor_free_loss
from fire_core.losses.targets import Targets
from fire_core.models.layers.heads import AnchorHead
from fire_core.models.network import Network, RawOutput

MASK_LOSS_WEIGHT = 1.0


def compute_segmentation_loss(logits: Tensor, masks: Tensor, has_label: Tensor) -> Tensor:
    """Return cross-entropy plus Dice loss where `has_label` is true. All arguments are (B, classes, H, W).

    Other pixels get no gradient, since an image without a mask is not all background.
    """
    weight = has_label.float()
    ground_truth = masks.float() * weight
    cross_entropy = functional.binary_cross_entropy_with_logits(logits, ground_truth, weight, reduction="sum")
    predicted = logits.sigmoid() * weight
    pixel_axes = (0, 2, 3)
    dice = 1 - (2 * (predicted * ground_truth).sum(pixel_axes) + 1) / (
        predicted.sum(pixel_axes) + ground_truth.sum(pixel_axes) + 1
    )
    return MASK_LOSS_WEIGHT * (cross_entropy / weight.sum().clamp(min=1) + dice.mean())


def compute_losses(network: Network, output: RawOutput, targets: Targets) -> dict[str, Tensor]:
    """Return the weighted loss terms by name. Their sum is the objective."""
    if isinstance(network.head, AnchorHead):
        terms = compute_anchor_based_loss(output.levels, targets, network.head.anchors_wh)
    else:
        terms = compute_anchor_free_loss(output.levels, targets)
    if output.mask_logits is not None and targets.masks is not None and targets.has_mask_label is not None:
        terms["mask"] = compute_segmentation_loss(output.mask_logits, targets.masks, targets.has_mask_label)
    return terms
