"""Read label and settings files within limits on size and nesting. Every error is a one-line DocumentError."""

import io
import json
import re
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import pydantic_core

from fire_core.errors import LookoutError

MEBIBYTE = 2**20
MAX_SETTINGS_BYTES = MEBIBYTE  # YAML files, and lists of class names
MAX_IMAGE_LABEL_BYTES = 16 * MEBIBYTE  # a text or XML file for one image
MAX_LABEL_BYTES = 512 * MEBIBYTE  # any other label file; COCO's own train2017 has 448 MiB
MAX_DEPTH = 200  # of JSON, where it is the parser's own limit, and of XML
MAX_YAML_DEPTH = 50
MAX_YAML_VALUES = 1_000_000  # with every alias expanded


class DocumentError(LookoutError):
    """The file at `path` is unreadable, malformed or past a limit."""

    def __init__(self, path: object, reason: str) -> None:
        super().__init__(f"{path}: {reason}")
        self.reason = reason


def read_limited(path: Path, max_bytes: int) -> bytes:
    """Return the content of `path`, which must not exceed `max_bytes`."""
    try:
        with path.open("rb") as file:
            if (size := path.stat().st_size) <= max_bytes:
                content = file.read() if size else file.read(max_bytes + 1)  # a pipe has no size
                if len(content) <= max_bytes:
                    return content
    except OSError as error:
        raise DocumentError(path, error.strerror or str(error)) from error
    raise DocumentError(path, f"larger than the limit of {max_bytes // MEBIBYTE} MiB for a file of this kind")


def read_text(path: Path, max_bytes: int) -> str:
    """Return the UTF-8 text of `path`, without a BOM."""
    try:
        return read_limited(path, max_bytes).decode("utf-8-sig")
    except UnicodeError as error:
        raise DocumentError(path, "not UTF-8 text; save it as UTF-8") from error


def read_json(path: Path) -> Any:
    """Parse the JSON file at `path`."""
    content = read_limited(path, MAX_LABEL_BYTES)
    try:
        text = content.decode(json.detect_encoding(content))  # as json.loads does
    except UnicodeError as error:
        raise DocumentError(path, "not UTF-8 text; save it as UTF-8") from error
    del content
    return parse_json(text, path)


def parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    """Parse `text`, which starts at `first_line` of `path`."""
    try:
        return pydantic_core.from_json(text)
    except ValueError as error:
        cause, _, position = str(error).partition(" at line ")
        line = first_line + int(position.partition(" ")[0] or 1) - 1
        reason = f"nested past the limit of {MAX_DEPTH} levels" if "recursion" in cause else f"not valid JSON ({cause})"
        raise DocumentError(path, f"line {line}: {reason}") from error


def read_xml(path: Path, max_bytes: int) -> ElementTree.Element:
    """Return the root of the XML file at `path`. Tags are in lower case, without namespaces."""
    content = read_limited(path, max_bytes).lstrip()
    if b"<!ENTITY" in content:
        raise DocumentError(path, "XML that declares entities is not read")
    depth = 0
    try:
        for event, element in ElementTree.iterparse(io.BytesIO(content), ("start", "end")):
            if event == "end":
                depth -= 1
                element.tag = element.tag.rpartition("}")[2].lower()
            elif (depth := depth + 1) > MAX_DEPTH:
                raise DocumentError(path, f"nested past the limit of {MAX_DEPTH} levels")
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise DocumentError(path, f"not valid XML ({error})") from error
    return element


def read_yaml(path: Path) -> Any:
    """Parse the file at `path` with `parse_yaml`."""
    return parse_yaml(read_limited(path, MAX_SETTINGS_BYTES), path)


def parse_yaml(content: bytes | str, origin: object) -> Any:
    """Parse YAML 1.2, like DVC: `off` is a string and `1e-3` a number.

    An error names `origin` and a position, and never quotes `content`, which may have a password.
    """
    from ruamel.yaml import YAML, YAMLError

    try:
        _check_yaml_limits(YAML(typ="safe", pure=True).parse(content), origin)
        return YAML(typ="safe", pure=True).load(content)
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        position = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        cause = {"DuplicateKeyError": ": a key is given twice", "ReaderError": ": save it as UTF-8 text"}
        raise DocumentError(origin, f"not valid YAML{cause.get(type(error).__name__, '')}{position}") from None
    except (ValueError, TypeError, LookupError, AssertionError, OverflowError):
        raise DocumentError(origin, "not valid YAML: a number, date or key is out of range or malformed") from None


def _check_yaml_limits(events: Any, origin: object) -> None:
    """Count the values and levels that the parser's `events` give when aliases are expanded, without expanding them."""
    anchors: dict[str, tuple[int, int]] = {}  # the value count and the height of each complete node
    ancestors: list[list[Any]] = []  # the anchor, the value count at the start, and the greatest depth inside
    value_count = 0
    for event in events:
        kind, height = type(event).__name__, 0
        if re.match("(Mapping|Sequence)Start", kind):
            anchors[event.anchor] = 1, MAX_YAML_DEPTH + 1  # an alias inside its own anchor nests without end
            ancestors.append([event.anchor, value_count, 0])
            value_count += 1
        elif re.match("(Mapping|Sequence)End", kind):
            anchor, start_count, depth = ancestors.pop()
            height = depth - len(ancestors)
            anchors[anchor] = value_count - start_count, height
        elif kind == "AliasEvent":
            count, height = anchors.get(event.anchor, (1, 0))
            value_count += count
        elif kind == "ScalarEvent":
            anchors[event.anchor] = 1 + len(event.value) // 100, 0  # a long text costs as much as many values
            value_count += anchors[event.anchor][0]
        if ancestors:
            ancestors[-1][2] = max(ancestors[-1][2], len(ancestors) + height)
        if len(ancestors) + height > MAX_YAML_DEPTH:
            raise DocumentError(origin, f"nested past the limit of {MAX_YAML_DEPTH} levels")
        if value_count > MAX_YAML_VALUES:
            raise DocumentError(origin, f"its aliases expand past the limit of {MAX_YAML_VALUES:,} values")
