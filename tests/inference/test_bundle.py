"""The bundle formats, and bundles of several components."""

import json

import pytest

from fire_core.errors import LookoutError
from fire_core.fingerprint import compute_digest
from fire_core.inference.bundle import CHANGE, DETECTOR, Bundle, BundleInfo, Component, Provenance, assemble_bundle
from fire_core.inference.detector import Detector
from tests.evaluation.fake_model import create_fake_bundle

FORMAT_1_JSON = """{
    "format_version": 1, "classes": ["smoke", "fire"], "size": 256, "enhancement": "when_dark",
    "network": {"architecture": "sps-yolov5", "scale": "n", "sac": null, "psa": false, "lean": false},
    "suppression": {"soft": true, "iou": 0.5, "sigma": 0.5}, "mask_classes": [],
    "thresholds": {"smoke": 0.2, "fire": 0.3},
    "parameters": 1, "gflops": 1.5, "demo": false, "data_hash": "d", "code_hash": "c", "version": 3,
    "metrics": {"test_map50": 0.5}, "trained_on": ["0123"]
}"""


def create_change_bundle(directory, weights=b"weights"):
    (directory / CHANGE).mkdir(parents=True)
    (file := directory / CHANGE / "change.safetensors").write_bytes(weights)
    provenance = Provenance(data_hash="clips", code_hash="c", trained_on=["frame"])
    components = {CHANGE: Component.from_files(directory, [file], provenance)}
    Bundle(directory, BundleInfo(components=components, **provenance.model_dump())).write_info()
    return Bundle.open(directory)


def test_format_1_opens_and_is_copied_with_every_field_and_file(tmp_path):
    files = {"bundle.json": FORMAT_1_JSON, "model.onnx": "graph", "model.safetensors": "weights", "notes/a.txt": "a"}
    (tmp_path / "old/notes").mkdir(parents=True)
    for name, text in files.items():
        (tmp_path / "old" / name).write_text(text)
    bundle = Bundle.open(tmp_path / "old")
    assert (bundle.info.name, bundle.info.detector.precision) == ("sps-yolov5 v3", "float32")
    assert bundle.info.components[DETECTOR].weights_digest == compute_digest("weights")
    assert bundle.info.components[DETECTOR].trained_on == ["0123"]

    bundle.copy_to(tmp_path / "new")
    stored = json.loads((tmp_path / "new/bundle.json").read_text())
    assert stored.items() >= (json.loads(FORMAT_1_JSON) | {"format_version": 3}).items()
    assert all((tmp_path / "new" / name).is_file() for name in files)
    assert (tmp_path / "old/bundle.json").read_text() == FORMAT_1_JSON


def test_assembly_covers_every_component_and_replaces_one(tmp_path):
    detector = create_fake_bundle(tmp_path / "scout", 0, trained_on=["still"], data_hash="stills")
    first = assemble_bundle({CHANGE: create_change_bundle(tmp_path / "a"), DETECTOR: detector}, tmp_path / "first")
    first = first.copy_to(tmp_path / "1", tags={DETECTOR: {"run": "x"}}, version=1)
    assert (first.info.name, first.info.trained_on) == ("scout+change v1", ["frame", "still"])
    assert first.info.data_hash not in ("stills", "clips")

    assemble_bundle({DETECTOR: first, CHANGE: create_change_bundle(tmp_path / "b", b"newer")}, tmp_path / "second")
    second = Bundle.open(tmp_path / "second")
    assert second.info.components[DETECTOR] == first.info.components[DETECTOR]
    assert second.info.components[DETECTOR].tags == {"run": "x"}
    assert second.info.components[CHANGE].digest != first.info.components[CHANGE].digest
    assert (second.get_component_directory(CHANGE) / "change.safetensors").read_bytes() == b"newer"
    assert Detector(second).info == detector.info.detector


def test_a_bundle_without_a_detector_opens_but_refuses_single_images(tmp_path):
    assert create_change_bundle(tmp_path).info.name == "change"
    with pytest.raises(LookoutError, match="has no detector"):
        Detector.load(tmp_path)


@pytest.mark.parametrize(("stored", "expected"), [({}, 0.9), ({CHANGE: 0.7}, 0.7)])
def test_a_format_2_change_model_keeps_its_threshold(tmp_path, stored, expected):
    file = create_change_bundle(tmp_path).directory / "bundle.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 2, "alert_thresholds": stored}))
    assert Bundle.open(tmp_path).info.alert_thresholds == {CHANGE: expected}


@pytest.mark.parametrize("key", ["network", "size"])
def test_a_missing_detector_field_is_an_error(tmp_path, key):
    file = create_fake_bundle(tmp_path / "model", 0).directory / "bundle.json"
    file.write_text(json.dumps({name: value for name, value in json.loads(file.read_text()).items() if name != key}))
    with pytest.raises(LookoutError, match="damaged"):
        Bundle.open(file.parent)
