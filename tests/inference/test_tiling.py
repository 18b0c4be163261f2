import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from fire_core.inference.detector import MIN_TILE_OVERLAP, compute_tile_windows, merge_window_detections
from fire_core.vision.detections import Detections

fast_examples = settings(max_examples=60, deadline=None, derandomize=True)


def detect_in_window(window, boxes, score):
    """Return `boxes` clipped to `window`, in its pixels, as a perfect detector would."""
    clipped = np.clip(np.array(boxes, float), window[:2] * 2, window[2:] * 2) - window[:2] * 2
    clipped = clipped[(clipped[:, 2:] > clipped[:, :2]).all(1)]
    return Detections.from_arrays(clipped, [0] * len(clipped), [score] * len(clipped))


@fast_examples
@given(st.integers(1, 3000), st.integers(257, 3000))
def test_tiles_of_one_shape_cover_the_frame_and_overlap(height, width):
    windows = np.array(compute_tile_windows((width, height), 256))
    assert (windows[:, 2:] - windows[:, :2] == [256, min(256, height)]).all()
    assert [*windows[:, :2].min(0), *windows[:, 2:].max(0)] == [0, 0, width, height]
    for axis in (0, 1):
        assert (np.diff(np.unique(windows[:, axis])) <= 256 * (1 - MIN_TILE_OVERLAP) + 1).all()


def test_a_frame_that_fits_needs_no_tile():
    assert compute_tile_windows((640, 360), 640) == []


@fast_examples
@given(st.integers(0, 1000), st.integers(0, 700), st.integers(4, 900), st.integers(4, 700), st.booleans())
def test_one_object_gives_one_box_wherever_tiles_cut_it(left, top, width, height, is_detected_in_whole_frame):
    box = [left, top, left + width, top + height]
    windows = [(0, 0, 1920, 1440), *compute_tile_windows((1920, 1440), 320)]
    by_window = [detect_in_window(window, [box], 0.8) for window in windows]
    by_window[0] = detect_in_window(windows[0], [box], 0.6)[: int(is_detected_in_whole_frame)]
    assert merge_window_detections(by_window, windows).xyxy.tolist() == [box]


def test_a_small_plume_inside_a_large_box_and_another_class_stay_apart():
    windows = [(0, 0, 1000, 600), (0, 0, 600, 600), (400, 0, 1000, 600)]
    whole_frame = Detections.from_arrays([[100, 100, 900, 500], [450, 200, 470, 220]], [0, 1], [0.9, 0.5])
    tiles = [Detections.from_arrays([[450 - left, 200, 470 - left, 220]], [0], [0.7]) for left in (0, 400)]
    merged = merge_window_detections([whole_frame, *tiles], windows)
    assert merged.class_ids.tolist() == [0, 0, 1]
    assert merged.xyxy[1].tolist() == [450, 200, 470, 220]


def test_a_low_score_box_does_not_extend_a_high_score_one():
    windows = [(0, 0, 1000, 600), (0, 0, 600, 600)]
    by_window = [
        Detections.from_arrays([[300, 100, 990, 200]], [0], [0.01]),
        Detections.from_arrays([[300, 100, 600, 200]], [0], [0.9]),
    ]
    assert merge_window_detections(by_window, windows).xyxy.tolist() == [[300, 100, 600, 200]]


def test_empty_windows_merge_to_no_detections():
    assert len(merge_window_detections([Detections.from_arrays()] * 2, [(0, 0, 9, 9), (0, 0, 5, 5)])) == 0
