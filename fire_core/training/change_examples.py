"""Training examples for the change model: real ignitions, plumes added to other footage, and negatives."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from fire_core.data.clip import PackedClip
from fire_core.data.disturbances import add_disturbances
from fire_core.data.plumes import Floats, Plume, blend_smoke, find_skyline, sample_smoke_colour
from fire_core.errors import LookoutError
from fire_core.training.change_crops import (
    CELL_COUNT,
    CROP_SIZE,
    Crop,
    cut_crop,
    measure_cell_contrast,
    sample_indices,
    sample_negative_indices,
    subtract_background,
    warp_frames,
)
from fire_core.training.change_recipe import ChangeRecipe
from fire_core.vision.history import encode_frames
from fire_core.vision.images import Image

# A cell's target. At least one CANDIDATE or SMOKE cell of a crop must fire; SMOKE cells should all fire.
BACKGROUND, IGNORED, CANDIDATE, SMOKE = range(4)
Target = NDArray[np.uint8]  # (CELL_COUNT, CELL_COUNT)

_PLUME_MINUTES = 1.2, 25  # the range of a simulated plume's age
_PLUME_LOG_DENSITIES = -1.6, 0.9  # the range of its peak optical density
_MIN_SMOKE_CONTRAST = 4  # grey levels; fainter smoke is neither a positive nor a negative
# A real plume counts as visible from this fraction of the seconds between ignition and its first box, or this limit.
_UNLABELLED_DELAY_FRACTION, _MAX_UNLABELLED_DELAY = 0.6, 600
_MAX_TRANSPLANT_SIZE = 40  # binned pixels; a larger plume is downscaled, and then resembles a distant one
_INVERTED_TRANSPLANT_FRACTION = 0.12  # dark smoke is rare in real footage
_FORMING_CLOUD_FRACTION = 0.06  # of the negatives
_MIN_CLOUD_HEIGHT = 28  # binned pixels above the skyline; below that, hazy terrain is mistaken for sky
_AMPLIFIED_FRACTION = 0.3  # of the negatives
# Of the negatives: for each dismissed event, and for all. The first limits the effect of one wrong verdict.
_DISMISSED_FRACTION, _MAX_DISMISSED_FRACTION = 0.02, 0.25
_SKYLINE_SEGMENT_LENGTH = 48  # frames


class Example(NamedTuple):
    frames: Image  # (CROP_SIZE, CROP_SIZE, 3 * (1 + len(LAGS)))
    ages: Floats  # (len(LAGS),) seconds
    target: Target


class Location(NamedTuple):
    """A point in one frame, in binned pixels."""

    clip_index: int
    frame_index: int
    point_xy: NDArray[np.float64]


class ExampleSampler:
    def __init__(self, clips: Sequence[PackedClip], recipe: ChangeRecipe) -> None:
        self.clips, self._recipe = clips, recipe
        self.hard_negatives: list[Location] = []  # the model's own false positives
        self._fire_clips = [clip for clip in clips if clip.boxes]
        self._transplant_clips = [clip for clip in self._fire_clips if clip.clip.negative_count > 1]
        self._dismissed_clips = [clip for clip in clips if clip.dismissed_boxes]
        self._negative_clips = [clip for clip in clips if clip.clip.negative_count > 1]
        if not self._negative_clips:
            raise LookoutError(
                "the change model needs training footage without fire; add some with --footage --negatives"
            )
        # A long clip shows more weather than a short one, but not in proportion to its length.
        weights = np.sqrt([clip.clip.negative_count for clip in self._negative_clips])
        self._cumulative_weights = weights.cumsum() / weights.sum()
        self._find_skyline = cache(_find_segment_skyline)

    def sample_batch(self, rng: np.random.Generator, size: int) -> list[NDArray]:
        """Return the stacked fields of `size` examples."""
        recipe = self._recipe
        limits = [recipe.real if self._fire_clips else 0, recipe.real + recipe.simulated]
        samplers = self._sample_ignition, self._sample_simulation, self._sample_negative
        kinds = np.searchsorted(limits, (np.arange(size) + rng.random()) / size, "right")
        examples = [_finish_example(rng, *samplers[kind](rng)) for kind in kinds]
        return [np.stack(field) for field in zip(*examples, strict=True)]

    def _sample_negative_clip(self, rng: np.random.Generator) -> PackedClip:
        return self._negative_clips[int(np.searchsorted(self._cumulative_weights[:-1], rng.random()))]

    def _sample_negative(self, rng: np.random.Generator) -> tuple[Crop, Target]:
        recipe, target = self._recipe, np.full((CELL_COUNT, CELL_COUNT), BACKGROUND, np.uint8)
        if rng.random() < min(_MAX_DISMISSED_FRACTION, _DISMISSED_FRACTION * len(self._dismissed_clips)):
            return self._sample_dismissed(rng)
        if self.hard_negatives and rng.random() < recipe.hard_negatives:
            clip_index, index, point_xy = self.hard_negatives[rng.integers(len(self.hard_negatives))]
            clip, disturbance_rate = self.clips[clip_index], recipe.disturbances / 5
            crop = cut_crop(rng, clip, sample_indices(rng, clip.clip.times, index), point_xy)
            if index >= clip.clip.negative_count:
                crop.fill_box(target, compute_fire_region(clip), IGNORED)
        elif rng.random() < _FORMING_CLOUD_FRACTION * recipe.disturbances:
            crop, source_xy = self._sample_background(rng, in_sky=True)
            if source_xy is not None:  # a cumulus grows as a plume does, but does not touch the ground
                self._add_plume(rng, crop, source_xy)
            return crop, target
        else:
            clip, disturbance_rate = self._sample_negative_clip(rng), recipe.disturbances * 0.9
            crop = cut_crop(rng, clip, sample_negative_indices(rng, clip), rng.random(2) * clip.size_wh)
        _amplify_changes(rng, crop, _AMPLIFIED_FRACTION)
        add_disturbances(rng, crop.frames, crop.ages / 60, disturbance_rate)
        return crop, target

    def _sample_dismissed(self, rng: np.random.Generator) -> tuple[Crop, Target]:
        """Return a box that a person called false. The rest of its frame is unlabelled."""
        clip = self._dismissed_clips[rng.integers(len(self._dismissed_clips))]
        index = int(rng.choice(list(clip.dismissed_boxes)))
        xyxy = clip.dismissed_boxes[index][rng.integers(len(clip.dismissed_boxes[index]))]
        point_xy = xyxy[:2] + rng.random(2) * (xyxy[2:] - xyxy[:2])
        crop = cut_crop(rng, clip, sample_indices(rng, clip.clip.times, index), point_xy)
        target = np.full((CELL_COUNT, CELL_COUNT), IGNORED, np.uint8)
        crop.fill_box(target, xyxy, BACKGROUND)
        if rng.random() < 0.25:  # or the model would learn that this location never has smoke
            source_xy = ((point_xy - crop.origin_xy) * crop.zoom).clip(0, CROP_SIZE - 1)
            _label_smoke(target, self._add_plume(rng, crop, source_xy))
        return crop, target

    def _sample_ignition(self, rng: np.random.Generator) -> tuple[Crop, Target]:
        clip, index, boxes = _sample_fire_frame(rng, self._fire_clips)
        xyxy = boxes[rng.integers(len(boxes))]
        crop = cut_crop(rng, clip, sample_indices(rng, clip.clip.times, index), (xyxy[:2] + xyxy[2:]) / 2)
        target = np.zeros((CELL_COUNT, CELL_COUNT), np.uint8)
        crop.fill_box(target, compute_fire_region(clip), IGNORED)
        for xyxy in boxes:
            crop.fill_box(target, xyxy, CANDIDATE)
        if clip.clip.negative_count:  # what has changed since ignition locates the smoke inside the box
            pair = warp_frames(clip, [index, clip.clip.negative_count - 1], crop.origin_xy, crop.zoom)
            contrast = measure_cell_contrast(subtract_background(*pair)) * (target == CANDIDATE)
            if contrast.max() < _MIN_SMOKE_CONTRAST - 1:
                target[target == CANDIDATE] = IGNORED
            target[contrast > max(_MIN_SMOKE_CONTRAST, 0.5 * float(contrast.max()))] = SMOKE
        add_disturbances(rng, crop.frames, crop.ages / 60, self._recipe.disturbances / 5)
        return crop, target

    def _sample_background(
        self, rng: np.random.Generator, in_sky: bool = False
    ) -> tuple[Crop, NDArray[np.float64] | None]:
        """Return a negative crop, and a point in it on the ground or in the sky (None if there is no sky)."""
        clip = self._sample_negative_clip(rng)
        indices = sample_negative_indices(rng, clip)
        skyline = self._find_skyline(clip, indices[0] // _SKYLINE_SEGMENT_LENGTH)
        x, depth = rng.integers(len(skyline)), rng.random() ** 2.2
        # Most of the area that a lookout covers is far away, just below the skyline, and so are most of its clouds.
        y = (
            (skyline[x] - _MIN_CLOUD_HEIGHT) * (1 - depth)
            if in_sky
            else skyline[x] + (clip.size_wh[1] - skyline[x]) * depth
        )
        crop = cut_crop(rng, clip, indices, np.array([x, y - 6]))
        return crop, ((np.array([x, y]) - crop.origin_xy) * crop.zoom).clip(0, CROP_SIZE - 1) if y >= 0 else None

    def _sample_simulation(self, rng: np.random.Generator) -> tuple[Crop, Target]:
        crop, source_xy = self._sample_background(rng)
        assert source_xy is not None
        _amplify_changes(rng, crop, _AMPLIFIED_FRACTION / 2)
        target = np.full((CELL_COUNT, CELL_COUNT), BACKGROUND, np.uint8)
        _label_smoke(target, self._add_plume(rng, crop, source_xy))
        add_disturbances(rng, crop.frames, crop.ages / 60, self._recipe.disturbances * 0.3)
        return crop, target

    def _add_plume(self, rng: np.random.Generator, crop: Crop, source_xy: NDArray[np.float64]) -> Floats:
        """Add a transplanted or a simulated plume to `crop`, and return what it adds to the newest frame."""
        if self._transplant_clips and rng.random() < self._recipe.transplanted:
            return _transplant_plume(rng, crop, source_xy, self._transplant_clips)
        return _draw_plume(rng, crop, source_xy)


def _sample_fire_frame(
    rng: np.random.Generator, clips: Sequence[PackedClip]
) -> tuple[PackedClip, int, NDArray[np.float64]]:
    """Return a frame with a young plume, and the boxes of the nearest labelled frame."""
    clip = clips[int(rng.integers(len(clips)))]
    times, labelled = clip.clip.times, np.array(list(clip.boxes))
    is_timed = np.isfinite(clip.clip.ignition_time)
    ignition_time = min(clip.clip.ignition_time if is_timed else np.inf, times[labelled[0]])
    # The first box is where the plume is plain in a single frame, which is later than a change reveals it.
    delay = min((times[labelled[0]] - ignition_time) * _UNLABELLED_DELAY_FRACTION, _MAX_UNLABELLED_DELAY)
    start = int(np.searchsorted(times, ignition_time + delay))
    index = start + int((len(times) - start) * rng.random() ** 2)
    if times[index] > times[labelled[-1]] + 600:  # the fire may be out by then
        index = int(rng.integers(start, labelled[-1] + 1))
    return clip, index, clip.boxes[labelled[np.abs(labelled - index).argmin()]]


def _draw_plume(rng: np.random.Generator, crop: Crop, source_xy: NDArray[np.float64]) -> Floats:
    """Draw a simulated plume into `crop`, and return what it adds to the newest frame."""
    minutes, scale = np.exp(rng.uniform(*np.log(_PLUME_MINUTES))), rng.lognormal(0, 0.5)
    plume = Plume.sample(rng, (source_xy[0], source_xy[1]), minutes, scale)
    x, y = source_xy.astype(int)
    background = crop.frames[0, max(0, y - 6) : y + 1, max(0, x - 3) : x + 4].mean((0, 1))
    colour = sample_smoke_colour(rng, background, min(1, float(crop.frames[0].mean()) / 60))
    ages = np.unique(crop.ages[crop.ages < 60 * minutes])
    densities = {age: plume.render_density(rng, minutes - age / 60, (CROP_SIZE,) * 2) for age in ages}
    gain = np.float32(np.exp(rng.uniform(*_PLUME_LOG_DENSITIES)) / max(densities[0].max(), 1e-3))
    for frame, age in zip(crop.frames[::-1], crop.ages[::-1], strict=True):
        if age in densities:
            addition = blend_smoke(frame, densities[age] * gain, colour)
            frame += addition
    return addition


def _transplant_plume(
    rng: np.random.Generator, crop: Crop, source_xy: NDArray[np.float64], clips: Sequence[PackedClip]
) -> Floats:
    """Add to `crop` what a real fire added to its own view, at another size, speed and contrast.

    Return what is added to the newest frame. Each of `clips` has boxes and two frames from before ignition.
    """
    clip, index, boxes = _sample_fire_frame(rng, clips)
    times, negative_count, xyxy = np.array(clip.clip.times), clip.clip.negative_count, boxes[rng.integers(len(boxes))]
    indices = np.abs(times[index] - crop.ages[:, None] * rng.lognormal(0, 0.3) - times).argmin(1).tolist()
    size_wh = xyxy[2:] - xyxy[:2]
    zoom = min(float(np.exp(rng.uniform(-0.7, 0.4))), _MAX_TRANSPLANT_SIZE / size_wh.max())
    origin_xy = xyxy[:2] + size_wh * [0.5, 0.8] - source_xy / zoom
    *fire_frames, last, second_last = warp_frames(
        clip, [*indices, negative_count - 1, negative_count - 2], origin_xy, zoom
    )
    mask = np.zeros((CROP_SIZE, CROP_SIZE), np.float32)
    low, high = ((xyxy.reshape(2, 2) - origin_xy) * zoom + [[-2], [2]]).clip(0, CROP_SIZE).astype(int)
    sign = -1 if rng.random() < _INVERTED_TRANSPLANT_FRACTION else 1
    mask[low[1] : high[1], low[0] : high[0]] = sign * np.exp(rng.uniform(-0.7, 0.4))
    soft_mask, addition = cv2.GaussianBlur(mask, (0, 0), 1.5), np.zeros_like(last)
    for frame, fire_frame, fire_index in zip(crop.frames[::-1], fire_frames[::-1], indices[::-1], strict=True):
        if fire_index >= negative_count:
            difference = subtract_background(fire_frame, (last + second_last) / 2)
            # A Wiener filter: a rectangle of the other camera's noise would be easier to learn than the smoke.
            energy = cv2.transform(np.abs(cv2.blur(difference, (3, 3))), np.full((1, 3), 1 / 3)) ** 2
            addition = difference * cv2.merge([soft_mask * energy / (energy + 4)] * 3)
            frame += addition
    return addition


def _label_smoke(target: Target, addition: Floats) -> None:
    """Mark in `target` the plain part of the smoke in `addition`, and ignore its faint surroundings."""
    contrast = measure_cell_contrast(addition)
    target[cv2.dilate((contrast > 1).view(np.uint8), np.ones((5, 5), np.uint8)) > 0] = IGNORED
    target[contrast > max(_MIN_SMOKE_CONTRAST, 0.3 * float(contrast.max()))] = SMOKE


def _amplify_changes(rng: np.random.Generator, crop: Crop, probability: float) -> None:
    """Up to double the crop's real changes, as on a day with more clouds, shadows or noise."""
    if rng.random() < probability:
        crop.frames[:-1] += (crop.frames[:-1] - crop.frames[-1]) * np.float32(rng.random())


