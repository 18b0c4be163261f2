"""The names of docs/python.md that need no training."""

import numpy as np
import pytest

import fire_core
from fire_core import AlertSettings, LookoutError, Watcher, evaluate_model, read_dataset, split_sources
from fire_core.data.synthetic import DemoSettings, write_demo
from tests.watching.fake_camera import IGNITION, LEFT, RIGHT, generate_frame, write_fake_bundle


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_fake_bundle(tmp_path / "model")


def test_every_public_name_resolves():
    assert [getattr(fire_core, name).__name__ for name in fire_core.__all__] == fire_core.__all__


def test_watcher_samples_a_reused_buffer_and_alerts_once(model):
    watcher, buffer, alerts = Watcher(model, "ridge"), generate_frame(), []
    for index in range(30):
        buffer[:] = generate_frame(index, smoke=LEFT if index < 25 else None)
        alerts += watcher.process_frame(buffer, IGNITION + index / 4)
    (alert,) = alerts
    assert alert.to_json().items() >= {"camera": "ridge", "time": IGNITION + 2, "box": list(LEFT)}.items()
    assert np.array_equal(alert.frame.image, generate_frame(8, smoke=LEFT))


def test_watchers_that_share_a_model_keep_their_own_settings(model):
    first = Watcher(model, settings=AlertSettings(agree=1))
    second = Watcher(first, "valley", AlertSettings(agree=1, ignore=[(0, 0, 0.5, 1)]))
    frame = generate_frame(smoke=LEFT, fire=RIGHT)
    assert [len(watcher.process_frame(frame)) for watcher in (first, second)] == [2, 1]
    with pytest.raises(LookoutError, match="BGR uint8"):
        first.process_frame(None)


def test_splits_are_disjoint_and_stay_when_a_source_is_added(model, tmp_path):
    for seed, name in enumerate(("first", "second")):
        write_demo(tmp_path / name, DemoSettings(scenes=12, seed=seed))
    before, after = (split_sources(sources, "work") for sources in (["first"], ["first", "second"]))
    assert sum(map(len, before)) == len(read_dataset("first")) == 12
    assert sum(map(len, after)) == 24
    for old_samples, new_samples in zip(before, after, strict=True):
        assert {sample.digest for sample in old_samples} <= {sample.digest for sample in new_samples}
    assert evaluate_model(model, after.train).overall.images == len(after.train)
    for output_directory, message in (("first/work", "only read"), ("model", "has other files")):
        with pytest.raises(LookoutError, match=message):
            split_sources(["first"], output_directory)
