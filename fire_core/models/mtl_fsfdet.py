"""MTL-FSFDet. With every switch off it is YOLOv8."""

from functools import partial

from torch import nn

from fire_core.models.layers.blocks import SPPF, C2f, ConvUnit, Residual, build_double_conv
from fire_core.models.layers.heads import AnchorFreeHead, SegmentationHead
from fire_core.models.layers.hybrid import HybridBlock
from fire_core.models.layers.necks import PathAggregation
from fire_core.models.network import Network, Stages
from fire_core.models.spec import NetworkSpec

# By stage, at strides 4 to 32.
DEPTHS = (3, 6, 6, 3)
HEADS = (1, 2, 4, 8)
REDUCTIONS = (8, 4, 2, 1)
EXPANSIONS = (2, 2, 8, 12)  # of the feed-forward layers: widest where the map is smallest


def build(spec: NetworkSpec) -> Network:
    """Build MTL-FSFDet with the components that `spec` enables."""
    widths = [spec.scale_channels(base) for base in (64, 128, 256, 512, 768 if spec.scale == "m" else 1024)]
    stages = [nn.Sequential(ConvUnit(3, widths[0], 3, 2))]
    for index, width in enumerate(widths[1:]):
        hybrid = partial(HybridBlock, heads=HEADS[index], reduction=REDUCTIONS[index], expansion=EXPANSIONS[index])
        blocks = C2f(
            width, width, spec.scale_repeats(DEPTHS[index]), hybrid if spec.uses("hybrid") else _build_bottleneck
        )
        stages.append(nn.Sequential(ConvUnit(widths[index], width, 3, 2), blocks))
    stages[-1].append(SPPF(widths[-1], widths[-1]))

    out_channels = widths[2:]
    return Network(
        Stages(stages),
        PathAggregation(out_channels, spec.scale_repeats(3), spec.uses("dysample"), spec.uses("cga")),
        AnchorFreeHead(out_channels, box_width=64, class_width=out_channels[0]),
        SegmentationHead(out_channels[0]) if spec.uses("segmentation") else None,
    )


def _build_bottleneck(channels: int) -> nn.Module:
    return Residual(build_double_conv(channels))
