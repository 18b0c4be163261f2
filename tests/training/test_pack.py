import os
from dataclasses import replace

import numpy as np

from fire_core.data import packs as packing
from fire_core.data.packs import Pack, estimate_pack_growth, pack_samples
from fire_core.vision.images import read_image
from fire_core.vision.retinex import prepare_frame


def read_contents(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir()}


def test_record_is_the_frame_that_serving_prepares(scenes):
    for sample in scenes.samples:
        record = Pack(scenes.pack).read_record(sample)
        assert np.array_equal(record[..., :3], prepare_frame(read_image(sample.image), 64, "when_dark"))
        assert set(np.unique(record[..., 3])) == {0, *(1 << sample.ground_truth.class_ids)}


def test_incremental_pack_decodes_only_new_images_and_equals_fresh_pack(scenes, tmp_path, monkeypatch):
    pack_samples(scenes.samples[:20], tmp_path / "grown", 64, "always")
    pack_samples(scenes.samples[4:], tmp_path / "fresh", 64, "always")
    decoded = []
    monkeypatch.setattr(packing, "read_image", lambda path: decoded.append(path) or read_image(path))
    pack_samples(scenes.samples[4:], tmp_path / "grown", 64, "always")
    assert sorted(decoded) == sorted(sample.image for sample in scenes.samples[20:])
    assert read_contents(tmp_path / "grown") == read_contents(tmp_path / "fresh")


def test_record_without_mask_is_stored_in_three_channels_and_read_in_four(scenes, tmp_path):
    samples = [replace(sample, mask=None) for sample in scenes.samples]
    pack_samples(samples, tmp_path, 64, "when_dark")
    for with_mask, sample in zip(scenes.samples, samples, strict=True):
        expected = Pack(scenes.pack).read_record(with_mask) * np.array([1, 1, 1, 0], np.uint8)
        assert np.array_equal(Pack(tmp_path).read_record(sample), expected)
    assert count_bytes(tmp_path) < 0.77 * count_bytes(scenes.pack)


def test_growth_estimate_bounds_pack_size_and_excludes_stored_records(scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 1)
    samples = [replace(sample, mask=None) if index % 2 else sample for index, sample in enumerate(scenes.samples)]
    estimate = estimate_pack_growth(samples, tmp_path, 96)
    pack_samples(samples, tmp_path, 96, "when_dark")
    assert count_bytes(tmp_path) <= estimate < 1.2 * count_bytes(tmp_path)
    assert estimate_pack_growth(samples, tmp_path, 96) < 0.2 * estimate


def count_bytes(directory):
    return sum(file.stat().st_size for file in directory.iterdir())
