"""The warm-up's trial of encoding text without its padding.

Two things are checked for each padded call of a text encoder:

1. The pipeline ignores the padding. It is run to the end of its first step with the encoder's output as it is, and
   again with zeros in the padding. The denoiser's arguments must be the same, bit for bit. If they are not and include
   a mask, its outputs must be; only this check runs the denoiser.
2. The encoder gives the same tokens without the padding, but for rounding.

If the trial itself fails, as by running out of memory, the padding is kept and the next start tries again.
"""

import functools
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace

import torch
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from torch.utils._pytree import tree_map_only

from impasto.compilation.cache import CacheEntry
from impasto.engine.pipeline.denoiser_call import DenoiserCall, pause
from impasto.engine.pipeline.proxy import PipelineHooks
from impasto.engine.pipeline.run import Run
from impasto.engine.pipeline.scheduler_call import SchedulerCall
from impasto.errors import ImpastoError, RequestError, one_line
from impasto.models.decision import Decision
from impasto.models.devices import out_of_memory
from impasto.models.encoding.deferred import Deferred, computed
from impasto.models.encoding.encoders import KEPT, LEFT_OUT, EncoderCall, TextEncoding
from impasto.models.model import Model
from impasto.models.sampling.resolve import ResolvedRequest
from impasto.request import storable
from impasto.utils.tensors import Args, Kwargs, quantizes_activations, scaled_errors, shape_of, tensors_in
from impasto.utils.this_thread import logs_dropped

# Besides the warm-up's own, so that a result does not rest on one length, and covers requests with a negative prompt.
_PROMPT, _NEGATIVE_PROMPT = "a fox in the snow", "dull"
_MAX_CALLS = 8  # a pipeline that steps without a scheduler is stopped after these
_FAILED = "the trial failed"

_Edit = Callable[[torch.Tensor], torch.Tensor]


def decide_padding(model: Model, warmup: ResolvedRequest) -> None:
    """Decide which encoder calls lose their padding, or restore all that an earlier start learned of the encoders."""
    if (encoding := model.text_encoding) is None or not model.text_encoders:
        return
    checkpoint = model.checkpoint
    configs = [(name, checkpoint.config_of(name)) for name in model.modules]
    layers = [
        (name, type(layer).__name__) for root in model.text_encoders.values() for name, layer in root.named_modules()
    ]
    key = (
        checkpoint.fingerprint + checkpoint.state_id,
        configs,
        layers,
        storable(model.options),
        storable(warmup.request.but(seed=None)),
    )
    entry = CacheEntry("text-encoding", key, model.device)
    if (stored := entry.read()) is not None:
        encoding.restore(stored, model.text_encoders)
        return
    decisions: dict[str, Decision] = {}
    try:
        # A warm-up that found its choices stored has made no calls.
        for resolved in _trial_requests(warmup) if encoding.has_seen_padding or not encoding.has_seen_calls else ():
            _Trial(model, encoding, resolved).decide(decisions)
            if all(decision.chosen == KEPT for decision in decisions.values()):
                break
    except ImpastoError as error:  # before any edit, so this request has confirmed no form
        decisions = {"": Decision("text encoders' padding", KEPT, _failure(error))}
    encoding.padding = decisions
    if not any(decision.reason.startswith(_FAILED) for decision in decisions.values()):
        entry.write(encoding.dumps())


def _failure(error: Exception) -> str:
    return f"{_FAILED}: {one_line(error, 200)}"


def _trial_requests(warmup: ResolvedRequest) -> Iterator[ResolvedRequest]:
    request = warmup.request.outputs()[0]
    yield replace(warmup, request=request)
    arguments = dict(warmup.arguments)
    if (negative := warmup.signature.parameter("negative_prompt")) and "negative_prompt_embeds" not in arguments:
        arguments[negative] = _NEGATIVE_PROMPT
    yield replace(warmup, request=request.but(prompt=_PROMPT), arguments=arguments)


