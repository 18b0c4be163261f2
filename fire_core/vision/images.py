"""Finding, decoding, encoding and resizing still images."""

import io
import os
import re
import struct
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import PIL.ExifTags
import PIL.Image
import PIL.TiffImagePlugin
import simplejpeg
from numpy.typing import NDArray

from fire_core.errors import LookoutError

Image = NDArray[np.uint8]  # (H, W, 3), BGR, upright

IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff"})
MAX_PIXELS = 64_000_000  # twice an 8K frame
STRIDE = 32  # of the coarsest feature map, so every input side is a multiple of it
PAD_GREY = 114

# Pillow reads the size and the orientation. The pixels come from faster decoders, which are told to ignore both.
_HEADER_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF")

_JPEG_REDUCTION_FACTORS = (8, 4, 2)
_JPEG_END_MARKER = b"\xff\xd9"
_JPEG_DATA_LOSS = re.compile("premature end|bad huffman code|bad arithmetic code|instead of RST", re.IGNORECASE)
_JPEG_FILL_LEVEL = 128  # libjpeg's output for blocks that have no data

_BIG_TIFF_VERSION = 43
_SAMPLE_DEPTHS = (8, 10, 12, 14, 16, 24, 31, 32)  # bits
_MAX_UNIT_VALUE = 2  # floats from 0 to 1 may overshoot after filtering

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"IDAT", b"IEND")
_PNG_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt", b"iCCP")
_PNG_ORIENTATION_CHUNK = re.compile(rb"eXIf|(tEXt|zTXt|iTXt)(XML:com\.adobe\.xmp|Raw profile type exif)\0")

# Pillow warns about unusual metadata and sizes above MAX_PIXELS. The decoder raises LookoutError where it matters.
warnings.filterwarnings("ignore", module=r"PIL\.(Image|TiffImagePlugin)$")
cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)


class DecodedImage(NamedTuple):
    pixels: Image  # may be smaller than the original
    size_wh: tuple[int, int]  # of the upright original


def get_size_wh(image: Image) -> tuple[int, int]:
    """Return the width and height of `image`."""
    return image.shape[1], image.shape[0]


def open_header(content: bytes, name: str) -> PIL.Image.Image:
    """Open an image without decoding its pixels. Raise LookoutError if it has more than MAX_PIXELS."""
    if content.startswith(_PNG_SIGNATURE):
        with suppress(ValueError):  # Pillow reports a truncated file
            content = _strip_png_text(content)
    return _open_with_pillow(content, name)


def _open_with_pillow(content: bytes, name: str) -> PIL.Image.Image:
    size_error = f"{name}: larger than the limit of {MAX_PIXELS // 10**6} megapixels"
    try:
        header = PIL.Image.open(io.BytesIO(content), formats=_HEADER_FORMATS)
    except PIL.Image.DecompressionBombError as error:
        raise LookoutError(size_error) from error
    except (OSError, ValueError) as error:
        size_wh = _read_tiff_size(content)  # Pillow has no mode for colour with 32 bits a channel
        if size_wh is None:
            raise LookoutError(f"{name}: not a readable JPEG, PNG, BMP, WebP or TIFF image") from error
        if size_wh[0] * size_wh[1] > MAX_PIXELS:
            raise LookoutError(size_error) from error
        return PIL.Image.new("1", size_wh)
    if header.width * header.height > MAX_PIXELS:
        raise LookoutError(f"{size_error} ({header.width} x {header.height})")
    return header


def _read_tiff_size(content: bytes) -> tuple[int, int] | None:
    """Return the width and height in a TIFF's first directory, or None if `content` is no TIFF."""
    with suppress(SyntaxError, OSError, ValueError, TypeError, LookupError, OverflowError, struct.error):
        tags = PIL.TiffImagePlugin.ImageFileDirectory_v2(content[: 16 if content[2] == _BIG_TIFF_VERSION else 8])
        file = io.BytesIO(content)
        file.seek(tags.next)
        tags.load(file)
        return abs(int(tags[PIL.ExifTags.Base.ImageWidth])), abs(int(tags[PIL.ExifTags.Base.ImageLength]))
    return None


