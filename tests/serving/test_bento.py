"""The standalone bento, its tag, and the service's metadata routes."""

import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import fsspec
import pytest
from prometheus_client.parser import text_string_to_metric_families

from fire_core.inference.bundle import Bundle
from pipelines.serving.bento import compute_bento_tag, export_bento
from pipelines.serving.schemas import ModelCard
from pipelines.workspace.errors import TransientError
from pipelines.workspace.processes import find_free_port
from tests.serving import fake_model

IMAGE = fake_model.encode_image(fake_model.draw_scene())


def test_standalone_bento_matches_service_and_sends_no_telemetry(token_service, service):
    options = {"masks": True, "tiled": True, "preview": True}
    assert token_service.detect(IMAGE, **options).raise_for_status().json() == service.detect(IMAGE, **options).json()
    assert "Tracking Payload" not in token_service.output.read_text()


def test_bento_has_containerfile_and_minimal_requirements(bento):
    containerfile = (bento / "env/docker/Dockerfile").read_text()
    assert "ENTRYPOINT" in containerfile and "ENV BENTOML_CONTAINERIZED=true" in containerfile
    requirements = (bento / "env/python/requirements.txt").read_text()
    assert all(f"{name}==" in requirements for name in ("bentoml", "openvino", "starlette", "prometheus-client"))
    python_version = f"{sys.version_info.major}.{sys.version_info.minor}"
    assert f"FROM python:{python_version}-slim " in containerfile and f"--python {python_version} " in containerfile
    assert "torch" not in requirements and "mlflow" not in requirements
    assert not list(bento.rglob("training_signatures.npy")) and not list(bento.rglob("model_sync.py"))


def test_smoke_test_and_pyfunc_ignore_serving_variables(workspace, bento):
    program = """
from pathlib import Path
from types import SimpleNamespace
from pipelines.workspace.processes import apply_environment
apply_environment()
from fire_core.inference.bundle import Bundle
from pipelines.promotion.smoke_test import smoke_test_bento
from pipelines.tracking.pyfunc import BundleModel
from pipelines.serving.bento import ensure_bento
bundle = Bundle.open(Path("models/1"))
smoke_test_bento(ensure_bento(bundle), bundle)
model = BundleModel()
model.load_context(SimpleNamespace(artifacts={"bundle": "models/1"}))
print(model.detector.device)
"""
    variables = {"LOOKOUT_DEVICE": "cuda", "LOOKOUT_TOKEN": "correct-horse-battery", "LOOKOUT_FOLLOW": "models/2"}
    assert workspace.run_command([sys.executable, "-c", program], **variables).stdout.splitlines()[-1] == "cpu"


def test_build_keeps_latest_and_export_writes_an_importable_bento(workspace, bento, tmp_path):
    fake_model.register_bundle(tmp_path, 5)
    copy = type(workspace)(tmp_path, workspace.installed)
    shutil.copytree(workspace.root / ".lookout/bentoml/bentos", tmp_path / ".lookout/bentoml/bentos")
    program = """
from pathlib import Path
from pipelines.workspace.processes import apply_environment
apply_environment()
import bentoml
from fire_core.inference.bundle import Bundle
from pipelines.serving.bento import ensure_bento, export_bento, set_latest_bento
first_tag = str(bentoml.get("fire-lookout:latest").tag)
second_tag = ensure_bento(Bundle.open(Path("models/5")))
assert str(bentoml.get("fire-lookout:latest").tag) == first_tag != second_tag
set_latest_bento(second_tag)
assert str(bentoml.get("fire-lookout:latest").tag) == second_tag
export_bento(first_tag, "exports/new")
assert {file.stem for file in Path("exports/new").iterdir()} == {first_tag.replace(":", "-"), "fire-lookout-latest"}
bentoml.delete(first_tag)
assert str(bentoml.import_bento("exports/new/fire-lookout-latest.bento").tag) == first_tag
"""
    copy.run_command([sys.executable, "-c", program])


def test_export_to_url_and_to_unwritable_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "pipelines.serving.bento._run_bentoml", lambda arguments, *_: Path(arguments[-1]).write_bytes(b"archive")
    )
    export_bento("fire-lookout:v1-a", "memory://bucket/bentos/")
    assert fsspec.filesystem("memory").cat("/bucket/bentos/fire-lookout-latest.bento") == b"archive"
    (tmp_path / "file").touch()
    with pytest.raises(TransientError, match=r"bento_export.*Not a directory"):
        export_bento("fire-lookout:v1-a", str(tmp_path / "file/bentos"))


