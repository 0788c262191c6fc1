"""Moved to `quantized`."""

from impasto.models.formats.quantized import QuantizedLinear, set_quantized

__all__ = ["QuantizedLinear", "set_quantized"]
