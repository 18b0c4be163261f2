"""The annotation types that every label format produces, and shared parsing."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from fire_core.data.class_map import ClassNames
from fire_core.data.discovery import Problem, SourceFiles, get_stem, get_suffix
from fire_core.data.image_index import NOT_FOUND_SUFFIX
from fire_core.vision.video import VIDEO_SUFFIXES

MAX_OVERHANG = 0.1  # of the image's side; a box further outside belongs to another image

Size = tuple[int, int]  # width, height
Record = dict[str, Any]  # a JSON object

_PREFIX_BYTES = 2**16


class BadLabelError(Exception):
    """An invalid label. Its image is skipped, and the rest of the source is still read."""


class UnlabelledError(BadLabelError):
    """The file lists an image that nobody has labelled. It is skipped, and does not count toward `max_unusable`."""


@dataclass(frozen=True, slots=True)
class Shape:
    name: str  # the class, as the source names it
    xyxy: Sequence[float]  # pixels
    location: str  # in the label file, such as "line 3"
    rasterize: Callable[[NDArray[np.uint8]], object] | None = None  # sets its pixels of an (H, W) plane to 1


@dataclass(frozen=True, slots=True)
class Annotation:
    shapes: list[Shape]
    class_names: Iterable[str] = ()  # every class name of the source, in formats that list them
    image_size_wh: Size | None = None  # the image size that the file states
    is_mask: bool = False  # segments every class, even with no shape
    tags: Sequence[str] = ()  # the classes of the whole image, with no position


@dataclass(frozen=True, slots=True)
class Label:
    image: str
    file: str
    read: Callable[[Size], Annotation]  # takes the upright image's size; may raise BadLabelError
    seconds: float | None = None  # from the start, if `image` is a video
    frame_index: int | None = None  # in place of `seconds`
    row_index: int | None = None  # if `file` is a Parquet file that embeds the image, for which `image` is only a name


LabelFinder = Callable[[SourceFiles, ClassNames], Iterable[Label | Problem]]


def pair_labels_by_name(
    files: SourceFiles,
    label_files: Iterable[str],
    read_label: Callable[[str, Size], Annotation],
    get_label_stem: Callable[[str], str] = get_stem,
) -> list[Label | Problem]:
    """Return labels for a format with one file per image. `read_label` takes the label file and the image size."""
    pairs, problems = files.pair_labels(label_files, get_label_stem)
    return [*problems, *(Label(image, file, partial(read_label, file)) for image, file in pairs)]


def create_listed_label(
    files: SourceFiles, listed_path: object, file: str, read: Callable[[Size], Annotation]
) -> Label | Problem:
    """Return the label of the image that `file` lists as `listed_path`, or a problem if there is none or several."""
    image = files.index.find_image(str(listed_path), file)
    if isinstance(image, str) and get_suffix(image) in VIDEO_SUFFIXES:
        return Problem(file, f"lists {listed_path}, which {NOT_FOUND_SUFFIX}")
    return image if isinstance(image, Problem) else Label(image, file, read)


def parse_json_files(
    files: SourceFiles, format_title: str, parse_labels: Callable[[Any, str], Iterable[Label | Problem]]
) -> Iterator[Label | Problem]:
    """Yield what `parse_labels` gives for each JSON document and its file. It gives nothing for another format."""
    for file, document in files.json_documents.items():
        try:
            with wrap_label_errors(f"not readable as {format_title} labels"):
                labels = [document] if isinstance(document, Problem) else list(parse_labels(document, file))
            yield from labels
        except BadLabelError as error:
            yield Problem.from_error(file, error)


def read_prefix(path: Path) -> bytes:
    """Return the start of `path`, to recognise its format, without UTF-16's zero bytes. It is empty if unreadable."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(_PREFIX_BYTES).replace(b"\0", b"")
    return b""


