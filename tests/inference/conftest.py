import os

from pipelines.workspace.processes import NO_TELEMETRY

os.environ.update(NO_TELEMETRY)
