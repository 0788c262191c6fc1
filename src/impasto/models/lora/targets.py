"""Moved to `registry`."""

from impasto.models.lora.registry import known_targets

__all__ = ["known_targets"]
