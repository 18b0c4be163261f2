import json
import shutil

import av
import pytest

from fire_core.data.merge import merge_sources, read_merged
from fire_core.data.source import SourceSettings
from fire_core.data.source_summary import summarise_readings
from fire_core.errors import LookoutError
from fire_core.vision.images import read_image
from tests.data.factories import (
    FIRE,
    FIRE_BOX,
    FIRE_LINE,
    SMOKE,
    SMOKE_BOX,
    SMOKE_LINE,
    Project,
    generate_photo,
    list_boxes,
    read_files,
    write_files,
)

ONE = {"a.jpg": generate_photo(0), "a.txt": SMOKE_LINE + FIRE_LINE}
CLASSES = ["smoke", "fire"]


@pytest.mark.parametrize(
    ("files", "settings", "message"),
    [
        (ONE, {}, r"s/a\.txt: class ids 0, 1 have no name.*--classes CLASS,CLASS$"),
        (ONE, {"classes": ["smoke"]}, "class id 1 has no name"),
        (ONE, {"classes": ["smoke", "Dust Cloud"]}, "unknown class 'Dust Cloud'.*--map 'Dust Cloud=CLASS'$"),
        (ONE | {"data.yaml": "names: [fire, smoke]"}, {"classes": CLASSES}, "id 0 is fire, and --classes"),
        (
            ONE | {"data.yaml": "names: [fire, smoke]", "classes.txt": "smoke\nfire"},
            {},
            "name the class ids differently",
        ),
        (ONE | {"data.yaml": "names: [fire"}, {}, r"data\.yaml: cannot read the class names"),
        (ONE, {"classes": CLASSES, "negatives": True}, "without --negatives"),
        ({"a.jpg": generate_photo(0)}, {}, "no labels found.*--negatives"),
        ({"notes.txt": ""}, {}, "no images found"),
    ],
)
def test_ambiguous_source_is_refused(tmp_path, files, settings, message):
    with pytest.raises(LookoutError, match=message) as error:
        read_files(tmp_path, files, **settings)
    assert "\n" not in str(error.value)


def test_class_map_renames_and_ignores(tmp_path):
    files = ONE | {"classes.txt": "Dust Cloud\nperson"}
    (sample,) = read_files(tmp_path, files, class_map={"dust_cloud": "smoke", "person": "ignore"}).samples
    assert list_boxes(sample) == [(SMOKE, SMOKE_BOX)]


def test_classes_setting_overrides_unknown_names(tmp_path):
    (sample,) = read_files(tmp_path, ONE | {"data.yaml": "names: ['0', '1']"}, classes=["fire", "smoke"]).samples
    assert list_boxes(sample) == [(FIRE, SMOKE_BOX), (SMOKE, FIRE_BOX)]


def test_empty_label_is_a_negative_and_a_missing_one_is_not(tmp_path):
    files = ONE | {
        "b.jpg": generate_photo(1),
        "b.txt": "\r\n",
        "c.jpg": generate_photo(2),
        "d.jpg": b"junk",
        "d.txt": "",
        "e.txt": "",
    }
    summary = json.loads(json.dumps(summarise_readings([read_files(tmp_path, files, classes=CLASSES)])))
    assert [problem["file"] for problem in summary.pop("problems")] == ["s/e.txt", "s/d.jpg", "s/c.jpg"]
    assert summary == {"images": 2, "negatives": 1, "masks": 0, "boxes": {"smoke": 1, "fire": 1}}


def test_large_unusable_fraction_is_refused(tmp_path):
    files = {f"{index}.jpg": generate_photo(index) for index in range(40)} | {f"{index}.txt": "" for index in range(28)}
    with pytest.raises(LookoutError, match="12 of 40 images are unusable"):
        read_files(tmp_path, files)
    assert len(read_files(tmp_path, max_unusable=0.3).samples) == 28


def test_frames_of_a_negative_video_outlive_the_cache(tmp_path):
    root = write_files(tmp_path / "calm", {"still.png": generate_photo(99), "broken.mp4": b"junk"})
    with av.open(str(root / "Clip.MP4"), "w", format="mp4") as container:
        stream = container.add_stream("mpeg4", rate=2, width=100, height=80)
        for index in range(10):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(generate_photo(index), format="bgr24")))
        container.mux(stream.encode())
    before = sorted(root.iterdir())
    assert len(read_files(root, negatives=True).samples) == 4

    merge_sources({"calm": (root, SourceSettings(negatives=True))}, tmp_path / "merged", tmp_path / "cache")
    shutil.rmtree(tmp_path / "cache")
    merged = read_merged(tmp_path / "merged")
    assert [read_image(sample.image).shape for sample in merged.samples if sample.is_negative] == [(80, 100, 3)] * 4
    assert len(merged.groups) == 3 and len({tuple(keys) for keys in merged.groups.values()}) == 1
    assert [problem.file for problem in merged.problems] == ["calm/broken.mp4"]
    assert sorted(root.iterdir()) == before


def test_identical_files_take_the_labels_of_the_later_source(tmp_path):
    project = Project(tmp_path)
    project.add_image("a/x.png", generate_photo(0), "")
    project.add_image("b/y.png", generate_photo(0), SMOKE_LINE)
    project.run_merge()
    merged = read_merged(tmp_path / "merged")
    assert [sample.name for sample in merged.samples] == ["b/y.png"] and merged.duplicates == {"b/y.png": ["a/x.png"]}
    assert merged.problems[0].file == "a/x.png" and "disagrees about smoke" in merged.problems[0].reason


def test_copies_that_each_label_one_class_complete_each_other(tmp_path):
    project = Project(tmp_path)
    project.settings = {"a": {"labelled": ["smoke"]}, "b": {"labelled": ["fire"]}}
    project.add_image("a/x.png", generate_photo(0), SMOKE_LINE)
    project.add_image("b/y.png", generate_photo(0), FIRE_LINE)
    project.run_merge()
    (sample,) = read_merged(tmp_path / "merged").samples
    assert list_boxes(sample) == [(SMOKE, SMOKE_BOX), (FIRE, FIRE_BOX)] and sample.labelled == (SMOKE, FIRE)


def test_damaged_cache_is_rebuilt(tmp_path):
    project = Project(tmp_path)
    project.add_photos(range(5))
    before = project.run_split()
    (database,) = (tmp_path / "cache").glob("*.sqlite")
    database.write_bytes(b"junk" * 100)
    assert project.run_split() == before
