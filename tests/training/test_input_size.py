from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fire_core.data.sample import Sample
from fire_core.training.input_size import INPUT_SIZES, MIN_BOX_SIDE, choose_input_size
from fire_core.training.recipe import Recipe
from fire_core.vision.detections import Detections


def build_samples(source, image_width, box_side, count=20):
    boxes = Detections.from_arrays([[0, 0, box_side, box_side]], [0])
    return [Sample(f"{source}/{i}.jpg", Path(), "", (image_width, image_width // 2), boxes) for i in range(count)]


@pytest.mark.parametrize(
    ("image_width", "box_side", "expected"), [(1920, 400, 256), (640, 40, 416), (3072, 30, 640), (300, 4, 320)]
)
def test_one_source_of_small_boxes_sets_the_size(image_width, box_side, expected):
    photos = build_samples("photos", 640, 300, count=500)
    assert choose_input_size(photos + build_samples("towers", image_width, box_side)) == expected


def test_a_few_boxes_or_none_give_the_smallest_size():
    assert choose_input_size(build_samples("towers", 3072, 30, count=3)) == choose_input_size([]) == 256


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(64, 4000), st.integers(1, 32))
def test_boxes_keep_their_minimum_side_or_their_resolution(image_width, box_side):
    size = choose_input_size(build_samples("towers", image_width, box_side))
    assert size == INPUT_SIZES[-1] or box_side * (size + 1) / image_width >= min(box_side, MIN_BOX_SIDE)


def test_only_an_automatic_size_is_resolved():
    samples = build_samples("towers", 3072, 30)
    explicit, automatic = (Recipe(architecture="scout", size=size).resolve_size(samples) for size in (128, "auto"))
    assert (explicit.input_size, automatic.input_size) == (128, 640)
    assert automatic.compute_epoch_size(0) == 256
    with pytest.raises(ValueError, match="must be auto, or a multiple of 32"):
        Recipe(architecture="scout", size=100)
