"""From a change model's trained weights to the files of its bundle component."""

import shutil
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from fire_core.errors import LookoutError
from fire_core.export.onnx_export import write_onnx
from fire_core.inference.bundle import METADATA_KEY
from fire_core.inference.change import ChangeInfo
from fire_core.inference.file_names import CHANGE_INFO_FILE, CHANGE_ONNX_FILE, CHANGE_WEIGHTS_FILE
from fire_core.inference.openvino_backend import CompiledGraph, read_graph
from fire_core.models.change import INPUT_CHANNELS, ChangeNetwork
from fire_core.vision.history import LAGS

LOGIT_TOLERANCE = 0.01


def export_change_model(weights: Path, output_directory: Path) -> None:
    """Write the weights, the ONNX graph and the metadata, and check the graph against torch at another input size."""
    with safe_open(weights, "pt") as stored:
        info = ChangeInfo.model_validate_json(stored.metadata()[METADATA_KEY])
    network = ChangeNetwork(info.width).eval().requires_grad_(False)
    network.load_state_dict(load_file(weights))
    output_directory.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(weights, output_directory / CHANGE_WEIGHTS_FILE)
    (output_directory / CHANGE_INFO_FILE).write_text(info.model_dump_json(), encoding="utf-8")

    file, ages = output_directory / CHANGE_ONNX_FILE, torch.tensor([LAGS], dtype=torch.float32)
    example_inputs = torch.zeros(1, 32, 48, INPUT_CHANNELS, dtype=torch.uint8), ages
    dynamic_axes = {"frames": {1: "height", 2: "width"}, "logits": {1: "rows", 2: "columns"}}
    write_onnx(network, example_inputs, file, ["frames", "ages"], ["logits"], dynamic_axes)

    frames = np.random.default_rng(0).integers(96, 160, (64, 40, INPUT_CHANNELS), np.uint8)
    (actual,) = CompiledGraph(read_graph(file, ["logits"]))(frames, ages[0].numpy())
    difference = np.abs(network(torch.from_numpy(frames)[None], ages)[0].numpy() - actual).max()
    if not difference <= LOGIT_TOLERANCE:
        raise LookoutError(f"{file}: its logits differ from the torch model's by {difference:.3g}")
