"""The provenance that a bento's labels and /model report."""

from fire_core.inference.bundle import DETECTOR, BundleInfo


def get_run_id(info: BundleInfo) -> str | None:
    """Return the MLflow run that trained the detector, or else the other component. Format 1 bundles record none."""
    component = info.components.get(DETECTOR) or next(iter(info.components.values()))
    return component.tags.get("run_id")
