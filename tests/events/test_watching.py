"""What the watcher stores, and how it behaves over restarts, under mutes, and when the store fails."""

import numpy as np
import pytest

from fire_core.events.store import EventStore
from fire_core.vision.images import decode_image, encode_image, find_files
from fire_core.watching.event_recorder import EventRecorder
from fire_core.watching.recorder import FootageArchive
from tests.events.factories import START, build_event, open_writer, watch_frames
from tests.watching.fake_camera import wait_until
from tests.watching.landscapes import generate_landscape

EAST, WEST = generate_landscape(0), generate_landscape(1)
PLUME, OTHER_PLUME = (100, 100, 130, 130), (250, 150, 280, 180)
MUTE_BOX = [0.25, 0.35, 0.45, 0.6]  # around PLUME


@pytest.fixture
def store(tmp_path):
    store = EventStore(tmp_path / "events.db")
    yield store
    store.close()


def test_event_has_its_boxes_and_unpainted_frames_from_before_to_the_end(store, tmp_path):
    frames = [(EAST, [])] * 30 + [(EAST, [(100, 100 - size, 130, 130), OTHER_PLUME]) for size in range(6)]
    alerts = watch_frames(store, tmp_path, frames + [(EAST, [])] * 2)
    assert {alert.to_json()["event"] for alert in alerts} == {event.id for event in store.list_events()}
    event, stored = store.get_event(alerts[0].event_id), store.list_frames(alerts[0].event_id)
    assert (event.start, event.end, event.model, event.is_ongoing) == (START + 32 * 60, START + 35 * 60, "fake", False)
    assert [(frame.time - event.start) / 60 for frame in stored] == list(range(-26, 6))
    assert [box["box"][1] for frame in stored for box in frame.detections] == [98, 97, 96, 95]
    image = decode_image(store.read_frame(event.id, event.start), "frame")
    assert np.abs(image.astype(int) - alerts[0].frame.image).max() < 20
    assert store.list_cameras()[0].views[0].view_key == event.view_key


def test_fast_camera_stores_few_frames_and_the_last_detection(store, tmp_path):
    [alert] = watch_frames(store, tmp_path, [(EAST, [PLUME])] * 29, interval=1)
    assert [frame.time - START for frame in store.list_frames(alert.event_id)] == [0, 2, 12, 22, 28]


@pytest.mark.parametrize("is_killed", [False, True])
@pytest.mark.parametrize(("downtime", "is_repeated"), [(10, False), (3600, False), (7 * 3600, True)])
def test_restart_continues_a_burning_fire(store, tmp_path, monkeypatch, is_killed, downtime, is_repeated):
    with monkeypatch.context() as patch:
        if is_killed:
            patch.setattr(EventRecorder, "close", lambda _: None)
        [first] = watch_frames(store, tmp_path, [(EAST, [PLUME])] * 3, interval=1)
    frames = [(EAST, [])] * 8 + [(EAST, [PLUME, OTHER_PLUME])] * 3
    alerts = watch_frames(store, tmp_path, frames, START + downtime, interval=1)
    assert [alert.to_json()["box"][0] for alert in alerts] == [100] * is_repeated + [250]
    event = store.get_event(first.event_id)
    assert (event.end, event.is_ongoing) == (START + (2 if is_repeated else downtime + 10), False)


def test_restart_keeps_the_events_of_a_tour_apart(store, tmp_path):
    assert len(watch_frames(store, tmp_path, [(EAST, [PLUME]), (WEST, [])] * 3)) == 1
    [alert] = watch_frames(store, tmp_path, [(WEST, [PLUME]), (EAST, [PLUME])] * 3, START + 600)
    assert alert.frame.time == START + 600 + 4 * 60


def test_event_in_a_long_tour_keeps_to_its_view(store, tmp_path):
    tour = [(generate_landscape(seed), [PLUME] * (seed == 2)) for seed in range(6)]
    [alert] = watch_frames(store, tmp_path, tour + tour[::-1][1:], agree=1)
    assert [(frame.time - START) / 60 for frame in store.list_frames(alert.event_id)] == [2, 8]


