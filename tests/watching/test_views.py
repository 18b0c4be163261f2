"""View recognition, and the alerts of touring and moving cameras."""

import itertools

import cv2
import numpy as np
import pytest

from fire_core.vision.views import MAX_VIEW_COUNT, ViewRecognizer
from tests.watching.landscapes import add_sensor_noise, collect_alert_indices, collect_alerts, generate_landscape

PLUME = (100, 100, 130, 130)


def build_tour(preset_count, dwell, fire_presets, cycle_count=4):
    """Return the frames of a tour with `dwell` frames at each preset, and PLUME in `fire_presets`."""
    presets = [preset for preset in range(preset_count) for _ in range(dwell)] * cycle_count
    return [(generate_landscape(preset), [PLUME] * (preset in fire_presets)) for preset in presets]


def test_fixed_camera_stays_one_view():
    image = generate_landscape(0)
    variants = [
        np.full_like(image, 3),
        image,
        image // 4,
        np.roll(image, (5, -8), (0, 1)),
        cv2.resize(image, (1280, 720)),
        cv2.ellipse(image.copy(), (160, 100), (100, 80), 0, 0, 360, (220, 220, 220), -1),
        np.full_like(image, 3),
        image,
    ]
    recognizer = ViewRecognizer()
    assert len({recognizer.assign_view(variant)[0] for variant in variants}) == 1


def test_view_count_is_bounded_and_presets_outlast_transit_frames():
    recognizer, transit_seeds, preset_views = ViewRecognizer(), itertools.count(100), set()
    for preset in list(range(4)) * 4:
        preset_views |= {recognizer.assign_view(add_sensor_noise(generate_landscape(preset), i))[0] for i in range(2)}
        for seed in itertools.islice(transit_seeds, 5):
            recognizer.assign_view(generate_landscape(seed))
    assert (len(preset_views), len(recognizer.views)) == (4, MAX_VIEW_COUNT)


@pytest.mark.parametrize(("preset_count", "dwell", "expected_index"), [(3, 1, 7), (4, 2, 10), (8, 1, 17)])
@pytest.mark.parametrize("frame_interval", [1, 120])
def test_touring_camera_alerts_once_at_third_frame_of_view(preset_count, dwell, expected_index, frame_interval):
    frames = build_tour(preset_count, dwell, {1})
    assert collect_alert_indices(frames, [frame_interval * index for index in range(len(frames))]) == [expected_index]


def test_tour_at_night_is_recognized_by_its_lights():
    images = [np.full((240, 320, 3), 10, np.uint8) for _ in range(3)]
    for seed, image in enumerate(images):
        for x, y in np.random.default_rng(seed).integers((20, 80), (300, 210), (12, 2)).tolist():
            cv2.circle(image, (x, y), 1, (255, 255, 255), -1)
    assert collect_alert_indices([(images[index % 3], [PLUME] * (index % 3 == 1)) for index in range(12)]) == [7]


def test_detections_in_different_views_do_not_confirm_each_other():
    assert not collect_alerts(build_tour(4, 1, range(4), cycle_count=2))


@pytest.mark.parametrize(("preset_count", "dwell", "fire_presets"), [(3, 1, {0, 1}), (3, 4, {0, 1}), (7, 3, {4, 5})])
def test_event_in_one_view_does_not_absorb_fire_in_another(preset_count, dwell, fire_presets):
    alerts = collect_alert_indices(build_tour(preset_count, dwell, fire_presets))
    assert sorted(index // dwell % preset_count for index in alerts) == sorted(fire_presets)


@pytest.mark.parametrize("step", [4, 40, 100])
def test_panning_camera_alerts_once_at_third_frame(step):
    panorama = generate_landscape(0, width=1600)
    assert collect_alert_indices([(panorama[:, x : x + 320], [PLUME]) for x in range(0, 12 * step, step)]) == [2]


def test_camera_whose_frames_never_match_alerts_once():
    assert collect_alert_indices([(generate_landscape(seed), [PLUME]) for seed in range(20)]) == [5]


def test_view_zone_applies_to_its_view_only(tmp_path):
    views = {}
    for preset, zones in enumerate([[[0.2, 0.3, 0.5, 0.6]], []]):
        cv2.imwrite(tmp_path / f"{preset}.jpg", generate_landscape(preset))
        views[preset] = {"image": tmp_path / f"{preset}.jpg", "ignore": zones}
    alerts = collect_alerts(build_tour(3, 1, range(3)), views=views)
    assert [(index, alert.to_json().get("view")) for index, alert in alerts] == [(7, "1"), (8, None)]
    assert alerts[0][1].format_text().startswith("tower (1) at ")


def test_view_loses_its_name_when_camera_pans_away():
    panorama = generate_landscape(0, width=1600)
    recognizer = ViewRecognizer({"ridge": panorama[:, :320]})
    names = [recognizer.assign_view(panorama[:, x : x + 320])[0].name for x in (0, 10, 20, 30, 40)]
    assert (names[:2], names[-1]) == (["ridge", "ridge"], None)
