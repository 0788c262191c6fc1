"""Encoding text without the work that a pipeline would discard: last layers, the head, and padding."""
