"""`evaluate --predictions` on a data set that has several splits."""

import json

import pytest

from fire_core.errors import LookoutError
from pipelines.cli.evaluate import evaluate
from tests.data.factories import SMOKE_LINE, generate_photo, write_files
from tests.data.formats.builders import build_coco

SPLITS = ("train", "valid", "test")
BBOX = [20, 30, 20, 20]
CATEGORIES = {1: "fire", 2: "smoke"}


def create_dataset(layout):
    files = {}
    for index, split in enumerate(SPLITS):
        document = build_coco([{"category_id": 2, "bbox": BBOX}], CATEGORIES, f"{index}.jpg")
        files |= {
            "coco": {f"{split}/{index}.jpg": generate_photo(index), f"{split}/_annotations.coco.json": document},
            "flat-coco": {
                f"images/{index}.jpg": generate_photo(index),
                f"annotations/instances_{split}2017.json": document,
            },
            "yolo": {
                f"images/{split}/{index}.jpg": generate_photo(index),
                f"labels/{split}/{index}.txt": "1" + SMOKE_LINE[1:],
                "data.yaml": "names: [fire, smoke]",
            },
        }[layout]
    return files


@pytest.fixture
def score(tmp_path, monkeypatch, capsys):
    def score_predictions(files, image_ids, bbox=BBOX):
        results = [{"image_id": image_id, "category_id": 2, "bbox": bbox, "score": 0.9} for image_id in image_ids]
        write_files(tmp_path, {"results.json": json.dumps(results)})
        evaluate(write_files(tmp_path / "dataset", files), predictions=tmp_path / "results.json", as_json=True)
        report = json.loads(capsys.readouterr().out)
        return report["images"], round(report["map50"], 2)

    monkeypatch.chdir(tmp_path)
    return score_predictions


@pytest.mark.parametrize("layout", ["coco", "flat-coco", "yolo"])
@pytest.mark.parametrize(
    ("image_ids", "expected"),
    [(["0.jpg", "1.jpg", "2.jpg"], (3, 1)), (["2.jpg"], (1, 1)), (["0.jpg", "1.jpg"], (3, 0.66)), ([], (3, 0))],
    ids=["all", "one-split", "missed-image", "no-detections"],
)
def test_predicted_splits_are_scored_with_the_datasets_ids(score, layout, image_ids, expected):
    assert score(create_dataset(layout), image_ids) == expected


def test_conflicting_category_ids_are_refused(score):
    files = create_dataset("coco") | {"test/_annotations.coco.json": build_coco([], {1: "smoke", 2: "fire"}, "2.jpg")}
    with pytest.raises(LookoutError, match=r"category id 2 is fire in .* and smoke in .*--annotations"):
        score(files, ["0.jpg"])


def test_image_ids_of_one_coco_file_are_not_read_as_stems(score):
    with pytest.raises(LookoutError, match=r"image ids fit .*test/_annotations.*--annotations"):
        score(create_dataset("coco"), [0])


def test_fractional_boxes_are_refused(score):
    with pytest.raises(LookoutError, match="fractions"):
        score(create_dataset("coco"), ["0.jpg"], [0.2, 0.375, 0.2, 0.25])
