"""The four-source corpus on its reference split, laid out for our trainer and for the peer's."""

from pathlib import Path

from fire_core.data.export import export_dataset
from fire_core.data.merge import merge_sources
from fire_core.data.sample import read_samples, write_samples
from fire_core.data.source import SourceSettings
from fire_core.data.split import SplitSettings, split_merged

SOURCES = {
    "towers": SourceSettings(),
    "web": SourceSettings(),
    "aerial": SourceSettings(classes=["smoke"]),
    "forest-negatives": SourceSettings(negatives=True),
}
EXTRA_SOURCES = {
    "wildland": SourceSettings(),
    "pylons": SourceSettings(classes=["smoke"]),
    "flames": SourceSettings(classes=["fire"]),
    "landscapes": SourceSettings(negatives=True),
}


def prepare(corpus: Path, work: Path) -> None:
    """Write `work/splits` (our manifests) and `work/yolo` (the same images and boxes as a YOLO data set)."""
    sources = {name: (corpus / name, settings) for name, settings in SOURCES.items()}
    merge_sources(sources, work / "merged", work / "cache")
    split_file = SplitSettings(file=str(corpus / "reference-split.csv"))
    split_merged(work / "merged", work / "ledger", work / "splits", split_file)
    export_dataset(work / "splits", work / "yolo", "yolo")


def prepare_extra_samples(corpus: Path, extra: Path, work: Path) -> None:
    """Write `work/splits/extra.jsonl`: the samples in `extra` that share no scene with the corpus's val and test."""
    directory = work / "extra"
    sources = {name: (extra / name, settings) for name, settings in EXTRA_SOURCES.items()}
    sources |= {name: (corpus / name, settings) for name, settings in SOURCES.items()}
    merge_sources(sources, directory / "merged", work / "cache")
    split_merged(directory / "merged", directory / "ledger", directory, SplitSettings())  # for its scenes
    samples = [sample for split in ("train", "val", "test") for sample in read_samples(directory / f"{split}.jsonl")]
    held_out = {sample.digest for split in ("val", "test") for sample in read_samples(work / f"splits/{split}.jsonl")}
    held_out_scenes = {sample.scene for sample in samples if sample.digest in held_out}
    selected = (sample for sample in samples if sample.source in EXTRA_SOURCES and sample.scene not in held_out_scenes)
    write_samples(work / "splits/extra.jsonl", selected)
