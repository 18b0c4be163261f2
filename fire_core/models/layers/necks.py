"""Necks: they fuse the backbone's feature maps at strides 8, 16 and 32."""

from collections.abc import Sequence

from torch import Tensor, nn

from fire_core.models.layers.blocks import C2f, ConvUnit, concatenate_channels
from fire_core.models.layers.cga import CGAFusion
from fire_core.models.layers.dysample import DySample


class TopDownJoin(nn.Module):
    """Upsamples a deep feature map to the size of a shallow one, and fuses the two."""

    def __init__(self, shallow_channels: int, deep_channels: int, dysample: bool, cga: bool) -> None:
        super().__init__()
        projected_channels = shallow_channels if cga else deep_channels
        self.project = ConvUnit(deep_channels, shallow_channels) if cga else nn.Identity()
        self.upsample = DySample(projected_channels) if dysample else nn.Upsample(scale_factor=2)
        self.fuse = CGAFusion(shallow_channels) if cga else None
        self.outputs = shallow_channels if cga else shallow_channels + deep_channels

    def forward(self, shallow: Tensor, deep: Tensor) -> Tensor:
        upsampled = self.upsample(self.project(deep))
        return concatenate_channels([upsampled, shallow]) if self.fuse is None else self.fuse(shallow, upsampled)


class PathAggregation(nn.Module):
    """YOLOv8's neck, with MTL-FSFDet's DySample and CGA fusion as options. It keeps each level's channel count."""

    def __init__(self, channels: Sequence[int], repeats: int, dysample: bool = False, cga: bool = False) -> None:
        super().__init__()
        c8, c16, c32 = channels
        self.join16, self.join8 = TopDownJoin(c16, c32, dysample, cga), TopDownJoin(c8, c16, dysample, cga)
        self.middle16 = C2f(self.join16.outputs, c16, repeats)
        self.out8 = C2f(self.join8.outputs, c8, repeats)
        self.lower8, self.out16 = ConvUnit(c8, c8, 3, 2), C2f(c8 + c16, c16, repeats)
        self.lower16, self.out32 = ConvUnit(c16, c16, 3, 2), C2f(c16 + c32, c32, repeats)

    def forward(self, in8: Tensor, in16: Tensor, in32: Tensor) -> list[Tensor]:
        middle16 = self.middle16(self.join16(in16, in32))
        out8 = self.out8(self.join8(in8, middle16))
        out16 = self.out16(concatenate_channels([self.lower8(out8), middle16]))
        out32 = self.out32(concatenate_channels([self.lower16(out16), in32]))
        return [out8, out16, out32]


class TopDown(nn.Module):
    """A top-down-only neck, narrowest at stride 8. Its outputs need no hidden layer in the head."""

    def __init__(self, in_channels: Sequence[int], out_channels: Sequence[int]) -> None:
        super().__init__()
        (in8, in16, in32), (c8, c16, c32) = in_channels, out_channels
        self.upsample = nn.Upsample(scale_factor=2)
        self.middle16 = nn.Sequential(ConvUnit(in16 + in32, c16), ConvUnit(c16, c16, 3))
        self.project16 = ConvUnit(c16, c8)
        self.out8 = nn.Sequential(ConvUnit(in8 + c8, c8), ConvUnit(c8, c8, 3))
        self.out16, self.out32 = ConvUnit(c16, c16, 3), ConvUnit(in32, c32, 3)

    def forward(self, in8: Tensor, in16: Tensor, in32: Tensor) -> list[Tensor]:
        middle16 = self.middle16(concatenate_channels([self.upsample(in32), in16]))
        out8 = self.out8(concatenate_channels([self.upsample(self.project16(middle16)), in8]))
        return [out8, self.out16(middle16), self.out32(in32)]
