"""Sources that are archives: what is unpacked, what is refused, and the workspace's copy."""

import io
import tarfile
import zipfile
from pathlib import Path

import cv2
import pytest

from fire_core.data import archives
from fire_core.data.source import SourceSettings, read_source
from fire_core.errors import LookoutError
from pipelines.config.mirror import LargeDeletionError
from pipelines.config.transaction import ConfigChanges, configure_workspace
from pipelines.workspace import layout
from tests.data.factories import (
    FIRE_LINE,
    SMOKE_LINE,
    generate_photo,
)
from tests.data.formats.builders import (
    BOTH,
    list_boxes_by_file,
)

PHOTO = cv2.imencode(".jpg", generate_photo(0))[1].tobytes()
ENTRIES = {"set/é.jpg": PHOTO, "set/é.txt": SMOKE_LINE.encode(), "set/classes.txt": b"smoke\nfire"}
MACOS_ENTRIES = {"__MACOSX/set/._é.jpg": b"\0", "set/._é.txt": b"\0", "set/.DS_Store": b"\0"}


def write_archive(path, entries):
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in entries.items():
                archive.writestr(name, content)
        return path
    with tarfile.open(path, "w:gz") as archive:
        for name, content in entries.items():
            entry = tarfile.TarInfo(name)
            if isinstance(content, bytes):
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))
            else:
                entry.type, entry.linkname = content
                archive.addfile(entry)
    return path


def read_archive(path, entries):
    return read_source("s", write_archive(path, entries), SourceSettings())


def add_source(path, **options):
    with configure_workspace(ConfigChanges([path], **options)) as params:
        return list(params.sources)


def list_tree():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*") if path.suffix != ".lock"}


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    (tmp_path / "workspace").mkdir()
    monkeypatch.chdir(tmp_path / "workspace")


@pytest.mark.parametrize("name", ["a.ZIP", "a.tar.gz"])
@pytest.mark.parametrize("separator", ["/", "\\"])
def test_archive_is_read_without_macos_files(tmp_path, name, separator):
    entries = {path.replace("/", separator): content for path, content in (ENTRIES | MACOS_ENTRIES).items()}
    contents = read_archive(tmp_path / name, entries)
    assert list_boxes_by_file(contents) == {"set/é.jpg": BOTH[:1]} and contents.problems == []


@pytest.mark.parametrize("name", ["a.zip", "a.tgz"])
def test_entry_outside_the_archive_is_refused(tmp_path, name):
    for entry in "../outside.txt", "set/../../outside.txt", "..\\outside.txt", str(tmp_path / "outside.txt"):
        with pytest.raises(LookoutError, match="leaves the archive"):
            read_archive(tmp_path / name, ENTRIES | {entry: b""})
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_symbolic_links_are_not_created_and_hard_links_are_copied(tmp_path):
    links = {"link": (tarfile.SYMTYPE, str(tmp_path)), "link/outside.txt": b""}
    links |= {"set/b.jpg": (tarfile.LNKTYPE, "set/é.jpg"), "set/b.txt": b""}
    assert len(read_archive(tmp_path / "a.tgz", ENTRIES | links).samples) == 2
    assert not (tmp_path / "outside.txt").exists()


@pytest.mark.parametrize("name", ["a.zip", "a.tgz"])
def test_limits_and_damage_are_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(archives, "_MIN_SIZE_LIMIT", 2**20)
    with pytest.raises(LookoutError, match="unpacks to more than the limit"):
        read_archive(tmp_path / name, ENTRIES | {"zeros.txt": bytes(2**22)})
    path = write_archive(tmp_path / name, ENTRIES)
    path.write_bytes(path.read_bytes()[:-6])
    with pytest.raises(LookoutError, match="damaged or cut short"):
        read_source("s", path, SourceSettings())
    monkeypatch.setattr(archives, "MAX_ENTRY_COUNT", 2)
    with pytest.raises(LookoutError, match="limit of 2 entries"):
        read_archive(tmp_path / name, ENTRIES)


def test_copy_follows_its_archive(tmp_path, workspace, monkeypatch):
    path = write_archive(tmp_path / "my set.v1.tar.gz", ENTRIES | {"login.conf": b"password"})
    assert add_source(path) == ["my set.v1"]
    copy = layout.SOURCES / "my set.v1"
    assert {str(file.relative_to(copy)) for file in copy.rglob("*.*")} == set(ENTRIES)
    with monkeypatch.context() as patch:
        patch.delattr(archives, "_unpack_archive")  # an unchanged archive is not unpacked
        add_source(path)
    add_source(write_archive(path, ENTRIES | {"set/é.txt": FIRE_LINE.encode()}))
    assert (copy / "set/é.txt").read_text() == FIRE_LINE
    with pytest.raises(LargeDeletionError, match=f"lookout data add '{path}' --accept-deletions$"):
        add_source(write_archive(path, {"other.jpg": PHOTO, "other.txt": b""}))


def test_refused_source_leaves_nothing_behind(tmp_path, workspace):
    refused = write_archive(tmp_path / "b.zip", ENTRIES | {"set/classes.txt": b"rook", "set/é.jpg": PHOTO + b"\0"})
    for _ in "without a workspace", "in a workspace":
        expected = list_tree()
        with pytest.raises(LookoutError, match="unknown class 'rook'"):
            add_source(refused)
        assert list_tree() == expected
        add_source(write_archive(tmp_path / "a.zip", ENTRIES))
    assert list(layout.CACHE.glob("facts-*.sqlite"))
