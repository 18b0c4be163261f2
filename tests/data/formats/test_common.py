import numpy as np
import PIL.Image
import pytest

from fire_core.data.formats import FORMATS
from fire_core.data.formats.annotation import Annotation, Shape, pair_labels_by_name
from tests.data.factories import (
    FIRE,
    HEIGHT,
    SMOKE,
    SMOKE_BOX,
    SMOKE_LINE,
    WIDTH,
    generate_photo,
    list_boxes,
    read_files,
)
from tests.data.formats.builders import BOTH, NAMES, SQUARE, build_coco, build_mask, build_voc, encode_image


def test_labels_are_for_the_upright_image(tmp_path):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    rotated = encode_image(PIL.Image.fromarray(np.rot90(generate_photo(0))), "JPEG", exif=exif)
    labels = {
        "a.txt": SMOKE_LINE,
        "b.xml": build_voc(("smoke", SMOKE_BOX)),
        "c.xml": build_voc(("smoke", SMOKE_BOX), size=(80, 100)),
    }
    contents = read_files(tmp_path, {"a.jpg": rotated, "b.jpg": rotated, "c.jpg": rotated, **labels, **NAMES})
    assert [(sample.size_wh, list_boxes(sample)) for sample in contents.samples] == [((WIDTH, HEIGHT), BOTH[:1])] * 2
    assert contents.problems[0].file == "s/c.xml" and "EXIF" in contents.problems[0].reason


@pytest.mark.parametrize("exif", [b"Exif\0\0not a TIFF header", b"Exif\0\0II*\0"])
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_image_with_damaged_exif_is_read(tmp_path, format, exif):
    files = {
        "a.jpg": encode_image(PIL.Image.fromarray(generate_photo(0)), format, exif=exif),
        "a.txt": SMOKE_LINE,
        **NAMES,
    }
    assert list_boxes(read_files(tmp_path, files).samples[0]) == BOTH[:1]


def test_same_labels_in_two_formats_count_once(tmp_path):
    files = {
        "images/a.jpg": generate_photo(0),
        "yolo/labels/a.txt": SMOKE_LINE,
        "voc/Annotations/a.xml": build_voc(("fire", SMOKE_BOX)),
    }
    assert list_boxes(read_files(tmp_path, files).samples[0]) == [
        (FIRE, SMOKE_BOX)
    ]  # the YOLO id has no name to contradict it
    assert list_boxes(read_files(tmp_path, format="yolo", classes=["smoke"]).samples[0]) == BOTH[:1]


