"""`python -m pipelines.stages STAGE [MODEL]`, the command of every stage in dvc.yaml."""

import importlib
import logging
import os
import sys

from fire_core.errors import LookoutError
from fire_core.logs import LOGGER, log_message
from pipelines.workspace import layout
from pipelines.workspace.data_version import is_stage_needed
from pipelines.workspace.disk import translate_disk_full_errors
from pipelines.workspace.errors import SUPERVISOR_VARIABLE, describe_error, record_failure
from pipelines.workspace.files import read_json
from pipelines.workspace.processes import apply_environment, exit_with_parent

_DEFAULT_NICE = 15


def main(stage: str, *model: str) -> int:
    """Run `stage` with its section of the plan, and return the exit status."""
    apply_environment()
    _lower_priority()
    is_supervised = SUPERVISOR_VARIABLE in os.environ
    if is_supervised:
        # A launcher may have started this on another machine.
        exit_with_parent(None if "LOOKOUT_LAUNCHED" in os.environ else int(os.environ[SUPERVISOR_VARIABLE]))
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # stdout is reserved for the lookout command's result
        LOGGER.setLevel(logging.INFO)
        LOGGER.propagate = False
        logging.raiseExceptions = False  # a full disk is reported once, as the stage's error
        LOGGER.addHandler(logging.FileHandler(layout.STAGE_OUTPUT, encoding="utf-8"))  # for Prefect's log
    try:
        if not is_stage_needed(stage_name := "@".join([stage, *model])):
            from pipelines.workspace.dvc_repo import write_empty_outputs

            write_empty_outputs(stage_name)
            return 0
        section = () if stage == "plan" else (read_json(layout.PLAN)[stage],)
        with translate_disk_full_errors():
            importlib.import_module(f"pipelines.stages.{stage}").run(*section, *model)
    except (LookoutError, OSError, KeyboardInterrupt) as error:
        if is_supervised:
            record_failure(error)
        else:
            log_message(f"error: {describe_error(error)}")
        return 1
    except Exception:
        LOGGER.info("Unexpected error", exc_info=True)
        raise
    return 0


def _lower_priority() -> None:
    """Raise the nice value to LOOKOUT_NICE, so that a stage does not delay a watcher. New threads inherit it."""
    text = os.environ.get("LOOKOUT_NICE", "")
    nice = min(int(text), 19) if text.isdecimal() else _DEFAULT_NICE
    os.setpriority(os.PRIO_PROCESS, 0, max(os.getpriority(os.PRIO_PROCESS, 0), nice))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
