"""The served model, its Prometheus metrics, and its replacement when the champion changes."""

import base64
import copy
import ctypes
import gc
import sys
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from prometheus_client import Counter, Gauge, Histogram
from starlette.exceptions import HTTPException

from fire_core.drift import ANALYSIS_SIDE, DriftMonitor, FrameStatistics
from fire_core.inference.bundle import Bundle
from fire_core.inference.detector import Detector
from fire_core.inference.reloader import BundleReloader
from fire_core.vision.detections import CLASS_NAMES
from fire_core.vision.images import decode_image, decode_reduced, resize_long_side
from pipelines.serving.schemas import DetectRequest
from pipelines.serving.status_messages import SERVING_PREFIX, write_status_message

_POLL_INTERVAL_SECONDS = 0.2

# BentoML collects these from the files that prometheus_client keeps for each process, and not from a registry.
MODEL_VERSION = Gauge(
    "lookout_model_version", "The version being served", multiprocess_mode="mostrecent", registry=None
)
CHAMPION_FAILING = Gauge(
    "lookout_champion_failing", "1 while the champion cannot be loaded", multiprocess_mode="mostrecent", registry=None
)
DETECTIONS = Counter("lookout_detections", "Boxes returned", ["model", "label"], registry=None)
DETECT_SECONDS = Histogram(
    "lookout_detect_seconds",
    "Time spent on an image, without its upload and its wait",
    ["model"],
    buckets=(0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10),
    registry=None,
)


class ServedModel:
    """A loaded bundle. Thread-safe."""

    def __init__(self, directory: Path) -> None:
        """Load and warm up the bundle, so that a broken one fails here and its files are not read again."""
        bundle = Bundle.open(directory)
        self.info, self.directory = bundle.info, bundle.directory
        if self.info.detector:
            self._detector = Detector.load(bundle.directory)
            size = self.info.detector.size
            self._detector.report(np.full((size * 9 // 16, size, 3), 128, np.uint8), masks=True)
            self._tiled_detector = copy.copy(self._detector)  # shares the compiled networks
            self._tiled_detector.tiled = True
        self._duration_histogram = DETECT_SECONDS.labels(self.info.name)
        self._detection_counters = {label: DETECTIONS.labels(self.info.name, label) for label in CLASS_NAMES}

    def detect_image(
        self, request: DetectRequest, drift_monitor: DriftMonitor, cancel_event: threading.Event | None = None
    ) -> tuple[dict[str, Any], FrameStatistics | None]:
        """Return the response body and, if `request` names a camera, the frame's statistics. Update the metrics."""
        if not self.info.detector:
            reason = "has no detector for single images, only a change model, which `lookout watch` runs on a camera"
            raise HTTPException(501, f"{self.info.name} {reason}")
        detector, start_time = self._tiled_detector if request.tiled else self._detector, time.perf_counter()
        image = detector.decode_image(request.image)
        report = detector.report(image, request.threshold, masks=request.masks, cancel_event=cancel_event)
        self._duration_histogram.observe(time.perf_counter() - start_time)
        for detection in report["detections"]:
            self._detection_counters[detection["label"]].inc()
        statistics = None
        if request.camera:
            if max(image.pixels.shape) < min(ANALYSIS_SIDE, max(image.size_wh)):  # reduced too far, for a small model
                image = decode_reduced(request.image, "image", ANALYSIS_SIDE)
            detections, thresholds = report["detections"], detector.thresholds
            has_detection = any(detection["score"] >= thresholds[detection["label"]] for detection in detections)
            top_score = detections[0]["score"] if detections else 0.0
            statistics = drift_monitor.record_frame(
                request.camera, time.time(), image.pixels, top_score, has_detection, self.info.name
            )
        if request.preview:
            report["preview"] = _encode_preview(request.image, request.preview_side)
        return report, statistics


def _encode_preview(content: bytes, long_side: int) -> str:
    """Return the upright image as a JPEG data URL. Browsers show no TIFF, and rotate only some formats."""
    image = decode_image(content, "image")
    if max(image.shape) > long_side:
        image = resize_long_side(image, long_side)
    jpeg = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 88])[1]
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg.tobytes()).decode()}"


class ModelHost:
    """Holds the current model. A new one is loaded first and swapped in atomically, so no request is dropped."""

    model: ServedModel

    def __init__(self, default_directory: Path, link: Path | None) -> None:
        """Serve the target of `link`, or `default_directory` if there is no link or its target fails to load."""
        self._reloader = reloader = BundleReloader(link, ServedModel, write_status_message) if link else None
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._poll_link, args=[reloader], name="follow", daemon=True)
        self._set_model((reloader and reloader.load_if_changed()) or ServedModel(default_directory))
        if link:
            self._thread.start()

    @property
    def load_error(self) -> str | None:
        """Why the champion cannot be loaded, or None."""
        return self._reloader.error if self._reloader else None

    def stop_polling(self) -> None:
        """Stop following the link, and wait for a load in progress."""
        self._stop_event.set()
        if self._thread.is_alive():
            self._thread.join()

    def _poll_link(self, reloader: BundleReloader[ServedModel]) -> None:
        model_reference = weakref.ref(self.model)
        while not self._stop_event.wait(_POLL_INTERVAL_SECONDS):
            self._reload_model(reloader)
            if model_reference() is None:  # the replaced model has finished its last request
                model_reference = weakref.ref(self.model)
                _release_free_memory()

    def _reload_model(self, reloader: BundleReloader[ServedModel]) -> None:
        if model := reloader.load_if_changed():
            self._set_model(model)
        elif reloader.error:
            CHAMPION_FAILING.set(1)

    def _set_model(self, model: ServedModel) -> None:
        MODEL_VERSION.set(model.info.version or 0)
        CHAMPION_FAILING.set(self.load_error is not None)
        self.model = model
        write_status_message(f"{SERVING_PREFIX}{model.info.name}")


def _release_free_memory() -> None:
    """Return freed heap memory to the operating system; glibc would otherwise keep it."""
    gc.collect()
    if sys.platform == "linux":
        with suppress(AttributeError):  # musl has no such call
            ctypes.CDLL(None).malloc_trim(0)
