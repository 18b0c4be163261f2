"""Generate demo data: stills of hillsides with plumes, flames and distractors, and footage of ignitions."""

from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fire_core.data.plumes import Plume, blend_smoke
from fire_core.logs import show_progress
from fire_core.settings import Settings
from fire_core.vision.detections import CLASS_NAMES
from fire_core.vision.images import Image, write_image

Plane = NDArray[np.float32]  # (H, W)

WIDTH, HEIGHT = 160, 128
_Y, _X = np.indices((HEIGHT, WIDTH), np.float32)
_FOOTAGE_START_TIME = 1_720_008_000  # noon UTC
_SECONDS_PER_DAY = 86_400
_FOOTAGE_MINUTES = 20  # of negatives, and on either side of an ignition, at one frame a minute
_PLUME_DENSITY, _VISIBLE_DENSITY = 1.0, 0.1  # optical density: the peak after five minutes, and at a box's edge


class DemoSettings(Settings):
    scenes: int = Field(400, ge=10, le=100_000)
    size: int = Field(128, ge=64, le=2048, multiple_of=32)  # of every model's input, while there is no real data
    seed: int = Field(0, ge=0)
    views: int = Field(8, ge=0, le=1000)  # cameras in the generated footage, each with one fire


def write_demo(directory: Path, settings: DemoSettings) -> None:
    """Write an ordinary source: images, class-index masks and the class names."""
    for index in show_progress(range(settings.scenes), "Drawing demo scenes"):
        image, classes = generate_demo_scene(np.random.default_rng([settings.seed, index]))
        # Numbered names would be grouped as the frames of one video.
        name = f"{np.random.default_rng([settings.seed, index, 1]).bytes(8).hex()}.png"
        write_image(directory / "images" / name, image)
        write_image(directory / "masks" / name, classes)
    (directory / "classes.txt").write_text("\n".join(CLASS_NAMES) + "\n", encoding="utf-8")


def write_demo_footage(directory: Path, settings: DemoSettings) -> None:
    """Write a footage source with, for each view, a directory of negatives and one with an ignition, and boxes.csv."""
    rows = ["filename,class,xmin,ymin,xmax,ymax"]
    for view_index in show_progress(range(settings.views), "Drawing demo footage"):
        rng = np.random.default_rng([settings.seed, view_index, 2])
        landscape = _generate_landscape(rng)
        ignition_time = _FOOTAGE_START_TIME + 2 * _SECONDS_PER_DAY * view_index
        for index, frame in enumerate(_generate_frames(rng, landscape, _FOOTAGE_MINUTES)):
            time = ignition_time - _SECONDS_PER_DAY + 60 * index
            write_image(directory / f"view{view_index}-calm" / f"{time}.jpg", _add_sensor_noise(rng, frame))
        source_xy = WIDTH * rng.uniform(0.25, 0.75), HEIGHT * rng.uniform(0.7, 0.9)
        plume, colour = Plume.sample(rng, source_xy, _FOOTAGE_MINUTES), np.full(3, rng.uniform(190, 235), np.float32)
        gain = _PLUME_DENSITY / plume.render_density(rng, 5, (HEIGHT, WIDTH)).max(initial=1e-3)
        for minute, frame in enumerate(_generate_frames(rng, landscape, 2 * _FOOTAGE_MINUTES + 1), -_FOOTAGE_MINUTES):
            name = f"view{view_index}-fire/{ignition_time + 60 * minute}_{60 * minute:+06d}.jpg"
            density = gain * plume.render_density(rng, minute, (HEIGHT, WIDTH))
            write_image(directory / name, _add_sensor_noise(rng, frame + blend_smoke(frame, density, colour)))
            x, y, width, height = cv2.boundingRect((density > _VISIBLE_DENSITY).astype(np.uint8))
            if width:
                rows.append(f"{name},smoke,{x},{y},{x + width},{y + height}")
    (directory / "boxes.csv").write_text("\n".join(rows) + "\n", encoding="utf-8")


def _generate_frames(rng: np.random.Generator, landscape: NDArray[np.float32], count: int) -> Iterator[Plane]:
    """Yield `landscape` under a drifting cloud shadow and a varying exposure."""
    shadow, speed, exposure = _generate_noise(rng, 3), rng.uniform(-2, 2), rng.uniform(0.85, 1.05)
    tiled_shadow = np.hstack([shadow, shadow[:, ::-1]])
    for index in range(count):
        exposure += rng.normal(0, 0.004)
        illumination = exposure * (0.9 + 0.2 * np.roll(tiled_shadow, round(speed * index), 1)[:, :WIDTH])
        yield (landscape * illumination[..., None]).astype(np.float32)


def _add_sensor_noise(rng: np.random.Generator, image: NDArray[np.floating]) -> Image:
    return np.clip(image + 2 * rng.standard_normal(image.shape, np.float32), 0, 255).astype(np.uint8)


