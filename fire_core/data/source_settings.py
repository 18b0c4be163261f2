"""The settings of one source, and the command line that gives them."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from pydantic import ConfigDict, Field, field_validator

from fire_core.data.corrections import Correction
from fire_core.data.formats import FORMATS
from fire_core.settings import Settings


class SourceSettings(Settings):
    model_config = ConfigDict(coerce_numbers_to_str=True)  # YAML reads a class that is named 0 as a number

    classes: list[str] | None = None  # names for the ids, or for a binary mask, if the source has none
    negatives: bool = False  # no image or video in it shows smoke or fire
    footage: bool = False  # timed frames or videos of fixed cameras, which are read as clips
    backgrounds: bool = False  # an image with no label, among labelled ones, is a negative
    class_map: dict[str, Literal["smoke", "fire", "ignore"]] = Field(default_factory=dict)
    labelled: list[Literal["smoke", "fire"]] | None = Field(None, min_length=1)  # default: those it has names for
    group_by: str | None = None  # "folder", "source", or a regular expression that finds the group in a file's path
    format: str | None = None  # default: recognised from the files
    follow_links: bool = False  # read and copy files behind symbolic links that leave the source
    frame_interval: float = Field(2.0, gt=0)  # seconds between the frames taken from a video
    max_unusable: float = Field(0.25, ge=0, le=1)  # fraction of the images
    corrections: dict[str, Correction] = Field(default_factory=dict)  # by path inside the source; applied by merge

    @field_validator("group_by")
    @classmethod
    def _validate_group_by(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"must be folder, source or a regular expression ({error})") from error
        return pattern

    @field_validator("format")
    @classmethod
    def _validate_format(cls, name: str | None) -> str | None:
        if name is not None and name not in FORMATS:
            raise ValueError(f"must be one of {', '.join(FORMATS)}")
        return name

    def format_command(self, path: Path, words: Sequence[str] = ("data", "add")) -> str:
        """Return the shell command `lookout WORDS PATH` with the options that give these settings."""
        options = ["--classes", ",".join(self.classes)] if self.classes else []
        options += [word for name, target in self.class_map.items() for word in ("--map", f"{name}={target}")]
        options += ["--format", self.format] if self.format else []
        flags = ("negatives", "footage", "backgrounds", "follow_links")
        options += ["--" + flag.replace("_", "-") for flag in flags if getattr(self, flag)]
        if self.max_unusable != SourceSettings().max_unusable:
            options += ["--max-unusable", f"{self.max_unusable:g}"]
        return shlex.join(["lookout", *words, f"./{path}" if str(path).startswith("-") else str(path), *options])
