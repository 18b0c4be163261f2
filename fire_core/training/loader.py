"""Training images and labels on the device: all images if they fit in memory, otherwise a sliding window."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fire_core.data.packs import Pack
from fire_core.data.sample import ALL_CLASSES, Sample
from fire_core.training.device import Hardware
from fire_core.vision.images import compute_resized_wh

TILE_COUNT = 4  # images in a mosaic
MAX_BOXES = 128  # per image and per mosaic; above it the smallest are dropped and the image teaches no background
MAX_RESIDENT_FRACTION = 0.4  # of the device's memory
WINDOW_BATCHES, PREFETCHED_BATCHES = 16, 4


class Labels(NamedTuple):
    """A row per sample, in the pixels of its packed image."""

    size_wh: Tensor  # (N, 2)
    xyxy: Tensor  # (N, M, 4), padded with empty boxes
    class_ids: Tensor  # (N, M)
    labelled: Tensor  # (N, classes)
    masked: Tensor  # (N, classes)


def stack_labels(samples: Sequence[Sample], size: int, device: torch.device) -> Labels:
    """Return the samples' labels as padded tensors, largest box first."""
    sizes = [compute_resized_wh(sample.size_wh, size) for sample in samples]
    max_box_count = min(MAX_BOXES, max(1, *(len(sample.ground_truth) for sample in samples)))
    xyxy, class_ids = (
        np.zeros((len(samples), max_box_count, 4), np.float32),
        np.zeros((len(samples), max_box_count), np.int64),
    )
    for row, sample in enumerate(samples):
        ground_truth = sample.ground_truth.rescale_boxes(sample.size_wh, sizes[row])
        ground_truth = ground_truth[
            np.argsort(-(ground_truth.xyxy[:, 2:] - ground_truth.xyxy[:, :2]).prod(1), kind="stable")[:max_box_count]
        ]
        xyxy[row, : len(ground_truth)], class_ids[row, : len(ground_truth)] = ground_truth.xyxy, ground_truth.class_ids
    labelled = [
        [c in sample.labelled and len(sample.ground_truth) <= max_box_count for c in ALL_CLASSES] for sample in samples
    ]
    masked = [[sample.mask is not None and c in sample.mask.classes for c in ALL_CLASSES] for sample in samples]
    columns = np.array(sizes, np.float32), xyxy, class_ids, labelled, masked
    return Labels(*(torch.as_tensor(column, device=device) for column in columns))


class ImageLoader:
    def __init__(
        self, samples: Sequence[Sample], pack: Pack, size: int, batch: int, hardware: Hardware, stream: bool | None
    ) -> None:
        """`batch` is the batch size of this rank."""
        self.samples, self.pack, self.size, self.batch, self.hardware = samples, pack, size, batch, hardware
        too_large = len(samples) * size * size * 4 > MAX_RESIDENT_FRACTION * hardware.get_total_memory()
        self.is_streaming = too_large if stream is None else stream
        self.labels = stack_labels(samples, size, hardware.device)
        # Enough for a mosaic of four images at the 99th percentile. The cost of the loss grows with max_boxes.
        typical_box_count = math.ceil(np.quantile([len(sample.ground_truth) for sample in samples], 0.99))
        self.max_boxes = min(MAX_BOXES, max(TILE_COUNT * typical_box_count, self.labels.xyxy.shape[1]))

        slot_count = WINDOW_BATCHES * batch if self.is_streaming else len(samples)
        # A pixel's three colours and its mask bits are one int32, so that one gather moves them all.
        self.pixels = torch.zeros((slot_count, size, size), dtype=torch.int32, device=hardware.device)
        if not self.is_streaming:
            for start in range(0, slot_count, 64):
                self.pixels[start : start + 64] = self._read_pixels(range(start, min(start + 64, slot_count)))

    def iterate_tiles(self, order: Tensor, partner_fractions: Tensor) -> Iterator[Tensor]:
        """Yield each step's (2, B, TILE_COUNT) sample and slot indices, after loading their pixels.

        `order`, (steps, B), is each mosaic's first sample.
        `partner_fractions`, (steps, B, 3) in [0, 1), selects the rest.
        """
        if not self.is_streaming:
            samples = torch.cat([order[..., None], (partner_fractions * len(self.samples)).long()], 2)
            yield from torch.stack([samples, samples], 1).to(self.hardware.device)
            return
        # Partners come from the window, so each image is read once an epoch rather than four times.
        position = torch.arange(order.numel()).view(*order.shape, 1)
        loaded_count = position[:, -1:] + 1
        partners = loaded_count - 1 - (partner_fractions * loaded_count.clamp(max=len(self.pixels))).long()
        positions = torch.cat([position, partners], 2)
        tiles = torch.stack([order.flatten()[positions], positions % len(self.pixels)], 1).to(self.hardware.device)
        for step, pixels in enumerate(self._prefetch_batches(order.tolist())):
            start = step % WINDOW_BATCHES * self.batch
            self.pixels[start : start + self.batch].copy_(pixels, non_blocking=True)
            yield tiles[step]

    def _prefetch_batches(self, batches: list[list[int]]) -> Iterator[Tensor]:
        copy_events: deque[torch.cuda.Event] = deque()
        with ThreadPoolExecutor(PREFETCHED_BATCHES) as executor:
            read_futures = deque(executor.submit(self._read_pixels, batch) for batch in batches[:PREFETCHED_BATCHES])
            for step in range(len(batches)):
                if step + PREFETCHED_BATCHES < len(batches):
                    read_futures.append(executor.submit(self._read_pixels, batches[step + PREFETCHED_BATCHES]))
                yield read_futures.popleft().result()
                if self.hardware.is_gpu:
                    # Each queued copy holds pinned memory, so the host may run only so far ahead of the GPU.
                    copy_events.append(torch.cuda.current_stream().record_event())
                    if len(copy_events) > PREFETCHED_BATCHES:
                        copy_events.popleft().synchronize()

    def _read_pixels(self, sample_indices: Sequence[int]) -> Tensor:
        """Return (N, size, size) packed pixels. Those outside an image are uninitialized; augmentation masks them."""
        pixels = torch.empty(
            (len(sample_indices), self.size, self.size, 4), dtype=torch.uint8, pin_memory=self.hardware.is_gpu
        )
        for slot, row in zip(pixels.numpy(), sample_indices, strict=True):
            record = self.pack.read_record(self.samples[row])
            slot[: record.shape[0], : record.shape[1]] = record
        return pixels.view(torch.int32)[..., 0]
