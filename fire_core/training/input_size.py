"""Choosing a detector's input size from the boxes that it trains on."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from fire_core.data.sample import Sample

# Few and far apart, so that a little new data seldom changes the size and rebuilds the pack.
INPUT_SIZES = (256, 320, 416, 512, 640)
MIN_BOX_SIDE = 24  # pixels of the input: three cells of the finest feature map
SMALL_BOX_QUANTILE = 0.25
MIN_BOX_COUNT = 10  # in a source; fewer do not show its distribution of box sizes


def choose_input_size(samples: Iterable[Sample]) -> int:
    """Return the smallest of INPUT_SIZES at which three quarters of each source's boxes reach MIN_BOX_SIDE.

    A box never requires more than its image's own resolution, since upscaling adds no detail.
    """
    required_by_source: dict[str, list[float]] = defaultdict(list)
    for sample in samples:
        xyxy = sample.ground_truth.xyxy
        sides = np.sqrt((xyxy[:, 2:] - xyxy[:, :2]).prod(1))
        required_by_source[sample.source].extend(max(sample.size_wh) * (MIN_BOX_SIDE / sides.clip(MIN_BOX_SIDE)))
    required_sizes = [
        np.quantile(sizes, 1 - SMALL_BOX_QUANTILE)
        for sizes in required_by_source.values()
        if len(sizes) >= MIN_BOX_COUNT
    ]
    return next((size for size in INPUT_SIZES if size >= round(max(required_sizes, default=0))), INPUT_SIZES[-1])
