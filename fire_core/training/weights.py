"""Saving trained weights with their metadata, and building the network that training starts from."""

from collections.abc import Sequence
from pathlib import Path

import torch
from pydantic import BaseModel
from safetensors.torch import load_file, save

from fire_core.data.sample import Sample
from fire_core.errors import BackboneUnavailableError, LookoutError
from fire_core.inference.bundle import METADATA_KEY, read_model_info
from fire_core.logs import log_message
from fire_core.models.backbone_weights import find_backbone_weights
from fire_core.models.layers.heads import AnchorHead
from fire_core.models.network import Network, build_network
from fire_core.training.loader import stack_labels
from fire_core.training.recipe import Recipe

# Edge and colour filters need no tuning, and their large maps are the most expensive part of the backward pass.
FROZEN_STRIDE = 4


def save_weights(network: torch.nn.Module, info: BaseModel, file: Path) -> None:
    tensors = {name: tensor.contiguous() for name, tensor in network.state_dict().items()}
    file.write_bytes(save(tensors, {METADATA_KEY: info.model_dump_json()}))


def build_initial_network(recipe: Recipe, samples: Sequence[Sample], parent: Path | None, *, resuming: bool) -> Network:
    """Return the network with pretrained or parent weights. When `resuming`, a checkpoint supplies them instead."""
    torch.manual_seed(recipe.seed)
    network = build_network(recipe.get_network_spec())
    if isinstance(network.head, AnchorHead):
        _fit_anchors(network.head, samples, recipe.input_size)
    encoder = getattr(network.backbone, "pretrained", None)
    if encoder is not None and recipe.backbone_weights != "random":
        encoder.freeze(FROZEN_STRIDE)
        if not (resuming or parent):
            encoder.load_weights(recipe.get_backbone_directory())
    if parent and not resuming:
        _load_parent_weights(network, recipe, parent)
    elif recipe.starts_from_darknet and recipe.uses_backbone_weights and not resuming:
        _load_darknet_weights(network, recipe)
    return network


def _fit_anchors(head: AnchorHead, samples: Sequence[Sample], size: int) -> None:
    xyxy = stack_labels(samples, size, torch.device("cpu")).xyxy.flatten(0, 1)
    box_wh = xyxy[:, 2:] - xyxy[:, :2]
    head.fit_anchors(box_wh[box_wh.amin(1) > 0])


def _load_darknet_weights(network: Network, recipe: Recipe) -> None:
    from fire_core.models.darknet_weights import load_darknet_weights  # importing timm takes seconds

    try:
        file = find_backbone_weights(recipe.backbone, recipe.get_backbone_directory())
        load_darknet_weights(network, recipe.backbone, file)
    except BackboneUnavailableError as error:
        log_message(f"Training {recipe.architecture} from scratch: {error}")


def _load_parent_weights(network: Network, recipe: Recipe, parent: Path) -> None:
    """Load the parent's tensors that match by name and shape. Layers that it lacks keep their initial weights."""
    info, state = read_model_info(parent), network.state_dict()
    for key in ("scale", "backbone") if hasattr(network.backbone, "pretrained") else ("scale",):
        if (parent_value := info.network[key]) != (value := getattr(recipe, key)):
            raise LookoutError(f"{parent}: its {key} is {parent_value}, not {value}; set warm_start=off for this run")
    stored = load_file(parent)
    matching = {name: tensor for name, tensor in stored.items() if name in state and state[name].shape == tensor.shape}
    network.load_state_dict(matching, strict=False)
    if isinstance(network.head, AnchorHead):
        network.head.anchors_wh *= recipe.input_size / info.size
    fraction = sum(tensor.numel() for tensor in matching.values()) / sum(tensor.numel() for tensor in state.values())
    log_message(f"Warm start: {fraction:.0%} of the weights come from {parent}")
