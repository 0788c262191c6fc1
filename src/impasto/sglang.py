"""A drop-in for SGLang Diffusion's Python API, built on `Engine`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from impasto.engine.engine import Engine, open_model
from impasto.errors import RequestError
from impasto.options import OutputOptions
from impasto.output_files import OutputFiles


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


class DiffGenerator:
    """An engine behind SGLang Diffusion's interface. Unlike `Engine`, it saves its outputs to files by default."""

    def __init__(self, engine: Engine, output: Mapping[str, object]) -> None:
        self.engine = engine
        self._output = output

    @classmethod
    def from_pretrained(
        cls, model_path: object = None, local_mode: bool = True, server_args: object = None, **options: object
    ) -> Self:
        if not local_mode:
            raise RequestError("must be True, as the model runs in this process", "local_mode")
        if not isinstance(server_args, Mapping | None):
            raise RequestError("should be a dict of options", "server_args")
        options = {**(server_args or {}), **options} | ({} if model_path is None else {"model_path": model_path})
        output = OutputOptions.pick(options)
        OutputOptions.parse(output)
        return cls(Engine(open_model({key: value for key, value in options.items() if key not in output})), output)

    def generate(
        self, sampling_params_kwargs: Mapping[str, object] | None = None
    ) -> GenerationResult | list[GenerationResult]:
        """Run a request, and return one result, or a list if there are several outputs."""
        values = sampling_params_kwargs or {}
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
            )
            for index, request in enumerate(result.requests)
        ]
        return results[0] if len(results) == 1 else results

    def shutdown(self) -> None:
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()
