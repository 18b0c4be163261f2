"""The workspace's generated files, and its copies of the sources."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from fire_core.data.source import SourceSettings, read_source
from fire_core.errors import LookoutError
from pipelines.config.transaction import ConfigChanges, configure_workspace
from pipelines.stages import preprocess
from pipelines.workspace import disk, dvc_repo, layout, lifecycle
from tests.pipelines.cli_runner import CHECKOUT, read_files


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")


def add_sources(*directories):
    with configure_workspace(ConfigChanges(directories)) as params:
        return list(params.sources)


def test_locking_checkout_changes_no_tracked_file():
    tracked = [Path(name) for name in (".gitignore", ".dvcignore", ".dvc/config", "dvc.yaml")]
    Path(".dvc").mkdir()
    for path in tracked:
        shutil.copy(CHECKOUT / path, path)
    add_sources()
    assert [path for path in tracked if path.read_bytes() != (CHECKOUT / path).read_bytes()] == []


def test_upgrade_replaces_dvc_yaml_and_keeps_user_edits(monkeypatch):
    add_sources()
    second_template = "stages:\n  plan:\n    cmd: second\n"
    monkeypatch.setattr(lifecycle, "read_dvc_template", lambda: second_template)
    add_sources()
    assert layout.DVC_YAML.read_text() == second_template
    layout.DVC_YAML.write_text(second_template + "  custom:\n    cmd: custom\n")
    monkeypatch.setattr(lifecycle, "read_dvc_template", lambda: second_template + "  added:\n    cmd: third\n")
    add_sources()
    add_sources()
    assert yaml.safe_load(layout.DVC_YAML.read_bytes())["stages"].keys() == {"plan", "custom", "added"}


def test_dvc_ignores_bytecode_of_linked_packages():
    add_sources()
    dvc_repo.prepare_repository()
    with dvc_repo.open_repository() as repo:
        package = Path(repo.root_dir, ".lookout/code/fire_core")
        assert repo.dvcignore.is_ignored_dir(str(package / "data/__pycache__"))
        assert not repo.dvcignore.is_ignored_dir(str(package / "data"))


def test_newer_format_is_refused():
    add_sources()
    layout.MARKER.write_text(json.dumps({"format": lifecycle.FORMAT_VERSION + 1}))
    with pytest.raises(LookoutError, match="upgrade"):
        add_sources()


@pytest.mark.parametrize("name", ["store/merged/notes.txt", "models/1/mine.pt", "dvc.yaml", "params.yaml"])
def test_other_projects_files_are_not_changed(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("theirs: 1")
    with pytest.raises(LookoutError, match=name.partition("/")[0]):
        add_sources()
    assert read_files(Path()) == {name: b"theirs: 1"}


def test_sources_with_same_name_stay_separate_and_readding_is_idempotent(source, tmp_path):
    same_name_source = shutil.copytree(source, Path("inside", source.name))
    assert add_sources(source, same_name_source) == add_sources(source) == [source.name, f"{source.name}-2"]
    assert read_files(layout.SOURCES / f"{source.name}-2") == read_files(source)


def test_source_copy_keeps_edits_and_survives_unmounted_origin(source):
    add_sources(source)
    copy = layout.SOURCES / source.name
    min((copy / "labels").iterdir()).write_text("")
    max((copy / "labels").iterdir()).unlink()
    edited = read_files(copy)
    add_sources()
    shutil.rmtree(source)
    source.mkdir()
    add_sources()
    assert read_files(copy) == edited


def test_deleted_source_copy_is_copied_again(source):
    add_sources(source)
    shutil.rmtree(layout.SOURCES / source.name)
    add_sources()
    assert read_files(layout.SOURCES / source.name) == read_files(source)


def test_preprocessing_checks_disk_space_for_all_packs_before_writing(source, monkeypatch):
    samples = read_source("towers", source, SourceSettings()).samples
    monkeypatch.setattr(preprocess, "read_samples", lambda path: samples if path.stem == "train" else [])
    monkeypatch.setattr(disk, "_get_free_bytes", lambda: 120 * 2**20)  # enough for one pack of 33 MB and not for two
    layout.STORE.mkdir()
    packs = {name: {"pack": name, "size": 768, "enhancement": name} for name in ("always", "when_dark")}
    with pytest.raises(disk.DiskFullError, match=r"preprocessing 30 images into store/packs needs \d{3} MB"):
        preprocess.run({"models": packs, "code": ""})
    assert read_files(layout.PACKS) == {}


def test_empty_outputs_satisfy_dvc_for_a_detector_without_data():
    with configure_workspace(ConfigChanges(preset="quick", needs_models=True)):
        dvc_repo.prepare_repository()
    stages = [stage for stage in dvc_repo.list_stages() if stage in ("preprocess", "parent") or "@scout" in stage]
    for stage in stages:
        dvc_repo.write_empty_outputs(stage)
    with dvc_repo.open_repository() as repo:
        outputs = [output for stage in stages for output in repo.stage.get_target(stage).outs]
        assert len(outputs) > len(stages) and all(output.exists for output in outputs)
    assert (layout.PACKS / "scout.json").read_text() == (layout.PARENT / "scout.json").read_text() == "{}\n"
