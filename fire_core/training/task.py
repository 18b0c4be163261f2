"""The interface between the training loop and what it trains."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from torch import Tensor, nn


class Task(ABC):
    """A network with its loader, loss and validation. The trainer builds it again after an out-of-memory error."""

    description: str  # for the log, such as "scout at 640 px: 2,484 images"
    network: nn.Module  # its exponential moving average (EMA) is the result of training
    module: nn.Module  # everything that a step runs and updates; contains `network`
    steps_per_epoch: int
    output_weights: list[Tensor]  # the output layers' weights, which Muon does not update
    compiles_module = False  # whether the step passes `module` to torch.compile
    is_compiled = False  # whether any part of the step is compiled
    is_streaming = False  # whether inputs are read from the host for each step

    def get_learning_rate_scale(self, parameter_name: str) -> float:
        """Return the fraction of the recipe's learning rate for a parameter of `module`."""
        return 1.0

    @abstractmethod
    def start_epoch(self, epoch: int, ema_model: nn.Module) -> Hashable:
        """Prepare `epoch`, and return a key that changes whenever the step's tensor shapes do."""

    @abstractmethod
    def iterate_inputs(self, epoch: int) -> Iterator[tuple[Tensor, ...]]:
        """Yield the device tensors of each step. They must not depend on earlier epochs, which a resume skips."""

    @abstractmethod
    def compute_losses(self, forward: Callable[..., Any], *inputs: Tensor) -> dict[str, Tensor]:
        """Return the weighted loss terms by name, with no host synchronization. `forward` calls `module`."""

    def validate(self, ema_model: nn.Module) -> dict[str, float]:
        """Return validation metrics for the history."""
        return {}
