"""Fit a verifier for one exported detector, and keep it if val shows no harm. The export stage runs this."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fire_core.data.clip_samples import select_evenly
from fire_core.data.footage import read_clips
from fire_core.data.sample import Sample, read_samples, read_unboxed_samples
from fire_core.errors import BackboneUnavailableError
from fire_core.evaluation.bootstrap import SceneScores
from fire_core.evaluation.false_alarms import EQUAL_RECALL, FALSE_ALARMS_AT_RECALL_KEY
from fire_core.evaluation.matching import Matches
from fire_core.export.encoder_export import export_encoder, quantize_encoder
from fire_core.export.thresholds import choose_frame_thresholds
from fire_core.inference.bundle import DETECTOR, VERIFIER, Bundle, Component
from fire_core.inference.crop_encoder import CropEncoder, extract_crops
from fire_core.inference.file_names import ENCODER_FILES, HEAD_FILE
from fire_core.inference.predictions import CachedDetector, PredictionStore
from fire_core.logs import log_message
from fire_core.training.verifier_examples import ImageExamples, collect_examples
from fire_core.training.verifier_head import fit_head, load_features
from fire_core.training.verifier_recipe import VerifierRecipe
from pipelines.config.verifier_retry import get_retry_marker
from pipelines.workspace import layout
from pipelines.workspace.files import write_text

MIN_NEGATIVE_COUNT = 10  # of val, which could not otherwise show whether the verifier helps
MAX_LOSSES = {"map50": 0.01, "small_recall": 0.02, FALSE_ALARMS_AT_RECALL_KEY: 0}  # on val, against the detector alone
_CALIBRATION_IMAGE_COUNT = 32


def add_verifier(
    model: str,
    bundle: Bundle,
    recipe: VerifierRecipe,
    val_samples: Sequence[Sample],
    val_frames: Sequence[Sample],
    store: PredictionStore,
) -> Bundle:
    """Return `bundle` with a verifier and its thresholds, or else unchanged, after logging the reason."""
    negatives = [sample for sample in val_samples if sample.is_negative] or val_frames
    if len(negatives) < MIN_NEGATIVE_COUNT or all(sample.is_negative for sample in val_samples):
        log_message(
            f"{model} has no verifier: val needs labelled images and {MIN_NEGATIVE_COUNT} without fire, and has "
            f"{len(negatives)} of those; add some with `lookout data add PATH --negatives`."
        )
        return bundle
    try:
        recipe.find_weights()
    except BackboneUnavailableError:
        write_text(get_retry_marker(model), "")
        log_message(
            f"{model} has no verifier: the weights of {recipe.encoder} could not be downloaded from huggingface.co. "
            "The next run tries again; or set verifier.encoder_weights to a directory that holds them."
        )
        return bundle

    log_message(f"Training the verifier of {model}")
    detector, directory = bundle.get_detector_info(), bundle.get_component_directory(VERIFIER)
    examples = collect_examples(
        read_samples(layout.get_manifest_path("train")) + read_unboxed_samples(layout.SPLITS, "train"),
        read_clips(layout.get_clip_manifest_path("train")),
        CachedDetector(bundle, store).predict_samples,
        detector.size,
        recipe.max_images,
    )
    if len({label for entry in examples for label in entry.labels.tolist()}) < 2:
        log_message(f"{model} has no verifier: the train split needs images both with and without fire.")
        return bundle
    _write_verifier(recipe, examples, directory, store)
    verified = _list_verifier(bundle, examples)
    verified.get_detector_info().thresholds = choose_frame_thresholds(verified, val_samples, val_frames, store)

    scored_samples = [*(sample for sample in val_samples if not sample.is_negative), *negatives]
    if _compare_on_val(bundle, verified, scored_samples, store):
        return verified
    shutil.rmtree(directory)
    return bundle


def _write_verifier(
    recipe: VerifierRecipe, examples: Sequence[ImageExamples], directory: Path, store: PredictionStore
) -> None:
    directory.mkdir(exist_ok=True)
    calibration_examples = select_evenly(examples, _CALIBRATION_IMAGE_COUNT)
    crops = [extract_crops(entry.read_pixels(), entry.windows[:2], recipe.crop_size) for entry in calibration_examples]
    with tempfile.TemporaryDirectory() as temporary_directory:
        onnx_file = Path(temporary_directory, "encoder.onnx")
        export_encoder(recipe.encoder, recipe.get_weights_directory(), recipe.crop_size, recipe.depth, onnx_file)
        quantize_encoder(onnx_file, np.concatenate(crops), directory / ENCODER_FILES[0])
    # The head is fitted on the quantized encoder's features, so it absorbs the rounding error.
    features = load_features(CropEncoder(directory / ENCODER_FILES[0]), examples, store)
    np.save(directory / HEAD_FILE, fit_head(features, examples, recipe.weight_decay))


def _list_verifier(bundle: Bundle, examples: Sequence[ImageExamples]) -> Bundle:
    """Return a copy of `bundle` that lists the files in its verifier directory as a component."""
    info, trained_on = bundle.info.model_copy(deep=True), sorted({entry.sample.digest for entry in examples})
    files = sorted(bundle.get_component_directory(VERIFIER).iterdir())
    provenance = info.components[DETECTOR].model_copy(update={"trained_on": trained_on})
    info.components[VERIFIER] = Component.from_files(bundle.directory, files, provenance)
    info.trained_on = sorted({*info.trained_on, *trained_on})
    verified = Bundle(bundle.directory, info)
    verified.get_detector_info().unverified_thresholds = bundle.get_detector_info().thresholds
    return verified


def _compare_on_val(unverified: Bundle, verified: Bundle, samples: Sequence[Sample], store: PredictionStore) -> bool:
    """Log the scores of both bundles, each at its own thresholds. Return whether none falls by more than MAX_LOSSES."""

    def score_bundle(bundle: Bundle) -> dict[str, float]:
        predictions = CachedDetector(bundle, store).predict_samples(samples)
        matches = Matches.from_detections(samples, predictions, bundle.get_detector_info().thresholds)
        small_recall = SceneScores(matches.select_small_targets()).point_estimates.get("recall", 0)
        return SceneScores(matches).point_estimates | {"small_recall": small_recall}

    before, after = score_bundle(unverified), score_bundle(verified)
    signs = {key: -1 if key == FALSE_ALARMS_AT_RECALL_KEY else 1 for key in MAX_LOSSES}
    is_accepted = all(signs[key] * (before[key] - after[key]) <= limit for key, limit in MAX_LOSSES.items())
    names = {
        FALSE_ALARMS_AT_RECALL_KEY: f"false alarms at {EQUAL_RECALL:.0%} recall",
        "map50": "mAP50",
        "small_recall": "recall of small boxes",
    }
    changes = ", ".join(f"{name} from {before[key]:.3f} to {after[key]:.3f}" for key, name in names.items())
    log_message(f"  on val it moves {changes}, and is {'used' if is_accepted else 'not used'}")
    return is_accepted
