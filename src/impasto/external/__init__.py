"""Models that are no diffusers pipelines."""

from impasto.external.api import ExternalModel, Pictures, Setup

__all__ = ["ExternalModel", "Pictures", "Setup"]
