"""`lookout promote`, `lookout rollback`, `lookout prune`."""

import re
from typing import TYPE_CHECKING, Annotated

import typer

from pipelines.cli.options import AsJson, open_registry, parse_version
from pipelines.output import format_number, print_json, print_table
from pipelines.workspace.layout import DEFAULT_KEEP_COUNT
from pipelines.workspace.processes import reduce_garbage_collection

if TYPE_CHECKING:
    from pipelines.promotion.promote import Champion

Reason = Annotated[str, typer.Option(metavar="TEXT", help="Is recorded in the promotion log.")]


def promote(
    version: Annotated[str, typer.Argument(metavar="VERSION|RUN_ID", help="A version, or the id of an MLflow run.")],
    reason: Reason = "it was chosen by hand",
    as_json: AsJson = False,
) -> None:
    """Make a version, or a run's model, the champion, whatever the gate said. Works while a run is training."""
    reduce_garbage_collection()
    from pipelines.config.params import load_params
    from pipelines.promotion.manual import promote_manually, register_run_version

    number = None if re.fullmatch("[0-9a-f]{32}", version.lower()) else parse_version(version)
    with open_registry() as registry:
        number = number or register_run_version(registry, version.lower(), load_params())
        champion = promote_manually(registry, number, reason)
    _report_change(champion, "The override is logged. Only a model trained from now on can replace it.", as_json)


def rollback(reason: Reason = "its successor was rolled back", as_json: AsJson = False) -> None:
    """Restore the previous champion. Again, and it goes further back. Works during a run, and without MLflow."""
    reduce_garbage_collection()
    from pipelines.promotion.manual import roll_back
    from pipelines.workspace.disk import release_reserve_if_full, translate_disk_full_errors
    from pipelines.workspace.lifecycle import require_workspace

    require_workspace()
    release_reserve_if_full()
    with translate_disk_full_errors():
        champion = roll_back(reason)
    replaced = champion.record.replaced
    _report_change(champion, f"No run will promote v{replaced} again; `lookout promote {replaced}` would.", as_json)


def prune(
    keep: Annotated[int, typer.Option(min=0, metavar="N", help="Newest versions to keep.")] = DEFAULT_KEEP_COUNT,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    as_json: AsJson = False,
) -> None:
    """Free disk space. Every current and former champion can still be restored afterwards."""
    reduce_garbage_collection()
    from pipelines.config.params import load_params
    from pipelines.promotion import cleanup
    from pipelines.workspace.dvc_repo import prepare_repository
    from pipelines.workspace.lifecycle import lock_workspace

    with open_registry() as registry, lock_workspace():
        prepare_repository()
        freed = cleanup.prune_workspace(registry, load_params(), keep, dry_run=dry_run)
    if as_json:
        return print_json(freed)
    rows = [[kind, f"{size['count']:,}", format_number(size["bytes"] / 1e6, 1)] for kind, size in freed.items()]
    print_table(["", "count", "MB"], rows)
    total = sum(size["bytes"] for size in freed.values())
    print(f"{'Would free' if dry_run else 'Freed'} {format_number(total / 1e6, 1)} MB.")


def _report_change(champion: Champion, note: str, as_json: bool) -> None:
    """Print the change, then export the bento. If the export fails, the next run tries it again."""
    from pipelines.config.params import load_params
    from pipelines.promotion.promote import export_champion

    record = champion.record
    if as_json:
        versions = {"champion": record.version, "replaced": record.replaced, "predecessor": record.predecessor}
        print_json(versions | {"bento": champion.bento})
    else:
        replaced = f", in place of v{record.replaced}" if record.replaced else ""
        print(f"Champion: {record.name}{replaced}, in the bento {champion.bento}.\n{note}", flush=True)
    export_champion(champion, load_params().bento_export)
