"""`lookout watch`."""

import signal
import threading
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated, Any

import typer

from fire_core.errors import LookoutError
from pipelines.cli.options import MODEL_OR_URL_HELP, AsJson, Tiled, fetch_if_pruned
from pipelines.workspace import layout
from pipelines.workspace.files import is_within

OUTBOX = layout.STATE / "outbox"
CAMERA_STATES = layout.STATE / "camera-states"
VIEW_HISTORIES = layout.STATE / "view-histories"
OPEN_EVENTS = layout.STATE / "open-events"
EVENT_SPOOL = layout.STATE / "event-spool"
REMINDERS = layout.STATE / "reminders"

_SOURCES_HELP = (
    "RTSP or HTTP addresses, videos, directories of timed frames, or names from cameras.yaml. Default: all listed."
)


def watch_sources(
    sources: Annotated[list[str] | None, typer.Argument(metavar="SOURCE...", help=_SOURCES_HELP)] = None,
    model: Annotated[str, typer.Option(metavar="M", callback=fetch_if_pruned, help=MODEL_OR_URL_HELP)] = "champion",
    tiled: Tiled = False,
    webhook: Annotated[str | None, typer.Option(metavar="URL", help="Post alerts here, with a snapshot.")] = None,
    save: Annotated[Path | None, typer.Option(metavar="DIR", help="Write each alert's snapshot.")] = None,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="X1,Y1,X2,Y2", help="A zone to ignore in every source. Repeatable.")
    ] = None,
    interval: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Between sampled frames. Default: 1.")
    ] = None,
    record: Annotated[bool, typer.Option("--record", help="Keep footage without fire, for the next run.")] = False,
    record_limit: Annotated[float, typer.Option(metavar="GB", min=0.001, help="Of the recorded footage.")] = 2,
    metrics_port: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=65535, help="Serve Prometheus metrics on loopback.")
    ] = None,
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="Instead of cameras.yaml.")] = None,
    as_json: AsJson = False,
) -> None:
    """Watch cameras, and alert once for each event that several frames agree on."""
    from fire_core.events.store import EventStore
    from fire_core.events.writer import EventWriter
    from fire_core.logs import log_message
    from fire_core.watching.health import StateStore
    from fire_core.watching.model import ModelReloader
    from fire_core.watching.notifier import Notifier, send_heartbeats
    from fire_core.watching.outbox import Outbox
    from fire_core.watching.recorder import FootageArchive
    from fire_core.watching.watcher import WatchStorage, watch_cameras
    from fire_core.webhook import check_webhook_url
    from pipelines.cli.watch_output import WatchOutput, make_stderr_nonblocking
    from pipelines.config.cameras import CameraFile
    from pipelines.serving.model_sync import follow_model
    from pipelines.workspace.drift import open_drift_monitor

    flags: dict[str, Any] = {"ignore": [_parse_zone(text) for text in ignore or ()]}
    if interval is not None:
        flags["interval"] = interval
    settings = CameraFile.load(config)
    cameras = settings.select_cameras(sources or (), flags)
    if webhook := webhook or settings.get_webhook_url():
        check_webhook_url(webhook)
    notifications, store = settings.resolve_notifications(), EventStore(settings.get_store_location())
    is_live = any(camera.is_live for camera in cameras)
    if save:
        _create_snapshot_directory(save, settings.get_input_paths(sources or ()))
    if record and not is_live:
        raise LookoutError("--record: it needs a live camera; add existing footage with `lookout data add --footage`")
    if record:
        _check_not_watched(layout.RECORDED_FOOTAGE, settings.get_input_paths(sources or ()))
    archive = FootageArchive(layout.RECORDED_FOOTAGE, record_limit * 10**9) if record else None
    drift_monitor = open_drift_monitor()
    if metrics_port:
        from pipelines.serving.camera_metrics import start_metrics_server

        start_metrics_server(drift_monitor, metrics_port)

    stop = threading.Event()
    with ExitStack() as stack:
        stack.enter_context(make_stderr_nonblocking())
        reloader = ModelReloader(stack.enter_context(follow_model(model, is_live)), tiled)
        log_message(f"Model: {reloader.get_model().info.name}")
        if archive:
            log_message(
                f"Recording in {archive.directory}; a camera's first segment needs 40 minutes without an event."
            )
        stack.callback(store.close)
        writer = None
        is_in_source = any(is_within(Path(), path) for path in settings.get_input_paths(sources or ()))
        if is_in_source and not (is_live or layout.STATE.exists()):
            log_message("Events are not stored, because the current directory is in a source, which is only read.")
        else:
            writer = stack.enter_context(closing(EventWriter(store, EVENT_SPOOL, settings.store)))
        storage = WatchStorage(StateStore(CAMERA_STATES), VIEW_HISTORIES, archive, drift_monitor, writer, OPEN_EVENTS)
        notifier = None
        if notifications.notify:
            notifier = stack.enter_context(closing(Notifier(notifications, store, OUTBOX, REMINDERS)))
            if is_live:
                notifier.start_reminders()
        if notifications.heartbeat and is_live:
            stack.enter_context(
                send_heartbeats(notifications.heartbeat.get_secret_value(), notifications.heartbeat_interval)
            )
        outbox = stack.enter_context(closing(Outbox(OUTBOX, webhook))) if webhook else None
        output = stack.enter_context(closing(WatchOutput(outbox, notifier, save, as_json)))
        interrupted = threading.Event()  # `stop` is also set when the recordings end

        def handle_signal(*_: object) -> None:
            stop.set()
            interrupted.set()

        for number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, number, signal.signal(number, handle_signal))
        is_success = watch_cameras(cameras, reloader, output, stop, storage)
        if not interrupted.is_set():  # for recordings, stdout is the result
            is_success &= output.wait_for_stdout(interrupted)
    if not is_success:
        raise typer.Exit(1)


def _parse_zone(text: str) -> list[float]:
    try:
        left, top, right, bottom = map(float, text.strip("[]").split(","))
    except ValueError:
        raise LookoutError("--ignore: give four numbers, X1,Y1,X2,Y2") from None
    return [left, top, right, bottom]


def _check_not_watched(directory: Path, input_paths: Sequence[Path]) -> None:
    if parents := [path for path in input_paths if is_within(directory, path)]:
        raise LookoutError(f"--record: {directory} is inside the source {parents[0]}, which is only read")


def _create_snapshot_directory(save: Path, input_paths: Sequence[Path]) -> None:
    from pipelines.config.origins import check_output_paths

    check_output_paths(save, inputs=input_paths)
    save.mkdir(parents=True, exist_ok=True)
