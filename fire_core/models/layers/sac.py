"""Switchable atrous convolution (SPS-YOLOv5, equation 1; from DetectoRS)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

DILATION = 3


class SAC(nn.Module):
    """A 3x3 convolution that blends dilations 1 and 3 at each position. It is initialised to dilation 1."""

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.stride = stride
        self.weight = nn.Parameter(nn.init.kaiming_uniform_(torch.empty(out_channels, in_channels, 3, 3), a=5**0.5))
        self.weight_difference = nn.Parameter(torch.zeros_like(self.weight))
        self.switch = nn.Conv2d(in_channels, 1, 1, bias=False)
        self.switch_bias = nn.Parameter(torch.ones(1))
        self.context_before, self.context_after = (
            nn.Conv2d(in_channels, in_channels, 1),
            nn.Conv2d(out_channels, out_channels, 1),
        )
        for layer in (self.switch, self.context_before, self.context_after):
            for parameter in layer.parameters():
                nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.context_before(x.mean((2, 3), keepdim=True))
        # The 1x1 and the pooling commute, and this order pools one channel instead of all.
        # The padding is explicit because CUDA's channels-last pooling gradient can ignore its own.
        padded = functional.pad(self.switch(x), (2, 2, 2, 2))
        switch = (functional.avg_pool2d(padded, 5, self.stride) + self.switch_bias).to(x.dtype)
        weight = self._standardise_weight()
        dense = functional.conv2d(x, weight, None, self.stride, 1)
        dilated = functional.conv2d(x, weight + self.weight_difference, None, self.stride, DILATION, DILATION)
        mixed = dilated + switch * (dense - dilated)
        return mixed + self.context_after(mixed.mean((2, 3), keepdim=True))

    def _standardise_weight(self) -> Tensor:
        """Return filters of zero mean and unit norm. Unit variance would overflow float16."""
        centred = self.weight - self.weight.mean((1, 2, 3), keepdim=True)
        return centred * ((centred * centred).sum((1, 2, 3), keepdim=True) + 1e-8).rsqrt()


def build_sac_unit(in_channels: int, out_channels: int, stride: int = 1) -> nn.Module:
    """Build a convolution unit whose convolution is a SAC."""
    return nn.Sequential(SAC(in_channels, out_channels, stride), nn.BatchNorm2d(out_channels), nn.SiLU())
