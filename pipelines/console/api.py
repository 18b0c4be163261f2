"""The routes under /api that the console's page calls. They are synchronous, so FastAPI runs them in threads."""

import time
from dataclasses import asdict
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Body, Depends, Query
from pydantic import BaseModel, FiniteFloat
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from fire_core.events.export import format_csv, format_geojson
from fire_core.events.schema import Verdict
from fire_core.events.store import EventStore
from pipelines.console.images import crop_close_up, reduce_image

PAGE_SIZE = 50
_RECENT_FIRE_SECONDS = 86400
_IMMUTABLE_HEADERS = {"Cache-Control": "private, max-age=86400, immutable"}

router = APIRouter()


async def _get_store(request: Request) -> EventStore:
    return request.app.state.store


Store = Annotated[EventStore, Depends(_get_store)]
Text = Annotated[str, Body(embed=True)]


class EventFilter(BaseModel):
    camera: str | None = None
    since: FiniteFloat | None = None
    until: FiniteFloat | None = None
    verdict: Literal[Verdict, "none"] | None = None


class EventPageQuery(EventFilter):
    before_start: FiniteFloat | None = None  # with `before_id`, the previous page's last event
    before_id: str = ""


class MuteRequest(BaseModel):
    camera: str
    view_key: str
    box: list[float]  # xyxy, in fractions of the frame
    seconds: float | None  # None mutes until the mute is lifted
    note: str = ""
    author: str = ""
    event_id: str | None = None  # the event on whose frame the box was drawn; by default, the view's latest image


@router.get("/status")
def get_status(store: Store) -> Response:
    """Return all that the page polls: events that need a person, recent fires, cameras, watchers and mutes."""
    # Acknowledged events are read second, so that one that is acknowledged in between is in one list or both.
    open_events = store.list_events(is_open=True, limit=PAGE_SIZE)
    acknowledged_events = store.list_events(verdict="none", is_open=False, limit=PAGE_SIZE)
    fires = store.list_events(verdict="fire", since=time.time() - _RECENT_FIRE_SECONDS, limit=PAGE_SIZE)
    cameras = [vars(camera) | {"views": [view.to_dict() for view in camera.views]} for camera in store.list_cameras()]
    return JSONResponse(
        {
            "time": time.time(),
            "open_count": store.count_open_events(),
            "open": [event.to_json() for event in open_events],
            "acknowledged": [event.to_json() for event in acknowledged_events],
            "fires": [event.to_json() for event in fires],
            "cameras": cameras,
            "watchers": [asdict(watcher) for watcher in store.list_watchers()],
            "mutes": [mute.to_dict() for mute in store.list_mutes()],
        }
    )


@router.get("/events")
def list_events(store: Store, query: Annotated[EventPageQuery, Query()]) -> Response:
    """Return one page of the history, newest first."""
    before = None if query.before_start is None else (query.before_start, query.before_id)
    filters = query.model_dump(include=set(EventFilter.model_fields))
    events = store.list_events(**filters, before=before, limit=PAGE_SIZE + 1)
    return JSONResponse(
        {"events": [event.to_json() for event in events[:PAGE_SIZE]], "has_more": len(events) > PAGE_SIZE}
    )


@router.get("/export/{file_format}")
def export_events(
    store: Store, file_format: Literal["csv", "geojson"], filters: Annotated[EventFilter, Query()]
) -> Response:
    """Return all events that match `filters`."""
    events = store.list_events(**filters.model_dump())
    if file_format == "csv":
        return Response(format_csv(events), media_type="text/csv")
    return Response(format_geojson(events), media_type="application/geo+json")


@router.get("/events/{event_id}")
def get_event(store: Store, event_id: str) -> Response:
    """Return an event with its frames' times and detections, and its reviews."""
    event = store.get_event(event_id)
    frames = [{"time": frame.time, "detections": frame.detections} for frame in store.list_frames(event_id)]
    reviews = [review.to_dict() for review in store.list_reviews(event_id)]
    return JSONResponse(event.to_json() | {"view_key": event.view_key, "frames": frames, "reviews": reviews})


@router.get("/events/{event_id}/frame")
def get_frame(store: Store, event_id: str, frame_time: Annotated[FiniteFloat, Query(alias="time")]) -> Response:
    """Return an unpainted frame."""
    return _build_jpeg_response(store.read_frame(event_id, frame_time), _IMMUTABLE_HEADERS)


@router.get("/events/{event_id}/thumbnail")
def get_thumbnail(store: Store, event_id: str) -> Response:
    """Return a small close-up of the detection that raised the alert."""
    event = store.get_event(event_id)
    return _build_jpeg_response(crop_close_up(store.read_frame(event_id, event.start), event.box), _IMMUTABLE_HEADERS)


@router.put("/events/{event_id}/acknowledgement")
def acknowledge_event(store: Store, event_id: str, author: Text = "") -> Response:
    store.acknowledge_event(event_id, author)
    return get_event(store, event_id)


@router.delete("/events/{event_id}/acknowledgement")
def undo_acknowledgement(store: Store, event_id: str) -> Response:
    store.acknowledge_event(event_id, is_acknowledged=False)
    return get_event(store, event_id)


@router.post("/events/{event_id}/reviews")
def review_event(store: Store, event_id: str, verdict: Text, note: Text = "", author: Text = "") -> Response:
    store.review_event(event_id, verdict, note, author)
    return get_event(store, event_id)


@router.delete("/events/{event_id}/reviews/{review_id}")
def undo_review(store: Store, event_id: str, review_id: int) -> Response:
    """Undo the review `review_id`, unless another person has reviewed the event since."""
    if [review.id for review in store.list_reviews(event_id)[-1:]] != [review_id]:
        raise HTTPException(409, "the event's verdict has changed since")
    store.undo_review(event_id)
    return get_event(store, event_id)


@router.get("/view-image")
def get_view_image(store: Store, camera: str, view_key: str, reduced: bool = False) -> Response:
    """Return the latest frame of a view."""
    jpeg = store.read_view_image(camera, view_key)
    return _build_jpeg_response(reduce_image(jpeg) if reduced else jpeg)


@router.delete("/cameras", status_code=204)
def remove_camera(store: Store, name: str) -> None:
    """Remove a retired camera from the list. Its events are kept."""
    store.remove_camera(name)


@router.post("/mutes")
def add_mute(store: Store, request: MuteRequest) -> dict[str, Any]:
    jpeg = None
    if request.event_id is not None:
        jpeg = store.read_frame(request.event_id, store.get_event(request.event_id).start)
    return store.add_mute(**request.model_dump(exclude={"event_id"}), jpeg=jpeg).to_dict()


@router.get("/mutes/{mute_id}/image")
def get_mute_image(store: Store, mute_id: int) -> Response:
    """Return the image that a mute was drawn on."""
    return _build_jpeg_response(reduce_image(store.read_mute_image(mute_id)))


@router.delete("/mutes/{mute_id}", status_code=204)
def remove_mute(store: Store, mute_id: int) -> None:
    store.remove_mute(mute_id)


def _build_jpeg_response(jpeg: bytes, headers: dict[str, str] | None = None) -> Response:
    return Response(jpeg, headers=headers, media_type="image/jpeg")
