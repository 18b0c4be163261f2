"""Upsampling by two at learnt sampling points (MTL-FSFDet, equations 20 to 22; from DySample)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

GROUPS, OFFSET_SCALE = 4, 0.25


class DySample(nn.Module):
    """Doubles a feature map's size by bilinear sampling at predicted offsets."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channels = channels
        self.offsets = nn.Conv2d(channels, GROUPS * 2 * 4, 1)  # per group, x and y of four points
        nn.init.normal_(self.offsets.weight, std=0.001)  # so it starts as bilinear upsampling
        nn.init.zeros_(self.offsets.get_parameter("bias"))

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[2:]
        # Positions need float32: bfloat16 cannot distinguish neighbouring points of a wide map.
        offsets = functional.pixel_shuffle(self.offsets(x).float() * OFFSET_SCALE, 2)
        shift_x, shift_y = offsets.reshape(-1, 2, 2 * height, 2 * width).unbind(1)
        centre_y, centre_x = ((torch.arange(2 * side, device=x.device).float() + 0.5) / 2 for side in (height, width))
        points = torch.stack([(centre_x + shift_x) / width, (centre_y[:, None] + shift_y) / height], -1) * 2 - 1
        groups = x.float().contiguous().reshape(-1, self.channels // GROUPS, height, width)
        sampled = functional.grid_sample(groups, points, padding_mode="border", align_corners=False)
        merged = sampled.reshape(-1, self.channels, 2 * height, 2 * width)
        return merged.to(x.dtype).contiguous(memory_format=torch.channels_last)
