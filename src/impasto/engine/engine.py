"""The Python entrance."""

import functools
import gc
import os
import re
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from PIL import Image

from impasto.cache.block_settings import load_options_in, read_cache_file
from impasto.engine.admission import Admission
from impasto.engine.generation import generate
from impasto.engine.job import Job, T, Work
from impasto.engine.loop import DeviceLoop
from impasto.errors import ImpastoError, RequestError
from impasto.models.checkpoint import Checkpoint
from impasto.models.model import Model, check_options
from impasto.models.resolve import Call
from impasto.models.signature import REQUIRED, signature_of
from impasto.options import ModelOptions
from impasto.request import CACHE_FIELDS, LORA_FIELDS, Request
from impasto.result import Result


def open_model(options: Mapping[str, Any]) -> Admission:
    """Check load and cache options, and read the model's configuration. No weights are loaded."""
    cache = {key: value for key, value in options.items() if key in CACHE_FIELDS + LORA_FIELDS}
    load = {key: value for key, value in options.items() if key not in cache}
    if misplaced := Request.pick(load):
        raise RequestError("belongs to a request; give it to generate", next(iter(misplaced)))
    if cache.get("cache_dit_config") is not None:
        cache["cache_dit_config"] = read_cache_file(cache["cache_dit_config"])
        load = load_options_in(cache["cache_dit_config"]) | {k: v for k, v in load.items() if v is not None}
    checkpoint = Checkpoint(ModelOptions.parse(load))
    check_options(checkpoint)
    return Admission(checkpoint, cache)


class Engine:
    """A loaded model and the loop that runs it. Any number of threads may share one."""

    def __init__(self, admission: Admission) -> None:
        self.admission = admission
        warmup = _warmup_call(admission)
        self._loop = DeviceLoop()
        self._stop = weakref.finalize(self, self._loop.close)
        self._model: Model | None = None
        try:
            # Loaded on the device's thread: a second thread that computes would start a rival OpenMP pool.
            loading = Job(functools.partial(_load, admission))
            self._loop.add(loading)
            self._model = loading.result()
            if warmup:
                self.submit_call(warmup).result()
        except BaseException:
            self._stop.detach()
            self._loop.close(wait=False)
            raise

    @classmethod
    def from_pretrained(cls, model_path: str | os.PathLike[str], **options: Any) -> Self:
        """Load a hub id, a folder or "demo". `options` are the load and cache flags, with underscores."""
        return cls(open_model({"model_path": model_path, **options}))

    def generate(self, prompt: Any = None, **options: Any) -> Result:
        """Run a request to its end. `options` are the sampling and cache flags, with underscores."""
        job = self.submit(prompt, **options)
        try:
            return job.result()
        finally:
            job.cancel()  # on Ctrl-C

    def submit(self, prompt: Any = None, **options: Any) -> Job[Result]:
        """Check a request and queue it. A bad one raises here."""
        return self.submit_call(self.admission.admit({"prompt": prompt, **options}))

    def submit_call(self, call: Call) -> Job[Result]:
        return self.submit_work(lambda model, job: generate(model, call, job))

    def submit_work(self, work: Callable[[Model, Job[T]], Work[T]]) -> Job[T]:
        """Queue any work that yields denoiser calls."""
        if self._model is None:
            raise ImpastoError("the engine is closed; make a new one")
        job = Job(functools.partial(work, self._model), owner=self)
        self._loop.add(job)
        return job

    def close(self) -> None:
        """Cancel what is unfinished, and free the device."""
        self._stop()
        self._model = None
        if torch.cuda.is_initialized():
            gc.collect()
            torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _load(admission: Admission, job: Job[Model]) -> Work[Model]:
    yield from ()
    return Model(admission.checkpoint, admission.loras.close())


def _warmup_call(admission: Admission) -> Call | None:
    options = admission.checkpoint.options
    if options.warmup_request is None and not options.enable_torch_compile:
        return None
    values = options.warmup_request or {}
    signature = signature_of(admission.checkpoint.pipeline_class)
    short: dict[str, Any] = {"prompt": "warm-up", "num_inference_steps": 2}
    defaults = {field: value for field, value in short.items() if signature.parameter(field)}
    picture = signature.parameter("image_path")
    if picture and (signature.defaults[picture] is REQUIRED or re.search("Edit|Img2Img|ImageTo", signature.name)):
        defaults["image_path"] = Image.new("RGB", (512, 512), "grey")
    try:
        return admission.admit(defaults | ({} if values.get("cache_plan") else {"speedup": 1}) | values)
    except RequestError as error:
        raise RequestError(str(error), "warmup_request") from error
