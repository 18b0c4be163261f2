"""Resize and enhance the train and val images, once for all the models that share a size and an enhancement."""

import shutil
from typing import Any

from fire_core.data.packs import estimate_pack_growth, get_pack_name, pack_samples
from fire_core.data.sample import read_samples
from fire_core.logs import log_message
from fire_core.training.input_size import choose_input_size
from pipelines.workspace import layout
from pipelines.workspace.disk import require_free_space
from pipelines.workspace.files import write_json


def run(plan: dict[str, Any]) -> None:
    train_samples, packs = read_samples(layout.get_manifest_path("train")), {}
    for model, pack in plan["models"].items():
        size = choose_input_size(train_samples) if pack["size"] == "auto" else pack["size"]
        packs[model] = pack | {"size": size, "pack": get_pack_name(size, pack["enhancement"])}
    distinct_packs = {pack["pack"]: pack for pack in packs.values()}
    layout.PACKS.mkdir(exist_ok=True)
    for path in layout.PACKS.iterdir():
        if not path.is_dir():
            path.unlink()
        elif path.name not in distinct_packs:
            shutil.rmtree(path)

    samples = train_samples + read_samples(layout.get_manifest_path("val"))
    required_bytes = sum(
        estimate_pack_growth(samples, layout.PACKS / name, pack["size"]) for name, pack in distinct_packs.items()
    )
    require_free_space(required_bytes, f"preprocessing {len(samples):,} images into {layout.PACKS}")
    for name, pack in distinct_packs.items():
        log_message(f"Preprocessing {len(samples):,} images at {pack['size']} px, enhancement {pack['enhancement']}")
        pack_samples(samples, layout.PACKS / name, pack["size"], pack["enhancement"])
    for model, pack in packs.items():
        write_json(layout.PACKS / f"{model}.json", {"folder": pack["pack"], "code": plan["code"]})
