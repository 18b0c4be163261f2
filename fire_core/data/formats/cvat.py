"""CVAT's XML 1.1: "for images", which lists images with their shapes, and "for video", which lists tracks."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from xml.etree.ElementTree import Element

import numpy as np

from fire_core.data.class_map import ClassNames
from fire_core.data.discovery import Problem, SourceFiles, get_stem
from fire_core.data.formats.annotation import (
    Annotation,
    BadLabelError,
    Label,
    Shape,
    Size,
    UnlabelledError,
    create_box_shape,
    create_ellipse_shape,
    create_listed_label,
    create_polygon_shape,
    create_region_shape,
    parse_number,
    parse_size,
    read_prefix,
    wrap_label_errors,
)
from fire_core.documents import MAX_LABEL_BYTES, DocumentError, read_xml
from fire_core.vision.video import VIDEO_SUFFIXES

MAX_FRAME_COUNT = 1_000_000

_CORNERS = ("xtl", "ytl", "xbr", "ybr")
_AREA_TAGS = ("box", "polygon", "ellipse", "mask")
_FRAME_STEM = re.compile(r"frame_(\d{6,9})")

Objects = list[tuple[str, Element | None]]  # class names with their shapes; None where a track's position is unknown


def find_labels(files: SourceFiles, names: ClassNames) -> Iterator[Label | Problem]:
    """Yield a label for each image or video frame that a CVAT file covers."""
    documents = [
        file
        for file in files.list_by_suffix(".xml")
        if get_stem(file) not in files.images_by_stem and b"<annotations" in read_prefix(files.root / file)
    ]
    frames: dict[str, dict[int, str]] = defaultdict(dict)  # by directory, then by number
    for image in files.images if documents else ():
        if match := _FRAME_STEM.fullmatch(get_stem(image)):
            frames[posixpath.dirname(image)][int(match[1])] = image
    for file in documents:
        directory = posixpath.dirname(file)
        candidates = (
            list(frames) if len(frames) == len(documents) == 1 else [posixpath.join(directory, "images"), directory]
        )
        own_frames = next((frames[path] for path in candidates if path in frames), {})
        try:
            root = read_xml(files.root / file, MAX_LABEL_BYTES)
            with wrap_label_errors("not a CVAT file"):
                labels = list(_parse_labels(root, file, files, names, own_frames))
            yield from labels
        except (BadLabelError, DocumentError) as error:
            yield Problem.from_error(file, error)


def _parse_labels(
    root: Element, file: str, files: SourceFiles, names: ClassNames, images: dict[int, str]
) -> Iterator[Label | Problem]:
    class_names = {(name.text or "").strip() for name in root.iterfind("meta//labels/label/name")}
    read = partial(_read_annotation, names, class_names)
    for image in root.iterfind("image"):
        objects: Objects = [(shape.get("label", ""), shape) for shape in image if "label" in shape.attrib]
        name, size = image.attrib["name"], parse_size(image.get("width"), image.get("height"))
        # A project's images are in a directory for each subset.
        yield create_listed_label(
            files, posixpath.join(image.get("subset", ""), name), file, partial(read, objects, size, name)
        )
    if root.find("image") is not None:
        return

    indices = _get_frame_indices(root)
    by_frame = _collect_tracks(root, indices)
    size = parse_size(root.findtext("meta//original_size/width"), root.findtext("meta//original_size/height"))
    video = None if images else _find_video(root, file, files)
    for index in indices if video else sorted(filter(indices.__contains__, images)):
        read_frame = partial(read, by_frame.get(index, []), size, f"frame {index}")
        yield Label(video, file, read_frame, frame_index=index) if video else Label(images[index], file, read_frame)


def _get_frame_indices(root: Element) -> range:
    """Return the numbers, counted from the start of the video, of the frames that were shown to the labeller."""
    tasks = root.findall("meta//task") or root.findall("meta/job")
    if not tasks:
        raise BadLabelError("it lists no image, and has no <meta> that gives a video's frames")
    if len(tasks) > 1:
        raise BadLabelError(f"its tracks belong to {len(tasks)} tasks; export each task alone, or as CVAT for images")
    step = re.search(r"step\s*=\s*(\d+)", tasks[0].findtext("frame_filter", ""))
    step_size, start = int(step[1]) if step else 1, int(tasks[0].findtext("start_frame") or 0)
    stop = int(tasks[0].findtext("stop_frame") or start + (int(tasks[0].findtext("size", "")) - 1) * step_size)
    if len(indices := range(start, stop + 1, step_size)) > MAX_FRAME_COUNT:
        raise BadLabelError(f"its {len(indices):,} frames are past the limit of {MAX_FRAME_COUNT:,}")
    return indices


def _find_video(root: Element, file: str, files: SourceFiles) -> str:
    directory = posixpath.dirname(file)
    matches = files.index.find_matches(root.findtext("meta//source") or get_stem(file), file)
    matches = [path for path in matches if path not in files.images_by_stem.get(get_stem(path), ())] or [
        video for video in files.list_by_suffix(*VIDEO_SUFFIXES) if posixpath.dirname(video) == directory
    ]
    if len(matches) != 1:
        raise BadLabelError("its tracks need their frames, as images/frame_000000.png, or their video beside it")
    return matches[0]


def _collect_tracks(root: Element, indices: range) -> dict[int, Objects]:
    """Return the objects by frame. CVAT exports every frame of a track; other tools may write key frames only."""
    by_frame: dict[int, Objects] = defaultdict(list)
    gap_count = 0
    for track in root.iterfind("track"):
        name = track.attrib["label"]
        shapes = sorted(((int(s.attrib["frame"]), s) for s in track if "frame" in s.attrib), key=lambda pair: pair[0])
        for (start, shape), (stop, following) in zip(shapes, [*shapes[1:], (indices.stop, None)], strict=False):
            if shape.get("outside") != "1" and start in indices:
                by_frame[start].append((name, shape))
                gap = range(start + indices.step, min(stop, indices.stop), indices.step)
                if (gap_count := gap_count + len(gap)) > MAX_FRAME_COUNT:
                    raise BadLabelError(f"its tracks omit more than the limit of {MAX_FRAME_COUNT:,} shapes")
                for index in gap:
                    by_frame[index].append((name, _interpolate_box(shape, following, (index - start) / (stop - start))))
    return by_frame


def _interpolate_box(first: Element, second: Element | None, fraction: float) -> Element | None:
    if second is None or first.tag != "box" or first.get("rotation") != second.get("rotation"):
        return None
    pairs = {key: (parse_number(first.attrib[key]), parse_number(second.attrib[key])) for key in _CORNERS}
    return Element("box", {key: str(start + (stop - start) * fraction) for key, (start, stop) in pairs.items()})


def _read_annotation(
    names: ClassNames, class_names: set[str], objects: Objects, label_size_wh: Size | None, subject: str, size_wh: Size
) -> Annotation:
    shapes, tags = [], []
    for index, (name, element) in enumerate(objects, 1):
        if (element is None or element.tag not in _AREA_TAGS) and names.is_ignored(name):
            continue
        if element is None:
            raise UnlabelledError(f"CVAT's track of {name} has neither a shape nor an end at {subject}")
        if element.tag == "tag":
            tags.append(name)
        else:
            with wrap_label_errors(location := f"shape {index} of {subject}"):
                shapes.append(_parse_shape(name, element.tag, element.attrib, size_wh, location))
    return Annotation(shapes, class_names, label_size_wh, tags=tags)


def _parse_shape(name: str, kind: str, fields: dict[str, str], size_wh: Size, location: str) -> Shape:
    degrees = parse_number(fields["rotation"]) if "rotation" in fields else 0
    if kind == "box":
        return create_box_shape(name, [parse_number(fields[key]) for key in _CORNERS], location, degrees)
    if kind == "polygon":
        return create_polygon_shape(name, [[point.split(",") for point in fields["points"].split(";")]], location)
    if kind == "ellipse":
        values = [parse_number(fields[key]) for key in ("cx", "cy", "rx", "ry")]
        return create_ellipse_shape(name, values, degrees, location)
    if kind != "mask":
        raise ValueError(f"a {kind} has no area")
    left, top, width, height = (int(parse_number(fields[key])) for key in ("left", "top", "width", "height"))
    runs = list(map(int, fields["rle"].split(",")))  # by row, starting with background
    if width > size_wh[0] + 1 or height > size_wh[1] + 1 or sum(runs) != width * height:
        raise ValueError(f"its run-length mask does not cover {width} x {height} pixels of the image")
    region = np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(height, width)
    return create_region_shape(name, region, left, top, location)
