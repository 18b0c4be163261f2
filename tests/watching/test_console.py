import json
import os

from hypothesis import given, settings
from hypothesis import strategies as st

from fire_core.errors import LookoutError
from fire_core.logs import escape_text, log_message
from pipelines.output import print_error, print_json, print_line, print_table

NAME = os.fsdecode(b"a\x1b[2J\nb\xff\xc2\x9b\xc3\xa9.jpg")
ESCAPED_NAME = r"a\x1b[2J\nb\xff\x9bé.jpg"


def test_every_output_function_escapes_names(capsys):
    log_message(NAME)
    print_error(FileNotFoundError(2, "missing", NAME))
    print_error(LookoutError("\x1b]0;title\a"))
    print_line(NAME)
    print_table(["name", "n"], [[NAME, "1"]])
    print_json(NAME)
    stdout, stderr = (text.splitlines() for text in capsys.readouterr())
    assert stderr == [ESCAPED_NAME, f"error: {ESCAPED_NAME}: missing", r"error: \x1b]0;title\x07"]
    assert stdout[:3] == [ESCAPED_NAME, f"{'name':{len(ESCAPED_NAME)}}  n", f"{ESCAPED_NAME}  1"]
    assert stdout[3].isascii() and json.loads(stdout[3]) == NAME


@settings(derandomize=True, deadline=None)
@given(st.binary())
def test_escaped_file_name_is_one_encodable_line(name):
    escaped = escape_text(os.fsdecode(name))
    assert len(escaped.splitlines()) <= 1 and min(escaped.encode(), default=32) >= 32
    assert escape_text(escaped) == escaped
