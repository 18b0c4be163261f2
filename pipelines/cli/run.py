"""`lookout run` and `lookout init`."""

import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fire_core.errors import LookoutError
from pipelines.cli.options import AsJson, Classes, Negatives, build_source_flags
from pipelines.cli.source_options import ClassMap, FollowLinks, LabelFormat, parse_reader_options
from pipelines.output import print_json
from pipelines.workspace.processes import reduce_garbage_collection

if TYPE_CHECKING:
    from pipelines.orchestration.outcome import Outcome


def run_workspace(
    paths: Annotated[list[Path] | None, typer.Argument(metavar="[PATH]...", help="Sources to add first.")] = None,
    preset: Annotated[str | None, typer.Option(metavar="quick|standard|paper", help="Replaces the models.")] = None,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Changes params.yaml. Repeat it for more.")
    ] = None,
    classes: Classes = None,
    negatives: Negatives = False,
    mappings: ClassMap = None,
    label_format: LabelFormat = None,
    follow_links: FollowLinks = False,
    as_json: AsJson = False,
) -> None:
    """Run the whole pipeline, from the sources to a champion. Only stale stages are repeated."""
    reduce_garbage_collection()
    from pipelines.config.transaction import ConfigChanges, configure_workspace
    from pipelines.orchestration.runner import push_and_prune, run_pipeline

    flags = build_source_flags(classes, negatives) | parse_reader_options(mappings, label_format, follow_links)
    if flags and not paths:
        raise LookoutError("--classes, --negatives, --map, --format and --follow-links need the PATH of a source")
    changes = ConfigChanges(paths or (), flags, preset, assignments or (), needs_models=True)
    with configure_workspace(changes) as params:
        outcome = run_pipeline(params)
        if as_json:
            print_json(outcome.to_json())
        else:
            from pipelines.orchestration.outcome import print_outcome  # not earlier, since it imports MLflow

            print_outcome(outcome)
            _print_next_steps(outcome)
        push_and_prune(outcome)


def init_clone() -> None:
    """Prepare a git clone of a workspace for `dvc repro`, which calls this itself."""
    from pipelines.workspace.lifecycle import has_lookout_dvc_yaml, write_local_files

    if not has_lookout_dvc_yaml():
        raise LookoutError(f"{Path.cwd()}: this is not a clone of a workspace; `lookout run` creates a new workspace")
    write_local_files()


def _print_next_steps(outcome: Outcome) -> None:
    print("\nNext:")
    steps, program = _suggest_next_steps(outcome), _get_program_path()
    for command, purpose in steps.items():
        print(f"  {program} {command.ljust(max(map(len, steps)))}  {purpose}")


def _suggest_next_steps(outcome: Outcome) -> dict[str, str]:
    steps: dict[str, str] = {}
    if outcome.champion and outcome.champion.bundle.info.detector:
        steps |= {"detect PHOTO --save DIR": "draw the champion's boxes", "serve": "serve POST /detect"}
    if outcome.champion:
        steps |= {"watch SOURCE": "alert on a camera or a recording", "console": "review the alerts"}
    if outcome.candidate.info.demo:
        steps["run PATH"] = "train on your own data"
    elif outcome.decision and not outcome.promoted:
        steps["data add PATH"] = "add more data"
        if outcome.decision.was_scored:
            steps["run --set epochs=N"] = "train for longer"
        steps[f"promote {outcome.candidate.info.version}"] = "override the gate"
    else:
        steps['schedule --cron "0 2 * * *"'] = "retrain every night"
    if outcome.promoted and outcome.champion and outcome.champion.record.predecessor:
        steps["rollback"] = f"go back to v{outcome.champion.record.predecessor}"
    return steps | {"compare": "see the models side by side", "ui": "see curves and images"}


def _get_program_path() -> str:
    """Return the program as the user must type it. After `make run`, the virtual environment is not on PATH."""
    script = Path(sys.argv[0]).absolute()
    if shutil.which("lookout") or script.name != "lookout":
        return "lookout"
    return str(script.relative_to(Path.cwd()) if script.is_relative_to(Path.cwd()) else script)
