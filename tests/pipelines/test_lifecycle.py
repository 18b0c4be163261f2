"""A long-lived workspace: promotions, refusals, kills, a schedule, a full disk and a second machine."""

import json
import shutil
import signal
import socket
import subprocess
from contextlib import suppress

import pytest
import yaml
from dvc.lock import Lock
from filelock import FileLock

from tests.pipelines.cli_runner import Workspace, build_set_options, read_files
from tests.pipelines.processes import (
    ONE_TINY_MODEL,
    TRAINED,
    UNDERTRAINED,
    BackgroundCommand,
    find_unfinished_runs,
    get_served_version,
    read_prefect_runs,
    start_webhook,
    wait_until,
    write_patches,
)


@pytest.fixture(scope="module")
def undertrained_workspace(tmp_path_factory, installed):
    """Return a workspace whose champion, v1, is undertrained. Its user has no shell, and other projects."""
    directory = tmp_path_factory.mktemp("season")
    workspace = Workspace(directory / "undertrained_workspace", installed)
    workspace.root.mkdir()
    for name in ("secrets.py", "pyproject.toml", "uv.lock"):
        (workspace.root / name).write_text("# hunter2\n")
    user_environment = {
        "SHELL": "/usr/sbin/nologin",
        "PREFECT_HOME": str(directory / "their-prefect"),
        "PREFECT_API_DATABASE_CONNECTION_URL": f"sqlite+aiosqlite:///{directory}/their-prefect.db",
        "MLFLOW_REGISTRY_URI": f"sqlite:///{directory}/their-registry.db",
    }
    towers = write_patches(directory / "towers", 160, 0)
    assert workspace.run_json("run", towers, *ONE_TINY_MODEL, *UNDERTRAINED, **user_environment)["champion"] == 1
    return workspace


@pytest.fixture(scope="module")
def trained_workspace(undertrained_workspace):
    """Return a moved copy, after a run that was killed twice and then promoted v2."""
    workspace = undertrained_workspace.copy_to(undertrained_workspace.root.with_name("trained_workspace"))
    workspace.served_after_kills = []
    for marker in ("epoch 2/", "Trying the bento"):
        with BackgroundCommand(workspace, "run", *TRAINED) as run:
            run.wait_for_line(marker)
            run.stop(signal.SIGKILL)
        workspace.served_after_kills.append(get_served_version(workspace))
    workspace.stdout = workspace.run_lookout("run").stdout
    return workspace


@pytest.fixture
def workspace(trained_workspace, tmp_path):
    return trained_workspace.copy_to(tmp_path / "moved")


def get_run_id(workspace, version):
    return workspace.get_mlflow_client().get_model_version("fire-lookout", str(version)).run_id


def get_version_tags(workspace, version):
    return workspace.get_mlflow_client().get_model_version("fire-lookout", str(version)).tags


def test_run_ignores_the_users_other_files_and_stores(undertrained_workspace):
    assert not any(b"hunter2" in content for content in read_files(undertrained_workspace.root / "mlruns").values())
    assert (
        list(undertrained_workspace.root.parent.glob("their-*/*.db"))
        == list(undertrained_workspace.root.parent.glob("their-*.db"))
        == []
    )
    assert (undertrained_workspace.list_versions(), len(read_prefect_runs(undertrained_workspace))) == ([1], 1)


def test_deleted_ledger_is_restored_from_the_cache_or_stops_the_split(workspace, tmp_path):
    ledger = workspace.root / "store/ledger.jsonl"
    entries = ledger.read_bytes()
    ledger.unlink()
    for image in sorted(workspace.root.glob("store/inputs/sources/towers/images/*"))[:20]:
        image.unlink()
    workspace.run_lookout("data", "export", tmp_path / "fewer")
    assert ledger.read_bytes() == entries

    ledger.unlink()
    shutil.rmtree(workspace.root / ".dvc/cache")
    assert "split.resplit=1" in workspace.expect_error("data", "export", tmp_path / "lost")
    settings = workspace.root / "params.yaml"
    settings.write_text(settings.read_text().replace("resplit: 0", "resplit: 1"))
    workspace.run_lookout("data", "export", tmp_path / "afresh")
    assert len(ledger.read_bytes().splitlines()) == 1 + 140


