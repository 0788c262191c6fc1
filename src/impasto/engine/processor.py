"""The request processor: it validates requests and resolves their defaults. None of that needs loaded weights."""

import copy
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Self

from impasto.accelerators.block_cache.cache import BlockCache
from impasto.accelerators.block_cache.settings import load_options_in, read_cache_file
from impasto.accelerators.forecast.load_options import missing_options, runnable
from impasto.accelerators.forecast.plan import Plan, PlanSet, Target, for_speedup, load_plans, pick, plans_in, preferred
from impasto.accelerators.registry import AcceleratorRegistry
from impasto.distributed.dims import choose_dims
from impasto.engine.fewer_steps import fewer_steps_for_speedup
from impasto.errors import RequestError
from impasto.models.attention.settings import kernels_of
from impasto.models.checkpoint import Checkpoint
from impasto.models.controls.pipelines import control_component
from impasto.models.devices import choose_device
from impasto.models.lora.registry import Lora, LoraRegistry
from impasto.models.memory.planner import apply_auto_offload
from impasto.models.partial_load import Part
from impasto.models.sampling.arguments import as_request_fields
from impasto.models.sampling.resolve import ResolvedRequest, checked_defaults, resolve
from impasto.models.sampling.schedulers import named_scheduler
from impasto.request import (
    ACCELERATOR_FIELDS,
    LORA_FIELDS,
    PLAN_FIELDS,
    SAMPLING_FIELDS,
    SIZE_FIELDS,
    Request,
    storable,
)


