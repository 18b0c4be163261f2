"""Small copies of stored frames, so that a list does not send whole frames to a phone."""

from collections.abc import Sequence

import cv2
import numpy as np

from fire_core.vision.images import decode_image, decode_reduced, encode_image, resize_long_side

_REDUCED_SIDE = 640
_THUMBNAIL_WH = (144, 108)
_BOX_MARGIN = 2  # a close-up's side, relative to its box
_JPEG_FLAGS = (cv2.IMWRITE_JPEG_QUALITY, 85)


def reduce_image(jpeg: bytes) -> bytes:
    """Return `jpeg` with a long side of _REDUCED_SIDE."""
    image = decode_reduced(jpeg, "the frame", _REDUCED_SIDE).pixels
    return encode_image(resize_long_side(image, _REDUCED_SIDE), ".jpg", _JPEG_FLAGS)


def crop_close_up(jpeg: bytes, box: Sequence[float]) -> bytes:
    """Return a thumbnail of the region around `box`, which is xyxy in pixels of `jpeg`."""
    image = decode_image(jpeg, "the frame")
    image_wh, corners = np.array(image.shape[1::-1]), np.reshape(box, (2, 2))
    scale = max(0.5, *(_BOX_MARGIN * (corners[1] - corners[0]) / _THUMBNAIL_WH))
    crop_wh = np.minimum(np.multiply(_THUMBNAIL_WH, scale), image_wh).astype(int)
    left, top = np.clip(corners.mean(0) - crop_wh / 2, 0, image_wh - crop_wh).astype(int)
    crop = image[top : top + crop_wh[1], left : left + crop_wh[0]]
    return encode_image(resize_long_side(crop, _THUMBNAIL_WH[0]), ".jpg", _JPEG_FLAGS)
