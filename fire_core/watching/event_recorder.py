"""Turns one camera's frames and alerts into stored events, applies its mutes, and keeps open events over a restart."""

import json
import math
import os
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import cv2
import numpy as np

from fire_core.events.location import compute_bearing
from fire_core.events.schema import CameraStatus, EventFrame, StoredEvent, ViewImage
from fire_core.events.writer import EventWriter
from fire_core.fingerprint import compute_digest
from fire_core.logs import log_message
from fire_core.storage import open_atomic
from fire_core.vision.detections import Detections
from fire_core.vision.history import LAGS, MAX_AGE
from fire_core.vision.images import Image, encode_image, get_size_wh
from fire_core.vision.views import MAX_VIEW_COUNT, MIN_SIMILARITY, ViewSignature
from fire_core.watching.alerts import Alert
from fire_core.watching.settings import Camera, convert_to_polygon, filter_by_zones
from fire_core.watching.streams import Frame
from fire_core.watching.tracker import MAX_OUTAGE_SECONDS, CameraTracker, Observation

_JPEG_QUALITY = 92
# Frames are this far apart around the alert, and a minute apart before. The history reaches back as far as the change
# model looks, so that a verdict trains on what the model saw.
_DENSE_SECONDS, _SPARSE_SECONDS, _DENSE_PERIOD_SECONDS = 10, 55, 120
_AGE_TO_INTERVAL = 20  # during an event, the frame interval is its age divided by this, so a chimney fills no disk
_SAVE_SECONDS = 60
_TOUR_SECONDS = 600  # a camera that has shown another view within this time does not point at its `azimuth`


@dataclass(eq=False)
class _View:
    key: str
    signature: ViewSignature
    last_time: float
    history: list[EventFrame] = field(default_factory=list)
    size_wh: tuple[int, int] = (0, 0)
    matched_mute_ids: set[int] = field(default_factory=set)
    saved_state: dict[str, Any] | None = None  # from an earlier process, until the view is seen again


@dataclass(eq=False)
class _OpenEvent:
    event: StoredEvent
    view_id: int
    last_frame_time: float = -math.inf
    last_box_time: float = -math.inf  # of a stored frame
    saved_time: float = -math.inf
    latest: tuple[Frame, Detections] | None = None  # the detection at the event's `end`, if it is not stored


