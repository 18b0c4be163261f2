"""The progress file that a training writes and `Tracker.track_stage` streams to MLflow.

A stage therefore never imports or waits for MLflow, and trains the same under `dvc repro` or with the server down.
"""

import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from fire_core.fingerprint import compute_digest, exclude_from_fingerprint
from fire_core.models.spec import ARCHITECTURES
from fire_core.training.change_recipe import ChangeRecipe
from fire_core.training.recipe import Recipe
from pipelines.workspace import layout
from pipelines.workspace.files import read_json, write_json

_DIRECTORY = layout.STATE / "training"


def get_timestamp_ms() -> int:
    """Return the current time in MLflow's unit."""
    return int(time.time() * 1000)


@dataclass
class TrainingLog:
    """The latest execution of one training stage. A resumed training is a new execution."""

    model: str
    parameters: dict[str, Any]
    training_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    start_time: int = field(default_factory=get_timestamp_ms)
    epochs: list[tuple[int, dict[str, float]]] = field(default_factory=list)  # timestamp, and row of history.csv
    end_time: int | None = None  # both are None until the weights are written
    weights_digest: str | None = None

    @classmethod
    def read(cls, stage: str) -> TrainingLog | None:
        """Return the log of `stage`, or None if it has not executed in this workspace."""
        fields = read_json(_DIRECTORY / f"{stage}.json")
        return cls(**fields) if fields else None

    def write(self, stage: str) -> None:
        """Replace the log of `stage` atomically. Under torchrun, only rank 0 writes."""
        if os.environ.get("RANK", "0") == "0":
            write_json(_DIRECTORY / f"{stage}.json", asdict(self))


def resolve_parameters(recipe: Recipe | ChangeRecipe) -> dict[str, Any]:
    """Return the settings that affect training by `recipe`, with the architecture's defaults filled in.

    A setting that the model does not use, or whose value the trainer chooses, is omitted.
    """
    parameters = recipe.model_dump(mode="json")
    if isinstance(recipe, Recipe):
        architecture = ARCHITECTURES[recipe.architecture]
        parameters |= {part: None for other in ARCHITECTURES.values() for part in other.parts}
        parameters |= {part: recipe.uses(part) for part in (*architecture.parts, "soft_nms")}
        if not architecture.has_encoder:
            del parameters["backbone_rate"]
            if not (recipe.distil or recipe.starts_from_darknet):
                del parameters["backbone"], parameters["backbone_weights"]
        if recipe.uses("soft_nms"):
            del parameters["nms_iou"]
    return {key: value for key, value in parameters.items() if value not in (None, "auto")}


@exclude_from_fingerprint
@contextmanager
def record_training(
    stage: str, model: str, recipe: Recipe | ChangeRecipe, weights: Path
) -> Iterator[Callable[[dict[str, float]], None]]:
    """Yield the trainer's `on_epoch` callback. The body must write `weights`."""
    from fire_core.training.device import select_hardware  # imports torch, which the flow's process does not need

    hardware = select_hardware(recipe)
    effective = {"device": hardware.device.type, "precision": str(hardware.dtype).removeprefix("torch.")}
    log = TrainingLog(model, resolve_parameters(recipe) | effective)
    log.write(stage)

    def record_epoch(metrics: dict[str, float]) -> None:
        log.epochs.append((get_timestamp_ms(), metrics))
        log.write(stage)

    yield record_epoch
    if weights.exists():  # on other ranks, it may not yet
        log.end_time, log.weights_digest = get_timestamp_ms(), compute_digest(weights.read_bytes())
        log.write(stage)
