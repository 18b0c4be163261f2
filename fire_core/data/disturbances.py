"""Simulated changes of a fixed view that are not smoke.

Each function modifies `frames` in place. `frames` is (T, H, W, 3) float32 BGR, newest first, and `ages` is their (T,)
ages in minutes. Frames of equal age stay equal.
"""

from collections.abc import Callable

import cv2
import numpy as np

from fire_core.data.plumes import Floats, blend_smoke, generate_smooth_noise


def add_disturbances(rng: np.random.Generator, frames: Floats, ages: Floats, rate: float = 1) -> None:
    """Apply each disturbance with its probability, multiplied by `rate`."""
    for add_disturbance, probability in DISTURBANCES:
        if rng.random() < rate * probability:
            add_disturbance(rng, frames, ages)


def _sample_onset(rng: np.random.Generator, ages: Floats) -> Floats:
    """Return (T,) strengths in [0, 1] of an effect that begins, suddenly or gradually, within the frames' time span."""
    start_age = max(0.1, float(ages[rng.integers(1, len(ages))])) * rng.uniform(0.3, 1)
    return ((start_age - ages) / (start_age * rng.uniform(0.01, 1))).clip(0, 1)


def _sample_presence(rng: np.random.Generator, ages: Floats) -> Floats:
    """Return (T,) strengths in [0, 1] of an effect that begins, or that ends, within the frames' time span."""
    strengths = _sample_onset(rng, ages)
    return strengths if rng.random() < 0.65 else 1 - strengths


def _render_ellipse(
    shape_hw: tuple[int, ...], centre_xy: Floats, radii_xy: Floats, angle: float, blur: float
) -> Floats:
    """Return an (H, W) mask whose edge is `blur` of its radius wide."""
    ys, xs = (
        np.arange(side, dtype=np.float32) - float(centre)
        for side, centre in zip(shape_hw, centre_xy[::-1], strict=False)
    )
    cos, sin = float(np.cos(angle)), float(np.sin(angle))
    distance = cv2.magnitude(
        (xs * cos + ys[:, None] * sin) / float(radii_xy[0]), (ys[:, None] * cos - xs * sin) / float(radii_xy[1])
    )
    return np.asarray(((1 - distance) / blur + 0.5).clip(0, 1), np.float32)


def _sample_point(rng: np.random.Generator, frames: Floats) -> Floats:
    return (rng.random(2) * frames.shape[2:0:-1]).astype(np.float32)


def add_exposure_step(rng: np.random.Generator, frames: Floats, ages: Floats) -> None:
    """Change the gain, white balance and black level."""
    gain, offset = rng.normal(0, 0.12) + rng.normal(0, 0.03, 3), rng.normal(0, 6)
    for frame, strength in zip(frames, _sample_onset(rng, ages), strict=True):
        frame[:] = cv2.transform(frame, np.c_[np.diag(np.exp(strength * gain)), np.full(3, strength * offset)])


def add_cloud_shadows(rng: np.random.Generator, frames: Floats, ages: Floats) -> None:
    """Move patches of shade and sunlight over the scene. They scale its texture, which smoke covers instead."""
    height, width = frames.shape[1:3]
    field = generate_smooth_noise(rng, (height * 2, width), rng.uniform(12, 40))[::2]  # foreshortened
    field = ((field - rng.uniform(0, 1.5)) * rng.uniform(0.5, 3)).clip(0, 1)
    log_gain, speed = rng.choice([-1, 1]) * rng.uniform(0.1, 0.5), rng.normal(0, 4)
    sunlight = rng.uniform(0.5, 1), 0.95, rng.uniform(1, 1.2)  # BGR
    for frame, age, strength in zip(frames, ages, _sample_onset(rng, ages), strict=True):
        shifted = np.roll(field, int(speed * age), 1) * np.float32(log_gain * strength)
        frame *= cv2.merge([1 + shifted * channel for channel in sunlight])


def add_sunlit_structure(rng: np.random.Generator, frames: Floats, ages: Floats) -> None:
    """Brighten a sharp-edged strip or patch, as when the sun reaches a mast or a roof near the camera."""
    radii_xy, angle = (
        np.exp(rng.uniform([0, 1], [2, 3.5])),
        rng.normal(0, 0.2) if rng.random() < 0.6 else rng.uniform(0, 3),
    )
    mask = _render_ellipse(frames.shape[1:], _sample_point(rng, frames), radii_xy, angle, 1 / radii_xy[0])
    grey = cv2.cvtColor(frames[-1], cv2.COLOR_BGR2GRAY)
    if rng.random() < 0.6 and mask.sum() > 1:  # only one of the surfaces there is lit
        mask *= (rng.choice([-1.0, 1.0]).item() * (grey - float(np.average(grey, weights=mask))) / 4).clip(0, 1)
    gain = cv2.merge([mask * channel for channel in (rng.uniform(0.5, 1), 0.95, 1.05)]) * rng.uniform(0.3, 1.5)
    for frame, strength in zip(frames, _sample_presence(rng, ages), strict=True):
        frame *= 1 + strength * gain


