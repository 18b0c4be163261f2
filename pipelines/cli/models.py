"""`lookout models`, `lookout sweep` and `lookout ablate`."""

import shlex
from itertools import groupby
from typing import Annotated, Any

import typer

from pipelines.cli.options import AsJson
from pipelines.output import format_number, print_json, print_table


def list_architectures(as_json: AsJson = False) -> None:
    """List the architectures, with their size at 640 px."""
    from fire_core.models.network import describe_architectures

    architectures = describe_architectures()
    if as_json:
        return print_json(architectures)
    print_table(["architecture", "parameters", "GFLOPs"], [[row["name"], *_format_size(row)] for row in architectures])


def run_sweep(
    grid: Annotated[
        list[str], typer.Option(metavar="KEY=A,B", help="A recipe key and its values. Repeat it for more.")
    ],
    more_keys: Annotated[list[str] | None, typer.Argument(metavar="[KEY=A,B]...", hidden=True)] = None,
    as_json: AsJson = False,
) -> None:
    """Train every combination of some settings, and rank them on val. Changes no setting and registers nothing."""
    from pipelines.config.grid import expand_grid, format_value
    from pipelines.config.params import apply_preset, load_params
    from pipelines.config.transaction import ConfigChanges, configure_workspace

    grid = [*grid, *(more_keys or ())]
    expand_grid(apply_preset(load_params(), None), grid)  # so that a mistake fails quickly, and creates no workspace

    from pipelines.orchestration import sweep
    from pipelines.tracking.runs import translate_mlflow_errors

    changes = ConfigChanges(needs_models=True, add_recordings=False)
    with configure_workspace(changes) as params, translate_mlflow_errors():
        results = sweep.run_sweep(params, expand_grid(params, grid))
    rows: list[dict[str, Any]] = [
        {
            "model": result.trial.model,
            "params": result.trial.values,
            "val_map50": result.metrics.get("val_map50"),
            "run_id": result.run_id,
            "error": result.error,
        }
        for result in results
    ]
    if as_json:
        return print_json(rows)
    print_table(
        ["trial (demo)" if params.is_demo else "trial", "val mAP50", "MLflow run"],
        [[r.trial.name, format_number(r.metrics.get("val_map50")), r.run_id or "failed"] for r in results],
    )
    best = results[0].trial
    prefix = f"models.{best.model}." if len(params.models) > 1 else ""
    assignments = [f"{'' if '.' in key else prefix}{key}={format_value(value)}" for key, value in best.values.items()]
    print(f"\nTo adopt the best: lookout run {' '.join(f'--set {shlex.quote(text)}' for text in assignments)}")


def run_ablation(
    seeds: Annotated[int, typer.Option(min=1, metavar="N", help="Trainings of each row.")] = 3,
    paper: Annotated[str | None, typer.Option(metavar="NAME", help="mtl-fsfdet or sps-yolov5. Default: both.")] = None,
    as_json: AsJson = False,
) -> None:
    """Rebuild the papers' ablation tables on the workspace's split. Registers nothing."""
    from pipelines.config.grid import expand_ablation
    from pipelines.config.transaction import ConfigChanges, configure_workspace
    from pipelines.orchestration import sweep
    from pipelines.tracking.runs import translate_mlflow_errors

    changes = ConfigChanges(needs_models=True, add_recordings=False)
    with configure_workspace(changes) as params, translate_mlflow_errors():
        summaries = sweep.run_ablation(params, expand_ablation(params, paper, seeds))
    if as_json:
        return print_json(summaries)
    for name, rows in groupby(summaries, lambda row: row["paper"]):
        spread = f"mean ± standard deviation over {seeds} seeds" if seeds > 1 else "one seed"
        print(f"\n{name}{' (demo)' if params.is_demo else ''}: test split, {spread}")
        print_table(
            ["row", *sweep.SCORES, "parameters", "GFLOPs"],
            [
                [row["row"], *(_format_score(row.get(score)) for score in sweep.SCORES), *_format_size(row)]
                for row in rows
            ],
        )


def _format_size(row: dict[str, Any]) -> list[str]:
    return [format_number(row["parameters"], 0), format_number(row["gflops"], 1)]


def _format_score(score: dict[str, float | None] | None) -> str:
    if score is None:
        return format_number(None)
    return format_number(score["mean"]) + ("" if score["stdev"] is None else f" ± {format_number(score['stdev'])}")
