"""Printing results to stdout and errors to stderr, with control characters escaped, and formatting Markdown."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from fire_core.logs import escape_text, log_message
from pipelines.workspace.errors import describe_error


def print_line(text: str = "") -> None:
    """Print `text` as one escaped line. Use it for any text that includes a file, source, class or camera name."""
    print(escape_text(text), flush=True)


def print_json(result: Any) -> None:
    """Print `result` as one line of ASCII JSON. A non-UTF-8 file name keeps its surrogate escapes, as in Python."""
    print(json.dumps(result), flush=True)


def print_error(error: Exception) -> None:
    """Print `error` to stderr as one line."""
    log_message(f"error: {describe_error(error)}")


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print escaped cells without truncation: the first column left-aligned, the others right-aligned."""
    lines = [[escape_text(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for name, *values in lines:
        print("  ".join([name.ljust(widths[0]), *map(str.rjust, values, widths[1:], strict=True)]), flush=True)


def format_number(value: float | None, decimals: int = 3) -> str:
    """Format `value` with thousands separators, or as "-" if it is None."""
    return "-" if value is None else f"{value:,.{decimals}f}"


def format_markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]], padding: str = "") -> str:
    """Return a table of escaped cells that each end with `padding`, or "" if there are no `rows`."""
    header_line, *lines = (
        f"| {' | '.join(escape_markdown(cell) + padding for cell in row)} |" for row in (header, *rows)
    )
    return "\n".join([header_line, "|:--" * len(header) + "|", *lines]) if rows else ""


def escape_markdown(text: str) -> str:
    """Return `text` as one line that renders literally. Character references work in every Markdown dialect."""
    line = escape_text(" ".join(text.split()))
    return re.sub(r"[\\|*\[`~&]|<(?!=)|\b_|_\b", lambda match: f"&#{ord(match[0])};", line)
