"""An ImageNet encoder from timm. It is a separate module because importing timm takes seconds."""

import logging
from pathlib import Path
from typing import Any, Self

import timm
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from fire_core.errors import LookoutError
from fire_core.models.backbone_weights import find_backbone_weights
from fire_core.models.layers.blocks import swap_depthwise_convs
from fire_core.models.layers.heads import STRIDES


class PretrainedEncoder(nn.Module):
    """Returns feature maps at strides 8, 16 and 32. Its weights are random until `load_weights` is called."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, name: str) -> None:
        super().__init__()
        try:
            body: Any = timm.create_model(name, features_only=True)
        except (RuntimeError, ValueError) as error:
            raise LookoutError(f"backbone {name}: {error}") from error
        reductions = body.feature_info.reduction()
        if not set(STRIDES) <= set(reductions):
            raise LookoutError(f"backbone {name}: it has no maps at strides 8, 16 and 32")
        swap_depthwise_convs(body)
        self._takes_bgr = _swap_stem(body)
        self.name, self.body = name, body
        self.picked = [reductions.index(stride) for stride in STRIDES]
        self.channels: list[int] = [body.feature_info.channels()[index] for index in self.picked]
        self.register_buffer("mean", torch.tensor(body.pretrained_cfg["mean"]).view(3, 1, 1))
        self.register_buffer("deviation", torch.tensor(body.pretrained_cfg["std"]).view(3, 1, 1))
        self._stages: list[dict[str, Any]] = body.feature_info.info
        self._frozen: list[nn.Module] = []

    def forward(self, images: Tensor) -> list[Tensor]:
        # Normalise whole rows, since three channels are too few to fill a vector register.
        rows, width = images.permute(0, 2, 3, 1).flatten(2), images.shape[3]
        mean, deviation = (buffer.flatten().flip(0).repeat(width) for buffer in (self.mean, self.deviation))
        bgr = ((rows - mean) / deviation).reshape(images.shape[0], images.shape[2], width, 3).permute(0, 3, 1, 2)
        maps = self.body(bgr if self._takes_bgr else bgr.flip(1))
        return [maps[index] for index in self.picked]

    def load_weights(self, directory: Path | None) -> None:
        """Load the model.safetensors in `directory` or, without one, the weights from the Hugging Face hub."""
        file = find_backbone_weights(self.name, directory)
        logging.getLogger("timm").setLevel(logging.ERROR)  # it warns about the unused classifier weights
        try:
            overlay = {"file": str(file)}
            pretrained = timm.create_model(
                self.name, pretrained=True, features_only=True, pretrained_cfg_overlay=overlay
            )
        except (RuntimeError, SafetensorError) as error:
            raise LookoutError(f"{file}: not the weights of {self.name}") from error
        self.body.load_state_dict(pretrained.state_dict())

    def freeze(self, up_to_stride: int | None = None) -> None:
        """Freeze the weights and batch statistics of the stages up to `up_to_stride`, or of all stages."""
        # timm flattens some encoders' module names.
        modules = {name.replace(".", "_"): module for name, module in self.body.named_modules()}
        layers = list(modules.values())
        if up_to_stride:
            stage_names = [stage["module"] for stage in self._stages if stage["reduction"] <= up_to_stride]
            early_stages = [modules[name.replace(".", "_")] for name in stage_names]
            layers = layers[: layers.index(list(early_stages[-1].modules())[-1]) + 1] if early_stages else []
        self._frozen = [layer for layer in layers if not list(layer.children()) or list(layer.parameters(False))]
        for layer in self._frozen:
            layer.requires_grad_(False)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for layer in self._frozen:
            layer.eval()
        return self


class _BgrStem(nn.Conv2d):
    """A convolution with RGB weights and BGR input. Reversing the filters is cheaper than reversing the image."""

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight.flip(1), self.bias)


def _swap_stem(body: nn.Module) -> bool:
    """Convert the first layer to a _BgrStem if it is a plain convolution, and return whether it was."""
    stems = [module for module in body.modules() if isinstance(module, nn.Conv2d) and module.in_channels == 3]
    if is_swappable := [type(stem) for stem in stems] == [nn.Conv2d] and stems[0].groups == 1:
        stems[0].__class__ = _BgrStem
    return is_swappable
