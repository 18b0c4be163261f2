"""params.yaml, `--preset` and `--set`."""

import itertools
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fire_core.data.source import SourceSettings
from fire_core.errors import LookoutError
from fire_core.training.presets import PRESETS
from pipelines.config import transaction
from pipelines.config.grid import expand_grid
from pipelines.config.params import Params, apply_assignments, apply_preset, load_model_name, load_params, save_params
from pipelines.config.transaction import ConfigChanges, configure_workspace
from pipelines.stages.plan import build_plan
from pipelines.workspace import layout
from pipelines.workspace.errors import StageError

QUICK = Params(preset="quick", models=PRESETS["quick"])
REAL = QUICK.model_copy(update={"sources": {"fire.v2": SourceSettings(), "fire": SourceSettings()}})


@pytest.fixture(autouse=True)
def enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_recipe_key_sets_every_model_and_later_assignment_overrides():
    changed = apply_assignments(QUICK, ["epochs=3", "models.scout.epochs=5", "learning_rate=1e-3"])
    assert {name: recipe.epochs for name, recipe in changed.models.items()} == {
        "mtl-fsfdet": 3,
        "sps-yolov5": 3,
        "scout": 5,
    }
    assert {recipe.learning_rate for recipe in changed.models.values()} == {0.001}


def test_assignments_add_and_remove_models():
    changed = apply_assignments(QUICK, ["models.scout=null", "models.base.architecture=yolov8", "models.base.scale=s"])
    assert list(changed.models) == ["mtl-fsfdet", "sps-yolov5", "base"]
    assert (changed.models["base"].architecture, changed.models["base"].scale) == ("yolov8", "s")


@pytest.mark.parametrize("ratios", ["[7, 1, 2]", "7,1,2", "7:1:2"])
def test_list_accepts_brackets_commas_and_colons(ratios):
    assert apply_assignments(QUICK, [f"split.ratios={ratios}"]).split.ratios == (7, 1, 2)


def test_key_resolves_source_name_with_dots():
    changed = apply_assignments(REAL, ["sources.fire.v2.class_map.haze=ignore", "sources.fire=null"])
    assert changed.sources == {"fire.v2": SourceSettings(class_map={"haze": "ignore"})}


@pytest.mark.parametrize(
    "assignment",
    [
        "epochs",
        "gate.flor=1",
        "gate.floor.x=1",
        "models=3",
        "models.scuot.epochs=3",
        "models.scuot=null",
        "models.new.architecture=resnet",
        "models.a;b.architecture=scout",
        "sources.none.negatives=true",
        "learning_rate=.nan",
        "preset=paper",
        "model_name=a'b",
        "bento_export=s3://key:secret@bucket",
    ],
)
def test_invalid_assignment_raises_one_line_error(assignment):
    with pytest.raises(LookoutError, match=r"^--set[^\n]*$"):
        apply_assignments(QUICK, [assignment])


def test_only_another_preset_replaces_the_models():
    tuned = apply_assignments(QUICK, ["epochs=3"])
    assert apply_preset(tuned, None) == apply_preset(tuned, "quick") == tuned
    assert apply_preset(tuned, "paper").models["mtl-fsfdet"].epochs == PRESETS["paper"]["mtl-fsfdet"].epochs


@settings(derandomize=True, max_examples=40, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(["off", "2024", "a: b #c", "${x}"]) | st.text("aé1 .-:#'\"$[{", min_size=1).map("x".__add__))
def test_source_name_round_trips_in_both_yaml_versions(name):
    params = QUICK.model_copy(update={"sources": {name: SourceSettings(classes=[name])}})
    save_params(params)
    assert load_params() == Params(**yaml.safe_load(Path("params.yaml").read_bytes())) == params


def test_saving_keeps_comments():
    Path("params.yaml").write_text("# mine\ngate:\n  floor: 0.3  # agreed\n")
    save_params(apply_assignments(apply_preset(load_params(), "quick"), ["gate.floor=0.4"]))
    assert "# mine\ngate:\n  floor: 0.4  # agreed\n" in Path("params.yaml").read_text()


def edit_gate_floor():
    text = layout.PARAMS.read_text()
    layout.PARAMS.write_text(text.replace(f"floor: {QUICK.gate.floor}", "floor: 0.77  # edited"))


