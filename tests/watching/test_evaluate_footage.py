"""`lookout evaluate` on footage."""

import json
from pathlib import Path

import pytest

from fire_core.data.similarity import compute_signature
from fire_core.errors import LookoutError
from fire_core.inference.bundle import Bundle
from fire_core.inference.training_overlap import write_training_signatures
from fire_core.vision.images import read_image, write_image
from pipelines.cli.evaluate_footage import CURVE_FILE, evaluate_sequences, is_timed_sequence
from tests.watching.fake_camera import IGNITION, LEFT, RIGHT, write_fake_bundle, write_sequence
from tests.watching.landscapes import add_sensor_noise, generate_landscape


@pytest.fixture(autouse=True)
def create_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_fake_bundle(Path("model"))


def write_view(directory, seed, minutes, smoke=(), fire=()):
    """Write a landscape with smoke in LEFT and fire in RIGHT at the listed minutes from ignition."""
    for minute in minutes:
        image = add_sensor_noise(generate_landscape(seed), abs(minute))
        for (left, top, right, bottom), colour, listed_minutes in (
            (LEFT, (255, 0, 0), smoke),
            (RIGHT, (0, 0, 255), fire),
        ):
            if minute in listed_minutes:
                image[top:bottom, left:right] = colour
        write_image(Path(directory, f"{IGNITION + 60 * minute}_{60 * minute:+06d}.jpg"), image)


def test_footage_gives_time_to_detection_and_false_alerts_per_camera_day(capsys):
    write_view("fires/detected", 0, range(-10, 8), smoke=range(3, 8), fire=(-9, -8, -7))
    write_view("fires/missed", 1, range(-10, 3), smoke=[1])
    write_view("fires/negative", 2, [-300, -299, -2, -1])
    evaluate_sequences(Path("fires"), "model", False, True, output_directory=Path("plots"))
    report = json.loads(capsys.readouterr().out)
    assert [entry["time_to_detection"] for entry in report["sequences"]][:3] == [300, None, None]
    assert (report["fires"], report["detected"], report["time_to_detection"]) == (2, 1, 300)
    assert report["false_alerts_per_camera_day"] == pytest.approx(24 * 60 / 24)  # one alert in 24 minutes
    points = {(point["detected_within"]["300"], point["false_alerts"]) for point in report["curve"]}
    assert points == {(0, 0), (1, 0), (1, 1)}  # the fake model scores smoke 0.9 and fire 0.8
    assert read_image(Path("plots", CURVE_FILE)).std() > 10

    evaluate_sequences(Path("fires/detected"), "model", False, True, threshold=0.85)
    report = json.loads(capsys.readouterr().out)
    assert (report["thresholds"]["fire"], report["detected"], report["false_alerts"]) == (0.85, 1, 0)

    evaluate_sequences(Path("fires/missed"), "model", False, False)
    stdout = capsys.readouterr().out
    assert "Fires detected: 0 of 1\n" in stdout and "False alerts per camera-day: 0.0 (0.0-531.2)" in stdout


def test_boxes_exclude_alerts_elsewhere_and_fires_without_a_box(capsys):
    for seed, name in enumerate(["a", "b"]):
        write_view(f"fires/{name}", seed, range(-1, 9), smoke=range(5, 9), fire=range(9))
    row = ",".join(map(str, [f"a/{IGNITION + 300}_+00300.jpg", "smoke", *LEFT]))
    Path("fires/boxes.csv").write_text(f"filename,class,xmin,ymin,xmax,ymax\n{row}\n")
    Path("cameras.yaml").write_text("cameras:\n  ridge: {source: fires/a, agree: 2}\n")
    evaluate_sequences(Path("fires"), "model", False, False)
    stdout = capsys.readouterr().out
    assert "1 of 1, after a median of 360 s" in stdout and "no box shows the plume: b\n" in stdout and "ridge" in stdout


def test_warning_names_views_that_the_model_trained_on(capsys):
    for seed in range(2):
        write_view(f"fires/{seed}", seed, range(-2, 2))
    bundle = Bundle.open(Path("model"))
    bundle.info.trained_on = ["another day"]
    write_training_signatures(bundle, {"another day": compute_signature(generate_landscape(1) // 2)})
    evaluate_sequences(Path("fires"), "model", False, True)
    stdout, stderr = capsys.readouterr()
    assert [entry["seen_in_training"] for entry in json.loads(stdout)["sequences"]] == [False, True]
    assert "trained on the views of 1 of these 2" in stderr


def test_footage_without_ignition_time_needs_negatives(capsys):
    for minute in range(6):
        write_image(Path(f"day/{IGNITION + 60 * minute}.jpg"), add_sensor_noise(generate_landscape(0), minute))
    with pytest.raises(LookoutError, match="--negatives"):
        evaluate_sequences(Path("day"), "model", False, True)
    evaluate_sequences(Path("day"), "model", False, True, {"negatives": True})
    report = json.loads(capsys.readouterr().out)
    assert (report["fires"], report["false_alerts"], report["camera_days"]) == (0, 0, pytest.approx(6 / 1440))


@pytest.mark.parametrize("label", [f"labels/{IGNITION}_+00000.txt", f"masks/{IGNITION}_+00000.png", "coco.json"])
def test_labelled_sequence_is_treated_as_dataset(label):
    directory = write_sequence(Path("set/images"), range(3)).parent
    (directory / "README.txt").write_text("From a tower")
    assert is_timed_sequence(directory) and is_timed_sequence(directory / "images")
    (directory / label).parent.mkdir(exist_ok=True)
    (directory / label).write_text('{"annotations": []}')
    assert not any(map(is_timed_sequence, [directory, Path("model"), Path("test")]))