def decode_image(content: bytes, name: str) -> Image:
    """Decode any colour mode and depth to upright 8-bit BGR, without alpha. `name` is for error messages."""
    return decode_reduced(content, name, None).pixels


def decode_reduced(content: bytes, name: str, long_side: int | None) -> DecodedImage:
    """Decode an image; a JPEG at 1/2, 1/4 or 1/8 of its size, which is faster, if that leaves `long_side` pixels."""
    is_png = content.startswith(_PNG_SIGNATURE)
    try:
        # libpng prints its warnings about metadata chunks to stderr, so it is given none.
        pixel_content = _strip_png_metadata(content) if is_png else content
        header = _open_with_pillow(pixel_content, name)
        orientation = read_orientation(content) if is_png else _get_orientation(header)
        width, height = header.size
        if header.format in ("JPEG", "MPO"):
            factors = (factor for factor in _JPEG_REDUCTION_FACTORS if max(width, height) >= factor * (long_side or 0))
            pixels = _decode_jpeg(content, header, next(factors, 1) if long_side else 1)
            return DecodedImage(
                _apply_orientation(pixels, orientation), (height, width) if orientation >= 5 else header.size
            )
        decoded = _decode_with_opencv(pixel_content)
    except (ValueError, OSError, cv2.error) as error:
        raise LookoutError(f"{name}: not a readable image; it is damaged or cut short") from error
    if PIL.ExifTags.Base.Orientation in getattr(header, "tag_v2", ()):
        orientation = 1  # OpenCV applies a TIFF's own tag regardless of IMREAD_IGNORE_ORIENTATION
    pixels = _apply_orientation(decoded, orientation)
    return DecodedImage(pixels, get_size_wh(pixels))


def _decode_with_opencv(content: bytes) -> Image:
    buffer = np.frombuffer(content, np.uint8)
    decoded = cv2.imdecode(buffer, cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION)
    if decoded is None:  # OpenCV converts the channels of 8-bit and 16-bit images only
        decoded = cv2.imdecode(buffer, cv2.IMREAD_UNCHANGED)
    if decoded is None:
        raise ValueError("OpenCV returned no image")
    channels = np.atleast_3d(decoded)
    channels = channels[..., :3] if channels.shape[2] >= 3 else channels[..., [0, 0, 0]]
    return np.ascontiguousarray(channels if channels.dtype == np.uint8 else _reduce_depth(channels), np.uint8)


def _reduce_depth(values: NDArray[Any]) -> NDArray[Any]:
    """Scale `values` to 0..255. Cameras store 10, 12 or 14 bits in a wider type, and few state it in the file."""
    if values.dtype.kind == "f":
        values = np.nan_to_num(values, posinf=0)
        if values.max() <= _MAX_UNIT_VALUE:
            return np.clip(values * 255 + 0.5, 0, 255)
    elif values.dtype == np.uint16 and not ((values % 257).any() and (values % 256).any()):
        return values >> 8  # widened from 8 bits, so a dark image stays dark
    depth = next((depth for depth in _SAMPLE_DEPTHS if values.max() < 2**depth), _SAMPLE_DEPTHS[-1])
    return np.clip(values * np.float32(2.0 ** (8 - depth)), 0, 255)


def read_orientation(content: bytes) -> int:
    """Return the EXIF or else XMP orientation of a readable image: 1 is upright, and 5 to 8 swap width and height."""
    if content.startswith(_PNG_SIGNATURE):
        # Without decoding, Pillow reads only the chunks before the first IDAT, so later ones are moved there.
        chunks = [chunk for chunk in _split_png_chunks(content) if _is_orientation_chunk(content, chunk)]
        if not chunks:
            return 1
        content = _build_png_header(content, chunks)
    try:
        return _get_orientation(_open_with_pillow(content, "the image"))
    except LookoutError:  # a damaged metadata chunk
        return 1


def _build_png_header(content: bytes, chunks: list[memoryview]) -> bytes:
    return b"".join([_PNG_SIGNATURE, next(_split_png_chunks(content)), *chunks, b"\0\0\0\0IDAT"])


