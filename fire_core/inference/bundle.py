"""A deployable model: a directory with the ONNX and safetensors files of its components, and one JSON file.

The detector's files are at the top level. Every other component has a subdirectory of its name. Nothing is pickled.
"""

import json
import re
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, field_validator, model_validator

from fire_core.errors import LookoutError
from fire_core.fingerprint import compute_digest
from fire_core.inference.file_names import (
    INFO_FILE,
    INT8_FILES,
    MODELS_DIRECTORY,
    ONNX_FILE,
    SIGNATURES_FILE,
    WEIGHTS_FILE,
)
from fire_core.vision.detections import CLASS_NAMES, Suppression
from fire_core.vision.retinex import EnhancementPolicy

BUNDLE_FORMAT_VERSION = 3
WEIGHTS_FORMAT_VERSION = 1
METADATA_KEY = "lookout"  # in the header of a weights file
DETECTOR, VERIFIER, CHANGE = "detector", "verifier", "change"  # component names

Precision = Literal["float32", "bfloat16", "int8", "int7"]  # int7: 8-bit activations and 7-bit weights


class DetectorSettings(BaseModel):
    """The settings that a detector was trained with and must be run with."""

    network: dict[str, Any]  # a NetworkSpec
    size: int
    enhancement: EnhancementPolicy
    suppression: Suppression
    mask_classes: list[int]  # those that had masks in training

    @field_validator("network")
    @classmethod
    def _migrate_network(cls, network: dict[str, Any]) -> dict[str, Any]:
        """Default `lean` to False: every key is stored, so a model without it predates the lean neck."""
        return {"lean": False} | network

    @property
    def architecture(self) -> str:
        return self.network["architecture"]


class ModelInfo(DetectorSettings):
    """The metadata of a detector's weights file."""

    format_version: int = WEIGHTS_FORMAT_VERSION
    classes: tuple[str, ...] = CLASS_NAMES
    trained_on: list[str] = Field(repr=False)  # digests of its training images, and of its ancestors'
    demo: bool = False  # trained on generated scenes


class DetectorInfo(DetectorSettings):
    """An exported detector's settings and cost."""

    thresholds: dict[str, float]  # by class name; they apply after the verifier, if the bundle has one
    tile_thresholds: dict[str, float] = {}  # default: `thresholds`
    f1_thresholds: dict[str, float] = {}  # of highest F1 on val
    unverified_thresholds: dict[str, float] = {}  # what `thresholds` would be without the bundle's verifier
    false_alarm_rate: float | None = None  # that the thresholds were chosen for; None if for F1 alone
    precision: Precision = "float32"  # on a CPU that has the instructions for it
    parameters: int
    gflops: float
    image_statistics: dict[str, list[float]] = Field({}, repr=False)  # of the training images, for drift detection

    def get_thresholds(self, tiled: bool) -> dict[str, float]:
        """Return the thresholds for tiled detection, or for whole frames."""
        return self.thresholds | self.tile_thresholds if tiled else self.thresholds


class Provenance(BaseModel):
    """The data and code that produced a component, or all the components of a bundle."""

    demo: bool = False
    data_hash: str
    code_hash: str
    trained_on: list[str] = Field(repr=False)  # image digests


class Component(Provenance):
    """One trained model of a bundle."""

    files: dict[str, str]  # digest by path in the bundle
    tags: dict[str, str] = {}  # set at registration; kept when another version reuses the component

    @classmethod
    def from_files(cls, bundle_directory: Path, files: Iterable[Path], provenance: Provenance) -> Self:
        """Return a component that lists `files` with their current digests."""
        digests = {file.relative_to(bundle_directory).as_posix(): compute_digest(file.read_bytes()) for file in files}
        return cls(files=digests, **provenance.model_dump(include=set(Provenance.model_fields)))

    @property
    def digest(self) -> str:
        """The digest of all its files."""
        return compute_digest(*(self.files[path] for path in sorted(self.files)))

    @property
    def weights_digest(self) -> str:
        """The digest of its weights file, which a new export of the same weights leaves unchanged."""
        return next((digest for path, digest in self.files.items() if path.endswith(".safetensors")), self.digest)


