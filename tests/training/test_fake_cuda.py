"""Training steps and inference keep every tensor on the GPU, and never wait for it. These need no GPU."""

from functools import partial
from itertools import chain, repeat
from unittest.mock import patch

import pytest
import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily

from fire_core.inference import torch_backend
from fire_core.inference.bundle import ModelInfo
from fire_core.inference.file_names import WEIGHTS_FILE
from fire_core.inference.torch_model import OUTPUT_NAMES
from fire_core.models.network import build_network
from fire_core.models.spec import ARCHITECTURES, NetworkSpec
from fire_core.training import detection_task
from fire_core.training.device import Hardware
from fire_core.training.graph_check import _RegressionTask
from fire_core.training.loader import ImageLoader
from fire_core.training.step import TrainingStep
from fire_core.training.weights import save_weights
from fire_core.vision.detections import Suppression
from tests.training.fake_cuda import CUDA, GraphGuard, GraphViolationError, use_fake_cuda

# Between them, the architectures cover each optimizer and precision.
SETTINGS = {
    "mtl-fsfdet": {"distil": 2},
    "sps-yolov5": {"optimizer": "sgd", "precision": "float16"},
    "yolov8": {"optimizer": "adamw", "precision": "float32"},
    "yolov5": {"optimizer": "sgd"},
}


def run_on_real_tensors(monkeypatch, module, *names):
    """Exempt functions that run on the host, before any tensor is on the GPU."""
    for name in names:
        monkeypatch.setattr(module, name, unset_fake_temporarily()(getattr(module, name)))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_training_step_can_be_captured(architecture, tiny, encoder_directory, build_step, monkeypatch):
    settings = {"precision": "bfloat16", "stream": False} | SETTINGS.get(architecture, {})
    recipe = tiny(architecture=architecture, batch=2, backbone_weights=str(encoder_directory), **settings)
    run_on_real_tensors(monkeypatch, detection_task, "build_initial_network", "_build_teacher")
    monkeypatch.setattr(Hardware, "get_total_memory", lambda _: 2**34)
    monkeypatch.setattr(ImageLoader, "_read_pixels", lambda _, rows: torch.empty(len(rows), 64, 64, dtype=torch.int32))
    with use_fake_cuda():
        step, inputs = build_step(recipe, Hardware(CUDA, getattr(torch, recipe.precision)))
        arguments = next(inputs)
        with GraphGuard():
            step(*arguments)
        assert all(weight.grad.is_cuda for weight in step.task.module.parameters() if weight.requires_grad)


@pytest.mark.parametrize("architecture", ["mtl-fsfdet", "sps-yolov5", "scout"])
def test_inference_can_be_captured(architecture, tmp_path, monkeypatch):
    spec = NetworkSpec(architecture=architecture)
    fields = {"size": 64, "enhancement": "off", "suppression": Suppression(), "mask_classes": [], "trained_on": []}
    save_weights(build_network(spec), ModelInfo(network=spec.model_dump(), **fields), tmp_path / WEIGHTS_FILE)

    def run_under_guard(function, shape, device):
        image = torch.zeros(shape, dtype=torch.uint8, device=device)
        with torch.no_grad(), GraphGuard():
            return function(image)

    monkeypatch.setattr(torch_backend, "_StaticShapeFunction", run_under_guard)
    run_on_real_tensors(monkeypatch, torch_backend, "load_network", "fold_batch_norms")
    names = OUTPUT_NAMES[: 2 + spec.uses("segmentation")]
    with use_fake_cuda():
        with patch("torch.cuda.is_available", side_effect=chain([True], repeat(False))):  # true for its own check
            backend = torch_backend.TorchBackend(tmp_path, names, "cuda")
        (padded,) = backend._get_preprocessing((50, 90, 3), "when_dark")
        outputs = backend._get_network(padded.shape)
    assert padded.shape == (64, 96, 3)
    assert [(output.device, output.dtype) for output in outputs] == [(CUDA, torch.float32)] * len(names)


FAULTS = {
    "host operand": (lambda x: x + torch.arange(x.shape[-1]), "host tensor"),
    "host scalar": (lambda x: x * torch.tensor(2.0), "host tensor"),
    "host index": (lambda x: x[torch.arange(2)], "host tensor"),
    "list index": (lambda x: x[[0, 1]], "host tensor"),
    "uploaded constant": (lambda x: x * torch.tensor([2.0], device=x.device), "host tensor"),
    "upload": (lambda x: x * torch.ones(1).to(x.device), "host tensor"),
    "download": (lambda x: x.cpu().to(x.device), "host tensor"),
    "item": (lambda x: x / x.max().item(), "host synchronization"),
    "branch": (lambda x: x if x.sum() > 0 else -x, "host synchronization"),
    "tensor as a bound": (lambda x: x[: (x > 0).sum()], "host synchronization"),
    "item in a gradient hook": (lambda x: _SynchronizingGradient.apply(x), "host synchronization"),
    "gradient of prod": (lambda x: x.prod(1), "host synchronization"),
    "boolean mask": (lambda x: x[x > 0], "data-dependent shape"),
    "nonzero": (lambda x: x.flatten()[x.flatten().nonzero()], "data-dependent shape"),
    "unique": (lambda x: x * x.detach().unique().sum(), "data-dependent shape"),
    "repeat_interleave": (lambda x: x.repeat_interleave(x[:, 0, 0, 0].long(), 0), "data-dependent shape"),
}


class _SynchronizingGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / gradient.norm().item()


def run_step_with_loss(transform, recipe):
    def compute_losses(forward, images, _):
        return {"loss": transform(forward(images)).mean()}

    with use_fake_cuda():
        hardware = Hardware(CUDA, torch.float32)
        task = _RegressionTask(hardware)
        task.compute_losses = compute_losses
        step = partial(TrainingStep(task, recipe, hardware), torch.ones(2, device=CUDA), *next(task.iterate_inputs(0)))
        with GraphGuard() as guard:
            step()
    return guard.operation_count


def test_step_without_a_planted_fault_passes(tiny):
    assert run_step_with_loss(torch.square, tiny()) > 50


@pytest.mark.parametrize(("transform", "message"), FAULTS.values(), ids=FAULTS)
def test_planted_fault_is_detected(transform, message, tiny):
    with pytest.raises(GraphViolationError, match=message):
        run_step_with_loss(transform, tiny())
