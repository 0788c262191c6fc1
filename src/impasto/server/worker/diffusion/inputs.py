"""Turns a client's `JobSpec` into a resolved request: looks up plans and LoRAs by name, and applies the limits."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from impasto.accelerators.forecast.load_options import runnable
from impasto.accelerators.forecast.plan import Plan, PlanSet, for_speedup, load_plans, pick, plans_in, preferred
from impasto.engine.processor import RequestProcessor
from impasto.errors import RequestError
from impasto.media.budget import Budget
from impasto.media.formats import KIND_NAMES, OutputKind
from impasto.media.video import read_video
from impasto.models.lora.registry import known_targets
from impasto.models.sampling.resolve import ResolvedRequest
from impasto.models.sampling.siblings import pipeline_for
from impasto.models.sampling.signature import Signature, signature_of
from impasto.request import ACCELERATOR_FIELDS, FIELDS, Request
from impasto.server.errors import unknown_lora
from impasto.server.options import AUTO, EXACT, Limits
from impasto.server.protocol import Addition, Data, JobSpec
from impasto.server.tasks import TASK_OF_OUTPUT
from impasto.server.worker.diffusion.additions import Additions
from impasto.server.worker.diffusion.cost_limits import CostLimits
from impasto.server.worker.diffusion.extras import check_client_extras, check_decoded, is_tensor_file, leaves
from impasto.server.worker.diffusion.limits import check_asked_size, check_call, check_limits
from impasto.server.worker.diffusion.tensor_limits import TensorLimits

_ROUTES = {"image": "/v1/images/generations", "video": "/v1/videos", "audio": "/v1/audio/generate"}
_SCHEDULES = {"num_inference_steps", "sigmas", "timesteps"}
_COUNTS = ("num_inference_steps", "num_outputs_per_prompt")
# What OpenAI's quality names mean when the operator has registered no plan under them.
_BEST, _LOWER = ("high", "hd", "xhigh", "max"), ("low", "medium")
_UNREGISTERED = {"standard": AUTO} | dict.fromkeys(_BEST, EXACT) | dict.fromkeys(_LOWER, AUTO)


def check_task(kind: OutputKind | None, task: str) -> None:
    """Refuse a job that came through the route for another kind of output."""
    if kind and TASK_OF_OUTPUT[kind] != task:
        raise RequestError(f"makes {KIND_NAMES[kind]}; use {_ROUTES[TASK_OF_OUTPUT[kind]]}", "model")


class _DecodingBegins(BaseException):
    """Not an Exception, which the readers would report as a damaged file."""


class _NoDecoding(Budget):
    """Stops an admission at its first file."""

    @property
    def bytes_left(self) -> float:
        raise _DecodingBegins

    def spend(self, size: int, field: str) -> None:
        raise _DecodingBegins


class ServingInputs:
    """Validates and resolves clients' jobs, given the operator's plans, LoRAs and limits."""

    def __init__(self, processor: RequestProcessor, options: Data, plans: Mapping[str, str], limits: Limits) -> None:
        self.cost_limits: CostLimits | None = None  # set once the model has loaded
        self.additions = Additions(processor)
        self._processor = processor
        self._checkpoint = processor.checkpoint
        self._signature = signature_of(self._checkpoint.pipeline_class)
        self._limits = limits
        self._tensor_limits = TensorLimits(self._checkpoint, limits)
        check_limits(Request.parse(processor.sampling), limits, self._signature)
        defaults = options | {"accelerators": options.get("accelerators") or None}  # {} names none
        self._accelerated = any(defaults.get(field) not in (None, "none", 1) for field in ACCELERATOR_FIELDS)
        self._default_plans = load_plans(options["cache_plan"]) if "cache_plan" in options else None
        self._default_plan = self._default_plans and for_speedup(self._default_plans, options.get("speedup"))[0]
        if self._default_plans and (steps := processor.sampling.get("num_inference_steps")):
            self._default_plan = pick(self._default_plans, options.get("speedup"), steps)
        self._plans = {name: None if file == EXACT else self._read_plan(name, file) for name, file in plans.items()}
        names, scales = options.get("lora_nickname", []), options.get("lora_scale", [1.0])
        self._loras = dict(zip(names, scales * len(names) if len(scales) == 1 else scales, strict=True))

    def describe(self) -> Data:
        """Return the model card's entries for plans, LoRAs and the limits that depend on the model."""
        targets = {name: {"target": target} for name, target in self._processor.loras.targets.items()}
        return {
            "accelerated_by_default": self._accelerated,
            "default_plan": self._summary(self._default_plan) if self._default_plan else None,
            "plans": [{"name": name} | self._summary(plan) for name, plan in self._plans.items()],
            "loras": [{"name": name, "scale": scale} | targets.get(name, {}) for name, scale in self._loras.items()],
            "lora_targets": known_targets(self._checkpoint),
            "limits": self.cost_limits.describe() if self.cost_limits else {},
        }

    def add_plan(self, addition: Addition) -> Data:
        """Validate a plan as one from a flag is, keep it, and return its entry for the model card."""
        plan = self._read_plan(addition.name, addition.source)
        card = {"name": addition.name} | self._summary(plan)
        self.additions.add_plan(addition, plan)
        return card

    def budget(self) -> Budget:
        """Return the limits on decoding one request's files."""
        limits = self._limits
        return Budget(limits.max_pixels, limits.max_frames, limits.max_audio_length, limits.decoded_bytes)

    def precheck(self, spec: JobSpec) -> None:
        """Refuse a job for all that can be told without decoding its files."""
        with suppress(_DecodingBegins):
            self.admit(spec, _NoDecoding(self._limits.max_pixels, max_seconds=self._limits.max_audio_length))
        counts = Request.parse({field: spec.values.get(field) for field in _COUNTS})
        check_limits(counts, self._limits, self._signature)

    def admit(self, spec: JobSpec, budget: Budget | None = None) -> ResolvedRequest:
        check_task(self._signature.kind, spec.task)
        values = dict(spec.values)
        extras = values.get("diffusers_kwargs", {})
        given = [*(name for name in values if name in FIELDS), *(key for key in extras if extras[key] is not None)]
        signature = pipeline_for(self._checkpoint, given)
        check_client_extras(extras, signature)
        if values.get("prompt") == "" and not self._signature.parameter("prompt"):
            del values["prompt"]  # OpenAI's SDK requires one
        quality, warnings = values.pop("quality"), []
        plans = self._plans | self.additions.plans_for(spec)
        if quality not in plans:
            if quality in _LOWER:
                warnings.append(f"quality: this server has no plan named {quality}, so it ran as {AUTO}")
            quality = _UNREGISTERED.get(quality, quality)
        self._choose_plan(values, quality, plans)
        self._choose_loras(values, values.pop("lora"), self.additions.nicknames_for(spec))
        if (seconds := values.pop("seconds", None)) is not None:
            frames = self._frames_in(seconds, self._frame_rate(values, extras, signature))
            if values.setdefault("num_frames", frames) != frames:
                warnings.append(f"seconds: asks for {frames} frames, and gave way to the count that was given")
        check_asked_size(extras | values, self._limits, signature)
        if self.cost_limits and isinstance(budget, _NoDecoding) and not spec.is_admitted:
            self.cost_limits.precheck(values, signature, spec.has_clips)
        with (budget or self.budget()).applied():
            call = self._processor.admit(values)
        check_decoded(call.arguments)
        check_call(call, self._limits, self._checkpoint)
        for name, value in extras.items():
            if any(map(is_tensor_file, leaves(value))):
                self._tensor_limits.check(name, call)
        if self.cost_limits:
            self.cost_limits.check(call, spec.is_admitted)
        return replace(call, warnings=[*call.warnings, *warnings])

    def _read_plan(self, name: str, file: str) -> Plan | PlanSet:
        try:
            plan = load_plans(file)
            # This refuses a plan for other weights, or for another scheduler.
            RequestProcessor(self._checkpoint, self._processor.sampling | {"cache_plan": plan})
        except RequestError as error:
            raise RequestError(f"{name}: {error.reason}", "plan") from error
        return plan

    def _summary(self, source: Plan | PlanSet | None) -> Data:
        if source is None:
            return {"exact": True, "steps": None, "score": None}
        plan = preferred(source, None, self._processor.sampling.get("num_inference_steps"))
        plan, _ = runnable(plan, self._checkpoint.options)
        steps = plan.fitted_for.num_inference_steps
        return {"exact": False, "steps": steps, "score": plan.score and plan.score.given()}

    def _choose_plan(self, values: Data, quality: str, plans: Mapping[str, Plan | PlanSet | None]) -> None:
        """Apply the plan that `quality` names, and the plan's step count unless the request sets one."""
        asked = [field for field in ACCELERATOR_FIELDS if field in values]
        if quality == AUTO:
            plan = None if asked else self._default_plan  # a request's own accelerators replace the defaults
            if isinstance(self._default_plans, PlanSet) and values.get("speedup") not in (None, 1):
                plan = for_speedup(self._default_plans, values["speedup"])[0]
        elif quality == EXACT or quality in plans:
            plan = plans.get(quality)
            if asked and not plan:
                raise RequestError("cannot be given with quality; drop one", asked[0])
            values |= {"cache_plan": plan} if plan else {"cache_backend": "none"}
        else:
            choices = ", ".join(dict.fromkeys([AUTO, EXACT, *self._plans, *self.additions.names("plan")]))
            raise RequestError(f"this server has no plan named {quality!r}; choose from {choices}", "quality")
        if plan and _SCHEDULES.isdisjoint([*values, *values.get("diffusers_kwargs", {})]):
            counts = [each.fitted_for.num_inference_steps for each in plans_in(plan)]
            if self._processor.sampling.get("num_inference_steps", 0) not in counts:
                values["num_inference_steps"] = counts[0]

    def _choose_loras(self, values: Data, chosen: list[Data], added: Mapping[str, str]) -> None:
        for name in (lora["name"] for lora in chosen):
            if name not in self._loras and name not in added:
                raise unknown_lora(name, {*self._loras, *self.additions.names("lora")} - {name}, "lora")
        if chosen:
            values["lora_nickname"] = [added.get(lora["name"], lora["name"]) for lora in chosen]
            values["lora_scale"] = [lora["scale"] for lora in chosen]
            values["lora_target"] = [lora.get("target", "") for lora in chosen]
        elif self._loras:
            values["lora_path"] = []

    def _frame_rate(self, values: Data, extras: Data, signature: Signature) -> float:
        """Return the output's frame rate: the request's, a stated default, the input video's, or the family's."""
        parameter, sampling = signature.parameter("fps") or "", self._processor.sampling
        asked = values.get("fps"), extras.get(parameter)
        defaults = sampling.get("fps"), self._checkpoint.defaults.get("fps"), signature.defaults.get(parameter)
        if stated := next((rate for rate in (*asked, *defaults) if isinstance(rate, int | float) and rate > 0), None):
            return stated
        video = values.get("video_path") or extras.get(signature.parameter("video_path") or "")
        with self.budget().applied():
            own = read_video(video, num_frames=1).fps if isinstance(video, bytes) else None
        return own or self._checkpoint.family.fps

    def _frames_in(self, seconds: float, rate: float) -> int:
        """Return the frame count nearest to a duration, among those that the model can make."""
        step = self._checkpoint.family.frame_step
        return max(0, round((seconds * min(rate, 1000) - 1) / step)) * step + 1
