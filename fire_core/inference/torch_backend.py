"""Run a bundle's weights with torch: on a GPU, as CUDA graphs for each shape of frame."""

import threading
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import grid_sample, pad

from fire_core.errors import LookoutError
from fire_core.inference.file_names import WEIGHTS_FILE
from fire_core.inference.openvino_backend import MAX_COMPILED_SHAPES
from fire_core.inference.torch_model import OUTPUT_NAMES, InferenceModel, fold_batch_norms, load_network
from fire_core.vision.images import PAD_GREY, STRIDE, Image
from fire_core.vision.retinex import (
    BIN_WIDTH,
    BINS,
    LEVEL_STEP,
    BilateralGrid,
    EnhancementPolicy,
    compute_darkness,
    compute_gain,
)

WARM_UP_RUNS = 3  # in which cuDNN picks its kernels, which it cannot do during a capture

_CUDA_LOCK = threading.Lock()  # a process can capture one graph at once, and other CUDA calls invalidate it


class TorchBackend:
    def __init__(self, directory: Path, outputs: Sequence[str], device: str) -> None:
        if device == "cuda" and not torch.cuda.is_available():
            raise LookoutError("device cuda: torch finds no GPU")
        network = load_network(directory / WEIGHTS_FILE)
        fold_batch_norms(network)
        model = InferenceModel(network, "masks" in outputs).requires_grad_(False)
        for module in model.modules():
            if device == "cuda" and isinstance(module, torch.nn.Conv2d):
                module.half()  # once, or autocast would cast every weight for every frame
        with _CUDA_LOCK:
            model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._directory, self._outputs = directory, outputs
        # Two graphs, since many shapes of frame pad to one, and the network is by far the slower to capture.
        self._get_preprocessing = lru_cache(MAX_COMPILED_SHAPES)(partial(_capture_preprocessing, device))
        self._get_network = lru_cache(MAX_COMPILED_SHAPES)(partial(_capture_network, model, outputs, device))

    def __call__(self, frame: Image, policy: EnhancementPolicy = "off") -> list[NDArray[np.float32]]:
        """Enhance and pad `frame` on the device, and return the network's outputs."""
        pixels = torch.from_numpy(frame.copy())  # torch takes no view that is reversed or read-only
        with _CUDA_LOCK, torch.no_grad():
            (padded,) = self._get_preprocessing(frame.shape, policy)(pixels)
            results = [output[0].cpu().numpy() for output in self._get_network(padded.shape)(padded)]
        for name, result in zip(self._outputs, results, strict=True):
            if not np.isfinite(result).all():  # NaN passes no threshold, so it would read as "no fire"
                raise LookoutError(
                    f"{self._directory}: its {name} are not finite, as when float16 overflows; use the CPU"
                )
        return results


class _StaticShapeFunction:
    """A function of bytes of one shape. On a GPU it is a CUDA graph, whose next call overwrites its outputs."""

    def __init__(self, function: Callable[[Tensor], list[Tensor]], shape: tuple[int, ...], device: str) -> None:
        self._function = function  # also keeps alive the tensors that the graph reads
        self._input = torch.zeros(shape, dtype=torch.uint8, device=device)
        if not self._input.is_cuda:
            return
        torch.backends.cudnn.benchmark = True
        self._graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(WARM_UP_RUNS):
                function(self._input)
        # Gives this graph a workspace of its own. A shared one is freed with the first graph that is dropped.
        torch._C._cuda_clearCublasWorkspaces()
        with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
            self._outputs = function(self._input)

    def __call__(self, image: Tensor) -> list[Tensor]:
        self._input.copy_(image)
        if not self._input.is_cuda:
            return self._function(self._input)
        self._graph.replay()
        return self._outputs


def _capture_preprocessing(device: str, shape: tuple[int, ...], policy: EnhancementPolicy) -> _StaticShapeFunction:
    enhance, (bottom, right) = TorchRetinex(shape, policy, device), (-side % STRIDE for side in shape[:2])
    return _StaticShapeFunction(
        lambda image: [pad(enhance(image), (0, 0, 0, right, 0, bottom), value=PAD_GREY)], shape, device
    )


def _capture_network(
    model: InferenceModel, outputs: Sequence[str], device: str, shape: tuple[int, ...]
) -> _StaticShapeFunction:
    def run_network(image: Tensor) -> list[Tensor]:
        with torch.autocast("cuda", torch.float16, image.is_cuda, cache_enabled=False):
            results = model(image[None])
        return [results[OUTPUT_NAMES.index(name)].float() for name in outputs]

    return _StaticShapeFunction(run_network, shape, device)


class TorchRetinex:
    """`enhance_image` to within a grey level, for one shape. It never synchronises, so a CUDA graph can capture it."""

    def __init__(self, shape: tuple[int, ...], policy: EnhancementPolicy, device: str) -> None:
        as_tensor = partial(torch.as_tensor, device=device)
        self._policy, self._grid = policy, (grid := BilateralGrid(shape[:2], as_tensor))
        self._first_bins = as_tensor(grid.get_bin_offsets(shape[0]))
        self._x, self._y = (
            _normalize_coordinates(as_tensor(grid.x), grid.columns),
            _normalize_coordinates(as_tensor(grid.y), grid.rows)[:, None],
        )

    def __call__(self, image: Tensor) -> Tensor:
        if self._policy == "off":
            return image
        brightness = image.amax(2)
        value = brightness.float()
        # In daylight the strength is 0, and every gain exactly 1.
        strength = 1.0 if self._policy == "always" else compute_darkness(value.mean(), torch)
        grid_logs = self._grid.compute_log_illumination(
            self._grid.sum_by_level(self._compute_histograms(brightness, value)), torch
        )
        coordinates = torch.stack(
            torch.broadcast_tensors(self._x, self._y, _normalize_coordinates(value / LEVEL_STEP, len(grid_logs))), 2
        )
        log_illumination = grid_sample(
            grid_logs[None, None], coordinates[None, None], padding_mode="border", align_corners=False
        )[0, 0, 0]
        return (image * compute_gain(value, log_illumination, strength, torch)[..., None]).round().clamp(max=255).byte()

    def _compute_histograms(self, brightness: Tensor, value: Tensor) -> Tensor:
        """Return each bin's sum and count. `bincount` would synchronise; sums of integers are exact in any order."""
        index = (self._first_bins + brightness // BIN_WIDTH).view(1, -1).expand(2, -1)
        weights = torch.stack([value, torch.ones_like(value)]).view(2, -1)
        return value.new_zeros(2, self._grid.rows * self._grid.columns * BINS).scatter_add_(1, index, weights)


def _normalize_coordinates(index: Tensor, count: int) -> Tensor:
    """Map indices along an axis of `count` entries to -1..1, as `grid_sample` expects."""
    return index * (2 / count) + (1 / count - 1)