def _is_orientation_chunk(content: bytes, chunk: memoryview) -> bool:
    """Return whether `chunk` of the PNG `content` may state an orientation, and is within Pillow's size limit."""
    with suppress(LookoutError):
        if _PNG_ORIENTATION_CHUNK.match(chunk[4:]):
            _open_with_pillow(_build_png_header(content, [chunk]), "the image")
            return True
    return False


def _strip_png_text(content: bytes) -> bytes:
    """Return a PNG without the text and colour profile chunks, for which Pillow refuses it if they are large."""
    chunks = _split_png_chunks(content)
    kept = (chunk for chunk in chunks if chunk[4:8] not in _PNG_TEXT_CHUNKS or _is_orientation_chunk(content, chunk))
    return b"".join([_PNG_SIGNATURE, *kept])


def _get_orientation(header: PIL.Image.Image) -> int:
    try:
        exif = PIL.Image.Image.getexif(header)  # the PNG subclass's method would decode the pixels
        orientation = exif.get(PIL.ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, TypeError, struct.error):  # damaged EXIF does not make the pixels unusable
        return 1
    return int(orientation) if orientation in range(1, 9) else 1


def _apply_orientation(image: Image, orientation: int) -> Image:
    if orientation >= 5:
        image = np.asarray(cv2.transpose(image), np.uint8)
    flip_code = (None, 1, -1, 0)[(orientation - 1) % 4]  # none, horizontal, both, vertical
    return image if flip_code is None else np.asarray(cv2.flip(image, flip_code), np.uint8)


