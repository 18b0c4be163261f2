"""The `lookout` command and its subcommands."""

import sys
from importlib.metadata import distributions

import typer

from fire_core.errors import LookoutError
from pipelines.cli import (
    champion,
    compare,
    console,
    data,
    detect,
    doctor,
    drift,
    evaluate,
    events,
    models,
    run,
    schedule,
    serve,
    ui,
    watch,
)
from pipelines.output import print_error
from pipelines.workspace.processes import apply_environment

app = typer.Typer(
    help="Keeps a forest smoke and fire detector current. The current directory is the workspace.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.add_typer(data.app, name="data")
app.command("run")(run.run_workspace)
app.command("schedule")(schedule.schedule_runs)
app.command("compare")(compare.compare)
app.command("promote")(champion.promote)
app.command("rollback")(champion.rollback)
app.command("prune")(champion.prune)
app.command("evaluate")(evaluate.evaluate)
app.command("detect")(detect.detect_files)
app.command("enhance")(detect.enhance_files)
app.command("serve")(serve.serve)
app.command("watch")(watch.watch_sources)
app.add_typer(events.app, name="events")
app.command("console")(console.serve_console)
app.command("drift")(drift.show_drift)
app.command("ui")(ui.serve_ui)
app.command("models")(models.list_architectures)
app.command("sweep")(models.run_sweep)
app.command("ablate")(models.run_ablation)
app.command("init")(run.init_clone)
app.command("doctor")(doctor.check_machine)


def main() -> None:
    """Run the command line. A user error prints one line and exits with status 1."""
    try:
        apply_environment()
        app(prog_name="lookout")
    except (LookoutError, OSError) as error:
        print_error(error)
        sys.exit(1)
    except ModuleNotFoundError as error:
        if not any(distributions(name="fire-lookout-tower")):
            raise
        hint = "it runs watch, detect, events and console; install fire-lookout in another environment for the rest"
        print_error(LookoutError(f"this needs {error.name}, which the tower install leaves out: {hint}"))
        sys.exit(1)
