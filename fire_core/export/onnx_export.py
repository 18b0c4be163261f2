"""Export a trained detector to a bundle: ONNX, the fastest precision that val allows, and thresholds."""

import shutil
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from fire_core.data.sample import Sample
from fire_core.errors import LookoutError
from fire_core.evaluation.matching import choose_thresholds, compute_curves
from fire_core.evaluation.metrics import score_detections
from fire_core.export.quantization import quantize_graph
from fire_core.inference.bundle import Bundle, BundleInfo, DetectorInfo, DetectorSettings, Precision, read_model_info
from fire_core.inference.file_names import INT8_FILES, ONNX_FILE, WEIGHTS_FILE
from fire_core.inference.openvino_backend import OpenVinoBackend, import_openvino, is_precision_supported, read_graph
from fire_core.inference.predictions import CachedDetector, PredictionStore, select_unseen_samples
from fire_core.inference.torch_model import OUTPUT_NAMES, InferenceModel, load_network
from fire_core.logs import log_message
from fire_core.models.network import Network, count_gflops, count_parameters
from fire_core.vision.detections import CLASS_NAMES, Detections
from fire_core.vision.images import Image, pad_to_stride, read_image
from fire_core.vision.retinex import prepare_frame

TOLERANCES = {"boxes": 0.5, "scores": 0.005, "masks": 0.02}  # pixels, and probabilities
MAX_MAP50_LOSS = 0.005  # of a reduced precision against float32
MIN_BOXES = 200  # in val; with fewer, one box changes mAP50 by more than MAX_MAP50_LOSS
CALIBRATION_FRAME_COUNT = 100


def export_bundle(
    weights: Path,
    output_directory: Path,
    val_samples: Sequence[Sample],
    *,
    data_hash: str,
    code_hash: str,
    exact: bool = False,
    store: PredictionStore | None = None,
    image_statistics: dict[str, list[float]] | None = None,
) -> None:
    """Export to ONNX, check that against torch on val images, and choose the precision and thresholds on val.

    `exact` keeps float32, so that rounding cannot affect a comparison. `store` receives the val predictions.
    """
    model_info, network = read_model_info(weights), load_network(weights)
    output_directory.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(weights, output_directory / WEIGHTS_FILE)
    frames = prepare_network_inputs(val_samples[:2], model_info)
    export_onnx(network, output_directory, masks=bool(model_info.mask_classes), check_on=frames)

    detector = DetectorInfo(
        **model_info.model_dump(),
        thresholds=dict.fromkeys(CLASS_NAMES, 0.0),
        parameters=count_parameters(network),
        gflops=count_gflops(network, model_info.size),
        image_statistics=image_statistics or {},
    )
    info = BundleInfo(
        detector=detector,
        demo=model_info.demo,
        trained_on=model_info.trained_on,
        data_hash=data_hash,
        code_hash=code_hash,
    )
    val_samples = select_unseen_samples(val_samples, info)
    detector.precision, predictions = _choose_precision(Bundle(output_directory, info), val_samples, store, exact)
    detector.thresholds = choose_thresholds(compute_curves(val_samples, predictions))
    Bundle(output_directory, info).write_info()


def export_onnx(network: Network, directory: Path, *, masks: bool, check_on: Sequence[Image]) -> None:
    """Write one graph for any input whose sides are multiples of 32, and compare it with torch on `check_on`."""
    file, model, outputs = directory / ONNX_FILE, InferenceModel(network, masks), OUTPUT_NAMES[: 2 + masks]
    spatial_axes = {"image": {1: "height", 2: "width"}, "masks": {2: "height", 3: "width"}}
    dynamic_axes = {name: spatial_axes.get(name, {1: "candidates"}) for name in ["image", *outputs]}
    write_onnx(model, (torch.zeros(1, 96, 160, 3, dtype=torch.uint8),), file, ["image"], outputs, dynamic_axes)
    backend = OpenVinoBackend(directory, outputs)
    for frame in check_on:
        with torch.no_grad():
            expected_outputs = model(torch.from_numpy(frame)[None])
        for name, expected, actual in zip(outputs, expected_outputs, backend(frame), strict=True):
            max_error = np.abs(expected[0].numpy() - actual).max()
            if not max_error <= TOLERANCES[name]:
                raise LookoutError(f"{file}: its {name} differ from the torch model's by {max_error:.3g}")


