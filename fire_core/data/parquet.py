"""Stream the rows and the embedded images of Parquet files, as Hugging Face writes them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from fire_core.documents import DocumentError

MAX_ROW_COUNT = 2_000_000

_ROWS_PER_BATCH = 1024
_IMAGES_PER_BATCH = 16
_BUFFER_BYTES = 2**20


class ParquetLayout(NamedTuple):
    columns: list[str]
    image_column: str | None  # the column that has the images' bytes, if any
    features: dict[str, Any]  # Hugging Face's description of the columns, with the class names


@contextmanager
def _open_file(path: Path) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        # Without these options, each row group of a column is read whole.
        with pyarrow.parquet.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
            if file.metadata.num_rows > MAX_ROW_COUNT:
                raise DocumentError(path, f"has more than the limit of {MAX_ROW_COUNT:,} rows")
            yield file
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise DocumentError(
            path, "not a readable Parquet file; it is damaged, cut short or a Git LFS pointer"
        ) from error


def read_layout(path: Path) -> ParquetLayout:
    """Return the columns of `path`. A struct's fields are listed too, as `image.path`."""
    with _open_file(path) as file:
        schema = file.schema_arrow
    fields = [child for field in schema for child in field.flatten()]
    binary = [field.name for field in fields if "binary" in str(field.type) and "list" not in str(field.type)]
    image_column = min(binary, key=lambda name: name.partition(".")[0].lower() != "image", default=None)
    if image_column and not next(iterate_images(path, image_column), None):
        image_column = None  # the rows have paths in place of bytes
    features = {}
    with suppress(LookupError, TypeError, ValueError, RecursionError):
        features = dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    return ParquetLayout([*schema.names, *(field.name for field in fields)], image_column, features)


def iterate_rows(path: Path, columns: list[str]) -> Iterator[dict[str, Any]]:
    """Yield the values of `columns` for each row."""
    with _open_file(path) as file:
        for batch in file.iter_batches(_ROWS_PER_BATCH, columns=columns, use_threads=False):
            yield from batch.to_pylist()


def iterate_images(path: Path, column: str) -> Iterator[bytes]:
    """Yield each row's image from `column`, or b"" if it has none."""
    with _open_file(path) as file:
        for batch in file.iter_batches(_IMAGES_PER_BATCH, columns=[column], use_threads=False):
            for value in batch.column(0).to_pylist():
                yield (next(iter(value.values())) if isinstance(value, dict) else value) or b""
