import shutil
import tempfile
from collections import Counter
from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fire_core.data import similarity
from fire_core.data.filenames import get_group_keys
from fire_core.data.ledger import SPLITS
from fire_core.data.merge import read_merged
from fire_core.errors import LookoutError
from fire_core.vision import images
from tests.data.factories import LABELS, WIDTH, Project, generate_frame, generate_photo


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def get_splits(splits_by_name, prefix):
    return {split for name, split in splits_by_name.items() if name.startswith(prefix)}


@pytest.mark.parametrize("ratios", [(7, 2, 1), (7, 1, 2), (8, 2, 0)])
def test_each_kind_of_image_is_split_by_the_ratios(project, ratios):
    project.add_photos(range(120))
    project.run_split(ratios=ratios)
    for split, ratio in zip(SPLITS, ratios, strict=True):
        assert list(project.summary["splits"][split]["kinds"].values()) == [3 * ratio] * 4
    assert project.summary["notes"] == []


def test_output_bytes_do_not_depend_on_the_directory(tmp_path):
    outputs = []
    for directory, runs in ("here", 1), ("there", 2):
        project = Project(tmp_path / directory)
        project.add_photos(range(20))
        for _ in range(runs):
            project.run_split()
        files = [project.root / "ledger.jsonl", *project.root.glob("merged/*"), *project.root.glob("splits/*")]
        outputs.append({file.name: file.read_bytes() for file in files})
    assert outputs[0] == outputs[1]


@pytest.mark.parametrize("max_exhaustive_count", [4096, 0])
def test_copies_and_cameras_stay_together_across_sources(project, monkeypatch, max_exhaustive_count):
    monkeypatch.setattr(similarity, "_MAX_EXHAUSTIVE_COUNT", max_exhaustive_count)
    monkeypatch.setattr(similarity, "_LEAF_SIZE", 32)
    project.add_photos(range(60))
    for seed in range(30):
        project.add_image(f"b/c{seed}x.jpg", cv2.resize(generate_photo(seed)[:, :: (-1) ** seed], (160, 160)))
    for time_index in range(24):
        project.add_image(
            f"{'cd'[time_index % 2]}/v{time_index}x.jpg",
            generate_frame(time_index % 3, time_index) // (1 + time_index % 2),
        )
    project.run_split()
    scene = {sample.name: (split, sample.scene) for split in SPLITS for sample in project.read_split(split)}
    assert all(scene[f"a/p{seed}x.png"] == scene[f"b/c{seed}x.jpg"] for seed in range(30))
    assert len({scene[f"a/p{seed}x.png"] for seed in range(60)}) == 60
    assert all(len({scene[f"{'cd'[m % 2]}/v{m}x.jpg"] for m in range(camera, 24, 3)}) == 1 for camera in range(3))


def test_panning_video_is_one_scene_but_numbered_photos_are_not(project):
    strip, left = np.hstack([generate_photo(seed) for seed in range(100, 106)]), 0
    for index in range(20):
        left += 30 if index % 4 == 0 else 1
        project.add_image(f"a/drone{index}.png", strip[:, left : left + WIDTH])
    for index in range(60):
        project.add_image(f"a/web{index}.png", generate_photo(index))
    assert len(get_splits(project.run_split(), "a/drone")) == 1
    assert sum(split["scenes"] for split in project.summary["splits"].values()) == 61


@pytest.mark.parametrize(
    ("first", "second", "together"),
    [
        (f"s/train/images/Frame_No0_video_14_jpg.rf.{'a' * 32}.jpg", "s/valid/images/Frame_No9_video_14.jpg", True),
        ("s/Frame_No0_video_14.jpg", "s/Frame_No0_video_15.jpg", False),
        (f"s/train/x_jpg.rf.{'a' * 32}.jpg", f"s/test/x_jpg.rf.{'b' * 32}.jpg", True),
        ("s/Cold_Springs_FR-825.jpg", "t/Cold_Springs_FR-3.jpg", True),
        ("s/clip_mp4-12.jpg", "s/clip_mp4-90.jpg", True),
        ("s/one/frame_1.jpg", "s/two/frame_1.jpg", False),
        ("s/frame_1.jpg", "t/frame_2.jpg", False),
        ("s/brison-200_2024-01-15T14-32-36.jpg", "s/brison-200_2024-06-02T01-00-00.jpg", True),
        ("s/brison-200_2024-01-15T14-32-36.jpg", "s/brison-110_2024-01-15T14-32-36.jpg", False),
        ("s/cam/1532815260_-00060.jpg", "s/cam/1532815320_+00000.jpg", True),
        ("s/IMG_20240115_143236.jpg", "s/IMG_20240602_101010.jpg", False),
        ("s/fire_1.jpg", "s/fire_2.jpg", False),
    ],
)
def test_group_keys_identify_videos_and_cameras(first, second, together):
    assert bool(set(get_group_keys(first, None)) & set(get_group_keys(second, None))) == together


