"""The techniques that a tuning tries, and their settings."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from impasto.accelerators.forecast.plan import Plan
from impasto.errors import RequestError
from impasto.models.attention.settings import SPARSE, SparseSettings, kernels_of
from impasto.models.devices import choose_device
from impasto.tune.block_cache import with_block_cache
from impasto.tune.evaluate import Evaluator, Measurement
from impasto.tune.int8 import int8_options
from impasto.tune.samples import Sample

# These two choose the steps, so a plan has at most one of them.
FORECAST, FEWER_STEPS = "forecast", "fewer-steps"
FEW_STEPS = 8  # up to this many, a plan may well keep every step


@dataclass(frozen=True)
class Setting:
    """One strength of a technique that works within the computed steps, or after them."""

    technique: str
    label: str
    apply: Callable[[Plan], Plan] = field(compare=False)
    # A fit can make up for an error that is alike in every run. Rounding is not, so it needs no new fit.
    is_fitted: bool = False
    cost_of_next: float = 0  # the full runs that it takes to find the technique's next setting


@dataclass(frozen=True)
class Stack:
    """A combination of techniques, from which a plan is made."""

    base: str | None  # FORECAST, FEWER_STEPS, or None for every step
    count: int  # of steps that are computed
    total: int
    settings: tuple[Setting, ...] = ()

    @property
    def techniques(self) -> tuple[str, ...]:
        return (*([self.base] if self.base else []), *(setting.technique for setting in self.settings))

    @property
    def labels(self) -> list[str]:
        steps = {FORECAST: f"{self.count} of {self.total} steps", FEWER_STEPS: f"simply {self.count} steps"}
        return [*([steps[self.base]] if self.base else []), *(setting.label for setting in self.settings)]

    @property
    def label(self) -> str:
        return ", ".join(self.labels) or "the full run"


# Each of these yields a technique's settings, or raises a RequestError that says why the model has none. It is given a
# sample, its full run and the stack that they are tried on. The fastest comes first, as the search stops asking once a
# setting gains no time.
Settings = Callable[[Evaluator, Sample, Measurement, Stack], Iterator[Setting]]


def _block_cache(evaluator: Evaluator, sample: Sample, full: Measurement, base: Stack) -> Iterator[Setting]:
    # Between steps that are far apart, a residual is better reused than extrapolated, and at few of them.
    shares, order = ((0.8, 0.6, 0.4), 1) if base.base is None and base.total > FEW_STEPS else ((0.25,), 0)
    for share in shares:
        apply = functools.partial(with_block_cache, share=share, order=order)
        yield Setting("block-cache", f"the block cache at {share:.0%} of the steps", apply, is_fitted=True)


def _cfg_truncation(evaluator: Evaluator, sample: Sample, full: Measurement, base: Stack) -> Iterator[Setting]:
    if evaluator.processor.accelerators.is_custom("cfg_truncation"):
        raise RequestError("a file in accelerator_path has taken its name")
    for after in (0.6, 0.8):
        apply = _adding(accelerators={"cfg_truncation": {"after": after}})
        yield Setting("cfg-truncation", f"no CFG after {after:.0%} of the steps", apply, is_fitted=True)


def _int8(evaluator: Evaluator, sample: Sample, full: Measurement, base: Stack) -> Iterator[Setting]:
    options = int8_options(evaluator.processor.checkpoint)
    yield Setting("int8", "int8", _adding(load_options=options), cost_of_next=2)
    for layers in evaluator.sensitive_layers(sample):
        apply = _adding(load_options=options | {"quantization_ignored_layers": layers})
        yield Setting("int8", f"int8 but for {len(layers)} of its layers", apply)


def _sparse_attention(evaluator: Evaluator, sample: Sample, full: Measurement, base: Stack) -> Iterator[Setting]:
    options = evaluator.processor.checkpoint.options
    kernels = kernels_of(options)
    if kernels and kernels.sparse:  # the full run has it already, so only a sparser one gains
        if kernels.sparse.topk_ratio:
            raise RequestError("the model is loaded with it, at a fixed topk_ratio")
        taus = kernels.sparse.tau + 1, kernels.sparse.tau + 0.5
    elif options.attention_backend:
        raise RequestError(f"the model is loaded with the attention_backend {options.attention_backend}")
    elif choose_device(options.device).type != "cuda":
        raise RequestError("it is faster only on an NVIDIA GPU")
    elif full.tokens < SparseSettings().min_tokens:
        raise RequestError(f"it needs {SparseSettings().min_tokens:,} tokens, and this request has {full.tokens:,}")
    else:
        taus = 1.5, 0.75
    backend = options.attention_backend or SPARSE
    for tau in taus:
        apply = _adding(accelerators={SPARSE: {"tau": tau}}, load_options={"attention_backend": backend})
        yield Setting("sparse-attention", f"sparse attention at tau {tau:g}", apply)


def _tiny_decoder(evaluator: Evaluator, sample: Sample, full: Measurement, base: Stack) -> Iterator[Setting]:
    if (source := evaluator.processor.checkpoint.options.tiny_decoder) is None:
        raise RequestError("the model is loaded with no tiny_decoder")
    if sample.resolved.request.use_tiny_decoder is not None:
        raise RequestError("the request sets use_tiny_decoder itself")
    if os.path.exists(source):  # the plan may be used from another folder
        source = os.path.abspath(source)

    def apply(plan: Plan) -> Plan:
        return _adding(load_options={"tiny_decoder": source})(plan).model_copy(update={"use_tiny_decoder": True})

    yield Setting("tiny-decoder", "the tiny decoder", apply)


def _adding(**fields: Mapping[str, object]) -> Callable[[Plan], Plan]:
    """Return a function that adds entries to a plan's maps."""
    return lambda plan: plan.model_copy(update={name: getattr(plan, name) | more for name, more in fields.items()})


# Those that cost least to try come first, in case the budget ends.
SETTINGS: dict[str, Settings] = {
    "tiny-decoder": _tiny_decoder,
    "cfg-truncation": _cfg_truncation,
    "sparse-attention": _sparse_attention,
    "int8": _int8,
    "block-cache": _block_cache,
}