def test_new_git_repository_ignores_data_and_prune_tolerates_a_partial_commit(workspace):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    workspace.run_command([*git, "init"])
    assert ".dvc/cache" not in workspace.run_command([*git, "add", "--all", "--dry-run"]).stdout
    workspace.run_command([*git, "add", "dvc.yaml"])
    workspace.run_command([*git, "commit", "--message", "The graph, without its params"])
    assert workspace.run_json("prune")["DVC cache"]["count"] == 0


def test_running_dvc_command_locks_the_workspace(workspace, tmp_path):
    with Lock(workspace.root / ".dvc/tmp/lock"):
        assert "a dvc command is working here" in workspace.expect_error("data", "export", tmp_path / "out")


def test_better_model_is_promoted_after_killed_runs(trained_workspace):
    assert trained_workspace.served_after_kills == [1, 1]
    assert (get_served_version(trained_workspace), trained_workspace.list_versions()) == (2, [1, 2])
    for expected_text in ("Promoted yolov8 v2", "a gain at 95% confidence", "smoke recall", "lookout rollback"):
        assert expected_text in trained_workspace.stdout
    assert find_unfinished_runs(trained_workspace) == []
    runs = read_prefect_runs(trained_workspace)
    assert [state for _, state in runs] == ["COMPLETED", "CRASHED", "CRASHED", "COMPLETED"]
    assert runs[-1][0].endswith("promoted yolov8 v2")
    assert not any((trained_workspace.root / ".lookout/checkpoints").iterdir())


@pytest.mark.slow
def test_worse_and_equal_models_are_refused_and_manual_changes_persist(workspace):
    worse = workspace.run_json("run", *UNDERTRAINED)
    assert (worse["candidate"], worse["promoted"]) == (1, False) and "no gain" in worse["reason"]
    equal = workspace.run_json("run", *TRAINED, *build_set_options("compile=false"))  # which changes nothing on a CPU
    assert (equal["candidate"], equal["promoted"]) == (3, False) and "no gain" in equal["reason"]

    with FileLock(workspace.root / ".lookout/lock"):  # as during a training
        assert "another lookout command" in workspace.expect_error("run")
        assert workspace.run_json("promote", get_run_id(workspace, 3), "--reason", "drill")["predecessor"] == 2
        assert "drill" in get_version_tags(workspace, 3)["override"]
        assert workspace.run_json("rollback")["champion"] == 2
        (workspace.root / "params.yaml").write_text(json.dumps(workspace.read_params() | {"bento_export": "exported"}))
        assert workspace.run_json("rollback")["champion"] == 1
        assert "no earlier champion" in workspace.expect_error("rollback")
    (exported,) = workspace.root.glob("exported/fire-lookout-v1-*.bento")
    assert exported.read_bytes() == exported.with_name("fire-lookout-latest.bento").read_bytes()
    outcome = workspace.run_json("run")  # the gate alone would take v3 over v1
    assert (outcome["champion"], get_served_version(workspace)) == (1, 1) and "rolled back" in outcome["reason"]
    assert len(list(workspace.root.glob(".lookout/bentoml/bentos/*/v*"))) == 1
    workspace.run_lookout("prune", "--keep", "1")
    assert sorted(path.name for path in (workspace.root / "models").iterdir()) == ["1", "3", "champion"]
    assert workspace.run_json("evaluate", "val", "--model", "v2")["model"] == "yolov8 v2"


