import csv
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fire_core.errors import BackboneUnavailableError, LookoutError
from fire_core.inference.bundle import read_model_info
from fire_core.inference.predictions import select_unseen_samples
from fire_core.losses.criterion import compute_losses
from fire_core.models.layers.encoder import PretrainedEncoder
from fire_core.models.network import build_network
from fire_core.models.spec import ARCHITECTURES, Architecture, NetworkSpec
from fire_core.training.checkpoint import Checkpoint
from fire_core.training.detection_task import train_detector
from fire_core.training.device import Hardware
from fire_core.training.presets import PRESETS, build_ablation_rows, get_default_recipe
from fire_core.training.step import TrainingStep
from fire_core.training.weights import build_initial_network

SCRIPT = Path(__file__).with_name("train_script.py")


def run_training(recipe, scenes, output_directory, samples=None, **options):
    train_detector(
        recipe,
        samples or scenes.samples,
        [],
        scenes.pack,
        output_directory,
        output_directory / "checkpoints",
        **options,
    )
    return output_directory / "model.safetensors"


def read_history_column(output_directory, column="loss"):
    with (output_directory / "history.csv").open() as table:
        return [float(row[column]) for row in csv.DictReader(table)]


@pytest.mark.parametrize(
    "changes",
    [{"architecture": "mtl-fsfdet", "distil": 2}, {"architecture": "sps-yolov5", "optimizer": "sgd", "stream": True}],
)
def test_resumed_run_matches_uninterrupted_run(changes, tiny, scenes, encoder_directory, tmp_path):
    recipe = tiny(epochs=4, backbone_weights=str(encoder_directory), **changes)

    def build_command(output_directory):
        return [
            sys.executable,
            SCRIPT,
            recipe.model_dump_json(),
            scenes.manifest,
            scenes.pack,
            tmp_path / output_directory,
        ]

    with subprocess.Popen(build_command("resumed"), stderr=subprocess.PIPE, text=True) as process:
        assert any("epoch 1/4" in line for line in process.stderr)
        process.kill()
    assert not (tmp_path / "resumed/model.safetensors").exists()
    resumed = subprocess.run(build_command("resumed"), stderr=subprocess.PIPE, text=True, check=True)
    subprocess.run(build_command("uninterrupted"), check=True)
    assert "resuming after epoch" in resumed.stderr
    assert (tmp_path / "resumed/model.safetensors").read_bytes() == (
        tmp_path / "uninterrupted/model.safetensors"
    ).read_bytes()
    assert read_history_column(tmp_path / "resumed") == read_history_column(tmp_path / "uninterrupted")


def test_checkpoint_of_other_settings_or_labels_is_not_resumed(tiny, scenes, tmp_path, capsys):
    original = scenes.samples[:8]
    relabelled = [replace(sample, ground_truth=sample.ground_truth[:1]) for sample in original]
    for recipe, samples in (
        (tiny(epochs=1), original),
        (tiny(epochs=1, seed=1), original),
        (tiny(epochs=1, seed=1), relabelled),
    ):
        run_training(recipe, scenes, tmp_path, samples)
        assert "resuming" not in capsys.readouterr().err
    run_training(recipe, scenes, tmp_path, samples)
    assert "resuming" in capsys.readouterr().err
    assert len(list((tmp_path / "checkpoints").iterdir())) == 1


def test_nan_loss_raises_and_writes_no_model(tiny, scenes, tmp_path):
    with pytest.raises(LookoutError, match="NaN in epoch 1; lower its learning_rate"):
        run_training(tiny(learning_rate=1e30), scenes, tmp_path)
    assert not (tmp_path / "model.safetensors").exists()


def test_out_of_memory_halves_the_batch(tiny, scenes, tmp_path, monkeypatch):
    real_step, trained = TrainingStep.__call__, []

    def step_with_memory_limit(step, schedule, tiles, noise, use_mosaic):
        if len(noise) > 4:
            raise torch.OutOfMemoryError
        trained.append(len(noise))
        real_step(step, schedule, tiles, noise, use_mosaic)

    monkeypatch.setattr(TrainingStep, "__call__", step_with_memory_limit)
    assert run_training(tiny(batch=16, epochs=1), scenes, tmp_path).exists()
    assert trained == [4] * 6
    assert read_history_column(tmp_path, "batch") == [4]


def test_out_of_memory_while_saving_a_checkpoint_repeats_the_epoch(tiny, scenes, tmp_path, monkeypatch):
    save_state, errors = Checkpoint.save_state, [MemoryError()]

    def fail_once_in_epoch_2(checkpoint, step, progress):
        if len(progress.history) == 2 and errors:
            raise errors.pop()
        save_state(checkpoint, step, progress)

    monkeypatch.setattr(Checkpoint, "save_state", fail_once_in_epoch_2)
    reported = []
    run_training(tiny(epochs=3), scenes, tmp_path, scenes.samples[:8], on_epoch=reported.append)
    assert not errors
    assert [row["epoch"] for row in reported] == read_history_column(tmp_path, "epoch") == [1, 2, 3]
    state = load_file(next((tmp_path / "checkpoints").iterdir()))
    assert state["module/network.backbone.0.0.1.num_batches_tracked"] == 3


