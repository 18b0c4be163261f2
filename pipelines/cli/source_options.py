"""Options that say how to read a source's labels, for `data add`, `data check` and `evaluate`."""

from typing import Annotated

import typer

from fire_core.data.formats import FORMATS
from fire_core.errors import LookoutError

ClassMap = Annotated[
    list[str] | None,
    typer.Option("--map", metavar="NAME=smoke|fire|ignore", help="Map a class name or id. Repeatable."),
]
LabelFormat = Annotated[
    str | None,
    typer.Option("--format", metavar="NAME", help=f"Read the labels of this format only: {', '.join(FORMATS)}."),
]
Footage = Annotated[bool, typer.Option("--footage", help="Read timed frames or videos of fixed cameras, as clips.")]
FollowLinks = Annotated[
    bool, typer.Option("--follow-links", help="Also use files behind symbolic links that leave the directory.")
]
Backgrounds = Annotated[
    bool, typer.Option("--backgrounds", help="Take the images with no label, among labelled ones, as negatives.")
]
MaxUnusable = Annotated[
    float | None,
    typer.Option("--max-unusable", metavar="FRACTION", help="Stop above this fraction of unusable images."),
]


def parse_reader_options(
    mappings: list[str] | None,
    label_format: str | None,
    follow_links: bool,
    backgrounds: bool = False,
    max_unusable: float | None = None,
) -> dict[str, object]:
    """Return the source settings for the options that were given, and no others."""
    if label_format is not None and label_format.lower() not in FORMATS:
        raise LookoutError(f"--format {label_format}: expected one of {', '.join(FORMATS)}")
    if max_unusable is not None and not 0 <= max_unusable <= 1:
        raise LookoutError(f"--max-unusable {max_unusable:g}: expected a fraction from 0 to 1")
    settings = {
        "class_map": _parse_class_map(mappings or []),
        "format": label_format and label_format.lower(),
        "follow_links": follow_links,
        "backgrounds": backgrounds,
    }
    return {key: value for key, value in settings.items() if value} | (
        {} if max_unusable is None else {"max_unusable": max_unusable}
    )


def _parse_class_map(mappings: list[str]) -> dict[str, str]:
    from fire_core.data.class_map import MAP_TARGETS, normalise_name

    class_map: dict[str, str] = {}
    for mapping in mappings:
        name, separator, target = mapping.rpartition("=")
        target = target.strip().lower()
        if not separator or target not in MAP_TARGETS:
            raise LookoutError(f"--map {mapping}: expected NAME=smoke, NAME=fire or NAME=ignore")
        if (previous := class_map.setdefault(normalise_name(name), target)) != target:
            raise LookoutError(f"--map {mapping}: {name} is already mapped to {previous}")
    return class_map
