"""Score one bundle's stored predictions on val and test."""

from typing import Any

from fire_core.evaluation.plots import write_plots
from fire_core.inference.bundle import VERIFIER, Bundle
from fire_core.inference.predictions import CachedDetector
from fire_core.logs import log_message
from pipelines.stages.predict import SCORED_SPLITS, read_unseen_samples
from pipelines.workspace import layout
from pipelines.workspace.files import write_json
from pipelines.workspace.predictions import open_prediction_store

_COMPARED_KEYS = ("map50", "recall", "false_alarm_rate", "fps")  # suffixes of the metrics reported without the verifier


def run(plan: dict[str, Any], model: str) -> None:
    log_message(f"Scoring {model}")
    evaluate_model(layout.ModelFiles.from_name(model))


def evaluate_model(files: layout.ModelFiles) -> None:
    """Write the metrics of the bundle in `files`, and the plots of the test split."""
    bundle = Bundle.open(files.bundle)
    detector = CachedDetector(bundle, store := open_prediction_store())
    reports = {split: detector.evaluate_samples(read_unseen_samples(split, bundle)) for split in SCORED_SPLITS}
    write_plots(reports["test"], bundle.info.name, files.evaluation)
    metrics = {split: report.flatten_metrics() for split, report in reports.items()}
    if VERIFIER in bundle.info.components:
        unverified = CachedDetector(bundle.exclude_verifier(), store)
        for split, values in metrics.items():
            report = unverified.evaluate_samples(read_unseen_samples(split, bundle))
            values |= {f"unverified/{k}": v for k, v in report.flatten_metrics().items() if k.endswith(_COMPARED_KEYS)}
    write_json(files.metrics, metrics)
