"""Find the images that a model trained on, including re-encoded, resized and mirrored copies of them."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from fire_core.data.ledger import read_ledger
from fire_core.data.merge import read_merged
from fire_core.data.sample import Sample
from fire_core.data.similarity import (
    BASE_SIGNATURE_BYTES,
    Signatures,
    compute_similarity,
    find_neighbourhoods,
    get_mirror_invariants,
    stack_signatures,
)
from fire_core.fingerprint import compute_digest
from fire_core.inference.bundle import DETECTOR, Bundle
from fire_core.inference.file_names import SIGNATURES_FILE

# Halving a photo and saving it at JPEG quality 30 stay within both. So may consecutive frames of a fixed camera.
_MIN_COPY_SIMILARITY = 0.97
_MAX_COLOUR_DIFFERENCE = 10  # of 255, in any cell of the colour grid


def read_workspace_signatures(ledger_path: Path, merged_directory: Path) -> dict[str, bytes]:
    """Return the signature, by digest, of each image in the ledger or the merged data. Either may be missing."""
    signatures = {digest: entry.signature for digest, entry in read_ledger(ledger_path).entries.items()}
    if (merged_directory / "problems.json").is_file():  # written last; demo images are here but not in the ledger
        merged = read_merged(merged_directory)
        signatures |= {
            sample.digest: record.tobytes() for sample, record in zip(merged.samples, merged.signatures, strict=True)
        }
    return signatures


def write_training_signatures(bundle: Bundle, signatures: Mapping[str, bytes]) -> None:
    """Store the `signatures` of the training images in `bundle`, so that they are recognised outside the workspace."""
    file, detector = bundle.directory / SIGNATURES_FILE, bundle.info.components[DETECTOR]
    rows = (signatures[digest][:BASE_SIGNATURE_BYTES] for digest in bundle.info.trained_on if digest in signatures)
    np.save(file, np.frombuffer(b"".join(rows), np.uint8).reshape(-1, BASE_SIGNATURE_BYTES))
    detector.files[SIGNATURES_FILE] = compute_digest(file.read_bytes())
    bundle.write_info()


def load_training_signatures(bundle: Bundle, signatures: Mapping[str, bytes]) -> list[bytes]:
    """Return the signatures of the training images of `bundle`, from its SIGNATURES_FILE and from `signatures`."""
    training = {signatures[digest][:BASE_SIGNATURE_BYTES] for digest in bundle.info.trained_on if digest in signatures}
    if (bundle.directory / SIGNATURES_FILE).is_file():
        training.update(row.tobytes() for row in np.load(bundle.directory / SIGNATURES_FILE))
    return sorted(training)


def count_seen_images(samples: Sequence[Sample], bundle: Bundle, signatures: Mapping[str, bytes]) -> int:
    """Return how many of `samples` are training images of `bundle`, or copies of them.

    `signatures` is by digest. It covers `samples`, and the training images if the bundle has no SIGNATURES_FILE.
    """
    trained_on, training = set(bundle.info.trained_on), load_training_signatures(bundle, signatures)
    other_digests = [sample.digest for sample in samples if sample.digest not in trained_on]
    queries = [signatures[digest] for digest in other_digests if digest in signatures]
    with threadpool_limits(1):
        copy_count = _count_copies(stack_signatures([*queries, *training]), len(queries)) if queries and training else 0
    return len(samples) - len(other_digests) + copy_count


def _count_copies(signatures: Signatures, query_count: int) -> int:
    """Return how many of the first `query_count` signatures are copies of one of the others."""
    is_copy = np.zeros(query_count, bool)
    colours = signatures["colours"].reshape(len(signatures), 4, 4, 3).astype(np.int16)
    for members in find_neighbourhoods(get_mirror_invariants(signatures)):
        queries, references = members[members < query_count], members[members >= query_count]
        queries = queries[~is_copy[queries]]
        is_similar = compute_similarity(signatures[queries], signatures[references]) >= _MIN_COPY_SIMILARITY
        for row in np.flatnonzero(is_similar.any(1)):
            grid, candidate_grids = colours[queries[row]], colours[references[is_similar[row]]]
            differences = [np.abs(candidate_grids - variant).max((1, 2, 3)) for variant in (grid, grid[:, ::-1])]
            is_copy[queries[row]] = np.min(differences) <= _MAX_COLOUR_DIFFERENCE
    return int(is_copy.sum())
