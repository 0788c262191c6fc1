"""IP-Adapter scales, which diffusers keeps on the denoiser's shared attention processors."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch

from impasto.errors import RequestError
from impasto.utils.schema import listed

Scales = tuple[Hashable, ...]  # of each processor: a number, or a tuple with an entry for each adapter


class IPScales:
    """Reads and sets the scales of a model's IP-Adapters, so that each run can have its own."""

    def __init__(self, denoisers: Iterable[torch.nn.Module]) -> None:
        layers = (layer for denoiser in denoisers for layer in denoiser.modules())
        self._processors = [vars(layer) for layer in layers if "to_k_ip" in layer._modules and "scale" in vars(layer)]

    def for_request(self, scale: float | Sequence[float] | None) -> Scales:
        """Return the scales for an `ip_adapter_scale`. None keeps those that the processors have."""
        if scale is None:
            return self._read()
        if not self._processors:
            raise RequestError(
                "this model has no IP-Adapter; load with ip_adapter_path, or drop it", "ip_adapter_scale"
            )
        own, values = self._read(), listed(scale)
        count = len(own[0]) if isinstance(own[0], tuple) else 1
        values = one_for_each(values, count, "IP-Adapter", "ip_adapter_scale")
        return tuple(tuple(values) if isinstance(each, tuple) else values[0] for each in own)

    def swap(self, scales: Scales) -> Scales:
        """Set the processors' scales, and return those that they had."""
        if (before := self._read()) != scales:
            for processor, scale in zip(self._processors, scales, strict=True):
                processor["scale"] = _nested(list, scale)
        return before

    def _read(self) -> Scales:
        return tuple(_nested(tuple, processor["scale"]) for processor in self._processors)


def one_for_each(scales: Sequence[float], count: int, noun: str, field: str) -> list[float]:
    """Return a scale for each of `count` attachments, given one for all or one for each."""
    if len(scales) not in (1, count):
        remedy = "give one" if count == 1 else "give one for all, or one for each"
        raise RequestError(f"has {len(scales)} values for {count} {noun}{'s' * (count > 1)}; {remedy}", field)
    return list(scales) * (count // len(scales))


def _nested(container: type, value: Any) -> Any:
    return container(_nested(container, item) for item in value) if isinstance(value, list | tuple) else value
