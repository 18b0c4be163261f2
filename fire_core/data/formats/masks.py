"""Masks: one image file per image, binary, or with a class index or colour in each pixel."""

import posixpath
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import PIL.ImageOps
from numpy.typing import NDArray

from fire_core.data.class_map import ClassNames
from fire_core.data.discovery import Problem, SourceFiles, fold_case, get_mask_stem, get_suffix
from fire_core.data.formats.annotation import (
    Annotation,
    BadLabelError,
    Label,
    Shape,
    Size,
    create_region_shape,
    pair_labels_by_name,
)
from fire_core.documents import MAX_LABEL_BYTES, MAX_SETTINGS_BYTES, read_limited, read_text
from fire_core.errors import LookoutError
from fire_core.vision.images import Image, decode_image, open_header

MIN_PART_PIXELS = 25  # smaller parts are stray brush strokes or compression noise
_MAX_INDEX = 20  # a higher value is a shade of a binary mask
_VOID = 255  # Pascal VOC's value for the rim of an object
_VOID_BGR = (192, 224, 224)  # and its colour

Legend = list[tuple[str, tuple[int, int, int]]]  # class names with their red, green and blue
Regions = list[tuple[str, NDArray[np.bool_]]]  # class names with their pixels


def find_labels(files: SourceFiles, names: ClassNames) -> list[Label | Problem]:
    """Return a label for each mask that has an image's stem."""
    # SegmentationObject numbers instances, not classes.
    masks = [file for file in files.masks if "segmentationobject" not in fold_case(file)]
    legends = {
        posixpath.dirname(file): _read_legend(files.root / file) for file in files.list_by_name("labelmap.txt") if masks
    }
    return pair_labels_by_name(files, masks, partial(_read_annotation, files.root, names, legends), get_mask_stem)


def _read_legend(path: Path) -> Legend:
    """Parse CVAT's lines of `name:red,green,blue::`."""
    lines = read_text(path, MAX_SETTINGS_BYTES).splitlines()
    matches = (re.match(r"([^#:]+):\s*(\d{1,3}),\s*(\d{1,3}),\s*(\d{1,3})", line) for line in lines)
    return [(match[1].strip(), (int(match[2]), int(match[3]), int(match[4]))) for match in matches if match]


def _decode_colour_mask(content: bytes) -> Image | None:
    """Return the BGR pixels, or None for a greyscale mask, whose values are indices."""
    try:
        is_coloured = open_header(content, "the mask").mode in ("RGB", "RGBA", "P")
        return decode_image(content, "the mask") if is_coloured else None
    except LookoutError as error:
        raise BadLabelError(str(error)) from error


def _find_colour_regions(colours: Image, legend: Legend) -> Regions:
    regions = [(name, cv2.inRange(colours, np.array(rgb[::-1]), np.array(rgb[::-1])) > 0) for name, rgb in legend]
    unnamed = colours.any(2) & (colours != _VOID_BGR).any(2) & ~np.any([region for _, region in regions], 0)
    if np.count_nonzero(unnamed) >= MIN_PART_PIXELS:
        raise BadLabelError(f"the colour {','.join(map(str, colours[unnamed][0, ::-1]))} is not in labelmap.txt")
    return [(name, region) for name, region in regions if not _is_background(name)]


def decode_mask(content: bytes) -> NDArray[np.uint8]:
    """Return (H, W) palette indices or grey levels. It uses Pillow, since OpenCV converts indices to colours."""
    try:
        header = open_header(content, "the mask")
        image = PIL.ImageOps.exif_transpose(header)
        if image.mode == "P":
            palette = np.reshape(image.getpalette() or [], (-1, 3))
            # A palette that does not start with black was chosen by an optimiser, and its order means nothing.
            if not palette[:1].any():
                return np.asarray(image)
        if image.mode.startswith("I"):
            wide_values = np.asarray(image)
            return (wide_values >> 8 if wide_values.max() > 255 else wide_values).astype(np.uint8)
        if image.mode in ("1", "L"):
            return np.asarray(image.convert("L"))
        rgba = np.asarray(image.convert("RGBA"))
    except (LookoutError, OSError, ValueError, SyntaxError) as error:
        raise BadLabelError(str(error)) from error
    red, green, blue, alpha = (np.asarray(channel, np.uint8) for channel in cv2.split(rgba))
    levels = np.maximum(np.maximum(red, green), blue)
    if alpha.min() < alpha.max():  # painted on a transparent layer, perhaps in black
        return np.where(alpha > 127, levels, 0) if levels[alpha > 127].any() else alpha
    hues = np.bincount(((red > 127) + 2 * (green > 127) + 4 * (blue > 127)).ravel(), minlength=8)[1:]
    if header.format != "JPEG" and np.count_nonzero(hues >= MIN_PART_PIXELS) > 1:
        raise BadLabelError("the mask has several colours; save it with class indices, in grey or with a palette")
    return levels


