"""Runs that are killed at random times. LOOKOUT_TEST_KILLS sets their number; each takes about a minute."""

import os
import random
import shutil
import signal
import time

import pytest

from tests.pipelines.cli_runner import Workspace
from tests.pipelines.processes import (
    ONE_TINY_MODEL,
    TRAINED,
    UNDERTRAINED,
    BackgroundCommand,
    find_unfinished_runs,
    get_served_version,
    write_patches,
)

pytestmark = pytest.mark.slow

KILL_COUNT = int(os.environ.get("LOOKOUT_TEST_KILLS", "20"))


@pytest.fixture(scope="module")
def undertrained_workspace(tmp_path_factory, installed):
    directory = tmp_path_factory.mktemp("kills")
    workspace = Workspace(directory / "undertrained", installed)
    workspace.root.mkdir()
    workspace.run_lookout("run", write_patches(directory / "towers", 160, 0), *ONE_TINY_MODEL, *UNDERTRAINED)
    return workspace


@pytest.fixture(scope="module")
def reference_run(undertrained_workspace):
    """The DVC cache of an uninterrupted run, and its durations in seconds before and after registration starts."""
    workspace = undertrained_workspace.copy_to(undertrained_workspace.root.with_name("reference"))
    with BackgroundCommand(workspace, "run", *TRAINED) as run:
        start_time = time.monotonic()
        run.wait_for_line("Registering")
        registration_time = time.monotonic()
        run.wait_for_line("Champion:")
    return workspace.root / ".dvc/cache", (registration_time - start_time, time.monotonic() - registration_time)


@pytest.mark.parametrize("seed", range(KILL_COUNT))
def test_next_run_recovers_from_random_kill(undertrained_workspace, reference_run, tmp_path, seed):
    """Every second kill is during the promotion, which is too short to be hit often by chance."""
    reference_cache, durations = reference_run
    in_promotion, rng = seed % 2, random.Random(seed)
    delay = durations[in_promotion]
    while True:
        workspace = undertrained_workspace.copy_to(tmp_path / "killed")
        if in_promotion:  # DVC then restores the stages from its cache, which halves the test's time
            shutil.rmtree(workspace.root / ".dvc/cache")
            shutil.copytree(reference_cache, workspace.root / ".dvc/cache")
        with BackgroundCommand(workspace, "run", *TRAINED) as run:
            if in_promotion:
                run.wait_for_line("Registering")
            time.sleep(delay := rng.uniform(0, delay))
            run.stop(signal.SIGKILL)
        if "Champion:" not in run.output:
            break
        shutil.rmtree(workspace.root)  # the run finished before the kill, so retry with a shorter delay
    assert get_served_version(workspace) in (1, 2)
    outcome = workspace.run_json("run", *TRAINED)
    assert (outcome["champion"], get_served_version(workspace), workspace.list_versions()) == (2, 2, [1, 2])
    assert find_unfinished_runs(workspace) == []
    assert not (in_promotion and outcome["stages"])
    shutil.rmtree(workspace.root)