def add_glint(rng: np.random.Generator, frames: Floats, ages: Floats) -> None:
    """Add a small, bright reflection on a high-contrast surface. It brightens or fades, but does not rise or spread."""
    edges = cv2.blur(np.abs(cv2.Laplacian(frames[0, ..., 1], cv2.CV_32F)), (9, 9))
    points_xy = (rng.random((4, 2)) * frames.shape[2:0:-1]).astype(int)
    centre_xy = points_xy[edges[points_xy[:, 1], points_xy[:, 0]].argmax()]
    radii_xy, velocity_xy = np.exp(rng.uniform(0.2, 1.6, 2)), rng.normal(0, 0.08, 2)
    angle, light = rng.normal(0, 0.3), rng.uniform(20, 160) * np.array([rng.uniform(0.7, 1), 0.95, 1])
    for frame, age, strength in zip(frames, ages, _sample_presence(rng, ages), strict=True):
        if strength:
            mask = _render_ellipse(frame.shape, centre_xy - velocity_xy * age, radii_xy, angle, 1.5) ** 2
            frame += cv2.merge([mask * float(strength * channel) for channel in light])


def add_lens_flare(rng: np.random.Generator, frames: Floats, ages: Floats) -> None:
    """Add a tinted disc or streak that moves slowly with the sun."""
    centre_xy, velocity_xy, radius = _sample_point(rng, frames), rng.normal(0, 0.4, 2), np.exp(rng.uniform(0.7, 3))
    radii_xy = np.array([radius, radius] if rng.random() < 0.6 else [radius / 2, 100], np.float32)
    angle, blur, light = rng.uniform(0, 3.2), rng.uniform(0.1, 1), rng.uniform(10, 70) * rng.uniform(0.35, 1, 3)
    for frame, age, strength in zip(frames, ages, _sample_onset(rng, ages), strict=True):
        if strength:
            mask = _render_ellipse(frame.shape, centre_xy - velocity_xy * age, radii_xy, angle, blur)
            frame += cv2.merge([mask * float(strength * channel) for channel in light])


def add_raindrops(rng: np.random.Generator, frames: Floats, ages: Floats) -> None:
    """Blur and brighten discs, as drops on the lens do."""
    for _ in range(rng.integers(1, 3)):
        radius, brightness = np.exp(rng.uniform(1, 2.8)), rng.uniform(-15, 35)
        radii_xy = np.array([radius, radius * rng.uniform(1, 1.3)], np.float32)
        mask = cv2.merge(
            [_render_ellipse(frames.shape[1:], _sample_point(rng, frames), radii_xy, 0, rng.uniform(0.1, 0.5))] * 3
        )
        for frame in (frames[index] for index in np.flatnonzero(_sample_onset(rng, ages) > 0)):
            frame += mask * (cv2.blur(frame, (int(radius) + 2,) * 2) + brightness - frame)


def add_fog(rng: np.random.Generator, frames: Floats, ages: Floats) -> None:
    """Thicken or clear a wide, smooth layer of haze."""
    density = np.exp(0.5 * generate_smooth_noise(rng, (frames.shape[1], frames.shape[2]), 70)) * rng.uniform(0.1, 0.8)
    strengths, colour = _sample_onset(rng, ages), np.full(3, rng.uniform(150, 230), np.float32)
    for frame, strength in zip(frames, strengths if rng.random() < 0.6 else 1 - strengths, strict=True):
        frame += blend_smoke(frame, density * strength, colour)


def add_drifting_cloud(rng: np.random.Generator, frames: Floats, ages: Floats) -> None:
    """Move a cloud across the view. Unlike a plume, it has no fixed source and is in the earlier frames too."""
    centre_xy, radii_xy = _sample_point(rng, frames), np.exp(rng.uniform([1.5, 0.8], [3, 2]))
    velocity_xy = np.array([rng.choice([-1, 1]) * rng.uniform(0.5, 3), rng.normal(0, 0.2)])
    texture = np.exp(0.6 * generate_smooth_noise(rng, (frames.shape[1], frames.shape[2]), 5)) * rng.uniform(0.2, 1)
    colour = np.full(3, rng.uniform(160, 245), np.float32)
    for frame, age in zip(frames, ages, strict=True):
        mask = _render_ellipse(frame.shape, centre_xy - velocity_xy * age, radii_xy, 0, 1.5) ** 2
        frame += blend_smoke(frame, mask * np.roll(texture, -int(velocity_xy[0] * age), 1), colour)


def add_lamp_or_vehicle(rng: np.random.Generator, frames: Floats, ages: Floats) -> None:
    """Add a small object: a lamp that is switched on, a parked vehicle, a bird or an insect."""
    radii_xy = np.exp(rng.uniform(0, 1.3)) * np.array([rng.uniform(1, 2), 1], np.float32)
    mask = _render_ellipse(frames.shape[1:], _sample_point(rng, frames), radii_xy, rng.normal(0, 0.3), 0.4)[..., None]
    mask *= rng.uniform(0.4, 1)
    colour = (rng.choice([20, 255]) * rng.uniform(0.75, 1, 3)).astype(np.float32)
    for frame in (frames[index] for index in np.flatnonzero(_sample_presence(rng, ages) > 0.5)):
        frame += mask * (colour - frame)


