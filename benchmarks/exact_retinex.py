"""BF-MSR straight from its equations, for the test and the benchmark to compare with."""

import numpy as np
from numpy.typing import NDArray

from fire_core.vision.images import Image
from fire_core.vision.retinex import BLACK_OFFSET, relight_image


def compute_exact_bf_msr(image: Image, rows: NDArray[np.int64], columns: NDArray[np.int64]) -> Image:
    """Return the enhanced pixels at `rows` and `columns` as a (1, N, 3) image, summing over all of `image`."""
    value = image.max(2).astype(np.float32)
    y, x = np.indices(value.shape, np.float32)
    log_illumination = np.zeros((1, len(rows)), np.float32)
    for index, (row, column) in enumerate(zip(rows.tolist(), columns.tolist(), strict=True)):
        squared_distance = (y - row) ** 2 + (x - column) ** 2
        range_distance = (value - value[row, column]) ** 2 / (2 * 30**2)
        for sigma in np.array([15, 80, 250], np.float32) * max(value.shape) / 640:
            weights = np.exp(-np.minimum(squared_distance / (2 * sigma**2) + range_distance, 60))
            log_illumination[0, index] += np.log((weights * value).sum() / weights.sum() + BLACK_OFFSET) / 3
    pixels = image[rows, columns][None]
    return relight_image(pixels, pixels.max(2), log_illumination)
