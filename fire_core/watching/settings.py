"""Camera sources, the settings of the alert rule, and ignore zones, in which detections are discarded."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

import cv2
import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, SecretStr, TypeAdapter, model_validator

from fire_core.errors import LookoutError
from fire_core.logs import log_message
from fire_core.settings import Settings
from fire_core.storage import open_atomic
from fire_core.vision.detections import Detections

Polygon = tuple[tuple[float, float], ...]
Size = tuple[int, int]  # width, height

ZONE_SIZES_DIRECTORY = Path(".lookout/zones")  # relative to the workspace
_URL_SCHEMES = ("rtsp", "rtsps", "http", "https")
_MAX_COORDINATE = 100_000
_SIZE_JSON: TypeAdapter[Size] = TypeAdapter(tuple[PositiveInt, PositiveInt])


def convert_to_polygon(zone: Any) -> Any:
    """Return the corners of `zone`, which is an xyxy box or already a list of corners."""
    if isinstance(zone, list | tuple) and len(zone) == 4 and all(isinstance(edge, int | float) for edge in zone):
        left, top, right, bottom = zone
        if left >= right or top >= bottom:
            raise ValueError(f"a box is [x1, y1, x2, y2], with x1 < x2 and y1 < y2; got {list(zone)}")
        return (left, top), (right, top), (right, bottom), (left, bottom)
    if not isinstance(zone, list | tuple) or len(zone) < 3 or not all(isinstance(xy, list | tuple) for xy in zone):
        raise ValueError("each zone in the list is a box [x1, y1, x2, y2], or three or more corners [[x, y], ...]")
    return zone


def _check_coordinates(zone: Polygon) -> Polygon:
    value = max((coordinate for corner in zone for coordinate in corner), key=abs)
    if abs(value) > _MAX_COORDINATE:
        raise ValueError(f"coordinate {value:g} is outside -{_MAX_COORDINATE} to {_MAX_COORDINATE}")
    return zone


# In pixels, or in fractions of the frame if no coordinate is above 1.
Zone = Annotated[Polygon, BeforeValidator(convert_to_polygon), AfterValidator(_check_coordinates)]

Azimuth = Annotated[float, Field(ge=0, le=360)]  # degrees clockwise from true north, at the centre of the frame
FieldOfView = Annotated[float, Field(gt=0, le=360)]  # horizontal, in degrees
LatitudeLongitude = tuple[Annotated[float, Field(ge=-90, le=90)], Annotated[float, Field(ge=-180, le=180)]]


class AlertSettings(Settings):
    """Settings that cameras can share. `agree` and `window` count sampled frames, so they suit any frame rate."""

    interval: float = Field(1, ge=0.01, le=3600)  # minimum seconds between two sampled frames
    agree: int = Field(3, ge=1)  # sampled frames in the window that must have a matching detection
    window: int = Field(5, ge=1, le=100)  # sampled frames in the confirmation window
    quiet: float = Field(900, gt=0)  # seconds without a repeated detection after which an event ends
    threshold: Annotated[float, Field(ge=0, le=1)] | None = None  # overrides the detector's thresholds
    change_threshold: Annotated[float, Field(ge=0, le=1)] | None = None  # overrides the change model's
    ignore: tuple[Zone, ...] = ()
    ignore_size: tuple[PositiveInt, PositiveInt] | None = None  # frame width and height that pixel zones refer to
    dead_after: float = Field(30, gt=0)
    frozen_after: float = Field(300, gt=0)
    verify_tls: bool = True
    position: LatitudeLongitude | None = None  # WGS 84; the cameras of one tower can share it
    field_of_view: FieldOfView | None = None

    @model_validator(mode="after")
    def _check_window(self) -> Self:
        if self.agree > self.window:
            raise ValueError(f"agree ({self.agree}) cannot be more than window ({self.window})")
        return self


class ViewSettings(Settings):
    """One preset of a touring camera, identified by a reference image."""

    image: Path
    azimuth: Azimuth | None = None
    field_of_view: FieldOfView | None = None  # default: the camera's
    ignore: tuple[Zone, ...] = ()


class Camera(AlertSettings):
    name: str
    source: SecretStr  # a path or a URL; any part of a URL may contain a password
    # Presets are often numbered, and YAML parses such keys as integers.
    views: dict[Annotated[str, Field(coerce_numbers_to_str=True)], ViewSettings] = Field(default_factory=dict)
    follow_directory: bool = False  # set by CameraFile.select_cameras: poll the `source` directory for uploads
    azimuth: Azimuth | None = None

    @model_validator(mode="after")
    def _check_field_of_view(self) -> Self:
        all_settings: list[Camera | ViewSettings] = [self, *self.views.values()]
        for settings in all_settings:
            if settings.azimuth is not None and not (settings.field_of_view or self.field_of_view):
                raise ValueError("azimuth gives a bearing only together with field_of_view")
        return self

    @property
    def is_live(self) -> bool:
        return self.follow_directory or is_url(self.source.get_secret_value())


def is_url(source: str) -> bool:
    """Return whether `source` is a URL rather than a path."""
    return "://" in source


def get_public_name(address: str, label: str) -> str:
    """Return the host and port of `address`, whose path and query may contain passwords. Errors start with `label`."""
    escape_hint = "in a password, write / ? # [ ] as %2F %3F %23 %5B %5D, and after the host write @ as %40"
    try:
        parts = urlsplit(address)
        host, _ = parts.hostname, parts.port
    except ValueError:
        raise LookoutError(f"{label}: not a valid address; {escape_hint}") from None
    if parts.scheme not in _URL_SCHEMES or not host:
        raise LookoutError(f"{label}: an address begins with {'://, '.join(_URL_SCHEMES)}:// and a host")
    if "@" in parts.path + parts.query + parts.fragment:  # the parsed host may be part of a password
        raise LookoutError(f"{label}: it is unclear where the password ends; {escape_hint}")
    return parts.netloc.rpartition("@")[2]


class ZoneFilter:
    """Applies zones at any resolution.

    A pixel zone refers to `reference_size` if given, and otherwise to the size of the first frame that it was applied
    to. That size is stored under `camera_key`, so it still holds after a restart at another resolution.
    """

    def __init__(
        self, zones: Sequence[Polygon], camera_name: str, camera_key: str, reference_size: Size | None
    ) -> None:
        self._camera_name, self._camera_key = camera_name, camera_key
        self._sizes = {zone: (1, 1) if np.max(zone) <= 1 else reference_size or self._read_size(zone) for zone in zones}
        self._frame_size: Size | None = None
        self._normalized_zones: tuple[Polygon, ...] = ()

    def filter_detections(self, detections: Detections, frame_size: Size) -> Detections:
        """Return the boxes that the zones do not discard."""
        if frame_size != self._frame_size:
            self._frame_size = frame_size
            self._bind_zones(frame_size)
        return filter_by_zones(detections, self._normalized_zones, frame_size)

    def _bind_zones(self, frame_size: Size) -> None:
        """Assign `frame_size` to the zones without a size, unless one was evidently drawn on a larger frame."""
        unbound_zones = [zone for zone, size in self._sizes.items() if size is None]
        if any((np.min(zone, axis=0) >= frame_size).any() for zone in unbound_zones):
            log_message(
                f"{self._camera_name}: an ignore zone is outside the {frame_size[0]} x {frame_size[1]} frame, so "
                f"{len(unbound_zones)} in pixels are not applied; set ignore_size to the [width, height] they refer to"
            )
        else:
            for zone in unbound_zones:
                self._sizes[zone] = frame_size
                self._write_size(zone, frame_size)
        for width, height in {size for size in self._sizes.values() if size and size not in ((1, 1), frame_size)}:
            log_message(
                f"{self._camera_name}: ignore zones are scaled from {width} x {height} "
                f"to {frame_size[0]} x {frame_size[1]}"
            )
        self._normalized_zones = tuple(
            tuple((x / size[0], y / size[1]) for x, y in zone) for zone, size in self._sizes.items() if size
        )

    def _get_size_path(self, zone: Polygon) -> Path:
        return ZONE_SIZES_DIRECTORY / f"{hashlib.sha256(ascii((self._camera_key, zone)).encode()).hexdigest()}.json"

    def _read_size(self, zone: Polygon) -> Size | None:
        with suppress(OSError, ValueError):
            return _SIZE_JSON.validate_json(self._get_size_path(zone).read_bytes())
        return None

    def _write_size(self, zone: Polygon, size: Size) -> None:
        try:
            with open_atomic(self._get_size_path(zone)) as file:
                file.write(_SIZE_JSON.dump_json(size))
        except OSError as error:  # a full or read-only disk must not stop the camera's alerts
            log_message(
                f"{self._camera_name}: cannot store the frame size of an ignore zone ({error}); set ignore_size"
            )


def filter_by_zones(detections: Detections, normalized_zones: tuple[Polygon, ...], frame_size: Size) -> Detections:
    """Return the boxes that are at most half inside the zones, so a plume that outgrows a zone still alerts."""
    if not normalized_zones or not len(detections):
        return detections
    mask = _rasterize_zones(normalized_zones, frame_size)
    boxes = np.hstack([np.floor(detections.xyxy[:, :2]), np.ceil(detections.xyxy[:, 2:])]).astype(int)
    return detections[np.array([mask[top:bottom, left:right].mean() <= 0.5 for left, top, right, bottom in boxes])]


def build_zone_filters(camera: Camera) -> dict[str | None, ZoneFilter]:
    """Return the filter of each named view, and under None the filter for all views."""
    # A URL may contain a password, so a live camera's stored zone sizes are keyed by its name.
    camera_key = camera.name if camera.is_live else str(Path(camera.source.get_secret_value()).resolve())
    zones_by_view = {None: camera.ignore} | {name: view.ignore for name, view in camera.views.items()}
    return {
        name: ZoneFilter(zones, camera.name, camera_key, camera.ignore_size) for name, zones in zones_by_view.items()
    }


@lru_cache(maxsize=16)
def _rasterize_zones(normalized_zones: tuple[Polygon, ...], frame_size: Size) -> NDArray[np.uint8]:
    mask = np.zeros(frame_size[::-1], np.uint8)
    for zone in normalized_zones:  # one call each: fillPoly uses the even-odd rule, so overlaps would cancel
        cv2.fillPoly(mask, [(np.array(zone) * frame_size).round().astype(np.int32)], (1,))
    return mask
