"""`lookout schedule`."""

import os
from typing import Annotated

import typer

from fire_core.errors import LookoutError
from pipelines.cli.options import Port
from pipelines.workspace import layout

_LOCK = "schedule"
_SERVER_FILE = layout.STATE / "schedule.json"


def schedule_runs(
    cron: Annotated[str, typer.Option(metavar="EXPR", help='When to retrain. "0 2 * * *" is daily at 02:00.')],
    timezone: Annotated[str | None, typer.Option(metavar="ZONE", help="Default: this machine's.")] = None,
    webhook: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Receives notifications. Or set LOOKOUT_SCHEDULE_WEBHOOK."),
    ] = None,
    retry_seconds: Annotated[
        float, typer.Option(min=0, metavar="S", help="The three retries wait S, 4 S and 16 S seconds.")
    ] = 60,
    pool: Annotated[str | None, typer.Option(metavar="NAME", help="Deploy to a Prefect work pool, and exit.")] = None,
    port: Port = 0,
) -> None:
    """Retrain on a schedule, in the foreground. Each run imports new data, and takes seconds if there is none."""
    from tzlocal import get_localzone_name

    from pipelines.config.params import load_params
    from pipelines.orchestration import notifications
    from pipelines.orchestration.server import connect_prefect, redirect_prefect_log
    from pipelines.workspace.files import write_json
    from pipelines.workspace.lifecycle import require_workspace, try_lock
    from pipelines.workspace.processes import find_free_port

    require_workspace()
    load_params()
    _export_webhook(webhook, pool)
    if pool and not os.environ.get("PREFECT_API_URL"):
        raise LookoutError("--pool: set PREFECT_API_URL to the server that has the pool")
    timezone = timezone or get_localzone_name() or "UTC"

    def check_cron() -> None:
        from pipelines.orchestration.deployment import get_first_run_time

        get_first_run_time(cron, timezone)

    with try_lock(_LOCK, timeout=1) as is_acquired:
        if not is_acquired:
            raise LookoutError("`lookout schedule` is running in this workspace already")
        _SERVER_FILE.unlink(missing_ok=True)
        with (
            connect_prefect(find_free_port(port), ui=True, while_starting=check_cron) as server,
            redirect_prefect_log("schedule.log"),
        ):
            from pipelines.orchestration import deployment
            from pipelines.orchestration.flow_runs import mark_crashed_scheduled_runs
            from pipelines.scheduled_flow import tick

            options = deployment.build_deployment_options(cron, timezone, retry_seconds, shared_server=server is None)
            notifications.mark_history_notified()
            mark_crashed_scheduled_runs(shared_server=server is None)
            times = f"{cron} ({timezone}), first at {deployment.get_first_run_time(cron, timezone):%Y-%m-%d %H:%M}"
            if pool:
                name = deployment.deploy_to_pool(tick, options, pool)
                print(f"The work pool {pool} retrains at {times}, as the deployment {name}.")
                return
            write_json(_SERVER_FILE, {"url": server and server.url})
            print(f"Retraining at {times}. Ctrl-C stops it.", flush=True)
            if server:
                print(f"Prefect: {server.url}", flush=True)
            deployment.serve_deployment(tick, options)


def get_scheduler_ui_url() -> str | None:
    """Return the URL of the Prefect server of a running `lookout schedule`, or None."""
    from pipelines.workspace.files import read_json
    from pipelines.workspace.lifecycle import try_lock

    with try_lock(_LOCK) as is_acquired:
        return None if is_acquired else read_json(_SERVER_FILE).get("url")


def _export_webhook(url: str | None, pool: str | None) -> None:
    """Validate the webhook and put it in the environment. A deployment's parameters are visible in Prefect's UI."""
    from fire_core.webhook import check_webhook_url
    from pipelines.orchestration.notifications import WEBHOOK_VARIABLE

    if url and pool:
        raise LookoutError(f"--webhook: with --pool, set {WEBHOOK_VARIABLE} where the worker runs")
    if url:
        os.environ[WEBHOOK_VARIABLE] = url
    if os.environ.get(WEBHOOK_VARIABLE):
        check_webhook_url(os.environ[WEBHOOK_VARIABLE])
