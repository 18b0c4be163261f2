"""Store bundles in MLflow as pyfunc models, and read them back."""

import tempfile
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path

import mlflow
from mlflow.entities import LoggedModel, LoggedModelOutput, LoggedModelStatus, Run
from mlflow.types import ParamSchema, ParamSpec

import fire_core
from fire_core.inference.bundle import Bundle
from pipelines.serving.bento import RUNTIME_PACKAGES
from pipelines.tracking.client import suppress_not_found
from pipelines.tracking.trained_model import IDENTITY_TAG, PARENT_WEIGHTS_TAG, TRAINING_TAG, TrainedModel

_PARAMETER_SCHEMA = ParamSchema([ParamSpec("threshold", "double", None), ParamSpec("frame_interval", "double", 60.0)])


def log_trained_model(client: mlflow.MlflowClient, run_id: str, model: TrainedModel) -> LoggedModel:
    """Log `model`'s bundle with its scores, and with the tags that a version registered from it will have."""
    tags = model.build_version_tags()
    component_tags = {key: tags[key] for key in (TRAINING_TAG, PARENT_WEIGHTS_TAG)} | {"run_id": run_id}
    with tempfile.TemporaryDirectory() as directory:
        tags_by_component = dict.fromkeys(model.bundle.info.components, component_tags)
        bundle = model.bundle.copy_to(Path(directory), tags_by_component, metrics=model.metrics)
        return log_bundle(client, client.get_run(run_id), model.model, bundle, tags)


def log_bundle(
    client: mlflow.MlflowClient, run: Run, name: str, bundle: Bundle, tags: Mapping[str, str]
) -> LoggedModel:
    """Log `bundle` as an output of `run`.

    `mlflow.pyfunc.log_model` is not used: it needs an active run, and leaving that overwrites the run's end time.
    """
    info, run_id = bundle.info, run.info.run_id
    tags = {**tags, "architecture": info.architecture, "demo": str(info.demo).lower(), "data_hash": info.data_hash}
    logged_model = client.create_logged_model(run.info.experiment_id, name, run_id, dict(tags), run.data.params)
    model_id = logged_model.model_id
    metadata = mlflow.models.Model(run_id=run_id, model_id=model_id, model_uuid=model_id)
    with tempfile.TemporaryDirectory() as directory:
        model_directory = Path(directory, "model")
        mlflow.pyfunc.save_model(
            model_directory,
            mlflow_model=metadata,
            python_model=str(Path(__file__).with_name("pyfunc.py")),
            artifacts={"bundle": str(bundle.copy_to(Path(directory, "bundle"), version=None).directory)},
            # With the library's code included, no package index is asked for this project's name.
            code_paths=[str(Path(fire_core.__file__).parent)],
            pip_requirements=[f"{package}=={version(package)}" for package in RUNTIME_PACKAGES],
        )
        # MLflow infers the input from predict's type hint, but parameters only by running the model on an example.
        metadata.signature.params = _PARAMETER_SCHEMA
        metadata.save(str(model_directory / "MLmodel"))
        client.log_model_artifacts(model_id, str(model_directory))
    logged_model = client.finalize_logged_model(model_id, LoggedModelStatus.READY)
    client.log_outputs(run_id, [LoggedModelOutput(model_id, step=0)])
    return logged_model


def find_logged_model(client: mlflow.MlflowClient, run: Run) -> LoggedModel | None:
    """Return the model that `log_trained_model` logged to `run`, or None if there is none or it was deleted."""
    for output in run.outputs.model_outputs if run.outputs else ():
        with suppress_not_found():
            if IDENTITY_TAG in (logged_model := client.get_logged_model(output.model_id)).tags:
                return logged_model
    return None


def download_bundle(model_uri: str, output_directory: Path, version_number: int | None = None) -> None:
    """Copy the bundle of the model at `model_uri` to `output_directory`."""
    with tempfile.TemporaryDirectory() as directory:
        model_directory = mlflow.artifacts.download_artifacts(model_uri, dst_path=directory)
        Bundle.open(Path(model_directory, "artifacts", "bundle")).copy_to(output_directory, version=version_number)
