"""Stored weights are found by name and shape, so a change to those needs a new format version and a migration."""

import json

import pytest
import torch

from fire_core.fingerprint import compute_digest
from fire_core.inference.bundle import BundleInfo
from fire_core.models.network import build_network
from fire_core.models.spec import NetworkSpec

FORMAT_1_LAYOUTS = {
    "yolov8": "cd82d6d63eb4",
    "mtl-fsfdet": "0bb0ce2f6b10",
    "yolov5": "80bee65a138c",
    "sps-yolov5": "79f951fdc0be",
    "scout": "4d33e5caacdf",
}
FORMAT_1_BUNDLE = """{
    "format_version": 1, "classes": ["smoke", "fire"], "size": 256, "enhancement": "when_dark",
    "network": {"architecture": "sps-yolov5", "scale": "n", "backbone": "mobilenetv4_conv_small.e2400_r224_in1k",
        "hybrid": null, "dysample": null, "cga": null, "segmentation": null, "sac": null, "psa": false},
    "suppression": {"soft": true, "iou": 0.5, "sigma": 0.5}, "mask_classes": [],
    "thresholds": {"smoke": 0.2, "fire": 0.3},
    "parameters": 1, "gflops": 1.5, "demo": false, "data_hash": "d", "code_hash": "c", "version": 3,
    "metrics": {"test_map50": 0.5}, "trained_on": ["0123"]
}"""


def hash_state_dict_layout(spec):
    with torch.device("meta"):
        tensors = build_network(spec).state_dict()
    return compute_digest(*sorted(f"{name} {tuple(tensor.shape)}" for name, tensor in tensors.items()))[:12]


@pytest.mark.parametrize("architecture", FORMAT_1_LAYOUTS)
def test_names_and_shapes_are_those_of_format_1(architecture):
    stored = json.loads(FORMAT_1_BUNDLE)
    stored["network"] |= {"architecture": architecture, "psa": None}
    assert (
        hash_state_dict_layout(NetworkSpec(**BundleInfo(**stored).detector.network)) == FORMAT_1_LAYOUTS[architecture]
    )


def test_the_lean_scout_keeps_its_names_and_shapes():
    stored = json.loads(FORMAT_1_BUNDLE) | {"network": NetworkSpec(architecture="scout").model_dump()}
    assert hash_state_dict_layout(NetworkSpec(**BundleInfo(**stored).detector.network)) == "c683ee0cd3b2"
