"""Decides when a request's `speedup` is best served by simply running fewer steps."""

import diffusers

from impasto.accelerators.forecast.forecast import budget
from impasto.accelerators.forecast.speedup import line_beats_fewer_steps
from impasto.models.sampling.resolve import ResolvedRequest
from impasto.models.sampling.schedulers import SchedulerChoice

_REFER_TO_STEPS = ("denoising_start", "denoising_end", "callback", "callback_on_step_end")


def fewer_steps_for_speedup(resolved: ResolvedRequest) -> tuple[int, str] | None:
    """Return the step count to run in place of the forecast, and a warning that says so. None keeps the forecast."""
    steps, speedup = resolved.request.num_inference_steps, resolved.request.speedup
    if not (steps and speedup):
        return None
    strength = resolved.request.strength or 1.0
    length = round(steps * strength)
    count = budget(length, speedup)
    if count == length or _forecast_is_better(count, length, resolved.scheduler) or _is_tied_to_steps(resolved):
        return None
    fewer = round(count / strength)
    if (steps * strength, fewer * strength) != (length, count):
        return None  # the input image would get another amount of noise
    warning = f"speedup: it ran as {fewer} steps in place of {steps}, since the forecast could be less faithful here"
    if count * speedup > length + 1e-6:
        warning += f"; a run of {length} steps is too short for {speedup:g}x, and was cut by {length / count:.3g}x"
    return fewer, warning


def _forecast_is_better(count: int, length: int, scheduler: SchedulerChoice) -> bool:
    # Heun and its like take two unlike steps for each one that was asked for, which do not lie on a line.
    if getattr(getattr(diffusers, scheduler.name, None), "order", 1) == 2:
        return False
    # These add some noise at each step. Fewer steps would draw other noise, and so make another picture.
    is_sde = str(scheduler.settings.get("algorithm_type")).startswith("sde")
    return is_sde or scheduler.name.startswith(("DDPM", "EulerAncestral")) or line_beats_fewer_steps(count, length)


def _is_tied_to_steps(resolved: ResolvedRequest) -> bool:
    """Return whether the request has a setting that refers to the steps that it asked for."""
    request = resolved.request
    arguments = {**resolved.signature.defaults, **(request.diffusers_kwargs or {})}
    lengths = [len(value) for value in arguments.values() if isinstance(value, list | tuple)]
    has_argument = any((arguments | resolved.arguments).get(name) is not None for name in _REFER_TO_STEPS)
    return request.num_inference_steps in lengths or has_argument or request.cache_backend == "cache_dit"
