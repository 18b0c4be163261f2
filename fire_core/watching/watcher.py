"""Watching several cameras at once, with one thread for each source and the calling thread for their states.

A frame comes from `streams`, `uploads` or `recordings`. FrameObserver runs the model on it, and `tracker` decides
whether the result is an alert.
"""

import itertools
import os
import threading
import time
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol
from urllib.parse import urlsplit

from fire_core.drift import DriftMonitor
from fire_core.errors import LookoutError
from fire_core.events.writer import EventWriter
from fire_core.inference.verifier import VerifierCache
from fire_core.logs import escape_text, log_message
from fire_core.vision.detections import CLASS_NAMES, Detections
from fire_core.vision.images import get_size_wh, read_image
from fire_core.vision.views import View, ViewRecognizer, ViewSignature
from fire_core.watching.alerts import Alert
from fire_core.watching.event_recorder import EventRecorder
from fire_core.watching.health import Health, State, StateStore
from fire_core.watching.model import ModelReloader, WatchModel, get_alert_thresholds, override_thresholds
from fire_core.watching.recorder import CameraRecorder, FootageArchive
from fire_core.watching.recordings import read_recording
from fire_core.watching.repeats import RepeatDetector
from fire_core.watching.settings import Camera, build_zone_filters
from fire_core.watching.streams import Account, Frame, StreamFollower
from fire_core.watching.tracker import CameraTracker, Observation
from fire_core.watching.uploads import MAX_INITIAL_AGE_SECONDS, UploadDirectory
from fire_core.watching.view_history import HistoryStore, ViewHistory

_POLL_SECONDS = 0.25


class Listener(Protocol):
    """Called from several threads."""

    def report_alert(self, alert: Alert) -> None: ...

    def report_state(self, camera: str, state: State, reason: str) -> None: ...


@dataclass(frozen=True)
class WatchStorage:
    """Where the watcher keeps data about cameras. Each part is optional; recordings use `drift` and `events`."""

    states: StateStore | None = None
    history_directory: Path | None = None
    footage: FootageArchive | None = None
    drift: DriftMonitor | None = None
    events: EventWriter | None = None
    open_event_directory: Path | None = None


def watch_cameras(
    cameras: Sequence[Camera],
    reloader: ModelReloader,
    listener: Listener,
    stop: threading.Event,
    storage: WatchStorage | None = None,
) -> bool:
    """Run until `stop` is set, or all cameras are recordings and have ended. Return whether every one was read."""
    storage = storage or WatchStorage()
    live_monitors: list[CameraMonitor] = []
    accounts: dict[tuple[str | None, ...], Account] = defaultdict(Account)

    def create_monitor(camera: Camera, frame_intervals: Sequence[float] = ()) -> CameraMonitor:
        monitor = CameraMonitor(camera, reloader, listener, storage, frame_intervals)
        live_monitors.append(monitor)
        exit_stack.callback(monitor.close)
        return monitor

    with (
        ExitStack() as exit_stack,
        ThreadPoolExecutor(len(cameras)) as live_pool,
        ThreadPoolExecutor(os.cpu_count()) as recording_pool,
    ):
        try:
            jobs = []
            for camera in cameras:
                if camera.follow_directory:
                    jobs.append(live_pool.submit(_follow_directory, camera, create_monitor, stop))
                elif camera.is_live:
                    url = urlsplit(camera.source.get_secret_value())
                    account = accounts[url.hostname, url.username, url.password] if url.username else Account()
                    jobs.append(live_pool.submit(StreamFollower(create_monitor(camera), account, stop).follow_stream))
                else:
                    recording_storage = WatchStorage(drift=storage.drift, events=storage.events)
                    monitor = CameraMonitor(camera, reloader, listener, recording_storage)
                    jobs.append(recording_pool.submit(_replay_recording, monitor, stop))
            while True:
                finished, running = wait(jobs, _POLL_SECONDS, FIRST_EXCEPTION)
                # An exception in one thread ends the command, so that no camera is silently unwatched.
                results = [job.result() for job in finished]
                if not running:
                    return all(results)
                # A camera's own thread cannot report that its inference is taking too long.
                for monitor in live_monitors:
                    if not stop.is_set():
                        monitor.report_state()
        finally:
            stop.set()


