"""Everything that decides how one model is trained. Free of torch, so that settings load quickly."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Protocol, Self

from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, field_validator

from fire_core.data.sample import Sample
from fire_core.errors import BackboneUnavailableError
from fire_core.fingerprint import compute_digest
from fire_core.models.backbone_weights import find_backbone_weights
from fire_core.models.spec import ARCHITECTURES, NetworkSpec
from fire_core.training.input_size import INPUT_SIZES, choose_input_size
from fire_core.vision.detections import Suppression
from fire_core.vision.images import STRIDE
from fire_core.vision.retinex import EnhancementPolicy

GROWTH_FRACTION = 0.75  # of the epochs; the rest train at the full size

Optimizer = Literal["muon", "adamw", "sgd"]
Device = Literal["auto", "cpu", "cuda"]
TrainingPrecision = Literal["auto", "float32", "bfloat16", "float16"]


class TrainerSettings(Protocol):
    """The fields of a recipe that the training loop reads. Not a base class: blocks depend on Recipe's field order."""

    @property
    def epochs(self) -> int: ...
    @property
    def batch(self) -> int: ...
    @property
    def optimizer(self) -> Optimizer: ...
    @property
    def learning_rate(self) -> float: ...
    @property
    def weight_decay(self) -> float: ...
    @property
    def device(self) -> Device: ...
    @property
    def precision(self) -> TrainingPrecision: ...
    @property
    def compile(self) -> bool | None: ...
    @property
    def stream(self) -> bool | None: ...

    def model_copy(self, *, update: dict[str, Any]) -> Self: ...


class Recipe(NetworkSpec):
    # The long side of the network's input. `resolve_size` replaces "auto" with a size that suits the boxes.
    size: Annotated[int, Field(ge=64, le=2048, multiple_of=32)] | Literal["auto"] = 640
    enhancement: EnhancementPolicy = "when_dark"
    soft_nms: bool | None = None
    nms_iou: float = Field(0.5, gt=0, le=1)  # for hard NMS; Soft-NMS has no such limit

    epochs: int = Field(100, ge=1)
    grow_from: float = Field(1, ge=0.25, le=1)  # the fraction of `size` that the first epoch trains at
    batch: int = Field(16, ge=1)  # over all processes
    optimizer: Optimizer = "muon"
    learning_rate: float = Field(0.004, gt=0)
    weight_decay: float = Field(0.05, ge=0)
    backbone_weights: str = "download"  # `download`, `random`, or a directory
    backbone_rate: float = Field(0.3, gt=0)  # a pretrained backbone's fraction of the learning rate
    distil: float = Field(0, ge=0)  # the weight of the loss for differing from `backbone`'s features

    mosaic: float = Field(0.85, ge=0, le=1)  # the fraction of the run, from its start, that trains on mosaics
    zoom: float = Field(0.5, ge=0, lt=1)
    shift: float = Field(0.1, ge=0, le=0.5)
    hue: float = Field(0.015, ge=0, le=0.5)
    saturation: float = Field(0.7, ge=0, le=1)
    value: float = Field(0.4, ge=0, le=1)

    seed: int = Field(0, ge=0, lt=2**32)
    device: Device = "auto"
    precision: TrainingPrecision = "auto"
    compile: bool | None = None  # None: on a GPU, where the run is long enough to save time
    stream: bool | None = None  # None: where the images do not fit on the device

    @field_validator("size", mode="wrap")
    @classmethod
    def _validate_size(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        try:
            return validate(value)
        except ValidationError as error:  # it has one message for each member of the union
            raise ValueError("must be auto, or a multiple of 32 from 64 to 2048") from error

    def resolve_size(self, train_samples: Iterable[Sample]) -> Self:
        """Return this recipe with a numeric `size`. An automatic size starts its growth as if it were the smallest."""
        if self.size != "auto":
            return self
        size = choose_input_size(train_samples)
        return self.model_copy(update={"size": size, "grow_from": max(0.25, self.grow_from * INPUT_SIZES[0] / size)})

    @property
    def input_size(self) -> int:
        """The numeric `size` of a recipe that `resolve_size` returned."""
        if self.size == "auto":
            raise ValueError("size is auto; call resolve_size first")
        return self.size

    def get_backbone_directory(self) -> Path | None:
        return None if self.backbone_weights == "download" else Path(self.backbone_weights).expanduser()

    @property
    def starts_from_darknet(self) -> bool:
        """Whether `backbone` names a pretrained copy of this architecture's own backbone."""
        return self.architecture in ("yolov5", "sps-yolov5") and self.backbone.startswith("cs3darknet_focus_")

    @property
    def uses_backbone_weights(self) -> bool:
        """Whether training loads `backbone`'s pretrained weights, into the network or into a teacher."""
        has_use = ARCHITECTURES[self.architecture].has_encoder or self.starts_from_darknet or self.distil > 0
        return has_use and self.backbone_weights != "random"

    def digest_backbone_weights(self) -> str:
        """Return the digest of those weights, downloading them if necessary, or "" if unused or unavailable."""
        if not self.uses_backbone_weights:
            return ""
        try:
            return compute_digest(find_backbone_weights(self.backbone, self.get_backbone_directory()).read_bytes())
        except BackboneUnavailableError:
            return ""

    def compute_epoch_size(self, epoch: int) -> int:
        """Return the image size of `epoch`. Early epochs learn about as much from small images, and cost less."""
        growth = min(1, epoch / growth_epochs) if (growth_epochs := int(GROWTH_FRACTION * self.epochs)) else 1
        return max(64, round(self.input_size * (self.grow_from + (1 - self.grow_from) * growth) / STRIDE) * STRIDE)

    def get_suppression(self) -> Suppression:
        return Suppression(soft=self.uses("soft_nms"), iou=self.nms_iou)
