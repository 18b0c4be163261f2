"""The alert rule within one view."""

from itertools import zip_longest

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fire_core.vision.detections import Detections
from fire_core.watching.settings import AlertSettings
from fire_core.watching.tracker import EventTracker, Observation
from tests.watching.landscapes import collect_alert_indices, collect_alerts, generate_landscape

LEFT_BOX, RIGHT_BOX, SKY_BOX = (100, 300, 140, 340), (900, 300, 960, 350), (0, 0, 1280, 500)
LANDSCAPE, PLUME = generate_landscape(0), (100, 100, 130, 130)
HOUR = 3600


def track_events(boxes_by_frame, frame_interval=60, times=None, changes_by_frame=(), **alert_settings):
    """Return (frame index, box) for each event. Boxes at even indices are smoke, and the others fire."""
    tracker, events = EventTracker(AlertSettings(**alert_settings)), []
    for index, (boxes, change_boxes) in enumerate(zip_longest(boxes_by_frame, changes_by_frame, fillvalue=[])):
        detections = Detections.from_arrays(boxes, np.arange(len(boxes)) % 2, np.linspace(0.9, 0.5, len(boxes)))
        time = times[index] if times else index * frame_interval
        changes = Detections.from_arrays(change_boxes, [0] * len(change_boxes))
        new_events = tracker.process_observation(Observation(time, (1280, 720), detections, index, changes=changes))
        events += [(index, tuple(event.detection.xyxy[0].tolist())) for event in new_events]
    return events


@pytest.mark.parametrize("frame_interval", [1, 60, 900, HOUR])
def test_steady_plume_alerts_once_at_third_frame(frame_interval):
    assert track_events([[]] * 2 + [[LEFT_BOX]] * 30, frame_interval) == [(4, LEFT_BOX)]
    assert track_events([[LEFT_BOX]] * 3, frame_interval) == [(2, LEFT_BOX)]


def test_isolated_and_unrelated_detections_do_not_alert():
    assert not track_events([[LEFT_BOX], [], [], [LEFT_BOX], [], []] * 5)
    assert not track_events([[(x, 300, x + 40, 340)] for x in range(0, 1200, 100)])
    assert not track_events([[LEFT_BOX], [RIGHT_BOX], [SKY_BOX]])


def test_tiny_plume_on_swaying_mast_alerts():
    assert len(track_events([[(x, 300, x + 8, 308)] for x in (100, 110, 99)])) == 1


def test_second_fire_alerts_after_one_box_over_both():
    frames = [[LEFT_BOX]] * 4 + [[SKY_BOX]] + [[LEFT_BOX, RIGHT_BOX]] * 9
    assert track_events(frames) == [(2, LEFT_BOX), (7, RIGHT_BOX)]
    assert track_events([[LEFT_BOX, RIGHT_BOX]] * 9) == [(2, LEFT_BOX), (2, RIGHT_BOX)]


def test_intersecting_boxes_of_either_class_start_one_event():
    base, top, column = (100, 400, 160, 460), (100, 100, 160, 200), (100, 190, 160, 395)
    assert track_events([[base, top, column]] * 9) == [(2, base)]


def test_large_smoke_event_absorbs_flames_but_not_small_plume():
    assert track_events([[SKY_BOX]] * 5 + [[SKY_BOX, SKY_BOX, LEFT_BOX]] * 9) == [(2, SKY_BOX), (7, LEFT_BOX)]
    assert track_events([[SKY_BOX, SKY_BOX, LEFT_BOX, SKY_BOX, RIGHT_BOX]] * 9) == [(2, SKY_BOX)]
    assert track_events([[SKY_BOX]] * 5 + [[SKY_BOX, LEFT_BOX]] * 9) == [(2, SKY_BOX)]


def test_event_ends_after_quiet_but_not_during_outage():
    burst = [[LEFT_BOX]] * 3
    assert len(track_events(burst + [[]] * 10 + burst)) == 1
    assert len(track_events(burst + [[]] * 16 + burst)) == 2
    assert len(track_events([*burst, [], *burst, *burst], times=[0, 1, 2, *range(9000, 9007)])) == 1
    assert len(track_events(burst * 2, times=[0, 1, 2, *range(24 * HOUR, 24 * HOUR + 3)])) == 2


def test_sporadic_false_positive_does_not_keep_event_open():
    frames = [[LEFT_BOX]] * 3 + ([[]] * 9 + [[LEFT_BOX]]) * 3 + [[]] * 5 + [[LEFT_BOX]] * 3
    assert [index for index, _ in track_events(frames)] == [2, 40]


def test_intermittently_detected_fire_keeps_event_open():
    assert len(track_events([[LEFT_BOX]] * 3 + [[], [], [LEFT_BOX]] * 15 + [[LEFT_BOX]] * 3)) == 1


@pytest.mark.parametrize("false_frames", [[[LEFT_BOX]] * 10, [[LEFT_BOX]] * 3 + [[]] * 7], ids=["constant", "bursts"])
def test_false_event_does_not_absorb_adjacent_plume(false_frames):
    plume = (140, 300, 185, 340)
    frames = false_frames * 3 + [[plume, RIGHT_BOX, *boxes] for boxes in false_frames]
    assert (32, plume) in track_events(frames)


def test_adjacent_flames_join_recent_smoke_but_not_constant_false_positive():
    flames = (140, 320, 170, 340)
    assert track_events([[LEFT_BOX]] * 5 + [[LEFT_BOX, flames]] * 30) == [(2, LEFT_BOX)]
    assert track_events([[LEFT_BOX]] * 30 + [[LEFT_BOX, flames]] * 5) == [(2, LEFT_BOX), (32, flames)]


