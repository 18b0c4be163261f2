"""Every command in a message is run as printed. It must succeed, and make no smoke or fire into a negative."""

import json
import re
import shlex
import shutil

import pytest
from typer.testing import CliRunner

from fire_core.errors import LookoutError
from pipelines.cli.main import app
from tests.data.factories import (
    SMOKE_LINE,
    generate_photo,
    write_files,
)
from tests.data.formats.builders import (
    NAMES,
    generate_photos,
)

POSITIVE = {"a.jpg": generate_photo(0), "a.txt": SMOKE_LINE}
UNLABELLED = generate_photos(*(f"clear{index}.jpg" for index in range(12)))
DIRECTORIES = generate_photos("fire/a.jpg", "fire/b.jpg", "no fire/c.jpg")


def run_command(command):
    """Return the JSON output or the error of `command`. `data check` stands for `data add`, with the same options."""
    result = CliRunner().invoke(app, [*shlex.split(command.replace("data add", "data check"))[1:], "--json"])
    if isinstance(result.exception, LookoutError):
        return str(result.exception)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def find_commands(result):
    return re.findall(r"lookout [^`]+", result if isinstance(result, str) else result["problems"][0]["reason"])


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("files", "options", "expected"),
    [
        (DIRECTORIES, "", [(1, 1), (1, 1)]),
        (POSITIVE | {"b.jpg": generate_photo(1)}, "--classes smoke", [(2, 1)]),
        (POSITIVE | NAMES | UNLABELLED | {"test/unseen.jpg": generate_photo(99)}, "", [(13, 12), (1, 0)]),
        (POSITIVE | NAMES | UNLABELLED | {"cut.json": '{"images": ['}, "", [(1, 0)]),
    ],
    ids=["class-directories", "backgrounds", "many-unlabelled", "unreadable-labels"],
)
def test_hints_work_as_printed(tmp_path, files, options, expected):
    write_files(tmp_path / "my set", files)
    results = map(run_command, find_commands(run_command(f"lookout data check 'my set' {options}")))
    assert [(result["images"], result["negatives"]) for result in results] == expected


def test_archive_in_a_directory_is_offered(tmp_path):
    shutil.make_archive("downloads/my set", "zip", write_files(tmp_path / "set", POSITIVE | NAMES))
    (command,) = find_commands(run_command("lookout data check downloads"))
    assert run_command(command)["boxes"] == {"smoke": 1, "fire": 0}


@pytest.mark.parametrize("names", [{}, {"classes.txt": "it's grey"}])
@pytest.mark.parametrize(
    ("command", "key"), [("data check set", "images"), ("evaluate set --predictions predict", "map50")]
)
def test_class_hint_works_only_once_its_placeholder_is_replaced(tmp_path, names, command, key):
    write_files(tmp_path / "set", POSITIVE | names)
    write_files(tmp_path / "predict/labels", {"a.txt": SMOKE_LINE.strip() + " 0.9"})
    (hint,) = find_commands(run_command(f"lookout {command}"))
    assert isinstance(run_command(hint), str)
    assert run_command(hint.replace("CLASS", "smoke"))[key] == pytest.approx(1)
