import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.exact_retinex import compute_exact_bf_msr
from fire_core.data.synthetic import generate_demo_scene
from fire_core.vision.retinex import apply_bf_msr, compute_entropy, compute_psnr, enhance_image


def generate_scene(seed=3, mean=None):
    image = generate_demo_scene(np.random.default_rng(seed))[0]
    return image if mean is None else np.clip(image * (mean / image.max(2).mean()), 0, 255).astype(np.uint8)


@pytest.mark.parametrize(("size", "mean"), [((160, 128), 30), ((256, 192), 130), ((640, 360), 40)])
def test_the_grid_is_at_least_40_db_from_the_exact_filter(size, mean):
    image = cv2.resize(generate_scene(mean=mean), size)
    columns, rows = np.random.default_rng(0).integers(size, size=(300, 2)).T
    assert compute_psnr(apply_bf_msr(image)[rows, columns][None], compute_exact_bf_msr(image, rows, columns)) >= 40


def test_a_dark_image_gains_entropy_and_keeps_its_hue():
    dark = generate_scene(mean=40)
    enhanced = apply_bf_msr(dark)
    assert compute_entropy(enhanced) > compute_entropy(dark) + 0.3
    fractions = [image / np.maximum(image.sum(2, keepdims=True), 1) for image in (dark, enhanced)]
    assert np.abs(fractions[0] - fractions[1]).max() < 0.02


def test_a_bright_image_does_not_clip_and_a_flat_one_stays_flat():
    bright = generate_scene(mean=190)
    assert (apply_bf_msr(bright).max(2) == 255).mean() <= (bright.max(2) >= 254).mean()
    fog = np.random.default_rng(0).normal(150, 2, (90, 120, 3)).astype(np.uint8)
    assert apply_bf_msr(fog).std() < 1.3 * fog.std()


def test_when_dark_blends_in_without_a_step():
    images = [generate_scene(mean=mean) for mean in range(45, 121, 3)]
    increases = [enhance_image(image, "when_dark").mean() - image.mean() for image in images]
    assert np.array_equal(enhance_image(images[0], "when_dark"), apply_bf_msr(images[0]))
    assert increases[-1] == 0
    assert np.abs(np.diff(increases)).max() < 4 < increases[0]


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(1, 300), st.integers(1, 300), st.integers(1, 256))
def test_any_shape_is_kept_and_nothing_darkens(height, width, levels):
    image = np.random.default_rng(levels).integers(0, levels, (height, width, 3), np.uint8)
    enhanced = apply_bf_msr(image)
    assert enhanced.shape == image.shape
    assert (enhanced >= image).all()
