"""What changed in the sources between runs, and which sources need attention."""

import shutil
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from fire_core.data.inventory import DataDiff, Inventory, diff_inventories
from fire_core.errors import LookoutError
from pipelines.config.inputs import find_missing_sources
from pipelines.config.params import Params
from pipelines.workspace import layout
from pipelines.workspace.files import write_text

_INVENTORY = layout.DATA_CHANGES / "inventory.json"  # at the end of the last completed run
_LAST_DIFF = layout.DATA_CHANGES / "last.json"
_DIFF_NAME_FORMAT, _DIFF_PATTERN = "%Y%m%dT%H%M%SZ.json", "*Z.json"  # one for each run whose diff is not empty


@dataclass(frozen=True)
class DataChanges:
    """The state of the sources in one run. A failed run saves nothing, so the next run reports its diff."""

    diff: DataDiff
    inventory: Inventory
    missing_sources: dict[str, str]  # the origin directory, by source

    def save(self) -> None:
        """Store the diff, and make the inventory the baseline of the next run."""
        if self.diff.describe():
            name = time.strftime(_DIFF_NAME_FORMAT, time.gmtime())
            write_text(layout.DATA_CHANGES / name, self.diff.model_dump_json())
        write_text(_LAST_DIFF, self.diff.model_dump_json())
        write_text(_INVENTORY, self.inventory.model_dump_json())

    def describe_missing_sources(self) -> dict[str, str]:
        """Return a sentence for each source whose origin is missing or empty."""
        return {
            name: f"Source {name} is missing: {origin} is gone or empty, so the workspace's last copy is used."
            for name, origin in self.missing_sources.items()
        }

    def describe_unlabelled_images(self) -> dict[str, str]:
        """Return a sentence for each source with images that are skipped for having no label."""
        return {
            name: f"Source {name} has {count:,} unlabelled {'image' if count == 1 else 'images'}, not used in training."
            for name, count in self.inventory.count_unlabelled().items()
        }

    def describe(self) -> list[str]:
        """Return a sentence with the diff's counts, if any, and one for each problem."""
        lines = [f"Data changes: {counts}."] if (counts := self.diff.describe()) else []
        return [*lines, *self.describe_missing_sources().values(), *self.describe_unlabelled_images().values()]


def ensure_baseline() -> None:
    """Take the current merged data as the baseline, in a workspace whose earlier runs stored none."""
    if not _INVENTORY.exists():
        has_trained_on_sources = layout.CHAMPION.exists() and not any(layout.DEMO.glob("*"))
        inventory = Inventory.from_merged(layout.MERGED) if has_trained_on_sources else Inventory()
        write_text(_INVENTORY, inventory.model_dump_json())


def compute_data_changes(params: Params, *, is_idle: bool = False) -> DataChanges:
    """Compare the merge stage's output with the baseline. If `is_idle`, they are known to be equal."""
    ensure_baseline()
    baseline = Inventory.model_validate_json(_INVENTORY.read_bytes())
    if is_idle:
        return DataChanges(DataDiff(), baseline, find_missing_sources(params))
    inventory = Inventory() if params.is_demo else Inventory.from_merged(layout.MERGED)  # the demo has no source
    return DataChanges(diff_inventories(baseline, inventory), inventory, find_missing_sources(params))


def read_last_diff() -> DataDiff:
    """Return the diff of the last completed run."""
    if not _LAST_DIFF.exists():
        raise LookoutError(f"{Path.cwd()}: no run has stored a data diff yet; `lookout run` does")
    return DataDiff.model_validate_json(_LAST_DIFF.read_bytes())


def find_newest_diff_file() -> Path | None:
    """Return the file of the newest diff that is not empty."""
    return max(layout.DATA_CHANGES.glob(_DIFF_PATTERN), default=None)


def read_version_inventory(version: int) -> Inventory:
    """Return the inventory of the data that `version` was trained from, which its run's dvc.lock identifies."""
    from dvc.utils.serialize import load_yaml
    from dvc_data.hashfile.hash_info import HashInfo
    from dvc_data.hashfile.tree import Tree

    from pipelines.promotion.dvc_cache import translate_remote_errors
    from pipelines.tracking.registry import Registry
    from pipelines.tracking.runs import SNAPSHOT_ARTIFACT, download_run_artifact, translate_mlflow_errors
    from pipelines.workspace.dvc_repo import open_repository, prepare_repository

    with translate_mlflow_errors():
        registry = Registry()
        run_id = registry.get_version(version).run_id
        with download_run_artifact(registry.client, run_id, f"{SNAPSHOT_ARTIFACT}/{layout.DVC_LOCK}") as lock_file:
            if lock_file is None:
                raise LookoutError(f"version {version}: its MLflow run does not record its data")
            outputs = load_yaml(lock_file)["stages"]["merge"]["outs"]
    tree_hash = HashInfo("md5", next(output["md5"] for output in outputs if output["path"] == str(layout.MERGED)))
    prepare_repository()
    with open_repository() as repo, tempfile.TemporaryDirectory() as directory:
        cache = repo.cache.local

        def require_cached(hash_info: HashInfo) -> str:
            if not cache.exists(hash_info.value) and (remote := repo.config["core"].get("remote")):
                with translate_remote_errors(remote):
                    repo.cloud.pull([hash_info])
            if not cache.exists(hash_info.value):
                raise LookoutError(f"version {version}: its data is in neither DVC's cache nor a default remote")
            return cache.oid_to_path(hash_info.value)

        require_cached(tree_hash)
        for path_parts, _, file_hash in Tree.load(cache, tree_hash):
            if len(path_parts) == 1:  # the manifests
                shutil.copyfile(require_cached(file_hash), Path(directory, *path_parts))
        return Inventory.from_merged(Path(directory))