class _Trial:
    """The checks on one request. Each encoder call is computed once, and replayed in the later runs."""

    def __init__(self, model: Model, encoding: TextEncoding, resolved: ResolvedRequest) -> None:
        self._model, self._encoding, self._resolved = model, encoding, resolved
        self._calls: list[tuple[EncoderCall | None, object]] = []  # with their outputs; None for a `generate`
        self._stock = self._first_step()
        self._stock_output = functools.cache(lambda number: _forward(self._stock[number]))

    def decide(self, decisions: dict[str, Decision]) -> None:
        """Add a decision for each padded call. One failure settles a form."""
        for number, (call, _) in enumerate(self._calls):
            if call is None or call.padding is None or not self._encoding.knows_reads(call):
                continue
            if (earlier := decisions.get(call.padded_form)) is None or earlier.chosen == LEFT_OUT:
                try:
                    chosen, reason = self._check(number, call)
                except Exception as error:
                    chosen, reason = KEPT, _failure(error)
                decisions[call.padded_form] = Decision(f"{call.name}'s padding", chosen, reason)

    def _check(self, number: int, call: EncoderCall) -> tuple[str, str]:
        assert call.padding is not None
        if (changed := self._changed(self._first_step(number, call.padding.zeroed))) == {}:
            if self._changed(self._first_step(number, torch.zeros_like)) == {}:
                return KEPT, "the first step does not use this output, so the trial shows nothing"
            reason = "the pipeline discards it"
        elif changed is None or not all(map(_has_mask, changed.values())):
            return KEPT, "the denoiser reads it"
        elif self._model.options.ranks > 1:
            return KEPT, "it reaches the denoiser, whose masking is not tried on several ranks"
        elif all(_is_equal(_forward(other), self._stock_output(index)) for index, other in changed.items()):
            reason = "the denoiser masks it"
        else:
            return KEPT, "the denoiser reads it"
        fault = self._fault_without_padding(call)
        return (KEPT, fault) if fault else (LEFT_OUT, reason)

    def _fault_without_padding(self, call: EncoderCall) -> str | None:
        assert call.padding is not None
        with self._stock[0].torch_state.applied():
            padded = self._encoding.read_outputs(call, unpadded=False)
            unpadded = self._encoding.read_outputs(call, unpadded=True)
        quantized = quantizes_activations(call.encoder)
        if all(_is_close(unpadded[index], call.padding.zeroed(output), quantized) for index, output in padded.items()):
            return None
        return "the encoder's output differs without it"

    def _changed(self, calls: Sequence[DenoiserCall]) -> dict[int, DenoiserCall] | None:
        """Return the calls whose arguments differ from stock's, or None if the pipeline made other calls."""
        if [call.denoiser for call in calls] != [call.denoiser for call in self._stock]:
            return None
        pairs = enumerate(zip(calls, self._stock, strict=True))
        return {i: a for i, (a, b) in pairs if not _is_equal((a.args, a.kwargs), (b.args, b.kwargs))}

    def _first_step(self, edited: int | None = None, edit: _Edit = torch.clone) -> list[DenoiserCall]:
        """Return the denoiser calls of the first step, with `edit` applied to the outputs of one encoder call."""
        made = 0

        def encode(call: EncoderCall | None, compute: Callable[[], object]) -> object:
            nonlocal made
            number, made = made, made + 1
            if number == len(self._calls):
                self._calls.append((call, compute()))
            change = functools.partial(_edited, edit if number == edited else torch.clone)
            return tree_map_only(torch.Tensor, change, self._calls[number][1])

        run = _FirstStep(self._model, self._resolved, encode)
        try:
            # It would repeat the warm-up's warnings, and a modular pipeline would log its failure.
            with logs_dropped("diffusers"), closing(run.work()) as work:
                next(work, None)
        except ImpastoError as error:
            # The pipeline may refuse the request, or the denoiser's made-up output. The calls until then still count.
            is_refusal = isinstance(error, RequestError) or bool(run.denoiser_calls)
            if not is_refusal or out_of_memory(error.__cause__ or error):
                raise
        return run.denoiser_calls


class _FirstStep(Run, PipelineHooks):
    """A run that collects its first step's denoiser calls without computing them, and then pauses."""

    def __init__(
        self,
        model: Model,
        resolved: ResolvedRequest,
        encode: Callable[[EncoderCall | None, Callable[[], object]], object],
    ) -> None:
        super().__init__(model, resolved, resolved.request)
        self.denoiser_calls: list[DenoiserCall] = []
        self._hooks, self._replay = self, encode

    def denoise(self, denoiser: torch.nn.Module, attributes: Kwargs, args: Args, kwargs: Kwargs) -> object:
        args, kwargs = computed((args, kwargs))
        if len(self.denoiser_calls) == _MAX_CALLS:
            pause(None)
        self.denoiser_calls.append(DenoiserCall(denoiser, attributes, args, kwargs, self._torch_state))
        # A made-up output lets the pipeline go on to the step's other calls: zeros for each latent that it passed.
        named = _named(self.denoiser_calls[-1])
        latents = [value for name, value in named.items() if re.fullmatch("(audio_)?hidden_states", name)]
        zeros = tree_map_only(torch.Tensor, torch.zeros_like, latents or list(named.values())[:1])
        return Transformer2DModelOutput(sample=zeros[0]) if len(zeros) == 1 else tuple(zeros)

    def step(self, call: SchedulerCall) -> object:
        return pause(None) if self.denoiser_calls else call.run()

    def _encode(self, encoding: TextEncoding, call: EncoderCall) -> object:
        return self._replay(call, functools.partial(encoding.encode, call))

    def _call_encoder(self, name: str, method: str, /, *args: object, **kwargs: object) -> object:
        call = functools.partial(super()._call_encoder, name, method, *args, **kwargs)
        return self._replay(None, call) if method == "generate" else call()


def _edited(edit: _Edit, output: torch.Tensor) -> torch.Tensor:
    """Apply `edit` to an output. A deferred one stays so, since it may never be read."""
    if isinstance(output, Deferred):
        return Deferred(lambda: tree_map_only(torch.Tensor, edit, output.value()))
    return edit(output)


def _forward(call: DenoiserCall) -> object:
    return call.forward_eager(call.args, call.kwargs)


def _named(call: DenoiserCall) -> Kwargs:
    return dict(zip(inspect.signature(call.denoiser.forward).parameters, call.args, strict=False)) | call.kwargs


def _has_mask(call: DenoiserCall) -> bool:
    return any("mask" in name and value is not None for name, value in _named(call).items())


def _is_equal(ours: object, theirs: object) -> bool:
    mine, others = list(tensors_in(ours)), list(tensors_in(theirs))
    return shape_of(ours) == shape_of(theirs) and len(mine) == len(others) and all(map(torch.equal, mine, others))


def _is_close(found: torch.Tensor, expected: torch.Tensor, quantized: bool) -> bool:
    """Compare with each token at the same scale, since a language model's first token can outweigh all the others."""
    if found.shape != expected.shape or not expected.is_floating_point():
        return torch.equal(found, expected)
    norms = expected.float().norm(dim=-1, keepdim=True).clamp(min=1e-12)
    ours, theirs = ((each / norms).to(expected.dtype) for each in (found, expected))
    return all(error <= 1 for error in scaled_errors(ours, theirs, quantized))
