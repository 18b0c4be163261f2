"""Registers a version that combines newly trained components with the champion's other ones."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from fire_core.data.footage import read_clips
from fire_core.fingerprint import compute_digest
from fire_core.inference.bundle import DETECTOR, Bundle
from fire_core.logs import log_message
from pipelines.config.params import Params
from pipelines.promotion.assembly import assemble_version
from pipelines.tracking.registry import Registry
from pipelines.tracking.trained_model import IDENTITY_TAG, PARENT_WEIGHTS_TAG, TRAINING_TAG, TrainedModel
from pipelines.workspace import layout

BUDGET_TAG = "false_alerts_per_day"  # that a version's alert thresholds were chosen for
COMPOSITION_TAG = "composition"  # the digest of an assembled version's components and threshold inputs

_COMPONENT_TAGS = (IDENTITY_TAG, TRAINING_TAG, PARENT_WEIGHTS_TAG, "run_id", "test_hash", "dvc_data")


@dataclass(frozen=True)
class ComponentSource:
    """Where a version takes one component from: a model of this run, or a registered version."""

    name: str
    bundle: Bundle
    tags: dict[str, str]  # of _COMPONENT_TAGS
    metrics: dict[str, float]  # prefixed with "NAME/", except the detector's
    model: TrainedModel | None = None

    @classmethod
    def from_model(cls, model: TrainedModel, run_id: str) -> ComponentSource:
        """Return the source for a trained model, which has one independent component."""
        (name,) = model.bundle.info.independent_components
        metrics = {key if name == DETECTOR else f"{name}/{key}": value for key, value in model.metrics.items()}
        return cls(name, model.bundle, model.build_version_tags() | {"run_id": run_id}, metrics, model)

    @property
    def identity(self) -> str:
        return self.tags.get(IDENTITY_TAG) or self.bundle.info.components[self.name].digest


def read_component_sources(registry: Registry, bundle: Bundle) -> dict[str, ComponentSource]:
    """Return a source for each independent component of the registered `bundle`."""
    entry, sources = registry.get_version(bundle.info.version), {}
    for name in bundle.info.independent_components:
        tags = {**entry.tags, "run_id": entry.run_id or "", **bundle.info.components[name].tags}
        metrics = {
            key: value
            for key, value in bundle.info.metrics.items()
            if (prefix if (prefix := key.partition("/")[0]) in bundle.info.components else DETECTOR) == name
        }
        sources[name] = ComponentSource(
            name, bundle, {key: tags[key] for key in _COMPONENT_TAGS if key in tags}, metrics
        )
    return sources


def find_component_versions(registry: Registry, source: ComponentSource) -> list[int]:
    """Return the numbers of the versions that contain the component."""
    keys = IDENTITY_TAG, f"{source.name}_{IDENTITY_TAG}"
    return sorted(int(entry.version) for key in keys for entry in registry.find_versions(key, source.identity))


def register_version(
    registry: Registry, new: Mapping[str, ComponentSource], kept: Mapping[str, ComponentSource], params: Params
) -> Bundle:
    """Return the version with the `new` components and the other `kept` ones, after registering it if necessary."""
    sources = {**new, **{name: source for name, source in kept.items() if name not in new}}
    first, manifest = next(iter(sources.values())), layout.get_clip_manifest_path("val")
    has_footage = bool(read_clips(manifest))
    if len(sources) == 1 and first.model and not has_footage:  # the run's logged model serves as it is
        if bundle := registry.find_bundle(first.model):
            return bundle
        log_message(f"Registering {first.model.name}")
        return registry.register_model(first.model, first.tags["run_id"])

    identities, budget = sorted(source.identity for source in sources.values()), f"{params.false_alerts_per_day:g}"
    composition = compute_digest(*identities, budget, manifest.read_bytes() if has_footage else b"")
    if entries := registry.find_versions(COMPOSITION_TAG, composition):
        return registry.fetch_bundle(int(entries[0].version))
    tags = {
        key: value for key, value in sources.get(DETECTOR, first).tags.items() if key not in (IDENTITY_TAG, "run_id")
    }
    tags |= {f"{name}_{IDENTITY_TAG}": source.identity for name, source in sources.items()}
    tags |= {COMPOSITION_TAG: composition, BUDGET_TAG: budget}
    with tempfile.TemporaryDirectory() as directory:
        bundles = {name: source.bundle for name, source in sources.items()}
        bundle = assemble_version(bundles, Path(directory, "assembled"), params).copy_to(
            Path(directory, "bundle"),
            {name: source.tags for name, source in sources.items()},
            metrics={key: value for source in sources.values() for key, value in source.metrics.items()},
        )
        log_message(f"Registering {bundle.info.name}")
        return registry.register_bundle(bundle, first.tags["run_id"] or None, tags)
