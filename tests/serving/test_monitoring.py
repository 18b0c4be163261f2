"""The request log, the prediction log, the metrics token and the camera metrics."""

import json
import shutil

import httpx
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from fire_core.errors import LookoutError
from fire_core.inference.bundle import Bundle, BundleInfo, Component, Provenance
from pipelines.serving import monitoring
from pipelines.serving.middleware import read_metrics_token
from tests.serving import fake_model
from tests.serving.conftest import METRICS_TOKEN

IMAGE = fake_model.encode_image(fake_model.draw_scene())


def read_log_records(path, request_id):
    lines = path.read_text().splitlines(keepends=True)
    records = [json.loads(line) for line in lines if line.startswith("{") and line.endswith("\n")]
    return [record for record in records if record["request_id"] == request_id]


def wait_for_log_record(service, path, request_id):
    service.wait_until(lambda: read_log_records(path, request_id))
    (record,) = read_log_records(path, request_id)
    return record


def test_request_and_prediction_are_logged_once_with_the_echoed_id(workspace, service):
    form, headers = {"camera": "tour nord", "preview": True, "masks": True}, {"X-Request-ID": 'a"1'}
    response = service.client.post("/detect", files={"image": IMAGE}, data=form, headers=headers)
    assert response.headers["x-request-id"] == 'a"1'
    record = wait_for_log_record(service, workspace.root / ".lookout/logs/serve.log", 'a"1')
    assert record.items() >= {"status": 200, "camera": "tour nord", "model": "fake v1", "detection_count": 3}.items()
    prediction = wait_for_log_record(service, workspace.root / ".lookout/monitoring/predictions.jsonl", 'a"1')
    assert prediction["boxes"] == [box for _, box in fake_model.SCENE_BOXES] and 30 < prediction["brightness"] < 40
    assert len(json.dumps(prediction)) < 500 and 'a\\"1' not in service.output.read_text()


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [("GET", "/model", 401), ("GET", "/x%0Alookout: error: y", 404), ("GET", "/livez", 200)],
)
def test_any_response_has_a_generated_id_and_a_log_line(token_service, method, path, status):
    headers = {"X-Request-ID": "x" * 129, "Authorization": "Bearer incorrect-token"}
    response = token_service.client.request(method, path, headers=headers)
    record = wait_for_log_record(token_service, token_service.output, response.headers["x-request-id"])
    assert (response.status_code, record["status"], len(record["request_id"])) == (status, status, 32)
    assert "incorrect-token" not in token_service.output.read_text()


def test_metrics_token_allows_metrics_alone(token_service):
    headers = {"Authorization": f"Bearer {METRICS_TOKEN}"}
    with httpx.Client(base_url=token_service.url, headers=headers, trust_env=False, timeout=120) as scraper:
        responses = [scraper.get("/metrics"), scraper.get("/model"), scraper.post("/detect", files={"image": IMAGE})]
    assert [response.status_code for response in responses] == [200, 401, 401]


def test_metrics_token_must_differ_from_inference_token(monkeypatch):
    for variable in ("LOOKOUT_TOKEN", "LOOKOUT_METRICS_TOKEN"):
        monkeypatch.setenv(variable, METRICS_TOKEN)
    with pytest.raises(LookoutError, match="must differ"):
        read_metrics_token()


def test_camera_field_adds_metrics_and_history(workspace, service):
    camera, empty_image = 'east "2" \\', fake_model.encode_image(fake_model.draw_scene().point(lambda _: 30))
    service.detect(IMAGE, camera=camera).raise_for_status()
    assert service.detect(empty_image, camera=camera, threshold=0).json()["detections"]
    families = text_string_to_metric_families(service.client.get("/metrics").text)
    samples = {s.name: s.value for family in families for s in family.samples if s.labels == {"camera": camera}}
    expected = {"frames_total": 2, "detection_frames_total": 1, "sharpness_count": 2, "drift": 0}
    assert {name: samples[f"lookout_camera_{name}"] for name in expected} == expected
    assert samples["lookout_camera_top_score_sum"] == pytest.approx(0.97, abs=0.02)
    assert {row["camera"]: row["status"] for row in workspace.run_json("drift")}[camera] == "no baseline"
    assert [service.detect(IMAGE, camera=name).status_code for name in ("x" * 101, "a\nb")] == [400, 400]


def test_prediction_log_rotates_and_survives_an_unwritable_directory(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(monitoring, "MAX_PREDICTION_LOG_BYTES", 1000)
    (tmp_path / "file").touch()
    for directory in (tmp_path / "logs", tmp_path / "file/logs"):
        monitoring._RotatingMonitor("predictions", directory).export_data({"camera": ["north"] * 200})
    sizes = [file.stat().st_size for file in (tmp_path / "logs").iterdir()]
    assert len(sizes) == 1 + monitoring.PREDICTION_LOG_BACKUP_COUNT and max(sizes) <= 1000
    assert capsys.readouterr().err.count("predictions are not being logged") == 1


def test_labels_and_model_card_have_run_id_and_data_hash(service, bento):
    expected = {"run_id": fake_model.RUN_ID, "data_hash": fake_model.DATA_HASH}
    assert yaml.safe_load((bento / "bento.yaml").read_text())["labels"].items() >= expected.items()
    assert service.client.get("/model").json().items() >= expected.items()


def test_bundle_without_detector_refuses_detect(workspace, service, promote_version):
    directory = workspace.root / "models/8"
    (directory / "change").mkdir(parents=True)
    graph = shutil.copyfile(workspace.root / "models/1/model.onnx", directory / "change/change.onnx")
    provenance = Provenance(data_hash="d", code_hash="c", trained_on=[])
    components = {"change": Component.from_files(directory, [graph], provenance)}
    Bundle(directory, BundleInfo(version=8, components=components, **provenance.model_dump())).write_info()
    promote_version(8)
    for tiled in (False, True):
        response = service.detect(IMAGE, tiled=tiled, camera="north")
        assert response.status_code == 501 and "change v8 has no detector" in response.json()["error"]
    assert service.is_ready() and service.client.get("/metrics").is_success
    assert service.client.get("/model").json()["size"] is None
