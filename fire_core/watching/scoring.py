"""Scoring a bundle on clips with the watcher's own code: the model runs once, and the alert rule for each threshold."""

import json
import math
import shutil
import statistics
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import SecretStr
from scipy.special import betaincinv, expit, gammaincinv, logit

from fire_core.data.clip import Clip
from fire_core.fingerprint import compute_digest, fingerprint_code
from fire_core.inference.bundle import CHANGE, DETECTOR, Bundle
from fire_core.inference.change import MIN_LOGIT
from fire_core.inference.openvino_backend import resolve_precision
from fire_core.logs import show_progress
from fire_core.storage import open_atomic
from fire_core.vision.detections import CLASS_NAMES, Detections, compute_pairwise_iou
from fire_core.vision.images import read_image
from fire_core.watching.model import Thresholds, WatchModel, override_thresholds
from fire_core.watching.settings import Camera
from fire_core.watching.streams import Frame
from fire_core.watching.tracker import CameraTracker, Event, Observation
from fire_core.watching.watcher import FrameObserver

DEADLINES = (300, 600, 1800)  # seconds from ignition
SECONDS_PER_DAY = 86_400
DETECTOR_FLOOR = 0.05
MAX_CURVE_RATE = 50  # false alerts per camera-day; lower thresholds are useless, and slow to replay

_PLUME_BOX_COUNT = 3  # later boxes cover so much of the frame that an unrelated alert would touch them
_PLUME_MARGIN = 12 / 640  # of the frame's longer side
_CURVE_LOGIT_OFFSETS = np.arange(-30, 31) / 5
_MAX_CACHED_MODEL_COUNT = 32


@dataclass(frozen=True, eq=False)
class ClipDetections:
    """The observations of one clip, down to the components' score floors."""

    clip: Clip
    camera: Camera
    observations: list[Observation]
    _replays: dict[tuple[int, ...], list[tuple[Observation, Event]]] = field(default_factory=dict, init=False)

    @cached_property
    def scores(self) -> dict[str, NDArray[np.float32]]:
        """The scores of all boxes, by threshold key."""
        boxes = [observation.detections for observation in self.observations]
        return {
            name: np.concatenate([part.scores[part.class_ids == class_id] for part in boxes])
            for class_id, name in enumerate(CLASS_NAMES)
        } | {CHANGE: np.concatenate([observation.changes.scores for observation in self.observations])}

    @property
    def negative_seconds(self) -> float:
        """The sampled frames before ignition times the median gap, so that outages do not lower a rate."""
        times = np.array([observation.time for observation in self.observations])
        return float(np.median(np.diff(times)) * (times < self.clip.ignition_time).sum()) if len(times) > 1 else 0

    def replay_events(self, thresholds: Thresholds) -> list[tuple[Observation, Event]]:
        """Return each event that the alert rule starts at `thresholds`, with its observation."""
        key = tuple(int((scores >= thresholds.get(name, np.inf)).sum()) for name, scores in self.scores.items())
        if key not in self._replays:  # thresholds that keep the same boxes give the same events
            tracker = CameraTracker(self.camera)
            self._replays[key] = [
                (observation, event)
                for observation in (self.observations if any(key) else ())
                for event in tracker.process_observation(observation.apply_thresholds(thresholds))
            ]
        return self._replays[key]


def detect_clips(
    bundle: Bundle,
    clips: Sequence[Clip],
    cache_directory: Path | None = None,
    tiled: bool = False,
    cameras: Sequence[Camera] | None = None,
) -> list[ClipDetections]:
    """Run each component of `bundle` on `clips`, or read its stored result from `cache_directory`.

    `cameras` has the settings for each clip; by default, those of a camera that cameras.yaml does not list.
    """
    cameras = cameras or [Camera(name=clip.name, source=SecretStr(str(clip.images[0].parent))) for clip in clips]
    by_component = [
        _load_observations(bundle, name, list(zip(clips, cameras, strict=True)), cache_directory, tiled)
        for name in (DETECTOR, CHANGE)
        if name in bundle.info.components and clips
    ]
    return [
        ClipDetections(
            clip,
            camera,
            [replace(first, changes=last.changes) for first, last in zip(parts[0], parts[-1], strict=True)],
        )
        for clip, camera, *parts in zip(clips, cameras, *by_component, strict=True)
    ]


