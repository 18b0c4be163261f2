"""Frees disk space, without touching the champion or its predecessor."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from mlflow.entities import LoggedModel
from mlflow.entities.model_registry import ModelVersion
from mlflow.utils.file_utils import local_file_uri_to_path

from fire_core.inference.bundle import CHANGE
from fire_core.inference.file_names import CHANGE_WEIGHTS_FILE
from pipelines.config.params import Params
from pipelines.config.warm_start import get_parent_version
from pipelines.promotion.dvc_cache import find_unreferenced_objects
from pipelines.promotion.log import PromotionLog
from pipelines.promotion.mirror import read_log
from pipelines.promotion.versions import COMPOSITION_TAG
from pipelines.serving.bento import BENTO_NAME
from pipelines.tracking.registry import RUN_BUNDLE_DIRECTORY, Registry
from pipelines.tracking.runs import fetch_all_pages
from pipelines.tracking.trained_model import IDENTITY_TAG
from pipelines.workspace import layout
from pipelines.workspace.disk import find_temporary_files, get_size_bytes, remove_path
from pipelines.workspace.files import is_within, read_linked_version
from pipelines.workspace.lifecycle import get_champion_lock

Plan = dict[str, list[Path]]  # the paths to delete, by kind

_BENTO_DIRECTORY = layout.BENTOML_HOME / "bentos" / BENTO_NAME


def prune_after_run(models: Collection[str]) -> None:
    """Delete the checkpoints of finished trainings, and old bentos."""
    with get_champion_lock():
        _delete_paths(_plan_routine_cleanup(models, _get_protected_versions(PromotionLog.load())))


def prune_workspace(registry: Registry, params: Params, keep: int, *, dry_run: bool) -> dict[str, dict[str, int]]:
    """Delete what nothing needs, and return the count and the bytes of each kind. Needs the workspace lock."""
    # This may query a remote, so the champion lock is not held yet.
    dvc_objects = find_unreferenced_objects(registry, _get_protected_versions(read_log(registry), registry))
    with get_champion_lock():
        log, entries = read_log(registry), registry.list_versions()
        protected = _get_protected_versions(log, registry)
        required = {*protected, get_parent_version(params.warm_start, params.parent)}
        old = [entry for entry in entries[: max(0, len(entries) - keep)] if int(entry.version) not in required]
        logged_models = _find_unneeded_logged_models(registry, log, entries, old)
        plan = _plan_routine_cleanup(params.models, protected) | {
            "model copies": [layout.REGISTERED / str(entry.version) for entry in old if registry.has_local_copy(entry)]
            + list(RUN_BUNDLE_DIRECTORY.glob("*")),
            "MLflow models": [_get_artifact_path(model) for model in logged_models],
            "DVC cache": dvc_objects,
            "old logs": list(layout.LOGS.glob("*.log.1")),
            "partial files": find_temporary_files(),
        }
        freed = {kind: {"count": len(paths), "bytes": sum(map(get_size_bytes, paths))} for kind, paths in plan.items()}
        if not dry_run:
            _delete_logged_models(registry, logged_models, old)
            _delete_paths(plan)
    return freed


def _get_protected_versions(log: PromotionLog, registry: Registry | None = None) -> set[int]:
    """Return the champion, its predecessor, and the version that models/champion names if it lags behind the log.

    With `registry`, predecessors that were deleted from it are skipped, as a rollback skips them.
    """
    predecessors = log.champion.predecessors if log.champion else []
    if registry:
        registered = {int(entry.version) for entry in registry.list_versions()}
        predecessors = [version for version in predecessors if version in registered]
    return set(filter(None, (log.champion_version, *predecessors[-1:], read_linked_version())))


def _find_unneeded_logged_models(
    registry: Registry, log: PromotionLog, entries: list[ModelVersion], old: list[ModelVersion]
) -> list[LoggedModel]:
    """Return the models in this workspace's MLflow store that are no newer than `old` and were never the champion."""
    if not old:
        return []
    aliased = set(map(str, registry.client.get_registered_model(registry.model_name).aliases.values()))
    old_numbers = {entry.version for entry in old if str(entry.version) not in aliased}
    required_uris = {record.source_uri for record in log.records} | {
        entry.source
        for entry in fetch_all_pages(registry.client.search_model_versions)  # also those of other registered models
        if entry.name != registry.model_name or entry.version not in old_numbers
    }
    # The latest run's models are kept, even with --keep 0.
    cutoff = min(old[-1].creation_timestamp, entries[-2].creation_timestamp if len(entries) > 1 else 0)
    experiment_ids = [registry.tracker.experiment_id]
    for suffix in ("sweep", "ablation"):
        if experiment := registry.client.get_experiment_by_name(f"{registry.model_name}-{suffix}"):
            experiment_ids.append(experiment.experiment_id)
    return [
        model
        for model in fetch_all_pages(registry.client.search_logged_models, experiment_ids)
        if model.creation_timestamp <= cutoff
        and model.model_uri not in required_uris
        and is_within(_get_artifact_path(model), layout.MLFLOW_ARTIFACTS)
    ]


def _get_artifact_path(model: LoggedModel) -> Path:
    return Path(os.sep, local_file_uri_to_path(model.artifact_location))


def _delete_logged_models(registry: Registry, models: list[LoggedModel], entries: list[ModelVersion]) -> None:
    """Mark the versions of `models` as pruned. Without its identity tag, a model that returns is registered anew."""
    client, model_uris = registry.client, {model.model_uri for model in models}
    for entry in entries:
        if entry.source in model_uris:
            for key in entry.tags.keys() & {IDENTITY_TAG, COMPOSITION_TAG}:
                client.delete_model_version_tag(entry.name, str(entry.version), key)
            client.set_model_version_tag(entry.name, str(entry.version), "pruned", "true")
    for model in models:
        client.delete_logged_model(model.model_id)


def _plan_routine_cleanup(models: Collection[str], protected: set[int]) -> Plan:
    # DVC deletes the weights before it trains again, so a model that has weights has finished.
    unfinished = {model for model in models if not layout.ModelFiles.from_name(model).weights.exists()}
    if not (layout.ModelFiles(layout.CHANGE).trained / CHANGE_WEIGHTS_FILE).exists():
        unfinished.add(f"_{CHANGE}")  # the name of its checkpoint directory
    checkpoints = [directory for directory in layout.CHECKPOINTS.glob("*") if directory.name not in unfinished]
    return {"checkpoints": checkpoints, "bentos": _find_old_bentos(protected)}


def _find_old_bentos(protected: set[int]) -> list[Path]:
    if Path(os.environ["BENTOML_HOME"]).resolve() != layout.BENTOML_HOME.resolve():
        return []  # other workspaces may keep their bentos in that store, under the same name
    matches = {directory: re.match(r"v(\d+)-", directory.name) for directory in _BENTO_DIRECTORY.glob("v*")}
    return [directory for directory, match in matches.items() if match and int(match[1]) not in protected]


def _delete_paths(plan: Plan) -> None:
    for paths in plan.values():
        for path in paths:
            remove_path(path)
