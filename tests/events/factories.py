"""Stored events, and a watcher with a fake detector that writes to a store."""

from contextlib import closing, contextmanager

from fire_core.events.schema import StoredEvent
from fire_core.events.settings import StoreSettings
from fire_core.events.writer import EventWriter
from fire_core.watching.watcher import WatchStorage
from tests.watching.landscapes import collect_alerts

START = 1_700_000_000


def build_event(event_id="a", start=START, **fields):
    defaults = {"camera": "north", "end": start, "label": "smoke", "score": 0.9, "box": [1, 2, 3, 4]}
    defaults |= {"width": 320, "height": 240, "model": "fake", "component": "detector"}
    return StoredEvent(id=event_id, start=start, **defaults | fields)


@contextmanager
def open_writer(store, directory):
    with closing(EventWriter(store, directory / "spool", StoreSettings())) as writer:
        yield writer


def watch_frames(store, directory, frames, start=START, interval=60, footage=None, **settings):
    """Run one watcher process over `frames` of (image, boxes), and return its alerts."""
    with open_writer(store, directory) as writer:
        storage = WatchStorage(footage=footage, events=writer, open_event_directory=directory / "open-events")
        times = [start + interval * index for index in range(len(frames))]
        return [alert for _, alert in collect_alerts(frames, times, storage=storage, **settings)]
