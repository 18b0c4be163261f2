"""Video files and directories of timed frames. They are read on their own clock, as fast as the model allows."""

import re
from collections.abc import Iterator
from pathlib import Path

from fire_core.data.filenames import parse_timestamp
from fire_core.errors import LookoutError
from fire_core.logs import log_message
from fire_core.vision.images import IMAGE_SUFFIXES, find_files, read_image
from fire_core.vision.video import VIDEO_SUFFIXES, read_frames
from fire_core.watching.streams import Frame


def parse_frame_time(file: Path) -> float | None:
    """Return the Unix time in the name of `file`, if there is one. A date is local time unless it ends in Z."""
    timestamp = parse_timestamp(file.stem)
    return timestamp.unix_time if timestamp else None


def find_recordings(directory: Path) -> list[Path]:
    """Return every video under `directory`, and every directory there that contains images."""
    files = find_files(directory, IMAGE_SUFFIXES | VIDEO_SUFFIXES)
    videos = {file for file in files if file.suffix.lower() in VIDEO_SUFFIXES}
    directories = {file.parent for file in files if file not in videos}
    return sorted(directories | videos)


def list_frame_files(directory: Path) -> list[Path]:
    """Return the images in `directory`, without those in its subdirectories."""
    return [file for file in find_files(directory) if file.parent == directory]


def read_recording(path: Path, interval: float) -> Iterator[Frame]:
    """Yield at most one frame of a video or a directory every `interval` seconds."""
    if path.is_dir():
        return _read_directory(path, interval)
    return (Frame(seconds, image, is_dated=False) for seconds, image in read_frames(path, interval))


def _read_directory(directory: Path, interval: float) -> Iterator[Frame]:
    files = sorted(list_frame_files(directory), key=_get_natural_sort_key)
    timed_files = [(time, file) for file in files if (time := parse_frame_time(file)) is not None]
    is_dated = bool(timed_files)
    if not is_dated:
        log_message(f"{directory}: no name contains a time, so the frames are sorted by name, {interval:g} s apart")
        timed_files = [(index * interval, file) for index, file in enumerate(files)]
    elif len(timed_files) < len(files):
        skipped_count = len(files) - len(timed_files)
        log_message(f"{directory}: skipped {skipped_count:,} of {len(files):,} images, whose names contain no time")

    due_time = None
    for time, file in sorted(timed_files, key=lambda pair: pair[0]):
        if due_time is not None and time < due_time - 1e-3:
            continue
        try:
            image = read_image(file)
        except LookoutError as error:  # a truncated upload must not end the recording
            log_message(f"Skipped {error}")
            continue
        due_time = time + interval
        yield Frame(time, image, is_dated)
    if due_time is None:
        raise LookoutError(f"{directory}: contains no readable frame")


def _get_natural_sort_key(file: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.name.casefold())