def _finish_example(rng: np.random.Generator, crop: Crop, target: Target) -> Example:
    """Apply the differences between cameras (colour, contrast and mirroring) to all frames, and encode them."""
    saturation = rng.uniform(0.5, 1.4) if rng.random() > 0.04 else 0
    matrix = (1 / 3 + saturation * (np.eye(3) - 1 / 3)) * rng.lognormal(0, 0.04, (3, 1)) * rng.lognormal(-0.05, 0.18)
    coloured = cv2.transform(crop.frames.reshape(-1, CROP_SIZE, 3), np.c_[matrix, np.full(3, rng.normal(0, 8))])
    frames = encode_frames(list(cv2.convertScaleAbs(np.maximum(coloured, 0)).reshape(crop.frames.shape)))
    if rng.random() < 0.5:
        frames, target = np.asarray(cv2.flip(frames, 1), np.uint8), target[:, ::-1]
    return Example(frames, crop.ages[1:], target)


def compute_fire_region(clip: PackedClip) -> NDArray[np.float64]:
    """Return the xyxy region that may hold unlabelled smoke after ignition: all boxes, with a wide margin."""
    boxes = np.concatenate(list(clip.boxes.values()))
    low, high = boxes[:, :2].min(0), boxes[:, 2:].max(0)
    margin = 16 + 0.5 * (high - low).max()
    return np.r_[low - margin, high[0] + margin, high[1] + 12]


def _find_segment_skyline(clip: PackedClip, segment: int) -> NDArray[np.int_]:
    """Return the skyline in one segment of a clip's negative frames. Over a whole day, no texture is static."""
    end = min(clip.clip.negative_count, (segment + 1) * _SKYLINE_SEGMENT_LENGTH)
    return find_skyline(clip.frames[max(0, end - _SKYLINE_SEGMENT_LENGTH) : end])
