import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fire_core.data import image_index
from fire_core.data.image_index import ImageIndex

PATHS = st.lists(st.sampled_from("abc"), max_size=3).map(lambda directories: "/".join([*directories, "1.jpg"]))


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.sets(PATHS, min_size=1))
def test_full_path_finds_its_own_image(paths):
    index = ImageIndex(sorted(paths))
    assert all(index.find_matches(path.replace("/", "\\").upper(), "all.json") == [path] for path in paths)


def test_label_of_a_deleted_frame_matches_no_other_clip():
    assert ImageIndex(["clip1/1.jpg", "clip2/2.jpg"]).find_matches("clip2/1.jpg", "all.json") == []


@pytest.mark.parametrize(
    ("listed_path", "label_file"),
    [("/old/clip_{}/1.jpg", "all.json"), ("1.jpg", "frames/clip_{}/a.json"), ("1.jpg", "annotations/clip_{}.json")],
)
def test_repeated_file_names_are_matched_without_scanning_every_clip(monkeypatch, listed_path, label_file):
    calls, get_directory_key = [], image_index.get_directory_key
    monkeypatch.setattr(image_index, "get_directory_key", lambda path: calls.append(path) or get_directory_key(path))
    paths = [f"frames/clip_{number}/1.jpg" for number in range(200)]
    index = ImageIndex(paths)
    assert [index.find_image(listed_path.format(n), label_file.format(n)) for n in range(200)] == paths
    assert len(calls) <= 4 * len(paths)
