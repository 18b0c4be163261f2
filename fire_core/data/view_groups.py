"""Group footage, and the stills that show the same views, so that a view stays in one split.

Layout alone joins different towers' views of similar hills, so candidates are verified with the watcher's
`ViewSignature`. It needs the images, so a deleted image is matched by its layout only.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from fire_core.data.clip import Clip
from fire_core.data.footage import FOOTAGE_KEY_PREFIX
from fire_core.data.ledger import HELD_OUT, LedgerEntry
from fire_core.data.scenes import MIN_SCENE_SIMILARITY
from fire_core.data.similarity import compute_similarity, normalise_rows, stack_signatures
from fire_core.vision.images import read_image
from fire_core.vision.views import MIN_SIMILARITY, ViewSignature

_MIN_CANDIDATE_LAYOUT = 0.3
_CERTAIN_LAYOUT = 0.9  # different tower views reach 0.7
_CERTAIN_VIEW_SIMILARITY = 0.35  # different tower views reach 0.2
_MAX_CANDIDATE_COUNT = 200  # key frames per image
_MAX_VERIFIED_COUNT = 4  # sequences per image
_MIN_KEY_FRAME_COUNT, _MAX_KEY_FRAME_COUNT = 6, 48  # per clip; between them, one more for each hour
_CHUNK_SIZE = 1024
_FIGLIB_DIRECTORY = re.compile(r"/\d{8}[_-][^/]*_([a-z0-9]+-[nsew])-[a-z]+(-[cm])?/[^/]*$", re.IGNORECASE)


def get_sequence_key(entry: LedgerEntry) -> str | None:
    """Return the group key of the footage that `entry` is or was a frame of, or None for a still."""
    return next((key for key in entry.groups if key.startswith(FOOTAGE_KEY_PREFIX)), None)


def get_assignment(entry: LedgerEntry) -> str:
    """Return the split of `entry`, or "camera" if its camera spans the splits by design."""
    return "camera" if entry.camera else entry.split


def group_by_view(
    entries: Mapping[str, LedgerEntry], images: Mapping[str, Path], clips: Sequence[Clip]
) -> list[list[str]]:
    """Return the digests of each group that contains footage and an unassigned entry, whose split is HELD_OUT.

    `images` has the files that are present, by digest. A certain match always joins two groups. An uncertain one
    joins them only if they are not assigned to different splits.
    """
    groups = DisjointSet(entries)
    first_by_key: dict[str, str] = {}
    uncertain_links = []
    footage_keys = {key for entry in entries.values() if get_sequence_key(entry) for key in entry.groups}
    for digest, entry in entries.items():
        for key in footage_keys.intersection(entry.groups):
            groups.merge(digest, first_by_key.setdefault(key, digest))
        # FIgLib's directories name the camera, which may have been turned between two fires.
        if get_sequence_key(entry) and (match := _FIGLIB_DIRECTORY.search(entry.name)):
            uncertain_links.append((digest, first_by_key.setdefault(f"figlib:{match[1].lower()}", digest)))

    @lru_cache(maxsize=2048)
    def get_view_signatures(digest: str) -> tuple[ViewSignature, ViewSignature]:
        image = read_image(images[digest])
        return ViewSignature.from_image(image), ViewSignature.from_image(np.ascontiguousarray(image[:, ::-1]))

    def compare_views(first: str, second: str) -> float | None:
        """Return the similarity, mirrored or not, or None if an image is deleted or has no texture."""
        if first not in images or second not in images:
            return None
        signatures, other = get_view_signatures(first), get_view_signatures(second)[0]
        if not (signatures[0].is_textured and other.is_textured):
            return None
        return max(signature.compare_with(other).similarity for signature in signatures)

    for digest, candidates in _find_candidates(entries, _select_key_frames(entries, clips)):
        verified_groups: set[str] = set()
        for candidate, layout in candidates:
            if groups.connected(digest, candidate) or groups[candidate] in verified_groups:
                continue
            verified_groups.add(groups[candidate])
            similarity = 1.0 if layout >= _CERTAIN_LAYOUT else compare_views(digest, candidate)
            if similarity is not None and similarity >= _CERTAIN_VIEW_SIMILARITY:
                groups.merge(digest, candidate)
            elif layout >= MIN_SCENE_SIMILARITY if similarity is None else similarity >= MIN_SIMILARITY:
                uncertain_links.append((digest, candidate))
            if len(verified_groups) == _MAX_VERIFIED_COUNT:
                break

    assignments: dict[str, set[str]] = defaultdict(set)
    for digest, entry in entries.items():
        assignments[groups[digest]] |= {get_assignment(entry)} - {HELD_OUT}
    for first, second in uncertain_links:
        if len(combined := assignments[groups[first]] | assignments[groups[second]]) < 2:
            groups.merge(first, second)
            assignments[groups[first]] = combined
    return sorted(
        sorted(group)
        for group in groups.subsets()
        if any(entries[digest].split == HELD_OUT for digest in group)
        and any(get_sequence_key(entries[digest]) for digest in group)
    )


def _select_key_frames(entries: Mapping[str, LedgerEntry], clips: Sequence[Clip]) -> list[str]:
    """Return the digests of evenly spaced frames of each clip, and of each sequence's deleted frames."""
    clip_digests = {digest for clip in clips for digest in clip.digests}
    deleted = defaultdict(list)
    for digest, entry in sorted(entries.items(), key=lambda item: item[1].name):
        if digest not in clip_digests and (key := get_sequence_key(entry)):
            deleted[key].append(digest)
    tracks = [(digests, _MAX_KEY_FRAME_COUNT) for digests in deleted.values()]
    for clip in clips:
        count = min(_MIN_KEY_FRAME_COUNT + int((clip.times[-1] - clip.times[0]) / 3600), _MAX_KEY_FRAME_COUNT)
        # Frames appended to a long clip get key frames of their own.
        for is_new in True, False:
            digests = [d for d in clip.digests if d in entries and (entries[d].split == HELD_OUT) == is_new]
            tracks += [(digests, count)] if digests else []
    return sorted({digests[i] for digests, count in tracks for i in np.linspace(0, len(digests) - 1, count, dtype=int)})


def _find_candidates(
    entries: Mapping[str, LedgerEntry], key_frames: list[str]
) -> Iterator[tuple[str, list[tuple[str, float]]]]:
    """Yield each still and key frame with similar key frames and their layout correlations, the likeliest first.

    Pairs of two assigned entries are omitted.
    """
    queries = key_frames + sorted(digest for digest, entry in entries.items() if not get_sequence_key(entry))
    for is_new in True, False:
        selected = [digest for digest in queries if (entries[digest].split == HELD_OUT) == is_new]
        targets = [digest for digest in key_frames if is_new or entries[digest].split == HELD_OUT]
        target_signatures = stack_signatures(entries[digest].signature for digest in targets)
        for start in range(0, len(selected) if targets else 0, _CHUNK_SIZE):
            chunk = selected[start : start + _CHUNK_SIZE]
            signatures = stack_signatures(entries[digest].signature for digest in chunk)
            layouts = compute_similarity(signatures, target_signatures)
            scores = layouts + normalise_rows(signatures["texture"]) @ normalise_rows(target_signatures["texture"]).T
            for row, digest in enumerate(chunk):
                columns = np.flatnonzero(layouts[row] >= _MIN_CANDIDATE_LAYOUT)
                columns = columns[np.argsort(-scores[row, columns], kind="stable")[:_MAX_CANDIDATE_COUNT]]
                yield digest, [(targets[column], float(layouts[row, column])) for column in columns]
