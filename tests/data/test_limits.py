"""Limits on the size and nesting of label and settings files."""

import os

import pytest

from fire_core.documents import DocumentError, parse_yaml
from fire_core.errors import LookoutError
from tests.data.factories import (
    SMOKE_LINE,
    generate_photo,
    read_files,
    write_files,
)

ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 10))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (ALIASES + "names: *a9", "aliases expand past"),
        ("names: " + "[" * 60, "limit of 50 levels"),
        ("names: &a [*a]", "limit of 50 levels"),
        ("a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(60)) + "names: []", "50 levels"),
        ("names: [" + "9" * 5000 + "]", "out of range"),
        ("names: [smoke]\n" + "#" * 2**20, "limit of 1 MiB"),
    ],
    ids=["aliases", "deep", "recursive", "deep-aliases", "integer", "large"],
)
def test_yaml_past_a_limit_is_refused(tmp_path, content, message):
    with pytest.raises(LookoutError, match=f"data.yaml.*{message}"):
        read_files(tmp_path, {"a.jpg": generate_photo(0), "a.txt": SMOKE_LINE, "data.yaml": content})


def test_yaml_keeps_ordinary_aliases_and_errors_quote_no_value():
    assert parse_yaml("a: &a {b: off}\nc: {<<: *a}", "file") == {"a": {"b": "off"}, "c": {"b": "off"}}
    for content in "a: secret\na: secret", "a: *secret", "a: [secret":
        with pytest.raises(DocumentError, match="line") as error:
            parse_yaml(content, "file")
        assert "secret" not in str(error.value)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("a.json", "[" * 5000, "limit of 200 levels"),
        ("all.json", '{"images": ' + "9" * 5000 + "}", "number out of range"),
        ("metadata.jsonl", "{}\n" + "[" * 5000, "line 2: nested past"),
        ("a.xml", "<annotation>" * 5000, "limit of 200 levels"),
        ("all.xml", '<!DOCTYPE a [<!ENTITY b "c">]><annotations>&b;</annotations>', "entities"),
    ],
    ids=lambda value: value[:15],
)
def test_malformed_label_file_is_refused(tmp_path, file, content, message):
    with pytest.raises(LookoutError, match=message):
        read_files(tmp_path, {"a.jpg": generate_photo(0), file: content})


@pytest.mark.parametrize("file", ["a.txt", "a.xml", "a.json", "all.json", "all.xml", "all.csv", "metadata.jsonl"])
def test_large_label_file_is_refused_unread(tmp_path, file):
    write_files(tmp_path, {"a.jpg": generate_photo(0), file: "<annotations>"})
    os.truncate(tmp_path / file, 2**30)  # sparse
    with pytest.raises(LookoutError, match=rf"{file}: larger than the limit of \d+ MiB"):
        read_files(tmp_path)
