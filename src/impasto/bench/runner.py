"""Admits, loads and times one contender of `impasto bench model`, in its worker."""

import functools
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from impasto.bench.contenders import Contender
from impasto.bench.messages import Admitted, Loaded, Round
from impasto.bench.stock import StockModel, check_stock
from impasto.check.machine import describe
from impasto.engine.engine import Engine
from impasto.engine.open_model import open_model
from impasto.models import demo
from impasto.models.devices import choose_device, memory_mb
from impasto.models.outputs import Media
from impasto.models.sampling.signature import signature_of
from impasto.options import OFFLOAD_FIELDS, ModelOptions
from impasto.request import SAMPLING_FIELDS, Request, storable, warmup_for
from impasto.result import Result


class Runner:
    """One contender. Creating it checks the options, and loads no weights."""

    _model: Engine | StockModel

    def __init__(self, contender: Contender) -> None:
        self._contender, self._request = contender, Request.pick(contender.options)
        options = ModelOptions.pick(contender.options)
        if ModelOptions.parse(options).compiling_option:  # as in `impasto generate`
            options.setdefault("warmup_request", warmup_for(self._request, is_only_request=True))
        options["cache_dit_config"] = self._request.get("cache_dit_config")
        self._processor = open_model(options, only_request=Request.parse(self._request))
        self._checkpoint = checkpoint = self._processor.checkpoint
        self._device = choose_device(checkpoint.options.device)
        takes_prompt = signature_of(checkpoint.pipeline_class).parameter("prompt")
        if takes_prompt and "prompt" not in self._request.get("diffusers_kwargs", ()):
            self._request.setdefault("prompt", demo.PROMPT)
        self._resolved = self._processor.admit(self._request)
        if contender.is_stock:
            check_stock(checkpoint, self._resolved.request)

    def prepare(self) -> Admitted:
        """Choose the offload, and read the model's files into the page cache.

        Otherwise the first contender alone would wait for the download and the disk.
        """
        checkpoint = self._checkpoint
        self._processor.choose_offload(self._resolved.request)
        with checkpoint.loading():
            files = [file for name in checkpoint.components for file in checkpoint.weight_files(name)]
            files += [source.fetch() for source in checkpoint.weight_sources]
        for file in files:
            _read_once(file)
        return Admitted([field for field in OFFLOAD_FIELDS if getattr(checkpoint.options, field)])

    def load(self, offload: list[str]) -> Loaded:
        checkpoint, outputs = self._checkpoint, self._request.get("num_outputs_per_prompt", 1)
        # Stock encodes every prompt, so the engine must too. A batch has at most each output's two CFG calls.
        changes = {"embedding_cache_mb": 0, "batching_max_size": min(checkpoint.options.batching_max_size, 2 * outputs)}
        changes |= {"auto_offload": False} | dict.fromkeys(offload, True)
        checkpoint.options = checkpoint.options.model_copy(update=changes)
        started, warmup = time.perf_counter(), 0.0
        if self._contender.is_stock:
            self._model = StockModel(checkpoint, self._resolved)
            if self._contender.name == "stock-compiled":
                self._model.compile()
        else:
            self._model = Engine(self._processor)
            warmup = self._model.stats()["warmup_seconds"]
        return Loaded(time.perf_counter() - started - warmup, warmup)

    def run(self, changes: Mapping[str, object], file: str | None) -> Round:
        """Time the request with another prompt and seed, and save its outputs' arrays in `file`.

        A request that sets off a compilation in the background is timed again once that is in use.
        """
        started = time.perf_counter()
        measured = self._run_once(changes, file)
        while self._is_compiling():
            while self._is_compiling():
                time.sleep(0.1)
            self._run_once(changes, None)  # loads the new graph, and checks it against stock
            discarded = time.perf_counter() - started
            measured = self._run_once(changes, file)
            measured.discarded_seconds = discarded
        return measured

    def _is_compiling(self) -> bool:
        return isinstance(self._model, Engine) and self._model.stats()["compiling"] > 0

    def _run_once(self, changes: Mapping[str, object], file: str | None) -> Round:
        given = {name: value for name, value in changes.items() if value is not None}
        resolved, started = self._processor.admit(self._request | given), time.perf_counter()
        media: Media | Result
        if isinstance(self._model, StockModel):
            media, stages = self._model.generate(resolved)
            precision = self._model.precision
        else:
            media = self._model.submit_call(resolved).result()
            stages, precision = media.metrics["stages"], media.model["dit_precision"]
        seconds = {stage: ms / 1000 for stage, ms in stages.items()} | {"whole": time.perf_counter() - started}
        peak = memory_mb(self._device)["peak_reserved_mb"]
        if file:
            np.savez(file, allow_pickle=False, **_arrays(media))
        settings = {name: value for name, value in storable(resolved.request).items() if name in SAMPLING_FIELDS}
        return Round(seconds, peak, media.warnings, settings, describe(self._device, precision))


@functools.cache
def _read_once(file: Path) -> None:
    with suppress(OSError), file.open("rb", buffering=0) as stream:  # loading reports a bad file
        while stream.read(2**24):
            pass


def _arrays(media: Media | Result) -> dict[str, NDArray[Any]]:
    """Return each track of each output, under a name such as "0.frames"."""
    tracks: dict[str, Sequence[object]] = {"image": media.images, "frames": media.frames, "audio": media.audio}
    tracks |= {name: [latent.float() for latent in getattr(media, name)] for name in ("latents", "audio_latents")}
    return {f"{i}.{name}": np.asarray(value) for name, values in tracks.items() for i, value in enumerate(values)}
