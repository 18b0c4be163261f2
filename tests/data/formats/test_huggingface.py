import json

import cv2
import pytest

from fire_core.data.filenames import get_group_keys
from fire_core.data.merge import read_merged
from fire_core.data.source import SourceSettings, list_source_files
from fire_core.errors import LookoutError
from tests.data.factories import (
    FIRE,
    FIRE_BOX,
    FIRE_LINE,
    SMOKE_BOX,
    SMOKE_LINE,
    Project,
    generate_photo,
    list_boxes,
    read_files,
    write_files,
)
from tests.data.formats.builders import (
    BOTH,
    encode_parquet,
    generate_photos,
    list_boxes_by_file,
    list_reasons,
)

XYWH = [[20, 30, 20, 20], [60, 10, 20, 20]]


def embed_photo(seed, path=None):
    return {"bytes": cv2.imencode(".jpg", generate_photo(seed))[1].tobytes(), "path": path}


@pytest.mark.parametrize(
    ("positive", "negative"),
    [
        ({"objects": {"bbox": XYWH, "categories": [0, 1]}}, {"objects": {"bbox": [], "categories": []}}),
        ({"objects": [{"bbox": XYWH[0], "label": "smoke"}, {"bbox": XYWH[1], "label": "fire"}]}, {"objects": []}),
        ({"bboxes": XYWH, "labels": [0, 1]}, {"bboxes": [], "labels": []}),
        ({"annotations": SMOKE_LINE + FIRE_LINE}, {"annotations": None}),
    ],
)
@pytest.mark.parametrize("container", ["jsonl", "parquet", "embedded"])
def test_row_layouts(tmp_path, positive, negative, container):
    rows = [positive | {"file_name": "a.jpg"}, negative | {"file_name": "b.jpg"}]
    files = generate_photos("train/a.jpg", "train/b.jpg")
    if container == "jsonl":
        files["train/metadata.jsonl"] = "\ufeff" + "\r\n\r\n".join(map(json.dumps, rows))
    elif container == "parquet":
        files["train/metadata.parquet"] = encode_parquet(rows)
    else:
        rows = [row | {"image": embed_photo(seed)} for seed, row in enumerate(rows)]
        files = {"train-00000-of-00001.parquet": encode_parquet(rows)}
    contents = read_files(tmp_path, files, classes=["smoke", "fire"])
    assert list_boxes_by_file(contents) == {"train/a.jpg": BOTH, "train/b.jpg": []} and contents.problems == []
    assert list_source_files(tmp_path, SourceSettings(classes=["smoke", "fire"])) == sorted(files)


def test_class_names_come_from_the_parquet_metadata(tmp_path):
    features = {"objects": {"feature": {"category": {"names": ["fire", "smoke"], "_type": "ClassLabel"}}}}
    rows = [{"image": embed_photo(0, "../a.jpg"), "objects": {"bbox": XYWH, "category": [1, 0]}}]
    rows.append({"image": embed_photo(1), "objects": None})
    contents = read_files(tmp_path, {"data.parquet": encode_parquet(rows, features)})
    assert list_boxes_by_file(contents) == {"data/a.jpg": BOTH}
    assert list_reasons(contents) == ["row 2 of data.parquet has no labels"]
    with pytest.raises(LookoutError, match="says that id 0 is fire"):
        read_files(tmp_path, classes=["smoke", "fire"])


def test_classification_rows_are_tags(tmp_path):
    rows = [{"image": embed_photo(seed, "same.jpg"), "label": seed} for seed in range(2)]
    contents = read_files(tmp_path, {"a.parquet": encode_parquet(rows, {"label": {"names": ["fire", "no_fire"]}})})
    assert [(sample.is_negative, sample.labelled) for sample in contents.samples] == [(True, (FIRE,))]
    assert [sample.unboxed for sample, _ in contents.unboxed] == [(FIRE,)]


def test_corners_are_not_read_as_sizes(tmp_path):
    row = {"file_name": "a.jpg", "objects": {"bbox": [SMOKE_BOX, FIRE_BOX], "category": ["smoke", "fire"]}}
    with pytest.raises(LookoutError, match=r"--format huggingface-xyxy$"):
        read_files(tmp_path, {"a.jpg": generate_photo(0), "metadata.jsonl": row})
    assert list_boxes(read_files(tmp_path, format="huggingface-xyxy").samples[0]) == BOTH


def test_camera_is_one_group_across_shards_and_images_outlive_the_cache(tmp_path):
    for seed, shard in enumerate(["train-00000-of-00002", "train-00001-of-00002", "val-00000-of-00001"]):
        row = {"image": embed_photo(seed, f"ridge_2026-07-0{seed + 1}T10-00-00.jpg"), "annotations": SMOKE_LINE}
        write_files(tmp_path / "sources/a", {f"data/{shard}.parquet": encode_parquet([row])})
    Project(tmp_path).run_merge()
    samples = read_merged(tmp_path / "merged").samples
    assert [get_group_keys(sample.name, None) for sample in samples] == [["camera:data/ridge"]] * 3
    assert all(sample.image.is_file() and sample.image.is_relative_to(tmp_path / "merged") for sample in samples)


def test_damaged_parquet_is_named(tmp_path):
    with pytest.raises(LookoutError, match=r"a\.parquet: not a readable Parquet file"):
        read_files(tmp_path, {"a.parquet": "version https://git-lfs.github.com/spec/v1"})