def test_ended_event_hides_no_fire_after_a_restart(store, tmp_path):
    watch_frames(store, tmp_path, [(EAST, [PLUME])] * 3 + [(EAST, [])] * 6, interval=300)
    assert len(watch_frames(store, tmp_path, [(EAST, [PLUME])] * 3, START + 3000)) == 1


def test_mute_holds_for_its_view_and_region_only(store, tmp_path):
    mute = store.add_mute("tower", "drawn in an earlier process", MUTE_BOX, jpeg=encode_image(EAST, ".jpg"))
    alerts = watch_frames(store, tmp_path, [(EAST, [PLUME, OTHER_PLUME]), (WEST, [PLUME])] * 3)
    assert [(alert.frame.time - START, alert.to_json()["box"][0]) for alert in alerts] == [(240, 250), (300, 100)]
    assert len(watch_frames(store, tmp_path, [(EAST, [(90, 10, 150, 130)])] * 3, START + 86400)) == 1  # outgrown
    store.remove_mute(mute.id)
    assert len(watch_frames(store, tmp_path, [(EAST, [PLUME])] * 3, START + 2 * 86400)) == 1


def test_mute_holds_after_a_restart_at_night(store, tmp_path):
    watch_frames(store, tmp_path, [(EAST, [])])
    store.add_mute("tower", store.list_cameras()[0].views[0].view_key, MUTE_BOX)
    nights = [(np.full_like(EAST, 5 + 5 * index), [PLUME, OTHER_PLUME]) for index in range(3)]
    [alert] = watch_frames(store, tmp_path, nights, START + 12 * 3600, is_live=False)
    assert alert.to_json()["box"][0] == 250


def test_muted_smoke_is_not_recorded_as_negative(store, tmp_path):
    store.add_mute("tower", "", MUTE_BOX, jpeg=encode_image(EAST, ".jpg"))
    archive = FootageArchive(tmp_path / "recorded", 10**9)
    assert not watch_frames(store, tmp_path, [(EAST, [PLUME])] * 12, interval=300, footage=archive)
    assert not find_files(tmp_path / "recorded")


def test_bearing_needs_a_fixed_camera_or_a_named_view(store, tmp_path):
    geometry = {"position": (45, 7), "azimuth": 10, "field_of_view": 90}
    [alert] = watch_frames(store, tmp_path, [(EAST, [(70, 100, 90, 130)])] * 3, **geometry)
    assert alert.to_json()["bearing"] == store.get_event(alert.event_id).bearing == 343.43  # 10 - atan(1 / 2)
    tour = [(EAST, [PLUME]), (WEST, [(150, 100, 170, 130)])] * 3
    (tmp_path / "west.jpg").write_bytes(encode_image(WEST, ".jpg"))
    views = {"west": {"image": tmp_path / "west.jpg", "azimuth": 270}}
    alerts = watch_frames(store, tmp_path, tour, START + 86400, views=views, **geometry)
    assert [alert.bearing for alert in alerts] == [None, 270]


def test_alerts_go_out_while_the_store_is_corrupt_and_are_stored_by_the_next_watch(store, tmp_path, capsys):
    (tmp_path / "events.db").write_text("not a database" * 100)
    [alert] = watch_frames(store, tmp_path, [(EAST, [PLUME])] * 4)
    assert capsys.readouterr().err.count("events wait") == 1
    (tmp_path / "events.db").unlink()
    watch_frames(store, tmp_path, [])
    assert len(store.list_frames(alert.event_id)) == 4


def test_event_is_stored_from_memory_when_the_disk_is_full(store, tmp_path):
    for name in ("spool", "open-events"):
        (tmp_path / name).touch()
    [alert] = watch_frames(store, tmp_path, [(EAST, [PLUME])] * 3)
    assert len(store.list_frames(alert.event_id)) == 3


def test_writer_catches_up_after_postgresql_restarts(postgresql_server, postgresql_url, tmp_path, capsys):
    store = EventStore(postgresql_url)
    with open_writer(store, tmp_path) as writer:
        wait_until(lambda: store.list_events() == [])
        postgresql_server.stop()
        try:
            writer.put_event(build_event())
            wait_until(lambda: "events wait" in (error := capsys.readouterr().err) and "hunter2" not in error)
        finally:
            postgresql_server.start()
    assert [event.id for event in store.list_events()] == ["a"]
    store.close()
