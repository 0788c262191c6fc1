"""Mapping a request onto the arguments of a pipeline."""
