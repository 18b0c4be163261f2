"""`lookout compare`, on a real MLflow store, while the workspace is locked."""

import json
from contextlib import ExitStack, chdir
from dataclasses import asdict

import mlflow
import pytest

from fire_core.evaluation.comparison import MAP50_CHECK, create_check
from fire_core.vision.images import read_image
from pipelines.promotion.gate import Decision
from pipelines.tracking.registry import CHAMPION_ALIAS
from pipelines.workspace.lifecycle import lock_workspace
from tests.pipelines.cli_runner import Workspace

MODEL_NAME = "fire-lookout"
REFUSAL = Decision(False, "it is no better", [create_check(MAP50_CHECK, 0.4, "> 0", False, 0.45, -0.08)])
# Version 1 is as the first release stored it: only its run names the test split, and its decision has no figures.
VERSIONS = [
    ("old", 100, 0.9, {"bento": "b", "gate": '{"promote": true, "reason": "it cleared the floor"}'}),
    ("new", 200, 0.4, {"test_hash": "new", "gate": json.dumps(asdict(REFUSAL))}),
    ("new", 150, 0.7, {"test_hash": "new"}),
    ("new", 200, 0.6, {"test_hash": "new", "bento": "b"}),
]


@pytest.fixture(scope="module")
def compared_workspace(tmp_path_factory, installed):
    root = tmp_path_factory.mktemp("compared_workspace")
    client = mlflow.MlflowClient(*[f"sqlite:///{root}/mlflow.db"] * 2)
    experiment = client.create_experiment("compared_workspace", (root / "mlruns").as_uri())
    client.create_registered_model(MODEL_NAME)
    for split, images, map50, tags in [*VERSIONS, ("new", 200, 0.5, None), ("old", 100, 0.8, None)]:
        run_tags = {"test_hash": split, "data_hash": split, "model": "scout" if tags else "yolov8"}
        run_id = client.create_run(experiment, tags=run_tags).info.run_id
        for key, value in {"test_map50": map50, "test_images": images, "test_fps": 50}.items():
            client.log_metric(run_id, key, value)
        client.set_terminated(run_id)
        if tags:
            client.create_model_version(MODEL_NAME, str(root / run_id), run_id, {"architecture": "scout", **tags})
    client.set_registered_model_alias(MODEL_NAME, CHAMPION_ALIAS, "4")
    with ExitStack() as stack:
        with chdir(root):
            stack.enter_context(lock_workspace())
        yield Workspace(root, installed)


def test_json_names_each_versions_test_set_and_decision(compared_workspace):
    rows = compared_workspace.run_json("compare")
    assert [(row["version"], row["architecture"], row["champion"], row["map50"]) for row in rows] == [
        (number, "scout", number == 4, map50) for number, (_, _, map50, _) in enumerate(VERSIONS, 1)
    ]
    assert [row["test_set"] for row in rows] == ["old/100", "new/200", "new/150", "new/200"]
    assert (rows[1]["gate"], rows[1]["latency_ms"]) == (asdict(REFUSAL), 20)


def test_models_are_ranked_only_within_a_test_set(compared_workspace):
    stdout = compared_workspace.run_lookout("compare").stdout
    starts = [line.split()[0] for line in stdout.splitlines() if line.startswith(("Test set", "v", "yolov8"))]
    assert starts == ["Test", "v4", "yolov8", "v2", "Test", "v3", "Test", "v1"]
    assert all(text in stdout for text in ("cannot be compared", "-0.050", "former champion", "lost on val"))
    height, width, _ = read_image(compared_workspace.root / ".lookout/compare.png").shape
    assert width > 3 * height  # a panel for each test set


def test_versions_decision_is_shown(compared_workspace):
    stdout = compared_workspace.run_lookout("compare", "1", "v2", "--plot", "two.SVG").stdout
    assert all(text in stdout for text in ("passed v1 because it cleared", "refused v2 because it is no", "FAILS"))
    assert "v4" not in stdout and "<svg" in (compared_workspace.root / "two.SVG").read_text()


def test_empty_directory_is_left_empty(empty):
    assert "nothing has run here" in empty.expect_error("compare")
    assert not list(empty.root.iterdir())