@pytest.mark.parametrize("group_by", ["folder", r"site(\d)"])
def test_source_can_state_its_grouping(project, group_by):
    project.settings = {"a": {"group_by": group_by}}
    for seed in range(40):
        project.add_image(f"a/site{seed % 10}/p{seed}x.png", generate_photo(seed))
    splits_by_name = project.run_split()
    assert all(len(get_splits(splits_by_name, f"a/site{site}/")) == 1 for site in range(10))
    assert Counter(splits_by_name.values()) == {"train": 28, "val": 8, "test": 4}


def test_three_cameras_fill_three_splits_whole(project):
    for index in range(45):
        project.add_image(f"a/cam{index % 3}/v{index}x.png", generate_frame(index % 3, index))
    splits_by_name = project.run_split()
    assert sorted(split for camera in range(3) for split in get_splits(splits_by_name, f"a/cam{camera}")) == sorted(
        SPLITS
    )
    assert project.summary["notes"] == []


def test_one_camera_is_split_by_day_across_runs(project):
    def add_frames(days, hours):
        for day in days:
            for hour in hours:
                project.add_image(f"a/2024-07-{day:02}T{hour:02}-00.png", generate_frame(0, day * 24 + hour))

    add_frames(range(1, 11), range(4))
    before = project.run_split()
    assert Counter(before.values()) == {"train": 28, "val": 8, "test": 4}
    assert "known cameras" in project.summary["notes"][0]
    add_frames(range(1, 21), range(4, 6))
    after = project.run_split()
    assert before.items() <= after.items() and len(after) == 80
    assert all(len(get_splits(after, f"a/2024-07-{day:02}")) == 1 for day in range(1, 21))
    assert get_splits(after, "a/2024-07-1") == set(SPLITS)


@pytest.mark.parametrize("cameras", [1, 2])
def test_cameras_without_dates_are_split_by_time_segment(project, cameras):
    for camera in range(cameras):
        for time_index in range(50):
            project.add_image(f"a/cam{camera}/{2 * time_index}.png", generate_frame(camera, time_index))
    splits_by_name = project.run_split()
    assert Counter(splits_by_name.values()) == {"train": 35 * cameras, "val": 10 * cameras, "test": 5 * cameras}
    assert (
        sum(a != b for a, b in pairwise(splits_by_name[f"a/cam0/{2 * time_index}.png"] for time_index in range(50)))
        <= 6
    )
    assert "known cameras" in project.summary["notes"][0]

    for time_index in range(49):
        project.add_image(f"a/cam0/{2 * time_index + 1}.png", generate_frame(0, 100 + time_index))
        project.add_image(f"b/copy{time_index}x.jpg", generate_frame(0, time_index)[:, ::-1])
    after = project.run_split()
    for time_index in range(49):
        assert (
            after[f"a/cam0/{2 * time_index + 1}.png"]
            == after[f"b/copy{time_index}x.jpg"]
            == splits_by_name[f"a/cam0/{2 * time_index}.png"]
        )


def test_every_split_gets_positives(project):
    for index in range(40):
        project.add_image(f"a/v{index}x.png", generate_frame(0, index))
        project.add_image(f"b/p{index}x.png", generate_photo(index), "")
    project.run_split()
    assert [split["kinds"]["smoke"] for split in project.summary["splits"].values()] == [28, 8, 4]


def test_added_images_keep_assignments_and_only_they_are_decoded(project, monkeypatch):
    project.add_photos(range(100))
    before = project.run_split()
    project.add_photos(range(100, 110))
    decoded, decode = [], images.decode_image
    monkeypatch.setattr(images, "decode_image", lambda content, name: decoded.append(name) or decode(content, name))
    after = project.run_split()
    assert before.items() <= after.items() and len(after) == 110
    assert sorted(decoded) == [f"p{seed}x.png" for seed in range(100, 110)]


def test_image_that_links_two_splits_is_held_out(project):
    project.add_photos(range(20))
    before = project.run_split()
    train, test = (next(s for s in range(20) if before[f"a/p{s}x.png"] == split) for split in ("train", "test"))
    project.add_image("b/bridge.png", cv2.addWeighted(generate_photo(train), 0.5, generate_photo(test), 0.5, 0))
    project.add_image("b/copy.jpg", generate_photo(train))
    for _ in range(2):
        assert project.run_split() == before | {"b/copy.jpg": "train"}
        assert project.summary["held_out"] == ["b/bridge.png"] and "held out" in project.summary["notes"][0]


