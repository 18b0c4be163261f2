"""Split the merged samples by scene."""

import tempfile
from pathlib import Path
from typing import Any

from fire_core.data.ledger import Ledger, write_ledger
from fire_core.data.split import SplitSettings, split_merged
from fire_core.errors import LookoutError
from fire_core.logs import log_message
from pipelines.workspace import layout
from pipelines.workspace.data_version import recover_ledger


def run(plan: dict[str, Any]) -> None:
    settings = SplitSettings(**plan["settings"])
    if settings.file is not None and Path(settings.file).parent != layout.INPUT_SPLIT:
        raise LookoutError(f"split.file: {settings.file} is not versioned yet; `lookout run` copies it in")
    log_message("Splitting")
    recover_ledger(settings.resplit)
    if not plan["demo"]:
        return split_merged(layout.MERGED, layout.LEDGER, layout.SPLITS, settings)
    # Generated scenes stay out of the persistent ledger, where a real image could be linked to one.
    with tempfile.TemporaryDirectory() as temporary_directory:
        split_merged(layout.MERGED, Path(temporary_directory, "ledger"), layout.SPLITS, settings)
    if not layout.LEDGER.exists():
        write_ledger(layout.LEDGER, Ledger())
