"""Factories for small test data sets."""

import json
from pathlib import Path

import cv2
import numpy as np

from fire_core.data.ledger import SPLITS
from fire_core.data.merge import merge_sources
from fire_core.data.sample import read_samples
from fire_core.data.source import SourceSettings, read_source
from fire_core.data.split import SplitSettings, split_merged

WIDTH, HEIGHT = 100, 80
SMOKE, FIRE = 0, 1
SMOKE_LINE, FIRE_LINE = "0 0.3 0.5 0.2 0.25\n", "1 0.7 0.25 0.2 0.25\n"
SMOKE_BOX, FIRE_BOX = [20, 30, 40, 50], [60, 10, 80, 30]
LABELS = ("", SMOKE_LINE, FIRE_LINE, SMOKE_LINE + FIRE_LINE)


def generate_photo(seed):
    coarse = np.random.default_rng(seed).integers(0, 256, (16, 20, 3), np.uint8)
    return cv2.resize(coarse, (WIDTH, HEIGHT))


def generate_frame(camera, time_index):
    """Return a frame of a fixed camera: constant scenery blended with noise that depends on `time_index`."""
    return cv2.addWeighted(generate_photo([camera, 1, 1]), 0.75, generate_photo([camera, time_index, 2]), 0.25, 0)


def write_files(root, files):
    """Write arrays as images, dicts as JSON, and text as UTF-8."""
    for name, content in files.items():
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, np.ndarray):
            content = cv2.imencode(path.suffix.lower(), content)[1].tobytes()
        elif isinstance(content, dict):
            content = json.dumps(content)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def read_files(root, files=None, **settings):
    return read_source("s", write_files(root, files or {}), SourceSettings(**settings))


def list_boxes(sample):
    return list(
        zip(
            sample.ground_truth.class_ids.tolist(),
            sample.ground_truth.xyxy.astype(float).round(2).tolist(),
            strict=True,
        )
    )


class Project:
    """YOLO sources in a directory, with their merge and split outputs."""

    def __init__(self, root):
        self.root = root
        self.settings = {}

    def add_image(self, name, image, label=SMOKE_LINE):
        write_files(self.root / "sources", {name: image, Path(name).with_suffix(".txt"): label})

    def add_photos(self, seeds, source="a"):
        for seed in seeds:
            self.add_image(f"{source}/p{seed}x.png", generate_photo(seed), LABELS[seed % 4])

    def remove_image(self, name):
        path = self.root / "sources" / name
        path.unlink()
        path.with_suffix(".txt").unlink()

    def run_merge(self):
        sources = {
            directory.name: (
                directory,
                SourceSettings(classes=["smoke", "fire"], **self.settings.get(directory.name, {})),
            )
            for directory in sorted((self.root / "sources").iterdir())
        }
        merge_sources(sources, self.root / "merged", self.root / "cache")

    def run_split(self, **settings):
        """Merge and split, and return each image's split by name."""
        self.run_merge()
        split_merged(self.root / "merged", self.root / "ledger.jsonl", self.root / "splits", SplitSettings(**settings))
        return {sample.name: split for split in SPLITS for sample in self.read_split(split)}

    def read_split(self, split):
        return read_samples(self.root / "splits" / f"{split}.jsonl")

    @property
    def summary(self):
        return json.loads((self.root / "splits" / "summary.json").read_text())
