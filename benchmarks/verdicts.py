"""What verdicts teach: false alerts on calm cameras' later days, and fires detected, before and after a run.

It watches the first half of each calm camera's days, marks every alert false, and runs. See docs/events.md.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import closing
from datetime import datetime
from pathlib import Path

import numpy as np
from scipy.special import expit

from benchmarks.early_detection import assign_sequences, train_fold
from fire_core.data.clip import Clip
from fire_core.data.source import SourceSettings, read_source
from fire_core.events.store import EventStore
from fire_core.inference.bundle import CHANGE, Bundle
from fire_core.watching.model import get_alert_thresholds
from fire_core.watching.recordings import list_frame_files, parse_frame_time
from fire_core.watching.scoring import detect_clips, score_clips, summarize_scores
from pipelines.workspace import layout

COLUMNS = ["Model", "Threshold", "False alerts, first half", "second half", "a day", "Fires", "in 5 min", "10", "30"]


def run_command(workspace: Path, *arguments: object) -> str:
    """Run `lookout` in `workspace`, and return its stdout."""
    command = [sys.executable, "-c", "from pipelines.cli.main import main; main()", *map(str, arguments)]
    return subprocess.run(command, cwd=workspace, stdout=subprocess.PIPE, text=True, check=True).stdout


def copy_halves(calm: Path, first_half: Path, second_half: Path) -> None:
    """Divide each camera's frames between two directories, by whole days."""
    for camera in sorted(path for path in calm.iterdir() if path.is_dir()):
        days = {file: datetime.fromtimestamp(parse_frame_time(file) or 0).date() for file in list_frame_files(camera)}
        distinct_days = sorted(set(days.values()))
        for file, day in days.items():
            directory = (
                first_half if day <= distinct_days[(len(distinct_days) - 1) // 2] else second_half
            ) / camera.name
            directory.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, directory / file.name)


def lower_threshold(bundle: Bundle, clips: list[Clip], min_alert_count: int) -> float:
    """Return the change model's own threshold, lowered until it gives `min_alert_count` false alerts on `clips`."""
    detections, thresholds = detect_clips(bundle, clips), get_alert_thresholds(bundle.info)
    candidates = [thresholds[CHANGE], *(value for value in expit(np.arange(8, -2, -0.1)) if value < thresholds[CHANGE])]
    for threshold in candidates:
        if (
            summarize_scores(score_clips(detections, thresholds | {CHANGE: threshold}))["false_alerts"]
            >= min_alert_count
        ):
            break
    return float(threshold)


def dismiss_alerts(workspace: Path, frames: Path, threshold: float) -> int:
    """Watch `frames` with the champion, give each alert the verdict `false`, and return their number."""
    config = frames.with_name("cameras.yaml")
    config.write_text(f"change_threshold: {threshold}\n")
    lines = run_command(workspace, "watch", frames, "--config", config, "--json").splitlines()
    with closing(EventStore(workspace / layout.EVENT_DATABASE)) as store:
        for line in lines:
            store.review_event(json.loads(line)["event"], "false")
    return len(lines)


def print_rows(label: str, bundle: Bundle, lowered: float, halves: Sequence[list[Clip]], fires: list[Clip]) -> None:
    """Print the scores of `bundle` at its own thresholds, and with the change model's at `lowered`."""
    detections, own = [detect_clips(bundle, clips) for clips in (*halves, fires)], get_alert_thresholds(bundle.info)
    for text, threshold in ((f"{own[CHANGE]:.3f}, its own", own[CHANGE]), (f"{lowered:.3f}", lowered)):
        first, second, fire = (summarize_scores(score_clips(each, own | {CHANGE: threshold})) for each in detections)
        false_alerts = first["false_alerts"], second["false_alerts"], f"{second['false_alerts_per_camera_day']:.1f}"
        print(
            "|",
            " | ".join(map(str, [label, text, *false_alerts, fire["fires"], *fire["detected_within"].values()])),
            "|",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("footage", type=Path, help="the directory with ignitions/, calm/ and folds.csv")
    parser.add_argument(
        "--workspace", type=Path, help="is changed by the run; without a champion, it is first trained on one fold"
    )
    parser.add_argument("--fold", default="a", choices="abc", help="the test fold of that first training")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="passed to each `lookout run`")
    parser.add_argument("--min-alerts", type=int, default=20, help="in the first half; the threshold is lowered to it")
    options = parser.parse_args()
    footage = options.footage.resolve()

    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        workspace = (options.workspace or root / "workspace").resolve()
        if (workspace / "verdicts").exists():
            parser.error(f"{workspace} already has verdicts, so it cannot give the scores before them")
        if not (workspace / "models/champion").exists():
            train_fold(
                footage / "ignitions", assign_sequences(footage / "folds.csv", options.fold), workspace, options.set
            )
        before = Bundle.open((workspace / "models/champion").resolve())
        copy_halves(footage / "calm", root / "first", root / "second")
        negatives = SourceSettings(footage=True, negatives=True)
        halves = [read_source(name, root / name, negatives).clips for name in ("first", "second")]
        trained_digests = set(before.info.components[CHANGE].trained_on)
        if any(trained_digests.intersection(clip.digests) for half in halves for clip in half):
            parser.error(f"the champion of {workspace} has trained on the calm cameras")
        ignitions = read_source("ignitions", footage / "ignitions", SourceSettings(footage=True)).clips
        fires = [clip for clip in ignitions if trained_digests.isdisjoint(clip.digests)]

        threshold = lower_threshold(before, halves[0], options.min_alerts)
        dismissed_count = dismiss_alerts(workspace, root / "first", threshold)
        print(run_command(workspace, "run", *(f"--set={setting}" for setting in options.set)), file=sys.stderr)
        after = Bundle.open(max(workspace.glob("models/[0-9]*"), key=lambda directory: int(directory.name)))
        is_promoted = (workspace / "models/champion").resolve() == after.directory.resolve()

        print(f"{dismissed_count} alerts were dismissed. Fires are those of the sequences that were not trained on.\n")
        print("| " + " | ".join(COLUMNS) + " |\n" + "|---" * len(COLUMNS) + "|")
        print_rows(f"Before (v{before.info.version})", before, threshold, halves, fires)
        outcome = "promoted" if is_promoted and after.info.version != before.info.version else "not promoted"
        print_rows(f"After (v{after.info.version}, {outcome})", after, threshold, halves, fires)


if __name__ == "__main__":
    main()
