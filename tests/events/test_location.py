"""Bearings, positions, and their export."""

import csv
import io
import json
import math

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from fire_core.events.export import format_csv, format_geojson
from fire_core.events.location import compute_bearing, locate_event
from tests.events.factories import START, build_event, open_writer

FIRE = 45.1, 7.1


def build_sighting(name, camera_position, target=FIRE, **fields):
    """Return an event whose bearing is the initial great-circle course from `camera_position` to `target`."""
    latitude, target_latitude, delta = map(
        math.radians, (camera_position[0], target[0], target[1] - camera_position[1])
    )
    north = math.cos(latitude) * math.sin(target_latitude)
    north -= math.sin(latitude) * math.cos(target_latitude) * math.cos(delta)
    bearing = math.degrees(math.atan2(math.sin(delta) * math.cos(target_latitude), north)) % 360
    position = {"camera_latitude": camera_position[0], "camera_longitude": camera_position[1]}
    return build_event(name, **{"camera": name, "bearing": bearing} | position | fields)


@pytest.mark.parametrize(
    ("arguments", "expected"), [((0, 10, 60), 340), ((1, 350, 60), 20), ((0.75, 0, 90), 26.57), ((0.75, 0, 360), 90)]
)
def test_bearing_of_a_column(arguments, expected):
    assert compute_bearing(*arguments) == expected


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.floats(-70, 70), st.sampled_from([-179.99, -120, 0, 179.99]), st.floats(0, 6.3), st.floats(0.6, 2.5))
def test_two_bearings_give_the_position_anywhere(latitude, longitude, angle, separation):
    cameras = [(latitude + 0.1 * math.cos(a), longitude + 0.1 * math.sin(a)) for a in (angle, angle + separation)]
    first, second = (build_sighting(name, xy, (latitude, longitude)) for name, xy in zip("ab", cameras, strict=True))
    assume(abs(math.sin(math.radians(first.bearing - second.bearing))) > 0.2)
    assert locate_event(first, [first, second])[:2] == pytest.approx((latitude, longitude), abs=2e-5)


@pytest.mark.parametrize(
    "others",
    [
        [build_sighting("behind", (45, 7.2), (44.9, 7.3))],
        [build_sighting("parallel", (45.001, 7))],
        [build_sighting("same-tower", (45, 7), (45.1, 7))],
        [build_sighting("distant", (44, 9))],
        [build_sighting("later", (45, 7.2), start=START + 1000)],
        [build_sighting("dismissed", (45, 7.2), verdict="false")],
        [build_sighting("b", (45, 7.2)), build_sighting("another-fire", (45, 7.2), (45.04, 7.04))],
    ],
    ids=lambda others: others[-1].id,
)
def test_doubtful_crossing_gives_no_position(others):
    assert locate_event(build_sighting("a", (45, 7)), others) is None


def test_store_locates_both_events_until_one_is_dismissed(store, tmp_path):
    with open_writer(store, tmp_path) as writer:
        for name, position, expected in (("a", (45, 7), None), ("b", (45, 7.2), (*FIRE, "a"))):
            event = build_sighting(name, position)
            assert writer.locate_event(event) == expected
            writer.put_event(event)
    assert [(event.latitude, event.longitude) for event in store.list_events()] == [FIRE] * 2
    store.review_event("b", "false")
    assert store.get_event("a").latitude is None
    assert store.undo_review("b").paired_event_id == "a"


def test_exports_keep_text_as_text_and_put_longitude_first():
    events = [
        build_sighting("a", (45, -7), latitude=45.1, longitude=-7.1, camera="=cmd()", note='a,"b"\nc'),
        build_sighting("b", (45, 7)),
        build_event("c"),
    ]
    row = next(csv.DictReader(io.StringIO(format_csv(events))))
    expected = "'=cmd()", 'a,"b"\nc', "-7.1", "2023-11-14T22:13:20Z"
    assert (row["camera"], row["note"], row["longitude"], row["start"]) == expected
    features = json.loads(format_geojson(events))["features"]
    assert [
        (each["properties"]["point"], each["geometry"] and each["geometry"]["coordinates"]) for each in features
    ] == [
        ("fire", [-7.1, 45.1]),
        ("camera", [7, 45]),
        (None, None),
    ]
