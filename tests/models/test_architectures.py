import pytest
import torch
from pydantic import ValidationError

from fire_core.errors import LookoutError
from fire_core.models.layers.heads import AnchorHead
from fire_core.models.network import build_network, describe_architectures
from fire_core.models.spec import ARCHITECTURES, NetworkSpec


def test_sizes_match_the_publications():
    rows = {row["name"]: row for row in describe_architectures()}
    assert rows["yolov8"]["parameters"] == pytest.approx(3_011_238, rel=0.001)
    assert rows["yolov5"]["parameters"] == pytest.approx(20_875_359, rel=0.001)
    assert rows["sps-yolov5"]["parameters"] == pytest.approx(31.8e6, rel=0.02)
    assert rows["mtl-fsfdet"]["parameters"] == pytest.approx(4.6e6, rel=0.1)
    assert [rows[name]["gflops"] for name in ("yolov8", "yolov5", "sps-yolov5")] == pytest.approx(
        [8.2, 48, 66], rel=0.03
    )


@pytest.mark.parametrize(("model", "baseline"), [("mtl-fsfdet", "yolov8"), ("sps-yolov5", "yolov5")])
def test_disabling_all_switches_builds_the_baseline(model, baseline):
    stripped = NetworkSpec(architecture=model, **dict.fromkeys(ARCHITECTURES[model].parts, False))
    assert repr(build_network(stripped)) == repr(build_network(NetworkSpec(architecture=baseline)))


@pytest.mark.parametrize("scale", ["n", "s", "m"])
@pytest.mark.parametrize("architecture", ["mtl-fsfdet", "sps-yolov5", "scout"])
def test_every_scale_outputs_boxes_and_masks(architecture, scale):
    with torch.device("meta"):
        network = build_network(NetworkSpec(architecture=architecture, scale=scale)).eval()
        output = network(torch.empty(2, 3, 64, 96), masks=True)
    boxes, scores = network.head.decode(output.levels)
    candidates = (96 + 24 + 6) * (3 if architecture == "sps-yolov5" else 1)
    assert (boxes.shape, scores.shape) == ((2, candidates, 4), (2, candidates, 2))
    assert getattr(output.mask_logits, "shape", None) == ((2, 2, 64, 96) if architecture == "mtl-fsfdet" else None)


def test_switch_of_another_architecture_is_rejected():
    with pytest.raises(ValidationError, match="yolov5 has no switch cga"):
        NetworkSpec(architecture="yolov5", cga=True)


def test_unknown_backbone_error_names_it():
    with pytest.raises(LookoutError, match="backbone no_such_net"):
        build_network(NetworkSpec(architecture="scout", backbone="no_such_net"))


def test_fit_anchors_recovers_size_clusters():
    torch.manual_seed(0)
    sizes = torch.tensor([[4.0 * 1.6**i, 6.0 * 1.6**i] for i in range(9)])
    head = AnchorHead([8, 8, 8])
    head.fit_anchors((sizes * (1 + 0.03 * torch.randn(50, 9, 2))).flatten(0, 1))
    torch.testing.assert_close(head.anchors_wh.flatten(0, 1), sizes, rtol=0.03, atol=0)
