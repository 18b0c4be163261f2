"""Following a directory that cameras upload images or video clips into."""

import itertools
import os
import re
import stat
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fire_core.errors import LookoutError
from fire_core.logs import log_message
from fire_core.vision.images import IMAGE_SUFFIXES, read_image
from fire_core.vision.video import VIDEO_SUFFIXES, read_frames
from fire_core.watching.recordings import parse_frame_time
from fire_core.watching.settings import Camera
from fire_core.watching.streams import Frame

MAX_INITIAL_AGE_SECONDS = 600  # older files are an archive, whose alerts must not repeat at every restart
_MAX_QUEUE_SECONDS = 30
_VIDEO_SETTLE_SECONDS = 3  # a partial video decodes, so only a pause in its growth marks it as complete
_ERROR_DELAY_SECONDS = 10  # an image that does not decode is usually still being uploaded
_MIN_SCAN_INTERVAL_SECONDS = 0.2
_SCAN_DUTY_CYCLE = 0.1
_MEDIA_SUFFIXES = tuple(IMAGE_SUFFIXES | VIDEO_SUFFIXES)
_DATE = re.compile(r"(?<!\d)(20\d\d[-_.]?[01]\d[-_.]?[0-3]\d|[0-3]\d[-_.][0-3]\d[-_.]20\d\d)([-_.:T ]?\d\d)*(?!\d)")
_NUMERIC = re.compile(r"[\d\-_.:T ]+h?")


class FileVersion(NamedTuple):
    modified_ns: int
    size: int
    inode: int


@dataclass(frozen=True)
class Upload:
    camera_key: str
    path: str  # relative to the followed directory
    version: FileVersion
    time: float  # Unix time: from the name if `is_time_from_name`, else the modification time
    is_time_from_name: bool
    scan_time: float  # monotonic


def get_camera_key(directory: str) -> str:
    """Return the relative path `directory` without its dates and times. The rest tells cameras apart."""
    parts, is_under_date = [], False
    for part in Path(directory).parts:
        if _NUMERIC.fullmatch(part) and (is_under_date or re.match(r"20\d\d|\d{6}|\d\d\D\d\d\D\d\d", part)):
            is_under_date = True
            continue
        is_under_date |= bool(_DATE.search(part))
        parts.append(_DATE.sub("", part).strip("-_. "))
    return "/".join(filter(None, parts))


