"""One optimization step with no host synchronization, and its replay as a CUDA graph."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fire_core.logs import log_message
from fire_core.training.device import Hardware
from fire_core.training.gpu_probe import summarize_error
from fire_core.training.optimizers import build_optimizers
from fire_core.training.recipe import TrainerSettings
from fire_core.training.task import Task

MAX_GRADIENT_NORM = 10.0
EAGER_STEPS = 3  # before a capture, for compilation, kernel tuning and the optimizers' lazy state


class TrainingStep:
    """Holds a run's mutable state: weights, EMA, optimizers and loss scale."""

    def __init__(self, task: Task, settings: TrainerSettings, hardware: Hardware) -> None:
        self.task, self.hardware = task, hardware
        task.module.train().to(hardware.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.ema_model = copy.deepcopy(task.network).eval().requires_grad_(False)
        self.optimizers = build_optimizers(task, settings, hardware)
        # float16 gradients underflow unless the loss is scaled up.
        self.loss_scale = torch.tensor(1024.0 if hardware.dtype == torch.float16 else 1.0, device=hardware.device)
        self._loss_sums: dict[str, Tensor] = {}
        self._trainable_weights = [weight for weight in task.module.parameters() if weight.requires_grad]
        self._current_state, self._ema_state = map(_get_float_state, (task.network, self.ema_model))

        replica = DistributedDataParallel(task.module) if hardware.world_size > 1 else task.module
        forward = torch.compile(replica, dynamic=False) if task.compiles_module else replica
        self._forward = hardware.autocast()(forward)
        # SGD's usual learning rates assume a loss summed over the batch; the other optimizers ignore its scale.
        self._loss_weight = settings.batch if settings.optimizer == "sgd" else 1

    def __call__(self, schedule: Tensor, *inputs: Tensor) -> None:
        """Update the weights and the EMA. `schedule` is a row of `compute_schedule`; `inputs` come from the task."""
        learning_rate_fraction, ema_weight = schedule
        self.task.module.zero_grad()
        losses = self.task.compute_losses(self._forward, *inputs)
        (sum(losses.values()) * self.loss_scale * self._loss_weight).backward()

        with torch.no_grad():
            for name, loss in losses.items():
                self._loss_sums.setdefault(name, torch.zeros_like(loss)).add_(loss)
            self._unscale_and_clip_gradients()
            for optimizer in self.optimizers:
                for group in optimizer.param_groups:
                    group["lr"].copy_(learning_rate_fraction * group["peak_lr"])
                optimizer.step()
            differences = torch._foreach_sub(self._current_state, self._ema_state)
            torch._foreach_mul_(differences, ema_weight)
            torch._foreach_add_(self._ema_state, differences)

    def pop_loss_sums(self) -> dict[str, float]:
        """Return each loss term's sum since the last call. This is the only host synchronization."""
        sums = torch.stack(list(self._loss_sums.values()))
        if self.hardware.world_size > 1:
            torch.distributed.all_reduce(sums)
        torch._foreach_zero_(list(self._loss_sums.values()))
        return dict(zip(self._loss_sums, (sums / self.hardware.world_size).tolist(), strict=True))

    def _unscale_and_clip_gradients(self) -> None:
        if self.hardware.dtype != torch.float16:
            nn.utils.clip_grad_norm_(self._trainable_weights, MAX_GRADIENT_NORM, foreach=True)
            return
        gradients = [weight.grad for weight in self._trainable_weights if weight.grad is not None]
        norm = nn.utils.get_total_norm(gradients, foreach=True) / self.loss_scale
        factor = (MAX_GRADIENT_NORM / (norm + 1e-6)).clamp(max=1) / self.loss_scale
        # An overflow zeroes this step's gradient and halves loss_scale, which otherwise doubles every 1,000 steps.
        for gradient in gradients:
            gradient.mul_(factor).nan_to_num_(0, 0, 0)
        self.loss_scale.mul_(torch.where(norm.isfinite(), 2**0.001, 0.5)).clamp_(max=2**16)


def _get_float_state(network: nn.Module) -> list[Tensor]:
    return [tensor for tensor in network.state_dict().values() if tensor.is_floating_point()]


class GraphedStep:
    """Replays a step as one CUDA graph, because kernel launch overhead dominates the time of small networks.

    Every call performs exactly one step, so a graphed run trains on the same inputs as an eager one.
    """

    def __init__(self, step: Callable[..., None]) -> None:
        self._step = step
        self._call_count = 0
        self._static_inputs: list[Tensor] = []
        self._graph: torch.cuda.CUDAGraph | None = None
        self._stream = torch.cuda.Stream()

    def __call__(self, *inputs: Tensor) -> None:
        self._call_count += 1
        self._static_inputs = self._static_inputs or [torch.empty_like(tensor) for tensor in inputs]
        for static_input, tensor in zip(self._static_inputs, inputs, strict=True):
            static_input.copy_(tensor)
        if self._call_count == EAGER_STEPS + 1:
            self._graph = self._capture_graph()
        if self._graph:
            self._graph.replay()
            return
        # Autograd binds its buffers to a stream, so the warm-up must use the stream that will be captured.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            self._step(*self._static_inputs)
        torch.cuda.current_stream().wait_stream(self._stream)

    @property
    def is_captured(self) -> bool:
        return self._graph is not None

    def _capture_graph(self) -> torch.cuda.CUDAGraph | None:
        """Return the captured graph, or None on failure. A capture runs no kernel, so the weights are unchanged."""
        graph, outer_stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        try:
            # Thread-local, because the prefetch threads allocate pinned memory during the capture.
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                self._step(*self._static_inputs)
        except RuntimeError as error:
            torch.cuda.set_stream(outer_stream)
            # Ending an invalidated capture raises a second error, which does not name the cause.
            cause = error.__context__ or error
            if isinstance(cause, torch.OutOfMemoryError):
                raise cause from None
            log_message(
                f"The step could not be captured as a CUDA graph, so training is slower: {summarize_error(cause)}"
            )
            return None
        return graph
