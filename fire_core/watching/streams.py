"""Live cameras: a connection that always returns its newest frame, and the loop that reconnects and samples it."""

import os
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Protocol

import av

from fire_core.errors import LookoutError
from fire_core.logs import log_message
from fire_core.vision.images import MAX_PIXELS, Image, decode_image
from fire_core.vision.video import convert_upright
from fire_core.watching.health import Health
from fire_core.watching.protocols import AuthenticationError, Packet, StallError, receive_packets
from fire_core.watching.settings import Camera
from fire_core.webhook import Cancellation

_MAX_BACKLOG_BYTES = 64 * 2**20
_CLOSE_TIMEOUT_SECONDS = 2
_POLL_SECONDS = 0.25
_RETRY_SECONDS = (0.5, 1, 2, 4, 8, 15)
_MAX_TIMEOUT_FACTOR = 5
# Cameras commonly lock an account for 30 minutes after about five failed logins.
_LOGIN_RETRY_SECONDS = (300, 1800)
_REBOOT_RETRY_SECONDS = 10  # once, for credentials that worked before: a booting camera may reject any login
_ACCOUNT_RETRY_SECONDS = (60, 600)
_LOGIN_WAIT_SECONDS = 5

# Cameras queue here with compressed packets. Queued at the model instead, each would hold a decoded, ageing frame.
# A pool serves them in order, where a semaphore would starve some on an overloaded machine.
_FRAME_POOL = ThreadPoolExecutor((os.cpu_count() or 1) + 2, "frames")


@dataclass(frozen=True, eq=False)
class Frame:
    time: float  # Unix time if `is_dated`, otherwise seconds since the start of the recording
    image: Image
    is_dated: bool = True

    def format_time(self) -> str:
        """Return the local date and time, or the seconds since the start."""
        if not self.is_dated:
            return f"{self.time:.1f} s"
        return datetime.fromtimestamp(self.time).astimezone().isoformat(" ", "seconds")


class FrameSink(Protocol):
    """The consumer of one camera's frames. `watcher.py` implements it."""

    camera: Camera
    health: Health
    error: str
    is_locked_out: bool

    def measure_processing(self) -> AbstractContextManager[None]: ...

    def process_frame(self, frame: Frame, now: float, skip_repeats: bool = False) -> None: ...


