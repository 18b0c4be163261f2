from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from fire_core.data.sample import Sample
from fire_core.evaluation.matching import choose_thresholds, compute_curves
from fire_core.evaluation.metrics import score_detections
from fire_core.vision.detections import Detections

BOX, OTHER_BOX = [10, 10, 50, 50], [100, 100, 150, 150]


def create_sample(xyxy=(), class_ids=()):
    return Sample("s/a.jpg", Path("a.jpg"), "", (400, 400), Detections.from_arrays(xyxy, class_ids))


def compute_reference_stats(samples, predictions):
    def build_results(per_image):
        return [
            {"image_id": image, "category_id": int(c), "bbox": [x1, y1, x2 - x1, y2 - y1], "score": float(score)}
            for image, detections in enumerate(per_image)
            for (x1, y1, x2, y2), c, score in zip(
                detections.xyxy.tolist(), detections.class_ids, detections.scores, strict=True
            )
        ]

    coco = COCO()
    annotations = [
        box | {"id": i, "iscrowd": 0, "area": 1}
        for i, box in enumerate(build_results(s.ground_truth for s in samples), 1)
    ]
    images = [{"id": i} for i in range(len(samples))]
    coco.dataset = {"info": {}, "images": images, "annotations": annotations, "categories": [{"id": 0}, {"id": 1}]}
    coco.createIndex()
    evaluation = COCOeval(coco, coco.loadRes(build_results(predictions)), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation.stats[:3]


@settings(derandomize=True, max_examples=15, deadline=None)
@given(st.integers(0, 1000), st.sampled_from([1, 2]), st.sampled_from([1, 4, 60]))
def test_map_agrees_with_pycocotools(seed, classes, copies):
    rng = np.random.default_rng(seed)
    samples, predictions = [], []
    for count in [3, *rng.integers(0, 5, 12)]:
        corner = rng.uniform(0, 200, (count + 2, 2))
        xyxy = np.hstack([corner, corner + rng.uniform(40, 150, corner.shape)])
        class_ids = rng.integers(0, classes, count + 2)
        samples.append(create_sample(xyxy[:count], class_ids[:count]))
        indices = rng.integers(0, count + 2, (count + 1) * copies)
        predicted_ids = np.where(rng.random(len(indices)) < 0.85, class_ids[indices], 1 - class_ids[indices])
        jittered = xyxy[indices] + rng.uniform(-14, 14, (len(indices), 4))
        predictions.append(Detections.from_arrays(jittered, predicted_ids, rng.random(len(indices)).round(2)))
    scores = score_detections(samples, predictions)
    assert [scores[key] for key in ("map50_95", "map50", "map75")] == pytest.approx(
        compute_reference_stats(samples, predictions), abs=1e-3
    )


def test_metrics_at_a_threshold():
    samples = [create_sample([BOX], [0]), create_sample([BOX], [0]), create_sample(), create_sample()]
    predictions = [
        Detections.from_arrays([BOX, BOX], [0, 0], [0.9, 0.8]),
        Detections.from_arrays([BOX], [0], [0.3]),
        Detections.from_arrays([BOX], [0], [0.6]),
        Detections.from_arrays([BOX], [1], [0.4]),
    ]
    scores = score_detections(samples, predictions, {"smoke": 0.5, "fire": 0.5})
    assert [scores[key] for key in ("precision", "recall", "false_alarm_rate")] == pytest.approx([1 / 3, 0.5, 0.5])
    assert "fire_ap50" not in scores


def test_the_threshold_is_that_of_best_f1():
    samples = [create_sample([BOX], [1])] * 3
    predictions = [Detections.from_arrays([BOX, OTHER_BOX], [1, 1], [score, 0.2]) for score in (0.9, 0.7, 0.1)]
    assert choose_thresholds(compute_curves(samples, predictions)) == pytest.approx({"smoke": 0.25, "fire": 0.7})


def test_no_detections_score_zero():
    scores = score_detections([create_sample([BOX], [0])], [Detections.from_arrays()])
    assert (scores["map50"], scores["precision"], scores["recall"]) == (0, 0, 0)


def test_a_class_that_an_image_does_not_label_is_not_a_false_alarm_there():
    samples = [create_sample([BOX], [1]), replace(create_sample(), labelled=(0,))]
    scores = score_detections(
        samples, [Detections.from_arrays([BOX], [1], [0.5]), Detections.from_arrays([BOX], [1], [0.9])]
    )
    assert (scores["map50"], scores["precision"]) == pytest.approx((1, 1))
