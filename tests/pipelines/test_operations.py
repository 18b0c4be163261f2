"""Recovery, retries and notifications, without training."""

import json
import os
import shutil
import traceback
from dataclasses import replace
from pathlib import Path

import pytest

from fire_core.drift import CameraDrift
from fire_core.errors import BackboneUnavailableError, LookoutError
from fire_core.webhook import WebhookStatusError
from pipelines.config.params import load_params
from pipelines.orchestration import notifications
from pipelines.tracking.client import check_tracking_server
from pipelines.tracking.trained_model import TrainedModel
from pipelines.workspace import drift, dvc_repo, layout
from pipelines.workspace.disk import DiskFullError, remove_temporary_files
from pipelines.workspace.errors import (
    StageError,
    WorkspaceBusyError,
    describe_error,
    is_retryable,
    pop_failure,
    record_failure,
)
from pipelines.workspace.lifecycle import guard_database_creation
from pipelines.workspace.processes import find_free_port
from tests.pipelines.cli_runner import read_files
from tests.pipelines.processes import get_served_version, start_webhook


@pytest.fixture
def state_directory(tmp_path, monkeypatch):
    (tmp_path / "state_directory" / layout.STATE).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "state_directory")


def test_bento_with_wrong_model_is_not_promoted(workspace):
    client = workspace.get_mlflow_client()
    client.delete_registered_model_alias("fire-lookout", "champion")
    (info,) = (workspace.root / ".lookout/bentoml/bentos").rglob("bundle.json")
    info.write_text(json.dumps(json.loads(info.read_bytes()) | {"version": 7}))
    assert "failed its check" in workspace.expect_error("promote", "1")
    assert client.get_registered_model("fire-lookout").aliases == {}


def test_new_registry_receives_existing_champion(workspace, tmp_path):
    weights = (workspace.root / "models/champion/model.safetensors").read_bytes()
    outcome = workspace.run_json("run", "--set", "gate.floor=1", MLFLOW_TRACKING_URI=f"sqlite:///{tmp_path}/other.db")
    assert (outcome["champion"], outcome["stages"]) == (1, [])
    assert (workspace.root / "models/champion/model.safetensors").read_bytes() == weights
    assert get_served_version(workspace) == 1


@pytest.mark.parametrize("length", [0, 10, 60])
def test_truncated_dvc_lock_is_restored(demo, state_directory, length):
    content = Path(shutil.copy(demo.root / "dvc.lock", layout.DVC_LOCK)).read_bytes()
    with pytest.raises(OSError, match="full"), dvc_repo.keep_backup(layout.DVC_LOCK):
        layout.DVC_LOCK.write_bytes(content[:length])
        raise OSError("full")
    dvc_repo.repair_dvc_files()
    assert layout.DVC_LOCK.read_bytes() == content


def test_dvc_path_locks_are_deleted_unless_holder_is_alive(state_directory):
    locks = Path(".dvc/tmp/rwlock")
    locks.parent.mkdir(parents=True)
    locks.write_text(json.dumps({"write": {"store/merged": {"pid": os.getpid(), "cmd": "dvc repro"}}}))
    dvc_repo.repair_dvc_files()
    assert locks.exists()
    os.utime(locks, (0, 0))  # from before a reboot, so the PID is another process's
    dvc_repo.repair_dvc_files()
    assert not locks.exists()


def test_only_half_created_database_is_deleted(state_directory):
    database = Path("tool.db")
    for content, is_kept in (("half", False), ("complete", True)):
        if is_kept:
            database.write_text(content)
        with pytest.raises(KeyboardInterrupt), guard_database_creation(database):
            database.write_text(content)
            raise KeyboardInterrupt
        with guard_database_creation(database):
            assert database.exists() == is_kept


