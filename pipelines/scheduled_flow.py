"""The deployment's flow. Prefect starts each scheduled run in a new process, in the workspace.

A work pool's deployment stores the path `pipelines.scheduled_flow.tick`, so neither name can change.
"""

import os
import signal
from contextlib import chdir, nullcontext
from typing import Any

from prefect import flow, get_client, task
from prefect.cache_policies import NO_CACHE
from prefect.states import Completed, Failed, State

from fire_core.logs import log_message
from pipelines.orchestration import flow_runs, notifications
from pipelines.orchestration.flow_runs import FLOW_NAME, SCHEDULED_RUN_LOCK, SCHEDULER_VARIABLE
from pipelines.orchestration.server import redirect_prefect_log
from pipelines.orchestration.tasks import forward_log_messages
from pipelines.workspace.errors import WorkspaceBusyError, describe_error, is_retryable
from pipelines.workspace.lifecycle import require_workspace, try_lock
from pipelines.workspace.processes import apply_environment, exit_with_parent, reduce_garbage_collection

RETRY_COUNT = 3


def _report_crash(flow: Any, flow_run: Any, state: State) -> None:
    """Notify of a killed run. This runs in the scheduler, or in a pool's worker, which may be in any directory."""
    reason, workspace = "its process was killed, perhaps for lack of memory", "."
    if SCHEDULER_VARIABLE not in os.environ:
        with get_client(sync_client=True) as client:
            workspace = client.read_deployment(flow_run.deployment_id).job_variables["working_dir"]
    print(f"{flow_runs.format_start_time()} failed: {reason}", flush=True)
    with chdir(workspace):
        notifications.notify_failure(reason)


@flow(name=FLOW_NAME, persist_result=False, on_crashed=[_report_crash])
def tick(retry_seconds: float = 60) -> State:
    """Retrain on what has changed, and promote the result if it passes the gate."""
    apply_environment()
    reduce_garbage_collection()
    if scheduler_pid := os.environ.get(SCHEDULER_VARIABLE):
        # On SIGTERM, Prefect would keep trying to report to a server that has stopped with the scheduler.
        exit_with_parent(int(scheduler_pid), signal.SIGKILL)
    require_workspace()
    start_time = flow_runs.format_start_time()
    flow_runs.rename_flow_run(start_time)
    with (
        redirect_prefect_log("flow.log") if scheduler_pid else nullcontext(),
        forward_log_messages(),
        try_lock(SCHEDULED_RUN_LOCK, timeout=2) as is_acquired,
    ):
        summary, state = _run_with_retries(retry_seconds) if is_acquired else _skip_run("The previous run is active.")
        flow_runs.rename_flow_run(f"{start_time} {summary}")
        print(f"{start_time} {summary}{f': {state.message}' if state.message else ''}", flush=True)
        return state


def _run_with_retries(retry_seconds: float) -> tuple[str, State]:
    """Return the run's summary and final state."""
    flow_runs.mark_crashed_runs(scheduled=True, shared_server=True)
    flow_runs.delete_overdue_runs()
    notifications.notify_drift()  # first, so that neither a long training nor a failure delays it
    delays = [retry_seconds * 4**index for index in range(RETRY_COUNT)]
    try:
        summary = _attempt_run.with_options(retry_delay_seconds=delays)()
    except WorkspaceBusyError as error:
        return _skip_run(str(error))
    except Exception as error:
        notifications.notify_failure(describe_error(error))
        return "failed", Failed(message=describe_error(error))
    notifications.notify_recovery()
    return summary, Completed()


def _skip_run(reason: str) -> tuple[str, State]:
    return "skipped", Completed(name="Skipped", message=reason)


def _should_retry(task: Any, task_run: Any, state: State) -> bool:
    error = state.result(raise_on_failure=False)
    if should_retry := isinstance(error, BaseException) and is_retryable(error):
        log_message(f"Trying again later: {describe_error(error)}")
    return should_retry


@task(
    name="attempt", cache_policy=NO_CACHE, persist_result=False, retries=RETRY_COUNT, retry_condition_fn=_should_retry
)
def _attempt_run() -> str:
    from pipelines.config.transaction import ConfigChanges, configure_workspace
    from pipelines.orchestration import runner
    from pipelines.orchestration.flow import run_steps
    from pipelines.orchestration.outcome import print_outcome

    with configure_workspace(ConfigChanges(needs_models=True)) as params, runner.guard_disk_space():
        flow_runs.mark_crashed_runs(scheduled=False, shared_server=True)
        runner.prepare_tools()
        outcome = run_steps()
        runner.mark_completed(params, outcome)
        if outcome.changed:
            print_outcome(outcome)
        notifications.notify_outcome(outcome)
        runner.push_and_prune(outcome)
    return outcome.summary
