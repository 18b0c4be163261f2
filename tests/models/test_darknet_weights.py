import pytest
import timm
import torch
from safetensors.torch import save_file

from fire_core.models.network import build_network
from fire_core.training.presets import PRESETS
from fire_core.training.weights import build_initial_network


def write_darknet(name, directory):
    """Write random weights with real batch statistics, and return the model and an input in its normalization."""
    torch.manual_seed(0)
    darknet, images = timm.create_model(name, features_only=False), torch.rand(4, 3, 64, 64)
    mean, deviation = (torch.tensor(darknet.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    for norm in (module for module in darknet.modules() if isinstance(module, torch.nn.BatchNorm2d)):
        norm.momentum = 1
        torch.nn.init.uniform_(norm.weight, 0.5, 1)
    with torch.no_grad():
        darknet((images - mean) / deviation)
    save_file(darknet.state_dict(), directory / "model.safetensors")
    return darknet.eval(), images, (images - mean) / deviation


def build_network_from(directory, preset, **changes):
    recipe = PRESETS[preset]["sps-yolov5"].model_copy(update={"backbone_weights": str(directory), **changes})
    return build_initial_network(recipe, [], None, resuming=False).eval()


@pytest.fixture(autouse=True)
def skip_anchor_fitting(monkeypatch):
    monkeypatch.setattr("fire_core.training.weights._fit_anchors", lambda *_: None)


@torch.no_grad()
def test_yolov5m_backbone_computes_what_timm_does(tmp_path):
    darknet, rgb, normalized = write_darknet(PRESETS["paper"]["sps-yolov5"].backbone, tmp_path)
    stem, *stages = build_network_from(tmp_path, "paper", sac=False).backbone
    maps = darknet.stem(normalized)
    interior = (..., slice(1, -1), slice(1, -1))  # at the border, zero padding stands for another colour
    torch.testing.assert_close(stem(rgb.flip(1))[interior], maps[interior], atol=1e-3, rtol=1e-3)
    for stage, darknet_stage in zip(stages, darknet.stages, strict=True):
        torch.testing.assert_close(stage[:2](maps), maps := darknet_stage(maps), atol=1e-3, rtol=1e-3)


def test_sac_takes_the_filters_and_another_scale_starts_from_scratch(tmp_path, capsys):
    darknet, *_ = write_darknet(PRESETS["standard"]["sps-yolov5"].backbone, tmp_path)
    sac = build_network_from(tmp_path, "standard").backbone[3][0][0]
    assert torch.equal(sac.weight[:128], darknet.stages[2].conv_down.conv.weight)

    narrow = build_network_from(tmp_path, "standard", scale="n")
    assert "from scratch" in capsys.readouterr().err
    torch.manual_seed(0)
    initial = build_network(PRESETS["standard"]["sps-yolov5"].model_copy(update={"scale": "n"}))
    torch.testing.assert_close(narrow.state_dict(), initial.state_dict())
