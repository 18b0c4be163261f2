"""Checks a newly trained model against the blocks in the promotion log."""

from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from fire_core.data.sample import read_samples
from fire_core.errors import LookoutError
from fire_core.fingerprint import compute_digest
from fire_core.inference.bundle import DETECTOR, Component
from pipelines.promotion.log import Block, ComponentOrigin, PromotionLog
from pipelines.promotion.mirror import get_component_origins
from pipelines.promotion.versions import ComponentSource, find_component_versions
from pipelines.tracking.registry import Registry
from pipelines.workspace import layout
from pipelines.workspace.files import read_json, write_json

MIN_CHANGED_FRACTION = 0.2  # of a blocked model's training images, before its recipe is allowed again

_LABELS_DIRECTORY = layout.STATE / "training-labels"


def save_training_labels(data_hash: str) -> None:
    """Store a digest of each training image's labels, so that relabelling counts as a change to `data_hash`."""
    if not _get_labels_path(data_hash).exists():
        label_digests = {}
        for sample in read_samples(layout.get_manifest_path("train")):
            boxes, mask = sample.ground_truth, sample.mask.png if sample.mask else b""
            digest = compute_digest(boxes.xyxy.tobytes(), boxes.class_ids.tobytes(), str(sample.labelled), mask)
            label_digests[sample.digest] = digest[:8]
        write_json(_get_labels_path(data_hash), label_digests)


def get_block_reason(log: PromotionLog, registry: Registry, source: ComponentSource) -> str | None:
    """Return why a change of champion by hand keeps the newly trained `source` from the gate, or None."""
    assert source.model, "the component is not a newly trained one"
    if source.name == DETECTOR:
        save_training_labels(source.bundle.info.data_hash)
    component, origin = source.bundle.info.components[source.name], get_component_origins(source.bundle, source.tags)
    if reason := match_blocks(log, registry, component, origin[source.name], source.model.recipe):
        return reason
    champion = log.champion
    if champion and any(version <= champion.passed_over for version in find_component_versions(registry, source)):
        return f"{champion.name} was chosen over it by hand"
    return None


def match_blocks(
    log: PromotionLog, registry: Registry, component: Component, origin: ComponentOrigin, recipe: BaseModel
) -> str | None:
    """Return the reason of the block that applies to `component`, which was trained with `recipe`, or None."""
    blocks, recipe_json = log.blocks[::-1], recipe.model_dump_json(exclude_defaults=True)
    for block in blocks:
        if block.is_same_model(origin):
            return f"it, or a model trained in the same way on the same data, was {block.cause}"
        if block.weights == origin.parent_weights and block.cause == "rolled back":
            return "it started from a model that was rolled back"
    for block in blocks:
        if block.covers_recipe and block.training == compute_digest(block.data_hash, recipe_json, block.parent_weights):
            changed_count, image_count = _count_changed_images(registry, block, component)
            if changed_count < MIN_CHANGED_FRACTION * image_count:
                return (
                    f"v{block.version} had the same recipe and was {block.cause}; the recipe stays blocked until "
                    f"{MIN_CHANGED_FRACTION:.0%} of its {image_count:,} training images are added, removed or "
                    f"relabelled (so far {changed_count:,})"
                )
    return None


def _count_changed_images(registry: Registry, block: Block, component: Component) -> tuple[int, int]:
    """Return the number of training images that differ between both models, and the blocked model's total."""
    before, after = read_json(_get_labels_path(block.data_hash)), read_json(_get_labels_path(component.data_hash))
    if not (before and after):  # the labels were not stored, so only the images are compared
        before, after = dict.fromkeys(_read_trained_on(registry, block), ""), dict.fromkeys(component.trained_on, "")
    return sum(before.get(digest) != after.get(digest) for digest in before.keys() | after.keys()), len(before)


def _read_trained_on(registry: Registry, block: Block) -> list[str]:
    """Return the digests of the blocked model's training images, or an empty list if its version no longer exists."""
    with suppress(LookoutError):
        for component in registry.fetch_bundle(block.version or 0).info.components.values():
            if component.weights_digest == block.weights:
                return component.trained_on
    return []


def _get_labels_path(data_hash: str) -> Path:
    return _LABELS_DIRECTORY / f"{data_hash}.json"
