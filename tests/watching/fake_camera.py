"""A fake model that detects coloured patches, and a fake camera and webhook receiver on loopback."""

import io
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import av
import cv2
import numpy as np
import onnx

from fire_core.inference.bundle import CHANGE, Bundle, BundleInfo, Component, Provenance
from fire_core.inference.change import ChangeInfo
from fire_core.inference.file_names import CHANGE_INFO_FILE, CHANGE_ONNX_FILE, ONNX_FILE
from fire_core.watching.watcher import WatchStorage, watch_cameras

LEFT, RIGHT = (32, 48, 80, 96), (224, 96, 288, 160)
IGNITION = 1_700_000_000

# One box around all blue pixels, as smoke, and one around all red pixels, as fire.
_PATCH_FINDER = """
<ir_version: 9, opset_import: ["" : 18]>
patches (uint8[1, height, width, 3] image) => (float[1, 2, 4] boxes, float[1, 2, 2] scores)
<float[3, 2] colours = {1, -1, -1, -1, -1, 1}, float strong = {128}, float[2, 2] classes = {0.9, 0, 0, 0.8},
 int64[1] down = {1}, int64[1] across = {2}, float[4] far_edges = {0, 0, 1, 1}> {
    pixels = Cast<to = 1>(image)
    tint = MatMul(pixels, colours)
    is_patch = Greater(tint, strong)
    patch = Cast<to = 1>(is_patch)
    columns = ReduceMax<keepdims = 0>(patch, down)
    rows = ReduceMax<keepdims = 0>(patch, across)
    left = ArgMax<axis = 1>(columns)
    top = ArgMax<axis = 1>(rows)
    right = ArgMax<axis = 1, select_last_index = 1>(columns)
    bottom = ArgMax<axis = 1, select_last_index = 1>(rows)
    indices = Concat<axis = 1>(left, top, right, bottom)
    edges = Cast<to = 1>(indices)
    corners = Transpose<perm = [0, 2, 1]>(edges)
    boxes = Add(corners, far_edges)
    present = ReduceMax(rows, down)
    scores = Mul(present, classes)
}
"""
# The last channel is 128 plus the amplified difference from the oldest frame.
_BRIGHTENING_FINDER = """
<ir_version: 9, opset_import: ["" : 18]>
brightening (uint8[1, height, width, 15] frames, float[1, 4] ages) => (float[1, rows, columns] logits)
<int64[1] last = {14}, int64[1] channel_axis = {1}, float zero_level = {188}, float scale = {0.1}> {
    pixels = Cast<to = 1>(frames)
    planes = Transpose<perm = [0, 3, 1, 2]>(pixels)
    difference = Gather<axis = 1>(planes, last)
    cells = AveragePool<kernel_shape = [4, 4], strides = [4, 4]>(difference)
    grid = Squeeze(cells, channel_axis)
    centred = Sub(grid, zero_level)
    logits = Mul(centred, scale)
}
"""


def write_fake_bundle(directory, version=None):
    directory.mkdir(parents=True)
    onnx.save(onnx.parser.parse_model(_PATCH_FINDER), directory / ONNX_FILE)
    info = BundleInfo(
        network={"architecture": "patches"},
        size=320,
        enhancement="off",
        suppression={},
        mask_classes=[],
        trained_on=[],
        thresholds={"smoke": 0.5, "fire": 0.5},
        parameters=0,
        gflops=0,
        demo=False,
        data_hash="",
        code_hash="",
        version=version,
    )
    Bundle(directory, info).write_info()
    return directory


def write_fake_change_bundle(directory):
    """Write a bundle whose only component scores each cell by its brightening since the longest lag."""
    change_directory = directory / CHANGE
    change_directory.mkdir(parents=True)
    onnx.save(onnx.parser.parse_model(_BRIGHTENING_FINDER), change_directory / CHANGE_ONNX_FILE)
    (change_directory / CHANGE_INFO_FILE).write_text(ChangeInfo(width=1, size=640, trained_on=[]).model_dump_json())
    provenance = Provenance(data_hash="", code_hash="", trained_on=[])
    component = Component.from_files(directory, change_directory.iterdir(), provenance)
    bundle = Bundle(directory, BundleInfo(components={CHANGE: component}, **provenance.model_dump()))
    bundle.write_info()
    return bundle


