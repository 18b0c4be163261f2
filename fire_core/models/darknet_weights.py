"""Initializing YOLOv5's backbone from timm's CS3-DarkNet, a near copy of it that was trained on ImageNet."""

from pathlib import Path

import timm
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from fire_core.errors import BackboneUnavailableError
from fire_core.models.network import Network

_NORM_TENSORS = ("weight", "bias", "running_mean", "running_var")


def load_darknet_weights(network: Network, name: str, file: Path) -> None:
    """Copy the weights of timm's model `name` from `file` into the backbone of a YOLOv5 or SPS-YOLOv5 `network`.

    SPPF and SAC's own parameters keep their initial values. Raises BackboneUnavailableError, and changes nothing,
    if `file` holds another model or one of another scale.
    """
    try:
        state = _convert_state(load_file(file), network.backbone)
    except (KeyError, SafetensorError) as error:
        raise BackboneUnavailableError(f"{file}: not the weights of {name} at this model's scale") from error
    config = timm.models.get_pretrained_cfg(name)
    assert config is not None
    # Fold the normalization of RGB input into the stem, which receives BGR from 0 to 1.
    filters = state["0.0.0.weight"] / torch.tensor(config.std).view(3, 1, 1)
    state["0.0.1.running_mean"] += (filters * torch.tensor(config.mean).view(3, 1, 1)).sum((1, 2, 3))
    state["0.0.0.weight"] = filters.flip(1)
    network.backbone.load_state_dict(state, strict=False)


def _convert_state(source: dict[str, Tensor], backbone: nn.Module) -> dict[str, Tensor]:
    """Return `source` under the names of `backbone`. Raises KeyError for another model or scale."""
    current, state = backbone.state_dict(), {}

    if source["stem.conv1.conv.weight"].shape != current["0.0.0.weight"].shape:
        raise KeyError("stem.conv1.conv.weight")

    def copy_unit(target: str, origin: str, channels: slice = slice(None)) -> None:
        # YOLOv5 widens in the downsampling convolution, and timm one layer later. The surplus filters stay random
        # and the next layer gives them zero weight, so the output is unchanged.
        names = {"0.weight": "conv.weight"} | {f"1.{name}": f"bn.{name}" for name in _NORM_TENSORS}
        for target_name, origin_name in names.items():
            key, tensor = f"{target}.{target_name}", source[f"{origin}.{origin_name}"][channels].float()
            if tensor.ndim == 4:
                tensor = nn.functional.pad(tensor, (0, 0, 0, 0, 0, current[key].shape[1] - tensor.shape[1]))
            state[key] = torch.cat([tensor, current[key][len(tensor) :]])

    copy_unit("0.0", "stem.conv1")
    for index in range(4):
        target, origin = f"{index + 1}", f"stages.{index}"
        half = len(current[f"{target}.1.bypass.0.weight"])
        copy_unit(f"{target}.0", f"{origin}.conv_down")
        copy_unit(f"{target}.1.chain.0", f"{origin}.conv_exp", slice(half))
        copy_unit(f"{target}.1.bypass", f"{origin}.conv_exp", slice(half, None))
        copy_unit(f"{target}.1.leave", f"{origin}.conv_transition")
        # At scale s, timm has one more residual block in two stages, which is left out.
        for block in range(len(list(backbone.get_submodule(f"{target}.1.chain").children())) - 1):
            for unit in range(2):
                copy_unit(f"{target}.1.chain.{block + 1}.{unit}", f"{origin}.blocks.{block}.conv{unit + 1}")
    return state
