"""A tower's copy of the champion, from a service or a synced directory."""

import io
import json
import shutil
import zipfile

import pytest

from fire_core.errors import LookoutError
from fire_core.inference.bundle import Bundle
from fire_core.watching.model import ModelReloader
from pipelines.serving import model_sync
from pipelines.serving.model_sync import ModelCopy, fetch_model, follow_model
from tests.watching.fake_camera import serve_http, wait_until, write_fake_bundle

TOKEN = "0123456789abcdef"


@pytest.fixture(autouse=True)
def tower_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOOKOUT_TOKEN", TOKEN)
    monkeypatch.setattr(model_sync, "POLL_SECONDS", 0.02)


def get_version(model):
    return Bundle.find(str(model)).info.version


class FakeService:
    def __init__(self, bundle_directory):
        self.download_count = 0
        self.set_bundle(bundle_directory)

    def set_bundle(self, directory):
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w") as archive:
            for file in directory.iterdir():
                archive.write(file, file.name)
        self.content, self.etag = content.getvalue(), f'"{directory.name}"'

    def __call__(self, request):
        if request.headers["Authorization"] != f"Bearer {TOKEN}":
            return request.send_reply(401, b"")
        if request.headers["If-None-Match"] == self.etag:
            return request.send_reply(304, b"")
        self.download_count += 1
        request.send_reply(200, self.content, ETag=self.etag)


def test_each_bundle_is_downloaded_once_and_the_copy_outlasts_the_service(tmp_path, capsys):
    service = FakeService(write_fake_bundle(tmp_path / "first", 1))
    with serve_http(service) as host:
        assert [get_version(fetch_model(f"http://{host}")) for _ in range(2)] == [1, 1]
        for version in (2, 3):
            service.set_bundle(write_fake_bundle(tmp_path / f"bundle-{version}", version))
            assert get_version(fetch_model(f"http://{host}/")) == version
    assert service.download_count == 3
    assert get_version(fetch_model(f"http://{host}")) == 3
    assert "Keeping the last model" in capsys.readouterr().err
    assert len(list(model_sync.SYNCED_MODELS.glob("*/versions/*"))) == 2


def test_unloadable_download_is_not_repeated_and_keeps_the_previous_copy(tmp_path):
    service = FakeService(write_fake_bundle(tmp_path / "first", 1))
    with serve_http(service) as host:
        copy = ModelCopy(f"http://{host}")
        copy.update_copy()
        (write_fake_bundle(tmp_path / "second", 2) / "model.onnx").write_bytes(b"truncated")
        service.set_bundle(tmp_path / "second")
        copy.update_copy()
        copy.update_copy()
    assert (get_version(copy.link), service.download_count) == (1, 2)


def test_wrong_token_without_a_copy_is_an_error_that_names_the_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("LOOKOUT_TOKEN", TOKEN[::-1])
    service = FakeService(write_fake_bundle(tmp_path / "first", 1))
    with serve_http(service) as host, pytest.raises(LookoutError, match=r"401.*LOOKOUT_TOKEN"):
        fetch_model(f"http://{host}")


def test_partly_synced_directory_is_taken_only_when_complete(tmp_path):
    synced, second = write_fake_bundle(tmp_path / "synced", 1), write_fake_bundle(tmp_path / "second", 2)
    copy = ModelCopy("synced")
    copy.update_copy()
    (synced / "model.onnx").write_bytes((second / "model.onnx").read_bytes()[:100])
    shutil.copy(second / "bundle.json", synced)
    copy.update_copy()
    assert get_version(copy.link) == 1
    with follow_model("synced", is_live=True) as model:
        reloader = ModelReloader(model)
        assert reloader.get_model().info.version == 1
        shutil.copy(second / "model.onnx", synced)
        wait_until(lambda: reloader.get_model().info.version == 2)


def test_file_outside_the_bundle_is_refused(tmp_path):
    info_file = write_fake_bundle(tmp_path / "synced", 1) / "bundle.json"
    fields = json.loads(info_file.read_text())
    fields["components"]["detector"]["files"]["../notes.txt"] = ""
    info_file.write_text(json.dumps(fields))
    with pytest.raises(LookoutError, match="outside the bundle"), follow_model("synced", is_live=True):
        pass


def test_directory_is_used_in_place_if_no_copy_can_be_written(tmp_path, capsys):
    write_fake_bundle(tmp_path / "synced", 1)
    model_sync.SYNCED_MODELS.parent.touch()  # a file, so that no directory can be created in it
    with follow_model("synced", is_live=True) as model:
        reloader = ModelReloader(model)
        assert reloader.get_model().info.version == 1
    assert "cannot be copied" in capsys.readouterr().err