class RequestProcessor:
    """Turns the values that a user gives into a ResolvedRequest for one model, or refuses them."""

    def __init__(self, checkpoint: Checkpoint, defaults: Mapping[str, object]) -> None:
        """`defaults` holds the sampling, accelerator and LoRA options for requests that bring none."""
        self.checkpoint = checkpoint
        self.load_options = checkpoint.options.given()  # before the offload is chosen
        self._device = choose_device(checkpoint.options.device)
        self._has_chosen_offload = False
        given = Request.parse(defaults).given()
        self.sampling = checked_defaults(Request.parse({f: given.get(f) for f in SAMPLING_FIELDS}), checkpoint)
        self.loras = LoraRegistry(checkpoint, {field: given[field] for field in LORA_FIELDS if field in given})
        self.dims = choose_dims(checkpoint, has_loras="lora_path" in given)
        self.accelerators = AcceleratorRegistry(checkpoint)
        self._defaults = self._read_accelerators(Request.parse({f: given.get(f) for f in ACCELERATOR_FIELDS})).given()
        self._plans = self._defaults.get("cache_plan")
        if self._plans:
            steps = self.sampling.get("num_inference_steps")
            runnable(preferred(self._plans, self._defaults.get("speedup"), steps), checkpoint.options)
        self._check_generator(self.sampling.get("generator_device"))
        for plan in plans_in(self._plans) if self._plans else ():
            self._check_scheduler(plan.fitted_for, named_scheduler(self.sampling.get("scheduler"), checkpoint).name)

    def for_checkpoint(self, checkpoint: Checkpoint) -> Self:
        """Return a processor with the same defaults for a later state of a pipeline in memory."""
        processor = copy.copy(self)
        processor.checkpoint, processor.loras = checkpoint, self.loras.for_checkpoint(checkpoint)
        processor.accelerators = self.accelerators.for_checkpoint(checkpoint)
        processor.load_options, processor._device = checkpoint.options.given(), choose_device(checkpoint.options.device)
        return processor

    def admit(self, values: Mapping[str, object]) -> ResolvedRequest:
        """Validate a request, fill in its defaults, and map it to the pipeline's arguments."""
        request = self._read_accelerators(self._with_default_accelerators(Request.parse(as_request_fields(values))))
        if request.cache_dit_config not in (None, self._defaults.get("cache_dit_config")):
            for option, value in load_options_in(request.cache_dit_config, self.checkpoint.options.given()).items():
                if getattr(self.checkpoint.options, option) != value:
                    raise RequestError(f"sets {option}, a load option; give the file when loading", "cache_dit_config")
        self._check_generator(request.generator_device)
        return self._with_accelerators(resolve(self.admit_loras(request), self.checkpoint, self.sampling), request)

    def admit_loras(self, request: Request) -> Request:
        """Validate a request's LoRA options, and return it with each LoRA's file, scale and target spelled out."""
        if request.lora_path and self.dims.tensor > 1:
            raise RequestError("the weights are sharded by tp_size, and take no LoRA; drop one", "lora_path")
        return self.loras.admit(request)

    def admit_direct(self, described: ResolvedRequest) -> ResolvedRequest:
        """Apply the options given when loading to a direct call of the pipeline, whose arguments are not checked."""
        request = self.loras.admit(described.request).but(**self._defaults)
        if described.arguments.get("output_type") != "latent":
            request = request.but(use_tiny_decoder=self.sampling.get("use_tiny_decoder"))
        return self._with_accelerators(replace(described, request=request), request)

    def with_plan(self, resolved: ResolvedRequest, plan: Plan) -> ResolvedRequest:
        """Return a request that runs under `plan`. Whether the plan was made for it is not checked."""
        changes: dict[str, object] = {"cache_plan": plan.model_copy(update={"fallback": None}), "speedup": None}
        decodes = resolved.arguments.get("output_type") != "latent"
        if plan.use_tiny_decoder and decodes and resolved.request.use_tiny_decoder is None:
            changes["use_tiny_decoder"] = True
        resolved = replace(resolved, request=resolved.request.but(**changes), asked=resolved.asked.but(**changes))
        if plan.num_inference_steps is None:
            return resolved
        if (shorter := self.with_fewer_steps(resolved, plan.num_inference_steps)) is None:
            raise RequestError("it runs fewer steps, and this request sets its own schedule; tune again", "cache_plan")
        return shorter

    def with_fewer_steps(self, resolved: ResolvedRequest, steps: int) -> ResolvedRequest | None:
        """Return a request that runs as if it had asked for `steps`, or None if it sets its own schedule.

        It keeps the count that it did ask for, since that is what makes its outputs again.
        """
        name = resolved.signature.parameter("num_inference_steps")
        if not (name and resolved.request.num_inference_steps) or resolved.arguments.keys() & {"sigmas", "timesteps"}:
            return None
        # A pipeline with these in its config would ignore the count.
        config = {"sample_sigmas": None} if self.checkpoint.index.get("sample_sigmas") else {}
        return replace(
            resolved, arguments=resolved.arguments | {name: steps}, pipeline_config=resolved.pipeline_config | config
        )

    def choose_offload(
        self,
        request: Request | None = None,
        part: Part | None = None,
        loras: Sequence[Lora] | None = None,
        device_bytes: int | None = None,
    ) -> str | None:
        """Choose the offload options for outputs like the request's, once. Return a line for the user, if any.

        `loras` are those to leave room for, if not just the ones that load with the model. `device_bytes` is the
        VRAM to plan for, if not what is free now.
        """
        if self._has_chosen_offload:
            return None
        sizes = request.given() if request else {}
        loras = loras or self.loras.initial
        line = apply_auto_offload(self.checkpoint, sizes, part, self.dims.tensor, loras, device_bytes)
        self._has_chosen_offload = True
        return line

    def target(self, resolved: ResolvedRequest, delivered: Request | None = None) -> Target:
        """Describe a request as a plan's `fitted_for` does. `delivered` has the size that its outputs really had."""
        values = storable(resolved.request.but(cache_plan=None))
        schedule = {key: values.get("diffusers_kwargs", {}).get(key) for key in ("sigmas", "timesteps")}
        schedule["stages"] = 2 if self.checkpoint.two_stages else 1
        if resolved.signature.parameter("flow_shift"):
            schedule["flow_shift"] = resolved.request.flow_shift
        settings = {field: values[field] for field in PLAN_FIELDS if field in values}
        settings["pipeline"] = resolved.signature.name
        options = storable(self.checkpoint.options)
        settings |= {name: options[name] for name in ("quantization", "text_encoder_quantization") if name in options}
        if options.get("int8_convolutions") in ("denoiser", "all"):
            settings["int8_convolutions"] = "denoiser"
        if resolved.request.use_tiny_decoder:  # False is left out, as in plans that were made without the field
            settings["use_tiny_decoder"] = True
        if settings.get("controlnet_conditioning_scale") == 1:  # as in plans that were made without the field
            del settings["controlnet_conditioning_scale"]
        if "controlnet_path" in options and control_component(resolved.signature.pipeline_class):
            settings["controlnet_path"] = self.checkpoint.attachments.controlnet_fingerprint
        if "ip_adapter_path" in options and settings.get("ip_adapter_scale") != 0:
            settings["ip_adapter_path"] = self.checkpoint.attachments.ip_adapter_fingerprint
        elif "ip_adapter_path" in options:  # the request runs as on the plain model
            del settings["ip_adapter_scale"]
        if kernels_of(self.checkpoint.options):
            settings["attention_backend"] = options["attention_backend"].lower()
        if "true_cfg_scale" in settings and not any(key.startswith("negative_prompt") for key in resolved.arguments):
            settings["true_cfg_scale"] = 1.0  # it is off without a negative prompt
        return Target(
            model=self.checkpoint.name,
            fingerprint=self.checkpoint.fingerprint,
            scheduler=resolved.scheduler.name,
            scheduler_settings=resolved.scheduler.settings | schedule,
            num_inference_steps=resolved.request.num_inference_steps,
            settings=settings,
            delivered={field: getattr(delivered, field) for field in SIZE_FIELDS} if delivered else {},
        )

    def _with_accelerators(self, resolved: ResolvedRequest, request: Request) -> ResolvedRequest:
        """Pick and check the plan that `request` asks for, or else decide how its `speedup` is served."""
        if request.cache_plan is None:
            return self._with_speedup(resolved)
        plan = pick(request.cache_plan, request.speedup, resolved.request.num_inference_steps)
        plan, warnings = runnable(plan, self.checkpoint.options)
        self._check_scheduler(plan.fitted_for, resolved.scheduler.name)
        warnings += _compare_targets(plan, self.target(resolved))
        has_own_cache = BlockCache.from_request(request.but(cache_plan=None), self.checkpoint) is not None
        if has_own_cache or request.accelerators:
            warnings.append("cache_plan: it was scored with no other accelerator, so fidelity may be lower")
        return self.with_plan(replace(resolved, warnings=resolved.warnings + warnings), plan)

    def _with_speedup(self, resolved: ResolvedRequest) -> ResolvedRequest:
        """Serve the request's `speedup` with fewer steps, where the forecast would do no better."""
        if not (found := fewer_steps_for_speedup(resolved)):
            return resolved
        if any(self.accelerators.is_custom(each.name) for each in self.accelerators.create(resolved.request)):
            return resolved  # its settings may refer to the steps
        steps, warning = found
        shorter = self.with_fewer_steps(resolved, steps)
        return replace(shorter, runs_fewer_steps=True, warnings=[*resolved.warnings, warning]) if shorter else resolved

    def _with_default_accelerators(self, request: Request) -> Request:
        """Apply the default accelerator options, unless the request gives any that differs from them."""
        asked = {field: value for field, value in request.given().items() if field in ACCELERATOR_FIELDS}
        if asked.items() <= self._defaults.items():
            return request.but(**self._defaults)
        if asked.keys() == {"speedup"} and request.speedup != 1 and isinstance(self._plans, PlanSet):
            return request.but(cache_plan=self._plans)  # the speedup picks one of the default plans
        return request

    def _read_accelerators(self, request: Request) -> Request:
        """Replace the paths in the accelerator options by their contents, and check the options against the model."""
        if request.cache_dit_config is not None:
            request = request.but(cache_dit_config=read_cache_file(request.cache_dit_config))
        if request.cache_plan is None:
            has_block_cache = any(isinstance(each, BlockCache) for each in self.accelerators.create(request))
            return request.but(cache_backend="cache_dit") if has_block_cache else request
        plans = load_plans(request.cache_plan)
        for_speedup(plans, request.speedup)
        for plan in plans_in(plans):
            if not self.checkpoint.has_fingerprint(plan.fitted_for.fingerprint):
                raise _misfit(f"the model {plan.fitted_for.model}, and {self.checkpoint.name} has other weights")
            if usable := plan.fallback if missing_options(plan, self.checkpoint.options.given()) else plan:
                self.accelerators.create(request.but(cache_plan=usable, speedup=None))
        return request.but(cache_plan=plans)

    def _check_scheduler(self, fitted: Target, name: str) -> None:
        if (fitted.scheduler or self.checkpoint.scheduler[0]) != name:  # older plans may name none
            raise _misfit(f"the scheduler {fitted.scheduler or self.checkpoint.scheduler[0]}, not {name}", "match it")

    def _check_generator(self, device: str | None) -> None:
        if device not in (None, "cpu", self._device.type):
            raise RequestError(f"is {device}, but the device is {self._device}; use cpu", "generator_device")


