"""The part of the event store that describes cameras: their states, latest images, mutes and watchers."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import delete, func, select

from fire_core.errors import LookoutError
from fire_core.events.database import Database, NotFoundError
from fire_core.events.schema import WATCHER_TIMEOUT_SECONDS, CameraStatus, Mute, StoredEvent, ViewImage, Watcher

MAX_TEXT_LENGTH = 2000  # of a note or an author's name
_DAY_SECONDS = 86400
_RATE_DAYS = 7
_VIEW_IMAGE_SECONDS = 3600  # a view that has not been seen for this long is no longer listed
_MAX_MUTE_ID = 2**31 - 1


@dataclass(frozen=True)
class CameraSummary:
    name: str
    state: str  # ok, dead, behind, dark or frozen; `unwatched` without a live watcher; `recording` for a file
    reason: str
    last_frame_time: float | None
    false_alerts_per_day: float  # events with the verdict `false`, in the _RATE_DAYS up to the last frame
    views: list[ViewImage]  # newest first


@dataclass(frozen=True)
class WatcherSummary:
    host: str
    model: str
    start_time: float
    report_time: float
    state: str  # alive, stopped or dead
    cameras: list[str]


def check_text_lengths(**texts: str) -> None:
    """Raise LookoutError if any of `texts` exceeds MAX_TEXT_LENGTH."""
    for name, text in texts.items():
        if len(text) > MAX_TEXT_LENGTH:
            raise LookoutError(f"{name}: {len(text):,} characters, and the limit is {MAX_TEXT_LENGTH:,}")


class CameraStore(Database):
    def save_watcher(self, watcher: Watcher) -> None:
        """Record that `watcher` is alive now, or has stopped."""
        with self.begin_transaction(write=True) as session:
            now = watcher.report_time = self.get_time(session)
            session.merge(watcher)
            session.execute(delete(Watcher).where(Watcher.report_time < now - _RATE_DAYS * _DAY_SECONDS))

    def save_camera(self, status: CameraStatus, images: Sequence[ViewImage] = ()) -> None:
        """Store a camera's state, and the latest `images` of its views."""
        with self.begin_transaction(write=True) as session:
            if stored := session.get(CameraStatus, status.name):
                status.first_frame_time = stored.first_frame_time or status.first_frame_time
                status.last_frame_time = status.last_frame_time or stored.last_frame_time
            for record in (status, *images):
                session.merge(record)
            if images:
                is_stale = func.abs(ViewImage.time - max(image.time for image in images)) > _VIEW_IMAGE_SECONDS
                session.execute(delete(ViewImage).where(ViewImage.camera == status.name, is_stale))

    def list_watchers(self) -> list[WatcherSummary]:
        """Return the watchers that were the last to watch some camera."""
        with self.begin_transaction() as session:
            cameras, now = defaultdict(list), self.get_time(session)
            query = select(Watcher, CameraStatus.name).join(CameraStatus, CameraStatus.watcher_id == Watcher.id)
            for watcher, name in session.execute(query.order_by(Watcher.host, CameraStatus.name)):
                cameras[watcher].append(name)
        return [
            WatcherSummary(each.host, each.model, each.start_time, each.report_time, _get_state(each, now), names)
            for each, names in cameras.items()
        ]

    def list_cameras(self) -> list[CameraSummary]:
        """Return every camera that has been watched, by name."""
        false_count = select(func.count()).where(
            StoredEvent.camera == CameraStatus.name,
            StoredEvent.verdict == "false",
            StoredEvent.start >= CameraStatus.last_frame_time - _RATE_DAYS * _DAY_SECONDS,
        )
        query = select(CameraStatus, Watcher, false_count.scalar_subquery()).order_by(CameraStatus.name)
        with self.begin_transaction() as session:
            views, now = defaultdict(list), self.get_time(session)
            for image in session.scalars(select(ViewImage).order_by(ViewImage.time.desc())):
                views[image.camera].append(image)
            rows = session.execute(query.outerjoin(Watcher, CameraStatus.watcher_id == Watcher.id)).all()
        summaries = []
        for status, watcher, count in rows:
            state, reason = status.state, status.reason
            if status.watcher_id is None:
                state, reason = "recording", ""
            elif (watcher_state := _get_state(watcher, now) if watcher else "stopped") != "alive":
                state, reason = "unwatched", f"its watcher is {watcher_state}"
            days = ((status.last_frame_time or 0) - (status.first_frame_time or 0)) / _DAY_SECONDS
            rate = count / min(max(days, 1), _RATE_DAYS)
            summaries.append(
                CameraSummary(status.name, state, reason, status.last_frame_time, rate, views[status.name])
            )
        return summaries

    def remove_camera(self, name: str) -> None:
        """Delete a retired camera's state and latest images. Its events and mutes stay."""
        with self.begin_transaction(write=True) as session:
            if not (status := session.get(CameraStatus, name)):
                raise NotFoundError(f"{name}: no such camera")
            session.delete(status)
            session.execute(delete(ViewImage).filter_by(camera=name))

    def read_view_image(self, camera: str, view_key: str) -> bytes:
        """Return the latest frame of a view, as a JPEG."""
        with self.begin_transaction() as session:
            if image := session.get(ViewImage, (camera, view_key)):
                return image.jpeg
        raise NotFoundError(f"{camera}: no image of the view {view_key}")

    def add_mute(
        self,
        camera: str,
        view_key: str,
        box: Sequence[float],
        seconds: float | None = None,
        note: str = "",
        author: str = "",
        jpeg: bytes | None = None,
    ) -> Mute:
        """Mute `box`, xyxy in fractions of the frame, for `seconds` or until it is removed.

        `jpeg` is the image that the box was drawn on, and defaults to the view's latest.
        """
        if len(box) != 4 or not (0 <= box[0] < box[2] <= 1 and 0 <= box[1] < box[3] <= 1):
            raise LookoutError(f"box: expected 0 <= x1 < x2 <= 1 and 0 <= y1 < y2 <= 1; got {list(box)}")
        if seconds is not None and not 0 < seconds < math.inf:
            raise LookoutError(f"seconds: expected a positive number; got {seconds}")
        check_text_lengths(note=note, author=author)
        mute = Mute(camera=camera, view_key=view_key, box=list(box), note=note, author=author)
        mute.jpeg, mute.created_time = jpeg or self.read_view_image(camera, view_key), time.time()
        mute.expiry_time = None if seconds is None else mute.created_time + seconds
        with self.begin_transaction(write=True) as session:
            session.execute(delete(Mute).where(Mute.expiry_time <= mute.created_time))
            session.add(mute)
        return mute

    def list_mutes(self) -> list[Mute]:
        """Return the mutes that have not expired, newest first."""
        is_active = Mute.expiry_time.is_(None) | (Mute.expiry_time > time.time())
        with self.begin_transaction() as session:
            return list(session.scalars(select(Mute).where(is_active).order_by(Mute.id.desc())))

    def read_mute_image(self, mute_id: int) -> bytes:
        """Return the JPEG that a mute was drawn on."""
        with self.begin_transaction() as session:
            if 0 < mute_id <= _MAX_MUTE_ID and (mute := session.get(Mute, mute_id)):
                return mute.jpeg
        raise NotFoundError(f"{mute_id}: no such mute")

    def remove_mute(self, mute_id: int) -> None:
        """Lift a mute."""
        with self.begin_transaction(write=True) as session:
            if not (0 < mute_id <= _MAX_MUTE_ID and (mute := session.get(Mute, mute_id))):
                raise NotFoundError(f"{mute_id}: no such mute")
            session.delete(mute)


def _get_state(watcher: Watcher, now: float) -> str:
    if watcher.is_stopped:
        return "stopped"
    return "alive" if now - watcher.report_time <= WATCHER_TIMEOUT_SECONDS else "dead"
