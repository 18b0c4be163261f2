"""The checks before a GPU run, and `lookout doctor`, on a machine without a working GPU."""

import json
import mmap

import cv2
import numpy as np
import pytest
import torch

from fire_core.errors import LookoutError
from fire_core.training import device, gpu_probe, graph_check
from fire_core.training.device import Hardware, select_hardware
from fire_core.training.memory_errors import is_out_of_memory
from fire_core.training.presets import detect_default_preset

CPU = Hardware(torch.device("cpu"), torch.float32)
NEEDS_NO_GPU = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")


@pytest.fixture
def gpu_without_driver(monkeypatch):
    monkeypatch.setattr(gpu_probe, "_has_gpu_files", lambda: True)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    device._warn_once.cache_clear()


@NEEDS_NO_GPU
def test_unusable_driver_is_never_silent(gpu_without_driver, tiny, monkeypatch, capsys):
    with pytest.raises(LookoutError, match=r"cannot use the NVIDIA GPU \(.+\).*--preset quick"):
        detect_default_preset()
    with pytest.raises(LookoutError, match="cannot use the NVIDIA GPU"):
        select_hardware(tiny(device="cuda"))
    assert not select_hardware(tiny(device="auto")).is_gpu
    assert "Training on the CPU: torch cannot use" in capsys.readouterr().err
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert detect_default_preset() == "quick"


@NEEDS_NO_GPU
def test_visible_gpu_whose_kernels_fail_gives_one_line(tiny, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(device, "find_precision_fault", gpu_probe.find_precision_fault.__wrapped__)
    with pytest.raises(LookoutError, match=r"\Aa test kernel failed on cuda:0 \(.+\); .+\Z"):
        select_hardware(tiny(device="cuda"))


@pytest.mark.parametrize(
    ("name", "capability", "failing_dtype", "expected"),
    [
        ("NVIDIA H100 80GB HBM3", (9, 0), None, torch.bfloat16),
        ("NVIDIA RTX A2000", (8, 6), torch.bfloat16, torch.float16),
        ("Tesla T4", (7, 5), None, torch.float16),
        ("Tesla T4", (7, 5), torch.float16, torch.float32),
        ("NVIDIA GeForce GTX 1660 SUPER", (7, 5), None, torch.float32),
        ("NVIDIA T1000 8GB", (7, 5), None, torch.float32),
        ("NVIDIA GeForce GTX 1080 Ti", (6, 1), None, torch.float32),
    ],
)
def test_precision_is_the_fastest_that_works(name, capability, failing_dtype, expected, tiny, monkeypatch):
    properties = {"is_available": True, "set_device": None, "get_device_name": name}
    for function, value in (properties | {"get_device_capability": capability}).items():
        monkeypatch.setattr(torch.cuda, function, lambda *_, value=value: value)
    for flag in ("benchmark", "allow_tf32"):
        monkeypatch.setattr(torch.backends.cudnn, flag, getattr(torch.backends.cudnn, flag))
    monkeypatch.setattr(device, "find_precision_fault", lambda _, dtype: "NaN" if dtype == failing_dtype else None)
    assert select_hardware(tiny(device="auto")).dtype == expected
    if failing_dtype:
        with pytest.raises(LookoutError, match="set precision to auto"):
            select_hardware(tiny(device="auto", precision=str(failing_dtype).removeprefix("torch.")))


@pytest.mark.parametrize("dtype", gpu_probe.PRECISION_TOLERANCES)
def test_precision_check_passes_correct_kernels_and_fails_nan(dtype, monkeypatch):
    find_fault = gpu_probe.find_precision_fault.__wrapped__
    assert find_fault(CPU.device, dtype) is None
    monkeypatch.setattr(gpu_probe.functional, "silu", lambda x: x * torch.nan)
    assert "differ" in find_fault(CPU.device, dtype)


@pytest.mark.parametrize("has_stale_inputs", [False, True])
def test_graph_check_detects_a_replay_on_stale_inputs(has_stale_inputs, monkeypatch):
    def build_replay(step):
        batches = []

        def replay(schedule_row, *inputs):
            batches.append(inputs)
            step(schedule_row, *(batches[: graph_check.EAGER_STEPS + 1] if has_stale_inputs else batches)[-1])

        replay.is_captured = True
        return replay

    monkeypatch.setattr(graph_check, "GraphedStep", build_replay)
    assert bool(graph_check.find_graph_fault(CPU)) == has_stale_inputs


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("precision", ["auto", "float16", "float32"])
@pytest.mark.parametrize("optimizer", ["muon", "adamw", "sgd"])
def test_graph_check_passes_on_a_gpu(precision, optimizer, tiny):
    assert graph_check.find_graph_fault(select_hardware(tiny(device="cuda", precision=precision)), optimizer) is None


@pytest.mark.parametrize(
    "allocate",
    [
        lambda: torch.empty(2**60, dtype=torch.uint8),
        lambda: np.empty(2**60, np.uint8),
        lambda: cv2.resize(np.zeros((2, 2, 4), np.float64), (2**24, 2**24), interpolation=cv2.INTER_NEAREST),
        lambda: mmap.mmap(-1, 2**60),
    ],
    ids=["torch", "numpy", "opencv", "mmap"],
)
def test_failed_host_allocation_is_recognized(allocate):
    with pytest.raises((RuntimeError, MemoryError, OSError, cv2.error)) as raised:
        allocate()
    assert is_out_of_memory(raised.value)
    assert not is_out_of_memory(RuntimeError("an illegal memory access was encountered"))


@pytest.fixture
def run_doctor(encoder_directory, tmp_path, monkeypatch):
    """Return a function that runs `lookout doctor --json`, and returns its exit status and each check's status."""
    testing = pytest.importorskip("typer.testing")
    from pipelines.cli.main import app

    monkeypatch.chdir(tmp_path)

    def run_command(backbone_weights=encoder_directory):
        model = {"architecture": "scout", "backbone_weights": str(backbone_weights)}
        (tmp_path / "params.yaml").write_text(json.dumps({"models": {"scout": model}}))
        result = testing.CliRunner().invoke(app, ["doctor", "--json"], catch_exceptions=False)
        report = json.loads(result.stdout)
        assert report["ok"] == (result.exit_code == 0)
        assert [file.name for file in tmp_path.iterdir()] == ["params.yaml"]
        return result.exit_code, {check["name"]: check["status"] for check in report["checks"]}

    return run_command


@NEEDS_NO_GPU
def test_doctor_passes_without_a_gpu_and_fails_without_the_backbone(run_doctor, tmp_path):
    exit_status, statuses = run_doctor()
    assert (exit_status, statuses["gpu"]) == (0, "unavailable")
    assert {statuses[name] for name in ("inference", "training", "float32", "backbone")} == {"ok"}
    exit_status, statuses = run_doctor(tmp_path / "missing")
    assert (exit_status, statuses["backbone"]) == (1, "failed")


@NEEDS_NO_GPU
def test_doctor_fails_on_an_unusable_driver(run_doctor, gpu_without_driver):
    exit_status, statuses = run_doctor()
    assert (exit_status, statuses["gpu"], statuses["float32"]) == (1, "failed", "ok")
