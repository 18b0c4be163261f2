import pytest

from fire_core.data.ledger import SPLITS
from fire_core.data.merge import read_merged
from fire_core.data.report import write_data_report
from fire_core.data.sample import read_unboxed_samples
from fire_core.errors import LookoutError
from tests.data.factories import (
    FIRE,
    FIRE_LINE,
    SMOKE,
    SMOKE_LINE,
    Project,
    generate_frame,
    generate_photo,
    list_boxes,
    read_files,
    write_files,
)
from tests.data.formats.builders import (
    BOTH,
    NAMES,
    generate_photos,
    list_boxes_by_file,
)


def test_directory_names_are_tags(tmp_path):
    files = generate_photos("train/Fire Images/a.jpg", "smoke and fire/b.jpg", "non_fire/val/c.jpg", "fire/fog/d.jpg")
    with pytest.raises(LookoutError, match="unknown class 'fog'"):
        read_files(tmp_path, files, format="directories")
    contents = read_files(tmp_path, format="directories", class_map={"fog": "ignore"})
    assert [sample.unboxed for sample, _ in contents.unboxed] == [(SMOKE, FIRE), (FIRE,)]
    assert [sample.labelled for sample in contents.samples] == [(SMOKE, FIRE), (FIRE,)]


@pytest.mark.parametrize("settings", [{"negatives": True}, {"backgrounds": True}])
def test_positive_directory_is_never_background(tmp_path, settings):
    files = generate_photos("fire/a.jpg", "no_fire/b.jpg", "no_fire/c.jpg") | {"no_fire/c.txt": ""}
    contents = read_files(tmp_path, files, **settings)
    assert list(list_boxes_by_file(contents)) == ["no_fire/b.jpg", "no_fire/c.jpg"]
    assert [problem.file for problem in contents.problems] == ["s/fire/a.jpg"]


def test_unboxed_positives_share_their_scene_s_split_and_have_their_own_manifest(tmp_path):
    project = Project(tmp_path)
    project.settings = {"b": {"format": "directories"}}
    for camera in range(10):
        project.add_image(f"a/c{camera}x.png", generate_frame(camera, 0))
        write_files(tmp_path / "sources/b/smoke", {f"d{camera}y.png": generate_frame(camera, 1)})
    splits = project.run_split()
    assert len(splits) == 10 and set(splits.values()) == set(SPLITS)
    unboxed = {sample.name: split for split in SPLITS for sample in read_unboxed_samples(tmp_path / "splits", split)}
    assert unboxed == {f"b/smoke/d{camera}y.png": splits[f"a/c{camera}x.png"] for camera in range(10)}
    write_data_report(tmp_path / "merged", tmp_path / "splits", tmp_path / "report.html")
    assert "Positives with no box" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(("label", "boxes", "unboxed"), [(SMOKE_LINE, BOTH[:1], ()), ("", [], (SMOKE,))])
def test_tag_keeps_the_boxes_of_an_identical_image_and_overrides_a_negative(tmp_path, label, boxes, unboxed):
    project = Project(tmp_path)
    project.settings = {"b": {"format": "directories"}}
    project.add_image("a/x.png", generate_photo(0), label)
    write_files(tmp_path / "sources", {"b/smoke/y.png": generate_photo(0)})
    project.run_merge()
    merged = read_merged(tmp_path / "merged")
    assert [(list_boxes(sample), sample.unboxed) for sample in merged.samples] == [(boxes, unboxed)]
    assert len(merged.problems) == len(unboxed)


def test_top_directory_s_name_does_not_rule_out_backgrounds(tmp_path):
    files = generate_photos("fire/images/a.jpg", "fire/images/b.jpg") | {"fire/labels/a.txt": FIRE_LINE}
    assert list(map(list_boxes, read_files(tmp_path, files | NAMES, backgrounds=True).samples)) == [BOTH[1:], []]