class EventRecorder:
    """Called from the camera's thread: `select_view`, `apply_mutes`, `start_event`, then `record_frame`."""

    def __init__(
        self, camera: Camera, tracker: CameraTracker, writer: EventWriter, state_directory: Path | None
    ) -> None:
        self._camera, self._tracker, self._writer = camera, tracker, writer
        self._file = state_directory and state_directory / f"{compute_digest(os.fsencode(camera.name))}.npz"
        self._views: dict[int, _View] = {}  # least recently seen first
        self._events: dict[str, _OpenEvent] = {}  # by the tracker's key
        self._state, self._reason = "ok", ""
        self._first_time: float | None = None
        self._last_time: float | None = None
        self._saved_time, self._has_logged_error = -math.inf, False
        self._time_offset = time.time()  # dates the frames of a video
        with suppress(OSError, ValueError):
            self._time_offset = Path(camera.source.get_secret_value()).stat().st_mtime
        self._saved_views = self._load_views()

    def select_view(self, frame: Frame, observation: Observation, signature: ViewSignature) -> None:
        """Make the view of `observation` current. If an earlier process saw it, its open events resume."""
        self._last_time = now = self._get_time(frame)
        self._first_time = self._first_time or now
        view = self._views.pop(observation.view_id, None) or self._pop_saved_view(signature)
        view = self._views[observation.view_id] = view or self._create_view(observation.view_id, signature, now)
        if (state := view.saved_state) and (downtime := max(0, now - view.last_time)) < MAX_OUTAGE_SECONDS:
            self._tracker.restore_view(observation.view_id, state["regions"], downtime)
            for key, fields in state["events"].items():
                self._events.setdefault(key, _OpenEvent(StoredEvent(**fields), observation.view_id))
        view.signature, view.last_time, view.saved_state = signature, now, None
        if len(self._views) > MAX_VIEW_COUNT:
            del self._views[next(iter(self._views))]

    def apply_mutes(self, observation: Observation) -> Observation:
        """Return `observation` without the boxes that are more than half inside its view's mutes."""
        view, zones = self._views[observation.view_id], []
        if not (len(observation.detections) or len(observation.changes) or view.signature.is_textured):
            return observation
        for active in self._writer.get_mutes(self._camera.name):
            mute, signature = active.mute, active.signature
            # Once the image has matched, the mute holds through the night, when it would not.
            is_matched = mute.view_key == view.key or mute.id in view.matched_mute_ids
            if is_matched or (signature and _compare_views(view.signature, signature) >= MIN_SIMILARITY):
                view.matched_mute_ids.add(mute.id)
                zones.append(convert_to_polygon(mute.box))
        detections, changes = (
            filter_by_zones(boxes, tuple(zones), observation.size_wh)
            for boxes in (observation.detections, observation.changes)
        )
        return replace(observation, detections=detections, changes=changes)

    def start_event(self, alert: Alert, view_id: int) -> Alert:
        """Queue the event of `alert` for the store, and return the alert with the event's id, bearing and position."""
        view, fields, now = self._views[view_id], alert.to_json(), self._get_time(alert.frame)
        latitude, longitude = self._camera.position or (None, None)
        event = StoredEvent(
            **{
                key: fields[key] for key in ("camera", "label", "score", "box", "width", "height", "model", "component")
            },
            id="e" + self._derive_key(now, fields),  # the letter keeps a spreadsheet from reading 12e345 as a number
            view=alert.view,
            view_key=view.key,
            start=now,
            end=now,
            is_ongoing=True,
            is_demo=alert.is_demo,
            camera_latitude=latitude,
            camera_longitude=longitude,
            bearing=self._compute_bearing(alert),
        )
        history = view.history if view.size_wh == get_size_wh(alert.frame.image) else []
        earlier_frames = [frame for frame in history if 0 < now - frame.time < MAX_AGE]
        self._events[alert.event.key] = open_event = _OpenEvent(event, view_id)
        self._save_frame(open_event, alert.frame, alert.event.detection, earlier_frames)
        return replace(alert, event_id=event.id, bearing=event.bearing, position=self._writer.locate_event(event))

    def record_frame(self, frame: Frame, observation: Observation) -> None:
        """Add `frame` to its view's history and open events, and end those that the tracker has closed."""
        now, boxes_by_key = self._get_time(frame), self._tracker.assign_boxes(observation)
        for key, open_event in list(self._events.items()):
            view = self._views.get(open_event.view_id)
            if key in boxes_by_key and (open_event.view_id == observation.view_id or len(boxes_by_key[key])):
                open_event.view_id = observation.view_id  # a moving camera carries its events along
                self._continue_event(open_event, frame, boxes_by_key[key])
            elif open_event.view_id == observation.view_id or not view or now - view.last_time > MAX_OUTAGE_SECONDS:
                self._end_event(self._events.pop(key))
                self._saved_time = -math.inf
        self._extend_history(self._views[observation.view_id], frame, observation.view_name)
        if abs(now - self._saved_time) >= _SAVE_SECONDS:
            self._saved_time = now
            self.save_state()

    def save_state(self, report_alerts: Callable[[], None] = lambda: None) -> None:
        """Save the views and their open events for the next process, and call `report_alerts` in any case.

        Only a rename follows that call, so a kill cannot lose an alert, and is very unlikely to repeat one.
        """
        if not (self._file and self._views):
            return report_alerts()
        staged_file = self._file.with_suffix(".staged")
        try:
            with open_atomic(staged_file) as file:
                np.savez(file, **self._describe_views())
        except OSError as error:
            if not self._has_logged_error:
                log_message(f"{self._camera.name}: cannot save the open events in {self._file}: {error.strerror}")
            self._has_logged_error = True
            return report_alerts()
        report_alerts()
        with suppress(OSError):
            staged_file.replace(self._file)

    def report_state(self, state: str, reason: str) -> None:
        """Store the camera's state. Any thread may call this."""
        self._state, self._reason = state, reason
        self._put_status()

    def close(self) -> None:
        """End the open events in the store, and keep them for the next process."""
        for open_event in self._events.values():
            self._end_event(open_event)
        self.save_state()
        self._put_status()

    def _get_time(self, frame: Frame) -> float:
        return round(frame.time + (0 if frame.is_dated else self._time_offset), 3)

    def _derive_key(self, *parts: object) -> str:
        """Return 12 hex digits that are random for a live camera, and the same at each replay of a recording."""
        source = uuid.uuid4().hex if self._camera.is_live else os.path.realpath(self._camera.source.get_secret_value())
        return compute_digest(source, json.dumps(parts))[:12]

    def _compute_bearing(self, alert: Alert) -> float | None:
        settings = self._camera.views.get(alert.view) if alert.view is not None else None
        azimuth = settings.azimuth if settings else None
        if azimuth is None and _is_fixed(list(self._views.values())):
            azimuth = self._camera.azimuth
        field_of_view = (settings and settings.field_of_view) or self._camera.field_of_view
        if azimuth is None or field_of_view is None:
            return None
        x_fraction = float(alert.event.detection.xyxy[0, ::2].mean()) / alert.frame.image.shape[1]
        return compute_bearing(x_fraction, azimuth, field_of_view)

    def _continue_event(self, open_event: _OpenEvent, frame: Frame, detections: Detections) -> None:
        event, now = open_event.event, self._get_time(frame)
        interval = max(_DENSE_SECONDS, (now - event.start) / _AGE_TO_INTERVAL)
        event.is_ongoing = True
        if len(detections) and now > event.end:
            event.end, open_event.latest = now, (frame, detections)
        is_box_due = len(detections) and now - open_event.last_box_time >= interval
        if is_box_due or now - open_event.last_frame_time >= max(_SPARSE_SECONDS, interval):
            self._save_frame(open_event, frame, detections)
        elif now - open_event.saved_time >= _SAVE_SECONDS:
            open_event.saved_time = now
            self._writer.put_event(event)

    def _end_event(self, open_event: _OpenEvent) -> None:
        open_event.event.is_ongoing = False
        if open_event.latest:
            self._save_frame(open_event, *open_event.latest)
        else:
            self._writer.put_event(open_event.event)

    def _save_frame(
        self, open_event: _OpenEvent, frame: Frame, detections: Detections, earlier_frames: Sequence[EventFrame] = ()
    ) -> None:
        event, now, image = open_event.event, self._get_time(frame), frame.image
        if (size_wh := (event.width, event.height)) != get_size_wh(image):
            detections = detections.rescale_boxes(get_size_wh(image), size_wh)
            image = np.asarray(cv2.resize(image, size_wh, interpolation=cv2.INTER_AREA))
        stored_frame = EventFrame(time=now, detections=detections.to_json(), jpeg=_encode_frame(image))
        self._writer.put_event(event, [*earlier_frames, stored_frame])
        open_event.last_frame_time = open_event.saved_time = now
        if len(detections):
            open_event.last_box_time, open_event.latest = now, None

    def _extend_history(self, view: _View, frame: Frame, view_name: str | None) -> None:
        now, size_wh = self._get_time(frame), get_size_wh(frame.image)
        if size_wh != view.size_wh or (view.history and now < view.history[-1].time):
            view.history, view.size_wh = [], size_wh
        if view.history and now - view.history[-1].time < _DENSE_SECONDS:
            return
        jpeg, kept = _encode_frame(frame.image), list[EventFrame]()
        for earlier in (*view.history, EventFrame(time=now, detections=[], jpeg=jpeg)):
            if now - earlier.time >= max(LAGS):
                kept = [earlier]
            elif (
                not kept
                or now - earlier.time < _DENSE_PERIOD_SECONDS
                or earlier.time - kept[-1].time >= _SPARSE_SECONDS
            ):
                kept.append(earlier)
        view.history = kept
        self._put_status(ViewImage(camera=self._camera.name, view_key=view.key, view=view_name, time=now, jpeg=jpeg))

    def _put_status(self, image: ViewImage | None = None) -> None:
        times = {"first_frame_time": self._first_time, "last_frame_time": self._last_time}
        status = CameraStatus(name=self._camera.name, state=self._state, reason=self._reason, **times)
        self._writer.put_camera(status, image, self._camera.is_live)

    def _pop_saved_view(self, signature: ViewSignature) -> _View | None:
        """Return the view of an earlier process that `signature` shows, if there is one."""
        if not self._saved_views:
            return None
        match = max(self._saved_views, key=lambda view: _compare_views(signature, view.signature))
        if _compare_views(signature, match.signature) < MIN_SIMILARITY:
            match = self._saved_views[-1]
            # Fog and darkness are no evidence that a fixed camera has turned.
            if (
                self._views
                or not _is_fixed(self._saved_views)
                or (signature.is_textured and match.signature.is_textured)
            ):
                return None
        self._saved_views.remove(match)
        return match

    def _create_view(self, view_id: int, signature: ViewSignature, now: float) -> _View:
        return _View(self._derive_key(self._first_time, view_id), signature, now)

    def _load_views(self) -> list[_View]:
        views = []
        if self._file:
            with (
                suppress(OSError, BadZipFile, EOFError, KeyError, TypeError, ValueError),
                np.load(self._file) as arrays,
            ):
                for spectrum, state in zip(arrays["spectra"], json.loads(arrays["states"].item()), strict=True):
                    signature = ViewSignature(spectrum, state["is_textured"])
                    views.append(_View(state["key"], signature, state["time"], saved_state=state))
                    for fields in state["events"].values():
                        if fields["is_ongoing"]:  # the process was killed, and the view may never return
                            self._writer.put_event(StoredEvent(**fields | {"is_ongoing": False}))
        return views

    def _describe_views(self) -> dict[str, Any]:
        """Return the arrays that `_load_views` reads."""
        states = {view: view.saved_state for view in self._saved_views}
        states |= {view: self._describe_view(view, view_id) for view_id, view in self._views.items()}
        views = [view for view in states if (self._last_time or 0) - view.last_time < MAX_OUTAGE_SECONDS]
        views = views[-MAX_VIEW_COUNT:]
        return {
            "spectra": [view.signature.spectrum for view in views],
            "states": json.dumps([states[view] for view in views]),
        }

    def _describe_view(self, view: _View, view_id: int) -> dict[str, Any]:
        return {
            "key": view.key,
            "time": view.last_time,
            "is_textured": view.signature.is_textured,
            "regions": self._tracker.dump_view(view_id),
            "events": {key: each.event.to_dict() for key, each in self._events.items() if each.view_id == view_id},
        }


def _is_fixed(views: Sequence[_View]) -> bool:
    """Return whether the last of `views` is the only recent one."""
    return all(views[-1].last_time - view.last_time > _TOUR_SECONDS for view in views[:-1])


def _compare_views(first: ViewSignature, second: ViewSignature) -> float:
    """Return the similarity of two views, which is 0 if either has no texture to identify it."""
    return first.compare_with(second).similarity if first.is_textured and second.is_textured else 0


def _encode_frame(image: Image) -> bytes:
    return encode_image(image, ".jpg", [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])