@pytest.fixture
def set_compile_backend(monkeypatch):
    """Enable automatic compilation of the augmentation and the loss on a CPU, with a backend other than Inductor."""
    monkeypatch.setattr(Hardware, "can_compile", lambda _: True)
    monkeypatch.setattr("fire_core.training.detection_task.MIN_PIXELS_TO_COMPILE_LOSS", 0)
    real = torch.compile
    yield lambda backend: monkeypatch.setattr(torch, "compile", partial(real, backend=backend))
    torch.compiler.reset()


def test_only_the_full_size_is_compiled(tiny, build_step, set_compile_backend):
    graphs = []
    set_compile_backend(lambda graph, _: graphs.append(graph) or graph)
    step, inputs = build_step(tiny(size=96, batch=2, grow_from=0.5), Hardware(torch.device("cpu"), torch.float32))
    for epoch, expected_size in enumerate((64, 96)):
        assert step.task.start_epoch(epoch, step.ema_model) == expected_size
        step(*next(inputs))
        assert bool(graphs) == (expected_size == 96)


def test_compile_failure_raises_only_if_compile_is_set(tiny, scenes, set_compile_backend, tmp_path, capsys):
    set_compile_backend(lambda *_: 1 / 0)
    assert run_training(tiny(epochs=1), scenes, tmp_path, scenes.samples[:8]).exists()
    assert "torch.compile failed, so training is slower: division by zero" in capsys.readouterr().err
    with pytest.raises(LookoutError, match=r"\(division by zero\); set compile to false"):
        run_training(tiny(compile=True), scenes, tmp_path)


def test_nan_from_a_compiled_step_is_retried_eagerly(tiny, scenes, set_compile_backend, tmp_path, monkeypatch, capsys):
    def compile_with_nan(function, **_):
        return function if function is not compute_losses else lambda *inputs: {"box": function(*inputs)["box"] / 0}

    monkeypatch.setattr(torch, "compile", compile_with_nan)
    run_training(tiny(epochs=1), scenes, tmp_path, scenes.samples[:8])
    assert "so training is slower: the loss became NaN in epoch 1" in capsys.readouterr().err
    assert 0 < read_history_column(tmp_path)[0] < 100


def test_warm_start_inherits_weights_and_trained_on(tiny, scenes, tmp_path):
    old, new, fresh = scenes.samples[:8], scenes.samples[8:16], scenes.samples[16:]
    parent = run_training(tiny(), scenes, tmp_path / "parent", old)
    child = run_training(tiny(seed=1, epochs=1, learning_rate=1e-9), scenes, tmp_path / "child", new, parent=parent)
    stem = "backbone.0.0.0.weight"
    torch.testing.assert_close(load_file(child)[stem], load_file(parent)[stem])
    assert select_unseen_samples(scenes.samples, read_model_info(child)) == fresh
    same_camera = [replace(old[0], scene="tower"), replace(fresh[0], scene="tower")]
    assert select_unseen_samples(same_camera, read_model_info(child)) == []
    with pytest.raises(LookoutError, match="its scale is n, not s"):
        run_training(tiny(scale="s"), scenes, tmp_path / "wider", parent=parent)


def test_inherited_anchors_follow_the_input_size(tiny, scenes, tmp_path):
    parent = run_training(tiny(architecture="yolov5", epochs=1), scenes, tmp_path)
    child = build_initial_network(tiny(architecture="yolov5", size=128), scenes.samples, parent, resuming=False)
    assert torch.equal(child.head.anchors_wh, 2 * load_file(parent)["head.anchors_wh"])


def test_distributed_step_matches_single_process_step(tiny, scenes, build_step, tmp_path, monkeypatch):
    """Batch norm sees only its rank's samples, so the single process also runs the batch in two halves."""
    plain_sgd = {"optimizer": "sgd", "learning_rate": 1, "weight_decay": 0, "precision": "float32"}
    recipe = tiny(architecture="mtl-fsfdet", epochs=1, batch=24, **plain_sgd)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    arguments = ["--nproc-per-node=2", SCRIPT, recipe.model_dump_json(), scenes.manifest, scenes.pack, tmp_path]
    subprocess.run([*torchrun, *arguments], check=True)
    trained = load_file(tmp_path / "model.safetensors")

    monkeypatch.setattr("fire_core.training.step.MAX_GRADIENT_NORM", float("inf"))
    gradients, losses = [], []
    for half in range(2):
        step, inputs = build_step(recipe, Hardware(torch.device("cpu"), torch.float32))
        weight_change = torch.cat(
            [(weight - trained[name]).flatten() for name, weight in step.task.network.named_parameters()]
        )
        schedule, tiles, noise, use_mosaic = next(inputs)
        step(schedule, tiles[:, half::2], noise[half::2], use_mosaic)
        gradients.append(torch.cat([weight.grad.flatten() for weight in step.task.network.parameters()]))
        losses.append(sum(step.pop_loss_sums().values()))
    assert read_history_column(tmp_path) == pytest.approx([sum(losses) / 2], rel=1e-3)
    assert torch.cosine_similarity(weight_change, sum(gradients), 0) > 0.999
    assert torch.cosine_similarity(weight_change, gradients[0], 0) < 0.95


