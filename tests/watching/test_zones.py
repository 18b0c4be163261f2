"""Ignore zones, and their scaling to another resolution."""

from pathlib import Path

import pytest

from fire_core.watching.settings import ZONE_SIZES_DIRECTORY
from tests.watching.landscapes import collect_alerts, generate_landscape

ZONE = [80, 80, 150, 150]  # at 320 x 240
CHIMNEY, PLUME = (100, 100, 130, 130), (200, 200, 260, 236)  # at half the size, PLUME has the pixels of CHIMNEY


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build_frames(scale, boxes=(CHIMNEY, PLUME)):
    image = generate_landscape(0, int(320 * scale), int(240 * scale))
    return [(image, [[coordinate * scale for coordinate in box] for box in boxes])] * 3


def collect_boxes(frames, **settings):
    """Return the box of each alert, scaled to 320 x 240."""
    alerts = [alert.to_json() for _, alert in collect_alerts(frames, **settings)]
    return [tuple(coordinate * 320 / alert["width"] for coordinate in alert["box"]) for alert in alerts]


@pytest.mark.parametrize("zone", [ZONE, [0, 0, 0.5, 1], [[0, 0], [300, 0], [0, 300]]])
def test_zone_drops_boxes_inside_it_but_not_boxes_that_outgrow_it(zone):
    assert collect_boxes(build_frames(1), ignore=[zone, zone]) == [PLUME]
    assert len(collect_boxes(build_frames(1, [(120, 60, 320, 240)]), ignore=[zone])) == 1


@pytest.mark.parametrize("scale", [0.5, 2])
def test_pixel_zone_follows_resolution_change(scale):
    assert collect_boxes(build_frames(1, []) + build_frames(scale), ignore=[ZONE]) == [PLUME]


def test_pixel_zone_keeps_its_size_after_restart_and_edited_zone_takes_current_size(capsys):
    collect_boxes(build_frames(1), ignore=[ZONE])
    assert collect_boxes(build_frames(0.5), ignore=[ZONE]) == [PLUME]
    assert "scaled from 320 x 240 to 160 x 120" in capsys.readouterr().err
    assert collect_boxes(build_frames(0.5), ignore=[ZONE, [95, 95, 135, 120]]) == []


def test_ignore_size_overrides_stored_size():
    assert collect_boxes(build_frames(0.5), ignore=[ZONE]) == [CHIMNEY]
    assert collect_boxes(build_frames(0.5), ignore=[ZONE], ignore_size=[320, 240]) == [PLUME]


def test_zones_drawn_on_larger_frame_are_not_applied_to_first_smaller_one(capsys):
    zones = [ZONE, [280, 0, 320, 40]]
    assert collect_boxes(build_frames(0.5), ignore=zones) == [CHIMNEY, PLUME]
    assert "set ignore_size" in capsys.readouterr().err
    assert collect_boxes(build_frames(0.5, []) + build_frames(1), ignore=zones) == [PLUME]


def test_unwritable_or_corrupt_state_does_not_stop_alerts():
    Path(".lookout").touch()
    assert collect_boxes(build_frames(1), ignore=[ZONE]) == [PLUME]
    Path(".lookout").unlink()
    collect_boxes(build_frames(1), ignore=[ZONE])
    [size_file] = ZONE_SIZES_DIRECTORY.iterdir()
    size_file.write_text("[0")
    assert collect_boxes(build_frames(1), ignore=[ZONE]) == [PLUME]
