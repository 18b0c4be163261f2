"""Events as CSV and as GeoJSON."""

import csv
import io
import json
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

from fire_core.events.schema import StoredEvent

_COLUMNS = (
    *("id", "camera", "view", "start", "end", "label", "score", "x1", "y1", "x2", "y2", "width", "height", "verdict"),
    *("note", "acknowledged_time", "acknowledged_by", "model", "component", "camera_latitude", "camera_longitude"),
    *("bearing", "latitude", "longitude", "paired_event_id"),
)
_FORMULA_PREFIXES = ("=", "+", "-", "@")


def format_csv(events: Iterable[StoredEvent]) -> str:
    """Return a row for each event. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    output = io.StringIO()
    writer = csv.writer(output)
    writer.writerow(_COLUMNS)
    for event in events:
        writer.writerow(
            f"'{value}" if isinstance(value, str) and value.lstrip().startswith(_FORMULA_PREFIXES) else value
            for value in _build_row(event).values()
        )
    return output.getvalue()


def format_geojson(events: Iterable[StoredEvent]) -> str:
    """Return an RFC 7946 feature for each event: a point at the fire, or else at its camera, or else no geometry."""
    features = []
    for event in events:
        points = {"fire": [event.longitude, event.latitude], "camera": [event.camera_longitude, event.camera_latitude]}
        subject = next((name for name, point in points.items() if None not in point), None)
        geometry = subject and {"type": "Point", "coordinates": points[subject]}
        properties = _build_row(event) | {"point": subject}
        features.append({"type": "Feature", "id": event.id, "geometry": geometry, "properties": properties})
    return json.dumps({"type": "FeatureCollection", "features": features})


def _build_row(event: StoredEvent) -> dict[str, Any]:
    fields = event.to_dict() | dict(zip(("x1", "y1", "x2", "y2"), event.box, strict=True))
    for key in ("start", "end", "acknowledged_time"):
        if fields[key] is not None:
            fields[key] = datetime.fromtimestamp(fields[key], UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return {column: fields[column] for column in _COLUMNS}