CHANGE = st.tuples(
    st.sampled_from(["add", "re-encode", "remove", "rename", "relabel", "lose cache"]),
    st.lists(st.integers(0, 29), min_size=1, max_size=8, unique=True),
    st.sampled_from([(7, 2, 1), (1, 1, 8)]),
)


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.lists(CHANGE, min_size=2, max_size=7))
def test_no_change_sequence_reassigns_an_image(history):
    with tempfile.TemporaryDirectory() as directory:
        project, files, first_split = Project(Path(directory)), {}, {}
        project.add_image("a/anchor.png", generate_photo(99))
        for step, (change, seeds, ratios) in enumerate([("add", range(12), (7, 2, 1)), *history]):
            for seed in seeds:
                name, content = files.pop(seed, (f"a/s{step}p{seed}x.png", None))
                if content:
                    project.remove_image(name)
                if change == "remove":
                    continue
                if change in ("rename", "re-encode"):
                    name = f"a/moved{step}/p{seed}x.png"
                if change == "re-encode" or not content:
                    changed = cv2.resize(generate_photo(seed)[:, :: (-1) ** step], (WIDTH + step, 80))
                    content = cv2.imencode(".png", changed)[1].tobytes()
                project.add_image(name, content, LABELS[(seed + step * (change == "relabel")) % 4])
                files[seed] = name, content
            if change == "lose cache":
                shutil.rmtree(project.root / "cache")
            splits_by_name = project.run_split(ratios=ratios, seed=step)
            for seed, (name, _) in files.items():
                assert splits_by_name[name] == first_split.setdefault(seed, splits_by_name[name])


def test_only_resplit_discards_the_ledger(project):
    project.add_photos(range(40))
    before = project.run_split()
    assert project.run_split(seed=1) == before
    after = project.run_split(seed=1, resplit=1)
    assert after != before and "afresh" in project.summary["notes"][0]
    assert project.run_split(seed=2, resplit=1) == after


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda lines: lines[:-1], "damaged"),
        (lambda lines: [], "damaged"),
        (lambda lines: ['{"format": 2}'], "format 2"),
    ],
)
def test_ledger_that_cannot_be_read_is_not_replaced(project, damage, message):
    project.add_photos(range(5))
    project.run_split()
    ledger = project.root / "ledger.jsonl"
    ledger.write_text(text := "\n".join(damage(ledger.read_text().splitlines())))
    with pytest.raises(LookoutError, match=message):
        project.run_split()
    assert ledger.read_text() == text


@pytest.mark.parametrize(
    "text",
    [
        "image,split\na/p0x.png,test\na/p1x.png,val\n",
        '\ufeffMy split\r\n\r\n Split ;Image\r\nTEST;a\\p0x.png\r\n;\r\nvalid; "a/P1x.png"\r\n',
        "image\tsplit\tscene\n./a/p0x.png\ttest\tone\na/p1x.png\tval\ttwo",
    ],
)
def test_split_file_is_followed_and_copies_follow_it(project, text):
    project.add_photos(range(10))
    project.add_image("a/copy.jpg", generate_photo(0))
    project.run_split()
    (file := project.root / "split.csv").write_bytes(text.encode())
    splits_by_name = project.run_split(file=str(file))
    assert (splits_by_name["a/p0x.png"], splits_by_name["a/copy.jpg"], splits_by_name["a/p1x.png"]) == (
        "test",
        "test",
        "val",
    )
    assert project.run_split() == splits_by_name and len(splits_by_name) == 11


def test_split_file_that_leaks_is_followed_and_reported(project):
    project.add_image("a/x.png", generate_photo(0))
    project.add_image("a/y.jpg", generate_photo(0))
    project.add_image("a/z.png", generate_photo(0))
    (file := project.root / "split.csv").write_text("image,split\na/x.png,test\na/y.jpg,val\na/z.png,train")
    assert project.run_split(file=str(file)) == {"a/x.png": "train", "a/y.jpg": "val"}
    assert "more than one split" in project.summary["notes"][0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,set\na/p0x.png,test", "no header"),
        ("image,split\na/p0x.png,tset", "line 2.*'tset'"),
        ("image,split\na/p0x.png,test\na/p0x.png,val", "line 3.*both test and val"),
        ("image,split\np0x.png,test", "lists none.*a/p0x.png"),
    ],
)
def test_bad_split_file_is_named(project, text, message):
    project.add_photos(range(3))
    (file := project.root / "split.csv").write_text(text)
    with pytest.raises(LookoutError, match=message):
        project.run_split(file=str(file))


def test_group_by_pattern_must_match_and_partial_matches_are_reported(project):
    project.add_photos(range(12))
    project.settings = {"a": {"group_by": "folders"}}
    with pytest.raises(LookoutError, match=r"'folders'.*0 of 12 files.*Set it to folder,"):
        project.run_merge()
    project.settings = {"a": {"group_by": "p(1)"}}
    project.run_merge()
    (problem,) = read_merged(project.root / "merged").problems
    assert "matches 3 of 12 files" in problem.reason
