"""Compare images in log-polar coordinates, where a rotation and a zoom about the centre are both shifts."""

import cv2
import numpy as np
import scipy.fft
from numpy.typing import NDArray

from fire_core.vision.images import Image

# Ledgers store samples of deleted images, so a change to how they are computed needs a new ledger format.
_RING_COUNT = 22
_ANGLE_COUNT = 32
_RING_STEP = 0.1  # natural logarithm of the ratio between consecutive radii
_SAMPLING_SIDE = 192
_ASSUMED_ASPECT_RATIOS = (1.38, 1.72)  # of a square image before it was stretched: near 4:3 and 3:2, and near 16:9
SAMPLES_SHAPE = (3, _RING_COUNT, _ANGLE_COUNT // 2)  # aspect ratios, rings from the outermost, two 4-bit values a byte

_WINDOW_RINGS = 15  # the other 7 allow a zoom of 2, which cropping the corners of a 16:9 image at 45 degrees needs
_ROTATION_COUNT = 128
_CHUNK_SIZE = 2048
# The windows that are searched, as (aspect ratio index, first ring). Verification tries the rings between them.
WINDOWS = np.array([(0, 0), (0, 3), (0, 6), (1, 0), (2, 0)])
_RING_OFFSETS = (-1.5, -1, -0.5, 0.5, 1, 1.5)

PackedSamples = NDArray[np.uint8]  # (N, *SAMPLES_SHAPE)
FloatArray = NDArray[np.float32]

# The disc is sampled 4 times finer than the rings and 8 times finer than the angles, then averaged.
_RADII = 0.48 * _SAMPLING_SIDE * np.exp(-_RING_STEP * (np.arange(4 * _RING_COUNT) + 0.5) / 4)
_ANGLES = np.linspace(0, 2 * np.pi, 8 * _ANGLE_COUNT, endpoint=False)
_MAP_X = ((_SAMPLING_SIDE - 1) / 2 + np.outer(_RADII, np.cos(_ANGLES))).astype(np.float32)
_MAP_Y = ((_SAMPLING_SIDE - 1) / 2 + np.outer(_RADII, np.sin(_ANGLES))).astype(np.float32)


def compute_polar_samples(image: Image) -> bytes:
    """Sample the inscribed disc at its own and at other aspect ratios.

    Export tools stretch images to a square before or after rotating them. So a square `image` is also sampled
    with that stretch undone, and any other with the stretch applied, which leaves its third sample zero.
    """
    grey = np.asarray(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY), np.uint8)
    height, width = grey.shape
    detail = np.zeros((SAMPLES_SHAPE[0], _RING_COUNT, _ANGLE_COUNT), np.float32)
    for index, aspect_ratio in enumerate((1, *_ASSUMED_ASPECT_RATIOS) if width == height else (width / height, 1)):
        detail[index] = _sample_disc(grey, aspect_ratio)
    nibbles = np.clip(np.round(3.5 * detail), -7, 7).astype(np.int8).view(np.uint8) & 15
    return (nibbles[..., ::2] << 4 | nibbles[..., 1::2]).tobytes()


def compute_invariants(samples: PackedSamples) -> FloatArray:
    """Return (N * len(WINDOWS), D) unit vectors that rotation, mirroring and a small zoom leave almost unchanged."""
    taper = np.sqrt(np.hanning(_WINDOW_RINGS + 2)[1:-1, None]).astype(np.float32)
    radial_frequencies = np.arange(1, 6)
    invariants = np.empty((len(samples), len(WINDOWS), len(radial_frequencies), 14), np.float32)
    for start in range(0, len(samples), _CHUNK_SIZE):
        rings = _unpack_samples(samples[start : start + _CHUNK_SIZE])
        windows = np.stack([rings[:, aspect, first : first + _WINDOW_RINGS] for aspect, first in WINDOWS], 1)
        power = np.abs(scipy.fft.rfft2(windows * taper)[..., 1:15]) ** 2
        magnitudes = (power[:, :, radial_frequencies] + power[:, :, -radial_frequencies]) ** 0.25
        for axis in 2, 3:  # every photo's spectrum has the same slope along each axis
            magnitudes -= magnitudes.mean(axis, keepdims=True)
        norms = np.sqrt((magnitudes**2).sum((2, 3), keepdims=True))
        invariants[start : start + _CHUNK_SIZE] = magnitudes / np.maximum(norms, 1e-6)
    return invariants.reshape(len(samples) * len(WINDOWS), len(radial_frequencies) * 14)


