"""A local queue of event updates, which holds each one until the store has it."""

import io
import json
import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from zipfile import BadZipFile, ZipFile

from fire_core.events.schema import EventFrame, StoredEvent
from fire_core.events.store import EventStore
from fire_core.fingerprint import compute_digest
from fire_core.logs import log_message
from fire_core.storage import open_atomic

MAX_BYTES = 2**30
_MAX_MEMORY_BYTES = 2**27  # of the updates that a full disk keeps in memory


class EventSpool:
    """One file for each update. Beyond the size limit, events are queued without their frames. Thread-safe."""

    def __init__(self, root: Path, store: EventStore) -> None:
        self._store, self.directory = store, root / compute_digest(store.name)
        self._unsaved: dict[Path, bytes] = {}
        self._lock = threading.Lock()
        self._last_number = self._byte_count = 0
        with suppress(OSError):
            paths = self.list_paths()
            self._last_number = max((int(path.name.partition("-")[0]) for path in paths), default=0)
            self._byte_count = sum(path.stat().st_size for path in paths)

    def list_paths(self) -> list[Path]:
        """Return the queued updates, oldest first."""
        with self._lock:
            return sorted({*self.directory.glob(f"{'[0-9]' * 20}-*.zip"), *self._unsaved})

    def put_event(self, event: StoredEvent, frames: Sequence[EventFrame]) -> None:
        """Queue an update. It is on disk on return, or else in memory."""
        with self._lock:
            is_full = self._byte_count > MAX_BYTES or sum(map(len, self._unsaved.values())) > _MAX_MEMORY_BYTES
            content = _encode_update(event, () if is_full else frames)
            self._last_number = max(time.time_ns(), self._last_number + 1)
            self._byte_count += len(content)
            path = self.directory / f"{self._last_number:020}-{os.getpid()}.zip"
        if is_full and frames:
            log_message(f"{event.camera}: the event spool is full, so event {event.id} loses {len(frames)} frame(s)")
        try:
            with open_atomic(path) as file:
                file.write(content)
        except OSError:
            with self._lock:
                self._unsaved[path] = content

    def store_update(self, path: Path) -> None:
        """Apply one update to the store, and remove it. Raise StoreError, and keep it, if the store fails."""
        content = b""
        try:
            content = self._unsaved.get(path) or path.read_bytes()
            update = _decode_update(content)
        except FileNotFoundError:  # another watcher has stored it
            return
        except (BadZipFile, KeyError, TypeError, ValueError):
            log_message(f"{path}: not a valid event; dropped")
        else:
            self._store.save_event(*update)
        with self._lock:
            self._byte_count = max(0, self._byte_count - len(content))
            if self._unsaved.pop(path, None) is None:
                path.unlink(missing_ok=True)

    def report_remaining(self) -> None:
        """Log how many updates the store lacks."""
        if saved_count := len(self.list_paths()) - len(self._unsaved):
            log_message(f"Event updates not stored: {saved_count:,}, kept in {self.directory} for the next watch")
        if self._unsaved:
            log_message(f"Event updates lost, because {self.directory} is not writable: {len(self._unsaved):,}")


def _encode_update(event: StoredEvent, frames: Sequence[EventFrame]) -> bytes:
    buffer = io.BytesIO()
    fields = {name: value for name, value in event.to_dict().items() if value is not None}
    with ZipFile(buffer, "w") as archive:
        archive.writestr("event.json", json.dumps([fields, [[frame.time, frame.detections] for frame in frames]]))
        for index, frame in enumerate(frames):
            archive.writestr(f"{index}.jpg", frame.jpeg)
    return buffer.getvalue()


def _decode_update(content: bytes) -> tuple[StoredEvent, list[EventFrame]]:
    with ZipFile(io.BytesIO(content)) as archive:
        fields, frames = json.loads(archive.read("event.json"))
        return StoredEvent(**fields), [
            EventFrame(time=frame_time, detections=detections, jpeg=archive.read(f"{index}.jpg"))
            for index, (frame_time, detections) in enumerate(frames)
        ]
