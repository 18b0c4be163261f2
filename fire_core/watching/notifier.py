"""Notifications for people, sent through Apprise from an outbox for each URL, their reminders, and the heartbeat."""

import base64
import json
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from fire_core.errors import LookoutError
from fire_core.events.notifications import send_notification
from fire_core.events.settings import NotifySettings
from fire_core.events.store import EventStore
from fire_core.fingerprint import compute_digest
from fire_core.logs import log_message
from fire_core.storage import open_atomic
from fire_core.watching.alerts import Alert
from fire_core.watching.health import State
from fire_core.watching.outbox import Outbox
from fire_core.webhook import send_request

_POLL_SECONDS = 0.5


class Notifier:
    """Sends alerts and camera failures to `settings.notify`. A pending reminder is a file, so it survives a restart."""

    def __init__(self, settings: NotifySettings, store: EventStore, outbox_root: Path, reminder_root: Path) -> None:
        self._settings, self._store = settings, store
        self._directory = reminder_root / compute_digest(store.name)
        self._outboxes = [
            Outbox(outbox_root, url, send_notification, f"{url.partition(':')[0]} recipient")
            for url in dict.fromkeys(url.get_secret_value() for url in settings.notify)
        ]
        self._reminders: dict[Path, dict[str, Any]] = {}
        self._failing_cameras: set[str] = set()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run_reminders, daemon=True)

    def start_reminders(self) -> None:
        """Send reminders from now on, also those that an earlier process left. Only live cameras have them."""
        for path in self._directory.glob("*.json"):
            with suppress(OSError, ValueError):
                self._reminders[path] = json.loads(path.read_bytes())
        self._thread.start()

    def report_alert(self, alert: Alert, snapshot: bytes) -> None:
        """Queue `alert`, with its JPEG `snapshot`."""
        fields = alert.to_json()
        message = {
            "type": "alert",
            "title": f"{fields['label'].capitalize()} at {alert.source_name}",
            "text": alert.format_text(),
            "snapshot": base64.b64encode(snapshot).decode(),
        }
        if alert.event_id:
            message["link"] = f"{self._settings.console_url.rstrip('/')}/#event={alert.event_id}"
        self._put_message(message)
        if self._thread.is_alive() and self._settings.reminders:
            self._schedule_reminder(self._directory / f"{alert.event_id}.json", message, 0)

    def report_state(self, camera: str, state: State, text: str) -> None:
        """Queue a camera's new `state`. Changes to and from `dark` are not sent, unless they end a failure."""
        if not (state == "dark" or text.endswith("no longer dark")) or camera in self._failing_cameras:
            self._put_message({"type": "camera", "camera": camera, "title": f"Camera {camera}: {state}", "text": text})
        self._failing_cameras.discard(camera)
        if state not in ("ok", "dark"):
            self._failing_cameras.add(camera)

    def close(self) -> None:
        self._stop.set()
        threads = [threading.Thread(target=outbox.close) for outbox in self._outboxes]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    def _put_message(self, message: Mapping[str, Any]) -> None:
        for outbox in self._outboxes:
            outbox.put_message(dict(message))

    def _schedule_reminder(self, path: Path, message: Mapping[str, Any], sent_count: int) -> None:
        reminder = {"message": message, "sent_count": sent_count, "due_time": time.time() + self._settings.remind_after}
        with suppress(OSError), open_atomic(path) as file:  # on a full disk, it is kept in memory only
            file.write(json.dumps(reminder).encode())
        self._reminders[path] = reminder

    def _run_reminders(self) -> None:
        while not self._stop.wait(_POLL_SECONDS):
            for path, reminder in list(self._reminders.items()):
                if reminder["due_time"] <= time.time():
                    self._send_reminder(path, reminder["message"], reminder["sent_count"] + 1)

    def _send_reminder(self, path: Path, message: Mapping[str, Any], number: int) -> None:
        is_open = True
        with suppress(LookoutError):  # nobody can have acknowledged an event that the store cannot give
            is_open = self._store.get_event(path.stem).is_open
        if self._stop.is_set():
            return
        if is_open and number <= self._settings.reminders:
            self._put_message({**message, "title": f"Not acknowledged: {message['title']}"})
        if is_open and number < self._settings.reminders:
            return self._schedule_reminder(path, message, number)
        del self._reminders[path]
        with suppress(OSError):
            path.unlink()


@contextmanager
def send_heartbeats(url: str, interval: float) -> Iterator[None]:
    """GET `url` every `interval` seconds until the block ends. A failure is logged when it begins."""
    stop, send_heartbeat = threading.Event(), partial(send_request, "GET", url, None, label="the heartbeat URL")

    def run_loop() -> None:
        last_error = ""
        while not stop.is_set():
            try:
                send_heartbeat()
                last_error = ""
            except LookoutError as error:
                if str(error) != last_error:
                    log_message(last_error := str(error))
            stop.wait(interval)

    threading.Thread(target=run_loop, daemon=True).start()
    try:
        yield
    finally:
        stop.set()
