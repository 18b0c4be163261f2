"""Restores the data, settings and models that a version was trained with, in its workspace or in an empty one."""

import shutil
import tempfile
import time
from pathlib import Path

from dvc.utils.serialize import load_yaml

from fire_core.errors import LookoutError
from fire_core.fingerprint import compute_digest
from fire_core.logs import log_message
from pipelines.config.params import load_params
from pipelines.promotion.dvc_cache import BACKUP_DIRECTORY, list_snapshot_objects, translate_remote_errors
from pipelines.promotion.log import LOG_FILE
from pipelines.promotion.mirror import read_log
from pipelines.promotion.promote import sync_champion
from pipelines.tracking.client import check_tracking_server
from pipelines.tracking.registry import Registry
from pipelines.tracking.runs import SNAPSHOT_ARTIFACT, download_run_artifact
from pipelines.workspace import dvc_repo, layout
from pipelines.workspace.files import copy_file, read_json, write_json

_REMOTE_NAME = "origin"


def restore_workspace(registry: Registry, version: int | None, remote_url: str | None) -> tuple[int, Path | None]:
    """Restore `version`, or else the champion, and return it with the backup of the replaced state, if there was any.

    Needs the workspace lock. It can be called again after a failure.
    """
    version = version or read_log(registry).champion_version
    if version is None:
        raise LookoutError("the MLflow registry has no champion; name a version")
    with download_run_artifact(registry.client, registry.get_version(version).run_id, SNAPSHOT_ARTIFACT) as snapshot:
        if snapshot is None:
            raise LookoutError(f"version {version}: its MLflow run has no {SNAPSHOT_ARTIFACT}/ files to restore from")
        is_in_place = layout.DVC_LOCK.exists() and _has_history()
        if not is_in_place:
            _require_empty_workspace(snapshot)
        dvc_repo.prepare_repository()
        remote = _configure_remote(remote_url)
        with dvc_repo.open_repository() as repo:
            objects = list_snapshot_objects(repo, snapshot) if is_in_place else None
            needs_remote = objects is None or not all(map(repo.cache.local.exists, objects))
        if needs_remote and not remote:
            raise LookoutError(
                f"DVC's cache lacks files of version {version}, and no DVC remote is set; name it with --remote URL"
            )
        backup_directory = _back_up_state() if is_in_place else None
        _copy_snapshot(snapshot, include_graph=not is_in_place)
    log_message(f"Restoring the data and models of version {version}")
    locked_stages = load_yaml(layout.DVC_LOCK)["stages"]  # a model that the run left out has stages and no files
    targets = [stage for stage in dvc_repo.list_stages() if stage in locked_stages]
    targets += [str(layout.INPUTS_DVC)] if layout.INPUTS_DVC.exists() else []
    try:
        with dvc_repo.open_repository() as repo:
            if needs_remote and remote:
                with translate_remote_errors(remote):
                    repo.fetch(targets)
            # If the cache is complete, the only outputs missing are those that a later release added to dvc.yaml.
            repo.checkout(targets, force=True, allow_missing=not needs_remote)
    finally:
        # The newer ledger stays, or images that were added since could later be assigned to another split.
        if backup_directory and (backup_directory / layout.LEDGER.name).exists():
            copy_file(backup_directory / layout.LEDGER.name, layout.LEDGER)
    sync_champion(registry)
    return version, backup_directory


def _has_history() -> bool:
    """Return whether this workspace has used the registry, unlike one that only has data of its own."""
    return LOG_FILE.exists() or layout.CHAMPION.exists() or not check_tracking_server()


def _back_up_state() -> Path:
    """Add store/inputs to DVC's cache and copy the files that describe the workspace; then detach the sources."""
    dvc_repo.version_inputs()
    BACKUP_DIRECTORY.mkdir(exist_ok=True)
    directory = Path(tempfile.mkdtemp(prefix=time.strftime("%Y-%m-%d-%H%M%S-"), dir=BACKUP_DIRECTORY))
    for file in filter(Path.exists, (layout.PARAMS, layout.DVC_LOCK, layout.INPUTS_DVC, layout.LEDGER, layout.ORIGINS)):
        shutil.copyfile(file, directory / file.name)
    layout.ORIGINS.unlink(missing_ok=True)  # or the next command would copy today's data over the restored data
    return BACKUP_DIRECTORY / directory.name


def _require_empty_workspace(snapshot: Path) -> None:
    if layout.DVC_LOCK.exists():
        is_retry = layout.DVC_LOCK.read_bytes() == (snapshot / layout.DVC_LOCK.name).read_bytes()
        if is_retry and layout.PARAMS.read_bytes() == (snapshot / layout.PARAMS.name).read_bytes():
            return
    elif not (params := load_params()).sources and not params.models:
        return
    raise LookoutError(f"{Path.cwd()}: this workspace has data or settings of its own; restore into an empty directory")


def _configure_remote(url: str | None) -> str | None:
    with dvc_repo.open_repository() as repo:
        if url:
            with repo.config.edit("local" if "@" in url else None) as config:  # git never sees a password
                config["core"]["remote"] = _REMOTE_NAME
                config["remote"].setdefault(_REMOTE_NAME, {})["url"] = url if ":" in url else str(Path(url).resolve())
        return _REMOTE_NAME if url else repo.config["core"].get("remote")


def _copy_snapshot(snapshot: Path, *, include_graph: bool) -> None:
    """Copy the snapshot's files into the workspace, except the ledger, which DVC restores."""
    for file in (layout.DVC_LOCK, layout.PARAMS, layout.INPUTS_DVC):
        if (snapshot / file.name).exists():
            copy_file(snapshot / file.name, file)
    if include_graph:
        copy_file(snapshot / layout.DVC_YAML.name, layout.DVC_YAML)
        # dvc.yaml is that release's template, not a user's edit that upgrades must keep.
        write_json(layout.MARKER, read_json(layout.MARKER) | {"graph": compute_digest(layout.DVC_YAML.read_bytes())})
