"""A tuning's results on the disk, from which it resumes after a kill, and which later goals reuse.

A result is named by all that it depends on, so a stale one is never found. A damaged one is made again.
"""

import hashlib
import os
import shutil
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import is_dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from impasto.compilation.cache import CacheEntry, cache_folder, digest
from impasto.engine.processor import RequestProcessor
from impasto.errors import OutputError
from impasto.external.checkpoint import ExternalCheckpoint
from impasto.models.checkpoint import Checkpoint
from impasto.models.devices import choose_device
from impasto.models.lora.registry import lora_choices
from impasto.models.sampling.resolve import ResolvedRequest
from impasto.request import MEDIA_FIELDS, storable

_IRRELEVANT = ("served_model_name", "warmup_request", "embedding_cache_mb", "accelerator_path")  # load options


class Store:
    """The results for one model with its load options, on one machine."""

    def __init__(self, processor: RequestProcessor) -> None:
        checkpoint = processor.checkpoint
        # These include the offload and the tiling that were chosen, which depend on the memory that was free.
        options = {name: value for name, value in storable(checkpoint.options).items() if name not in _IRRELEVANT}
        # The fingerprint samples only the denoiser, and may miss a fine-tune.
        model = checkpoint.state_id or (checkpoint.index, checkpoint.fingerprint, _file_stamps(_sources(checkpoint)))
        self._kind = f"tune/{digest((options, model))}"
        self._device = choose_device(checkpoint.options.device)
        self.folder = cache_folder() / self._kind
        # Nothing tells that two pipelines in memory have the same code, so no later one can use these results.
        self.is_lasting = not checkpoint.state_id
        if not self.is_lasting:
            weakref.finalize(checkpoint, shutil.rmtree, self.folder, ignore_errors=True)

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
    """Return a hash of all that decides a row's output but its seed, with media by their contents."""
    request = resolved.request.but(seed=None, num_outputs_per_prompt=None, **dict.fromkeys(MEDIA_FIELDS))
    loras = [choice.lora().stamp for choice in lora_choices(request)]
    return digest((storable(request), _contents(resolved.arguments), loras))


def _sources(checkpoint: Checkpoint) -> list[str | Path]:
    """Return the files and folders that a model is loaded from."""
    options = checkpoint.options
    if isinstance(checkpoint, ExternalCheckpoint):
        return [*checkpoint.files, *sorted(options.code_path.rglob("*.py") if options.code_path else ())]
    # An old checkpoint has no folders for its components.
    weights = [
        file
        for name in checkpoint.components
        if not (checkpoint.folder / name).is_dir()
        for file in checkpoint.weight_files(name)
    ]
    folders = [checkpoint.folder / name for name in checkpoint.components]
    files = [source.fetch() for source in checkpoint.weight_sources]
    files += checkpoint.attachments.files()
    return [*folders, *weights, *files, *filter(None, (options.tiny_decoder, options.upsampler_path))]


def _contents(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _contents(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_contents, value))
    if is_dataclass(value):  # a condition
        return _contents(vars(value))
    if isinstance(value, torch.Generator):
        value = value.get_state()
    if isinstance(value, torch.Tensor):
        value = value.detach().to("cpu", torch.float32).numpy()
    if isinstance(value, Image.Image | np.ndarray):
        return np.asarray(value).shape, hashlib.sha256(value.tobytes()).hexdigest()
    return value


def _file_stamps(sources: Iterable[str | Path]) -> list[object]:
    """Return the size and the time of each file at or under these paths. A hub id has none."""
    paths = [Path(os.path.expanduser(source)) for source in sources]
    files = [file for path in paths for file in (path, *sorted(path.rglob("*"))) if file.is_file()]
    return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