@pytest.mark.parametrize(
    ("file", "content", "reason"),
    [
        ("b.txt", SMOKE_LINE + "0 0.5 0.5 0.2", "line 2: 4 values"),
        ("b.txt", "\n0 0.5 nan 0.2 0.2", "line 2: 'nan' is not a number"),
        ("b.txt", "0 0.5 0.5 0.2 0.2 93.5", "line 1: the last value, 93.5, is neither a score"),
        ("b.txt", "0 30 40 20 20", "line 1: coordinates must be fractions"),
        ("b.txt", "-1 0.5 0.5 0.2 0.2", "line 1: -1 is not a class id"),
        ("b.txt", "0 0.5 0.5 0 0.2", "line 1: the box has no area"),
        ("b.txt", "0 1.2 0.5 0.6 0.2", "line 1: the box reaches far outside"),
        ("b.txt", SMOKE_LINE.encode("utf-16"), "not UTF-8"),
        ("b.xml", "<annotation>\n<object>", "line 2"),
        ("b.xml", build_voc(("smoke", ["", 1, 5, 5])), "object 1: 'bndbox/xmin' is missing"),
        (
            "b.xml",
            build_voc(("smoke", SMOKE_BOX), size=(200, 160)),
            "drawn on a 200 x 160 image, but this one is 100 x 80",
        ),
        ("b.xml", build_voc(("smoke", [0.2, 0.3, 0.4, 1])), "fractions"),
        ("b.json", {"shapes": [{"label": "smoke", "points": [[0.1, 0.1], [0.9, 0.1], [0.5, 0.8]]}]}, "fractions"),
        (
            "all.json",
            build_coco([{"category_id": 1, "bbox": [0.8, 0.7, 0.4, 0.5]}], {1: "smoke"}, "b.jpg"),
            "fractions",
        ),
        ("all.json", build_coco([], {1: "person"}, "b.jpg"), "name neither smoke nor fire"),
        ("b.json", '{"shapes":\n[', "line 2: not valid JSON"),
        ("b.json", {"shapes": [{"label": "smoke", "shape_type": "line", "points": SQUARE}]}, "shape 1: a line"),
        ("b.json", {"shapes": [{"label": "smoke", "points": SQUARE}], "imageWidth": 9, "imageHeight": 9}, "9 x 9"),
        ("b.json", {"shapes": [], "flags": {"smoke": True, "fire": False}}, "flagged as smoke, but"),
        (
            "all.json",
            build_coco(
                [{"category_id": 1, "segmentation": {"size": [80, 100], "counts": "~~~~"}}], {1: "smoke"}, "b.jpg"
            ),
            "annotation 1",
        ),
        (
            "all.json",
            build_coco(
                [{"category_id": 1, "segmentation": {"size": [80, 100], "counts": [8001, -1]}}], {1: "smoke"}, "b.jpg"
            ),
            "annotation 1",
        ),
        ("all.json", build_coco([{"id": 7, "category_id": 1, "bbox": [1, 2]}], {1: "smoke"}, "b.jpg"), "annotation 7"),
        ("masks/b.png", build_mask(1)[:40], "the mask is 100 x 40"),
        ("masks/b.jpg", build_mask(1), "JPEG blurs"),
        ("masks/b.png", b"junk", "not a readable"),
    ],
)
def test_corrupt_label_is_skipped_with_location_and_reason(tmp_path, file, content, reason):
    contents = read_files(
        tmp_path, {"a.jpg": generate_photo(0), "a.txt": SMOKE_LINE, "b.jpg": generate_photo(1), file: content, **NAMES}
    )
    assert [sample.name for sample in contents.samples] == ["s/a.jpg"]
    (problem,) = contents.problems
    assert problem.file == f"s/{file}" and reason in problem.reason


def test_box_slightly_outside_is_clipped(tmp_path):
    (sample,) = read_files(
        tmp_path, {"a.jpg": generate_photo(0), "a.xml": build_voc(("smoke", [-2, -0.5, 103, 81]))}
    ).samples
    assert list_boxes(sample) == [(SMOKE, [0, 0, WIDTH, HEIGHT])]


def find_corner_labels(files, names):
    def read_corners(file, size_wh):
        name, *corners = (files.root / file).read_text().split()
        return Annotation([Shape(name, list(map(float, corners)), "line 1")])

    return pair_labels_by_name(files, files.list_by_suffix(".corners"), read_corners)


def test_registered_format_is_read(tmp_path, monkeypatch):
    monkeypatch.setitem(FORMATS, "corners", f"{__name__}:find_corner_labels")
    files = {"images/a.jpg": generate_photo(0), "labels/a.corners": "flame 60 10 80 30"}
    assert (
        list_boxes(read_files(tmp_path, files).samples[0])
        == list_boxes(read_files(tmp_path, format="corners").samples[0])
        == BOTH[1:]
    )


def test_rotated_cvat_box_gives_its_bounds(tmp_path):
    rotated = "<attributes><attribute><name>rotation</name><value>270.0</value></attribute></attributes></object>"
    record = {"category_id": 1, "bbox": [20, 35, 40, 10], "segmentation": [], "attributes": {"rotation": 90.0}}
    labels = {"b.xml": build_voc(("smoke", [20, 35, 60, 45])).replace("</object>", rotated)}
    contents = read_files(
        tmp_path,
        {
            "a.jpg": generate_photo(0),
            "b.jpg": generate_photo(1),
            "all.json": build_coco([record], {1: "smoke"}),
            **labels,
        },
    )
    assert list(map(list_boxes, contents.samples)) == [[(SMOKE, [35, 20, 45, 60])]] * 2
