"""A workspace that the last release without a promotion log has really made."""

import json
import subprocess

import pytest

from tests.pipelines.cli_runner import CHECKOUT, Workspace, build_set_options
from tests.pipelines.processes import ONE_TINY_MODEL, UNDERTRAINED, get_served_version, write_patches

RELEASE = "f2be89a"


@pytest.mark.slow
def test_version_1_workspace_keeps_its_champion_history_and_blocks(tmp_path, installed):
    archive = subprocess.run(["git", "archive", RELEASE], cwd=CHECKOUT, capture_output=True, check=True).stdout
    for name in ("release", "workspace"):
        (tmp_path / name).mkdir()
    subprocess.run(["tar", "-x"], input=archive, cwd=tmp_path / "release", check=True)
    old = Workspace(tmp_path / "workspace", tmp_path / "release")
    towers = write_patches(tmp_path / "towers", 160, 0)
    old.run_lookout("run", towers, *ONE_TINY_MODEL, *UNDERTRAINED)
    for version in (2, 3):
        if not old.run_json("run", *build_set_options(f"seed={version}"))["promoted"]:
            old.run_lookout("promote", version)
    old.run_lookout("rollback", "--reason", "alarms at dusk")
    assert (old.root / ".lookout/vetoes.json").exists()

    workspace = Workspace(old.copy_to(tmp_path / "upgraded").root, installed)
    rows = workspace.run_json("compare")
    assert [row["status"].partition(",")[0] for row in rows] == ["former champion", "champion", "rolled back"]
    assert rows[1]["history"][-1]["reason"] == "alarms at dusk"

    write_patches(towers, 3, 1)
    outcome = workspace.run_json("run")
    assert (outcome["candidate"], outcome["champion"]) == (4, 2) and "rolled back" in outcome["reason"]
    assert "alarms at dusk" in workspace.get_mlflow_client().get_registered_model("fire-lookout").description
    assert (workspace.run_json("rollback")["champion"], get_served_version(workspace)) == (1, 1)
    entries = map(json.loads, (workspace.root / ".lookout/promotions.jsonl").read_bytes().splitlines())
    assert [entry["version"] for entry in entries if "how" in entry] == [1, 3, 2, 1]
