"""`lookout run` against the real Prefect, DVC, MLflow and BentoML."""

import json
import re
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from fire_core.fingerprint import compute_digest
from tests.pipelines.cli_runner import Workspace, build_set_options, list_trained_models, read_files
from tests.pipelines.processes import get_served_version, read_prefect_runs

GIT_IDENTITY = {"user.name": "test", "user.email": "test@example.invalid"}
GIT = ["git", *(part for item in GIT_IDENTITY.items() for part in ("-c", "=".join(item)))]
TRAIN_STAGE = "train@sps-yolov5"
ONE_MODEL = build_set_options("models.mtl-fsfdet=null")


def test_first_run_promotes_demo_champion_and_builds_bento(demo):
    outcome = demo.first_run
    assert list_trained_models(outcome) == ["mtl-fsfdet", "sps-yolov5"]
    assert (outcome["promoted"], outcome["champion"], outcome["demo"]) == (True, 1, True)
    assert int(demo.get_mlflow_client().get_model_version_by_alias("fire-lookout", "champion").version) == 1
    assert str((demo.root / "models/champion").readlink()) == "1"
    champion = json.loads((demo.root / "models/champion/bundle.json").read_bytes())
    best = max(outcome["models"], key=lambda model: outcome["models"][model]["val"]["map50"])
    assert (champion["network"]["architecture"], champion["version"], champion["demo"]) == (best, 1, True)
    listed = demo.run_command(["sh", "-c", ". .lookout/env && bentoml list --output json"]).stdout
    assert [bento["tag"] for bento in json.loads(listed)] == [outcome["bento"]]


def test_mlflow_has_restorable_run_per_model(demo):
    client, runs = demo.get_mlflow_client(), demo.list_mlflow_runs()
    names = [re.fullmatch(r"(v1: )?(.+) on \d+ images, [-\d :]+", run.info.run_name) for run in runs]
    assert sorted(name[2] for name in names) == ["mtl-fsfdet (demo)", "sps-yolov5 (demo)"]
    assert sum(bool(name[1]) for name in names) == 1
    for run in runs:
        assert run.info.status == "FINISHED"
        assert run.data.params["epochs"] == "1"
        assert run.data.metrics["test_map50"] == demo.first_run["models"][run.data.tags["model"]]["test"]["map50"]
        assert [point.step for point in client.get_metric_history(run.info.run_id, "training/loss")] == [1]
        assert run.data.tags["data_hash"] and run.data.tags["code_hash"]
        directories = ("workspace", "data", "evaluation")
        logged = {file.path for directory in directories for file in client.list_artifacts(run.info.run_id, directory)}
        snapshot_files = {f"workspace/{name}" for name in ("dvc.lock", "params.yaml", "ledger.jsonl")}
        assert snapshot_files | {"data/data-report.html", "evaluation/pr_curve.png"} <= logged


def test_prefect_records_stage_tasks_and_artifacts(demo):
    with closing(sqlite3.connect(demo.root / ".lookout/prefect/prefect.db")) as database:
        tasks = dict(database.execute("SELECT name, state_type FROM task_run"))
        assert database.execute("SELECT state_type FROM flow_run").fetchall() == [("COMPLETED",)]
        artifacts = dict(database.execute("SELECT key, data FROM artifact WHERE flow_run_id IS NOT NULL"))
        query = "SELECT message FROM log JOIN task_run ON task_run.id = task_run_id WHERE task_run.name = ?"
        assert any("epoch 1/1" in message for (message,) in database.execute(query, [TRAIN_STAGE]))
    assert "| mtl-fsfdet (demo) |" in artifacts["model-comparison"] and "test mAP50" in artifacts["model-comparison"]
    assert "Promoted " in artifacts["gate-decision"]
    assert set(demo.first_run["stages"]) <= tasks.keys()
    assert set(tasks.values()) == {"COMPLETED"}


def test_registered_version_loads_in_mlflow_with_same_detections(demo, photo):
    script = (
        "import json, pathlib, sys, mlflow;"
        "model = mlflow.pyfunc.load_model('models:/fire-lookout@champion');"
        "print(json.dumps(model.predict([pathlib.Path(sys.argv[1]).read_bytes()])))"
    )
    (report,) = json.loads(demo.run_command([sys.executable, "-c", script, photo]).stdout)
    assert report["detections"] == demo.run_json("detect", photo)["detections"] != []


def test_idle_run_skips_prefect_and_restores_champion_link(workspace):
    (workspace.root / "models/champion").unlink()  # as after a kill between the alias and the link
    shutil.rmtree(workspace.root / ".lookout/bentoml")
    outcome = workspace.run_json("run", "--preset", "quick")
    assert get_served_version(workspace) == 1
    assert (outcome["stages"], outcome["registered"], outcome["promoted"]) == ([], False, False)
    assert len(read_prefect_runs(workspace)) == 1
    assert (workspace.list_versions(), len(workspace.list_mlflow_runs())) == ([1], 2)
    assert json.loads(workspace.run_dvc("status", "--json")) == {}


