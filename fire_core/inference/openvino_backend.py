"""Run ONNX graphs on a CPU, with OpenVINO."""

import os
import threading
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fire_core.errors import LookoutError
from fire_core.inference.bundle import Precision
from fire_core.inference.file_names import INT8_FILES, ONNX_FILE

MAX_COMPILED_SHAPES = 16  # a camera has one, and a directory of photos about a dozen

# Without these, bfloat16 is emulated, and sums of products with 8-bit weights overflow.
_CPU_FLAGS = {"bfloat16": {"avx512_bf16"}, "int8": {"avx512_vnni", "avx_vnni"}, "int7": {"avx2"}}


class CompiledGraph:
    """A graph that is compiled for each shape of its inputs at first use. Thread-safe.

    With a static shape it runs up to a third faster, since whatever depends on the shape alone is constant-folded.
    """

    def __init__(self, graph: Any, real_type: str = "f32") -> None:
        self._get_request = lru_cache(MAX_COMPILED_SHAPES)(lambda shapes: _StaticShapeRequest(graph.clone(), real_type))
        self._cache_lock = threading.Lock()

    def __call__(self, *inputs: NDArray[Any]) -> list[NDArray[np.float32]]:
        """Return the graph's outputs. Neither they nor `inputs` have a batch axis."""
        with self._cache_lock:
            request = self._get_request(tuple(array.shape for array in inputs))
        return request([array[None] for array in inputs])


class OpenVinoBackend(CompiledGraph):
    """A detector's graph, pruned to `outputs`, so that the segmentation head runs only if masks are requested."""

    def __init__(self, directory: Path, outputs: Sequence[str], precision: Precision = "float32") -> None:
        self.precision, real_type = resolve_precision(precision)
        super().__init__(read_graph(directory / get_graph_files(self.precision)[0], outputs), real_type)


class _StaticShapeRequest:
    def __init__(self, graph: Any, real_type: str) -> None:
        self._graph, self._real_type = graph, real_type
        self._request: Any = None
        self._lock = threading.Lock()  # per shape, so that compiling one blocks no other

    def __call__(self, inputs: list[NDArray[Any]]) -> list[NDArray[np.float32]]:
        with self._lock:
            if self._request is None:
                self._graph.reshape({index: list(array.shape) for index, array in enumerate(inputs)})
                self._request = compile_graph(self._graph, self._real_type)
            return [output[0] for output in self._request.infer(inputs, share_inputs=True).to_tuple()]


def resolve_precision(requested: Precision) -> tuple[Precision, str]:
    """Return the precision that runs on this CPU, and OpenVINO's type for the layers that are not quantized."""
    precision = requested if is_precision_supported(requested) else "float32"
    # Always explicit: OpenVINO's default varies with the CPU, and the model must be served as it was scored.
    return precision, "bf16" if precision != "float32" and is_precision_supported("bfloat16") else "f32"


def get_graph_files(precision: Precision) -> tuple[str, ...]:
    """Return the names of the files that hold a detector's graph at `precision`."""
    return INT8_FILES if precision in ("int7", "int8") else (ONNX_FILE,)


@cache
def is_precision_supported(precision: Precision) -> bool:
    """Return whether this CPU has the instructions for `precision`."""
    cpu_info = Path("/proc/cpuinfo")
    flags = cpu_info.read_text().split() if cpu_info.exists() else []
    return precision == "float32" or not _CPU_FLAGS[precision].isdisjoint(flags)


def read_graph(file: Path, outputs: Sequence[str]) -> Any:
    """Read the subgraph that computes `outputs`."""
    try:
        graph = _get_core().read_model(file)
    except RuntimeError as error:
        raise LookoutError(f"{file}: not a readable model file") from error
    return import_openvino().Model([graph.output(name).get_node() for name in outputs], graph.get_parameters())


def compile_graph(graph: Any, real_type: str) -> Any:
    """Compile `graph` for low latency on the CPU, and return an inference request."""
    options = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": real_type,
        "ENABLE_CPU_PINNING": False,  # pinned threads of two processes would share the same cores
    }
    return _get_core().compile_model(graph, "CPU", options).create_infer_request()


@cache
def _get_core() -> Any:
    """Return the one Core. Freeing it would free its thread's signal stack, and a signal would then crash."""
    return import_openvino().Core()


def import_openvino() -> Any:
    """Import OpenVINO with telemetry disabled. By default it reports each import to an analytics service."""
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    import openvino

    return openvino
