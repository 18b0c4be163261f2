"""The event store, on SQLite and on a real PostgreSQL."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import update

from fire_core.errors import LookoutError
from fire_core.events.database import NotFoundError, StoreError
from fire_core.events.schema import CameraStatus, EventFrame, StoredEvent, StoreFormat, ViewImage, Watcher
from fire_core.events.store import EventStore
from tests.events.factories import START, build_event


def list_ids(store, **filters):
    return "".join(event.id for event in store.list_events(**filters))


def test_update_keeps_the_verdict_and_adds_each_frame_once(store):
    frames = [EventFrame(time=START + index + 0.123, jpeg=bytes([index]) * 10) for index in range(3)]
    store.save_event(build_event(), frames[:2])
    store.review_event("a", "fire")
    store.save_event(build_event(end=START + 60), frames[1:])
    store.save_event(build_event(), frames)
    event = store.get_event("a")
    assert (event.end, event.verdict, event.byte_count) == (START + 60, "fire", 30)
    assert [store.read_frame("a", frame.time) for frame in store.list_frames("a")] == [frame.jpeg for frame in frames]


def test_undo_restores_each_earlier_verdict_and_note(store):
    store.save_event(build_event())
    note = "'); DROP TABLE events; -- %s é\0\udc80"
    store.review_event("a", "fire", note)
    assert not store.review_event("a", "false").is_open
    event = store.undo_review("a")
    assert (event.verdict, event.note) == ("fire", note[:-2] + "\ufffd?")
    assert [(store.undo_review("a").verdict, store.count_open_events()) for _ in range(2)] == [(None, 1)] * 2
    assert not store.acknowledge_event("a", "Ana").is_open
    with pytest.raises(NotFoundError):
        store.review_event("b\0", "fire")
    with pytest.raises(LookoutError, match="limit is 2,000"):
        store.review_event("a", "fire", "x" * 2001)


def test_filters_and_pages(store):
    for index, event_id in enumerate("abcd"):
        store.save_event(build_event(event_id, START + index // 2, camera=f"camera{index % 2}"))
    store.save_event(build_event("a", end=START + 9))
    store.review_event("b", "false")
    assert (list_ids(store, limit=1), list_ids(store, before=(START + 1, "d"))) == ("d", "cba")
    assert (list_ids(store, camera="camera1"), list_ids(store, verdict="none")) == ("db", "dca")
    assert (list_ids(store, since=START + 1), list_ids(store, ended_since=START + 1)) == ("dc", "dca")


@pytest.mark.parametrize("limits", [(0, 10**9), (10**9, 0)], ids=["age", "size"])
def test_retention_keeps_ongoing_events_and_uncopied_verdicts(store, limits):
    for event_id in "abcde":
        store.save_event(build_event(event_id, is_ongoing=event_id == "e"), [EventFrame(time=START, jpeg=b"x")])
    store.review_event("b", "false")
    store.mark_copied(store.review_event("c", "false"))
    copied = store.review_event("d", "false")
    store.review_event("d", "fire")  # while it was being copied
    store.mark_copied(copied)
    assert not store.apply_retention(3600, 5)  # the age counts from the storing, and not from a recording's date
    assert store.apply_retention(*limits) and not store.apply_retention(*limits)
    assert list_ids(store) == "edb" and not store.list_frames("a")


def test_uncopied_verdicts_do_not_displace_a_new_event(store):
    for event_id in "abc":
        store.save_event(build_event(event_id), [EventFrame(time=START, jpeg=bytes(1000))])
    for event_id in "ab":
        store.review_event(event_id, "false")
    assert not store.apply_retention(3600, 1500)


def test_retention_by_size_deletes_the_oldest_and_shrinks_the_file(tmp_path):
    store = EventStore(tmp_path / "events.db")
    for event_id in "abcd":
        store.save_event(build_event(event_id), [EventFrame(time=START, jpeg=bytes(10**6))])
    store.apply_retention(10**9, 1.5e6)
    assert list_ids(store) == "d"
    store.close()
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 1.5e6


def test_several_hosts_create_and_write_one_store_at_once(store_location):
    def write_events(host):
        store = EventStore(store_location)
        for index in range(3):
            event = build_event(f"{host}{index}", camera=host, camera_latitude=0, camera_longitude=0, bearing=1)
            store.save_event(event)
            store.review_event(event.id, "false")
        store.close()
        return store

    with ThreadPoolExecutor(4) as pool:
        store, *_ = pool.map(write_events, "abcd")
    assert len(store.list_events(verdict="false")) == 12
    store.close()


def test_camera_of_a_silent_watcher_is_unwatched(store):
    store.save_watcher(Watcher(id="w", host="tower", model="v1", start_time=START, is_stopped=False))
    for now in (START, START + 2 * 86400):
        status = CameraStatus(name="north", watcher_id="w", state="dark", reason="")
        status.first_frame_time = status.last_frame_time = now
        store.save_camera(status, [ViewImage(camera="north", view_key=str(now), time=now, jpeg=b"x")])
    store.save_event(build_event())
    store.review_event("a", "false")
    [camera] = store.list_cameras()
    assert (camera.state, camera.false_alerts_per_day, len(camera.views)) == ("dark", 0.5, 1)
    with store.begin_transaction(write=True) as session:
        session.execute(update(Watcher).values(report_time=time.time() - 60))
    assert (store.list_cameras()[0].state, store.list_watchers()[0].state) == ("unwatched", "dead")
    store.remove_camera("north")
    assert not store.list_cameras() and not store.list_watchers()


def test_mutes_expire_and_can_be_lifted(store):
    expired, lifted, kept = (store.add_mute("north", "v", [0, 0, 1, 1], s, jpeg=b"x") for s in (1e-6, None, 600))
    store.remove_mute(lifted.id)
    assert [mute.id for mute in store.list_mutes()] == [kept.id] != [expired.id]
    with pytest.raises(LookoutError, match="box"):
        store.add_mute("north", "v", [0, 0, float("nan"), 1], jpeg=b"x")


def test_newer_format_is_refused_unchanged(store, store_location):
    store.save_event(build_event())
    with store.begin_transaction(write=True) as session:
        session.execute(update(StoreFormat).values(version=99))
    other = EventStore(store_location)
    with pytest.raises(StoreError, match="format is 99"):
        other.review_event("a", "false")
    other.close()
    with store.begin_transaction() as session:
        assert session.get(StoredEvent, "a").verdict is None


@pytest.mark.parametrize(
    "url",
    [
        "mysql://a:hunter2@127.0.0.1/x",
        "hunter2",
        *(f"postgresql://a:b@{rest}@127.0.0.1/x" for rest in ("hunter2", "c/hunter2", "hunter2?c")),
    ],
)
def test_invalid_url_is_not_quoted(url):
    with pytest.raises(LookoutError, match=r"events\.url") as error:
        EventStore(url)
    assert "hunter2" not in str(error.value)
