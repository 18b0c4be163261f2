"""Record, by content, the weights that each model starts from: a warm start's parent, and a pretrained backbone."""

import shutil
from typing import Any

from fire_core.errors import LookoutError
from fire_core.fingerprint import compute_digest
from fire_core.logs import log_message
from fire_core.training.recipe import Recipe
from pipelines.config.params import load_params
from pipelines.config.warm_start import get_parent_version, get_parent_weights, get_weights_path, read_parent_info
from pipelines.workspace import layout
from pipelines.workspace.files import write_json


def run(plan: dict[str, Any]) -> None:
    """Write store/parent: the parent's weights, and for each model the digests of what it starts from."""
    params = load_params()
    weights_path = get_weights_path(params.warm_start)
    if weights_path and weights_path.parent != layout.INPUT_PARENT:
        raise LookoutError(f"warm_start: {params.warm_start} is not versioned yet; `lookout run` copies it in")
    weights = get_parent_weights(params.warm_start, params.parent)
    version = get_parent_version(params.warm_start, params.parent)
    if version and layout.get_parent_copy_path(version).exists():  # a clone has this copy, and no models/
        weights = layout.get_parent_copy_path(version)
    architecture = weights and read_parent_info(weights).architecture
    layout.PARENT.mkdir(exist_ok=True)
    for model, settings in plan["models"].items():
        recipe = Recipe(**settings)
        record = {"backbone": backbone} if (backbone := recipe.digest_backbone_weights()) else {}
        if weights and recipe.architecture == architecture:
            log_message(f"{model} starts from {weights}")
            shutil.copyfile(weights, layout.PARENT / layout.WEIGHTS_NAME)
            record["weights"] = compute_digest(weights.read_bytes())
        write_json(layout.PARENT / f"{model}.json", record)