def test_stray_box_beside_open_event_does_not_alert():
    assert track_events([[LEFT_BOX]] * 5 + [[(140, 300, 185, 340)]] + [[LEFT_BOX]] * 5) == [(2, LEFT_BOX)]


def test_inactive_false_event_does_not_absorb_plume_inside_it():
    haze = (60, 290, 300, 350)
    assert track_events([[haze]] * 3 + [[]] * 6 + [[LEFT_BOX]] * 3) == [(2, haze), (11, LEFT_BOX)]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.booleans(), max_size=40), st.floats(1, 1.5), st.floats(-4, 4), st.sampled_from([1, 20]))
def test_growing_drifting_intermittent_plume_is_one_event(visibility, growth, wind, frame_interval):
    frames = []
    for index, is_visible in enumerate([True] * 3 + visibility):
        side, x = min(20 * growth**index, 400), 640 + wind * index
        frames.append([(x - side / 2, 500 - side, x + side / 2, 500)] if is_visible else [])
    assert [index for index, _ in track_events(frames, frame_interval)] == [2]


@pytest.mark.parametrize("times", [[0, 1, 24 * HOUR], [0, 1, HOUR], [0, HOUR, HOUR + 1], [0, 24 * HOUR, 48 * HOUR]])
def test_window_expires_across_outage(times):
    assert not track_events([[LEFT_BOX]] * 3, times=times)


def test_camera_with_regular_bursts_confirms():
    assert track_events([[LEFT_BOX]] * 4, times=[0, 1, 900, 901]) == [(2, LEFT_BOX)]
    assert track_events([[LEFT_BOX]] * 6, times=[0, 1, HOUR, HOUR + 1, 2 * HOUR, 2 * HOUR + 1]) == [(4, LEFT_BOX)]


def test_change_box_alerts_at_once_and_later_boxes_of_either_component_join_its_event():
    changes = [[LEFT_BOX], [], [(140, 260, 170, 300)], [(170, 200, 300, 262), LEFT_BOX]] + [[LEFT_BOX]] * 6
    assert track_events([[]] * 4 + [[(110, 310, 116, 316)]] * 6, changes_by_frame=changes) == [(0, LEFT_BOX)]
    assert track_events([], changes_by_frame=[[LEFT_BOX], [LEFT_BOX, RIGHT_BOX]]) == [(0, LEFT_BOX), (1, RIGHT_BOX)]
    assert len(track_events([[LEFT_BOX]] * 5, changes_by_frame=[[], [], [LEFT_BOX]])) == 1


def test_change_box_joins_recent_detector_event_but_not_constant_false_positive():
    assert track_events([[SKY_BOX]] * 40, changes_by_frame=[[]] * 5 + [[LEFT_BOX]] * 35) == [(2, SKY_BOX)]
    growing_fog = [[(0, 0, 600 + 15 * index, 500)] for index in range(40)]
    assert [index for index, _ in track_events(growing_fog, changes_by_frame=[[]] * 30 + [[LEFT_BOX]] * 9)] == [2, 30]


def test_clock_set_back_does_not_suppress_next_alert():
    frames = [(LANDSCAPE, [PLUME])] * 3 + [(LANDSCAPE, [])] * 20 + [(LANDSCAPE, [PLUME])] * 3
    times = [2 * HOUR + 60 * index - HOUR * (index > 3) for index in range(len(frames))]
    assert collect_alert_indices(frames, times) == [2, 25]


def reencode_image(image, quality):
    return cv2.imdecode(cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])[1], cv2.IMREAD_COLOR)


def draw_clock(image, second):
    return cv2.putText(image.copy(), f"12:00:{second:02}", (4, 20), cv2.FONT_HERSHEY_SIMPLEX, 0.6, (0, 0, 0), 2)


@pytest.mark.parametrize(
    "transform",
    [lambda image, _: image, lambda image, index: reencode_image(image, 95 - 3 * index), draw_clock],
    ids=["identical", "reencoded", "clock"],
)
def test_frozen_image_does_not_confirm_itself(transform):
    frames = [(transform(LANDSCAPE, index), [PLUME] * (index % 4 != 3)) for index in range(10)]
    assert not collect_alerts(frames, is_live=False)


def test_flame_in_overlay_rows_of_static_scene_alerts():
    flame = (200, 4, 216, 20)
    images = [cv2.rectangle(LANDSCAPE.copy(), flame[:2], flame[2:], (0, 60 * index, 255), -1) for index in range(3)]
    assert collect_alert_indices([(image, [flame]) for image in images], is_live=False) == [2]


@pytest.mark.parametrize("is_demo", [False, True])
def test_only_demo_model_alerts_say_unfit(is_demo):
    [(_, alert)] = collect_alerts([(LANDSCAPE, [PLUME])] * 3, is_demo=is_demo)
    assert ("unfit" in alert.format_text()) == ("unfit" in alert.to_json().get("warning", "")) == is_demo


def test_fire_that_overlaps_an_inactive_false_event_alerts():
    false_box, plume_box = (300, 345, 468, 405), (316, 375, 440, 430)
    frames = [[false_box]] * 5 + [[]] * 8
    assert track_events(frames + [[plume_box]] * 9) == [(2, false_box), (15, plume_box)]
    assert track_events(frames + [[false_box]] * 9) == [(2, false_box)]
