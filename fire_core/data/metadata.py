"""Inspect media files: cached image metadata, cached frames of videos and Parquet images, and detection overlays."""

import atexit
import hashlib
import os
import posixpath
import re
import shutil
import sqlite3
import tempfile
import threading
from collections.abc import Callable, Collection, Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import cv2
import numpy as np

from fire_core.data import parquet, similarity
from fire_core.fingerprint import compute_digest, fingerprint_code
from fire_core.vision import images, video
from fire_core.vision.overlay_marker import has_overlay_marker

_ROWS_PER_COMMIT = 2000

OVERLAY_REASON = "has detections drawn on it by `watch --save` or `detect --save`; use the original"

# A model trained on an overlay would learn the drawn boxes. These constants describe snapshots that were saved
# before the marker existed, so they do not follow the drawing code.
_SNAPSHOT_NAME = re.compile(r"[\w-]*_\d+_(?P<left>\d{1,5})-(?P<top>\d{1,5})\.jpg")
_SNAPSHOT_MAX_SIDE = 1280
_BOX_COLOURS_BGR = np.array([(255, 190, 0), (200, 40, 255)])
_COLOUR_TOLERANCE = 45  # per channel, for JPEG's chroma subsampling
_TEXT_MAX_LUMA = 90  # black text; both colours are above 120
_MAX_DRAWN_FRACTION = 0.25
_NEIGHBOURHOOD = np.ones((25, 25), np.uint8)


@dataclass(frozen=True, slots=True)
class ImageMetadata:
    digest: str
    size_wh: tuple[int, int]  # upright
    is_transposed: bool  # the EXIF orientation swaps width and height
    signature: bytes


class MetadataCache:
    """A thread-safe cache by image digest, so that no image is decoded twice. With no directory it is in memory."""

    def __init__(self, directory: Path | None) -> None:
        self._lock = threading.Lock()
        self._pending_rows: list[tuple[str, int, int, bool, bytes]] = []
        if directory is None:
            self._database = _open_database(":memory:")
            return
        directory.mkdir(parents=True, exist_ok=True)
        code = fingerprint_code(f"{__name__}:{MetadataCache.__name__}")
        path = directory / f"facts-{code[:12]}.sqlite"
        try:
            self._database = _open_database(path)
        except sqlite3.DatabaseError:  # a corrupt cache is rebuilt
            path.unlink()
            self._database = _open_database(path)

    def get_metadata(self, content: bytes, name: str) -> ImageMetadata:
        """Return the metadata of the image file `content`. Raise LookoutError, with `name`, if it is unusable."""
        key = compute_digest(content)
        with self._lock:
            row = self._database.execute("SELECT * FROM facts WHERE digest = ?", (key,)).fetchone()
        if row is None:
            image = images.decode_image(content, name)
            size_wh = image.shape[1], image.shape[0]
            row = key, *size_wh, images.read_orientation(content) >= 5, similarity.compute_signature(image)
            with self._lock:
                self._pending_rows.append(row)
                if len(self._pending_rows) >= _ROWS_PER_COMMIT:
                    self._commit_rows()
        return ImageMetadata(key, (row[1], row[2]), bool(row[3]), row[4])

    def close(self) -> None:
        """Commit the pending rows and close the database."""
        self._commit_rows()
        self._database.close()

    def add_rows(self, rows: Iterable[tuple[str, int, int, bool, bytes]]) -> None:
        """Store the rows of images that the cache lacks."""
        with self._database:
            self._database.executemany("INSERT OR IGNORE INTO facts VALUES (?, ?, ?, ?, ?)", rows)

    def _commit_rows(self) -> None:
        self.add_rows(self._pending_rows)
        self._pending_rows.clear()


def _open_database(path: Path | str) -> sqlite3.Connection:
    database = sqlite3.connect(path, timeout=60, check_same_thread=False)
    database.execute("PRAGMA cache_size = -65536")
    database.execute("CREATE TABLE IF NOT EXISTS facts (digest TEXT PRIMARY KEY, width, height, turned, signature)")
    return database


def extract_frames(path: Path, interval: float, cache_directory: Path | None) -> list[Path]:
    """Return JPEG files in time order, stored under `cache_directory`, or until the process ends if it is None."""

    def write_frames(directory: Path) -> None:
        for seconds, image in video.read_frames(path, interval):
            images.write_image(directory / f"{round(seconds * 1000):09d}.jpg", image)

    return _extract_once(path, cache_directory, write_frames, extract_frames.__name__, str(interval))


