import io
import os
import struct
import zlib

import av
import cv2
import numpy as np
import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fire_core.errors import LookoutError
from fire_core.vision.images import decode_image, decode_reduced, find_files, read_image, write_image
from fire_core.vision.video import read_frames

RGB = np.zeros((32, 48, 3), np.uint8)
RGB[:16, :16], RGB[16:, 32:] = (250, 20, 20), (20, 20, 250)
NOISE = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)


def encode_with_pillow(source_image, image_format, **options):
    file = io.BytesIO()
    source_image.save(file, image_format, **options)
    return file.getvalue()


def assert_matches_rgb(image, rgb):
    assert image.dtype == np.uint8 and image.shape == rgb.shape
    assert np.abs(image[..., ::-1].astype(int) - rgb).mean() < 4


@pytest.mark.parametrize(
    ("mode", "image_format"),
    [
        *[("RGB", image_format) for image_format in ("JPEG", "PNG", "BMP", "WEBP", "TIFF")],
        *[("RGBA", "PNG"), ("RGBA", "WEBP"), ("P", "PNG"), ("CMYK", "JPEG"), ("CMYK", "TIFF")],
        *[("L", "JPEG"), ("L", "PNG"), ("LA", "PNG")],
    ],
)
def test_every_colour_mode_reads_as_bgr(mode, image_format):
    source_image = PIL.Image.fromarray(RGB).convert(mode, palette=PIL.Image.Palette.ADAPTIVE)
    assert_matches_rgb(
        decode_image(encode_with_pillow(source_image, image_format, quality=95), "x"),
        np.asarray(source_image.convert("RGB")),
    )


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(1, 600), st.integers(-3, 300), st.integers(1, 8), st.sampled_from(["RGB", "L"]))
def test_reduced_jpeg_reports_upright_size_and_keeps_long_side(height, extra_width, orientation, mode):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    content = encode_with_pillow(
        PIL.Image.fromarray(RGB).resize((max(1, height + extra_width), height)).convert(mode), "JPEG", exif=exif
    )
    full_image, (pixels, size_wh) = decode_image(content, "x"), decode_reduced(content, "x", 64)
    assert size_wh == full_image.shape[1::-1]
    assert min(64, max(size_wh)) <= max(pixels.shape[:2]) <= (128 if abs(extra_width) > 8 else max(size_wh))
    assert (
        np.abs(cv2.resize(full_image, pixels.shape[1::-1], interpolation=cv2.INTER_AREA) - pixels.astype(int)).mean()
        < 8
    )


def test_truncated_jpeg_is_rejected_when_reduced():
    content = encode_with_pillow(PIL.Image.fromarray(NOISE).resize((512, 400)), "JPEG")
    with pytest.raises(LookoutError, match="cut short"):
        decode_reduced(content[: len(content) // 2], "x", 64)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_sixteen_bits_are_scaled_not_clipped(suffix):
    image_16_bit = RGB[..., ::-1].astype(np.uint16) * 257
    assert_matches_rgb(decode_image(cv2.imencode(suffix, image_16_bit)[1].tobytes(), "x"), RGB)
    assert_matches_rgb(decode_image(cv2.imencode(suffix, image_16_bit[..., 0])[1].tobytes(), "x"), RGB[..., [2, 2, 2]])


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(("orientation", "stored"), [(2, RGB[:, ::-1]), (3, RGB[::-1, ::-1]), (6, np.rot90(RGB))])
def test_exif_orientation_is_applied(image_format, orientation, stored):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    assert_matches_rgb(decode_image(encode_with_pillow(PIL.Image.fromarray(stored), image_format, exif=exif), "x"), RGB)


@pytest.mark.parametrize("image_format", ["JPEG", "progressive", "PNG", "BMP", "WEBP", "TIFF"])
@pytest.mark.parametrize("fraction", [0, 0.01, 0.5, 0.9])
def test_a_truncated_file_is_refused(image_format, fraction):
    progressive = image_format == "progressive"
    content = encode_with_pillow(
        PIL.Image.fromarray(NOISE), "JPEG" if progressive else image_format, progressive=progressive
    )
    with pytest.raises(LookoutError, match=r"^cut\.img: not a readable"):
        decode_image(content[: int(len(content) * fraction)], "cut.img")


@pytest.mark.parametrize("side", [8001, 10_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side, monkeypatch):
    content = bytearray(encode_with_pillow(PIL.Image.fromarray(RGB), "PNG"))
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    monkeypatch.delattr(cv2, "imdecode")
    with pytest.raises(LookoutError, match="64 megapixels"):
        decode_image(bytes(content), "x")


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.sampled_from(["JPEG", "PNG", "BMP", "WEBP", "TIFF"]), st.integers(0, 200), st.binary(min_size=1, max_size=4))
def test_corrupt_file_decodes_or_raises_lookout_error(image_format, position, replacement):
    content = bytearray(encode_with_pillow(PIL.Image.fromarray(RGB), image_format))
    content[position : position + len(replacement)] = replacement
    try:
        image = decode_image(bytes(content), "x")
    except LookoutError as error:
        assert str(error).startswith("x: ")
    else:
        assert image.dtype == np.uint8 and image.shape[2] == 3


def test_find_files_skips_hidden_files_and_follows_links(tmp_path):
    for name in "set/森林/A.JPG", "set/._A.jpg", "set/.git/b.png", "set/__MACOSX/c.png", "elsewhere/d.png":
        write_image(tmp_path / name, RGB)
    (tmp_path / "set/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "set/circle").symlink_to(tmp_path / "set")
    files = find_files(tmp_path / "set")
    assert files == [tmp_path / "set/linked/d.png", tmp_path / "set/森林/A.JPG"]
    assert np.array_equal(read_image(files[0]), RGB)


def write_video(path, rgb, rotation=0, codec="mpeg4", hflip=False):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=10)
        stream.codec_context.height, stream.codec_context.width = rgb.shape[:2]
        stream.set_display_rotation(rotation, hflip=hflip)
        for _ in range(25):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb), format="rgb24")))
        container.mux(stream.encode())
    return path


