import base64
import itertools
import threading
from contextlib import closing

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fire_core.errors import LookoutError
from fire_core.watching import protocols
from fire_core.watching.settings import Camera
from fire_core.watching.streams import Connection
from fire_core.webhook import Cancellation
from tests.watching.fake_camera import (
    encode_h264,
    encode_jpeg,
    encode_mjpeg_part,
    generate_frame,
    serve_http,
    wait_until,
)

MJPEG = "multipart/x-mixed-replace; boundary=frame"


def create_camera(address):
    return Camera(name="tower", source=address, interval=0.01)


def get_tick(frame):
    return sum(int(frame.image[8, 16 * bit + 8, 1] > 100) << bit for bit in range(16))


def open_packets(address):
    return protocols.receive_packets(create_camera(address), Cancellation())


@pytest.mark.parametrize("kind", ["mjpeg", "mjpeg without lengths", "mpegts", "matroska", "flv"])
def test_a_busy_watcher_gets_the_newest_frame_and_not_the_backlog(kind):
    images = [generate_frame(tick) for tick in range(57)]
    if kind == "mjpeg":
        content = b"".join(map(encode_mjpeg_part, images))
    elif kind == "mjpeg without lengths":
        content = b"".join(
            b"--frame\r\ncontent-type: image/jpeg\r\n\r\n%b\r\n" % encode_jpeg(image) for image in images
        )
    else:
        content = encode_h264(images, kind)

    def handle_request(request):
        request.send_reply(Content_Type=MJPEG if "mjpeg" in kind else "application/octet-stream")
        request.wfile.write(content)

    with serve_http(handle_request) as host, closing(Connection(create_camera(f"http://{host}/"))) as connection:
        wait_until(lambda: connection._error)
        assert get_tick(connection.decode_newest_frame()) == 56
        with pytest.raises(LookoutError, match="ended"):
            connection.wait_for_packets(1)


def test_a_slow_stream_gives_each_frame_without_waiting_for_the_next():
    taken = threading.Semaphore(0)

    def handle_request(request):
        request.send_reply(Content_Type=MJPEG)
        for tick in range(3):
            request.wfile.write(encode_mjpeg_part(generate_frame(tick)))
            taken.acquire(timeout=100)

    with serve_http(handle_request) as host, closing(Connection(create_camera(f"http://{host}/"))) as connection:
        for tick in range(3):
            assert connection.wait_for_packets(30) and get_tick(connection.decode_newest_frame()) == tick
            taken.release()


@pytest.mark.parametrize("scheme", ["Basic", "Digest"])
def test_credentials_use_the_challenged_scheme(scheme):
    offered = []

    def handle_request(request):
        offered.append(request.headers["Authorization"])
        if not offered[-1]:
            return request.send_reply(401, b"", WWW_Authenticate=f'{scheme} realm="camera", nonce="1", qop="auth"')
        request.send_reply(content=encode_jpeg(generate_frame()))

    with serve_http(handle_request) as host, closing(open_packets(f"http://admin:p%40ss@{host}/")) as received:
        assert next(received).is_snapshot
    assert {header.split()[0] for header in offered if header} == {scheme}
    assert (base64.b64encode(b"admin:p@ss").decode() in offered[-1]) == (scheme == "Basic")


