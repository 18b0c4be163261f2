"""The verifier's settings. This module imports no torch, so that every command can read them."""

from pathlib import Path

from pydantic import Field

from fire_core.models.backbone_weights import find_backbone_weights
from fire_core.settings import Settings


class VerifierRecipe(Settings):
    encoder: str = "vit_small_patch14_reg4_dinov2.lvd142m"  # a vision transformer in timm
    encoder_weights: str = "download"  # or a directory with model.safetensors
    crop_size: int = Field(84, ge=28, le=518)  # a multiple of the encoder's patch size
    depth: int = Field(12, ge=1)  # how many of the encoder's blocks run
    max_images: int = Field(800, ge=10)  # training images with smoke or fire, and as many without
    weight_decay: float = Field(0.03, gt=0)  # of the head, on standardized features

    def get_weights_directory(self) -> Path | None:
        return None if self.encoder_weights == "download" else Path(self.encoder_weights).expanduser()

    def find_weights(self) -> Path:
        """Return the encoder's weights file, downloading it if necessary, or raise BackboneUnavailableError."""
        return find_backbone_weights(self.encoder, self.get_weights_directory())