class BundleInfo(Provenance):
    """The content of bundle.json. The file has the fields of `detector` at its top level, in every format."""

    format_version: int = BUNDLE_FORMAT_VERSION
    classes: tuple[str, ...] = CLASS_NAMES
    version: int | None = None  # once registered
    detector: DetectorInfo | None = None
    alert_thresholds: dict[str, float] = {}  # the watcher's, by class name or CHANGE; default: the detector's own
    metrics: dict[str, Any] = {}
    components: dict[str, Component] = {}

    @model_validator(mode="before")
    @classmethod
    def _migrate_fields(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if fields.get("format_version") == 2 and CHANGE in fields.get("components", {}):  # its default was lower
            fields = fields | {"alert_thresholds": {CHANGE: 0.9} | fields.get("alert_thresholds", {})}
        return fields | {"detector": fields} if "network" in fields else fields

    @property
    def architecture(self) -> str:
        """The names of the components' architectures, such as "scout+change"."""
        names = [self.detector.architecture] if self.detector else []
        return "+".join([*names, *(name for name in self.components if name != DETECTOR)])

    @property
    def independent_components(self) -> list[str]:
        """The components that are promoted separately. A verifier goes with the detector that it was fitted for."""
        return [name for name in self.components if name != VERIFIER]

    def select_components(self, name: str) -> dict[str, Component]:
        """Return the independent component `name` and, for the detector, its verifier."""
        names = (name, VERIFIER) if name == DETECTOR else (name,)
        return {key: self.components[key] for key in names if key in self.components}

    def use_tile_thresholds(self) -> Self:
        """Return a copy whose detector and alert thresholds are at least those for tiles."""
        if not self.detector:
            return self
        detector = self.detector.model_copy(update={"thresholds": self.detector.get_thresholds(tiled=True)})
        alerts = {key: max(value, detector.tile_thresholds.get(key, 0)) for key, value in self.alert_thresholds.items()}
        return self.model_copy(update={"detector": detector, "alert_thresholds": alerts})

    @property
    def name(self) -> str:
        return self.architecture + (f" v{self.version}" if self.version else "") + (" (demo)" if self.demo else "")


@dataclass
class Bundle:
    directory: Path
    info: BundleInfo

    def __post_init__(self) -> None:
        """List the detector's files if `info` does not, as in format 1."""
        if self.info.detector and DETECTOR not in self.info.components:
            paths = (self.directory / name for name in (ONNX_FILE, WEIGHTS_FILE, *INT8_FILES, SIGNATURES_FILE))
            detector = Component.from_files(self.directory, filter(Path.is_file, paths), self.info)
            self.info = self.info.model_copy(update={"components": {DETECTOR: detector} | self.info.components})

    @classmethod
    def open(cls, directory: Path) -> "Bundle":
        """Open the bundle in `directory`, or raise LookoutError."""
        # Resolved once, so that a concurrent promotion cannot pair one model's JSON with another's ONNX.
        resolved = directory.resolve()
        if not (resolved / INFO_FILE).is_file():
            raise LookoutError(f"{directory}: not a model bundle, as it has no {INFO_FILE}")
        bundle = cls(resolved, _parse_info(BundleInfo, (resolved / INFO_FILE).read_bytes(), directory / INFO_FILE))
        if not bundle.info.components or (DETECTOR in bundle.info.components) != bool(bundle.info.detector):
            raise LookoutError(f"{directory / INFO_FILE}: damaged, or not from Fire Lookout")
        graphs = [path for part in bundle.info.components.values() for path in part.files if path.endswith(".onnx")]
        graphs += bundle.info.components[VERIFIER].files if VERIFIER in bundle.info.components else []
        for path in [ONNX_FILE, *graphs] if bundle.info.detector else graphs:
            if not (resolved / path).is_file():
                raise LookoutError(f"{directory}: not a model bundle, as it has no {path}")
        return bundle

    @classmethod
    def find(cls, model: str | int | Path) -> "Bundle":
        """Open `champion` or a version (3, "3" or "v3") of the current directory's workspace, or a bundle directory."""
        name = str(model)
        version = re.fullmatch(r"[vV]?0*([0-9]+)", name)
        is_directory_name = not name.isdecimal() and (Path(name) / INFO_FILE).is_file()  # a bundle copied to ./v3
        if isinstance(model, Path) or not (name == "champion" or (version and not is_directory_name)):
            return cls.open(Path(name))
        directory = MODELS_DIRECTORY / (version[1] if version else name)
        if not directory.exists():
            missing = f"model version {version[1]}" if version else "champion; `lookout run` trains one"
            raise LookoutError(f"{Path.cwd()} has no {missing}")
        return cls.open(directory)

    def get_detector_info(self) -> DetectorInfo:
        """Return the detector's settings, or raise LookoutError if the bundle has no detector."""
        if self.info.detector is None:
            raise LookoutError(
                f"{self.info.name} has no detector for single images, only a change model for `lookout watch`; "
                "add labelled images with `lookout data add`, then `lookout run`"
            )
        return self.info.detector

    def get_component_directory(self, name: str) -> Path:
        """Return the directory that holds the files of the component `name`."""
        return self.directory if name == DETECTOR else self.directory / name

    def exclude_verifier(self) -> "Bundle":
        """Return the bundle as it would be without its verifier. No file changes."""
        info = self.get_detector_info()
        detector = info.model_copy(update={"thresholds": info.unverified_thresholds or info.thresholds})
        components = {name: self.info.components[name] for name in self.info.independent_components}
        return Bundle(self.directory, self.info.model_copy(update={"detector": detector, "components": components}))

    def write_info(self) -> None:
        """Write bundle.json in the current format."""
        fields = self.info.model_dump(mode="json")
        fields["format_version"] = BUNDLE_FORMAT_VERSION
        fields |= fields.pop("detector") or {}
        fields |= {key: fields.pop(key) for key in ("components", "trained_on")}  # the long values go last
        (self.directory / INFO_FILE).write_text(json.dumps(fields, indent=1) + "\n", encoding="utf-8")

    def copy_to(self, directory: Path, tags: Mapping[str, dict[str, str]] | None = None, **changes: Any) -> "Bundle":
        """Copy every file to `directory`. `changes` replace fields of `info`; `tags` are added, by component name."""
        for file in filter(Path.is_file, list(self.directory.rglob("*"))):
            _copy_file(file, directory / file.relative_to(self.directory))
        copy = Bundle(directory, BundleInfo.model_validate(self.info.model_dump() | changes))
        for name, component in copy.info.components.items():
            component.tags |= (tags or {}).get(name, {})
        copy.write_info()
        return copy


def assemble_bundle(sources: Mapping[str, Bundle], output_directory: Path) -> Bundle:
    """Write a bundle that takes each independent component, by name, from its bundle in `sources`."""
    components: dict[str, Component] = {}
    for name in sorted(sources, key=DETECTOR.__ne__):
        components |= (selected := sources[name].info.select_components(name))
        for path in (path for component in selected.values() for path in component.files):
            _copy_file(sources[name].directory / path, output_directory / path)

    def combine_hashes(hashes: list[str]) -> str:
        return hashes[0] if len(hashes) == 1 else compute_digest(*hashes)

    info = BundleInfo(
        detector=sources[DETECTOR].get_detector_info() if DETECTOR in sources else None,
        components=components,
        demo=any(component.demo for component in components.values()),
        data_hash=combine_hashes([component.data_hash for component in components.values()]),
        code_hash=combine_hashes([component.code_hash for component in components.values()]),
        trained_on=sorted({digest for component in components.values() for digest in component.trained_on}),
    )
    bundle = Bundle(output_directory, info)
    bundle.write_info()
    return bundle


def read_model_info(file: Path) -> ModelInfo:
    """Read the metadata of a detector's weights file, without importing torch."""
    from safetensors import SafetensorError, safe_open  # not installed in a bento

    try:
        with safe_open(file, "numpy") as weights:
            return _parse_info(ModelInfo, (weights.metadata() or {})[METADATA_KEY], file)
    except (OSError, SafetensorError, KeyError) as error:
        raise LookoutError(f"{file}: not a model that Fire Lookout trained") from error


def _parse_info[Info: BaseModel](schema: type[Info], text: str | bytes, file: Path) -> Info:
    try:
        fields = json.loads(text)
        if fields["format_version"] > schema.model_fields["format_version"].default:
            raise LookoutError(f"{file}: made by a newer Fire Lookout; upgrade to open it")
        return schema.model_validate(fields)
    except (ValueError, KeyError, TypeError) as error:
        raise LookoutError(f"{file}: damaged, or not from Fire Lookout") from error


def _copy_file(source: Path, destination: Path) -> None:
    """Copy the content alone: a file in DVC's cache may be a read-only link."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, destination)
