"""`lookout drift`."""

from datetime import datetime

from fire_core.logs import log_message
from pipelines.cli.options import AsJson
from pipelines.output import format_number, print_json, print_line, print_table

_COLUMN_DECIMALS = {"brightness": 0, "contrast": 0, "sharpness": 1, "top_score": 2, "detection_fraction": 2}


def show_drift(as_json: AsJson = False) -> None:
    """List the cameras, and whether their recent frames differ from their own history or from the training data."""
    from pipelines.workspace.drift import assess_cameras
    from pipelines.workspace.lifecycle import check_format

    check_format()
    rows = [
        {
            "camera": drift.camera,
            "drifted": drift.is_drifting,
            "status": "drifted" if drift.is_drifting else "ok" if drift.has_baseline else "no baseline",
            "reasons": drift.reasons,
            "last_frame": datetime.fromtimestamp(drift.last_frame_time).astimezone().isoformat(timespec="seconds"),
            "recent": drift.recent,
            "baseline": drift.baseline,
        }
        for drift in sorted(assess_cameras(), key=lambda drift: not drift.is_drifting)
    ]
    if not rows:
        log_message("No camera has been recorded here. Run `lookout watch`, or send `camera` to `lookout serve`.")
    if as_json:
        return print_json(rows)
    if rows:
        _print_rows(rows)


def _print_rows(rows: list[dict]) -> None:
    def format_cell(row: dict, name: str) -> str:
        recent, baseline = (format_number(row[key].get(name), _COLUMN_DECIMALS[name]) for key in ("recent", "baseline"))
        return f"{recent} ({baseline})"

    print_table(
        ["camera", "status", "last frame", *(name.replace("_", " ") for name in _COLUMN_DECIMALS)],
        [
            [
                row["camera"],
                row["status"],
                row["last_frame"][:16],
                *(format_cell(row, name) for name in _COLUMN_DECIMALS),
            ]
            for row in rows
        ],
    )
    print_line("In brackets: the baseline, from the camera's earlier days.")
    for row in rows:
        for reason in row["reasons"].values():
            print_line(f"{row['camera']}: {reason}")
