"""The bearing of a box from its camera, and the position at which two cameras' bearings cross."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fire_core.events.schema import StoredEvent

PAIRING_SECONDS = 1800  # between the starts of two cameras' events of one fire
_OVERLAP_TOLERANCE_SECONDS = 600  # a slow camera's `end` lags
_PANORAMA_DEGREES = 150  # from this field of view on, an image is taken as linear in the angle, and not as a pinhole's
_EARTH_RADIUS_KM = 6371.0088
_MIN_RANGE_KM, _MAX_RANGE_KM = 0.01, 80
_MIN_CROSSING_DEGREES = 5  # at this angle, a bearing error of one degree moves the position by a fifth of its range
_AGREEMENT_KM = 3

Vector = NDArray[np.float64]


class Position(NamedTuple):
    latitude: float
    longitude: float
    paired_event_id: str


def compute_bearing(x_fraction: float, azimuth: float, field_of_view: float) -> float:
    """Return the degrees from north of the image column at `x_fraction` of the width, for a level camera."""
    offset = (x_fraction - 0.5) * field_of_view
    if field_of_view < _PANORAMA_DEGREES:
        offset = math.degrees(math.atan((2 * x_fraction - 1) * math.tan(math.radians(field_of_view / 2))))
    return round((azimuth + offset) % 360, 2) % 360


def locate_event(event: StoredEvent, others: Iterable[StoredEvent]) -> Position | None:
    """Return where the bearing of `event` crosses those of simultaneous `others`, or None unless they agree."""
    crossings = [
        (*crossing, other.id)
        for other in others
        if _are_simultaneous(event, other) and (crossing := _intersect_bearings(event, other))
    ]
    if not crossings:
        return None
    _, point, paired_event_id = max(crossings, key=lambda crossing: crossing[0])
    if any(np.linalg.norm(point - other) * _EARTH_RADIUS_KM > _AGREEMENT_KM for _, other, _ in crossings):
        return None  # several fires, and nothing says which of them is this one
    x, y, z = point
    return Position(round(math.degrees(math.asin(z)), 5), round(math.degrees(math.atan2(y, x)), 5), paired_event_id)


def _are_simultaneous(first: StoredEvent, second: StoredEvent) -> bool:
    return (
        first.camera != second.camera
        and "false" not in (first.verdict, second.verdict)
        and abs(first.start - second.start) <= PAIRING_SECONDS
        and max(first.start, second.start) - min(first.end, second.end) <= _OVERLAP_TOLERANCE_SECONDS
    )


def _get_ray(event: StoredEvent) -> tuple[Vector, Vector] | None:
    """Return the camera's position on the unit sphere, and the tangent there along the event's bearing."""
    if event.bearing is None or event.camera_latitude is None or event.camera_longitude is None:
        return None
    latitude, longitude, bearing = np.radians([event.camera_latitude, event.camera_longitude, event.bearing])
    origin = np.array([np.cos(latitude) * np.cos(longitude), np.cos(latitude) * np.sin(longitude), np.sin(latitude)])
    east = np.array([-np.sin(longitude), np.cos(longitude), 0])
    return origin, np.cos(bearing) * np.cross(origin, east) + np.sin(bearing) * east


def _intersect_bearings(first: StoredEvent, second: StoredEvent) -> tuple[float, Vector] | None:
    """Return the sine of the crossing angle and the point, if it is in front of both cameras and in their range."""
    rays = [ray for event in (first, second) if (ray := _get_ray(event))]
    if len(rays) < 2:
        return None
    axis = np.cross(np.cross(*rays[0]), np.cross(*rays[1]))
    sine = float(np.linalg.norm(axis))
    if sine < math.sin(math.radians(_MIN_CROSSING_DEGREES)):
        return None
    point = axis / sine * np.sign(axis @ rays[0][0])
    ranges_km = [math.atan2(point @ tangent, point @ origin) * _EARTH_RADIUS_KM for origin, tangent in rays]
    return (sine, point) if all(_MIN_RANGE_KM <= range_km <= _MAX_RANGE_KM for range_km in ranges_km) else None