def extract_indexed_frames(
    path: Path, interval: float, indices: Collection[int], cache_directory: Path | None
) -> list[tuple[int, Path]]:
    """Like `extract_frames`, but choose among the frames with `indices`, and return each file with its index."""

    def write_frames(directory: Path) -> None:
        due_seconds = 0.0
        for index, (seconds, image) in enumerate(video.read_frames(path)):
            if index in indices and seconds >= due_seconds:
                due_seconds = seconds + interval - 1e-6
                images.write_image(directory / f"{round(seconds * 1000):09d}-{index}.jpg", image)

    key = str((interval, sorted(indices)))
    frames = _extract_once(path, cache_directory, write_frames, extract_indexed_frames.__name__, key)
    return [(int(frame.stem.partition("-")[2]), frame) for frame in frames]


def extract_parquet_images(path: Path, cache_directory: Path | None) -> list[Path]:
    """Return a file for each row's embedded image, stored like those of `extract_frames`."""

    def write_images(directory: Path) -> None:
        for index, content in enumerate(parquet.iterate_images(path, parquet.read_layout(path).image_column or "")):
            (directory / f"{index:09d}.jpg").write_bytes(content)  # decoders go by the content, not the suffix

    return _extract_once(path, cache_directory, write_images, extract_parquet_images.__name__, "")


def _extract_once(
    path: Path, cache_directory: Path | None, write_files: Callable[[Path], object], function_name: str, key: str
) -> list[Path]:
    """Return the sorted output of `write_files`, cached by the content of `path`, the function's code and `key`."""
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    code = fingerprint_code(f"{__name__}:{function_name}")
    directory = (cache_directory or get_temporary_cache()) / "frames" / compute_digest(digest, key, code)
    fill_directory(directory, write_files)
    return [directory / name for name in sorted(os.listdir(directory))]  # noqa: PTH208 (sorting paths is slow)


def fill_directory(directory: Path, write_files: Callable[[Path], object]) -> None:
    """Create `directory`, unless it exists, with what `write_files` writes. An interruption leaves no part of it."""
    if not directory.exists():
        directory.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory.parent) as temporary_directory:
            (incomplete := Path(temporary_directory, "files")).mkdir()
            write_files(incomplete)
            incomplete.rename(directory)


@cache
def get_temporary_cache() -> Path:
    """Return a cache directory that lasts until the process ends. /tmp is avoided, since it is often in memory."""
    parent = "/var/tmp" if "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK) else None
    directory = tempfile.mkdtemp(prefix="lookout-", dir=parent)
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return Path(directory)


def move_cache(source_directory: Path, cache_directory: Path) -> None:
    """Move the image metadata and the extracted files of the cache `source_directory` into `cache_directory`."""
    for path in source_directory.glob("facts-*.sqlite"):
        with closing(MetadataCache(cache_directory)) as metadata_cache, closing(_open_database(path)) as database:
            metadata_cache.add_rows(database.execute("SELECT * FROM facts"))
    for directory in source_directory.glob("frames/*"):
        move_files = partial(shutil.copytree, directory, copy_function=shutil.move, dirs_exist_ok=True)
        fill_directory(cache_directory / "frames" / directory.name, move_files)


def has_overlay(content: bytes, file: str) -> bool:
    """Return whether the image `content`, stored as `file`, has detections drawn on it."""
    if has_overlay_marker(content):
        return True
    match = _SNAPSHOT_NAME.fullmatch(posixpath.basename(file))
    return match is not None and _has_caption_at(content, file, int(match["left"]), int(match["top"]))


def _has_caption_at(content: bytes, file: str, left: int, top: int) -> bool:
    """Return whether a box's caption, dark text on a class colour, touches the corner (`left`, `top`)."""
    image = images.decode_image(content, file)
    long_side = max(image.shape[:2])
    if long_side > _SNAPSHOT_MAX_SIDE:
        return False
    # The name has the corner in the camera's pixels, and a larger frame was reduced by an unknown factor.
    scales = np.linspace(0.1, 1, 2000) if long_side == _SNAPSHOT_MAX_SIDE else np.ones(1)
    corners = np.round(np.outer(scales, (left, top))).astype(int)
    x, y = corners[(corners < image.shape[1::-1]).all(1)].T
    near_text = cv2.dilate((cv2.cvtColor(image, cv2.COLOR_BGR2GRAY) < _TEXT_MAX_LUMA).astype(np.uint8), _NEIGHBOURHOOD)
    for colour in _BOX_COLOURS_BGR:
        coloured = cv2.inRange(image, colour - _COLOUR_TOLERANCE, colour + _COLOUR_TOLERANCE)
        near_colour = cv2.dilate(coloured, _NEIGHBOURHOOD)
        if (coloured > 0).mean() < _MAX_DRAWN_FRACTION and np.logical_and(near_colour[y, x], near_text[y, x]).any():
            return True
    return False
