import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from fire_core.data.corrections import EXCLUDED_REASON, format_box, parse_box
from fire_core.data.merge import merge_sources, read_merged
from fire_core.data.source import SourceSettings
from fire_core.errors import LookoutError
from tests.data.factories import HEIGHT, WIDTH, generate_photo, write_files


@pytest.fixture
def merge(tmp_path):
    """Return a function that merges a source with masks of smoke and fire, in which c.png is a copy of a.png."""
    mask = np.zeros((HEIGHT, WIDTH), np.uint8)
    mask[0:10, 0:10], mask[20:30, 20:30] = 1, 2
    files = {f"images/{name}.png": generate_photo(int(name == "b")) for name in "abc"}
    root = write_files(tmp_path / "s", files | {f"masks/{name}.png": mask for name in "abc"})

    def merge_corrected(corrections):
        source = SourceSettings(classes=["smoke", "fire"], corrections=corrections)
        merge_sources({"s": (root, source)}, tmp_path / "merged", tmp_path / "cache")
        return read_merged(tmp_path / "merged")

    return merge_corrected


def test_excluding_a_copy_excludes_the_identical_image(merge):
    merged = merge({"images/c.png": "exclude", "images/b.png": "keep"})
    assert [sample.name for sample in merged.samples] == ["s/images/b.png"]
    assert len(merged.signatures) == 1
    assert {(p.file, p.reason) for p in merged.problems} == {(f"s/images/{n}.png", EXCLUDED_REASON) for n in "ac"}


@pytest.mark.parametrize(
    ("labels", "boxes", "labelled"),
    [(["1,2,15,16"], [[1, 2, 15, 16]], (0, 1)), ([], [], (0, 1)), ("unlabelled", [], (1,))],
)
def test_correction_replaces_the_boxes_and_mask_of_one_class(merge, labels, boxes, labelled):
    sample = merge({"images/b.png": {"smoke": labels}}).samples[1]
    assert sample.ground_truth.xyxy.tolist() == [[20, 20, 30, 30], *boxes]
    assert sample.ground_truth.class_ids.tolist() == [1] + [0] * len(boxes)
    assert (sample.labelled, sample.mask.classes) == (labelled, (1,))
    assert sample.mask.decode_planes().sum((1, 2)).tolist() == [0, 100]


def test_image_with_no_labelled_class_is_excluded(merge):
    assert len(merge({"images/b.png": {"smoke": "unlabelled", "fire": "unlabelled"}}).samples) == 1


def test_correction_that_matches_no_image_is_reported(merge):
    assert [problem.file for problem in merge({"deleted.png": "exclude"}).problems] == ["s/deleted.png"]


def test_box_outside_the_image_is_refused(merge):
    with pytest.raises(LookoutError, match=r"s/images/b\.png: the corrected box 0,0,9999,5 is outside"):
        merge({"images/b.png": {"fire": ["0,0,9999,5"]}})


@pytest.mark.parametrize("correction", ["drop", {}, {"flame": []}, {"fire": "1,1,5,5"}, {"fire": ["5,5,1,1"]}])
def test_malformed_correction_is_refused(correction):
    with pytest.raises(ValidationError):
        SourceSettings(corrections={"a.png": correction})


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.floats(0, 999), st.floats(0, 1000))
def test_formatted_box_parses_and_stays_inside_the_image(left, width):
    right = min(left + width, 1000)
    parsed = parse_box(format_box([left, 0, right, 1]))
    assert parsed[0] == pytest.approx(left, abs=1)
    assert right - 0.01 <= parsed[2] <= 1000
