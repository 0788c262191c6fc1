"""The forecast accelerator: it skips the denoiser at some steps, and predicts what the noise scheduler would get.

The prediction is of the output after CFG. So it works alike for one, two or three denoiser calls a step, batched or
not, and it has the latent's shape even where the denoiser's input does not.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch

from impasto.accelerators.base import Accelerator, DenoiserInput, SamplingLoop, SchedulerStep

_MAX_CFG_GAPS = 2
MIN_COMPUTED = 2  # a line needs two points
MIN_STEPS = 5  # shorter runs are distilled: every step changes too much to be forecast

Bend = tuple[float, float]  # how the spacing of the computed steps departs from even; see `spread`
EVEN: Bend = (0.0, 0.0)


@dataclass(frozen=True)
class ComputedStep:
    """What the forecast remembers of a step at which the denoiser ran."""

    index: int
    output: torch.Tensor
    latent: torch.Tensor
    cfg_gaps: Sequence[torch.Tensor] = ()  # each CFG branch's output minus `output`


class Forecast(Accelerator):
    """The plain forecast: it computes evenly spread steps, and extends a line through the last two.

    At a skipped step the pipeline gets each call's last computed output, only so that its CFG code has tensors of the
    right shape. `before_step` then replaces the result on its way into the noise scheduler.
    """

    name = "forecast"
    depth = 2  # how many computed steps to remember
    uses_cfg_gaps = False

    def __init__(self, speedup: float, bend: Bend = EVEN) -> None:
        self.speedup = speedup
        self.loop_lengths: list[int] = []
        self.computed: list[int] = []  # the steps at which the denoiser ran
        self._bend = bend
        self._warnings: list[str] = []
        self._scheduler_adds_noise = False
        self._to_compute: set[int] = set()
        self._loop = self._loop_end = 0
        self._computes_step = True
        self._first_branch: Hashable = None  # of the previous step
        self._last_outputs: dict[Hashable, object] = {}  # by branch
        self._history: dict[int, deque[ComputedStep]] = {}  # by stream, the newest first

    def begin_loop(self, loop: SamplingLoop) -> None:
        if loop.has_step_hooks:
            self.loop_lengths.append(len(loop.noise_levels))
            self._history.clear()
            self._schedule(loop.first_step, len(loop.noise_levels))

    def denoise(self, call: DenoiserInput, proceed: Callable[[DenoiserInput], object]) -> object:
        if call.position == 0:
            self._begin_step(call)
        if not self._computes_step and call.branch in self._last_outputs:
            return self._last_outputs[call.branch]
        output = proceed(call)
        if is_reusable(output):
            self._last_outputs[call.branch] = output
        return output

    def before_step(self, step: SchedulerStep) -> torch.Tensor:
        history = self._history.setdefault(step.stream, deque(maxlen=self.depth))
        if history and history[0].latent.shape != step.latent.shape:
            history.clear()
        if self._computes_step:
            gaps = _cfg_gaps(self._last_outputs.values(), step.output) if self.uses_cfg_gaps else ()
            history.appendleft(ComputedStep(step.index, step.output.clone(), step.latent.clone(), gaps))
            if self.computed[-1:] != [step.index]:
                self.computed.append(step.index)
        return self._predict(step, history).to(step.output.dtype) if history else step.output

    def after_step(self, step: SchedulerStep, next_latent: torch.Tensor, drew_noise: bool) -> None:
        self._scheduler_adds_noise |= drew_noise and self._computes_step

    def warnings(self, steps: int) -> list[str]:
        if not self.loop_lengths:
            return ["speedup: this pipeline passes no denoiser output to a scheduler's step, so it ran in full"]
        if not self._warnings and (computed := len(self.computed)) * self.speedup > steps + 1e-6:
            cut = f"a cut of {steps / computed:.3g}x"
            return [f"speedup: {computed} of this pipeline's {steps} steps had to be computed, {cut}"]
        return self._warnings

    def _begin_step(self, call: DenoiserInput) -> None:
        """Decide, at a step's first denoiser call, whether the step is computed."""
        is_skippable = call.step < self._loop_end and call.step not in self._to_compute
        self._computes_step = call.loop != self._loop or not is_skippable
        # With another denoiser or other shapes, the earlier outputs say nothing about the later ones.
        has_changed = call.branch != self._first_branch
        if call.loop == self._loop and (has_changed or (is_skippable and call.branch not in self._last_outputs)):
            self._history.clear()
            self._computes_step = True
            if is_skippable:
                self._reschedule(call.step)
        self._loop, self._first_branch = call.loop, call.branch
        if self._computes_step:
            self._last_outputs.clear()

    def _schedule(self, first_step: int, length: int) -> None:
        count = budget(length, self.speedup)
        self._loop_end = first_step + length
        self._to_compute = {first_step + step for step in spread(count, length, self._bend)}
        if first_step == 0 and count * self.speedup > length + 1e-6:
            outcome = "ran in full" if count == length else f"was cut by {length / count:.3g}x"
            self._warnings.append(f"speedup: a run of {length} steps is too short for {self.speedup:g}x, and {outcome}")

    def _reschedule(self, index: int) -> None:
        """Spread the remaining computed steps again, because step `index` had to be computed out of turn."""
        remaining = max(1, sum(step > index for step in self._to_compute))
        self._to_compute = {index + step for step in spread(remaining, self._loop_end - index)}

    def _predict(self, step: SchedulerStep, history: Sequence[ComputedStep]) -> torch.Tensor:
        if self._computes_step:
            return step.output
        output = self._extend(step, history, [past.output for past in history])
        if self._scheduler_adds_noise and len(history) > 1:
            # A line cannot predict fresh noise. Assume that the output responds to it as to the latent's last change.
            new, old = history[0], history[1]
            latent_change, output_change = new.latent.float() - old.latent, new.output.float() - old.output
            slope = sample_sums(latent_change * output_change) / sample_sums(latent_change.square()).clamp(min=1e-30)
            output += slope * (step.latent - self._extend(step, history, [past.latent for past in history]))
        return output

    def _extend(self, step: SchedulerStep, history: Sequence[ComputedStep], values: list[torch.Tensor]) -> torch.Tensor:
        """Return a new tensor with the value at `step`, from those at the steps of `history`."""
        return weighted_sum(line_weights(step, history), values)


