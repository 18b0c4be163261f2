"""The workspace's copy of a source: which files it has, and how it follows changes at the origin."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fire_core.data.source import SourceSettings
from fire_core.errors import LookoutError
from fire_core.vision.images import write_image
from pipelines.config import mirror
from pipelines.config.mirror import FileStat
from pipelines.config.params import load_params
from pipelines.config.transaction import ConfigChanges, configure_workspace
from pipelines.workspace import disk, layout
from tests.pipelines.cli_runner import CHECKOUT, read_files
from tests.watching.landscapes import add_sensor_noise, generate_landscape

COPY, JOURNAL = Path("copy"), Path("journal.json")
CORRECTED_LABEL = b"1 0.4 0.4 0.2 0.2\n"


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    (tmp_path / "workspace").mkdir()
    monkeypatch.chdir(tmp_path / "workspace")


def run_sync(origin, accept_deletions=False, **source_settings):
    return mirror.sync_source(origin, COPY, JOURNAL, SourceSettings(**source_settings), accept_deletions)


def add_sources(*directories, **options):
    with configure_workspace(ConfigChanges(directories, **options)) as params:
        return list(params.sources)


def copy_as_first_release(origin):
    """Copy every file, through links, and write a journal without digests."""
    shutil.copytree(origin, COPY, copy_function=shutil.copyfile)
    JOURNAL.write_text(json.dumps({name: FileStat.from_path(origin / name) for name in read_files(COPY)}))


def write_files(root, contents):
    for name, content in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)


def get_first_label(root):
    return min((root / "labels").iterdir())


@pytest.mark.parametrize("was_copied_by_first_release", [False, True])
def test_only_files_that_are_read_are_copied(source, tmp_path, was_copied_by_first_release):
    expected = read_files(source)
    write_files(source, dict.fromkeys(["ftp-login.conf", "notes.txt", "keys.json", "deploy.yaml", "a.dvc"], b"{}"))
    write_files(tmp_path, {"private/key": b"secret", "private/holiday.jpg": b"secret"})
    (source / "images/linked.jpg").symlink_to(tmp_path / "private/key")
    (source / "more").symlink_to(tmp_path / "private")
    if was_copied_by_first_release:
        copy_as_first_release(source)
    run_sync(source)
    assert read_files(COPY) == expected
    assert not mirror.BACKUPS.exists()


def test_link_loops_and_undecodable_names_are_skipped_and_reported(source, capsys):
    expected = read_files(source)
    (source / "images/self.png").symlink_to("self.png")
    (source / "labels/loop").symlink_to(source)
    (source / "workspace").symlink_to(Path.cwd())
    (source / os.fsdecode(b"images/caf\xe9.png")).write_bytes(b"image")
    os.mkfifo(source / "images/pipe.png")
    run_sync(source, follow_links=True)
    assert read_files(COPY) == expected
    assert "2 path(s) are not copied" in capsys.readouterr().err


@pytest.mark.parametrize("name", [os.fsdecode(b"for\xeat"), "é" * 127])
def test_source_directory_and_files_may_have_any_name(source, name):
    image = min((source / "images").iterdir())
    get_first_label(source).rename(source / "labels" / f"{'x' * 251}.txt")
    image.rename(image.with_stem("x" * 251))
    source = source.rename(source.with_name(name))
    (source_name,) = add_sources(source)
    assert add_sources(source) == [source_name]
    assert read_files(layout.SOURCES / source_name) == read_files(source)


def test_images_linked_into_data_store_stay_in_existing_copy(source, tmp_path):
    expected = read_files(source)
    (source / "images").symlink_to((source / "images").rename(tmp_path / "data-store"))
    copy_as_first_release(source)
    with pytest.raises(LookoutError, match=r"30 files.*--follow-links"):
        run_sync(source)
    assert read_files(COPY) == expected
    run_sync(source, follow_links=True)
    assert read_files(COPY) == expected


@pytest.mark.parametrize(
    ("change_metadata", "was_copied_by_first_release"),
    [
        (lambda file: os.link(file, file.parents[2] / "backup"), False),
        (lambda file: os.link(file, file.parents[2] / "backup"), True),
        (lambda file: file.chmod(0o400), False),
        (lambda file: file.chmod(0o400), True),
        (lambda file: os.utime(file, (1, 1)), False),
        (lambda file: shutil.copyfile(file, file.with_name("new")).replace(file), False),
    ],
)
def test_corrected_label_survives_metadata_change(source, change_metadata, was_copied_by_first_release):
    (copy_as_first_release if was_copied_by_first_release else run_sync)(source)
    get_first_label(COPY).write_bytes(CORRECTED_LABEL)
    change_metadata(get_first_label(source))
    run_sync(source)
    assert get_first_label(COPY).read_bytes() == CORRECTED_LABEL


def test_corrected_label_survives_wrong_format_setting(source):
    run_sync(source)
    get_first_label(COPY).write_bytes(CORRECTED_LABEL)
    expected = read_files(COPY)
    run_sync(source, format="voc")
    run_sync(source)
    assert read_files(COPY) == expected


def test_content_change_with_same_size_and_mtime_is_copied(source):
    run_sync(source)
    label = get_first_label(source)
    before = label.stat()
    label.write_bytes(label.read_bytes().replace(b"0.5", b"0.4"))
    os.utime(label, ns=(before.st_atime_ns, before.st_mtime_ns))
    run_sync(source)
    assert read_files(COPY) == read_files(source)


def test_label_changed_on_both_sides_is_backed_up_and_reported(source, capsys):
    run_sync(source)
    get_first_label(COPY).write_bytes(CORRECTED_LABEL)
    get_first_label(source).write_bytes(b"")
    run_sync(source)
    assert read_files(COPY) == read_files(source)
    assert list(read_files(mirror.BACKUPS).values()) == [CORRECTED_LABEL]
    assert str(mirror.BACKUPS) in capsys.readouterr().err


@pytest.mark.parametrize(
    ("deleted_pattern", "stray_file", "expected_message"),
    [
        ("*/*", "unmounted.log", "113 of 113 files"),
        ("*/*", "stray.jpg", "113 of 113 files"),
        ("north/*", "north/stray.jpg", "all of north/"),
        ("clips/*", "unmounted.log", "all of clips/"),
        ("south/[1-3]?.jpg", "unmounted.log", "30 of 113 files"),
    ],
)
def test_large_deletion_keeps_copy_until_accepted(tmp_path, deleted_pattern, stray_file, expected_message):
    origin = tmp_path / "origin"
    names = [*(f"north/{index}.jpg" for index in range(12)), *(f"south/{index}.jpg" for index in range(100))]
    contents = dict.fromkeys([*names, "clips/day.mp4"], b"content")
    write_files(origin, contents)
    run_sync(origin, negatives=True)
    for file in origin.glob(deleted_pattern):
        file.unlink()
    (origin / stray_file).touch()
    with pytest.raises(mirror.LargeDeletionError, match=f"{expected_message}.*lookout data add .* --accept-deletions"):
        run_sync(origin, negatives=True)
    assert read_files(COPY) == contents

    remaining = {name: content for name, content in read_files(origin).items() if not name.endswith(".log")}
    if remaining:
        run_sync(origin, accept_deletions=True, negatives=True)
        assert read_files(COPY) == remaining
    else:
        with pytest.raises(LookoutError, match="no images"):
            run_sync(origin, accept_deletions=True, negatives=True)
        assert read_files(COPY) == contents


def test_small_deletion_is_applied_and_reported(source, capsys):
    run_sync(source)
    for image in sorted((source / "images").iterdir())[:5]:
        image.unlink()
        (source / "labels" / f"{image.stem}.txt").unlink()
    run_sync(source)
    assert read_files(COPY) == read_files(source)
    assert "Removed 10 file(s)" in capsys.readouterr().err


def test_large_deletions_in_two_sources_are_accepted_one_at_a_time(source, tmp_path):
    other = shutil.copytree(source, tmp_path / "other")
    add_sources(source, other)
    for origin in (source, other):
        for file in [*origin.glob("images/[a-m]*"), *origin.glob("labels/[a-m]*")]:
            file.unlink()
    with pytest.raises(mirror.LargeDeletionError, match="towers"):
        add_sources(other, accept_deletions=True)
    add_sources(source, accept_deletions=True)
    assert read_files(layout.SOURCES / "other") == read_files(layout.SOURCES / source.name) == read_files(source)


INTERRUPTED_SCRIPT = """
import itertools, os, shutil, sys
from pathlib import Path
from pipelines.config.transaction import ConfigChanges, configure_workspace
copyfile, counter = shutil.copyfile, itertools.count()
def copy_and_interrupt(original, copy):
    copyfile(original, copy)
    if next(counter) == 20:
        os.kill(os.getpid(), int(sys.argv[2]))
