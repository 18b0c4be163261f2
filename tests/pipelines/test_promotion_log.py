"""The promotion log against a real MLflow store, with fake models. test_lifecycle.py covers real bentos."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import mlflow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fire_core.data.sample import write_samples
from fire_core.errors import LookoutError
from fire_core.evaluation.comparison import create_check
from fire_core.fingerprint import compute_digest
from fire_core.inference.bundle import DETECTOR, Component
from fire_core.training.recipe import Recipe
from fire_core.vision.detections import Detections
from pipelines.config.params import Params
from pipelines.promotion import cleanup, manual, mirror, promote
from pipelines.promotion.blocks import match_blocks, save_training_labels
from pipelines.promotion.gate import Decision
from pipelines.promotion.log import LOG_FILE, ComponentOrigin, PromotionLog, PromotionRecord
from pipelines.promotion.smoke_test import is_same_report
from pipelines.tracking.logged_models import log_trained_model
from pipelines.tracking.registry import Registry
from pipelines.tracking.trained_model import TrainedModel
from pipelines.workspace import layout
from pipelines.workspace.files import write_text
from pipelines.workspace.processes import find_free_port
from tests.evaluation.fake_model import BOX, create_fake_bundle, create_fake_sample

MODEL_NAME = "fire-lookout"
RECIPE = Recipe(architecture="yolov8", epochs=3)


@pytest.fixture(scope="module")
def empty_database(tmp_path_factory):
    path = tmp_path_factory.mktemp("store") / "mlflow.db"
    mlflow.MlflowClient(*[f"sqlite:///{path}"] * 2).search_registered_models()
    return path


@pytest.fixture
def registry(tmp_path, empty_database, monkeypatch):
    """Return the registry of a workspace in the current directory, where v1 and then v2 passed the gate."""
    (tmp_path / "first" / layout.STATE).mkdir(parents=True)
    shutil.copy(empty_database, tmp_path / "first")
    monkeypatch.chdir(tmp_path / "first")
    monkeypatch.setattr(os, "environ", os.environ.copy())  # MLflow sets variables
    monkeypatch.setenv("BENTOML_HOME", str(tmp_path / "bentoml"))
    # MLflow caches connections by URI, so the embedded store's relative URI would be shared between tests.
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"sqlite:///{layout.MLFLOW_DATABASE.resolve()}")
    mlflow.MlflowClient(uri, uri).create_experiment(MODEL_NAME, layout.MLFLOW_ARTIFACTS.resolve().as_uri())
    for module in (promote, manual):
        monkeypatch.setattr(module, "ensure_bento", lambda bundle: f"{MODEL_NAME}:v{bundle.info.version}")
        monkeypatch.setattr(module, "smoke_test_bento", lambda *_: None)
    registry = Registry()
    for image_count in (10, 20):
        promote_by_gate(registry, add_version(registry, image_count))
    return registry


def write_training_data(image_count, relabelled_count=0):
    """Write the train manifest, and return its data hash and image digests."""
    sample = create_fake_sample(Path("images"), "image", [(BOX, 0)])
    other_labels = Detections.from_arrays([BOX], [1])
    samples = [replace(sample, digest=f"image {index}") for index in range(image_count)]
    samples[:relabelled_count] = [replace(sample, ground_truth=other_labels) for sample in samples[:relabelled_count]]
    write_samples(layout.get_manifest_path("train"), samples)
    data_hash = compute_digest(layout.get_manifest_path("train").read_bytes())
    save_training_labels(data_hash)
    return data_hash, [sample.digest for sample in samples]


def add_version(registry, image_count, relabelled_count=0, recipe=RECIPE):
    """Register a format 1 bundle with new weights, and return its version."""
    data_hash, digests = write_training_data(image_count, relabelled_count)
    model = registry.client.create_logged_model(registry.tracker.experiment_id)
    directory = Path(model.artifact_location.removeprefix("file://"), "artifacts/bundle")
    create_fake_bundle(directory, 0, data_hash=data_hash, trained_on=digests, network={"architecture": "scout"})
    (directory / "model.safetensors").write_text(model.model_id)
    info = json.loads((directory / "bundle.json").read_bytes())
    info.pop("components", None)
    (directory / "bundle.json").write_text(json.dumps(info | {"format_version": 1}))
    tags = {
        "architecture": "scout",
        "identity": model.model_id,
        "training": compute_digest(data_hash, recipe.model_dump_json(exclude_defaults=True), ""),
        "parent_weights": "none",
    }
    run_id = registry.client.create_run(registry.tracker.experiment_id).info.run_id
    return int(registry.client.create_model_version(MODEL_NAME, model.model_uri, run_id, tags).version)


def promote_by_gate(registry, version):
    assert promote.promote_version(registry, version, promote.sync_champion(registry), "gate", "it is better")


def find_block_reason(registry, version, recipe=RECIPE):
    bundle = registry.fetch_bundle(version)
    origin = mirror.get_component_origins(bundle, registry.get_version(version).tags)[DETECTOR]
    return match_blocks(mirror.read_log(registry), registry, bundle.info.components[DETECTOR], origin, recipe)


def get_champions(registry):
    """Return the champion according to the log, the link and the alias."""
    alias = registry.client.get_registered_model(MODEL_NAME).aliases.get("champion")
    link = int(layout.CHAMPION.readlink().name) if layout.CHAMPION.exists() else None
    return PromotionLog.load().champion_version, link, alias and int(alias)


def list_history():
    return [(record.version, record.how) for record in PromotionLog.load().records]


def roll_back_offline(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{find_free_port()}")
        return manual.roll_back("alarms at dusk")


def enter_second_workspace(monkeypatch):
    Path("../second", layout.STATE).mkdir(parents=True)
    monkeypatch.chdir("../second")
    return Registry()


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 5), min_size=1, max_size=12))
def test_rollbacks_visit_each_former_champion_once_in_reverse_order(versions):
    log = PromotionLog()
    for version in versions:
        log.add_promotion(PromotionRecord(how="override", reason="", version=version), 5)
    visited = [log.champion_version]
    while predecessor := log.champion.predecessor:
        visited.append(log.add_promotion(PromotionRecord(how="rollback", reason="", version=predecessor), 5).version)
    assert visited == list(dict.fromkeys(reversed(versions)))


def test_rollback_blocks_only_the_components_that_it_removes():
    log, detector = PromotionLog(), ComponentOrigin(weights="detector")
    for version, how in ((1, "gate"), (2, "gate"), (1, "rollback")):
        components = {"detector": detector, "change": ComponentOrigin(weights=f"change {version}")}
        log.add_promotion(PromotionRecord(how=how, reason="", version=version, components=components), 2)
    assert [block.weights for block in log.blocks] == ["change 2"]


def test_real_model_has_no_demo_predecessor():
    log = PromotionLog()
    log.add_promotion(PromotionRecord(how="gate", reason="", version=1, demo=True), 1)
    assert log.add_promotion(PromotionRecord(how="gate", reason="", version=2), 2).predecessors == []


def test_alias_moved_in_mlflow_is_logged_as_a_rollback(registry):
    before = LOG_FILE.read_bytes()
    registry.client.set_registered_model_alias(MODEL_NAME, "champion", "1")
    for _ in range(2):
        promote.sync_champion(registry)
    assert get_champions(registry) == (1, 1, 1) and LOG_FILE.read_bytes().startswith(before)
    assert list_history() == [(1, "gate"), (2, "gate"), (1, "rollback")]
    assert "was rolled back" in find_block_reason(registry, 2) and "rolled_back" in registry.get_version(2).tags

    registry.client.set_registered_model_alias(MODEL_NAME, "champion", "2")
    assert promote.sync_champion(registry).record.how == "override"
    assert find_block_reason(registry, 2) is None and "rolled_back" not in registry.get_version(2).tags

    registry.client.delete_registered_model_alias(MODEL_NAME, "champion")
    assert promote.sync_champion(registry) is None and get_champions(registry) == (None, None, None)


def test_offline_rollback_is_mirrored_later(registry, monkeypatch):
    assert roll_back_offline(monkeypatch).record.replaced == 2
    assert get_champions(registry) == (1, 1, 2)
    promote.sync_champion(registry)
    assert get_champions(registry) == (1, 1, 1) and list_history()[2:] == [(1, "rollback")]
    assert "was rolled back" in find_block_reason(registry, 2)
    description = registry.client.get_registered_model(MODEL_NAME).description
    assert "| scout v1 | rollback | alarms at dusk |" in description.replace("&emsp;", "")


def test_alias_moved_after_an_offline_rollback_is_not_taken_for_stale(registry, monkeypatch):
    roll_back_offline(monkeypatch)
    registry.client.set_registered_model_alias(MODEL_NAME, "champion", str(add_version(registry, 30)))
    promote.sync_champion(registry)
    assert get_champions(registry) == (3, 3, 3)


@pytest.mark.parametrize("method", ["set_registered_model_alias", "set_model_version_tag", "update_registered_model"])
def test_interrupted_promotion_is_finished_by_the_next_sync(registry, monkeypatch, method):
    version, champion = add_version(registry, 30), promote.sync_champion(registry)

    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(registry.client, method, interrupt)
        promote.promote_version(registry, version, champion, "gate", "it is better")
    promote.sync_champion(registry)
    assert get_champions(registry) == (3, 3, 3) and list_history() == [(1, "gate"), (2, "gate"), (3, "gate")]
    assert json.loads(registry.get_version(3).tags["promotion"])["predecessors"] == [1, 2]


def test_gate_does_not_replace_a_champion_that_changed_meanwhile(registry):
    version, champion = add_version(registry, 30), promote.sync_champion(registry)
    manual.roll_back("drill")
    assert promote.promote_version(registry, version, champion, "gate", "it is better") is None
    assert get_champions(registry) == (1, 1, 1)


def test_rolled_back_recipe_is_blocked_until_a_fifth_of_its_data_changes(registry):
    manual.roll_back("drill")
    reason = find_block_reason(registry, add_version(registry, 21))
    assert "v2 had the same recipe" in reason and "20% of its 20 training images" in reason and "so far 1" in reason
    assert "so far 3" in find_block_reason(registry, add_version(registry, 21, relabelled_count=2))
    for image_count, relabelled_count in ((24, 0), (16, 0), (20, 4)):
        assert find_block_reason(registry, add_version(registry, image_count, relabelled_count)) is None
    other_recipe = RECIPE.model_copy(update={"epochs": 4})
    assert find_block_reason(registry, add_version(registry, 21, recipe=other_recipe), other_recipe) is None


def test_override_by_a_newer_version_does_not_block_the_recipe(registry):
    manual.promote_manually(registry, add_version(registry, 21), "new cameras")
    assert "replaced by hand" in find_block_reason(registry, 2)
    assert find_block_reason(registry, add_version(registry, 22)) is None


def test_workspaces_on_one_registry_share_history_and_blocks(registry, monkeypatch):
    other_registry = enter_second_workspace(monkeypatch)
    promote_by_gate(other_registry, add_version(other_registry, 30))
    manual.roll_back("drill")
    history = list_history()
    monkeypatch.chdir("../first")
    promote.sync_champion(registry)
    assert list_history() == history == [(1, "gate"), (2, "gate"), (3, "gate"), (2, "rollback")]
    assert "same recipe" in find_block_reason(registry, add_version(registry, 31))


def test_damaged_log_is_named_and_can_be_rebuilt_from_mlflow(registry):
    manual.roll_back("drill")
    history = list_history()
    LOG_FILE.write_bytes(LOG_FILE.read_bytes()[:-20])
    with pytest.raises(LookoutError, match=r"promotions\.jsonl: invalid entry"):
        promote.sync_champion(registry)
    LOG_FILE.unlink()
    promote.sync_champion(registry)
    assert list_history() == history and "was rolled back" in find_block_reason(registry, 2)


@pytest.mark.parametrize("veto_location", ["file", "tags"])
def test_version_1_state_is_imported(registry, veto_location):
    promote_by_gate(registry, add_version(registry, 30))
    manual.roll_back("drill")
    (block,) = PromotionLog.load().blocks
    vetoes = {f"veto.{digest}": "rolled back" for digest in (block.weights, block.training, "of-another-registry")}
    LOG_FILE.unlink()
    shutil.rmtree(layout.STATE / "training-labels")
    for entry in registry.list_versions():
        for key in [key for key in entry.tags if key.startswith("promotion.")]:
            registry.client.delete_model_version_tag(MODEL_NAME, entry.version, key)
    if veto_location == "file":
        (layout.STATE / "vetoes.json").write_text(json.dumps(vetoes))
    for key, value in vetoes.items() if veto_location == "tags" else ():
        registry.client.set_registered_model_tag(MODEL_NAME, key, value)

    assert promote.sync_champion(registry).record.predecessors == [1]
    assert list_history() == [(1, "gate"), (3, "gate"), (2, "rollback")]
    assert [block.weights for block in PromotionLog.load().blocks] == [block.weights, "of-another-registry"]
    assert "so far 1" in find_block_reason(registry, add_version(registry, 31))


def test_description_shows_the_whole_reason_as_text_below_the_users_own(registry):
    registry.client.update_model_version(MODEL_NAME, "2", "Checked by Ana.")
    for reason in ("it was worse", f"{'recall falls ' * 60}on <b>towers</b>"):
        mirror.save_decision(registry, 2, Decision(False, reason, [create_check("mAP50", 0.4, "> 0", False)]))
    description = registry.get_version(2).description
    assert description.startswith("Checked by Ana.") and "recall falls " * 60 in description
    assert "<b>" not in description and "worse" not in description


def test_prune_frees_only_old_models_that_were_never_the_champion(registry, monkeypatch):
    monkeypatch.setattr(cleanup, "find_unreferenced_objects", lambda *_: [])
    manual.roll_back("drill")
    for image_count in (30, 40, 50):
        add_version(registry, image_count)
    registry.client.set_registered_model_alias(MODEL_NAME, "staging", "4")
    for dry_run, expected_count in ((True, 1), (False, 1), (False, 0)):
        assert (
            cleanup.prune_workspace(registry, Params(), 0, dry_run=dry_run)["MLflow models"]["count"] == expected_count
        )
    assert len(list(layout.MLFLOW_ARTIFACTS.rglob("model.onnx"))) == 4
    assert [registry.fetch_bundle(version).info.version for version in (1, 2, 4, 5)] == [1, 2, 4, 5]
    with pytest.raises(LookoutError, match="prune"):
        registry.fetch_bundle(3)


@pytest.mark.parametrize(
    ("change", "expected"),
    [({}, True), ({"label": "fire"}, False), ({"score": 0.7}, False), ({"box": [1, 2, 30, 44]}, False)],
)
def test_smoke_test_requires_the_same_boxes(change, expected):
    detection = {"label": "smoke", "score": 0.8, "box": [1, 2, 30, 40]}
    report = {"width": 64, "height": 48, "model": "scout v2", "detections": [detection]}
    assert is_same_report(report | {"detections": [detection | change]}, report) == expected
    assert not is_same_report(report | {"detections": []}, report)
    assert not is_same_report(report | {"model": "scout v1"}, report)


def create_trained_model(registry, component, label, demo=False):
    """Return a model with one component and the weights `label`, and the id of its run."""
    files = layout.ModelFiles(Path("trained", label))
    write_text(files.weights, label)
    bundle = create_fake_bundle(files.bundle, 0, network={"architecture": "scout"}, data_hash=label, demo=demo)
    weights = files.bundle / ("model.safetensors" if component == DETECTOR else "change/change.safetensors")
    write_text(weights, label)
    paths = [weights, files.bundle / "model.onnx"] if component == DETECTOR else [weights]
    bundle.info.components = {component: Component.from_files(files.bundle, paths, bundle.info)}
    bundle.info.detector = bundle.info.detector if component == DETECTOR else None
    bundle.write_info()
    model = TrainedModel(label, RECIPE, files, bundle, {"val": {"images": 1}}, label, {})
    return model, registry.client.create_run(registry.tracker.experiment_id).info.run_id


def test_versions_combine_the_winning_components_with_the_champions_others(registry, monkeypatch):
    def judge_by_label(candidate, *_):
        return Decision("good" in candidate.info.data_hash, f"it is {candidate.info.data_hash}")

    monkeypatch.setattr(promote, "evaluate_candidate", judge_by_label)
    monkeypatch.setattr(promote, "evaluate_change_candidate", judge_by_label)
    write_text(layout.INPUTS_DVC, "outs: [{md5: abc}]")
    for split in ("val", "test"):
        write_text(layout.get_manifest_path(split), "")
        write_text(layout.get_clip_manifest_path(split), "")
    labels = ["poor detector", "good detector", "good change", "poor change"]
    trained = {label: create_trained_model(registry, label.split()[1], label) for label in labels}
    trained["good demo"] = create_trained_model(registry, DETECTOR, "good demo", demo=True)
    run_ids = {label: run_id for label, (_, run_id) in trained.items()}

    def run_pipeline(*labels, **settings):
        result = promote.promote_best_model(
            registry, [trained[name][0] for name in labels], run_ids, Params(**settings)
        )
        components = result.champion.bundle.info.components
        return result, [component.data_hash for component in components.values()]

    old_detector = registry.fetch_bundle(2).info.data_hash
    result, components = run_pipeline("poor detector", "good change")
    assert (result.champion.record.version, components) == (3, [old_detector, "good change"])
    assert "the new detector component is left out, as it is poor detector" in result.decision.reason
    assert not run_pipeline("poor detector", "good change")[0].registered

    result, components = run_pipeline("good detector", "poor change")
    assert (result.champion.record.version, components) == (4, ["good detector", "good change"])
    assert manual.roll_back("drill").record.version == 3
    result, components = run_pipeline("good detector", "good change")
    assert components == [old_detector, "good change"] and "was rolled back" in result.decision.reason

    result, components = run_pipeline("poor detector", "good change", false_alerts_per_day=2)
    assert result.decision.promote and components == [old_detector, "good change"]
    assert "a demo model never replaces" in run_pipeline("good demo", false_alerts_per_day=2)[0].decision.reason

    log_trained_model(registry.client, run_ids["poor change"], trained["poor change"][0])
    version = manual.register_run_version(registry, run_ids["poor change"], Params())
    components = registry.fetch_bundle(version).info.components
    assert [component.data_hash for component in components.values()] == [old_detector, "poor change"]
