"""The outputs of one model's stages: its weights, bundle and scores."""

import csv
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fire_core.fingerprint import compute_digest, fingerprint_code
from fire_core.inference.bundle import CHANGE, VERIFIER, Bundle
from fire_core.inference.file_names import CHANGE_WEIGHTS_FILE, INFO_FILE
from fire_core.training.change_recipe import ChangeRecipe
from fire_core.training.recipe import Recipe
from pipelines.tracking.training_log import TrainingLog, resolve_parameters
from pipelines.workspace import layout
from pipelines.workspace.data_version import read_dvc_data_version
from pipelines.workspace.files import read_json

IDENTITY_TAG, TRAINING_TAG, PARENT_WEIGHTS_TAG = "identity", "training", "parent_weights"  # tags of a version


@dataclass(frozen=True)
class TrainedModel:
    """A model that is trained, exported and scored, and not yet registered."""

    model: str
    recipe: Recipe | ChangeRecipe
    files: layout.ModelFiles
    bundle: Bundle
    scores: dict[str, dict[str, float]]  # by split
    stage: str  # the name of its TrainingLog
    initial_digests: dict[str, str]  # of the parent's "weights" and the pretrained "backbone", where it used them

    @classmethod
    def from_files(cls, model: str, recipe: Recipe, files: layout.ModelFiles) -> TrainedModel:
        """Read the outputs of the stages of `model`."""
        bundle, scores = Bundle.open(files.bundle), read_json(files.metrics)
        return cls(model, recipe, files, bundle, scores, f"train@{model}", read_json(layout.PARENT / f"{model}.json"))

    @classmethod
    def from_change_files(cls, recipe: ChangeRecipe | None) -> TrainedModel | None:
        """Read the outputs of the change model's stages. Return None if it is turned off or had no footage."""
        files = layout.ModelFiles(layout.CHANGE)
        if recipe is None or not (files.bundle / INFO_FILE).exists():
            return None
        return cls(CHANGE, recipe, files, Bundle.open(files.bundle), read_json(files.metrics), "train_change", {})

    @property
    def is_detector(self) -> bool:
        return isinstance(self.recipe, Recipe)

    @property
    def weights(self) -> Path:
        return self.files.weights if self.is_detector else self.files.trained / CHANGE_WEIGHTS_FILE

    @property
    def name(self) -> str:
        return f"{self.model} (demo)" if self.bundle.info.demo else self.model

    @property
    def metrics(self) -> dict[str, float]:
        return {f"{split}_{key}": value for split, scores in self.scores.items() for key, value in scores.items()}

    @property
    def parent_weights(self) -> str:
        """The digest of the weights that it started from; empty without a warm start."""
        return self.initial_digests.get("weights", "")

    def get_manifest_path(self, split: str) -> Path:
        """Return the manifest of this model's data in `split`: images for a detector, otherwise clips."""
        return layout.get_manifest_path(split) if self.is_detector else layout.get_clip_manifest_path(split)

    def hash_test_split(self) -> str:
        """Digest the data behind the test scores."""
        return compute_digest(self.get_manifest_path("test").read_bytes())

    def read_history(self) -> list[dict[str, float]]:
        """Return a row of metrics for each epoch."""
        with self.files.history.open(encoding="utf-8", newline="") as table:
            return [{key: float(text) for key, text in row.items() if text} for row in csv.DictReader(table)]

    def read_training_log(self) -> TrainingLog | None:
        """Return the log of the training that wrote these weights, or None if DVC restored them."""
        log = TrainingLog.read(self.stage)
        return log if log and log.weights_digest == compute_digest(self.weights.read_bytes()) else None

    def read_effective_parameters(self) -> dict[str, Any]:
        """Return the recipe as it trained: after any halving of the batch, and with distil 0 if it had no teacher."""
        last_epoch, log = self.read_history()[-1], self.read_training_log()
        updates: dict[str, Any] = {"batch": int(last_epoch["batch"])}
        if isinstance(self.recipe, Recipe):
            updates["distil"] = self.recipe.distil * ("distil_loss" in last_epoch)
            updates["size"] = self.bundle.get_detector_info().size
        updates |= {key: log.parameters[key] for key in ("device", "precision") if log}
        return resolve_parameters(self.recipe.model_copy(update=updates)) | {
            "requested_batch": self.recipe.batch,
            "backbone_digest": self.initial_digests.get("backbone", "none"),
        }

    def build_version_tags(self) -> dict[str, str]:
        """Return the tags that identify this model and its inputs in the registry."""
        return {
            IDENTITY_TAG: self.hash_identity(),
            TRAINING_TAG: self.hash_training_inputs(),
            PARENT_WEIGHTS_TAG: self.parent_weights or "none",
            "test_hash": self.hash_test_split(),
            "dvc_data": read_dvc_data_version(),
        }

    def hash_training_inputs(self) -> str:
        """Digest the data, recipe and parent. An upgrade that changes the code or adds a key keeps the result."""
        recipe = self.recipe.model_dump_json(exclude_defaults=True)
        return compute_digest(self.bundle.info.data_hash, recipe, self.parent_weights)

    def hash_results(self) -> str:
        """Digest everything that the scores depend on. A change model's also depend on the false-alert budget."""
        scoring = fingerprint_code("pipelines.stages.evaluate") if self.is_detector else json.dumps(self.scores)
        return compute_digest(self.model, self.hash_identity(), self.hash_test_split(), scoring)

    def hash_identity(self) -> str:
        """Digest the weights, settings, data and code. Scores are excluded, since latency varies between runs."""
        info = self.bundle.info
        parts = [self.recipe.model_dump_json(), info.data_hash, info.code_hash]
        if info.detector:
            verifier = info.components.get(VERIFIER)
            parts += [str(info.detector.false_alarm_rate), verifier.digest if verifier else ""]
        return compute_digest(self.weights.read_bytes(), *parts)
