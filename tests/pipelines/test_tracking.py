"""Runs, logged models and registration, against MLflow's real SQLite store."""

import time
from pathlib import Path

import mlflow
import pytest

from fire_core.data.split import SPLITS
from fire_core.errors import LookoutError
from fire_core.inference.file_names import CHANGE_WEIGHTS_FILE
from fire_core.training.change_recipe import ChangeRecipe
from fire_core.training.recipe import Recipe
from pipelines.tracking.logged_models import log_bundle
from pipelines.tracking.registry import Registry
from pipelines.tracking.runs import Tracker
from pipelines.tracking.trained_model import TrainedModel
from pipelines.tracking.training_log import TrainingLog, record_training, resolve_parameters
from pipelines.workspace import layout
from pipelines.workspace.files import write_json, write_text
from tests.evaluation.fake_model import BOX, create_fake_bundle, create_fake_sample
from tests.watching.fake_camera import encode_jpeg, write_fake_change_bundle
from tests.watching.landscapes import add_plume, generate_landscape

RECIPE = Recipe(architecture="yolov8", epochs=3)
STAGE = "train@base"


@pytest.fixture(scope="module")
def database_uri(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow') / 'mlflow.db'}"


@pytest.fixture
def tracker(database_uri, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"):
        monkeypatch.setenv(variable, database_uri)
    return Tracker(tmp_path.name)


def list_runs(tracker):
    return tracker.client.search_runs([tracker.experiment_id])


def wait_for_loss(tracker, expected_loss):
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        for run in list_runs(tracker):
            if run.data.metrics.get("training/loss") == expected_loss:
                return run
        time.sleep(0.1)
    raise TimeoutError(f"no run has the loss {expected_loss}")


def test_run_is_open_and_has_curves_during_training(tracker, tmp_path):
    weights = tmp_path / "model.safetensors"
    with tracker.track_stage(STAGE), record_training(STAGE, "base", RECIPE, weights) as on_epoch:
        on_epoch({"epoch": 1, "loss": 3.0})
        live_run = wait_for_loss(tracker, 3.0)
        assert (live_run.info.status, live_run.data.params["epochs"]) == ("RUNNING", "3")
        on_epoch({"epoch": 2, "loss": 2.0, "val_map50": float("nan")})
        weights.write_bytes(b"weights")
    (run,), log = list_runs(tracker), TrainingLog.read(STAGE)
    assert (run.info.status, run.info.start_time, run.info.end_time) == ("FINISHED", log.start_time, log.end_time)
    curve = tracker.client.get_metric_history(run.info.run_id, "training/loss")
    assert [(point.step, point.value) for point in curve] == [(1, 3.0), (2, 2.0)]
    assert "training/val_map50" not in run.data.metrics

    with tracker.track_stage(STAGE):  # as when DVC has the stage cached
        pass
    assert len(list_runs(tracker)) == 1


@pytest.mark.parametrize(
    ("error", "status"), [(LookoutError("loss is NaN"), "FAILED"), (KeyboardInterrupt(), "KILLED")]
)
def test_interrupted_training_keeps_its_run_and_resumes_in_another(tracker, tmp_path, error, status):
    weights = tmp_path / "model.safetensors"
    with pytest.raises(type(error)), tracker.track_stage(STAGE), record_training(STAGE, "base", RECIPE, weights) as log:
        log({"epoch": 1, "loss": 3.0})
        raise error
    with tracker.track_stage(STAGE), record_training(STAGE, "base", RECIPE, weights) as on_epoch:
        on_epoch({"epoch": 2, "loss": 2.0})
        weights.write_bytes(b"weights")
    resumed, interrupted = list_runs(tracker)
    assert (interrupted.info.status, interrupted.data.params["batch"]) == (status, "16")
    assert interrupted.data.tags["mlflow.note.content"] in ("loss is NaN", "KeyboardInterrupt")
    assert (resumed.info.status, resumed.data.tags["resumed_after_epoch"]) == ("FINISHED", "1")


def test_run_of_killed_process_ends_at_its_last_epoch(tracker):
    run_id = tracker.create_run("killed", {}, start_time=1000).info.run_id
    tracker.client.log_metric(run_id, "training/loss", 3.0, timestamp=5000, step=1)
    users_run_id = tracker.client.create_run(tracker.experiment_id).info.run_id
    tracker.mark_killed_runs()
    info = tracker.client.get_run(run_id).info
    assert (info.status, info.end_time) == ("KILLED", 5000)
    assert tracker.client.get_run(users_run_id).info.status == "RUNNING"


def test_registration_keeps_the_runs_end_time(tracker, tmp_path):
    run_id = tracker.create_run("scout", {"model": "scout"}, start_time=1000).info.run_id
    tracker.client.set_terminated(run_id, "FINISHED", 9000)
    registry = Registry()
    bundle = registry.register_bundle(create_fake_bundle(tmp_path / "scout", 0), run_id, {})
    run = tracker.client.get_run(run_id)
    assert (run.info.run_name, run.info.end_time) == (f"v{bundle.info.version}: scout", 9000)
    assert [output.model_id for output in run.outputs.model_outputs] == [
        registry.get_version(bundle.info.version).source.removeprefix("models:/")
    ]


def test_parameters_omit_what_the_model_does_not_use():
    sps, scout = (resolve_parameters(Recipe(architecture=name)) for name in ("sps-yolov5", "scout"))
    assert (sps["sac"], sps["psa"], sps["soft_nms"]) == (True, True, True)
    assert not sps.keys() & {"backbone", "backbone_weights", "hybrid", "lean", "nms_iou", "device", "compile"}
    assert (scout["lean"], scout["soft_nms"], scout["seed"], "backbone" in scout) == (True, False, 0, True)
    assert "backbone" in resolve_parameters(Recipe(architecture="mtl-fsfdet", distil=2))


def test_pyfunc_applies_threshold_and_names_unreadable_image(tracker, tmp_path):
    bundle = create_fake_bundle(tmp_path / "scout", 0)
    create_fake_sample(tmp_path, "plume", [], [(BOX, 0, 0.3)])
    image = next(tmp_path.glob("plume*")).read_bytes()
    model = mlflow.pyfunc.load_model(
        log_bundle(tracker.client, tracker.create_run("scout", {}), "scout", bundle, {}).model_uri
    )
    reports = [model.predict([image], params)[0] for params in (None, {"threshold": 0.2}, {"threshold": 1})]
    assert [len(report["detections"]) for report in reports] == [0, 1, 0]
    with pytest.raises(LookoutError, match=r"^image at index 1: "):
        model.predict([image, b"not an image"])
    with pytest.raises(LookoutError, match="threshold: 30 is not from 0 to 1"):
        model.predict([image], {"threshold": 30})


def test_model_name_separates_registries_and_experiments(tracker, tmp_path, monkeypatch):
    Path("params.yaml").write_text("model_name: north\n")
    north, south = Registry(), Registry("south")
    run_id = north.tracker.create_run("scout", {}).info.run_id
    north.client.create_model_version(north.model_name, str(tmp_path), run_id)
    assert (len(north.list_versions()), len(south.list_versions())) == (1, 0)
    assert [north.client.get_experiment(each.tracker.experiment_id).name for each in (north, south)] == [
        "north",
        "south",
    ]
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "/teams/fire")
    assert north.client.get_experiment(Registry().tracker.experiment_id).name == "/teams/fire"


def test_change_model_gets_a_run_whose_model_reads_frames_and_can_be_registered(tracker):
    files, recipe = layout.ModelFiles(layout.CHANGE), ChangeRecipe(epochs=1)
    assert TrainedModel.from_change_files(recipe) is None
    weights = files.trained / CHANGE_WEIGHTS_FILE
    with tracker.track_stage("train_change"), record_training("train_change", "change", recipe, weights):
        write_text(weights, "weights")
    write_text(files.history, "epoch,loss,batch\n1,0.5,16\n")
    write_fake_change_bundle(files.bundle)
    write_json(files.metrics, {"val": {"change_threshold": 0.5}, "test": {"fires": 2}})
    write_text(layout.INPUTS_DVC, "outs: [{md5: '0'}]")
    for split in SPLITS:
        write_text(layout.get_clip_manifest_path(split), split)
    model = TrainedModel.from_change_files(recipe)
    run_id = tracker.log_model_run(model, {})
    assert tracker.log_model_run(model, {}) == run_id
    (run,) = list_runs(tracker)
    assert (run.data.params["batch"], run.data.metrics["training/loss"], run.data.metrics["test_fires"]) == (
        "16",
        0.5,
        2,
    )

    landscape = generate_landscape(0)
    frames = [encode_jpeg(image) for image in [landscape] * 3 + [add_plume(landscape)] * 2]
    reports = mlflow.pyfunc.load_model(f"runs:/{run_id}/change").predict(frames)
    assert [len(report["detections"]) for report in reports] == [0, 0, 0, 0, 1]  # the second frame confirms

    registry = Registry("change-only")
    assert registry.fetch_run_bundle(run_id).info.components["change"].tags["run_id"] == run_id
    assert [registry.register_run(run_id).info.version for _ in range(2)] == [1, 1]
    with pytest.raises(LookoutError, match="has no model"):
        registry.register_run(tracker.create_run("empty", {}).info.run_id)
    with pytest.raises(LookoutError, match="there is no MLflow run"):
        registry.register_run("0" * 32)
