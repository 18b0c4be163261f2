"""Input-dependent depthwise convolution (MTL-FSFDet, equations 12 to 14; from TransXNet)."""

import torch
from torch import Tensor, nn

from fire_core.models.layers.blocks import convolve_depthwise, fold_batch_into_channels

KERNEL, BANKS, REDUCTION = 7, 2, 4


class IDConv(nn.Module):
    """A depthwise convolution whose kernels are an input-dependent mix of learnt banks."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        squeezed = channels // REDUCTION
        self.banks = nn.Parameter(nn.init.trunc_normal_(torch.empty(BANKS, channels, KERNEL, KERNEL), std=0.05))
        self.attend = nn.Sequential(
            nn.Conv2d(channels, squeezed, 1, bias=False),
            nn.BatchNorm2d(squeezed),
            nn.GELU(),
            nn.Conv2d(squeezed, BANKS * channels, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        batch, channels, height, width = x.shape
        pooled = _build_pooling_matrix(height, x) @ x @ _build_pooling_matrix(width, x).T
        attention = self.attend(pooled).reshape(-1, *self.banks.shape).softmax(1)
        kernels = (attention * self.banks).sum(1).reshape(int(batch * channels), 1, KERNEL, KERNEL)
        # Each image has its own kernels, so the batch is folded into the channels of one depthwise convolution.
        filtered = convolve_depthwise(fold_batch_into_channels(x), kernels)
        return filtered.permute(0, 2, 3, 1).reshape(height, width, batch, channels).permute(2, 3, 0, 1)


def _build_pooling_matrix(length: int, like: Tensor) -> Tensor:
    """Return (KERNEL, length) weights for adaptive average pooling, whose operator is slow and does not export."""
    cell = torch.arange(KERNEL, device=like.device)[:, None]
    position = torch.arange(length, device=like.device)
    overlaps = ((position + 1) * KERNEL > cell * length) & (position * KERNEL < (cell + 1) * length)
    weights = overlaps.float()
    return (weights / weights.sum(1, keepdim=True)).to(like.dtype)
