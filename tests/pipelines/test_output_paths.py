"""No output may modify an input, however the two are connected."""

import os
from pathlib import Path

import pytest

from fire_core.errors import LookoutError
from fire_core.vision.images import IMAGE_SUFFIXES
from pipelines.cli.detection_job import assign_output_paths, find_media
from pipelines.config.origins import Origins, check_output_paths

PHOTOS = Path("photos")


@pytest.fixture(autouse=True)
def create_photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("photos/IMG_1.png", "photos/notes.txt", "photos/day2/IMG_1.png", "archive/IMG_1.png", "out/other.png"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(name)


def plan_outputs(output_directory, *inputs):
    inputs = list(map(Path, inputs or [PHOTOS]))
    return assign_output_paths(find_media(inputs, IMAGE_SUFFIXES), Path(output_directory), inputs)


@pytest.mark.parametrize("output_directory", ["photos", "photos/day2", "out/../photos/day2"])
def test_nonempty_directory_inside_input_is_refused(output_directory):
    with pytest.raises(LookoutError, match="only read"):
        plan_outputs(output_directory)


@pytest.mark.parametrize("output_directory", ["photos/drawn", "out", "."])
def test_directory_with_nothing_to_overwrite_is_accepted(output_directory):
    expected = {Path(output_directory, name) for name in ("IMG_1.png", "day2/IMG_1.png")}
    assert set(plan_outputs(output_directory).values()) == expected


@pytest.mark.parametrize(
    ("create_link", "target", "link", "output_directory"),
    [
        (os.symlink, "photos/day2", "alias", "alias"),
        (os.symlink, "photos/day2", "out/day2", "out"),
        (os.symlink, "photos/notes.txt", "out/IMG_1.png", "out"),
        (os.link, "photos/notes.txt", "out/IMG_1.png", "out"),
        (os.symlink, "archive", "photos/day3", "archive"),
        (os.symlink, "archive/IMG_1.png", "photos/linked.png", "archive"),
    ],
)
def test_output_linked_to_input_is_refused(create_link, target, link, output_directory):
    create_link(Path(target).absolute(), link)
    with pytest.raises(LookoutError, match="only read"):
        plan_outputs(output_directory)


def test_workspace_sources_are_protected_without_being_named():
    Origins({"photos": "photos"}).save()
    (PHOTOS / "workspace").symlink_to(Path.cwd())
    os.link("photos/IMG_1.png", "plot.png")
    check_output_paths(Path("out"), Path("new.png"))
    for output in ("plot.png", "photos/new", "store/new"):
        with pytest.raises(LookoutError, match="only read"):
            check_output_paths(Path(output))


def test_link_loop_and_undecodable_name_are_listed():
    undecodable = PHOTOS / os.fsdecode(b"caf\xe9.png")
    undecodable.touch()
    (PHOTOS / "self.png").symlink_to("self.png")
    assert {undecodable, PHOTOS / "self.png"} < plan_outputs("out").keys()


def test_numbered_name_fits_file_name_limit():
    inputs = [Path(directory, f"{'é' * 125}x.png") for directory in ("photos", "archive")]
    for file in inputs:
        file.touch()
    outputs = set(plan_outputs("out", *inputs).values())
    assert len(outputs) == 2 and all(len(os.fsencode(output.name)) <= 255 for output in outputs)
