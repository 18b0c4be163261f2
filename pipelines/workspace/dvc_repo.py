"""The workspace's DVC repository: versioning the inputs, reproducing stages, and repair after a kill."""

import json
import logging
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import networkx
import psutil
from dvc.config import Config
from dvc.exceptions import DvcException
from dvc.lock import LockError
from dvc.repo import Repo
from dvc.schema import COMPILED_LOCKFILE_SCHEMA, COMPILED_SINGLE_STAGE_SCHEMA
from dvc.scm import SCM, SCMError
from dvc.utils.serialize import load_yaml
from voluptuous import Invalid

from fire_core.errors import LookoutError
from fire_core.storage import open_atomic
from fire_core.training.gpu_driver import has_gpu_driver
from pipelines.workspace import fork_server, layout
from pipelines.workspace.errors import SUPERVISOR_VARIABLE, StageError, WorkspaceBusyError, describe_error, pop_failure
from pipelines.workspace.files import write_text
from pipelines.workspace.lifecycle import read_dvc_template
from pipelines.workspace.processes import start_fork_server

_SCHEMAS = {layout.DVC_LOCK: COMPILED_LOCKFILE_SCHEMA, layout.INPUTS_DVC: COMPILED_SINGLE_STAGE_SCHEMA}
_BACKUPS = layout.STATE / "spare"
_PATH_LOCKS = Path(".dvc/tmp/rwlock")


def prepare_repository() -> None:
    """Repair DVC's files, and configure DVC to use git only if git can track dvc.lock."""
    for library in ("dvc", "dvc_data", "dvc_objects", "scmrepo"):
        logging.getLogger(library).setLevel(logging.CRITICAL)  # this also hides their progress bars
    try:
        git = SCM(str(Path.cwd()))
        use_git = not git.is_ignored(str(layout.DVC_LOCK.resolve()))
        git.close()
    except SCMError:
        use_git = False
    repair_dvc_files()
    with _translate_dvc_errors():
        config = Config(str(Path(".dvc").resolve()))
        # Only on a change: DVC rewrites the file in place, and it may hold a remote's credentials.
        if config.read("local")["core"].get("no_scm") != (not use_git):
            with config.edit("local") as local_config:
                local_config["core"]["no_scm"] = not use_git


@contextmanager
def open_repository() -> Iterator[Repo]:
    """Open the repository. Do not keep it open: it does not reload params.yaml."""
    with _translate_dvc_errors(), Repo(str(Path.cwd())) as repo:
        repo.scm_context.quiet = True
        yield repo


def version_inputs() -> None:
    """Run `dvc add` on store/inputs, unless it has always been empty, as in the demo."""
    if layout.INPUTS_DVC.exists() or any(path.name != layout.KEEP_NAME for path in layout.INPUTS.glob("*/*")):
        with open_repository() as repo, keep_backup(layout.INPUTS_DVC):
            repo.add(str(layout.INPUTS))


def list_stale_stages() -> list[str]:
    """Return the stages that `dvc status` reports as changed, and store/inputs.dvc if the inputs have."""
    targets = [str(file) for file in (layout.DVC_YAML, layout.INPUTS_DVC) if file.exists()]
    with open_repository() as repo:
        return list(repo.status(targets))


def list_stages() -> list[str]:
    """Return the stages of dvc.yaml in dependency order. One model's stages all precede the next model's."""
    with open_repository() as repo:
        stages = [stage for stage in repo.index.stages if Path(stage.path) == layout.DVC_YAML.resolve()]
        graph = repo.index.graph.subgraph(stages).reverse()
    models = list(dict.fromkeys(["", *(get_stage_model(stage.name) for stage in stages)]))
    sorted_stages = networkx.lexicographical_topological_sort(
        graph, key=lambda stage: (models.index(get_stage_model(stage.name)), stages.index(stage))
    )
    return [stage.name for stage in sorted_stages]


def get_stage_model(stage: str) -> str:
    """Return the MODEL of a stage named STAGE@MODEL, or "" for any other stage."""
    return stage.partition("@")[2]


