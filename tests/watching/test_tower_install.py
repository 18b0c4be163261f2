"""deploy/tower/pyproject.toml: its dependencies are a subset of the project's, and suffice for its commands."""

import json
import os
import subprocess
import sys
import tomllib
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement

from tests.watching.fake_camera import write_fake_bundle, write_sequence

CHECKOUT = Path(__file__).parents[2]
_RUN_COMMANDS = """
import json, sys
sys.modules.update(dict.fromkeys(json.loads(sys.argv[1])))  # importing any of these raises ModuleNotFoundError
import pipelines.console.app, pipelines.serving.camera_metrics
from pipelines.cli.main import app
for command in ("detect frames --model model --save drawn", "watch frames --model model", "events --json"):
    assert not app(command.split(), standalone_mode=False)
"""


def read_dependencies(directory):
    return tomllib.loads((directory / "pyproject.toml").read_text())["project"]["dependencies"]


def list_module_names(dependencies):
    """Return the top-level modules of `dependencies` and of everything that they require."""
    distributions, pending = {}, list(map(Requirement, dependencies))
    while pending:
        requirement = pending.pop()
        if requirement.name not in distributions and (not requirement.marker or requirement.marker.evaluate()):
            distributions[requirement.name] = installed = distribution(requirement.name)
            pending += map(Requirement, installed.requires or ())
    return {file.parts[0].partition(".")[0] for installed in distributions.values() for file in installed.files}


def test_tower_commands_run_with_the_tower_dependencies_alone(tmp_path):
    tower_dependencies, all_dependencies = read_dependencies(CHECKOUT / "deploy/tower"), read_dependencies(CHECKOUT)
    assert set(tower_dependencies) <= set(all_dependencies)
    blocked = list_module_names(all_dependencies) - list_module_names(tower_dependencies)
    assert {"torch", "mlflow", "scipy"} <= blocked
    write_fake_bundle(tmp_path / "model")
    write_sequence(tmp_path / "frames", range(4), smoke=range(4))
    result = subprocess.run(
        [sys.executable, "-c", _RUN_COMMANDS, json.dumps(sorted(blocked))],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(CHECKOUT)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert [event["label"] for event in json.loads(result.stdout.splitlines()[-1])] == ["smoke"]
