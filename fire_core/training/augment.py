"""Mosaic, zoom, shift, flip and colour for a whole batch at once, on the device.

All shapes are static and all randomness is in the `noise` argument, so a CUDA graph can replay the augmentation and a
resumed run reproduces it.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fire_core.losses.targets import Targets
from fire_core.training.loader import TILE_COUNT, Labels
from fire_core.training.recipe import Recipe
from fire_core.vision.detections import CLASS_NAMES
from fire_core.vision.images import PAD_GREY

NOISE_SIZE = 12  # random numbers per image
MIN_VISIBLE_FRACTION, MIN_SIDE = 0.1, 1.0  # a box that is cropped or shrunk further is dropped

_WEIGHT_BITS = 7  # a byte times such a weight stays within half of a signed int32
_EVERY_OTHER_BYTE = 0x00FF00FF


class Batch(NamedTuple):
    images: Tensor  # (B, 3, S, S) BGR from 0 to 1, channels last
    targets: Targets


class _Layout(NamedTuple):
    """The four tiles of each mosaic. Tile pixel p maps to `origin + p * step`; a negative x step is a flip."""

    junction: Tensor  # (B, 1, 2)
    origin: Tensor  # (B, TILE_COUNT, 2)
    step: Tensor  # (B, TILE_COUNT, 2)


def augment_batch(
    pixels: Tensor,
    labels: Labels,
    tiles: Tensor,
    noise: Tensor,
    mosaic: Tensor,
    size: int,
    recipe: Recipe,
    max_boxes: int,
    masks: bool,
) -> Batch:
    """Return a batch of `size` x `size` images and their targets.

    `pixels`, `labels` and `tiles` come from an ImageLoader. `noise` is (B, NOISE_SIZE) in [-1, 1].
    `mosaic` is a scalar bool.
    """
    samples, slots = tiles
    tile_labels = Labels(*(column[samples] for column in labels))
    pitch = pixels.shape[1]
    layout = _compute_layout(tile_labels.size_wh, noise, mosaic, size, size / pitch, recipe)

    # The axes are separable, so coordinates are computed per tile row and column, (B, TILE_COUNT, 2, S), not per pixel.
    centres = torch.arange(size, device=pixels.device) + 0.5
    source = (centres - layout.origin[..., None]) / layout.step[..., None]
    extent = tile_labels.size_wh[..., None]
    past_junction = centres >= layout.junction[..., None]
    right, below = past_junction[:, 0, 0, None, :], past_junction[:, 0, 1, :, None]

    def expand_columns(per_tile: Tensor) -> Tensor:
        """Expand (B, TILE_COUNT, S) column values to (B, S, S), selecting each pixel's tile."""
        upper, lower = (torch.where(right, per_tile[:, i + 1, None], per_tile[:, i, None]) for i in (0, 2))
        return torch.where(below, lower, upper)

    def expand_rows(per_tile: Tensor) -> Tensor:
        left, right_side = (torch.where(below, per_tile[:, i + 2, :, None], per_tile[:, i, :, None]) for i in (0, 1))
        return torch.where(right, right_side, left)

    def compute_addresses(position: Tensor) -> Tensor:
        x, y = position.long().unbind(2)
        return expand_columns(x).add_(expand_rows((slots[..., None] * pitch + y) * pitch))

    def gather_pixels(address: Tensor, offset: int = 0) -> Tensor:
        return pixels.view(-1)[offset:].gather(0, address.view(-1)).view_as(address)

    covered = (source >= 0) & (source < extent)
    inside = expand_columns(covered[:, :, 0]) & expand_rows(covered[:, :, 1])
    position = torch.minimum((source - 0.5).clamp(min=0), extent - 1)
    # Never the last row or column, so that one address and three fixed offsets give all four neighbours.
    lower_index = torch.minimum(position.floor(), extent - 2).clamp(min=0)
    fraction = ((position - lower_index) * 2**_WEIGHT_BITS).round().int()
    address, x_weight, y_weight = (
        compute_addresses(lower_index),
        expand_columns(fraction[:, :, 0]),
        expand_rows(fraction[:, :, 1]),
    )
    blended = _interpolate_bilinear(
        [gather_pixels(address, offset) for offset in (0, 1, pitch, pitch + 1)], x_weight, y_weight
    )
    images = _jitter_colours(blended, noise, recipe).masked_fill_(~inside[:, None], PAD_GREY / 255)

    def expand_flags(per_tile: Tensor) -> Tensor:
        """Expand (B, TILE_COUNT, classes) flags to (B, classes, S, S)."""
        return torch.stack([expand_columns(flags[..., None].expand(-1, -1, size)) for flags in per_tile.unbind(2)], 1)

    xyxy, class_ids, present, all_fit = _transform_boxes(tile_labels, layout, size, max_boxes)
    labelled = (expand_flags(tile_labels.labelled & all_fit[:, None, None]) | ~inside[:, None])[..., 4::8, 4::8]
    mask_planes = masks_known = None
    if masks:
        bits = gather_pixels(compute_addresses(position + 0.5)) >> 24
        mask_planes = torch.stack([(bits & 1 << c) > 0 for c in range(len(CLASS_NAMES))], 1)
        masks_known = expand_flags(tile_labels.masked) & inside[:, None]
    targets = Targets(xyxy, class_ids, present, labelled, mask_planes, masks_known)
    return Batch(images.contiguous(memory_format=torch.channels_last), targets)


