"""Camera drift: per-frame statistics, their bounded history, and its comparison with earlier days and training data."""

import copy
import sqlite3
import threading
import time
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from fire_core.errors import LookoutError
from fire_core.inference.bundle import BundleInfo
from fire_core.logs import log_message
from fire_core.vision.images import Image, decode_reduced, read_file, resize_long_side

ANALYSIS_SIDE = 256  # px; every frame is measured at this long side, so that resolutions are comparable
MAX_CAMERAS = 256
DATABASE_FILE = "drift.db"
DAY_SECONDS = 86_400
HISTOGRAM_BOUNDS = {
    "brightness": (8, 16, 32, 64, 96, 128, 160, 192, 224),
    "contrast": (4, 8, 16, 24, 32, 48, 64, 96),
    "sharpness": (0.5, 1, 2, 4, 6, 8, 12, 16, 24, 32),
    "top_score": (0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9),
}

_SAMPLE_INTERVAL_SECONDS = 600
_RETENTION_SECONDS = 14 * DAY_SECONDS
_MIN_UNIX_TIME = 946_684_800  # 2000-01-01; smaller times are offsets into a video, with no time of day
_MAX_SUMMARY_IMAGES = 200
_EDGE_GRID_WH = (24, 16)

_TIME_OF_DAY_TOLERANCE_SECONDS = 45 * 60
_RECENT_SECONDS = 2 * 3600
_MIN_RECENT_SAMPLES = 6
_MIN_ANOMALOUS_FRACTION = 0.75
_MIN_DAY_SPAN_SECONDS = 18 * 3600  # a span this long includes daylight
# An upper quantile, so that a lasting fault becomes the reference only once it fills most of the history.
_REFERENCE_QUANTILE = 0.75
_MIN_REFERENCE_CONTRAST = 12  # below it the view is normally featureless, as at night, and a fault is not visible
# Between different days of one tower camera, contrast and sharpness stay above 0.67 of the reference.
_MIN_RATIOS = {"brightness": 0.5, "contrast": 0.6, "sharpness": 0.6}
_NOISE_LEVELS = {"brightness": 10, "contrast": 4, "sharpness": 0.5}  # added to both terms of a ratio
_MIN_VIEW_CORRELATION = 0.22
_MIN_REFERENCE_CORRELATION = 0.5  # among the reference samples; below it the view has no stable structure
_MAX_DETECTION_INCREASE = 0.5

_SCHEMA = """CREATE TABLE IF NOT EXISTS samples (
    camera TEXT, interval_index INTEGER, write_time REAL, model TEXT, time REAL, brightness REAL, contrast REAL,
    sharpness REAL, top_score REAL, has_detection INTEGER, edge_map BLOB, PRIMARY KEY (camera, interval_index)
) WITHOUT ROWID"""
_NUMERIC_COLUMNS = ("time", "brightness", "contrast", "sharpness", "top_score", "has_detection")

TrainingSummary = Mapping[str, Sequence[float]]  # the 5th, 50th and 95th percentile of each image statistic


class FrameStatistics(NamedTuple):
    """Statistics of a frame's grey levels, which range from 0 to 255."""

    brightness: float  # the mean
    contrast: float  # the standard deviation
    sharpness: float  # the mean absolute Laplacian


@dataclass
class CameraDistributions:
    """Histograms of every frame of one camera since the process started. Each has a last bucket for overflow."""

    bucket_counts: dict[str, list[int]] = field(
        default_factory=lambda: {name: [0] * (len(bounds) + 1) for name, bounds in HISTOGRAM_BOUNDS.items()}
    )
    sums: dict[str, float] = field(default_factory=lambda: dict.fromkeys(HISTOGRAM_BOUNDS, 0.0))
    frame_count: int = 0
    detection_frame_count: int = 0
    update_time: float = 0
    interval_index: int | None = None  # of the last stored sample


@dataclass(frozen=True)
class CameraDrift:
    """The assessment of one camera."""

    camera: str
    last_frame_time: float
    has_baseline: bool  # whether earlier days have enough samples at the recent samples' time of day
    reasons: dict[str, str]  # a sentence for each statistic that has drifted
    recent: dict[str, float]
    baseline: dict[str, float]

    @property
    def is_drifting(self) -> bool:
        """Whether any statistic has drifted."""
        return bool(self.reasons)

    def describe(self) -> str:
        """Return the reasons as one line."""
        return "; ".join(self.reasons.values())


