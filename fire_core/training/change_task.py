"""Training the change model: its batches, loss and mining of hard negatives."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import softplus
from torch.utils.data import DataLoader, Dataset

from fire_core.data.clip import Clip, PackedClip, pack_clips
from fire_core.fingerprint import compute_digest, fingerprint_code
from fire_core.inference.change import ChangeInfo
from fire_core.inference.file_names import CHANGE_WEIGHTS_FILE
from fire_core.models.change import ChangeNetwork
from fire_core.training.change_examples import (
    BACKGROUND,
    CANDIDATE,
    SMOKE,
    ExampleSampler,
    Location,
    compute_fire_region,
)
from fire_core.training.change_recipe import ChangeRecipe
from fire_core.training.checkpoint import Checkpoint, EpochMetrics
from fire_core.training.device import Hardware
from fire_core.training.task import Task
from fire_core.training.trainer import EpochCallback, train_task
from fire_core.vision.history import OUTPUT_STRIDE, build_model_inputs, select_lagged_indices

MINED_PIXELS = 250 * 320 * 240  # scanned for hard negatives before each epoch
MINING_START = 0.2  # the fraction of epochs before which the model's errors are not yet informative
MAX_LOADER_WORKERS = 8


def train_change_model(
    recipe: ChangeRecipe,
    clips: Sequence[Clip],
    pack_directory: Path,
    output_directory: Path,
    checkpoint_directory: Path,
    *,
    demo: bool = False,
    on_epoch: EpochCallback | None = None,
) -> None:
    """Write change.safetensors (the last epoch's EMA) and history.csv to `output_directory`.

    `pack_directory` caches the clips' binned frames between runs; any other file in it is deleted.
    An interrupted run resumes from its checkpoint. `on_epoch` receives each new row of the history.
    """
    packed_clips = pack_clips(clips, recipe.size, pack_directory)
    code = fingerprint_code(f"{__name__}:{train_change_model.__name__}")
    labels = (
        repr((clip.files[0].name, clip.clip.ignition_time, clip.boxes, clip.dismissed_boxes)) for clip in packed_clips
    )
    checkpoint = Checkpoint(checkpoint_directory, compute_digest(recipe.model_dump_json(), code, *labels))
    result = train_task(partial(ChangeTask, packed_clips), recipe, checkpoint, on_epoch)
    if result is None:
        return
    info = ChangeInfo(
        width=recipe.width,
        size=min(recipe.size, max(max(clip.size_wh) for clip in clips)),
        trained_on=sorted({digest for clip in clips for digest in clip.digests}),
        demo=demo,
    )
    result.write_files(info, output_directory / CHANGE_WEIGHTS_FILE)


class ChangeTask(Task):
    network: ChangeNetwork

    def __init__(
        self, clips: Sequence[PackedClip], recipe: ChangeRecipe, hardware: Hardware, history: list[EpochMetrics]
    ) -> None:
        self._recipe, self._hardware, self._sampler = recipe, hardware, ExampleSampler(clips, recipe)
        torch.manual_seed(recipe.seed)
        self.network = self.module = ChangeNetwork(recipe.width)
        self.description = f"the change model ({sum(len(clip.frames) for clip in clips):,} frames)"
        self.steps_per_epoch, self.output_weights, self.is_streaming = recipe.steps, [self.network.output.weight], True

    def start_epoch(self, epoch: int, ema_model: nn.Module) -> None:
        if self._recipe.hard_negatives and epoch >= max(1, MINING_START * self._recipe.epochs):
            self._sampler.hard_negatives = self._mine_hard_negatives(ema_model, epoch)

    def iterate_inputs(self, epoch: int) -> Iterator[tuple[Tensor, ...]]:
        """Yield (frames, ages, target). Each step has its own seed, so the number of workers changes nothing."""
        hardware = self._hardware
        batches = _Batches(self._sampler, self._recipe, hardware, epoch)
        worker_count = min(MAX_LOADER_WORKERS, len(os.sched_getaffinity(0)) - 1) if hardware.is_gpu else 0
        # Forked, so that the workers share the memory-mapped frames instead of receiving pickled copies.
        context = "fork" if worker_count else None
        for batch in DataLoader(batches, None, num_workers=worker_count, multiprocessing_context=context):
            yield tuple(tensor.to(hardware.device) for tensor in batch)

    def compute_losses(self, forward: Callable[..., Any], *inputs: Tensor) -> dict[str, Tensor]:
        """Return losses on each crop's extreme cells, because an alert depends on a frame's maximum."""
        frames, ages, target = inputs
        logits, target = forward(frames, ages).float().flatten(1), target.flatten(1)
        is_positive, is_smoke = target >= CANDIDATE, target == SMOKE
        has_positive, has_smoke = is_positive.any(1), is_smoke.any(1)
        peak = softplus(-logits.masked_fill(~is_positive, -1e4).amax(1)) * has_positive
        extent = (softplus(-logits) * is_smoke).sum(1) / is_smoke.sum(1).clamp(min=1)
        false_peaks = softplus(logits.masked_fill(target != BACKGROUND, -1e4).topk(3).values)
        return {
            "peak": 0.5 * peak.sum() / has_positive.sum().clamp(min=1),
            "extent": 0.15 * extent.sum() / has_smoke.sum().clamp(min=1),
            "background": false_peaks.mean(),
        }

    def _mine_hard_negatives(self, network: nn.Module, epoch: int) -> list[Location]:
        """Return the highest-scoring false positives in a random sample of whole frames."""
        rng, clips = np.random.default_rng([self._recipe.seed, epoch]), self._sampler.clips
        scored: list[tuple[float, Location]] = []
        pixel_count = 0
        while pixel_count < min(MINED_PIXELS, sum(len(clip.frames) * clip.size_wh.prod() for clip in clips)):
            clip = clips[clip_index := int(rng.integers(len(clips)))]
            pixel_count += clip.size_wh.prod()
            # Only a clip that starts without fire shows that its boxes are the only fire in it.
            frame_count = len(clip.frames) if clip.boxes and clip.clip.negative_count else clip.clip.negative_count
            if frame_count < 2:
                continue
            logits = compute_logits(network, clip, index := int(rng.integers(1, frame_count)), self._hardware)
            if index >= clip.clip.negative_count:
                left, top, right, bottom = (compute_fire_region(clip) / OUTPUT_STRIDE).clip(0).astype(int)
                logits[top : bottom + 1, left : right + 1] = -np.inf
            row, column = np.unravel_index(logits.argmax(), logits.shape)
            scored.append(
                (float(logits.max()), Location(clip_index, index, (np.array([column, row]) + 0.5) * OUTPUT_STRIDE))
            )
        scored.sort(key=lambda entry: -entry[0])
        return [location for _, location in scored[: len(scored) // 2]]


@torch.no_grad()
def compute_logits(network: nn.Module, clip: PackedClip, index: int, hardware: Hardware) -> NDArray[np.float32]:
    """Return the network's logits for the whole frame at `index`."""
    earlier = [clip.get_frame(each) for each in select_lagged_indices(clip.clip.times, index)]
    inputs = build_model_inputs(clip.get_frame(index), earlier)
    with hardware.autocast():
        logits = network(*(torch.from_numpy(array[None]).to(hardware.device) for array in inputs))
    return logits[0].float().cpu().numpy()


class _Batches(Dataset):
    def __init__(self, sampler: ExampleSampler, recipe: ChangeRecipe, hardware: Hardware, epoch: int) -> None:
        self._sampler, self._recipe, self._hardware, self._epoch = sampler, recipe, hardware, epoch

    def __len__(self) -> int:
        return self._recipe.steps

    def __getitem__(self, step: int) -> list[NDArray]:
        rng = np.random.default_rng([self._recipe.seed, self._epoch, step, self._hardware.rank])
        return self._sampler.sample_batch(rng, self._recipe.batch // self._hardware.world_size)
