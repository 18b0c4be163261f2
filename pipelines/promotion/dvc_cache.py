"""Pushes the DVC objects that MLflow's runs reference, and finds the cached objects that can be deleted."""

import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from dvc.repo import Repo
from dvc.utils.serialize import load_yaml
from dvc_data.hashfile.hash_info import HashInfo
from dvc_data.hashfile.tree import Tree
from mlflow.entities import ViewType

from fire_core.fingerprint import compute_digest
from pipelines.tracking.registry import Registry
from pipelines.tracking.runs import SNAPSHOT_ARTIFACT, download_run_artifact, fetch_all_pages
from pipelines.workspace import layout
from pipelines.workspace.dvc_repo import open_repository
from pipelines.workspace.errors import TransientError, describe_error
from pipelines.workspace.files import is_within, read_json, write_json

BACKUP_DIRECTORY = layout.STATE / "before-restore"  # a snapshot for each `data restore` in place

_PUSHED_RUNS_FILE = layout.STATE / "pushed.json"


def push_to_remote(registry: Registry) -> str | None:
    """Push to the default remote, if there is one, and return its name.

    Versions that were registered before the remote was set, or while it was down, have their data pushed too.
    """
    with open_repository() as repo:
        remote = repo.config["core"].get("remote")
        if not remote:
            return None
        remote_key = compute_digest(str(repo.config["remote"].get(remote, {}).get("url")))
        pushed = read_json(_PUSHED_RUNS_FILE).get(remote_key, [])
        runs = [entry.run_id for entry in registry.list_versions() if entry.run_id and entry.run_id not in pushed]
        cached_objects = {oid for oid in _list_run_objects(repo, registry, runs) if repo.cache.local.exists(oid)}
        with translate_remote_errors(remote):
            repo.push()
            if cached_objects and repo.cloud.push([HashInfo("md5", oid) for oid in cached_objects]).failed:
                raise TransientError("some files could not be uploaded")
        write_json(_PUSHED_RUNS_FILE, {remote_key: pushed + runs})
        return remote


def find_unreferenced_objects(registry: Registry, protected: Collection[int]) -> list[Path]:
    """Return the cache files that no commit, workspace file or `protected` version needs, and no run would lose."""
    with open_repository() as repo:
        cache = repo.cache.local
        if not is_within(Path(cache.path), Path(".dvc")):
            return []  # other projects may use that cache
        used = [*repo.used_objs(force=True).values()]
        if not repo.config["core"].get("no_scm") and not repo.scm.no_commits:
            # A commit can hold dvc.yaml without params.yaml. No checkout of it would work either.
            used += repo.used_objs(all_commits=True, all_experiments=True, force=True, skip_failed=True).values()
        referenced = {entry.value for entries in used for entry in entries}
        referenced |= _list_run_objects(repo, registry, [registry.get_version(version).run_id for version in protected])
        referenced.update(*(list_snapshot_objects(repo, backup) for backup in BACKUP_DIRECTORY.glob("*")))
        # Directory listings are kept: they are small, and the only local record of a directory's contents.
        unreferenced = {oid for oid in cache.all() if oid not in referenced and not oid.endswith(".dir")}
        if not unreferenced:
            return []

        client = registry.client
        experiments = [
            experiment.experiment_id for experiment in fetch_all_pages(client.search_experiments, ViewType.ALL)
        ]
        runs = fetch_all_pages(client.search_runs, experiments, "tags.`lookout.key` != ''", ViewType.ALL)
        run_objects = _list_run_objects(repo, registry, [run.info.run_id for run in runs])
        for directory in layout.MLFLOW_ARTIFACTS.glob(
            f"*/*/artifacts/{SNAPSHOT_ARTIFACT}"
        ):  # from before a move to a server
            run_objects |= list_snapshot_objects(repo, directory)
        run_objects &= unreferenced
        if run_objects and (remote := repo.config["core"].get("remote")):
            with translate_remote_errors(remote):
                run_objects -= set(repo.cloud.get_remote_odb().list_oids_exists(run_objects))
        return [Path(cache.oid_to_path(oid)) for oid in sorted(unreferenced - run_objects)]


@contextmanager
def translate_remote_errors(remote: str) -> Iterator[None]:
    """Re-raise any exception as a TransientError that names `remote`."""
    warnings.filterwarnings("ignore", "coroutine .* was never awaited")  # s3fs leaves some behind when it fails
    try:
        yield
    except Exception as error:  # each storage backend has its own exception types
        raise TransientError(f"DVC remote {remote}: {describe_error(error)[:300]}") from error


def _list_run_objects(repo: Repo, registry: Registry, run_ids: Collection[str | None]) -> set[str]:
    objects: set[str] = set()
    for run_id in run_ids:
        with download_run_artifact(registry.client, run_id, SNAPSHOT_ARTIFACT) as directory:
            if directory:
                objects |= list_snapshot_objects(repo, directory)
    return objects


def list_snapshot_objects(repo: Repo, directory: Path) -> set[str]:
    """Return the objects that the snapshot in `directory` references, as far as its listings are in the cache."""
    lock, pointer = directory / layout.DVC_LOCK.name, directory / layout.INPUTS_DVC.name
    stages = [*load_yaml(lock)["stages"].values()] if lock.exists() else []
    stages += [load_yaml(pointer)] if pointer.exists() else []
    uncached_paths = {out.def_path for out in repo.index.outs if not out.use_cache}
    outputs = [out for stage in stages for out in stage.get("outs", ()) if out["path"] not in uncached_paths]
    objects = {out["md5"] for out in outputs if "md5" in out}
    for oid in [oid for oid in objects if oid.endswith(".dir") and repo.cache.local.exists(oid)]:
        objects |= {entry.value for _, _, entry in Tree.load(repo.cache.local, HashInfo("md5", oid))}
    return objects
