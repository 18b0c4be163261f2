"""Two shared servers: `lookout serve` without a token, and a standalone bento with one."""

import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest

from pipelines.workspace.processes import find_free_port
from tests.pipelines.cli_runner import CHECKOUT, Workspace
from tests.serving import fake_model

METRICS_TOKEN = "metrics-only-token"
_EXCLUDED_PACKAGES = (
    "torch",
    "safetensors",
    "mlflow",
    "prefect",
    "dvc",
    "av",
    "hotcoco",
    "matplotlib",
    "scipy",
    "onnx",
)


@dataclass
class Service:
    url: str
    client: httpx.Client
    process: subprocess.Popen
    output: Path
    token: str | None

    def detect(self, image, **options):
        return self.client.post("/detect", files={"image": image}, data=options)

    def wait_until(self, condition):
        deadline = time.monotonic() + 180
        while not condition():
            assert self.process.poll() is None and time.monotonic() < deadline, self.output.read_text()
            time.sleep(0.05)

    def is_ready(self):
        try:
            return self.client.get("/readyz").is_success
        except httpx.TransportError:
            return False


@contextmanager
def run_service(command, directory, environment, output, token=None):
    port = find_free_port()
    url, headers = f"http://127.0.0.1:{port}", {"Authorization": f"Bearer {token}"} if token else {}
    with (
        output.open("w") as file,
        subprocess.Popen(
            [*command, "--port", str(port)], cwd=directory, env=environment, stdout=file, stderr=file
        ) as process,
        httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=120) as client,
    ):
        service = Service(url, client, process, output, token)
        try:
            service.wait_until(service.is_ready)
            yield service
        finally:
            process.terminate()
    assert process.returncode == 0, output.read_text()


@pytest.fixture(scope="package")
def workspace(tmp_path_factory):
    """A workspace with two versions, of which the first is champion."""
    root = tmp_path_factory.mktemp("serving") / "tour de forêt"
    (fake_model.register_bundle(root, 1) / "training_signatures.npy").write_bytes(b"thumbnails")
    fake_model.register_bundle(root, 2, thresholds={"smoke": 0.8, "fire": 0.4}, tile_thresholds={}, mask_classes=[])
    fake_model.link_champion(root, 1)
    return Workspace(root, CHECKOUT)


@pytest.fixture(scope="package")
def service(workspace):
    with run_service(
        workspace.build_command("serve"),
        workspace.root,
        workspace.build_environment(),
        workspace.root.with_name("output"),
    ) as service:
        yield service
    assert not any((workspace.root / ".lookout/serving").iterdir())


@pytest.fixture
def promote_version(workspace, service):
    def promote_version(version):
        fake_model.link_champion(workspace.root, version)
        service.wait_until(lambda: service.client.get("/model").json()["version"] == version)

    yield promote_version
    promote_version(1)


@pytest.fixture(scope="package")
def bento(workspace, service, tmp_path_factory):
    """A copy of the bento of version 1, outside its workspace."""
    (bento_directory,) = workspace.root.glob(".lookout/bentoml/bentos/fire-lookout/v1-*")
    return shutil.copytree(bento_directory, tmp_path_factory.mktemp("standalone") / "bento")


@pytest.fixture(scope="package")
def standalone_bento(workspace, bento):
    """The command and the environment that start the bento where nothing of the workspace can be imported."""
    stub_directory = bento.with_name("stubs")
    stub_directory.mkdir()
    for package in (*_EXCLUDED_PACKAGES, "fire_core", "pipelines"):
        (stub_directory / f"{package}.py").write_text("raise ModuleNotFoundError('not installed')")
    environment = workspace.build_environment(PYTHONPATH=str(stub_directory), BENTOML_HOME=str(bento.with_name("home")))
    # With this, BentoML logs what it would have reported, and sends nothing.
    environment["__BENTOML_DEBUG_USAGE"] = "true"
    return [sys.executable, "-m", "bentoml", "serve", str(bento)], environment


@pytest.fixture(scope="package")
def token_service(standalone_bento, bento):
    (command, environment), token, file = standalone_bento, "correct-horse-battery", bento.with_name("token")
    file.write_text(f"{token}\n")
    environment = environment | {"LOOKOUT_TOKEN_FILE": str(file), "LOOKOUT_METRICS_TOKEN": METRICS_TOKEN}
    with run_service(command, bento.parent, environment, bento.with_name("output"), token) as service:
        yield service
