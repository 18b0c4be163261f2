"""The verifier's training examples: windows around the detector's hits and mistakes on the train split.

A detector makes few mistakes above its threshold on the images that it trained on. So the negatives are its candidates
at any score, random windows, the backgrounds of small plumes, and footage, which it never trained on.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np
from numpy.typing import NDArray

from fire_core.data.clip import Clip
from fire_core.data.clip_samples import create_frame_sample, sample_boxed_frames, sample_negative_frames, select_evenly
from fire_core.data.sample import Sample
from fire_core.evaluation.false_alarms import find_background_boxes, has_negative_background
from fire_core.evaluation.matching import get_scene
from fire_core.inference.crop_encoder import MIN_WINDOW_SIDE, compute_crop_windows, group_windows
from fire_core.vision.detections import CLASS_NAMES, Detections, compute_pairwise_iou
from fire_core.vision.images import Image, compute_resized_wh, read_image, resize_long_side

_MAX_SCENE_POSITIVES = 60  # more images of one scene would teach its landscape
_MIN_HIT_IOU = 0.3
_MIN_UNBOXED_SCORE = 0.25
_NEGATIVE_COUNTS, _BACKGROUND_COUNTS = (3, 2), (1, 1)  # of candidates and of random windows, in one image
_MIN_TILED_SCALE = 2  # an image this many times the detector's size also gives windows at its own resolution
_DISMISSED_FRAMES_PER_CLIP, _DISMISSED_WEIGHT = 5, 4


@dataclass(frozen=True)
class ImageExamples:
    """The labelled windows of one image, in its pixels at `long_side`."""

    sample: Sample
    long_side: int
    windows: NDArray[np.float32]
    labels: NDArray[np.bool_]  # whether each shows smoke or fire
    weight: float = 1

    def read_pixels(self) -> Image:
        return resize_long_side(read_image(self.sample.image), self.long_side)


def collect_examples(
    samples: Sequence[Sample],
    clips: Sequence[Clip],
    predict_samples: Callable[[Sequence[Sample]], list[Detections]],
    detector_size: int,
    max_images: int,
) -> list[ImageExamples]:
    """Return the examples of at most `max_images` positive images, as many negative ones, and the dismissed boxes."""
    pool = [*samples, *sample_boxed_frames(clips, max_images // 8), *sample_negative_frames(clips, max_images // 4)]
    smoke_id = CLASS_NAMES.index("smoke")
    if any(smoke_id in sample.labelled for sample in samples):  # an image without fire may still show smoke
        pool = [sample for sample in pool if not sample.is_negative or smoke_id in sample.labelled]
    selected = [
        *_select_across_sources([sample for sample in pool if not sample.is_negative], max_images),
        *_select_across_sources([sample for sample in pool if sample.is_negative], max_images),
    ]
    reviewed_clips = [clip for clip in clips if clip.dismissed_boxes][-max_images:]
    examples = list(_collect_dismissed_boxes(reviewed_clips, detector_size))
    for sample, detections in zip(selected, predict_samples(selected), strict=True):
        rng, own_side = np.random.default_rng(list(sample.digest.encode())), max(sample.size_wh)
        has_tiles = own_side >= _MIN_TILED_SCALE * detector_size and rng.random() < 0.5
        is_tiled = has_tiles and (sample.is_negative or has_negative_background(sample))
        examples.append(_label_windows(sample, detections, own_side if is_tiled else detector_size, rng))
    return [entry for entry in examples if len(entry.labels)]


def _select_across_sources(samples: Sequence[Sample], count: int) -> list[Sample]:
    """Return `count` samples, alternating the sources. The order by digest keeps most of them when data is added."""
    by_source, scene_counts = defaultdict(list), Counter[str]()
    for sample in sorted(samples, key=lambda sample: sample.digest):
        scene_counts[get_scene(sample)] += 1
        if sample.is_negative or scene_counts[get_scene(sample)] <= _MAX_SCENE_POSITIVES:
            by_source[sample.source].append(sample)
    return [sample for group in zip_longest(*by_source.values()) for sample in group if sample][:count]


def _label_windows(sample: Sample, detections: Detections, long_side: int, rng: np.random.Generator) -> ImageExamples:
    size_wh = compute_resized_wh(sample.size_wh, long_side)
    detections, ground_truth = (b.rescale_boxes(sample.size_wh, size_wh) for b in (detections, sample.ground_truth))
    windows, labelled = compute_crop_windows(detections.xyxy, size_wh), []
    for class_id in range(len(CLASS_NAMES)):
        in_class, true_xyxy = detections.class_ids == class_id, ground_truth.xyxy[ground_truth.class_ids == class_id]
        if class_id in sample.unboxed:
            hits = windows[in_class & (detections.scores >= _MIN_UNBOXED_SCORE)]
        else:  # a true box stands in for a missing hit
            is_hit = in_class & (compute_pairwise_iou(detections.xyxy, true_xyxy).max(1, initial=0) >= _MIN_HIT_IOU)
            hits = np.vstack([windows[is_hit], compute_crop_windows(true_xyxy, size_wh)])
        labelled += [(window, True) for window in hits[:1]]
    if sample.is_negative or has_negative_background(sample):
        counts = _NEGATIVE_COUNTS if sample.is_negative else _BACKGROUND_COUNTS
        for options, count in zip((windows, _draw_random_windows(size_wh, rng)), counts, strict=True):
            options = options[find_background_boxes(options, ground_truth)]
            labelled += [(window, False) for window in options[np.unique(group_windows(options))[:count]]]
    xyxy = np.array([window for window, _ in labelled], np.float32)
    return ImageExamples(sample, long_side, xyxy, np.array([label for _, label in labelled], bool))


def _draw_random_windows(size_wh: tuple[int, int], rng: np.random.Generator, count: int = 10) -> NDArray[np.float32]:
    """Return windows of every scale from the smallest to the whole image."""
    centers = rng.uniform(0, size_wh, (count, 2))
    low, high = np.log(sorted([MIN_WINDOW_SIDE, max(size_wh)]))
    radii = np.exp(rng.uniform(low, high, (count, 1))) / 2
    return compute_crop_windows(np.hstack([centers - radii, centers + radii]).astype(np.float32), size_wh)


def _collect_dismissed_boxes(clips: Sequence[Clip], long_side: int) -> Iterator[ImageExamples]:
    """Yield the boxes that a person called false. The rest of their frames is unlabelled."""
    for clip in clips:
        size_wh = compute_resized_wh(clip.size_wh, long_side)
        for index in select_evenly(sorted(clip.dismissed_boxes), _DISMISSED_FRAMES_PER_CLIP):
            labels = np.zeros(len(clip.dismissed_boxes[index]), bool)
            boxes = Detections.from_arrays(clip.dismissed_boxes[index], labels).rescale_boxes(clip.size_wh, size_wh)
            windows = compute_crop_windows(boxes.xyxy, size_wh)
            yield ImageExamples(create_frame_sample(clip, index), long_side, windows, labels, _DISMISSED_WEIGHT)
