"""Names a model's denoiser weights by their content, so that a plan is used only with the weights it was fitted on."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import safetensors
import torch

_VALUES = 8  # from the start of each tensor
_GGUF_BYTES = 64

Sample = tuple[str, list[float]]


def digest(description: Any) -> str:
    return hashlib.sha256(json.dumps(description).encode()).hexdigest()[:16]


def samples_of(files: Iterable[Path]) -> list[Sample]:
    """The first few values of every tensor, rounded so that an fp16 variant or a wider copy gives the same."""
    return sorted(sample for file in files for sample in _samples(file))


def _samples(file: Path) -> Iterator[Sample]:
    def head(tensor: torch.Tensor) -> list[float]:
        return tensor.flatten()[:_VALUES].to(torch.float16).to(torch.bfloat16).tolist()

    if file.suffix == ".bin":
        yield from ((key, head(tensor)) for key, tensor in torch.load(file, "cpu", weights_only=True).items())
    elif file.suffix == ".gguf":
        import gguf

        for entry in gguf.GGUFReader(file).tensors:
            yield entry.name, entry.data.reshape(-1).view("uint8")[:_GGUF_BYTES].tolist()
    else:
        with safetensors.safe_open(file, "pt") as tensors:
            yield from ((key, head(tensors.get_tensor(key))) for key in tensors.keys())  # noqa: SIM118 (not a dict)
