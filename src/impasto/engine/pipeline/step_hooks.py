"""Where the engine takes over from the pipeline: it counts steps, and answers or passes on each denoiser call."""

import functools
from collections import Counter
from collections.abc import Hashable
from typing import Any, Self

import torch

from impasto.accelerators.block_cache.cache import BlockCache
from impasto.accelerators.forecast.forecast import Forecast, Step
from impasto.engine.metrics import RunMetrics
from impasto.engine.pipeline.denoiser_call import DenoiserCall, call_layout, only_tensors, wait_for
from impasto.engine.pipeline.preview import PreviewLatents
from impasto.engine.pipeline.scheduler_call import SchedulerCall, next_latent
from impasto.engine.pipeline.torch_state import TorchState

_MAX_CALLS_A_STEP = 64


class StepHooks:
    """A step is the denoiser calls since a scheduler last stepped, and the scheduler calls that follow them.

    At a skipped step the pipeline gets each call's last real output, only so that its guidance code has
    something of the right shape to work on. The forecast replaces the result on its way into the scheduler.
    """

    def __init__(
        self,
        forecast: Forecast | None,
        blocks: BlockCache | None,
        ambient: TorchState,
        meter: RunMetrics,
        generator: torch.Generator,
    ) -> None:
        self.forecast = forecast
        self.blocks = blocks
        self.index = -1  # of the current step, over all loops
        self.expected: int | None = None  # the steps of the loops so far
        self.latent: torch.Tensor | None = None
        self.previews = 0  # how many times to pause with a glimpse of the end
        self._guesses: dict[torch.Size, torch.Tensor] = {}
        self._first_loop = self._previews_passed = 0
        self._ambient = ambient
        self._meter = meter
        self._generator = generator
        self._stepped = True
        self._new_loop = True
        self._real = True
        self._opening: Hashable = None  # the first call of the step before
        self._seen: Counter[Hashable] = Counter()  # within this step
        self._streams: dict[Hashable, int] = {}
        self._last_outputs: dict[tuple[Hashable, int], Any] = {}

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # a pipeline's copy of its scheduler reports here too

    @property
    def steps(self) -> int:
        """How many are finished."""
        return self.index + 1 if self._stepped else self.index

    def schedule_changed(self) -> None:
        self._new_loop = True

    def denoise(self, denoiser: Any, attributes: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        first = self._stepped
        if first:
            self.index += 1
            self._stepped = False
            self._seen.clear()
            self._meter.denoising()
            if self.blocks and self._new_loop:
                self.blocks.begin_loop()
        if first and self._guesses:
            guesses, self._guesses, self._previews_passed = self._guesses, {}, self._previews_passed + 1
            wait_for(PreviewLatents(guesses, {branch[0]: output for branch, output in self._last_outputs.items()}))
        # A call's branch: its layout, and how many like it came before in this step. Parity would not do.
        remembers = self.forecast or self.previews
        key = self._nth(call_layout(denoiser, args, kwargs)) if remembers or self.blocks else (None, 0)
        if first and self.forecast:
            self._decide(self.forecast, key)
        if not self._real and key in self._last_outputs:
            self._meter.count(denoiser, self.index, computed=False)
            return self._last_outputs[key]
        blocks = self.blocks if self._seen.total() <= _MAX_CALLS_A_STEP else None
        if blocks:
            blocks.begin_call(denoiser, key, self.index)
        output = wait_for(DenoiserCall(denoiser, attributes, args, kwargs, self._ambient, blocks))
        if blocks:
            blocks.end_call()
        self._meter.count(denoiser, self.index, computed=True, skipped_blocks=blocks.skipped if blocks else 0)
        # An output that holds a cache object cannot be reused. Nor is a loop with no scheduler worth remembering.
        if remembers and only_tensors(output) and self._seen.total() <= _MAX_CALLS_A_STEP:
            self._last_outputs[key] = output
        return output

    def step(self, scheduler: Any, stock_step: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = SchedulerCall(scheduler, stock_step, args, kwargs, self._generator)
        if self.index < 0:  # no denoiser that we know of
            return call.run()
        forecast = self.forecast if call.can_forecast else None
        if self._new_loop and not self._stepped:
            self._new_loop = False
            levels = call.levels_ahead()
            self.expected = self.index + len(levels)
            self._first_loop = self._first_loop or self.expected
            if self.blocks:
                self.blocks.announce(self.index, levels)
            if forecast:
                forecast.begin_loop(self.index, len(levels))
        self._stepped = True
        result = self._forecast_step(forecast, call) if forecast else call.run()
        self.latent = result[0] if isinstance(result, tuple | dict) else None
        if self._real and self._previews_due() > self._previews_passed and isinstance(call.latent, torch.Tensor):
            self._guesses[call.latent.shape] = call.clean_latent(result)
        self._meter.stepped(self.index)
        return result

    def _previews_due(self) -> int:
        """They are spread evenly over the first loop. A forecast step is too rough for one, so it waits."""
        if self.expected != self._first_loop:
            return 0
        return min(self.previews, self.steps * (self.previews + 1) // self._first_loop)

    def _decide(self, forecast: Forecast, key: Hashable) -> None:
        """Settle, at its first call, whether a step is real."""
        self._real = self._new_loop or not forecast.skips(self.index)
        changed = key != self._opening  # another transformer, or other shapes
        if not self._new_loop and (changed or not (self._real or key in self._last_outputs)):
            forecast.restart(self.index)
            self._real = True
        self._opening = key
        if self._real:
            self._last_outputs.clear()

    def _forecast_step(self, forecast: Forecast, call: SchedulerCall) -> Any:
        stream = self._streams.setdefault(self._nth(id(call.scheduler)), len(self._streams))
        trial, answers = functools.partial(self._trial, call), list(self._last_outputs.values())
        step = Step(self.index, stream, call.output, call.latent, self._real, trial, answers)
        output = forecast.output(step)
        watch = self._real and not forecast.noisy
        before = call.noise_state() if watch else None
        result = call.run(output)
        if watch:
            forecast.noisy = call.noise_state() != before
        forecast.observe(step, next_latent(result))
        return result

    def _trial(self, call: SchedulerCall, output: torch.Tensor) -> torch.Tensor:
        with self._ambient.randomness(keep=False):
            return call.trial(output)

    def _nth(self, key: Hashable) -> tuple[Hashable, int]:
        self._seen[key] += 1
        return key, self._seen[key]