def _read_annotation(root: Path, names: ClassNames, legends: dict[str, Legend], file: str, size_wh: Size) -> Annotation:
    content = read_limited(root / file, MAX_LABEL_BYTES)
    legend = legends.get(posixpath.dirname(posixpath.dirname(file)))
    if legend and (colours := _decode_colour_mask(content)) is not None:
        regions, class_names = (
            _find_colour_regions(_resize_mask(colours, size_wh), legend),
            [name for name, _ in legend],
        )
    else:
        regions, class_names = (
            _find_value_regions(_resize_mask(decode_mask(content), size_wh), file, names),
            [*names.by_id.values()],
        )
    shapes = [shape for name, region in regions for shape in _find_components(name, region)]
    if not shapes and any(region.any() for _, region in regions):
        raise BadLabelError(f"no part of the mask has {MIN_PART_PIXELS} pixels, so it is neither object nor negative")
    return Annotation(shapes, class_names, is_mask=True)


def _resize_mask(mask: NDArray[np.uint8], size_wh: Size) -> NDArray[np.uint8]:
    height, width = mask.shape[:2]
    if abs(width * size_wh[1] / (height * size_wh[0]) - 1) > 0.02:
        raise BadLabelError(f"the mask is {width} x {height}, and its image {size_wh[0]} x {size_wh[1]}")
    if (width, height) == size_wh:
        return mask
    return np.asarray(cv2.resize(mask, size_wh, interpolation=cv2.INTER_NEAREST_EXACT))


def _is_background(name: str) -> bool:
    return fold_case(name).strip("_") in ("background", "ignore")


def _find_value_regions(values: NDArray[np.uint8], file: str, names: ClassNames) -> Regions:
    """Return the pixels of each class. Value 0 is background, whether or not the list of names starts with it."""
    names_by_id = names.by_id
    first = 0 if _is_background(names_by_id.get(0, "")) else 1
    by_value = {source_id + first: name for source_id, name in names_by_id.items() if source_id + first > 0}
    present = (np.flatnonzero(cv2.calcHist([values], [0], None, [256], [0, 256]).ravel()[1:]) + 1).tolist()
    if not present:
        return []
    indices = [value for value in present if value != _VOID]
    if not by_value:
        is_indexed = bool(indices) and indices[-1] <= _MAX_INDEX and get_suffix(file) not in (".jpg", ".jpeg")
        raise names.create_mask_error(indices if is_indexed else present[-1:], file, indices[-1] if is_indexed else 1)
    if get_suffix(file) in (".jpg", ".jpeg"):
        if present[-1] < 128:
            raise BadLabelError("JPEG blurs class indices; save the mask as PNG")
    elif indices and (indices[-1] <= _MAX_INDEX or len(present) == 2):
        if unnamed := [value for value in indices if value not in by_value]:
            raise names.create_mask_error(unnamed, file, min(unnamed[-1], _MAX_INDEX))
        return [(by_value[value], values == value) for value in indices]
    if len(by_value) > 1:
        raise names.create_mask_error(present[-1:], file, 1)
    # Binary. Soft or noisy edges are thresholded at half the maximum.
    return [(name, values > present[-1] // 2) for name in by_value.values()]


def _find_components(name: str, region: NDArray[np.bool_]) -> Iterator[Shape]:
    _, parts, statistics, _ = cv2.connectedComponentsWithStats(region.astype(np.uint8), connectivity=8)
    for part in np.flatnonzero(statistics[1:, cv2.CC_STAT_AREA] >= MIN_PART_PIXELS) + 1:
        left, top, width, height = statistics[part, :4].tolist()
        yield create_region_shape(name, parts[top : top + height, left : left + width] == part, left, top, "the mask")
