"""A fake model with known outputs, images for it, and a workspace that needs no pipeline run."""

import io

import numpy as np
import onnx
import PIL.Image

from fire_core.inference.bundle import Bundle, BundleInfo
from fire_core.inference.file_names import ONNX_FILE
from pipelines.workspace.files import write_link

WHITE, GREY, RED = (255, 255, 255), (205, 205, 205), (255, 0, 0)
RUN_ID, DATA_HASH = "a1" * 16, "d2" * 32
SCENE_BOXES = [("fire", [256, 256, 320, 320]), ("smoke", [64, 64, 128, 128]), ("smoke", [384, 0, 448, 64])]

# Bright is smoke and red is fire. Each 16 px cell is a candidate box, with the score of its best pixel.
_NETWORK = """
<ir_version: 8, opset_import: ["" : 18]>
fake (uint8[1, height, width, 3] image)
 => (float[1, candidates, 4] boxes, float[1, candidates, 2] scores, float[1, 2, height, width] masks)
<float[2, 3, 1, 1] weights = {0.03, 0, 0, -0.04, 0, 0.04}, float[2] bias = {-5.5, -7}, float zero = {0},
 float cell = {16}, int64 rows = {2}, int64 columns = {3}, int64[3] twos = {1, 2, -1}, int64[3] fours = {1, 4, -1},
 int64[1] first = {0}, int64[1] second = {1}>
{
    floats = Cast<to = 1>(image)
    planes = Transpose<perm = [0, 3, 1, 2]>(floats)
    logits = Conv(planes, weights, bias)
    masks = Sigmoid(logits)
    cells = MaxPool<kernel_shape = [16, 16], strides = [16, 16]>(masks)
    flat = Reshape(cells, twos)
    scores = Transpose<perm = [0, 2, 1]>(flat)
    plane = Slice(cells, first, second, second)
    zeros = Mul(plane, zero)
    steps = Add(zeros, cell)
    right = CumSum(steps, columns)
    bottom = CumSum(steps, rows)
    left = Sub(right, cell)
    top = Sub(bottom, cell)
    corners = Concat<axis = 1>(left, top, right, bottom)
    listed = Reshape(corners, fours)
    boxes = Transpose<perm = [0, 2, 1]>(listed)
}
"""


def register_bundle(root, version, **changes):
    directory = root / "models" / str(version)
    directory.mkdir(parents=True)
    onnx.save(onnx.parser.parse_model(_NETWORK), directory / ONNX_FILE)
    fields = {
        "network": {"architecture": "fake"},
        "size": 128,
        "enhancement": "off",
        "suppression": {},
        "mask_classes": [0],
        "trained_on": [],
        "thresholds": {"smoke": 0.5, "fire": 0.4},
        "tile_thresholds": {"smoke": 0.6},
        "parameters": 8,
        "gflops": 0,
        "demo": False,
        "data_hash": DATA_HASH,
        "code_hash": "",
        "version": version,
    }
    bundle = Bundle(directory, BundleInfo(**fields | changes))
    bundle.info.components["detector"].tags["run_id"] = RUN_ID
    bundle.write_info()
    return directory


def link_champion(root, version):
    write_link(root / "models/champion", root / "models" / str(version))


def draw_scene(width=512, height=384):
    """Return a dark image with patches in three cells: white smoke (0.90), grey smoke (0.66) and fire (0.96)."""
    pixels = np.full((height, width, 3), 30, np.uint8)
    for colour, (column, row) in ((WHITE, (1, 1)), (GREY, (6, 0)), (RED, (4, 4))):
        left, top = (column + 0.2) * width / 8, (row + 0.2) * height / 6
        pixels[int(top) : int(top + 0.6 * height / 6) + 1, int(left) : int(left + 0.6 * width / 8) + 1] = colour
    return PIL.Image.fromarray(pixels)


def encode_image(image, image_format="PNG", **options):
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


def encode_rotated_image(image, image_format="JPEG"):
    """Encode `image` as a phone does: rotated pixels, and an EXIF orientation that restores them."""
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    return encode_image(image.rotate(90, expand=True), image_format, exif=exif)
