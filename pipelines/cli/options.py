"""Options that several commands share, and the lookup of the model versions that they name."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fire_core.errors import LookoutError
from pipelines.workspace import layout

if TYPE_CHECKING:
    from pipelines.tracking.registry import Registry


def _check_threshold(value: float | None) -> float | None:
    if value is not None and not 0 <= value <= 1:
        raise LookoutError(f"--threshold: {value:g} is not from 0 to 1")
    return value


Port = Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 takes any free port.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON alone on stdout.")]
Classes = Annotated[
    str | None,
    typer.Option(metavar="A,B", help="Names for the class ids, or a binary mask, of a source that ships none."),
]
Negatives = Annotated[bool, typer.Option("--negatives", help="No image in it shows smoke or fire.")]
Tiled = Annotated[bool, typer.Option("--tiled", help="Also scan large frames in tiles, for small plumes.")]
Threshold = Annotated[
    float | None, typer.Option(metavar="SCORE", callback=_check_threshold, help="Overrides the model's thresholds.")
]

MODEL_HELP = "champion, a version or a bundle directory."
MODEL_OR_URL_HELP = "champion, a version, a bundle directory or the URL of `lookout serve`."


def parse_version(text: str) -> int:
    """Return the number in "3" or "v3"."""
    digits = text.lower().removeprefix("v")
    if not (digits.isdecimal() and len(digits) < 10 and int(digits)):
        raise LookoutError(f"{text}: not a model version, which is a number; `lookout compare` lists them")
    return int(digits)


def build_source_flags(classes: str | None, negatives: bool) -> dict[str, object]:
    """Return only the source settings that the user passed."""
    flags: dict[str, object] = {"negatives": True} if negatives else {}
    if classes is not None:
        flags["classes"] = [name.strip() for name in classes.split(",")]
    return flags


@contextmanager
def open_registry() -> Iterator[Registry]:
    """Yield the workspace's registry, with MLflow and disk errors translated for the user."""
    from pipelines.tracking.registry import Registry
    from pipelines.tracking.runs import translate_mlflow_errors
    from pipelines.workspace.disk import release_reserve_if_full, translate_disk_full_errors
    from pipelines.workspace.lifecycle import require_workspace

    require_workspace()
    release_reserve_if_full()
    with translate_disk_full_errors(), translate_mlflow_errors():
        yield Registry()


def fetch_if_pruned(model: str | None) -> str | None:
    """Normalise a `--model` value, and fetch from MLflow a version that has no copy in models/."""
    if model is None or not (model.isdecimal() or (re.fullmatch(r"[vV]\d+", model) and not Path(model).exists())):
        return model
    version = parse_version(model)
    if layout.MARKER.exists() and not (layout.REGISTERED / str(version)).exists():
        with open_registry() as registry:
            registry.fetch_bundle(version)
    return str(version)
