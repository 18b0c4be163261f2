"""List the images of a source with their labels: image files, frames of videos, and images embedded in Parquet."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from fire_core.data.discovery import Problem, SourceFiles
from fire_core.data.formats.annotation import Label
from fire_core.data.hints import NEGATIVES_CAUTION
from fire_core.data.metadata import OVERLAY_REASON, extract_frames, extract_indexed_frames, extract_parquet_images
from fire_core.data.source_settings import SourceSettings
from fire_core.errors import LookoutError
from fire_core.vision.video import VIDEO_SUFFIXES, has_video_overlay_marker

_UNSUPPORTED_SUFFIXES = (".heic", ".heif", ".avif", ".gif", ".jp2", ".jxl", ".dng")

LabelsByImage = dict[str, list[Label]]


@dataclass(frozen=True, slots=True)
class ImageFile:
    file: str  # inside the source
    labels: list[Label]
    extracted_path: Path | None = None  # in the cache, for a frame or an embedded image
    is_video_frame: bool = False


def find_images(
    files: SourceFiles, labels: LabelsByImage, settings: SourceSettings, cache_directory: Path | None
) -> Iterator[ImageFile | Problem]:
    """Yield each image, and a problem for each media file that is not read."""
    for file in files.list_by_suffix(*_UNSUPPORTED_SUFFIXES):
        yield Problem(file, "this image format is not read")
    for image in files.images:
        yield ImageFile(image, labels.get(image, []))
    embedded: dict[str, list[Label]] = {}
    for label, *_ in labels.values():
        if label.row_index is not None:
            embedded.setdefault(label.file, []).append(label)
    videos = set(list_read_videos(files, labels, settings))
    for file in [*embedded, *files.list_by_suffix(*VIDEO_SUFFIXES)]:
        path = files.root / file
        try:
            if file in embedded:
                paths = extract_parquet_images(path, cache_directory)
                yield from (ImageFile(label.image, [label], paths[label.row_index or 0]) for label in embedded[file])
            elif file not in videos:
                reason = f"a video has no labels and is read only with --footage or --negatives; {NEGATIVES_CAUTION}"
                yield Problem(file, reason)
            elif has_video_overlay_marker(path):
                yield Problem(file, OVERLAY_REASON)
            else:
                for frame, frame_labels in _label_frames(path, labels.get(file, []), settings, cache_directory):
                    milliseconds = frame.stem.partition("-")[0]
                    yield ImageFile(f"{file}/{path.stem}_frame_{milliseconds}.jpg", frame_labels, frame, True)
        except (LookoutError, OSError) as error:
            yield Problem.from_error(file, error, path)


def list_read_videos(files: SourceFiles, labels: LabelsByImage, settings: SourceSettings) -> list[str]:
    """Return the videos that give frames: all for negatives and footage, otherwise those with labelled frames."""
    return [
        video
        for video in files.list_by_suffix(*VIDEO_SUFFIXES)
        if settings.negatives
        or settings.footage
        or any(label.frame_index is not None for label in labels.get(video, ()))
    ]


def _label_frames(
    path: Path, labels: list[Label], settings: SourceSettings, cache_directory: Path | None
) -> list[tuple[Path, list[Label]]]:
    """Return a frame every `frame_interval` seconds, with its labels."""
    by_index: dict[int, list[Label]] = {}
    for label in labels:
        if label.frame_index is not None:
            by_index.setdefault(label.frame_index, []).append(label)
    if by_index:
        frames = extract_indexed_frames(path, settings.frame_interval, by_index.keys(), cache_directory)
        return [(frame, by_index[index]) for index, frame in frames]
    labels = sorted(labels, key=_get_seconds)
    return [
        (frame, _find_nearest_labels(labels, int(frame.stem) / 1000, settings.frame_interval / 2))
        for frame in extract_frames(path, settings.frame_interval, cache_directory)
    ]


def _get_seconds(label: Label) -> float:
    return label.seconds or 0.0


def _find_nearest_labels(sorted_labels: list[Label], seconds: float, tolerance: float) -> list[Label]:
    """Return the label of a video that is nearest to `seconds`, in a list that is empty if none is in `tolerance`."""
    index = bisect_left(sorted_labels, seconds, key=_get_seconds)
    distances = {label: abs(_get_seconds(label) - seconds) for label in sorted_labels[max(index - 1, 0) : index + 1]}
    return [label for label in sorted(distances, key=distances.__getitem__)[:1] if distances[label] <= tolerance]
