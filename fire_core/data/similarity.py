"""Compute and compare image signatures (1.5 kB each), and search for neighbours in less than quadratic time."""

from collections.abc import Iterable, Iterator

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from fire_core.data.polar import SAMPLES_SHAPE, compute_polar_samples, extract_centres
from fire_core.vision.images import Image

_SIDE = 64
_LAYOUT_BANDS = 16
_TEXTURE_BANDS = 8
_COLOUR_CELLS = 4
_CHUNK_SIZE = 8192

# Ledgers store signatures of deleted images, so a change to any field needs a new ledger format.
_FIELDS = np.dtype(
    [
        # Edge positions. Robust to resizing, re-encoding and illumination. A mirror image has the same
        # first half, and the negative of the second.
        ("layout", "i1", (2, _LAYOUT_BANDS**2 // 2)),
        # Gradient energy by region. Less specific, but robust to weather and to a small camera shift.
        ("texture", "i1", (2 * _TEXTURE_BANDS**2,)),
        ("colours", "u1", (3 * _COLOUR_CELLS**2,)),
        ("size_wh", "<u4", (2,)),
        # The extension, for rotated copies. It is zero for ledger entries that predate it, and then matches nothing.
        ("polar", "u1", SAMPLES_SHAPE),
        ("has_filled_corners", "?"),
    ]
)
BASE_SIGNATURE_BYTES = sum(_FIELDS[name].itemsize for name in ("layout", "texture", "colours", "size_wh"))

Signatures = NDArray[np.void]  # (N,) records with the fields above
Vectors = NDArray[np.float32]

_MAX_EXHAUSTIVE_COUNT = 4096
_LEAF_SIZE = 256
_TREE_COUNT = 24

Indices = NDArray[np.int64]


def compute_signature(image: Image) -> bytes:
    """Return the signature of `image`, laid out as _FIELDS."""
    size_wh = image.shape[1::-1]
    # Reduction by an integer factor has a fast path, which makes this much cheaper than decoding.
    while min(image.shape[:2]) >= 4 * _SIDE:
        image = np.asarray(cv2.resize(image, (image.shape[1] // 2, image.shape[0] // 2)))
    small = cv2.resize(image, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)
    grey = cv2.cvtColor(small, cv2.COLOR_BGR2GRAY).astype(np.float32)
    colours = cv2.resize(small, (_COLOUR_CELLS, _COLOUR_CELLS), interpolation=cv2.INTER_AREA)
    base = _quantise_values(_compute_layout(grey)) + _quantise_values(_compute_texture(grey)) + colours.tobytes()
    return base + np.array(size_wh, "<u4").tobytes() + compute_polar_samples(image) + bytes([_has_filled_corners(grey)])


def stack_signatures(signatures: Iterable[bytes]) -> Signatures:
    """Return an array of records. A signature without the extension is padded with zeros."""
    return np.frombuffer(b"".join(signature.ljust(_FIELDS.itemsize, b"\0") for signature in signatures), _FIELDS)


def compute_similarity(first: Signatures, second: Signatures) -> Vectors:
    """Return (N, M) layout correlations, each the maximum over an image and its mirror image."""
    (even, odd), (other_even, other_odd) = _split_layouts(first), _split_layouts(second)
    scores = even @ other_even.T + np.abs(odd @ other_odd.T)
    # Unrelated images rotated by one angle share the edges of their filled corners, so their centres must agree too.
    rows, columns = np.flatnonzero(first["has_filled_corners"]), np.flatnonzero(second["has_filled_corners"])
    if len(rows) and len(columns):
        centres, other_centres = extract_centres(first["polar"][rows]), extract_centres(second["polar"][columns])
        both_filled = np.ix_(rows, columns)
        scores[both_filled] = np.minimum(scores[both_filled], (centres @ other_centres[0].T).max(0))
    return scores


def compute_paired_similarity(signatures: Signatures, pairs: NDArray[np.int64]) -> Vectors:
    """Return the layout correlations of (K, 2) index `pairs` into `signatures`."""
    scores = []
    for chunk in np.array_split(pairs, len(pairs) // _CHUNK_SIZE + 1):
        (even, odd), (other_even, other_odd) = (_split_layouts(signatures[column]) for column in chunk.T)
        chunk_scores = (even * other_even).sum(1) + np.abs((odd * other_odd).sum(1))
        both_filled = signatures["has_filled_corners"][chunk].all(1)
        centres, other_centres = (extract_centres(signatures["polar"][column]) for column in chunk[both_filled].T)
        chunk_scores[both_filled] = np.minimum(chunk_scores[both_filled], (centres * other_centres[0]).sum(2).max(0))
        scores.append(chunk_scores)
    return np.concatenate(scores)


def get_mirror_invariants(signatures: Signatures) -> Vectors:
    """Return unit vectors that are close for similar images, mirrored or not."""
    return normalise_rows(signatures["layout"][:, 0])


def normalise_rows(rows: NDArray[np.number]) -> Vectors:
    """Scale each row to length 1. A zero row, from a blank image, stays zero and matches nothing."""
    vectors = rows.astype(np.float32)
    vectors /= np.maximum(np.sqrt(np.einsum("ij,ij->i", vectors, vectors)), 1e-6)[:, None]
    return vectors


def _split_layouts(signatures: Signatures) -> list[Vectors]:
    return np.hsplit(normalise_rows(signatures["layout"].reshape(len(signatures), _LAYOUT_BANDS**2)), 2)


def _has_filled_corners(grey: Vectors) -> bool:
    """Return whether one flat level fills all four corners but not two opposite sides, as it does after a rotation."""
    corners = grey[:: _SIDE - 1, :: _SIDE - 1]
    if np.ptp(corners) > 4:
        return False
    is_fill = np.abs(grey - corners.mean()) <= 4
    has_letterbox = is_fill[[1, -2]].all() or is_fill[:, [1, -2]].all()
    return bool(is_fill.mean() >= 0.05 and not has_letterbox)


def _compute_layout(grey: Vectors) -> Vectors:
    detail = grey - cv2.GaussianBlur(grey, (0, 0), 3)
    # Local contrast normalisation stops one bright flame or banner from dominating the correlation.
    detail /= np.sqrt(cv2.GaussianBlur(detail * detail, (0, 0), 4)) + 2
    # The first column is left out: it is the horizon, which every landscape has.
    spectrum = cv2.dct(detail)[:_LAYOUT_BANDS, 1 : _LAYOUT_BANDS + 1]
    return np.stack([spectrum[:, 1::2], spectrum[:, ::2]], dtype=np.float32)


def _compute_texture(grey: Vectors) -> Vectors:
    log_luma = np.log(grey + 16)
    gradients = (cv2.Sobel(log_luma, -1, *direction) for direction in ((1, 0), (0, 1)))
    spectra = np.stack([cv2.dct(np.sqrt(np.abs(gradient)))[:_TEXTURE_BANDS, :_TEXTURE_BANDS] for gradient in gradients])
    # Coarse bands are the strongest in any photo, and would dominate the others.
    return spectra * np.hypot(*np.indices(spectra.shape[1:])) ** 0.7


def _quantise_values(values: Vectors) -> bytes:
    return np.round(values * (127 / max(np.abs(values).max(), 1))).astype(np.int8).tobytes()


def find_neighbourhoods(points: NDArray[np.float32]) -> Iterator[Indices]:
    """Yield index sets to compare exhaustively: all `points` if few, else the leaves of random projection trees."""
    all_indices = np.arange(len(points))
    if len(points) <= max(_MAX_EXHAUSTIVE_COUNT, _LEAF_SIZE):
        yield all_indices
        return
    rng = np.random.default_rng(0)
    depth = int(np.ceil(np.log2(len(points) / _LEAF_SIZE))) + 1
    for _ in range(_TREE_COUNT):
        # One direction for each level of the tree lets a single product serve every node.
        projections = rng.standard_normal((depth, points.shape[1]), np.float32) @ points.T
        pending = [(all_indices, 0)]
        while pending:
            members, level = pending.pop()
            if len(members) <= _LEAF_SIZE:
                yield members
                continue
            # Split at a multiple of _LEAF_SIZE, so that the cost per point does not depend on the point count.
            middle = -(-len(members) // _LEAF_SIZE) // 2 * _LEAF_SIZE
            order = np.argsort(projections[level, members], kind="stable")
            pending += [(members[order[:middle]], level + 1), (members[order[middle:]], level + 1)]


def find_components(links: Indices, point_count: int) -> Indices:
    """Return a component id for each point, shared by the points that (K, 2) `links` connect."""
    graph = coo_array((np.ones(len(links), bool), tuple(links.T)), shape=(point_count, point_count))
    return connected_components(graph, directed=False)[1].astype(np.int64)


def find_spanning_links(adjacent: NDArray[np.bool_]) -> Indices:
    """Return at most one link per point, with the same components as the `adjacent` matrix."""
    np.fill_diagonal(adjacent, False)
    is_unvisited = np.asarray(adjacent.any(1))
    links = []
    for start in np.flatnonzero(is_unvisited).tolist():
        frontier = [start] if is_unvisited[start] else []
        while frontier:
            is_unvisited[frontier] = False
            frontier = np.flatnonzero(adjacent[frontier].any(0) & is_unvisited).tolist()
            links += [(start, other) for other in frontier]
    return np.array(links, np.int64).reshape(-1, 2)
