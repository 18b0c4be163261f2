from types import SimpleNamespace

import pytest
import timm
import torch
from safetensors.torch import save_file

from fire_core.data.packs import Pack, pack_samples
from fire_core.data.sample import write_samples
from fire_core.data.source import SourceSettings, read_source
from fire_core.data.synthetic import DemoSettings, write_demo
from fire_core.training.detection_task import DetectionTask
from fire_core.training.optimizers import compute_schedule
from fire_core.training.recipe import Recipe
from fire_core.training.step import TrainingStep


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """24 demo scenes, packed at 64 px."""
    directory = tmp_path_factory.mktemp("scenes")
    write_demo(directory / "demo", DemoSettings(scenes=24))
    samples = read_source("demo", directory / "demo", SourceSettings()).samples
    pack_samples(samples, directory / "pack", 64, "when_dark")
    write_samples(directory / "samples.jsonl", samples)
    return SimpleNamespace(samples=samples, pack=directory / "pack", manifest=directory / "samples.jsonl")


@pytest.fixture(scope="session")
def tiny():
    """Return a function that builds a fast recipe that needs no download."""
    base = {
        "architecture": "yolov8",
        "size": 64,
        "epochs": 2,
        "batch": 8,
        "device": "cpu",
        "backbone_weights": "random",
    }
    return lambda **changes: Recipe(**base | changes)


@pytest.fixture(scope="session")
def encoder_directory(tiny, tmp_path_factory):
    """Return a directory with random weights for the default backbone."""
    torch.manual_seed(0)
    directory = tmp_path_factory.mktemp("encoder")
    save_file(timm.create_model(tiny().backbone).state_dict(), directory / "model.safetensors")
    return directory


@pytest.fixture(scope="session")
def build_step(scenes):
    """Return a function that builds a step and an iterator over its arguments in epoch 0."""

    def build_task_and_step(recipe, hardware, samples=scenes.samples):
        task = DetectionTask(samples, [], Pack(scenes.pack), None, recipe, hardware, [])
        schedule = compute_schedule(0, recipe.epochs, task.steps_per_epoch).to(hardware.device)
        arguments = ((row, *inputs) for row, inputs in zip(schedule, task.iterate_inputs(0), strict=True))
        return TrainingStep(task, recipe, hardware), arguments

    return build_task_and_step
