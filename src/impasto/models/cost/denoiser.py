"""The arithmetic of a denoiser call, counted from the denoiser's layers without running it."""

import math
import re
from collections.abc import Iterator

import torch
from torch.nn.modules.conv import _ConvNd

from impasto.models.cost.work import Layer, Shapes, Work
from impasto.models.memory.activations import is_unet
from impasto.utils.blocks import block_lists

# Layers that see only the prompt, the timestep, a sound track or some of the tokens, so that a size adds little.
_NOT_OF_TOKENS = re.compile(
    r"norm|ada_?ln|modulation|_mod\b|time|emb|context|add_|txt|text|audio|experts|processor|lora_|"
    r"(attn2|cross_att\w*)\.(to_[kv]|[kv]_proj)",
    re.IGNORECASE,
)
_QUERIES = re.compile(r"(^|\.)(to_q|to_query|q_proj|wq|(to_)?qkv\w*)(\.base_layer)?$")
_NOT_AMONG_TOKENS = re.compile(r"attn2|cross|temp|motion")  # attention to the prompt, or along frames alone
_HEAD_SIZE = 64  # where the layers do not tell
_MOVES = 2  # times that a layer's output is written again, by a norm, an activation or a residual


class DenoiserWork:
    """A denoiser's operations: a part for each token, and a part for each pair of tokens that attend to each other."""

    def __init__(self, denoiser: torch.nn.Module) -> None:
        self.is_unet = is_unet(denoiser)
        self.shapes = Shapes()  # for each token, or pair of tokens
        self._moved = 0.0
        for prefix, part, share in _parts(denoiser):
            for path, layer in part.named_modules(prefix=prefix):
                if not _NOT_OF_TOKENS.search(path):
                    self._count(denoiser, path, layer, share)

    def of(self, tokens: float, frames: int, rows: int) -> Work:
        """Return the work of a call with these tokens over all its `frames`. A UNet attends within each frame."""
        pairs = tokens**2 / (frames if self.is_unet else 1)
        per_token, per_pair = self.shapes.layers.total(), self.shapes.head_sizes.total()
        return Work(rows * tokens * per_token, rows * pairs * per_pair, rows * tokens * self._moved)

    def _count(self, denoiser: torch.nn.Module, path: str, layer: torch.nn.Module, share: float) -> None:
        if isinstance(layer, _ConvNd):
            shape = Layer(layer.in_channels // layer.groups, layer.out_channels, layer.kernel_size)
            self._add(shape, share / math.prod(layer.stride))
        if hasattr(layer, "base_layer") or not isinstance(width := getattr(layer, "in_features", None), int):
            return
        outputs: int = getattr(layer, "out_features", 0)
        self._add(Layer(width, outputs), share)
        if (query := _QUERIES.search(path)) and not _NOT_AMONG_TOKENS.search(path):
            attention, width = denoiser.get_submodule(path[: query.start()]), min(width, outputs)
            if "Linear" not in type(getattr(attention, "processor", None)).__name__:  # linear attention has no pairs
                heads = getattr(attention, "heads", None)
                head_size = max(1, width // heads) if isinstance(heads, int) else _HEAD_SIZE
                self.shapes.head_sizes[head_size] += math.ceil(4 * width * share**2)

    def _add(self, layer: Layer, share: float) -> None:
        self.shapes.layers[layer] += round(2 * layer.inputs * layer.outputs * math.prod(layer.kernel) * share)
        self._moved += _MOVES * layer.outputs * share


def _parts(denoiser: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module, float]]:
    """Yield the parts that the tokens pass through: the path of each, and the share of the tokens that it sees."""
    lists = block_lists(denoiser)
    if not lists:
        yield "", denoiser, 1
    if not (is_unet(denoiser) and lists.keys() >= {"down_blocks", "up_blocks"}):
        yield from ((path, blocks, 1) for path, blocks in lists.items())
        return
    last = len(lists["down_blocks"]) - 1  # each level of a UNet halves both sides
    yield from ((f"down_blocks.{i}", block, 4.0**-i) for i, block in enumerate(lists["down_blocks"]))
    yield from ((f"up_blocks.{i}", block, 4.0 ** (i - last)) for i, block in enumerate(lists["up_blocks"]))
    if (middle := getattr(denoiser, "mid_block", None)) is not None:
        yield "mid_block", middle, 4.0**-last
