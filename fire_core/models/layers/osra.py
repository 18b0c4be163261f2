"""Overlapping spatial reduction attention (MTL-FSFDet, equations 15 to 18; from TransXNet)."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from fire_core.models.layers.blocks import DepthwiseConv

PERIODS = (12, 48)  # of the position bias, in key cells (32 px)


class OSRA(nn.Module):
    """Attention from every position to a spatially reduced map, with a relative position bias.

    The bias B of equation 18 is a short Fourier series in the offset from query to key, per head and axis.
    Such a series is a dot product of features of the two positions. Appended to queries and keys, it needs no
    (queries, keys) table, fits any image size, and leaves the fused attention kernels usable.
    """

    frequencies: Tensor

    def __init__(self, channels: int, heads: int, reduction: int) -> None:
        super().__init__()
        self.heads, self.head_channels, self.reduction = heads, channels // heads, reduction
        self.reduce: nn.Module = nn.Identity()
        if reduction > 1:
            overlapping = DepthwiseConv(channels, reduction + 3, reduction, bias=False)
            self.reduce = nn.Sequential(overlapping, nn.BatchNorm2d(channels), nn.GELU())
        self.refine = DepthwiseConv(channels, 3)
        self.query = nn.Conv2d(channels, channels, 1)
        self.key_value = nn.Conv2d(channels, 2 * channels, 1)
        self.cosine_bias = nn.Parameter(torch.zeros(heads, 1, 2 * len(PERIODS)))
        self.sine_bias = nn.Parameter(torch.zeros(heads, 1, 2 * len(PERIODS)))
        self.register_buffer("frequencies", 2 * math.pi / torch.tensor(PERIODS), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        reduced = self.reduce(x)
        queries = self._split_heads(self.query(x)) * self.head_channels**-0.5
        keys, values = map(self._split_heads, self.key_value(reduced + self.refine(reduced)).chunk(2, 1))

        query_phase, key_phase = self._compute_phases(x, 1 / self.reduction), self._compute_phases(reduced, 1)
        cos, sin = key_phase.cos(), key_phase.sin()
        key_terms = [self.cosine_bias * cos - self.sine_bias * sin, self.cosine_bias * sin + self.sine_bias * cos]
        queries = _append_features(queries, [query_phase.cos(), query_phase.sin()])
        keys = _append_features(keys, key_terms)
        # The fused kernels require values and keys of equal width.
        values = torch.cat([values, torch.zeros_like(keys[..., self.head_channels :])], -1)

        attended = functional.scaled_dot_product_attention(queries, keys, values, scale=1.0)[..., : self.head_channels]
        return attended.transpose(1, 2).reshape(x.shape[0], x.shape[2], x.shape[3], -1).permute(0, 3, 1, 2)

    def _split_heads(self, x: Tensor) -> Tensor:
        """Reshape (B, C, H, W) to (B, heads, H * W, C / heads)."""
        return x.permute(0, 2, 3, 1).reshape(x.shape[0], -1, self.heads, self.head_channels).transpose(1, 2)

    def _compute_phases(self, x: Tensor, step: float) -> Tensor:
        """Return (H * W, 2 * periods) phases: each cell's row and then its column, times each frequency."""
        rows, columns = (torch.arange(side, device=x.device).float() * step for side in x.shape[2:])
        positions = torch.stack(torch.meshgrid(rows, columns, indexing="ij"), -1)
        return (positions[..., None] * self.frequencies).reshape(-1, 2 * len(PERIODS))


def _append_features(tokens: Tensor, terms: list[Tensor]) -> Tensor:
    extra = torch.cat(terms, -1).to(tokens.dtype)
    return torch.cat([tokens, extra.expand(*tokens.shape[:3], 4 * len(PERIODS))], -1)
