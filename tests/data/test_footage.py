"""Reading footage as clips, and splitting it with the stills that show its views."""

import json
import math
import shutil
import tempfile
from datetime import UTC, datetime
from pathlib import Path

import av
import cv2
import numpy as np
import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fire_core.data.export import export_dataset
from fire_core.data.footage import count_footage, read_clips
from fire_core.data.ledger import SPLITS
from fire_core.data.report import write_data_report
from fire_core.data.source import SourceSettings, list_source_files
from fire_core.data.synthetic import DemoSettings, write_demo_footage
from fire_core.errors import LookoutError
from tests.data.factories import SMOKE_BOX, SMOKE_LINE, Project, generate_frame, read_files, write_files
from tests.data.formats.builders import NAMES, encode_image

NOON = 1_720_008_000
DAY = 86_400
HEADER = "filename,width,height,class,xmin,ymin,xmax,ymax\n"


def build_frames(view, directory, count, start_time=NOON):
    """Return one frame a minute, named by its Unix time."""
    times = range(start_time, start_time + 60 * count, 60)
    return {f"{directory}/{time}.jpg": generate_frame(view, time) for time in times}


def build_ignition(view, directory, time=NOON):
    """Return three frames before an ignition at `time` and three from it, with FIgLib's names."""
    offsets = range(-180, 180, 60)
    return {f"{directory}/{time + offset}_{offset:+06d}.jpg": generate_frame(view, time + offset) for offset in offsets}


def read_footage(root, files=None, **source_settings):
    return read_files(root, files, footage=True, **source_settings)


def summarise_clips(clips):
    return [(len(clip.times), clip.negative_count, clip.ignition_time, sorted(clip.boxes)) for clip in clips]


@pytest.mark.parametrize(
    "table",
    [
        f"{HEADER}fire/{NOON + 60}_+00060.jpg,100,80,smoke,20,30,40,50\n",
        "\ufeffsep=;\r\n\r\nLabel;X min;Y min;X max;Y max;Image\r\n"
        f"Smoke;20,0;30;40;50;Fire\\{NOON + 60}_+00060.JPG\r\n;;\r\n",
        f'file\tclass\tx1\ty1\tx2\ty2\n"/old/disk/{NOON + 60}_+00060.jpg"\tplume\t40\t50\t20\t30',
    ],
)
@pytest.mark.parametrize(("negatives", "expected"), [(True, (4, 4, math.inf, [])), (False, (4, 0, -math.inf, []))])
def test_only_names_or_the_negatives_flag_make_negatives(tmp_path, table, negatives, expected):
    files = build_frames(0, "calm", 4) | build_ignition(1, "fire") | {"boxes.csv": table, "folds.csv": "view,fold\n"}
    contents = read_footage(tmp_path, files, negatives=negatives)
    assert summarise_clips(contents.clips) == [expected, (6, 3, NOON, [4])] and contents.samples == []
    assert contents.clips[1].boxes[4].tolist() == [SMOKE_BOX]
    assert [problem.file for problem in contents.problems] == ([] if negatives else ["s/calm"])
    assert set(list_source_files(tmp_path, SourceSettings(footage=True))) == files.keys() - {"folds.csv"}


@pytest.mark.parametrize("label", [SMOKE_LINE, "not a label"])
def test_negatives_flag_does_not_apply_to_a_directory_with_a_box(tmp_path, label):
    files = build_frames(0, "a", 6) | {f"a/{NOON + 180}.txt": label} | NAMES
    assert [clip.negative_count for clip in read_footage(tmp_path, files, negatives=True).clips] == [0]


def test_box_before_the_named_ignition_ends_the_negatives(tmp_path):
    files = build_ignition(0, "a") | {f"a/{NOON - 60}_-00060.txt": SMOKE_LINE} | NAMES
    assert summarise_clips(read_footage(tmp_path, files).clips) == [(6, 2, NOON - 60, [2])]


def test_box_of_a_deleted_frame_does_not_move_to_another_camera(tmp_path):
    files = build_frames(0, "a", 3) | build_frames(1, "b", 2)
    contents = read_footage(tmp_path, files | {"boxes.csv": f"{HEADER}b/{NOON + 120}.jpg,100,80,smoke,20,30,40,50"})
    assert not any(clip.boxes for clip in contents.clips) and "is not in the source" in contents.problems[0].reason


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.lists(st.sampled_from([None, "", SMOKE_LINE]), min_size=4, max_size=10))
def test_every_negative_frame_has_an_empty_label(labels):
    files = build_frames(0, "a", 2 + len(labels)) | NAMES
    labels_by_time = dict(zip(range(NOON, NOON + DAY, 60), ["", "", *labels], strict=False))
    files |= {f"a/{time}.txt": label for time, label in labels_by_time.items() if label is not None}
    with tempfile.TemporaryDirectory() as directory:
        clips = read_footage(Path(directory), files).clips
    assert clips[0].negative_count >= 2
    for clip in clips:
        assert all(labels_by_time[time] == "" for time in clip.times[: clip.negative_count])
        assert not math.isfinite(clip.ignition_time) or clip.negative_count in clip.boxes


