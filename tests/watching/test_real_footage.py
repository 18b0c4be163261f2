"""View recognition and the alert rule on published footage, which is not part of the project."""

import csv
from collections import defaultdict
from pathlib import Path

import pytest

from fire_core.vision.images import find_files, read_image
from fire_core.vision.views import ViewRecognizer
from tests.watching.landscapes import collect_alert_indices

FOOTAGE = Path(__file__).parents[3] / "shared" / "data" / "footage"

pytestmark = pytest.mark.skipif(not FOOTAGE.is_dir(), reason=f"{FOOTAGE} does not exist")


def read_rows(name):
    return list(csv.DictReader((FOOTAGE / name).read_text().splitlines()))


def test_interleaved_tower_views_are_separated():
    files_by_view = {row["view"]: find_files(FOOTAGE / "ignitions" / row["sequence"]) for row in read_rows("folds.csv")}
    recognizer, assignments = ViewRecognizer(), set()
    for index in range(0, 36, 5):
        for name, files in files_by_view.items():
            assignments.add((name, recognizer.assign_view(read_image(files[index]))[0]))
    assert len(assignments) == len(recognizer.views) == 17


@pytest.mark.parametrize("camera", ["garda", "las-vegas"])
def test_fixed_camera_stays_one_view_through_day_and_night(camera):
    recognizer = ViewRecognizer()
    for file in find_files(FOOTAGE / "calm" / camera):
        recognizer.assign_view(read_image(file))
    assert len(recognizer.views) == 1


def test_labelled_plume_alerts_once_beside_recurring_false_positive():
    sequence, boxes_by_file = "20180614_Hope_wc-e-mobo-c", defaultdict(list)
    for row in read_rows("ignitions/boxes.csv"):
        boxes_by_file[row["filename"]].append([float(row[key]) for key in ("xmin", "ymin", "xmax", "ymax")])
    frames = []
    for index, file in enumerate(find_files(FOOTAGE / "ignitions" / sequence)):
        false_boxes = [[220, 262, 262, 286]] if index < 4 or index % 10 == 0 else []
        frames.append((read_image(file), boxes_by_file[f"{sequence}/{file.name}"] + false_boxes))
    first_plume_index = next(index for index, (_, boxes) in enumerate(frames) if boxes and boxes[0][0] < 200)
    times = [60 * index for index in range(len(frames))]
    false_index, plume_index = collect_alert_indices(frames, times, is_live=False)
    assert false_index == 2 and first_plume_index <= plume_index <= first_plume_index + 2