@dataclass
class _ViewState:
    view_id: int
    repeats: RepeatDetector
    history: ViewHistory
    verifier_cache: VerifierCache = field(default_factory=VerifierCache)


class FrameObserver:
    """Assigns each frame of one camera to a view, runs the model's components on it, and applies the ignore zones."""

    def __init__(self, camera: Camera, history_store: HistoryStore | None = None) -> None:
        self._camera, self._history_store = camera, history_store
        self._recognizer = ViewRecognizer({name: read_image(view.image) for name, view in camera.views.items()})
        self._zone_filters = build_zone_filters(camera)
        self._states: dict[View, _ViewState] = {}
        self._frame_ids = itertools.count()
        self._is_touring = False

    def observe_frame(self, frame: Frame, model: WatchModel, detector_floor: float) -> Observation:
        """Return the view of `frame` and its boxes. The detector's have a score of at least `detector_floor`."""
        frame_id, size_wh = next(self._frame_ids), get_size_wh(frame.image)
        view, transition = self._recognizer.assign_view(frame.image)
        state = self._get_state(view, frame_id)
        if transition == "return":
            self._report_tour()
        is_stationary = state.history.check_stationary(frame.time, view.signature) and transition != "motion"

        detections = changes = Detections.from_arrays()
        if model.detector:
            detections = model.detector(frame.image, detector_floor, cache=state.verifier_cache)
        if model.change_detector and is_stationary:
            changes = model.change_detector.detect(state.history.frames, frame.time, frame.image) or changes
            if self._history_store:
                self._history_store.save_if_due(state.history, frame.time)
        for zones in (self._zone_filters[name] for name in {None, view.name}):
            detections, changes = (zones.filter_detections(boxes, size_wh) for boxes in (detections, changes))
        image_id = state.repeats.identify_image(frame_id, frame.image, detections.xyxy)
        return Observation(
            frame.time, size_wh, detections, image_id, state.view_id, view.name, transition, is_stationary, changes
        )

    @property
    def view_signature(self) -> ViewSignature:
        """The signature of the latest frame's view."""
        return self._recognizer.views[-1].signature

    def save_histories(self) -> None:
        """Store every view's history, for the next process."""
        if self._history_store:
            for state in self._states.values():
                self._history_store.save_history(state.history)

    def _get_state(self, view: View, frame_id: int) -> _ViewState:
        if view not in self._states:
            self._states = {stored: self._states[stored] for stored in self._recognizer.views[:-1]}
            history = self._history_store.pop_history(view.signature) if self._history_store else None
            repeats = RepeatDetector(self._camera.window)
            self._states[view] = _ViewState(frame_id, repeats, history or ViewHistory(view.signature))
        return self._states[view]

    def _report_tour(self) -> None:
        if not self._is_touring:
            self._is_touring = True
            hint = "; `ignore` applies to all of them, so put a zone for one view under `views`"
            log_message(f"{self._camera.name}: alternates between several views{hint if self._camera.ignore else ''}")


