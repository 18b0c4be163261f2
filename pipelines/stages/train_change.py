"""Train the change model on the train split's footage. Without any, or with `change: null`, the output is empty."""

import shutil
from typing import Any

from fire_core.data.footage import read_clips
from fire_core.inference.file_names import CHANGE_WEIGHTS_FILE
from fire_core.logs import log_message
from fire_core.training.change_recipe import ChangeRecipe
from pipelines.tracking.training_log import record_training
from pipelines.workspace import layout
from pipelines.workspace.files import write_text

_PACKS = layout.CACHE / "clip-packs"
_CHECKPOINTS = layout.CHECKPOINTS / "_change"  # no detector's name starts with an underscore


def run(plan: dict[str, Any]) -> None:
    output_directory = layout.ModelFiles(layout.CHANGE).trained
    clips = read_clips(layout.get_clip_manifest_path("train")) if plan["recipe"] else []
    if not any(clip.negative_count > 1 for clip in clips):
        if clips:
            log_message("The change model is not trained: it needs footage without fire; add some with --negatives.")
        shutil.rmtree(_PACKS, ignore_errors=True)
        return write_text(output_directory / layout.KEEP_NAME, "")
    from fire_core.training.change_task import train_change_model  # torch takes seconds to import

    recipe = ChangeRecipe(**plan["recipe"])
    with record_training("train_change", "change", recipe, output_directory / CHANGE_WEIGHTS_FILE) as on_epoch:
        train_change_model(recipe, clips, _PACKS, output_directory, _CHECKPOINTS, demo=plan["demo"], on_epoch=on_epoch)
