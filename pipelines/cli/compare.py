"""`lookout compare`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fire_core.errors import LookoutError
from pipelines.cli.evaluate import format_with_interval
from pipelines.cli.options import AsJson, parse_version
from pipelines.output import format_number, print_json, print_line, print_table
from pipelines.workspace import layout
from pipelines.workspace.processes import reduce_garbage_collection

if TYPE_CHECKING:
    from pipelines.promotion.leaderboard import FootageScores, LeaderboardRow
    from pipelines.promotion.log import PromotionLog

DEFAULT_PLOT = layout.STATE / "compare.png"
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_COLUMNS = {
    "mAP50-95": "map50_95",
    "smoke recall": "smoke_recall",
    "fire recall": "fire_recall",
    "false alarms": "false_alarm_rate",
    "at 90% recall": "false_alarms_at_90_recall",
}


def compare(
    versions: Annotated[
        list[str] | None, typer.Argument(metavar="[VERSION]...", help="Only these, each with the gate's decision.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help=f"For accuracy against latency. Default: {DEFAULT_PLOT}.")
    ] = None,
    recorded: Annotated[
        bool, typer.Option("--recorded", help="Show the scores from training, each on the test set of its day.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Score the registered models on one common test set. Works while a run is training."""
    reduce_garbage_collection()
    from fire_core.logs import log_message
    from pipelines.config.origins import check_output_paths

    requested = set(map(parse_version, versions or ()))
    if plot:
        if plot.suffix.lower() not in _PLOT_SUFFIXES or plot.is_dir():
            raise LookoutError(f"{plot}: give a file whose name ends in one of {', '.join(_PLOT_SUFFIXES)}")
        check_output_paths(plot)
    displayed, footage, log = _read_rows(requested, rescore=not recorded)
    rows = [row for row in displayed if row.version]
    image_rows = [row for row in displayed if row.scores["map50"] is not None or row.version not in footage]

    if as_json:
        print_json(
            [row.to_json() | {"footage": footage.get(row.version), "history": _list_history(log, row)} for row in rows]
        )
    elif not rows:
        print("No model is registered yet; `lookout run` trains one.")
    else:
        _print_rows(image_rows)
        _print_footage(rows, footage)
        _print_history(log, requested)
        for row in rows if requested else ():
            _print_decision(row)
    if rows and (plot or (image_rows and not as_json)):
        from pipelines.promotion.leaderboard import group_by_test_set
        from pipelines.promotion.leaderboard_plot import write_plot

        write_plot(group_by_test_set(displayed), plot or DEFAULT_PLOT)
        log_message("")
        log_message(f"Accuracy against latency is plotted in {plot or DEFAULT_PLOT}.")
        if not requested:
            log_message("`lookout compare VERSION` shows why the gate decided as it did.")


def _read_rows(requested: set[int], *, rescore: bool) -> tuple[list[LeaderboardRow], FootageScores, PromotionLog]:
    from pipelines.promotion.log import PromotionLog
    from pipelines.tracking.client import check_tracking_server
    from pipelines.workspace.lifecycle import require_workspace

    if not check_tracking_server():
        require_workspace()
        if not (requested or layout.MLFLOW_DATABASE.exists()):
            return [], {}, PromotionLog()

    from pipelines.promotion.leaderboard import compare_on_footage, compare_versions
    from pipelines.promotion.mirror import read_log
    from pipelines.tracking.registry import Registry
    from pipelines.tracking.runs import translate_mlflow_errors

    with translate_mlflow_errors():
        registry = Registry()
        log = read_log(registry)
        rows = compare_versions(registry, log, requested, rescore=rescore)
        return rows, compare_on_footage(registry, log, rows, requested) if rescore else {}, log


def _print_rows(rows: list[LeaderboardRow]) -> None:
    from pipelines.promotion.leaderboard import describe_test_set, group_by_test_set

    if not (groups := group_by_test_set(rows)):
        return
    for group in groups:
        print(describe_test_set(group))
        delta = f"against {group[0].reference}" if group[0].reference else "gain"
        print_table(["model", "date", "mAP50", delta, *_COLUMNS, "latency, ms", "status"], map(_format_row, group))
        print()
    print("In brackets: 95% intervals, paired by scene for a difference.")
    if not all(row.reference for row in rows):
        print("Gain: in mAP50, over the champion of the day, on the same images.")
    if len(groups) > 1:
        print("Scores from different test sets cannot be compared; `lookout compare VERSION...` scores any on one set.")
    for row in rows:
        if not row.version:
            print_line(f"`lookout promote {row.run_id}` makes {row.name} the champion.")


def _format_row(row: LeaderboardRow) -> list[str]:
    map50, low, high = (row.scores[key] for key in ("map50", "map50_low", "map50_high"))
    delta, delta_low, delta_high = (row.scores[key] for key in ("map50_delta", "map50_delta_low", "map50_delta_high"))
    delta = delta if row.reference else row.gain
    delta_text = "-" if delta is None or row.reference == row.name else f"{delta:+.3f}"
    if delta_text != "-" and delta_low is not None:
        delta_text += f" [{delta_low:+.3f}, {delta_high:+.3f}]"
    return [
        row.name,
        row.date[:10],
        format_with_interval(map50, None if low is None or high is None else (low, high)),
        delta_text,
        *(format_number(row.scores[key]) for key in _COLUMNS.values()),
        format_number(row.latency_ms, 1),
        row.status,
    ]


def _print_footage(rows: list[LeaderboardRow], footage: FootageScores) -> None:
    if not footage:
        return
    totals = next(iter(footage.values()))
    print(f"\nCommon test footage, {totals['fires']:,} fires and {totals['camera_days']:.2f} camera-days without fire")
    deadlines = [f"within {int(seconds) // 60} min" for seconds in totals["detected_within"]]
    print_table(
        ["model", "date", *deadlines, "false alerts", "per camera-day", "status"],
        [
            [
                row.name,
                row.date[:10],
                *map(str, (*scores["detected_within"].values(), scores["false_alerts"])),
                format_number(scores["false_alerts_per_camera_day"], 1),
                row.status,
            ]
            for row in reversed(rows)
            if (scores := footage.get(row.version))
        ],
    )
    print("Each version alerts at its own thresholds, with all of its components, as in `lookout watch`.")


def _list_history(log: PromotionLog, row: LeaderboardRow) -> list[dict[str, str]]:
    records = [record for record in log.records if record.version == row.version]
    return [record.model_dump(include={"time", "how", "reason"}) for record in records]


def _print_history(log: PromotionLog, versions: set[int]) -> None:
    if records := [record for record in log.records if record.version in versions or not versions]:
        print("\nPromotion history")
    for record in reversed(records):
        print_line(f"{record.short_time}  {record.name} ({record.how}): {record.reason}")
    if blocked := sorted({f"v{block.version} ({block.cause})" for block in log.blocks if block.version}):
        print(f"Blocked: {', '.join(blocked)}.")


def _print_decision(row: LeaderboardRow) -> None:
    if row.gate is None:
        return print(f"\nThe gate has not judged v{row.version}.")
    verb = "passed" if row.gate.promote else "refused"
    print()
    print_line(f"The gate {verb} v{row.version} because {row.gate.reason}.")
    if row.gate.figures:
        print()
        print_table(*row.gate.format_table())
