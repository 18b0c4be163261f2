"""Published data sets, which are not part of the project. The scenes of the reference split are model-labelled."""

import csv
import re
from collections import Counter, defaultdict
from pathlib import Path

import pytest

from fire_core.data.footage import read_clips
from fire_core.data.ledger import SPLITS
from fire_core.data.merge import merge_sources, read_merged
from fire_core.data.sample import read_samples
from fire_core.data.source import SourceSettings, read_source
from fire_core.data.source_summary import summarise_readings
from fire_core.data.split import SplitSettings, split_merged

DATA = Path(__file__).parents[3] / "shared" / "data"
REFERENCE = DATA / "corpus" / "reference-split.csv"
SETTINGS = {
    "aerial": SourceSettings(classes=["smoke"]),
    "jpeg-masks": SourceSettings(classes=["smoke"]),
    "dfire": SourceSettings(classes=["smoke", "fire"]),
    "forest-negatives": SourceSettings(negatives=True),
}

pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="the real data is not here")


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


def run_merge(directories, output_directory, cache):
    merge_sources(
        {path.name: (path, SETTINGS.get(path.name, SourceSettings())) for path in directories}, output_directory, cache
    )
    return output_directory


@pytest.fixture(scope="module")
def corpus(tmp_path_factory, cache):
    return run_merge(filter(Path.is_dir, (DATA / "corpus").iterdir()), tmp_path_factory.mktemp("merged"), cache)


def run_split(merged, output_directory, **settings):
    """Return each file's split. An exact duplicate has the split of the selected copy."""
    split_merged(merged, output_directory / "ledger.jsonl", output_directory, SplitSettings(**settings))
    splits_by_name = {
        sample.name: name for name in SPLITS for sample in read_samples(output_directory / f"{name}.jsonl")
    }
    return splits_by_name | {
        copy: splits_by_name[kept] for kept, copies in read_merged(merged).duplicates.items() for copy in copies
    }


def read_reference_rows():
    return list(csv.DictReader(REFERENCE.read_text().splitlines()))


@pytest.mark.parametrize(
    ("directory", "expected"),
    [
        ("corpus/towers", {"images": 374, "smoke": 374, "fire": 0}),
        ("corpus/web", {"images": 2797, "smoke": 2241, "fire": 2491, "problems": 19}),
        ("corpus/aerial", {"images": 281, "masks": 281, "fire": 0}),
        ("corpus/forest-negatives", {"images": 173, "negatives": 173}),
        ("formats/roboflow-yolo", {"images": 110, "smoke": 147, "fire": 188}),
        ("formats/dfire", {"images": 24, "negatives": 22, "smoke": 1, "fire": 1}),
        ("formats/nemo-coco", {"images": 8, "smoke": 5, "fire": 4}),
        ("formats/labelme", {"images": 12, "masks": 12, "smoke": 14}),
        ("formats/jpeg-masks", {"images": 5, "masks": 5}),
    ],
)
def test_published_counts(directory, expected, cache):
    path = DATA / directory
    summary = summarise_readings([read_source(path.name, path, SETTINGS.get(path.name, SourceSettings()), cache)])
    files = [file for problem in summary["problems"] for file in problem.get("files", [problem["file"]])]
    counts = summary | summary["boxes"] | {"problems": len(files)}
    assert ({"problems": 0} | expected).items() <= counts.items()


def test_reference_split_is_followed(corpus, tmp_path):
    assert run_split(corpus, tmp_path, file=str(REFERENCE)) == {
        row["image"]: row["split"] for row in read_reference_rows()
    }


def test_corpus_is_grouped_like_the_reference(corpus, tmp_path):
    splits_by_name, scenes = run_split(corpus, tmp_path), defaultdict(list)
    for row in read_reference_rows():
        scenes[row["scene"]].append(splits_by_name[row["image"]])
    assert sum(len(set(splits)) == 1 for scene, splits in scenes.items() if scene.startswith("tower")) >= 11
    whole = [len(set(splits)) == 1 for splits in scenes.values() if len(splits) > 1]
    assert sum(whole) >= 0.95 * len(whole)
    counts = Counter(splits_by_name.values())
    assert [counts[name] / len(splits_by_name) for name in SPLITS] == pytest.approx([0.7, 0.2, 0.1], abs=0.03)


def test_no_video_is_in_two_splits(tmp_path, cache):
    splits_by_name = run_split(run_merge([DATA / "formats" / "roboflow-yolo"], tmp_path / "merged", cache), tmp_path)
    assert len({(re.search(r"video_\d+", name)[0], split) for name, split in splits_by_name.items()}) == 6
    assert set(splits_by_name.values()) == set(SPLITS)


def test_each_view_of_the_footage_is_in_one_split(tmp_path, cache):
    sources = {"footage": (DATA / "footage", SourceSettings(footage=True, negatives=True))}
    merge_sources(sources, tmp_path / "merged", cache)
    run_split(tmp_path / "merged", tmp_path)
    rows = csv.DictReader((DATA / "footage" / "folds.csv").read_text().splitlines())
    views = {row["sequence"]: row["view"] for row in rows} | {"garda": "garda", "las-vegas": "las-vegas"}
    clips = [(clip, split) for split in SPLITS for clip in read_clips(tmp_path / f"{split}.clips.jsonl")]
    assert len({(views[clip.images[0].parent.name], split) for clip, split in clips}) == 19
    assert Counter(split for clip, split in clips if "ignitions" in clip.name) == {"train": 23, "val": 7, "test": 3}
    assert sum(len(xyxy) for clip, _ in clips for xyxy in clip.boxes.values()) == 453