class CameraMonitor:
    """Passes one camera's frames to the alert rule and to its Health, and notifies the listener."""

    def __init__(
        self,
        camera: Camera,
        reloader: ModelReloader,
        listener: Listener,
        storage: WatchStorage,
        frame_intervals: Sequence[float] = (),
    ) -> None:
        self.camera, self._reloader, self._listener, self._state_store = camera, reloader, listener, storage.states
        history_store = HistoryStore(storage.history_directory, camera.name) if storage.history_directory else None
        self._observer, self._tracker = FrameObserver(camera, history_store), CameraTracker(camera)
        self._recorder = CameraRecorder(storage.footage, camera.name) if storage.footage else None
        self._drift_monitor, self._event_writer = storage.drift, storage.events
        self._events: EventRecorder | None = None
        if storage.events:
            self._events = EventRecorder(camera, self._tracker, storage.events, storage.open_event_directory)
        self._state: State = storage.states.load_state(camera.name) if storage.states else "ok"
        self._is_reported = self._state == "ok"  # a fault that persists is reported again after a restart
        self._checksums: deque[int] = deque(maxlen=256)
        self._lock = threading.Lock()
        self.health = Health(camera, time.monotonic(), self._state, frame_intervals)
        self.error = ""  # why there are no frames, until one arrives
        self.is_locked_out = False
        if self._events and camera.is_live:
            self._events.report_state(self._state, "")

    @contextmanager
    def measure_processing(self, has_dropped_frames: bool = False) -> Iterator[None]:
        """Count the block's duration, for decoding and inference, toward the `behind` state."""
        with self._lock:
            frame_count = self.health.frame_count
            self.health.start_processing(time.monotonic())
        try:
            yield
        finally:
            with self._lock:
                if self.health.frame_count == frame_count:
                    self.health.cancel_processing()
                else:
                    self.health.finish_processing(time.monotonic(), has_dropped_frames)

    def process_frame(self, frame: Frame, now: float, skip_repeats: bool = False, is_backlog: bool = False) -> None:
        """Update the camera's state, and report an alert for each event that `frame` starts."""
        with self._lock:
            self.error, self.is_locked_out = "", False
            self.health.record_frame(frame.image, now, is_backlog)
        self.report_state(now)
        if skip_repeats:
            if (checksum := zlib.crc32(frame.image.tobytes())) in self._checksums:
                return
            self._checksums.append(checksum)
        model = self._reloader.get_model()
        thresholds = override_thresholds(get_alert_thresholds(model.info), self.camera)
        detector_floor = min(thresholds.get(name, 1) for name in CLASS_NAMES)
        observation = self._observer.observe_frame(frame, model, detector_floor).apply_thresholds(thresholds)
        has_muted_box = self._apply_alert_rule(frame, observation, model)
        if self._drift_monitor:
            scores = observation.detections.scores
            self._drift_monitor.record_frame(
                self.camera.name,
                frame.time,
                frame.image,
                float(scores.max(initial=0)),
                bool(len(scores)),
                model.info.name,
            )
        if self._recorder:
            view_id, is_usable = observation.view_id, observation.is_stationary and self._state != "frozen"
            # A muted box may be a chimney's smoke, which is no negative.
            self._recorder.record_frame(
                frame, view_id, is_usable, has_muted_box or self._tracker.has_open_event(view_id)
            )

    def _apply_alert_rule(self, frame: Frame, observation: Observation, model: WatchModel) -> bool:
        """Report and store the events of `observation`, and return whether a mute has discarded any of its boxes."""
        unmuted = observation
        if self._events and self._event_writer:
            self._event_writer.model_name = model.info.name
            self._events.select_view(frame, observation, self._observer.view_signature)
            unmuted = self._events.apply_mutes(observation)
        alerts = [
            Alert(self.camera.name, frame, event, model.info.name, model.info.demo, observation.view_name)
            for event in self._tracker.process_observation(unmuted)
        ]
        if self._events is None:
            self._report_alerts(alerts)
            return False
        if alerts := [self._events.start_event(alert, observation.view_id) for alert in alerts]:
            self._events.save_state(lambda: self._report_alerts(alerts))
        self._events.record_frame(frame, unmuted)
        return len(unmuted.detections) + len(unmuted.changes) < len(observation.detections) + len(observation.changes)

    def _report_alerts(self, alerts: Sequence[Alert]) -> None:
        for alert in alerts:
            self._listener.report_alert(alert)

    def close(self) -> None:
        """Store the open events, the views' histories and the recorded frames. The camera's thread must have ended."""
        if self._events:
            self._events.close()
        self._observer.save_histories()
        if self._recorder:
            self._recorder.close()

    def report_state(self, now: float | None = None) -> None:
        """Notify the listener if the state has changed. `now` defaults to the monotonic clock."""
        with self._lock:
            state = "dead" if self.is_locked_out else self.health.get_state(time.monotonic() if now is None else now)
            if state is None or (state == self._state and self._is_reported):
                return
            reasons = {
                "dead": self.error or f"no frame for {self.health.stall_timeout:.0f} s",
                "behind": f"this machine cannot process a frame every {self.camera.interval:g} s, so alerts are late;"
                " raise `interval`, or watch fewer cameras or without --tiled",
                "dark": f"the image has been almost black for {self.camera.frozen_after:g} s",
                "frozen": f"the image has not changed for {self.camera.frozen_after:g} s",
                "ok": f"no longer {self._state}",
            }
            self._state, self._is_reported = state, True
            self.health.reset_baseline(state)
            self._listener.report_state(self.camera.name, state, reasons[state])
            if self._events:
                self._events.report_state(state, reasons[state])
            if self._state_store:
                self._state_store.save_state(self.camera.name, state)


