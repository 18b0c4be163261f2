"""The hybrid feature extraction block of C2f_Hybrid (MTL-FSFDet, equations 9 to 11 and 19)."""

import torch
from torch import Tensor, nn

from fire_core.models.layers.blocks import DepthwiseConv, Residual
from fire_core.models.layers.idconv import IDConv
from fire_core.models.layers.osra import OSRA


class STE(Residual):
    """Squeezed token enhancer."""

    def __init__(self, channels: int) -> None:
        squeezed = max(16, channels // 8)
        super().__init__(
            DepthwiseConv(channels, 3),
            nn.GELU(),
            nn.Conv2d(channels, squeezed, 1),
            nn.GELU(),
            nn.Conv2d(squeezed, channels, 1, bias=False),
            nn.BatchNorm2d(channels),
        )


class HybridMixer(nn.Module):
    """Half the channels mix locally and half globally."""

    def __init__(self, channels: int, heads: int, reduction: int) -> None:
        super().__init__()
        self.idconv, self.osra, self.ste = IDConv(channels // 2), OSRA(channels // 2, heads, reduction), STE(channels)

    def forward(self, x: Tensor) -> Tensor:
        local_half, global_half = x.chunk(2, 1)
        mixed = self.idconv(local_half), self.osra(global_half)
        halves = [half.contiguous(memory_format=torch.channels_last) for half in mixed]
        return self.ste(torch.cat(halves, 1))


class HybridBlock(nn.Sequential):
    """The mixer and a feed-forward layer, each on a residual branch, in place of a bottleneck."""

    def __init__(self, channels: int, heads: int, reduction: int, expansion: int) -> None:
        hidden = expansion * channels
        mixer_norm, feed_forward_norm = nn.BatchNorm2d(channels), nn.BatchNorm2d(channels)
        for norm in (mixer_norm, feed_forward_norm):
            nn.init.constant_(norm.weight, 0.3)  # starting near the identity speeds early training
        super().__init__(
            Residual(HybridMixer(channels, heads, reduction), mixer_norm),
            Residual(
                nn.Conv2d(channels, hidden, 1), nn.SiLU(), nn.Conv2d(hidden, channels, 1, bias=False), feed_forward_norm
            ),
        )
