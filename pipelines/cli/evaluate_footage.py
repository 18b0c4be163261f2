"""`lookout evaluate` on footage: fires detected, and how soon, against false alerts."""

import itertools
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fire_core.errors import LookoutError
from fire_core.logs import log_message
from pipelines.output import format_number, print_json, print_line, print_table
from pipelines.workspace import layout

if TYPE_CHECKING:
    from fire_core.data.clip import Clip
    from fire_core.inference.bundle import Bundle
    from fire_core.watching.scoring import ClipScore
    from fire_core.watching.settings import Camera

CURVE_FILE = "detection_curve.png"

_IGNITION_FRAME_NAME = re.compile(r"1\d{9}_[+-]?\d+")  # <Unix time>_<seconds from ignition>
_COMPARED_FRAME_COUNT = 4  # of each clip, with the training images
_TABLE_FALSE_ALERT_COUNTS = (0, 1, 2, 4, 8, 16)


def is_timed_sequence(path: Path) -> bool:
    """Return whether most images under `path` are named `<Unix time>_<seconds from ignition>` and none is labelled."""
    from fire_core.data.discovery import SourceFiles, get_stem

    if not path.is_dir():
        return False
    files = SourceFiles(path)
    timed_images = [image for image in files.images if _IGNITION_FRAME_NAME.fullmatch(get_stem(image))]
    if 2 * len(timed_images) <= len(files.images) or files.masks:
        return False
    if any(get_stem(file) in files.images_by_stem for file in files.list_by_suffix(".txt", ".xml", ".json")):
        return False
    return not any(isinstance(content, dict) and "annotations" in content for content in files.json_documents.values())


def evaluate_sequences(
    path: Path,
    model: str,
    tiled: bool,
    as_json: bool,
    source_flags: dict[str, object] | None = None,
    threshold: float | None = None,
    output_directory: Path | None = None,
) -> None:
    """Print how many fires `model` detects, how soon, and at what false alert rate. `path` may name a split."""
    from fire_core.inference.bundle import Bundle
    from fire_core.watching.model import get_alert_thresholds, override_thresholds
    from fire_core.watching.scoring import compute_curve, detect_clips, score_clips, summarize_scores
    from fire_core.watching.settings import AlertSettings
    from pipelines.config.origins import check_output_paths
    from pipelines.workspace.predictions import get_cache_directory

    if output_directory:
        check_output_paths(output_directory, output_directory / CURVE_FILE, inputs=[path] if path.exists() else [])
    bundle, clips = Bundle.find(model), _read_clips(path, source_flags or {})
    cameras, is_seen = _build_cameras(clips, path, threshold), _find_seen_clips(clips, bundle)
    if any(is_seen):
        log_message(
            f"Warning: {bundle.info.name} trained on the views of {sum(is_seen):,} of these {len(clips):,} sequences, "
            "or on very similar ones, so the scores are optimistic for a new camera."
        )
    cache_directory = (cache := get_cache_directory()) and cache / "clips"
    detections, thresholds = (
        detect_clips(bundle, clips, cache_directory, tiled, cameras),
        get_alert_thresholds(bundle.info.use_tile_thresholds() if tiled else bundle.info),
    )
    thresholds = override_thresholds(thresholds, AlertSettings(threshold=threshold))
    scores = score_clips(detections, thresholds)
    report = {"model": bundle.info.name, "tiled": tiled, "thresholds": thresholds, **summarize_scores(scores)}
    report["seen_in_training"] = sum(is_seen)
    report["curve"] = compute_curve(detections, thresholds)
    report["sequences"] = [
        _describe_sequence(score, camera.name, bundle.info.name) | {"seen_in_training": is_clip_seen}
        for score, camera, is_clip_seen in zip(scores, cameras, is_seen, strict=True)
    ]
    if as_json:
        print_json(report)
    else:
        _print_report(report)
    if output_directory:
        _save_curve(report, output_directory / CURVE_FILE)


def _read_clips(path: Path, source_flags: dict[str, object]) -> list[Clip]:
    from fire_core.data.footage import read_clips
    from fire_core.data.source import read_source
    from fire_core.data.split import SPLITS
    from pipelines.config.inputs import get_source_settings
    from pipelines.workspace.predictions import get_cache_directory

    if not path.exists() and str(path) in SPLITS:
        clips = read_clips(layout.get_clip_manifest_path(str(path)))
    else:
        name, settings = get_source_settings(path, source_flags | {"footage": True})
        contents = read_source(name, path, settings, get_cache_directory())
        if contents.problems:
            log_message(f"{path} has {len(contents.problems):,} problems; see `lookout data check --footage`.")
        clips = contents.clips
    if not any(clip.ignition_time > -math.inf for clip in clips):
        raise LookoutError(
            f"{path}: has no footage with an ignition time; name the frames <Unix time>_<seconds from ignition>, "
            "or pass --negatives if they show no fire"
        )
    return clips


def _build_cameras(clips: Sequence[Clip], path: Path, threshold: float | None) -> list[Camera]:
    """Return the name and the settings that `lookout watch` would use for each clip."""
    from fire_core.watching.scoring import DETECTOR_FLOOR
    from pipelines.config.cameras import CameraFile

    settings, cameras = CameraFile.load(), []
    if settings.path.exists():
        log_message(f"Alerts follow the settings in {settings.path}.")
    # --threshold replaces a camera's own. It stays on the camera only where it must lower the floor of the detections.
    flags = {} if threshold is None else {"threshold": threshold if threshold < DETECTOR_FLOOR else None}
    for clip in clips:
        relative_name = clip.name.partition("/")[2] if path.exists() else clip.name
        source = str(path / re.sub(r"#\d+$", "", relative_name)) if path.exists() else str(clip.images[0].parent)
        cameras.append(settings.build_camera(source, relative_name or clip.name, flags))
    return cameras


