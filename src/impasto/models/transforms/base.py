"""The interface of a load option that changes a model."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from impasto.models.checkpoint import Checkpoint

if TYPE_CHECKING:
    from impasto.models.model import Model


class ModelTransform(ABC):
    """A change to a loaded model. It reads its own fields of the load options, and does nothing if they are unset."""

    def check(self, checkpoint: Checkpoint) -> None:  # noqa: B027 (not every transform has options to refuse)
        """Raise a RequestError for options that this model cannot take. It runs before any weights are downloaded."""

    @abstractmethod
    def apply(self, model: "Model") -> None:
        """Change the model in place. The transforms before this one in the list have been applied."""
