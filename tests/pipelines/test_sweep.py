"""`lookout sweep`, and what MLflow's own API gives for the runs of a workspace."""

import json
import sys

import pytest

from tests.pipelines.cli_runner import read_files

_LOAD_RUNS = """
import json, pathlib, sys, mlflow
for run in mlflow.search_runs(search_all_experiments=True, filter_string="params.epochs != ''", output_format="list"):
    if run.info.status == "FINISHED":
        model = mlflow.pyfunc.load_model(f"runs:/{run.info.run_id}/{run.data.tags['model']}")
        (report,) = model.predict([pathlib.Path(sys.argv[1]).read_bytes()], {"threshold": 1})
        sources = {item.dataset.name: mlflow.data.get_source(item) for item in run.inputs.dataset_inputs}
        print(json.dumps([report["detections"], pathlib.Path(sources["val"].load()).read_text()]))
"""


@pytest.mark.slow
def test_sweep_ranks_child_runs_and_every_run_loads(workspace, demo, photo):
    command = ("sweep", "--grid", "models.sps-yolov5.learning_rate=1e30,0.01", "--grid", "optimizer=sgd", "epochs=3")
    best, diverged = workspace.run_json(*command)
    assert best["params"] == {"models.sps-yolov5.learning_rate": 0.01, "optimizer": "sgd", "epochs": 3}
    assert diverged["val_map50"] is None and "NaN" in diverged["error"]

    runs = {run.info.run_id: run for run in workspace.list_mlflow_runs("fire-lookout-sweep")}
    best_run = runs.pop(best["run_id"])
    assert runs.pop(best_run.data.tags["mlflow.parentRunId"]).info.status == "FINISHED"
    assert [run.info.status for run in runs.values()] == ["FAILED"]
    assert best_run.data.metrics["val_map50"] == best["val_map50"]
    assert (best_run.data.params["sac"], best_run.data.params["device"]) == ("True", "cpu")

    repeated = workspace.run_lookout(*command[:2], "models.sps-yolov5.learning_rate=0.01", *command[3:])
    assert "Training" not in repeated.stderr and best["run_id"] in repeated.stdout
    assert "--set models.sps-yolov5.learning_rate=0.01 --set models.sps-yolov5.optimizer=sgd" in repeated.stdout
    assert (workspace.root / "params.yaml").read_bytes() == (demo.root / "params.yaml").read_bytes()
    assert (workspace.list_versions(), read_files(workspace.root / "models")) == ([1], read_files(demo.root / "models"))

    manifest = workspace.root / "store/splits/val.jsonl"
    expected_manifest = manifest.read_text()
    manifest.unlink()
    output = workspace.run_command([sys.executable, "-c", _LOAD_RUNS, photo]).stdout
    assert list(map(json.loads, output.splitlines())) == [[[], expected_manifest]] * 3
