"""Everything that is checked and settled about a request before it runs. None of it needs loaded weights."""

import reprlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from impasto.cache.forecast import Forecast, PlannedForecast
from impasto.cache.plan import Plan, Target
from impasto.errors import RequestError
from impasto.models.checkpoint import Checkpoint
from impasto.models.devices import choose_device
from impasto.models.lora import LoraShelf
from impasto.models.resolve import Call, resolve
from impasto.request import CACHE_FIELDS, LORA_FIELDS, Request, storable

# A plan still works when these differ, but its score no longer holds.
_SOFT_FIELDS = (
    "height",
    "width",
    "num_frames",
    "audio_length",
    "strength",
    "guidance_scale",
    "guidance_scale_2",
    "true_cfg_scale",
    "guidance_rescale",
    "diffusers_kwargs",
)


class Admission:
    def __init__(self, checkpoint: Checkpoint, defaults: Mapping[str, Any]) -> None:
        """`defaults` holds the cache and LoRA options for requests that bring none."""
        self.checkpoint = checkpoint
        self._device = choose_device(checkpoint.options.device)
        given = Request.parse(defaults).given()
        self.loras = LoraShelf(checkpoint, {field: given[field] for field in LORA_FIELDS if field in given})
        self._cache = {field: given[field] for field in CACHE_FIELDS if field in given}
        if "cache_plan" in self._cache:
            plan = self._cache["cache_plan"] = Plan.load(self._cache["cache_plan"])
            self._check_model(plan.fitted_for)

    def admit(self, values: Mapping[str, Any]) -> Call:
        if all(values.get(field) is None for field in CACHE_FIELDS):
            values = {**values, **self._cache}
        request = Request.parse(values)
        if request.generator_device not in (None, "cpu", self._device.type):
            raise RequestError(
                f"is {request.generator_device}, but the device is {self._device}; use cpu", "generator_device"
            )
        call = resolve(self.loras.admit(request), self.checkpoint)
        if request.cache_plan is None:
            return call
        plan = Plan.load(request.cache_plan)
        self._check_model(plan.fitted_for)
        warnings = _compare(plan.fitted_for, self.target(call))
        return replace(call, request=call.request.but(cache_plan=plan), warnings=call.warnings + warnings)

    def target(self, call: Call) -> Target:
        """What a plan fitted on this call would be fitted for."""
        scheduler, settings = self.checkpoint.scheduler
        values = storable(call.request.but(cache_plan=None))
        schedule = {key: values.get("diffusers_kwargs", {}).get(key) for key in ("sigmas", "timesteps")}
        if call.signature.parameter("flow_shift"):
            schedule["flow_shift"] = call.request.flow_shift
        return Target(
            model=self.checkpoint.name,
            fingerprint=self.checkpoint.fingerprint,
            scheduler=scheduler,
            scheduler_settings=settings | call.scheduler_changes | schedule,
            num_inference_steps=call.request.num_inference_steps,
            settings={field: values[field] for field in _SOFT_FIELDS if field in values},
        )

    def _check_model(self, fitted: Target) -> None:
        name, scheduler = self.checkpoint.name, self.checkpoint.scheduler[0]
        if fitted.fingerprint != self.checkpoint.fingerprint:
            raise _misfit(f"the model {fitted.model}, and {name} has other weights")
        if fitted.scheduler != scheduler:
            raise _misfit(f"the scheduler {fitted.scheduler}, not {scheduler}")


def forecast_for(request: Request) -> Forecast | None:
    if request.cache_plan is not None:
        return PlannedForecast(request.cache_plan)
    return Forecast(request.speedup) if request.speedup is not None and request.speedup > 1 else None


def _compare(fitted: Target, asked: Target) -> list[str]:
    """Refuse another schedule, and return warnings for the rest."""
    if (steps := fitted.num_inference_steps) != asked.num_inference_steps:
        raise _misfit(f"num_inference_steps {steps}, not {asked.num_inference_steps}", f"ask for {steps} steps")
    for key, value in asked.scheduler_settings.items():
        # A setting that only one side knows came or went with a diffusers release.
        if (then := fitted.scheduler_settings.get(key, value)) != value:
            raise _misfit(f"a scheduler with {key} {reprlib.repr(then)}, not {reprlib.repr(value)}", "match it")
    changes = [
        f"{field} {fitted.settings.get(field, 'unset')}, not {asked.settings.get(field, 'unset')}"
        for field in _SOFT_FIELDS
        if fitted.settings.get(field) != asked.settings.get(field)
    ]
    return [f"cache_plan: it was fitted for {'; '.join(changes)}, so fidelity may be lower"] if changes else []


def _misfit(fitted_for: str, cure: str | None = None) -> RequestError:
    return RequestError(f"it was fitted for {fitted_for}; {f'{cure}, or ' if cure else ''}tune again", "cache_plan")
