"""The event store: watchers write events to it, and people acknowledge and review them."""

import time
from collections.abc import Sequence

from sqlalchemy import delete, func, select, tuple_, update
from sqlalchemy.orm import Session

from fire_core.errors import LookoutError
from fire_core.events.cameras import CameraStore, check_text_lengths
from fire_core.events.database import NotFoundError
from fire_core.events.location import PAIRING_SECONDS, locate_event
from fire_core.events.schema import VERDICTS, EventFrame, Review, StoredEvent

_DELETE_BATCH_SIZE = 20  # events in one transaction, so that a verdict never waits long for SQLite's write lock
_STALE_SECONDS = 3600  # after which an ongoing event has lost its watcher
_BEARINGS = select(StoredEvent).where(StoredEvent.bearing.is_not(None))


class EventStore(CameraStore):
    """Every method raises StoreError if the database fails."""

    def save_event(self, event: StoredEvent, frames: Sequence[EventFrame] = ()) -> None:
        """Add `event`, or advance its end, and add those of `frames` that it lacks. Repeating a call is harmless."""
        with self.begin_transaction(write=True) as session:
            if stored := session.get(StoredEvent, event.id, with_for_update=True):
                stored.end, stored.is_ongoing = max(stored.end, event.end), bool(event.is_ongoing)
            else:
                stored = session.merge(event)
                session.flush()
            stored_times = set(session.scalars(select(EventFrame.time).filter_by(event_id=event.id)))
            new_frames = {frame.time: frame for frame in frames if frame.time not in stored_times}.values()
            for frame in new_frames:
                session.add(
                    EventFrame(event_id=event.id, time=frame.time, detections=frame.detections or [], jpeg=frame.jpeg)
                )
                stored.byte_count += len(frame.jpeg)
            stored.updated_time = time.time()
        self._update_positions(stored)

    def get_event(self, event_id: str) -> StoredEvent:
        with self.begin_transaction() as session:
            return _get_event(session, event_id)

    def list_events(
        self,
        camera: str | None = None,
        since: float | None = None,
        until: float | None = None,
        verdict: str | None = None,
        is_open: bool | None = None,
        before: tuple[float, str] | None = None,
        limit: int | None = None,
        ended_since: float | None = None,
    ) -> list[StoredEvent]:
        """Return the events with `since` <= start < `until`, newest first.

        `verdict` is one of VERDICTS, or `none`. `before` is the start and id of the previous page's last event.
        """
        query = select(StoredEvent).order_by(StoredEvent.start.desc(), StoredEvent.id.desc()).limit(limit)
        if camera is not None:
            query = query.filter_by(camera=camera)
        if since is not None:
            query = query.where(StoredEvent.start >= since)
        if ended_since is not None:
            query = query.where(StoredEvent.end >= ended_since)
        if until is not None:
            query = query.where(StoredEvent.start < until)
        if verdict is not None:
            query = query.filter_by(verdict=None if verdict == "none" else verdict)
        if is_open is not None:
            query = query.filter_by(is_open=is_open)
        if before is not None:
            query = query.where(tuple_(StoredEvent.start, StoredEvent.id) < before)
        with self.begin_transaction() as session:
            return list(session.scalars(query))

    def count_open_events(self) -> int:
        with self.begin_transaction() as session:
            return session.scalars(select(func.count()).select_from(StoredEvent).filter_by(is_open=True)).one()

    def list_frames(self, event_id: str) -> list[EventFrame]:
        """Return an event's frames in time order, without their images. The one at its `start` raised the alert."""
        with self.begin_transaction() as session:
            return list(session.scalars(select(EventFrame).filter_by(event_id=event_id).order_by(EventFrame.time)))

    def read_frame(self, event_id: str, frame_time: float) -> bytes:
        """Return a frame as an unpainted JPEG."""
        with self.begin_transaction() as session:
            if frame := session.get(EventFrame, (event_id, frame_time)):
                return frame.jpeg
        raise NotFoundError(f"{event_id}: no frame at {frame_time}")

    def acknowledge_event(self, event_id: str, author: str = "", is_acknowledged: bool = True) -> StoredEvent:
        """Record that a person has seen the event, which ends its reminders, or undo that."""
        check_text_lengths(author=author)
        with self.begin_transaction(write=True) as session:
            event = _get_event(session, event_id, lock=True)
            if not is_acknowledged:
                event.acknowledged_time, event.acknowledged_by = None, ""
            elif event.acknowledged_time is None:
                event.acknowledged_time, event.acknowledged_by = time.time(), author
            event.is_open = event.acknowledged_time is None and event.verdict is None
            return event

    def review_event(self, event_id: str, verdict: str, note: str = "", author: str = "") -> StoredEvent:
        """Give an event one of VERDICTS, in place of any earlier one."""
        if verdict not in VERDICTS:
            raise LookoutError(f"verdict: expected one of {', '.join(VERDICTS)}; got {verdict!r}")
        check_text_lengths(note=note, author=author)
        with self.begin_transaction(write=True) as session:
            event = _get_event(session, event_id, lock=True)
            session.add(Review(event_id=event_id, time=time.time(), verdict=verdict, note=note, author=author))
            _apply_latest_review(session, event)
        return self._update_positions(event)

    def undo_review(self, event_id: str) -> StoredEvent:
        """Restore the verdict and note that the event had before its latest review, if it has one."""
        with self.begin_transaction(write=True) as session:
            event = _get_event(session, event_id, lock=True)
            if review := _get_latest_review(session, event_id):
                session.delete(review)
            _apply_latest_review(session, event)
        return self._update_positions(event)

    def list_reviews(self, event_id: str) -> list[Review]:
        """Return an event's reviews, oldest first."""
        with self.begin_transaction() as session:
            return list(session.scalars(select(Review).filter_by(event_id=event_id).order_by(Review.id)))

    def mark_copied(self, event: StoredEvent) -> None:
        """Record that the training data holds this revision of `event`, so that retention may delete it."""
        with self.begin_transaction(write=True) as session:
            session.execute(update(StoredEvent).filter_by(id=event.id).values(copied_revision=event.revision))

    def apply_retention(self, max_age_seconds: float, max_bytes: float) -> bool:
        """Delete one batch of the oldest events beyond either limit, and return whether there were any.

        An event stays while it is ongoing, or while its review is not in the training data.
        """
        with self.begin_transaction(write=True) as session:
            is_over = ~StoredEvent.is_ongoing | (StoredEvent.updated_time < time.time() - _STALE_SECONDS)
            is_deletable = is_over & (StoredEvent.revision == StoredEvent.copied_revision)
            # The others can exceed `max_bytes` alone, and must not displace each new event.
            byte_count = session.scalar(select(func.sum(StoredEvent.byte_count)).where(is_deletable))
            excess_bytes, query = float(byte_count or 0) - max_bytes, select(StoredEvent).where(is_deletable)
            query = query.order_by(StoredEvent.updated_time).limit(_DELETE_BATCH_SIZE).with_for_update(skip_locked=True)
            event_ids = []
            for event in session.scalars(query).all():
                if excess_bytes > 0 or event.updated_time < time.time() - max_age_seconds:
                    event_ids.append(event.id)
                    excess_bytes -= event.byte_count
            session.execute(delete(StoredEvent).where(StoredEvent.id.in_(event_ids)))
            return bool(event_ids)

    def list_reviewed_events(self) -> list[StoredEvent]:
        """Return the events that have a verdict, or had one."""
        with self.begin_transaction() as session:
            return list(session.scalars(select(StoredEvent).where(StoredEvent.revision > 0)))

    def list_bearings(self, since: float) -> list[StoredEvent]:
        """Return the events with a bearing that started after `since`."""
        with self.begin_transaction() as session:
            return list(session.scalars(_BEARINGS.where(StoredEvent.start >= since)))

    def _update_positions(self, event: StoredEvent) -> StoredEvent:
        """Locate `event` and those that it may pair with, and return it. Its own change must be committed."""
        if event.bearing is None:
            return event
        query = _BEARINGS.where(
            StoredEvent.start.between(event.start - 2 * PAIRING_SECONDS, event.start + 2 * PAIRING_SECONDS)
        )
        with self.begin_transaction(write=True) as session:
            # Locking in the order of ids keeps two hosts from a deadlock.
            nearby = {other.id: other for other in session.scalars(query.order_by(StoredEvent.id).with_for_update())}
            for other in nearby.values():
                if abs(other.start - event.start) <= PAIRING_SECONDS:
                    position = locate_event(other, nearby.values())
                    other.latitude, other.longitude, other.paired_event_id = position or (None, None, None)
            return nearby.get(event.id, event)


def _get_event(session: Session, event_id: str, lock: bool = False) -> StoredEvent:
    if event := session.get(StoredEvent, event_id, with_for_update=lock or None):
        return event
    raise NotFoundError(f"{event_id}: no such event")


def _get_latest_review(session: Session, event_id: str) -> Review | None:
    return session.scalar(select(Review).filter_by(event_id=event_id).order_by(Review.id.desc()).limit(1))


def _apply_latest_review(session: Session, event: StoredEvent) -> None:
    review = _get_latest_review(session, event.id)
    verdict, event.note = (review.verdict, review.note) if review else (None, "")
    event.revision += verdict != event.verdict
    event.verdict, event.is_open = verdict, verdict is None and event.acknowledged_time is None
