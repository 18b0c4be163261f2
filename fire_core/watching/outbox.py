"""A persistent queue of messages for a URL. Each message is one file, which is deleted when the receiver accepts it."""

import fcntl
import json
import math
import os
import re
import threading
import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fire_core.errors import LookoutError
from fire_core.fingerprint import compute_digest
from fire_core.logs import log_message
from fire_core.storage import open_atomic
from fire_core.webhook import TIMEOUT_SECONDS, WebhookStatusError, WebhookTimeoutError, post_json

MAX_MESSAGES = 1000
MAX_BYTES = 200 * 2**20
CLOSE_TIMEOUT_SECONDS = 15
_FILE_NAME = re.compile(r"(\d+)-(\w+)\.json")
_POLL_SECONDS = 0.25
_SCAN_INTERVAL_SECONDS = 5
_MAX_RETRY_SECONDS = 30
_MAX_INVALID_RETRY_SECONDS = 900
_INVALID_MESSAGE_STATUSES = frozenset({400, 413, 415, 422})
_OUTAGE_STATUSES = frozenset({401, 404, 408, 429, 502, 503, 504})
# Retries are sequential, so that a new alert does not queue behind them at the receiver, unless one is slow.
_SLOW_ATTEMPT_SECONDS = 5
_MAX_CONCURRENT_RETRIES = 4


@dataclass(eq=False)
class _Message:
    """One queued message and its retry state. Times are from the monotonic clock."""

    path: Path
    sequence_number: int
    is_alert: bool
    size: int
    camera: str | None = None  # of a state message
    unsaved_content: bytes | None = None  # set if the file could not be written
    is_new: bool = False  # queued by this process, and not yet attempted
    failure_count: int = 0
    rejection_count: int = 0  # failures that may be specific to this message, unlike an outage
    timeout: float = TIMEOUT_SECONDS
    due_time: float = 0
    start_time: float | None = None  # of the attempt in progress

    @property
    def priority(self) -> tuple[int, bool, int]:
        """Sort key: rejected messages last, alerts (newest first) before states (oldest first)."""
        return self.rejection_count, not self.is_alert, self.sequence_number * (-1 if self.is_alert else 1)


