"""Describe the data in an HTML page."""

from typing import Any

from fire_core.data.report import write_data_report
from fire_core.logs import log_message
from pipelines.workspace import layout


def run(plan: dict[str, Any]) -> None:
    log_message(f"Writing {layout.DATA_REPORT}")
    write_data_report(layout.MERGED, layout.SPLITS, layout.DATA_REPORT)
