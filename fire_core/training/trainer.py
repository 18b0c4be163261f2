"""The training loop, for any task: epochs, checkpoints, and recovery from memory and compiler errors."""

import copy
import csv
import gc
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from pydantic import BaseModel
from torch import nn
from torch._dynamo.exc import TorchDynamoException

from fire_core.errors import LookoutError
from fire_core.fingerprint import exclude_from_fingerprint
from fire_core.logs import log_message, show_progress
from fire_core.training.checkpoint import Checkpoint, EpochMetrics, Progress
from fire_core.training.device import Hardware, claim_hardware
from fire_core.training.gpu_probe import summarize_error
from fire_core.training.graph_check import find_graph_fault
from fire_core.training.memory_errors import CollectiveMemoryError, broadcast_memory_errors, is_out_of_memory
from fire_core.training.optimizers import compute_schedule
from fire_core.training.recipe import TrainerSettings
from fire_core.training.step import GraphedStep, TrainingStep
from fire_core.training.task import Task
from fire_core.training.weights import save_weights

VALIDATION_COUNT = 3  # per run, evenly spaced

EpochCallback = Callable[[EpochMetrics], object]


class _CompiledStepError(Exception):
    """A compiled step gave a result that the eager one may not give."""


@dataclass(frozen=True)
class TrainingResult:
    ema_model: nn.Module
    history: list[EpochMetrics]

    def write_files(self, info: BaseModel, weights_file: Path) -> None:
        """Write the EMA weights with `info` to `weights_file`, and history.csv, a row for each epoch, beside it."""
        weights_file.parent.mkdir(parents=True, exist_ok=True)
        save_weights(self.ema_model, info, weights_file)
        with weights_file.with_name("history.csv").open("w", newline="", encoding="utf-8") as table:
            writer = csv.DictWriter(table, list({column: None for row in self.history for column in row}))
            writer.writeheader()
            writer.writerows({column: f"{value:.6g}" for column, value in row.items()} for row in self.history)


def train_task[S: TrainerSettings](
    build_task: Callable[[S, Hardware, list[EpochMetrics]], Task],
    settings: S,
    checkpoint: Checkpoint,
    on_epoch: EpochCallback | None = None,
) -> TrainingResult | None:
    """Train to the last epoch, resuming from `checkpoint` if it exists. Return None on every rank but 0.

    `build_task` receives the effective settings and the history of the epochs that the checkpoint already holds.
    `on_epoch` receives each new row of the history, on rank 0.
    """
    with claim_hardware(settings) as hardware:
        if settings.batch % hardware.world_size:
            raise LookoutError(f"batch {settings.batch} is not divisible by the {hardware.world_size} processes")
        progress = checkpoint.read_progress() or Progress(batch=settings.batch, stream=settings.stream)
        while True:
            effective = settings.model_copy(update={"batch": progress.batch, "stream": progress.stream})
            try:
                result = _run_epochs(build_task, effective, hardware, checkpoint, progress, on_epoch)
                return None if hardware.rank else result
            except Exception as error:
                if is_out_of_memory(error):
                    _reduce_memory_use(progress, hardware, error)
                elif isinstance(error, TorchDynamoException | _CompiledStepError):
                    settings = _disable_compilation(settings, hardware, error)
                else:
                    raise
            # Outside the handler, whose traceback would keep the failed step's tensors alive.
            gc.collect()
            torch.cuda.empty_cache()


def _run_epochs[S: TrainerSettings](
    build_task: Callable[[S, Hardware, list[EpochMetrics]], Task],
    settings: S,
    hardware: Hardware,
    checkpoint: Checkpoint,
    progress: Progress,
    on_epoch: EpochCallback | None,
) -> TrainingResult:
    """Train the epochs that `progress` lacks, and append them to it."""
    first_epoch = len(progress.history)
    if hardware.world_size > 1:
        _require_same_epoch(first_epoch, hardware, checkpoint)
    torch.compiler.reset()  # or the variants of earlier runs in this process would exhaust the recompile limit
    uses_graph = _can_use_graph(settings, hardware)
    with broadcast_memory_errors(hardware):
        task = build_task(settings, hardware, progress.history)
        if hardware.world_size > 1:
            _run_trial_step(task, hardware)
    progress.stream = task.is_streaming or progress.stream
    step = TrainingStep(task, settings, hardware)
    if first_epoch:
        checkpoint.restore_state(step)
    if hardware.rank == 0:
        log_message(
            f"Training {task.description} on {hardware}{f', resuming after epoch {first_epoch}' * (first_epoch > 0)}"
        )

    shape_key: object = object()
    for epoch in range(first_epoch, settings.epochs):
        if shape_key != (shape_key := task.start_epoch(epoch, step.ema_model)):
            run_step = GraphedStep(step) if uses_graph else step
        metrics = _train_epoch(step, run_step, settings, epoch)
        with broadcast_memory_errors(hardware):
            if hardware.rank == 0:
                metrics |= _validate_if_due(step, settings, epoch)
                # Saved before `progress` changes, so that a retry after a failed save repeats this epoch.
                checkpoint.save_state(step, progress.model_copy(update={"history": [*progress.history, metrics]}))
        progress.history.append(metrics)
        if hardware.rank == 0:
            _report_epoch(metrics, settings, on_epoch)
    return TrainingResult(step.ema_model, progress.history)