def test_model_setting_retrains_only_that_model(workspace, demo):
    before = read_files(demo.root / "mlruns")
    outcome = workspace.run_json("run", *build_set_options("models.sps-yolov5.enhancement=off"))
    per_model = [stage for stage in outcome["stages"] if "@" in stage]
    assert per_model == [f"{stage}@sps-yolov5" for stage in ("train", "export", "predict", "evaluate")]
    assert workspace.read_params()["models"]["sps-yolov5"]["enhancement"] == "off"
    assert len(workspace.list_mlflow_runs()) == 3
    assert read_files(demo.root / "mlruns") == before  # nothing is written to the workspace's previous location


def test_stage_code_edit_reruns_stage_in_lookout_and_dvc(workspace, tmp_path):
    workspace.installed = shutil.copytree(workspace.installed, tmp_path / "edited")

    def edit_code(file):
        with (workspace.installed / file).open("a") as code:
            code.write("\nassert __name__\n")  # executed at import, so it is part of the fingerprint

    edit_code("pipelines/stages/evaluate.py")
    outcome = workspace.run_json("run")
    assert outcome["stages"] == ["plan", "evaluate@mtl-fsfdet", "evaluate@sps-yolov5"]
    assert not outcome["registered"]

    edit_code("fire_core/data/report.py")
    run_lines = [line for line in workspace.run_dvc("repro").splitlines() if line.startswith("Running stage")]
    assert run_lines == ["Running stage 'plan':", "Running stage 'report':"]


@pytest.mark.slow
def test_real_data_replaces_demo_and_clone_reproduces_warm_start(workspace, source, tmp_path):
    original = read_files(source)
    subprocess.run(["git", "init", "-q", workspace.root], check=True)
    workspace.run_dvc("remote", "add", "--default", "storage", tmp_path / "remote")
    outcome = workspace.run_json("run", source, *ONE_MODEL, *build_set_options("warm_start=champion"))
    assert (outcome["demo"], outcome["champion"]) == (False, 2)
    assert "first champion" in outcome["reason"]
    assert workspace.read_params()["parent"]["version"] is None  # never the demo
    assert '"demo/' not in (workspace.root / "store/ledger.jsonl").read_text()
    assert read_files(source) == original
    assert str(tmp_path) not in (workspace.root / "params.yaml").read_text()
    assert set(original.values()) <= set(read_files(tmp_path / "remote").values())
    untracked = workspace.run_command(["git", "ls-files", "--others", "--exclude-standard"]).stdout.split()
    expected_files = ".dvc/config .dvcignore .gitignore dvc.lock dvc.yaml params.yaml store/inputs.dvc"
    assert untracked == expected_files.split()

    # A promotion does not change the parent, and a missing source's copy is kept.
    moved_source = source.rename(tmp_path / "moved_source")
    assert workspace.run_json("run")["stages"] == []
    moved_source.rename(source)

    first = json.loads((workspace.root / "store/splits/train.jsonl").read_text().splitlines()[0])
    (source / "labels" / first["name"].rpartition("/")[2]).with_suffix(".txt").write_text("1 0.4 0.4 0.3 0.3\n")
    run = workspace.run_lookout("run", "--json")
    outcome = json.loads(run.stdout)
    assert {"merge", "split", "train@sps-yolov5", "evaluate@sps-yolov5"} <= set(outcome["stages"])
    assert workspace.read_params()["parent"]["version"] == 2
    assert "Warm start" in run.stderr
    assert outcome["candidate"] == 3 and "too little test data" in outcome["reason"]
    (tmp_path / "clone").mkdir()
    check_clone_reproduces(workspace, Workspace(tmp_path / "clone", workspace.installed))


def check_clone_reproduces(workspace, clone):
    """Assert that DVC, and then lookout, work in a git clone of `workspace`, which has no .lookout or registry."""
    workspace.run_command(["git", "add", "--all"])
    workspace.run_command([*GIT, "commit", "--message", "Warm start"])
    clone.run_command(["git", "clone", workspace.root, "."])
    clone.run_command(["git", "remote", "remove", "origin"])  # `dvc exp` fails if .git/config is not ASCII
    clone.run_dvc("pull")
    run_lines = [line for line in clone.run_dvc("repro").splitlines() if line.startswith("Running stage")]
    assert run_lines == [f"Running stage '{stage}':" for stage in ("init", "plan", "preprocess")]  # not cached

    parent_weights = (workspace.root / "store/parent/model.safetensors").read_bytes()
    shutil.rmtree(clone.root / "store/parent")
    clone.run_dvc("repro", "--force", "--single-item", "parent")
    assert (clone.root / "store/parent/model.safetensors").read_bytes() == parent_weights

    for key, value in GIT_IDENTITY.items():
        clone.run_command(["git", "config", key, value])
    clone.run_dvc("exp", "run", "--temp", "--name", "longer", "--set-param", "models.sps-yolov5.epochs=2", TRAIN_STAGE)
    assert "epochs: 2" in clone.run_command(["git", "show", f"{find_experiment(clone)}:params.yaml"]).stdout

    outcome = clone.run_json("run")
    assert (list_trained_models(outcome), outcome["champion"]) == ([], 1)


