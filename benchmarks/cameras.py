"""Memory and CPU time of `lookout watch` on many 720p cameras that this process serves on loopback."""

import argparse
import itertools
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import av
import cv2
import httpx
import numpy as np
import psutil

from fire_core.vision.images import Image, encode_image, read_image

SIZE_WH = (1280, 720)
GOP_SECONDS, CLIP_SECONDS = 2, 6
START_TIMEOUT_SECONDS = 180


def encode_stream(photo: Image, codec: str, frame_rate: int) -> list[bytes]:
    """Return the packets of a clip that can loop: `photo` under sensor noise, so that no camera counts as frozen."""
    rng, scene = np.random.default_rng(0), cv2.resize(photo, SIZE_WH)
    noises = (rng.integers(0, 6, (*SIZE_WH[::-1], 3), np.uint8) for _ in range(CLIP_SECONDS * frame_rate))
    images = (np.asarray(cv2.add(scene, noise)) for noise in noises)
    if codec == "mjpeg":
        return [b"--frame\r\n\r\n" + encode_image(image, ".jpg", [cv2.IMWRITE_JPEG_QUALITY, 80]) for image in images]
    encoder = av.CodecContext.create("libx264", "w")
    (encoder.width, encoder.height), encoder.pix_fmt = SIZE_WH, "yuv420p"
    encoder.time_base, encoder.framerate = Fraction(1, frame_rate), Fraction(frame_rate)
    encoder.bit_rate = min(2_000_000, 400_000 * frame_rate)
    encoder.options = {"preset": "superfast", "tune": "zerolatency", "g": str(GOP_SECONDS * frame_rate)}
    frames = (av.VideoFrame.from_ndarray(image, format="bgr24") for image in images)
    return [bytes(packet) for frame in itertools.chain(frames, [None]) for packet in encoder.encode(frame)]


def start_cameras(packets: list[bytes], codec: str, frame_rate: int) -> ThreadingHTTPServer:
    """Serve `packets` in a loop, at `frame_rate`, to every client."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.send_response(200)
            self.send_header("Content-Type", "video/h264" if codec == "h264" else "multipart/x-mixed-replace")
            self.end_headers()
            start_time = time.monotonic()
            with suppress(ConnectionError):
                for index, packet in enumerate(itertools.cycle(packets)):
                    time.sleep(max(0, start_time + index / frame_rate - time.monotonic()))
                    self.wfile.write(packet)

        def log_message(self, *_: object) -> None:
            pass

    ThreadingHTTPServer.request_queue_size = 1024
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server


def read_frame_counts(metrics_port: int) -> list[float]:
    """Return the number of frames that the watcher has processed for each camera."""
    with suppress(httpx.TransportError):
        text = httpx.get(f"http://127.0.0.1:{metrics_port}/metrics", timeout=60, trust_env=False).text
        return list(map(float, re.findall(r"(?m)^lookout_camera_frames_total\{.*\} (\S+)", text)))
    return []


def measure_watcher(process: psutil.Popen, metrics_port: int, camera_count: int, seconds: float) -> str:
    """Wait for a frame of every camera, then return the rate, CPU time and peak memory over `seconds`."""
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    while len(counts := read_frame_counts(metrics_port)) < camera_count:
        if process.poll() is not None or time.monotonic() > deadline:
            sys.exit(f"only {len(counts)} of {camera_count} cameras delivered a frame")
        time.sleep(2)
    start_time, start_cpu_seconds = time.monotonic(), sum(process.cpu_times()[:2])
    time.sleep(seconds)
    frame_count = sum(read_frame_counts(metrics_port)) - sum(counts)
    rate = frame_count / (time.monotonic() - start_time) / camera_count
    cpu_seconds = (sum(process.cpu_times()[:2]) - start_cpu_seconds) / frame_count
    peak_kib = int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0])
    return (
        f"{rate:.2f} frames a second each, {1000 * cpu_seconds:.0f} ms of CPU time a frame "
        f"({camera_count * cpu_seconds:.1f} cores at one a second), peak memory {peak_kib * 1024 / 10**9:.2f} GB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", type=Path, help="what every camera shows")
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--cameras", type=int, default=50)
    parser.add_argument("--codec", choices=("mjpeg", "h264"), default="h264")
    parser.add_argument("--frame-rate", type=int, default=1, help="sent by each camera; one a second is processed")
    parser.add_argument("--seconds", type=float, default=1800, help="the change model's history fills in 1500")
    options = parser.parse_args()

    packets = encode_stream(read_image(options.photo), options.codec, options.frame_rate)
    server = start_cameras(packets, options.codec, options.frame_rate)
    url = f"http://127.0.0.1:{server.server_port}"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        metrics_port = probe.getsockname()[1]
    command = [sys.executable, "-c", "from pipelines.cli.main import main; main()", "watch"]
    command += ["--model", str(options.bundle.absolute()), "--metrics-port", str(metrics_port)]
    with tempfile.TemporaryDirectory() as directory:
        lines = (f"  camera-{index}: {{source: '{url}/{index}'}}\n" for index in range(options.cameras))
        Path(directory, "cameras.yaml").write_text("cameras:\n" + "".join(lines))
        with psutil.Popen(command, cwd=directory, stdout=subprocess.DEVNULL) as process:
            try:
                result = measure_watcher(process, metrics_port, options.cameras, options.seconds)
            finally:
                process.terminate()
    print(f"{options.cameras} {options.codec} cameras of {options.frame_rate} fps: {result}")


if __name__ == "__main__":
    main()
