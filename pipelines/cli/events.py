"""`lookout events` and `lookout events review`."""

import re
import sys
import time
from contextlib import closing, suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from fire_core.errors import LookoutError
from fire_core.logs import log_message
from pipelines.cli.options import AsJson
from pipelines.output import format_number, print_json, print_line, print_table

if TYPE_CHECKING:
    from fire_core.events.schema import StoredEvent

app = typer.Typer(help="List, export and review the events that watch has stored.", rich_markup_mode=None)

Config = Annotated[Path | None, typer.Option(metavar="FILE", help="Instead of cameras.yaml.")]
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_WHEN_HELP = "an age such as 30m, 12h or 7d, today, yesterday, an ISO date or time, or Unix time"


@app.callback(invoke_without_command=True)
def list_events(
    context: typer.Context,
    camera: Annotated[str | None, typer.Option(metavar="NAME", help="Only this camera's.")] = None,
    since: Annotated[str | None, typer.Option(metavar="WHEN", help=f"Those that lasted until: {_WHEN_HELP}.")] = None,
    verdict: Annotated[
        Literal["fire", "false", "expected", "none"] | None, typer.Option(help="Only those with this verdict.")
    ] = None,
    config: Config = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    as_geojson: Annotated[bool, typer.Option("--geojson", help="Print GeoJSON.")] = False,
    as_json: AsJson = False,
) -> None:
    """List the stored events, oldest first."""
    context.obj = config
    if context.invoked_subcommand:
        return
    from fire_core.events.export import format_csv, format_geojson
    from fire_core.logs import escape_text
    from pipelines.config.event_store import open_event_store

    if as_csv + as_geojson + as_json > 1:
        raise LookoutError("give only one of --csv, --geojson and --json")
    since_time = None if since is None else parse_since(since)
    with closing(open_event_store(config)) as store:
        name = camera and escape_text(camera)
        events = store.list_events(name, verdict=verdict, ended_since=since_time)[::-1] if store.exists else []
        if name and not events and store.exists and name not in (names := [c.name for c in store.list_cameras()]):
            log_message(f"No camera is named {name}. The store has: {', '.join(names) or 'none'}.")
    if as_json:
        print_json([event.to_json() for event in events])
    elif as_csv or as_geojson:
        sys.stdout.buffer.write((format_csv(events) if as_csv else format_geojson(events) + "\n").encode())
    elif events:
        header = "id", "camera", "start", "duration", "label", "score", "bearing", "position", "verdict"
        print_table(header, map(_format_row, events))
    else:
        log_message("No events. `lookout watch` stores one for each alert.")


@app.command("review")
def review_event(
    context: typer.Context,
    event_id: Annotated[str, typer.Argument(metavar="ID")],
    verdict: Annotated[
        Literal["fire", "false", "expected"] | None,
        typer.Option(help="`expected` is real smoke that needs no response, such as a chimney's."),
    ] = None,
    note: Annotated[str, typer.Option(metavar="TEXT", help="Is stored with the verdict.")] = "",
    undo: Annotated[bool, typer.Option("--undo", help="Restore the verdict before the latest.")] = False,
    config: Config = None,
    as_json: AsJson = False,
) -> None:
    """Give an event a verdict, which the next run trains on."""
    from pipelines.config.event_store import open_event_store

    if undo == (verdict is not None):
        raise LookoutError("give either --verdict fire|false|expected or --undo")
    with closing(open_event_store(config or context.obj)) as store:
        if not store.exists:
            raise LookoutError(f"{event_id}: no such event; `lookout watch` has stored none in this directory")
        event = store.review_event(event_id, verdict, note) if verdict else store.undo_review(event_id)
    if as_json:
        print_json(event.to_json())
    else:
        print_line(f"{event.id}, {event.camera} at {_format_time(event.start)}: {event.verdict or 'no verdict'}")


def parse_since(text: str) -> float:
    """Return the Unix time that `text` names. A date or time without an offset is local."""
    word = text.strip().lower()
    if match := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([smhdw])", word):
        return time.time() - float(match[1]) * _UNIT_SECONDS[match[2]]
    if word in ("today", "yesterday"):
        midnight = datetime.now().replace(hour=0, minute=0, second=0, microsecond=0)
        return (midnight - timedelta(days=word == "yesterday")).timestamp()
    if re.fullmatch(r"0|\d{9,10}(\.\d+)?", word):
        return float(word)
    with suppress(ValueError, OverflowError):
        return datetime.fromisoformat(word.upper()).timestamp()
    raise LookoutError(f"--since: {text!r} is not {_WHEN_HELP}")


def _format_time(unix_time: float) -> str:
    return datetime.fromtimestamp(unix_time).isoformat(" ", "seconds")


def _format_row(event: StoredEvent) -> list[str]:
    return [
        event.id,
        event.camera if event.view is None else f"{event.camera} ({event.view})",
        _format_time(event.start),
        f"{timedelta(seconds=round(event.end - event.start))}{'+' * event.is_ongoing}",
        event.label,
        format_number(event.score, 2),
        format_number(event.bearing, 1),
        "-" if event.latitude is None else f"{event.latitude:.4f}, {event.longitude:.4f}",
        event.verdict or ("-" if event.is_open else "acknowledged"),
    ]
