"""Smoke and fire detection: data, models, training, evaluation and inference. docs/python.md describes these names."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fire_core.data.sample import Sample
    from fire_core.data.source import SourceSettings
    from fire_core.data.split import SplitSettings
    from fire_core.errors import LookoutError
    from fire_core.evaluation.report import Report
    from fire_core.inference.detector import Detector
    from fire_core.training.presets import get_default_recipe
    from fire_core.training.recipe import Recipe
    from fire_core.vision.detections import Detections
    from fire_core.watching.alerts import Alert
    from fire_core.watching.frame_watcher import Watcher
    from fire_core.watching.settings import AlertSettings
    from fire_core.workflow import Splits, evaluate_model, read_dataset, split_sources, train_model

__all__ = [
    "Alert",
    "AlertSettings",
    "Detections",
    "Detector",
    "LookoutError",
    "Recipe",
    "Report",
    "Sample",
    "SourceSettings",
    "SplitSettings",
    "Splits",
    "Watcher",
    "evaluate_model",
    "get_default_recipe",
    "read_dataset",
    "split_sources",
    "train_model",
]

_MODULES = {
    "Alert": "watching.alerts",
    "AlertSettings": "watching.settings",
    "Detections": "vision.detections",
    "Detector": "inference.detector",
    "LookoutError": "errors",
    "Recipe": "training.recipe",
    "Report": "evaluation.report",
    "Sample": "data.sample",
    "SourceSettings": "data.source",
    "SplitSettings": "data.split",
    "Watcher": "watching.frame_watcher",
    "get_default_recipe": "training.presets",
}

if not TYPE_CHECKING:  # a type checker would otherwise accept any misspelt name

    def __getattr__(name: str) -> object:
        """Import `name` at first use, so that a program loads only the libraries that it needs."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES.get(name, 'workflow')}"), name)
