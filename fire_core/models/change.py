"""The change model: a small convolutional network over a frame and its differences from earlier frames."""

from torch import Tensor, nn
from torch.nn.functional import interpolate

from fire_core.vision.history import LAGS

INPUT_CHANNELS = 3 * (1 + len(LAGS))


def _build_block(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1, dilation: int = 1
) -> nn.Sequential:
    padding = (kernel_size - 1) // 2 * dilation
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, dilation, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels), nn.ReLU())


class ChangeNetwork(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        stem_width, context_width = width // 2, width * 3 // 2
        self.stem = _build_block(INPUT_CHANNELS, stem_width, kernel_size=2, stride=2)
        self.detail = nn.Sequential(_build_block(stem_width, width, stride=2), _build_block(width, width))
        self.age_embedding = nn.Linear(len(LAGS), width)
        self.context = nn.Sequential(
            _build_block(width, context_width, stride=2),
            _build_block(context_width, context_width),
            _build_block(context_width, context_width, dilation=2),
            nn.Conv2d(context_width, width, 1),
        )
        self.merge = _build_block(width, width, kernel_size=1)
        self.output = nn.Conv2d(width, 1, 1)
        nn.init.constant_(self.output.bias, -4)  # type: ignore[arg-type]

    def forward(self, frames: Tensor, ages: Tensor) -> Tensor:
        """Return (B, H / OUTPUT_STRIDE, W / OUTPUT_STRIDE) smoke logits.

        `frames` is (B, H, W, INPUT_CHANNELS) bytes from `encode_frames`.
        `ages` is (B, len(LAGS)): the earlier frames' ages in seconds.
        """
        features = self.detail(self.stem((frames.float() / 64 - 2).permute(0, 3, 1, 2)))
        context = self.context(features + self.age_embedding((ages / 300 + 0.1).log() / 2)[..., None, None])
        return self.output(self.merge(features + interpolate(context, scale_factor=2)))[:, 0]
