"""The pipeline's error types, and the file through which a stage's process reports its error. DVC discards it."""

import re

from fire_core.errors import BackboneUnavailableError, LookoutError
from pipelines.workspace import layout
from pipelines.workspace.files import read_json, write_json

# The PID of the lookout command that started a stage. If it is set, that command prints the stage's error.
SUPERVISOR_VARIABLE = "LOOKOUT_SUPERVISED"


class TransientError(LookoutError):
    """An error that neither the data nor the settings caused. A schedule retries it."""


class WorkspaceBusyError(TransientError):
    """Another lookout or dvc command holds the workspace's lock."""


class StageError(LookoutError):
    """A stage failed. `error_type` is the class of its exception, or Exception if it crashed or was killed."""

    def __init__(self, message: str, stage: str, error_type: type[BaseException] = Exception) -> None:
        super().__init__(message)
        self.stage = stage
        self.error_type = error_type

    @property
    def is_input_error(self) -> bool:
        """Whether the data or the settings caused the error."""
        return issubclass(self.error_type, LookoutError) and not issubclass(self.error_type, TransientError)


def is_retryable(error: BaseException) -> bool:
    """Return whether a retry could succeed. Invalid data or settings fail again, perhaps after a whole training."""
    if isinstance(error, StageError):
        return not error.is_input_error
    return isinstance(error, TransientError) or not isinstance(error, LookoutError)


# The classes that the flow distinguishes, subclasses first. An error is reported as the first match.
_REPORTED_TYPES = (BackboneUnavailableError, TransientError, LookoutError, KeyboardInterrupt, Exception)


def record_failure(error: BaseException) -> None:
    """Write `error` to layout.FAILURE, for `pop_failure` in the supervising process."""
    type_index = next(index for index, error_type in enumerate(_REPORTED_TYPES) if isinstance(error, error_type))
    write_json(layout.FAILURE, {"message": describe_error(error), "type_index": type_index})


def pop_failure(stage: str) -> StageError | None:
    """Return and delete the error that `stage` recorded, or None if it recorded none."""
    record = read_json(layout.FAILURE)
    layout.FAILURE.unlink(missing_ok=True)
    return StageError(record["message"], stage, _REPORTED_TYPES[record["type_index"]]) if record else None


def describe_error(error: BaseException) -> str:
    """Return the error's message as one line, without the credentials of any URL."""
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    message = " ".join(line.strip() for line in str(error).splitlines())
    return re.sub(r"://[^/\s]*@", "://", message) or type(error).__name__
