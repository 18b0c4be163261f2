from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fire_core.data.packs import Pack
from fire_core.training.augment import NOISE_SIZE, augment_batch
from fire_core.training.device import Hardware
from fire_core.training.loader import ImageLoader, Labels
from fire_core.vision.detections import Detections

CPU = Hardware(torch.device("cpu"), torch.float32)
NO_COLOUR = {"hue": 0, "saturation": 0, "value": 0}


@settings(derandomize=True, max_examples=30, deadline=None)
@given(seed=st.integers(0, 1000), mosaic=st.booleans())
def test_augmented_boxes_and_masks_cover_their_objects(tiny, seed, mosaic):
    """Four black images of different shapes, each with one white rectangle, in slots full of white."""
    generator = torch.Generator().manual_seed(seed)
    sizes, boxes = (
        [(64, 40), (30, 64), (64, 64), (64, 50)],
        [[5, 6, 40, 30], [4, 30, 20, 60], [30, 30, 60, 60], [9, 4, 30, 25]],
    )
    pixels = torch.full((4, 64, 64, 4), 255, dtype=torch.uint8)
    for slot, (width, height), (left, top, right, bottom), bit in zip(pixels, sizes, boxes, (1, 2, 1, 2), strict=True):
        slot[:height, :width] = 0
        slot[top:bottom, left:right] = torch.tensor([255, 255, 255, bit])
    known = torch.ones(4, 2, dtype=torch.bool)
    labels = Labels(
        torch.tensor(sizes).float(), torch.tensor(boxes).float()[:, None], torch.tensor([[0], [1]] * 2), known, known
    )
    tiles = torch.randint(4, (3, 4), generator=generator).expand(2, -1, -1)
    noise = torch.rand(3, NOISE_SIZE, generator=generator) * 2 - 1
    images, targets = augment_batch(
        pixels.view(torch.int32)[..., 0], labels, tiles, noise, torch.tensor(mosaic), 64, tiny(**NO_COLOUR), 4, True
    )

    masks, centres = targets.masks & targets.has_mask_label, torch.arange(64) + 0.5
    assert ((images[:, 0] > 0.9) <= masks.any(1)).all()
    assert (images[:, 0][masks.any(1)] >= 0.24).all()
    for index in range(3):
        box_mask = torch.zeros(2, 64, 64, dtype=torch.bool)
        present = targets.is_valid[index]
        for (left, top, right, bottom), class_id in zip(
            targets.xyxy[index, present], targets.class_ids[index, present], strict=True
        ):
            box_mask[class_id] |= ((centres > top) & (centres < bottom))[:, None] & (centres > left) & (centres < right)
        assert (box_mask <= masks[index]).all()
        assert (
            masks[index] & ~box_mask
        ).sum() <= 0.1 * 1.5**2 * 900 * 2  # only slivers of cropped objects lose their box


def test_zero_noise_only_centres_the_image(tiny, scenes):
    loader = ImageLoader(scenes.samples, Pack(scenes.pack), 64, 1, CPU, None)
    noise = torch.zeros(1, NOISE_SIZE)
    noise[0, 2] = -6.5 / 6.4  # back up to the top edge
    batch = augment_batch(
        loader.pixels, loader.labels, torch.zeros(2, 1, 4).long(), noise, torch.tensor(False), 64, tiny(), 4, False
    )
    image = (batch.images[0].permute(1, 2, 0) * 255).round().numpy()
    assert np.array_equal(image[:51], Pack(scenes.pack).read_record(scenes.samples[0])[..., :3])
    assert (image[51:] == 114).all()


def test_smaller_size_scales_image_and_boxes(tiny, scenes):
    loader = ImageLoader(scenes.samples, Pack(scenes.pack), 64, 4, CPU, None)
    tiles = torch.arange(16).view(1, 4, 4).expand(2, -1, -1)
    noise = torch.rand(4, NOISE_SIZE, generator=torch.Generator().manual_seed(0)) * 2 - 1
    full, half = (
        augment_batch(loader.pixels, loader.labels, tiles, noise, torch.tensor(False), size, tiny(), 4, False)
        for size in (64, 32)
    )
    assert (torch.nn.functional.avg_pool2d(full.images, 2) - half.images).abs().mean() < 0.02
    present = half.targets.is_valid
    assert present.any()
    torch.testing.assert_close(half.targets.xyxy[present] * 2, full.targets.xyxy[present])


