"""Load a trained network for inference in torch and for export."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from fire_core.errors import LookoutError
from fire_core.inference.bundle import read_model_info
from fire_core.models.network import Network, build_network
from fire_core.models.spec import NetworkSpec

OUTPUT_NAMES = ("boxes", "scores", "masks")


class InferenceModel(nn.Module):
    """(1, H, W, 3) BGR bytes in; decoded boxes, scores and, with `masks`, mask probabilities out."""

    def __init__(self, network: Network, masks: bool) -> None:
        super().__init__()
        self.network, self.masks = network, masks
        self.eval()

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        output = self.network((image.float() / 255).permute(0, 3, 1, 2), self.masks)
        with torch.autocast(image.device.type, enabled=False):
            detections = self.network.head.decode(output.levels)
        return detections if output.mask_logits is None else (*detections, output.mask_logits.float().sigmoid())


def load_network(file: Path) -> Network:
    """Build the network that a weights file describes, and load its weights."""
    network = build_network(NetworkSpec(**read_model_info(file).network))
    try:
        network.load_state_dict(load_file(file))
    except RuntimeError as error:
        raise LookoutError(f"{file}: its weights do not fit the architecture that it names") from error
    return network.eval()


@torch.no_grad()
def fold_batch_norms(network: Network) -> None:
    """Merge each batch norm into the convolution that feeds it, as found by one forward pass."""
    names = {module: name for name, module in network.named_modules()}
    conv_outputs: list[tuple[Tensor, nn.Conv2d]] = []
    pairs: list[tuple[nn.Conv2d, nn.BatchNorm2d]] = []

    def record_module(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if isinstance(module, nn.Conv2d):
            conv_outputs.append((output, module))
        elif isinstance(module, nn.BatchNorm2d) and conv_outputs and conv_outputs[-1][0] is inputs[0]:
            pairs.append((conv_outputs[-1][1], module))

    hooks = [module.register_forward_hook(record_module) for module in names]
    network(torch.zeros(1, 3, 64, 64), masks=True)
    for hook in hooks:
        hook.remove()
    for conv, norm in pairs:
        network.set_submodule(names[conv], fuse_conv_bn_eval(conv, norm))
        network.set_submodule(names[norm], getattr(norm, "act", nn.Identity()))  # timm's norms include the activation
