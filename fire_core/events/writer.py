"""A watcher's only link to the event store. One thread does all the waiting, so no failure of it delays an alert."""

import math
import socket
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fire_core.errors import LookoutError
from fire_core.events.location import PAIRING_SECONDS, Position, locate_event
from fire_core.events.schema import CameraStatus, EventFrame, Mute, StoredEvent, ViewImage, Watcher
from fire_core.events.settings import StoreSettings
from fire_core.events.spool import EventSpool
from fire_core.events.store import EventStore
from fire_core.logs import log_message
from fire_core.vision.images import decode_image
from fire_core.vision.views import ViewSignature

POLL_SECONDS = 1.0
_RETRY_SECONDS = 3
_REPORT_SECONDS = 5
_RETENTION_SECONDS = 60
_START_TIMEOUT_SECONDS = 3
_CLOSE_TIMEOUT_SECONDS = 10  # without progress


@dataclass(frozen=True, eq=False)
class ActiveMute:
    mute: Mute
    signature: ViewSignature | None  # of the image that it was drawn on


class EventWriter:
    """Stores events and camera states in the background, and caches what watchers read: mutes and recent bearings."""

    def __init__(self, store: EventStore, spool_directory: Path, retention: StoreSettings) -> None:
        self._store, self._spool, self._retention = store, EventSpool(spool_directory, store), retention
        self._watcher_id, self._start_time, self.model_name = uuid.uuid4().hex, time.time(), ""
        self._statuses: dict[str, CameraStatus] = {}
        self._changed_images: dict[str, dict[str, ViewImage]] = {}  # a key also marks the camera's status as changed
        self._mutes: dict[int, ActiveMute] = {}
        self._own_bearings: dict[str, StoredEvent] = {}
        self._stored_bearings: list[StoredEvent] = []
        self._due_times: dict[str, float] = defaultdict(float)
        self._progress_time, self._last_error, self._is_closing = time.monotonic(), "", False
        self._lock, self._wakeup, self._is_ready = threading.Lock(), threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run_loop, daemon=True)
        self._thread.start()
        self._is_ready.wait(_START_TIMEOUT_SECONDS)  # the first frames need the mutes

    def put_event(self, event: StoredEvent, frames: Sequence[EventFrame] = ()) -> None:
        """Queue the current state of `event`, with its new `frames`."""
        self._spool.put_event(event, frames)
        self._wakeup.set()

    def put_camera(self, status: CameraStatus, image: ViewImage | None = None, is_live: bool = True) -> None:
        """Queue a camera's state and a view's image, in place of earlier ones."""
        status.watcher_id = self._watcher_id if is_live else None
        with self._lock:
            self._statuses[status.name] = status
            self._changed_images.setdefault(status.name, {}).update({image.view_key: image} if image else {})

    def get_mutes(self, camera: str) -> list[ActiveMute]:
        """Return the mutes of `camera` as last read, without those that have expired since."""
        mutes = [active for active in self._mutes.values() if active.mute.camera == camera]
        return [active for active in mutes if time.time() < (active.mute.expiry_time or math.inf)]

    def locate_event(self, event: StoredEvent) -> Position | None:
        """Return the position of a new `event` from the recent events of all hosts, and remember its bearing."""
        if event.bearing is None:
            return None
        with self._lock:
            own_events = (other for other in self._own_bearings.values() if event.start - other.start < 86400)
            self._own_bearings = {other.id: other for other in (*own_events, event)}
            stored_events = {other.id: other for other in self._stored_bearings}
            return locate_event(event, (self._own_bearings | stored_events).values())

    def close(self) -> None:
        """Store what is queued, for as long as the store makes progress, and log what remains."""
        self._is_closing, self._progress_time = True, time.monotonic()
        self._wakeup.set()
        while self._thread.is_alive() and time.monotonic() - self._progress_time < _CLOSE_TIMEOUT_SECONDS:
            self._thread.join(0.1)
        self._spool.report_remaining()

    def _run_loop(self) -> None:
        while True:
            self._wakeup.clear()
            is_last, error_text = self._is_closing, ""
            # Each step is tried on its own: a full disk fails writes, and retention is what frees it.
            for step in (self._read_mutes, self._store_events, self._store_cameras, self._apply_retention):
                try:
                    step(is_last)
                except Exception as error:  # the thread must outlive any failure, or later events are never stored
                    error_text = error_text or (str(error) if isinstance(error, LookoutError) else repr(error))
                self._is_ready.set()
            if error_text != self._last_error:
                log_message(f"Alerts go on, and events wait: {error_text}" if error_text else "The event store is back")
                self._last_error = error_text
            if is_last:
                return
            self._wakeup.wait(_RETRY_SECONDS if error_text else POLL_SECONDS)

    def _is_due(self, step: str, interval: float) -> bool:
        if is_due := time.monotonic() >= self._due_times[step]:
            self._due_times[step] = time.monotonic() + interval
        return is_due

    def _read_mutes(self, is_last: bool) -> None:
        if not is_last:
            self._mutes = {
                mute.id: self._mutes.get(mute.id) or self._load_mute(mute) for mute in self._store.list_mutes()
            }
            self._stored_bearings = self._store.list_bearings(time.time() - PAIRING_SECONDS)

    def _load_mute(self, mute: Mute) -> ActiveMute:
        jpeg, signature = self._store.read_mute_image(mute.id), None
        with suppress(LookoutError):
            signature = ViewSignature.from_image(decode_image(jpeg, f"mute {mute.id}"))
        return ActiveMute(mute, signature)

    def _store_events(self, is_last: bool) -> None:
        for path in self._spool.list_paths():
            self._spool.store_update(path)
            self._progress_time = time.monotonic()
            self._store_cameras(False)  # a long backlog must not make the watcher look dead

    def _store_cameras(self, is_last: bool) -> None:
        with self._lock:
            changes, self._changed_images = self._changed_images, {}
            is_live = any(status.watcher_id for status in self._statuses.values())
        try:
            if is_live and (is_last or self._is_due("report", _REPORT_SECONDS)):
                fields = {"host": socket.gethostname(), "model": self.model_name, "start_time": self._start_time}
                self._store.save_watcher(Watcher(id=self._watcher_id, is_stopped=is_last, **fields))
            for name in list(changes):
                self._store.save_camera(self._statuses[name], list(changes[name].values()))
                del changes[name]
        finally:
            with self._lock:
                for name, images in changes.items():
                    self._changed_images[name] = images | self._changed_images.get(name, {})

    def _apply_retention(self, is_last: bool) -> None:
        if is_last or self._is_due("retention", _RETENTION_SECONDS):
            limits = self._retention.keep_days * 86400, self._retention.max_gb * 10**9
            while self._store.apply_retention(*limits):
                if not is_last:  # one batch for each pass, so that new events do not wait
                    self._due_times["retention"] = 0
                    return self._wakeup.set()
