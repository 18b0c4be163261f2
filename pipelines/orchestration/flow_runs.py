"""Prefect's record of this workspace's runs: their names and artifacts, and the runs that a kill left open."""

import time
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from prefect import get_client, get_run_logger
from prefect.artifacts import create_markdown_artifact
from prefect.client.schemas.filters import FlowFilter, FlowRunFilter, TaskRunFilter
from prefect.runtime import flow_run
from prefect.states import Crashed, State

from fire_core.logs import escape_text
from pipelines.output import escape_markdown, format_markdown_table
from pipelines.workspace.lifecycle import get_workspace_id, try_lock

if TYPE_CHECKING:
    from fire_core.data.inventory import DataDiff
    from pipelines.orchestration.outcome import Outcome

FLOW_NAME = "fire-lookout"
SCHEDULED_RUN_LOCK = "tick"  # held by a scheduled run, also between its retries
SCHEDULER_VARIABLE = "LOOKOUT_SCHEDULER"  # the PID of `lookout schedule`; unset under a work pool's worker

_MAX_LISTED_FILES = 50
_ACTIVE_STATES = {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}}


def get_workspace_tag() -> str:
    """Return the tag of this workspace's flow runs."""
    return f"workspace:{get_workspace_id()}"


def format_start_time() -> str:
    """Return the local time, which begins each flow run's name."""
    return time.strftime("%Y-%m-%d %H:%M:%S")


def get_flow_run_name() -> str:
    """Return the name with which the current flow run started."""
    return str(flow_run.name)


def rename_flow_run(name: str) -> None:
    """Set the name of the current flow run."""
    with get_client(sync_client=True) as client:
        client.update_flow_run(flow_run.id, name=name)


def publish_outcome(outcome: Outcome) -> None:
    """Show the model comparison, the gate's decision and the data changes on the current flow run's page."""
    decision_lines, data_lines = [*outcome.describe_decision(), outcome.describe_champion()], outcome.data.describe()
    for line in (*data_lines, *decision_lines):
        get_run_logger().info(escape_text(line))
    artifacts = {
        "model-comparison": [format_markdown_table(*table) for table in outcome.format_model_tables()],
        "gate-decision": [*map(escape_markdown, decision_lines), format_markdown_table(*outcome.format_gate_table())],
        "data-changes": [*map(escape_markdown, data_lines), *_format_changed_files(outcome.data.diff)],
    }
    for key, paragraphs in artifacts.items():
        if paragraphs:
            create_markdown_artifact("\n\n".join(paragraphs), key=key)


def _format_changed_files(diff: DataDiff) -> Iterator[str]:
    """Yield a heading and a list for each source and kind of change."""
    for source, changes in diff.sources.items():
        skipped = [f"{problem.file}: {problem.reason}" for problem in changes.skipped]
        for kind, files in (dict(changes) | {"skipped": skipped}).items():
            if files:
                suffix = f" (the first {_MAX_LISTED_FILES})" if len(files) > _MAX_LISTED_FILES else ""
                yield f"### {escape_markdown(source)}: {len(files):,} {kind}{suffix}"
                yield "\n".join(f"- {escape_markdown(file)}" for file in files[:_MAX_LISTED_FILES])


def mark_crashed_runs(*, scheduled: bool, shared_server: bool) -> None:
    """Mark the other active manual or `scheduled` runs as crashed. The caller holds the lock that a live one needs."""
    run_filter = FlowRunFilter(
        state=_ACTIVE_STATES,
        deployment_id={"is_null_": not scheduled},
        tags={"all_": [get_workspace_tag()]} if shared_server else None,
    )
    flow_filter = FlowFilter(name={"any_": [FLOW_NAME]})
    crashed: State = Crashed(message="Its process was killed.")
    with get_client(sync_client=True) as client:
        for run in client.read_flow_runs(flow_filter=flow_filter, flow_run_filter=run_filter):
            if str(run.id) == flow_run.id:
                continue
            task_filter = TaskRunFilter(state=_ACTIVE_STATES, flow_run_id={"any_": [run.id]})
            for task_run in client.read_task_runs(task_run_filter=task_filter):
                client.set_task_run_state(task_run.id, crashed, force=True)
            client.set_flow_run_state(run.id, crashed, force=True)


def mark_crashed_scheduled_runs(*, shared_server: bool) -> None:
    """Mark the active scheduled runs as crashed, unless one is really running."""
    with try_lock(SCHEDULED_RUN_LOCK) as is_acquired:
        if is_acquired:
            mark_crashed_runs(scheduled=True, shared_server=shared_server)


def delete_overdue_runs() -> None:
    """Delete the deployment's runs that became due during an earlier run. The current run does their work."""
    with get_client(sync_client=True) as client:
        run_filter = FlowRunFilter(
            deployment_id={"any_": [client.read_flow_run(flow_run.id).deployment_id]},
            state={"type": {"any_": ["SCHEDULED"]}},
            expected_start_time={"before_": datetime.now(UTC)},
        )
        while runs := client.read_flow_runs(flow_run_filter=run_filter):
            for run in runs:
                client.delete_flow_run(run.id)