def parse_number(value: Any) -> float:
    """Return `value` as a finite float. Text may have a decimal point or a decimal comma."""
    try:
        parsed = float(value.replace(",", ".") if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        parsed = math.nan
    if not math.isfinite(parsed):
        raise ValueError(f"{str(value)[:40]!r} is not a number")
    return parsed


def parse_size(width: Any, height: Any) -> Size | None:
    """Return the size, or None if it is missing or zero, which tools write for an unknown size."""
    try:
        size = round(parse_number(width)), round(parse_number(height))
    except ValueError:
        return None
    return size if min(size) > 0 else None


@contextmanager
def wrap_label_errors(location: str) -> Iterator[None]:
    """Report a missing or malformed field as a bad label at `location`."""
    try:
        yield
    except KeyError as error:
        raise BadLabelError(f"{location}: {error} is missing") from error
    except (ValueError, TypeError, IndexError, AttributeError, ArithmeticError) as error:
        raise BadLabelError(f"{location}: {error}") from error


def rotate_points(offsets: ArrayLike, degrees: float, origin: Sequence[float]) -> NDArray[np.float64]:
    """Return the (N, 2) points at `offsets` from `origin`, turned clockwise about it."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return np.asarray(offsets, float) @ np.array([[cos, sin], [-sin, cos]]) + origin


def create_box_shape(name: str, corners: Sequence[float], location: str, degrees: float = 0) -> Shape:
    """Return the bounds of a box turned by `degrees` about its centre, as in CVAT. `corners` are in any order."""
    x1, y1, x2, y2 = corners
    if not degrees:
        return Shape(name, (min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)), location)
    offsets = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) * ((x2 - x1) / 2, (y2 - y1) / 2)
    points = rotate_points(offsets, degrees, ((x1 + x2) / 2, (y1 + y2) / 2))
    return Shape(name, [*points.min(0), *points.max(0)], location)


def create_ellipse_shape(name: str, centre_and_radii: Sequence[float], degrees: float, location: str) -> Shape:
    """Return an ellipse, turned by `degrees` about its centre, as a polygon."""
    angles = np.linspace(0, 2 * np.pi, 64, endpoint=False)
    offsets = np.c_[np.cos(angles), np.sin(angles)] * centre_and_radii[2:]
    return create_polygon_shape(name, [rotate_points(offsets, degrees, centre_and_radii[:2])], location)


def create_polygon_shape(name: str, polygons: Iterable[ArrayLike], location: str) -> Shape:
    """Return one object from one or more rings of x, y pixel coordinates."""
    rings = [np.asarray(polygon, float).reshape(-1, 2) for polygon in polygons]
    if min(map(len, rings)) < 3:
        raise ValueError("a polygon needs three points")
    points = np.concatenate(rings)
    if not np.isfinite(points).all():
        raise ValueError("a point is not a number")
    return Shape(name, [*points.min(0), *points.max(0)], location, partial(_fill_polygons, rings))


def _fill_polygons(rings: list[NDArray[np.float64]], plane: NDArray[np.uint8]) -> None:
    for ring in rings:  # one at a time, since OpenCV would leave their overlap empty
        cv2.fillPoly(plane, [np.round(ring).astype(np.int32)], 1)


def create_region_shape(name: str, region: NDArray[np.bool_], left: int, top: int, location: str) -> Shape:
    """Return one object from the mask `region`, whose top left corner is at (`left`, `top`)."""
    x, y, width, height = cv2.boundingRect(region.astype(np.uint8))
    pixels = region[y : y + height, x : x + width].copy()
    x, y = x + left, y + top

    def rasterize(plane: NDArray[np.uint8]) -> None:
        window = plane[max(y, 0) : y + height, max(x, 0) : x + width]
        window |= pixels[max(-y, 0) :, max(-x, 0) :][: window.shape[0], : window.shape[1]]

    return Shape(name, (x, y, x + width, y + height), location, rasterize)
