"""A drop-in for SGLang Diffusion's Python API, built on `Engine`."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from impasto.accelerators.block_cache.settings import read_cache_file
from impasto.engine.engine import Engine
from impasto.engine.open_model import open_model
from impasto.errors import RequestError, warn_caller
from impasto.models.sampling.arguments import as_request_fields
from impasto.options import ModelOptions, OutputOptions
from impasto.output_files import OutputFiles
from impasto.peers.sglang_loras import ActiveLoras
from impasto.peers.tables import flattened, image_note, rules_for, without_idle_lora
from impasto.peers.variables import Variables, has_block_cache, is_cache_setting, peer_variables
from impasto.request import DEFAULT_FIELDS, Request
from impasto.utils.problems import Problems, errors_in
from impasto.utils.rules import describe_notes, translate
from impasto.utils.schema import listed

_LOAD_FIELDS = (*ModelOptions.model_fields, *DEFAULT_FIELDS, *OutputOptions.model_fields)
_REQUEST_FIELDS = (*Request.model_fields, *OutputOptions.model_fields)
_CHECKED_LATER = (*Request.model_fields, "worker_python")  # the engine refuses those that are no load options


@dataclass(frozen=True)
class GenerationResult:
    """One output, in SGLang Diffusion's format."""

    frames: list[NDArray[np.uint8]] | None = field(repr=False)  # each height x width x 3; an image is one frame
    audio: NDArray[np.float32] | None = field(repr=False)
    prompt: str | None
    seed: int
    generation_time: float  # seconds, for the whole request
    peak_memory_mb: float
    metrics: dict[str, Any] = field(repr=False)
    output_file_path: str | None
    size: tuple[int, int, int] | None = None  # height, width and frames
    prompt_index: int = 0  # its place among the request's outputs


