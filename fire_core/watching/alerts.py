"""An alert, and its JSON, text and snapshot."""

from dataclasses import dataclass
from typing import Any

from fire_core.events.location import Position
from fire_core.inference.bundle import CHANGE
from fire_core.vision.drawing import draw_thumbnail
from fire_core.vision.images import get_size_wh
from fire_core.vision.overlay_marker import encode_overlay_image
from fire_core.watching.streams import Frame
from fire_core.watching.tracker import Event

SNAPSHOT_SIZE = 1280
DEMO_WARNING = "demo model, trained on generated images and unfit for real cameras"


@dataclass(frozen=True, eq=False)
class Alert:
    camera: str
    frame: Frame
    event: Event
    model: str
    is_demo: bool = False
    view: str | None = None  # key in the camera's `views` setting
    event_id: str | None = None  # in the event store
    bearing: float | None = None
    position: Position | None = None

    @property
    def source_name(self) -> str:
        return self.camera if self.view is None else f"{self.camera} ({self.view})"

    def to_json(self) -> dict[str, Any]:
        """Return the fields that `watch --json` prints and the webhook receives."""
        width, height = get_size_wh(self.frame.image)
        fields = {"camera": self.camera, "time": round(self.frame.time, 3)} | self.event.detection.to_json()[0]
        fields |= {"width": width, "height": height, "model": self.model, "component": self.event.component}
        optional_fields = {"view": self.view, "event": self.event_id, "bearing": self.bearing}
        fields |= {key: value for key, value in optional_fields.items() if value is not None}
        if self.position:
            fields |= {"latitude": self.position.latitude, "longitude": self.position.longitude}
        if self.is_demo:
            fields["warning"] = DEMO_WARNING
        return fields

    def format_text(self) -> str:
        """Return the alert as one line."""
        detection = self.event.detection.to_json()[0]
        box = [round(coordinate) for coordinate in detection["box"]]
        text = f"{self.source_name} at {self.frame.format_time()}: {detection['label']} {detection['score']:.2f} {box}"
        text += f", by the {'change model' if self.event.component == CHANGE else 'detector'}"
        if self.bearing is not None:
            text += f", bearing {self.bearing:.1f}"
        if self.position:
            text += f", position {self.position.latitude:.4f}, {self.position.longitude:.4f}"
        if self.event_id:
            text += f", event {self.event_id}"
        return f"{text} ({DEMO_WARNING})" if self.is_demo else text

    def encode_snapshot(self) -> bytes:
        """Return the frame as a JPEG with the box drawn."""
        image = self.frame.image
        thumbnail = draw_thumbnail(image, self.event.detection, min(SNAPSHOT_SIZE, max(image.shape[:2])))
        return encode_overlay_image(thumbnail, jpeg_quality=85)
