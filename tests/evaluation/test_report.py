import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mlflow.utils.validation import _validate_metric_name
from typer.testing import CliRunner

from fire_core.errors import LookoutError
from fire_core.evaluation.report import Report, select_worst_false_negatives, select_worst_false_positives
from fire_core.inference.detector import Detector
from fire_core.inference.predictions import CachedDetector
from fire_core.vision.detections import Detections
from fire_core.vision.images import read_image, write_image
from pipelines.cli.main import app
from tests.evaluation.fake_model import BOX, OTHER_BOX, create_fake_bundle, create_fake_sample

SPECK, SMOKE, FIRE = [4, 4, 7, 7], 0, 1
CASES = {
    "towers/detected": ([(BOX, SMOKE)], [(BOX, SMOKE, 0.9)]),
    "towers/speck": ([(SPECK, SMOKE)], [(SPECK, SMOKE, 0.8)]),
    "towers/speck missed": ([(SPECK, SMOKE), (OTHER_BOX, SMOKE)], [(OTHER_BOX, SMOKE, 0.7)]),
    "web/night": ([(BOX, FIRE)], [(BOX, FIRE, 0.3)]),
    "web/confused": ([(BOX, FIRE)], [(BOX, SMOKE, 0.95)]),
    "web/negative": ([], [(BOX, FIRE, 0.2)]),
    "web/sunset": ([], [(BOX, FIRE, 0.6)]),
}
PLOT_FILES = {"pr_curve.png", "pr_curve.csv", "confusion.png", "detections.jpg", "misses.jpg", "false_alarms.jpg"}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("report")


@pytest.fixture(scope="module")
def detector(directory):
    return Detector(create_fake_bundle(directory / "model", 0))


@pytest.fixture(scope="module")
def samples(directory):
    """Also a YOLO data set."""
    samples = []
    for name, (ground_truth, boxes) in CASES.items():
        samples.append(
            create_fake_sample(directory / "set", name, ground_truth, boxes, brightness=20 if "night" in name else 128)
        )
        lines = [
            f"{c} {(x1 + x2) / 128} {(y1 + y2) / 128} {(x2 - x1) / 64} {(y2 - y1) / 64}\n"
            for (x1, y1, x2, y2), c in ground_truth
        ]
        samples[-1].image.with_suffix(".txt").write_text("".join(lines))
    (directory / "set/classes.txt").write_text("smoke\nfire\n")
    return samples


@pytest.fixture(scope="module")
def report(detector, samples):
    return CachedDetector(detector.bundle).evaluate_samples(samples)


