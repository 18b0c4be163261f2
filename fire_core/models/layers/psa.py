"""Polarized self-attention, with its two branches in parallel (SPS-YOLOv5, section 2.3)."""

from torch import Tensor, nn


class PSA(nn.Module):
    """Gates a feature map by channel and by position. Pooling before the linear projections saves most of the cost."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden_channels = channels // 2
        self.channel_query = nn.Linear(channels, 1, bias=False)  # a bias would vanish in the softmax
        self.channel_value = nn.Linear(channels, hidden_channels)
        self.channel_gate = nn.Sequential(nn.Linear(hidden_channels, channels), nn.LayerNorm(channels), nn.Sigmoid())
        self.spatial_query, self.spatial_value = (
            nn.Linear(channels, hidden_channels),
            nn.Linear(channels, hidden_channels),
        )

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(2).transpose(1, 2)  # (B, H * W, C)

        position_weights = self.channel_query(tokens).transpose(1, 2).softmax(2)
        channel_gate = self.channel_gate(self.channel_value(position_weights @ tokens))  # (B, 1, C)

        channel_weights = self.spatial_query(tokens.mean(1, keepdim=True)).softmax(2)
        direction = channel_weights @ self.spatial_value.weight
        bias = channel_weights @ self.spatial_value.bias[:, None]
        spatial_gate = (tokens @ direction.transpose(1, 2) + bias).sigmoid()  # (B, H * W, 1)

        gated = tokens * (channel_gate.to(x.dtype) + spatial_gate)
        return gated.reshape(x.shape[0], x.shape[2], x.shape[3], -1).permute(0, 3, 1, 2)