def _decode_jpeg(content: bytes, header: PIL.Image.Image, factor: int) -> Image:
    """Decode at 1 / `factor` of the stored size. Raise ValueError or OSError if image data is missing.

    OpenCV would print libjpeg's warning, and return an image whose missing part is grey.
    """
    width, height = (-(-side // factor) for side in header.size)
    if not content.endswith(_JPEG_END_MARKER):  # some cameras omit it, and then no image data is missing
        content += _JPEG_END_MARKER
    try:
        minimum_size = {"min_width": width, "min_height": height, "min_factor": factor} if factor > 1 else {}
        return simplejpeg.decode_jpeg(content, "BGR", strict=True, **minimum_size)
    except ValueError as error:
        if _JPEG_DATA_LOSS.search(str(error)):
            raise
    # Pillow accepts padding bytes, unusual header fields and unusual subsampling, and prints nothing.
    image = PIL.Image.open(io.BytesIO(content), formats=("JPEG",))
    image.draft(None, (max(1, header.width // factor), max(1, header.height // factor)))
    pixels = np.asarray(cv2.cvtColor(np.asarray(image.convert("RGB")), cv2.COLOR_RGB2BGR), np.uint8)
    if (pixels[-1, -8:] == _JPEG_FILL_LEVEL).all():  # libjpeg reports only the first warning, which hid this one
        raise ValueError("the last blocks have no data")
    return pixels


def _split_png_chunks(content: bytes) -> Iterator[memoryview]:
    """Yield each chunk up to IEND, with its length, type and CRC. Raise ValueError if `content` is truncated."""
    view, start = memoryview(content), len(_PNG_SIGNATURE)
    while (end := start + 12 + int.from_bytes(view[start : start + 4])) <= len(view):
        yield view[start:end]
        if view[start + 4 : start + 8] == b"IEND":
            return
        start = end
    raise ValueError("the IEND chunk is missing")


def _strip_png_metadata(content: bytes) -> bytes:
    """Return a PNG of only the chunks that define pixels. Raise ValueError if one of those has a wrong CRC."""
    stripped = bytearray(_PNG_SIGNATURE)
    for chunk in _split_png_chunks(content):
        if chunk[4:8] in _PNG_PIXEL_CHUNKS:
            if zlib.crc32(chunk[4:-4]) != int.from_bytes(chunk[-4:]):
                raise ValueError(f"wrong CRC in the {bytes(chunk[4:8])!r} chunk")
            stripped += chunk
    return bytes(stripped)


def read_image(path: Path) -> Image:
    """Read and decode the image at `path`."""
    return decode_image(read_file(path), str(path))


def read_file(path: Path) -> bytes:
    """Return the content of `path`. Raise LookoutError if it cannot be read."""
    try:
        return path.read_bytes()
    except OSError as error:
        raise LookoutError(f"{path}: {error.strerror}") from error


def encode_image(image: Image, suffix: str, encoder_flags: Sequence[int] = ()) -> bytes:
    """Encode `image` in the format of `suffix`, which must be in IMAGE_SUFFIXES."""
    return cv2.imencode(suffix, image, encoder_flags)[1].tobytes()


def write_image(path: Path, image: Image) -> None:
    """Write `image` in the format of the suffix of `path`, creating its parent directories."""
    if path.suffix.lower() not in IMAGE_SUFFIXES:
        raise LookoutError(f"{path}: the name must end in one of {', '.join(sorted(IMAGE_SUFFIXES))}")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encode_image(image, path.suffix))


def walk_files(
    directory: Path, excluded_directories: Iterable[Path] = (), accept_link: Callable[[str], bool] | None = None
) -> Iterator[str]:
    """Yield each file under `directory` as a relative POSIX path, without hidden files, __MACOSX, FIFOs and devices.

    A symbolic link is skipped if `accept_link`, called with its relative path, returns False.
    """

    def walk_directory(path: str, prefix: str, ancestors: frozenset[str]) -> Iterator[str]:
        real_path = os.path.realpath(path)
        if real_path in ancestors:  # directory links are followed, except in a cycle
            return
        try:
            entries = list(os.scandir(path))
        except OSError as error:
            raise LookoutError(f"{path}: {error.strerror}") from error
        for entry in entries:
            if entry.name.startswith(".") or entry.name == "__MACOSX":
                continue
            is_link = entry.is_symlink()
            if is_link and accept_link and not accept_link(prefix + entry.name):
                continue
            # Unlike DirEntry's methods, Path's return False for a link loop instead of raising OSError.
            target = Path(entry.path) if is_link else entry
            if target.is_dir():
                yield from walk_directory(entry.path, f"{prefix}{entry.name}/", ancestors | {real_path})
            elif target.is_file() or not Path(entry.path).exists():  # the reader reports a broken link
                yield prefix + entry.name

    return walk_directory(str(directory), "", frozenset(map(os.path.realpath, excluded_directories)))


def find_files(directory: Path, suffixes: frozenset[str] = IMAGE_SUFFIXES) -> list[Path]:
    """Return the sorted files under `directory` with one of `suffixes`, except hidden ones."""
    return sorted(path for file in walk_files(directory) if (path := directory / file).suffix.lower() in suffixes)


def compute_resized_wh(original_wh: tuple[int, int], long_side: int) -> tuple[int, int]:
    """Return `original_wh` scaled to a longer side of `long_side`."""
    scale = long_side / max(original_wh)
    return max(1, round(original_wh[0] * scale)), max(1, round(original_wh[1] * scale))


def resize_long_side(image: Image, long_side: int) -> Image:
    """Resize `image` to a longer side of `long_side`, keeping its aspect ratio."""
    target_wh = compute_resized_wh(get_size_wh(image), long_side)
    # Bilinear resizing skips pixels past a factor of two, which loses thin plumes. Exact halving averages them, and
    # costs a fraction of INTER_AREA at an arbitrary factor.
    while max(image.shape[:2]) > 2 * long_side and min(image.shape[:2]) > 1:
        half_wh = (image.shape[1] // 2, image.shape[0] // 2)
        image = np.asarray(cv2.resize(image, half_wh, interpolation=cv2.INTER_LINEAR))
    return np.asarray(cv2.resize(image, target_wh, interpolation=cv2.INTER_LINEAR))


def pad_to_stride(image: Image) -> Image:
    """Pad `image` to a multiple of STRIDE at the right and bottom, which keeps box coordinates unchanged."""
    bottom, right = -image.shape[0] % STRIDE, -image.shape[1] % STRIDE
    return np.asarray(cv2.copyMakeBorder(image, 0, bottom, 0, right, cv2.BORDER_CONSTANT, value=(PAD_GREY,) * 3))