def _can_use_graph(settings: TrainerSettings, hardware: Hardware) -> bool:
    if not hardware.is_gpu or hardware.world_size > 1:
        return False
    if fault := find_graph_fault(hardware, settings.optimizer):
        log_message(f"CUDA graphs fail on {hardware}, so training is slower: {fault}")
    return not fault


def _run_trial_step(task: Task, hardware: Hardware) -> None:
    """Allocate about what a full-size step will, but run no collective, which a failed rank would block."""
    task.module.to(hardware.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    replica, *_ema_and_optimizer_state = (copy.deepcopy(task.module).train() for _ in range(4))
    losses = task.compute_losses(hardware.autocast()(replica), *next(task.iterate_inputs(0)))
    torch.stack(list(losses.values())).sum().backward()


def _train_epoch(
    step: TrainingStep, run_step: Callable[..., None], settings: TrainerSettings, epoch: int
) -> EpochMetrics:
    start_time, step_count = time.perf_counter(), step.task.steps_per_epoch
    schedule = compute_schedule(epoch, settings.epochs, step_count)
    batches = zip(schedule.to(step.hardware.device), step.task.iterate_inputs(epoch), strict=True)
    label = f"  epoch {epoch + 1}/{settings.epochs}"
    for schedule_row, inputs in batches if step.hardware.rank else show_progress(batches, label, step_count):
        run_step(schedule_row, *inputs)
    losses = {f"{name}_loss": total / step_count for name, total in step.pop_loss_sums().items()}
    loss = sum(losses.values())
    if not math.isfinite(loss) or not all(weight.isfinite().all() for weight in step.ema_model.parameters()):
        if step.task.is_compiled and settings.compile is None and step.hardware.world_size == 1:
            raise _CompiledStepError(f"the loss became NaN in epoch {epoch + 1}")
        raise LookoutError(
            f"{step.task.description}: the loss became NaN in epoch {epoch + 1}; "
            f"lower its learning_rate (now {settings.learning_rate:g}) or set precision to float32"
        )
    return {
        "epoch": epoch + 1,
        "loss": loss,
        **losses,
        "learning_rate": settings.learning_rate * float(schedule[-1, 0]),
        "batch": settings.batch,
        "images_per_second": step_count * settings.batch / (time.perf_counter() - start_time),
        **({"graphed": float(run_step.is_captured)} if isinstance(run_step, GraphedStep) else {}),
    }


def _validate_if_due(step: TrainingStep, settings: TrainerSettings, epoch: int) -> EpochMetrics:
    is_due = (epoch + 1) * VALIDATION_COUNT // settings.epochs > epoch * VALIDATION_COUNT // settings.epochs
    return step.task.validate(step.ema_model) if is_due else {}


@exclude_from_fingerprint
def _report_epoch(metrics: EpochMetrics, settings: TrainerSettings, on_epoch: EpochCallback | None) -> None:
    validation = "".join(f", {name} {value:.3f}" for name, value in metrics.items() if name.startswith("val_"))
    throughput = f"{metrics['images_per_second']:.0f} images/s"
    log_message(
        f"  epoch {metrics['epoch']:.0f}/{settings.epochs}: loss {metrics['loss']:.3f}, {throughput}{validation}"
    )
    if on_epoch:
        on_epoch(metrics)


def _reduce_memory_use(progress: Progress, hardware: Hardware, error: Exception) -> None:
    """Switch `progress` to streaming or, after that, halve its batch. Raise LookoutError if neither is possible."""
    rank_batch = progress.batch // hardware.world_size
    can_retry = hardware.world_size == 1 or isinstance(error, CollectiveMemoryError)
    if not can_retry or (rank_batch == 1 and progress.stream is not None):
        raise LookoutError(f"batch {progress.batch} does not fit on {hardware}; lower batch or size") from error
    if progress.stream is None:
        progress.stream = True
    else:
        progress.batch = rank_batch // 2 * hardware.world_size
    if hardware.rank == 0:
        log_message(f"Out of memory; continuing with batch {progress.batch}{', streamed' * progress.stream}")


def _disable_compilation[S: TrainerSettings](settings: S, hardware: Hardware, error: Exception) -> S:
    """Return `settings` with compile off. Raise if the user set it, or if other ranks would have to restart too."""
    cause = summarize_error(getattr(error, "inner_exception", error))
    if settings.compile is not None or hardware.world_size > 1:
        raise LookoutError(f"torch.compile failed ({cause}); set compile to false") from error
    log_message(f"torch.compile failed, so training is slower: {cause}")
    return settings.model_copy(update={"compile": False})


def _require_same_epoch(epoch: int, hardware: Hardware, checkpoint: Checkpoint) -> None:
    extremes = torch.tensor([epoch, -epoch], device=hardware.device)
    torch.distributed.all_reduce(extremes, torch.distributed.ReduceOp.MAX)
    max_epoch, min_epoch = int(extremes[0]), -int(extremes[1])
    if min_epoch != max_epoch:
        raise LookoutError(
            f"checkpoint epochs differ across ranks ({min_epoch} to {max_epoch}); "
            f"put {checkpoint.file.parent} on shared storage"
        )
