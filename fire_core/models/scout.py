"""Scout: a pretrained backbone from timm under a light neck and head, for accuracy per CPU millisecond."""

from torch import Tensor, nn

from fire_core.models.layers.blocks import SPPF, ConvUnit
from fire_core.models.layers.encoder import PretrainedEncoder
from fire_core.models.layers.heads import AnchorFreeHead
from fire_core.models.layers.necks import PathAggregation, TopDown
from fire_core.models.network import Network
from fire_core.models.spec import NetworkSpec


def build(spec: NetworkSpec) -> Network:
    """Build scout, with the top-down neck if `spec` enables `lean` and otherwise with YOLOv8's."""
    if spec.uses("lean"):
        in_channels = [spec.scale_channels(base) for base in (256, 384, 384)]
        out_channels = [spec.scale_channels(base) for base in (128, 256, 384)]
        backbone, neck = Backbone(spec.backbone, in_channels), TopDown(in_channels, out_channels)
        return Network(backbone, neck, AnchorFreeHead(out_channels, depth=0))
    widths = [spec.scale_channels(base) for base in (256, 384, 512)]
    head = AnchorFreeHead(widths, box_width=spec.scale_channels(192), class_width=spec.scale_channels(192), depth=1)
    return Network(Backbone(spec.backbone, widths), PathAggregation(widths, spec.scale_repeats(3)), head)


class Backbone(nn.Module):
    """A pretrained encoder whose feature maps are projected to `widths` channels."""

    def __init__(self, name: str, widths: list[int]) -> None:
        super().__init__()
        self.pretrained = PretrainedEncoder(name)
        *shallow, deep = zip(self.pretrained.channels, widths, strict=True)
        projections = [nn.Identity() if channels == width else ConvUnit(channels, width) for channels, width in shallow]
        self.adapters = nn.ModuleList([*projections, SPPF(*deep)])

    def forward(self, images: Tensor) -> list[Tensor]:
        return [adapter(x) for adapter, x in zip(self.adapters, self.pretrained(images), strict=True)]
