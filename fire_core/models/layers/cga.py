"""Content-guided attention fusion (MTL-FSFDet, equations 23 to 27; from DEA-Net)."""

import torch
from torch import Tensor, nn

from fire_core.models.layers.blocks import DepthwiseConv

REDUCTION = 8


class CGAFusion(nn.Module):
    """Blends two feature maps of equal shape with a learnt weight for each channel and position."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        squeezed = channels // REDUCTION
        self.spatial = nn.Conv2d(2, 1, 7, padding=3)
        self.channel = nn.Sequential(nn.Conv2d(channels, squeezed, 1), nn.ReLU(), nn.Conv2d(squeezed, channels, 1))
        # Equation 26 shuffles the two maps together and convolves them in groups of two channels. That is the sum of
        # two depthwise convolutions, which have far faster kernels.
        self.from_content, self.from_coarse = DepthwiseConv(channels, 7), DepthwiseConv(channels, 7, bias=False)
        self.project = nn.Conv2d(channels, channels, 1)

    def forward(self, low: Tensor, high: Tensor) -> Tensor:
        summed = low + high
        spatial = self.spatial(torch.cat([summed.mean(1, keepdim=True), summed.max(1, keepdim=True).values], 1))
        coarse = (self.channel(summed.mean((2, 3), keepdim=True)) + spatial).contiguous(
            memory_format=torch.channels_last
        )
        weight = (self.from_content(summed) + self.from_coarse(coarse)).sigmoid()
        return self.project(summed + high + weight * (low - high))
