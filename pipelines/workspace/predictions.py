"""The workspace's stored predictions."""

import os
from collections.abc import Sequence
from pathlib import Path

from fire_core.data.sample import Sample
from fire_core.inference.bundle import Bundle
from fire_core.inference.predictions import CachedDetector, PredictionStore
from fire_core.vision.detections import Detections
from pipelines.workspace import layout


def get_cache_directory() -> Path | None:
    """Return the workspace's cache, or None if the current directory is not a writable workspace."""
    return layout.CACHE if os.access(layout.STATE, os.W_OK) else None


def open_prediction_store() -> PredictionStore:
    """Return a store of the predict stages' outputs and this machine's cache. Outside a workspace it is in memory."""
    cache = get_cache_directory()
    return PredictionStore(cache and cache / "predictions", sorted(layout.STORE.glob("models/*/predictions")))


def load_predictions(bundle: Bundle, samples: Sequence[Sample]) -> list[Detections]:
    """Return each sample's detections on the CPU, running the model only on images with none stored."""
    return CachedDetector(bundle, open_prediction_store()).predict_samples(samples)
