"""The hooks through which a pipeline's denoiser and scheduler calls reach the accelerators and the engine."""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace

import torch

from impasto.accelerators.base import Accelerator, DenoiserInput, SamplingLoop, SchedulerStep
from impasto.accelerators.forecast.forecast import is_reusable
from impasto.engine.batching.row_selection import select_rows
from impasto.engine.metrics import ForwardPass, RunMetrics
from impasto.engine.pipeline.deferred_control import DeferredControl
from impasto.engine.pipeline.denoiser_call import DenoiserCall, call_layout, pause
from impasto.engine.pipeline.preview import PreviewLatents
from impasto.engine.pipeline.proxy import PipelineHooks
from impasto.engine.pipeline.scheduler_call import SchedulerCall, next_latent
from impasto.engine.pipeline.torch_state import TorchState
from impasto.engine.resume.call_log import CallLog
from impasto.utils.generators import Generators, drawing_from
from impasto.utils.tensors import Args, Kwargs

_MAX_CALLS_PER_STEP = 64  # after this many with no scheduler step, accelerators and previews are bypassed


class StepHooks(PipelineHooks):
    """Counts a run's steps, applies its accelerators, and pauses it for denoiser calls and previews.

    A step is the denoiser calls since a scheduler last stepped, and the scheduler calls that follow them. Timesteps
    cannot mark steps, since some schedulers repeat them.
    """

    def __init__(
        self,
        accelerators: Sequence[Accelerator],
        components: Mapping[str, torch.nn.Module],
        torch_state: TorchState,
        metrics: RunMetrics,
        previews: int,
    ) -> None:
        self.index = -1  # of the current step, over all loops
        self.expected_steps: int | None = None  # in all the loops that have begun
        self.latent: torch.Tensor | None = None  # after the last step
        self.log: CallLog | None = None  # set before the run starts, if it keeps checkpoints
        self._accelerators = accelerators
        self._patches = [each for each in accelerators if each.patches_forward]
        self._names = {id(module): name for name, module in components.items()}
        self._torch_state = torch_state
        self._metrics = metrics
        self._loop = self._first_loop_steps = 0
        self._has_new_schedule = True
        self._scheduler_has_stepped = True
        self._step_is_computed = True
        self._seen: Counter[Hashable] = Counter()  # the calls of this step, by layout or by scheduler
        self._streams: dict[Hashable, int] = {}
        self._previews, self._previews_taken = previews, 0
        self._preview_latents: dict[torch.Size, torch.Tensor] = {}
        self._outputs_for_previews: dict[Hashable, object] = {}  # by layout
        self._control = DeferredControl()

    @property
    def finished_steps(self) -> int:
        return self.index + 1 if self._scheduler_has_stepped else self.index

    @property
    def progress(self) -> tuple[int, int | None]:
        """The finished and the expected steps. A run that is resuming has come as far as its checkpoints."""
        return (self.log and self.log.reached) or (self.finished_steps, self.expected_steps)

    def schedule_changed(self) -> None:
        self._has_new_schedule = True

    def control(self, name: str, net: torch.nn.Module, args: Args, kwargs: Kwargs) -> object:
        may_skip = self._accelerators or self._previews or self.log
        return self._control.call(net, args, kwargs) if may_skip else net(*args, **kwargs)

    def denoise(self, denoiser: torch.nn.Module, attributes: Kwargs, args: Args, kwargs: Kwargs) -> object:
        if self._scheduler_has_stepped:
            self._begin_step()
        position = self._seen.total()
        is_tracked = bool(self._accelerators or self._previews) and position < _MAX_CALLS_PER_STEP
        # A branch is a call's layout and how many like it came before in this step. Parity would not identify it.
        branch = self._count(call_layout(denoiser, args, kwargs)) if is_tracked else (None, 0)
        passes: list[ForwardPass] = []  # an accelerator may make none, or several

        def compute(call: DenoiserInput) -> object:
            patches = self._patches if is_tracked else ()
            given = call.args, call.kwargs
            forward = DenoiserCall(call.denoiser, attributes, *given, self._torch_state, patches, call.attention)
            forward.is_last = call.is_last
            if self.log:
                output, made = self.log.answer(forward, call.share, self.index, self.expected_steps, self._wait_for)
            else:
                output, made = self._wait_for(forward), ForwardPass(call.share, forward.skipped_blocks)
            passes.append(made)
            return output

        def select(part: int, parts: int) -> DenoiserInput | None:
            given = self._control.resolve(args, kwargs)
            found = select_rows(DenoiserCall(denoiser, attributes, *given, self._torch_state), part, parts)
            return found and replace(whole, args=found[0], kwargs=found[1], branch=(branch, part), share=1 / parts)

        proceed: Callable[[DenoiserInput], object] = compute
        for accelerator in reversed(self._accelerators if is_tracked else ()):
            proceed = functools.partial(accelerator.denoise, proceed=proceed)
        name = self._names.get(id(denoiser), "denoiser")
        whole = DenoiserInput(denoiser, name, args, kwargs, self._loop, self.index, position, branch)
        output = proceed(replace(whole, select_rows=select))
        self._metrics.count_call(denoiser, self.index, passes)
        if position == 0:
            self._step_is_computed = bool(passes)
        if is_tracked and self._previews and is_reusable(output):
            self._outputs_for_previews[branch[0]] = output
        return output

    def step(self, call: SchedulerCall) -> object:
        if self.index < 0:  # no denoiser that the engine knows of has been called
            return call.run()
        if self._has_new_schedule and not self._scheduler_has_stepped:
            self._begin_loop(call)
        self._scheduler_has_stepped = True
        result = self._step_with_accelerators(call) if self._accelerators and call.has_output else call.run()
        self.latent = result[0] if isinstance(result, tuple | dict) else None
        # A forecast step is too rough for a preview, so that waits for the next computed one.
        if self._step_is_computed and self._is_preview_due() and isinstance(call.latent, torch.Tensor):
            self._preview_latents[call.latent.shape] = call.clean_latent(result)
        self._metrics.end_step(self.index)
        return result

    def _wait_for(self, call: DenoiserCall) -> object:
        if call.output is None:
            call.args, call.kwargs = self._control.resolve(call.args, call.kwargs)
        return pause(call)

    def _begin_step(self) -> None:
        self.index += 1
        self._loop += self._has_new_schedule
        self._scheduler_has_stepped = False
        self._seen.clear()
        self._metrics.begin_denoising()
        if self._preview_latents:
            latents, self._preview_latents = self._preview_latents, {}
            self._previews_taken += 1
            if not (self.log and self.log.reached):  # or else an earlier attempt has shown it
                pause(PreviewLatents(latents, dict(self._outputs_for_previews), residuals=self._control.outputs))

    def _begin_loop(self, call: SchedulerCall) -> None:
        self._has_new_schedule = False
        loop = SamplingLoop(self._loop, self.index, call.noise_levels(), call.has_output)
        self.expected_steps = self.index + len(loop.noise_levels)
        self._first_loop_steps = self._first_loop_steps or self.expected_steps
        for accelerator in self._accelerators:
            accelerator.begin_loop(loop)

    def _step_with_accelerators(self, call: SchedulerCall) -> object:
        stream = self._streams.setdefault(self._count(id(call.scheduler)), len(self._streams))
        dry_run = functools.partial(self._dry_run, call)
        output, steps = call.output, []
        for accelerator in self._accelerators:
            steps.append(SchedulerStep(self.index, stream, output, call.latent, dry_run, call.output))
            output = accelerator.before_step(steps[-1])
        noise_before = call.noise_state() if self._step_is_computed else None
        result = call.run(output)
        drew_noise = self._step_is_computed and call.noise_state() != noise_before
        for accelerator, step in zip(self._accelerators, steps, strict=True):
            accelerator.after_step(step, next_latent(result), drew_noise)
        return result

    def _dry_run(self, call: SchedulerCall, output: torch.Tensor) -> torch.Tensor:
        with drawing_from(Generators.forked()):
            return call.dry_run(output)

    def _is_preview_due(self) -> bool:
        """Previews are spread evenly over the first loop."""
        if self.expected_steps != self._first_loop_steps:
            return False
        due = self.finished_steps * (self._previews + 1) // self._first_loop_steps
        return min(self._previews, due) > self._previews_taken

    def _count(self, key: Hashable) -> tuple[Hashable, int]:
        self._seen[key] += 1
        return key, self._seen[key]