def _load_observations(
    bundle: Bundle, component: str, clips: list[tuple[Clip, Camera]], cache_directory: Path | None, tiled: bool
) -> list[list[Observation]]:
    load_model, results = cache(partial(WatchModel.load, bundle, tiled, (component,))), []
    directory = cache_directory and _open_model_cache(cache_directory, bundle, component, tiled)
    for clip, camera in show_progress(clips, f"Running the {component} component on footage"):
        # Zones refer to files and to stored frame sizes, which the key does not cover.
        is_cached = directory and not (camera.ignore or camera.views)
        key = compute_digest(repr((clip.times, camera.interval, camera.window, camera.threshold)), *clip.digests)
        file = directory / f"{key}.json" if directory and is_cached else None
        if file and file.exists():
            results.append([_parse_observation(row) for row in json.loads(file.read_bytes())])
            continue
        results.append(_observe_clip(clip, camera, load_model()))
        if file:
            with open_atomic(file) as output:
                output.write(json.dumps(list(map(asdict, results[-1])), default=np.ndarray.tolist).encode())
    return results


def _open_model_cache(root: Path, bundle: Bundle, component: str, tiled: bool) -> Path:
    """Return the directory for one component's results, and delete those of the least recently used ones."""
    detector = bundle.info.detector if component == DETECTOR else None
    settings = detector and (resolve_precision(detector.precision), tiled, min(detector.thresholds.values()))
    code = fingerprint_code(f"{__name__}:{_observe_clip.__name__}")
    digests = [part.digest for part in bundle.info.select_components(component).values()]
    directory = root / compute_digest(*digests, repr(settings), code)
    directory.mkdir(parents=True, exist_ok=True)
    directory.touch()
    with suppress(FileNotFoundError):  # deleted by another process
        for unused in sorted(root.iterdir(), key=lambda path: path.stat().st_mtime)[:-_MAX_CACHED_MODEL_COUNT]:
            shutil.rmtree(unused, ignore_errors=True)
    return directory


def _parse_observation(row: dict[str, Any]) -> Observation:
    row |= {key: Detections.from_arrays(**row[key]) for key in ("detections", "changes")}
    row["size_wh"] = tuple(row["size_wh"])
    return Observation(**row)


def _observe_clip(clip: Clip, camera: Camera, model: WatchModel) -> list[Observation]:
    own_thresholds = override_thresholds(model.info.detector.thresholds if model.info.detector else {}, camera)
    floor, observer = min([DETECTOR_FLOOR, *own_thresholds.values()]), FrameObserver(camera)
    observations: list[Observation] = []
    for time, file in zip(clip.times, clip.images, strict=True):
        if not observations or time - observations[-1].time >= camera.interval - 1e-3:
            observations.append(observer.observe_frame(Frame(float(time), read_image(file)), model, floor))
    return observations


@dataclass(frozen=True)
class ClipScore:
    """The alerts of one clip at one set of thresholds."""

    clip: Clip
    frame_count: int
    has_fire: bool  # False for an ignition whose plume has no box, in a source that has boxes
    delay: float | None  # seconds from ignition to the first alert on the plume
    false_alert_count: int  # before ignition
    negative_seconds: float
    alerts: list[dict[str, Any]]


def score_clips(clip_detections: Sequence[ClipDetections], thresholds: Thresholds) -> list[ClipScore]:
    """Replay the alert rule on each clip at `thresholds`, and compare the alerts with its ignition time and boxes."""
    boxed_sources = {_get_source_name(entry.clip) for entry in clip_detections if entry.clip.boxes}
    return [_score_clip(entry, thresholds, _get_source_name(entry.clip) in boxed_sources) for entry in clip_detections]


def _get_source_name(clip: Clip) -> str:
    return clip.name.partition("/")[0]


def _score_clip(detections: ClipDetections, thresholds: Thresholds, needs_box: bool) -> ClipScore:
    clip, alerts, false_alert_count, delays = detections.clip, [], 0, []
    has_ignition, plume = math.isfinite(clip.ignition_time), _get_plume_box(clip)
    has_fire = has_ignition and (plume is not None or not needs_box)
    for observation, event in detections.replay_events(override_thresholds(thresholds, detections.camera)):
        seconds, box = round(observation.time - clip.ignition_time, 3), event.detection.xyxy[0]
        is_on_plume = None if plume is None else bool((box[:2] <= plume[2:]).all() and (box[2:] >= plume[:2]).all())
        false_alert_count += seconds < 0
        if has_fire and seconds >= 0 and is_on_plume is not False:
            delays.append(seconds)
        alerts.append(
            {"camera": detections.camera.name, "time": round(observation.time, 3), **event.detection.to_json()[0]}
            | dict(zip(("width", "height"), observation.size_wh, strict=True))
            | {"component": event.component, "from_ignition": seconds if has_ignition else None}
            | {"on_plume": is_on_plume and seconds >= 0}
        )
    frame_count, delay = len(detections.observations), min(delays, default=None)
    return ClipScore(clip, frame_count, has_fire, delay, false_alert_count, detections.negative_seconds, alerts)


