"""Stored predictions. A deleted image shows that it was not read again."""

import json
import shutil

import pytest
from typer.testing import CliRunner

from fire_core.inference import predictions
from fire_core.inference.predictions import CachedDetector, PredictionStore
from pipelines.cli.main import app
from tests.evaluation.fake_model import BOX, OTHER_BOX, create_fake_bundle, create_fake_sample


@pytest.fixture
def bundle(tmp_path):
    return create_fake_bundle(tmp_path / "model", 0)


@pytest.fixture
def samples(tmp_path):
    boxes = [[(BOX, 0, 0.9), (OTHER_BOX, 1, 0.3)], [], [(BOX, 0, 0.4)]]
    return [create_fake_sample(tmp_path / "images", f"s/{i}", [(BOX, 0)], row) for i, row in enumerate(boxes)]


def predict_json(bundle, samples, store, **options):
    return [boxes.to_json() for boxes in CachedDetector(bundle, store, **options).predict_samples(samples)]


def test_only_new_images_are_inferred_also_after_registration(bundle, samples, tmp_path):
    expected = predict_json(bundle, samples, None)
    assert [len(boxes) for boxes in expected] == [2, 0, 1]
    predict_json(bundle, samples[:2], PredictionStore(tmp_path / "cache"))
    for sample in samples[:2]:
        sample.image.unlink()
    registered = bundle.copy_to(tmp_path / "7", version=7, metrics={"test_map50": 1})
    assert predict_json(registered, samples, PredictionStore(tmp_path / "cache")) == expected


def test_the_key_covers_the_graph_the_settings_the_tiling_and_the_precision_that_runs(
    bundle, samples, tmp_path, monkeypatch
):
    def count_tables(bundle, **options):
        predict_json(bundle, samples[:1], PredictionStore(tmp_path / "cache"), **options)
        return len(list((tmp_path / "cache").iterdir()))

    bfloat16 = create_fake_bundle(tmp_path / "bfloat16/model", 0, precision="bfloat16")
    assert count_tables(bundle) == 1
    assert count_tables(bundle, tiled=True) == 2
    assert count_tables(create_fake_bundle(tmp_path / "graph/model", 1)) == 3
    assert count_tables(create_fake_bundle(tmp_path / "nms/model", 0, suppression={"soft": True})) == 4
    monkeypatch.setattr("fire_core.inference.openvino_backend.is_precision_supported", "float32".__eq__)
    assert count_tables(bfloat16) == 4
    monkeypatch.setattr("fire_core.inference.openvino_backend.is_precision_supported", bool)
    assert count_tables(bfloat16) == 5


def test_exported_rows_give_the_same_report_without_images_or_cache(bundle, samples, tmp_path):
    store = PredictionStore()
    expected = CachedDetector(bundle, store).evaluate_samples(samples).to_json()
    store.export_loaded_rows(tmp_path / "output #1?")
    shutil.rmtree(tmp_path / "images")
    detector = CachedDetector(bundle, PredictionStore(None, [tmp_path / "output #1?"]))
    assert detector.evaluate_samples(samples).to_json() == expected


def test_a_corrupt_table_is_recomputed(bundle, samples, tmp_path):
    expected = predict_json(bundle, samples, PredictionStore(tmp_path / "cache"))
    (table,) = (tmp_path / "cache").iterdir()
    table.write_bytes(b"corrupt" * 1000)
    for _ in range(2):
        assert predict_json(bundle, samples, PredictionStore(tmp_path / "cache")) == expected
    assert table.read_bytes().startswith(b"SQLite")


def test_old_tables_are_evicted_above_the_size_limit(samples, tmp_path, monkeypatch):
    monkeypatch.setattr(predictions, "MAX_STORE_BYTES", 1)
    for table in ("old", "new"):
        PredictionStore(tmp_path / "cache").load_rows(table, samples, lambda sample: 1, "")
    assert [file.stem for file in (tmp_path / "cache").iterdir()] == ["new"]


def test_evaluate_at_another_threshold_decodes_and_infers_nothing(bundle, samples, tmp_path, monkeypatch):
    def evaluate_at(threshold):
        arguments = ["evaluate", "images", "--negatives", "--model", "model", "--json", "--threshold", threshold]
        return json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)

    monkeypatch.chdir(tmp_path)
    (tmp_path / ".lookout").mkdir()
    first = evaluate_at("0.5")
    monkeypatch.delattr("cv2.imdecode")
    monkeypatch.delattr(predictions, "Detector")
    second = evaluate_at("0.35")
    assert [first["false_alarm_rate"], second["false_alarm_rate"]] == pytest.approx([1 / 3, 2 / 3])
    assert first["fps"] == second["fps"]

    samples[0].image.unlink()
    assert evaluate_at("0.35")["images"] == 2
