"""Real bundles whose output a test controls: each reads its boxes from one row of the image's own pixels."""

import numpy as np
import onnx

from fire_core.data.sample import Sample
from fire_core.inference.bundle import Bundle, BundleInfo
from fire_core.vision.detections import Detections
from fire_core.vision.images import write_image

SIDE, MAX_BOXES = 64, 4
BOX, OTHER_BOX = [10, 10, 30, 30], [40, 40, 60, 60]

_GRAPH = """
<ir_version: 8, opset_import: ["" : 18]>
fake (uint8[1, H, W, 3] image) => (float[1, 4, 4] boxes, float[1, 4, 2] scores) {
    start = Constant <value_ints = [0, ROW, 0]> ()
    end = Constant <value_ints = [1, NEXT, 8]> ()
    shape = Constant <value_ints = [1, 4, 6]> ()
    sizes = Constant <value_ints = [4, 2]> ()
    hundred = Constant <value_float = 100.0> ()
    pixels = Cast <to = 1> (image)
    row = Slice (pixels, start, end)
    table = Reshape (row, shape)
    boxes, percent = Split <axis = 2> (table, sizes)
    scores = Div (percent, hundred)
}
"""


def create_fake_bundle(directory, row, **changes):
    directory.mkdir(parents=True)
    onnx.save(
        onnx.parser.parse_model(_GRAPH.replace("ROW", str(row)).replace("NEXT", str(row + 1))), directory / "model.onnx"
    )
    (directory / "model.safetensors").touch()
    fields = {
        "network": {"architecture": directory.name},
        "size": SIDE,
        "enhancement": "off",
        "suppression": {},
        "mask_classes": [],
        "trained_on": [],
        "thresholds": {"smoke": 0.5, "fire": 0.5},
        "parameters": 0,
        "gflops": 0,
        "demo": False,
        "data_hash": "",
        "code_hash": "",
    }
    bundle = Bundle(directory, BundleInfo(**fields | changes))
    bundle.write_info()
    return bundle


def create_fake_sample(directory, name, ground_truth, *predictions, scene="", brightness=128):
    """`predictions` has a list of (box, class id, score) for each row's bundle."""
    image = np.full((SIDE, SIDE, 3), brightness, np.uint8)
    for row, boxes in enumerate(predictions):
        table = np.zeros((MAX_BOXES, 6))
        for index, (box, class_id, score) in enumerate(boxes):
            table[index, :4], table[index, 4 + class_id] = box, round(100 * score)
        image[row, : 2 * MAX_BOXES] = table.reshape(-1, 3)
    write_image(directory / f"{name}.png", image)
    labels = Detections.from_arrays(*zip(*ground_truth, strict=True))
    return Sample(f"{name}.png", directory / f"{name}.png", name, (SIDE, SIDE), labels, scene=scene)
