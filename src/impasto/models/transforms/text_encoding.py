"""The speed mode's transform for text encoders."""

from impasto.models.encoding.encoders import TextEncoding
from impasto.models.model import Model, ModelTransform


class TrimTextEncoding(ModelTransform):
    """Sets `Model.text_encoding`, which skips the layers and the padding whose results the pipeline discards."""

    def apply(self, model: Model) -> None:
        # A part of a model sends its encoders' whole outputs to the next process, and cannot see what that one reads.
        if model.options.performance_mode == "speed" and not model.part:
            model.text_encoding = TextEncoding(model.embeddings)
