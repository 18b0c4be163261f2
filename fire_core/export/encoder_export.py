"""Export the verifier's frozen encoder: an ONNX graph, and from it an OpenVINO graph with integer matrix products."""

from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fire_core.inference.openvino_backend import compile_graph, import_openvino, read_graph

# Weights have 7 bits: without VNNI instructions, the sum of two products of 8-bit integers can overflow.
_MAX_WEIGHT = 63
_CALIBRATION_BATCH_SIZE = 8


def export_encoder(name: str, weights_directory: Path | None, crop_size: int, depth: int, file: Path) -> None:
    """Write the first `depth` blocks of timm's vision transformer `name` to the ONNX `file`."""
    import torch

    from fire_core.export.onnx_export import write_onnx
    from fire_core.models.crop_encoder import PooledEncoder, load_vision_transformer

    encoder = PooledEncoder(load_vision_transformer((crop_size, crop_size), name, weights_directory), depth).eval()
    crops = torch.zeros(2, crop_size, crop_size, 3, dtype=torch.uint8)
    write_onnx(encoder, (crops,), file, ["crops"], ["features"], {"crops": {0: "count"}, "features": {0: "count"}})


def quantize_encoder(onnx_file: Path, crops: NDArray[np.uint8], output_file: Path) -> None:
    """Quantize the linear layers, with input ranges calibrated on `crops`, and write `output_file` and its .bin."""
    openvino, passes = import_openvino(), import_module("openvino.passes")
    graph, folding = read_graph(onnx_file, ["features"]), passes.Manager()
    folding.register_pass(passes.ConstantFolding())
    folding.run_passes(graph)
    layers = [
        node
        for node in graph.get_ordered_ops()
        if node.get_type_name() == "MatMul" and node.input_value(1).get_node().get_type_name() == "Constant"
    ]
    sources = [layer.input_value(0) for layer in layers]
    probe = compile_graph(openvino.Model(sources, graph.get_parameters()).clone(), "f32")
    extremes: list[list[NDArray[np.float32]]] = [[] for _ in layers]
    for start in range(0, len(crops), _CALIBRATION_BATCH_SIZE):
        inputs = probe.infer([crops[start : start + _CALIBRATION_BATCH_SIZE]]).to_tuple()
        for rows, tokens in zip(extremes, inputs, strict=True):
            rows += [tokens.min((0, 1)), tokens.max((0, 1))]
    for layer, rows in zip(layers, extremes, strict=True):
        _quantize_linear_layer(layer, np.min(rows, 0), np.max(rows, 0))
    graph.validate_nodes_and_infer_types()
    openvino.save_model(graph, output_file, compress_to_fp16=False)


def _quantize_linear_layer(node: Any, lowest: NDArray[np.float32], highest: NDArray[np.float32]) -> None:
    """Rewrite a product with (inputs, outputs) weights. `lowest` and `highest` are the range of each input channel."""
    ops = import_module("openvino.opset13")
    weights = node.input_value(1).get_node().get_data()
    # A few channels are far larger than the rest, so the weights take over part of each range (SmoothQuant).
    smoothing = np.sqrt(np.maximum(np.maximum(-lowest, highest), 1e-3) / np.maximum(np.abs(weights).max(1), 1e-6))
    low, high = min((lowest / smoothing).min(), 0), max((highest / smoothing).max(), 1e-6)
    step = (high - low) / 255
    low = round(low / step) * step
    high = low + 255 * step
    limits = (ops.constant(np.float32(limit)) for limit in (low, high, low, high))
    tokens = ops.multiply(node.input_value(0), ops.constant(1 / smoothing[None, None]))
    maps = ops.transpose(ops.unsqueeze(tokens, 1), np.array([0, 3, 1, 2]))

    weights = (weights * smoothing[:, None]).T[..., None, None]
    scale = np.maximum(np.abs(weights).max(1, keepdims=True), 1e-12) / _MAX_WEIGHT
    integers = ops.convert(ops.constant(np.ascontiguousarray((weights / scale).round(), np.int8)), "f32")
    filters = ops.multiply(integers, ops.constant(scale.astype(np.float32)))
    # As a 1x1 convolution, since OpenVINO's integer matrix product is no faster than float32 on AVX2.
    maps = ops.convolution(ops.fake_quantize(maps, *limits, 256), filters, [1, 1], [0, 0], [0, 0], [1, 1])
    product = ops.squeeze(ops.transpose(maps, np.array([0, 2, 3, 1])), 1)
    for consumer in node.output(0).get_target_inputs():
        consumer.replace_source_output(product.output(0))
