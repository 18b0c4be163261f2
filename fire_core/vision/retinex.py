"""BF-MSR: multi-scale Retinex with a bilateral filter as its illumination estimate (MTL-FSFDet, equations 7 and 8).

It works on a pixel's brightest channel and scales all three alike, which keeps the hue that tells flame from smoke.
Functions that take `xp` (numpy or torch) accept arrays and tensors, and are shared with the GPU implementation.
"""

import math
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, Literal

import cv2
import numpy as np
from numpy.typing import NDArray

from fire_core.errors import LookoutError
from fire_core.vision.images import Image, resize_long_side

EnhancementPolicy = Literal["always", "when_dark", "off"]
Plane = NDArray[np.float32]  # (H, W)
Array = Any  # of `xp`

SPATIAL_SIGMAS = (15, 80, 250)  # at REFERENCE_SIDE, and in proportion at other sizes
REFERENCE_SIDE = 640
RANGE_SIGMA = 30
BLACK_OFFSET = 16  # added before each logarithm: it bounds the gain, so that sensor noise in black stays dark
COMPRESSION = 0.6  # the fraction of the log-illumination that is removed; 1 would leave only reflectance
DARK, DAYLIGHT = 55, 105  # mean brightness at which `when_dark` is fully on and fully off
MAX_SIDE = 32_766  # the limit of cv2.remap

LEVEL_STEP = 16  # between the grid's grey levels
BIN_WIDTH = 8  # of each cell's histogram
BINS = 256 // BIN_WIDTH

_CELLS_PER_SIDE = 64
_LEVELS = np.arange(0, 257, LEVEL_STEP, dtype=np.float32)
_BIN_CENTRES = np.arange(BINS, dtype=np.float32) * BIN_WIDTH + (BIN_WIDTH - 1) / 2
_STRIP_CELLS = 5  # whole-frame temporaries would spend more time in page faults than in arithmetic
_COUNT_UNIT = 2.0**32  # above any bin's sum of values, so that one float64 holds both that sum and the count


def prepare_frame(image: Image, size: int, policy: EnhancementPolicy) -> Image:
    """Resize and enhance `image` as a network's input, without padding."""
    return enhance_image(resize_long_side(image, size), policy)


def enhance_image(image: Image, policy: EnhancementPolicy) -> Image:
    """Apply BF-MSR according to `policy`, which depends on pixels alone: a label would leak in training."""
    # A channel's mean is a lower bound of the brightness, and identifies most daylight frames more cheaply.
    if policy == "off" or (policy == "when_dark" and max(cv2.mean(image)) >= DAYLIGHT):
        return image
    value = compute_brightness(image)
    strength = 1.0 if policy == "always" else float(compute_darkness(cv2.mean(value)[0]))
    if strength <= 0:
        return image
    if max(value.shape) > MAX_SIDE:
        raise LookoutError(f"image: a side of {max(value.shape):,} px is over BF-MSR's limit of {MAX_SIDE:,}")
    enhanced = np.empty(image.shape, np.uint8)
    for strip, gain in _compute_strip_gains(value, strength):
        enhanced[strip] = _multiply_channels(image[strip], gain)
    return enhanced


def apply_bf_msr(image: Image) -> Image:
    """Apply BF-MSR at full strength."""
    return enhance_image(image, "always")


def apply_msr(image: Image) -> Image:
    """Apply plain MSR, with Gaussian surrounds (equation 5) and the same mapping to pixels, for comparison."""
    value = compute_brightness(image)
    (height, width), sigmas = value.shape, _scale_sigmas(value.shape)
    surrounds = [
        _build_blur_matrix(height, sigma) @ value.astype(np.float32) @ _build_blur_matrix(width, sigma)
        for sigma in sigmas
    ]
    weights = [
        np.outer(_build_blur_matrix(height, sigma).sum(1), _build_blur_matrix(width, sigma).sum(1)) for sigma in sigmas
    ]
    return relight_image(image, value, np.log(np.divide(surrounds, weights) + BLACK_OFFSET).mean(0, dtype=np.float32))


def compute_brightness(image: Image) -> NDArray[np.uint8]:
    """Return each pixel's maximum channel."""
    blue, green, red = cv2.split(image)
    return np.maximum(np.maximum(blue, green), red)


def compute_darkness(mean_brightness: Array, xp: ModuleType = np) -> Array:
    """Return the strength of `when_dark`, from 0 to 1."""
    return xp.clip((DAYLIGHT - mean_brightness) / (DAYLIGHT - DARK), 0, 1)


def compute_gain(value: Array, log_illumination: Array, strength: Array, xp: ModuleType = np) -> Array:
    """Return each pixel's factor, which keeps the log-ratio of equation 7 under a brighter illumination."""
    return _roll_off_gain(value, _compute_attenuation(log_illumination, strength, xp))


def _compute_attenuation(log_illumination: Array, strength: Array, xp: ModuleType = np) -> Array:
    """Return the reciprocal of the gain of a black pixel."""
    return xp.exp((log_illumination - math.log(255 + BLACK_OFFSET)) * (COMPRESSION * strength))


def _roll_off_gain(value: Array, attenuation: Array) -> Array:
    """Return a gain that falls from 1 / `attenuation` at black to 1 at white, so that no flame clips."""
    return 255 / (value + (255 - value) * attenuation)


def relight_image(image: Image, value: NDArray[np.uint8], log_illumination: Plane, strength: float = 1.0) -> Image:
    """Multiply `image` by the gain for its brightness `value` and `log_illumination`."""
    return _multiply_channels(image, compute_gain(value, log_illumination, strength))


