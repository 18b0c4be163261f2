"""Copying reviewed events from the store into a footage source: a directory for each view, with frames and verdicts."""

import math
from collections.abc import Sequence
from pathlib import Path

from fire_core.data.footage import build_directory_name
from fire_core.data.verdicts import VERDICT_SUFFIX, VerdictRecord
from fire_core.events.database import NotFoundError
from fire_core.events.schema import EventFrame, StoredEvent
from fire_core.events.store import EventStore
from fire_core.storage import open_atomic

# One verdict has a bounded weight, however long its event lasted.
MAX_LABELLED_FRAME_COUNT = 10
_FRAME_INTERVAL_SECONDS = 55


def read_verdicts(directory: Path) -> dict[Path, VerdictRecord]:
    """Return the verdicts in `directory`, by file."""
    return {path: VerdictRecord.from_file(path) for path in sorted(directory.glob(f"*/*/*{VERDICT_SUFFIX}"))}


def copy_verdicts(store: EventStore, directory: Path) -> None:
    """Make `directory` agree with the verdicts in `store`. Those of events that retention has deleted stay."""
    records = read_verdicts(directory)
    for event in store.list_reviewed_events():
        # The word `images` keeps the frames of a camera that is named `masks` from being read as masks.
        names = build_directory_name(event.camera), build_directory_name(f"images-{event.view_key}")
        path = directory.joinpath(*names, build_directory_name(event.id) + VERDICT_SUFFIX)
        old_record = records.get(path)
        if event.verdict is None:
            path.unlink(missing_ok=True)
            records.pop(path, None)
        elif not old_record or any(
            getattr(old_record, key) != getattr(event, key) for key in ("verdict", "revision", "end")
        ):
            try:
                records[path] = _write_verdict(store, event, path)
            except NotFoundError:  # retention has just deleted it, so it was copied before
                continue
        if old_record and (unused_names := old_record.frames.keys() - getattr(records.get(path), "frames", {})):
            used_names = {name for other in records if other.parent == path.parent for name in records[other].frames}
            for name in unused_names - used_names:
                (path.parent / Path(name).name).unlink(missing_ok=True)
        if event.copied_revision != event.revision:
            store.mark_copied(event)


def _write_verdict(store: EventStore, event: StoredEvent, path: Path) -> VerdictRecord:
    # The reviewer has not seen later frames, in which a real fire may have begun at the same position.
    reviews = store.list_reviews(event.id)
    last_time = max(event.start, reviews[-1].time if reviews else -math.inf)
    frames = {}
    for frame in _select_frames([frame for frame in store.list_frames(event.id) if frame.time <= last_time], event):
        image_path = path.with_name(f"{round(frame.time * 1000)}.jpg")
        if not image_path.exists():  # the events of one view share their frames
            content = store.read_frame(event.id, frame.time)
            with open_atomic(image_path) as file:
                file.write(content)
        frames[image_path.name] = frame.detections
    record = VerdictRecord.model_validate(event.to_dict() | {"frames": frames})
    with open_atomic(path) as file:
        file.write(record.model_dump_json().encode())
    return record


def _select_frames(frames: Sequence[EventFrame], event: StoredEvent) -> list[EventFrame]:
    """Return the history, and then about a frame a minute up to the last of the first frames that have boxes."""
    selected = [frame for frame in frames if frame.time <= event.start]
    last_box_time, labelled_count, stop_index = event.start, 1, len(selected)
    for frame in frames[len(selected) :]:
        previous_time = last_box_time if frame.detections or not selected else selected[-1].time
        if labelled_count < MAX_LABELLED_FRAME_COUNT and frame.time - previous_time >= _FRAME_INTERVAL_SECONDS:
            selected.append(frame)
            if frame.detections:
                last_box_time, labelled_count, stop_index = frame.time, labelled_count + 1, len(selected)
    return selected[:stop_index]
