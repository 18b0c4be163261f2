"""The protocol between `lookout serve` and its service: environment variables, and prefixed lines on stderr."""

import sys

CHAMPION_LINK_VARIABLE = "LOOKOUT_FOLLOW"  # the path of a champion link
MONITORING_DIRECTORY_VARIABLE = "LOOKOUT_MONITORING_DIRECTORY"  # for the drift history and the prediction log
STATUS_PREFIX = "lookout: "
SERVING_PREFIX = "Serving "
ERROR_PREFIX = "error: "


def write_status_message(message: str) -> None:
    """Write a line that `lookout serve` shows in the terminal."""
    sys.stderr.write(f"{STATUS_PREFIX}{message}\n")
    sys.stderr.flush()
