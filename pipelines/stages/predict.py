"""Store one bundle's predictions on val and test, running the model only on images that it has not seen before."""

from typing import Any

from fire_core.data.sample import Sample, read_samples
from fire_core.errors import LookoutError
from fire_core.inference.bundle import Bundle
from fire_core.inference.predictions import CachedDetector, load_brightness, select_unseen_samples
from fire_core.logs import log_message
from pipelines.workspace import layout
from pipelines.workspace.predictions import open_prediction_store

SCORED_SPLITS = ("val", "test")


def run(plan: dict[str, Any], model: str) -> None:
    log_message(f"Predicting with {model}")
    files, store = layout.ModelFiles.from_name(model), open_prediction_store()
    bundle = Bundle.open(files.bundle)
    detector = CachedDetector(bundle, store)  # on the CPU, as a bento runs it
    for split in SCORED_SPLITS:
        samples = read_unseen_samples(split, bundle)
        detector.predict_samples(samples)
        detector.measure_metrics(samples)
        CachedDetector(bundle.exclude_verifier(), store).predict_samples(samples)
        load_brightness(store, samples)
    store.export_loaded_rows(files.predictions)


def read_unseen_samples(split: str, bundle: Bundle) -> list[Sample]:
    """Return the samples of the scenes in `split` that `bundle` did not train on. Raise LookoutError if none."""
    samples = select_unseen_samples(read_samples(layout.get_manifest_path(split)), bundle.info)
    if not samples:
        raise LookoutError(f"{bundle.directory}: it or its parent trained on every scene of the {split} split")
    return samples
