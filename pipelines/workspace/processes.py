"""The tools' environment variables, child processes that end with their parent, and servers on loopback."""

import atexit
import gc
import logging
import os
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from fire_core.errors import LookoutError
from pipelines.workspace import fork_server, layout
from pipelines.workspace.parent_death import bind_to_parent, set_parent_death_signal

LOOPBACK = "127.0.0.1"
MAX_LOG_BYTES = 5_000_000

_GC_THRESHOLD = 100_000  # allocations between collections; the default is 2,000
_LOG_CHUNK_BYTES = 65_536
_START_TIMEOUT_SECONDS = 180
_STOP_TIMEOUT_SECONDS = 10

NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "BENTOML_DO_NOT_TRACK": "true",
    "DVC_NO_ANALYTICS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "ORT_DISABLE_TELEMETRY": "1",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
}

_FIXED_VARIABLES = {
    # MLflow would copy a workspace's pyproject.toml and uv.lock, with any index's password, into each model.
    "MLFLOW_LOG_UV_FILES": "false",
    "MLFLOW_UV_AUTO_DETECT": "false",
    "SHELL": "/bin/sh",  # DVC starts stages with it, and a service account's is nologin
}

_QUIET_DEFAULTS = {
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


def _get_tool_homes() -> dict[str, str]:
    return {"PREFECT_HOME": str(layout.PREFECT_HOME.resolve()), "BENTOML_HOME": str(layout.BENTOML_HOME.resolve())}


def apply_environment() -> None:
    """Set the variables that the tools read on import. The user's own values are kept, except for telemetry."""
    os.environ.update(NO_TELEMETRY | _FIXED_VARIABLES)
    atexit.register(_skip_final_collection)
    for name, value in (_QUIET_DEFAULTS | _get_tool_homes()).items():
        os.environ.setdefault(name, value)
    logging.getLogger("matplotlib").setLevel(logging.ERROR)  # it warns if the account has no home directory
    # Requests to our own loopback servers must bypass any proxy.
    no_proxy = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if no_proxy != "*":
        hosts = dict.fromkeys([*(no_proxy.split(",") if no_proxy else []), "127.0.0.1"])
        os.environ.update(dict.fromkeys(("no_proxy", "NO_PROXY"), ",".join(hosts)))


def _skip_final_collection() -> None:
    """Save up to a second at exit, unless nanobind, which these libraries use, would then report leaks."""
    if sys.modules.keys().isdisjoint({"torch", "onnx"}):
        gc.freeze()


def reduce_garbage_collection() -> None:
    """Collect cycles rarely, which speeds up large imports. Not for a long-lived process that allocates images."""
    gc.set_threshold(_GC_THRESHOLD)


def build_activation_script() -> str:
    """Return a shell script that points `dvc`, `mlflow`, `prefect` and `bentoml` at this workspace."""
    lines = [f"export {name}={shlex.quote(value)}" for name, value in (NO_TELEMETRY | _get_tool_homes()).items()]
    return "\n".join([*lines, f'export PATH={shlex.quote(str(Path(sys.executable).parent))}:"$PATH"', ""])


def build_module_command(module: str) -> list[str]:
    """Return the command that runs `module`. -P keeps workspace files from shadowing installed packages."""
    return [sys.executable, "-P", "-m", module]


def build_tool_command(module: str) -> list[str]:
    """Return the command that runs `module` like `build_module_command`, with reduced garbage collection."""
    program = f"import atexit, gc, runpy; gc.set_threshold({_GC_THRESHOLD}); atexit.register(gc.freeze); "
    return [sys.executable, "-P", "-c", f"{program}runpy.run_module({module!r}, run_name='__main__', alter_sys=True)"]


@contextmanager
def start_fork_server() -> Iterator[str]:
    """Start the server of `fork_server`, and yield its address."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("")  # Linux chooses an unused name
        listener.listen()
        address, descriptor = listener.getsockname()[1:].decode(), listener.fileno()
        program = f"from {fork_server.__name__} import serve_stages; serve_stages({descriptor})"
        process = subprocess.Popen(bind_to_parent([sys.executable, "-P", "-c", program]), pass_fds=[descriptor])
    try:
        yield address
    finally:
        process.kill()
        process.wait()


def exit_with_parent(supervisor_pid: int | None = None, signal_number: signal.Signals = signal.SIGTERM) -> None:
    """Signal this process when its parent dies, or immediately if `supervisor_pid` is no longer an ancestor."""
    set_parent_death_signal(signal_number)
    if supervisor_pid is not None and supervisor_pid != os.getppid():
        import psutil

        if all(ancestor.pid != supervisor_pid for ancestor in psutil.Process().parents()):
            os.kill(os.getpid(), signal_number)


def append_log(log: Path, content: bytes) -> None:
    """Append `content` to `log`, first renaming it to `log`.1 if it has reached MAX_LOG_BYTES.

    A full disk is ignored. The file is opened on each call, since another command may rotate it.
    """
    with suppress(OSError):
        if log.exists() and log.stat().st_size >= MAX_LOG_BYTES:
            log.replace(f"{log}.1")
        with log.open("ab") as file:
            file.write(content)


def _copy_to_log(descriptor: int, log: Path) -> None:
    with os.fdopen(descriptor, "rb", buffering=0) as pipe:
        while chunk := pipe.read(_LOG_CHUNK_BYTES):
            append_log(log, chunk)


def find_free_port(requested_port: int = 0) -> int:
    """Return `requested_port` if it is free, or any free port if it is 0. Raises LookoutError otherwise."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((LOOPBACK, requested_port))
        except OSError as error:
            raise LookoutError(f"port {requested_port}: {error.strerror}; choose another") from error
        return probe.getsockname()[1]


@dataclass(frozen=True)
class Server:
    """A server process on loopback."""

    name: str
    port: int
    health_path: str
    process: subprocess.Popen
    log: Path

    @property
    def url(self) -> str:
        return f"http://{LOOPBACK}:{self.port}"

    def wait_until_ready(self) -> None:
        """Block until `health_path` returns 200. Raises LookoutError on a timeout or if the process exits."""
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while not self._is_healthy():
            self.check_running()
            if time.monotonic() > deadline:
                raise LookoutError(f"{self.name} did not start in {_START_TIMEOUT_SECONDS} s; see {self.log}")
            time.sleep(0.1)

    def check_running(self) -> None:
        """Raise LookoutError if the process has exited."""
        if self.process.poll() is not None:
            raise LookoutError(f"{self.name} stopped with status {self.process.returncode}; see {self.log}")

    def _is_healthy(self) -> bool:
        connection = HTTPConnection(LOOPBACK, self.port, timeout=2)
        try:
            connection.request("GET", self.health_path)
            return connection.getresponse().status == 200
        except OSError, HTTPException:
            return False
        finally:
            connection.close()


@contextmanager
def start_server(
    name: str, command: Sequence[str], port: int, health_path: str, environment: Mapping[str, str] | None = None
) -> Iterator[Server]:
    """Start `command` with its output in a log file, and yield without waiting until it is ready."""
    layout.LOGS.mkdir(parents=True, exist_ok=True)
    log = layout.LOGS / f"{name.lower()}.log"
    log.touch()
    read_descriptor, write_descriptor = os.pipe()
    log_writer = threading.Thread(target=_copy_to_log, args=(read_descriptor, log), daemon=True)
    log_writer.start()
    with os.fdopen(write_descriptor, "wb") as output:
        process = subprocess.Popen(
            bind_to_parent([*command, "--host", LOOPBACK, "--port", str(port)]),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            # Its workers would import a secrets.py in the workspace in place of Python's own.
            env={**os.environ, "PYTHONSAFEPATH": "1", **(environment or {})},
            start_new_session=True,  # Ctrl-C must not stop it before it records the interrupted run
        )
    try:
        yield Server(name, port, health_path, process, log)
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_TIMEOUT_SECONDS)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)  # its workers too
        process.wait()
        log_writer.join(timeout=1)  # a worker in another process group may still hold the pipe


def supervise_servers(*servers: Server) -> None:
    """Block until Ctrl-C or SIGTERM. Raises LookoutError if a server exits."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        while True:
            for server in servers:
                server.check_running()
            time.sleep(0.5)
