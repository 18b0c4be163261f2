"""Playing RTSP, from a small camera on loopback that sends H.264 over RTP in the same TCP connection."""

import base64
import re
import socketserver
import struct
import threading
import time
from contextlib import contextmanager, suppress
from email.parser import BytesParser
from types import SimpleNamespace

import pytest

from fire_core.watching.model import ModelReloader
from fire_core.watching.settings import Camera
from fire_core.watching.watcher import watch_cameras
from tests.watching.fake_camera import (
    LEFT,
    RIGHT,
    encode_h264,
    generate_frame,
    run_watcher,
    wait_until,
    write_fake_bundle,
)

_DESCRIPTION = "v=0\r\ns=tower\r\nt=0 0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=control:video\r\n"
_CREDENTIALS = f"Basic {base64.b64encode(b'admin:hunter2@').decode()}"
_REPLIES = {
    "OPTIONS": "Public: DESCRIBE, SETUP, PLAY\r\n\r\n",
    "DESCRIBE": f"Content-Type: application/sdp\r\nContent-Length: {len(_DESCRIPTION)}\r\n\r\n{_DESCRIPTION}",
    "SETUP": "Session: 1\r\nTransport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n\r\n",
    "PLAY": "Session: 1\r\n\r\n",
}


class RtspCamera(socketserver.StreamRequestHandler):
    """Plays the server's `clip` in a loop, and disconnects when it is replaced."""

    def handle(self):
        with suppress(ConnectionError):
            while line := self.rfile.readline():
                method = line.split()[0].decode()
                headers = BytesParser().parsebytes(b"".join(iter(self.rfile.readline, b"\r\n")))
                if headers["Authorization"] != _CREDENTIALS:
                    self.send_reply("401 Unauthorized", headers, 'WWW-Authenticate: Basic realm="tower"\r\n\r\n')
                    continue
                self.send_reply("200 OK", headers, _REPLIES[method])
                if method == "PLAY":
                    return self.play_clip(self.server.clip)

    def send_reply(self, status, headers, rest):
        self.wfile.write(f"RTSP/1.0 {status}\r\nCSeq: {headers['CSeq']}\r\n{rest}".encode())

    def play_clip(self, clip):
        units, number, frames = re.split(b"\0?\0\0\1", clip)[1:], 0, 0
        while self.server.clip is clip:
            unit = units[number % len(units)]
            packet = struct.pack("!BBHII", 0x80, 96, number % 2**16, 3000 * frames, 1) + unit
            self.wfile.write(struct.pack("!cBH", b"$", 0, len(packet)) + packet)
            number += 1
            if unit[0] & 31 in (1, 5):  # a coded slice
                frames += 1
                time.sleep(0.01)


def test_rtsp_camera_is_reconnected_after_it_disconnects(tmp_path, capsys):
    smoke, fire = (
        encode_h264([generate_frame(i, **patch) for i in range(20)], "h264")
        for patch in ({"smoke": LEFT}, {"fire": RIGHT})
    )
    stop, alerts = threading.Event(), []

    def record_alert(alert):
        alerts.append(alert.to_json())
        server.clip = fire
        if len(alerts) == 2:
            stop.set()

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), RtspCamera) as server:
        server.clip, server.daemon_threads = smoke, True
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        address = f"rtsp://admin:hunter2%40@127.0.0.1:{server.server_address[1]}/stream"
        model = ModelReloader(str(write_fake_bundle(tmp_path / "model")))
        listener = SimpleNamespace(
            report_alert=record_alert, report_state=lambda *_: stop.set()
        )  # a dead camera ends the test
        try:
            watch_cameras([Camera(name="tower", source=address, interval=0.05)], model, listener, stop)
        finally:
            server.shutdown()

    assert [alert["label"] for alert in alerts] == ["smoke", "fire"]
    assert [alert["box"] for alert in alerts] == [pytest.approx(LEFT, abs=2), pytest.approx(RIGHT, abs=2)]
    stderr = capsys.readouterr().err
    assert stderr.count("tower: connected, 320 x 192") == 2 and "trying again" in stderr and "hunter2" not in stderr


@contextmanager
def serve_rtsp(handler, **attributes):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), handler) as server:
        vars(server).update(attributes, daemon_threads=True)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_address[1]}"
        finally:
            server.clip = None
            server.shutdown()


def test_stalled_rtsp_connection_is_closed_before_the_next_one_opens(tmp_path):
    open_connections, peak_counts = set(), []

    class StallingCamera(RtspCamera):
        def play_clip(self, clip):
            open_connections.add(self)
            peak_counts.append(len(open_connections))
            self.server = SimpleNamespace(clip=clip)
            threading.Timer(1, setattr, [self.server, "clip", None]).start()
            super().play_clip(clip)
            self.rfile.read(1)
            open_connections.remove(self)

    model = ModelReloader(str(write_fake_bundle(tmp_path / "model")))
    with serve_rtsp(StallingCamera, clip=encode_h264(map(generate_frame, range(20)), "h264")) as host:
        camera = Camera(name="tower", source=f"rtsp://admin:hunter2%40@{host}/", interval=0.05, dead_after=1)
        with run_watcher([camera], model):
            wait_until(lambda: len(peak_counts) >= 3, 60)
    assert max(peak_counts) == 1


def test_wrong_rtsp_password_is_tried_once(tmp_path):
    attempts = []

    class CountingCamera(RtspCamera):
        def send_reply(self, status, headers, rest):
            attempts.extend(filter(None, [headers["Authorization"]]))
            super().send_reply(status, headers, rest)

    model = ModelReloader(str(write_fake_bundle(tmp_path / "model")))
    with (
        serve_rtsp(CountingCamera) as host,
        run_watcher([Camera(name="tower", source=f"rtsp://admin:wrong@{host}/")], model) as listener,
    ):
        wait_until(lambda: listener.states)
        time.sleep(2)
    assert (listener.states, len(attempts)) == ([("tower", "dead")], 1)