def write_onnx(
    module: torch.nn.Module,
    example_inputs: tuple[torch.Tensor, ...],
    file: Path,
    input_names: Sequence[str],
    output_names: Sequence[str],
    dynamic_axes: Mapping[str, Mapping[int, str]],
) -> None:
    """Trace `module` on `example_inputs` and write the graph to `file`."""
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            module,
            example_inputs,
            file,
            # The deprecated tracer, whose warnings are hidden above. With dynamic height and width, torch 2.16's
            # torch.export-based exporter takes 19 s of CPU time for scout, the smallest model; the tracer takes 1.3 s.
            dynamo=False,
            opset_version=18,
            input_names=list(input_names),
            output_names=list(output_names),
            dynamic_axes=dynamic_axes,
        )


def _choose_precision(
    bundle: Bundle, val_samples: Sequence[Sample], store: PredictionStore | None, exact: bool
) -> tuple[Precision, list[Detections]]:
    """Return the fastest precision within MAX_MAP50_LOSS, and its val predictions. Unused int8 files are deleted."""
    info = bundle.get_detector_info()

    def predict_val(precision: Precision) -> list[Detections]:
        trial_info = bundle.info.model_copy(update={"detector": info.model_copy(update={"precision": precision})})
        return CachedDetector(Bundle(bundle.directory, trial_info), store).predict_samples(val_samples)

    reference_predictions = predict_val("float32")
    if exact or sum(len(sample.ground_truth) for sample in val_samples) < MIN_BOXES:
        return "float32", reference_predictions
    reference_map50 = score_detections(val_samples, reference_predictions)["map50"]
    fastest_first: tuple[Precision, ...] = ("int7", "bfloat16")
    for precision in filter(is_precision_supported, fastest_first):
        try:
            if precision == "int7":
                # At most every second image: clipping shows only on images that were not used for calibration.
                step = max(2, -(-len(val_samples) // CALIBRATION_FRAME_COUNT))
                write_int8_graph(bundle.directory, prepare_network_inputs(val_samples[::step], info))
            predictions = predict_val(precision)
        except (RuntimeError, ValueError) as error:  # OpenVINO does not support every backbone at every precision
            log_message(f"  {precision} fails on this network, and is not used: {' '.join(str(error).split())[-200:]}")
        else:
            map50_delta = score_detections(val_samples, predictions)["map50"] - reference_map50
            is_accepted = -map50_delta < MAX_MAP50_LOSS
            outcome = "used" if is_accepted else "not used"
            log_message(f"  {precision} moves val mAP50 by {100 * map50_delta:+.1f} points, and is {outcome}")
            if is_accepted:
                return precision, predictions
        for name in INT8_FILES:
            (bundle.directory / name).unlink(missing_ok=True)
    return "float32", reference_predictions


def prepare_network_inputs(samples: Sequence[Sample], settings: DetectorSettings) -> list[Image]:
    """Return the images of `samples`, resized, enhanced and padded as at inference."""
    images = (read_image(sample.image) for sample in samples)
    return [pad_to_stride(prepare_frame(image, settings.size, settings.enhancement)) for image in images]


def write_int8_graph(directory: Path, frames: Sequence[Image]) -> None:
    """Quantize the ONNX graph in `directory`, calibrated on `frames`, and write it there as INT8_FILES."""
    graph = read_graph(directory / ONNX_FILE, ["boxes", "scores"])
    quantize_graph(graph, frames)
    import_openvino().save_model(graph, directory / INT8_FILES[0], compress_to_fp16=False)