class DiffGenerator:
    """An engine behind SGLang Diffusion's interface. Unlike `Engine`, it saves its outputs to files by default."""

    def __init__(self, engine: Engine, output: Mapping[str, object]) -> None:
        self.engine = engine
        self._output = output
        self._variables: Mapping[str, str] = {}  # SGLang's, for the block cache of each request
        self._has_block_cache = False  # whether it is on for a request that does not say
        self._loras = ActiveLoras(engine.processor)

    @classmethod
    def from_pretrained(
        cls, model_path: object = None, local_mode: bool = True, server_args: object = None, **options: object
    ) -> Self:
        if not local_mode:
            raise RequestError("must be True, as the model runs in this process", "local_mode")
        if not isinstance(server_args, Mapping | None):
            raise RequestError("should be a dict of options", "server_args")
        options = {**(server_args or {}), **options} | ({} if model_path is None else {"model_path": model_path})
        problems, variables = Problems(), peer_variables(os.environ)
        given = without_idle_lora(_translated(options, _LOAD_FIELDS, problems))
        applied = Variables(given, variables)
        options, output = applied.values, OutputOptions.pick(given)
        load = {key: value for key, value in options.items() if key not in (*_CHECKED_LATER, *output)}
        problems.add(*applied.errors, *errors_in(ModelOptions, load), *errors_in(OutputOptions, output))
        problems.add(*errors_in(Request, Request.pick(options)))
        if options.get("cache_dit_config") is not None:
            with problems.collecting():
                options["cache_dit_config"] = read_cache_file(options["cache_dit_config"])
        problems.raise_all()
        for report in applied.reports:
            warn_caller(report)
        generator = cls(Engine(open_model({key: value for key, value in options.items() if key not in output})), output)
        generator._variables = {name: value for name, value in variables.items() if is_cache_setting(name)}
        generator._has_block_cache = has_block_cache(options)
        return generator

    @classmethod
    def from_server_args(cls, server_args: Mapping[str, object], local_mode: bool = True) -> Self:
        return cls.from_pretrained(server_args=server_args, local_mode=local_mode)

    def generate(
        self, sampling_params_kwargs: Mapping[str, object] | None = None, external_trace_header: object = None
    ) -> GenerationResult | list[GenerationResult]:
        """Run a request, and return one result, or a list if there are several outputs."""
        if external_trace_header:
            warn_caller("external_trace_header: no effect here; no traces are exported")
        values = self._request(sampling_params_kwargs or {})
        output = OutputOptions.pick(values)
        defaults = dict(self._output)
        if output.get("output_file_path"):
            defaults.pop("output_path", None)
        call = self.engine.processor.admit({key: value for key, value in values.items() if key not in output})
        output_files = OutputFiles(OutputOptions.parse(defaults | output), call.request, call.saved_kind)
        job = self.engine.submit_call(call)
        try:
            result = job.result()
        finally:
            job.cancel()  # on Ctrl-C
        files = output_files.save(result)
        duration, name = result.metrics["total_duration_ms"], self.engine.processor.checkpoint.served_name
        output_files.dump([result.metrics], duration, call.request.prompt, name)
        clips = [list(clip) for clip in result.frames] or [[np.asarray(image)] for image in result.images]
        results = [
            GenerationResult(
                frames=clips[index] if clips else None,
                audio=result.audio[index] if result.audio else None,
                prompt=request.prompts[0],
                seed=result.seeds[index],
                generation_time=duration / 1000,
                peak_memory_mb=result.metrics["memory_snapshots"]["after_forward"]["peak_reserved_mb"],
                metrics=result.metrics,
                output_file_path=str(files[index][0]) if files[index] else None,
                size=(clips[index][0].shape[0], clips[index][0].shape[1], len(clips[index])) if clips else None,
                prompt_index=index,
            )
            for index, request in enumerate(result.requests)
        ]
        return results[0] if len(results) == 1 else results

    def _request(self, given: Mapping[str, object]) -> dict[str, Any]:
        """Return SGLang's sampling parameters as a request's fields and output options."""
        problems = Problems()
        values = _translated(given, _REQUEST_FIELDS, problems)
        if "cache_dit_params" in values and self._has_block_cache:
            values.setdefault("cache_backend", "cache_dit")
        applied = Variables(values, self._variables)
        request = as_request_fields({k: v for k, v in applied.values.items() if k not in OutputOptions.model_fields})
        problems.add(*applied.errors, *errors_in(Request, request))
        problems.raise_all()
        for note in (*describe_notes(applied.unused), *image_note(request)):
            warn_caller(note)
        loras = {} if request.keys() & {"lora_path", "lora_nickname"} else self._loras.request_fields
        return loras | request | OutputOptions.pick(values)

    def generate_action(self, *args: object, **kwargs: object) -> NoReturn:
        raise RequestError("is not supported, as Impasto makes only images, video and audio", "generate_action")

    def set_lora(
        self,
        lora_nickname: str | list[str],
        lora_path: object = None,
        target: str | list[str] = "all",
        strength: float | list[float] = 1.0,
        merge_mode: str | None = None,
        lora_alpha: object = None,
    ) -> None:
        """Choose the LoRAs of later requests. `merge_mode` has no effect, as the engine decides when to merge."""
        if any(alpha is not None for alpha in listed(lora_alpha) or ()):
            raise RequestError("is not supported; multiply strength by alpha / rank", "lora_alpha")
        self._loras.set(lora_nickname, lora_path, target, strength)

    def merge_lora_weights(self, target: str = "all", strength: float = 1.0) -> None:
        """Apply the chosen LoRAs at this strength."""
        self._loras.scale(target, strength)

    def unmerge_lora_weights(self, target: str = "all") -> None:
        """Stop applying the chosen LoRAs, until `merge_lora_weights` or `set_lora` is called."""
        self._loras.scale(target, 0)

    def list_loras(self) -> dict[str, Any]:
        return self._loras.status()

    def shutdown(self) -> None:
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()


def _translated(given: Mapping[str, object], fields: Collection[str], problems: Problems) -> dict[str, Any]:
    """Return SGLang's options in Impasto's terms, and warn of those that have no effect."""
    found = translate(flattened(given), rules_for(fields))
    problems.add(*found.errors)
    for note in describe_notes(found.notes):
        warn_caller(note)
    return found.values
