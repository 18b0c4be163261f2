"""The Prometheus metrics of a DriftMonitor, for the service's /metrics and for `lookout watch --metrics-port`."""

from collections.abc import Callable, Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from fire_core.drift import HISTOGRAM_BOUNDS, MAX_CAMERAS, DriftMonitor
from fire_core.errors import LookoutError


class _CameraCollector(Collector):
    """Builds the series at each scrape, so that those of a camera that is no longer tracked disappear."""

    def __init__(self, monitor: DriftMonitor, get_training_summary: Callable[[], dict[str, list[float]]]) -> None:
        self._monitor, self._get_training_summary = monitor, get_training_summary
        self._drift_flags: dict[tuple[str, int | None], bool] = {}  # by camera and its last sample's interval

    def collect(self) -> Iterator[Metric]:
        cameras = self._monitor.get_distributions()
        for name, bounds in HISTOGRAM_BOUNDS.items():
            histogram = HistogramMetricFamily(f"lookout_camera_{name}", f"The {name} of each frame", labels=["camera"])
            upper_bounds = [*map(floatToGoString, bounds), "+Inf"]
            for camera, distributions in cameras.items():
                buckets = list(zip(upper_bounds, accumulate(distributions.bucket_counts[name]), strict=True))
                histogram.add_metric([camera], buckets, distributions.sums[name])
            yield histogram

        frames = CounterMetricFamily("lookout_camera_frames", "Frames processed", labels=["camera"])
        detections = CounterMetricFamily(
            "lookout_camera_detection_frames", "Frames with a detection", labels=["camera"]
        )
        drift = GaugeMetricFamily("lookout_camera_drift", "1 while the camera has drifted", labels=["camera"])
        training_summary, drift_flags = self._get_training_summary(), {}
        for camera, distributions in cameras.items():
            key = camera, distributions.interval_index
            if (is_drifting := self._drift_flags.get(key)) is None:
                assessment = self._monitor.assess_camera(camera, training_summary)
                is_drifting = bool(assessment and assessment.is_drifting)
            drift_flags[key] = is_drifting
            frames.add_metric([camera], distributions.frame_count)
            detections.add_metric([camera], distributions.detection_frame_count)
            drift.add_metric([camera], is_drifting)
        self._drift_flags = drift_flags
        yield from (frames, detections, drift)
        description = f"Frames of cameras past the limit of {MAX_CAMERAS}"
        yield CounterMetricFamily("lookout_camera_untracked_frames", description, self._monitor.untracked_frame_count)


def build_camera_registry(
    monitor: DriftMonitor, get_training_summary: Callable[[], dict[str, list[float]]] = dict
) -> CollectorRegistry:
    """Return a registry with the `lookout_camera_*` metrics of `monitor`."""
    registry = CollectorRegistry()
    registry.register(_CameraCollector(monitor, get_training_summary))
    return registry


def start_metrics_server(monitor: DriftMonitor, port: int) -> int:
    """Serve the metrics of `monitor` on loopback from a daemon thread, and return the port. 0 takes any free port."""
    try:
        server, _ = start_http_server(port, "127.0.0.1", build_camera_registry(monitor))
    except OSError as error:
        raise LookoutError(f"--metrics-port {port}: {error.strerror}") from error
    return server.server_port
