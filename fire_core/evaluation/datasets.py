"""Read a directory for scoring. The result is cached until a file changes, so a second read opens no image or label."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fire_core.data.sample import Sample, read_samples, write_samples
from fire_core.data.scenes import label_scenes
from fire_core.data.source import SourceSettings, read_source
from fire_core.errors import LookoutError
from fire_core.fingerprint import compute_digest
from fire_core.storage import open_atomic

_PACKAGE = Path(__file__).parents[1]


class Dataset(NamedTuple):
    samples: list[Sample]  # with their scenes
    signatures: dict[str, bytes]  # by image digest
    problem_count: int


def load_dataset(
    name: str,
    root: Path,
    settings: SourceSettings,
    cache_directory: Path | None,
    command_words: Sequence[str] = ("evaluate",),
) -> Dataset:
    """Return the samples under `root`, from `cache_directory` if no file or setting has changed."""
    # The key would not cover linked directories, and an archive's files are temporary.
    if cache_directory is None or settings.follow_links or not root.is_dir():
        return _read_dataset(name, root, settings, cache_directory, command_words)
    # File stats stand for the reader's code too: parsing it for a fingerprint takes longer than a cache hit saves.
    stats = (_hash_file_stats(directory) for directory in (root, _PACKAGE / "data", _PACKAGE / "vision"))
    key = compute_digest(name, settings.model_dump_json(), *stats)
    manifest = cache_directory / "datasets" / f"{compute_digest(str(root.resolve()))}.jsonl"
    index_file = manifest.with_suffix(".json")
    with suppress(OSError, ValueError):
        index = json.loads(index_file.read_bytes())
        if index["key"] == compute_digest(key, manifest.read_bytes()):
            signatures = {digest: bytes.fromhex(text) for digest, text in index["signatures"].items()}
            samples = read_samples(manifest)
            if all(sample.image.exists() for sample in samples):  # frames of videos are cached files too
                return Dataset(samples, signatures, index["problem_count"])

    dataset = _read_dataset(name, root, settings, cache_directory, command_words)
    write_samples(manifest, dataset.samples)
    index = {
        "key": compute_digest(key, manifest.read_bytes()),
        "signatures": {digest: signature.hex() for digest, signature in dataset.signatures.items()},
        "problem_count": dataset.problem_count,
    }
    with open_atomic(index_file) as file:
        file.write(json.dumps(index).encode())
    return dataset._replace(samples=read_samples(manifest))  # a manifest rounds the boxes


def _read_dataset(
    name: str, root: Path, settings: SourceSettings, cache_directory: Path | None, command_words: Sequence[str]
) -> Dataset:
    contents = read_source(name, root, settings, cache_directory, command_words)
    if not contents.samples and contents.unboxed:
        raise LookoutError(f"{root}: its images have no boxes to score against")
    signatures = dict(zip((sample.digest for sample in contents.samples), contents.signatures, strict=True))
    return Dataset(label_scenes(contents, settings), signatures, len(contents.problems))


def _hash_file_stats(root: Path) -> str:
    """Digest each file's path, size and ctime. Unlike mtime, no tool can set ctime back."""
    stats = []
    for directory, subdirectories, names in root.walk():
        subdirectories[:] = [name for name in subdirectories if name != "__pycache__"]
        for path in map(directory.joinpath, names):
            with suppress(OSError):  # a broken link
                stat = path.stat()
                stats.append((str(path), stat.st_size, stat.st_ctime_ns))
    return compute_digest(repr(sorted(stats)))
