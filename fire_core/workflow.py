"""The pipeline's steps for one detector, as functions that need no workspace, server or subprocess."""

import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from fire_core.data.ledger import SPLITS
from fire_core.data.merge import merge_sources
from fire_core.data.sample import Sample, read_samples
from fire_core.data.source import SourceSettings
from fire_core.data.split import SplitSettings, split_merged
from fire_core.errors import LookoutError
from fire_core.evaluation.datasets import load_dataset
from fire_core.evaluation.report import Report
from fire_core.fingerprint import compute_digest, fingerprint_code
from fire_core.inference.bundle import Bundle
from fire_core.inference.predictions import CachedDetector, select_unseen_samples
from fire_core.logs import log_message

if TYPE_CHECKING:
    from fire_core.training.recipe import Recipe

StrPath = str | os.PathLike[str]

_LEDGER_FILE = "ledger.jsonl"
_TRAINING_DIRECTORY = ".training"  # packs and checkpoints, until the bundle is complete


class Splits(NamedTuple):
    """Samples that share no scene across the three lists."""

    train: list[Sample]
    val: list[Sample]
    test: list[Sample]


def read_dataset(directory: StrPath, settings: SourceSettings | None = None) -> list[Sample]:
    """Return the labelled images under `directory`, in any supported format. Skipped files are counted on stderr."""
    root = Path(directory).expanduser()
    samples, _, problem_count = load_dataset(root.resolve().name, root, settings or SourceSettings(), None)
    if problem_count:
        log_message(f"{root} has {problem_count:,} problems, which `lookout data check` lists.")
    return samples


def split_sources(
    sources: Sequence[StrPath | tuple[StrPath, SourceSettings]],
    output_directory: StrPath,
    settings: SplitSettings | None = None,
) -> Splits:
    """Merge `sources` and split them by scene. A ledger in `output_directory` keeps the splits in later calls."""
    if isinstance(sources, str | os.PathLike):
        raise LookoutError(f"sources: expected a list of directories, such as [{os.fspath(sources)!r}]")
    output, sources_by_name = Path(output_directory).expanduser().resolve(), {}
    for source in sources:
        directory, source_settings = source if isinstance(source, tuple) else (source, SourceSettings())
        root = Path(directory).expanduser().resolve()
        if output.is_relative_to(root) or root.is_relative_to(output):
            raise LookoutError(f"output_directory {output} overlaps the source {root}, which is only read")
        if root.name in sources_by_name:
            raise LookoutError(f"sources: two are named {root.name}; rename one directory")
        sources_by_name[root.name] = root, source_settings
    if not (output / _LEDGER_FILE).exists():
        _require_empty(output, allowed_names=(".cache", ".merged"))
    merge_sources(sources_by_name, output / ".merged", output / ".cache")
    split_merged(output / ".merged", output / _LEDGER_FILE, output / "splits", settings or SplitSettings())
    return Splits(*(read_samples(output / "splits" / f"{split}.jsonl") for split in SPLITS))


def train_model(
    train_samples: Sequence[Sample],
    val_samples: Sequence[Sample],
    output_directory: StrPath,
    recipe: "Recipe | None" = None,
    *,
    on_epoch: Callable[[Mapping[str, float]], object] | None = None,
) -> Path:
    """Train a detector, export it as a bundle to `output_directory`, and return that path.

    `recipe` defaults to the `scout` of this machine's preset. `val_samples` choose the precision and the thresholds.
    `on_epoch` receives each row of the history. After an interruption, the same call resumes from the last epoch.
    """
    from fire_core.data.packs import pack_samples  # these import torch, which the other steps do not need
    from fire_core.drift import summarize_images
    from fire_core.export.onnx_export import export_bundle
    from fire_core.inference.file_names import WEIGHTS_FILE
    from fire_core.training.detection_task import train_detector
    from fire_core.training.presets import detect_default_preset, get_default_recipe

    output = Path(output_directory).expanduser()
    _require_empty(output, allowed_names=(_TRAINING_DIRECTORY,))
    if not val_samples:
        raise LookoutError("val_samples is empty, but the thresholds are chosen on it; add more scenes")
    if {sample.digest for sample in train_samples} & {sample.digest for sample in val_samples}:
        raise LookoutError("train_samples and val_samples share images; `split_sources` separates them by scene")
    recipe = (recipe or get_default_recipe("scout", detect_default_preset())).resolve_size(train_samples)
    packs, weights, checkpoints, bundle = (
        output / _TRAINING_DIRECTORY / name for name in ("packs", "weights", "checkpoints", "bundle")
    )
    samples = [*train_samples, *val_samples]
    pack_samples(samples, packs, recipe.input_size, recipe.enhancement)
    train_detector(recipe, train_samples, val_samples, packs, weights, checkpoints, on_epoch=on_epoch)
    export_bundle(
        weights / WEIGHTS_FILE,
        bundle,
        val_samples,
        data_hash=compute_digest(*(sample.digest + str(sample.ground_truth.to_json()) for sample in samples)),
        code_hash=fingerprint_code("fire_core.workflow:train_model"),
        image_statistics=summarize_images([sample.image for sample in train_samples]),
    )
    Bundle.open(bundle).copy_to(output)
    shutil.rmtree(output / _TRAINING_DIRECTORY)
    return output


def evaluate_model(model: str | int | Path, samples: Sequence[Sample], *, tiled: bool = False) -> Report:
    """Score `model`, as in `Detector.load`, on the CPU. Scenes of `samples` that it trained on are left out."""
    bundle = Bundle.find(model)
    unseen_samples = select_unseen_samples(samples, bundle.info)
    if not unseen_samples:
        raise LookoutError(f"samples: none of the {len(samples):,} is from a scene that the model did not train on")
    if seen_count := len(samples) - len(unseen_samples):
        log_message(f"Left out {seen_count:,} images of scenes that {bundle.info.name} trained on.")
    return CachedDetector(bundle, tiled=tiled).evaluate_samples(unseen_samples)


def _require_empty(directory: Path, allowed_names: Sequence[str]) -> None:
    if directory.exists() and any(entry.name not in allowed_names for entry in directory.iterdir()):
        raise LookoutError(f"output_directory {directory} has other files; choose a new or empty directory")