def _replay_recording(monitor: CameraMonitor, stop: threading.Event) -> bool:
    """Process a video or a directory on its own clock, and return whether it could be read."""
    camera, frame_count = monitor.camera, 0
    try:
        for frame in read_recording(Path(camera.source.get_secret_value()), camera.interval):
            if stop.is_set():
                return True
            monitor.process_frame(frame, frame.time)
            frame_count += 1
    except LookoutError as error:
        log_message(f"error: {error}")
        return False
    finally:
        monitor.close()
    warning = f", fewer than the {camera.agree} that an alert needs" if frame_count < camera.agree else ""
    log_message(f"{camera.name}: ended after {frame_count:,} sampled frame{'s' * (frame_count != 1)}{warning}")
    return True


def _follow_directory(
    camera: Camera, create_monitor: Callable[[Camera, Sequence[float]], CameraMonitor], stop: threading.Event
) -> bool:
    """Process a directory's uploads until `stop` is set. Each camera key gets its own monitor."""
    directory = UploadDirectory(camera)
    archive = f"; files older than {MAX_INITIAL_AGE_SECONDS} s are skipped: {directory.archived_count:,}"
    log_message(
        f"{camera.name}: following {camera.source.get_secret_value()}{archive if directory.archived_count else ''}"
    )

    def add_monitor(key: str) -> CameraMonitor:
        has_own_name = key and (monitors or len(directory.frame_intervals) > 1)
        name = f"{camera.name}/{escape_text(key)}" if has_own_name else camera.name
        return create_monitor(camera.model_copy(update={"name": name}), directory.frame_intervals.get(key, ()))

    monitors: dict[str, CameraMonitor] = {}
    for key in sorted(directory.frame_intervals):
        monitors[key] = add_monitor(key)
    unassigned_monitor = None if monitors else add_monitor("")  # reports an empty directory as dead
    last_scan_times: dict[str, float] = {}
    while not stop.wait(0 if any(directory.queues.values()) else _POLL_SECONDS / 5):
        directory.scan_if_due()
        for monitor in [unassigned_monitor] if unassigned_monitor else monitors.values():
            monitor.error = directory.error
        for key in [key for key, queue in directory.queues.items() if queue]:
            if key not in monitors:
                monitors[key], unassigned_monitor = unassigned_monitor or add_monitor(key), None
            has_dropped_frames = directory.drop_stale_uploads(key)
            upload = directory.queues[key].popleft()
            for frame in directory.read_upload(upload):
                if stop.is_set():
                    break
                is_backlog, last_scan_times[key] = last_scan_times.get(key) == upload.scan_time, upload.scan_time
                with monitors[key].measure_processing(has_dropped_frames):
                    monitors[key].process_frame(frame, time.monotonic(), skip_repeats=True, is_backlog=is_backlog)
    return True
