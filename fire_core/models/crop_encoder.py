"""The frozen vision transformer whose features the verifier classifies (DINOv2, Oquab et al. 2023)."""

import logging
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from fire_core.errors import LookoutError
from fire_core.models.backbone_weights import find_backbone_weights

DINOV2_SMALL = "vit_small_patch14_reg4_dinov2.lvd142m"


def load_vision_transformer(size_hw: tuple[int, int], name: str = DINOV2_SMALL, directory: Path | None = None) -> Any:
    """Return timm's frozen model `name` for inputs of `size_hw`, with weights from `directory` or else from the hub.

    Raise BackboneUnavailableError if they cannot be downloaded.
    """
    file = find_backbone_weights(name, directory)
    logging.getLogger("timm").setLevel(logging.ERROR)
    try:
        model = timm.create_model(name, pretrained=True, img_size=size_hw, pretrained_cfg_overlay={"file": str(file)})
    except (RuntimeError, SafetensorError, TypeError) as error:
        raise LookoutError(f"{file}: not the weights of a vision transformer named {name}") from error
    return model.eval().requires_grad_(False)


class PooledEncoder(nn.Module):
    """Maps (N, H, W, 3) uint8 BGR crops to the class token and the mean patch token after `depth` blocks."""

    def __init__(self, transformer: Any, depth: int) -> None:
        super().__init__()
        transformer.blocks = transformer.blocks[:depth]
        self.transformer = transformer
        self.mean, self.deviation = (255 * torch.tensor(transformer.pretrained_cfg[key]) for key in ("mean", "std"))

    def forward(self, crops: Tensor) -> Tensor:
        images = ((crops.float().flip(3) - self.mean) / self.deviation).permute(0, 3, 1, 2)
        tokens = self.transformer.forward_features(images)
        return torch.cat([tokens[:, 0], tokens[:, self.transformer.num_prefix_tokens :].mean(1)], 1)