def test_bento_with_corrupt_model_exits(standalone_bento, bento, tmp_path):
    damaged = shutil.copytree(bento, tmp_path / "bento")
    next(damaged.rglob("model.onnx")).write_bytes(b"damaged")
    command = [*standalone_bento[0][:-1], damaged, "--port", str(find_free_port())]
    result = subprocess.run(
        command, env=standalone_bento[1] | {"BENTOML_HOME": str(tmp_path)}, capture_output=True, timeout=180
    )
    assert b"error: " in result.stderr and b"model.onnx" in result.stderr


def test_the_tag_covers_every_file_of_the_bundle(tmp_path):
    bundle = Bundle.open(fake_model.register_bundle(tmp_path, 1))
    before = compute_bento_tag(bundle)
    (bundle.directory / "more").mkdir()
    (bundle.directory / "more/weights.bin").write_bytes(b"1")
    assert before.startswith("fire-lookout:v1-") and compute_bento_tag(bundle) != before


@pytest.mark.parametrize("upgraded", ["openvino", "starlette", "bentoml"])
def test_the_tag_covers_the_versions_that_the_bento_pins(tmp_path, monkeypatch, upgraded):
    bundle = Bundle.open(fake_model.register_bundle(tmp_path, 1))
    before = compute_bento_tag(bundle)
    monkeypatch.setattr("pipelines.serving.bento.version", lambda name: "999" if name == upgraded else version(name))
    assert compute_bento_tag(bundle) != before


def test_bentoml_client_detects(workspace, token_service, tmp_path):
    (tmp_path / "a.png").write_bytes(IMAGE)
    program = f"""
import bentoml, pathlib
with bentoml.SyncHTTPClient("{token_service.url}", token="{token_service.token}") as client:
    print(len(client.detect(image=pathlib.Path("{tmp_path}/a.png"), threshold=0.8, masks=False)["detections"]))
"""
    assert (
        workspace.run_command([sys.executable, "-c", program], BENTOML_DO_NOT_TRACK="true", no_proxy="*").stdout
        == "2\n"
    )


def test_index_returns_json_and_model_returns_card(service):
    for accept in ("*/*", "application/json"):
        index = service.client.get("/", headers={"Accept": accept}).json()
        assert (index["model"], index["max_bytes"]) == ("fake v1", 32 * 1024**2)
    card = ModelCard.model_validate(service.client.get("/model").json())
    assert (card.version, card.mask_classes, card.thresholds) == (1, ["smoke"], {"smoke": 0.5, "fire": 0.4})


def test_responses_match_openapi_document(service):
    document = service.client.get("/docs.json").json()
    for path, operations in document["paths"].items():
        ((method, operation),) = operations.items()
        response = service.client.request(method, path, files={"image": IMAGE} if method == "post" else None)
        ((media_type, content),) = operation["responses"][str(response.status_code)]["content"].items()
        assert response.is_success and response.headers["content-type"].startswith(media_type)
        if reference := content["schema"].get("$ref"):
            schema = document["components"]["schemas"][reference.rpartition("/")[2]]
            assert set(schema["required"]) <= response.json().keys() <= schema["properties"].keys()


def test_openapi_document_lists_statuses_and_resolves_references(service):
    response = service.client.get("/docs.json")
    document = response.json()
    assert set(document["paths"]) == {"/detect", "/model", "/model/bundle", "/metrics", "/livez", "/readyz"}
    assert set(document["paths"]["/detect"]["post"]["responses"]) == {
        "200",
        "400",
        "401",
        "403",
        "408",
        "413",
        "415",
        "501",
        "503",
    }
    assert set(re.findall(r"#/components/schemas/(\w+)", response.text)) == set(document["components"]["schemas"])
    assert [service.client.get(path).status_code for path in ("/docs", "/redoc", "/detect")] == [404, 404, 405]
    assert "error" in service.client.get("/detect").json() and service.client.head("/model").is_success


def test_metrics_count_requests_and_boxes_but_not_unknown_paths(service):
    def sum_metric(name, **labels):
        families = text_string_to_metric_families(service.client.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def read_counts():
        requests = [sum_metric("bentoml_service_request_total", http_response_code=code) for code in ("200", "400")]
        return [
            *requests,
            sum_metric("lookout_detections_total", label="smoke"),
            sum_metric("lookout_detect_seconds_count"),
        ]

    before = read_counts()
    assert [service.detect(image).status_code for image in (IMAGE, b"")] == [200, 400]
    assert [after - earlier for after, earlier in zip(read_counts(), before, strict=True)] == [1, 1, 2, 1]
    assert 'service_name="fire-lookout",service_version="v1-' in service.client.get("/metrics").text
    assert service.client.get("/unknown-path").status_code == 404
    assert "unknown-path" not in service.client.get("/metrics").text