@pytest.mark.slow
def test_ranks_retry_together_when_one_runs_out_of_memory(tiny, scenes, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    recipe = tiny(epochs=1, batch=24)
    arguments = ["--nproc-per-node=2", SCRIPT, recipe.model_dump_json(), scenes.manifest, scenes.pack, tmp_path]
    subprocess.run([*torchrun, *arguments], check=True, env=os.environ | {"RANK_1_MAX_BATCH": "6"})
    assert read_history_column(tmp_path, "batch") == [12]


def test_missing_gpu_raises(tiny, scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(LookoutError, match="device is cuda, but torch finds no GPU"):
        run_training(tiny(device="cuda"), scenes, tmp_path)


def test_scout_loads_backbone_from_directory_and_freezes_first_layers(tiny, scenes, encoder_directory, tmp_path):
    original = load_file(encoder_directory / "model.safetensors")
    trained = load_file(
        run_training(tiny(architecture="scout", backbone_weights=str(encoder_directory)), scenes, tmp_path)
    )

    def compute_max_change(name):
        return (trained[f"backbone.pretrained.body.{name}"] - original[name]).abs().max()

    assert (
        compute_max_change("conv_stem.weight")
        == compute_max_change("bn1.running_mean")
        == compute_max_change("blocks.0.1.conv.weight")
        == 0
    )
    assert 0 < compute_max_change("blocks.1.0.conv.weight") < 0.02


def test_distillation_loss_falls_and_teacher_is_frozen_and_not_saved(tiny, scenes, encoder_directory, tmp_path):
    weights = run_training(tiny(distil=2, epochs=4, backbone_weights=str(encoder_directory)), scenes, tmp_path)
    distances = read_history_column(tmp_path, "distil_loss")
    assert distances[-1] < distances[0] - 0.1
    state = load_file(next((tmp_path / "checkpoints").iterdir()))
    for name, tensor in load_file(encoder_directory / "model.safetensors").items():
        assert not name.startswith("blocks") or torch.equal(state[f"module/teacher.encoder.body.{name}"], tensor)
    assert load_file(weights).keys() == build_network(tiny().get_network_spec()).state_dict().keys()


def test_failed_download_stops_scout_but_not_distillation(tiny, scenes, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    with pytest.raises(BackboneUnavailableError, match="could not be downloaded"):
        run_training(tiny(architecture="scout", backbone_weights="download"), scenes, tmp_path)
    assert run_training(tiny(distil=2, epochs=1, backbone_weights="download"), scenes, tmp_path).exists()
    assert "without a teacher" in capsys.readouterr().err


def test_cached_backbone_loads_without_a_hub_request(tiny, encoder_directory, tmp_path, monkeypatch):
    repository, commit = tmp_path / f"models--timm--{tiny().backbone}", "0" * 40
    shutil.copytree(encoder_directory, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.delattr("fire_core.models.backbone_weights._download_weights")
    encoder = PretrainedEncoder(tiny().backbone)
    encoder.load_weights(None)
    stored = load_file(encoder_directory / "model.safetensors")["conv_stem.weight"]
    assert torch.equal(encoder.body.conv_stem.weight, stored)


def test_ablation_rows_add_one_switch_each_up_to_the_full_model():
    tables = build_ablation_rows(PRESETS["paper"])
    parts = ("hybrid", "dysample", "cga", "segmentation", "sac", "soft_nms", "psa")
    for name, rows in tables.items():
        counts = [sum(map(recipe.uses, parts)) + (recipe.enhancement != "off") for _, recipe in rows]
        assert counts == list(range(len(rows)))
        assert list(map(rows[-1][1].uses, parts)) == list(map(PRESETS["paper"][name].uses, parts))
    assert [len(rows) for rows in tables.values()] == [6, 4]


def test_new_architecture_gets_a_generic_recipe_at_its_scale(tiny, scenes, tmp_path, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "new", Architecture("fire_core.models.mtl_fsfdet:build", "s", ("cga",)))
    recipes = {preset: get_default_recipe("new", preset) for preset in PRESETS}
    assert {(recipe.scale, recipe.distil) for recipe in recipes.values()} == {("s", 0)}
    assert [recipes[preset].size for preset in ("quick", "standard")] == ["auto", 640]
    assert run_training(tiny(architecture="new", cga=True, epochs=1), scenes, tmp_path, scenes.samples[:8]).exists()
    with pytest.raises(ValueError, match="new has no switch psa"):
        NetworkSpec(architecture="new", psa=True)