def add_flicker(rng: np.random.Generator, frames: Floats, ages: Floats) -> None:
    """Add noise to one region of every frame: foliage in the wind, traffic, waves, or a pixelated privacy mask."""
    shape_hw, wavelength = (frames.shape[1], frames.shape[2]), rng.uniform(1.5, 7)
    radii_xy = np.exp(rng.uniform(1, 3.5, 2)).astype(np.float32)
    amplitude = _render_ellipse(shape_hw, _sample_point(rng, frames), radii_xy, 0, 0.3) * rng.uniform(2, 9)
    noise_by_age = {age: generate_smooth_noise(rng, shape_hw, wavelength) * amplitude for age in np.unique(ages)}
    for frame, age in zip(frames, ages, strict=True):
        frame += cv2.merge([noise_by_age[age]] * 3)


def add_night_lights(rng: np.random.Generator, frames: Floats, ages: Floats) -> None:
    """Darken the scene, and add lamps whose glare varies from frame to frame."""
    is_monochrome, lamp_count = rng.random() < 0.5, rng.integers(2, 12)
    colour_matrix = (np.full((3, 3), 1 / 3) if is_monochrome else np.eye(3)) * rng.uniform(0.1, 0.6)
    # Each lamp is a small saturated core and a wide, faint glow.
    centres_xy = np.tile(rng.random((lamp_count, 2)) * frames.shape[2:0:-1], (2, 1))
    radii = np.exp(rng.uniform(-0.3, 1.2, lamp_count))
    radii, peaks = np.concatenate([radii, 3 * radii]), np.repeat([300, rng.uniform(20, 90)], lamp_count)
    columns, rows = (
        np.exp(np.maximum(-0.5 * ((np.arange(side) - centres_xy[:, i, None]) / radii[:, None]) ** 2, -20))
        for i, side in enumerate(frames.shape[2:0:-1])
    )
    tint, variation = np.ones(3) if is_monochrome else rng.uniform(0.6, 1, 3), rng.uniform(0.05, 0.6)
    switched_on = np.ones((len(ages), lamp_count))
    switched_on[:, 0] = _sample_onset(rng, ages)
    gains_by_age = {age: rng.lognormal(0, variation, lamp_count) for age in np.unique(ages)}
    for frame, age, strengths in zip(frames, ages, switched_on, strict=True):
        light = ((rows.T * (peaks * np.tile(strengths * gains_by_age[age], 2))) @ columns).astype(np.float32)
        frame[:] = cv2.transform(frame, colour_matrix) + cv2.merge([light * float(channel) for channel in tint])


def add_dusk(rng: np.random.Generator, frames: Floats, ages: Floats) -> None:
    """Fade the light toward blue or orange, with the noise of a raised sensor gain. Dawn is the reverse."""
    log_gain = -rng.uniform(0.2, 1.2) + rng.normal(0, 0.12) * np.array([1, 0, -1])
    strengths = 1 - ages / max(float(ages.max()), 1) * rng.uniform(0.3, 1)
    noise_by_age = {age: generate_smooth_noise(rng, (frames.shape[1], frames.shape[2]), 1.5) for age in np.unique(ages)}
    for frame, age, strength in zip(frames, ages, strengths if rng.random() < 0.5 else 1.3 - strengths, strict=True):
        noise = cv2.merge([noise_by_age[age] * float(2 * strength)] * 3)
        frame[:] = cv2.transform(frame, np.diag(np.exp(strength * log_gain))) + noise


def add_infrared_switch(rng: np.random.Generator, frames: Floats, ages: Floats) -> None:
    """Switch to or from monochrome infrared, in which vegetation is bright and the sky is dark."""
    weights = np.array([rng.uniform(-0.8, 0.2), rng.uniform(0.5, 1.2), rng.uniform(0.2, 0.7)])
    matrix = (
        np.tile(weights / weights.sum() * rng.uniform(0.7, 1.3), (3, 1))
        if weights.sum() > 0.3
        else np.full((3, 3), 1 / 3)
    )
    is_infrared = (_sample_onset(rng, ages) > 0) == (rng.random() < 0.5)
    for frame in (frames[index] for index in np.flatnonzero(is_infrared)):
        frame[:] = cv2.transform(frame, matrix)


DISTURBANCES: tuple[tuple[Callable[[np.random.Generator, Floats, Floats], None], float], ...] = (
    (add_cloud_shadows, 0.15),
    (add_sunlit_structure, 0.1),
    (add_glint, 0.12),
    (add_flicker, 0.08),
    (add_lamp_or_vehicle, 0.1),
    (add_drifting_cloud, 0.08),
    (add_fog, 0.05),
    (add_lens_flare, 0.1),
    (add_raindrops, 0.04),
    (add_dusk, 0.08),
    (add_night_lights, 0.04),
    (add_infrared_switch, 0.02),
    (add_exposure_step, 0.25),
)
