"""Generated camera views, and a fake detector that runs the watcher's alert rule on them."""

from functools import cache
from types import SimpleNamespace

import cv2
import numpy as np

from fire_core.vision.detections import Detections
from fire_core.watching.model import WatchModel
from fire_core.watching.settings import Camera
from fire_core.watching.streams import Frame
from fire_core.watching.watcher import CameraMonitor, WatchStorage
from tests.watching.fake_camera import RecordingListener


@cache
def generate_landscape(seed, width=320, height=240):
    """Return a plain sky over random terrain. All seeds share the horizon, as the views of one tower do."""
    rng = np.random.default_rng(seed)
    layers = [rng.normal(0, cell + 6, (height // cell, width // cell)) for cell in (3, 8, 20)]
    grey = 110 + sum(cv2.resize(layer, (width, height), interpolation=cv2.INTER_CUBIC) for layer in layers)
    grey[: height // 3] = 200
    return cv2.cvtColor(grey.clip(0, 255).astype(np.uint8), cv2.COLOR_GRAY2BGR)


def add_sensor_noise(image, seed):
    return (image + np.random.default_rng(seed).normal(0, 3, (*image.shape[:2], 1))).clip(0, 255).astype(np.uint8)


def add_plume(image, box=(160, 120, 184, 144)):
    """Return `image` with `box` brightened, which the fake change model detects and the fake detector does not."""
    result = image.copy()
    result[box[1] : box[3], box[0] : box[2]] = cv2.add(image[box[1] : box[3], box[0] : box[2]], (70, 70, 70, 0))
    return result


def collect_alerts(frames, times=None, is_demo=False, is_live=True, change_detector=None, storage=None, **settings):
    """Return (frame index, alert) for `frames` of (image, smoke boxes). `is_live` adds sensor noise to each."""
    camera, listener = Camera(name="tower", source="rtsp://127.0.0.1/stream", **settings), RecordingListener()
    info = SimpleNamespace(
        name="fake",
        demo=is_demo,
        detector=SimpleNamespace(thresholds={"smoke": 0.5, "fire": 0.5}, f1_thresholds={}),
        components=["detector", "change"],
        alert_thresholds={},
    )
    model = WatchModel(info, lambda *_, **__: Detections.from_arrays(boxes, [0] * len(boxes)), change_detector)
    monitor = CameraMonitor(camera, SimpleNamespace(get_model=lambda: model), listener, storage or WatchStorage())
    indices = []
    for index, (image, boxes) in enumerate(frames):  # noqa: B007 (the fake detector reads `boxes`)
        frame = Frame(times[index] if times else index, add_sensor_noise(image, index) if is_live else image)
        monitor.process_frame(frame, frame.time)
        indices += [index] * (len(listener.alerts) - len(indices))
    monitor.close()
    return list(zip(indices, listener.alerts, strict=True))


def collect_alert_indices(frames, *arguments, **settings):
    return [index for index, _ in collect_alerts(frames, *arguments, **settings)]
