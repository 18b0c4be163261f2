"""Group images into scenes: near-duplicates, frames of a video, and views of a fixed camera."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from fire_core.data.filenames import check_group_by, get_group_keys, parse_counter
from fire_core.data.polar import WINDOWS, compute_invariants, correlate_windows
from fire_core.data.sample import Sample
from fire_core.data.similarity import (
    Indices,
    Signatures,
    compute_paired_similarity,
    compute_similarity,
    find_components,
    find_neighbourhoods,
    find_spanning_links,
    get_mirror_invariants,
    normalise_rows,
    stack_signatures,
)
from fire_core.data.source import SourceContents, SourceSettings

UNASSIGNED = -1
MIN_SCENE_SIMILARITY = 0.6  # correlation of layouts; unrelated photos seldom pass 0.35

_MIN_CONSECUTIVE_SIMILARITY = 0.5  # lower for consecutive files, where few pairs are tested
_MIN_INVARIANT_SIMILARITY = 0.68  # for a pair of windows to be verified as a rotated copy
_MIN_POLAR_CORRELATION = 0.8  # unrelated photos that show little but one straight edge reach 0.79
_MAX_COLOUR_DIFFERENCE = 40  # mean difference, of 255
_MIN_TEXTURE_SIMILARITY = 0.5  # correlation of textures
_MIN_VIEW_IMAGE_COUNT = 5  # fewer are copies of a photo, not a camera's view


@dataclass(frozen=True)
class SceneFeatures:
    """The per-image inputs of scene grouping."""

    names: Sequence[str]
    signatures: Signatures
    groups: Sequence[Sequence[str]]
    split_indices: Indices  # NEW, or the index of the split that the image is in

    def select_rows(self, indices: Indices) -> "SceneFeatures":
        """Return the features of the images at `indices`."""
        names, groups = [self.names[i] for i in indices], [self.groups[i] for i in indices]
        return SceneFeatures(names, self.signatures[indices], groups, self.split_indices[indices])


def find_scenes(features: SceneFeatures) -> tuple[Indices, Indices]:
    """Return a scene id for each image, and (K, 2) links from unassigned to assigned images.

    Linked unassigned images share an id. An image has at least one link to each split that it resembles.
    """
    count = len(features.names)
    link_arrays = [*_link_by_layout(features), _link_by_series(features), _link_by_group(features)]
    links = _add_rotation_links(features, np.concatenate(link_arrays))
    among_new = features.split_indices[links[:, 1]] == UNASSIGNED
    return find_components(links[among_new], count), np.unique(links[~among_new], axis=0)


def find_similar_scenes(scenes: Sequence[Signatures]) -> dict[int, int]:
    """Map the index of each scene that may be another's camera on a different day to the most similar scene's.

    Different cameras with similar views also match. One partner per scene stops such errors from chaining.
    """
    views = np.array([index for index, scene in enumerate(scenes) if len(scene) >= _MIN_VIEW_IMAGE_COUNT], np.int64)
    if len(views) < 2:
        return {}
    textures = normalise_rows(np.array([normalise_rows(scenes[view]["texture"]).mean(0) for view in views]))
    aspect_ratios = np.array([np.divide(*scenes[view]["size_wh"][0]) for view in views]).round(2)
    best_scores, partners = np.full(len(views), _MIN_TEXTURE_SIMILARITY), np.full(len(views), -1)
    for members in find_neighbourhoods(textures):
        scores = (
            textures[members] @ textures[members].T * np.equal.outer(aspect_ratios[members], aspect_ratios[members])
        )
        np.fill_diagonal(scores, 0)
        improved = scores.max(1) > best_scores[members]
        best_scores[members[improved]], partners[members[improved]] = (
            scores.max(1)[improved],
            members[scores.argmax(1)[improved]],
        )
    return dict(zip(views[partners >= 0].tolist(), views[partners[partners >= 0]].tolist(), strict=True))


def _link_by_layout(features: SceneFeatures) -> Iterator[Indices]:
    for members in find_neighbourhoods(get_mirror_invariants(features.signatures)):
        split_indices = features.split_indices[members]
        new = members[split_indices == UNASSIGNED]
        if not len(new):
            continue
        scores = compute_similarity(features.signatures[new], features.signatures[members])
        for split_index in np.unique(split_indices):
            split_scores = scores if len(new) == len(members) else scores[:, split_indices == split_index]
            if split_index == UNASSIGNED:
                yield new[find_spanning_links(split_scores >= MIN_SCENE_SIMILARITY)]
            else:
                is_similar = split_scores.max(1) >= MIN_SCENE_SIMILARITY
                yield np.c_[new[is_similar], members[split_indices == split_index][split_scores[is_similar].argmax(1)]]


def _add_rotation_links(features: SceneFeatures, links: Indices) -> Indices:
    """Return `links` and further links from new images to rotated or centre-cropped copies of them.

    Each round verifies only the nearest neighbour that is not linked yet, so the cost stays linear even where one
    image has thousands of matches. Rounds repeat, on the new images that matched, until none adds a link.
    """
    is_new = features.split_indices == UNASSIGNED
    samples = features.signatures["polar"]
    invariants = compute_invariants(samples)
    is_active = is_new
    while is_active.any():
        pairs = _find_unlinked_neighbours(invariants, features.split_indices, links, is_active)
        scores = correlate_windows(samples, features.signatures["has_filled_corners"], pairs)
        matches = pairs[scores >= _MIN_POLAR_CORRELATION] // len(WINDOWS)
        links = np.concatenate([links, matches])
        is_active = is_new & np.isin(np.arange(len(is_new)), matches)
    return links


def _find_unlinked_neighbours(
    invariants: NDArray[np.float32], split_indices: Indices, links: Indices, is_active: NDArray[np.bool_]
) -> Indices:
    """Return (K, 2) rows of `invariants`: each active window's nearest one outside its scene and linked splits."""
    among_new = split_indices[links[:, 1]] == UNASSIGNED
    scenes = find_components(links[among_new], len(split_indices))
    is_split_linked = np.zeros(
        (len(split_indices), split_indices.max() + 2), bool
    )  # by scene and split; UNASSIGNED is last
    is_split_linked[scenes[links[~among_new, 0]], split_indices[links[~among_new, 1]]] = True

    rows = np.flatnonzero(np.repeat(is_active | (split_indices != UNASSIGNED), len(WINDOWS)) & invariants.any(1))
    points, row_scenes, row_splits = invariants[rows], scenes[rows // len(WINDOWS)], split_indices[rows // len(WINDOWS)]
    best_scores, partners = np.full(len(rows), _MIN_INVARIANT_SIMILARITY, np.float32), np.full(len(rows), -1)
    for members in find_neighbourhoods(points):
        queries = members[row_splits[members] == UNASSIGNED]
        if not len(queries):
            continue
        scores = points[queries] @ points[members].T
        np.putmask(scores, row_scenes[queries, None] == row_scenes[members], 0)
        if len(queries) < len(members):
            np.putmask(scores, is_split_linked[row_scenes[queries]][:, row_splits[members]], 0)
        nearest = scores.argmax(1)
        nearest_scores = scores[np.arange(len(queries)), nearest]
        improved = nearest_scores > best_scores[queries]
        best_scores[queries[improved]], partners[queries[improved]] = (
            nearest_scores[improved],
            members[nearest[improved]],
        )
    return np.c_[rows[partners >= 0], rows[partners[partners >= 0]]]


def _link_by_series(features: SceneFeatures) -> Indices:
    """Link consecutive numbered frames of a moving camera, which keep their size and colours but not their layout.

    Unrelated photos can be numbered and alike too, so a third of a run's steps must also keep the layout.
    """
    numbered = sorted((counter, index) for index, name in enumerate(features.names) if (counter := parse_counter(name)))
    steps = [(first, second) for (one, first), (other, second) in pairwise(numbered) if one[0] == other[0]]
    pairs = np.array(steps, np.int64).reshape(-1, 2)
    sizes, colours = features.signatures["size_wh"][pairs], features.signatures["colours"][pairs].astype(np.int16)
    pairs = pairs[
        (sizes[:, 0] == sizes[:, 1]).all(1) & (np.abs(colours[:, 0] - colours[:, 1]).mean(1) <= _MAX_COLOUR_DIFFERENCE)
    ]
    is_similar = compute_paired_similarity(features.signatures, pairs) >= _MIN_CONSECUTIVE_SIMILARITY
    runs = find_components(pairs, len(features.names))[pairs[:, 0]]
    pairs = pairs[is_similar | (3 * np.bincount(runs, is_similar)[runs] >= np.bincount(runs)[runs])]
    pairs = np.take_along_axis(pairs, features.split_indices[pairs].argsort(1), 1)  # the new image first
    return pairs[features.split_indices[pairs[:, 0]] == UNASSIGNED]


def _link_by_group(features: SceneFeatures) -> Indices:
    split_indices = features.split_indices.tolist()
    first_by_split: dict[str, dict[int, int]] = defaultdict(dict)
    for index, keys in enumerate(features.groups):
        for key in keys:
            first_by_split[key].setdefault(split_indices[index], index)
    links = [
        (index, other)
        for index, keys in enumerate(features.groups)
        if split_indices[index] == UNASSIGNED
        for key in keys
        for other in first_by_split[key].values()
    ]
    return np.array(links, np.int64).reshape(-1, 2)


def label_scenes(contents: SourceContents, settings: SourceSettings) -> list[Sample]:
    """Return the samples with `scene` set, so that a bootstrap does not treat a video's frames as independent."""
    names = [sample.name for sample in contents.samples]
    check_group_by(names, settings.group_by)
    groups = [list(get_group_keys(name, settings.group_by)) for name in names]
    with threadpool_limits(1):
        scenes, _ = find_scenes(
            SceneFeatures(names, stack_signatures(contents.signatures), groups, np.full(len(names), UNASSIGNED))
        )
    return [replace(sample, scene=str(scene)) for sample, scene in zip(contents.samples, scenes, strict=True)]