def correlate_windows(
    samples: PackedSamples, has_filled_corners: NDArray[np.bool_], pairs: NDArray[np.int64]
) -> FloatArray:
    """Return the best correlation, over rotation, mirroring and zoom, of (K, 2) rows of `compute_invariants`."""
    scores = []
    for chunk in np.array_split(pairs, len(pairs) // _CHUNK_SIZE + 1):
        image_indices, window_indices = np.divmod(chunk.T, len(WINDOWS))
        rings = _unpack_samples(samples[image_indices, WINDOWS[window_indices, 0]])  # (2, K, rings, angles)
        first_rings = WINDOWS[window_indices, 1]
        # On an expanded canvas the outer rings cross the filled corners, whose edges unrelated images can share.
        first_rings += has_filled_corners[image_indices].all(0) * (_RING_COUNT - _WINDOW_RINGS - first_rings.max(0))
        spectra = scipy.fft.rfft(rings)[..., 1:-1]
        windows = [_extract_window(spectra[index], first_rings[index]) for index in (0, 1)]
        best_scores = _correlate_spectra(*windows)
        for index in 0, 1:
            for offset in _RING_OFFSETS:
                shifted = _extract_window(spectra[index], first_rings[index] + offset)
                best_scores = np.maximum(best_scores, _correlate_spectra(shifted, windows[1 - index]))
        scores.append(best_scores)
    return np.concatenate(scores)


def extract_centres(samples: PackedSamples) -> FloatArray:
    """Return (2, N, D) unit vectors of the inner rings, which hold no filled corner: as they are, and mirrored."""
    rings = _unpack_samples(samples[:, 0, -_WINDOW_RINGS:])
    mirrored = np.roll(rings[..., ::-1], _ANGLE_COUNT // 2, -1)
    vectors = np.stack([rings, mirrored]).reshape(2, len(samples), _WINDOW_RINGS * _ANGLE_COUNT)
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=2, keepdims=True), 1e-6), np.float32)


def _sample_disc(grey: Image, aspect_ratio: float) -> FloatArray:
    """Return the (rings, angles) normalised detail of the disc inscribed in `grey` displayed at `aspect_ratio`."""
    height, width = grey.shape
    left, top = int(width * max(0, 1 - 1 / aspect_ratio) / 2), int(height * max(0, 1 - aspect_ratio) / 2)
    crop = grey[top : height - top, left : width - left]
    square = cv2.resize(crop, (_SAMPLING_SIDE, _SAMPLING_SIDE), interpolation=cv2.INTER_AREA).astype(np.float32)
    samples = cv2.remap(square, _MAP_X, _MAP_Y, cv2.INTER_LINEAR)
    reduced = cv2.resize(samples, (2 * _ANGLE_COUNT, 2 * _RING_COUNT), interpolation=cv2.INTER_AREA)
    polar = _blur_polar(np.asarray(reduced, np.float32), 1, 0.75)
    detail = np.asarray(cv2.resize(polar, (_ANGLE_COUNT, _RING_COUNT), interpolation=cv2.INTER_AREA), np.float32)
    # Removing what is constant along a radius removes the horizon, which every landscape has at some rotation.
    detail -= cv2.GaussianBlur(detail, (1, 0), sigmaX=0, sigmaY=1.5)
    detail -= detail.mean(1, keepdims=True)
    return detail / (np.sqrt(_blur_polar(detail * detail, 1.5, 1.5)) + 0.5)


def _blur_polar(polar: FloatArray, ring_sigma: float, angle_sigma: float) -> FloatArray:
    margin = int(4 * angle_sigma)
    padded = cv2.copyMakeBorder(polar, 0, 0, margin, margin, cv2.BORDER_WRAP)
    blurred = cv2.GaussianBlur(padded, (0, 0), sigmaX=angle_sigma, sigmaY=ring_sigma)
    return np.asarray(blurred[:, margin:-margin], np.float32)


def _unpack_samples(samples: PackedSamples) -> FloatArray:
    nibbles = np.stack([samples, samples << 4], -1).view(np.int8) >> 4  # the arithmetic shift restores the sign
    return nibbles.reshape(*samples.shape[:-1], _ANGLE_COUNT).astype(np.float32)


def _extract_window(spectra: NDArray[np.complex64], first_rings: NDArray[np.number]) -> NDArray[np.complex64]:
    """Return _WINDOW_RINGS rings of each (rings, harmonics) spectrum, with norm 1. Half rings are interpolated."""
    positions = np.clip(first_rings, 0, _RING_COUNT - _WINDOW_RINGS)[:, None] + np.arange(_WINDOW_RINGS)
    rows = np.arange(len(spectra))[:, None]
    window = spectra[rows, np.floor(positions).astype(int)] + spectra[rows, np.ceil(positions).astype(int)]
    parts = window.view(np.float32)  # real arithmetic is several times faster than complex
    parts /= np.maximum(np.sqrt(np.einsum("kij,kij->k", parts, parts)), 1e-6)[:, None, None]
    return window


def _correlate_spectra(first: NDArray[np.complex64], second: NDArray[np.complex64]) -> FloatArray:
    cross_spectra = np.stack([(first * second.conj()).sum(1), (first * second).sum(1)], 1)  # direct, mirrored
    correlations = scipy.fft.irfft(np.pad(cross_spectra, ((0, 0), (0, 0), (1, 0))), _ROTATION_COUNT, norm="forward")
    return correlations.max((1, 2)) / 2