def _find_seen_clips(clips: Sequence[Clip], bundle: Bundle) -> list[bool]:
    """Return whether each clip has a training frame of `bundle`, or shows the same view as a training image."""
    import numpy as np

    from fire_core.data.scenes import MIN_SCENE_SIMILARITY
    from fire_core.data.similarity import compute_signature, compute_similarity, stack_signatures
    from fire_core.inference.training_overlap import load_training_signatures, read_workspace_signatures
    from fire_core.vision.images import read_image

    trained_on = set(bundle.info.trained_on)
    training = stack_signatures(
        load_training_signatures(bundle, read_workspace_signatures(layout.LEDGER, layout.MERGED))
    )

    def shows_training_view(clip: Clip) -> bool:
        files = clip.images[:: math.ceil(len(clip.images) / _COMPARED_FRAME_COUNT)]
        signatures = stack_signatures(compute_signature(read_image(file)) for file in files)
        return bool(np.max(compute_similarity(signatures, training), initial=0) >= MIN_SCENE_SIMILARITY)

    return [not trained_on.isdisjoint(clip.digests) or shows_training_view(clip) for clip in clips]


def _describe_sequence(score: ClipScore, name: str, model_name: str) -> dict[str, Any]:
    from fire_core.watching.scoring import SECONDS_PER_DAY

    return {
        "name": name,
        "frames": score.frame_count,
        "has_fire": score.has_fire,
        "has_ignition": math.isfinite(score.clip.ignition_time),
        "time_to_detection": score.delay,
        "false_alerts": score.false_alert_count,
        "camera_days": score.negative_seconds / SECONDS_PER_DAY,
        "alerts": [alert | {"model": model_name} for alert in score.alerts],
    }


def _print_report(report: dict[str, Any]) -> None:
    sequences, days, intervals = report["sequences"], report["camera_days"], report["intervals"]
    header = [report["model"], "frames", "time to detection", "false alerts", "camera-days"]
    print_table(header, map(_format_sequence, sequences))
    print_line()
    if report["fires"]:
        median = f", after a median of {report['time_to_detection']:,g} s" if report["detected"] else ""
        print_line(f"Fires detected: {report['detected']} of {report['fires']}{median}")
        for seconds, count in report["detected_within"].items():
            lower, upper = intervals["detected_within"][seconds]
            print_line(f"  within {int(seconds) // 60} minutes: {count} ({lower:.0f}-{upper:.0f})")
    if names := [entry["name"] for entry in sequences if entry["has_ignition"] and not entry["has_fire"]]:
        print_line(f"Not counted, because no box shows the plume: {', '.join(names)}")
    if any(alert["on_plume"] is None for entry in sequences if entry["has_fire"] for alert in entry["alerts"]):
        print_line("Without boxes, any alert after ignition counts as a detection, on the plume or not.")
    if not days:
        return print_line("False alerts are not measured: no frame is known to be free of fire.")
    lower, upper = intervals["false_alerts_per_camera_day"]
    print_line(f"False alerts per camera-day: {report['false_alerts_per_camera_day']:.1f} ({lower:.1f}-{upper:.1f})")
    print_line(
        f"  from {report['false_alerts']:,} in {24 * days:,.1f} hours without fire; one alert more adds {1 / days:.3g}"
    )
    print_line()
    header = ["threshold", "false alerts", "per camera-day", "5 min", "10 min", "30 min"]
    print_table(header, map(_format_point, _select_curve_points(report["curve"])))
    print_line()
    print_line("In brackets: 95% intervals. A threshold picked from this table is tuned on this footage.")


def _format_sequence(sequence: dict[str, Any]) -> list[str]:
    seconds = sequence["time_to_detection"]
    outcome = "missed" if sequence["has_fire"] else "no box" if sequence["has_ignition"] else "no fire"
    frames, false_alerts = f"{sequence['frames']:,}", f"{sequence['false_alerts']:,}"
    delay = outcome if seconds is None else f"{seconds:,g} s"
    return [sequence["name"], frames, delay, false_alerts, format_number(sequence["camera_days"])]


def _select_curve_points(curve: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return, for each of _TABLE_FALSE_ALERT_COUNTS, the last point before the count of false alerts exceeds it."""
    points: list[dict[str, Any]] = []
    for limit in _TABLE_FALSE_ALERT_COUNTS:
        allowed = list(itertools.takewhile(lambda point: point["false_alerts"] <= limit, curve))  # noqa: B023
        points += [point for point in allowed[-1:] if point not in points]
    return points


def _format_point(point: dict[str, Any]) -> list[str]:
    rate, counts = point["false_alerts_per_camera_day"], point["detected_within"].values()
    return [f"{point['threshold']:.4f}", str(point["false_alerts"]), f"{rate:.1f}", *map(str, counts)]


def _save_curve(report: dict[str, Any], file: Path) -> None:
    from fire_core.watching.curve_plot import write_curve_plot  # matplotlib is slow to import

    if not (report["fires"] and report["camera_days"]):
        return log_message("No curve is plotted: it needs both fires and frames without fire.")
    write_curve_plot(report["curve"], report["model"], file, report)
    log_message(f"The curve is in {file}.")