shutil.copyfile = copy_and_interrupt
import signal; signal.signal(signal.SIGINT, signal.default_int_handler)
with configure_workspace(ConfigChanges([Path(sys.argv[1])])):
    pass
"""


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_interrupted_copy_resumes_and_follows_later_deletions(source, signal_number):
    command = [sys.executable, "-c", INTERRUPTED_SCRIPT, source, str(int(signal_number))]
    result = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(CHECKOUT)}, capture_output=True)
    assert result.returncode == -signal_number, result.stderr
    image = min((source / "images").iterdir())
    assert (layout.SOURCES / source.name / "images" / image.name).exists()
    image.unlink()
    get_first_label(source).unlink()
    assert add_sources(source) == [source.name]
    assert read_files(layout.SOURCES / source.name) == read_files(source)


def test_copy_does_not_start_without_enough_disk_space(source, monkeypatch):
    monkeypatch.setattr(disk, "_get_free_bytes", lambda: 64 * 2**20 + 1000)
    with pytest.raises(disk.DiskFullError, match=r"copying .* needs 65 MB"):
        run_sync(source)
    assert not COPY.exists()


FILE_NAMES = st.sampled_from(["a.jpg", "b/c.jpg", "b/d é.png", "b/e/f.jpg"])


@settings(derandomize=True, max_examples=40, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.dictionaries(FILE_NAMES, st.binary(max_size=2), min_size=1), min_size=1, max_size=4))
def test_copy_follows_any_history_of_its_origin(tmp_path_factory, history):
    directory = tmp_path_factory.mktemp("history")
    origin, copy = directory / "origin", directory / "copy"
    for timestamp, contents in enumerate(history):
        shutil.rmtree(origin, ignore_errors=True)
        write_files(origin, contents)
        for name in contents:
            os.utime(origin / name, (0, timestamp))
        mirror.sync_source(origin, copy, directory / "journal", SourceSettings(negatives=True), accept_deletions=True)
        assert read_files(copy) == contents
    assert not mirror.BACKUPS.exists()


def test_recorded_footage_becomes_a_source_whose_deletions_need_no_confirmation():
    frames = [layout.RECORDED_FOOTAGE / "ridge" / "segment" / f"{1700000000 + 60 * index}.jpg" for index in range(8)]
    for index, frame in enumerate(frames):
        write_image(frame, add_sensor_noise(generate_landscape(0), index))
        if index == 0:  # one frame is not a clip yet, which must not stop a run
            add_sources()
            assert not load_params().sources
    add_sources()
    assert load_params().sources == {"recorded-footage": SourceSettings(footage=True, negatives=True)}
    for frame in frames[:6]:
        frame.unlink()
    add_sources()
    assert sorted(file.name for file in layout.SOURCES.rglob("*.jpg")) == [frame.name for frame in frames[6:]]
