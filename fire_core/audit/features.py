"""Feature maps of whole images from two frozen pretrained encoders, computed once and stored by image digest."""

from collections.abc import Sequence
from itertools import batched
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import timm
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor
from torch.nn import functional

from fire_core.data.sample import Sample
from fire_core.errors import BackboneUnavailableError
from fire_core.fingerprint import fingerprint_code
from fire_core.logs import log_message, show_progress
from fire_core.models.backbone_weights import find_backbone_weights
from fire_core.models.crop_encoder import load_vision_transformer
from fire_core.storage import open_atomic
from fire_core.vision.images import Image, read_image

GRID_WIDTH, GRID_HEIGHT = 20, 14  # of the fine map; every image is stretched to it
FINE_SHAPE = GRID_HEIGHT, GRID_WIDTH, 160
COARSE_SHAPE = GRID_HEIGHT // 2, GRID_WIDTH // 2, 512

_MOBILENET = "mobilenetv4_conv_small.e2400_r224_in1k"
_MOBILENET_WH = 16 * GRID_WIDTH, 16 * GRID_HEIGHT
_DINOV2_WH = 7 * GRID_WIDTH, 7 * GRID_HEIGHT  # a patch of 14 pixels for each coarse cell
_FINE_LENGTH = int(np.prod(FINE_SHAPE))
_BATCH_SIZE = 8


class FeatureEncoder:
    """MobileNetV4 gives the detail, and DINOv2, at a low resolution, tells smoke from cloud and flames from sunsets."""

    def __init__(self) -> None:
        try:
            self._transformer = load_vision_transformer(_DINOV2_WH[::-1])
            overlay = {"file": str(find_backbone_weights(_MOBILENET, None))}
        except BackboneUnavailableError as error:
            raise BackboneUnavailableError(
                "the audit needs the weights of DINOv2 and MobileNetV4, which could not be downloaded from "
                "huggingface.co; run it once with network access, or copy another machine's ~/.cache/huggingface"
            ) from error
        self._mobilenet = timm.create_model(_MOBILENET, pretrained=True, pretrained_cfg_overlay=overlay).eval()

    @torch.inference_mode()
    def __call__(self, images: Sequence[Image]) -> Tensor:
        """Return a float16 row for each image: its fine map and then its coarse map, flattened."""
        stride8, stride16, stride32 = self._run_mobilenet(images)
        fine = torch.cat([functional.avg_pool2d(stride8, 2), stride16], 1)
        coarse = torch.cat([stride32, self._run_transformer(images)], 1)
        return torch.cat([maps.permute(0, 2, 3, 1).flatten(1) for maps in (fine, coarse)], 1).half()

    def _run_mobilenet(self, images: Sequence[Image]) -> list[Tensor]:
        """Return the maps at strides 8, 16 and 32, the last before its expansion to 960 channels."""
        model: Any = self._mobilenet
        maps = [model.bn1(model.conv_stem(_normalise_images(images, _MOBILENET_WH)))]
        for stage in model.blocks[:4]:
            maps.append(stage(maps[-1]))
        return maps[-3:]

    def _run_transformer(self, images: Sequence[Image]) -> Tensor:
        inputs = _normalise_images(images, _DINOV2_WH)
        return self._transformer.forward_intermediates(inputs, indices=1, norm=True, intermediates_only=True)[0]


def _normalise_images(images: Sequence[Image], size_wh: tuple[int, int]) -> Tensor:
    rgb = np.stack([cv2.resize(image, size_wh, interpolation=cv2.INTER_AREA)[..., ::-1] for image in images]) / 255
    normalised = (rgb - IMAGENET_DEFAULT_MEAN) / IMAGENET_DEFAULT_STD
    return torch.from_numpy(normalised).float().permute(0, 3, 1, 2)


class FeatureCache:
    """A file for each image. Batches are read on demand, so memory does not grow with the number of images."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._code_digest = fingerprint_code(f"{__name__}:{FeatureEncoder.__name__}")

    def update_features(self, samples: Sequence[Sample]) -> None:
        """Make the directory hold exactly the features of `samples`, encoding only those that it lacks."""
        by_path = {self._get_path(sample): sample for sample in samples}
        stored_paths = set(self._directory.glob("*.f16"))
        for stale_path in stored_paths - by_path.keys():
            stale_path.unlink()
        if missing := [sample for path, sample in by_path.items() if path not in stored_paths]:
            encoder = FeatureEncoder()
            log_message(f"Encoding {len(missing):,} images; a later audit encodes only new ones")
            for batch in batched(show_progress(missing, "Encoding images"), _BATCH_SIZE):
                for sample, row in zip(batch, encoder([read_image(sample.image) for sample in batch]), strict=True):
                    with open_atomic(self._get_path(sample)) as file:
                        file.write(row.numpy().tobytes())

    def read_features(self, samples: Sequence[Sample]) -> tuple[Tensor, Tensor]:
        """Return the (N, *FINE_SHAPE) and (N, *COARSE_SHAPE) maps of `samples`."""
        rows = torch.from_numpy(np.stack([np.fromfile(self._get_path(sample), np.float16) for sample in samples]))
        fine, coarse = rows[:, :_FINE_LENGTH].float(), rows[:, _FINE_LENGTH:].float()
        return fine.view(-1, *FINE_SHAPE), coarse.view(-1, *COARSE_SHAPE)

    def _get_path(self, sample: Sample) -> Path:
        return self._directory / f"{sample.digest}-{self._code_digest}.f16"
