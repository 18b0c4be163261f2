"""Training a detector: its batches, loss, optional teacher and validation, and the files that a run writes."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from fire_core.data.packs import Pack
from fire_core.data.sample import ALL_CLASSES, Sample
from fire_core.errors import BackboneUnavailableError, LookoutError
from fire_core.evaluation.metrics import score_detections
from fire_core.fingerprint import compute_digest, exclude_from_fingerprint, fingerprint_code
from fire_core.inference.bundle import ModelInfo, read_model_info
from fire_core.inference.file_names import WEIGHTS_FILE
from fire_core.logs import log_message
from fire_core.losses.criterion import compute_losses
from fire_core.models.network import Network, RawOutput
from fire_core.training.augment import NOISE_SIZE, augment_batch
from fire_core.training.checkpoint import Checkpoint, EpochMetrics
from fire_core.training.device import Hardware
from fire_core.training.loader import TILE_COUNT, ImageLoader
from fire_core.training.optimizers import compute_progress
from fire_core.training.recipe import Recipe
from fire_core.training.task import Task
from fire_core.training.trainer import EpochCallback, train_task
from fire_core.training.weights import build_initial_network
from fire_core.vision.detections import Detections, suppress_non_maxima
from fire_core.vision.drawing import build_contact_sheet, draw_detections
from fire_core.vision.images import PAD_GREY, STRIDE, compute_resized_wh, write_image

if TYPE_CHECKING:
    from fire_core.models.layers.encoder import PretrainedEncoder

MAX_VALIDATION_IMAGES = 1000
PREVIEW_IMAGE_COUNT = 16
# Training pixels from which compilation saves more time than it takes: about 40 s for the augmentation and the loss,
# and 70 s more for the network.
MIN_PIXELS_TO_COMPILE_LOSS, MIN_PIXELS_TO_COMPILE_NETWORK = 150_000 * 640**2, 600_000 * 640**2


def train_detector(
    recipe: Recipe,
    train_samples: Sequence[Sample],
    val_samples: Sequence[Sample],
    pack_directory: Path,
    output_directory: Path,
    checkpoint_directory: Path,
    parent: Path | None = None,
    *,
    demo: bool = False,
    on_epoch: EpochCallback | None = None,
) -> None:
    """Write model.safetensors (the last epoch's EMA) and history.csv to `output_directory`.

    `pack_directory` holds the pixels of both splits. `parent` is an earlier model.safetensors to start from.
    An interrupted run resumes from its checkpoint. `on_epoch` receives each new row of the history.
    """
    if not any(len(sample.ground_truth) for sample in train_samples):
        raise LookoutError("the train split has no labelled smoke or fire; add a source with labels")
    recipe = recipe.resolve_size(train_samples)
    inherited_digests = set(read_model_info(parent).trained_on) if parent else set()
    val_samples = [sample for sample in val_samples if sample.digest not in inherited_digests]
    val_samples = val_samples[:: max(1, -(-len(val_samples) // MAX_VALIDATION_IMAGES))]
    checkpoint = Checkpoint(checkpoint_directory, _compute_checkpoint_key(recipe, train_samples, parent))
    build_task = partial(DetectionTask, train_samples, val_samples, Pack(pack_directory), parent)
    result = train_task(build_task, recipe, checkpoint, on_epoch)
    if result is None:
        return

    has_mask_loss = "mask_loss" in result.history[-1]
    info = ModelInfo(
        network=recipe.get_network_spec().model_dump(),
        size=recipe.input_size,
        enhancement=recipe.enhancement,
        suppression=recipe.get_suppression(),
        mask_classes=sorted({c for s in train_samples if s.mask and has_mask_loss for c in s.mask.classes}),
        trained_on=sorted(inherited_digests | {sample.digest for sample in train_samples}),
        demo=demo,
    )
    result.write_files(info, output_directory / WEIGHTS_FILE)


class DetectionTask(Task):
    network: Network

    def __init__(
        self,
        train_samples: Sequence[Sample],
        val_samples: Sequence[Sample],
        pack: Pack,
        parent: Path | None,
        recipe: Recipe,
        hardware: Hardware,
        history: list[EpochMetrics],
    ) -> None:
        self._val_samples, self._recipe, self._hardware = val_samples, recipe, hardware
        self.network = build_initial_network(recipe, train_samples, parent, resuming=bool(history))
        rank_batch = recipe.batch // hardware.world_size
        self.loader = ImageLoader(train_samples, pack, recipe.input_size, rank_batch, hardware, recipe.stream)
        if parent is None:  # a class without any box would get no gradient, so nothing would keep its scores low
            boxed_classes = {c for sample in train_samples for c in sample.ground_truth.class_ids.tolist()}
            self.loader.labels.labelled[:, [c for c in ALL_CLASSES if c not in boxed_classes]] = True
        self.has_masks = self.network.segmenter is not None and any(s.mask and s.mask.classes for s in train_samples)
        if self.network.segmenter is not None:
            self.network.segmenter.requires_grad_(self.has_masks)
        # A parent was distilled already, and a run that started without a teacher resumes without one.
        uses_teacher = "distil_loss" in history[0] if history else parent is None
        teacher = _build_teacher(recipe, self.network, resuming=bool(history)) if uses_teacher else None
        self.module = _TrainingModule(self.network, teacher)

        self.is_streaming = self.loader.is_streaming
        self.steps_per_epoch = -(-len(train_samples) // recipe.batch)
        self.description = (
            f"{recipe.architecture} at {recipe.input_size} px ({len(train_samples):,} images"
            f"{', streamed' * self.is_streaming})"
        )
        branches = (branch for part in self.network.head.children() for branch in part.children())
        self.output_weights = [list(branch.parameters())[-2] for branch in branches]

        self._size = recipe.input_size  # of the current epoch's batches
        self.compiles_module = self._should_compile(MIN_PIXELS_TO_COMPILE_NETWORK)
        self.is_compiled = self._should_compile(MIN_PIXELS_TO_COMPILE_LOSS)
        self._augment_batch, self._compute_losses = (
            torch.compile(function, dynamic=False) if self.is_compiled else function
            for function in cast(list[Callable[..., Any]], [augment_batch, compute_losses])
        )

    def get_learning_rate_scale(self, parameter_name: str) -> float:
        is_encoder = parameter_name.startswith("network.backbone.pretrained.")
        return self._recipe.backbone_rate if is_encoder and self._recipe.backbone_weights != "random" else 1.0

    def start_epoch(self, epoch: int, ema_model: nn.Module) -> int:
        self._size = self._recipe.compute_epoch_size(epoch)
        return self._size

    def iterate_inputs(self, epoch: int) -> Iterator[tuple[Tensor, ...]]:
        """Yield (tiles, noise, use_mosaic). Random values are drawn for the whole batch, then sharded by rank."""
        recipe, hardware, shape = self._recipe, self._hardware, (self.steps_per_epoch, self._recipe.batch)
        rng = np.random.default_rng([recipe.seed, epoch])
        order = np.resize(rng.permutation(len(self.loader.samples)), shape)  # wraps to fill the last batch
        partners = rng.random((*shape, TILE_COUNT - 1))
        noise = rng.random((*shape, NOISE_SIZE), np.float32) * 2 - 1
        rank_order, rank_partners, rank_noise = (
            torch.from_numpy(values[:, hardware.rank :: hardware.world_size].copy())
            for values in (order, partners, noise)
        )
        use_mosaic = compute_progress(epoch, recipe.epochs, self.steps_per_epoch) <= recipe.mosaic
        tiles = self.loader.iterate_tiles(rank_order, rank_partners)
        return zip(tiles, rank_noise.to(hardware.device), use_mosaic.to(hardware.device), strict=True)

    def compute_losses(self, forward: Callable[..., Any], *inputs: Tensor) -> dict[str, Tensor]:
        loader, recipe = self.loader, self._recipe
        # The smaller sizes of `grow_from` last too few steps to compile, and would exhaust the recompile limit.
        with torch.compiler.set_stance("default" if self._size == recipe.input_size else "force_eager"):
            images, targets = self._augment_batch(
                loader.pixels, loader.labels, *inputs, self._size, recipe, loader.max_boxes, self.has_masks
            )
            output, teacher_losses = forward(images, self.has_masks)
            return self._compute_losses(self.network, output, targets) | teacher_losses

    @exclude_from_fingerprint
    @torch.no_grad()
    def validate(self, ema_model: nn.Module) -> dict[str, float]:
        """Return val mAP50, for the training curve only: every decision uses the exported model's metrics."""
        recipe, hardware, network = self._recipe, self._hardware, cast(Network, ema_model)
        if not any(len(sample.ground_truth) for sample in self._val_samples):
            return {}
        # Sorted by shape, so that batches need less padding.
        samples = sorted(self._val_samples, key=lambda sample: compute_resized_wh(sample.size_wh, recipe.input_size))
        detections = []
        for start in range(0, len(samples), recipe.batch):
            batch = samples[start : start + recipe.batch]
            frames = [self.loader.pack.read_record(sample)[..., :3] for sample in batch]
            # cuDNN tunes its kernels for every new shape, so a GPU gets a single one.
            height, width = (
                (recipe.input_size,) * 2 if hardware.is_gpu else np.max([f.shape[:2] for f in frames], axis=0)
            )
            padded = np.full((len(frames), height + -height % STRIDE, width + -width % STRIDE, 3), PAD_GREY, np.uint8)
            for slot, frame in zip(padded, frames, strict=True):
                slot[: frame.shape[0], : frame.shape[1]] = frame
            with hardware.autocast():
                output = network(torch.from_numpy(padded).to(hardware.device).permute(0, 3, 1, 2) / 255)
            boxes, scores = (tensor.cpu().numpy() for tensor in network.head.decode(output.levels))
            for sample, xyxy, class_scores in zip(batch, boxes, scores, strict=True):
                kept = suppress_non_maxima(xyxy, class_scores, recipe.get_suppression(), floor=0.005)
                detections.append(
                    kept.rescale_boxes(compute_resized_wh(sample.size_wh, recipe.input_size), sample.size_wh)
                )
        return {"val_map50": score_detections(samples, detections)["map50"]}

    def _should_compile(self, min_pixel_count: int) -> bool:
        recipe = self._recipe
        if recipe.compile is not None:
            return recipe.compile
        full_size_epochs = sum(recipe.compute_epoch_size(epoch) == recipe.input_size for epoch in range(recipe.epochs))
        pixel_count = full_size_epochs * len(self.loader.samples) * recipe.input_size**2 / self._hardware.world_size
        return pixel_count >= min_pixel_count and self._hardware.can_compile()


def draw_training_batch(recipe: Recipe, samples: Sequence[Sample], pack_directory: Path, file: Path) -> None:
    """Write an image of one augmented batch with its boxes and masks."""
    recipe = recipe.resolve_size(samples)
    rng, count = np.random.default_rng(recipe.seed), PREVIEW_IMAGE_COUNT
    selected = [samples[index] for index in rng.integers(len(samples), size=count * TILE_COUNT)]
    hardware = Hardware(torch.device("cpu"), torch.float32)
    loader = ImageLoader(selected, Pack(pack_directory), recipe.input_size, count, hardware, stream=False)
    tiles = torch.arange(len(selected)).view(1, count, TILE_COUNT).expand(2, -1, -1)
    noise = torch.from_numpy(rng.random((count, NOISE_SIZE), np.float32) * 2 - 1)
    use_mosaic, has_masks = torch.tensor(recipe.mosaic > 0), recipe.uses("segmentation")
    images, targets = augment_batch(
        loader.pixels, loader.labels, tiles, noise, use_mosaic, recipe.input_size, recipe, loader.max_boxes, has_masks
    )
    drawn_images = []
    for index, image in enumerate(images):
        present = targets.is_valid[index]
        ground_truth = Detections.from_arrays(targets.xyxy[index, present], targets.class_ids[index, present])
        masks = None
        if targets.masks is not None and targets.has_mask_label is not None:
            masks = (targets.masks[index] & targets.has_mask_label[index]).numpy()
        drawn_images.append(
            draw_detections((image.permute(1, 2, 0) * 255).byte().numpy(), ground_truth, masks, show_scores=False)
        )
    write_image(file, build_contact_sheet(drawn_images))


class _Teacher(nn.Module):
    """A frozen encoder, and a learned projection from each student feature map to its own. Neither is exported."""

    def __init__(self, encoder: "PretrainedEncoder", student_channels: list[int], loss_weight: float) -> None:
        super().__init__()
        self.encoder, self.loss_weight = encoder, loss_weight
        encoder.freeze()
        channel_pairs = zip(student_channels, encoder.channels, strict=True)
        self.projections = nn.ModuleList(nn.Conv2d(student, teacher, 1) for student, teacher in channel_pairs)

    def forward(self, images: Tensor, student_features: list[Tensor]) -> Tensor:
        """Return the weighted cosine distance between the projected student features and the encoder's."""
        with torch.no_grad():
            # Centred, because a constant output could match the mean.
            targets = [level.float() - level.float().mean((0, 2, 3), keepdim=True) for level in self.encoder(images)]
        similarities = [
            torch.cosine_similarity(project(features).float(), target, 1).mean()
            for project, features, target in zip(self.projections, student_features, targets, strict=True)
        ]
        return self.loss_weight * (1 - torch.stack(similarities)).sum()


class _TrainingModule(nn.Module):
    """The network and its teacher, as the single module that DistributedDataParallel requires."""

    def __init__(self, network: Network, teacher: _Teacher | None) -> None:
        super().__init__()
        self.network, self.teacher = network, teacher

    def forward(self, images: Tensor, masks: bool) -> tuple[RawOutput, dict[str, Tensor]]:
        output = self.network(images, masks)
        return output, {} if self.teacher is None else {"distil": self.teacher(images, output.backbone_maps)}


def _build_teacher(recipe: Recipe, network: Network, *, resuming: bool) -> _Teacher | None:
    """Return the recipe's teacher, or None if it has none or the download fails. A checkpoint includes its weights."""
    if not (recipe.distil and recipe.uses_backbone_weights):
        return None
    from fire_core.models.layers.encoder import PretrainedEncoder  # importing timm takes seconds

    encoder = PretrainedEncoder(recipe.backbone)
    try:
        if not resuming:
            encoder.load_weights(recipe.get_backbone_directory())
    except BackboneUnavailableError as error:
        log_message(f"Training {recipe.architecture} without a teacher: {error}")
        return None
    with torch.no_grad():
        channels = [level.shape[1] for level in network.eval().backbone(torch.zeros(1, 3, 64, 64))]
    return _Teacher(encoder, channels, recipe.distil)


def _compute_checkpoint_key(recipe: Recipe, samples: Sequence[Sample], parent: Path | None) -> str:
    """Return a digest of everything that determines the trained weights."""
    code = fingerprint_code(f"{__name__}:{train_detector.__name__}")
    initial_weights = parent.read_bytes() if parent else recipe.digest_backbone_weights()
    labels = (
        compute_digest(
            s.digest, s.ground_truth.xyxy.tobytes(), s.ground_truth.class_ids.tobytes(), repr((s.labelled, s.mask))
        )
        for s in samples
    )
    return compute_digest(recipe.model_dump_json(), code, initial_weights, *labels)
