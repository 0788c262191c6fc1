"""Keeps the server's file paths out of everything that a client sees."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from impasto.models.checkpoint import Checkpoint
from impasto.models.sampling.checks import lacked_input
from impasto.options import ATTACHMENTS
from impasto.request import FIELDS, MEDIA_FIELDS, NOT_STORED, map_files
from impasto.server.errors import ApiError, explain, without_paths
from impasto.server.protocol import Data, JobSpec
from impasto.utils.schema import listed

_MODEL_FILES = (
    *("upsampler_path", "transformer_weights_path", "text_encoder_path", "vae_path"),
    *("tiny_decoder", "accelerator_path"),
    *ATTACHMENTS,
)
_FILES = (*_MODEL_FILES, "lora_path", "lora_weight_name", "cache_plan")
# For a request field that no route takes directly, the body field through which a client sets it.
_CLIENT_NAMES = {name: spec.http_names[0] for name, spec in FIELDS.items() if not spec.routes}


class Redactor:
    """Rewrites the engine's errors, warnings and records: removes paths, and uses the client's field names."""

    def __init__(self, name: str, checkpoint: Checkpoint, options: Data) -> None:
        base_is_local = not (checkpoint.is_demo or checkpoint.on_hub)
        is_local = os.path.isfile(os.path.expanduser(checkpoint.name)) if checkpoint.is_file else base_is_local
        default_media = options.keys() & MEDIA_FIELDS
        self._hidden = (*_FILES, *default_media, *["model_path"] * is_local, *["base_model"] * base_is_local)
        extras = options.get("diffusers_kwargs", {})
        self._hidden_extras = [key for key, value in extras.items() if map_files(key, value, lambda _: None) != value]
        files = [file for field in _MODEL_FILES for file in listed(options.get(field, []))]
        aliases = {re.sub(r"^\w+=", "", file): "<path>" for file in files}  # NAME=FILE names the component
        aliases |= {checkpoint.base: "<path>"} if base_is_local else {}
        aliases |= dict(zip(options.get("lora_path", []), options.get("lora_nickname", []), strict=True))
        aliases |= {checkpoint.name: name} if is_local else {}
        self._aliases: list[tuple[str, str]] = []
        self.add_aliases(aliases)

    def add_aliases(self, aliases: dict[str, str]) -> None:
        """Show these names in place of these paths."""
        absolute = {os.path.abspath(os.path.expanduser(path)): alias for path, alias in aliases.items()}
        aliases = dict(self._aliases) | aliases | absolute
        # Known paths are matched whole, even with spaces. The longest goes first, as one may contain another.
        self._aliases = sorted(((p, a) for p, a in aliases.items() if "/" in p.strip("./")), key=lambda e: -len(e[0]))

    def record(self, record: Data) -> Data:
        """Return the record to store in a PNG or MP4, with NOT_STORED in place of paths."""
        if hidden := [key for key in self._hidden_extras if key in record.get("diffusers_kwargs", {})]:
            record = record | {"diffusers_kwargs": record["diffusers_kwargs"] | dict.fromkeys(hidden, NOT_STORED)}
        return {key: NOT_STORED if key in self._hidden else value for key, value in record.items()}

    def warning(self, text: str, spec: JobSpec) -> str:
        """Rewrite a warning. It keeps width, height and num_frames, as its numbers are not size or seconds."""
        return self._text(text, {field: name for field, name in spec.names.items() if name not in ("size", "seconds")})

    def _text(self, text: str, names: dict[str, str]) -> str:
        for path, alias in self._aliases:
            text = text.replace(path, alias)
        names = _CLIENT_NAMES | names
        text = without_paths(text).replace(" or prompt_path", "")
        return re.sub(r"^\w+(?=:)|\b[a-z]+_\w+", lambda word: names.get(word[0], word[0]), text)

    def explain(self, error: BaseException, spec: JobSpec) -> ApiError:
        explained = explain(error)
        param = explained.param and (_CLIENT_NAMES | spec.names).get(explained.param, explained.param)
        text = self._text(str(explained), spec.names)
        text = re.sub(r"^seconds: is (\d+),", r"seconds: comes to \1 frames,", text)
        if spec.task == "image" and "image_path" not in spec.values and lacked_input(error) == "image_path":
            text += " to /v1/images/edits"
        return ApiError(explained.status, explained.code, text, param, explained.retry_after)

    @contextmanager
    def errors(self, spec: JobSpec) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise self.explain(error, spec) from None