@pytest.mark.slow
def test_alias_rollback_survives_new_images_and_a_new_registry(workspace, tmp_path):
    workspace.get_mlflow_client().set_registered_model_alias("fire-lookout", "champion", "1")  # as in MLflow's page
    workspace.run_lookout("data", "add", write_patches(tmp_path / "more", 4, 7))
    outcome = workspace.run_json("run")
    assert (outcome["candidate"], outcome["champion"], get_served_version(workspace)) == (3, 1, 1)
    assert "v2 had the same recipe and was rolled back" in outcome["reason"]

    registry = {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/other.db"}
    outcome = workspace.run_json("run", **registry)
    assert (outcome["champion"], outcome["candidate"]) == (1, 2) and "rolled back" in outcome["reason"]

    registry = {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/third.db"}
    assert workspace.run_json("run", *build_set_options("warm_start=champion"), *UNDERTRAINED, **registry)["champion"]
    assert yaml.safe_load((workspace.root / "params.yaml").read_text())["parent"]["version"] == 1


@pytest.mark.slow
def test_schedule_retries_then_refuses_mislabelled_data_then_skips(workspace, tmp_path):
    workspace.run_lookout("data", "add", write_patches(tmp_path / "swapped", 320, 1, swapped=True))
    settings = workspace.root / "params.yaml"
    settings.write_text(settings.read_text().replace("epochs: 14", "epochs: 5"))
    command = ("schedule", "--cron", "* * * * * */2", "--retry-seconds", "1")
    with (
        start_webhook() as (url, notifications),
        FileLock(workspace.root / ".lookout/lock") as workspace_lock,
        BackgroundCommand(workspace, *command, "--webhook", url, PREFECT_RUNNER_POLL_FREQUENCY="1") as schedule,
    ):
        schedule.wait_for_line("Trying again later")
        workspace_lock.release()
        assert "already" in workspace.expect_error(*command)
        schedule.wait_for_line("nothing changed")
        wait_until(lambda: [state for _, state in read_prefect_runs(workspace)[4:6]] == ["COMPLETED"] * 2, "its record")
        assert schedule.stop(signal.SIGTERM) == 0
    assert "INFO" not in schedule.output and "Traceback" not in schedule.output
    (notification,) = notifications
    assert (notification["event"], notification["version"], get_served_version(workspace)) == ("refused", 3, 2)
    assert "recall on the champion's own test images falls" in notification["reason"]
    run_names = [name.split(" ", 2)[2] for name, _ in read_prefect_runs(workspace)[4:6]]
    assert run_names == ["refused yolov8 v3", "nothing changed"]
    assert not any(b"hook-secret" in content for content in read_files(workspace.root / ".lookout").values())


@pytest.mark.slow
def test_killed_scheduled_run_is_reported_and_the_next_recovers(workspace):
    command = ("schedule", "--cron", "* * * * * */2")
    with (
        start_webhook() as (url, notifications),
        FileLock(workspace.root / ".lookout/lock") as workspace_lock,
        BackgroundCommand(workspace, *command, "--webhook", url, PREFECT_RUNNER_POLL_FREQUENCY="1") as schedule,
    ):
        schedule.wait_for_line("Trying again later")
        (scheduled_run,) = [process for process in schedule.processes() if "tick.lock" in str(process.open_files())]
        scheduled_run.kill()
        workspace_lock.release()
        schedule.wait_for_line("its process was killed")
        schedule.wait_for_line("nothing changed")
        assert schedule.stop(signal.SIGTERM) == 0
    assert [notification["event"] for notification in notifications] == ["failed", "recovered"]


@pytest.mark.slow
def test_prune_keeps_unpushed_objects_and_second_workspace_restores_the_champion(workspace, empty, tmp_path):
    workspace.run_dvc("remote", "add", "--default", "shelf", tmp_path / "remote")
    assert workspace.run_json("run")["stages"] == []  # and pushes, v1's files too
    workspace.get_mlflow_client().delete_model_version("fire-lookout", "1")  # no longer the predecessor; its run stays
    old_weights = (workspace.root / "models/1/model.safetensors").read_bytes()
    (tmp_path / "remote").rename(tmp_path / "away")
    workspace.run_lookout("prune")
    assert old_weights in read_files(workspace.root / ".dvc/cache").values()
    (tmp_path / "away").rename(tmp_path / "remote")
    assert workspace.run_json("prune")["DVC cache"]["bytes"] >= len(old_weights)
    assert old_weights not in read_files(workspace.root / ".dvc/cache").values()
    assert old_weights in read_files(tmp_path / "remote").values()

    (snapshot,) = workspace.root.glob(f"mlruns/*/{get_run_id(workspace, 2)}/artifacts/workspace/params.yaml")
    settings = yaml.safe_load(snapshot.read_text())
    settings["models"]["left-out"] = settings["models"]["tiny"]  # as when its backbone could not be downloaded
    snapshot.write_text(json.dumps(settings))
    registry = {"MLFLOW_TRACKING_URI": f"sqlite:///{workspace.root / 'mlflow.db'}"}
    empty.run_lookout("data", "restore", "--remote", tmp_path / "remote", **registry)
    assert read_files(empty.root / "store/inputs") == read_files(workspace.root / "store/inputs")
    assert get_version_tags(workspace, 2)["dvc_data"] in (empty.root / "store/inputs.dvc").read_text()
    recorded = json.loads((workspace.root / "models/2/bundle.json").read_bytes())["metrics"]
    scores = empty.run_json("evaluate", "test")
    assert (scores["map50_95"], get_served_version(empty)) == (pytest.approx(recorded["test_map50_95"]), 2)


def test_compare_scores_all_versions_on_todays_test_set_and_logs_that_to_mlflow(workspace):
    manifest = workspace.root / "store/splits/test.jsonl"
    manifest.write_text("".join(manifest.read_text().splitlines(keepends=True)[:30]))
    old, champion = workspace.run_json("compare")
    assert (old["test_images"], old["test_set"], old["reference"]) == (30, champion["test_set"], "v2 yolov8")
    assert old["map50_delta"] == pytest.approx(old["map50"] - champion["map50"])
    assert old["map50_delta_low"] <= old["map50_delta"] <= old["map50_delta_high"] < 0
    assert [entry["how"] for entry in champion["history"]] == ["gate"] and old["date"] < champion["date"]
    client = workspace.get_mlflow_client()
    for row in (old, champion):
        assert client.get_run(row["run_id"]).data.metrics["common_map50"] == pytest.approx(row["map50"])
        metrics = [
            metric for metric in client.get_logged_model(row["model_id"]).metrics if metric.key == "common_map50"
        ]
        latest = max(metrics, key=lambda metric: metric.timestamp)
        assert (latest.value, f"{latest.dataset_digest}/30") == (pytest.approx(row["map50"]), row["test_set"])


def test_restore_in_place_needs_no_remote_and_loses_nothing(workspace, tmp_path):
    inputs = read_files(workspace.root / "store/inputs")
    workspace.run_lookout("data", "add", write_patches(tmp_path / "more", 4, 7))
    newer_inputs = read_files(workspace.root / "store/inputs")
    workspace.run_lookout("data", "restore", "1")
    assert read_files(workspace.root / "store/inputs") == inputs and get_served_version(workspace) == 2
    assert "epochs: 1\n" in (workspace.root / "params.yaml").read_text()
    assert workspace.run_json("prune")["DVC cache"]["count"] == 0
    (backup,) = workspace.root.glob(".lookout/before-restore/*")
    shutil.copy(backup / "inputs.dvc", workspace.root / "store")
    workspace.run_dvc("checkout", "--force", "store/inputs.dvc")
    assert read_files(workspace.root / "store/inputs") == newer_inputs


def test_unresponsive_mlflow_server_stops_a_run_but_not_a_rollback(workspace):
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_server:
        address = f"127.0.0.1:{unresponsive_server.getsockname()[1]}"
        server = {"MLFLOW_TRACKING_URI": f"http://ranger:hunter2@{address}"}
        error = workspace.expect_error("run", **server)
        assert get_served_version(workspace) == 2
        assert workspace.run_json("rollback", **server)["champion"] == get_served_version(workspace) == 1
    assert f"no MLflow server answers at {address}" in error and "hunter2" not in error


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=600m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("mounting a tmpfs needs root")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.slow
def test_full_disk_in_training_is_reported_and_loses_nothing(trained_workspace, small_disk):
    workspace = trained_workspace.copy_to(small_disk / "workspace")
    with BackgroundCommand(workspace, "run", *build_set_options("seed=1"), log_directory=small_disk.parent) as run:
        run.wait_for_line("epoch 1/")
        with (small_disk / "filler").open("wb", buffering=0) as filler, suppress(OSError):
            while shutil.disk_usage(small_disk).free > 2**20:  # in steps, as the run is writing too
                filler.write(bytes(2**20))
        assert run.process.wait(300) == 1
    assert "the disk is full" in run.output.splitlines()[-1] and "Traceback" not in run.output
    assert "the disk is full" in workspace.expect_error("run")
    assert (get_served_version(workspace), find_unfinished_runs(workspace)) == (2, [])
    assert any((workspace.root / ".lookout/checkpoints/tiny").glob("*.safetensors"))
