"""The commands other than `run`, and invalid arguments."""

import json
import os
import shutil
import sys

import numpy as np
import pytest
from filelock import FileLock

from fire_core.data.sample import read_samples
from fire_core.vision.images import read_image
from fire_core.vision.retinex import enhance_image
from fire_core.vision.video import VideoWriter, read_frames
from tests.pipelines.cli_runner import build_set_options, read_files


def test_help_imports_no_heavy_library(empty):
    result = empty.run_command([sys.executable, "-X", "importtime", *empty.build_command("--help")[1:]])
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"numpy", "cv2", "torch", "pydantic", "prefect", "dvc", "mlflow", "bentoml"}


def test_data_check_reports_and_changes_nothing(empty, source):
    min((source / "images").iterdir()).write_bytes(b"broken")
    summary = empty.run_json("data", "check", source)
    assert (summary["images"], sum(summary["boxes"].values()), len(summary["problems"])) == (29, 29, 1)
    assert list(empty.root.iterdir()) == []


def test_export_follows_split_file(empty, source, tmp_path):
    (source / "classes.txt").unlink()
    assert "--classes" in empty.expect_error("data", "add", source)
    empty.run_lookout("data", "add", source, "--classes", "fire,smoke")
    assert empty.read_params()["sources"][source.name]["classes"] == ["fire", "smoke"]

    stems = sorted(image.stem for image in (source / "images").iterdir())
    params, split_file = empty.root / "params.yaml", tmp_path / "split.csv"
    params.write_text(params.read_text().replace("file: null", f"file: {split_file}"))
    for test_stems in (stems[:3], stems[3:8]):  # the second time, only the file's content changes
        rows = [f"{source.name}/images/{stem}.png,{'test' if stem in test_stems else 'train'}" for stem in stems]
        split_file.write_text("\n".join(["image,split", *rows]))
        output_directory = tmp_path / f"out-{len(test_stems)}"
        empty.run_lookout("data", "export", output_directory, "--format", "yolo")
        assert sorted(image.stem[-10:] for image in (output_directory / "images/test").iterdir()) == test_stems
    assert empty.read_params()["split"]["file"] == "store/inputs/split/split.csv"
    assert "only read" in empty.expect_error("data", "export", source / "export")

    ledger = (empty.root / "store/ledger.jsonl").read_bytes()
    params.write_text(params.read_text().replace("file: store/inputs/split/split.csv", "file: null"))
    empty.run_dvc("repro", "--force", "split")
    assert (empty.root / "store/ledger.jsonl").read_bytes() == ledger


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["run", "nowhere"], "nowhere"),
        (["run", "."], "cannot hold the workspace"),
        (["run", "store/demo"], "store/demo"),
        (["run", "--preset", "fast"], "fast"),
        (["run", "--follow-links"], "PATH"),
        (["run", *build_set_options("epoks=3")], "epoks"),
        (["run", *build_set_options("epochs=0")], "epochs"),
        (["run", *build_set_options("split.file=nowhere.csv")], "nowhere.csv"),
        (["run", *build_set_options("split.file=dvc.yaml")], "dvc.yaml"),
        (["run", *build_set_options("split.file=prefect.toml")], "prefect.toml"),
        (["run", *build_set_options("warm_start=7")], "warm_start: 7"),
        (["run", *build_set_options("warm_start=1")], "demo"),
        (["run", *build_set_options("launcher=no-such-launcher")], "no-such-launcher"),
        (["run", *build_set_options("device=cuda")], "cuda"),
        (["detect", "nowhere.jpg"], "nowhere.jpg"),
        (["detect", "store/demo", "--model", "9"], "9"),
        (["evaluate", "nowhere"], "nowhere"),
        (["evaluate", "test", "--predictions", "params.yaml"], "params.yaml"),
    ],
)
def test_invalid_argument_prints_one_error_line(workspace, arguments, expected_text):
    assert expected_text in workspace.expect_error(*arguments)


def test_demo_weights_are_refused_as_parent_without_bundle(workspace, tmp_path):
    weights = shutil.copy(workspace.root / "models/champion/model.safetensors", tmp_path)
    assert "is a demo model" in workspace.expect_error("run", *build_set_options(f"warm_start={weights}"))


def test_concurrent_run_is_refused(workspace):
    with FileLock(workspace.root / ".lookout/lock"):
        assert "another lookout command" in workspace.expect_error("run")