class UploadDirectory:
    """Polls a directory tree for new and overwritten files, and queues them by camera key.

    Polling also works on network mounts, where inotify misses the writes of other hosts.
    """

    def __init__(self, camera: Camera) -> None:
        self._camera, self._root = camera, Path(camera.source.get_secret_value())
        self._versions: set[FileVersion] = set()
        self._growing_videos: dict[str, Upload] = {}
        self._decode_errors: dict[str, tuple[float, str]] = {}
        self._last_name_times: dict[str, float] = {}
        self._next_scan_time = 0.0
        self.queues: dict[str, deque[Upload]] = defaultdict(deque)
        self.frame_intervals: dict[str, list[float]] = {}  # for each camera key that has files at startup
        self.error = ""  # why the directory cannot be listed
        self.archived_count = 0
        for key, uploads in self._find_uploads().items():
            modified_times = sorted(upload.version.modified_ns / 1e9 for upload in uploads)
            gaps = [later - earlier for earlier, later in itertools.pairwise(modified_times)]
            self.frame_intervals[key] = [gap for gap in gaps if gap > 1][-3:]
            recent = [upload for upload in uploads if _is_recent(upload.version)]
            self.archived_count += len(uploads) - len(recent)
            self._enqueue_uploads(key, recent)

    def scan_if_due(self) -> None:
        """Queue the files that changed. Scans use at most a tenth of the time, however many files there are."""
        start_time = time.monotonic()
        if start_time < self._next_scan_time:
            return
        for key, uploads in self._find_uploads().items():
            self._enqueue_uploads(key, uploads)
        for path, upload in list(self._growing_videos.items()):
            if start_time - upload.scan_time >= _VIDEO_SETTLE_SECONDS:
                self.queues[upload.camera_key].append(self._growing_videos.pop(path))
        for path, (error_time, message) in list(self._decode_errors.items()):
            if start_time - error_time > _ERROR_DELAY_SECONDS:
                del self._decode_errors[path]
                log_message(f"Skipped {message}")
        scan_seconds = (time.monotonic() - start_time) / _SCAN_DUTY_CYCLE
        self._next_scan_time = start_time + max(_MIN_SCAN_INTERVAL_SECONDS, self._camera.interval, scan_seconds)

    def drop_stale_uploads(self, key: str) -> bool:
        """Drop uploads that have waited too long, except the newest `window`. Return whether any was dropped."""
        queue, initial_count = self.queues[key], len(self.queues[key])
        while len(queue) > self._camera.window and time.monotonic() - queue[0].scan_time > _MAX_QUEUE_SECONDS:
            queue.popleft()
        return len(queue) < initial_count

    def read_upload(self, upload: Upload) -> Iterator[Frame]:
        """Yield the frames of `upload`. A partial image yields none, and is queued again when it grows."""
        path = self._root / upload.path
        try:
            if path.suffix.lower() in VIDEO_SUFFIXES:
                for seconds, image in read_frames(path, self._camera.interval):
                    yield Frame(upload.time + seconds, image)
            else:
                image = read_image(path)
                key, frame_time = upload.camera_key, upload.time
                # A constant number in the names, such as a serial number, only looks like a time.
                if self._last_name_times.get(key) == upload.time:
                    frame_time = upload.version.modified_ns / 1e9
                self._last_name_times[key] = upload.time
                yield Frame(frame_time, image)
        except LookoutError as error:
            self._decode_errors[upload.path] = time.monotonic(), str(error)

    def _find_uploads(self) -> dict[str, list[Upload]]:
        """Return the files that are new or changed since the last scan, by camera key."""
        uploads, versions, now = defaultdict(list), set(), time.monotonic()
        for path, version in self._list_files():
            versions.add(version)
            if version not in self._versions:  # a file that was only renamed or moved is not new
                self._decode_errors.pop(path, None)
                name_time = parse_frame_time(Path(path))
                upload_time = version.modified_ns / 1e9 if name_time is None else name_time
                key = get_camera_key(str(Path(path).parent))
                uploads[key].append(Upload(key, path, version, upload_time, name_time is not None, now))
        if versions:  # an unmounted volume lists nothing, and its archive must not count as new when it returns
            self._versions = versions
        return uploads

    def _list_files(self) -> Iterator[tuple[str, FileVersion]]:
        """Yield each image and video. Hidden names, which rsync and FTP servers use for partial files, are skipped."""
        self.error, pending, visited = "", [""], set()
        while pending:
            prefix = pending.pop()
            try:
                entries = list(os.scandir(self._root / prefix))
            except OSError as error:
                self.error = f"{error.filename}: {error.strerror}"
                continue
            for entry in entries:
                if entry.name.startswith("."):
                    continue
                with suppress(OSError):  # renamed or deleted since the listing
                    info = entry.stat()
                    if stat.S_ISDIR(info.st_mode) and (info.st_dev, info.st_ino) not in visited:
                        visited.add((info.st_dev, info.st_ino))
                        pending.append(f"{prefix}{entry.name}/")
                    elif stat.S_ISREG(info.st_mode) and entry.name.lower().endswith(_MEDIA_SUFFIXES):
                        yield prefix + entry.name, FileVersion(info.st_mtime_ns, info.st_size, info.st_ino)

    def _enqueue_uploads(self, key: str, uploads: list[Upload]) -> None:
        """Queue one scan's uploads in time order: at most one an `interval`, or the newest `window` if undated."""
        images: list[Upload] = []
        for upload in sorted(uploads, key=lambda item: (item.time, item.version.modified_ns, item.path), reverse=True):
            if Path(upload.path).suffix.lower() in VIDEO_SUFFIXES:
                self._growing_videos[upload.path] = upload
            elif upload.is_time_from_name and images:
                if images[-1].time - upload.time >= self._camera.interval - 1e-3:
                    images.append(upload)
            elif len(images) < self._camera.window:
                images.append(upload)
        self.queues[key].extend(reversed(images))


def _is_recent(version: FileVersion) -> bool:
    return abs(time.time() - version.modified_ns / 1e9) <= MAX_INITIAL_AGE_SECONDS
