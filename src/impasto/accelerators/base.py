"""The Accelerator interface, and the values that the engine passes to its hooks."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Self

from impasto.utils.schema import Schema

if TYPE_CHECKING:  # the command line reads plan files from this package before it imports torch
    import torch

    from impasto.models.attention.settings import AttentionKernels
    from impasto.models.checkpoint import Checkpoint
    from impasto.request import Request
    from impasto.utils.tensors import Args, Kwargs


@dataclass(frozen=True)
class DenoiserInput:
    """One call that the pipeline makes to a denoiser."""

    denoiser: torch.nn.Module
    name: str  # of the pipeline's component, such as "transformer_2"
    args: Args
    kwargs: Kwargs
    loop: int  # which sampling loop of the run, from 1; a two-stage pipeline has two
    step: int  # counted from 0 over all loops
    position: int  # among the calls of this step; where CFG makes two calls, they are 0 and 1
    branch: Hashable  # equal for the calls of different steps that serve the same CFG branch
    attention: AttentionKernels | None = None  # those that may replace torch's SDPA in this call
    # Given (i, n), returns the pipeline's call with only the ith of n groups of its rows, or None if that cannot work.
    select_rows: Callable[[int, int], DenoiserInput | None] | None = None
    share: float = 1  # of the pipeline's rows that this call has, for the metrics
    is_last: bool = False  # no later call of this step will be computed, so none is started speculatively


@dataclass(frozen=True)
class SamplingLoop:
    """A sampling loop. Its schedule is known only at its first scheduler step, after that step's denoiser calls."""

    number: int
    first_step: int
    noise_levels: list[float]  # of each step, from 1 down to 0
    has_step_hooks: bool  # False if the scheduler takes no tensor of the latent's shape, so that none can be replaced


@dataclass(frozen=True)
class SchedulerStep:
    """One call that the pipeline makes to a noise scheduler's `step`."""

    index: int  # the same as DenoiserInput.step
    stream: int  # which of the step's scheduler calls; video and its audio each have a scheduler
    output: torch.Tensor  # the denoiser's output after CFG
    latent: torch.Tensor
    dry_run: Callable[[torch.Tensor], torch.Tensor]  # returns the next latent for an output, with no side effect
    pipeline_output: torch.Tensor | None = None  # `output` as it was before any accelerator replaced it


@dataclass(frozen=True)
class BatchLayout:
    """How the calls of several runs were joined into one batch."""

    rows: int  # of each call, in the order of the calls
    padding: Sequence[int]  # the tokens that were added to each call's text


class UnbatchableError(Exception):
    """Raised by `patch_forward` for a batch that it cannot handle. The engine then runs smaller batches."""


class AcceleratorConfig(Schema):
    """The base of an accelerator's settings: a frozen pydantic model that refuses unknown keys."""


class Accelerator:
    """A technique that makes a pipeline run cheaper. Each run has its own instance, so state belongs on `self`.

    A subclass overrides only the hooks that it needs. They all run on the engine thread.
    """

    name: ClassVar[str]  # the key in a request's `accelerators`
    Config: ClassVar[type[AcceleratorConfig]] = AcceleratorConfig
    conflicts: ClassVar[Sequence[str]] = ()  # the names of accelerators that cannot share a run with this one
    patches_forward: ClassVar[bool] = False  # set for a subclass that overrides `patch_forward`

    def __init_subclass__(cls) -> None:
        cls.patches_forward |= "patch_forward" in vars(cls)

    def __init__(self, config: AcceleratorConfig) -> None:
        self.config = config

    @classmethod
    def from_request(cls, request: Request, checkpoint: Checkpoint) -> Accelerator | None:
        """Return an instance if the request asks for one. It is also called to validate, before weights load."""
        settings = (request.accelerators or {}).get(cls.name)
        return None if settings is None else cls(cls.Config.parse(settings))

    def begin_loop(self, loop: SamplingLoop) -> None:
        """Receive the schedule of a sampling loop."""

    def denoise(self, call: DenoiserInput, proceed: Callable[[DenoiserInput], object]) -> object:
        """Return the output of a denoiser call. `proceed` computes it, so not calling `proceed` skips the call."""
        return proceed(call)

    def before_step(self, step: SchedulerStep) -> torch.Tensor:
        """Return the output to give to the noise scheduler."""
        return step.output

    def after_step(self, step: SchedulerStep, next_latent: torch.Tensor, drew_noise: bool) -> None:
        """Receive the result of a scheduler step. `drew_noise` is set if a computed step added fresh noise."""

    @classmethod
    def patch_forward(
        cls, denoiser: torch.nn.Module, runs: Sequence[Self | None], layout: BatchLayout | None
    ) -> AbstractContextManager[None]:
        """Change the shared denoiser for one forward pass, and restore it afterwards.

        `runs` has the instance of each call in the batch, or None for a call without one. A lone call has no `layout`.
        """
        return nullcontext()

    @property
    def batch_key(self) -> Hashable:
        """With `patches_forward`, calls share a batch only if their keys are equal. A call without it has None."""
        return self.config.model_dump_json()

    @property
    def skipped_blocks(self) -> int:
        """The number of transformer blocks that `patch_forward` left out of the current call."""
        return 0

    def warnings(self, steps: int) -> list[str]:
        """Return the warnings for the user about a run that has ended after `steps` steps."""
        return []
