"""The supervisor behind `lookout serve`: it runs the champion's bento, and restarts it after a crash."""

import os
import shutil
import signal
import subprocess
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path

from fire_core.errors import LookoutError
from pipelines.serving.bento import build_launch_command, get_bento_directory
from pipelines.serving.launch import SHUTDOWN_TIMEOUT_SECONDS
from pipelines.serving.middleware import TOKEN_FILE_VARIABLE, TOKEN_VARIABLE
from pipelines.serving.status_messages import (
    CHAMPION_LINK_VARIABLE,
    ERROR_PREFIX,
    MONITORING_DIRECTORY_VARIABLE,
    SERVING_PREFIX,
    STATUS_PREFIX,
)
from pipelines.workspace import layout
from pipelines.workspace.drift import MONITORING_DIRECTORY
from pipelines.workspace.parent_death import bind_to_parent
from pipelines.workspace.processes import append_log

_HOMES_DIRECTORY = layout.STATE / "serving"


def supervise_service(tag: str, host: str, port: int, token: str | None) -> Generator[str]:
    """Run the bento `tag` and yield its status messages. Closing the generator shuts the service down gracefully."""
    layout.LOGS.mkdir(parents=True, exist_ok=True)
    log_path = layout.LOGS / "serve.log"
    with _create_private_home(tag) as home:
        command = [*build_launch_command(home / "bento"), "--host", host, "--port", str(port)]
        variables = {
            "BENTOML_HOME": str(home),
            "TMPDIR": str(home),  # for the metrics files, which a cleanup of /tmp must not delete
            CHAMPION_LINK_VARIABLE: str(layout.CHAMPION.absolute()),
            MONITORING_DIRECTORY_VARIABLE: str(MONITORING_DIRECTORY.absolute()),
            TOKEN_VARIABLE: token or "",
            TOKEN_FILE_VARIABLE: "",
        }
        while True:
            line, has_served = "", False
            with _run_process(command, variables, log_path) as process:
                for line in _read_lines(process, log_path):
                    if line.startswith(STATUS_PREFIX + ERROR_PREFIX):
                        raise LookoutError(line.removeprefix(STATUS_PREFIX + ERROR_PREFIX))
                    if line.startswith(STATUS_PREFIX):
                        has_served |= line.startswith(STATUS_PREFIX + SERVING_PREFIX)
                        yield line.removeprefix(STATUS_PREFIX)
                exit_code = process.wait()
            # A crash in a decoder, or the OOM killer, must not stop the service permanently.
            if not has_served:
                raise LookoutError(f"the service stopped: {line}; see {log_path}")
            cause = signal.strsignal(-exit_code) if exit_code < 0 else f"status {exit_code}"
            yield f"The service ended ({cause}); starting it again"


@contextmanager
def _run_process(command: list[str], variables: dict[str, str], log_path: Path) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(
        bind_to_parent(command),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=os.environ | variables,
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                append_log(log_path, process.communicate(timeout=2 * SHUTDOWN_TIMEOUT_SECONDS)[0].encode())
            except subprocess.TimeoutExpired, KeyboardInterrupt:
                process.kill()


def _read_lines(process: subprocess.Popen[str], log_path: Path) -> Iterator[str]:
    """Yield the process's non-blank output lines, and append every line to `log`."""
    for line in process.stdout or ():
        append_log(log_path, line.encode())
        if line.strip():
            yield line.strip()


@contextmanager
def _create_private_home(tag: str) -> Iterator[Path]:
    """Yield a temporary BENTOML_HOME with a copy of the bento, since the store's may be pruned while it runs."""
    for stale_home in _HOMES_DIRECTORY.glob("*"):
        if not Path("/proc", stale_home.name).exists():  # its `lookout serve` was killed
            shutil.rmtree(stale_home, ignore_errors=True)
    home = (_HOMES_DIRECTORY / str(os.getpid())).absolute()
    try:
        shutil.copytree(get_bento_directory(tag), home / "bento", dirs_exist_ok=True)
        yield home
    finally:
        shutil.rmtree(home, ignore_errors=True)
