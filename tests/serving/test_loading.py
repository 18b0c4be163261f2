"""Loading a detector by name, and without telemetry."""

import os
import subprocess
import sys

import pytest

from fire_core import Detector
from fire_core.errors import LookoutError
from tests.serving import fake_model


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    fake_model.register_bundle(tmp_path, 1)
    fake_model.register_bundle(tmp_path, 2)
    fake_model.link_champion(tmp_path, 2)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("model", [1, "1", "v1", "V1", "models/1"])
def test_load_accepts_every_form_of_version(workspace, model):
    assert Detector.load(model).name == "fake v1"


def test_load_names_a_missing_version(workspace):
    with pytest.raises(LookoutError, match="no model version 7"):
        Detector.load("v7")


def test_load_prefers_a_bundle_directory_named_like_a_version(workspace):
    (workspace / "v1").symlink_to("models/2")
    assert Detector.load("v1").name == "fake v2"


def test_load_disables_openvino_telemetry(workspace):
    program = """
import sys

def reject_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "urllib.Request"):
        print(event)
        raise OSError(event)

sys.addaudithook(reject_network)
from fire_core import Detector
Detector.load()
from openvino_telemetry import Telemetry
print(Telemetry().consent)
"""
    (home := workspace / "home").mkdir()
    # CI=true would disable telemetry by itself.
    environment = {"HOME": str(home), "PYTHONPATH": os.pathsep.join(sys.path), "OPENVINO_TELEMETRY_OPTOUT": "0"}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True) == "False\n"
    assert list(home.iterdir()) == []