def test_detect_skips_invalid_file_and_saves_others(demo, photo, tmp_path):
    for directory in ("a", "b"):
        (tmp_path / directory).mkdir()
        shutil.copy(photo, tmp_path / directory / "same.png")
    (tmp_path / "a/bad.jpg").write_bytes(b"broken")
    result = demo.run_lookout("detect", tmp_path / "a", tmp_path / "b", "--save", tmp_path / "out", "--json", status=1)
    assert len(list(map(json.loads, result.stdout.splitlines()))) == 2 and "bad.jpg" in result.stderr
    assert sorted(read_files(tmp_path / "out")) == ["same-2.png", "same.png"]
    assert not np.array_equal(read_image(tmp_path / "out/same.png"), read_image(photo))

    assert "overwritten" in demo.expect_error("detect", tmp_path / "b", "--save", tmp_path / "b")
    assert (tmp_path / "b/same.png").read_bytes() == photo.read_bytes()


@pytest.mark.parametrize("command", [["detect", "{}", "--save"], ["enhance", "{}"]])
def test_unusual_names_are_processed_and_link_loop_is_reported(demo, photo, tmp_path, command):
    names = [os.fsdecode(b"caf\xe9.png"), "\x1b[2J\n.png", f"{'x' * 251}.png"]
    photos = tmp_path / "photos"
    photos.mkdir()
    for name in names:
        shutil.copy(photo, photos / name)
    (photos / "a-loop.png").symlink_to("a-loop.png")
    result = demo.run_lookout(*(argument.format(photos) for argument in command), tmp_path / "out", status=1)
    assert "a-loop.png" in result.stderr and "\x1b" not in result.stdout + result.stderr
    assert sorted(read_files(tmp_path / "out")) == sorted(names)


def test_detect_reports_and_draws_each_frame_of_a_video(demo, photo, tmp_path):
    times, writer = [0, 0.5, 1.5], VideoWriter()
    for seconds in times:
        writer.write(tmp_path / "clip.mp4", seconds, read_image(photo)[:101, :101])
    writer.close()
    stdout = demo.run_lookout("detect", tmp_path / "clip.mp4", "--save", tmp_path / "out", "--json").stdout
    assert [json.loads(line)["time"] for line in stdout.splitlines()] == times
    assert [seconds for seconds, _ in read_frames(tmp_path / "out/clip.mp4")] == times


def test_enhance_writes_bf_msr_and_never_overwrites_input(empty, photo):
    shutil.copy(photo, empty.root / "in.png")
    empty.run_lookout("enhance", "in.png", "out.png")
    assert np.array_equal(read_image(empty.root / "out.png"), enhance_image(read_image(photo), "always"))
    assert "overwritten" in empty.expect_error("enhance", "in.png", "./in.png")


def test_evaluate_matches_run_score_and_counts_training_images(demo):
    recorded = json.loads((demo.root / "models/champion/bundle.json").read_bytes())["metrics"]
    scores = demo.run_json("evaluate", "val")
    assert (scores["map50"], scores["seen_in_training"]) == (recorded["val_map50"], 0)
    trained = len(read_samples(demo.root / "store/splits/train.jsonl"))
    assert (
        f"trained on {trained} of these 30 images" in demo.run_lookout("evaluate", "store/demo", "--model", "1").stderr
    )


def test_evaluate_scores_external_predictions_by_image_id(workspace, tmp_path):
    workspace.run_lookout("data", "export", tmp_path / "coco", "--format", "coco")
    for split in ("train", "test"):
        shutil.rmtree(tmp_path / "coco/images" / split)
        (tmp_path / f"coco/annotations/instances_{split}.json").unlink()
    ground_truth = json.loads((tmp_path / "coco/annotations/instances_val.json").read_bytes())["annotations"]
    (tmp_path / "detections.json").write_text(json.dumps([box | {"score": 0.9} for box in ground_truth]))
    scores = workspace.run_json("evaluate", tmp_path / "coco", "--predictions", tmp_path / "detections.json")
    assert [scores[key] for key in ("map50", "map75", "map50_95", "precision", "recall")] == pytest.approx([1] * 5)


def test_models_lists_architectures(empty):
    listed = {row["name"]: row for row in empty.run_json("models")}
    assert listed.keys() == {"yolov8", "mtl-fsfdet", "yolov5", "sps-yolov5", "scout"}
    assert all(row["parameters"] > 0 and row["gflops"] > 0 for row in listed.values())
