"""Upgrading a dvc.yaml that the user has edited."""

import pytest
import yaml

from fire_core.errors import LookoutError
from pipelines.workspace import layout
from pipelines.workspace.graph_upgrade import upgrade_edited_graph
from pipelines.workspace.lifecycle import read_dvc_template

EDITED_OLD_GRAPH = """stages:
  plan:
    cmd: exec sh .lookout/stage plan
    deps:
      - .lookout/code/fire_core
      - .lookout/code/stages
    params: [sources, demo, split, models]
  train:
    foreach: ${models}
    do:
      cmd: nice sh .lookout/stage train ${key}  # our edit
      deps:
        - notes.txt
      outs:
        - store/models/${key}/trained/model.safetensors
        - store/models/${key}/trained/batch.jpg
  publish:
    cmd: echo publish
"""


@pytest.fixture(autouse=True)
def workspace_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_new_stages_are_added_and_edits_are_kept():
    layout.DVC_YAML.write_text(EDITED_OLD_GRAPH)
    upgrade_edited_graph(read_dvc_template())
    upgraded = layout.DVC_YAML.read_text()
    assert "# our edit" in upgraded

    expected = yaml.safe_load(read_dvc_template())["stages"] | {"publish": {"cmd": "echo publish"}}
    expected["train"]["do"]["cmd"] = "nice sh .lookout/stage train ${key}"
    expected["train"]["do"]["deps"].insert(0, "notes.txt")
    stages = yaml.safe_load(upgraded)["stages"]
    for key in ("deps", "params"):
        assert sorted(stages["plan"].pop(key)) == sorted(expected["plan"].pop(key))
    assert stages == expected

    upgrade_edited_graph(read_dvc_template())
    assert layout.DVC_YAML.read_text() == upgraded


def test_a_name_conflict_gives_the_lines_to_add(capsys):
    layout.DVC_YAML.write_text(text := EDITED_OLD_GRAPH.replace("publish:", "predict:"))
    with pytest.raises(LookoutError, match="rename your stage predict"):
        upgrade_edited_graph(read_dvc_template())
    assert layout.DVC_YAML.read_text() == text
    assert "cmd: exec sh .lookout/stage predict ${key}" in capsys.readouterr().err