def _compare_targets(plan: Plan, asked: Target) -> list[str]:
    """Refuse a request with another noise schedule than a plan's, and return a warning for other differences."""
    fitted = plan.fitted_for
    for key, value in asked.scheduler_settings.items():
        # A setting that only one side knows came or went with a diffusers release.
        if (before := fitted.scheduler_settings.get(key, value)) != value:
            raise _misfit(f"a scheduler with {key} {reprlib.repr(before)}, not {reprlib.repr(value)}", "match it")
    planned = {*plan.load_options, *(["use_tiny_decoder"] if plan.use_tiny_decoder else [])}
    now, then, *others = (
        {field: value for field, value in each.items() if field not in planned and value != []}  # [] is no LoRAs
        for each in (asked.settings, fitted.settings, *fitted.others)
    )
    changes = [
        f"{field} {then.get(field, 'unset')}, not {now.get(field, 'unset')}"
        for field in then | now
        if now.get(field) not in (then.get(field), fitted.delivered.get(field) or then.get(field))
    ]
    if not changes or now in others:
        return []
    return [f"cache_plan: it was fitted for {'; '.join(changes)}, so fidelity may be lower"]


def _misfit(fitted_for: str, remedy: str | None = None) -> RequestError:
    return RequestError(f"it was fitted for {fitted_for}; {f'{remedy}, or ' if remedy else ''}tune again", "cache_plan")
