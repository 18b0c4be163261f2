"""Opening the event store that cameras.yaml names."""

from pathlib import Path

from fire_core.events.store import EventStore
from pipelines.config.cameras import CameraFile


def open_event_store(config: Path | None = None) -> EventStore:
    """Return the store of the camera file `config`, or of cameras.yaml. It connects at its first use."""
    return EventStore(CameraFile.load(config).get_store_location())
