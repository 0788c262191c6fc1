"""Accelerators: techniques that make a pipeline run cheaper, at some cost in fidelity."""

from impasto.accelerators.base import Accelerator, AcceleratorConfig, DenoiserInput, SamplingLoop, SchedulerStep

__all__ = ["Accelerator", "AcceleratorConfig", "DenoiserInput", "SamplingLoop", "SchedulerStep"]
