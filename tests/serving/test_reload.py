"""`lookout serve` and the champion link."""

import io
import shutil
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

from fire_core import Detector
from tests.serving import fake_model

IMAGE = fake_model.encode_image(fake_model.draw_scene())


def test_promotion_and_rollback_drop_no_request(service, promote_version):
    responses, stop_event = [], threading.Event()

    def send_requests():
        while not stop_event.wait(0.005):
            report = service.detect(IMAGE).raise_for_status().json()
            responses.append((report["model"], len(report["detections"])))

    with ThreadPoolExecutor() as threads:
        clients = [threads.submit(send_requests) for _ in range(4)]
        try:
            for version in (1, 2, 1):
                promote_version(version)
                service.wait_until(lambda: responses and responses[-1][0] == f"fake v{version}")  # noqa: B023
                assert f"lookout_model_version {version}.0" in service.client.get("/metrics").text
        finally:
            stop_event.set()
        assert [client.exception() for client in clients] == [None] * 4
    assert set(responses) == {("fake v1", 3), ("fake v2", 2)}
    service.wait_until(lambda: service.output.read_text().endswith("Serving fake v2\nServing fake v1\n"))


def test_bundle_download_follows_the_champion(service, token_service, promote_version, tmp_path):
    etags = ['"none"']
    for version in (1, 2):
        promote_version(version)
        response = service.client.get("/model/bundle", headers={"If-None-Match": etags[-1]}).raise_for_status()
        with zipfile.ZipFile(io.BytesIO(response.content)) as archive:
            assert archive.namelist() == ["bundle.json", "model.onnx"]  # version 1 also has training signatures
            archive.extractall(tmp_path / str(version))
        assert Detector.load(tmp_path / str(version)).name == f"fake v{version}"
        etags.append(response.headers["ETag"])
        assert service.client.get("/model/bundle", headers={"If-None-Match": etags[-1]}).status_code == 304
    assert token_service.client.get("/model/bundle").headers["ETag"] == etags[1]
    assert token_service.client.get("/model/bundle", headers={"Authorization": ""}).status_code == 401


def test_unloadable_champion_keeps_previous_model(workspace, service, promote_version):
    def get_load_error():
        return service.client.get("/model").json()["problem"] or ""

    network = fake_model.register_bundle(workspace.root, 3) / "model.onnx"
    model_bytes = network.read_bytes()
    network.write_bytes(model_bytes[:100])
    for version, cause in ((99, "models/99"), (3, "models/3/model.onnx")):
        fake_model.link_champion(workspace.root, version)
        service.wait_until(lambda: cause in get_load_error() and cause in service.output.read_text())  # noqa: B023
        assert service.detect(IMAGE).json()["model"] == "fake v1" and service.is_ready()
    service.wait_until(lambda: "lookout_champion_failing 1.0" in service.client.get("/metrics").text)
    assert str(workspace.root) not in get_load_error()

    network.write_bytes(model_bytes)
    service.wait_until(lambda: service.detect(IMAGE).json()["model"] == "fake v3")
    assert not get_load_error() and "lookout_champion_failing 0.0" in service.client.get("/metrics").text


def test_service_survives_pruning_of_its_bento_and_bundle(workspace, service, promote_version):
    directory = fake_model.register_bundle(workspace.root, 4)
    promote_version(4)
    store = workspace.root / ".lookout/bentoml"
    shutil.move(store, workspace.root / "pruned")
    try:
        shutil.rmtree(directory)
        report = service.detect(
            fake_model.encode_image(fake_model.draw_scene(300, 1000)), masks=True, tiled=True
        ).json()
        assert report["model"] == "fake v4" and report["masks"]["smoke"]
        assert service.client.get("/model/bundle").status_code == 503
        assert service.client.get("/page.js").is_success and service.client.get("/metrics").is_success
    finally:
        shutil.move(workspace.root / "pruned", store)
