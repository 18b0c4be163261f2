"""Train one model, in this process or under the `launcher` setting."""

import os
import shlex
from typing import Any

from fire_core.data.sample import read_samples
from fire_core.fingerprint import exclude_from_fingerprint
from fire_core.training.recipe import Recipe
from pipelines.config.params import load_params
from pipelines.tracking.training_log import record_training
from pipelines.workspace import layout
from pipelines.workspace.files import read_json

_LAUNCHED = "LOOKOUT_LAUNCHED"


def run(plan: dict[str, Any], model: str) -> None:
    """Write the weights and history.csv of `model`."""
    _exec_launcher(model)
    from fire_core.training.detection_task import train_detector  # after the exec, or torch would be imported twice

    recipe, train_samples = Recipe(**plan[model]["recipe"]), read_samples(layout.get_manifest_path("train"))
    pack_directory = layout.PACKS / read_json(layout.PACKS / f"{model}.json")["folder"]
    files = layout.ModelFiles.from_name(model)
    with record_training(f"train@{model}", model, recipe, files.weights) as on_epoch:
        train_detector(
            recipe,
            train_samples,
            read_samples(layout.get_manifest_path("val")),
            pack_directory,
            files.trained,
            layout.CHECKPOINTS / model,
            layout.PARENT / layout.WEIGHTS_NAME if "weights" in read_json(layout.PARENT / f"{model}.json") else None,
            demo=plan[model]["demo"],
            on_epoch=on_epoch,
        )


@exclude_from_fingerprint
def _exec_launcher(model: str) -> None:
    """Replace this process with the `launcher` command, if one is set and has not run yet."""
    if _LAUNCHED not in os.environ and (launcher := load_params().launcher):
        command = [*shlex.split(launcher), "-m", "pipelines.stages", "train", model]
        os.execvpe(command[0], command, os.environ | {_LAUNCHED: "1", "PYTHONSAFEPATH": "1"})
