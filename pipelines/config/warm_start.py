"""Resolve and check the `warm_start` setting: the weights that training starts from."""

from collections.abc import Mapping
from pathlib import Path

from fire_core.errors import LookoutError
from fire_core.inference.bundle import INFO_FILE, Bundle, ModelInfo, read_model_info
from fire_core.settings import Settings
from fire_core.training.recipe import Recipe
from pipelines.workspace import layout


class Parent(Settings):
    """The version that `warm_start: champion` resolved to. A run writes it."""

    version: int | None = None  # none if there was no champion trained on real data
    data: str | None = None  # the hash of the training data when it was chosen


def resolve_parent(parent: Parent, warm_start: int | str, champion: Bundle | None, data_hash: str) -> Parent:
    """Choose the warm-start parent. It changes only with the training data, or each promotion would retrain."""
    if warm_start != "champion":
        return Parent()
    if parent.data == data_hash:
        return parent
    return Parent(version=champion.info.version if champion and not champion.info.demo else None, data=data_hash)


def get_parent_version(warm_start: int | str, parent: Parent) -> int | None:
    """Return the version that `warm_start` names, or None if it is off or a path."""
    return parent.version if warm_start == "champion" else warm_start if isinstance(warm_start, int) else None


def get_weights_path(warm_start: int | str) -> Path | None:
    """Return the weights file if `warm_start` is a path, otherwise None."""
    if isinstance(warm_start, int) or warm_start in ("off", "champion"):
        return None
    path = Path(warm_start).expanduser()
    return path / layout.WEIGHTS_NAME if path.is_dir() else path


def get_parent_weights(warm_start: int | str, parent: Parent) -> Path | None:
    """Return the weights file to start from, or None."""
    version = get_parent_version(warm_start, parent)
    return get_weights_path(warm_start) if version is None else layout.REGISTERED / str(version) / layout.WEIGHTS_NAME


def read_parent_info(weights: Path) -> ModelInfo:
    """Read the metadata of `weights`, naming the setting in any error."""
    try:
        return read_model_info(weights)
    except LookoutError as error:
        raise LookoutError(f"warm_start: {error}") from error


def check_warm_start(warm_start: int | str, models: Mapping[str, Recipe]) -> None:
    """Raise LookoutError unless `warm_start` can be the parent of at least one of `models`."""
    weights = get_parent_weights(warm_start, Parent())
    if weights is None:
        return
    if not weights.is_file():
        raise LookoutError(f"warm_start: {warm_start} is not off, champion, a version, a bundle or a safetensors file")
    parent = Bundle.open(weights.parent).info if (weights.parent / INFO_FILE).exists() else read_parent_info(weights)
    if parent.demo:
        raise LookoutError(f"warm_start: {warm_start} is a demo model, which is never a parent")
    architecture = parent.architecture.partition("+")[0]  # a bundle's name lists its other components too
    if all(recipe.architecture != architecture for recipe in models.values()):
        raise LookoutError(f"warm_start: {warm_start} is a {architecture}, and none of the models is")
