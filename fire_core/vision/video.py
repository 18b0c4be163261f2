"""Reading and writing the frames of video files."""

from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.container import InputContainer

from fire_core.errors import LookoutError
from fire_core.vision.images import MAX_PIXELS, Image
from fire_core.vision.overlay_marker import OVERLAY_MARKER

VIDEO_SUFFIXES = frozenset({".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".wmv", ".flv"})

# FFmpeg detects the format from the content, and a playlist with a video's name would make it open other URLs.
_CONTAINERS = "mov,matroska,avi,mpeg,mpegts,mpegvideo,asf,flv,h264,hevc"
_CLOCK_RESET_SECONDS = 0.5  # recordings that were joined each restart their timestamps
_TIME_BASE = Fraction(1, 1000)


def read_frames(path: Path, interval: float = 0) -> Iterator[tuple[float, Image]]:
    """Yield upright frames with their seconds since the first, at most one every `interval` seconds."""
    try:
        with path.open("rb") as file, av.open(file, "r", options={"format_whitelist": _CONTAINERS}) as container:
            if not container.streams.video:
                raise LookoutError(f"{path}: contains no video stream")
            stream = container.streams.video[0]
            if stream.codec_context.width * stream.codec_context.height > MAX_PIXELS:
                raise LookoutError(f"{path}: frames are larger than the limit of {MAX_PIXELS // 10**6} megapixels")
            stream.codec_context.thread_type = "AUTO"
            start_time, due_seconds, seconds = None, 0.0, 0.0
            frame_seconds = 1 / float(stream.guessed_rate or 25)
            for index, frame in enumerate(_decode_frames(container, stream)):
                time = index * frame_seconds if frame.time is None else frame.time
                if start_time is None:
                    start_time = time
                elif time - start_time < seconds - _CLOCK_RESET_SECONDS:
                    start_time = time - seconds - frame_seconds
                seconds = time - start_time
                if interval and seconds < due_seconds - 1e-6:
                    continue
                due_seconds = seconds + interval
                yield seconds, convert_upright(frame)
            if start_time is None:
                raise LookoutError(f"{path}: contains no readable frame")
    except av.FFmpegError as error:
        raise LookoutError(f"{path}: not a readable video; it is damaged or cut short") from error
    except OSError as error:
        raise LookoutError(f"{path}: {error.strerror}") from error


def convert_upright(frame: av.VideoFrame) -> Image:
    """Convert `frame` to BGR, and apply its display matrix: a rotation by right angles, with or without mirroring."""
    image = frame.to_ndarray(format="bgr24")
    if (side_data := frame.side_data.get("DISPLAYMATRIX")) is not None:
        # The pixel at (x, y) is displayed at (a x + c y, b x + d y). `frame.rotation` reads a mirror as 180 degrees.
        (a, b), (c, d) = np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)[:2, :2].tolist()
        if abs(b) > abs(a):
            image, a, d = image.swapaxes(0, 1), c, b
        image = image[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
    return np.ascontiguousarray(image, np.uint8)


def has_video_overlay_marker(path: Path) -> bool:
    """Return whether `path` was written by VideoWriter. An unreadable file has no marker."""
    try:
        with path.open("rb") as file, av.open(file, "r", options={"format_whitelist": _CONTAINERS}) as container:
            return OVERLAY_MARKER in container.metadata.values()
    except (av.FFmpegError, OSError):
        return False


def _decode_frames(container: InputContainer, stream: av.VideoStream) -> Iterator[av.VideoFrame]:
    """Yield every decodable frame, and then raise the last packet error, so that it hides no later fire."""
    last_error = None
    for packet in container.demux(stream):
        try:
            yield from stream.decode(packet)
        except av.InvalidDataError as error:
            last_error = error
    if last_error:
        raise last_error


class VideoWriter:
    """Write frames with drawn detections as H.264, marked with OVERLAY_MARKER. The first frame sets the size."""

    def __init__(self) -> None:
        self._container: Any = None
        self._stream: Any = None
        self._pts = -1

    def write(self, path: Path, seconds: float, image: Image) -> None:
        """Append `image` at `seconds` from the start. The first call creates `path`."""
        if self._container is None:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._container = av.open(str(path.absolute()), "w")
            self._container.metadata["comment"] = OVERLAY_MARKER
            self._stream = self._container.add_stream("h264", options={"preset": "veryfast"})
            encoder = self._stream.codec_context
            encoder.height, encoder.width = (side + side % 2 for side in image.shape[:2])  # for 4:2:0
            encoder.time_base = _TIME_BASE
        frame = av.VideoFrame.from_ndarray(image, format="bgr24")
        self._pts = max(self._pts + 1, round(seconds / _TIME_BASE))
        frame.pts, frame.time_base = self._pts, _TIME_BASE
        self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        """Flush the encoder and close the file."""
        if self._container is not None:
            self._container.mux(self._stream.encode())
            self._container.close()