@pytest.fixture
def evaluate(directory, samples, detector, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_evaluate(*arguments):
        return (
            CliRunner()
            .invoke(app, ["evaluate", *map(str, [directory / "set", *arguments])], catch_exceptions=False)
            .stdout
        )

    return run_evaluate


def test_slices_have_their_own_scores(report):
    expected = {
        "smoke_recall": 0.75,
        "fire_recall": 0,
        "false_alarm_rate": 0.5,
        "source/towers/recall": 0.75,
        "source/web/images": 4,
        "source/web/false_alarm_rate": 0.5,
        "small/boxes": 2,
        "small/recall": 0.5,
        "small/map50": 51 / 101,
        "dark/images": 1,
        "dark/map50": 1,
        "dark/fire_recall": 0,
    }
    metrics = report.flatten_metrics()
    assert {key: metrics[key] for key in expected} == pytest.approx(expected)
    assert metrics["map50_low"] < metrics["map50"] < metrics["map50_high"]
    assert "source/towers/false_alarm_rate" not in metrics and "small/false_alarm_rate" not in metrics


def test_confusion_matrix_counts_boxes(report):
    assert report.to_json()["confusion"] == {
        "smoke": {"smoke": 3, "fire": 0, "background": 1},
        "fire": {"smoke": 1, "fire": 0, "background": 1},
        "background": {"smoke": 0, "fire": 1, "background": 0},
    }


def test_worst_errors_come_first_with_one_image_per_scene(report):
    def get_names(images):
        return [image.sample.image.stem for image in images]

    assert get_names(select_worst_false_negatives(report.image_errors * 2, 9)) == ["night", "speck missed", "confused"]
    assert get_names(select_worst_false_positives(report.image_errors, 9)) == ["sunset", "confused"]


@settings(derandomize=True, max_examples=15, deadline=None)
@given(st.text(st.characters(exclude_characters="/"), max_size=300))
def test_any_sources_name_gives_legal_and_distinct_metric_names(samples, name):
    renamed = [replace(samples[0], name=f"{name}{end}/a.png") for end in ("é", "è", "..")]
    metrics = Report.from_detections(
        renamed, [Detections.from_arrays()] * 3, {"smoke": 0.5, "fire": 0.5}
    ).flatten_metrics()
    for key, value in metrics.items():
        _validate_metric_name(f"test_{key}")
        assert isinstance(value, int | float) and value == value
    assert sum(key.startswith("source/") and key.endswith("/images") for key in metrics) == 3


def test_the_command_prints_tables_and_saves_plots(evaluate, detector, tmp_path):
    stdout = evaluate("--model", detector.bundle.directory, "--save", "seen")
    assert all(words in stdout for words in ("false alarm: 0.500", "small targets", "dark images", "background"))
    assert {file.name for file in (tmp_path / "seen").iterdir()} == PLOT_FILES
    assert all(len(read_image(tmp_path / "seen" / sheet)) > 320 for sheet in ("misses.jpg", "false_alarms.jpg"))


def test_another_tools_predictions_are_scored_the_same_way(evaluate, detector, samples, tmp_path):
    results = [
        {"image_id": sample.image.name, "category_id": int(c), "bbox": [x1, y1, x2 - x1, y2 - y1], "score": score}
        for sample, boxes in zip(samples, CachedDetector(detector.bundle).predict_samples(samples), strict=True)
        for (x1, y1, x2, y2), c, score in zip(boxes.xyxy.tolist(), boxes.class_ids, boxes.scores.tolist(), strict=True)
    ]
    (tmp_path / "results.json").write_text(json.dumps(results))
    model_scores = json.loads(evaluate("--model", detector.bundle.directory, "--json", "--threshold", 0.25))
    coco_scores = json.loads(evaluate("--predictions", "results.json", "--json", "--threshold", 0.25))
    assert coco_scores.items() <= model_scores.items() and {"slices", "intervals", "confusion"} < coco_scores.keys()
    assert model_scores["fire_recall"] == 0.5


def test_a_tool_that_finds_nothing_still_gets_a_report(evaluate, tmp_path):
    (tmp_path / "results.json").write_text("[]")
    assert "false alarm: 0.000" in evaluate("--predictions", "results.json", "--save", "seen")
    assert {file.name for file in (tmp_path / "seen").iterdir()} == PLOT_FILES


def test_plots_are_never_written_into_the_data_set(evaluate, directory):
    with pytest.raises(LookoutError, match="only read"):
        evaluate("--save", directory / "set/plots")


def test_frames_of_one_view_in_a_directory_count_as_one_scene(detector, tmp_path):
    rng = np.random.default_rng(0)
    for view in ("north", "south"):
        pixels = cv2.resize(rng.integers(0, 240, (12, 12, 3), np.uint8), (96, 96))
        for _ in range(6):
            write_image(
                tmp_path / view / f"{rng.bytes(6).hex()}.png", pixels + rng.integers(0, 4, pixels.shape, np.uint8)
            )
    arguments = ["evaluate", str(tmp_path), "--negatives", "--model", str(detector.bundle.directory), "--json"]
    scores = json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)
    assert (scores["images"], scores["scenes"], scores["intervals"]) == (12, 2, {})
