"""Trains in a process of its own, for the tests that kill it or start it with torchrun."""

import os
import sys
from pathlib import Path

import torch

from fire_core.data.sample import read_samples
from fire_core.training.detection_task import DetectionTask, train_detector
from fire_core.training.recipe import Recipe


def limit_batch(max_batch):
    """Make a step with more than `max_batch` images fail in a real allocation."""
    compute_losses = DetectionTask.compute_losses

    def compute_limited_losses(task, forward, tiles, noise, use_mosaic):
        torch.empty(2**60 * (len(noise) > max_batch), dtype=torch.uint8)
        return compute_losses(task, forward, tiles, noise, use_mosaic)

    DetectionTask.compute_losses = compute_limited_losses


if __name__ == "__main__":
    if "RANK_1_MAX_BATCH" in os.environ and os.environ["RANK"] == "1":
        limit_batch(int(os.environ["RANK_1_MAX_BATCH"]))
    manifest, pack, output_directory = map(Path, sys.argv[2:])
    train_detector(
        Recipe.model_validate_json(sys.argv[1]),
        read_samples(manifest),
        [],
        pack,
        output_directory,
        output_directory / "checkpoints",
    )