def count_repeated_dismissals(clip_detections: Sequence[ClipDetections], thresholds: Thresholds) -> int:
    """Return the number of clips in which the change model reaches its threshold on a box that a person dismissed."""

    def is_repeated(clip: Clip, observation: Observation) -> bool:
        dismissed = clip.dismissed_boxes.get(bisect_left(clip.times, observation.time))
        changes = observation.apply_thresholds(thresholds).changes
        return dismissed is not None and bool(compute_pairwise_iou(changes.xyxy, dismissed).any())

    return sum(any(is_repeated(entry.clip, item) for item in entry.observations) for entry in clip_detections)


def _get_plume_box(clip: Clip) -> NDArray[np.float64] | None:
    """Return the union of the boxes of the first labelled frames, widened by _PLUME_MARGIN."""
    boxes = [xyxy for _, xyxy in sorted(clip.boxes.items()) if len(xyxy)][:_PLUME_BOX_COUNT]
    if not boxes:
        return None
    xyxy, margin = np.concatenate(boxes, dtype=np.float64), _PLUME_MARGIN * max(clip.size_wh)
    return np.concatenate([xyxy[:, :2].min(0) - margin, xyxy[:, 2:].max(0) + margin])


def summarize_scores(scores: Sequence[ClipScore]) -> dict[str, Any]:
    """Return the totals of `scores` as JSON. `time_to_detection` is the median over the detected fires.

    The 95% intervals are exact: Clopper-Pearson for counts of fires, and Poisson for the false alert rate.
    """
    delays = [score.delay for score in scores if score.delay is not None]
    fire_count, false_count = sum(score.has_fire for score in scores), sum(score.false_alert_count for score in scores)
    days = sum(score.negative_seconds for score in scores) / SECONDS_PER_DAY
    counts = {str(deadline): sum(delay <= deadline for delay in delays) for deadline in DEADLINES}
    false_interval = gammaincinv(false_count, 0.025) if false_count else 0, gammaincinv(false_count + 1, 0.975)
    return {
        "fires": fire_count,
        "detected": len(delays),
        "detected_within": counts,
        "time_to_detection": statistics.median(delays) if delays else None,
        "false_alerts": false_count,
        "camera_days": days,
        "false_alerts_per_camera_day": false_count / days if days else None,
        "intervals": {
            "detected_within": {key: _compute_count_interval(count, fire_count) for key, count in counts.items()},
            "false_alerts_per_camera_day": [float(bound / days) for bound in false_interval] if days else None,
        },
    }


def _compute_count_interval(count: int, total: int) -> list[float]:
    lower = betaincinv(count, total - count + 1, 0.025) if count else 0
    upper = betaincinv(count + 1, total - count, 0.975) if count < total else 1
    return [float(lower * total), float(upper * total)]


def compute_curve(clip_detections: Sequence[ClipDetections], thresholds: Thresholds) -> list[dict[str, Any]]:
    """Return the summary at `thresholds` and at higher and lower ones, which are shifted together in logit space.

    `threshold` is the change model's, or else the detector's for smoke. Beside a change model, the detector's are only
    raised: its false alerts would otherwise hide the change model's curve.
    """
    curve: list[dict[str, Any]] = []
    for offset in _CURVE_LOGIT_OFFSETS[::-1]:
        shifted = dict(thresholds)
        for key, value in thresholds.items():
            if offset > 0 or (offset < 0 and (key == CHANGE or CHANGE not in thresholds)):
                shifted[key] = float(expit(logit(value) + offset))
        threshold, floor = (
            (shifted[CHANGE], expit(MIN_LOGIT)) if CHANGE in shifted else (shifted["smoke"], DETECTOR_FLOOR)
        )
        if offset < 0 and (threshold < floor or (curve[-1]["false_alerts_per_camera_day"] or 0) > MAX_CURVE_RATE):
            break
        summary = summarize_scores(score_clips(clip_detections, shifted))
        curve.append({"threshold": threshold, "thresholds": shifted, **summary})
    return curve
