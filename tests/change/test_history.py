"""Selecting, aligning and encoding a view's earlier frames."""

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fire_core.inference.change import ChangeHistory
from fire_core.vision.history import LAGS, MAX_AGE, build_model_inputs, compute_binned_size, select_lagged_indices


def generate_terrain(seed=0, shape_hw=(96, 128)):
    noise = np.random.default_rng(seed).integers(30, 190, (shape_hw[0] // 4, shape_hw[1] // 4, 3), np.uint8)
    return cv2.resize(noise, shape_hw[::-1], interpolation=cv2.INTER_CUBIC)


@pytest.mark.parametrize(
    ("interval", "expected_ages"),
    [(1, LAGS), (60, LAGS), (600, (600, 600, 600, 1800)), (900, (900, 900, 900, 1800)), (MAX_AGE, (0, 0, 0, 0))],
)
def test_lags_are_in_seconds_at_any_frame_rate(interval, expected_ages):
    times = list(range(0, 9001, interval))
    assert tuple(times[-1] - times[index] for index in select_lagged_indices(times, len(times) - 1)) == expected_ages


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.lists(st.floats(28, 200), min_size=80, max_size=80))
def test_history_is_bounded_and_still_serves_each_lag(intervals):
    history, image = ChangeHistory(), np.zeros((8, 8, 3), np.uint8)
    for time in np.cumsum(intervals):
        earlier = history.add_frame(time, image)
        assert len(history.entries) <= 24
    for lag, entry in zip(LAGS, earlier, strict=True):
        assert 0.75 * lag <= time - entry.frame.time <= 1.3 * lag + 200


@pytest.mark.parametrize(("time", "shape_hw"), [(-3600, (96, 128)), (MAX_AGE + 60, (96, 128)), (120, (48, 64))])
def test_history_restarts_after_a_clock_change_an_outage_or_a_new_resolution(time, shape_hw):
    history = ChangeHistory()
    for earlier_time in (0, 60):
        history.add_frame(earlier_time, generate_terrain())
    assert history.is_frame_due(time)
    history.add_frame(time, generate_terrain(shape_hw=shape_hw))
    assert [entry.frame.time for entry in history.entries] == [time]


@pytest.mark.parametrize("restarts", [False, True])
def test_shake_and_exposure_cancel_but_smoke_does_not(restarts):
    terrain, history = generate_terrain(), ChangeHistory()
    history.add_frame(0, terrain)
    if restarts:
        history = ChangeHistory.from_bytes(history.to_bytes())
    current = cv2.convertScaleAbs(np.roll(terrain, (2, -3), (0, 1)), alpha=1.2)
    current[40:46, 60:66] += 10
    earlier = history.add_frame(60, current)
    encoded, ages = build_model_inputs(history.entries[-1].frame, [entry.frame for entry in earlier])
    difference = (encoded[..., 3:6].mean(2) - 128) / 4
    assert ages.tolist() == [60] * len(LAGS)
    assert difference[40:46, 60:66].mean() == pytest.approx(10, abs=1.5)
    assert np.abs(difference[56:80, 16:112]).mean() < 1


@pytest.mark.parametrize("content", [b"", b"not an archive", ChangeHistory().to_bytes()[:50]])
def test_damaged_history_is_empty(content):
    assert ChangeHistory.from_bytes(content).entries == []


def test_frames_are_downscaled_only_beyond_the_training_size():
    assert [compute_binned_size(size, 1280) for size in ((640, 480), (3840, 2160), (1, 1))] == [
        (320, 240),
        (640, 360),
        (1, 1),
    ]
