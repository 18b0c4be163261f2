"""The Python API, the CLI and HTTP return identical detections."""

import json
import sys

import PIL.Image

from tests.serving.fake_model import SCENE_BOXES, WHITE, draw_scene, encode_image, encode_rotated_image


def test_python_the_command_and_http_give_the_same_boxes(workspace, service, tmp_path):
    translucent = draw_scene().convert("RGBA")
    translucent.putalpha(128)
    panorama = PIL.Image.new("RGB", (8000, 300))
    panorama.paste(WHITE, (5100, 0, 5900, 300))
    images = {
        "plain.jpg": encode_image(draw_scene(), "JPEG"),
        "large.jpg": encode_image(draw_scene(4000, 3000), "JPEG"),
        "rotated.jpg": encode_rotated_image(draw_scene(2048, 1536)),
        "grey.jpg": encode_image(draw_scene().convert("L"), "JPEG"),
        "alpha.png": encode_image(translucent),
        "wide.png": encode_image(panorama),
        "strip.jpg": encode_image(PIL.Image.new("RGB", (9000, 3), WHITE), "JPEG"),
        "small.png": encode_image(draw_scene(16, 12)),
        "pixel.png": encode_image(PIL.Image.new("RGB", (1, 1), WHITE)),
    }
    files = [str(tmp_path / name) for name in images]
    for name, content in images.items():
        (tmp_path / name).write_bytes(content)
    program = "import json, sys, fire_core; d = fire_core.Detector.load(); "
    program += "print(json.dumps([d(file).to_json() for file in sys.argv[1:]]))"

    python = json.loads(workspace.run_command([sys.executable, "-c", program, *files]).stdout)
    command = [json.loads(line) for line in workspace.run_lookout("detect", *files, "--json").stdout.splitlines()]
    http = {name: service.detect(content).json() for name, content in images.items()}

    assert all(python) and python == [report["detections"] for report in http.values()]
    assert command == [{"file": file, **report} for file, report in zip(files, http.values(), strict=True)]
    assert (http["rotated.jpg"]["width"], http["rotated.jpg"]["height"]) == (2048, 1536)
    upright = [[4 * edge for edge in box] for _, box in SCENE_BOXES]
    assert [detection["box"] for detection in http["rotated.jpg"]["detections"]] == upright
