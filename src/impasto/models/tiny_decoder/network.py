"""The network of a tiny decoder, built from the shapes of its tensors.

A file numbers its layers in order. The numbers that it skips are layers with no weights, and their neighbours tell
which they are.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import nn

Shapes = Mapping[str, Sequence[int]]

_COLOURS = 3
_NORM_GROUPS = 4


class Network(nn.Sequential):
    """Decodes one latent frame into one or more frames, as (frames, 3, height, width) in [0, 1]."""

    def forward(self, x: torch.Tensor, past: Sequence[torch.Tensor]) -> tuple[torch.Tensor, list[torch.Tensor]]:  # type: ignore[override]
        """`past` holds the last frame that each causal block has seen. Return the frames, and the next `past`."""
        latest: list[torch.Tensor] = []
        for layer in self:
            if isinstance(layer, Block) and layer.is_causal:
                previous = torch.cat([past[len(latest)], x[:-1]])
                latest.append(x[-1:].clone())
                x = layer(x, previous)
            else:
                x = layer(x)
        return x.clamp(0, 1), latest

    def empty_past(self, x: torch.Tensor) -> list[torch.Tensor]:
        """Return the `past` of a video's first latent frame, which is all zeros."""
        past, (height, width) = [], x.shape[2:]
        for layer in self:
            height, width = height * _spatial_ratio(layer), width * _spatial_ratio(layer)
            if isinstance(layer, Block) and layer.is_causal:
                past.append(x.new_zeros(1, height, width, layer.channels).permute(0, 3, 1, 2))
        return past

    @property
    def latent_channels(self) -> int:
        return next(layer.in_channels for layer in self if isinstance(layer, nn.Conv2d))

    @property
    def spatial_ratio(self) -> int:
        return math.prod(map(_spatial_ratio, self))

    @property
    def temporal_ratio(self) -> int | None:
        """The frames that one latent frame gives, or None for a decoder of images."""
        ratios = [layer.ratio for layer in self if isinstance(layer, TemporalUpsample)]
        return math.prod(ratios) if ratios else None


class SoftClamp(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.tanh(x / 3) * 3


class Block(nn.Module):
    """A residual block. A causal one sees the previous frame beside the current one."""

    def __init__(self, shapes: Shapes, channels: int, is_causal: bool, activation: nn.Module) -> None:
        super().__init__()
        self.channels, self.is_causal = channels, is_causal
        self.conv = _stack(_children(shapes, "conv."), 2 * channels if is_causal else channels, activation)
        pool = _children(shapes, "pool.")
        self.pool = _stack(pool, channels, activation) if pool else None
        # The ConvNeXt kind starts with a depthwise convolution, and has no activation after the sum.
        self.activation = nn.Identity() if self.conv[0].groups == self.conv[0].in_channels else activation

    def forward(self, x: torch.Tensor, previous: torch.Tensor | None = None) -> torch.Tensor:
        if self.pool is not None:
            x = x + self.pool(x)
        output: torch.Tensor = self.activation(self.conv(x if previous is None else torch.cat([x, previous], 1)) + x)
        return output


class TemporalUpsample(nn.Module):
    """Turns each frame into `ratio` frames."""

    def __init__(self, shapes: Shapes, channels: int) -> None:
        super().__init__()
        self.ratio = shapes["conv.weight"][0] // channels
        self.conv = nn.Conv2d(channels, self.ratio * channels, 1, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        frames = self.conv(x).unflatten(1, (self.ratio, -1)).movedim(2, -1).flatten(0, 1)
        channels_last: torch.Tensor = frames.movedim(-1, 1)
        return channels_last


def build_network(shapes: Shapes, activation: nn.Module) -> Network:
    """Build the network that has these tensors. Loading them into it shows whether any is left over or missing."""
    numbered = _children(shapes, "")
    is_video = any("conv.weight" in layer for layer in numbered.values())
    channels = numbered[min(numbered)]["weight"][1]
    layers: list[nn.Module] = []
    for index in range(max(numbered) + 1):
        if "weight" in (own := numbered.get(index, {})):
            layers.append(_convolution(own, channels))
            channels = own["weight"][0]
        elif "conv.weight" in own:
            layers.append(TemporalUpsample(own, channels))
        elif own:
            layers.append(Block(own, channels, is_video, activation))
        elif not layers:
            layers.append(SoftClamp())
        elif isinstance(layers[-1], Block):
            layers.append(nn.Upsample(scale_factor=2))
        elif isinstance(layers[-1], nn.Conv2d):
            layers.append(activation)
        elif layers[-1] is activation:
            layers.append(nn.PixelShuffle(2))
            channels //= 4
        else:
            raise ValueError(f"layer {index} is missing")
    patch = math.isqrt(channels // _COLOURS)
    if channels != _COLOURS * patch**2:
        raise ValueError(f"its last layer gives {channels} channels, which are not RGB")
    return Network(*layers, *([nn.PixelShuffle(patch)] if patch > 1 else []))


def _children(shapes: Shapes, prefix: str) -> dict[int, Shapes]:
    """Group the tensors named PREFIX + NUMBER.REST by their number."""
    found: dict[int, dict[str, Sequence[int]]] = defaultdict(dict)
    for key, shape in shapes.items():
        if key.startswith(prefix):
            number, _, rest = key.removeprefix(prefix).partition(".")
            found[int(number)][rest] = shape
    return dict(found)


def _stack(numbered: Mapping[int, Shapes], channels: int, activation: nn.Module) -> nn.Sequential:
    layers: list[nn.Module] = []
    for index in range(max(numbered) + 1):
        if (own := numbered.get(index)) is None:
            layers.append(activation)
        elif len(own["weight"]) == 1:
            layers.append(nn.GroupNorm(_NORM_GROUPS, channels))
        else:
            layers.append(_convolution(own, channels))
            channels = own["weight"][0]
    return nn.Sequential(*layers)


def _convolution(shapes: Shapes, channels: int) -> nn.Conv2d:
    outputs, per_group, side, _ = shapes["weight"]
    return nn.Conv2d(channels, outputs, side, padding=side // 2, groups=channels // per_group, bias="bias" in shapes)


def _spatial_ratio(layer: nn.Module) -> int:
    return int(getattr(layer, "scale_factor", None) or getattr(layer, "upscale_factor", 1))