def test_times_come_from_exif_where_names_have_none(tmp_path):
    files = {"untimed.jpg": generate_frame(0, 9)}
    for index, name in enumerate("cab"):
        exif = PIL.Image.Exif()
        exif.get_ifd(0x8769).update({0x9003: f"2024:07:03 14:0{index}:00", 0x9011: "+02:00"})
        files[f"{name}.jpg"] = encode_image(PIL.Image.fromarray(generate_frame(0, index)), "JPEG", exif=exif)
    contents = read_footage(tmp_path, files, negatives=True)
    (clip,) = contents.clips
    assert clip.times == (NOON, NOON + 60, NOON + 120) and [image.stem for image in clip.images] == list("cab")
    assert [problem.file for problem in contents.problems] == ["s/untimed.jpg"]


def test_source_with_no_times_is_refused(tmp_path):
    with pytest.raises(LookoutError, match=r"no clip.*has no time"):
        read_footage(tmp_path, {"a.jpg": generate_frame(0, 0), "b.jpg": generate_frame(0, 1)}, negatives=True)


def test_sparsely_labelled_frames_get_a_footage_hint(tmp_path):
    with pytest.raises(LookoutError, match=r"read with --footage"):
        read_files(tmp_path, build_frames(0, "a", 6) | {f"a/{NOON}.txt": SMOKE_LINE} | NAMES)


def test_counter_after_a_time_is_not_an_ignition(tmp_path):
    files = {f"{NOON + index}_{index}.jpg": generate_frame(0, index) for index in range(3)}
    assert summarise_clips(read_footage(tmp_path, files, negatives=True).clips) == [(3, 3, math.inf, [])]


def test_views_of_a_tour_and_long_gaps_give_separate_clips(tmp_path):
    times = [*range(NOON, NOON + 480, 60), *range(NOON + DAY, NOON + DAY + 240, 60)]
    files = {f"{time}.jpg": generate_frame(time // 60 % 2, time) for time in times}
    clips = read_footage(tmp_path, files, negatives=True).clips
    assert [clip.times for clip in clips] == [tuple(times[a:b:2]) for a, b in ((0, 8), (8, 12), (1, 8), (9, 12))]
    assert len({clip.name for clip in clips}) == 4


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    project.settings = {name: {"footage": True, "negatives": True} for name in ("f", "g")}
    return project


def add_footage(project, files, source="f"):
    write_files(project.root / "sources" / source, files)


def read_split_clips(project):
    return {split: read_clips(project.root / "splits" / f"{split}.clips.jsonl") for split in SPLITS}


def get_frame_splits(project):
    """Return each frame's split, by its path inside its source."""
    return {
        f"{image.parent.name}/{image.name}": split
        for split, clips in read_split_clips(project).items()
        for clip in clips
        for image in clip.images
    }


def get_view_splits(project):
    """Return the splits of the frames in the directories v<view> and v<view>-<suffix>, by view."""
    splits = {}
    for path, split in get_frame_splits(project).items():
        splits.setdefault(int(path.partition("/")[0].partition("-")[0][1:]), set()).add(split)
    return splits


def test_video_frames_get_times_and_boxes_and_outlive_the_cache(project):
    name = datetime.fromtimestamp(NOON, UTC).strftime("ridge_%Y%m%dT%H%M%SZ.mp4")
    add_footage(project, {"boxes.csv": f"video,seconds,class,x1,y1,x2,y2\n{name},4.2,smoke,20,30,40,50"})
    with av.open(str(project.root / "sources/f" / name), "w") as container:
        stream = container.add_stream("mpeg4", rate=1, width=100, height=80)
        for index in range(8):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(generate_frame(0, index), format="bgr24")))
        container.mux(stream.encode())
    project.run_split()
    shutil.rmtree(project.root / "cache")
    (clip,) = read_split_clips(project)["train"]
    assert clip.times == (NOON, NOON + 2, NOON + 4, NOON + 6) and all(image.exists() for image in clip.images)
    assert summarise_clips([clip]) == [(4, 0, -math.inf, [2])]


@pytest.mark.parametrize("order", [("stills", "footage"), ("footage", "stills"), ("stills footage",)])
@pytest.mark.parametrize("is_first_deleted", [False, True])
def test_view_shares_a_split_with_its_stills_in_any_order(project, order, is_first_deleted):
    still_splits, view_splits = {}, {}
    for step in order:
        if is_first_deleted:
            shutil.rmtree(project.root / "sources", ignore_errors=True)
        for view in range(10):
            if "stills" in step:
                project.add_image(f"a/s{view}x.png", cv2.resize(generate_frame(view, 1), (150, 120)))
            if "footage" in step:
                add_footage(
                    project, build_ignition(view, f"v{view}") | build_ignition(view, f"v{view}-b", NOON + 9 * DAY)
                )
        still_splits |= project.run_split()
        view_splits |= get_view_splits(project)
    assert view_splits == {view: {still_splits[f"a/s{view}x.png"]} for view in range(10)}
    assert [list(still_splits.values()).count(split) for split in SPLITS] == [7, 2, 1]
    assert project.summary["notes"] == []


