"""Orientation metadata, damaged files, and the overlay marker."""

import io
import struct
import zlib

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest

from fire_core.errors import LookoutError
from fire_core.vision.images import (
    IMAGE_SUFFIXES,
    decode_image,
    decode_reduced,
    encode_image,
    open_header,
    read_orientation,
)
from fire_core.vision.overlay_marker import encode_overlay_image, has_overlay_marker
from fire_core.vision.video import VideoWriter, has_video_overlay_marker
from tests.vision.test_images import assert_matches_rgb, encode_with_pillow, write_video

NOISE = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
SOURCE = PIL.Image.fromarray(NOISE).resize((192, 128))
BGR = np.ascontiguousarray(np.asarray(SOURCE)[..., ::-1])


def insert_png_chunk(content, chunk_type, payload, offset):
    chunk = struct.pack(">I", len(payload)) + chunk_type + payload + struct.pack(">I", zlib.crc32(chunk_type + payload))
    return content[:offset] + chunk + content[offset:]


def encode_with_orientation(storage, orientation):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    xmp = f'<x:xmpmeta><rdf:Description tiff:Orientation="{orientation}"/></x:xmpmeta>'.encode()
    long_exif = b"Exif\0\0II*\0" + struct.pack("<IHHHIII", 8, 1, 0x0112, 4, 1, orientation, 0)
    match storage.split("-"):
        case "PNG", "late":
            return insert_png_chunk(encode_with_pillow(SOURCE, "PNG"), b"eXIf", exif.tobytes()[6:], -12)
        case "PNG", "xmp":
            return insert_png_chunk(
                encode_with_pillow(SOURCE, "PNG"), b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + xmp, 33
            )
        case "TIFF", "xmp":
            return encode_with_pillow(SOURCE, "TIFF", tiffinfo={700: xmp})
        case image_format, "xmp":
            return encode_with_pillow(SOURCE, image_format, xmp=xmp, quality=98)
        case image_format, tag_type:
            return encode_with_pillow(SOURCE, image_format, exif=long_exif if tag_type == "long" else exif, quality=98)


@pytest.mark.parametrize(
    "storage",
    ["PNG-late", *(f"{name}-{kind}" for name in ("JPEG", "PNG", "WEBP", "TIFF") for kind in ("short", "long", "xmp"))],
)
def test_size_and_pixels_follow_the_same_orientation(storage):
    for orientation in range(1, 9):
        reference = SOURCE.copy()
        reference.getexif()[0x0112] = orientation
        expected = PIL.ImageOps.exif_transpose(reference)
        content = encode_with_orientation(storage, orientation)
        assert read_orientation(content) == orientation
        assert_matches_rgb(decode_image(content, "x"), np.asarray(expected))
        assert decode_reduced(content, "x", 48).size_wh == expected.size


def insert_jpeg_padding(content):
    return content.replace(b"\xff\xdb", b"\0\0\0\xff\xdb", 1)


@pytest.mark.parametrize("long_side", [None, 48])
@pytest.mark.parametrize(
    "content",
    [
        encode_with_pillow(SOURCE, "JPEG"),
        encode_with_pillow(SOURCE, "JPEG", progressive=True),
        encode_with_pillow(SOURCE, "JPEG", restart_marker_rows=1),
        encode_with_pillow(SOURCE.convert("L"), "JPEG"),
        insert_jpeg_padding(encode_with_pillow(SOURCE, "JPEG")),
    ],
    ids=["baseline", "progressive", "restart-markers", "grey", "padded"],
)
def test_truncated_jpeg_with_end_marker_is_rejected_silently(content, long_side, capfd):
    with pytest.raises(LookoutError, match=r"^x\.jpg: .*damaged"):
        decode_reduced(content[: len(content) * 2 // 3] + b"\xff\xd9", "x.jpg", long_side)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    "modify",
    [
        insert_jpeg_padding,
        lambda content: content[:-2],
        lambda content: content + b"trailer",
        lambda content: content[:-2] + bytes(40) + content[-2:],
    ],
)
def test_jpeg_with_complete_image_data_is_decoded_silently(modify, capfd):
    content = encode_with_pillow(SOURCE, "JPEG")
    for long_side in None, 48:
        actual, expected = (decode_reduced(each, "x", long_side) for each in (modify(content), content))
        assert np.array_equal(actual.pixels, expected.pixels)
    assert capfd.readouterr().err == ""


def test_png_decoder_prints_nothing(capfd):
    content = encode_with_pillow(SOURCE, "PNG")
    for chunk_type, payload in (b"iCCP", b"p\0\0" + zlib.compress(b"short")), (b"eXIf", b"junk"), (b"sRGB", b"\x09"):
        assert np.array_equal(decode_image(insert_png_chunk(content, chunk_type, payload, 33), "x"), BGR)
    for damaged in content[:500], content[:500] + bytes(20) + content[520:]:
        with pytest.raises(LookoutError, match="damaged"):
            decode_image(damaged, "x")
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("suffix", sorted(IMAGE_SUFFIXES))
def test_overlay_marker_is_detected_and_changes_no_pixel(suffix):
    marked, plain = encode_overlay_image(BGR, suffix), encode_image(BGR, suffix)
    assert has_overlay_marker(marked) and not has_overlay_marker(plain)
    assert np.array_equal(decode_image(marked, "x"), decode_image(plain, "x"))
    PIL.Image.open(io.BytesIO(marked)).verify()


def test_only_written_videos_have_the_overlay_marker(tmp_path):
    writer = VideoWriter()
    writer.write(tmp_path / "drawn.mp4", 0, BGR)
    writer.close()
    assert has_video_overlay_marker(tmp_path / "drawn.mp4")
    assert not has_video_overlay_marker(write_video(tmp_path / "plain.mp4", BGR))


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [(np.uint16, 4), (np.uint16, 16), (np.uint16, 257), (np.float32, 1 / 255), (np.float32, 1), (np.int32, 257)],
)
@pytest.mark.parametrize("channels", [slice(None), [0]])
def test_wide_samples_are_scaled_by_the_bits_that_they_use(dtype, scale, channels):
    values = (BGR[..., channels].astype(float) * scale).astype(dtype)
    for suffix in [".tif", ".png"] if dtype == np.uint16 else [".tif"]:
        actual = decode_image(encode_image(values, suffix), "x")
        assert actual.shape == BGR.shape and np.abs(actual - BGR[..., channels].astype(int)).max() <= 1


def test_dark_image_widened_from_8_bits_stays_dark():
    assert np.array_equal(decode_image(encode_image(BGR.astype(np.uint16) // 20 * 257, ".png"), "x"), BGR // 20)


@pytest.mark.parametrize("keyword", [b"Comment", b"XML:com.adobe.xmp"])
def test_png_with_large_metadata_has_a_header_and_an_orientation(keyword):
    payload = keyword + b"\0\0" + zlib.compress(bytes(2**21))
    content = insert_png_chunk(encode_with_orientation("PNG-short", 6), b"zTXt", payload, 33)
    assert open_header(content, "x").size == SOURCE.size
    assert decode_image(content, "x").shape == (192, 128, 3)