def test_saving_one_change_keeps_edits_made_since_loading():
    save_params(REAL)
    edited = apply_assignments(REAL, ["gate.floor=0.77", "models.scout=null", "models.sps-yolov5.epochs=9"])
    save_params(edited)
    save_params(apply_assignments(REAL, ["parent.version=3", "epochs=2", "sources.fire=null"]), base=REAL)
    expected = apply_assignments(edited, ["parent.version=3", "models.mtl-fsfdet.epochs=2", "sources.fire=null"])
    assert load_params() == expected


def test_invalid_edit_is_not_overwritten():
    layout.PARAMS.write_text("gate: [half typed")
    with pytest.raises(LookoutError, match="not valid YAML"):
        save_params(REAL, base=QUICK)
    assert layout.PARAMS.read_text() == "gate: [half typed"


@pytest.mark.parametrize("edit_during_copy", [True, False])
def test_undo_of_failed_run_keeps_concurrent_edit(monkeypatch, edit_during_copy):
    save_params(QUICK)
    if edit_during_copy:
        monkeypatch.setattr(transaction, "refresh_copies", lambda *_: edit_gate_floor())
    changes = ConfigChanges(assignments=["epochs=3"], needs_models=True)
    with pytest.raises(LookoutError, match="undone"), configure_workspace(changes):
        assert load_params().models["scout"].epochs == 3
        edit_gate_floor()
        raise StageError("bad setting", "train@scout", LookoutError)
    assert load_params() == apply_assignments(QUICK, ["gate.floor=0.77"])
    assert "# edited" in layout.PARAMS.read_text()


def test_demo_size_applies_only_without_sources():
    def get_sizes(params):
        return {model: section["recipe"]["size"] for model, section in build_plan(params)["train"].items()}

    assert set(get_sizes(QUICK).values()) == {QUICK.demo.size}
    assert get_sizes(REAL) == {model: recipe.size for model, recipe in PRESETS["quick"].items()}


def test_change_model_trains_briefly_only_without_sources():
    assert [build_plan(params)["train_change"]["recipe"]["steps"] for params in (QUICK, REAL)] == [
        60,
        REAL.change.steps,
    ]


def test_grid_gives_each_combination_for_each_model():
    trials = expand_grid(REAL, ["epochs=1,2", "learning_rate=1e-3, 0.001,0.01"])
    combinations = [{"epochs": epochs, "learning_rate": rate} for epochs in (1, 2) for rate in (0.001, 0.01)]
    assert [(trial.model, trial.values) for trial in trials] == list(itertools.product(REAL.models, combinations))
    assert all(trial.recipe == REAL.models[trial.model].model_copy(update=trial.values) for trial in trials)


def test_grid_key_with_model_name_excludes_other_models():
    assert [trial.name for trial in expand_grid(REAL, ["models.sps-yolov5.sac=true,false", "epochs=2"])] == [
        "sps-yolov5: models.sps-yolov5.sac=true, epochs=2",
        "sps-yolov5: models.sps-yolov5.sac=false, epochs=2",
    ]


@pytest.mark.parametrize(
    ("grid", "expected_message"),
    [
        (["epochs"], "expected KEY=A,B"),
        (["epochs=1,"], "expected KEY=A,B"),
        (["epochs=1,0"], "epochs: Input should be greater"),
        (["gate.floor=0,1"], "not a key"),
        (["split.seed=0,1"], "not a key"),
        (["models.scuot.epochs=1"], "no such model"),
        (["epochs=1", "epochs=2"], "given twice"),
        (["epochs=1", "models.scout.epochs=2"], "both with and without"),
        ([f"{key}=1,2,3,4,5,6,7,8,9,10,11" for key in ("epochs", "batch", "seed")], "1,331 combinations"),
    ],
)
def test_invalid_grid_raises_error_that_names_the_cause(grid, expected_message):
    with pytest.raises(LookoutError, match=f"^--grid.*{expected_message}"):
        expand_grid(REAL, grid)


def test_model_name_is_readable_despite_another_invalid_setting():
    layout.PARAMS.write_text("model_name: north\ngate: {flor: 1}\n")
    assert load_model_name() == "north"


def test_change_recipe_follows_preset_unless_edited_or_off():
    standard = apply_preset(QUICK, "standard")
    assert standard.change == QUICK.change
    assert apply_preset(apply_assignments(QUICK, ["change=null"]), "standard").change is None
    assert apply_preset(Params(change={"epochs": 2}), None).change.epochs == 2