def _multiply_channels(image: Image, gain: Plane) -> Image:
    return np.asarray(cv2.merge([cv2.multiply(channel, gain, dtype=cv2.CV_8U) for channel in cv2.split(image)]))


def compute_entropy(image: Image) -> float:
    """Return the information entropy of the grey levels, in bits."""
    counts = np.bincount(np.asarray(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY), np.uint8).ravel())
    fractions = counts[counts > 0] / counts.sum()
    return float((fractions * np.log2(1 / fractions)).sum())


def compute_psnr(original: Image, changed: Image) -> float:
    """Return the peak signal-to-noise ratio in dB, which is infinite for identical images."""
    # cv2.PSNR adds an epsilon to the error, and so returns 361 dB for identical images.
    return float("inf") if np.array_equal(original, changed) else float(cv2.PSNR(original, changed))


def _scale_sigmas(shape: tuple[int, ...]) -> list[float]:
    return [sigma * max(shape) / REFERENCE_SIDE for sigma in SPATIAL_SIGMAS]


def _compute_gaussian(distance: NDArray[np.float32], sigma: float) -> NDArray[np.float32]:
    weights = np.exp(distance**2 * np.float32(-0.5 / sigma**2))
    weights[weights < 1e-9] = 0  # products of such weights are denormal numbers, which are very slow
    return weights


def _build_blur_matrix(length: int, sigma: float) -> NDArray[np.float32]:
    positions = np.arange(length, dtype=np.float32)
    return _compute_gaussian(positions[:, None] - positions, sigma)


class BilateralGrid:
    """The coarse grid of position and grey level on which frames of one (H, W) shape are filtered."""

    def __init__(self, shape: tuple[int, ...], as_array: Callable[[Plane], Array] = np.asarray) -> None:
        self.cell = cell = max(1, round(max(shape) / _CELLS_PER_SIDE))
        self.rows, self.columns = cells = [-(-side // cell) for side in shape]
        # The position of each pixel row and column, in cells.
        self.y, self.x = (
            np.clip((np.arange(pixels, dtype=np.float32) + 0.5) / cell - 0.5, 0, count - 1)
            for pixels, count in zip(shape, cells, strict=True)
        )
        self._blurs = [
            [as_array(_build_blur_matrix(count, sigma / cell)) for count in cells] for sigma in _scale_sigmas(shape)
        ]
        self._range_weights = as_array(_compute_gaussian(_LEVELS[:, None] - _BIN_CENTRES, RANGE_SIGMA))

    def get_bin_offsets(self, height: int) -> NDArray[np.int64]:
        """Return (height, W): the start of each pixel's histogram in the concatenated histograms of all cells."""
        row, column = np.arange(height) // self.cell, np.arange(len(self.x)) // self.cell
        return (row * self.columns * BINS)[:, None] + column * BINS

    def sum_by_level(self, histograms: Array) -> Array:
        """Return (2, levels, rows, columns): the sums of values and of counts, range-weighted for each level."""
        return (self._range_weights @ histograms.reshape(2, -1, BINS).mT).reshape(2, len(_LEVELS), -1, self.columns)

    def compute_log_illumination(self, sums: Array, xp: ModuleType = np) -> Array:
        """Return (levels, rows, columns): the mean over scales of log(bilateral filter)."""
        blurred = (vertical @ sums @ horizontal for vertical, horizontal in self._blurs)
        product = math.prod(total / weight.clip(min=1e-20) + BLACK_OFFSET for total, weight in blurred)
        return xp.log(product) / len(SPATIAL_SIGMAS)


def _compute_strip_gains(value: NDArray[np.uint8], strength: float) -> Iterator[tuple[slice, Plane]]:
    """Filter `value` on a BilateralGrid, and yield each strip of rows with its pixels' gains."""
    grid = BilateralGrid(value.shape)
    height = _STRIP_CELLS * grid.cell
    strips = [slice(top, top + height) for top in range(0, len(value), height)]
    bin_offsets, x = grid.get_bin_offsets(height), np.tile(grid.x, (height, 1))
    sums = np.concatenate([grid.sum_by_level(_compute_histograms(value[strip], bin_offsets)) for strip in strips], 2)
    levels = _compute_attenuation(grid.compute_log_illumination(sums), strength)
    # With the levels stacked as one tall image, and the slope to the next level as its second channel, one bilinear
    # lookup serves as a trilinear one. OpenCV's remap is three times faster on four channels than on two.
    planes = [plane.reshape(-1, grid.columns) for plane in (levels[:-1], np.diff(levels, axis=0) / LEVEL_STEP)]
    table = cv2.merge(planes * 2)
    for strip in strips:
        strip_value = value[strip]
        y = strip_value // LEVEL_STEP * np.float32(grid.rows) + grid.y[strip, None]
        samples = cv2.remap(table, x[: len(y)], y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        attenuation = cv2.extractChannel(samples, 0) + cv2.extractChannel(samples, 1) * (strip_value & (LEVEL_STEP - 1))
        yield strip, _roll_off_gain(strip_value.astype(np.float32), attenuation)


def _compute_histograms(value: NDArray[np.uint8], bin_offsets: NDArray[np.int64]) -> NDArray[np.float32]:
    """Return (2, cells * BINS): each bin's sum of values and its count."""
    bin_offsets = bin_offsets[: len(value)]
    indices = (bin_offsets + value // BIN_WIDTH).ravel()
    packed = np.bincount(indices, value.ravel() + _COUNT_UNIT, bin_offsets[-1, -1] + BINS)
    counts = np.floor(packed * (1 / _COUNT_UNIT))
    return np.array([packed - counts * _COUNT_UNIT, counts], np.float32)
