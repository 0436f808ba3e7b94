"""The workloads' networks that are more than a stack of layers."""

import torch
import torch.nn.functional as F
from torch import nn


class ScalesItself(nn.Module):
    """A network with its scaling inside, as files for Fortran usually have."""

    def __init__(self, network, inputs, outputs):
        super().__init__()
        self.network = network
        names = ("centre", "spread", "mean", "std")
        for name, values in zip(names, (*inputs, *outputs), strict=True):
            self.register_buffer(name, torch.tensor(values))

    def forward(self, x):
        return self.network((x - self.centre) / self.spread) * self.std + self.mean


def by_channel(x):
    """Turn profiles that lie end to end into (column, channel, level)."""
    return x.reshape(x.size(0), -1, 60)


class OverLevels(nn.Module):
    """A two-way LSTM down and up the column, from some profiles to others."""

    def __init__(self, taken, hidden, made):
        super().__init__()
        self.lstm = nn.LSTM(taken, hidden, batch_first=True, bidirectional=True)
        self.head = nn.Linear(2 * hidden, made)

    def forward(self, x):
        return self.head(self.lstm(by_channel(x).transpose(1, 2))[0]).transpose(1, 2).flatten(1)


class Transformer(nn.Module):
    """Four encoder layers of four heads, with a token for each level."""

    def __init__(self, taken, width, made):
        super().__init__()
        self.embed, self.head = nn.Linear(taken, width), nn.Linear(width, made)
        self.position = nn.Parameter(torch.randn(1, 60, width))
        self.layers = nn.Sequential(*(self.layer(width) for _ in range(self.count)))

    count = 4

    @torch.jit.unused
    def layer(self, width):
        return nn.TransformerEncoderLayer(width, 4, 2 * width, 0.0, "gelu", batch_first=True)

    def forward(self, x):
        tokens = self.embed(by_channel(x).transpose(1, 2)) + self.position
        return self.head(self.layers(tokens)).transpose(1, 2).flatten(1)


class SqueezeformerBlock(nn.Module):
    """Attention, a feed-forward layer, a gated depthwise convolution and another such layer."""

    def __init__(self, width):
        super().__init__()
        self.qkv, self.project = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.first, self.second = (
            nn.Sequential(nn.Linear(width, 2 * width), nn.SiLU(), nn.Linear(2 * width, width))
            for _ in range(2)
        )
        self.convolve = nn.Sequential(
            nn.Conv1d(width, 2 * width, 1),
            nn.GLU(1),
            nn.Conv1d(width, width, 15, padding=7, groups=width),
            nn.BatchNorm1d(width),
            nn.SiLU(),
            nn.Conv1d(width, width, 1),
        )
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(4))

    def forward(self, x):
        heads = self.qkv(x).reshape(x.size(0), 60, 3, 4, -1).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(heads[0], heads[1], heads[2])
        x = self.norms[0](x + self.project(attended.transpose(1, 2).flatten(2)))
        x = self.norms[1](x + self.first(x))
        x = self.norms[2](x + self.convolve(x.transpose(1, 2)).transpose(1, 2))
        return self.norms[3](x + self.second(x))


class Squeezeformer(Transformer):
    count = 2

    @torch.jit.unused
    def layer(self, width):
        return SqueezeformerBlock(width)


def convolutions(taken, made):
    first, second = (nn.Conv1d(n, made, 3, padding=1) for n in (taken, made))
    return nn.Sequential(first, nn.GroupNorm(8, made), nn.SiLU(), second, nn.SiLU())


class UNet(nn.Module):
    """A U-Net over 60, 30 and 15 levels. It goes up once by each of the two usual ways."""

    def __init__(self, taken, width, made):
        super().__init__()
        self.top, self.middle = convolutions(taken, width), convolutions(width, 2 * width)
        self.bottom = convolutions(2 * width, 4 * width)
        self.spread = nn.ConvTranspose1d(4 * width, 2 * width, 2, stride=2)
        self.middle_up, self.top_up = (
            convolutions(4 * width, 2 * width),
            convolutions(3 * width, width),
        )
        self.head = nn.Conv1d(width, made, 1)

    def forward(self, x):
        top = self.top(by_channel(x))
        middle = self.middle(F.max_pool1d(top, 2))
        bottom = self.bottom(F.max_pool1d(middle, 2))
        middle = self.middle_up(torch.cat([middle, self.spread(bottom)], 1))
        stretched = F.interpolate(middle, scale_factor=2.0, mode="linear")
        return self.head(self.top_up(torch.cat([top, stretched], 1))).flatten(1)
