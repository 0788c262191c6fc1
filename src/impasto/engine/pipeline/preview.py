"""Decoding latents without knowing how: the pipeline runs again, idly, and its sampler is made to end on them."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from impasto.engine.pipeline.denoiser_call import DenoiserCall, call_layout, only_tensors, wait_for
from impasto.engine.pipeline.scheduler_call import SchedulerCall
from impasto.engine.pipeline.torch_state import TorchState


@dataclass(frozen=True)
class PreviewLatents:
    """Where a run looks set to end."""

    latents: dict[torch.Size, torch.Tensor]  # video and its audio each have one
    outputs: dict[Hashable, Any]  # a denoiser output for each layout of call, to keep the pipeline's code content
    writings: Sequence[Any] = ()  # what the pipeline's language models generated, in order


class PreviewDecoder:
    """Takes the seam's place."""

    def __init__(self, glimpse: PreviewLatents, ambient: TorchState, generator: torch.Generator) -> None:
        self._latents = glimpse.latents
        self._outputs = dict(glimpse.outputs)
        self._ambient = ambient
        self._generator = generator
        self.on_step: Callable[[], None] = lambda: None

    def __deepcopy__(self, memo: Any) -> "PreviewDecoder":
        return self

    def denoise(self, denoiser: Any, attributes: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (key := call_layout(denoiser, args, kwargs)) in self._outputs:
            return self._outputs[key]
        output = wait_for(DenoiserCall(denoiser, attributes, args, kwargs, self._ambient))
        if only_tensors(output):
            self._outputs[key] = output
        return output

    def step(self, scheduler: Any, stock_step: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = SchedulerCall(scheduler, stock_step, args, kwargs, self._generator)
        result = call.run()
        if not isinstance(call.latent, torch.Tensor) or call.latent.shape not in self._latents:
            return result
        self.on_step()
        latent = self._latents[call.latent.shape].clone()
        # A sampler's other results are guesses at the clean latent, which some pipelines decode instead.
        if isinstance(result, dict):
            return type(result)(**dict.fromkeys(result, latent))
        return (latent,) * len(result) if isinstance(result, tuple) else latent

    def schedule_changed(self) -> None:
        pass