class Outbox:
    """Posts each new message at once, in its own thread, and retries failures with exponential backoff.

    Delivery is at least once: a duplicate has the same `id`. One camera's states are delivered in order.
    """

    def __init__(
        self,
        root: Path,
        url: str,
        send_message: Callable[[str, Mapping[str, Any], float], None] = post_json,
        label: str = "webhook",
    ) -> None:
        """`send_message` takes `url`, a message and a timeout. Log messages call the receiver `label`."""
        self._url, self._send_message, self._label = url, send_message, label
        self._directory = root / compute_digest(url.encode())  # no message may go to another receiver
        with suppress(OSError):  # `put_message` reports it
            self._directory.mkdir(parents=True, exist_ok=True)
        self._messages: dict[Path, _Message] = {}
        self._undeletable_paths: set[Path] = set()
        self._condition = threading.Condition()
        self._last_sequence_number = self._consecutive_failures = 0
        self._next_retry_time = 0.0
        self._last_error = ""
        self._is_closing = self._is_closed = False
        self._scan_directory()
        self._scheduler = threading.Thread(target=self._run_scheduler, daemon=True)
        self._scheduler.start()

    def put_message(self, message: dict[str, Any]) -> None:
        """Store `message` and schedule its delivery. If the write fails, it is delivered from memory."""
        content = json.dumps({"id": uuid.uuid4().hex} | message).encode()
        with self._condition:
            # File names keep increasing when the system clock is set back.
            self._last_sequence_number = number = max(time.time_ns(), self._last_sequence_number + 1)
            path, is_alert = self._directory / f"{number}-{message['type']}.json", message["type"] == "alert"
            camera = None if is_alert else message.get("camera")
            queued = _Message(path, number, is_alert, len(content), camera, content, is_new=True)
            self._messages[path] = queued
            self._save_message(queued)
            self._enforce_limits()
            self._condition.notify()

    def close(self) -> None:
        """Attempt each message once more, for at most CLOSE_TIMEOUT_SECONDS, and log what remains."""
        with self._condition:
            self._is_closing, self._next_retry_time = True, 0
            self._scan_directory()
            for message in self._messages.values():
                message.due_time = 0
            self._condition.notify()
        self._scheduler.join(CLOSE_TIMEOUT_SECONDS)
        with self._condition:
            self._is_closed = True
            saved_count = sum(self._save_message(message) for message in self._messages.values())
            if saved_count:
                purpose = f"for the next watch with this {self._label}"
                log_message(f"Not delivered: {saved_count:,}, kept in {self._directory} {purpose}")
            if lost_count := len(self._messages) - saved_count:
                log_message(f"Not delivered, and lost because {self._directory} is not writable: {lost_count:,}")

    def _save_message(self, message: _Message) -> bool:
        """Write `message` if it is only in memory, and return whether it is on disk."""
        if message.unsaved_content is not None:
            try:
                with open_atomic(message.path) as file:
                    file.write(message.unsaved_content)
            except OSError as error:
                log_message(f"A message for the {self._label} is held in memory only: {error.strerror}")
                return False
            message.unsaved_content = None
        return True

    def _remove_message(self, message: _Message) -> None:
        self._messages.pop(message.path, None)
        try:
            message.path.unlink(missing_ok=True)
        except OSError:
            self._undeletable_paths.add(message.path)

    def _enforce_limits(self) -> None:
        """Drop messages beyond MAX_MESSAGES or MAX_BYTES: states before alerts, oldest first."""
        total_bytes = sum(message.size for message in self._messages.values())
        for message in sorted(self._messages.values(), key=lambda each: (each.is_alert, each.sequence_number)):
            if len(self._messages) <= MAX_MESSAGES and total_bytes <= MAX_BYTES:
                break
            total_bytes -= message.size
            self._remove_message(message)
            log_message(f"The outbox of the {self._label} is full: dropped {message.path.name}")

    def _scan_directory(self) -> None:
        """Queue the files that an earlier or concurrent process wrote."""
        for path in self._directory.glob("*.json"):
            match = _FILE_NAME.fullmatch(path.name)
            if not match or path in self._messages or path in self._undeletable_paths:
                continue
            with suppress(OSError):  # deleted by the other process
                message = _Message(path, int(match[1]), match[2] == "alert", path.stat().st_size)
                if not message.is_alert:
                    message.camera = (_parse_message(path.read_bytes()) or {}).get("camera")
                self._messages[path] = message
                self._last_sequence_number = max(self._last_sequence_number, message.sequence_number)

    def _run_scheduler(self) -> None:
        last_scan_time = time.monotonic()
        with self._condition:
            while not self._is_closed:
                now = time.monotonic()
                if now - last_scan_time > _SCAN_INTERVAL_SECONDS:
                    self._scan_directory()
                    last_scan_time = now
                due_messages = self._get_due_messages(now)
                for message in due_messages:
                    if message.is_new:
                        self._start_attempt(message, now)
                retry = next((message for message in due_messages if message.start_time is None), None)
                start_times = [each.start_time for each in self._messages.values() if each.start_time is not None]
                if self._is_closing and not start_times and (not retry or self._next_retry_time == math.inf):
                    return
                is_idle = all(now - start_time > _SLOW_ATTEMPT_SECONDS for start_time in start_times)
                if retry and is_idle and len(start_times) < _MAX_CONCURRENT_RETRIES and now >= self._next_retry_time:
                    self._start_attempt(retry, now)
                self._condition.wait(_POLL_SECONDS)

    def _get_due_messages(self, now: float) -> list[_Message]:
        """Return the messages to attempt, by priority. A state waits for its camera's earlier, unrejected states."""
        due_messages, blocked_cameras = [], set()
        for message in sorted(self._messages.values(), key=lambda each: each.sequence_number):
            if message.start_time is None and message.due_time <= now and message.camera not in blocked_cameras:
                due_messages.append(message)
            if message.camera is not None and (message.start_time is not None or not message.rejection_count):
                blocked_cameras.add(message.camera)
        return sorted(due_messages, key=lambda each: each.priority)

    def _start_attempt(self, message: _Message, now: float) -> None:
        message.start_time, message.is_new = now, False
        threading.Thread(target=self._attempt_delivery, args=[message], daemon=True).start()

    def _attempt_delivery(self, message: _Message) -> None:
        try:
            self._post_message(message)
        except Exception as error:  # any failure must end the attempt, or the message is never retried
            with self._condition:
                self._record_failure(message, error)
                self._condition.notify()
        else:
            with self._condition:
                self._record_success(message)
                self._condition.notify()

    def _post_message(self, message: _Message) -> None:
        """Post `message`, unless its file is gone or invalid. Raise BlockingIOError if another process is posting."""
        if content := message.unsaved_content:
            return self._send_message(self._url, json.loads(content), message.timeout)
        with suppress(FileNotFoundError), message.path.open("rb") as file:
            # File systems without locks (some NFS mounts) raise other errors; the worst case there is a duplicate.
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if isinstance(error, BlockingIOError):
                    raise
            if not os.fstat(file.fileno()).st_nlink:
                return
            if (fields := _parse_message(file.read())) is None:
                log_message(f"{message.path}: not a JSON object; dropped")
            else:
                self._send_message(self._url, fields, message.timeout)
            with suppress(OSError):  # before the lock is released
                message.path.unlink()

    def _record_success(self, message: _Message) -> None:
        self._remove_message(message)
        if message.camera is not None:  # an earlier state must not arrive after this one
            for other in list(self._messages.values()):
                if other.camera == message.camera and other.sequence_number < message.sequence_number:
                    self._remove_message(other)
        self._consecutive_failures, self._next_retry_time = 0, 0
        if self._last_error and not self._messages:
            self._last_error = ""
            log_message(f"The {self._label} has caught up")

    def _record_failure(self, message: _Message, error: Exception) -> None:
        now, status = time.monotonic(), error.status if isinstance(error, WebhookStatusError) else None
        max_delay = _MAX_INVALID_RETRY_SECONDS if status in _INVALID_MESSAGE_STATUSES else _MAX_RETRY_SECONDS
        message.due_time = math.inf if self._is_closing else now + min(2**message.failure_count, max_delay)
        message.start_time = None
        message.failure_count = min(message.failure_count + 1, 10)
        if isinstance(error, BlockingIOError):
            return
        if isinstance(error, WebhookTimeoutError):  # a slow receiver would otherwise get duplicates indefinitely
            message.timeout = min(2 * message.timeout, 4 * TIMEOUT_SECONDS)
        is_outage = status in _OUTAGE_STATUSES or type(error) is LookoutError
        message.rejection_count += not is_outage
        self._consecutive_failures += 1
        # A failing receiver gets about one retry a second, however many messages are due.
        delay = min(0.01 * self._consecutive_failures, 1)
        self._next_retry_time = math.inf if self._is_closing and is_outage else now + delay
        reason = str(error) if isinstance(error, LookoutError | OSError) else type(error).__name__
        if reason != self._last_error:
            self._last_error = reason
            log_message(f"Messages are kept and will be sent again, as {reason}")


def _parse_message(content: bytes) -> dict[str, Any] | None:
    """Return the JSON object in `content`, or None if there is none."""
    try:
        fields = json.loads(content)
    except ValueError:
        return None
    return fields if isinstance(fields, dict) else None
