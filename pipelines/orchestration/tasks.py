"""Prefect tasks for the flow's steps and stages, with their output in Prefect's log."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from prefect import get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.exceptions import MissingContextError
from prefect.states import Completed, State

from fire_core.logs import LOGGER
from pipelines.workspace import layout
from pipelines.workspace.dvc_repo import reproduce_stage

_POLL_INTERVAL_SECONDS = 0.5


def create_task[**P, R](function: Callable[P, R], name: str | None = None) -> Callable[P, R]:
    """Wrap `function` in a Prefect task without Prefect's cache, which could only disagree with DVC's."""
    name = name or function.__name__.lstrip("_")
    return task(name=name, task_run_name=name, cache_policy=NO_CACHE, persist_result=False)(function)


def run_stage_task(stage: str, force: bool) -> bool:
    """Reproduce `stage` in a task, and return whether it was stale. If it was not, the task's state is Cached."""
    was_stale = False

    def run_stage() -> State:
        nonlocal was_stale
        with _forward_stage_output():
            was_stale = reproduce_stage(stage, force)
        return Completed(name="Completed" if was_stale else "Cached")

    create_task(run_stage, stage)()
    return was_stale


@contextmanager
def _forward_stage_output() -> Iterator[None]:
    """Copy each line that the stage's process appends to layout.STAGE_OUTPUT into the current task's log.

    A pipe in place of the stage's stderr would hide the terminal from its progress bars.
    """
    logger, stop_event = get_run_logger(), threading.Event()

    def copy_lines() -> None:
        partial_line, is_stopped = b"", False
        while not is_stopped:
            is_stopped = stop_event.wait(_POLL_INTERVAL_SECONDS)
            *lines, partial_line = (partial_line + output.read()).split(b"\n")
            for line in lines:
                logger.info(line.decode(errors="replace"))

    layout.STAGE_OUTPUT.write_bytes(b"")
    with layout.STAGE_OUTPUT.open("rb") as output:
        thread = threading.Thread(target=copy_lines, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop_event.set()
            thread.join()


class _RunLogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with suppress(MissingContextError):  # a worker thread has no run
            get_run_logger().info(record.getMessage())


def _is_informative(record: logging.LogRecord) -> bool:
    """Return False for the line that ends each successful task. The run's page shows those states already."""
    return not record.getMessage().startswith(("Finished in state Completed", "Finished in state Cached"))


@contextmanager
def forward_log_messages() -> Iterator[None]:
    """Copy this process's `log_message` calls into the log of the current flow run or task run."""
    handler = _RunLogHandler()
    LOGGER.setLevel(logging.INFO)
    LOGGER.propagate = False
    LOGGER.addHandler(handler)
    logging.getLogger("prefect.task_runs").addFilter(_is_informative)
    try:
        yield
    finally:
        LOGGER.removeHandler(handler)
