"""MLflow's registered versions, and the copies of their bundles in models/, which fire_core reads."""

import shutil
import tempfile
from collections.abc import Mapping

from mlflow.entities import LoggedModel, Run
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from fire_core.errors import LookoutError
from fire_core.inference.bundle import Bundle
from fire_core.storage import get_temporary_path
from pipelines.config.params import Params, load_model_name, validate_settings
from pipelines.tracking.client import suppress_not_found
from pipelines.tracking.logged_models import download_bundle, find_logged_model, log_bundle, log_trained_model
from pipelines.tracking.runs import Tracker, fetch_all_pages
from pipelines.tracking.trained_model import IDENTITY_TAG, TrainedModel
from pipelines.workspace import layout
from pipelines.workspace.files import write_text
from pipelines.workspace.lifecycle import get_champion_lock

CHAMPION_ALIAS = "champion"
RUN_BUNDLE_DIRECTORY = layout.CACHE / "run-bundles"

# A file for each copy in models/. A number alone does not identify a version, since the registry can be replaced.
_SOURCE_URI_DIRECTORY = layout.STATE / "registered"


class Registry:
    """One registered model, which it creates if necessary."""

    def __init__(self, model_name: str | None = None) -> None:
        """`model_name` overrides the setting of that name."""
        self.model_name = validate_settings(Params, {"model_name": model_name or load_model_name()}, "").model_name
        self.tracker = Tracker(self.model_name)
        self.client = self.tracker.client
        with suppress_not_found():
            self.client.get_registered_model(self.model_name)
            return
        self.client.create_registered_model(self.model_name, description="Forest smoke and fire detector")

    def list_versions(self) -> list[ModelVersion]:
        """Return every version, oldest first."""
        entries = fetch_all_pages(self.client.search_model_versions, f"name = '{self.model_name}'")
        return sorted(entries, key=lambda entry: int(entry.version))

    def find_versions(self, tag_key: str, hex_digest: str) -> list[ModelVersion]:
        """Return the versions whose tag `tag_key` is `hex_digest`."""
        return self.client.search_model_versions(f"name = '{self.model_name}' AND tags.`{tag_key}` = '{hex_digest}'")

    def get_version(self, version: int | None) -> ModelVersion:
        """Return the registry's entry for `version`, or raise LookoutError."""
        with suppress_not_found():
            return self.client.get_model_version(self.model_name, str(version))
        raise LookoutError(f"there is no model version {version}; `lookout compare` lists them")

    def find_run(self, run_id: str | None) -> Run | None:
        """Return the run `run_id`, which may be marked as deleted, or None if it does not exist."""
        with suppress_not_found():
            return self.client.get_run(run_id) if run_id else None
        return None

    @staticmethod
    def get_version_number(bundle: Bundle) -> int:
        """Return the version of a registered bundle."""
        assert bundle.info.version is not None, "the bundle is not a registered one"
        return bundle.info.version

    def find_bundle(self, model: TrainedModel) -> Bundle | None:
        """Return the registered bundle of `model`, or None."""
        matches = self.find_versions(IDENTITY_TAG, model.hash_identity())
        return self.fetch_bundle(int(matches[0].version)) if matches else None

    def register_model(self, model: TrainedModel, run_id: str) -> Bundle:
        """Register `model`, whose results are in the run `run_id`, as a new version."""
        run = self.client.get_run(run_id)
        return self._create_version(
            run, find_logged_model(self.client, run) or log_trained_model(self.client, run_id, model)
        )

    def register_run(self, run_id: str) -> Bundle:
        """Return the version of the model that the run `run_id` trained, after registering it if necessary."""
        run = self._get_run(run_id)
        # Earlier releases logged only the registered models, and without tags.
        entries = [entry for entry in self.list_versions() if entry.run_id == run_id and IDENTITY_TAG in entry.tags]
        if not entries:
            logged_model = self._get_logged_model(run)
            entries = self.find_versions(IDENTITY_TAG, logged_model.tags[IDENTITY_TAG])
        return self.fetch_bundle(int(entries[0].version)) if entries else self._create_version(run, logged_model)

    def register_bundle(self, bundle: Bundle, run_id: str | None, tags: Mapping[str, str]) -> Bundle:
        """Log `bundle` to the run `run_id`, or to a new run if it is None, and register it as a new version."""
        run = self.client.get_run(run_id) if run_id else self.tracker.create_run(f"from {bundle.info.name}", {})
        logged_model = log_bundle(self.client, run, bundle.info.architecture, bundle, tags)
        if not run_id:
            self.client.set_terminated(run.info.run_id)
        return self._create_version(run, logged_model)

    def fetch_run_bundle(self, run_id: str) -> Bundle:
        """Return the bundle that the run `run_id` trained, from the workspace's cache, without registering it."""
        logged_model = self._get_logged_model(self._get_run(run_id))
        directory = RUN_BUNDLE_DIRECTORY / logged_model.model_id
        with get_champion_lock():
            if not directory.exists():
                download_bundle(logged_model.model_uri, get_temporary_path(directory))
                get_temporary_path(directory).rename(directory)
        return Bundle.open(directory)

    def fetch_bundle(self, version: int) -> Bundle:
        """Return the version's bundle in models/, after downloading it if necessary."""
        entry = self.get_version(version)
        if not self.has_local_copy(entry):
            with get_champion_lock():
                if not self.has_local_copy(entry):
                    self._download_bundle(entry)
        return Bundle.open(layout.REGISTERED / str(version))

    def _download_bundle(self, entry: ModelVersion) -> None:
        if "pruned" in entry.tags:
            raise LookoutError(f"model version {entry.version}: `lookout prune` has deleted its files")
        directory = layout.REGISTERED / str(entry.version)
        download_bundle(f"models:/{self.model_name}/{entry.version}", get_temporary_path(directory), int(entry.version))
        if directory.exists():  # another registry's version of the same number
            backup_directory = layout.REGISTERED / "displaced"
            backup_directory.mkdir(exist_ok=True)
            shutil.move(directory, tempfile.mkdtemp(dir=backup_directory))
        write_text(_SOURCE_URI_DIRECTORY / directory.name, str(entry.source))
        get_temporary_path(directory).rename(directory)

    def has_local_copy(self, entry: ModelVersion) -> bool:
        """Return whether models/ holds this registry's version `entry`."""
        return (layout.REGISTERED / str(entry.version)).is_dir() and _read_source_uri(entry.version) == entry.source

    def is_foreign(self, version: int) -> bool:
        """Return whether models/VERSION came from another registry."""
        return _read_source_uri(version) not in {None, *(entry.source for entry in self.list_versions())}

    def _create_version(self, run: Run, logged_model: LoggedModel) -> Bundle:
        run_id, tags = run.info.run_id, logged_model.tags
        entry = self.client.create_model_version(
            self.model_name, logged_model.model_uri, run_id, tags, model_id=logged_model.model_id
        )
        self.client.update_run(run_id, name=f"v{entry.version}: {run.info.run_name}")
        return self.fetch_bundle(int(entry.version))

    def _get_run(self, run_id: str) -> Run:
        try:
            run = self.client.get_run(run_id)
        except MlflowException as error:
            if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
                raise
            raise LookoutError(f"there is no MLflow run {run_id}") from error
        if run.info.lifecycle_stage == "deleted":
            raise LookoutError(f"MLflow run {run_id} is deleted; restore it first")
        return run

    def _get_logged_model(self, run: Run) -> LoggedModel:
        if logged_model := find_logged_model(self.client, run):
            return logged_model
        raise LookoutError(f"MLflow run {run.info.run_id} has no model: it logged none, or `lookout prune` deleted it")


def _read_source_uri(version: int | str) -> str | None:
    file = _SOURCE_URI_DIRECTORY / str(version)
    return file.read_text() if file.exists() else None
