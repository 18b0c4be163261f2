import json

import pytest

from tests.data.factories import (
    FIRE,
    HEIGHT,
    SMOKE,
    SMOKE_BOX,
    WIDTH,
    list_boxes,
    read_files,
)
from tests.data.formats.builders import (
    BOTH,
    generate_photos,
    list_boxes_by_file,
    list_reasons,
)

RECTANGLE = {"x": 20, "y": 37.5, "width": 20, "height": 25}
SMOKE_RESULT = {"id": "r", "type": "rectanglelabels", "value": RECTANGLE | {"rectanglelabels": ["Smoke"]}}


def build_task(url, *annotations, **fields):
    return {"id": 1, "data": {"image": url}, "annotations": list(annotations), **fields}


def read_tasks(root, images, *tasks):
    return read_files(root, generate_photos(*images) | {"export.json": json.dumps(tasks)})


@pytest.mark.parametrize(
    "url",
    [
        "/data/upload/3/0a1b2c3d-ridge_1.jpg",
        "/data/local-files/?d=photos/ridge%20(1).jpg",
        "https://example.invalid/photos/ridge%20%281%29.jpg?token=a.png",
        "s3://bucket/photos/ridge (1).jpg",
    ],
)
def test_image_is_found_by_its_url(tmp_path, url):
    contents = read_tasks(tmp_path, ["ridge (1).jpg"], build_task(url, {"result": [SMOKE_RESULT]}))
    assert list_boxes_by_file(contents) == {"ridge (1).jpg": BOTH[:1]} and contents.problems == []


@pytest.mark.parametrize(
    ("results", "expected"),
    [
        ([{"value": SMOKE_RESULT["value"] | {"rotation": 90}}], [[0, 30, 20, 50]]),
        ([{"value": {"points": [[20, 37.5], [40, 37.5], [30, 62.5]], "polygonlabels": ["smoke"]}}], [SMOKE_BOX]),
        ([{"value": {"x": 30, "y": 50, "radiusX": 10, "radiusY": 12.5, "ellipselabels": ["smoke"]}}], [SMOKE_BOX]),
        (
            [
                {"id": "r", "type": "rectangle", "value": RECTANGLE},
                {"id": "r", "type": "labels", "value": RECTANGLE | {"labels": ["smoke"]}},
                {"id": "r", "type": "choices", "value": RECTANGLE | {"choices": ["dense"]}},
                {"type": "relation", "from_id": "r", "to_id": "r"},
            ],
            [SMOKE_BOX],
        ),
        ([SMOKE_RESULT, SMOKE_RESULT], [SMOKE_BOX] * 2),
        ([SMOKE_RESULT | {"original_width": 2 * WIDTH, "original_height": 2 * HEIGHT}], [SMOKE_BOX]),
    ],
)
def test_results_give_boxes(tmp_path, results, expected):
    (sample,) = read_tasks(tmp_path, ["a.jpg"], build_task("a.jpg", {"result": results})).samples
    assert list_boxes(sample) == [(SMOKE, xyxy) for xyxy in expected]


def test_skipped_tasks_predictions_and_disagreements_are_not_labels(tmp_path):
    boxed, empty = {"result": [SMOKE_RESULT]}, {"result": []}
    annotations = {
        "a.jpg": [boxed, empty | {"was_cancelled": True}],
        "b.jpg": [empty],
        "c.jpg": [empty, boxed | {"ground_truth": True}, empty],
        "d.jpg": [boxed, empty],
        "e.jpg": [boxed | {"was_cancelled": True}],
        **{f"unseen{index}.jpg": [] for index in range(12)},
    }
    tasks = [build_task(url, *each, predictions=[boxed], drafts=[boxed]) for url, each in annotations.items()]
    contents = read_tasks(tmp_path, annotations, *tasks)
    assert list_boxes_by_file(contents) == {"a.jpg": BOTH[:1], "b.jpg": [], "c.jpg": BOTH[:1]}
    assert len(contents.problems) == 14 and "was skipped" in list_reasons(contents)[1]


def test_minimal_export(tmp_path):
    submitted = {"annotator": 1, "annotation_id": 5}
    tasks = [
        submitted | {"image": "a.jpg", "label": [SMOKE_RESULT["value"]]},
        submitted | {"image": "b.jpg"},
        submitted | {"image": "c.jpg", "choice": "Fire"},
        {"image": "d.jpg", "annotator": None, "annotation_id": None},
    ]
    contents = read_tasks(tmp_path, [task["image"] for task in tasks], *tasks)
    assert list_boxes_by_file(contents) == {"a.jpg": BOTH[:1], "b.jpg": []}
    assert [sample.unboxed for sample, _ in contents.unboxed] == [(FIRE,)]


def test_taxonomy_labels_a_region_or_tags_the_image(tmp_path):
    taxonomy = {"taxonomy": [["hazard", "smoke"]]}
    region = build_task("a.jpg", {"result": [{"type": "taxonomy", "value": RECTANGLE | taxonomy}]})
    tag = build_task("b.jpg", {"result": [{"type": "taxonomy", "value": taxonomy}]})
    contents = read_tasks(tmp_path, ["a.jpg", "b.jpg"], region, tag)
    assert list_boxes_by_file(contents) == {"a.jpg": BOTH[:1]}
    assert [sample.unboxed for sample, _ in contents.unboxed] == [(SMOKE,)]