def measure_frame(image: Image) -> tuple[FrameStatistics, NDArray[np.uint8]]:
    """Return the statistics of a BGR image, and its absolute Laplacian at ANALYSIS_SIDE."""
    grey = resize_long_side(np.asarray(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)), ANALYSIS_SIDE)
    margin = len(grey) // 10  # cameras overlay text there, which stays sharp when the lens is fogged
    grey = grey[margin : len(grey) - margin]
    mean, deviation = cv2.meanStdDev(grey)
    edges = np.asarray(cv2.convertScaleAbs(cv2.Laplacian(grey, cv2.CV_16S)), np.uint8)
    return FrameStatistics(float(mean[0, 0]), float(deviation[0, 0]), cv2.mean(edges)[0]), edges


def summarize_images(paths: Sequence[Path]) -> dict[str, list[float]]:
    """Return the TrainingSummary of at most 200 evenly spaced `paths`, or {} if there are none."""
    if not paths:
        return {}
    selected = paths[:: -(-len(paths) // _MAX_SUMMARY_IMAGES)]
    rows = [measure_frame(decode_reduced(read_file(path), str(path), ANALYSIS_SIDE).pixels)[0] for path in selected]
    return dict(zip(FrameStatistics._fields, np.percentile(rows, (5, 50, 95), axis=0).T.round(2).tolist(), strict=True))


def get_training_summary(info: BundleInfo) -> dict[str, list[float]]:
    """Return the bundle's TrainingSummary, or {} if it has none or was trained on generated scenes."""
    return info.detector.image_statistics if info.detector and not info.demo else {}


class DriftMonitor:
    """Keeps histograms for up to MAX_CAMERAS cameras, and a sample of each per 10 minutes in SQLite. Thread-safe."""

    def __init__(self, database: Path | None = None) -> None:
        """Store the samples in `database`, which several processes may share, or else in memory."""
        self.untracked_frame_count = 0
        self._database, self._connection = database, None if database else _connect(":memory:")
        self._cameras: OrderedDict[str, CameraDistributions] = OrderedDict()  # least recently updated first
        self._lock, self._database_lock = threading.Lock(), threading.Lock()
        self._last_error = ""

    def record_frame(
        self, camera: str, unix_time: float, image: Image, top_score: float, has_detection: bool, model_name: str
    ) -> FrameStatistics:
        """Add a frame to its camera's histograms and history, and return its statistics. Storage errors are logged."""
        statistics, edges = measure_frame(image)
        interval_index = int(unix_time // _SAMPLE_INTERVAL_SECONDS)
        with self._lock:
            if (distributions := self._track_camera(camera)) is None:
                return statistics
            for name, value in zip(HISTOGRAM_BOUNDS, (*statistics, top_score), strict=True):
                distributions.bucket_counts[name][bisect_left(HISTOGRAM_BOUNDS[name], value)] += 1
                distributions.sums[name] += float(value)
            distributions.frame_count += 1
            distributions.detection_frame_count += bool(has_detection)
            is_sample = unix_time >= _MIN_UNIX_TIME and interval_index != distributions.interval_index
            distributions.interval_index = interval_index
        if is_sample:
            values = (unix_time, *statistics, float(top_score), bool(has_detection), _encode_edge_map(edges))
            self._store_sample(camera, interval_index, (time.time(), model_name, *values))
        return statistics

    def get_distributions(self) -> dict[str, CameraDistributions]:
        """Return a snapshot of each tracked camera's histograms."""
        with self._lock:
            return copy.deepcopy(dict(self._cameras))

    def assess_camera(self, camera: str, training_summary: TrainingSummary) -> CameraDrift | None:
        """Return the assessment of `camera`, or None if it has no samples or the database is unreadable."""
        try:
            with self._database_lock:
                rows = _load_samples(self._get_connection(), camera)
        except (sqlite3.Error, OSError) as error:
            self._log_error(error)
            return None
        return _assess_samples(camera, rows, training_summary) if rows else None

    def _track_camera(self, camera: str) -> CameraDistributions | None:
        """Return the histograms of `camera`. At the limit, it replaces a camera idle for a day, or gets None."""
        now = time.monotonic()
        if camera not in self._cameras:
            if len(self._cameras) >= MAX_CAMERAS:
                if now - next(iter(self._cameras.values())).update_time < DAY_SECONDS:
                    self.untracked_frame_count += 1
                    if self.untracked_frame_count == 1:
                        log_message(f"warning: drift is tracked for at most {MAX_CAMERAS} cameras, not for {camera}")
                    return None
                self._cameras.popitem(last=False)
            self._cameras[camera] = CameraDistributions()
        self._cameras.move_to_end(camera)
        self._cameras[camera].update_time = now
        return self._cameras[camera]

    def _store_sample(self, camera: str, interval_index: int, values: tuple[object, ...]) -> None:
        try:
            with self._database_lock, self._get_connection() as connection:
                row = (camera, interval_index, *values)
                connection.execute(f"INSERT OR REPLACE INTO samples VALUES ({', '.join('?' * len(row))})", row)
                connection.execute("DELETE FROM samples WHERE write_time < ?", (time.time() - _RETENTION_SECONDS,))
            self._last_error = ""
        except (sqlite3.Error, OSError) as error:
            self._log_error(error)

    def _get_connection(self) -> sqlite3.Connection:
        if self._connection is None:
            assert self._database
            self._database.parent.mkdir(parents=True, exist_ok=True)
            self._connection = _connect(self._database)
        return self._connection

    def _log_error(self, error: Exception) -> None:
        if str(error) != self._last_error:
            self._last_error = str(error)
            log_message(f"warning: {self._database}: {error}; the drift history is not being updated")


def assess_database(database: Path, training_summary: TrainingSummary) -> list[CameraDrift]:
    """Return the assessment of each camera that `database` has received a sample of in the last 14 days."""
    try:
        with closing(_connect(database)) as connection:
            query = "SELECT DISTINCT camera FROM samples WHERE write_time >= ? ORDER BY camera"
            cameras = [camera for (camera,) in connection.execute(query, (time.time() - _RETENTION_SECONDS,))]
            samples = ((camera, _load_samples(connection, camera)) for camera in cameras)
            return [_assess_samples(camera, rows, training_summary) for camera, rows in samples if rows]
    except sqlite3.Error as error:
        raise LookoutError(f"{database}: {error}; deleting it restarts the drift history") from error


def _connect(database: Path | str) -> sqlite3.Connection:
    connection = sqlite3.connect(database, timeout=2, check_same_thread=False)
    connection.execute(_SCHEMA)
    connection.execute("CREATE INDEX IF NOT EXISTS samples_by_write_time ON samples (write_time)")
    return connection


def _load_samples(connection: sqlite3.Connection, camera: str) -> list[tuple]:
    """Return the 14 days of samples up to the camera's newest, oldest first, as (model, edge_map, *numbers)."""
    query = f"""SELECT model, edge_map, {", ".join(_NUMERIC_COLUMNS)} FROM samples WHERE camera = ?1
        AND time > (SELECT MAX(time) FROM samples WHERE camera = ?1) - ?2 ORDER BY interval_index"""
    return connection.execute(query, (camera, _RETENTION_SECONDS)).fetchall()


def _encode_edge_map(edges: NDArray[np.uint8]) -> bytes:
    """Return a signature of the view: where edges are stronger than nearby, on a 24x16 grid, as int8."""
    strength = np.log1p(cv2.resize(edges.astype(np.float32), _EDGE_GRID_WH, interpolation=cv2.INTER_AREA))
    detail = strength - cv2.GaussianBlur(strength, (0, 0), 1.5)
    detail -= detail.mean(1, keepdims=True)  # the horizon is the same after a pan
    return np.rint(detail * (127 / max(float(np.abs(detail).max()), 1e-6))).astype(np.int8).tobytes()


def _compute_ratio(name: str, value: float, reference: float) -> float:
    return (value + _NOISE_LEVELS[name]) / (reference + _NOISE_LEVELS[name])


def _assess_samples(camera: str, rows: list[tuple], training_summary: TrainingSummary) -> CameraDrift:
    models, edge_maps, *numbers = zip(*rows, strict=True)
    columns = dict(zip(_NUMERIC_COLUMNS, np.array(numbers, float), strict=True))
    times = columns["time"]
    is_last_day = times > times[-1] - DAY_SECONDS
    pairs = _pair_with_earlier_days(columns, edge_maps, is_last_day)
    has_baseline = len(pairs) >= _MIN_RECENT_SAMPLES
    recent = {name: float(np.median(columns[name][is_last_day])) for name in FrameStatistics._fields}
    baseline: dict[str, float] = {}
    reasons: dict[str, str] = {}
    if has_baseline:
        for name in pairs[0]:
            recent[name], baseline[name] = np.median([pair[name] for pair in pairs], axis=0).tolist()
        reasons = _find_history_drift(pairs, recent, baseline)

    # Scores depend on the model, and detections are rare, so they are compared over whole days of the current model.
    is_current_model = np.array(models) == models[-1]
    score_periods = is_current_model & is_last_day, is_current_model & ~is_last_day
    for output, period in zip((recent, baseline), score_periods, strict=True):
        if output is recent or _spans_day(times[period]):
            output["top_score"] = float(columns["top_score"][period].mean())
            output["detection_fraction"] = float(columns["has_detection"][period].mean())
    if (fraction := recent["detection_fraction"]) - baseline.get("detection_fraction", 1) >= _MAX_DETECTION_INCREASE:
        reasons["detections"] = (
            f"{fraction:.0%} of frames have a detection, up from {baseline['detection_fraction']:.0%}"
        )

    if _spans_day(times[is_last_day]):
        for name in _MIN_RATIOS.keys() & training_summary.keys():
            best, training_low = np.quantile(columns[name][is_last_day], 0.9), training_summary[name][0]
            if _compute_ratio(name, best, training_low) < _MIN_RATIOS[name]:
                reason = f"{name} reaches only {best:.1f}, and 95% of the training images exceed {training_low:.1f}"
                reasons[f"training_{name}"] = reason
    return CameraDrift(camera, float(times[-1]), has_baseline, dict(sorted(reasons.items())), recent, baseline)


def _spans_day(times: NDArray[np.float64]) -> bool:
    return len(times) >= 2 * _MIN_RECENT_SAMPLES and times[-1] - times[0] >= _MIN_DAY_SPAN_SECONDS


def _pair_with_earlier_days(
    columns: dict[str, NDArray[np.float64]], edge_maps: Sequence[bytes], is_last_day: NDArray[np.bool_]
) -> list[dict[str, tuple[float, float]]]:
    """Return (value, reference) by statistic, for the newest two hours of samples that have a usable reference."""
    times = columns["time"]
    signatures = np.frombuffer(b"".join(edge_maps), np.int8).reshape(len(times), -1).astype(np.float32)
    signatures /= np.linalg.norm(signatures, axis=1, keepdims=True).clip(min=1)
    pairs: list[dict[str, tuple[float, float]]] = []
    newest_time = None
    for index in np.flatnonzero(is_last_day)[::-1]:
        if len(pairs) >= _MIN_RECENT_SAMPLES and newest_time - times[index] > _RECENT_SECONDS:
            break
        ages = times[index] - times + _TIME_OF_DAY_TOLERANCE_SECONDS
        is_reference = (ages >= DAY_SECONDS) & (ages % DAY_SECONDS <= 2 * _TIME_OF_DAY_TOLERANCE_SECONDS)
        if not is_reference.any():
            continue
        pair = {
            name: (columns[name][index], np.quantile(columns[name][is_reference], _REFERENCE_QUANTILE))
            for name in FrameStatistics._fields
        }
        if pair["contrast"][1] >= _MIN_REFERENCE_CONTRAST:
            references = signatures[is_reference & (columns["contrast"] >= _MIN_REFERENCE_CONTRAST)]
            correlation = np.quantile(references @ signatures[index], _REFERENCE_QUANTILE)
            pairs.append(pair | {"view_correlation": (correlation, np.square(references.mean(0)).sum())})
            newest_time = newest_time or times[index]
    return pairs


def _find_history_drift(
    pairs: list[dict[str, tuple[float, float]]], recent: dict[str, float], baseline: dict[str, float]
) -> dict[str, str]:
    """Return a reason for each statistic that is anomalous in most of `pairs`."""
    reasons = {
        name: f"{name} is {recent[name]:.1f}, down from {baseline[name]:.1f} at this time on earlier days"
        for name, min_ratio in _MIN_RATIOS.items()
        if np.mean([_compute_ratio(name, *pair[name]) < min_ratio for pair in pairs]) >= _MIN_ANOMALOUS_FRACTION
    }
    correlations, reference_correlations = np.transpose([pair["view_correlation"] for pair in pairs])
    is_moved = (correlations < _MIN_VIEW_CORRELATION) & (reference_correlations >= _MIN_REFERENCE_CORRELATION)
    if not reasons and is_moved.mean() >= _MIN_ANOMALOUS_FRACTION:
        reasons["view"] = f"the view has changed: its correlation with earlier days is {recent['view_correlation']:.2f}"
    return reasons
