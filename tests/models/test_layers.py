"""Each paper module against a slow, literal form of its equations, with every weight random."""

import itertools
import math

import pytest
import timm
import torch
from torch import nn
from torch.nn import functional

from fire_core.models.layers.blocks import convolve_depthwise
from fire_core.models.layers.cga import CGAFusion
from fire_core.models.layers.dysample import DySample
from fire_core.models.layers.encoder import PretrainedEncoder
from fire_core.models.layers.hybrid import STE, HybridMixer
from fire_core.models.layers.idconv import IDConv
from fire_core.models.layers.osra import OSRA, PERIODS
from fire_core.models.layers.psa import PSA
from fire_core.models.layers.sac import SAC


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def randomize_weights(module, std=0.3):
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=std)
    return module.eval()


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("size", [(9, 12), (2, 3), (14, 7)])
def test_idconv_matches_equations(size):
    layer, x = randomize_weights(IDConv(8)), torch.randn(2, 8, *size)
    attention = layer.attend(functional.adaptive_avg_pool2d(x, 7)).reshape(2, 2, 8, 7, 7).softmax(1)
    kernels = attention[:, 0] * layer.banks[0] + attention[:, 1] * layer.banks[1]
    padded, expected = functional.pad(x, (3, 3, 3, 3)), torch.zeros_like(x)
    for row, column in itertools.product(*map(range, size)):
        expected[:, :, row, column] = (padded[:, :, row : row + 7, column : column + 7] * kernels).sum((2, 3))
    assert_close(layer(x), expected)


