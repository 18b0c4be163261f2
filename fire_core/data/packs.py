"""Store samples' pixels resized, enhanced and uncompressed, so that training decodes no image."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.numpy import save

from fire_core.data.sample import Sample
from fire_core.fingerprint import compute_digest, fingerprint_code
from fire_core.logs import show_progress
from fire_core.storage import open_atomic
from fire_core.vision.images import compute_resized_wh, read_image
from fire_core.vision.retinex import EnhancementPolicy, prepare_frame

Record = NDArray[np.uint8]  # (H, W, 4): blue, green, red, and the mask's bits

_HEADER_BYTES_PER_RECORD = 128  # an upper bound on a record's entry in the safetensors header


def get_pack_name(size: int, enhancement: EnhancementPolicy) -> str:
    """Return the directory name of the pack for these preprocessing settings."""
    return f"{size}-{enhancement}"


def pack_samples(samples: Iterable[Sample], directory: Path, size: int, enhancement: EnhancementPolicy) -> None:
    """Make `directory` contain exactly `samples`, decoding only those that it lacks.

    A record's shard is derived from its key, so the files do not depend on the directory's earlier contents.
    """
    shards: dict[Path, dict[str, Sample]] = defaultdict(dict)
    for sample in samples:
        key = _compute_record_key(sample)
        shards[_get_shard_file(directory, key)][key] = sample
    directory.mkdir(parents=True, exist_ok=True)
    for stale_file in set(directory.iterdir()) - set(shards):
        stale_file.unlink()

    def update_shard(file: Path) -> None:
        stored = safe_open(file, "numpy") if file.exists() else None
        stored_keys = set(stored.keys()) if stored else set()
        if stored_keys == set(shards[file]):
            return
        records = {
            key: stored.get_tensor(key) if stored and key in stored_keys else _create_record(sample, size, enhancement)
            for key, sample in shards[file].items()
        }
        with open_atomic(file) as shard:
            shard.write(save(records))

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        list(show_progress(threads.map(update_shard, shards), f"Preparing images at {size} px", len(shards)))


def estimate_pack_growth(samples: Iterable[Sample], directory: Path, size: int) -> int:
    """Return an upper bound on the additional disk space, in bytes, that `pack_samples` uses at any moment."""
    shard_bytes: Counter[Path] = Counter()
    for sample in samples:
        width, height = compute_resized_wh(sample.size_wh, size)
        record_bytes = width * height * (4 if sample.mask else 3) + _HEADER_BYTES_PER_RECORD
        shard_bytes[_get_shard_file(directory, _compute_record_key(sample))] += record_bytes
    growth = sum(max(0, total - (file.stat().st_size if file.exists() else 0)) for file, total in shard_bytes.items())
    # Each thread writes a whole new shard before the old one is removed.
    return growth + sum(total for _, total in shard_bytes.most_common(os.cpu_count() or 1))


class Pack:
    """Reads records from a directory that `pack_samples` wrote. Shards are memory-mapped."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._shards: dict[Path, Any] = {file: safe_open(file, "numpy") for file in directory.glob("*.safetensors")}

    def read_record(self, sample: Sample) -> Record:
        """Return the pixels and mask bits of `sample`."""
        key = _compute_record_key(sample)
        stored = self._shards[_get_shard_file(self._directory, key)].get_tensor(key)
        if sample.mask:
            return stored
        record = np.asarray(cv2.cvtColor(stored, cv2.COLOR_BGR2BGRA))
        pixels = record.view("<u4")
        pixels &= 0x00FFFFFF  # clears the fourth channel, several times faster than a strided assignment
        return record


def _create_record(sample: Sample, size: int, enhancement: EnhancementPolicy) -> NDArray[np.uint8]:
    """Return the array to store. Without a mask it has three channels, which saves a quarter of the space."""
    frame = prepare_frame(read_image(sample.image), size, enhancement)
    if not sample.mask:
        return np.ascontiguousarray(frame)
    bits = cv2.resize(sample.mask.decode_bits(), frame.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    return np.dstack([frame, bits])


def _compute_record_key(sample: Sample) -> str:
    code = fingerprint_code(f"{__name__}:{_create_record.__name__}")  # so that a change to it rebuilds the records
    return compute_digest(sample.digest, sample.mask.png if sample.mask else b"", code)


def _get_shard_file(directory: Path, key: str) -> Path:
    return directory / f"{key[:2]}.safetensors"
