"""`TextualInversion`, one source of `textual_inversion_path`: its tokens and their embeddings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from impasto.errors import RequestError
from impasto.models import sources
from impasto.models.controls import files

FIELD, TOKEN_FIELD = "textual_inversion_path", "textual_inversion_token"
_ENCODERS = {"clip_l": "text_encoder", "clip_g": "text_encoder_2"}  # the keys of a file for several encoders


class Embedding(NamedTuple):
    """The vectors that stand for a token in one text encoder."""

    token: str
    encoder: str  # the component's name
    vectors: torch.Tensor


class TextualInversion:
    """A file in diffusers', A1111's or SDXL's form. Creating one downloads and reads it."""

    def __init__(self, source: str, token: str | None) -> None:
        """`token` replaces the one that the file holds, or else takes from its name."""
        with files.reading(source):
            self.source = files.only_file(source, FIELD, ignored=["/"])
            self.file = sources.fetch(self.source)
            self.embeddings = self._parse(files.read_weights(self.file), Path(self.source).stem)
        for each in self.embeddings:
            vectors = each.vectors
            if not (isinstance(vectors, torch.Tensor) and vectors.is_floating_point() and vectors.ndim in (1, 2)):
                raise self.refusal(f"its {each.token[:100]} is no embedding")
            if not (vectors.numel() and vectors.isfinite().all()):
                raise self.refusal("its embedding is empty or not finite")
        if token is not None and len(self.tokens) > 1:
            raise RequestError(f"cannot rename the {len(self.tokens)} tokens of {source}; drop it", TOKEN_FIELD)
        self.embeddings = [each._replace(token=token or each.token) for each in self.embeddings]

    @property
    def tokens(self) -> list[str]:
        return list(dict.fromkeys(each.token for each in self.embeddings))

    def refusal(self, problem: str) -> RequestError:
        remedy = "give a textual inversion that was made for this model"
        return RequestError(f"{self.source} does not fit: {problem}; {remedy}", FIELD)

    def _parse(self, content: Any, name: str) -> list[Embedding]:
        if isinstance(content, torch.Tensor):
            content = {name: content}
        if not (isinstance(content, Mapping) and content):
            raise self.refusal("it holds no embedding")
        if "string_to_param" in content:  # A1111's pickle, whose other entries describe the training
            if len(content["string_to_param"]) != 1:
                raise self.refusal(f"it has {len(content['string_to_param'])} embeddings for one token")
            return [Embedding(str(content.get("name") or name), "text_encoder", *content["string_to_param"].values())]
        if content.keys() & _ENCODERS:
            if unknown := content.keys() - _ENCODERS:
                raise self.refusal(f"it has the unknown tensor {min(unknown)}")
            return [Embedding(name, _ENCODERS[key], vectors) for key, vectors in content.items()]
        return [Embedding(name if key == "emb_params" else str(key), "text_encoder", v) for key, v in content.items()]
