"""MLflow runs. A training opens one, and the results of the later stages are added to it."""

import json
import math
import os
import re
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path, PurePosixPath
from typing import Any

import mlflow
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException
from mlflow.utils.mlflow_tags import MLFLOW_RUN_NAME, MLFLOW_RUN_NOTE
from sqlalchemy.exc import SQLAlchemyError

from fire_core.data.split import SPLITS
from fire_core.fingerprint import compute_digest
from pipelines.config.params import load_model_name
from pipelines.tracking.client import check_tracking_server, connect_client, suppress_not_found
from pipelines.tracking.logged_models import log_trained_model
from pipelines.tracking.trained_model import TrainedModel
from pipelines.tracking.training_log import TrainingLog, get_timestamp_ms
from pipelines.workspace import layout
from pipelines.workspace.errors import TransientError, describe_error
from pipelines.workspace.lifecycle import get_workspace_id

SNAPSHOT_ARTIFACT = "workspace"  # the files with which the DVC cache or remote restores a run's data and models

_SNAPSHOT_FILES = (layout.PARAMS, layout.DVC_YAML, layout.DVC_LOCK, layout.INPUTS_DVC, layout.LEDGER)
_KEY_TAG = "lookout.key"  # set last, so a run that has it is complete
_WORKSPACE_TAG = "lookout.workspace"
_TRAINING_ID_TAG = "lookout.training_id"
_EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}  # the default UI is for language models
# MLflow's parameters are immutable, and these are final only when training has ended.
_LATE_PARAMETERS = {"batch", "distil", "backbone", "backbone_weights"}
_CURVE_PREFIX = "training/"  # the val_map50 of training is the torch model's, not the bundle's
_POLL_INTERVAL_SECONDS = 1