def _get_tile_quadrants(device: torch.device) -> Tensor:
    """Return (TILE_COUNT, 2): whether each tile is right of, and whether it is below, the junction."""
    tile = torch.arange(TILE_COUNT, device=device)
    return torch.stack([tile % 2 == 1, tile >= 2], 1)


def _compute_layout(size_wh: Tensor, noise: Tensor, mosaic: Tensor, size: int, scale: float, recipe: Recipe) -> _Layout:
    zoom = 1 + recipe.zoom * noise[:, None, 0:1]
    step = zoom * scale
    middle = size * (0.5 + recipe.shift * noise[:, None, 1:3])
    scaled_wh = size_wh * step
    # Without mosaic, the junction is the bottom right corner and the first fills the frame.
    junction = torch.where(mosaic, middle + zoom * noise[:, None, 3:5] * (size / 2), size).round().clamp(0, size)
    corner = torch.where(mosaic, junction - scaled_wh * ~_get_tile_quadrants(noise.device), middle - scaled_wh / 2)
    flipped = torch.stack([noise[:, 5:9] < 0, torch.zeros_like(noise[:, 5:9], dtype=torch.bool)], 2)
    return _Layout(junction, corner + scaled_wh * flipped, torch.where(flipped, -step, step))


def _transform_boxes(
    tile_labels: Labels, layout: _Layout, size: int, max_boxes: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return xyxy, class_ids and present for `Targets`, and whether each image has at most `max_boxes` boxes."""
    corners = tile_labels.xyxy.unflatten(3, (2, 2)) * layout.step[:, :, None, None] + layout.origin[:, :, None, None]
    low, high = corners.amin(3), corners.amax(3)
    quadrants = _get_tile_quadrants(low.device)
    start = torch.where(quadrants, layout.junction, 0)[:, :, None]
    end = torch.where(quadrants, size, layout.junction)[:, :, None]
    visible_low, visible_high = low.clamp(start, end), high.clamp(start, end)
    visible_wh = visible_high - visible_low
    area = visible_wh.prod(3)
    kept = (visible_wh.amin(3) >= MIN_SIDE) & (area > MIN_VISIBLE_FRACTION * (high - low).prod(3))

    area, largest = (area * kept).flatten(1).topk(max_boxes, 1)
    xyxy = torch.cat([visible_low, visible_high], 3).flatten(1, 2).gather(1, largest[..., None].expand(-1, -1, 4))
    return xyxy, tile_labels.class_ids.flatten(1).gather(1, largest), area > 0, kept.sum((1, 2)) <= max_boxes


def _interpolate_bilinear(corners: list[Tensor], x_weight: Tensor, y_weight: Tensor) -> Tensor:
    """Interpolate four (B, S, S) packed neighbours, in row-major order, to (B, 3, S, S) with fixed-point weights.

    Blue and red are blended at once, as the two halves of an int32.
    """
    rounding = 0x00010001 << _WEIGHT_BITS - 1

    def blend_pixels(first: Tensor, second: Tensor, weight: Tensor) -> Tensor:
        mixed = second.sub_(first).mul_(weight).add_(first, alpha=2**_WEIGHT_BITS).add_(rounding)
        return mixed.bitwise_right_shift_(_WEIGHT_BITS).bitwise_and_(_EVERY_OTHER_BYTE)

    def interpolate_channels(shift: int) -> Tensor:
        top_left, top_right, bottom_left, bottom_right = (
            (corner >> shift).bitwise_and_(_EVERY_OTHER_BYTE) for corner in corners
        )
        return blend_pixels(
            blend_pixels(top_left, top_right, x_weight), blend_pixels(bottom_left, bottom_right, x_weight), y_weight
        )

    blue_red, green = interpolate_channels(0), interpolate_channels(8)
    return torch.stack([blue_red & 255, green & 255, blue_red >> 16], 1).float()


def _jitter_colours(images: Tensor, noise: Tensor, recipe: Recipe) -> Tensor:
    """Apply hue (a rotation about the grey axis), saturation and value as one matrix, and scale to [0, 1]."""
    angle = 2 * math.pi * recipe.hue * noise[:, 9, None, None]
    saturation, value = 1 + recipe.saturation * noise[:, 10, None, None], 1 + recipe.value * noise[:, 11, None, None]
    identity = torch.eye(3, device=images.device)
    quarter_turn = (identity.roll(1, 0) - identity.roll(1, 1)) / math.sqrt(3)
    matrix = value / 255 * (1 / 3 + saturation * (angle.cos() * (identity - 1 / 3) + angle.sin() * quarter_turn))
    return (matrix @ images.flatten(2)).view_as(images).clamp_(0, 1)
