"""Score the change model alone on val and test footage, at the threshold that meets the alert budget on val."""

from typing import Any

from fire_core.inference.bundle import CHANGE, Bundle
from fire_core.inference.file_names import INFO_FILE
from fire_core.logs import log_message
from fire_core.watching.scoring import compute_curve, score_clips, summarize_scores
from pipelines.promotion.assembly import choose_val_thresholds, load_clip_detections, read_unseen_clips
from pipelines.workspace import layout
from pipelines.workspace.files import write_json, write_text


def run(plan: dict[str, Any]) -> None:
    files = layout.ModelFiles(layout.CHANGE)
    plot_directory = files.evaluation / "plots"
    write_text(plot_directory / layout.KEEP_NAME, "")
    if not (files.bundle / INFO_FILE).exists():
        return write_json(files.metrics, {})
    from fire_core.watching.curve_plot import write_curve_plot  # matplotlib is slow to import

    log_message("Scoring the change model")
    bundle = Bundle.open(files.bundle)
    thresholds = choose_val_thresholds(bundle, plan["false_alerts_per_day"])
    metrics = {}
    for split in ("val", "test"):
        clip_detections = load_clip_detections(bundle, read_unseen_clips(split, bundle.info))
        summary = summarize_scores(score_clips(clip_detections, thresholds))
        metrics[split] = _flatten_summary(
            summary | {"clips": len(clip_detections), "change_threshold": thresholds[CHANGE]}
        )
        if split == "test" and summary["camera_days"]:
            curve = compute_curve(clip_detections, thresholds)
            write_json(plot_directory / "curve.json", curve)
            write_curve_plot(curve, bundle.info.name, plot_directory / "curve.png", summary)
    write_json(files.metrics, metrics)


def _flatten_summary(summary: dict[str, Any]) -> dict[str, float]:
    counts = {f"detected_within_{seconds}": count for seconds, count in summary["detected_within"].items()}
    return {key: value for key, value in summary.items() if isinstance(value, int | float)} | counts
