"""A recipe's optimizers, including Muon, and the schedule of the learning rate and the EMA."""

from collections import defaultdict
from typing import Any, cast

import torch
from torch import Tensor

from fire_core.training.device import Hardware
from fire_core.training.recipe import TrainerSettings
from fire_core.training.task import Task

WARMUP_FRACTION = 0.05  # of all steps
FINAL_LR_FRACTION = 0.01  # of the peak learning rate
EMA_WINDOW_FRACTION = 0.05  # the EMA averages over about this fraction of the completed steps
SGD_MOMENTUM = 0.937
MUON_MOMENTUM = 0.9
MIN_MUON_DIMENSION = 16  # narrower matrices (stem, depthwise, gates) train better with AdamW
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_ITERATIONS = 4


def build_optimizers(task: Task, settings: TrainerSettings, hardware: Hardware) -> list[torch.optim.Optimizer]:
    """Return the optimizers. Each group's `lr` is a device tensor, so that a CUDA graph reads its current value."""
    output_ids = set(map(id, task.output_weights))
    weights_by_group: dict[tuple[bool, bool, float], list[Tensor]] = defaultdict(list)
    for name, weight in task.module.named_parameters():
        if weight.requires_grad:
            is_matrix = weight.ndim > 1 and min(len(weight), weight[0].numel()) >= MIN_MUON_DIMENSION
            is_hidden = is_matrix and weight.shape[1] > 3 and id(weight) not in output_ids
            uses_muon = settings.optimizer == "muon" and is_hidden
            weights_by_group[uses_muon, weight.ndim > 1, task.get_learning_rate_scale(name)].append(weight)

    muon_groups: list[dict[str, Any]] = []
    other_groups: list[dict[str, Any]] = []
    for (uses_muon, has_decay, scale), weights in weights_by_group.items():
        peak_lr = settings.learning_rate * scale
        group = {"params": weights, "lr": torch.tensor(peak_lr, device=hardware.device), "peak_lr": peak_lr}
        (muon_groups if uses_muon else other_groups).append(group | {"weight_decay": settings.weight_decay * has_decay})

    if settings.optimizer == "sgd":
        return [torch.optim.SGD(other_groups, momentum=SGD_MOMENTUM, nesterov=True, fused=True)]
    adamw = torch.optim.AdamW(other_groups, betas=(0.9, 0.99), fused=True, capturable=hardware.is_gpu)
    if not muon_groups:
        return [adamw]
    return [adamw, Muon(muon_groups, torch.bfloat16 if hardware.dtype == torch.bfloat16 else torch.float32)]


def compute_progress(epoch: int, epochs: int, steps_per_epoch: int) -> Tensor:
    """Return, for each step of `epoch`, the fraction of the run that is complete after it."""
    return (epoch * steps_per_epoch + torch.arange(steps_per_epoch) + 1) / (epochs * steps_per_epoch)


def compute_schedule(epoch: int, epochs: int, steps_per_epoch: int) -> Tensor:
    """Return (steps_per_epoch, 2): the fraction of the peak learning rate, and the EMA's update weight."""
    completed_steps = epoch * steps_per_epoch + torch.arange(steps_per_epoch)
    progress = compute_progress(epoch, epochs, steps_per_epoch)
    decayed = FINAL_LR_FRACTION + (1 - FINAL_LR_FRACTION) * (1 - progress) / (1 - WARMUP_FRACTION)
    ema_weight = 1 / (1 + EMA_WINDOW_FRACTION * completed_steps)
    return torch.stack([torch.minimum(progress / WARMUP_FRACTION, decayed), ema_weight], 1)


class Muon(torch.optim.Optimizer):
    """Momentum that is approximately orthogonalized before each update (Jordan et al., 2024).

    torch.optim.Muon accepts only 2-D weights, one at a time. This one accepts convolutions and batches equal shapes.
    """

    def __init__(self, groups: list[dict[str, Any]], dtype: torch.dtype) -> None:
        super().__init__(groups, {})
        self.dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights_by_shape = defaultdict(list)
            for weight in group["params"]:
                weights_by_shape[weight.shape].append(weight)
            for weights in weights_by_shape.values():
                self._update_weights(weights, group["lr"], group["weight_decay"])

    def _update_weights(self, weights: list[Tensor], learning_rate: Tensor, weight_decay: float) -> None:
        # A channels-last convolution weight flattens to an (out_channels, fan_in) matrix without a copy.
        gradients = torch.stack([cast(Tensor, weight.grad).movedim(1, -1) for weight in weights])
        state = self.state[weights[0]]
        if not state:
            state["momentum"] = torch.zeros_like(gradients)
        nesterov = gradients.lerp_(state["momentum"].lerp_(gradients, 1 - MUON_MOMENTUM), MUON_MOMENTUM)
        matrices = orthogonalize_matrices(nesterov.flatten(2).to(self.dtype))
        # Scaled to the typical magnitude of an AdamW update, so that both use the same learning rate.
        updates = (matrices.float() * (0.2 * max(matrices.shape[1:]) ** 0.5 * learning_rate)).view_as(gradients)
        torch._foreach_mul_(weights, 1 - learning_rate * weight_decay)
        torch._foreach_sub_(weights, list(updates.movedim(-1, 2)))


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Return (N, rows, columns) matrices whose singular values have been moved toward 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT).mT.contiguous()
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(NEWTON_SCHULZ_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x
