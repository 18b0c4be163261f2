"""The three sets of recipes that a workspace can start from, and the papers' ablation tables."""

from typing import Any

from fire_core.errors import LookoutError
from fire_core.models.spec import ARCHITECTURES
from fire_core.training.recipe import Recipe

# A short run ends before it overfits, so milder augmentation serves it better.
_QUICK: dict[str, Any] = {"size": "auto", "mosaic": 0.5, "zoom": 0.3, "saturation": 0.4}
_PAPER: dict[str, Any] = {"batch": 8, "optimizer": "sgd", "learning_rate": 0.01, "weight_decay": 0.0005}
_DARKNET_S, _DARKNET_M = "cs3darknet_focus_s.ra4_e3600_r256_in1k", "cs3darknet_focus_m.c2ns_in1k"

PRESETS: dict[str, dict[str, Recipe]] = {
    "quick": {
        "mtl-fsfdet": Recipe(architecture="mtl-fsfdet", epochs=8, distil=2, **_QUICK),
        "sps-yolov5": Recipe(architecture="sps-yolov5", epochs=10, **_QUICK),
        "scout": Recipe(architecture="scout", epochs=20, grow_from=0.6, learning_rate=0.002, **_QUICK),
    },
    "standard": {
        "mtl-fsfdet": Recipe(architecture="mtl-fsfdet", epochs=80, distil=2),
        "sps-yolov5": Recipe(architecture="sps-yolov5", scale="s", backbone=_DARKNET_S, epochs=80),
        "scout": Recipe(architecture="scout", epochs=30, learning_rate=0.002),
    },
    "paper": {
        "mtl-fsfdet": Recipe(architecture="mtl-fsfdet", enhancement="always", epochs=300, **_PAPER),
        "sps-yolov5": Recipe(
            architecture="sps-yolov5", scale="m", backbone=_DARKNET_M, enhancement="off", epochs=70, **_PAPER
        ),
    },
}
_FAMILIES = {"yolov8": "mtl-fsfdet", "yolov5": "sps-yolov5"}


def detect_default_preset() -> str:
    return "standard" if _has_gpu() else "quick"


def get_preset_recipes(preset: str) -> dict[str, Recipe]:
    return {name: get_default_recipe(name, preset) for name in PRESETS[preset]}


def get_default_recipe(architecture: str, preset: str) -> Recipe:
    """Return the preset's recipe. A baseline uses its paper's model's, and a new architecture the defaults."""
    family = _FAMILIES.get(architecture, architecture)
    recipe = (
        PRESETS[preset].get(family) or PRESETS["standard"].get(family) or _build_generic_recipe(architecture, preset)
    )
    # A recipe sized for a GPU names it, so that losing the GPU is an error rather than a week on the CPU.
    device = "cuda" if preset != "quick" and _has_gpu() else "auto"
    return Recipe(**recipe.model_dump() | {"architecture": architecture, "device": device})


def _build_generic_recipe(architecture: str, preset: str) -> Recipe:
    overrides = {"epochs": 10, **_QUICK} if preset == "quick" else {}
    return Recipe(architecture=architecture, scale=ARCHITECTURES[architecture].scale, **overrides)


def _has_gpu() -> bool:
    """Return whether torch sees a GPU. It runs no kernel: a CUDA context here would last through training."""
    import torch

    from fire_core.training.gpu_probe import find_driver_fault

    if fault := find_driver_fault():  # or the workspace would silently keep the CPU's preset
        raise LookoutError(
            f"torch cannot use the NVIDIA GPU ({fault}); update the driver, install the torch build for it, "
            "or choose `--preset quick` for the CPU"
        )
    return torch.cuda.is_available()


# Each row adds to the one above it.
_ABLATION_TABLES: dict[str, dict[str, dict[str, Any]]] = {
    "mtl-fsfdet": {
        "YOLOv8": {
            "enhancement": "off",
            "hybrid": False,
            "dysample": False,
            "cga": False,
            "segmentation": False,
            "distil": 0,
        },
        "+BF-MSR": {"enhancement": "always"},
        "+C2f_Hybrid": {"hybrid": True},
        "+DySample": {"dysample": True},
        "+CGAFusion": {"cga": True},
        "+Multi-task head": {"segmentation": True},
    },
    "sps-yolov5": {
        "YOLOv5": {"enhancement": "off", "sac": False, "soft_nms": False, "psa": False},
        "+SAC": {"sac": True},
        "+Soft-NMS": {"soft_nms": True},
        "+PSA": {"psa": True},
    },
}


def build_ablation_rows(base: dict[str, Recipe]) -> dict[str, list[tuple[str, Recipe]]]:
    """Return a table for each paper's architecture in `base`, whose recipes set everything but the switches."""
    tables: dict[str, list[tuple[str, Recipe]]] = {}
    for recipe in base.values():
        if recipe.architecture in _ABLATION_TABLES and recipe.architecture not in tables:
            rows = tables[recipe.architecture] = []
            for label, change in _ABLATION_TABLES[recipe.architecture].items():
                recipe = recipe.model_copy(update=change)
                rows.append((label, recipe))
    return tables