def generate_demo_scene(rng: np.random.Generator) -> tuple[Image, NDArray[np.uint8]]:
    """Return an image and its mask, with 0 for background, 1 for smoke and 2 for fire."""
    image = _generate_landscape(rng)
    classes = np.zeros((HEIGHT, WIDTH), np.uint8)
    flames = []
    # A site on either side, so that two plumes rarely merge into one object.
    for left in (0.12, 0.62):
        x, y = WIDTH * (left + rng.uniform(0, 0.26)), HEIGHT * rng.uniform(0.6, 0.95)
        kind = rng.choice(["nothing", "smoke", "fire", "both"], p=[0.4, 0.22, 0.2, 0.18])
        if kind in ("smoke", "both"):
            plume = _generate_plume(rng, x, y - 6)
            grey = rng.uniform(150, 230) * (0.8 + 0.3 * _generate_noise(rng, 14))
            _blend_colour(image, grey[..., None] * (0.93, 0.97, 1), 0.92 * plume)
            classes[plume > 0.4] = 1
        if kind in ("fire", "both"):
            flames.append(_generate_flame(rng, x, y))
    image *= rng.uniform(0.25, 0.5) if rng.random() < 0.15 else rng.uniform(0.85, 1.1)  # dusk or day
    for heat in flames:
        _blend_colour(
            image, np.dstack([150 * heat**3, 70 + 185 * heat, np.full_like(heat, 255)]), np.clip(5 * heat, 0, 1)
        )
        classes[heat > 0.1] = 2
    image += rng.normal(0, 2, image.shape)
    return np.clip(image, 0, 255).astype(np.uint8), classes


def _generate_landscape(rng: np.random.Generator) -> NDArray[np.float32]:
    zenith, horizon = rng.uniform((170, 110, 60), (240, 170, 120)), rng.uniform((170, 160, 130), (235, 210, 200))
    image = (zenith + (horizon - zenith) * np.minimum(2 * _Y / HEIGHT, 1)[..., None]).astype(np.float32)
    if rng.random() < 0.3:
        sun = np.hypot(_X - rng.uniform(0, WIDTH), _Y - rng.uniform(5, 30))
        _blend_colour(image, np.array([170, 235, 255]), np.clip(rng.uniform(2, 3.5) - sun / 3, 0, 1))
    clouds = np.clip(4 * (_generate_noise(rng, 4, stretch=3) - rng.uniform(0.5, 0.8)), 0, 0.8)
    _blend_colour(image, np.array([245, 245, 245]), clouds)
    for ridge_height, haze in ((0.3, 0.4), (0.48, 0.2), (0.7, 0.0)):
        ridge = HEIGHT * (ridge_height + rng.uniform(-0.1, 0.1) + 0.4 * (_generate_noise(rng, 3)[0] - 0.5))
        forest = (
            rng.uniform((20, 55, 25), (55, 115, 95))
            * (0.3 + 0.7 * _generate_noise(rng, 5) + 0.7 * _generate_noise(rng, 30))[..., None]
        )
        _blend_colour(image, forest * (1 - haze) + horizon * haze, np.clip(_Y - ridge, 0, 1))
    return image


def _generate_plume(rng: np.random.Generator, x: float, y: float) -> Plane:
    height = rng.uniform(28, 68)
    rise = np.clip((y - _Y) / height, 0, 1)
    axis = x + rng.uniform(-0.4, 0.4) * height * rise**1.5
    radius = (3 + rng.uniform(0.2, 0.33) * height * rise) * (0.75 + 0.5 * _generate_noise(rng, 10))
    return np.clip(3 * np.minimum(1 - np.abs(_X - axis) / radius, 4 * rise * (1 - rise)), 0, 1)


def _generate_flame(rng: np.random.Generator, x: float, y: float) -> Plane:
    half_width, height = rng.uniform(7, 18), rng.uniform(14, 32)
    tongues = height * (0.6 + 0.8 * _generate_noise(rng, 25)[0])
    rise = np.where(y > _Y, (y - _Y) / tongues, (_Y - y) / 3)
    return np.clip(1 - np.hypot((_X - x) / half_width, rise), 0, 1)


def _generate_noise(rng: np.random.Generator, cell_count: int, stretch: int = 1) -> Plane:
    """Return smooth noise from about 0 to 1, with `cell_count` cells across the image and a finer octave."""
    coarse, fine = (
        cv2.resize(rng.random((n * stretch, n), np.float32), (WIDTH, HEIGHT), interpolation=cv2.INTER_CUBIC)
        for n in (cell_count, 3 * cell_count)
    )
    return np.asarray(0.75 * coarse + 0.25 * fine, np.float32)


def _blend_colour(image: NDArray[np.float32], colour: NDArray[np.floating], opacity: NDArray[np.floating]) -> None:
    image += (colour - image) * opacity[..., None]
