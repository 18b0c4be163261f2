"""The Prefect deployment that retrains a workspace: served from this process, or by a work pool."""

import asyncio
import os
import shlex
import tempfile
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any
from zoneinfo import available_timezones

from prefect import Flow, get_client
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import ObjectNotFound
from prefect.runner import Runner
from prefect.schedules import Cron
from prefect.server.schemas.schedules import CronSchedule
from prefect.types.entrypoint import EntrypointType

from fire_core.errors import LookoutError
from pipelines.orchestration.flow_runs import SCHEDULER_VARIABLE, get_workspace_tag
from pipelines.workspace import layout
from pipelines.workspace.lifecycle import get_workspace_id
from pipelines.workspace.processes import NO_TELEMETRY, build_module_command


def get_first_run_time(cron: str, timezone: str) -> datetime:
    """Return the next time that `cron` matches in `timezone`. Raises LookoutError if either is invalid."""
    if timezone not in available_timezones():
        raise LookoutError(f"--timezone {timezone}: no such time zone; use a name such as Europe/Lisbon")
    try:
        return asyncio.run(CronSchedule(cron=cron, timezone=timezone).get_dates(n=1))[0]
    except ValueError, IndexError:
        raise LookoutError(f'--cron {cron}: it matches no future time; "0 2 * * *" is daily at 02:00') from None


def build_deployment_options(cron: str, timezone: str, retry_seconds: float, *, shared_server: bool) -> dict[str, Any]:
    """Return the keyword arguments for RunnerDeployment.from_flow."""
    # No concurrency limit: Prefect holds a killed run's slot for minutes. A file lock prevents overlap.
    return {
        "name": get_workspace_id() if shared_server else "schedule",  # the latter is valid after the workspace moves
        "schedule": Cron(cron, timezone=timezone),
        "parameters": {"retry_seconds": retry_seconds},
        "tags": [get_workspace_tag()],
        "entrypoint_type": EntrypointType.MODULE_PATH,
    }


def serve_deployment(flow: Flow, options: dict[str, Any]) -> None:
    """Start each scheduled run of `flow` in a child process, until Ctrl-C or SIGTERM."""
    # Each child inherits these. It logs to a file once the flow has started, and should be silent until then.
    os.environ.update(
        {
            SCHEDULER_VARIABLE: str(os.getpid()),
            "PYTHONSAFEPATH": "1",
            "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL",
        }
    )
    # A runner creates a directory with a fixed name in tempdir, which another account may already own.
    tempfile.tempdir = str(layout.STATE.resolve())
    runner = Runner(name="lookout", limit=1, prefetch_seconds=0)
    tempfile.tempdir = None
    # Given the flow object, a runner ignores the deployment's entry point, which any client of the server can edit.
    runner.add_flow(flow, **options)
    with suppress(KeyboardInterrupt):
        asyncio.run(runner.start())


def deploy_to_pool(flow: Flow, options: dict[str, Any], pool: str) -> str:
    """Deploy `flow` to `pool` and return the deployment's name. Its worker needs this workspace and Python."""
    with get_client(sync_client=True) as client:
        try:
            pool_type = client.read_work_pool(pool).type
        except ObjectNotFound:
            create_command = f"prefect work-pool create {shlex.quote(pool)} --type process"
            raise LookoutError(f"--pool {pool}: no such work pool; create it with `{create_command}`") from None
    if pool_type != "process":
        raise LookoutError(f"--pool {pool}: its type is {pool_type}; a workspace needs a pool of type process")
    command = shlex.join(build_module_command("prefect.engine"))
    deployment = RunnerDeployment.from_flow(flow, **options)
    deployment.work_pool_name, deployment.paused = pool, False
    deployment.job_variables = {"working_dir": str(Path.cwd()), "command": command, "env": NO_TELEMETRY}
    deployment.apply()
    return deployment.full_name
