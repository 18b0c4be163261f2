"""Rewrite an OpenVINO graph so that its convolutions run in integers: 8-bit activations and 7-bit weights.

Only the inputs and weights of convolutions are quantized, with a scale for each channel; residual sums, attention and
box decoding stay in floating point. NNCF uses one scale per tensor and rounds to nearest, with three times the error.
"""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fire_core.inference.openvino_backend import compile_graph, import_openvino
from fire_core.vision.images import Image

FloatArray = NDArray[np.float64]

# Without VNNI, x86 sums each pair of products in 16 bits (VPMADDUBSW), and 2 * 255 * MAX_WEIGHT must not saturate.
MAX_WEIGHT = 64
_DAMPING = 1e-3  # of each variance, against fitting the noise of a few frames
PATCHES_PER_FRAME = 400
MAX_COMPENSATED_INPUTS = 600  # the cost is cubic, and in longer sums the errors average out

openvino = import_openvino()
ops, passes = import_module("openvino.opset13"), import_module("openvino.passes")


def round_weights(weights: FloatArray, covariance: FloatArray | None) -> tuple[NDArray[np.int8], FloatArray]:
    """Quantize (groups, filters, inputs) weights, and return the integers and their (groups, filters, 1) scale.

    The weights not yet rounded compensate for each rounding error (Frantar et al., GPTQ). Otherwise the first layer's
    edge filters no longer sum to zero, and respond to the sky's brightness.
    `covariance` is that of the inputs, (groups, inputs, inputs). Without it, each weight is rounded to nearest.
    """
    scale = np.maximum(np.abs(weights).max(2, keepdims=True), 1e-12) / MAX_WEIGHT
    remaining = weights / scale
    if covariance is not None:
        variances = covariance.diagonal(axis1=1, axis2=2)
        ridge = _DAMPING * (variances + _DAMPING * variances.mean(1, keepdims=True)) + 1e-12
        cholesky = np.linalg.cholesky(np.linalg.inv(covariance + ridge[:, None] * np.eye(ridge.shape[1]))).mT
        for index in range(weights.shape[2]):
            error = remaining[..., index] - _round_to_int8(remaining[..., index])
            row = cholesky[:, None, index, index:]
            remaining[..., index:] -= error[..., None] * (row / row[..., :1])
    return _round_to_int8(remaining).astype(np.int8), scale


def _round_to_int8(values: FloatArray) -> FloatArray:
    return values.round().clip(-MAX_WEIGHT, MAX_WEIGHT)


def quantize_graph(graph: Any, frames: Sequence[Image]) -> None:
    """Quantize `graph` in place, with activation ranges calibrated on `frames`."""
    folding = passes.Manager()
    folding.register_pass(passes.ConstantFolding())
    folding.run_passes(graph)
    layers = [_Convolution(node) for node in graph.get_ordered_ops() if _is_quantizable(node)]

    sources = list(dict.fromkeys(layer.source for layer in layers))
    probe = compile_graph(openvino.Model(sources, graph.get_parameters()).clone(), "f32")
    rng = np.random.default_rng(0)
    for frame in frames:
        maps = dict(zip(sources, probe.infer(frame[None], share_outputs=True).to_tuple(), strict=True))
        for layer in layers:
            layer.observe_input(maps[layer.source][0], rng)

    quantized: dict[tuple[Any, bool], tuple[Any, FloatArray]] = {}  # shared, so that it fuses with its producer
    for layer in layers:
        key = layer.source, layer.is_depthwise
        if key not in quantized:
            quantized[key] = layer.quantize_input()
        layer.rewrite_node(*quantized[key])
    graph.validate_nodes_and_infer_types()


def _is_quantizable(node: Any) -> bool:
    if node.get_type_name() not in ("Convolution", "GroupConvolution") or len(node.get_attributes()["strides"]) != 2:
        return False
    source, filters = (value.get_node().get_type_name() for value in node.input_values())
    return filters == "Constant" and source != "MatMul"  # OpenVINO fails to fuse per-channel scales into it


