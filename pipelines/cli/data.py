"""`lookout data`."""

import os
from pathlib import Path
from typing import Annotated, Literal

import typer

from fire_core.errors import LookoutError
from pipelines.cli import audit
from pipelines.cli.options import AsJson, Classes, Negatives, build_source_flags, parse_version
from pipelines.cli.source_options import (
    Backgrounds,
    ClassMap,
    FollowLinks,
    Footage,
    LabelFormat,
    MaxUnusable,
    parse_reader_options,
)
from pipelines.output import print_json, print_line
from pipelines.workspace import layout

app = typer.Typer(
    help="Add, check, audit, correct, compare, export and restore data.", no_args_is_help=True, rich_markup_mode=None
)
app.command("audit")(audit.audit_data)
app.command("correct")(audit.correct_data)


@app.command("add")
def add_sources(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...")],
    classes: Classes = None,
    negatives: Negatives = False,
    footage: Footage = False,
    mappings: ClassMap = None,
    label_format: LabelFormat = None,
    follow_links: FollowLinks = False,
    backgrounds: Backgrounds = False,
    max_unusable: MaxUnusable = None,
    accept_deletions: Annotated[
        bool,
        typer.Option("--accept-deletions", help="Delete from the copy what is missing at PATH, even a large part."),
    ] = False,
) -> None:
    """Add a directory or an archive. It is copied into the workspace, and every run picks up its changes."""
    from pipelines.config.transaction import ConfigChanges, configure_workspace
    from pipelines.workspace.dvc_repo import prepare_repository, version_inputs

    flags = build_source_flags(classes, negatives) | parse_reader_options(
        mappings, label_format, follow_links, backgrounds, max_unusable
    )
    flags |= {"footage": True} if footage else {}
    with configure_workspace(ConfigChanges(paths, flags, accept_deletions=accept_deletions)) as params:
        prepare_repository()
        version_inputs()
    print_line(f"Sources: {', '.join(params.sources)}.")
    print("Next: lookout run")


@app.command("check")
def check_sources(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...")],
    classes: Classes = None,
    negatives: Negatives = False,
    footage: Footage = False,
    mappings: ClassMap = None,
    label_format: LabelFormat = None,
    follow_links: FollowLinks = False,
    backgrounds: Backgrounds = False,
    max_unusable: MaxUnusable = None,
    as_json: AsJson = False,
) -> None:
    """Read sources and report what they hold. Changes nothing."""
    from fire_core.data.filenames import check_group_by
    from fire_core.data.source_summary import describe_counts, summarise_readings
    from pipelines.config.inputs import get_source_settings, read_source_directory

    flags = build_source_flags(classes, negatives) | parse_reader_options(
        mappings, label_format, follow_links, backgrounds, max_unusable
    )
    flags |= {"footage": True} if footage else {}
    all_contents = [read_source_directory(path, flags) for path in paths]
    for path, contents in zip(paths, all_contents, strict=True):
        _, settings = get_source_settings(path, flags)
        contents.problems += check_group_by(contents.image_names, settings.group_by)
    summary = summarise_readings(all_contents)
    if as_json:
        return print_json(summary)
    print(f"{describe_counts(summary)}.")
    for problem in summary["problems"]:
        print_line(f"  {problem['file']}: {problem['reason']}")


@app.command("diff")
def diff_data(
    old_version: Annotated[str | None, typer.Argument(metavar="[V1]", help="Default: before the last run.")] = None,
    new_version: Annotated[str | None, typer.Argument(metavar="[V2]", help="Default: the last run's data.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the images added, removed, relabelled and skipped in the last run, or between two versions' data."""
    from fire_core.data.inventory import Inventory, diff_inventories
    from pipelines.orchestration.data_changes import read_last_diff, read_version_inventory

    if old_version is None:
        diff = read_last_diff()
    else:
        old = read_version_inventory(parse_version(old_version))
        if new_version is not None:
            diff = diff_inventories(old, read_version_inventory(parse_version(new_version)))
        elif layout.MERGED.is_dir():
            diff = diff_inventories(old, Inventory.from_merged(layout.MERGED))
        else:
            raise LookoutError(f"{layout.MERGED} is missing; `lookout run` writes it")
    if as_json:
        return print_json(diff.model_dump(mode="json"))
    for source, changes in diff.sources.items():
        for kind in "added", "removed", "relabelled":
            for path in getattr(changes, kind):
                print_line(f"{kind:<10}  {source}/{path}")
        for problem in changes.skipped:
            print_line(f"skipped     {source}/{problem.file}: {problem.reason}")
    print_line(diff.describe() or "No image was added, removed, relabelled or skipped.")


@app.command("export")
def export_data(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty directory.")],
    format: Annotated[Literal["yolo", "coco"], typer.Option()] = "yolo",
) -> None:
    """Write the merged, split data set for other tools."""
    from fire_core.data.export import export_dataset
    from fire_core.logs import log_message
    from pipelines.config.origins import check_output_paths
    from pipelines.config.transaction import ConfigChanges, configure_workspace
    from pipelines.workspace.data_version import describe_splits
    from pipelines.workspace.dvc_repo import reproduce_splits

    audit.require_data()
    check_output_paths(directory)
    with configure_workspace(ConfigChanges()) as params:
        reproduce_splits()
        log_message(describe_splits())
        export_dataset(layout.SPLITS, directory, format)
    print_line(f"Wrote {'the demo scenes' if params.is_demo else 'the data set'} to {directory}.")


@app.command("restore")
def restore_data(
    version: Annotated[str, typer.Argument(metavar="[VERSION]")] = "champion",
    remote: Annotated[str | None, typer.Option(metavar="URL", help="The DVC remote, unless one is set here.")] = None,
    model_name: Annotated[str | None, typer.Option(metavar="NAME", help="The fleet's `model_name` setting.")] = None,
) -> None:
    """Restore a version's data, settings and models, in its workspace or in an empty directory."""
    from pipelines.promotion import restore
    from pipelines.tracking.registry import Registry
    from pipelines.tracking.runs import translate_mlflow_errors
    from pipelines.workspace.lifecycle import lock_workspace

    number = None if version == "champion" else parse_version(version)
    if not (os.environ.get("MLFLOW_TRACKING_URI") or layout.MLFLOW_DATABASE.exists()):
        raise LookoutError("run this in the version's workspace, or set MLFLOW_TRACKING_URI to the server that has it")
    with lock_workspace(), translate_mlflow_errors():
        number, backup_directory = restore.restore_workspace(Registry(model_name), number, remote)
    print(f"Restored the data, settings and models of version {number}.")
    if backup_directory:
        print(f"The previous settings are in {backup_directory}. The champion is unchanged.")
        print("The sources no longer follow their original directories; `lookout data add PATH` resumes that.")
    print(f"Next: lookout evaluate test --model {number}")
