import io
import os
import re
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from pycocotools.coco import COCO

from fire_core.data.export import export_dataset
from fire_core.data.ledger import SPLITS
from fire_core.data.report import write_data_report
from fire_core.errors import LookoutError
from tests.data.factories import HEIGHT, WIDTH, Project, generate_photo, list_boxes, read_files


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    project.add_photos(range(20))
    project.add_image("a/other/p1x.png", generate_photo(50))
    exif, rotated = PIL.Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    PIL.Image.fromarray(np.rot90(generate_photo(51))).save(rotated, "JPEG", exif=exif)
    project.add_image("b/<b>turned.v1.jpg", rotated.getvalue())
    project.add_image("a/<script>.png", b"junk")
    project.run_split()
    return project


@pytest.mark.parametrize("format", ["yolo", "coco"])
def test_export_reads_back_the_same(project, format):
    output_directory = project.root / "export"
    export_dataset(project.root / "splits", output_directory, format)
    contents = read_files(output_directory)
    assert contents.problems == [] and len(contents.samples) == 22
    for split in SPLITS:
        for sample in project.read_split(split):
            (copy,) = (copy for copy in contents.samples if sample.digest[:12] in copy.name)
            assert copy.image.parent == output_directory / "images" / split and copy.image.stem.endswith(
                Path(sample.name).stem
            )
            assert list_boxes(copy) == list_boxes(sample)
            with PIL.Image.open(copy.image) as image:  # which ignores EXIF
                assert image.size == (WIDTH, HEIGHT)
    if format == "coco":
        assert len(COCO(output_directory / "annotations/instances_train.json").imgs) == len(project.read_split("train"))


def test_export_overwrites_nothing(project):
    with pytest.raises(LookoutError, match="not an empty directory"):
        export_dataset(project.root / "splits", project.root / "sources", "yolo")


def test_report_counts_is_self_contained_and_keeps_names_as_text(project):
    write_data_report(project.root / "merged", project.root / "splits", project.root / "report.html")
    page = (project.root / "report.html").read_text()
    assert re.search(r"<td>Smoke only</td>(<td>\d+</td>){3}<td>7</td>", page)
    assert re.search(r"<td>BF-MSR</td><td>\d\.\d\d</td><td>\d+\.\d</td>", page)
    assert "&lt;script&gt;.png" in page and "<script>" not in page and "<b>" not in page
    assert set(re.findall(r'src="(\w+):', page)) == {"data"}


@pytest.mark.parametrize("format", ["yolo", "coco"])
def test_long_names_are_exported_and_non_utf8_names_are_reported(tmp_path, format):
    project = Project(tmp_path)
    stems = ["x" * 245, "x" * 244 + "y", "森" * 83, os.fsdecode(b"for\xeat_2024-07-01"), os.fsdecode(b"\xff/\xfe")]
    for seed, stem in enumerate(stems):
        project.add_image(f"a/{stem}.png", generate_photo(seed))
    for _ in range(2):  # the second split reads the ledger
        assert set(project.run_split()) == {f"a/{stem}.png" for stem in stems[:3]}
    write_data_report(tmp_path / "merged", tmp_path / "splits", tmp_path / "report.html")
    assert re.search(r"for\\(udc|x)eat.*?UTF-8", (tmp_path / "report.html").read_text())
    export_dataset(tmp_path / "splits", tmp_path / "export", format)
    contents = read_files(tmp_path / "export")
    assert contents.problems == [] and [len(sample.ground_truth) for sample in contents.samples] == [1] * 3


def test_failed_export_leaves_no_partial_data_set(project):
    project.read_split("test")[0].image.write_bytes(b"changed")
    with pytest.raises(LookoutError, match="has changed"):
        export_dataset(project.root / "splits", project.root / "export", "yolo")
    assert list((project.root / "export").iterdir()) == []


def test_black_frame_does_not_change_the_mean_psnr(tmp_path):
    project, psnr_values = Project(tmp_path), []
    project.add_photos(range(3))
    for _ in range(2):
        project.run_split()
        write_data_report(tmp_path / "merged", tmp_path / "splits", tmp_path / "report.html")
        psnr_values.append(re.findall(r"MSR</td><td>.*?</td><td>([\d.]+)", (tmp_path / "report.html").read_text()))
        project.add_image("a/black.png", np.zeros((HEIGHT, WIDTH, 3), np.uint8))
    assert len(psnr_values[0]) == 2 and psnr_values[0] == psnr_values[1]


def test_report_lists_every_problem(tmp_path):
    project = Project(tmp_path)
    project.add_photos(range(3))
    for index in range(250):
        (tmp_path / f"sources/a/orphan{index}.txt").touch()
    project.run_split()
    write_data_report(tmp_path / "merged", tmp_path / "splits", tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text().count("<td>a/orphan") == 250
