"""Child processes: termination with their parent, and bounded logs."""

import os
import signal
import subprocess
import sys

import pytest

from fire_core.data.synthetic import DemoSettings
from pipelines.config.params import Params, save_params
from pipelines.workspace import layout, parent_death
from pipelines.workspace.processes import MAX_LOG_BYTES, append_log, start_server
from tests.pipelines.cli_runner import CHECKOUT

PARENT_SCRIPT = """
import subprocess, sys, time
from pipelines.workspace.parent_death import bind_to_parent
child = "import time; print('started', flush=True); time.sleep(120)"
subprocess.Popen(bind_to_parent([sys.executable, "-c", child]), start_new_session=True).wait()
"""
SUPERVISOR_SCRIPT = """
import signal
from pipelines.workspace import dvc_repo, lifecycle, processes
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits SIG_IGN
processes.apply_environment()
with lifecycle.lock_workspace():
    dvc_repo.reproduce_splits()
"""


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_child_terminates_when_parent_is_killed():
    environment = os.environ | {"PYTHONPATH": str(CHECKOUT)}
    with subprocess.Popen([sys.executable, "-c", PARENT_SCRIPT], stdout=subprocess.PIPE, env=environment) as parent:
        assert parent.stdout.readline() == b"started\n"
        parent.kill()
        parent.communicate(timeout=60)  # the pipe closes only when the child has exited too
    assert parent.returncode == -signal.SIGKILL


@pytest.mark.parametrize(("send_signal", "signal_number"), [(os.kill, signal.SIGKILL), (os.killpg, signal.SIGINT)])
def test_stage_and_fork_server_end_with_the_supervisor(send_signal, signal_number):
    save_params(Params(demo=DemoSettings(scenes=5000)))
    command, environment = [sys.executable, "-c", SUPERVISOR_SCRIPT], os.environ | {"PYTHONPATH": str(CHECKOUT)}
    environment["LOOKOUT_NICE"] = "0"
    with subprocess.Popen(command, stderr=subprocess.PIPE, env=environment, process_group=0) as supervisor:
        assert supervisor.stderr.readline() == b"Generating demo scenes\n", supervisor.stderr.read()
        send_signal(supervisor.pid, signal_number)
        supervisor.communicate(timeout=120)  # the pipe closes only when every descendant has exited too
    assert supervisor.returncode == -signal_number
    assert not layout.SPLITS.exists()


def test_child_does_not_start_after_parent_has_exited(tmp_path):
    command = [sys.executable, "-I", "-S", parent_death.__file__, str(os.getpid() + 1), "touch", "started"]
    assert subprocess.run(command, capture_output=True).returncode == 1
    assert not (tmp_path / "started").exists()


def test_server_log_rotates_while_server_runs():
    script = f"print('x' * {5 * MAX_LOG_BYTES}); print('last line')"
    with start_server("Verbose", [sys.executable, "-c", script], 0, "/") as server:
        assert server.process.wait(60) == 0
    assert sorted(path.name for path in layout.LOGS.iterdir()) == ["verbose.log", "verbose.log.1"]
    assert all(path.stat().st_size < 1.1 * MAX_LOG_BYTES for path in layout.LOGS.iterdir())
    assert server.log.read_bytes().endswith(b"last line\n")


def test_append_log_ignores_full_disk(tmp_path):
    (tmp_path / "full.log").symlink_to("/dev/full")
    append_log(tmp_path / "full.log", b"line\n")
    assert [path.name for path in tmp_path.iterdir()] == ["full.log"]
