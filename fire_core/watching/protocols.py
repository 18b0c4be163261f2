"""Receiving packets from RTSP and HTTP cameras. Nothing is decoded here, so receiving keeps up with the camera."""

import re
import ssl
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import av
import httpx

from fire_core.errors import LookoutError
from fire_core.watching.settings import Camera
from fire_core.webhook import Cancellation

MAX_FRAME_BYTES = 32 * 2**20
_CONNECT_TIMEOUT_SECONDS = 10
# No playlist format is listed, because FFmpeg would open the files and URLs in it.
_HTTP_CONTAINERS = "mjpeg,mpegts,mpeg,matroska,mov,flv,asf,h264,hevc"
_QUICK_START_OPTIONS = {"fpsprobesize": "0", "analyzeduration": "500000"}

_JPEG_START = b"\xff\xd8\xff"
_START_OF_IMAGE, _END_OF_IMAGE = 0xD8, 0xD9
# Excludes byte stuffing (00), fill bytes (FF), and the markers without a length that occur within image data.
_JPEG_MARKER = re.compile(rb"\xff([^\x00\x01\xd0-\xd7\xff])")


class AuthenticationError(LookoutError):
    """The camera responded with 401 or 403. Repeated attempts can lock the account."""

    def __init__(self, status: int) -> None:
        reason = httpx.codes.get_reason_phrase(status)
        super().__init__(f"it responded with {status} {reason}; check the user name and password")


class StallError(LookoutError):
    """The connection delivered no frame within its timeout."""


@dataclass(frozen=True)
class Packet:
    content: bytes
    is_key: bool = True  # decodable without earlier packets
    codec: str | None = None  # None for a whole image file
    codec_header: bytes | None = None
    is_snapshot: bool = False  # polled, so it may repeat the previous image
    time: float = field(default_factory=time.time)


def receive_packets(
    camera: Camera, cancellation: Cancellation, rtsp_timeouts: tuple[float, float] | None = None
) -> Generator[Packet]:
    """Yield one connection's packets. Errors never quote a library's message, which may contain the password.

    `cancellation` interrupts an HTTP read. PyAV cannot be interrupted, so RTSP needs `rtsp_timeouts`: the seconds to
    open the stream and to read a packet, both `camera.dead_after` by default.
    """
    scheme, _, rest = camera.source.get_secret_value().partition("://")
    address = f"{scheme.lower()}://{rest}"
    try:
        if address.startswith("rtsp"):
            yield from _receive_rtsp(address, camera, rtsp_timeouts or (camera.dead_after, camera.dead_after))
        else:
            yield from _receive_http(address, camera, cancellation)
    except av.HTTPUnauthorizedError:
        raise AuthenticationError(401) from None
    except av.HTTPForbiddenError:
        raise AuthenticationError(403) from None
    except av.ExitError:
        raise StallError("the stream timed out") from None
    except av.FFmpegError as error:
        raise LookoutError(f"the stream cannot be read ({error.strerror})") from None
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            raise LookoutError("its certificate is not trusted; `verify_tls: false` accepts it") from None
        raise LookoutError(f"the connection failed ({type(error).__name__})") from None


def _receive_rtsp(address: str, camera: Camera, timeouts: tuple[float, float]) -> Iterator[Packet]:
    options = {
        "rtsp_transport": "tcp",  # UDP loses packets, and the resulting artifacts resemble smoke
        "protocol_whitelist": "tcp,tls",
        "allowed_media_types": "video",
        "tls_verify": str(int(camera.verify_tls)),
    }
    if ca_file := ssl.get_default_verify_paths().cafile:
        options["ca_file"] = ca_file
    with av.open(address, "r", "rtsp", options | _QUICK_START_OPTIONS, timeout=timeouts) as container:
        yield from _demux_packets(container)


def _receive_http(address: str, camera: Camera, cancellation: Cancellation) -> Iterator[Packet]:
    """Yield a stream's packets, or poll a snapshot. FFmpeg gets only the bytes, so it opens no URL."""
    url = httpx.URL(address)

    def check_host(request: httpx.Request) -> None:
        if request.url.host != url.host:
            raise LookoutError("it redirects to another host; give that address, if you trust it")

    with httpx.Client(
        headers={"Accept-Encoding": "identity", "Cache-Control": "no-cache"},
        timeout=httpx.Timeout(_CONNECT_TIMEOUT_SECONDS, read=None),  # the watcher cancels a stalled read
        verify=camera.verify_tls,
        follow_redirects=True,
        event_hooks={"request": [check_host, cancellation.register_request]},
    ) as client:
        while True:
            request_time = time.monotonic()
            with closing(_send_request(client, url)) as response:
                content_type, body = response.headers.get("content-type", "").lower(), _ResponseBody(response)
                if content_type.startswith("multipart/") or body.peek().lstrip().startswith(b"--"):
                    yield from _split_jpeg_frames(body)
                    return
                if not _is_snapshot(content_type, body):
                    yield from _demux_response(content_type, body, response.headers.get("content-length", ""))
                    return
                content = b"".join(iter(body.read, b""))
                body.raise_error()
            yield Packet(content, is_snapshot=True)
            if cancellation.wait(request_time + camera.interval - time.monotonic()):
                return


