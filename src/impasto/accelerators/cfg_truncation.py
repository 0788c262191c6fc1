"""CFG truncation: at the late steps of a sampling loop, only the conditional branch is computed.

The pipeline still gets an output for every branch: the conditional one, plus that branch's last measured gap from it,
which fades with the noise. So its own CFG formula applies as before, and a plan's weights still find their CFG gaps.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import replace

import torch
from pydantic import Field
from torch.utils._pytree import tree_flatten, tree_unflatten

from impasto.accelerators.base import Accelerator, AcceleratorConfig, DenoiserInput, SamplingLoop, SchedulerStep
from impasto.accelerators.cfg_branches import BranchGaps, DenoiserOutput, find_conditional
from impasto.utils.schema import Float
from impasto.utils.tensors import is_equal

_NO_STEPS = "this pipeline passes no denoiser output to a scheduler's step"
_NO_LATE_STEP = "no step was computed after that share of the steps"
_NO_CFG = "this request has no CFG, or its branches cannot be told from the denoiser's outputs"
_NO_SPLIT = "this denoiser cannot compute one branch of its CFG batch alone"
_NO_PREDICTION = "the conditional call comes after another, and its arguments cannot be predicted"


class CFGTruncationConfig(AcceleratorConfig):
    """The settings of `cfg_truncation`."""

    after: Float = Field(0.6, ge=0, le=1, description="the share of each loop's steps that compute every CFG branch")


class _Arguments:
    """The arguments of a call, taken out of their containers, which the pipeline may change for its next call."""

    def __init__(self, call: DenoiserInput) -> None:
        self.leaves, self.structure = tree_flatten((call.args, call.kwargs))

    def equal_leaves(self, other: "_Arguments") -> list[bool] | None:
        return list(map(is_equal, self.leaves, other.leaves)) if self.structure == other.structure else None


class _FullStep:
    """What was seen at a step that computed every branch. Calls are keyed by their DenoiserInput.branch."""

    def __init__(self, first: DenoiserInput) -> None:
        self.index, self.loop, self.first_call = first.step, first.loop, first.branch
        self.arguments: dict[Hashable, _Arguments] = {}
        self.outputs: dict[Hashable, DenoiserOutput] = {}
        self.scheduler_steps: list[SchedulerStep] = []
        self.gaps: BranchGaps | None = None  # found when a later step needs them


class CFGTruncation(Accelerator):
    """Computes only the conditional CFG branch after a share of the steps, and derives the others from it."""

    name = "cfg_truncation"
    Config = CFGTruncationConfig

    def __init__(self, config: CFGTruncationConfig) -> None:
        super().__init__(config)
        self._after = config.after
        self._first_late_step: dict[int, int] = {}  # by loop
        self._noise_levels: dict[int, float] = {}  # by step
        self._step = -1
        self._full: _FullStep | None = None  # the latest
        self._conditional: DenoiserOutput | None = None  # of the current step, if that is truncated
        self._predicted: _Arguments | None = None  # with which it was computed, if that was ahead of its call
        self._obstacle = _NO_STEPS  # why the latest step was not truncated
        self._has_truncated = self._has_mispredicted = False

    def begin_loop(self, loop: SamplingLoop) -> None:
        if loop.has_step_hooks:
            self._noise_levels = dict(enumerate(loop.noise_levels, loop.first_step))
            early_steps = math.ceil(self._after * len(loop.noise_levels) - 1e-9)
            self._first_late_step[loop.number] = loop.first_step + early_steps
            self._obstacle = _NO_LATE_STEP if self._obstacle == _NO_STEPS else self._obstacle

    def denoise(self, call: DenoiserInput, proceed: Callable[[DenoiserInput], object]) -> object:
        if call.step != self._step:
            self._begin_step(call, proceed)
        full = self._full
        assert full is not None
        if self._conditional is None or full.gaps is None:
            full.arguments[call.branch] = _Arguments(call)
            output = proceed(call)
            full.outputs[call.branch] = DenoiserOutput(output)
            return output
        if self._predicted and call.branch == full.gaps.conditional.call:
            self._has_mispredicted = not all(self._predicted.equal_leaves(_Arguments(call)) or [False])
        if self._has_mispredicted or call.branch not in full.gaps:
            return proceed(call)
        return full.gaps.derive(call.branch, self._conditional, self._fade(full.index, call.step))

    def before_step(self, step: SchedulerStep) -> torch.Tensor:
        if self._full and self._full.index == step.index:
            self._full.scheduler_steps.append(replace(step, latent=step.latent.clone()))
        return step.output

    def warnings(self, steps: int) -> list[str]:
        if self._full is None:  # another process has the denoiser
            return []
        if self._has_mispredicted:
            return [f"{self.name}: {_NO_PREDICTION}, so it stopped after one step"]
        return [] if self._has_truncated else [f"{self.name}: {self._obstacle}, so nothing was dropped"]

    def _fade(self, measured: int, step: int) -> float:
        """Return the share of a gap that is left at a later step. The square measured better than all or none."""
        then, now = (self._noise_levels.get(index, 0) for index in (measured, step))
        return (now / then) ** 2 if 0 < now <= then else 0

    def _begin_step(self, first: DenoiserInput, proceed: Callable[[DenoiserInput], object]) -> None:
        """At a step's first call, compute the conditional branch alone if possible, or else prepare to watch."""
        self._step, self._conditional, self._predicted = first.step, None, None
        full = self._full
        is_late = first.step >= self._first_late_step.get(first.loop, math.inf) and not self._has_mispredicted
        # The gaps of another denoiser or of other shapes do not apply, so such a step measures them again.
        is_alike = full is not None and (full.loop, full.first_call) == (first.loop, first.branch)
        if full and is_late and is_alike and (call := self._conditional_call(first, full)):
            self._conditional, self._has_truncated = DenoiserOutput(proceed(replace(call, is_last=True))), True
        else:
            self._full = _FullStep(first)

    def _conditional_call(self, first: DenoiserInput, full: _FullStep) -> DenoiserInput | None:
        """Return the call that computes this step's conditional branch alone, or note why there is none."""
        if full.gaps is None:
            if not (found := find_conditional(full.outputs, full.scheduler_steps)):
                self._obstacle = _NO_CFG
                return None
            full.gaps = BranchGaps(full.outputs, found)
        conditional = full.gaps.conditional
        if conditional.call != first.branch:
            self._obstacle = _NO_PREDICTION
            return self._predict(first, full, conditional.call) if conditional.parts == 1 else None
        if conditional.parts == 1:
            return first
        self._obstacle = _NO_SPLIT
        return first.select_rows(conditional.part, conditional.parts) if first.select_rows else None

    def _predict(self, first: DenoiserInput, full: _FullStep, branch: Hashable) -> DenoiserInput | None:
        """Return a later call of this step: as it was before, with new values where it shared the first call's."""
        now, then = _Arguments(first), full.arguments[branch]
        if (shared := then.equal_leaves(full.arguments[full.first_call])) is None:
            return None
        leaves = [new if same else old for new, old, same in zip(now.leaves, then.leaves, shared, strict=True)]
        args, kwargs = tree_unflatten(leaves, then.structure)
        call = replace(first, args=args, kwargs=kwargs, branch=branch)
        self._predicted = _Arguments(call)
        return call
