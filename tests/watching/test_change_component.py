"""The change component in the watcher: which views it runs on, and its history across restarts."""

import os

import pytest

from fire_core.inference.bundle import CHANGE, DETECTOR, Bundle, assemble_bundle
from fire_core.inference.change import ChangeDetector
from fire_core.vision.images import write_image
from fire_core.watching.model import ModelReloader
from fire_core.watching.settings import Camera
from fire_core.watching.watcher import WatchStorage
from tests.watching.fake_camera import IGNITION, run_watcher, wait_until, write_fake_bundle, write_fake_change_bundle
from tests.watching.landscapes import add_plume, add_sensor_noise, collect_alerts, generate_landscape

LANDSCAPE, PLUME = generate_landscape(0), (160, 120, 184, 144)


@pytest.fixture(scope="module")
def change_bundle(tmp_path_factory):
    return write_fake_change_bundle(tmp_path_factory.mktemp("bundle"))


@pytest.fixture(scope="module")
def collect_components(change_bundle):
    """Return a function that gives (minute, component) for each alert on `images`, which are a minute apart."""
    change_detector = ChangeDetector(change_bundle.get_component_directory(CHANGE))

    def collect(images, boxes=(), start_minute=0, **settings):
        times = [IGNITION + 60 * (start_minute + index) for index in range(len(images))]
        frames = [(image, boxes if index >= 8 else []) for index, image in enumerate(images)]
        alerts = collect_alerts(frames, times, change_detector=change_detector, **settings)
        return [(start_minute + index, alert.to_json()["component"]) for index, alert in alerts]

    return collect


def test_plume_that_both_components_detect_alerts_once(collect_components):
    assert collect_components([LANDSCAPE] * 5 + [add_plume(LANDSCAPE)] * 15, [PLUME]) == [(6, CHANGE)]
    assert collect_components([add_plume(LANDSCAPE)] * 15, [PLUME]) == [(10, DETECTOR)]


def test_threshold_setting_applies_to_detector_only_and_zones_to_both(collect_components):
    images = [LANDSCAPE] * 5 + [add_plume(LANDSCAPE)] * 7
    assert collect_components(images, threshold=1) == [(6, CHANGE)]
    assert collect_components(images, [PLUME], change_threshold=1) == [(10, DETECTOR)]
    assert collect_components(images, [PLUME], ignore=[[0.4, 0.4, 0.7, 0.7]]) == []


def test_touring_camera_has_one_history_for_each_view(collect_components):
    other = generate_landscape(1)
    assert collect_components([LANDSCAPE, other] * 4 + [add_plume(LANDSCAPE), other] * 4) == [(10, CHANGE)]


@pytest.mark.parametrize("step", [8, 16, 60])
def test_panning_camera_raises_no_change_alert(collect_components, step):
    panorama = generate_landscape(0, width=1600)
    images = [panorama[:, x : x + 320] for x in range(0, 12 * step, step)]
    assert collect_components(images[:5] + [add_plume(image) for image in images[5:]]) == []


@pytest.mark.parametrize("scenario", ["intact", "corrupt", "expired", "turned"])
def test_plume_that_starts_during_restart_alerts_if_history_is_usable(collect_components, tmp_path, scenario):
    storage = WatchStorage(history_directory=tmp_path)
    assert collect_components([LANDSCAPE] * 6, storage=storage) == []
    [file] = tmp_path.glob("*/*")
    if scenario == "corrupt":
        file.write_bytes(file.read_bytes()[:5000])
    elif scenario == "expired":
        os.utime(file, (0, 0))
    image = add_plume(generate_landscape(1) if scenario == "turned" else LANDSCAPE)
    expected = [(9, CHANGE)] if scenario == "intact" else []
    assert collect_components([image] * 4, start_minute=8, storage=storage) == expected


def test_stored_history_is_bounded(collect_components, tmp_path):
    collect_components([LANDSCAPE] * 150, storage=WatchStorage(history_directory=tmp_path))
    assert sum(file.stat().st_size for file in tmp_path.glob("*/*")) < 25 * LANDSCAPE.nbytes / 4


@pytest.mark.parametrize("has_detector", [False, True])
def test_watcher_loads_change_component_with_or_without_detector(change_bundle, tmp_path, has_detector):
    detector = {DETECTOR: Bundle.open(write_fake_bundle(tmp_path / "detector"))} if has_detector else {}
    bundle = assemble_bundle(detector | {CHANGE: change_bundle}, tmp_path / "model")
    for minute in range(7):
        image = add_sensor_noise(add_plume(LANDSCAPE) if minute >= 4 else LANDSCAPE, minute)
        write_image(tmp_path / f"frames/{IGNITION + 60 * minute}.jpg", image)
    cameras = [Camera(name="tower", source=str(tmp_path / "frames"))]
    with run_watcher(cameras, ModelReloader(str(bundle.directory))) as listener:
        [alert] = wait_until(lambda: listener.alerts)
    assert alert.to_json()["box"] == pytest.approx(PLUME, abs=8)
    assert alert.format_text().endswith("by the change model")
