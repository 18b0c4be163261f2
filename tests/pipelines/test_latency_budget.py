"""How a run applies gate.max_latency_ms."""

import json
import sys

from tests.pipelines.cli_runner import build_set_options


def run_with_slow_models(workspace, slow_architectures, **environment):
    """Run `lookout run --json` with scripted latency readings, since real ones depend on the machine's load."""
    program = f"""
from pipelines.workspace.processes import apply_environment
apply_environment()
from pipelines.promotion import gate
gate.measure_latency_ms = lambda detector, samples: 500 if detector.info.architecture in {slow_architectures} else 5
from pipelines.cli.main import main
main()
"""
    command = [sys.executable, "-P", "-c", program, "run", "--json", *build_set_options("gate.max_latency_ms=50")]
    return json.loads(workspace.run_command(command, **environment).stdout)


def test_latency_refusal_is_not_cached_and_runner_up_is_tried(workspace):
    workspace.get_mlflow_client().delete_registered_model_alias("fire-lookout", "champion")
    best_architecture = workspace.get_mlflow_client().get_model_version("fire-lookout", "1").tags["architecture"]
    reason = "a frame takes 500.0 ms, over the budget of 50"

    outcome = run_with_slow_models(workspace, {"mtl-fsfdet", "sps-yolov5"})
    assert (outcome["candidate"], outcome["champion"], outcome["reason"]) == (1, None, reason)
    assert [" v2" in name for name in outcome["too_slow"]] == [True]

    outcome = run_with_slow_models(workspace, {best_architecture}, LOOKOUT_DEVICE="cuda")
    assert (outcome["candidate"], outcome["champion"], outcome["promoted"]) == (2, 2, True)
    assert [(" v1" in name, text) for name, text in outcome["too_slow"].items()] == [(True, reason)]
