import subprocess

import pytest

from fire_core import Detector, LookoutError, evaluate_model, train_model


def test_train_model_resumes_and_writes_a_bundle_without_a_subprocess(scenes, tiny, tmp_path, monkeypatch):
    def raise_interrupt(metrics):
        raise KeyboardInterrupt

    arguments, history = (scenes.samples[:8], scenes.samples[8:12], tmp_path / "model", tiny()), []
    with pytest.raises(KeyboardInterrupt):
        train_model(*arguments, on_epoch=raise_interrupt)
    monkeypatch.delattr(subprocess.Popen, "_execute_child")
    model = train_model(*arguments, on_epoch=history.append)
    assert [row["epoch"] for row in history] == [2]
    assert Detector.load(model).name == "yolov8"
    assert evaluate_model(model, scenes.samples[:16]).overall.images == 8
    with pytest.raises(LookoutError, match="has other files"):
        train_model(*arguments)
