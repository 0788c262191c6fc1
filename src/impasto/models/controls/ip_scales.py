"""IP-Adapter scales, which diffusers keeps on the denoiser's shared attention processors."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, TypeVar

import torch

from impasto.errors import RequestError, one_line
from impasto.request import IPScale
from impasto.utils.schema import listed

T = TypeVar("T")
Scales = tuple[Hashable, ...]  # of each processor: a number, or a tuple with an entry for each adapter


class IPScales:
    """Reads and sets the scales of a model's IP-Adapters, so that each run can have its own."""

    def __init__(self, denoisers: Iterable[torch.nn.Module]) -> None:
        found = [
            (denoiser, path, layer)
            for denoiser in denoisers
            for path, layer in denoiser.named_modules()
            if "to_k_ip" in layer._modules and "scale" in vars(layer)
        ]
        self._denoiser = found[0][0] if found else None
        self._paths = [path for _, path, _ in found]
        self._processors = [vars(layer) for _, _, layer in found]

    def for_request(self, scale: IPScale | Sequence[IPScale] | None) -> Scales:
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
        by_processor = zip(*map(self._for_each_processor, values), strict=True)
        return tuple(new if isinstance(old, tuple) else new[0] for old, new in zip(own, by_processor, strict=True))

    def swap(self, scales: Scales) -> Scales:
        """Set the processors' scales, and return those that they had."""
        if (before := self._read()) != scales:
            for processor, scale in zip(self._processors, scales, strict=True):
                processor["scale"] = _nested(list, scale)
        return before

    def _for_each_processor(self, scale: IPScale) -> list[float]:
        """Spread one adapter's scale over the processors. Blocks that a map leaves out get 0, as in diffusers."""
        from diffusers.loaders.unet_loader_utils import _maybe_expand_lora_scales

        if not isinstance(scale, dict):
            return [scale] * len(self._paths)
        if not hasattr(self._denoiser, "down_blocks"):
            raise RequestError("has scales by block, which need a UNet; give a number", "ip_adapter_scale")
        parts: dict[str, Any] = dict(scale)
        for part, blocks in parts.items():
            for block in blocks if isinstance(blocks, dict) else ():  # diffusers would ignore one that is not there
                if not any(path.startswith(f"{part}_blocks.{block.removeprefix('block_')}.") for path in self._paths):
                    raise RequestError(f"names {part}.{block}, which has no attention; drop it", "ip_adapter_scale")
        try:
            (by_path,) = _maybe_expand_lora_scales(self._denoiser, [parts], default_scale=0.0)
        except ValueError as error:
            raise RequestError(f"does not fit the UNet ({one_line(error)}); correct it", "ip_adapter_scale") from error
        return [next((v for start, v in by_path.items() if path.startswith(f"{start}.")), 0.0) for path in self._paths]

    def _read(self) -> Scales:
        return tuple(_nested(tuple, processor["scale"]) for processor in self._processors)


def one_for_each(scales: Sequence[T], count: int, noun: str, field: str) -> list[T]:
    """Return a scale for each of `count` attachments, given one for all or one for each."""
    if len(scales) not in (1, count):
        remedy = "give one" if count == 1 else "give one for all, or one for each"
        raise RequestError(f"has {len(scales)} values for {count} {noun}{'s' * (count > 1)}; {remedy}", field)
    return list(scales) * (count // len(scales))


def _nested(container: type, value: Any) -> Any:
    return container(_nested(container, item) for item in value) if isinstance(value, list | tuple) else value
