"""Expand `lookout sweep --grid` and `lookout ablate` into the trials to train."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fire_core.errors import LookoutError
from fire_core.training.presets import build_ablation_rows
from fire_core.training.recipe import Recipe
from pipelines.config.params import Params, apply_assignments

MAX_COMBINATIONS = 1000


@dataclass(frozen=True)
class Trial:
    """One training."""

    model: str
    recipe: Recipe
    values: dict[str, Any]  # what distinguishes it from the other trials of `model`

    @property
    def name(self) -> str:
        return f"{self.model}: {', '.join(f'{key}={format_value(value)}' for key, value in self.values.items())}"


def format_value(value: Any) -> str:
    """Return `value` as `--set` accepts it."""
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def expand_grid(params: Params, grid: Sequence[str]) -> list[Trial]:
    """Return a trial for each model and each combination of the `KEY=A,B` strings in `grid`.

    If any key is `models.NAME.KEY`, only the models so named are trained, each with its own and the bare keys.
    """
    axes = _parse_axes(params, grid)
    named_models = {key.split(".")[1] for key in axes if "." in key}
    trials = []
    for model in (model for model in params.models if model in named_models or not named_models):
        keys = [key for key in axes if key.startswith(f"models.{model}.") or "." not in key]
        fields = [key.rpartition(".")[2] for key in keys]
        if len(set(fields)) < len(fields):
            raise LookoutError(f"--grid: a key of {model} is given both with and without `models.{model}.`")
        if (count := math.prod(len(axes[key]) for key in keys)) > MAX_COMBINATIONS:
            raise LookoutError(f"--grid: {count:,} combinations exceed the limit of {MAX_COMBINATIONS:,}")
        for texts in itertools.product(*(axes[key] for key in keys)):
            assignments = [f"models.{model}.{field}={text}" for field, text in zip(fields, texts, strict=True)]
            recipe = apply_assignments(params, assignments, "--grid").models[model]
            values = {key: getattr(recipe, field) for key, field in zip(keys, fields, strict=True)}
            if (trial := Trial(model, params.resolve_recipe(recipe), values)) not in trials:
                trials.append(trial)
    return trials


def expand_ablation(params: Params, paper: str | None, seed_count: int) -> list[Trial]:
    """Return `seed_count` trials for each row of the ablation table of `paper`, or of both papers if it is None."""
    tables = build_ablation_rows({name: params.resolve_recipe(recipe) for name, recipe in params.models.items()})
    if not tables:
        raise LookoutError("models: neither paper's model is among them, so there is nothing to ablate")
    if paper is not None and paper not in tables:
        raise LookoutError(f"--paper {paper}: choose one of {', '.join(tables)}")
    return [
        Trial(name, recipe.model_copy(update={"seed": seed}), {"row": label, "seed": seed})
        for name, rows in tables.items()
        if paper in (None, name)
        for label, recipe in rows
        for seed in range(recipe.seed, recipe.seed + seed_count)
    ]


def _parse_axes(params: Params, grid: Sequence[str]) -> dict[str, list[str]]:
    """Return the unparsed values of each key."""
    if not params.models:
        raise LookoutError("models: there is no detector to sweep; add one with `lookout run --set`")
    axes = {}
    for axis in grid:
        key, _, values = axis.partition("=")
        texts = [text.strip() for text in values.split(",")]
        if not (key and all(texts)):
            raise LookoutError(f"--grid {axis}: expected KEY=A,B")
        prefix, _, field = key.rpartition(".")
        if field not in Recipe.model_fields or (prefix and not prefix.startswith("models.")):
            raise LookoutError(f"--grid {key}: not a key of a detector's recipe, such as epochs or models.NAME.epochs")
        if prefix and prefix.removeprefix("models.") not in params.models:
            raise LookoutError(f"--grid {key}: no such model; choose one of {', '.join(params.models)}")
        if key in axes:
            raise LookoutError(f"--grid {key}: given twice; list all its values at once")
        axes[key] = texts
    return axes
