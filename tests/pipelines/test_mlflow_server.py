"""`mlflow server` on PostgreSQL, as docs/operations.md sets it up."""

import os
import subprocess
import sys
from contextlib import contextmanager

import pytest

from pipelines.workspace.processes import find_free_port
from tests.events.postgresql import PostgresqlServer
from tests.pipelines.cli_runner import build_set_options, list_trained_models
from tests.pipelines.processes import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def database_uri():
    with PostgresqlServer.create() as server:
        yield server.url.replace("postgresql:", "postgresql+psycopg2:")


@contextmanager
def start_mlflow(database_uri, directory, port):
    """Yield the server's process, which leads its own process group."""
    import psutil
    import requests

    def is_healthy():
        assert server.poll() is None, "mlflow server has exited"
        try:
            return requests.get(f"http://127.0.0.1:{port}/health", timeout=5).ok
        except requests.RequestException:
            return False

    options = ["--backend-store-uri", database_uri, "--artifacts-destination", directory / "artifacts"]
    options += ["--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MLFLOW_")}
    environment |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    environment |= {"MLFLOW_MODEL_CATALOG_URI": ""}
    command = [sys.executable, "-m", "mlflow", "server", *options]
    with subprocess.Popen(
        command, cwd=directory, env=environment, stdout=subprocess.DEVNULL, process_group=0
    ) as server:
        try:
            wait_until(is_healthy, "mlflow server")
            yield server
        finally:
            for process in [*psutil.Process(server.pid).children(recursive=True), server]:
                process.kill()


def test_workspace_moves_to_server_and_trains_through_an_outage(workspace, database_uri, tmp_path):
    from mlflow import MlflowClient

    port = find_free_port()
    uri = f"http://127.0.0.1:{port}"
    client = MlflowClient(uri, uri)

    def list_runs():
        return client.search_runs([client.get_experiment_by_name("fire-lookout").experiment_id])

    with start_mlflow(database_uri, tmp_path, port) as server:
        outcome = workspace.run_json("run", MLFLOW_TRACKING_URI=uri)
        assert (outcome["stages"], outcome["champion"]) == ([], 1)
        assert int(client.get_model_version_by_alias("fire-lookout", "champion").version) == 1
        script = "import mlflow; mlflow.pyfunc.load_model('models:/fire-lookout@champion')"
        workspace.run_command([sys.executable, "-c", script], MLFLOW_TRACKING_URI=uri)
        assert "set MLFLOW_TRACKING_URI" in workspace.expect_error("run")

        old_run_ids = {run.info.run_id for run in list_runs()}
        launcher = tmp_path / "kill-server-then-train.sh"
        launcher.write_text(f'kill -9 -{server.pid}\nexec "{sys.executable}" "$@"\n')
        options = build_set_options("models.sps-yolov5.epochs=3", f"launcher=sh {launcher}")
        assert "MLflow" in workspace.run_lookout("run", *options, status=1, MLFLOW_TRACKING_URI=uri).stderr
    assert "no MLflow server answers" in workspace.expect_error("run", MLFLOW_TRACKING_URI=uri)

    with start_mlflow(database_uri, tmp_path, port):
        assert list_trained_models(workspace.run_json("run", MLFLOW_TRACKING_URI=uri)) == []
        (run,) = (run for run in list_runs() if run.info.run_id not in old_run_ids and "epochs" in run.data.params)
        curve = client.get_metric_history(run.info.run_id, "training/loss")
    assert (run.info.status, [point.step for point in curve]) == ("FINISHED", [1, 2, 3])
    assert run.info.start_time < curve[0].timestamp < curve[-1].timestamp <= run.info.end_time
