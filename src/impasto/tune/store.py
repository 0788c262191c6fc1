"""A tuning's results on the disk, from which it resumes after a kill, and which later goals reuse.

A result is named by all that it depends on, so a stale one is never found. A damaged one is made again.
"""

import hashlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from impasto.compilation.cache import CacheEntry, cache_folder, digest
from impasto.engine.processor import RequestProcessor
from impasto.errors import OutputError
from impasto.models.devices import choose_device
from impasto.models.sampling.resolve import ResolvedRequest
from impasto.request import storable
from impasto.utils.schema import listed

_WEIGHT_OPTIONS = ("transformer_weights_path", "text_encoder_path", "vae_path", "tiny_decoder", "upsampler_path")
_IRRELEVANT_OPTIONS = ("served_model_name", "warmup_request", "embedding_cache_mb", "accelerator_path")


class Store:
    """The results for one model with its load options, on one machine."""

    def __init__(self, processor: RequestProcessor) -> None:
        checkpoint = processor.checkpoint
        options = {name: value for name, value in processor.load_options.items() if name not in _IRRELEVANT_OPTIONS}
        # The fingerprint samples only the denoiser, and may miss a fine-tune.
        sources = [str(checkpoint.folder / name) for name in checkpoint.components]
        sources += [source for name in _WEIGHT_OPTIONS for source in listed(options.get(name)) or ()]
        sources += [checkpoint.name] if checkpoint.is_file else []
        self._kind = f"tune/{digest((storable(options), checkpoint.fingerprint, _file_stamps(sources)))}"
        self._device = choose_device(checkpoint.options.device)
        self.folder = cache_folder() / self._kind

    def has(self, *key: object) -> bool:
        return self._entry(key).path.is_file()

    def read(self, *key: object) -> bytes | None:
        return self._entry(key).read()

    def write(self, data: bytes, *key: object) -> None:
        try:
            self._entry(key).write_or_raise(data)
        except OutputError as error:
            raise OutputError(f"tuning keeps its runs on the disk, in IMPASTO_CACHE_DIR, and {error}") from error

    def _entry(self, key: object) -> CacheEntry:
        return CacheEntry(self._kind, key, self._device)


def row_key(resolved: ResolvedRequest) -> str:
    """Return a hash of all that decides a row's output but its seed, with images by their contents."""
    request = resolved.request.but(seed=None, num_outputs_per_prompt=None, image_path=None, mask_path=None)
    return digest((storable(request), _contents(resolved.arguments), _file_stamps(request.lora_path or ())))


def _contents(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _contents(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_contents, value))
    if isinstance(value, torch.Generator):
        value = value.get_state()
    if isinstance(value, torch.Tensor):
        value = value.detach().to("cpu", torch.float32).numpy()
    if isinstance(value, Image.Image | np.ndarray):
        return np.asarray(value).shape, hashlib.sha256(value.tobytes()).hexdigest()
    return value


def _file_stamps(sources: Iterable[str]) -> list[object]:
    """Return the size and the time of each file at or under these paths. A hub id has none."""
    paths = [Path(os.path.expanduser(source)) for source in sources]
    files = [file for path in paths for file in (path, *sorted(path.rglob("*"))) if file.is_file()]
    return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
