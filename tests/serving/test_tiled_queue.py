"""Tiled requests: their queues, their limits and their cancellation."""

import asyncio
import gc
import threading
import weakref
from concurrent.futures import CancelledError
from functools import partial
from http.client import HTTPConnection

import numpy as np
import PIL.Image
import pytest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from fire_core import Detector
from pipelines.serving import admission
from pipelines.serving.admission import LARGE_IMAGE_SIDE, TiledQueue
from tests.serving import fake_model

SMALL_IMAGE = fake_model.encode_image(fake_model.draw_scene())
LARGE_IMAGE = fake_model.encode_image(PIL.Image.new("L", (LARGE_IMAGE_SIDE + 1, 8)))
TIMEOUT_SECONDS = 60


class FakeRequest:
    """A request whose job blocks until it is cancelled."""

    def __init__(self):
        self.started, self.stopped = threading.Event(), threading.Event()
        self.messages = asyncio.Queue()

    def run_until_cancelled(self, cancel_event):
        self.started.set()
        if cancel_event.wait(TIMEOUT_SECONDS):
            self.stopped.set()

    def submit(self, queue, image):
        return asyncio.create_task(queue.run_job(self.run_until_cancelled, image, self.messages.get))

    async def disconnect(self, task):
        self.messages.put_nowait({"type": "http.disconnect"})
        with pytest.raises(ClientDisconnect):
            await task


def test_large_images_run_one_at_a_time_and_do_not_block_frames():
    async def run_requests():
        queue, running, queued = TiledQueue(), FakeRequest(), FakeRequest()
        running_task = running.submit(queue, LARGE_IMAGE)
        assert await asyncio.to_thread(running.started.wait, TIMEOUT_SECONDS)
        queued_task = queued.submit(queue, LARGE_IMAGE)
        assert await queue.run_job(lambda _: "report", SMALL_IMAGE, asyncio.Queue().get) == "report"

        await queued.disconnect(queued_task)
        started, queued_reference = queued.started, weakref.ref(queued)
        del queued, queued_task
        await asyncio.sleep(0.01)  # the event loop finishes the cancelled tasks
        gc.collect()
        assert queued_reference() is None

        await running.disconnect(running_task)
        assert await queue.run_job(lambda _: "report", LARGE_IMAGE, asyncio.Queue().get) == "report"
        assert running.stopped.is_set() and not started.is_set()

    asyncio.run(run_requests())


def test_full_large_image_queue_returns_503_and_accepts_frames(monkeypatch):
    monkeypatch.setattr(admission, "MAX_QUEUE_BYTES", 100_000)

    async def run_requests():
        queue, running, padded_image = TiledQueue(), FakeRequest(), LARGE_IMAGE + bytes(60_000)
        running_task = running.submit(queue, padded_image)
        assert await asyncio.to_thread(running.started.wait, TIMEOUT_SECONDS)
        with pytest.raises(HTTPException) as raised:
            await FakeRequest().submit(queue, padded_image)
        assert (raised.value.status_code, raised.value.headers) == (503, {"Retry-After": "1"})
        assert await queue.run_job(lambda _: "report", SMALL_IMAGE, asyncio.Queue().get) == "report"
        await running.disconnect(running_task)

    asyncio.run(run_requests())


def test_cancel_event_stops_detector_at_next_tile(tmp_path):
    detector, cancel_event, tile_shapes = (
        Detector.load(fake_model.register_bundle(tmp_path, 1), True),
        threading.Event(),
        [],
    )

    def run_and_cancel(backend, tile, policy):
        tile_shapes.append(tile.shape)
        cancel_event.set()
        return backend(tile, policy)

    detector._backend = partial(run_and_cancel, detector._backend)
    with pytest.raises(CancelledError):
        detector.report(np.zeros((1000, 1000, 3), np.uint8), cancel_event=cancel_event)
    assert tile_shapes == [(128, 128, 3)]


def test_service_answers_frames_during_large_uploads_and_drops_disconnected_ones(service):
    def get_metric(prefix, label=""):
        lines = service.client.get("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(prefix) and label in line)

    count_in_progress = partial(get_metric, "bentoml_service_request_in_progress", '"/detect"')
    count_disconnected = partial(get_metric, "bentoml_service_request_total", '"499"')
    count_completed = partial(get_metric, "lookout_detect_seconds_count")
    disconnected_before, completed_before = count_disconnected(), count_completed()
    # Every cell of its 6,084 tiles is a box, so it takes minutes.
    image = fake_model.encode_image(PIL.Image.new("L", (8000, 8000), 255))
    form = b'--b\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n' + image + b"\r\n--b--\r\n"
    connections = [HTTPConnection("127.0.0.1", service.client.base_url.port) for _ in range(3)]
    for connection in connections:
        connection.request("POST", "/detect?tiled=true", form, {"Content-Type": "multipart/form-data; boundary=b"})
    service.wait_until(lambda: count_in_progress() == 3)
    assert [service.detect(SMALL_IMAGE, tiled=tiled).status_code for tiled in (False, True)] == [200, 200]
    assert count_in_progress() >= 3
    for connection in connections:
        connection.close()
    service.wait_until(lambda: count_disconnected() == disconnected_before + 3)
    assert service.detect(LARGE_IMAGE, tiled=True).status_code == 200
    assert count_completed() == completed_before + 3
