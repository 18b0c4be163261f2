"""Export one trained model to a bundle, with a verifier and with thresholds for the false alarm rate."""

from typing import Any

from fire_core.data.clip_samples import sample_negative_frames
from fire_core.data.footage import read_clips
from fire_core.data.sample import read_samples
from fire_core.drift import summarize_images
from fire_core.evaluation.false_alarms import MIN_IMAGE_RECALL
from fire_core.evaluation.metrics import score_detections
from fire_core.export.onnx_export import export_bundle
from fire_core.export.thresholds import choose_f1_thresholds, choose_frame_thresholds, choose_tile_thresholds
from fire_core.fingerprint import exclude_from_fingerprint
from fire_core.inference.bundle import Bundle
from fire_core.inference.predictions import CachedDetector, select_unseen_samples
from fire_core.inference.training_overlap import read_workspace_signatures, write_training_signatures
from fire_core.logs import log_message
from fire_core.training.detection_task import draw_training_batch
from fire_core.training.recipe import Recipe
from fire_core.training.verifier_recipe import VerifierRecipe
from pipelines.config.verifier_retry import get_retry_marker
from pipelines.stages.train_verifier import add_verifier
from pipelines.workspace import layout
from pipelines.workspace.data_version import hash_training_data
from pipelines.workspace.files import read_json
from pipelines.workspace.predictions import open_prediction_store

_MAX_VAL_FRAME_COUNT = 100


def run(plan: dict[str, Any], model: str) -> None:
    log_message(f"Exporting {model}")
    export_model(layout.ModelFiles.from_name(model), plan["code"])
    calibrate_bundle(plan, model)
    _draw_batch(model)


def export_model(files: layout.ModelFiles, code_hash: str, *, exact: bool = False) -> None:
    """Write the bundle of the weights in `files`. `exact` keeps float32."""
    train_samples, val_samples = (read_samples(layout.get_manifest_path(split)) for split in ("train", "val"))
    export_bundle(
        files.weights,
        files.bundle,
        val_samples,
        data_hash=hash_training_data(),
        code_hash=code_hash,
        exact=exact,
        store=open_prediction_store(),
        image_statistics=summarize_images([sample.image for sample in train_samples]),
    )
    write_training_signatures(Bundle.open(files.bundle), read_workspace_signatures(layout.LEDGER, layout.MERGED))


def calibrate_bundle(plan: dict[str, Any], model: str) -> None:
    """Add the verifier to the bundle of `model`, and choose its thresholds on val."""
    bundle, store = Bundle.open(layout.ModelFiles.from_name(model).bundle), open_prediction_store()
    samples = select_unseen_samples(read_samples(layout.get_manifest_path("val")), bundle.info)
    clips = [] if bundle.info.demo else read_clips(layout.get_clip_manifest_path("val"))
    frames, rate = sample_negative_frames(clips, _MAX_VAL_FRAME_COUNT), plan["false_alarm_rate"]
    bundle.get_detector_info().false_alarm_rate = rate
    bundle.get_detector_info().thresholds = choose_frame_thresholds(bundle, samples, frames, store)
    get_retry_marker(model).unlink(missing_ok=True)
    if plan["verifier"]:
        bundle = add_verifier(model, bundle, VerifierRecipe(**plan["verifier"]), samples, frames, store)
    detector = bundle.get_detector_info()
    detector.f1_thresholds = choose_f1_thresholds(bundle, samples, store)
    detector.tile_thresholds = choose_tile_thresholds(bundle, samples, frames, store)
    bundle.write_info()

    if negatives := [sample for sample in samples if sample.is_negative]:
        predictions = CachedDetector(bundle, store).predict_samples(negatives)
        val_rate = score_detections(negatives, predictions, detector.thresholds)["false_alarm_rate"]
        if val_rate > rate + 1e-9:
            log_message(
                f"  {val_rate:.1%} of val's negatives raise an alarm, over false_alarm_rate={rate:g}: "
                f"higher thresholds would detect under {MIN_IMAGE_RECALL:.0%} of its images with smoke or fire"
            )


@exclude_from_fingerprint  # or an edit to the drawing code would register a new version of the same model
def _draw_batch(model: str) -> None:
    """Write batch.jpg. A stage of its own would spend seconds importing torch again."""
    plan, file = read_json(layout.PLAN), layout.ModelFiles.from_name(model).trained / "batch.jpg"
    pack_directory = layout.PACKS / read_json(layout.PACKS / f"{model}.json")["folder"]
    train_samples = read_samples(layout.get_manifest_path("train"))
    draw_training_batch(Recipe(**plan["train"][model]["recipe"]), train_samples, pack_directory, file)