def test_footage_is_balanced_on_its_own_and_leaves_the_stills_unchanged(project):
    project.add_photos(range(60))
    project.run_split()
    manifest = (project.root / "splits/train.jsonl").read_bytes()
    for view in range(10):
        add_footage(project, build_ignition(view, f"v{view}"))
    add_footage(project, build_frames(10, "v10", 30) | build_frames(11, "v11", 30))
    project.run_split()
    assert [counts["fires"] for counts in project.summary["footage"].values()] == [7, 2, 1]
    assert get_view_splits(project)[10] | get_view_splits(project)[11] == {"train", "val"}
    assert (project.root / "splits/train.jsonl").read_bytes() == manifest


def test_view_that_is_already_in_two_splits_is_held_out(project):
    project.add_image("a/x.png", generate_frame(0, 1))
    project.add_image("a/y.png", generate_frame(0, 2))
    (split_file := project.root / "split.csv").write_text("image,split\na/x.png,train\na/y.png,test")
    project.run_split(file=str(split_file))
    add_footage(project, build_ignition(0, "v0"))
    project.run_split(file=str(split_file))
    assert get_frame_splits(project) == {} and project.summary["held_out"] == ["f/v0"]


def test_split_file_assigns_directories_and_stills_follow(project):
    for view in range(3):
        add_footage(project, build_ignition(view, f"v{view}"))
        project.add_image(f"a/s{view}x.png", generate_frame(view, 1))
    (split_file := project.root / "split.csv").write_text("image,split\nf,train\nf/v1/,test\nf/V2,val")
    assert project.run_split(file=str(split_file)) == {"a/s0x.png": "train", "a/s1x.png": "test", "a/s2x.png": "val"}
    assert get_view_splits(project) == {0: {"train"}, 1: {"test"}, 2: {"val"}}


def test_one_view_is_split_by_day_across_runs(project):
    for day in range(10):
        add_footage(project, build_frames(0, f"day{day}", 3, NOON + day * DAY))
    project.run_split()
    before = get_frame_splits(project)
    assert [list(before.values()).count(split) for split in SPLITS] == [21, 6, 3]
    assert "known cameras" in project.summary["notes"][0]
    shutil.rmtree(project.root / "sources/f/day0")
    for day in range(12):
        add_footage(project, build_frames(0, f"day{day}", 3, NOON + day * DAY + 7200), "g")
    for day in range(1, 10):
        project.add_image(f"a/s{day}x.png", generate_frame(0, NOON + day * DAY))
    still_splits, after = project.run_split(), get_frame_splits(project)
    day_splits = {(path.partition("/")[0], split) for path, split in (before | after).items()}
    assert len(day_splits) == 12 and len(after) == 63
    assert all((f"day{day}", still_splits[f"a/s{day}x.png"]) in day_splits for day in range(1, 10))


def test_one_hour_is_split_into_contiguous_blocks_and_later_frames_extend_train(project):
    for count, expected in (60, [[42], [12], [6]]), (70, [[52], [12], [6]]):
        add_footage(project, build_frames(0, "camera", count))
        project.run_split()
        assert [[clip.negative_count for clip in clips] for clips in read_split_clips(project).values()] == expected
        assert len(project.summary["notes"]) == 1 and "known cameras" in project.summary["notes"][0]


def test_footage_that_is_added_twice_counts_once(project):
    for source in "fg":
        add_footage(project, build_ignition(0, "v0"), source)
    project.run_split()
    assert summarise_clips(read_split_clips(project)["train"]) == [(6, 3, NOON, [])]
    with pytest.raises(LookoutError, match="no stills"):
        export_dataset(project.root / "splits", project.root / "export", "yolo")
    assert "The val split lacks footage with a fire." in project.summary["notes"]


def test_demo_footage_fills_every_split_and_is_in_the_report(project):
    write_demo_footage(project.root / "sources/f", DemoSettings())
    project.run_split()
    for clips in read_split_clips(project).values():
        counts = count_footage(clips)
        assert counts["fires"] and counts["negative_seconds"] == 2400 * counts["fires"]
        for clip in filter(lambda clip: math.isfinite(clip.ignition_time), clips):
            x1, y1, x2, y2 = clip.boxes[30][0].astype(int)
            before, after = (cv2.imread(str(clip.images[index]))[y1:y2, x1:x2] for index in (20, 30))
            assert np.abs(after.astype(int) - before).max() > 30
    assert project.summary["notes"] == [] and json.loads((project.root / "merged/problems.json").read_text()) == []
    write_data_report(project.root / "merged", project.root / "splits", project.root / "report.html")
    assert "f/view0-fire: 41 frames, one ignition" in (project.root / "report.html").read_text()
