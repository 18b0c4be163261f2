import json
from pathlib import Path

import pytest

from fire_core.data.class_map import ClassNames
from fire_core.data.discovery import SourceFiles
from fire_core.data.sample import Sample
from fire_core.errors import LookoutError
from fire_core.evaluation.coco_results import read_coco_results, select_listed_samples
from fire_core.vision.detections import Detections
from tests.data.factories import write_files

SAMPLES = [
    Sample(f"set/{name}", Path(name), "", (99, 99), Detections.from_arrays())
    for name in ("a/7.jpg", "a/x.1.JPG", "b/x.1.JPG")
]


def read_labels(tmp_path, results, annotations=None, encoding="utf-8"):
    rows = [{"image_id": image, "category_id": number, "bbox": [1, 2, 3, 4], "score": 0.5} for image, number in results]
    (tmp_path / "results.json").write_text(json.dumps(rows), encoding)
    names = ClassNames("set", SourceFiles(tmp_path), ["Flame", "smoke"], {})
    predictions = read_coco_results(tmp_path / "results.json", SAMPLES, annotations, names)
    assert all(box == [1, 2, 4, 6] for boxes in predictions for box in boxes.xyxy.tolist())
    return [[box["label"] for box in boxes.to_json()] for boxes in predictions]


@pytest.mark.parametrize("first", [0, 1])
def test_ids_follow_the_data_set_s_own_order(tmp_path, first):
    results = [(7, first), (r"b\X.1.jpg", first + 1)]
    assert read_labels(tmp_path, results, encoding="utf-8-sig") == [["fire"], [], ["smoke"]]


def test_an_annotation_file_gives_the_ids_and_the_images(tmp_path):
    listed = tmp_path / "listed.json"
    listed.write_text(
        json.dumps({"images": [{"id": 7, "file_name": "a/x.1.JPG"}], "categories": [{"id": 5, "name": "Smoke"}]})
    )
    assert read_labels(tmp_path, [(7, 5)], listed) == [[], ["smoke"], []]
    assert select_listed_samples(SAMPLES, listed) == [SAMPLES[1]]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ((7, 1), "do not show how"),
        (("x.1", 0), "fits several"),
        ((8, 0), "no image of"),
        ((7, "fire"), "0.category_id"),
    ],
)
def test_ambiguous_and_invalid_ids_are_refused(tmp_path, result, message):
    with pytest.raises(LookoutError, match=message):
        read_labels(tmp_path, [result])


def list_predicted_images(tmp_path, names, image_ids, annotations=None):
    """Return the `names` of the samples that get a detection."""
    samples = [
        Sample(f"set/{name}", Path(name), f"{n:064}", (99, 99), Detections.from_arrays())
        for n, name in enumerate(names)
    ]
    rows = [{"image_id": image, "category_id": 0, "bbox": [1, 2, 3, 4], "score": 0.5} for image in image_ids]
    (tmp_path / "results.json").write_text(json.dumps(rows))
    classes = ClassNames("set", SourceFiles(tmp_path), None, {})
    predictions = read_coco_results(tmp_path / "results.json", samples, annotations, classes)
    return [name for name, boxes in zip(names, predictions, strict=True) if len(boxes)]


def write_annotations(path, files):
    images = [{"id": number, "file_name": file} for number, file in enumerate(files)]
    write_files(path.parent, {path.name: {"images": images, "categories": [{"id": 0, "name": "smoke"}]}})
    return path


def test_a_stem_may_be_a_number_or_as_exported(tmp_path):
    names = ["0041.jpg", "0042.jpg", "a.png"]
    assert list_predicted_images(tmp_path, names, [42, "set_000000000000_a"]) == names[1:]


def test_numbers_are_all_ids_or_all_stems(tmp_path):
    names = ["1.jpg", "5.jpg", "9.jpg"]
    listed = write_annotations(tmp_path / "all.json", names)
    assert list_predicted_images(tmp_path, names, [1, 2], listed) == ["5.jpg", "9.jpg"]
    assert list_predicted_images(tmp_path, names, [1, 9], listed) == ["1.jpg", "9.jpg"]


def test_detections_on_an_image_that_was_left_out_go_to_no_other(tmp_path):
    write_files(tmp_path, {"b/x.jpg": b"", "unlabelled.jpg": b""})
    assert list_predicted_images(tmp_path, ["a/x.jpg", "y.jpg"], ["b/x.jpg", "unlabelled", "y"]) == ["y.jpg"]
    with pytest.raises(LookoutError, match="none of its images"):
        list_predicted_images(tmp_path, ["y.jpg"], ["unlabelled"])


@pytest.mark.parametrize("file", ["annotations/instances_val.json", "val/_annotations.coco.json"])
def test_an_annotation_file_means_the_images_of_its_own_split(tmp_path, file):
    listed = write_annotations(tmp_path / file, ["x.jpg"])
    assert list_predicted_images(tmp_path, ["train/x.jpg", "val/x.jpg"], [0], listed) == ["val/x.jpg"]
