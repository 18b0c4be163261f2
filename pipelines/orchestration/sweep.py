"""Train and score trials outside the DVC graph, as children of one MLflow run. Nothing is registered."""

import shutil
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from mlflow.utils.mlflow_tags import MLFLOW_PARENT_RUN_ID, MLFLOW_RUN_NAME

from fire_core.data.packs import get_pack_name, pack_samples
from fire_core.data.sample import read_samples
from fire_core.errors import LookoutError
from fire_core.fingerprint import compute_digest, fingerprint_code
from fire_core.inference.bundle import Bundle
from fire_core.logs import log_message
from fire_core.training.detection_task import train_detector
from pipelines.config.grid import Trial
from pipelines.config.params import Params
from pipelines.config.warm_start import get_parent_weights, read_parent_info
from pipelines.stages.evaluate import evaluate_model
from pipelines.stages.export import export_model
from pipelines.tracking.runs import Tracker
from pipelines.tracking.trained_model import TrainedModel
from pipelines.tracking.training_log import record_training
from pipelines.workspace import layout
from pipelines.workspace.data_version import hash_splits, require_three_splits
from pipelines.workspace.dvc_repo import reproduce_splits
from pipelines.workspace.files import read_json

SCORES = ("map50", "map50_95", "precision", "recall")

_STAGE = "trial"  # the name of the TrainingLog
_PACK_DIRECTORY = layout.ABLATION / "packs"


@dataclass(frozen=True)
class TrialResult:
    """The MLflow run of a finished trial, or the error of a failed one."""

    trial: Trial
    run_id: str | None
    metrics: dict[str, float]
    error: str | None = None


def run_sweep(params: Params, trials: Sequence[Trial]) -> list[TrialResult]:
    """Train `trials` from the workspace's warm start, if any, and return their results, best on val first."""
    results = _run_trials(params, trials, "sweep", get_parent_weights(params.warm_start, params.parent))
    return sorted(results, key=lambda result: (result.error is not None, -result.metrics.get("val_map50", 0)))


def run_ablation(params: Params, trials: Sequence[Trial]) -> list[dict[str, Any]]:
    """Train `trials` from scratch, and return each row's test scores over its seeds."""
    results = _run_trials(params, trials, "ablation", None)
    if failure := next((result for result in results if result.error), None):
        raise LookoutError(f"{failure.trial.name}: {failure.error}")
    rows = groupby(results, lambda result: (result.trial.model, result.trial.values["row"]))
    return [
        {"paper": paper, "row": label, "demo": params.is_demo} | _summarise_seeds([result.metrics for result in group])
        for (paper, label), group in rows
    ]


def _run_trials(params: Params, trials: Sequence[Trial], kind: str, parent: Path | None) -> list[TrialResult]:
    """Run each trial that has no finished run in MLflow. The workspace must be locked."""
    tracker = Tracker(f"{params.model_name}-{kind}")
    tracker.mark_killed_runs()
    reproduce_splits()
    require_three_splits()
    code_hash = fingerprint_code(f"{__name__}:_train_trial")
    inputs_hash = compute_digest(kind, code_hash, hash_splits("train", "val", "test"))
    sweep_key = compute_digest(inputs_hash, *(trial.recipe.model_dump_json() for trial in trials))
    keys = dict.fromkeys(key for trial in trials for key in trial.values)
    demo_suffix = " (demo)" * params.is_demo
    results = []
    with tracker.open_parent_run(sweep_key, f"{kind} of {', '.join(keys)}{demo_suffix}", {"sweep": kind}) as sweep_id:
        for number, trial in enumerate(trials, 1):
            is_warm = parent and read_parent_info(parent).architecture == trial.recipe.architecture
            trial_parent = parent if is_warm else None
            digests = {"weights": compute_digest(trial_parent.read_bytes())} if trial_parent else {}
            digests |= {"backbone": digest} if (digest := trial.recipe.digest_backbone_weights()) else {}
            key = compute_digest(inputs_hash, trial.model, trial.recipe.model_dump_json(), *digests.values())
            tags = {MLFLOW_PARENT_RUN_ID: sweep_id, "sweep": kind, MLFLOW_RUN_NAME: trial.name + demo_suffix}
            tags |= {"paper": trial.model, "row": trial.values["row"]} if kind == "ablation" else {}
            if run := tracker.find_finished_run(key):
                tracker.client.set_tag(run.info.run_id, MLFLOW_PARENT_RUN_ID, sweep_id)
                results.append(TrialResult(trial, run.info.run_id, run.data.metrics))
                continue
            log_message(f"Trial {number} of {len(trials)}, {trial.name}")
            files = layout.ModelFiles(layout.ABLATION / key)  # kept after an interruption, so that training resumes
            try:
                with tracker.track_stage(_STAGE, tags):
                    _train_trial(trial, files, trial_parent, code_hash, demo=params.is_demo)
            except LookoutError as error:  # such as a learning rate that diverges
                log_message(f"Trial {number} failed: {error}")
                results.append(TrialResult(trial, None, {}, str(error)))
            else:
                bundle, scores = Bundle.open(files.bundle), read_json(files.metrics)
                model = TrainedModel(trial.model, trial.recipe, files, bundle, scores, _STAGE, digests)
                results.append(TrialResult(trial, tracker.log_model_run(model, tags, key), model.metrics))
            shutil.rmtree(files.directory, ignore_errors=True)
        if all(result.error for result in results):
            raise LookoutError(f"every trial failed; {results[0].trial.name}: {results[0].error}")
        rows = [{"trial": r.trial.name, "run_id": r.run_id, "val_map50": r.metrics.get("val_map50")} for r in results]
        tracker.client.log_dict(sweep_id, {"trials": rows}, "trials.json")
    shutil.rmtree(_PACK_DIRECTORY, ignore_errors=True)
    return results


def _train_trial(trial: Trial, files: layout.ModelFiles, parent: Path | None, code_hash: str, *, demo: bool) -> None:
    """Do the work of the preprocess, train, export and evaluate stages, into `files`."""
    train_samples, val_samples = (read_samples(layout.get_manifest_path(split)) for split in ("train", "val"))
    recipe = trial.recipe.resolve_size(train_samples)
    pack_directory = _PACK_DIRECTORY / code_hash / get_pack_name(recipe.input_size, recipe.enhancement)
    pack_samples(train_samples + val_samples, pack_directory, recipe.input_size, recipe.enhancement)
    directories = pack_directory, files.trained, files.directory / "checkpoints"
    with record_training(_STAGE, trial.model, recipe, files.weights) as on_epoch:
        train_detector(recipe, train_samples, val_samples, *directories, parent, demo=demo, on_epoch=on_epoch)
    shutil.rmtree(files.bundle, ignore_errors=True)
    export_model(files, code_hash, exact=True)
    evaluate_model(files)


def _summarise_seeds(runs: list[dict[str, float]]) -> dict[str, Any]:
    summary: dict[str, Any] = {"seeds": len(runs)} | {key: runs[0][f"test_{key}"] for key in ("parameters", "gflops")}
    for score in SCORES:
        if values := [run[f"test_{score}"] for run in runs if f"test_{score}" in run]:
            stdev = statistics.stdev(values) if len(values) > 1 else None
            summary[score] = {"mean": statistics.fmean(values), "stdev": stdev}
    return summary
