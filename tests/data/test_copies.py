"""Rotated, re-encoded and relabelled copies of an image."""

import base64
import json

import cv2
import numpy as np
import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fire_core.data import similarity
from fire_core.data.ledger import read_ledger
from fire_core.data.merge import merge_sources, read_merged
from fire_core.data.scenes import UNASSIGNED, SceneFeatures, find_scenes
from fire_core.data.similarity import compute_signature, stack_signatures
from fire_core.data.source import SourceSettings
from fire_core.inference.training_overlap import count_seen_images, read_workspace_signatures, write_training_signatures
from tests.data.factories import (
    FIRE_BOX,
    FIRE_LINE,
    SMOKE_BOX,
    SMOKE_LINE,
    Project,
    generate_frame,
    generate_photo,
    list_boxes,
    read_files,
    write_files,
)
from tests.evaluation.fake_model import create_fake_bundle

ROTATION_MODES = ("black", "grey", "cropped", "expanded")


def rotate_image(image, degrees, mode):
    fill = (114,) * 3 if mode == "grey" else (0,) * 3
    resampling = PIL.Image.Resampling.BILINEAR
    rotated = np.asarray(PIL.Image.fromarray(image).rotate(degrees, resampling, mode == "expanded", fillcolor=fill))
    if mode != "cropped":
        return rotated
    height, width = image.shape[:2]
    radians = np.radians(degrees)
    zoom = abs(np.cos(radians)) + abs(np.sin(radians)) * max(width / height, height / width)
    left, top = (round(side * (1 - 1 / zoom) / 2) for side in (width, height))
    return cv2.resize(rotated[top : height - top, left : width - left], (width, height))


def compute_scene_ids(images):
    count = len(images)
    return find_scenes(
        SceneFeatures(
            ["a/x"] * count, stack_signatures(map(compute_signature, images)), [[]] * count, np.full(count, UNASSIGNED)
        )
    )[0]


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.integers(-45, 45), st.integers(0, 3), st.sampled_from(ROTATION_MODES), st.booleans())
def test_rotated_copies_join_only_their_originals(degrees, quarter_turns, mode, is_mirrored):
    originals = [generate_photo(seed) for seed in range(8)]
    copies = [np.rot90(rotate_image(image, degrees, mode), quarter_turns) for image in originals]
    scene_ids = compute_scene_ids(originals + [copy[:, ::-1] if is_mirrored else copy for copy in copies])
    assert scene_ids[:8].tolist() == scene_ids[8:].tolist() and len(set(scene_ids)) == 8


@pytest.mark.parametrize("max_exhaustive_count", [4096, 0])
def test_many_rotations_without_the_original_form_one_scene(monkeypatch, max_exhaustive_count):
    monkeypatch.setattr(similarity, "_MAX_EXHAUSTIVE_COUNT", max_exhaustive_count)
    monkeypatch.setattr(similarity, "_LEAF_SIZE", 32)
    copies = [
        rotate_image(generate_photo(seed), degrees, "black") for seed in range(5) for degrees in range(15, 360, 30)
    ]
    scene_ids = compute_scene_ids(copies).reshape(5, -1)
    assert (scene_ids == scene_ids[:, :1]).all() and len(set(scene_ids[:, 0])) == 5


