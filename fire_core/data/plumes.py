"""Simulated smoke plumes, drawn into frames of a fixed view."""

from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np
from numpy.typing import NDArray

from fire_core.vision.images import Image

Floats = NDArray[np.floating]

_PUFF_COUNT = 64
_DARK_SMOKE_FRACTION = 0.15


def generate_smooth_noise(rng: np.random.Generator, shape_hw: tuple[int, int], wavelength: float) -> Floats:
    """Return an (H, W) random field of about unit variance, whose features are about `wavelength` pixels wide."""
    coarse = rng.standard_normal([int(side / wavelength) + 2 for side in shape_hw], np.float32)
    return np.asarray(cv2.resize(coarse, shape_hw[::-1], interpolation=cv2.INTER_CUBIC), np.float32)


@dataclass(frozen=True, eq=False)
class Plume:
    """Gaussian puffs that leave one source, then rise, drift, spread and thin. Lengths are pixels, times minutes."""

    source_xy: tuple[float, float]
    release_times: Floats  # (puffs,), from ignition
    velocities_xy: Floats  # (puffs, 2)
    masses: Floats  # (puffs,)
    initial_radius: float
    spread_rate: float
    ridge: tuple[float, float]  # terrain hides what is below this line: its height above the source, and its slope

    @classmethod
    def sample(
        cls, rng: np.random.Generator, source_xy: tuple[float, float], duration: float, scale: float = 1
    ) -> Self:
        """Return a random plume that burns for `duration` minutes. At `scale` 1 it rises about 2 pixels a minute."""
        release_times = np.sort(rng.uniform(0, duration, _PUFF_COUNT))
        release_times[0] = 0
        rise, wind = rng.lognormal(0.45, 0.5), rng.normal(0, 1.5)
        # Gusts are shared by consecutive puffs, which bends the column and makes it billow.
        gusts = rng.normal(size=(_PUFF_COUNT // 8, 3)).repeat(8, 0) + 0.7 * rng.normal(size=(_PUFF_COUNT, 3))
        velocities_xy = np.array([wind, -rise]) + gusts[:, :2] * [0.35 + 0.15 * abs(wind), 0.25 * rise]
        masses = np.exp(0.45 * gusts[:, 2]) * (0.5 + release_times) ** rng.uniform(0, 1.2)
        ridge = (scale * rng.uniform(0, 3) if rng.random() < 0.4 else -np.inf, rng.normal(0, 0.15))
        radius, spread_rate = scale * rng.uniform(0.5, 1.2), scale * rng.uniform(0.25, 0.8)
        times, velocities, weights = (a.astype(np.float32) for a in (release_times, scale * velocities_xy, masses))
        return cls(source_xy, times, velocities, weights, radius, spread_rate, ridge)

    def render_density(self, rng: np.random.Generator, minutes: float, shape_hw: tuple[int, int]) -> Floats:
        """Return the (H, W) optical density, in arbitrary units, `minutes` after ignition."""
        is_released = self.release_times < minutes
        if not is_released.any():
            return np.zeros(shape_hw, np.float32)
        ages = (minutes - self.release_times[is_released, None]).astype(np.float32)
        centres_xy = np.array(self.source_xy, np.float32) + self.velocities_xy[is_released] * ages ** np.array(
            [0.95, 0.75], np.float32
        )
        radii = self.initial_radius + self.spread_rate * ages**0.75
        ys, xs = (np.arange(side, dtype=np.float32) for side in shape_hw)
        # The floor keeps the products out of the subnormal range, where the matrix product is very slow.
        columns, rows = (
            np.exp(np.maximum(-0.5 * ((axis - centres_xy[:, i, None]) / radii) ** 2, -20))
            for i, axis in enumerate((xs, ys))
        )
        density = (rows * (self.masses[is_released, None] / radii**1.5)).T @ columns
        density *= np.exp(0.25 * generate_smooth_noise(rng, shape_hw, max(2.0, 1.2 * float(radii.mean()))))
        height, slope = self.ridge
        if np.isfinite(height):
            density *= (self.source_xy[1] - height + slope * (xs - self.source_xy[0]) - ys[:, None]).clip(0, 1)
        return density


def sample_smoke_colour(rng: np.random.Generator, background: Floats, illumination: float) -> Floats:
    """Return the BGR colour of opaque smoke in front of `background`: white, grey, bluish, brown or sooty.

    `illumination` is 1 in daylight and 0 at night, when smoke scatters no light.
    """
    tint = 1 + rng.normal(0, 0.045) * np.array([1, 0, -1]) + rng.normal(0, 0.01, 3)
    if rng.random() < _DARK_SMOKE_FRACTION:
        colour = tint * background.mean() * rng.uniform(0.25, 0.7)
    else:
        colour = tint * min(250, background.mean() * rng.uniform(0.9, 1.3) + illumination * rng.uniform(30, 120))
    haze = rng.uniform(0, 0.5)  # the air in front of a distant plume gives it the background's colour
    return np.asarray(colour + haze * (background - colour), np.float32)


def blend_smoke(frame: Floats, density: Floats, colour: Floats) -> Floats:
    """Return what smoke of this (H, W) optical density adds to the (H, W, 3) `frame`, by the Beer-Lambert law."""
    opacity = 1 - np.exp(-density)
    return cv2.merge([opacity] * 3) * cv2.subtract((*map(float, colour), 0.0), frame)  # type: ignore[call-overload]


def find_skyline(frames: Image) -> NDArray[np.int_]:
    """Return, for each column of (T, H, W, 3) `frames`, the first row of static texture. Fires start below it."""
    greys = frames[:: max(1, len(frames) // 6)].mean(3, dtype=np.float32)
    details = np.stack([grey - cv2.GaussianBlur(grey, (0, 0), 1.2) for grey in greys])
    height, width = details.shape[1:]
    window = max(3, width // 16), 5
    static_energy, total_energy = (cv2.blur(e, window) for e in (details.mean(0) ** 2, (details**2).mean(0)))
    is_textured = (static_energy > 0.25) & (static_energy > 0.7 * total_energy)  # clouds move, and terrain does not
    is_textured[: height // 12] = False  # cameras print their name and clock there
    rows = np.where(is_textured.any(0), is_textured.argmax(0), height // 2)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(rows, width // 8, "reflect"), 2 * (width // 8) + 1)
    return np.median(windows, axis=1).astype(int)  # masts and wires are narrower than the window
