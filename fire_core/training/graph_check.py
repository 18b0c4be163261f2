"""Checking on a small network that training steps replayed as a CUDA graph match eager ones."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fire_core.fingerprint import exclude_from_fingerprint
from fire_core.models.layers.blocks import ConvUnit
from fire_core.training.device import Hardware
from fire_core.training.gpu_probe import summarize_error
from fire_core.training.optimizers import compute_schedule
from fire_core.training.recipe import Optimizer, Recipe
from fire_core.training.step import EAGER_STEPS, GraphedStep, TrainingStep
from fire_core.training.task import Task

STEP_COUNT = EAGER_STEPS + 5
TOLERANCE = 0.1  # of the eager steps' change to the weights; cuDNN's gradients are not deterministic


@exclude_from_fingerprint
def find_graph_fault(hardware: Hardware, optimizer: Optimizer = "muon") -> str | None:
    """Return why training on `hardware` cannot use a CUDA graph, or None if it can."""
    recipe = Recipe(architecture="yolov8", optimizer=optimizer)
    try:
        eager, graphed = (TrainingStep(_RegressionTask(hardware), recipe, hardware) for _ in range(2))
        initial_weights, replay = _flatten_weights(eager), GraphedStep(graphed)
        schedule = compute_schedule(0, 1, STEP_COUNT).to(hardware.device)
        for schedule_row, inputs in zip(schedule, eager.task.iterate_inputs(0), strict=True):
            eager(schedule_row, *inputs)
            replay(schedule_row, *inputs)
        expected, actual = (_flatten_weights(step) - initial_weights for step in (eager, graphed))
    except RuntimeError as error:
        return summarize_error(error)
    if not replay.is_captured:
        return "the capture failed"
    if not (relative_error := float((actual - expected).norm() / expected.norm())) <= TOLERANCE:
        return f"its weight updates differ from the eager ones by {relative_error:.0%}"
    return None


def _flatten_weights(step: TrainingStep) -> Tensor:
    return torch.cat([weight.flatten() for weight in step.ema_model.parameters()])


class _RegressionTask(Task):
    def __init__(self, hardware: Hardware) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            output_layer = nn.Conv2d(32, 3, 1)
            self.network = self.module = nn.Sequential(ConvUnit(3, 16, 3), ConvUnit(16, 32, 3), output_layer)
            self._batches = torch.randn(STEP_COUNT, 2, 4, 3, 16, 16).to(hardware.device)
        self.output_weights = [output_layer.weight]

    def start_epoch(self, epoch: int, ema_model: nn.Module) -> None:
        """The shapes never change."""

    def iterate_inputs(self, epoch: int) -> Iterator[tuple[Tensor, ...]]:
        return map(tuple, self._batches)

    def compute_losses(self, forward: Callable[..., Any], *inputs: Tensor) -> dict[str, Tensor]:
        images, targets = inputs
        return {"regression": (forward(images).float() - targets).square().mean()}