@given(st.integers(2, 64), st.floats(0.25, 1), st.integers(1, 300))
@settings(max_examples=50, deadline=None, derandomize=True)
def test_epoch_sizes_increase_to_the_full_size(tiny, cells, grow_from, epochs):
    recipe = tiny(size=32 * cells, grow_from=grow_from, epochs=epochs)
    sizes = [recipe.compute_epoch_size(epoch) for epoch in range(epochs)]
    assert sizes == sorted(sizes) and sizes[-1] == recipe.size
    assert all(size % 32 == 0 for size in sizes)


def test_hue_is_a_fraction_of_the_colour_wheel(tiny, scenes):
    loader = ImageLoader(scenes.samples, Pack(scenes.pack), 64, 1, CPU, None)
    loader.pixels.view(torch.uint8).view(-1, 4)[:] = torch.tensor([60, 180, 60, 0])
    noise = torch.zeros(1, NOISE_SIZE)
    noise[0, 9] = 1
    batch = augment_batch(
        loader.pixels,
        loader.labels,
        torch.zeros(2, 1, 4).long(),
        noise,
        torch.tensor(False),
        64,
        tiny(hue=1 / 12),
        4,
        False,
    )
    hue = cv2.cvtColor(batch.images[0, :, 32, 32].numpy()[None, None], cv2.COLOR_BGR2HSV)[0, 0, 0]
    assert abs(hue - 120) == pytest.approx(30, abs=0.1)


def test_images_without_masks_or_fire_labels_are_marked_unknown(tiny, scenes, build_step):
    samples = [scenes.samples[0], *(replace(sample, labelled=(0,)) for sample in scenes.samples[1:])]
    step, _ = build_step(tiny(architecture="mtl-fsfdet"), CPU, samples)
    loader = step.task.loader
    loader.labels.masked[1:] = False
    tiles = torch.tensor([[0, 1, 1, 1]]).expand(2, -1, -1)
    targets = augment_batch(
        loader.pixels,
        loader.labels,
        tiles,
        torch.zeros(1, NOISE_SIZE),
        torch.tensor(True),
        64,
        tiny(),
        loader.max_boxes,
        True,
    ).targets
    quadrant = torch.zeros(64, 64, dtype=torch.bool)
    quadrant[:32, :32] = True
    assert (targets.has_mask_label[0] == quadrant).all()
    assert targets.labelled[0, 0].all()
    assert (targets.labelled[0, 1] == quadrant[::8, ::8]).all()


@pytest.mark.parametrize("stream", [False, True])
def test_epoch_covers_every_sample_with_matching_slots(stream, tiny, scenes, build_step):
    pack = Pack(scenes.pack)
    task = build_step(tiny(batch=1, stream=stream), CPU)[0].task
    loader = task.loader
    assert len(loader.pixels) == (16 if stream else 24)
    for epoch in range(2):
        first_samples = []
        for (samples, slots), _, _ in task.iterate_inputs(epoch):
            first_samples += samples[:, 0].tolist()
            for sample, slot in zip(samples.flatten(), slots.flatten(), strict=True):
                assert np.array_equal(
                    loader.pixels[slot, :51].numpy(), pack.read_record(scenes.samples[sample]).view(np.int32)[..., 0]
                )
        assert sorted(first_samples) == list(range(24))


def test_boxes_beyond_max_boxes_are_not_background(tiny, scenes):
    dense_samples = [
        replace(sample, ground_truth=Detections.from_arrays([[10, 10, 90, 90]] * 5, [0] * 5))
        for sample in scenes.samples
    ]
    loader = ImageLoader(dense_samples, Pack(scenes.pack), 64, 1, CPU, None)
    noise = torch.zeros(1, NOISE_SIZE)
    noise[0, 0] = -1  # zoomed out, so that all four tiles show whole
    arguments = loader.pixels, loader.labels, torch.zeros(2, 1, 4).long(), noise, torch.tensor(True), 64, tiny()
    unlimited, limited = (augment_batch(*arguments, max_boxes, False).targets for max_boxes in (loader.max_boxes, 19))
    assert unlimited.is_valid.sum() == 20
    assert unlimited.labelled.all()
    assert not limited.labelled[..., 1:7, :].any()