class _Convolution:
    def __init__(self, node: Any) -> None:
        self.node, self.source = node, node.input_value(0)
        self.filters: NDArray[np.float32] = node.input_value(1).get_node().get_data()
        self.is_grouped = self.filters.ndim == 5
        self.groups = len(self.filters) if self.is_grouped else 1
        group_channels, *self.kernel = self.filters.shape[-3:]
        self.is_depthwise = group_channels == 1
        inputs = group_channels * self.kernel[0] * self.kernel[1]
        self.lowest, self.highest = np.zeros((2, self.groups * group_channels))
        self.patch_count, self.sums = 0, np.zeros((self.groups, inputs))
        self.products = np.zeros((self.groups, inputs, inputs)) if inputs <= MAX_COMPENSATED_INPUTS else None

    def observe_input(self, maps: NDArray[np.float32], rng: np.random.Generator) -> None:
        """Accumulate the range and moments of one frame's (channels, height, width) input."""
        self.lowest = np.minimum(self.lowest, maps.min((1, 2)))
        self.highest = np.maximum(self.highest, maps.max((1, 2)))
        patches = self._sample_patches(maps, rng).astype(np.float64)  # the large mean is subtracted later
        self.patch_count += patches.shape[2]
        self.sums += patches.sum(2)
        if self.products is not None:
            self.products += patches @ patches.mT

    def _sample_patches(self, maps: NDArray[np.float32], rng: np.random.Generator) -> NDArray[np.float32]:
        """Return (groups, inputs, patches) receptive fields at random positions, with zero padding."""
        channels, height, width = maps.shape
        count, dilations = min(PATCHES_PER_FRAME, height * width), self.node.get_attributes()["dilations"]
        rows, columns = (
            (np.arange(kernel)[:, None] - kernel // 2) * dilation + rng.integers(side, size=count)
            for kernel, dilation, side in zip(self.kernel, dilations, (height, width), strict=True)
        )
        rows = rows[:, None]
        is_inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        patches = maps.reshape(channels, -1).take(rows * width + columns, 1, mode="clip") * is_inside
        return patches.reshape(self.groups, -1, count)

    def quantize_input(self) -> tuple[Any, FloatArray]:
        """Return the input quantized to 256 levels, and the factor by which each channel was divided."""
        max_abs = np.maximum(-self.lowest, self.highest)
        max_abs = np.maximum(max_abs, max(np.median(max_abs) / 4, 1e-6))  # other images may activate a weak channel
        # Equalising the channels widens the weights' range, so the two share the factor (Xiao et al., SmoothQuant).
        smoothing = max_abs if self.is_depthwise else np.sqrt(max_abs)
        by_channel = smoothing[None, :, None, None]
        if len(max_abs) == 3:  # the image, which would be transposed twice to give each colour a scale
            smoothing, by_channel = np.ones(3), np.ones(1)
        lowest, highest = (self.lowest / smoothing).min(), max((self.highest / smoothing).max(), 1e-6)
        scale = (highest - lowest) / 255
        bottom = round(lowest / scale) * scale  # zero, which pads the maps, must be one of the levels
        top = bottom + 255 * scale
        limits = map(_create_constant, (by_channel * bottom, by_channel * top, bottom, top))
        return ops.fake_quantize(self.node.input_value(0), *limits, 256).output(0), smoothing

    def rewrite_node(self, source: Any, smoothing: FloatArray) -> None:
        """Replace the input and the filters by their quantized forms, and correct the mean error of the output."""
        factors = smoothing.repeat(self.kernel[0] * self.kernel[1]).reshape(self.groups, 1, -1)
        weights = self.filters.reshape(self.groups, -1, factors.shape[2]) * factors
        means = self.sums[..., None] / self.patch_count / factors.mT
        covariance = None
        if self.products is not None:
            covariance = self.products / self.patch_count / (factors * factors.mT) - means * means.mT
        integers, scale = round_weights(weights, covariance)

        constant = ops.convert(ops.constant(integers.reshape(-1, *self.filters.shape[-3:])), "f32")
        filters = ops.multiply(constant, _create_constant(scale.reshape(-1, 1, 1, 1)))
        if self.is_grouped:
            filters = ops.reshape(filters, list(self.filters.shape), False)
        consumers = self.node.output(0).get_target_inputs()
        self.node.set_arguments([source, filters.output(0)])
        mean_error = (weights - integers * scale) @ means
        corrected = ops.add(self.node, _create_constant(mean_error.reshape(1, -1, 1, 1)))
        for consumer in consumers:
            consumer.replace_source_output(corrected.output(0))


def _create_constant(values: Any) -> Any:
    return ops.constant(np.asarray(values, np.float32))
