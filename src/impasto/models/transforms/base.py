"""The interface of a load option that changes a model."""

from typing import TYPE_CHECKING

from impasto.models.checkpoint import Checkpoint

if TYPE_CHECKING:
    from impasto.models.model import Model


class ModelTransform:
    """One load option's effect on a model. It reads its own fields of `ModelOptions`, and is inert if they are unset.

    To add an option, add its field, subclass this in a new file, and list an instance in `model.TRANSFORMS`. Each
    hook is optional, and runs for every transform in that order before the next hook runs for any.
    """

    def check(self, checkpoint: Checkpoint) -> None:
        """Raise a RequestError for options that this model cannot take. No weights have been downloaded yet."""

    def prepare(self, model: "Model") -> None:
        """Do what needs the device and must precede loading. `model.pipeline` does not exist yet."""

    def apply(self, model: "Model") -> None:
        """Change the loaded model in place."""
