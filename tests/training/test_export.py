"""From training to a Detector."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

from fire_core import Detector
from fire_core.errors import LookoutError
from fire_core.export import onnx_export
from fire_core.export.onnx_export import export_bundle
from fire_core.inference.bundle import Bundle
from fire_core.inference.openvino_backend import is_precision_supported
from fire_core.inference.predictions import CachedDetector
from fire_core.training.detection_task import train_detector
from fire_core.vision.detections import compute_pairwise_iou
from fire_core.vision.images import read_image


@pytest.fixture(scope="module")
def detector(tiny, scenes, tmp_path_factory):
    """A model that is overfitted on eight scenes."""
    output_directory = tmp_path_factory.mktemp("trained")
    recipe = tiny(segmentation=True, epochs=90, mosaic=0, zoom=0, shift=0.1, saturation=0, value=0, learning_rate=0.008)
    train_detector(
        recipe, scenes.samples[:8], [], scenes.pack, output_directory, output_directory / "checkpoints", demo=True
    )
    export_bundle(
        output_directory / "model.safetensors",
        output_directory / "bundle",
        scenes.samples[8:],
        data_hash="d",
        code_hash="c",
    )
    return Detector.load(output_directory / "bundle")


def test_the_exported_model_finds_what_it_learnt(detector, scenes):
    scores = CachedDetector(detector.bundle).evaluate_samples(scenes.samples[:8]).scores
    assert scores["map50"] > 0.6
    assert scores["smoke_mask_iou"] > 0.3


def test_a_path_its_bytes_and_its_array_give_the_same_boxes_in_any_thread(detector, scenes):
    paths = [sample.image for sample in scenes.samples[:8]]
    expected = [detector.report(path) for path in paths]
    assert any(report["detections"] for report in expected)
    assert expected[0] | {"detections": []} == {"width": 160, "height": 128, "model": "yolov8 (demo)", "detections": []}
    with ThreadPoolExecutor(4) as threads:
        for convert in (str, read_image, lambda path: path.read_bytes()):
            assert list(threads.map(detector.report, map(convert, paths))) == expected


def test_boxes_are_in_the_pixels_of_the_original(detector, scenes):
    image = read_image(next(sample.image for sample in scenes.samples if len(sample.ground_truth)))
    small, large = (detector(pixels, 0.001)[:1] for pixels in (image, cv2.resize(image, None, fx=8, fy=8)))
    assert compute_pairwise_iou(small.xyxy * 8, large.xyxy) > 0.85


@pytest.mark.parametrize("shape", [(1, 1, 3), (3, 5000, 3), (40, 30), (40, 30, 4)])
def test_odd_arrays_give_boxes_inside_the_image(detector, shape):
    detections = detector(np.random.default_rng(0).integers(0, 256, shape, np.uint8), 0.001)
    assert ((detections.xyxy >= 0) & (detections.xyxy <= [shape[1], shape[0]] * 2)).all()


def test_tiles_find_in_a_large_frame_what_is_too_small_for_the_whole_view(detector, scenes):
    scene = cv2.resize(read_image(next(s.image for s in scenes.samples if len(s.ground_truth))), (64, 51))
    large = np.full((51, 640, 3), 114, np.uint8)
    large[:, 576:] = scene
    expected = detector(scene)[:1].xyxy + np.float32([576, 0, 576, 0])
    assert compute_pairwise_iou(expected, Detector(detector.bundle, tiled=True)(large).xyxy).max() > 0.9
    assert compute_pairwise_iou(expected, detector(large).xyxy).max(initial=0) < 0.5


def test_outlines_enclose_the_mask(detector, scenes):
    image = max((read_image(s.image) for s in scenes.samples[:8]), key=lambda i: detector.masks(i)["smoke"].sum())
    mask, outlines = detector.masks(image)["smoke"], detector.report(image, masks=True)["masks"]["smoke"]
    filled = cv2.fillPoly(np.zeros(mask.shape, np.uint8), [np.array(outline, np.int32) for outline in outlines], 1) > 0
    assert (filled & mask).sum() / (filled | mask).sum() > 0.7


@pytest.mark.skipif(not is_precision_supported("int7"), reason="needs AVX2")
def test_a_network_that_fails_in_int8_is_still_exported(detector, scenes, tmp_path, monkeypatch):
    def raise_unsupported(graph, frames):
        raise RuntimeError("unsupported")

    monkeypatch.setattr(onnx_export, "MIN_BOXES", 1)
    monkeypatch.setattr(onnx_export, "quantize_graph", raise_unsupported)
    weights = detector.bundle.directory / "model.safetensors"
    export_bundle(weights, tmp_path, scenes.samples[8:], data_hash="d", code_hash="c")
    assert Bundle.open(tmp_path).info.detector.precision != "int7"


@pytest.mark.parametrize(("max_loss", "expected"), [(1, "int7"), (-1, "float32")])
def test_int8_is_kept_only_within_the_val_tolerance(detector, scenes, tmp_path, monkeypatch, max_loss, expected):
    if not is_precision_supported("int7"):
        pytest.skip("needs AVX2")
    monkeypatch.setattr(onnx_export, "MIN_BOXES", 1)
    monkeypatch.setattr(onnx_export, "MAX_MAP50_LOSS", max_loss)
    weights = detector.bundle.directory / "model.safetensors"
    export_bundle(weights, tmp_path / "exported", scenes.samples[8:], data_hash="d", code_hash="c")
    copy = Bundle.open(tmp_path / "exported").copy_to(tmp_path / "copy")
    assert (copy.info.detector.precision, detector.info.precision) == (expected, "float32")
    assert (tmp_path / "exported/model.int8.bin").exists() == (expected == "int7")
    assert CachedDetector(copy).evaluate_samples(scenes.samples[:8]).scores["map50"] > 0.5


def test_bad_input_is_named(detector, tmp_path):
    with pytest.raises(LookoutError, match="uint8"):
        detector(np.zeros((8, 8, 3)))
    with pytest.raises(LookoutError, match="cpu or cuda"):
        Detector(detector.bundle, device="tpu")
    with pytest.raises(LookoutError, match="not a model bundle"):
        Detector.load(tmp_path)
    info = detector.bundle.copy_to(tmp_path, version=7).directory / "bundle.json"
    assert Bundle.open(tmp_path).info.name == "yolov8 v7 (demo)"
    info.write_text(json.dumps(json.loads(info.read_text()) | {"format_version": 99}))
    with pytest.raises(LookoutError, match="newer Fire Lookout"):
        Detector.load(tmp_path)


def test_detection_does_not_import_torch_or_mlflow(detector, scenes):
    program = "import sys; from fire_core import Detector; Detector.load(sys.argv[1])(sys.argv[2]); print(*sys.modules)"
    arguments = [sys.executable, "-c", program, detector.bundle.directory, scenes.samples[0].image]
    loaded = set(subprocess.check_output(arguments, text=True).split())
    assert loaded & {"openvino", "torch", "mlflow"} == {"openvino"}