def test_filled_corners_do_not_join_unrelated_images():
    faint_images = [generate_photo(seed) // 16 + 150 for seed in range(20)]
    assert len(set(compute_scene_ids([rotate_image(image, 20, "expanded") for image in faint_images]))) == 20


def remove_signature_extensions(ledger_path):
    header, *rows = map(json.loads, ledger_path.read_text().splitlines())
    ledger_path.write_text("".join(json.dumps(line) + "\n" for line in [header, *(row[:7] for row in rows)]))
    return [row[:7] for row in rows]


def test_rotated_copies_follow_ledger_entries_and_base_columns_are_preserved(tmp_path):
    project, ledger_path = Project(tmp_path), tmp_path / "ledger.jsonl"
    project.add_photos(range(20))
    expected = project.run_split()
    old_rows = remove_signature_extensions(ledger_path)
    assert {len(base64.b64decode(row[6])) for row in old_rows} == {440}

    project.remove_image("a/p0x.png")  # its entry never gets the extension
    assert project.run_split().items() <= expected.items()
    assert [json.loads(line)[:7] for line in ledger_path.read_text().splitlines()[1:]] == old_rows
    project.add_image("b/copy0x.jpg", generate_photo(0))
    for seed in range(1, 20):
        project.remove_image(f"a/p{seed}x.png")
        project.add_image(f"b/copy{seed}x.jpg", rotate_image(generate_photo(seed), 15, ROTATION_MODES[seed % 4]))
    project.add_photos([99])
    actual = project.run_split()
    assert all(actual[f"b/copy{seed}x.jpg"] == expected[f"a/p{seed}x.png"] for seed in range(20))


@pytest.mark.parametrize("signature_origin", ["bundle", "old ledger", "merged data"])
def test_reencoded_training_images_count_as_seen(tmp_path, signature_origin):
    project = Project(tmp_path)
    project.add_photos(range(10))
    project.add_image("a/frame.png", generate_frame(0, 0))
    project.run_split()
    trained_on = [key for key, entry in read_ledger(tmp_path / "ledger.jsonl").entries.items() if "9" not in entry.name]
    bundle = create_fake_bundle(tmp_path / "bundle", 0, trained_on=trained_on)
    remove_signature_extensions(tmp_path / "ledger.jsonl")
    signatures = read_workspace_signatures(
        tmp_path / ("missing" if signature_origin == "merged data" else "ledger.jsonl"),
        tmp_path / ("missing" if signature_origin == "old ledger" else "merged"),
    )
    if signature_origin == "bundle":
        write_training_signatures(bundle, signatures)
        bundle, signatures = bundle.copy_to(tmp_path / "copy"), {}
    seen = {
        "a.png": generate_photo(0),
        "b.jpg": generate_photo(1),
        "c.webp": cv2.resize(generate_photo(2), (64, 64)),
        "d.jpg": generate_photo(3)[:, ::-1],
    }
    unseen = {
        "a.png": generate_photo(9),
        "b.jpg": generate_photo(9),
        "c.jpg": generate_photo(50),
        "d.jpg": generate_frame(0, 1),
    }
    for name, files, expected_count in ("seen", seen, 4), ("unseen", unseen, 0):
        contents = read_files(tmp_path / name, files, negatives=True)
        signatures |= dict(zip((sample.digest for sample in contents.samples), contents.signatures, strict=True))
        assert count_seen_images(contents.samples, bundle, signatures) == expected_count


@pytest.mark.parametrize("source_names", [("a", "b"), ("b", "a")])
@pytest.mark.parametrize(
    ("new_label", "expected_boxes", "expected_conflicts"),
    [
        ("0 0.5 0.5 0.2 0.25\n" + FIRE_LINE, [(0, [40, 30, 60, 50]), (1, FIRE_BOX)], ["smoke (box edges differ by up"]),
        (SMOKE_LINE, [(0, SMOKE_BOX)], ["fire (box count 1 versus 0)"]),
        ("", [], ["smoke (box count 1 versus 0)", "fire (box count 1 versus 0)"]),
        (FIRE_LINE + "0 0.305 0.5 0.2 0.25\n", [(0, [20.5, 30, 40.5, 50]), (1, FIRE_BOX)], []),
    ],
)
def test_later_source_overrides_labels(tmp_path, source_names, new_label, expected_boxes, expected_conflicts):
    source_settings = SourceSettings(classes=["smoke", "fire"])
    sources = {
        name: (write_files(tmp_path / name, {"x.png": generate_photo(0), "x.txt": label}), source_settings)
        for name, label in zip(source_names, (SMOKE_LINE + FIRE_LINE, new_label), strict=True)
    }
    merge_sources(sources, tmp_path / "merged", tmp_path / "cache")
    merged = read_merged(tmp_path / "merged")
    assert [(sample.source, list_boxes(sample)) for sample in merged.samples] == [(source_names[1], expected_boxes)]
    for problem, expected in zip(merged.problems, expected_conflicts, strict=True):
        assert problem.file == f"{source_names[0]}/x.png" and expected in problem.reason
