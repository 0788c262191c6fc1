"""Calls a model's text encoders in the speed mode: with an early exit, and without padding where that is proved."""

import inspect
import traceback
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace

import msgspec
import torch
from torch.utils._pytree import tree_flatten

from impasto.compilation.cache import digest
from impasto.models.decision import Decision
from impasto.models.embeddings import EmbeddingCache
from impasto.models.encoding.deferred import computed
from impasto.models.encoding.early_exit import EarlyExit, Outputs, Trace
from impasto.models.encoding.padding import Padding
from impasto.request import NOT_STORED, storable
from impasto.utils.tensors import Args, Kwargs, shape_of

KEPT, LEFT_OUT = "kept", "left out"

_MAX_FORMS = 64  # since requests can make new ones; calls of any further form run whole
_OWN_HOOKS = ("transformers.", "impasto.")


@dataclass(frozen=True)
class EncoderCall:
    """One call of a text encoder.

    Calls have the same `form` if they come from the same lines of the pipeline, in requests with the same settings,
    and differ only in their tensors. What the pipeline does with one of them, it does with the others.
    """

    name: str
    encoder: torch.nn.Module
    args: Args
    kwargs: Kwargs
    state: Hashable  # all else that affects the output, such as the LoRAs
    form: str
    padding: Padding | None

    @classmethod
    def of(
        cls,
        name: str,
        encoder: torch.nn.Module,
        args: Args,
        kwargs: Kwargs,
        state: Hashable,
        extras: Mapping[str, object],
    ) -> "EncoderCall":
        """Describe the call that the pipeline is making now. `extras` are the request's `diffusers_kwargs`."""
        args, kwargs = computed((args, kwargs))
        lines = [
            (frame.f_code.co_code, line)  # with the code, so that what was stored does not outlive an edit of it
            for frame, line in traceback.walk_stack(inspect.currentframe())
            if not frame.f_globals.get("__name__", "").startswith("impasto.")
        ]
        leaves, structure = tree_flatten((args, kwargs))
        constants = [leaf if isinstance(leaf, int | float | str | None) else type(leaf).__name__ for leaf in leaves]
        settings = sorted(
            item for item in storable(extras).items() if item[0] != "output_type" and item[1] != NOT_STORED
        )
        form = digest((name, lines, settings, str(structure), constants))
        return cls(name, encoder, args, kwargs, state, form, Padding.of(encoder, args, kwargs))

    @property
    def padded_form(self) -> str:
        """The form, and where its padding lies."""
        return f"{self.form} {self.padding.layout if self.padding else ''}"


class _Stored(msgspec.Struct):
    traces: dict[str, tuple[str, Trace]]
    padding: dict[str, Decision]


class TextEncoding:
    """What has been learned about a model's encoder calls. Call `encode` only on the device's thread."""

    def __init__(self, cache: EmbeddingCache) -> None:
        self.has_seen_calls = self.has_seen_padding = False
        self.padding: dict[str, Decision] = {}  # by padded form; the padding trial fills it
        self._cache = cache
        self._exits: dict[str, tuple[str, EarlyExit | None]] = {}  # by form, with the encoder's name
        self._obstacles: dict[str, str] = {}  # by the encoder's name

    @property
    def decisions(self) -> list[Decision]:
        found = [*self._layer_decisions(), *list(self.padding.values())]
        return list(dict.fromkeys(found))

    def encode(self, call: EncoderCall) -> object:
        """Return the call's output, as far as the pipeline can tell."""
        self.has_seen_calls = True
        self.has_seen_padding |= call.padding is not None
        if obstacle := _obstacle(call):
            self._obstacles[call.name] = obstacle
        elif call.form not in self._exits and len(self._exits) < _MAX_FORMS:
            traced, output = EarlyExit.traced(call.encoder, call.args, call.kwargs)
            self._exits[call.form] = call.name, traced
            return output
        if obstacle or not (early_exit := self._usable_exit(call)):
            return self._cache.encode(call.encoder, call.state, call.args, call.kwargs)
        decision = self.padding.get(call.padded_form)
        # The trial did not cover an output that the pipeline has begun to read since.
        unpadded = decision is not None and decision.chosen == LEFT_OUT and not early_exit.has_missed
        return early_exit.complete(self.read_outputs(call, unpadded), call.args, call.kwargs)

    def knows_reads(self, call: EncoderCall) -> bool:
        return not _obstacle(call) and self._usable_exit(call) is not None

    def read_outputs(self, call: EncoderCall, unpadded: bool) -> Outputs:
        """Return the outputs that the pipeline reads, through the embedding cache. `knows_reads` must hold."""
        early_exit = self._usable_exit(call)
        assert early_exit is not None
        padding = call.padding if unpadded else None
        args, kwargs = padding.remove(call.args, call.kwargs) if padding else (call.args, call.kwargs)
        outputs = self._cache.encode(call.encoder, (call.state, early_exit.trace.read), args, kwargs, early_exit.run)
        assert isinstance(outputs, dict)
        return padding.restore(outputs) if padding else outputs

    def dumps(self) -> bytes:
        """Serialize what has been learned, for a later start."""
        traces = {form: (name, each.trace) for form, (name, each) in self._exits.items() if each}
        return msgspec.json.encode(_Stored(traces, self.padding))

    def restore(self, data: bytes, encoders: Mapping[str, torch.nn.Module]) -> None:
        """Take over what `dumps` returned for the same model."""
        stored = msgspec.json.decode(data, type=_Stored)
        for form, (name, trace) in stored.traces.items():
            self._exits[form] = name, EarlyExit(encoder_named(name, encoders), trace)
        self.padding = {form: replace(decision, is_cached=True) for form, decision in stored.padding.items()}

    def _usable_exit(self, call: EncoderCall) -> EarlyExit | None:
        _, early_exit = self._exits.get(call.form, ("", None))
        return early_exit if early_exit and early_exit.is_usable else None

    def _layer_decisions(self) -> Iterator[Decision]:
        for name, obstacle in list(self._obstacles.items()):
            yield Decision(f"{name}'s layers", "all", obstacle)
        for name, early_exit in list(self._exits.values()):
            if early_exit is None:
                yield Decision(f"{name}'s layers", "all", "its output is of an unknown type")
            elif last := early_exit.last_module:
                yield Decision(f"{name}'s layers", f"up to {last}", "the pipeline reads nothing that comes later")
            elif early_exit.trace.read:
                yield Decision(f"{name}'s layers", "all", "the pipeline reads its last output")


def encoder_named(name: str, encoders: Mapping[str, torch.nn.Module]) -> torch.nn.Module:
    """Return a text encoder, or the module inside one that a name such as "text_encoder.model" stands for."""
    component, _, path = name.partition(".")
    return encoders[component].get_submodule(path)


def _obstacle(call: EncoderCall) -> str | None:
    """Return why a call must run as it is, if it must."""
    if call.kwargs.get("use_cache") or shape_of((call.args, call.kwargs)) is None:
        return "the call carries state, such as a KV cache"
    hooks = (hook for module in call.encoder.modules() for hook in module._forward_hooks.values())
    if not all((getattr(hook, "__module__", None) or "").startswith(_OWN_HOOKS) for hook in hooks):
        return "the pipeline hooks its layers"
    return None
