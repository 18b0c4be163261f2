import base64

import PIL.Image

from tests.data.factories import (
    SMOKE,
    generate_photo,
    list_boxes,
    read_files,
)
from tests.data.formats.builders import BOTH, SQUARE, encode_image


def test_labelme_shapes(tmp_path):
    patch = base64.b64encode(encode_image(PIL.Image.new("L", (10, 5), 1))).decode()
    shapes = [
        {"label": "smoke", "points": SQUARE},
        {"label": "fire", "shape_type": "rectangle", "points": [[80, 30], [60, 10]]},
        {"label": "smoke", "shape_type": "circle", "points": [[70, 60], [80, 60]]},
        {"label": "smoke", "shape_type": "mask", "points": [[5, 6], [14, 10]], "mask": patch},
    ]
    (sample,) = read_files(
        tmp_path, {"a (1).jpg": generate_photo(0), "a (1).json": {"shapes": shapes, "imagePath": "x.jpg"}}
    ).samples
    assert list_boxes(sample) == [*BOTH, (SMOKE, [60, 50, 80, 70]), (SMOKE, [5, 6, 15, 11])]
    assert sample.mask.classes == (SMOKE,) and sample.mask.decode_planes()[SMOKE, [40, 60, 8], [30, 70, 8]].all()


def test_labelme_file_with_no_image_is_reported(tmp_path):
    contents = read_files(tmp_path, {"a.jpg": generate_photo(0), "a.json": {"shapes": []}, "b.json": {"shapes": []}})
    assert [(problem.file, problem.reason) for problem in contents.problems] == [("s/b.json", "no image has its name")]


def test_labelme_group_is_one_object_and_rotated_box_has_no_mask(tmp_path):
    shapes = [
        {"label": "smoke", "points": SQUARE, "group_id": 0},
        {"label": "fire", "points": [[70, 10], [80, 20], [70, 30], [60, 20]], "group_id": 0, "shape_type": "rotation"},
        {"label": "smoke", "points": [[50, 60], [60, 60], [60, 70]], "group_id": 0},
        {"label": "smoke", "points": SQUARE, "group_id": None},
    ]
    (sample,) = read_files(tmp_path, {"a.jpg": generate_photo(0), "a.json": {"shapes": shapes}}).samples
    assert list_boxes(sample) == [(SMOKE, [20, 30, 60, 70]), *BOTH[::-1]] and sample.mask.classes == (SMOKE,)
    assert sample.mask.decode_planes()[SMOKE, [40, 62, 55], [30, 58, 45]].tolist() == [True, True, False]
