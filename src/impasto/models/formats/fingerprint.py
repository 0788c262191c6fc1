"""Moved to `files`."""

from impasto.models.formats.files import digest, samples_of

__all__ = ["digest", "samples_of"]
