"""Class names and ids that need a mapping, and classes that a source never names."""

import re
import shlex

import pytest

from fire_core.errors import LookoutError
from fire_core.evaluation.report import Report
from fire_core.vision.detections import Detections
from pipelines.cli.source_options import parse_reader_options
from tests.data.factories import (
    FIRE,
    FIRE_BOX,
    FIRE_LINE,
    SMOKE,
    SMOKE_BOX,
    SMOKE_LINE,
    generate_photo,
    list_boxes,
    read_files,
)
from tests.data.formats.builders import SQUARE, build_coco, build_mask, build_voc

IMAGES = {"a.jpg": generate_photo(0), "b.jpg": generate_photo(1)}
SMOKE_RECORD = {"category_id": 1, "bbox": [20, 30, 20, 20]}
SMOKE_ONLY_LABELS = {
    "voc": {"a.xml": build_voc(("smoke", SMOKE_BOX)), "b.xml": build_voc()},
    "labelme": {"a.json": {"shapes": [{"label": "smoke", "points": SQUARE}]}, "b.json": {"shapes": []}},
    "yolo": {"a.txt": SMOKE_LINE, "b.txt": "", "classes.txt": "smoke"},
    "coco": {"one.json": build_coco([SMOKE_RECORD], {1: "smoke"}), "two.json": build_coco([], {1: "smoke"}, "b.jpg")},
    "masks": {"masks/a.png": build_mask(255), "masks/b.png": build_mask(), "classes.txt": "smoke"},
}
THRESHOLDS = {"smoke": 0.5, "fire": 0.5}


@pytest.mark.parametrize("label_format", SMOKE_ONLY_LABELS)
def test_flames_in_a_smoke_only_source_are_not_false_alarms(tmp_path, label_format):
    samples = read_files(tmp_path, IMAGES | SMOKE_ONLY_LABELS[label_format]).samples
    assert [sample.labelled for sample in samples] == [(SMOKE,), (SMOKE,)]

    both, fire = (
        Detections.from_arrays([SMOKE_BOX, FIRE_BOX], [SMOKE, FIRE]),
        Detections.from_arrays([FIRE_BOX], [FIRE]),
    )
    for second_detections, expected_rate in ((fire, 0), (both, 1)):
        report = Report.from_detections(samples, [both, second_detections], THRESHOLDS)
        assert report.scores["false_alarm_rate"] == report.overall.scores["false_alarm_rate"] == expected_rate
        assert report.to_json()["confusion"]["background"]["fire"] == 0


@pytest.mark.parametrize(
    ("files", "settings"),
    [
        ({"a.xml": build_voc(("smoke", SMOKE_BOX)), "b.xml": build_voc(("flame", FIRE_BOX))}, {}),
        (SMOKE_ONLY_LABELS["voc"] | {"classes.txt": "smoke\nfire"}, {}),
        (SMOKE_ONLY_LABELS["voc"], {"labelled": ["smoke", "fire"]}),
        ({"a.xml": build_voc(), "b.xml": build_voc()}, {}),
        ({"a.txt": "", "b.txt": "", "classes.txt": "smoke"}, {"negatives": True}),
    ],
    ids=["in-another-file", "in-a-name-list", "declared", "only-empty-labels", "negatives"],
)
def test_both_classes_are_labelled(tmp_path, files, settings):
    assert [sample.labelled for sample in read_files(tmp_path, IMAGES | files, **settings).samples] == [
        (SMOKE, FIRE)
    ] * 2


def test_labelled_setting_overrides_the_name_list(tmp_path):
    files = IMAGES | {"a.txt": SMOKE_LINE, "b.txt": "", "classes.txt": "smoke\nfire"}
    assert [sample.labelled for sample in read_files(tmp_path, files, labelled=["smoke"]).samples] == [(SMOKE,)] * 2


@pytest.mark.parametrize(
    "labels", [{"a.xml": build_voc(("rook", SMOKE_BOX))}, {"a.txt": SMOKE_LINE, "classes.txt": "rook"}]
)
def test_ignoring_every_class_yields_no_negatives(tmp_path, labels):
    with pytest.raises(LookoutError, match="name neither smoke nor fire"):
        read_files(tmp_path, {"a.jpg": generate_photo(0)} | labels, class_map={"rook": "ignore"})


def test_one_hint_covers_every_unknown_name_and_id(tmp_path):
    files = IMAGES | {"c.jpg": generate_photo(2), "classes.txt": "rook", "a.txt": SMOKE_LINE, "b.txt": FIRE_LINE}
    with pytest.raises(LookoutError, match="unknown classes \"O'Neil's car\", 'rook', '1'") as error:
        read_files(tmp_path, files | {"c.xml": build_voc(("O'Neil's car", FIRE_BOX))})
    mappings = shlex.split(str(error.value).rpartition(": ")[2])[5::2]
    with pytest.raises(LookoutError, match="expected NAME=smoke"):  # pasted unedited, it maps nothing
        parse_reader_options(mappings, None, False)

    targets = ["ignore", "Smoke", "fire"]
    mappings = [re.sub("CLASS$", target, mapping) for mapping, target in zip(mappings, targets, strict=True)]
    samples = read_files(tmp_path, **parse_reader_options(mappings, None, False)).samples
    assert list(map(list_boxes, samples)) == [[(SMOKE, SMOKE_BOX)], [(FIRE, FIRE_BOX)], []]
    assert {sample.labelled for sample in samples} == {(SMOKE, FIRE)}


def test_mapped_id_must_not_contradict_the_name_list(tmp_path):
    files = {"a.jpg": generate_photo(0), "a.txt": SMOKE_LINE, "data.yaml": "names: [fire]"}
    with pytest.raises(LookoutError, match="id 0 is fire, and --map that it is smoke"):
        read_files(tmp_path, files, class_map={"0": "smoke"})


def test_digits_in_the_name_list_are_names_and_not_ids(tmp_path):
    files = {"a.jpg": generate_photo(0), "a.txt": SMOKE_LINE, "data.yaml": "names: ['1', '0']"}
    assert list_boxes(read_files(tmp_path, files, class_map={"0": "smoke", "1": "fire"}).samples[0]) == [
        (FIRE, SMOKE_BOX)
    ]


@pytest.mark.parametrize("mappings", [["rook"], ["smoke"], ["rook=cloud"], ["rook=smoke", "Rook=fire"]])
def test_malformed_mapping_is_refused(mappings):
    with pytest.raises(LookoutError, match="--map"):
        parse_reader_options(mappings, None, False)