@pytest.mark.parametrize("variant", ["hls", "concat", "sdp", "redirect to a file", "redirect to a host"])
def test_playlist_or_redirect_opens_no_other_resource(variant, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.ts").write_bytes(encode_h264([generate_frame()] * 5))
    requested = []

    def handle_request(request):
        requested.append(request.path)
        if variant.startswith("redirect"):
            other = f"file://{tmp_path}/private.ts" if "file" in variant else f"http://localhost:{host.split(':')[1]}/b"
            return request.send_reply(302, b"", Location=other)
        request.send_reply(Content_Type="video/mp2t")
        texts = {
            "hls": f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nhttp://{host}/b.ts\n#EXT-X-ENDLIST\n",
            "concat": "ffconcat version 1.0\nfile private.ts\n",
            "sdp": f"v=0\nc=IN IP4 127.0.0.1\nm=video {host.split(':')[1]} RTP/AVP 96\n",
        }
        request.wfile.write(texts[variant].encode())

    with serve_http(handle_request) as host, pytest.raises(LookoutError):
        next(open_packets(f"http://{host}/a"))
    assert requested == ["/a"]


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        ({"status": 401, "content": b""}, "401 Unauthorized"),
        ({"content": b"<html>", "Content_Type": "text/html"}, "a web page"),
        ({"content": b"\0" * 99, "Content_Type": "video/mp4"}, "download"),
        ({"content": np.zeros(2**20, np.uint8).tobytes(), "Content_Type": "image/jpeg"}, "larger than the limit"),
    ],
)
def test_invalid_response_error_omits_url(reply, reason, monkeypatch):
    monkeypatch.setattr(protocols, "MAX_FRAME_BYTES", 2**17)
    with (
        serve_http(lambda request: request.send_reply(**reply)) as host,
        pytest.raises(LookoutError, match=reason) as exception_info,
    ):
        next(open_packets(f"http://admin:hunter2@{host}/?key=hunter2"))
    assert "hunter2" not in str(exception_info.value)


def test_rtsp_error_omits_url():
    with (
        serve_http(lambda request: None) as host,
        pytest.raises(LookoutError, match="cannot be read") as exception_info,
    ):
        next(open_packets(f"RTSP://admin:hunter2@{host}/hunter2"))
    assert "hunter2" not in str(exception_info.value)


@pytest.mark.parametrize(
    ("content_type", "part_header"),
    [
        (MJPEG, b"--frame\r\n\r\n"),
        (MJPEG, b"--frame\r\nContent-Type: image/jpg\r\n\r\n"),
        (MJPEG, b"--frame\r\nContent-Type: image/jpeg; charset=utf-8\r\n\r\n"),
        (MJPEG, b"frame\r\nContent-Type: image/jpeg\r\n\r\n"),
        (MJPEG, b"--other\nContent-Length: 7\n\n"),
        ('Multipart/X-Mixed-Replace;charset=utf-8;boundary="--frame"', b"--frame\r\n\r\n"),
        ("image/jpeg", b"--frame\r\nContent-Type: image/jpeg\r\n\r\n"),
    ],
)
def test_mjpeg_variants_yield_every_frame(content_type, part_header):
    images = [encode_jpeg(generate_frame(tick)) for tick in range(3)]

    def handle_request(request):
        request.send_reply(Content_Type=content_type)
        request.wfile.write(b"".join(part_header + image + b"\r\n" for image in images))

    with serve_http(handle_request) as host:
        assert [packet.content for packet in open_packets(f"http://{host}/")] == images


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.integers(1, 4000))
def test_jpeg_splitter_handles_thumbnails_progressive_scans_and_truncation_at_any_chunk_size(chunk_size):
    plain, thumbnail = encode_jpeg(generate_frame(1)), encode_jpeg(generate_frame(2)[:16, :16])
    with_thumbnail = plain[:2] + b"\xff\xe1" + (len(thumbnail) + 2).to_bytes(2) + thumbnail + plain[2:]
    options = [cv2.IMWRITE_JPEG_PROGRESSIVE, 1, cv2.IMWRITE_JPEG_RST_INTERVAL, 2]
    progressive = cv2.imencode(".jpg", generate_frame(3), options)[1].tobytes()
    content = b"\r\n--frame\r\n\r\n".join([b"", with_thumbnail, plain[:-100], progressive, plain])
    splitter, chunks = protocols.JpegSplitter(), itertools.batched(content, chunk_size, strict=False)
    images = [image for chunk in chunks for image in splitter.feed_bytes(bytes(chunk))]
    assert images == [with_thumbnail, progressive, plain]


@pytest.mark.parametrize("has_headers", [False, True])
def test_close_disconnects_a_stalled_http_camera(has_headers):
    connected, disconnected = threading.Event(), threading.Event()

    def handle_request(request):
        if has_headers:
            request.send_reply(Content_Type=MJPEG)
        connected.set()
        request.rfile.read(1)
        disconnected.set()

    with serve_http(handle_request) as host:
        with closing(Connection(create_camera(f"http://{host}/"))):
            assert connected.wait(60)
        assert disconnected.wait(20)
