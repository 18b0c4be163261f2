"""Runs that train a change model, up to the watcher's alert."""

import json

import pytest

from fire_core.data.synthetic import DemoSettings, write_demo_footage
from fire_core.inference.bundle import CHANGE, DETECTOR, Bundle
from tests.pipelines.cli_runner import TINY, build_set_options

SHORT_TRAINING = ["change.epochs=2", "change.steps=60", "change.batch=16"]


@pytest.fixture(scope="module")
def new_footage(tmp_path_factory):
    """A view that no workspace trains on."""
    directory = tmp_path_factory.mktemp("footage")
    write_demo_footage(directory, DemoSettings(seed=1, views=1))
    return directory


def read_change_alerts(workspace, directory):
    alerts = map(json.loads, workspace.run_lookout("watch", directory, "--json").stdout.splitlines())
    return [alert for alert in alerts if alert["component"] == CHANGE]


def test_the_demo_promotes_both_components_and_alerts_on_an_ignition(empty, new_footage):
    settings = [setting for setting in TINY if not setting.startswith(("change", "demo.views", "models"))]
    settings += ["models.mtl-fsfdet=null", "models.sps-yolov5=null"]
    empty.run_lookout("run", "--preset", "quick", *build_set_options(*settings, *SHORT_TRAINING))
    champion = Bundle.open(empty.root / "models/champion").info
    assert list(champion.components) == [DETECTOR, CHANGE]
    assert champion.alert_thresholds.keys() == {"smoke", "fire", CHANGE}
    assert (empty.root / "store/change/evaluation/plots/curve.png").is_file()
    assert len(read_change_alerts(empty, new_footage / "view0-fire")) == 1
    assert not read_change_alerts(empty, new_footage / "view0-calm")
    (row,) = empty.run_json("compare")
    assert row["footage"]["fires"] == champion.metrics["change/test_fires"] > 0
    assert row["footage"]["detected_within"]["1800"] > 0


@pytest.mark.slow
def test_negative_footage_alone_gives_a_champion_that_alerts(empty, new_footage, tmp_path):
    write_demo_footage(tmp_path / "all", DemoSettings())
    (tmp_path / "negatives").mkdir()
    for directory in (tmp_path / "all").glob("*-calm"):
        directory.rename(tmp_path / "negatives" / directory.name)
    empty.run_lookout("data", "add", tmp_path / "negatives", "--footage", "--negatives")
    empty.run_lookout("run", *build_set_options("gate.floor=0", *SHORT_TRAINING))
    assert list(Bundle.open(empty.root / "models/champion").info.components) == [CHANGE]
    assert read_change_alerts(empty, new_footage / "view0-fire")
    assert "has no detector" in empty.expect_error("detect", next((new_footage / "view0-fire").iterdir()))

    empty.run_dvc("repro")  # which, unlike the flow, starts the detectors' stages
    assert json.loads(empty.run_dvc("status", "--json")) == {}
    empty.run_lookout("run")
    assert empty.list_versions() == [1]
