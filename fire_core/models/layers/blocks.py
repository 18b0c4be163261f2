"""Convolution units, cross-stage partial blocks and pyramid pooling, and operators with fast CPU gradients."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

BlockFactory = Callable[[int], nn.Module]  # builds a block with equal input and output channels


class ConvUnit(nn.Sequential):
    """Convolution, batch norm, SiLU."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int = 1, stride: int = 1) -> None:
        conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, (kernel_size - 1) // 2, bias=False)
        super().__init__(conv, nn.BatchNorm2d(out_channels), nn.SiLU())


def concatenate_channels(maps: list[Tensor]) -> Tensor:
    """Concatenate `maps` along the channel axis, with contiguous gradients on a CPU.

    The gradients of torch.cat are slices. Channels-last slices do not vectorise, so each elementwise operation on
    them would take about four times as long.
    """
    if maps[0].is_cpu and maps[0].requires_grad and not torch.compiler.is_compiling():
        return _DenseGradients.apply(*maps)
    return torch.cat(maps, 1)


class _DenseGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *maps: Tensor) -> Tensor:
        ctx.channel_counts = [feature.shape[1] for feature in maps]
        return torch.cat(maps, 1)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, ...]:
        return tuple(
            part.contiguous(memory_format=torch.channels_last) for part in grad_output.split(ctx.channel_counts, 1)
        )


class Residual(nn.Sequential):
    """A sequence of layers whose input is added to its output."""

    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


def build_double_conv(channels: int) -> nn.Module:
    """Build two 3x3 convolution units that keep the channel count."""
    return nn.Sequential(ConvUnit(channels, channels, 3), ConvUnit(channels, channels, 3))


class C2f(nn.Module):
    """YOLOv8's CSP block: half the channels pass through the blocks, and every block's output is concatenated."""

    def __init__(
        self, in_channels: int, out_channels: int, repeats: int, block: BlockFactory = build_double_conv
    ) -> None:
        super().__init__()
        hidden_channels = out_channels // 2
        # Two units equal one that is split in two, and avoid the copies of slicing a channels-last map.
        self.bypass, self.enter = ConvUnit(in_channels, hidden_channels), ConvUnit(in_channels, hidden_channels)
        self.blocks = nn.ModuleList(block(hidden_channels) for _ in range(repeats))
        self.leave = ConvUnit((2 + repeats) * hidden_channels, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        features = [self.bypass(x), self.enter(x)]
        for block in self.blocks:
            features.append(block(features[-1]))
        return self.leave(concatenate_channels(features))


class C3(nn.Module):
    """YOLOv5's CSP block: half the channels pass through the blocks, and only the last output is concatenated."""

    def __init__(self, in_channels: int, out_channels: int, repeats: int, block: BlockFactory) -> None:
        super().__init__()
        hidden_channels = out_channels // 2
        self.bypass = ConvUnit(in_channels, hidden_channels)
        self.chain = nn.Sequential(
            ConvUnit(in_channels, hidden_channels), *(block(hidden_channels) for _ in range(repeats))
        )
        self.leave = ConvUnit(out_channels, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.leave(concatenate_channels([self.chain(x), self.bypass(x)]))


class SPPF(nn.Module):
    """Fast spatial pyramid pooling: three sequential 5x5 max pools, with receptive fields of 5, 9 and 13 cells."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.enter, self.leave = ConvUnit(in_channels, out_channels // 2), ConvUnit(2 * out_channels, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        pooled = [self.enter(x)]
        for _ in range(3):
            pooled.append(functional.max_pool2d(pooled[-1], 5, 1, 2))
        return self.leave(concatenate_channels(pooled))


class DepthwiseConv(nn.Conv2d):
    """A depthwise convolution with a fast CPU backward pass.

    oneDNN has no vectorised weight gradient past 3x3, and no strided input gradient in bfloat16. Its fallbacks take
    10 to 100 times as long, and would be a third of a training step.
    """

    def __init__(self, channels: int, kernel_size: int, stride: int = 1, *, bias: bool = True) -> None:
        super().__init__(channels, channels, kernel_size, stride, kernel_size // 2, groups=channels, bias=bias)

    def forward(self, input: Tensor) -> Tensor:
        return convolve_depthwise(input, self.weight, self.bias, self.stride[0])


def swap_depthwise_convs(model: nn.Module) -> None:
    """Replace each equivalent nn.Conv2d in `model` with a DepthwiseConv that has the same weights and names."""
    for name, conv in list(model.named_modules()):
        if type(conv) is nn.Conv2d and conv.groups == conv.in_channels == conv.out_channels:
            depthwise = DepthwiseConv(conv.groups, conv.kernel_size[0], conv.stride[0], bias=conv.bias is not None)
            if depthwise.extra_repr() == conv.extra_repr():
                depthwise.load_state_dict(conv.state_dict())
                model.set_submodule(name, depthwise)


def convolve_depthwise(x: Tensor, weight: Tensor, bias: Tensor | None = None, stride: int = 1) -> Tensor:
    """Apply the depthwise `weight`, of shape (C, 1, K, K), with padding K // 2."""
    if not (x.is_cpu and torch.is_grad_enabled()):
        return functional.conv2d(x, weight, bias, stride, int(weight.shape[2]) // 2, groups=int(weight.shape[0]))
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
    x = x.to(dtype).contiguous(memory_format=torch.channels_last)
    return _CpuDepthwise.apply(x, weight.to(dtype), None if bias is None else bias.to(dtype), stride)


def fold_batch_into_channels(x: Tensor) -> Tensor:
    """Reshape (B, C, H, W) to channels-last (1, B * C, H, W), so that each image can have its own kernels."""
    return x.permute(2, 3, 0, 1).reshape(1, x.shape[2], x.shape[3], -1).permute(0, 3, 1, 2)


class _CpuDepthwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.stride = stride
        return functional.conv2d(x, weight, bias, stride, weight.shape[2] // 2, groups=len(weight))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        channels, _, kernel_size, _ = weight.shape
        stride, padding = ctx.stride, kernel_size // 2
        grad_output = grad_output.contiguous(memory_format=torch.channels_last)

        def compute_gradient(*tensors: Tensor, argument_index: int) -> Tensor:
            geometry = [stride] * 2, [padding] * 2, [1, 1], False, [0, 0], channels
            output_mask = [argument_index == 0, argument_index == 1, False]
            return torch.ops.aten.convolution_backward(*tensors, None, *geometry, output_mask)[argument_index]

        dtype = x.dtype if stride == 1 else torch.promote_types(x.dtype, torch.float32)
        x_gradient = compute_gradient(grad_output.to(dtype), x.to(dtype), weight.to(dtype), argument_index=0)
        if kernel_size <= 3:
            weight_gradient = compute_gradient(grad_output, x, weight, argument_index=1)
        else:
            # The weight gradient is the correlation of each input map with its upstream gradient: a forward pass.
            maps = grad_output.reshape(-1, 1, *grad_output.shape[2:])
            per_image = functional.conv2d(fold_batch_into_channels(x), maps, None, 1, padding, stride, len(maps))
            weight_gradient = per_image[..., :kernel_size, :kernel_size].reshape(-1, *weight.shape).sum(0)
        return x_gradient, weight_gradient, grad_output.sum((0, 2, 3)) if ctx.needs_input_grad[2] else None, None
