"""The tables of the event store. Times are Unix seconds."""

from typing import Any, ClassVar, Literal, get_args

from sqlalchemy import JSON, BigInteger, Dialect, Double, ForeignKey, Index, Text, TypeDecorator
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

FORMAT_VERSION = 1

Verdict = Literal["fire", "false", "expected"]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)
WATCHER_TIMEOUT_SECONDS = 30  # without a report, after which a watcher counts as dead


class _ValidText(TypeDecorator[str]):
    """Text without NUL, which PostgreSQL rejects, and without lone surrogates, which UTF-8 cannot encode."""

    impl, cache_ok = Text, True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return value and value.replace("\0", "\ufffd").encode(errors="replace").decode()


class Record(DeclarativeBase):
    type_annotation_map: ClassVar[dict[Any, Any]] = {str: _ValidText, float: Double, list[float]: JSON}

    def to_dict(self) -> dict[str, Any]:
        """Return the columns' values, without images."""
        return {name: getattr(self, name) for name in self.__table__.columns.keys() if name != "jpeg"}  # noqa: SIM118


class StoreFormat(Record):
    __tablename__ = "lookout_format"

    version: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)


class StoredEvent(Record):
    """One alert and what followed it. `label`, `score` and `box` are those of the alert, at `start`."""

    __tablename__ = "events"
    __table_args__ = (
        Index("events_by_start", "start", "id"),
        Index("events_by_camera", "camera", "start", "id"),
        Index("events_by_verdict", "verdict", "start", "id"),
        Index("events_by_camera_and_verdict", "camera", "verdict", "start", "id"),
        Index("events_by_open", "is_open", "start", "id"),
        Index("events_by_end", "end"),
        Index("events_by_age", "updated_time", "byte_count"),
    )

    id: Mapped[str] = mapped_column(primary_key=True)
    camera: Mapped[str]
    view: Mapped[str | None]  # key in the camera's `views` setting
    view_key: Mapped[str] = mapped_column(default="")  # identifies the view, named or not
    start: Mapped[float]
    end: Mapped[float]  # of the latest detection
    is_ongoing: Mapped[bool] = mapped_column(default=False)  # `end` may still advance
    label: Mapped[str]
    score: Mapped[float]
    box: Mapped[list[float]]  # xyxy, in pixels of a frame of `width` by `height`
    width: Mapped[int]
    height: Mapped[int]
    model: Mapped[str]
    component: Mapped[str]
    is_demo: Mapped[bool] = mapped_column(default=False)

    camera_latitude: Mapped[float | None]
    camera_longitude: Mapped[float | None]
    bearing: Mapped[float | None]  # degrees clockwise from true north
    latitude: Mapped[float | None]  # where the bearing crosses that of `paired_event_id`
    longitude: Mapped[float | None]
    paired_event_id: Mapped[str | None]

    is_open: Mapped[bool] = mapped_column(default=True)  # neither acknowledged nor given a verdict
    acknowledged_time: Mapped[float | None]
    acknowledged_by: Mapped[str] = mapped_column(default="")
    verdict: Mapped[str | None]  # of the latest Review
    note: Mapped[str] = mapped_column(default="")

    updated_time: Mapped[float] = mapped_column(default=0)  # by the wall clock, unlike a recording's `end`
    byte_count: Mapped[int] = mapped_column(BigInteger, default=0)
    revision: Mapped[int] = mapped_column(default=0)  # advances when the verdict changes
    copied_revision: Mapped[int] = mapped_column(default=0)

    def to_json(self) -> dict[str, Any]:
        """Return the fields that `lookout events --json` prints."""
        internal_names = {"view_key", "updated_time", "byte_count", "revision", "copied_revision"}
        return {name: value for name, value in self.to_dict().items() if name not in internal_names}


class EventFrame(Record):
    """An unpainted frame from before or during an event, with the event's detections in it."""

    __tablename__ = "event_frames"

    event_id: Mapped[str] = mapped_column(ForeignKey(StoredEvent.id, ondelete="CASCADE"), primary_key=True)
    time: Mapped[float] = mapped_column(primary_key=True)
    # Objects with `label`, `score` and `box`, in pixels of the event's `width` by `height`.
    detections: Mapped[list[dict[str, Any]]] = mapped_column(JSON, default=list)
    jpeg: Mapped[bytes] = mapped_column(deferred=True)


class Review(Record):
    """One verdict on an event. Undoing it deletes the row, and restores the one before."""

    __tablename__ = "event_reviews"

    id: Mapped[int] = mapped_column(primary_key=True)
    event_id: Mapped[str] = mapped_column(ForeignKey(StoredEvent.id, ondelete="CASCADE"), index=True)
    time: Mapped[float]
    verdict: Mapped[str]
    note: Mapped[str]
    author: Mapped[str]


class Mute(Record):
    """A region of one view in which detections raise no alert."""

    __tablename__ = "mutes"
    __table_args__ = ({"sqlite_autoincrement": True},)  # watchers cache a mute's image by id

    id: Mapped[int] = mapped_column(primary_key=True)
    camera: Mapped[str]
    view_key: Mapped[str]
    box: Mapped[list[float]]  # xyxy, in fractions of the frame
    created_time: Mapped[float]
    expiry_time: Mapped[float | None]
    note: Mapped[str]
    author: Mapped[str]
    jpeg: Mapped[bytes] = mapped_column(deferred=True)  # the image that it was drawn on


class Watcher(Record):
    """One `lookout watch` process that has live cameras."""

    __tablename__ = "watchers"

    id: Mapped[str] = mapped_column(primary_key=True)
    host: Mapped[str]
    model: Mapped[str]
    start_time: Mapped[float]
    report_time: Mapped[float]  # by the database's clock, since hosts' clocks differ
    is_stopped: Mapped[bool]  # it exited in an orderly way


class CameraStatus(Record):
    __tablename__ = "cameras"

    name: Mapped[str] = mapped_column(primary_key=True)
    watcher_id: Mapped[str | None]  # None for a recording
    state: Mapped[str]  # ok, dead, behind, dark or frozen
    reason: Mapped[str]
    first_frame_time: Mapped[float | None]
    last_frame_time: Mapped[float | None]


class ViewImage(Record):
    """The latest frame of one view of a camera."""

    __tablename__ = "view_images"

    camera: Mapped[str] = mapped_column(primary_key=True)
    view_key: Mapped[str] = mapped_column(primary_key=True)
    view: Mapped[str | None]
    time: Mapped[float]
    jpeg: Mapped[bytes] = mapped_column(deferred=True)
