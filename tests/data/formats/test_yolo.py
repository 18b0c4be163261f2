import pytest

from tests.data.factories import (
    FIRE,
    FIRE_LINE,
    HEIGHT,
    SMOKE,
    SMOKE_BOX,
    SMOKE_LINE,
    WIDTH,
    generate_photo,
    list_boxes,
    read_files,
)
from tests.data.formats.builders import BOTH, NAMES, SQUARE


@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("images/train/a.jpg", "labels/train/a.txt"),
        ("train/images/a.jpg", "train/labels/a.txt"),
        ("train_images/a.jpg", "train_labels/a.txt"),
        ("a.jpg", "a.txt"),
        ("images/a.jpg", "annotations/YOLO_CV/labels/a.txt"),
        ("Images/A.JPG", "Labels/a.TXT"),
        ("森林/images/fume\u0301e [1].v2.jpg", "森林/labels/fum\u00e9e [1].v2.txt"),
    ],
)
def test_yolo_layouts(tmp_path, image, label):
    unrelated_files = {".DS_Store": b"\0", "images/._a.jpg": b"\0", "labels/._a.txt": b"\0", "README.txt": "Hello"}
    contents = read_files(
        tmp_path, {image: generate_photo(0), label: SMOKE_LINE + FIRE_LINE, **NAMES, **unrelated_files}
    )
    assert [(sample.name, list_boxes(sample)) for sample in contents.samples] == [(f"s/{image}", BOTH)]
    assert contents.problems == []


def test_same_stem_in_two_directories_is_paired_by_directory(tmp_path):
    images = {f"images/{split}/a.jpg": generate_photo(seed) for seed, split in enumerate(["test", "train", "val"])}
    contents = read_files(
        tmp_path, {**images, "labels/train/a.txt": SMOKE_LINE, "labels/val/a.txt": FIRE_LINE, **NAMES}
    )
    assert list(map(list_boxes, contents.samples)) == [BOTH[:1], BOTH[1:]]
    assert [problem.file for problem in contents.problems] == ["s/images/test/a.jpg"]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff0 0.3 0.5 0.2 0.25\r\n1 0.7 0.25 0.2 0.25\r\n",
        "\n0\t0.3\t0.5\t0.2\t0.25  \n\n \n1.0  .7 25e-2 0.2 0.25",
        "0,0.3,0.5,0.2,0.25\r1, 0.7, 0.25, 0.2, 0.25",
        "0 0.3 0.5 0.2 0.25 17\n1 0.7 0.25 0.2 0.25",
        "0 0.3 0.5 0.2 0.25 0.93\n1 0.7 0.25 0.2 0.25 0.5 12",
        "0 0,3 0,5 0,2 0,25\n1;0,7;0,25;0,2;0,25",
    ],
)
def test_yolo_separators_and_line_endings(tmp_path, text):
    assert list_boxes(read_files(tmp_path, {"a.jpg": generate_photo(0), "a.txt": text, **NAMES}).samples[0]) == BOTH


@pytest.mark.parametrize(
    "names",
    [
        {"data.yaml": "names: [Fire, SMOKE]"},
        {"dataset.YML": "\ufeffnames:\r\n  1: smoke\r\n  0: flame\r\n"},
        {"labels/classes.txt": "\ufefffire\r\nsmoke\r\n\r\n"},
        {"obj.names": "fire\nsmoke"},
        {"classes.txt": "fire, smoke"},
        {"classes.txt": "# in id order\nfire\nsmoke", "runs/opt.yaml": "save_dir: !!python/tuple [runs]"},
    ],
)
def test_yolo_ids_use_the_name_file(tmp_path, names):
    contents = read_files(tmp_path, {"images/a.jpg": generate_photo(0), "labels/a.txt": SMOKE_LINE, **names})
    assert list_boxes(contents.samples[0]) == [(FIRE, SMOKE_BOX)] and contents.problems == []


@pytest.mark.parametrize(
    ("settings", "keypoints"),
    [
        ("kpt_shape: [2, 3]  # x, y, visible\nnames: [smoke, fire]", " 0.9 0.9 2 0 0 0"),
        ("\ufeffkpt_shape:\r\n- 1\r\n- 2\r\nnames: [smoke, fire]", " 0.9 0.9"),
    ],
)
def test_yolo_keypoints_are_not_taken_for_a_polygon(tmp_path, settings, keypoints):
    line = SMOKE_LINE.strip() + keypoints
    (sample,) = read_files(tmp_path, {"a.jpg": generate_photo(0), "a.txt": line, "data.yaml": settings}).samples
    assert (list_boxes(sample), sample.mask) == (BOTH[:1], None)


def test_yolo_polygon_gives_a_box_and_a_mask(tmp_path):
    line = "0 " + " ".join(f"{x / WIDTH} {y / HEIGHT}" for x, y in SQUARE)
    (sample,) = read_files(tmp_path, {"a.jpg": generate_photo(0), "a.txt": f"{line}\n{FIRE_LINE}", **NAMES}).samples
    assert list_boxes(sample) == BOTH
    assert sample.mask.classes == (SMOKE,)  # the fire has only a box
    assert sample.mask.decode_planes()[SMOKE, 30:50, 20:40].all() and sample.mask.decode_planes().sum() <= 21 * 21


def test_comma_in_a_name_does_not_shift_the_ids(tmp_path):
    files = {"a.jpg": generate_photo(0), "a.txt": FIRE_LINE, "classes.txt": "smoke, plume\nfire"}
    assert list_boxes(read_files(tmp_path, files).samples[0]) == BOTH[1:]
