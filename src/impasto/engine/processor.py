"""Everything that is checked and settled about a request before it runs. None of it needs loaded weights."""

import reprlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from impasto.accelerators.block_cache.cache import NO_STACK
from impasto.accelerators.block_cache.settings import load_options_in, read_cache_file
from impasto.accelerators.forecast.plan import PlanSet, Target, for_speedup, load_plans, pick, plans_in
from impasto.distributed.dims import choose_dims
from impasto.engine.shortcuts import block_config_for
from impasto.errors import RequestError
from impasto.models.checkpoint import Checkpoint
from impasto.models.devices import choose_device
from impasto.models.lora.registry import LoraRegistry
from impasto.models.memory.planner import apply_auto_offload
from impasto.models.partial_load import Part
from impasto.models.sampling.arguments import gather
from impasto.models.sampling.resolve import ResolvedRequest, checked_defaults, resolve
from impasto.models.sampling.schedulers import named_scheduler
from impasto.request import CACHE_FIELDS, LORA_FIELDS, SAMPLING_FIELDS, Request, storable

# A plan still works when these differ, but its score no longer holds.
_SIZE_FIELDS = ("height", "width", "num_frames", "audio_length")
_SOFT_FIELDS = (
    *_SIZE_FIELDS,
    "strength",
    "guidance_scale",
    "guidance_scale_2",
    "boundary_ratio",
    "true_cfg_scale",
    "guidance_rescale",
    "diffusers_kwargs",
    "lora_path",
    "lora_scale",
    "lora_target",
)


