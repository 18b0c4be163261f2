"""Which files of a source are read, and what is reported about the others."""

import os
import shlex
import shutil

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fire_core.data.metadata import has_overlay
from fire_core.data.source import SourceSettings, list_source_files
from fire_core.errors import LookoutError
from fire_core.vision.detections import Detections
from fire_core.vision.drawing import draw_thumbnail
from fire_core.vision.overlay_marker import encode_overlay_image
from tests.data.factories import (
    FIRE_BOX,
    FIRE_LINE,
    SMOKE_BOX,
    SMOKE_LINE,
    generate_photo,
    list_boxes,
    read_files,
    write_files,
)
from tests.data.formats.builders import NAMES, build_coco, build_mask, build_voc

SOURCE = {"images/a.jpg": generate_photo(0), "labels/a.txt": SMOKE_LINE, "data.yaml": "names: [smoke, fire]"}


def test_only_media_and_labels_are_listed(tmp_path):
    used = SOURCE | {
        "images/b.jpg": generate_photo(1),
        "all.json": build_coco([], {1: "smoke"}, "b.jpg"),
        "cut.json": '{"images": [{',
    }
    unused = {
        "ftp-login.conf": "password",
        "labels/passwords.txt": "password",
        "token.json": '{"token": "secret",}',
        "upload.yaml": "usernames: [admin",
        "clip.mp4": b"video",
    }
    expected = read_files(tmp_path / "source", used | unused).samples
    listed = list_source_files(tmp_path / "source", SourceSettings())
    assert listed == sorted(used)
    copy = read_files(tmp_path / "copy", {file: (tmp_path / "source" / file).read_bytes() for file in listed}).samples
    assert [(sample.digest, list_boxes(sample)) for sample in copy] == [
        (each.digest, list_boxes(each)) for each in expected
    ]
    assert "clip.mp4" in list_source_files(tmp_path / "source", SourceSettings(negatives=True))


def test_link_that_leaves_the_source_needs_follow_links(tmp_path):
    root = write_files(tmp_path / "source", SOURCE)
    (root / "images").symlink_to(shutil.move(root / "images", tmp_path / "outside"))
    assert list_source_files(root, SourceSettings()) == ["data.yaml"]
    with pytest.raises(LookoutError, match=r"images: a symbolic link that leaves the source; --follow-links"):
        read_files(root)
    assert list_source_files(root, SourceSettings(follow_links=True)) == sorted(SOURCE)
    assert len(read_files(root, follow_links=True).samples) == 1


def test_link_loops_and_undecodable_names_are_reported(tmp_path):
    write_files(tmp_path, SOURCE | {os.fsdecode(b"images/caf\xe9.jpg"): generate_photo(1)})
    for link, target in {"self.jpg": "self.jpg", "one": "two", "two": "one", "images/parent": ".."}.items():
        (tmp_path / link).symlink_to(target)
    contents = read_files(tmp_path)
    assert [sample.name for sample in contents.samples] == ["s/images/a.jpg"]
    assert [problem.file for problem in contents.problems] == ["s/images/caf\\xe9.jpg", "s/one", "s/self.jpg", "s/two"]


@pytest.mark.parametrize("file", ["via.json", "export/annotations.xml", "boxes.CSV", "metadata.jsonl", "masks/x.png"])
def test_unread_labels_are_named_and_negatives_is_not_offered(tmp_path, file):
    with pytest.raises(LookoutError, match=f"cannot read {file} as labels") as error:
        read_files(tmp_path, {"a.jpg": generate_photo(0), "README.txt": "Hello", file: "{}"})
    assert "--negatives" not in str(error.value)


def test_videos_without_labels_get_no_command(tmp_path):
    with pytest.raises(LookoutError, match=r"2 videos have no labels.*only for images and footage with no") as error:
        read_files(tmp_path, {"clear.mp4": b"", "plume.MOV": b""})
    assert "lookout data add" not in str(error.value)