def budget(length: int, speedup: float) -> int:
    """Return how many of `length` steps to compute."""
    return length if length < MIN_STEPS else max(MIN_COMPUTED, math.floor(length / speedup + 1e-9))


def spread(count: int, length: int, bend: Bend = EVEN) -> list[int]:
    """Return `count` step indices below `length`, starting at 0 and evenly spaced unless `bend` shifts them.

    The first number of `bend` widens the spacing at the start and narrows it at the end, by that fraction.
    The second widens it at both ends.
    """
    steps: list[int] = []
    for k in range(count):
        angle = math.pi * k / count
        place = (angle + bend[0] * math.sin(angle) + bend[1] * math.sin(2 * angle) / 2) / math.pi
        lowest = steps[-1] + 1 if steps else 0
        steps.append(min(max(round(place * length + 1e-6), lowest), length - count + k))
    return steps


def is_reusable(output: object) -> bool:
    """Return whether a denoiser output holds only tensors. One that holds a KV cache cannot be returned twice."""
    if isinstance(output, Mapping | list | tuple):
        return all(map(is_reusable, output.values() if isinstance(output, Mapping) else output))
    return isinstance(output, torch.Tensor | None)


def line_weights(step: SchedulerStep, history: Sequence[ComputedStep]) -> list[float]:
    """Return weights for `history` that extend the line through its two newest outputs to `step`.

    The axis is the step index, because some schedulers repeat timesteps, and timesteps measured no better.
    """
    weights = [1.0] + [0.0] * (len(history) - 1)
    if len(history) > 1 and (distance := history[0].index - history[1].index):
        beyond = (step.index - history[0].index) / distance
        weights[:2] = 1 + beyond, -beyond
    return weights


def basis(step: SchedulerStep, history: Sequence[ComputedStep]) -> list[torch.Tensor]:
    """Return the tensors that the `outputs` and `latents` of a plan's weights multiply."""
    return [*(past.output for past in history), step.latent, *(past.latent for past in history)]


def weighted_sum(weights: Sequence[float], tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    # In float32 whatever the model's precision, since the terms largely cancel.
    total = torch.zeros_like(tensors[0], dtype=torch.float32)
    for weight, tensor in zip(weights, tensors, strict=True):
        if weight:
            total.add_(tensor, alpha=weight)
    return total


def sample_sums(tensor: torch.Tensor) -> torch.Tensor:
    """Return the sum of each sample of a batch, with the batch's axes. A tensor with under three axes is one sample."""
    return tensor.sum(tuple(range(tensor.ndim > 2, tensor.ndim)), keepdim=True)


def _cfg_gaps(denoiser_outputs: Iterable[object], guided: torch.Tensor) -> list[torch.Tensor]:
    """Return each CFG branch's output minus the guided output, without knowing the pipeline's CFG formula.

    The gaps change at another pace than the guided output, so they help to predict it. The last branch is left out,
    because it follows from the others and the guided output. So is a branch that the pipeline reshapes before CFG.
    """
    branches: list[torch.Tensor] = []
    for output in denoiser_outputs:
        parts = output.values() if isinstance(output, Mapping) else output if isinstance(output, tuple) else [output]
        for part in parts:
            if isinstance(part, torch.Tensor) and part.shape[1:] == guided.shape[1:] and len(part) % len(guided) == 0:
                branches += part.split(len(guided))  # batched CFG has all its branches in one call
                break
    return [branch.to(guided.device).float() - guided for branch in branches[:-1][:_MAX_CFG_GAPS]]
