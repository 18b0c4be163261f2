"""The settings that determine a network's structure. Imports no torch, so that settings load quickly."""

from typing import Literal, NamedTuple, Self

from pydantic import field_validator, model_validator

from fire_core.settings import Settings

_MTL_PARTS = ("hybrid", "dysample", "cga", "segmentation")
_SPS_PARTS = ("sac", "psa")
_SCOUT_PARTS = ("lean",)

Scale = Literal["n", "s", "m"]


class Architecture(NamedTuple):
    """An entry of ARCHITECTURES."""

    builder: str  # "module:function", from a NetworkSpec to a Network
    scale: Scale  # as published
    parts: tuple[str, ...] = ()  # the switches it has, each a field of NetworkSpec
    on: tuple[str, ...] = ()  # the switches that default to true
    has_encoder: bool = False  # whether its backbone is a PretrainedEncoder


ARCHITECTURES = {
    "yolov8": Architecture("fire_core.models.mtl_fsfdet:build", "n", _MTL_PARTS),
    "mtl-fsfdet": Architecture("fire_core.models.mtl_fsfdet:build", "n", _MTL_PARTS, _MTL_PARTS),
    "yolov5": Architecture("fire_core.models.sps_yolov5:build", "m", _SPS_PARTS),
    "sps-yolov5": Architecture("fire_core.models.sps_yolov5:build", "m", _SPS_PARTS, (*_SPS_PARTS, "soft_nms")),
    "scout": Architecture("fire_core.models.scout:build", "n", _SCOUT_PARTS, _SCOUT_PARTS, has_encoder=True),
}


class NetworkSpec(Settings):
    """An architecture, its scale and its switches."""

    architecture: str
    scale: Scale = "n"
    backbone: str = "mobilenetv4_conv_small.e2400_r224_in1k"  # in timm: scout's, YOLOv5's start, or a teacher
    # The papers' additions. None selects the architecture's default.
    hybrid: bool | None = None
    dysample: bool | None = None
    cga: bool | None = None
    segmentation: bool | None = None
    sac: bool | None = None
    psa: bool | None = None
    lean: bool | None = None  # scout's narrow top-down neck, in place of YOLOv8's

    @field_validator("architecture")
    @classmethod
    def _validate_architecture(cls, name: str) -> str:
        if name not in ARCHITECTURES:
            raise ValueError(f"{name!r} is not one of {', '.join(ARCHITECTURES)}")
        return name

    @model_validator(mode="after")
    def _validate_switches(self) -> Self:
        for part in (part for architecture in ARCHITECTURES.values() for part in architecture.parts):
            if getattr(self, part) and part not in ARCHITECTURES[self.architecture].parts:
                raise ValueError(f"{self.architecture} has no switch {part}")
        return self

    def uses(self, switch: str) -> bool:
        """Return the value of `switch`, or the architecture's default if it is unset."""
        value: bool | None = getattr(self, switch)
        return switch in ARCHITECTURES[self.architecture].on if value is None else value

    def get_network_spec(self) -> "NetworkSpec":
        """Return only the NetworkSpec fields of a subclass, such as a recipe."""
        return NetworkSpec(**self.model_dump(include=set(NetworkSpec.model_fields)))

    def scale_channels(self, base_channels: int) -> int:
        """Return `base_channels` times the scale's width multiplier."""
        return int(base_channels * {"n": 0.25, "s": 0.5, "m": 0.75}[self.scale])

    def scale_repeats(self, base_repeats: int) -> int:
        """Return `base_repeats` times the scale's depth multiplier."""
        return round(base_repeats * {"n": 0.33, "s": 0.33, "m": 0.67}[self.scale])
