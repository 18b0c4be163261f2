"""Everything that decides how the change model is trained. Imports no torch, so that settings load quickly."""

from typing import Self

from pydantic import Field, model_validator

from fire_core.settings import Settings
from fire_core.training.recipe import Device, Optimizer, TrainingPrecision


class ChangeRecipe(Settings):
    size: int = Field(2048, ge=64, le=8192)  # footage with a longer side is downscaled to it
    width: int = Field(32, ge=16, le=256, multiple_of=8)  # channels of the network

    epochs: int = Field(10, ge=1)
    steps: int = Field(450, ge=1)  # per epoch
    batch: int = Field(32, ge=4)
    optimizer: Optimizer = "muon"
    learning_rate: float = Field(0.004, gt=0)
    weight_decay: float = Field(0.05, ge=0)

    # Fractions of each batch; the rest are negatives. Without boxes, all positives are simulated.
    real: float = Field(0.2, ge=0, le=1)
    simulated: float = Field(0.35, ge=0, le=1)
    transplanted: float = Field(0.4, ge=0, le=1)  # the fraction of `simulated` that is copied from real fires
    hard_negatives: float = Field(0.4, ge=0, le=1)  # the fraction of negatives at the model's own false positives
    disturbances: float = Field(1, ge=0, le=2)  # scales the probability of simulated shadows, flare, fog and so on

    seed: int = Field(0, ge=0, lt=2**32)
    device: Device = "auto"
    precision: TrainingPrecision = "auto"

    @model_validator(mode="after")
    def _check_fractions(self) -> Self:
        if not 0 < self.real + self.simulated < 1:
            raise ValueError(f"real + simulated is {self.real + self.simulated:g}; it must be above 0 and below 1")
        return self

    @property
    def compile(self) -> bool:
        return False

    @property
    def stream(self) -> bool:
        return True