class Connection:
    """A thread receives packets, and drops those before the last key frame. The rest are decoded on demand.

    However slow the machine, a frame is thus never older than the time it takes to decode one group of pictures.
    """

    def __init__(self, camera: Camera, rtsp_timeouts: tuple[float, float] | None = None) -> None:
        self.is_snapshot_source = False
        self._condition = threading.Condition()
        self._backlog: list[Packet] = []
        self._backlog_bytes = 0
        self._has_gap = False
        self._error: LookoutError | None = None
        self._cancellation = Cancellation()
        self._decoder: Any = None
        self._thread = threading.Thread(target=self._receive_packets, args=[camera, rtsp_timeouts], daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Close the socket, and wait briefly for that: many cameras accept only one or two clients."""
        self._cancellation.set()
        self._thread.join(_CLOSE_TIMEOUT_SECONDS)

    def wait_for_packets(self, timeout: float) -> bool:
        """Return whether a packet is ready within `timeout` seconds. Raise LookoutError if the connection has ended."""
        with self._condition:
            self._condition.wait_for(lambda: self._backlog or self._error, timeout)
            if self._error and not self._backlog:
                raise self._error
            return bool(self._backlog)

    def decode_newest_frame(self) -> Frame | None:
        """Consume the received packets, and return the newest frame in them, if there is one."""
        with self._condition:
            packets, has_gap = self._backlog, self._has_gap
            self._backlog, self._backlog_bytes, self._has_gap = [], 0, False
        if not packets:
            return None
        last = packets[-1]
        self.is_snapshot_source = last.is_snapshot
        image = self._decode_video(packets, has_gap) if last.codec else decode_image(last.content, "its image")
        return None if image is None else Frame(last.time, image)

    def _receive_packets(self, camera: Camera, rtsp_timeouts: tuple[float, float] | None) -> None:
        final_error = LookoutError("the stream ended")
        try:
            with closing(receive_packets(camera, self._cancellation, rtsp_timeouts)) as packets:
                for packet in packets:
                    if self._cancellation.is_set():
                        break
                    self._add_packet(packet)
        except LookoutError as error:
            final_error = error
        except Exception as error:  # the recovery from any error is to reconnect
            final_error = LookoutError(f"the stream failed ({type(error).__name__})")
        with self._condition:
            self._error = final_error
            self._condition.notify()

    def _add_packet(self, packet: Packet) -> None:
        with self._condition:
            if self._backlog and (packet.is_key or self._backlog_bytes > _MAX_BACKLOG_BYTES):
                self._backlog, self._backlog_bytes, self._has_gap = [], 0, True
            self._backlog.append(packet)
            self._backlog_bytes += len(packet.content)
            self._condition.notify()

    def _decode_video(self, packets: list[Packet], after_gap: bool) -> Image | None:
        if self._decoder is None or after_gap:  # an old decoder would first return its buffered frames
            self._decoder = av.CodecContext.create(str(packets[0].codec), "r")
            self._decoder.extradata = packets[0].codec_header
            self._decoder.thread_count = 1  # the default is a pool for each camera, as large as the CPU
            self._decoder.options = {"max_pixels": str(MAX_PIXELS)}
        newest = None
        for packet in packets:
            with suppress(av.FFmpegError):  # usual until the first key frame
                for frame in self._decoder.decode(av.Packet(packet.content)):
                    newest = newest if frame.is_corrupt else frame
        return None if newest is None else convert_upright(newest)


@dataclass
class Account:
    """Credentials on one host. The channels of a recorder share them, and must not each try a wrong password."""

    login_lock: threading.Lock = field(default_factory=threading.Lock)
    is_verified: bool = False
    rejection_count: int = 0
    retry_time: float = 0


class StreamFollower:
    """Keeps one RTSP or HTTP camera connected, and processes its newest frame once an interval."""

    def __init__(self, monitor: FrameSink, account: Account, stop: threading.Event) -> None:
        self._monitor, self._camera, self._account, self._stop = monitor, monitor.camera, account, stop
        self._failure_count = self._stall_count = self._rejection_count = 0
        self._next_frame_time = 0.0
        self._holds_login_lock = False

    def follow_stream(self) -> bool:
        """Process frames, and reconnect after each error, until `stop` is set."""
        while not self._stop.is_set():
            try:
                self._acquire_login()
                self._follow_connection()
            except LookoutError as error:
                delay = self._record_error(error)
                self._release_login()
                self._stop.wait(delay)
            finally:
                self._release_login()
        return True

    def _acquire_login(self) -> None:
        """Wait for another channel's first login. Raise LookoutError if these credentials were just rejected."""
        if not self._account.is_verified:
            self._holds_login_lock = self._account.login_lock.acquire(timeout=_LOGIN_WAIT_SECONDS)
        if not self._account.is_verified and time.monotonic() < self._account.retry_time:
            self._monitor.is_locked_out = True
            raise LookoutError("the same host rejected these credentials for another camera")

    def _release_login(self) -> None:
        if self._holds_login_lock:
            self._holds_login_lock = False
            self._account.login_lock.release()

    def _record_error(self, error: LookoutError) -> float:
        """Log `error` if it is new, and return the seconds to wait before reconnecting."""
        delay = _get_delay(_RETRY_SECONDS, self._failure_count)
        self._failure_count += 1
        self._stall_count += isinstance(error, StallError)
        previous_error, self._monitor.error = self._monitor.error, str(error)
        if isinstance(error, AuthenticationError):
            delays = (_REBOOT_RETRY_SECONDS,) * bool(self._monitor.health.frame_count) + _LOGIN_RETRY_SECONDS
            delay = _get_delay(delays, self._rejection_count)
            self._rejection_count += 1
            self._account.retry_time = time.monotonic() + _get_delay(
                _ACCOUNT_RETRY_SECONDS, self._account.rejection_count
            )
            self._account.rejection_count += 1
            self._monitor.is_locked_out = delay > _REBOOT_RETRY_SECONDS
            log_message(f"{self._camera.name}: {error}; trying again in {delay:g} s, so as not to lock the account")
        elif str(error) != previous_error:
            log_message(f"{self._camera.name}: {error}; trying again")
        return delay

    def _follow_connection(self) -> None:
        """Process frames until `stop` is set. Raise LookoutError when the connection ends or stalls."""
        health, is_connected = self._monitor.health, False
        # A slow stream may need longer for its first frame, so each consecutive stall extends that timeout.
        open_timeout = health.measured_stall_timeout * min(1 + self._stall_count, _MAX_TIMEOUT_FACTOR)
        with closing(Connection(self._camera, (open_timeout, health.measured_stall_timeout))) as connection:
            idle_start_time = time.monotonic()
            while not self._stop.wait(self._next_frame_time - time.monotonic()):
                if connection.wait_for_packets(_POLL_SECONDS) and self._process_newest_frame(connection, is_connected):
                    idle_start_time, is_connected = time.monotonic(), True
                    continue
                idle_seconds = time.monotonic() - idle_start_time
                if idle_seconds > (health.stall_timeout if is_connected else open_timeout):
                    raise StallError(f"no frame for {idle_seconds:.0f} s")

    def _process_newest_frame(self, connection: Connection, is_connected: bool) -> bool:
        """Return whether the received packets contained a frame."""
        start_time = time.monotonic()
        with self._monitor.measure_processing():
            return _FRAME_POOL.submit(self._decode_and_process, connection, is_connected, start_time).result()

    def _decode_and_process(self, connection: Connection, is_connected: bool, start_time: float) -> bool:
        if self._stop.is_set() or (frame := connection.decode_newest_frame()) is None:
            return False
        if not is_connected:
            self._account.is_verified = True
            self._release_login()
            self._failure_count = self._stall_count = self._rejection_count = 0
            log_message(f"{self._camera.name}: connected, {frame.image.shape[1]} x {frame.image.shape[0]}")
        if not connection.is_snapshot_source:  # snapshots are already requested once an interval
            self._next_frame_time = start_time + self._camera.interval
        self._monitor.process_frame(frame, time.monotonic(), skip_repeats=connection.is_snapshot_source)
        return True


def _get_delay(delays: Sequence[float], attempt_index: int) -> float:
    return delays[min(attempt_index, len(delays) - 1)]
