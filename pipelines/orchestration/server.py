"""The Prefect server of a workspace. Prefect's temporary one can exceed its start-up timeout, and has no scheduler."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from logging.handlers import RotatingFileHandler

from fire_core.errors import LookoutError
from pipelines.workspace import layout
from pipelines.workspace.errors import describe_error
from pipelines.workspace.lifecycle import guard_database_creation
from pipelines.workspace.processes import LOOPBACK, MAX_LOG_BYTES, Server, build_tool_command, start_server

# A schedule adds flow runs indefinitely. Their results are stored in MLflow.
_RETENTION_DEFAULTS = {
    "PREFECT_SERVER_SERVICES_DB_VACUUM_ENABLED": "events,flow_runs",
    "PREFECT_SERVER_SERVICES_DB_VACUUM_RETENTION_PERIOD": str(30 * 24 * 3600),
}
# A manual run's server only records that run. These services poll the database, and would slow the training.
_RECORDING_ONLY = {
    f"PREFECT_SERVER_SERVICES_{service}_ENABLED": "false"
    for service in (
        "CANCELLATION_CLEANUP",
        "CLEANUP_RECONCILER",
        "FOREMAN",
        "LATE_RUNS",
        "PAUSE_EXPIRATIONS",
        "REPOSSESSOR",
        "SCHEDULER",
    )
} | {"PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false", "PREFECT_SERVER_MEMOIZE_BLOCK_AUTO_REGISTRATION": "false"}
_DATABASE_VARIABLES = ("PREFECT_SERVER_DATABASE_CONNECTION_URL", "PREFECT_API_DATABASE_CONNECTION_URL")


@contextmanager
def start_prefect(port: int, *, ui: bool, while_starting: Callable[[], object] = lambda: None) -> Iterator[Server]:
    """Start a server, call `while_starting`, and yield the server once it is ready. Several can share a workspace.

    Without `ui`, it starts no scheduled run.
    """
    command = [*build_tool_command("prefect"), "server", "start", "--analytics-off", "--ui" if ui else "--no-ui"]
    database = layout.PREFECT_HOME / "prefect.db"
    environment = {name: os.environ.get(name, value) for name, value in _RETENTION_DEFAULTS.items()} | {
        # These override the user's values, or this server would delete old runs from their own database.
        "PREFECT_HOME": str(layout.PREFECT_HOME.resolve()),
        **dict.fromkeys(_DATABASE_VARIABLES, f"sqlite+aiosqlite:///{database}"),
        "PREFECT_API_URL": f"http://{LOOPBACK}:{port}/api",
        # The default lets any web page that the user visits call the API.
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": f"http://{LOOPBACK}:{port},http://localhost:{port}",
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str((layout.PREFECT_HOME / "pages").resolve()),
    }
    environment |= {} if ui else _RECORDING_ONLY
    with ExitStack() as stack:
        with guard_database_creation(database):
            server = stack.enter_context(start_server("Prefect", command, port, "/api/health", environment))
            while_starting()
            server.wait_until_ready()
        yield server


@contextmanager
def connect_prefect(
    port: int, *, ui: bool, while_starting: Callable[[], object] = lambda: None
) -> Iterator[Server | None]:
    """Start a server, or yield None if PREFECT_API_URL is set. Prefect reads that on import, so import it later."""
    if os.environ.get("PREFECT_API_URL"):
        while_starting()
        _check_external_server()
        yield None
        return
    os.environ["PREFECT_API_URL"] = f"http://{LOOPBACK}:{port}/api"
    try:
        with start_prefect(port, ui=ui, while_starting=while_starting) as server:
            yield server
    finally:
        del os.environ["PREFECT_API_URL"]


def _check_external_server() -> None:
    from prefect import get_client

    with get_client(sync_client=True, httpx_settings={"timeout": 5}) as client:
        if error := client.api_healthcheck():
            address = client.api_url.netloc.decode()
            raise LookoutError(f"PREFECT_API_URL: no server answers at {address} ({describe_error(error)})")


@contextmanager
def redirect_prefect_log(file_name: str) -> Iterator[None]:
    """Send Prefect's console messages to a file, and flush its queues before its server stops."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker, PrefectConsoleHandler

    root = logging.getLogger()
    file_handler = RotatingFileHandler(layout.LOGS / file_name, "a", MAX_LOG_BYTES, 1, "utf-8")
    file_handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s %(message)s"))
    logging.raiseExceptions = False  # a full disk is reported once, not for each line that did not fit
    root.handlers = [handler for handler in root.handlers if not isinstance(handler, PrefectConsoleHandler)]
    root.addHandler(file_handler)
    try:
        yield
    finally:
        APILogWorker.drain_all(timeout=10)
        EventsWorker.drain_all(timeout=10)
