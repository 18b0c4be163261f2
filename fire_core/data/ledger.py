"""Store the split of every image ever seen, and read a user's split file.

Entries outlive their images, so that an image that was trained on cannot return as a test image.
"""

import base64
import json
from dataclasses import dataclass, field
from pathlib import Path

from fire_core.data.discovery import fold_case
from fire_core.data.similarity import BASE_SIGNATURE_BYTES
from fire_core.data.tables import read_table
from fire_core.errors import LookoutError
from fire_core.storage import open_atomic

FORMAT_VERSION = 1  # also versions the signature, which cannot be recomputed for a deleted image
SPLITS = ("train", "val", "test")
HELD_OUT = "held out"

_SPLIT_NAMES = {name: name for name in SPLITS} | {"training": "train", "valid": "val", "validation": "val"}


@dataclass(slots=True)
class LedgerEntry:
    name: str  # as last seen
    signature: bytes
    groups: list[str]
    split: str = HELD_OUT
    scene: str = ""
    camera: str = ""  # set where `scene` is one day or time segment of a camera that spans splits


@dataclass
class Ledger:
    resplit: int = 0
    split_file: str = ""  # digest of the split file that the ledger was initialised from
    entries: dict[str, LedgerEntry] = field(default_factory=dict)  # by the image's digest


def read_ledger(path: Path) -> Ledger:
    """Read JSON Lines: a header, then an entry per image. The last column, the signature's extension, is optional."""
    if not path.exists():
        return Ledger()
    try:
        with path.open(encoding="utf-8") as lines:
            header = json.loads(next(lines, ""))
            if header["format"] != FORMAT_VERSION:
                raise LookoutError(f"{path}: the ledger has format {header['format']}; upgrade fire-lookout to read it")
            ledger = Ledger(header["resplit"], header["split_file"])
            for key, split, name, scene, camera, groups, base, *extension in map(json.loads, lines):
                signature = b"".join(map(base64.b64decode, (base, *extension)))
                ledger.entries[key] = LedgerEntry(name, signature, groups, split, scene, camera)
        if len(ledger.entries) != header["entries"]:
            raise ValueError("entries are missing")
    except (ValueError, KeyError, TypeError) as error:
        raise LookoutError(f"{path}: the split ledger is damaged. Delete it, and DVC's copy is used") from error
    return ledger


def write_ledger(path: Path, ledger: Ledger) -> None:
    """Replace `path` atomically, which also leaves a linked copy in DVC's cache unchanged."""
    header = {"format": FORMAT_VERSION, "resplit": ledger.resplit, "split_file": ledger.split_file}
    with open_atomic(path) as lines:
        lines.write(json.dumps(header | {"entries": len(ledger.entries)}).encode() + b"\n")
        for key, entry in sorted(ledger.entries.items()):
            parts = entry.signature[:BASE_SIGNATURE_BYTES], entry.signature[BASE_SIGNATURE_BYTES:]
            encoded_parts = [base64.b64encode(part).decode() for part in parts if part]
            row = [key, entry.split, entry.name, entry.scene, entry.camera, entry.groups, *encoded_parts]
            lines.write(json.dumps(row).encode() + b"\n")


@dataclass(frozen=True, order=True)
class SplitFileRow:
    split: str
    scene: str  # empty if not given


def normalise_path(name: str) -> str:
    """Return `name` in the form of the keys of `read_split_file`."""
    return fold_case(name).replace("\\", "/").removeprefix("./").rstrip("/")


def read_split_file(path: Path) -> dict[str, SplitFileRow]:
    """Return the rows of the CSV file at `path`, by normalised image path."""
    rows = read_table(path, ("image", "split"), {"path": "image"})
    if rows is None:
        raise LookoutError(f"{path}: no header with the columns image and split")
    rows_by_path: dict[str, SplitFileRow] = {}
    for line, row in rows:
        image, split = row.get("image", ""), _SPLIT_NAMES.get(row.get("split", "").lower())
        if not image or not split:
            raise LookoutError(
                f"{path}: line {line}: needs an image and one of {', '.join(SPLITS)}, "
                f"but has {image!r} and {row.get('split', '')!r}"
            )
        first = rows_by_path.setdefault(normalise_path(image), SplitFileRow(split, row.get("scene", "")))
        if first.split != split:
            raise LookoutError(f"{path}: line {line}: {image} is in both {first.split} and {split}")
    return rows_by_path