def test_negatives_is_offered_for_the_negative_class_directory_alone(tmp_path):
    with pytest.raises(LookoutError, match="Fire/ has 2 images and no boxes") as error:
        read_files(
            tmp_path,
            {"Fire/a.jpg": generate_photo(0), "Fire/b.jpg": generate_photo(1), "Non Fire/c.jpg": generate_photo(2)},
        )
    command = shlex.split(str(error.value).rpartition(": ")[2])
    assert command == ["lookout", "data", "add", str(tmp_path / "Non Fire"), "--negatives"]


@pytest.mark.parametrize(
    ("xml", "other_labels", "agree"),
    [
        (build_voc(("smoke", [21, 31, 41, 51])), {"b.txt": SMOKE_LINE}, True),
        (build_voc(("fire", FIRE_BOX), ("smoke", SMOKE_BOX)), {"b.txt": SMOKE_LINE + FIRE_LINE}, True),
        (build_voc(("smoke", SMOKE_BOX)), {"b.txt": "a caption"}, True),
        (build_voc(("smoke", [10, 20, 50, 60])), {"masks/b.png": build_mask(1)}, True),
        (build_voc(), {"b.txt": FIRE_LINE}, False),
        (build_voc(), {"b.txt": "7 0.5 0.5 0.2 0.2"}, False),
        (build_voc(), {"b.txt": "1 0.5 0.5 0.2 0.2 0.9"}, False),
        (build_voc(), {"masks/b.png": build_mask(1)}, False),
        (build_voc(("smoke", SMOKE_BOX)), {"b.txt": ""}, False),
        (build_voc(("fire", SMOKE_BOX)), {"b.txt": SMOKE_LINE}, False),
        (build_voc(("smoke", [30, 30, 50, 50])), {"b.txt": SMOKE_LINE}, False),
    ],
)
def test_formats_must_agree(tmp_path, xml, other_labels, agree):
    files = {"a.jpg": generate_photo(0), "a.txt": SMOKE_LINE, "b.jpg": generate_photo(1), "b.xml": xml}
    contents = read_files(tmp_path, files | other_labels | NAMES)
    assert len(contents.samples) == 1 + agree
    expected = [] if agree else [f"b.xml and {next(iter(other_labels))} label it differently"]
    assert [problem.reason.partition(";")[0] for problem in contents.problems] == expected


@pytest.mark.parametrize("source_settings", [{"negatives": True}, {}])
def test_marked_image_is_not_training_data(tmp_path, source_settings):
    files = {"a.jpg": generate_photo(0), "a.txt": "", "b.jpg": encode_overlay_image(generate_photo(1)), "b.txt": ""}
    contents = read_files(tmp_path, files, **source_settings)
    assert [sample.name for sample in contents.samples] == ["s/a.jpg"]
    assert [(problem.file, "drawn on it" in problem.reason) for problem in contents.problems] == [("s/b.jpg", True)]


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.sampled_from([320, 640, 1280, 3072]), st.floats(0, 0.9), st.floats(0, 0.9), st.integers(0, 1))
def test_unmarked_snapshot_needs_both_its_name_and_its_caption(width, x_fraction, y_fraction, class_id):
    height = width * 3 // 4
    frame = cv2.resize(generate_photo(0) // 3 + np.uint8(90), (width, height))
    left, top = round(x_fraction * width), round(y_fraction * height)
    detections = Detections.from_arrays([[left, top, left + width // 12, top + height // 12]], [class_id], [0.8])
    name = f"snapshots/ridge-cam_1790000000_{left}-{top}.jpg"

    def encode_snapshot(drawn):
        image = draw_thumbnail(frame, drawn, min(1280, width))
        return cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 85])[1].tobytes()

    assert has_overlay(encode_snapshot(detections), name)
    assert not has_overlay(encode_snapshot(Detections.from_arrays()), name)
