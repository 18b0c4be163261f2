"""The state of an unfinished run, in one safetensors file that is replaced after every epoch."""

from pathlib import Path

import torch
from pydantic import BaseModel
from safetensors import safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from fire_core.storage import TEMPORARY_PREFIX, open_atomic
from fire_core.training.step import TrainingStep

EpochMetrics = dict[str, float]  # a row of history.csv


class Progress(BaseModel):
    """The non-tensor state. There is no random state to save: each epoch seeds a generator with its index."""

    batch: int  # batch and stream differ from the recipe's after an out-of-memory error
    stream: bool | None
    history: list[EpochMetrics] = []  # a row per finished epoch


class Checkpoint:
    def __init__(self, directory: Path, key: str) -> None:
        """`key` digests the data, settings and code, so that another run's state is never restored."""
        self.file = directory / f"{key}.safetensors"

    def read_progress(self) -> Progress | None:
        if not self.file.exists():
            return None
        with safe_open(self.file, "pt") as stored:
            return Progress.model_validate_json(stored.metadata()["progress"])

    def save_state(self, step: TrainingStep, progress: Progress) -> None:
        tensors = _get_model_state(step)
        for optimizer_index, optimizer in enumerate(step.optimizers):
            for weight_index, state in optimizer.state_dict()["state"].items():
                tensors |= {
                    f"optimizer/{optimizer_index}/{weight_index}/{name}": tensor for name, tensor in state.items()
                }
        content = save(
            {name: tensor.contiguous() for name, tensor in tensors.items()}, {"progress": progress.model_dump_json()}
        )
        with open_atomic(self.file) as file:
            file.write(content)
        for stale in [*self.file.parent.glob("[0-9a-f]" * 32 + ".*"), *self.file.parent.glob(TEMPORARY_PREFIX + "*")]:
            if stale != self.file:
                stale.unlink()

    def restore_state(self, step: TrainingStep) -> None:
        stored = load_file(self.file)
        for name, tensor in _get_model_state(step).items():
            tensor.copy_(stored.pop(name))
        weights = [[w for group in optimizer.param_groups for w in group["params"]] for optimizer in step.optimizers]
        for path, tensor in stored.items():
            _, optimizer_index, weight_index, name = path.split("/")
            weight = weights[int(optimizer_index)][int(weight_index)]
            # Fused kernels traverse a weight and its state in memory order, so both must be channels-last.
            template = weight if tensor.shape == weight.shape else tensor
            state = torch.empty_like(template, device=weight.device).copy_(tensor)
            step.optimizers[int(optimizer_index)].state[weight][name] = state


def _get_model_state(step: TrainingStep) -> dict[str, Tensor]:
    networks = step.task.module.state_dict(prefix="module/") | step.ema_model.state_dict(prefix="ema/")
    return networks | {"loss_scale": step.loss_scale}
