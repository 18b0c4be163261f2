"""The outputs of `lookout watch`: webhook, notifications, snapshot files, stdout and stderr.

None can block or fail another.
"""

import base64
import errno
import json
import os
import re
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from fire_core.logs import escape_text, log_message
from fire_core.storage import open_atomic
from fire_core.watching.alerts import Alert
from fire_core.watching.health import State
from fire_core.watching.notifier import Notifier
from fire_core.watching.outbox import Outbox
from pipelines.output import print_error

_MAX_QUEUED_WRITES = 10_000
_FLUSH_TIMEOUT_SECONDS = 3
_RETRY_SECONDS = 0.5
_TRANSIENT_ERRORS = frozenset({errno.ENOSPC, errno.EDQUOT, errno.EFBIG})


class BackgroundWriter:
    """Writes to an unbuffered file from a thread. Data stays queued while the file is blocked or its disk is full."""

    def __init__(self, file: BinaryIO | None) -> None:
        self._file = file
        self._queue: deque[bytes] = deque(maxlen=_MAX_QUEUED_WRITES)
        self._condition = threading.Condition()
        self._current: bytes | None = None
        self._is_closed = False
        self.is_stalled = False  # by a full disk
        self.has_lost_data = False
        threading.Thread(target=self._write_queue, daemon=True).start()

    def write(self, content: bytes) -> None:
        with self._condition:
            self._queue.append(content)
            self._condition.notify_all()

    def flush(self, timeout: float) -> bool:
        """Wait up to `timeout` seconds, and return whether the queue is empty."""
        with self._condition:
            return self._condition.wait_for(lambda: not self._queue and self._current is None, timeout)

    def close(self) -> None:
        self.flush(_FLUSH_TIMEOUT_SECONDS)
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()

    def handle_failure(self, content: bytes) -> None:
        """Called with `content` that cannot be written. The default discards it."""

    def _write_queue(self) -> None:
        while True:
            with self._condition:
                self._current = None
                self._condition.notify_all()
                self._condition.wait_for(lambda: self._queue or self._is_closed)
                if self._is_closed:
                    return
                self._current = content = self._queue.popleft()
            self._write_fully(content)

    def _write_fully(self, content: bytes) -> None:
        remaining, is_reported = content, False
        while remaining and not self._is_closed:
            try:
                if self._file is None:
                    raise BrokenPipeError
                byte_count = self._file.write(remaining) or 0  # None if a non-blocking pipe is full
                self.is_stalled = False
            except OSError as error:
                if not is_reported:
                    self.handle_failure(content)
                if error.errno not in _TRANSIENT_ERRORS:
                    self.has_lost_data = True
                    return
                byte_count, is_reported, self.is_stalled = 0, True, True
            remaining = remaining[byte_count:]
            if not byte_count:
                time.sleep(_RETRY_SECONDS)


class _StdoutWriter(BackgroundWriter):
    """Writes alerts to stdout, and to stderr when that fails."""

    def __init__(self) -> None:
        # Bypass Python's buffer: a thread that is blocked while holding its lock aborts the interpreter at exit.
        super().__init__(getattr(sys.stdout.buffer, "raw", sys.stdout.buffer) if sys.stdout else None)

    def write(self, content: bytes) -> None:
        if self.is_stalled:
            self.handle_failure(content)
        super().write(content)

    def handle_failure(self, content: bytes) -> None:
        log_message(f"Cannot write to stdout: {content.decode().rstrip()}")


@contextmanager
def make_stderr_nonblocking() -> Iterator[None]:
    """Route file descriptor 2 through a BackgroundWriter. This also covers C libraries, such as libjpeg's warnings."""
    # Occupy closed standard descriptors, or a socket could be assigned one and receive log text.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
    original = os.dup(2)
    read_end, write_end = os.pipe()
    writer = BackgroundWriter(os.fdopen(os.dup(original), "wb", buffering=0))

    def drain_pipe() -> None:
        while content := os.read(read_end, 4096):
            writer.write(content)
        os.close(read_end)

    reader = threading.Thread(target=drain_pipe, daemon=True)
    reader.start()
    os.dup2(write_end, 2)
    os.close(write_end)
    try:
        with closing(writer):
            try:
                yield
            finally:
                with suppress(OSError, AttributeError):  # sys.stderr is None if the descriptor was closed at startup
                    sys.stderr.flush()
                os.dup2(original, 2)
                reader.join(_FLUSH_TIMEOUT_SECONDS)
    finally:
        os.close(original)


class WatchOutput:
    """The watcher's Listener. Its methods do not block on stdout or the webhook."""

    def __init__(
        self, outbox: Outbox | None, notifier: Notifier | None, snapshot_directory: Path | None, as_json: bool
    ) -> None:
        self._outbox, self._snapshot_directory, self._as_json = outbox, snapshot_directory, as_json
        self._notifier, self._stdout = notifier, _StdoutWriter()

    def report_alert(self, alert: Alert) -> None:
        """Send `alert` to the webhook, the notifier, the snapshot directory and stdout."""
        fields = alert.to_json()
        snapshot = alert.encode_snapshot() if self._outbox or self._notifier or self._snapshot_directory else b""
        if self._outbox:
            encoded = base64.b64encode(snapshot).decode()
            self._outbox.put_message({"type": "alert", "text": alert.format_text(), **fields, "snapshot": encoded})
        if self._notifier:
            self._notifier.report_alert(alert, snapshot)
        if self._snapshot_directory:
            try:
                fields["file"] = str(_save_snapshot(self._snapshot_directory, fields, snapshot))
            except OSError as error:
                print_error(error)
        self._stdout.write(f"{json.dumps(fields) if self._as_json else escape_text(alert.format_text())}\n".encode())

    def report_state(self, camera: str, state: State, reason: str) -> None:
        """Send a camera's new `state` to the webhook, the notifier and stderr."""
        text = f"{camera} {'has recovered' if state == 'ok' else f'is {state}'}: {reason}"
        if self._outbox:
            now = round(time.time(), 3)
            self._outbox.put_message({"type": "camera", "text": text, "camera": camera, "time": now, "state": state})
        if self._notifier:
            self._notifier.report_state(camera, state, text)
        log_message(text)

    def wait_for_stdout(self, stop: threading.Event) -> bool:
        """Wait for a slow reader, such as a pager, or until `stop` is set. Return False if stdout rejected an alert."""
        while not self._stdout.flush(_RETRY_SECONDS) and not self._stdout.is_stalled and not stop.is_set():
            pass
        return not (self._stdout.is_stalled or self._stdout.has_lost_data)

    def close(self) -> None:
        self._stdout.close()


def _save_snapshot(directory: Path, fields: dict[str, Any], snapshot: bytes) -> Path:
    """Write `snapshot` under a name made of the alert's camera, time and position, and return its path."""
    left, top = map(round, fields["box"][:2])
    camera = re.sub(r"[^\w-]+", "-", fields["camera"]).encode()[-100:].decode(errors="ignore")
    path = directory / f"{camera}_{fields['time']:.0f}_{left}-{top}.jpg"
    with open_atomic(path) as file:
        file.write(snapshot)
    return path
