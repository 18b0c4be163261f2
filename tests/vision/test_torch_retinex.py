"""The torch implementation of BF-MSR, compared with the NumPy one."""

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fire_core.inference.torch_backend import TorchRetinex
from fire_core.vision.retinex import enhance_image
from tests.training.recorder import OperationRecorder
from tests.vision.test_retinex import generate_scene

SIDES = st.integers(1, 4) | st.integers(5, 300)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@settings(derandomize=True, max_examples=40, deadline=None)
@given(SIDES, SIDES, st.integers(1, 256), st.sampled_from(["always", "when_dark", "off"]))
@example(359, 640, 100, "when_dark")
def test_torch_retinex_is_within_one_grey_level_of_numpy(device, height, width, levels, policy):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    noise = np.random.default_rng(levels).integers(0, levels, (height, width, 3))
    image = (noise * np.linspace(1, 0.3, height)[:, None, None] * np.linspace(1, 0.6, width)[:, None]).astype(np.uint8)
    actual = TorchRetinex(image.shape, policy, device)(torch.tensor(image, device=device)).cpu().numpy()
    errors = np.abs(actual.astype(int) - enhance_image(image, policy))
    assert errors.max() <= 1
    assert errors.sum() <= 3 + 0.02 * errors.size


def test_same_operations_brighten_night_and_keep_day_unchanged():
    night, day = (torch.from_numpy(generate_scene(mean=mean)) for mean in (40, 150))
    retinex = TorchRetinex(night.shape, "when_dark", "cpu")
    with OperationRecorder() as night_recorder:
        night_output = retinex(night)
    with OperationRecorder() as day_recorder:
        day_output = retinex(day)
    night_recorder.assert_replays_as(day_recorder)
    assert night_output.float().mean() > 1.5 * night.float().mean()
    assert torch.equal(day_output, day)
