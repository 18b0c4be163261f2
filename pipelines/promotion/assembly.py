"""Assemble components into the bundle of a version, and choose its alert thresholds on val."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from fire_core.data.clip import Clip
from fire_core.data.footage import read_clips
from fire_core.data.sample import read_samples
from fire_core.inference.bundle import Bundle, Provenance, assemble_bundle
from fire_core.inference.predictions import select_unseen_samples
from fire_core.watching.scoring import ClipDetections, detect_clips
from fire_core.watching.thresholds import choose_alert_thresholds
from pipelines.config.params import Params
from pipelines.workspace import layout
from pipelines.workspace.predictions import get_cache_directory, load_predictions


def assemble_version(sources: Mapping[str, Bundle], output_directory: Path, params: Params) -> Bundle:
    """Write a bundle that takes each component from its bundle in `sources`, with thresholds for the alert budget."""
    bundle = assemble_bundle(sources, output_directory)
    bundle.info.alert_thresholds = choose_val_thresholds(bundle, params.false_alerts_per_day)
    bundle.write_info()
    return bundle


def choose_val_thresholds(bundle: Bundle, false_alerts_per_day: float) -> dict[str, float]:
    """Return the alert thresholds that meet the budget on the val footage that `bundle` did not train on."""
    clips, samples, predictions = read_unseen_clips("val", bundle.info), [], []
    if clips and bundle.info.detector:  # stills limit how far the detector's thresholds may rise
        samples = select_unseen_samples(read_samples(layout.get_manifest_path("val")), bundle.info)
        predictions = load_predictions(bundle, samples)
    clip_detections = load_clip_detections(bundle, clips)
    return choose_alert_thresholds(bundle.info, clip_detections, false_alerts_per_day, samples, predictions)


def read_unseen_clips(split: str, *models: Provenance) -> list[Clip]:
    """Return the clips of the scenes in `split` that none of `models` trained on."""
    clips = read_clips(layout.get_clip_manifest_path(split))
    digests = {digest for model in models for digest in model.trained_on}
    seen_scenes = {clip.scene for clip in clips if not digests.isdisjoint(clip.digests)}
    return [clip for clip in clips if clip.scene not in seen_scenes]


def load_clip_detections(bundle: Bundle, clips: Sequence[Clip]) -> list[ClipDetections]:
    """Return each clip's detections, running a component only on the clips that it has no stored result for."""
    cache = get_cache_directory()
    return detect_clips(bundle, clips, cache and cache / "clips")
