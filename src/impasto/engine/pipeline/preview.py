"""Decodes latents with the pipeline's own code: it runs again with no denoiser, and its loop ends on those latents."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

import torch

from impasto.accelerators.forecast.forecast import is_reusable
from impasto.engine.pipeline.deferred_control import DeferredControl
from impasto.engine.pipeline.denoiser_call import DenoiserCall, call_layout, pause
from impasto.engine.pipeline.proxy import PipelineHooks
from impasto.engine.pipeline.scheduler_call import SchedulerCall
from impasto.engine.pipeline.torch_state import TorchState
from impasto.utils.tensors import Args, Kwargs


@dataclass(frozen=True)
class PreviewLatents:
    """An estimate of a run's final latents, with what a second run needs to reach the decoder cheaply."""

    latents: dict[torch.Size, torch.Tensor]  # by shape; video and its audio each have one
    outputs: dict[Hashable, object]  # a denoiser output for each call layout, to return in place of computing one
    generations: Sequence[object] = ()  # what the pipeline's language models generated, in order
    encodings: Sequence[object] = ()  # what its VAE encoded before the first step, in order
    residuals: Mapping[Hashable, object] | None = None  # the shapes of its ControlNet's outputs, by call layout


class PreviewDecoder(PipelineHooks):
    """The hooks of a run that only decodes: they skip the denoiser and ControlNet, and replace each step's result."""

    def __init__(self, preview: PreviewLatents, torch_state: TorchState) -> None:
        self.on_step: Callable[[], None] = lambda: None
        self._latents = preview.latents
        self._outputs = dict(preview.outputs)
        self._torch_state = torch_state
        self._control = DeferredControl(preview.residuals)

    def control(self, name: str, net: torch.nn.Module, args: Args, kwargs: Kwargs) -> object:
        return self._control.call(net, args, kwargs)

    def denoise(self, denoiser: torch.nn.Module, attributes: Kwargs, args: Args, kwargs: Kwargs) -> object:
        if (layout := call_layout(denoiser, args, kwargs)) in self._outputs:
            return self._outputs[layout]
        output = pause(DenoiserCall(denoiser, attributes, *self._control.resolve(args, kwargs), self._torch_state))
        if is_reusable(output):
            self._outputs[layout] = output
        return output

    def step(self, call: SchedulerCall) -> object:
        result = call.run()
        if not isinstance(call.latent, torch.Tensor) or call.latent.shape not in self._latents:
            return result
        self.on_step()
        latent = self._latents[call.latent.shape].clone()
        # A scheduler's other results are estimates of the clean latent, which some pipelines decode instead.
        if isinstance(result, dict):
            return type(result)(**dict.fromkeys(result, latent))
        return (latent,) * len(result) if isinstance(result, tuple) else latent
