"""Connect to MLflow: the workspace's embedded store, or the server or database in MLFLOW_TRACKING_URI."""

import os
import socket
import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from urllib.parse import unquote, urlsplit

import mlflow
from mlflow.exceptions import MlflowException
from mlflow.utils.credentials import get_default_host_creds
from mlflow.utils.rest_utils import http_request

from fire_core.errors import LookoutError
from pipelines.workspace import layout
from pipelines.workspace.errors import TransientError
from pipelines.workspace.files import read_json, write_json
from pipelines.workspace.lifecycle import guard_database_creation
from pipelines.workspace.processes import Server, build_tool_command, start_server

_LOCATION_FILE = layout.STATE / "mlflow-location.json"
_SERVER_MARKER = layout.STATE / "uses-mlflow-server"
_HEALTH_TIMEOUT_SECONDS = 5
_DATABASE_PORTS = {"postgresql": 5432, "mysql": 3306}
# MLflow's defaults retry for four minutes when a server is down.
_RETRY_VARIABLES = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2", "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1"}
_ARTIFACT_COLUMNS = (
    ("experiments", "artifact_location"),  # where new runs write
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "storage_location"),
)


def get_embedded_uri() -> str:
    """Return the embedded store's URI. It is relative, since a directory's name may contain URI syntax."""
    return f"sqlite:///{layout.MLFLOW_DATABASE}"


def connect_client(server_uri: str | None) -> mlflow.MlflowClient:
    """Point MLflow at `server_uri`, or at the embedded store if it is None, and return a client."""
    mlflow.set_tracking_uri(server_uri or get_embedded_uri())
    mlflow.set_registry_uri(server_uri or get_embedded_uri())  # MLFLOW_REGISTRY_URI could name another registry
    if server_uri:
        return mlflow.MlflowClient()
    with guard_database_creation(layout.MLFLOW_DATABASE):
        client = mlflow.MlflowClient()
        relocate_artifacts()
        return client


@contextmanager
def suppress_not_found() -> Iterator[None]:
    """Suppress MLflow's error for a run, model or version that does not exist."""
    try:
        yield
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise


def check_tracking_server() -> str | None:
    """Return MLFLOW_TRACKING_URI once its server responds, or None for the embedded store."""
    uri = os.environ.get("MLFLOW_TRACKING_URI")
    if not uri or uri == get_embedded_uri():  # mlflow.set_tracking_uri writes the variable
        # Otherwise a shell without the variable would restore the embedded registry's older champion.
        if _SERVER_MARKER.exists():
            raise LookoutError(
                "this workspace keeps its models on an MLflow server; set MLFLOW_TRACKING_URI,"
                f" or delete {_SERVER_MARKER} to go back to {layout.MLFLOW_DATABASE}"
            )
        return None
    for name, value in _RETRY_VARIABLES.items():
        os.environ.setdefault(name, value)
    uri = os.environ["MLFLOW_TRACKING_URI"] = _extract_credentials(uri)
    _check_health(uri)
    return uri


def mark_server_in_use() -> None:
    """Record that models/champion comes from a server's registry, if MLFLOW_TRACKING_URI names one."""
    if urlsplit(os.environ.get("MLFLOW_TRACKING_URI", "")).hostname:
        _SERVER_MARKER.touch()


def start_mlflow_server(port: int) -> AbstractContextManager[Server]:
    """Serve the embedded store's UI on loopback."""
    if not _LOCATION_FILE.exists():  # only a run may create the store, since it holds the workspace lock
        raise LookoutError(f"{layout.MLFLOW_DATABASE}: nothing has been logged here yet; start with `lookout run`")
    relocate_artifacts()
    options = ["--backend-store-uri", get_embedded_uri(), "--no-serve-artifacts", "--workers", "1"]
    # Both are language-model features, and the first starts several processes.
    environment = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_ENABLE_AI_GATEWAY": "false"}
    return start_server("MLflow", [*build_tool_command("mlflow"), "server", *options], port, "/health", environment)


def relocate_artifacts() -> None:
    """Rewrite the embedded store's artifact paths if the workspace has moved.

    This needs SQL: MLflow stores the paths as absolute URIs and has no API to change them, so a moved workspace
    would read and write its old location.
    """
    new_uri = layout.MLFLOW_ARTIFACTS.resolve().as_uri()
    old_uri = read_json(_LOCATION_FILE).get("artifacts", new_uri)
    if old_uri != new_uri:
        with closing(sqlite3.connect(layout.MLFLOW_DATABASE)) as database, database:
            for table, column in _ARTIFACT_COLUMNS:
                database.execute(
                    f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1)"
                    f" WHERE substr({column}, 1, length(:old)) = :old",
                    {"new": new_uri, "old": old_uri},
                )
    write_json(_LOCATION_FILE, {"artifacts": new_uri})


def _extract_credentials(uri: str) -> str:
    """Move an HTTP URI's credentials into MLflow's variables. MLflow quotes the URI in errors, which are logged."""
    parts = urlsplit(uri)
    if parts.scheme not in ("http", "https") or not parts.password:
        return uri
    os.environ["MLFLOW_TRACKING_USERNAME"] = unquote(parts.username or "")
    os.environ["MLFLOW_TRACKING_PASSWORD"] = unquote(parts.password)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()


def _check_health(uri: str) -> None:
    parts = urlsplit(uri)
    if not parts.hostname:
        return
    try:
        if parts.scheme in ("http", "https"):
            http_request(get_default_host_creds(uri), "/health", "GET", max_retries=0, timeout=_HEALTH_TIMEOUT_SECONDS)
        elif port := _DATABASE_PORTS.get(parts.scheme.partition("+")[0]):
            socket.create_connection((parts.hostname, parts.port or port), _HEALTH_TIMEOUT_SECONDS).close()
    except (MlflowException, OSError, ValueError) as error:
        cause = type(error.__context__ or error).__name__
        address = parts.netloc.rpartition("@")[2]
        raise TransientError(f"MLFLOW_TRACKING_URI: no MLflow server answers at {address} ({cause})") from error