def test_read_frames_yields_timestamps(tmp_path):
    video = write_video(tmp_path / "a.mp4", RGB)
    assert [seconds for seconds, _ in read_frames(video)] == pytest.approx(np.arange(25) / 10)
    assert [seconds for seconds, _ in read_frames(video, interval=1)] == pytest.approx([0, 1, 2])


def test_joined_recordings_are_read_to_the_end(tmp_path):
    (tmp_path / "both.ts").write_bytes(write_video(tmp_path / "a.ts", RGB).read_bytes() * 2)
    assert [seconds for seconds, _ in read_frames(tmp_path / "both.ts", interval=1)] == pytest.approx(range(5), abs=0.2)


def test_frames_after_a_damaged_one_are_read_and_the_damage_is_then_reported(tmp_path):
    video = write_video(tmp_path / "a.mp4", RGB, codec="h264")
    with av.open(str(video)) as container:
        offset = [packet.pos for packet in container.demux()][3]
    content = video.read_bytes()
    video.write_bytes(content[:offset] + b"\xff" * 4 + content[offset + 4 :])
    times = []
    with pytest.raises(LookoutError, match="damaged"):
        for seconds, _ in read_frames(video):
            times.append(seconds)
    assert times[-1] > 2


@pytest.mark.parametrize("hflip", [False, True])
@pytest.mark.parametrize("quarter_turns", range(4))
def test_every_display_matrix_is_applied(tmp_path, quarter_turns, hflip):
    expected = RGB.copy()
    expected[:16, 32:] = 20, 250, 20
    stored = np.rot90(expected[:, ::-1] if hflip else expected, -quarter_turns)
    _, image = next(read_frames(write_video(tmp_path / "a.mp4", stored, 90 * quarter_turns, hflip=hflip)))
    assert_matches_rgb(image, expected)


def test_video_metadata_that_is_not_utf8_is_ignored(tmp_path):
    video = write_video(tmp_path / "a.mp4", RGB)
    video.write_bytes(video.read_bytes().replace(b"VideoHandler", b"Vid\xff\xfeHandler").replace(b"Lavf", b"L\xe9vf"))
    assert len(list(read_frames(video))) == 25


def test_link_loops_and_fifos_do_not_stop_the_file_search(tmp_path):
    write_image(tmp_path / "a.png", RGB)
    (tmp_path / "loop").symlink_to("loop")
    os.mkfifo(tmp_path / "pipe.jpg")
    assert find_files(tmp_path) == [tmp_path / "a.png"]


@pytest.mark.parametrize("content", [None, b"", b"not a video", b"ffconcat version 1.0\nfile a.mp4\n"])
def test_unreadable_video_error_contains_path(tmp_path, content):
    write_video(tmp_path / "a.mp4", RGB)
    if content is not None:
        (tmp_path / "bad.mp4").write_bytes(content)
    with pytest.raises(LookoutError, match=r"bad\.mp4: "):
        list(read_frames(tmp_path / "bad.mp4"))
