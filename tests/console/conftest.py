"""A console that runs in a thread, on a real store."""

import threading
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass

import httpx
import numpy as np
import pytest
import uvicorn

from fire_core.events.schema import CameraStatus, EventFrame, StoredEvent, ViewImage, Watcher
from fire_core.events.store import EventStore
from fire_core.vision.images import encode_image
from pipelines.console.app import build_app
from pipelines.serving.launch import open_listener

TOKEN = "correct-horse-battery"
BOX = [400, 200, 440, 230]


def encode_frame(has_plume):
    image = np.full((480, 640, 3), 40, np.uint8)
    if has_plume:
        image[BOX[1] : BOX[3], BOX[0] : BOX[2]] = 240
    return encode_image(image, ".jpg")


@dataclass
class Console:
    store: EventStore
    url: str
    client: httpx.Client

    def add_event(self, event_id, camera="north", start=None, has_frames=True):
        start = start or time.time()
        fields = {"label": "smoke", "score": 0.9, "box": BOX}
        frames = [
            EventFrame(time=start + offset, detections=[fields] * (offset >= 0), jpeg=encode_frame(offset >= 0))
            for offset in (-600, 0, 60) * has_frames
        ]
        fields = fields | {"width": 640, "height": 480, "model": "fake v1", "component": "change"}
        self.store.save_event(StoredEvent(id=event_id, camera=camera, start=start, end=start + 60, **fields), frames)

    def add_camera(self, name, state="ok"):
        now = time.time()
        self.store.save_watcher(Watcher(id="1", host="tower", model="fake v1", start_time=now, is_stopped=False))
        status = CameraStatus(name=name, watcher_id="1", state=state, reason="", last_frame_time=now)
        self.store.save_camera(status, [ViewImage(camera=name, view_key="", time=now, jpeg=encode_frame(False))])


@contextmanager
def run_console(database, token=None):
    with closing(EventStore(database)) as store, open_listener("127.0.0.1", 0) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        config = uvicorn.Config(build_app(store, token), ws="none", log_config=None, timeout_graceful_shutdown=1)
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            with httpx.Client(base_url=url, trust_env=False, verify=False, timeout=60) as client:
                yield Console(store, url, client)
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture
def console(tmp_path):
    with run_console(tmp_path / "events.db") as console:
        yield console


@pytest.fixture
def token_console(tmp_path):
    with run_console(tmp_path / "events.db", TOKEN) as console:
        yield console
