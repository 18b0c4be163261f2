"""`lookout doctor`."""

import os
import shutil
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import typer

from fire_core.errors import LookoutError
from pipelines.cli.options import AsJson
from pipelines.output import print_json, print_line

if TYPE_CHECKING:
    from fire_core.training.device import Hardware

_TRAINING_PACKAGES = ("torch", "timm", "dvc", "prefect", "mlflow", "bentoml")
_GIGABYTE = 2**30


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["ok", "unavailable", "warning", "failed"]  # "unavailable" is a normal absence, such as of a GPU
    detail: str


def check_machine(as_json: AsJson = False) -> None:
    """Try what this machine can do: inference, GPU, precisions, disk and backbone download. Exits 1 on a fault."""
    checks = []
    for check in _run_checks():
        checks.append(check)
        if not as_json:
            print_line(f"{check.name:<12} {check.status:<12} {check.detail}")
    has_failure = any(check.status == "failed" for check in checks)
    if as_json:
        print_json({"ok": not has_failure, "checks": [asdict(check) for check in checks]})
    raise typer.Exit(int(has_failure))


def _run_checks() -> Iterator[Check]:
    yield _check_disk()
    yield _check_inference()
    versions = {name: _get_version(name) for name in _TRAINING_PACKAGES}
    if missing := [name for name, installed in versions.items() if not installed]:
        yield Check("training", "unavailable", f"not installed: {', '.join(missing)}")
    else:
        yield Check("training", "ok", ", ".join(f"{name} {installed}" for name, installed in versions.items()))
    if versions["torch"] and versions["timm"]:
        yield from _check_training_device()
        yield _check_backbone()


def _get_version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _check_disk() -> Check:
    import tempfile

    from pipelines.workspace.disk import is_disk_space_low, require_min_free_space

    try:
        require_min_free_space()
        with tempfile.TemporaryFile(dir=".", buffering=0) as file:
            file.write(b"\0")
            os.fsync(file.fileno())
    except (LookoutError, OSError) as error:
        return Check(
            "disk", "failed", f"cannot write to {Path.cwd()}: {getattr(error, 'strerror', 'the disk is full')}"
        )
    detail = f"{shutil.disk_usage('.').free / _GIGABYTE:,.1f} GB free in {Path.cwd()}"
    return Check("disk", "warning" if is_disk_space_low() else "ok", detail)


def _check_inference() -> Check:
    from importlib import import_module

    import numpy as np

    from fire_core.inference.openvino_backend import CompiledGraph, import_openvino, is_precision_supported

    try:
        openvino, operations = import_openvino(), import_module("openvino.opset13")
        matrix = operations.parameter([1, 2, 2], np.float32)
        graph = openvino.Model([operations.matmul(matrix, matrix, False, False)], [matrix])
        (product,) = CompiledGraph(graph)(np.array([[1, 2], [3, 4]], np.float32))
    except (ImportError, RuntimeError) as error:
        return Check("inference", "failed", f"OpenVINO: {' '.join(str(error).split())}")
    if product.tolist() != [[7, 10], [15, 22]]:
        return Check("inference", "failed", "OpenVINO computed a wrong matrix product")
    precisions = ", ".join(name for name in ("float32", "bfloat16", "int8") if is_precision_supported(name))
    return Check("inference", "ok", f"OpenVINO {version('openvino')} on {os.process_cpu_count()} cores: {precisions}")


def _check_training_device() -> Iterator[Check]:
    import torch

    from fire_core.training.device import find_gpu_fault, select_hardware
    from fire_core.training.recipe import Recipe

    fault = find_gpu_fault()
    has_gpu = not fault and torch.cuda.is_available()
    if fault:
        yield Check("gpu", "failed", f"{fault}; `--preset quick` trains on the CPU")
    elif has_gpu:
        properties = torch.cuda.get_device_properties()
        detail = f"{properties.name}, {properties.total_memory / _GIGABYTE:.0f} GB, CUDA {torch.version.cuda}"
        yield Check("gpu", "ok", detail)
    else:
        yield Check("gpu", "unavailable", "none found, so the default preset is quick")
    hardware = select_hardware(Recipe(architecture="scout", device="cuda" if has_gpu else "cpu"))
    yield from _check_precisions(hardware)
    if has_gpu:
        yield from _check_gpu_acceleration(hardware)


def _check_precisions(hardware: Hardware) -> Iterator[Check]:
    from fire_core.training.gpu_probe import PRECISION_TOLERANCES, find_precision_fault

    for dtype in PRECISION_TOLERANCES:
        name, is_default = str(dtype).removeprefix("torch."), dtype == hardware.dtype
        if fault := find_precision_fault(hardware.device, dtype):
            yield Check(name, "failed" if is_default else "unavailable", fault)
        else:
            yield Check(name, "ok", f"training uses {hardware}" if is_default else "correct, and not the default")


def _check_gpu_acceleration(hardware: Hardware) -> Iterator[Check]:
    import torch

    from fire_core.training.gpu_probe import summarize_error
    from fire_core.training.graph_check import STEP_COUNT, find_graph_fault

    if fault := find_graph_fault(hardware):
        yield Check("cuda-graph", "warning", f"training will be slower: {fault}")
    else:
        yield Check("cuda-graph", "ok", f"{STEP_COUNT} training steps match the eager ones")
    if not hardware.can_compile():
        yield Check("compile", "unavailable", "it needs Triton, a C compiler and Python's headers")
        return
    try:
        torch.compile(torch.sin)(torch.ones(8, device=hardware.device)).cpu()
    except RuntimeError as error:
        yield Check("compile", "warning", f"long trainings will be slower: {summarize_error(error)}")
    else:
        yield Check("compile", "ok", "torch.compile built and ran a kernel")


def _check_backbone() -> Check:
    """Find or download the weights that the workspace's models use or, without any models, the default ones."""
    from fire_core.models.backbone_weights import find_backbone_weights
    from fire_core.training.recipe import Recipe
    from pipelines.config.params import load_params

    try:
        recipes = list(load_params().models.values()) or [Recipe(architecture="scout")]
        files = {
            str(find_backbone_weights(recipe.backbone, recipe.get_backbone_directory()))
            for recipe in recipes
            if recipe.uses_backbone_weights
        }
    except LookoutError as error:
        return Check("backbone", "failed", str(error))
    return Check("backbone", "ok", ", ".join(sorted(files)) or "no model uses pretrained weights")