@contextmanager
def share_stage_imports() -> Iterator[None]:
    """Run the stages that are reproduced within the context in a fork server, where that cannot change a result.

    CUDA does not survive a fork, and an edited dvc.yaml may wrap a stage in a command such as `taskset`.
    """
    if sys.platform != "linux" or has_gpu_driver() or layout.DVC_YAML.read_bytes() != read_dvc_template().encode():
        yield
        return
    with start_fork_server() as address:
        os.environ[fork_server.ADDRESS_VARIABLE] = address
        try:
            yield
        finally:
            del os.environ[fork_server.ADDRESS_VARIABLE]


def reproduce_stage(stage: str, force: bool = False) -> bool:
    """Reproduce `stage` alone if it is stale or `force` is set, and return whether it was reproduced."""
    layout.FAILURE.unlink(missing_ok=True)
    environment = {SUPERVISOR_VARIABLE: str(os.getpid())}
    with open_repository() as repo, keep_backup(layout.DVC_LOCK):
        try:
            return bool(repo.reproduce(stage, single_item=True, force=force, run_env=environment))
        except DvcException as error:
            cause = error.__cause__ or error
            if isinstance(cause, LockError):  # DVC releases its lock while the stage runs, and acquires it again
                raise cause from None
            failure = pop_failure(stage) or StageError(f"stage {stage}: {describe_error(cause)}", stage)
            if failure.error_type is KeyboardInterrupt:  # DVC ignores Ctrl-C while a stage runs
                raise KeyboardInterrupt from None
            raise failure from error


def reproduce_splits() -> None:
    """Reproduce the stages up to `split`, for the commands that need current data and no model."""
    prepare_repository()
    version_inputs()
    stages = list_stages()
    with share_stage_imports():
        for stage in stages[: stages.index("split") + 1]:
            reproduce_stage(stage)


def write_empty_outputs(stage: str) -> None:
    """Create the outputs of `stage`, and the files in them that other stages depend on. DVC cannot skip a stage."""
    with open_repository() as repo:
        outputs = [Path(output.fs_path) for output in repo.stage.get_target(stage).outs]
        dependencies = [Path(dependency.fs_path) for dependency in repo.index.deps]
    for path in {*outputs, *(path for path in dependencies if any(map(path.is_relative_to, outputs)))}:
        write_text(path if path.suffix else path / layout.KEEP_NAME, "{}\n" if path.suffix == ".json" else "")


@contextmanager
def _translate_dvc_errors() -> Iterator[None]:
    try:
        yield
    except LockError as error:
        raise WorkspaceBusyError(f"{Path.cwd()}: a dvc command is working here; wait for it to end") from error
    except DvcException as error:
        raise LookoutError(f"DVC: {describe_error(error)}") from error


@contextmanager
def keep_backup(file: Path) -> Iterator[None]:
    """Back up `file` while DVC rewrites it in place. The backup remains if the block fails; empty means no file."""
    with open_atomic(_BACKUPS / file.name) as backup:
        backup.write(file.read_bytes() if file.exists() else b"")
    yield
    (_BACKUPS / file.name).unlink()


def repair_dvc_files() -> None:
    """Restore DVC files that a kill or a full disk truncated, and delete path locks that no live process holds."""
    for file in _SCHEMAS:
        backup = _BACKUPS / file.name
        if backup.exists() and file.exists() and not _is_valid(file):
            if backup.stat().st_size:
                shutil.move(backup, file)
            else:
                file.unlink()
        backup.unlink(missing_ok=True)
    if _PATH_LOCKS.exists() and not _has_live_lock_holder():
        _PATH_LOCKS.unlink()


def _is_valid(file: Path) -> bool:
    try:
        return file.read_bytes().endswith(b"\n") and bool(_SCHEMAS[file](load_yaml(file)))
    except DvcException, Invalid:
        return False


def _has_live_lock_holder() -> bool:
    """Return whether a holder is still running. DVC checks only the PID, which is often reused after a reboot."""
    try:
        locks = json.loads(_PATH_LOCKS.read_bytes())
    except ValueError:
        return False
    readers = (reader for path_readers in locks.get("read", {}).values() for reader in path_readers)
    pids = {holder["pid"] for holder in (*readers, *locks.get("write", {}).values())}
    lock_time = _PATH_LOCKS.stat().st_mtime
    return bool(pids) and any(
        process.pid in pids and process.info["create_time"] < lock_time and process.info["status"] != "zombie"
        for process in psutil.process_iter(["create_time", "status"])
    )
