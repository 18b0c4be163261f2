"""Fires detected on unseen views: three-fold cross-validation through `lookout run`. See docs/benchmarks.md."""

import argparse
import csv
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import expit

from fire_core.data.clip import Clip
from fire_core.data.source import SourceSettings, read_source
from fire_core.inference.bundle import CHANGE, Bundle
from fire_core.watching.model import get_alert_thresholds
from fire_core.watching.scoring import detect_clips, score_clips, summarize_scores

FOLDS = "abc"
COLUMNS = ["Threshold", "Fires", "5 min", "10 min", "30 min", "Median delay, s", "False alerts", "Camera-days"]


def assign_sequences(folds_file: Path, test_fold: str) -> dict[str, tuple[str, str]]:
    """Return each sequence's split and view. Val is every fourth view of the two training folds."""
    with folds_file.open(encoding="utf-8", newline="") as table:
        rows = list(csv.DictReader(table))
    val_views = sorted({row["view"] for row in rows if row["fold"] != test_fold})[1::4]
    return {
        row["sequence"]: (
            "test" if row["fold"] == test_fold else "val" if row["view"] in val_views else "train",
            row["view"],
        )
        for row in rows
    }


def train_fold(source: Path, assignment: dict[str, tuple[str, str]], workspace: Path, settings: list[str]) -> Bundle:
    """Run the pipeline on `source` in `workspace`, and return the version that it registers."""
    workspace.mkdir(parents=True, exist_ok=True)
    split_file = workspace / "sequences.csv"
    with split_file.open("w", encoding="utf-8", newline="") as table:
        rows = [(f"{source.name}/{sequence}", *values) for sequence, values in assignment.items()]
        csv.writer(table).writerows([("image", "split", "scene"), *rows])
    options = [part for setting in (f"split.file={split_file}", *settings) for part in ("--set", setting)]
    for arguments in (["data", "add", str(source), "--footage"], ["run", *options]):
        command = [sys.executable, "-c", "from pipelines.cli.main import main; main()", *arguments]
        subprocess.run(command, cwd=workspace, stdout=sys.stderr, check=True)
    return Bundle.open(max(workspace.glob("models/[0-9]*"), key=lambda directory: int(directory.name)))


def print_scores(folds: Sequence[tuple[Bundle, list[Clip]]], negative_clips: list[Clip], cache: Path) -> None:
    """Print the totals over the folds, at their own thresholds and at the best common one for one false alert."""

    def print_row(label: str, summary: dict[str, Any]) -> None:
        counts = [summary["fires"], *summary["detected_within"].values(), summary["time_to_detection"]]
        print(
            "|", " | ".join(map(str, [label, *counts, summary["false_alerts"], f"{summary['camera_days']:.2f}"])), "|"
        )

    print("| " + " | ".join(COLUMNS) + " |\n" + "|---" * len(COLUMNS) + "|")
    results = [(detect_clips(bundle, clips, cache), get_alert_thresholds(bundle.info)) for bundle, clips in folds]
    print_row("As shipped", summarize_scores([score for result in results for score in score_clips(*result)]))
    for fold, result in zip(FOLDS, results, strict=True):
        print_row(f"Fold {fold} as shipped ({result[1][CHANGE]:.3f})", summarize_scores(score_clips(*result)))
    best = None
    for threshold in expit(np.arange(8, -2, -0.1)).tolist():
        summary = summarize_scores(
            [s for detections, _ in results for s in score_clips(detections, {CHANGE: threshold})]
        )
        if summary["false_alerts"] > 1:
            break
        best = f"Lowest with one false alert ({threshold:.3f})", summary
    if best:
        print_row(*best)
    for fold, (bundle, _) in zip(FOLDS, folds, strict=True):
        thresholds = get_alert_thresholds(bundle.info)
        scores = score_clips(detect_clips(bundle, negative_clips, cache), thresholds)
        print_row(f"Calm cameras, fold {fold} as shipped", summarize_scores(scores))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("footage", type=Path, help="the directory with ignitions/, calm/ and folds.csv")
    parser.add_argument("--no-labels", action="store_true", help="train without boxes: on simulated plumes alone")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="passed to `lookout run`")
    parser.add_argument("--keep", type=Path, help="a directory for the workspaces; a repeated run resumes in them")
    options = parser.parse_args()
    footage = options.footage.resolve()
    clips = read_source("ignitions", footage / "ignitions", SourceSettings(footage=True)).clips
    negative_clips = read_source("calm", footage / "calm", SourceSettings(footage=True, negatives=True)).clips

    with tempfile.TemporaryDirectory() as temporary_directory:
        root, source, folds = (options.keep or Path(temporary_directory)).resolve(), footage / "ignitions", []
        if options.no_labels:
            source = root / "ignitions"
            if not source.exists():
                shutil.copytree(footage / "ignitions", source, ignore=shutil.ignore_patterns("*.csv"))
        for fold in FOLDS:
            assignment = assign_sequences(footage / "folds.csv", fold)
            test_clips = [clip for clip in clips if assignment[clip.images[0].parent.name][0] == "test"]
            folds.append((train_fold(source, assignment, root / fold, options.set), test_clips))
        print_scores(folds, negative_clips, root / "cache")


if __name__ == "__main__":
    main()
