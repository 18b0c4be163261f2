"""Every backend gives the boxes of the torch network."""

import numpy as np
import pytest
import torch

from fire_core.errors import LookoutError
from fire_core.export.onnx_export import export_onnx, write_int8_graph
from fire_core.inference.bundle import ModelInfo, read_model_info
from fire_core.inference.file_names import ONNX_FILE, WEIGHTS_FILE
from fire_core.inference.openvino_backend import OpenVinoBackend, is_precision_supported
from fire_core.inference.torch_backend import TorchBackend
from fire_core.inference.torch_model import OUTPUT_NAMES, InferenceModel, fold_batch_norms, load_network
from fire_core.models.network import build_network
from fire_core.models.spec import NetworkSpec
from fire_core.training.weights import save_weights
from fire_core.vision.detections import Suppression
from fire_core.vision.images import pad_to_stride
from fire_core.vision.retinex import enhance_image

FRAMES = [np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8) for shape in ((96, 128), (128, 64))]


@pytest.fixture(scope="module", params=["scout", "mtl-fsfdet", "sps-yolov5"])
def directory(request, tmp_path_factory):
    directory, spec = tmp_path_factory.mktemp("model"), NetworkSpec(architecture=request.param)
    torch.manual_seed(0)
    network = build_network(spec)
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1  # real statistics, or the outputs would hardly depend on the image
    with torch.no_grad():
        network(torch.rand(8, 3, 96, 128), masks=True)
    fields = {"size": 128, "enhancement": "off", "suppression": Suppression(), "mask_classes": [], "trained_on": []}
    save_weights(network, ModelInfo(network=spec.model_dump(), **fields), directory / WEIGHTS_FILE)
    export_onnx(network.eval(), directory, masks=False, check_on=[])
    return directory


def assert_close(directory, backend, max_pixels, max_fraction):
    """Compare with torch: the mean error of boxes in pixels, and of scores as a fraction of the mean score."""
    model = InferenceModel(load_network(directory / WEIGHTS_FILE), masks=False).requires_grad_(False)
    for frame in (*FRAMES, FRAMES[0]):
        (boxes, scores), (xyxy, actual) = (
            (output[0].numpy() for output in model(torch.tensor(frame)[None])),
            backend(frame),
        )
        assert np.abs(boxes - xyxy).mean() < max_pixels
        assert np.abs(scores - actual).mean() < max_fraction * scores.mean()


def test_onnx_runtime_matches_torch(directory):
    session = pytest.importorskip("onnxruntime").InferenceSession(directory / ONNX_FILE)
    assert_close(
        directory, lambda frame: [output[0] for output in session.run(None, {"image": frame[None]})], 0.02, 0.001
    )


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


def test_folded_weights_give_the_same_outputs(directory, device):
    limits = (0.02, 0.001) if device == "cpu" else (1, 0.03)
    assert_close(directory, TorchBackend(directory, OUTPUT_NAMES[:2], device), *limits)


def test_torch_enhances_and_pads_as_the_cpu_does(directory, device):
    backend, day = TorchBackend(directory, ["scores"], device), FRAMES[0][:71, :125, ::-1]
    for frame, policy in ((day // 4, "when_dark"), (day // 2, "when_dark"), (day, "always")):
        (actual,), (expected,), (unenhanced,) = (
            backend(frame, policy),
            backend(pad_to_stride(enhance_image(frame, policy))),
            backend(frame),
        )
        assert np.abs(actual - expected).mean() < 0.2 * np.abs(unenhanced - expected).mean()
    assert np.array_equal(backend(day, "when_dark")[0], backend(pad_to_stride(day))[0])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_cuda_graph_outlives_those_that_are_dropped(directory):
    backend = TorchBackend(directory, ["scores"], "cuda")
    (first,) = backend(FRAMES[0], "always")
    for height in range(30, 80):
        backend(FRAMES[0][:height], "always")
        assert np.array_equal(backend(FRAMES[0], "always")[0], first)


def test_an_overflow_is_an_error_and_not_an_empty_frame(directory, device, tmp_path):
    network = load_network(directory / WEIGHTS_FILE).requires_grad_(False)
    next(network.neck.parameters()).fill_(torch.inf)
    save_weights(network, read_model_info(directory / WEIGHTS_FILE), tmp_path / WEIGHTS_FILE)
    with pytest.raises(LookoutError, match="its scores are not finite"):
        TorchBackend(tmp_path, ["scores"], device)(FRAMES[0])


def test_folding_removes_the_norms_that_follow_a_convolution():
    network = build_network(NetworkSpec(architecture="scout")).eval()
    fold_batch_norms(network)
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in network.modules())


def test_a_cpu_without_the_instructions_runs_float32(directory, monkeypatch):
    monkeypatch.setattr(
        "fire_core.inference.openvino_backend.is_precision_supported", lambda precision: precision == "float32"
    )
    assert_close(directory, OpenVinoBackend(directory, OUTPUT_NAMES[:2], "int8"), 0.02, 0.001)


@pytest.mark.skipif(not is_precision_supported("int7"), reason="needs AVX2")
def test_int8_takes_any_shape(directory):
    """Random weights magnify any rounding, so test_export.py is where accuracy is checked."""
    write_int8_graph(directory, FRAMES)
    exact, quantized = (OpenVinoBackend(directory, ["boxes"], precision) for precision in ("float32", "int7"))
    for frame in FRAMES:
        assert 0.8 < np.corrcoef(exact(frame)[0].ravel(), quantized(frame)[0].ravel())[0, 1] < 1
