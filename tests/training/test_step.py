import os
from contextlib import contextmanager
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from fire_core.export.onnx_export import export_onnx
from fire_core.training.device import Hardware, claim_hardware
from fire_core.training.optimizers import orthogonalize_matrices
from fire_core.training.step import EAGER_STEPS, GraphedStep
from tests.training.recorder import OperationRecorder

CPU = Hardware(torch.device("cpu"), torch.float32)
MODELS = ["mtl-fsfdet", "sps-yolov5", "scout"]
VARIANTS = [
    *({"architecture": name} for name in ("yolov8", "yolov5", *MODELS)),
    *({"architecture": "yolov8", switch: True} for switch in ("hybrid", "dysample", "cga", "segmentation")),
    *({"architecture": "yolov5", switch: True} for switch in ("sac", "psa")),
]


def get_gradients(step):
    return torch.cat([weight.grad.flatten() for weight in step.task.network.parameters() if weight.requires_grad])


@pytest.mark.parametrize(
    "variant", VARIANTS, ids=lambda variant: "+".join([variant["architecture"], *list(variant)[1:]])
)
def test_every_switch_trains_and_exports(variant, tiny, scenes, build_step, tmp_path):
    negatives = [sample for sample in scenes.samples if sample.is_negative]
    for batch, samples in ((2, negatives), (1, scenes.samples), (4, scenes.samples)):
        step, inputs = build_step(tiny(batch=batch, **variant), CPU, samples)
        before = torch.nn.utils.parameters_to_vector(w.contiguous() for w in step.task.network.parameters())
        step(*next(inputs))
        after = torch.nn.utils.parameters_to_vector(w.contiguous() for w in step.task.network.parameters())
        assert 0 < sum(step.pop_loss_sums().values()) < np.inf
        assert all(weight.grad is not None for weight in step.task.network.parameters())
        assert after.isfinite().all()
        assert not torch.equal(before, after)

    frame = np.random.default_rng(0).integers(0, 256, (64, 224, 3), np.uint8)
    network = step.task.network
    images = torch.from_numpy(frame)[None].permute(0, 3, 1, 2) / 255
    # Until batch norm has real statistics the output hardly depends on the image, and any export would match.
    with torch.no_grad():
        for norm in (module for module in network.modules() if isinstance(module, torch.nn.BatchNorm2d)):
            norm.momentum = 1
        network(images, step.task.has_masks)
        boxes, scores = network.head.decode(network.eval()(images).levels)
    export_onnx(network, tmp_path, masks=step.task.has_masks, check_on=[frame])
    onnxruntime = pytest.importorskip("onnxruntime")
    exported = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["boxes", "scores"], {"image": frame[None]})
    np.testing.assert_allclose(exported[0], boxes, atol=0.1)
    np.testing.assert_allclose(exported[1], scores, rtol=0.01, atol=1e-6)


@pytest.mark.parametrize(
    ("architecture", "optimizer", "dtype"),
    [("mtl-fsfdet", "muon", torch.bfloat16), ("sps-yolov5", "sgd", torch.float16), ("scout", "adamw", torch.float32)],
)
def test_step_is_replayable_as_a_graph(architecture, optimizer, dtype, tiny, encoder_directory, build_step):
    """A CUDA graph repeats one step's operations on new data, so no value may pass through Python."""
    teacher_settings = {"distil": 2, "backbone_weights": str(encoder_directory)} if architecture == "mtl-fsfdet" else {}
    recipe = tiny(architecture=architecture, optimizer=optimizer, batch=2, **teacher_settings)
    step, inputs = build_step(recipe, Hardware(CPU.device, dtype))
    first, second, *_, last = inputs
    step(*first)
    recordings = [OperationRecorder(), OperationRecorder()]
    for recording, arguments in zip(recordings, (second, last), strict=True):
        with recording:
            step(*arguments)
    recordings[0].assert_replays_as(recordings[1])
    assert np.isfinite(list(step.pop_loss_sums().values())).all()


NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
TAKES_MINUTES = pytest.mark.skipif("LOOKOUT_SLOW_TESTS" not in os.environ, reason="set LOOKOUT_SLOW_TESTS to compile")


@pytest.mark.parametrize(
    ("device", "compiled", "dtype", "tolerance"),
    [
        pytest.param("cuda", False, torch.float32, 0.02, marks=NEEDS_GPU),
        pytest.param("cuda", True, torch.float32, 0.02, marks=NEEDS_GPU),
        pytest.param("cuda", False, torch.bfloat16, 0.2, marks=NEEDS_GPU),
        pytest.param("cuda", True, torch.bfloat16, 1.0, marks=NEEDS_GPU),  # fusing rounds differently; this finds NaN
        pytest.param("cpu", True, torch.float32, 0.02, marks=TAKES_MINUTES),
    ],
)
@pytest.mark.parametrize("architecture", MODELS)
def test_fast_step_matches_eager_step(architecture, device, compiled, dtype, tolerance, tiny, build_step, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    hardware = Hardware(torch.device(device), dtype)
    eager, inputs = build_step(tiny(architecture=architecture, batch=4, compile=False), hardware)
    fast, _ = build_step(tiny(architecture=architecture, batch=4, compile=compiled), hardware)
    run_fast = GraphedStep(fast) if hardware.is_gpu else fast
    for _, arguments in zip(range(EAGER_STEPS + 3), inputs, strict=True):
        fast.task.network.load_state_dict(eager.task.network.state_dict())
        eager(*arguments)
        run_fast(*arguments)
        assert fast.pop_loss_sums() == pytest.approx(eager.pop_loss_sums(), rel=tolerance / 10)
        assert (get_gradients(fast) - get_gradients(eager)).norm() < tolerance * get_gradients(eager).norm()
    assert not hardware.is_gpu or run_fast.is_captured


def test_failed_capture_reports_the_original_error(monkeypatch, capsys):
    @contextmanager
    def fail_capture(*_, **__):
        try:
            yield
        finally:
            raise RuntimeError("operation failed due to a previous error during capture")

    for name in ("Stream", "CUDAGraph", "current_stream", "set_stream"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: None)
    monkeypatch.setattr(torch.cuda, "graph", fail_capture)
    assert GraphedStep(Mock(side_effect=RuntimeError("a wait for the device\nand more")))._capture_graph() is None
    assert capsys.readouterr().err.endswith("slower: a wait for the device\n")
    with pytest.raises(torch.OutOfMemoryError):
        GraphedStep(Mock(side_effect=torch.OutOfMemoryError))._capture_graph()


def test_float32_disables_tf32(tiny, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    with claim_hardware(tiny(precision="float32")):
        assert not torch.backends.cudnn.allow_tf32


def test_float16_overflow_lowers_loss_scale_and_keeps_weights_finite(tiny, build_step):
    step, inputs = build_step(tiny(batch=2), Hardware(CPU.device, torch.float16))
    step.loss_scale.fill_(2.0**40)
    step(*next(inputs))
    assert step.loss_scale < 2.0**40
    assert all(weight.isfinite().all() for weight in step.task.network.parameters())


def test_muon_update_is_near_orthogonal():
    torch.manual_seed(0)
    for shape in ((2, 16, 72), (1, 64, 16)):
        singular_values = torch.linalg.svdvals(orthogonalize_matrices(1e-4 * torch.randn(shape)))
        assert 0.6 < singular_values.min() <= singular_values.max() < 1.25
