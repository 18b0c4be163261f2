"""Read CSV files as spreadsheets save them: any common separator, a BOM, title rows and blank rows."""

import csv
import io
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from fire_core.data.discovery import split_words
from fire_core.documents import MAX_LABEL_BYTES, DocumentError, read_text

_MAX_HEADER_ROW = 100
_SEPARATORS = ",;\t|"

Row = tuple[int, dict[str, str]]  # the line number, and the stripped cells by column; "" has a cell past the header


def read_table(path: Path, columns: Collection[str], aliases: Mapping[str, str]) -> list[Row] | None:
    """Return the rows below the first header that has all of `columns`, or None if there is no such header."""
    for cells, _, reader in iterate_header_candidates(path):
        if set(columns) <= set(header := normalise_header(cells, aliases)):
            return read_rows(path, reader, header)
    return None


def iterate_header_candidates(path: Path) -> Iterator[tuple[list[str], int, Any]]:
    """Yield each of the first rows as each separator splits it, with its line number and a reader of the later rows."""
    text = io.StringIO(read_text(path, MAX_LABEL_BYTES), newline=None)
    for index, _ in enumerate(list(islice(text, _MAX_HEADER_ROW))):
        for separator in _SEPARATORS:
            text.seek(0)
            reader = csv.reader(text, delimiter=separator, skipinitialspace=True)
            with suppress(csv.Error):  # another separator's quotes
                for cells in islice(reader, index, index + 1):
                    yield cells, reader.line_num, reader


def normalise_header(cells: list[str], aliases: Mapping[str, str]) -> list[str]:
    """Return column names without case, spaces, punctuation and units, translated through `aliases`.

    Of several aliases of one column, the first in `aliases` is translated, unless the column's own name is present.
    """
    names = ["".join(split_words(cell.partition("(")[0])) for cell in cells]
    for alias, column in aliases.items():
        if alias in names and column not in names:
            names[names.index(alias)] = column
    return [name or f"column {index}" for index, name in enumerate(names, 1)]


def read_rows(path: Path, reader: Any, header: list[str]) -> list[Row]:
    """Return the remaining rows of `reader`, without blank ones."""
    rows = []
    try:
        for cells in reader:
            if any(cells := list(map(str.strip, cells))):
                row = dict(zip(header, cells, strict=False))
                rows.append(
                    (reader.line_num, row | {"": "".join(extra)} if any(extra := cells[len(header) :]) else row)
                )
    except csv.Error as error:
        raise DocumentError(path, f"line {reader.line_num}: {error}") from error
    return rows