@pytest.mark.parametrize(("heads", "reduction"), [(1, 4), (2, 2), (4, 1)])
def test_osra_matches_equations(heads, reduction):
    layer, x = randomize_weights(OSRA(8, heads, reduction)), torch.randn(2, 8, 8, 12)
    reduced = layer.reduce(x)
    queries = layer.query(x).flatten(2)
    keys, values = layer.key_value(reduced + layer.refine(reduced)).flatten(2).chunk(2, 1)
    query_positions = torch.tensor(list(itertools.product(range(8), range(12)))) / reduction
    key_positions = torch.tensor(list(itertools.product(range(8 // reduction), range(12 // reduction))))
    outputs = []
    for head, channels in enumerate(torch.arange(8).chunk(heads)):
        bias = 0
        for term, (axis, period) in enumerate(itertools.product(range(2), PERIODS)):
            angle = 2 * math.pi * (query_positions[:, None, axis] - key_positions[:, axis]) / period
            bias += layer.cosine_bias[head, 0, term] * angle.cos() + layer.sine_bias[head, 0, term] * angle.sin()
        weights = (queries[:, channels].mT @ keys[:, channels] / math.sqrt(len(channels)) + bias).softmax(2)
        outputs.append(values[:, channels] @ weights.mT)
    assert_close(layer(x), torch.cat(outputs, 1).reshape(x.shape))


@pytest.mark.parametrize(("channels", "squeezed"), [(32, 16), (256, 32)])
def test_ste_matches_equations(channels, squeezed):
    layer, x = randomize_weights(STE(channels), 0.1), torch.randn(2, channels, 4, 5)
    local, _, squeeze, _, expand, norm = layer
    y = functional.gelu(functional.conv2d(x, local.weight, local.bias, padding=1, groups=channels))
    y = functional.gelu(torch.einsum("oc,bchw->bohw", squeeze.weight[..., 0, 0], y) + squeeze.bias[:, None, None])
    assert y.shape[1] == squeezed
    assert_close(layer(x), norm(torch.einsum("oc,bchw->bohw", expand.weight[..., 0, 0], y)) + x)


def test_hybrid_mixer_matches_equations():
    layer, x = randomize_weights(HybridMixer(16, 2, 2)), torch.randn(2, 16, 6, 8)
    assert_close(layer(x), layer.ste(torch.cat([layer.idconv(x[:, :8]), layer.osra(x[:, 8:])], 1)))


def test_dysample_matches_equations():
    layer, x = randomize_weights(DySample(8), 0.8), torch.randn(2, 8, 3, 4)
    offsets = 0.25 * layer.offsets(x).detach().reshape(2, 4, 2, 2, 2, 3, 4)  # image, group, axis, point, cell
    expected = torch.zeros(2, 8, 6, 8)
    for image, group, row, column in itertools.product(range(2), range(4), range(6), range(8)):
        dx, dy = offsets[image, group, :, row % 2, column % 2, row // 2, column // 2].tolist()
        at_x, at_y = min(max(column / 2 - 0.25 + dx, 0), 3), min(max(row / 2 - 0.25 + dy, 0), 2)
        channels = slice(2 * group, 2 * group + 2)
        for i, j in itertools.product(range(3), range(4)):
            weight = max(0, 1 - abs(at_y - i)) * max(0, 1 - abs(at_x - j))
            expected[image, channels, row, column] += weight * x[image, channels, i, j]
    assert_close(layer(x), expected)


def test_dysample_starts_as_bilinear_upsampling():
    x = torch.randn(1, 16, 5, 7)
    assert (DySample(16)(x) - functional.interpolate(x, scale_factor=2, mode="bilinear")).abs().max() < 0.03


def test_cga_fusion_matches_equations():
    layer, low, high = randomize_weights(CGAFusion(16), 0.1), torch.randn(2, 16, 6, 9), torch.randn(2, 16, 6, 9)
    x = low + high
    spatial = layer.spatial(torch.stack([x.mean(1), x.amax(1)], 1))
    channel = layer.channel[2](layer.channel[0](functional.adaptive_avg_pool2d(x, 1)).clamp(min=0))
    shuffled = functional.channel_shuffle(torch.cat([x, spatial + channel], 1), 2)
    grouped = torch.cat([layer.from_content.weight, layer.from_coarse.weight], 1)
    weight = functional.conv2d(shuffled, grouped, layer.from_content.bias, padding=3, groups=16).sigmoid()
    assert_close(layer(low, high), layer.project(low * weight + high * (1 - weight) + low + high))


def standardise_weight(weight):
    unit_variance = torch.stack([(kernel - kernel.mean()) / kernel.std(correction=0) for kernel in weight])
    return unit_variance / math.sqrt(weight[0].numel())


@pytest.mark.parametrize("stride", [1, 2])
def test_sac_matches_equations(stride):
    layer, layer_input = randomize_weights(SAC(4, 6, stride)), torch.randn(2, 4, 8, 10)
    x = layer_input + layer.context_before(functional.adaptive_avg_pool2d(layer_input, 1))
    switch = functional.conv2d(functional.avg_pool2d(x, 5, 1, 2), layer.switch.weight, layer.switch_bias, stride)
    weight = standardise_weight(layer.weight)
    plain = functional.conv2d(x, weight, stride=stride, padding=1)
    atrous = functional.conv2d(x, weight + layer.weight_difference, stride=stride, padding=3, dilation=3)
    y = switch * plain + (1 - switch) * atrous
    assert_close(layer(layer_input), y + layer.context_after(functional.adaptive_avg_pool2d(y, 1)))


def test_sac_starts_as_a_plain_convolution():
    layer, x = SAC(4, 6, 1), torch.randn(2, 4, 8, 10)
    assert_close(layer(x), functional.conv2d(x, standardise_weight(layer.weight), padding=1))


def test_psa_matches_equations():
    layer, x = randomize_weights(PSA(8)), torch.randn(2, 8, 3, 5)
    for image, actual in zip(x, layer(x), strict=True):
        tokens = image.flatten(1).T
        query, value = layer.channel_query(tokens).softmax(0), layer.channel_value(tokens)
        widen, norm, _ = layer.channel_gate
        channel_gate = norm(widen((query * value).sum(0))).sigmoid()
        query, value = layer.spatial_query(tokens).mean(0).softmax(0), layer.spatial_value(tokens)
        spatial_gate = (value @ query).sigmoid().reshape(3, 5)
        assert_close(actual, image * channel_gate[:, None, None] + image * spatial_gate)


@pytest.mark.parametrize(("kernel", "stride"), [(3, 1), (3, 2), (5, 2), (7, 1), (7, 4), (11, 8)])
@pytest.mark.parametrize("size", [(16, 24), (9, 2)])
def test_depthwise_gradients_match_torch(kernel, stride, size):
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((3, 8, *size), (8, 1, kernel, kernel), (8,))]
    actual, reference = convolve_depthwise(*inputs, stride), functional.conv2d(*inputs, stride, kernel // 2, groups=8)
    upstream = torch.randn_like(reference)
    assert_close(torch.autograd.grad(actual, inputs, upstream), torch.autograd.grad(reference, inputs, upstream))


@pytest.mark.parametrize("name", ["mobilenetv4_conv_small", "tf_efficientnet_lite0"])  # the second pads its stem itself
def test_pretrained_encoder_matches_timm_on_rgb_input(name):
    encoder, plain = PretrainedEncoder(name).eval(), timm.create_model(name, features_only=True).eval()
    plain.load_state_dict(encoder.body.state_dict())
    bgr = torch.rand(2, 3, 64, 96)
    expected = plain((bgr.flip(1) - encoder.mean) / encoder.deviation)[-3:]
    torch.testing.assert_close(encoder(bgr), expected, rtol=1e-3, atol=1e-4)
