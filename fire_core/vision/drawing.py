"""Boxes and masks drawn on images, and images laid out in sheets."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from fire_core.vision.detections import CLASS_NAMES, Detections
from fire_core.vision.images import Image, get_size_wh, resize_long_side

CLASS_COLOURS_BGR = ((255, 190, 0), (200, 40, 255))


def draw_detections(
    image: Image, detections: Detections, masks: NDArray[np.bool_] | None = None, *, show_scores: bool = True
) -> Image:
    """Return a copy of `image` with labelled boxes and, if given, tinted (classes, H, W) `masks`."""
    canvas = image.copy()
    if masks is not None:
        for mask, tint in zip(masks, CLASS_COLOURS_BGR, strict=True):
            canvas[mask] = 0.6 * canvas[mask] + 0.4 * np.array(tint)
    thickness = max(1, round(max(image.shape[:2]) / 400))
    font, font_scale, weight = cv2.FONT_HERSHEY_SIMPLEX, max(0.35, thickness / 4), max(1, thickness // 2)
    for box, class_id, score in zip(detections.xyxy, detections.class_ids, detections.scores, strict=True):
        left, top, right, bottom = box.round().astype(int).tolist()
        colour = CLASS_COLOURS_BGR[class_id]
        text = f"{CLASS_NAMES[class_id]} {score:.2f}" if show_scores else CLASS_NAMES[class_id]
        (text_width, text_height), descent = cv2.getTextSize(text, font, font_scale, weight)
        x, y = max(0, min(left, image.shape[1] - text_width)), max(top, text_height + descent)
        cv2.rectangle(canvas, (left, top), (right, bottom), colour, thickness)
        cv2.rectangle(canvas, (x, y - text_height - descent), (x + text_width, y), colour, cv2.FILLED)
        cv2.putText(canvas, text, (x, y - descent // 2), font, font_scale, (0, 0, 0), weight, cv2.LINE_AA)
    return canvas


def draw_thumbnail(image: Image, detections: Detections, size: int = 320, *, show_scores: bool = True) -> Image:
    """Resize `image` to a longer side of `size`, and then draw `detections`, so that the labels stay legible."""
    thumbnail = resize_long_side(image, size)
    return draw_detections(
        thumbnail, detections.rescale_boxes(get_size_wh(image), get_size_wh(thumbnail)), show_scores=show_scores
    )


def build_contact_sheet(images: Sequence[Image], columns: int = 4) -> Image:
    """Arrange `images` in a grid with `columns` columns."""
    cell_height, cell_width = np.max([image.shape[:2] for image in images], axis=0) + 4
    rows = -(-len(images) // columns)
    sheet = np.full((rows * cell_height, min(columns, len(images)) * cell_width, 3), 32, np.uint8)
    for index, image in enumerate(images):
        height, width = image.shape[:2]
        top = index // columns * cell_height + (cell_height - height) // 2
        left = index % columns * cell_width + (cell_width - width) // 2
        sheet[top : top + height, left : left + width] = image
    return sheet


def add_caption(image: Image, text: str) -> Image:
    """Return a copy of `image` with a line of `text` under it."""
    canvas = np.pad(image, ((0, 18), (0, 0), (0, 0)), constant_values=32)
    cv2.putText(canvas, text, (2, len(canvas) - 5), cv2.FONT_HERSHEY_SIMPLEX, 0.4, (230, 230, 230), 1, cv2.LINE_AA)
    return canvas
