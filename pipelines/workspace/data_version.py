"""The current version of the split data: its hashes, summary and ledger."""

from pathlib import Path

from fire_core.errors import LookoutError
from fire_core.fingerprint import compute_digest
from pipelines.workspace import layout
from pipelines.workspace.errors import StageError
from pipelines.workspace.files import copy_file, read_json

_MAX_EMPTY_LEDGER_BYTES = 100  # the header alone


def hash_splits(*splits: str) -> str:
    """Return a digest of the manifests of `splits`, which hold each image's digest and labels."""
    return compute_digest(*(layout.get_manifest_path(split).read_bytes() for split in splits))


def hash_training_data() -> str:
    """Return a digest of the splits that determine a model: train, and val, which sets its thresholds."""
    return hash_splits("train", "val")


def read_dvc_data_version() -> str:
    """Return DVC's hash of store/inputs, or of the demo's data if there are no inputs."""
    from dvc.utils.serialize import load_yaml

    if layout.INPUTS_DVC.exists():
        return load_yaml(layout.INPUTS_DVC)["outs"][0]["md5"]
    outputs = load_yaml(layout.DVC_LOCK)["stages"]["merge"]["outs"]
    return next(output["md5"] for output in outputs if output["path"] == str(layout.DEMO))


def has_detector_data() -> bool:
    """Return False if the train split has footage and no labelled box, so that only the change model can train."""
    summary = read_json(layout.SPLIT_SUMMARY)
    has_footage = summary.get("footage", {}).get("train", {}).get("clips")
    return not has_footage or any(summary["splits"]["train"]["boxes"].values())


def is_stage_needed(stage: str) -> bool:
    """Return False for a detector's stage if there is no data for a detector."""
    is_detector_stage = "@" in stage or stage in ("preprocess", "parent")
    return not is_detector_stage or has_detector_data()


def require_three_splits() -> None:
    """Raise StageError if a split is empty, so that no model is trained that cannot be scored."""
    for name, split in read_json(layout.SPLIT_SUMMARY)["splits"].items():
        if not split["images"]:
            message = f"the {name} split is empty; add more scenes, or change split.ratios or split.file"
            raise StageError(message, "split", LookoutError)


def describe_splits() -> str:
    """Return lines with each split's images and footage, followed by the split stage's notes."""
    summary = read_json(layout.SPLIT_SUMMARY)
    sizes = ", ".join(f"{split['images']:,} {name}" for name, split in summary["splits"].items())
    lines = [f"Images: {sizes}."] if any(split["images"] for split in summary["splits"].values()) else []
    if any(counts["clips"] for counts in summary.get("footage", {}).values()):
        from fire_core.data.footage import describe_footage  # imports OpenCV

        lines += [f"Footage in {name}: {describe_footage(counts)}." for name, counts in summary["footage"].items()]
    return "\n".join([*lines, *summary["notes"]])


def recover_ledger(resplit: int) -> None:
    """Restore a missing ledger from DVC's cache, unless `resplit` differs from the value in dvc.lock.

    DVC does not restore a persistent output before a stage, and a new ledger could assign old test images to train.
    """
    if layout.LEDGER.exists() or not layout.DVC_LOCK.exists():
        return
    from dvc.repo import Repo
    from dvc.utils.serialize import load_yaml

    stage = load_yaml(layout.DVC_LOCK).get("stages", {}).get("split", {})
    output = next((output for output in stage.get("outs", ()) if output["path"] == str(layout.LEDGER)), None)
    if output is None or output["size"] <= _MAX_EMPTY_LEDGER_BYTES:
        return
    if stage["params"][str(layout.PLAN)]["split"]["settings"]["resplit"] != resplit:
        return
    with Repo(str(Path.cwd())) as repo:
        cache_path = Path(repo.cache.local.oid_to_path(output["md5"]))
    if not cache_path.exists():
        raise LookoutError(
            f"{layout.LEDGER}: it is missing, and without it old test images could be trained on; restore it with"
            f" `dvc pull`, or start a new split with --set split.resplit={resplit + 1}"
        )
    copy_file(cache_path, layout.LEDGER)
