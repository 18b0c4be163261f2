"""The backbone, neck and head container of every architecture, its factory, and its size and cost."""

import copy
import pkgutil
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from fire_core.models.layers.heads import AnchorFreeHead, AnchorHead
from fire_core.models.spec import ARCHITECTURES, NetworkSpec


class RawOutput(NamedTuple):
    """The undecoded outputs of a Network."""

    levels: list[Tensor]  # the head's (B, channels, H / stride, W / stride) maps at strides 8, 16 and 32
    mask_logits: Tensor | None  # (B, classes, H, W), only with masks=True
    backbone_maps: list[Tensor]  # at the same strides, for distillation


class Network(nn.Module):
    """Takes (B, 3, H, W) BGR images from 0 to 1, with sides that are multiples of 32."""

    def __init__(
        self,
        backbone: nn.Module,
        neck: nn.Module,
        head: AnchorFreeHead | AnchorHead,
        segmenter: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.backbone, self.neck, self.head, self.segmenter = backbone, neck, head, segmenter

    def forward(self, images: Tensor, masks: bool = False) -> RawOutput:
        backbone_maps = self.backbone(images)
        features = self.neck(*backbone_maps)
        mask_logits = self.segmenter(features[0]) if masks and self.segmenter is not None else None
        return RawOutput(self.head(features), mask_logits, backbone_maps)


class Stages(nn.ModuleList):
    """A backbone whose stages each halve the resolution. It returns the last three feature maps."""

    def forward(self, x: Tensor) -> list[Tensor]:
        maps = []
        for stage in self:
            x = stage(x)
            maps.append(x)
        return maps[-3:]


def build_network(spec: NetworkSpec) -> Network:
    """Build the network that `spec` describes, with random weights. Nothing is downloaded."""
    return pkgutil.resolve_name(ARCHITECTURES[spec.architecture].builder)(spec)


def count_parameters(network: Network) -> int:
    """Return the number of parameters, frozen ones included."""
    return sum(parameter.numel() for parameter in network.parameters())


def count_gflops(network: Network, size: int) -> float:
    """Return the GFLOPs of detection in one `size` x `size` image, counting a multiply-add as two."""
    meta_network = copy.deepcopy(network).to("meta").eval()
    with FlopCounterMode(display=False) as counter:
        meta_network(torch.empty(1, 3, size, size, device="meta"))
    return round(counter.get_total_flops() / 1e9, 2)


def describe_architectures() -> list[dict[str, Any]]:
    """Return the parameter count and GFLOPs of each architecture, at its published scale and 640 px."""
    rows = []
    for name, architecture in ARCHITECTURES.items():
        network = build_network(NetworkSpec(architecture=name, scale=architecture.scale))
        rows.append({"name": name, "parameters": count_parameters(network), "gflops": count_gflops(network, 640)})
    return rows