def generate_frame(tick=0, smoke=None, fire=None):
    """Return a 320 x 192 image that differs for each `tick` below 2 ** 16."""
    image = np.full((192, 320, 3), 90, np.uint8)
    image[:16, :256] = np.repeat([200 * (tick >> bit & 1) for bit in range(16)], 16)[:, None]
    # Changes in the top rows alone would be a frozen image under a clock overlay.
    image[24:40, :256] = np.repeat([90 + 30 * (tick >> bit & 1) for bit in range(16)], 16)[:, None]
    for box, colour in ((smoke, (255, 0, 0)), (fire, (0, 0, 255))):
        if box:
            image[box[1] : box[3], box[0] : box[2]] = colour
    return image


def encode_jpeg(image):
    return cv2.imencode(".jpg", image)[1].tobytes()


def write_sequence(directory, minutes, smoke=(), fire=()):
    """Write a frame for each of `minutes` from ignition. `smoke` and `fire` list the minutes that show each."""
    directory.mkdir(parents=True)
    for tick, minute in enumerate(minutes):
        image = generate_frame(tick, LEFT if minute in smoke else None, RIGHT if minute in fire else None)
        (directory / f"{IGNITION + 60 * minute}_{60 * minute:+06d}.jpg").write_bytes(encode_jpeg(image))
    return directory


def encode_h264(images, container="mpegts", rate=30):
    content = io.BytesIO()
    with av.open(content, "w", container) as output:
        stream = output.add_stream("h264", rate, options={"preset": "ultrafast", "g": "10"})
        stream.codec_context.width, stream.codec_context.height = 320, 192
        for image in images:
            output.mux(stream.encode(av.VideoFrame.from_ndarray(image, format="bgr24")))
        output.mux(stream.encode())
    return content.getvalue()


def wait_until(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was not met within {timeout} s"
        time.sleep(0.02)
    return result


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        with suppress(ConnectionError):
            self.server.handle_request_callback(self)

    do_POST = do_GET

    def send_reply(self, status=200, content=None, **headers):
        """Send a response. Without `content` it stays open, for a stream."""
        self.send_response(status)
        for name, value in (headers | ({} if content is None else {"Content_Length": len(content)})).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(content or b"")

    def log_message(self, *_):
        pass


@contextmanager
def serve_http(handle_request):
    """Serve `handle_request`, and yield `127.0.0.1:PORT`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.handle_request_callback = handle_request
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class MjpegCamera:
    """`mode` is live, frozen, stalled (connected and silent) or cut."""

    def __init__(self, **patches):
        self.patches, self.mode, self.tick, self.connection_count = patches, "live", 0, 0

    def __call__(self, request):
        if self.mode == "cut":
            return
        self.connection_count += 1
        request.send_reply(Content_Type="multipart/x-mixed-replace; boundary=frame")
        while self.mode != "cut":
            if self.mode == "stalled":  # permanently, as after a cable failure
                request.rfile.read(1)
                return
            self.tick += self.mode == "live"
            request.wfile.write(encode_mjpeg_part(generate_frame(self.tick, **self.patches)))
            time.sleep(0.03)


def encode_mjpeg_part(image):
    content = encode_jpeg(image)
    return b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n" % (len(content), content)


class Receiver:
    def __init__(self, status=200):
        self.status, self.messages, self.attempt_count = status, [], 0

    def __call__(self, request):
        message = json.loads(request.rfile.read(int(request.headers["Content-Length"])))
        status = message.get("status", self.status)
        if status == 200:
            self.messages.append(message)
        self.attempt_count += 1
        request.send_reply(status, b"")


class RecordingListener:
    def __init__(self):
        self.alerts, self.states = [], []

    def report_alert(self, alert):
        self.alerts.append(alert)

    def report_state(self, camera, state, reason):
        self.states.append((camera, state))


@contextmanager
def run_watcher(cameras, model, state_store=None, **storage):
    """Run watch_cameras in a thread, and yield its RecordingListener."""
    listener, stop = RecordingListener(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(watch_cameras, cameras, model, listener, stop, WatchStorage(state_store, **storage))
        try:
            yield listener
        finally:
            stop.set()
            job.result()
