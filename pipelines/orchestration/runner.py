"""One manual run: preparing the tools, starting Prefect if there is work, and pushing afterwards."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from fire_core.fingerprint import compute_digest
from fire_core.logs import log_message
from pipelines.config.params import Params, load_params
from pipelines.config.verifier_retry import list_retry_stages
from pipelines.orchestration.server import connect_prefect, redirect_prefect_log
from pipelines.workspace import disk, layout
from pipelines.workspace.data_version import is_stage_needed
from pipelines.workspace.files import write_text
from pipelines.workspace.processes import find_free_port

if TYPE_CHECKING:
    from pipelines.orchestration.outcome import Outcome

# The state digest at the end of the last run. Absent while a run is active, and after one that left work to retry.
_COMPLETED_STATE = layout.STATE / "completed-state"


def run_pipeline(params: Params) -> Outcome:
    """Run the flow in a locked, configured workspace. An idle run skips Prefect, which is slow to start."""
    if params.is_demo or not all(source.footage for source in params.sources.values()):
        log_message(f"Preset {params.preset}: {', '.join(params.models)}.")
    if params.is_demo:
        log_message("No data has been added, so this is a demo on generated scenes.")
    with guard_disk_space():
        if _is_idle(params):
            from pipelines.orchestration.flow import run_idle_steps

            return run_idle_steps(params)
        log_message("Starting Prefect and MLflow")
        # The imports and MLflow's first start take about as long as the server's start.
        with connect_prefect(find_free_port(), ui=False, while_starting=prepare_tools) as server:
            outcome = _run_prefect_flow(shared_server=server is None)
        mark_completed(params, outcome)  # last: after an earlier kill, the next run must close the flow run
        return outcome


def _run_prefect_flow(*, shared_server: bool) -> Outcome:
    from prefect import flow, tags

    from pipelines.orchestration import flow_runs
    from pipelines.orchestration.flow import run_steps
    from pipelines.orchestration.tasks import forward_log_messages

    @flow(name=flow_runs.FLOW_NAME, flow_run_name=flow_runs.format_start_time, persist_result=False)
    def run_flow() -> Any:  # Prefect evaluates the annotation, and Outcome is imported only for type checking
        outcome = run_steps()
        flow_runs.rename_flow_run(f"{flow_runs.get_flow_run_name()} {outcome.summary}")
        return outcome

    with redirect_prefect_log("flow.log"), tags(flow_runs.get_workspace_tag()), forward_log_messages():
        flow_runs.mark_crashed_runs(scheduled=False, shared_server=shared_server)
        flow_runs.mark_crashed_scheduled_runs(shared_server=shared_server)
        return run_flow()


def mark_completed(params: Params, outcome: Outcome) -> None:
    """Let the next run be idle if nothing changes, unless it must retry a model that was skipped or too slow."""
    if not (outcome.skipped or outcome.too_slow or (outcome.decision and outcome.decision.is_too_slow)):
        write_text(_COMPLETED_STATE, _hash_state(params))


def _is_idle(params: Params) -> bool:
    """Return whether settings, data, code and registry are all as the last completed run left them."""
    if not _COMPLETED_STATE.exists() or _COMPLETED_STATE.read_text() != _hash_state(params):
        return False
    from pipelines.workspace.dvc_repo import list_stale_stages, prepare_repository

    prepare_repository()
    return not (list_retry_stages(params) or any(map(is_stage_needed, list_stale_stages())))


def _hash_state(params: Params) -> str:
    """Return a digest of the inputs of a run that `dvc status` does not check."""
    # Connecting to MLflow sets this variable if it is unset, and removes any credentials from it.
    tracking_uri = os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{layout.MLFLOW_DATABASE}"
    files = (layout.DVC_LOCK, layout.PROMOTION_LOG)
    return compute_digest(
        params.model_dump_json(exclude={"parent"}),  # the run itself writes `parent`, and DVC checks it
        re.sub("^.*(://|@)", "", tracking_uri),
        *(recipe.digest_backbone_weights() for recipe in params.models.values()),
        *(file.read_bytes() for file in files if file.exists()),
    )


@contextmanager
def guard_disk_space() -> Iterator[None]:
    """Delete a killed run's temporary files, check the free space, and report a full disk as DiskFullError."""
    disk.remove_temporary_files()
    disk.require_min_free_space()
    with disk.translate_disk_full_errors():
        disk.create_reserve_file()
        yield


def prepare_tools() -> None:
    """Import the flow, mark a run as started, and repair what a killed run left in MLflow and DVC."""
    import pipelines.orchestration.flow
    import pipelines.orchestration.tasks  # noqa: F401
    from pipelines.tracking.runs import Tracker, translate_mlflow_errors
    from pipelines.workspace.dvc_repo import prepare_repository

    _COMPLETED_STATE.unlink(missing_ok=True)
    with translate_mlflow_errors():
        Tracker().mark_killed_runs()
    prepare_repository()


def push_and_prune(outcome: Outcome) -> None:
    """Push to the DVC remote, and prune if disk space is low. Call it last, so that it cannot block a promotion."""
    from pipelines.promotion.cleanup import prune_workspace
    from pipelines.promotion.dvc_cache import push_to_remote
    from pipelines.tracking.registry import Registry
    from pipelines.tracking.runs import translate_mlflow_errors

    with translate_mlflow_errors():
        registry = Registry()
        if remote := push_to_remote(registry):
            log_message(f"Pushed to the DVC remote {remote}.")
        if outcome.changed and disk.is_disk_space_low():
            freed = prune_workspace(registry, load_params(), layout.DEFAULT_KEEP_COUNT, dry_run=False)
            megabytes = sum(totals["bytes"] for totals in freed.values()) / 1e6
            log_message(f"Disk space is low; pruning freed {megabytes:,.0f} MB.")
