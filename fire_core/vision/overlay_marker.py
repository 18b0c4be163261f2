"""Mark files that have detections drawn on them, so that they can be rejected as training data."""

import struct
import zlib
from pathlib import Path

import cv2

from fire_core.vision.images import Image, encode_image

OVERLAY_MARKER = "fire-lookout: detections are drawn on this image"  # saved files hold it, so it must not change

_MARKER_BYTES = OVERLAY_MARKER.encode()
_MARKER_SEARCH_BYTES = 256 * 1024  # a metadata editor may insert EXIF and XMP segments before the marker
_PNG_HEADER_BYTES = 33  # the signature and the IHDR chunk


def encode_overlay_image(image: Image, suffix: str = ".jpg", jpeg_quality: int = 95) -> bytes:
    """Encode `image` in the format of `suffix`, with OVERLAY_MARKER as a comment."""
    if suffix.lower() in (".jpg", ".jpeg"):
        content = encode_image(image, suffix, [cv2.IMWRITE_JPEG_QUALITY, jpeg_quality])
        offset = 4 + int.from_bytes(content[4:6])  # JFIF requires its own segment to come first
        return content[:offset] + struct.pack(">HH", 0xFFFE, len(_MARKER_BYTES) + 2) + _MARKER_BYTES + content[offset:]
    content = encode_image(image, suffix)
    if suffix.lower() == ".png":
        chunk = b"tEXtComment\0" + _MARKER_BYTES
        chunk = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        return content[:_PNG_HEADER_BYTES] + chunk + content[_PNG_HEADER_BYTES:]
    return content + _MARKER_BYTES  # BMP, WebP and TIFF declare their extent, and decoders ignore the bytes after it


def write_overlay_image(path: Path, image: Image) -> None:
    """Write `image` to `path`, with OVERLAY_MARKER as a comment."""
    content = encode_overlay_image(image, path.suffix)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def has_overlay_marker(content: bytes) -> bool:
    """Return whether the image file `content` was written by `encode_overlay_image`."""
    return content.find(_MARKER_BYTES, 0, _MARKER_SEARCH_BYTES) >= 0 or content.endswith(_MARKER_BYTES)
