"""SPS-YOLOv5. With every switch off it is YOLOv5. Its third addition, Soft-NMS, is in `vision.suppression`."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor, nn

from fire_core.models.layers.blocks import C3, SPPF, ConvUnit, Residual, concatenate_channels
from fire_core.models.layers.heads import AnchorHead
from fire_core.models.layers.psa import PSA
from fire_core.models.layers.sac import build_sac_unit
from fire_core.models.network import Network, Stages
from fire_core.models.spec import NetworkSpec

DEPTHS = (3, 6, 9, 3)  # by stage, at strides 4 to 32


def build(spec: NetworkSpec) -> Network:
    """Build SPS-YOLOv5 with the components that `spec` enables."""
    widths = [spec.scale_channels(base) for base in (64, 128, 256, 512, 1024)]
    sac = spec.uses("sac")
    stages = [nn.Sequential(ConvUnit(3, widths[0], 6, 2))]
    for index, width in enumerate(widths[1:]):
        bottleneck = partial(_build_bottleneck, sac=sac and index >= 2)
        blocks = C3(width, width, spec.scale_repeats(DEPTHS[index]), bottleneck)
        stages.append(nn.Sequential(_build_conv3x3(widths[index], width, 2, sac), blocks))
    stages[-1].append(SPPF(widths[-1], widths[-1]))
    return Network(Stages(stages), Neck(widths[2:], spec.scale_repeats(3), spec.uses("psa")), AnchorHead(widths[2:]))


class Neck(nn.Module):
    """YOLOv5's path aggregation neck, with optional PSA after each lateral and downsampling convolution."""

    def __init__(self, channels: Sequence[int], repeats: int, psa: bool) -> None:
        super().__init__()

        def build_conv(in_channels: int, out_channels: int, kernel_size: int, stride: int) -> nn.Module:
            return nn.Sequential(
                ConvUnit(in_channels, out_channels, kernel_size, stride), PSA(out_channels) if psa else nn.Identity()
            )

        c8, c16, c32 = channels
        self.upsample = nn.Upsample(scale_factor=2)
        self.narrow32, self.middle16 = build_conv(c32, c16, 1, 1), C3(2 * c16, c16, repeats, _build_neck_block)
        self.narrow16, self.out8 = build_conv(c16, c8, 1, 1), C3(2 * c8, c8, repeats, _build_neck_block)
        self.lower8, self.out16 = build_conv(c8, c8, 3, 2), C3(2 * c8, c16, repeats, _build_neck_block)
        self.lower16, self.out32 = build_conv(c16, c16, 3, 2), C3(2 * c16, c32, repeats, _build_neck_block)

    def forward(self, in8: Tensor, in16: Tensor, in32: Tensor) -> list[Tensor]:
        narrow32 = self.narrow32(in32)
        narrow16 = self.narrow16(self.middle16(concatenate_channels([self.upsample(narrow32), in16])))
        out8 = self.out8(concatenate_channels([self.upsample(narrow16), in8]))
        out16 = self.out16(concatenate_channels([self.lower8(out8), narrow16]))
        out32 = self.out32(concatenate_channels([self.lower16(out16), narrow32]))
        return [out8, out16, out32]


def _build_conv3x3(in_channels: int, out_channels: int, stride: int, sac: bool) -> nn.Module:
    return build_sac_unit(in_channels, out_channels, stride) if sac else ConvUnit(in_channels, out_channels, 3, stride)


def _build_bottleneck(channels: int, sac: bool) -> nn.Module:
    return Residual(ConvUnit(channels, channels), _build_conv3x3(channels, channels, 1, sac))


def _build_neck_block(channels: int) -> nn.Module:
    return nn.Sequential(ConvUnit(channels, channels), ConvUnit(channels, channels, 3))
