"""Int8 rounding, on signals that plain rounding gets wrong."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fire_core.export.quantization import MAX_WEIGHT, openvino, ops, quantize_graph, round_weights
from fire_core.inference.openvino_backend import compile_graph, is_precision_supported


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.integers(0, 2**32 - 1), st.integers(1, 3), st.integers(9, 40))
def test_rounding_errors_are_compensated_on_correlated_inputs(seed, groups, inputs):
    rng = np.random.default_rng(seed)
    weights = rng.normal(size=(groups, 64, inputs))
    covariance = np.broadcast_to(1 + 0.001 * np.eye(inputs), (groups, inputs, inputs))  # a patch of sky

    def compute_output_error(integers, scale):
        error = weights - integers * scale
        return (error @ covariance * error).sum()

    integers, scale = round_weights(weights, covariance)
    assert np.abs(integers.astype(int)).max() <= MAX_WEIGHT
    assert compute_output_error(integers, scale) < 0.5 * compute_output_error(*round_weights(weights, None))


def test_dead_filters_and_inputs_round_to_finite_numbers():
    integers, scale = round_weights(np.zeros((1, 2, 9)), np.zeros((1, 9, 9)))
    assert not integers.any() and np.isfinite(scale).all()


def build_small_graph():
    """A dense layer whose channels differ a hundredfold, then a dilated depthwise one that evens them out."""
    rng, gains = np.random.default_rng(0), np.geomspace(1, 100, 16)
    image = ops.parameter([1, -1, -1, 3], np.uint8)
    maps = ops.transpose(ops.multiply(ops.convert(image, "f32"), np.float32(1 / 255)), [0, 3, 1, 2])
    dense = rng.normal(size=(16, 3, 3, 3)) * gains[:, None, None, None]
    maps = ops.convolution(maps, dense.astype(np.float32), [2, 2], [1, 1], [1, 1], [1, 1])
    depthwise = rng.normal(size=(16, 1, 1, 3, 3)) / gains[:, None, None, None, None]
    maps = ops.group_convolution(maps, depthwise.astype(np.float32), [1, 1], [2, 2], [2, 2], [2, 2])
    return openvino.Model([ops.result(maps)], [image])


@pytest.mark.skipif(not is_precision_supported("int7"), reason="needs AVX2")
def test_small_and_large_channels_stay_accurate_and_layers_run_in_int8():
    *frames, test_frame = np.random.default_rng(1).integers(0, 256, (9, 48, 64, 3), np.uint8)
    graph = build_small_graph()
    quantize_graph(graph, frames)
    request = compile_graph(graph, "f32")
    exact, rounded = (
        compiled.infer(test_frame[None])[0][0] for compiled in (compile_graph(build_small_graph(), "f32"), request)
    )
    assert ((rounded - exact).std((1, 2)) < 0.05 * exact.std((1, 2))).all()
    layers = [node.get_rt_info() for node in request.get_compiled_model().get_runtime_model().get_ops()]
    precisions = [layer["runtimePrecision"].astype(str) for layer in layers if "Conv" in layer["layerType"].astype(str)]
    assert precisions.count("u8") + precisions.count("i8") >= 2


@pytest.mark.skipif(not is_precision_supported("int7"), reason="needs AVX2")
def test_largest_activations_times_largest_weights_do_not_saturate():
    image = ops.parameter([1, -1, -1, 16], np.uint8)
    maps = ops.transpose(ops.convert(image, "f32"), [0, 3, 1, 2])
    sums = ops.convolution(maps, np.ones((16, 16, 1, 1), np.float32), [1, 1], [0, 0], [0, 0], [1, 1])
    graph, white_frame = openvino.Model([ops.result(sums)], [image]), np.full((8, 8, 16), 255, np.uint8)
    quantize_graph(graph, [white_frame])
    assert compile_graph(graph, "f32").infer(white_frame[None])[0] == pytest.approx(16 * 255, rel=0.01)