class Tracker:
    """Logs runs to one experiment, which it creates or restores."""

    def __init__(self, default_experiment: str | None = None) -> None:
        """The experiment is MLFLOW_EXPERIMENT_NAME, or `default_experiment`, or the `model_name` setting."""
        experiment_name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or default_experiment or load_model_name()
        self._server_uri = check_tracking_server()
        self.client = connect_client(self._server_uri)
        if experiment := self.client.get_experiment_by_name(experiment_name):
            self.experiment_id = experiment.experiment_id
            if experiment.lifecycle_stage == "deleted":
                self.client.restore_experiment(self.experiment_id)
        else:
            directory = layout.MLFLOW_ARTIFACTS / re.sub(r"[^\w-]", "_", experiment_name)[:64]
            location = None if self._server_uri else directory.resolve().as_uri()
            self.experiment_id = self.client.create_experiment(experiment_name, location, _EXPERIMENT_TAGS)

    def create_run(self, name: str, tags: Mapping[str, str], start_time: int | None = None) -> Run:
        """Open a run that `mark_killed_runs` closes if this process dies."""
        common_tags = {_WORKSPACE_TAG: get_workspace_id(), "fire_lookout_version": version("fire-lookout")}
        return self.client.create_run(self.experiment_id, start_time, {**common_tags, **tags}, name)

    def find_finished_run(self, key: str) -> Run | None:
        """Return the newest complete run that was logged under `key`, a hex digest."""
        return next((run for run in self._search_runs(_KEY_TAG, key) if run.info.status == "FINISHED"), None)

    def mark_killed_runs(self) -> None:
        """End this workspace's open runs as KILLED, at their last epoch. The caller must hold the workspace lock."""
        condition = f"= '{get_workspace_id()}'" if self._server_uri else "!= ''"  # the id changes with a move
        query = f"attributes.status = 'RUNNING' AND tags.`{_WORKSPACE_TAG}` {condition}"
        for run in self.client.search_runs([self.experiment_id], query):
            timestamps = [run.info.start_time, *(point.timestamp for point in self._get_loss_curve(run))]
            self.client.set_terminated(run.info.run_id, "KILLED", max(timestamps))

    @contextmanager
    def track_stage(self, stage: str, tags: Mapping[str, str] | None = None) -> Iterator[None]:
        """Stream to a new run any training that `stage` records within the context, and end the run with it.

        MLflow's errors never stop the training: `log_model_run` adds whatever was missed.
        """
        previous_log, stop_event = TrainingLog.read(stage), threading.Event()

        def read_new_log() -> TrainingLog | None:
            log = TrainingLog.read(stage)
            return log if log != previous_log else None

        def stream_epochs() -> None:
            synced_log = None
            while not stop_event.wait(_POLL_INTERVAL_SECONDS):
                if (log := read_new_log()) and log != synced_log:
                    with suppress(MlflowException, SQLAlchemyError):
                        self._sync_training(log, tags or {})
                        synced_log = log

        thread = threading.Thread(target=stream_epochs, daemon=True)
        thread.start()
        error: BaseException | None = None
        try:
            yield
        except BaseException as raised:
            error = raised
            raise
        finally:
            stop_event.set()
            thread.join()
            if log := read_new_log():
                with suppress(MlflowException, SQLAlchemyError):
                    self._end_training(self._sync_training(log, tags or {}), log, error)

    @contextmanager
    def open_parent_run(self, key: str, name: str, tags: Mapping[str, str]) -> Iterator[str]:
        """Yield the id of the finished run with `key`, or of a new run that ends with the context."""
        if run := self.find_finished_run(key):
            yield run.info.run_id
            return
        run_id = self.create_run(name, {**tags, _KEY_TAG: key}).info.run_id
        try:
            yield run_id
        except BaseException as error:
            self.client.set_terminated(run_id, _get_error_status(error))
            raise
        self.client.set_terminated(run_id)

    def log_model_run(self, model: TrainedModel, tags: Mapping[str, str], key: str | None = None) -> str:
        """Add `model`'s results to the run that trained it, unless they are logged under `key`. Return the run id.

        Weights that were not trained in this workspace, or whose run has other results already, get a new run.
        """
        key = key or model.hash_results()
        log = model.read_training_log()
        if log and any(_KEY_TAG in run.data.tags for run in self._search_runs(_TRAINING_ID_TAG, log.training_id)):
            log = None
        if not log and (finished_run := self.find_finished_run(key)):
            return finished_run.info.run_id
        run = self._sync_training(log, {}) if log else self.create_run(model.name, {"model": model.model})
        run_id, info = run.info.run_id, model.bundle.info
        date = time.strftime("%Y-%m-%d %H:%M", time.localtime(run.info.start_time / 1000))
        result_tags = {
            MLFLOW_RUN_NAME: f"{model.name} on {len(info.trained_on):,} images, {date}",
            "demo": str(info.demo).lower(),
            "data_hash": info.data_hash,
            "test_hash": model.hash_test_split(),
            "code_hash": info.code_hash,
            **tags,
        }
        self.client.log_batch(run_id, tags=[RunTag(*item) for item in result_tags.items()])
        self._log_results(run, model)
        self.client.set_terminated(run_id, "FINISHED", log.end_time if log else None)
        self.client.set_tag(run_id, _KEY_TAG, key)
        return run_id

    def _sync_training(self, log: TrainingLog, tags: Mapping[str, str]) -> Run:
        """Return the run of `log`, created if necessary, with every epoch so far."""
        runs = self._search_runs(_TRAINING_ID_TAG, log.training_id)
        run_tags = {_TRAINING_ID_TAG: log.training_id, "model": log.model, **tags}
        run = runs[0] if runs else self.create_run(tags.get(MLFLOW_RUN_NAME, log.model), run_tags, log.start_time)
        self._log_parameters(run, {key: value for key, value in log.parameters.items() if key not in _LATE_PARAMETERS})
        if log.epochs and (first_epoch := int(log.epochs[0][1]["epoch"])) > 1:
            self.client.set_tag(run.info.run_id, "resumed_after_epoch", first_epoch - 1)
        self._log_epochs(run, log.epochs)
        return run

    def _end_training(self, run: Run, log: TrainingLog, error: BaseException | None) -> None:
        if error:
            self._log_parameters(run, log.parameters)
            self.client.set_tag(run.info.run_id, MLFLOW_RUN_NOTE, describe_error(error)[:1000])
        self.client.set_terminated(run.info.run_id, _get_error_status(error) if error else "FINISHED", log.end_time)

    def _log_results(self, run: Run, model: TrainedModel) -> None:
        run_id, timestamp = run.info.run_id, get_timestamp_ms()
        self._log_parameters(run, model.read_effective_parameters())
        self._log_epochs(run, ((run.info.start_time, row) for row in model.read_history()))
        model_id = log_trained_model(self.client, run_id, model).model_id
        datasets = {split: self._log_dataset(run_id, split, model.get_manifest_path(split)) for split in SPLITS}
        metrics = [
            Metric(f"{split}_{key}", value, timestamp, 0, model_id, datasets[split].name, datasets[split].digest)
            for split, scores in model.scores.items()
            for key, value in scores.items()
        ]
        self.client.log_batch(run_id, metrics)
        self._log_files(run_id, model.files.evaluation.rglob("[!.]*"), "evaluation")
        self._log_files(run_id, [model.files.history, model.files.trained / "batch.jpg"], "training")
        self._log_files(run_id, [layout.DATA_REPORT, layout.SPLIT_SUMMARY], "data")
        self._log_files(run_id, _SNAPSHOT_FILES, SNAPSHOT_ARTIFACT)

    def _log_dataset(self, run_id: str, split: str, manifest: Path) -> Dataset:
        """Log a copy of `manifest`, which has each file's digest and labels, as an input of the run."""
        self.client.log_artifact(run_id, str(manifest), "datasets")
        # Of MLflow's built-in source types, "local" passes any URI to download_artifacts. A runs:/ URI works on
        # every client of the store, and after the workspace has moved.
        source = json.dumps({"uri": f"runs:/{run_id}/datasets/{manifest.name}"})
        dataset = Dataset(manifest.stem, compute_digest(manifest.read_bytes())[:16], "local", source)
        self.client.log_inputs(run_id, [DatasetInput(dataset, [InputTag("mlflow.data.context", split)])])
        return dataset

    def _log_parameters(self, run: Run, parameters: Mapping[str, Any]) -> None:
        """Log those of `parameters` that `run` lacks."""
        missing = [Param(key, str(value)) for key, value in parameters.items() if key not in run.data.params]
        self.client.log_batch(run.info.run_id, params=missing)

    def _log_epochs(self, run: Run, epochs: Iterable[tuple[int, dict[str, float]]]) -> None:
        """Log those of `epochs` that `run` lacks."""
        logged_epochs = {point.step for point in self._get_loss_curve(run)}
        metrics = [
            Metric(_CURVE_PREFIX + key, value, timestamp, int(row["epoch"]))
            for timestamp, row in epochs
            for key, value in row.items()
            if row["epoch"] not in logged_epochs and key != "epoch" and math.isfinite(value)
        ]
        self.client.log_batch(run.info.run_id, metrics)

    def _log_files(self, run_id: str, files: Iterable[Path], artifact_directory: str) -> None:
        for file in filter(Path.is_file, files):
            self.client.log_artifact(run_id, str(file), artifact_directory)

    def _get_loss_curve(self, run: Run) -> list[Metric]:
        return self.client.get_metric_history(run.info.run_id, _CURVE_PREFIX + "loss")

    def _search_runs(self, tag: str, hex_digest: str) -> list[Run]:
        return self.client.search_runs([self.experiment_id], f"tags.`{tag}` = '{hex_digest}'")


def _get_error_status(error: BaseException) -> str:
    return "FAILED" if isinstance(error, Exception) else "KILLED"


def fetch_all_pages(search: Callable[..., Any], *arguments: Any) -> list[Any]:
    """Return every result of a paginated MLflow search."""
    page = search(*arguments)
    results = list(page)
    while page.token:
        page = search(*arguments, page_token=page.token)
        results += page
    return results


@contextmanager
def download_run_artifact(client: mlflow.MlflowClient, run_id: str | None, path: str) -> Iterator[Path | None]:
    """Yield a temporary copy of a run's file or directory, or None if it or the run does not exist."""
    parent, exists = PurePosixPath(path).parent.name or None, False
    with suppress_not_found():
        exists = bool(run_id) and any(artifact.path == path for artifact in client.list_artifacts(str(run_id), parent))
    with tempfile.TemporaryDirectory() as directory:
        yield Path(client.download_artifacts(str(run_id), path, directory)) if exists else None


@contextmanager
def translate_mlflow_errors() -> Iterator[None]:
    """Re-raise the errors of MLflow and its database as TransientError."""
    try:
        yield
    except (MlflowException, SQLAlchemyError) as error:
        raise TransientError(f"MLflow: {describe_error(error)[:300]}") from error