def find_experiment(workspace):
    (reference,) = workspace.run_command(
        ["git", "for-each-ref", "--format=%(refname)", "refs/exps/*/*/longer"]
    ).stdout.split()
    return reference


def test_first_champion_below_floor_is_refused_with_reason(workspace):
    workspace.get_mlflow_client().delete_registered_model_alias("fire-lookout", "champion")
    stdout = workspace.run_lookout("run", *build_set_options("gate.floor=1")).stdout
    assert "Did not promote" in stdout and "under the floor of 1" in stdout
    assert not (workspace.root / "models/champion").is_symlink()
    assert "no champion" in workspace.expect_error("serve")


def test_unavailable_backbone_skips_only_its_model(workspace, tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub"), "HF_HUB_CACHE": str(tmp_path / "hub")}
    outcome = workspace.run_json("run", *build_set_options("models.extra.architecture=scout"), **offline)
    assert (list(outcome["skipped"]), list(outcome["models"])) == (["extra"], ["mtl-fsfdet", "sps-yolov5"])
    assert "train@extra" in json.loads(workspace.run_dvc("status", "--json"))  # so the next run tries again


@pytest.mark.slow
def test_backbone_weights_are_recorded_by_content(workspace, tmp_path):
    import timm
    from safetensors.torch import save_file

    def run_and_get_parameters(*assignments):
        outcome = workspace.run_json("run", *build_set_options(*assignments), **offline)
        assert list_trained_models(outcome) == ["mtl-fsfdet"]
        return workspace.list_mlflow_runs()[0].data.params

    backbone = workspace.read_params()["models"]["mtl-fsfdet"]["backbone"]
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    without_teacher = run_and_get_parameters("models.sps-yolov5=null", "distil=2", "backbone_weights=download")
    assert (without_teacher["distil"], without_teacher["backbone_digest"]) == ("0.0", "none")

    repository, commit = tmp_path / f"models--timm--{backbone}", "0" * 40
    for directory in ("refs", f"snapshots/{commit}"):
        (repository / directory).mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    weights = repository / "snapshots" / commit / "model.safetensors"
    save_file(timm.create_model(backbone).state_dict(), weights)
    with_teacher = run_and_get_parameters()
    assert (with_teacher["distil"], with_teacher["backbone_digest"]) == ("2.0", compute_digest(weights.read_bytes()))


def test_failed_training_stops_run_without_promotion(workspace):
    # The error must propagate through a launcher.
    diverging_options = build_set_options("learning_rate=1e30", "optimizer=sgd", "epochs=3", "launcher=python -u")
    assert "loss" in workspace.expect_error("run", *ONE_MODEL, *diverging_options)
    assert workspace.list_versions() == [1]


@pytest.mark.slow
def test_ablation_logs_each_row_once_and_registers_nothing(workspace):
    command = ("ablate", "--paper", "sps-yolov5", "--seeds", "1")
    rows = workspace.run_json(*command)
    assert [row["row"] for row in rows] == ["YOLOv5", "+SAC", "+Soft-NMS", "+PSA"]
    assert rows[0]["parameters"] < rows[1]["parameters"] == rows[2]["parameters"] < rows[3]["parameters"]
    second_run = workspace.run_lookout(*command)
    assert "Training" not in second_run.stderr and "+PSA" in second_run.stdout
    assert len(workspace.list_mlflow_runs("fire-lookout-ablation")) == 1 + len(rows)  # the rows' parent too
    assert workspace.list_versions() == [1]


def test_git_url_installs_same_files_as_wheel(project, install, installed, tmp_path):
    repository = shutil.copytree(project, tmp_path / "repository")
    for step in (["init"], ["add", "."], ["commit", "-m", "Release"]):
        subprocess.run([*GIT, *step], cwd=repository, check=True, capture_output=True)

    def read_package_files(directory):
        files = read_files(directory)
        return {
            name: files[name] for name in files if name.startswith(("fire_core", "pipelines")) and ".pyc" not in name
        }

    assert read_package_files(install(f"git+{repository.as_uri()}")) == read_package_files(installed) != {}
    assert (installed / "bin/lookout").exists()
