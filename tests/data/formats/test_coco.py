import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pycocotools import mask as reference

from fire_core.data.formats.coco import _decode_runs
from tests.data.factories import (
    FIRE,
    HEIGHT,
    SMOKE,
    WIDTH,
    generate_photo,
    list_boxes,
    read_files,
)
from tests.data.formats.builders import BOTH, SQUARE, build_coco, build_mask


@pytest.mark.parametrize(("smoke", "fire"), [(0, 1), (1, 2), (17, 3)])
def test_coco_classes_are_mapped_by_name(tmp_path, smoke, fire):
    objects = [{"category_id": smoke, "bbox": [20, 30, 20, 20]}, {"category_id": fire, "bbox": [60, 10, 20, 20]}]
    label = build_coco(objects, {fire: "Flame", smoke: "NightSmoke", 99: "never used"}, "C:\\old\\a.jpg")
    (sample,) = read_files(tmp_path, {"frames/a.jpg": generate_photo(0), "annotations/all.json": label}).samples
    assert list_boxes(sample) == BOTH and sample.mask is None


def test_coco_files_find_their_own_images(tmp_path):
    files = {"train2017/a.jpg": generate_photo(0), "val2017/a.jpg": generate_photo(1)}
    files["annotations/instances_train2017.json"] = build_coco(
        [{"category_id": 1, "bbox": [20, 30, 20, 20]}], {1: "smoke"}
    )
    files["annotations/instances_val2017.json"] = build_coco([], {1: "smoke"})
    train, val = read_files(tmp_path, files).samples
    assert list_boxes(train) == BOTH[:1] and val.is_negative


def test_coco_outlines(tmp_path):
    runs = reference.encode(np.asfortranarray(build_mask(fire=1)))
    objects = [
        {"category_id": 1, "segmentation": [np.ravel(SQUARE).tolist()]},
        {"category_id": 2, "segmentation": {"size": runs["size"], "counts": runs["counts"].decode()}},
    ]
    (sample,) = read_files(
        tmp_path, {"a.jpg": generate_photo(0), "all.json": build_coco(objects, {1: "smoke", 2: "fire"})}
    ).samples
    assert list_boxes(sample) == BOTH and sample.mask.classes == (SMOKE, FIRE)
    assert np.array_equal(sample.mask.decode_planes()[FIRE], build_mask(fire=1))


@settings(derandomize=True, max_examples=60, deadline=None)
@given(arrays(np.uint8, st.tuples(st.integers(1, 40), st.integers(1, 40)), elements=st.integers(0, 1)))
def test_run_lengths_decode_as_pycocotools_encodes(mask):
    runs = reference.encode(np.asfortranarray(mask))
    assert np.array_equal(_decode_runs({**runs, "counts": runs["counts"].decode()}, mask.shape[::-1]), mask)


def test_plain_run_lengths():
    assert _decode_runs({"size": [2, 3], "counts": [1, 2, 3]}, (3, 2)).tolist() == [[0, 1, 0], [1, 0, 0]]


@pytest.mark.parametrize(("used", "labelled"), [(1, (SMOKE,)), (0, (SMOKE, FIRE))])
def test_roboflow_s_root_category_is_not_a_labelled_class(tmp_path, used, labelled):
    label = build_coco(
        [{"category_id": used, "bbox": [20, 30, 20, 20], "segmentation": {}}], {0: "wildfire", 1: "smoke"}
    )
    label["categories"][0]["supercategory"], label["categories"][1]["supercategory"] = "none", "wildfire"
    assert (
        read_files(tmp_path, {"a.jpg": generate_photo(0), "_annotations.coco.json": label}).samples[0].labelled
        == labelled
    )


def test_coco_crowd_is_an_object_since_cvat_marks_every_mask_as_one(tmp_path):
    runs = {"size": [HEIGHT, WIDTH], "counts": [20 * HEIGHT, 5 * HEIGHT, 75 * HEIGHT]}
    label = build_coco([{"category_id": 1, "iscrowd": 1, "segmentation": runs}], {1: "smoke"})
    assert list_boxes(read_files(tmp_path, {"a.jpg": generate_photo(0), "all.json": label}).samples[0]) == [
        (SMOKE, [20, 0, 25, HEIGHT])
    ]
