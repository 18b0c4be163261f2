"""The components that the watcher runs, their alert thresholds, and their reload when the champion changes."""

import threading
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from fire_core.inference.bundle import CHANGE, DETECTOR, Bundle, BundleInfo
from fire_core.inference.change import ChangeDetector
from fire_core.inference.detector import Detector
from fire_core.inference.file_names import MODELS_DIRECTORY
from fire_core.inference.reloader import BundleReloader
from fire_core.logs import log_message
from fire_core.vision.detections import CLASS_NAMES
from fire_core.watching.settings import AlertSettings

DEFAULT_CHANGE_THRESHOLD = 0.98  # about one false alert a day on unseen val views, with the default recipe

# The minimum score for each of the detector's class names, and for CHANGE. A missing key disables that one.
Thresholds = Mapping[str, float]


def get_default_thresholds(info: BundleInfo) -> dict[str, float]:
    """Return the thresholds of the components of `info`, before any is raised for a false alert budget.

    The detector's are at least those of highest F1: lower ones suit a photo, but a camera sees a fire in many frames.
    """
    own, minimums = (info.detector.thresholds, info.detector.f1_thresholds) if info.detector else ({}, {})
    change = {CHANGE: DEFAULT_CHANGE_THRESHOLD} if CHANGE in info.components else {}
    return {name: max(threshold, minimums.get(name, 0)) for name, threshold in own.items()} | change


def get_alert_thresholds(info: BundleInfo) -> dict[str, float]:
    """Return the thresholds at which the watcher alerts with the bundle of `info`."""
    return {key: info.alert_thresholds.get(key, default) for key, default in get_default_thresholds(info).items()}


def override_thresholds(thresholds: Thresholds, settings: AlertSettings) -> dict[str, float]:
    """Return `thresholds` with a camera's `threshold` and `change_threshold` applied."""
    overrides = dict.fromkeys(CLASS_NAMES, settings.threshold) | {CHANGE: settings.change_threshold}
    return {key: value if (override := overrides[key]) is None else override for key, value in thresholds.items()}


@dataclass(frozen=True)
class WatchModel:
    """A bundle's loaded components. Either may be absent."""

    info: BundleInfo
    detector: Detector | None
    change_detector: ChangeDetector | None

    @classmethod
    def load(cls, bundle: Bundle, tiled: bool = False, components: Collection[str] = (DETECTOR, CHANGE)) -> Self:
        """Load those of `components` that `bundle` has."""
        names = bundle.info.components.keys() & components
        return cls(
            bundle.info.use_tile_thresholds() if tiled else bundle.info,
            Detector.load(bundle.directory, tiled) if DETECTOR in names else None,
            ChangeDetector(bundle.get_component_directory(CHANGE)) if CHANGE in names else None,
        )


class ModelReloader:
    """Holds the WatchModel of `model`. If that is `champion` or a symbolic link, it is reloaded when that moves."""

    def __init__(self, model: str, tiled: bool = False) -> None:
        bundle = Bundle.find(model)
        self._tiled, self._reload_lock = tiled, threading.Lock()
        link_path = (MODELS_DIRECTORY / model if model == "champion" else Path(model)).absolute()
        is_followed = model == "champion" or link_path.is_symlink()
        self._reloader = BundleReloader(link_path, self._load_model, log_message) if is_followed else None
        self._model = self._reloader.load_initial() if self._reloader else WatchModel.load(bundle, tiled)

    def get_model(self) -> WatchModel:
        """Return the current model. One thread loads a new champion, while the others keep the previous one."""
        if self._reloader and self._reload_lock.acquire(blocking=False):
            try:
                if new_model := self._reloader.load_if_changed():
                    if new_model.info.name != self._model.info.name:
                        log_message(f"Model: {new_model.info.name}")
                    self._model = new_model
            finally:
                self._reload_lock.release()
        return self._model

    def _load_model(self, bundle_directory: Path) -> WatchModel:
        model = WatchModel.load(Bundle.open(bundle_directory), self._tiled)
        if model.detector:  # warm up: compilation at the first call can also fail
            model.detector(np.zeros((720, 1280, 3), np.uint8))
        return model