def test_temporary_files_of_dead_processes_are_removed(state_directory):
    live, dead = (layout.SOURCES / f"towers/.partial-{pid}-1" for pid in (os.getpid(), 2**22 + 1))
    live.parent.mkdir(parents=True)
    for file in (live, dead):
        file.write_text("half")
    remove_temporary_files()
    assert list(read_files(layout.STORE)) == [str(live.relative_to(layout.STORE))]


def test_each_notification_is_delivered_once_after_webhook_outage(state_directory, monkeypatch):
    with start_webhook() as (url, _):
        monkeypatch.setenv(notifications.WEBHOOK_VARIABLE, url)
    notifications.notify_promotion(2, "scout v2", "gate", "it is better")
    with start_webhook() as (url, messages):
        monkeypatch.setenv(notifications.WEBHOOK_VARIABLE, url)
        notifications.notify_recovery()
        for free in (3, 1):
            notifications.notify_promotion(2, "scout v2", "gate", "it is better")
            notifications.notify_refusal(3, "scout v3", "it is worse")
            notifications.notify_failure(f"{free} MB free")
        for _ in range(2):
            notifications.notify_recovery()
    assert [message["event"] for message in messages] == ["promoted", "refused", "failed", "recovered"]


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (LookoutError("invalid label"), False),
        (WebhookStatusError(400), False),
        (BackboneUnavailableError("offline"), False),
        (DiskFullError(), True),
        (WorkspaceBusyError("locked"), True),
        (OSError("stale file handle"), True),
    ],
)
def test_retry_depends_on_error_type_inside_and_outside_stage(state_directory, error, expected):
    record_failure(error)
    assert is_retryable(pop_failure("merge")) == is_retryable(error) == expected


def test_drift_is_notified_once_and_on_recovery(state_directory, monkeypatch):
    fogged = CameraDrift("north", 0, True, {"sharpness": "its frames are blurred"}, {}, {})
    with start_webhook() as (url, messages):
        monkeypatch.setenv(notifications.WEBHOOK_VARIABLE, url)
        for camera in (replace(fogged, reasons={}), fogged, fogged, replace(fogged, reasons={})):
            monkeypatch.setattr(drift, "assess_cameras", lambda camera=camera: [camera])
            notifications.notify_drift()
    events = [(message["event"], message["camera"]) for message in messages]
    assert events == [("camera_drift", "north"), ("camera_recovered", "north")]
    assert "blurred" in messages[0]["text"]


def test_killed_stage_is_retried():
    assert is_retryable(StageError("exited with -9", "train@scout"))


def test_error_description_omits_url_credentials():
    assert (
        describe_error(LookoutError("no answer from http://ranger:p@ss@mlflow/x")) == "no answer from http://mlflow/x"
    )


def test_mlflow_password_is_absent_from_traceback(state_directory, monkeypatch):
    monkeypatch.setattr(
        os, "environ", os.environ | {"MLFLOW_TRACKING_URI": f"http://me:se%40cret@127.0.0.1:{find_free_port()}"}
    )
    with pytest.raises(LookoutError, match="no MLflow server answers") as raised:
        check_tracking_server()
    assert "cret" not in "".join(traceback.format_exception(raised.value))
    assert os.environ["MLFLOW_TRACKING_PASSWORD"] == "se@cret"


def test_training_hash_ignores_code_but_not_recipe(demo, monkeypatch):
    monkeypatch.chdir(demo.root)
    result = TrainedModel.from_files(
        "mtl-fsfdet", load_params().models["mtl-fsfdet"], layout.ModelFiles.from_name("mtl-fsfdet")
    )
    info = result.bundle.info.model_copy(update={"code_hash": "newer"})
    upgraded = replace(result, bundle=replace(result.bundle, info=info))
    assert (
        upgraded.hash_identity() != result.hash_identity()
        and upgraded.hash_training_inputs() == result.hash_training_inputs()
    )
    assert (
        replace(result, recipe=result.recipe.model_copy(update={"epochs": 2})).hash_training_inputs()
        != result.hash_training_inputs()
    )