def _send_request(client: httpx.Client, url: httpx.URL) -> httpx.Response:
    """GET `url`. Credentials are sent only after the challenge, so that a Digest camera never gets the password."""
    response = client.send(client.build_request("GET", url.copy_with(userinfo=b"")), stream=True)
    if response.is_success:
        return response
    response.close()
    status = response.status_code
    if status == 401 and url.userinfo and client.auth is None:
        uses_digest = "digest" in response.headers.get("www-authenticate", "").lower()
        client.auth = (httpx.DigestAuth if uses_digest else httpx.BasicAuth)(url.username, url.password)
        return _send_request(client, url)
    if status in (401, 403):
        raise AuthenticationError(status)
    raise LookoutError(f"it responded with {status} {httpx.codes.get_reason_phrase(status)}")


class _ResponseBody:
    """A response as a readable file. An error ends the file and is stored, because it cannot propagate through C."""

    def __init__(self, response: httpx.Response) -> None:
        self._chunks = response.iter_raw()
        self._buffer = b""
        self._error: Exception | None = None
        self.bytes_in_frame = 0

    def peek(self) -> bytes:
        try:
            self._buffer = self._buffer or next(self._chunks, b"")
        except httpx.HTTPError as error:
            self._error = error
        return self._buffer

    def read(self, size: int = 2**16) -> bytes:
        if self.bytes_in_frame > MAX_FRAME_BYTES:
            self._error = LookoutError(f"a frame is larger than the limit of {MAX_FRAME_BYTES // 2**20} MiB")
            return b""
        chunk = self.peek()
        chunk, self._buffer = chunk[:size], chunk[size:]
        self.bytes_in_frame += len(chunk)
        return chunk

    def raise_error(self) -> None:
        if self._error:
            raise self._error


class JpegSplitter:
    """Extracts JPEG files from a byte stream by their own markers.

    Cameras get the multipart boundary, Content-Type and Content-Length wrong in many ways, so none of them is used.
    """

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._offset = 0  # where to search for the next marker; 0 between images

    def feed_bytes(self, chunk: bytes) -> Iterator[bytes]:
        """Append `chunk`, and yield each image that it completes."""
        buffer = self._buffer
        buffer += chunk
        while True:
            if not self._offset:
                if (start := buffer.find(_JPEG_START)) < 0:
                    del buffer[:-2]
                    return
                del buffer[:start]
                self._offset = 2
            if not (match := _JPEG_MARKER.search(buffer, self._offset)):
                self._offset = max(self._offset, len(buffer) - 1)
                return
            marker, start, end = match[1][0], match.start(), match.end()
            if marker in (_START_OF_IMAGE, _END_OF_IMAGE):  # a second start means that the image was truncated
                if marker == _END_OF_IMAGE:
                    yield bytes(buffer[:end])
                del buffer[:start]
                self._offset = 0
            elif len(buffer) < end + 2:
                self._offset = start
                return
            else:  # skip the segment, which may contain an EXIF thumbnail with its own markers
                self._offset = end + int.from_bytes(buffer[end : end + 2])


def _split_jpeg_frames(body: _ResponseBody) -> Iterator[Packet]:
    splitter = JpegSplitter()
    for chunk in iter(body.read, b""):
        for content in splitter.feed_bytes(chunk):
            body.bytes_in_frame = 0
            yield Packet(content)
    body.raise_error()


def _is_snapshot(content_type: str, body: _ResponseBody) -> bool:
    if content_type.startswith("video/"):
        return False
    return content_type.startswith("image/") or body.peek().startswith(b"\xff\xd8")


def _demux_response(content_type: str, body: _ResponseBody, content_length: str) -> Iterator[Packet]:
    if "mpegurl" in content_type or "dash+xml" in content_type or body.peek().startswith(b"#EXTM3U"):
        raise LookoutError("it sends an HLS or DASH playlist, which is not followed; give its RTSP or MJPEG address")
    if content_type.startswith("text/html"):
        raise LookoutError("it sends a web page; give the address of the stream or the snapshot itself")
    if content_length.isdecimal() and int(content_length) < 10**9:  # some live streams declare a huge length
        raise LookoutError("it sends a file, not an image or a live stream; download a video to watch it")
    options = {"format_whitelist": _HTTP_CONTAINERS, "protocol_whitelist": "none"} | _QUICK_START_OPTIONS
    try:
        with av.open(body, "r", None, options) as container:
            for packet in _demux_packets(container):
                body.raise_error()
                body.bytes_in_frame = 0
                yield packet
    finally:
        body.raise_error()


def _demux_packets(container: Any) -> Iterator[Packet]:
    if not container.streams.video or container.streams.video[0].codec_context is None:
        raise LookoutError("it sends no video that can be decoded")
    stream = container.streams.video[0]
    codec, header = stream.codec_context.name, stream.codec_context.extradata
    for packet in container.demux(stream):
        if packet.size:
            content = bytes(packet)
            yield Packet(content) if codec == "mjpeg" else Packet(content, packet.is_keyframe, codec, header)
