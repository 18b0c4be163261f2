"""The work pool and the S3 remote of docs/operations.md, each against a real server on loopback.

The S3 test needs SeaweedFS's `weed` on PATH, for example from `micromamba create -p DIR -c conda-forge seaweedfs`.
"""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import httpx
import pytest

from pipelines.workspace.processes import find_free_port
from tests.pipelines.cli_runner import CHECKOUT, Workspace, read_files
from tests.pipelines.processes import get_served_version, start_webhook, wait_until

pytestmark = pytest.mark.slow

PREFECT = [sys.executable, "-P", "-m", "prefect"]
S3_CREDENTIALS = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_EC2_METADATA_DISABLED": "true"}


@contextmanager
def start_process(command, directory, environment):
    """Run `command` in its own process group, with its output in `directory`, and kill the group afterwards."""
    directory.mkdir()
    with (directory / "output.log").open("wb") as log:
        process = subprocess.Popen(command, cwd=directory, env=environment, stdout=log, stderr=log, process_group=0)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def wait_for_success(process, method, url):
    def is_successful():
        assert process.poll() is None, f"{process.args} exited"
        with suppress(httpx.TransportError):
            return httpx.request(method, url, trust_env=False).is_success
        return False

    wait_until(is_successful, url)


def test_work_pool_worker_runs_stage_and_notifies(workspace, tmp_path):
    shutil.rmtree(workspace.root / "store/packs")  # DVC does not cache it, so its stage must run
    (workspace.root / ".lookout/notices.json").write_text("{}")  # so that the existing champion is notified
    port = find_free_port()
    api_url = f"http://127.0.0.1:{port}/api"
    prefect = {"PREFECT_API_URL": api_url, "PREFECT_HOME": str(tmp_path / "prefect-home")}
    prefect |= {"PREFECT_SERVER_ANALYTICS_ENABLED": "false", "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false"}

    def read_api(collection, **filters):
        return httpx.post(f"{api_url}/{collection}/filter", json=filters, trust_env=False, timeout=60).json()

    def read_finished_runs():
        return read_api("flow_runs", flow_runs={"state": {"type": {"any_": ["COMPLETED", "FAILED", "CRASHED"]}}})

    server_command = [*PREFECT, "server", "start", "--analytics-off", "--no-ui", "--host=127.0.0.1", f"--port={port}"]
    with (
        start_process(server_command, tmp_path / "server", workspace.build_environment(**prefect)) as server,
        start_webhook() as (webhook_url, messages),
    ):
        wait_for_success(server, "GET", f"{api_url}/health")
        schedule = ("schedule", "--cron", "0 2 1 1 *", "--pool", "towers")
        assert "work-pool create towers" in workspace.expect_error(*schedule, **prefect)
        workspace.run_command([*PREFECT, "work-pool", "create", "towers", "--type", "process"], **prefect)
        workspace.run_lookout(*schedule, **prefect)
        (deployment,) = read_api("deployments")
        assert [schedule["schedule"]["cron"] for schedule in deployment["schedules"]] == ["0 2 1 1 *"]
        workspace.run_command([*PREFECT, "deployment", "run", "--id", deployment["id"]], **prefect)

        worker_environment = workspace.build_environment(LOOKOUT_SCHEDULE_WEBHOOK=webhook_url, **prefect)
        with start_process([*PREFECT, "worker", "start", "--pool", "towers"], tmp_path / "worker", worker_environment):
            (run,) = wait_until(read_finished_runs, "the worker's run")
        assert (run["state_type"], run["name"].split(" ", 2)[2]) == ("COMPLETED", "no new model")
        assert {"model-comparison", "gate-decision"} <= {artifact["key"] for artifact in read_api("artifacts")}
    assert [(message["event"], message["version"]) for message in messages] == [("promoted", 1)]
    assert any((workspace.root / "store/packs").iterdir())


@pytest.fixture
def s3_endpoint(tmp_path):
    """The URL of a SeaweedFS server with an empty bucket, `lookout`."""
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS's `weed` is not on PATH")
    services = ("master", "volume", "filer", "s3")
    ports = {f"{service}.{option}": find_free_port() for service in services for option in ("port", "port.grpc")}
    command = ["weed", "server", "-s3", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.port.iceberg=0"]
    command += ["-master.volumeSizeLimitMB=100", "-volume.max=20", *(f"-{name}={port}" for name, port in ports.items())]
    with start_process(command, tmp_path / "seaweedfs", os.environ | S3_CREDENTIALS) as server:
        # A bucket is a directory of the filer, which needs no signed request.
        wait_for_success(server, "GET", f"http://127.0.0.1:{ports['s3.port']}/status")
        httpx.post(
            f"http://127.0.0.1:{ports['filer.port']}/buckets/lookout/", trust_env=False, timeout=60
        ).raise_for_status()
        yield f"http://127.0.0.1:{ports['s3.port']}"


def test_s3_remote_receives_run_and_restores_second_workspace(s3_endpoint, workspace, tmp_path):
    packages = shutil.copytree(workspace.installed, tmp_path / "with-s3")
    install = [sys.executable, "-m", "uv", "--no-config", "--system-certs", "pip", "install", "--target", packages]
    options = ["--python", sys.executable, "--constraint", CHECKOUT / "constraints.txt"]
    subprocess.run([*install, *options, "dvc-s3"], check=True)
    workspace.installed = packages

    workspace.run_dvc("remote", "add", "--default", "storage", "s3://lookout/towers")
    workspace.run_dvc("remote", "modify", "storage", "endpointurl", s3_endpoint)
    result = workspace.run_lookout("run", **S3_CREDENTIALS)
    assert "Pushed to the DVC remote storage" in result.stderr

    second = Workspace(tmp_path / "second", packages)
    second.root.mkdir()
    servers = {"MLFLOW_TRACKING_URI": f"sqlite:///{workspace.root / 'mlflow.db'}", "AWS_ENDPOINT_URL": s3_endpoint}
    second.run_lookout("data", "restore", "--remote", "s3://lookout/towers", **servers, **S3_CREDENTIALS)
    for directory in ("store/demo", "store/splits"):
        assert read_files(second.root / directory) == read_files(workspace.root / directory) != {}
    assert get_served_version(second) == 1
