import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fire_core.vision.detections import Detections, Suppression, compute_pairwise_iou, suppress_non_maxima


def suppress_by_equations(xyxy, scores, soft):
    """Apply equations 2 and 4 to one class and one box at a time."""
    kept = []
    for class_id in range(2):
        remaining = {box: score for box, score in enumerate(scores[:, class_id]) if score >= 0.001}
        while remaining:
            best = max(remaining, key=remaining.get)
            kept.append((remaining.pop(best), class_id, best))
            for box in remaining:
                overlap = compute_pairwise_iou(xyxy[[best]], xyxy[[box]]).item()
                remaining[box] *= math.exp(-(overlap**2) / 0.5) if soft else overlap < 0.5
            remaining = {box: score for box, score in remaining.items() if score >= 0.001}
    return sorted(kept, reverse=True)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(0, 1000), st.integers(0, 25), st.booleans())
def test_suppression_follows_the_equations_at_any_floor(seed, count, soft):
    rng = np.random.default_rng(seed)
    corner = rng.uniform(0, 20, (count, 2))
    xyxy = np.hstack([corner, corner + rng.uniform(20, 40, (count, 2))]).astype(np.float32)
    scores = rng.random((count, 2), np.float32) ** 3
    detections, expected = (
        suppress_non_maxima(xyxy, scores, Suppression(soft=soft)),
        suppress_by_equations(xyxy, scores, soft),
    )
    assert detections.scores == pytest.approx([score for score, _, _ in expected], rel=1e-4)
    assert detections.class_ids.tolist() == [class_id for _, class_id, _ in expected]
    assert np.array_equal(detections.xyxy, xyxy[[box for _, _, box in expected]])

    floors = np.array([0.2, 0.4])
    confident = suppress_non_maxima(xyxy, scores, Suppression(soft=soft), floors)
    assert confident.to_json() == detections[detections.scores >= floors[detections.class_ids]].to_json()


def test_one_candidate_gives_one_box():
    detections = suppress_non_maxima(
        np.array([[1, 2, 3, 4]], np.float32), np.array([[0, 0.5]], np.float32), Suppression(soft=True)
    )
    assert detections.to_json() == [{"label": "fire", "score": 0.5, "box": [1, 2, 3, 4]}]


def test_rounded_boxes_keep_an_area_inside_the_image():
    detections = Detections.from_arrays([[0, 63.98, 0.02, 64], [1.24, 2, 3.26, 4]], [0, 0])
    assert [each["box"] for each in detections.to_json()] == [[0, 63.9, 0.1, 64], [1.2, 2, 3.3, 4]]
