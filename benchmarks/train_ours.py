"""One of our training runs, in a process of its own so that its environment start counts. Started by `training.py`."""

import csv
import json
import sys
import time
from pathlib import Path

from benchmarks.timing_lock import TimingLock
from fire_core.data.packs import pack_samples
from fire_core.data.sample import read_samples
from fire_core.training.detection_task import train_detector
from fire_core.training.recipe import Recipe

if __name__ == "__main__":
    job, lock = json.loads(sys.argv[1]), TimingLock()

    def end_epoch(row: dict[str, float]) -> None:
        if row["epoch"] == 1 and not job["scored"]:
            lock.acquire_exclusive()

    recipe, work_directory, output_directory = (
        Recipe(**job["settings"]),
        Path(job["work_directory"]),
        Path(job["output_directory"]),
    )
    samples = read_samples(work_directory / "splits/train.jsonl")
    samples += read_samples(work_directory / "splits/extra.jsonl") if job["uses_extra"] else []
    pack_samples(samples, output_directory / "pack", recipe.input_size, recipe.enhancement)
    train_detector(
        recipe,
        samples,
        [],
        output_directory / "pack",
        output_directory,
        output_directory / "checkpoints",
        on_epoch=end_epoch,
    )
    with (output_directory / "history.csv").open() as table:
        history = list(csv.DictReader(table))
    if recipe.distil and "distil_loss" not in history[0]:
        sys.exit(f"{recipe.architecture} trained without its teacher; give --backbone-weights")
    if recipe.starts_from_darknet and not recipe.digest_backbone_weights():
        sys.exit(f"{recipe.architecture} trained from scratch; give --backbone-weights")
    rates = [float(row["images_per_second"]) for row in history]
    graphed = {"0": "no", "1": "yes"}.get(history[-1].get("graphed", ""), "")
    (output_directory / "timing.json").write_text(
        json.dumps({"rates": rates, "graphed": graphed, "finished": time.time()})
    )
