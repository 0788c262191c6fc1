"""The API for running models that are not diffusers pipelines. An adapter subclasses `ExternalModel`."""

from impasto.external.api import ExternalModel, Pictures, Setup

__all__ = ["ExternalModel", "Pictures", "Setup"]