class RequestProcessor:
    _offload_is_settled = False

    def __init__(self, checkpoint: Checkpoint, defaults: Mapping[str, Any]) -> None:
        """`defaults` holds the sampling, cache and LoRA options for requests that bring none."""
        self.checkpoint = checkpoint
        self._device = choose_device(checkpoint.options.device)
        given = Request.parse(defaults).given()
        self.sampling = checked_defaults(Request.parse({f: given.get(f) for f in SAMPLING_FIELDS}), checkpoint)
        self.loras = LoraRegistry(checkpoint, {field: given[field] for field in LORA_FIELDS if field in given})
        self.split = choose_dims(checkpoint, has_loras="lora_path" in given)
        cache = Request.parse({field: given.get(field) for field in CACHE_FIELDS})
        self._cache = self._read_cache(cache).given()
        self._plans = self._cache.get("cache_plan")
        self._check_generator(self.sampling.get("generator_device"))
        for plan in plans_in(self._plans) if self._plans else ():
            self._check_scheduler(plan.fitted_for, named_scheduler(self.sampling.get("scheduler"), checkpoint).name)

    def admit(self, values: Mapping[str, Any]) -> ResolvedRequest:
        request = Request.parse(gather(values))
        asked = {field: value for field, value in request.given().items() if field in CACHE_FIELDS}
        if asked.items() <= self._cache.items():
            request = request.but(**self._cache)
        elif asked.keys() == {"speedup"} and request.speedup != 1 and isinstance(self._plans, PlanSet):
            request = request.but(cache_plan=self._plans)
        request = self._read_cache(request)
        if request.cache_dit_config not in (None, self._cache.get("cache_dit_config")):
            for option, value in load_options_in(request.cache_dit_config).items():
                if getattr(self.checkpoint.options, option) != value:
                    raise RequestError(f"sets {option}, a load option; give the file when loading", "cache_dit_config")
        self._check_generator(request.generator_device)
        if request.lora_path and self.split.tensor > 1:
            raise RequestError("the weights are sliced by tp_size, and take no LoRA; drop one", "lora_path")
        call = resolve(self.loras.admit(request), self.checkpoint, self.sampling)
        if request.cache_plan is None:
            return call
        plan = pick(request.cache_plan, request.speedup, call.request.num_inference_steps)
        self._check_scheduler(plan.fitted_for, call.scheduler.name)
        request, given = (each.but(cache_plan=plan, speedup=None) for each in (call.request, call.asked))
        call = replace(call, request=request, asked=given)
        return replace(call, warnings=call.warnings + _compare(plan.fitted_for, self.target(call)))

    def choose_offload(self, request: Request | None = None, part: Part | None = None) -> str | None:
        """Settle the offload for outputs like the request's, once. It returns a line for the user, if one is due."""
        if self._offload_is_settled:
            return None
        sizes = request.given() if request else {}
        line = apply_auto_offload(self.checkpoint, sizes, part, self.split.tensor, self.loras.initial)
        self._offload_is_settled = True
        return line

    def target(self, call: ResolvedRequest, delivered: Request | None = None) -> Target:
        """What a plan fitted on this call would be fitted for."""
        values = storable(call.request.but(cache_plan=None))
        schedule = {key: values.get("diffusers_kwargs", {}).get(key) for key in ("sigmas", "timesteps")}
        schedule["stages"] = 2 if self.checkpoint.two_stages else 1
        if call.signature.parameter("flow_shift"):
            schedule["flow_shift"] = call.request.flow_shift
        soft = {field: values[field] for field in _SOFT_FIELDS if field in values} | {"pipeline": call.signature.name}
        options = storable(self.checkpoint.options)
        soft |= {field: options[field] for field in ("quantization", "text_encoder_quantization") if field in options}
        if "true_cfg_scale" in soft and not any(key.startswith("negative_prompt") for key in call.arguments):
            soft["true_cfg_scale"] = 1.0  # it is off without a negative prompt
        return Target(
            model=self.checkpoint.name,
            fingerprint=self.checkpoint.fingerprint,
            scheduler=call.scheduler.name,
            scheduler_settings=call.scheduler.settings | schedule,
            num_inference_steps=call.request.num_inference_steps,
            settings=soft,
            delivered={field: getattr(delivered, field) for field in _SIZE_FIELDS} if delivered else {},
        )

    def _read_cache(self, request: Request) -> Request:
        """Put the contents of the cache options' files in their place, and check them against the model."""
        if request.cache_plan is not None:
            request = request.but(cache_plan=load_plans(request.cache_plan))
            for_speedup(request.cache_plan, request.speedup)
            if isinstance(request.cache_plan, PlanSet):
                for plan in request.cache_plan.plans:
                    self._read_cache(request.but(cache_plan=plan, speedup=None))
                return request
            self._check_model(request.cache_plan.fitted_for)
        if request.cache_dit_config is not None:
            request = request.but(cache_dit_config=read_cache_file(request.cache_dit_config))
        if block_config_for(request, self.checkpoint):
            if "unet" in self.checkpoint.components:
                raise RequestError(NO_STACK, "cache_backend")
            given = request.cache_config or (request.cache_dit_config or {}).get("cache_config", {})
            if "secondary" in given and "transformer_2" not in self.checkpoint.components:
                raise RequestError("this model has one transformer; drop it from the cache's settings", "secondary")
            if request.cache_plan is None:
                request = request.but(cache_backend="cache_dit")
        return request

    def _check_model(self, fitted: Target) -> None:
        if not self.checkpoint.has_fingerprint(fitted.fingerprint):
            raise _misfit(f"the model {fitted.model}, and {self.checkpoint.name} has other weights")

    def _check_scheduler(self, fitted: Target, name: str) -> None:
        if (fitted.scheduler or self.checkpoint.scheduler[0]) != name:  # older plans name none that blocks make
            raise _misfit(f"the scheduler {fitted.scheduler or self.checkpoint.scheduler[0]}, not {name}", "match it")

    def _check_generator(self, device: str | None) -> None:
        if device not in (None, "cpu", self._device.type):
            raise RequestError(f"is {device}, but the device is {self._device}; use cpu", "generator_device")


def _compare(fitted: Target, asked: Target) -> list[str]:
    """Refuse another schedule, and return warnings for the rest."""
    for key, value in asked.scheduler_settings.items():
        # A setting that only one side knows came or went with a diffusers release.
        if (then := fitted.scheduler_settings.get(key, value)) != value:
            raise _misfit(f"a scheduler with {key} {reprlib.repr(then)}, not {reprlib.repr(value)}", "match it")
    changes = [
        f"{field} {fitted.settings.get(field, 'unset')}, not {asked.settings.get(field, 'unset')}"
        for field in fitted.settings | asked.settings
        if asked.settings.get(field)
        not in (fitted.settings.get(field), fitted.delivered.get(field) or fitted.settings.get(field))
    ]
    return [f"cache_plan: it was fitted for {'; '.join(changes)}, so fidelity may be lower"] if changes else []


def _misfit(fitted_for: str, cure: str | None = None) -> RequestError:
    return RequestError(f"it was fitted for {fitted_for}; {f'{cure}, or ' if cure else ''}tune again", "cache_plan")
