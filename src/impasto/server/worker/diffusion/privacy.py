"""What the engine says, put in the client's words and with the server's paths taken out."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from impasto.models.checkpoint import Checkpoint
from impasto.request import NOT_STORED
from impasto.server.errors import ApiError, explain, without_paths
from impasto.server.protocol import IMAGE_KEYS, Data, JobSpec
from impasto.utils.schema import listed

_WEIGHT_FILES = ("upsampler_path", "transformer_weights_path", "text_encoder_path", "vae_path")
_FILES = (*_WEIGHT_FILES, "lora_path", "lora_weight_name", "cache_plan")
_NAMES = {
    "cache_plan": "quality",
    "cache_backend": "cache_dit_params",
    **dict.fromkeys(("lora_path", "lora_nickname", "lora_scale", "lora_target", "lora_weight_name"), "lora"),
}


class Privacy:
    def __init__(self, name: str, checkpoint: Checkpoint, options: Data) -> None:
        base_is_local = not (checkpoint.is_demo or checkpoint.on_hub)
        is_local = os.path.isfile(os.path.expanduser(checkpoint.name)) if checkpoint.is_file else base_is_local
        self._hidden = (*_FILES, *["model_path"] * is_local, *["base_model"] * base_is_local)
        extras = options.get("diffusers_kwargs", {})
        self._hidden_extras = [key for key in extras if key.endswith(IMAGE_KEYS)]
        files = [file for field in _WEIGHT_FILES for file in listed(options.get(field, []))]
        aliases = {re.sub(r"^\w+=", "", file): "<path>" for file in files}  # NAME=FILE names the component
        aliases |= {checkpoint.base: "<path>"} if base_is_local else {}
        aliases |= dict(zip(options.get("lora_path", []), options.get("lora_nickname", []), strict=True))
        aliases |= {checkpoint.name: name} if is_local else {}
        aliases |= {os.path.abspath(os.path.expanduser(path)): alias for path, alias in aliases.items()}
        # These are known whole, spaces and all. The longest goes first, as one may lie within another.
        self._aliases = sorted(((p, a) for p, a in aliases.items() if "/" in p.strip("./")), key=lambda e: -len(e[0]))

    def record(self, record: Data) -> Data:
        """The request that a file carries."""
        if hidden := [key for key in self._hidden_extras if key in record.get("diffusers_kwargs", {})]:
            record = record | {"diffusers_kwargs": record["diffusers_kwargs"] | dict.fromkeys(hidden, NOT_STORED)}
        return {key: NOT_STORED if key in self._hidden else value for key, value in record.items()}

    def warning(self, text: str, order: JobSpec) -> str:
        """One about a side or a frame count keeps that name, as its numbers are not a size or seconds."""
        return self._text(text, {field: name for field, name in order.names.items() if name not in ("size", "seconds")})

    def _text(self, text: str, names: dict[str, str]) -> str:
        for path, alias in self._aliases:
            text = text.replace(path, alias)
        names = _NAMES | names
        text = without_paths(text).replace(" or prompt_path", "")
        return re.sub(r"^\w+(?=:)|\b[a-z]+_\w+", lambda word: names.get(word[0], word[0]), text)

    def explain(self, error: BaseException, order: JobSpec) -> ApiError:
        told = explain(error)
        param = told.param and (_NAMES | order.names).get(told.param, told.param)
        return ApiError(told.status, told.code, self._text(str(told), order.names), param)

    @contextmanager
    def errors(self, order: JobSpec) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise self.explain(error, order) from None
