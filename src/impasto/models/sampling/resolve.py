"""Validates a request and fills in its defaults. Every option either reaches the pipeline or is refused by name."""

import secrets
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from impasto.errors import RequestError
from impasto.media.formats import SavedKind, saved_kind
from impasto.models.checkpoint import Checkpoint
from impasto.models.families import family_of
from impasto.models.lora.registry import lora_choices
from impasto.models.presets import few_step_values
from impasto.models.sampling import checks
from impasto.models.sampling.arguments import Draft, check_extras, laid_out, pipeline_arguments
from impasto.models.sampling.controls import fit_controls, refuse_unattached
from impasto.models.sampling.media_inputs import read_media
from impasto.models.sampling.schedulers import SHIFT_SETTINGS, SchedulerChoice, choose_scheduler, named_scheduler
from impasto.models.sampling.siblings import pipeline_for, refuse_inputs
from impasto.models.sampling.signature import Signature
from impasto.models.sampling.sizes import SIDES, fit_size, set_aside_size
from impasto.request import FIELDS, MAX_SEED, MEDIA_FIELDS, PIPELINE_FIELDS, SAMPLING_FIELDS, Request, read_prompts

FROM_LOAD, FROM_PIPELINE = "the options given when loading", "the pipeline"  # sources of defaults
SCHEDULES = ("sigmas", "timesteps")


@dataclass(frozen=True)
class ResolvedRequest:
    """A validated request, with all that is needed to call the pipeline."""

    request: Request  # with defaults filled in
    signature: Signature
    arguments: dict[str, Any]  # the pipeline's keywords; each output adds its own prompt and generator
    scheduler: SchedulerChoice
    warnings: list[str]
    asked: Request  # before defaults were filled in
    sources: dict[str, str]  # where each default came from
    pipeline_config: dict[str, object]  # changes to the pipeline's own config, for this run
    runs_fewer_steps: bool = False  # the arguments have a lower step count, which serves `speedup` with no forecast
    read_tensors: frozenset[str] = frozenset()  # the arguments from files that a run moves to the model's device
    input_frames: int | None = None  # the length of an input video that sets the output's

    @property
    def saved_kind(self) -> SavedKind | None:
        return saved_kind(self.signature.kind, self.request, family_of(self.signature.name, {}).floats is not None)


def resolve(request: Request, checkpoint: Checkpoint, loaded: Mapping[str, object]) -> ResolvedRequest:
    """Validate a request and fill in its defaults. `loaded` is the result of `checked_defaults`."""
    draft = Draft.of(request, checkpoint)
    given = [*draft.values, *(key for key, value in draft.extras.items() if value is not None)]
    draft.signature = pipeline_for(checkpoint, given)
    refuse_unattached(draft)
    refuse_inputs(checkpoint, draft.signature, given)
    values, extras, signature = draft.values, draft.extras, draft.signature
    if path := values.pop("prompt_path", None):
        values["prompt"] = read_prompts(path)
    check_extras(draft)
    input_size = set_aside_size(draft)
    checks.refuse_unused(draft)
    values |= input_size
    checks.check_strength(draft)
    checks.check_tiny_decoder(draft)
    checks.require_denoiser(draft)
    asked = dict(values)
    filled = _Defaults(draft)
    filled.fill(loaded)
    checks.check_family_rules(draft)
    scheduler = choose_scheduler(values, signature, checkpoint)
    before_media = dict(values)
    read_media(draft)
    for field in ("num_frames", "audio_length"):
        if values.get(field) != before_media.get(field):  # it is the input's length, and no longer a default
            filled.sources.pop(field, None)
    fit_controls(draft)
    arguments = pipeline_arguments(draft)
    draft.warnings += fit_size(draft, arguments, filled.sources, FROM_LOAD in map(filled.sources.get, SIDES))
    arguments |= laid_out(draft, arguments)
    if checkpoint.family.takes_only_sigmas and "timesteps" in arguments:
        if "sigmas" in arguments or "flow_shift" in values:
            raise RequestError("cannot be given with sigmas or flow_shift; drop one", "timesteps")
        arguments["sigmas"] = _as_sigmas(list(arguments.pop("timesteps")), scheduler.settings["num_train_timesteps"])
        scheduler = scheduler.changed(scheduler.unshifted())
    if checkpoint.is_modular:
        if "output_type" in extras:
            raise RequestError("a modular pipeline's last block always decodes; drop it", "output_type")
        if "mask_path" in values:  # its inpainting may paste the original back, which is done on PIL images
            arguments["output_type"] = "pil"
    checks.require_inputs(arguments, signature)

    defaults = {field: value for field, value in _implicit_defaults(draft).items() if not draft.has_extra_for(field)}
    echoed = [field for field in defaults if field in SAMPLING_FIELDS and field not in (*values, "generator_device")]
    sources = dict.fromkeys(echoed, FROM_PIPELINE) | filled.sources
    values = defaults | values | {"diffusers_kwargs": extras or None}
    warnings = draft.warnings + checks.check_guidance(asked, values, arguments, signature)
    warnings += checks.check_embedded_guidance(asked, signature, checkpoint)
    resolved = Request.parse(values)
    outputs = len(resolved.prompts) * (resolved.num_outputs_per_prompt or 1)
    if (resolved.seed or 0) + outputs - 1 > MAX_SEED:
        raise RequestError(f"plus the number of outputs is over the limit of {MAX_SEED}; lower it", "seed")
    if "latents" in extras and (resolved.num_outputs_per_prompt or 1) > 1:
        warnings.append("latents: every output starts from these, whatever its seed")
    warnings += _few_step_lora_warnings(resolved, sources, checkpoint)
    config = _pipeline_config(resolved, signature, checkpoint)
    call = ResolvedRequest(resolved, signature, arguments, scheduler, warnings, request, sources, config)
    return replace(call, read_tensors=frozenset(draft.read_tensors), input_frames=draft.input_frames)


def checked_defaults(defaults: Request, checkpoint: Checkpoint) -> dict[str, Any]:
    """Refuse the sampling options given when loading that no request could take, and return them in normal form."""
    draft = Draft.of(defaults, checkpoint)
    values, extras, signature = draft.values, draft.extras, draft.signature
    for field in draft.moved & MEDIA_FIELDS.keys():
        name = signature.parameter(field) or FIELDS[field].pipeline_names[0]
        if field != "image_path" and name not in ("mask", "mask_image"):  # any other input may be every request's
            del values[field]
            extras[name] = (defaults.diffusers_kwargs or {})[name]
    if "generator" in extras or values.keys() - {*SAMPLING_FIELDS}:
        raise RequestError("holds an input or a count that belongs to a request; give it there", "diffusers_kwargs")
    # A default may apply only to requests with some input, which can run on a sibling pipeline.
    drafts = [draft, *(replace(draft, signature=pipeline_for(checkpoint, [field])) for field in MEDIA_FIELDS)]
    check_extras(next((each for each in drafts if extras.keys() <= each.signature.defaults.keys()), drafts[1]))
    checks.check_family_rules(draft)
    checks.check_tiny_decoder(draft)
    unused = {field: value for field, value in values.items() if not any(each.takes(field) for each in drafts)}
    checks.refuse_unused(replace(draft, values=unused))
    choose_scheduler(values, signature, checkpoint)
    checks.check_guidance(values, _implicit_defaults(draft) | dict(checkpoint.defaults) | values, extras, signature)
    return values | {"diffusers_kwargs": extras}


def _as_sigmas(timesteps: list[float], train_steps: int) -> list[float]:
    if timesteps != sorted(set(timesteps), reverse=True) or not 0 < timesteps[-1] <= timesteps[0] <= train_steps:
        raise RequestError(f"must fall from at most {train_steps} to above 0", "timesteps")
    return [timestep / train_steps for timestep in timesteps]


def _few_step_lora_warnings(request: Request, sources: dict[str, str], checkpoint: Checkpoint) -> Iterator[str]:
    """Warn when a LoRA is named for few steps but runs with the model's defaults, as its name changes no default."""
    for lora, scale in zip(lora_choices(request), request.lora_scale or (), strict=True):
        file = lora.weight_name or lora.source
        wanted = few_step_values(checkpoint.pipeline_class.__name__, file) if scale else {}
        defaulted = [field for field in wanted if sources.get(field, FROM_LOAD) != FROM_LOAD]
        if fields := [field for field in defaulted if getattr(request, field) != wanted[field]]:
            found = " and ".join(f"{field} {getattr(request, field)}" for field in fields)
            advice = " and ".join(f"{field} {wanted[field]}" for field in fields)
            yield f"lora_path: {file} is named for few steps, and this runs with {found}; it may want {advice}"


def _pipeline_config(request: Request, signature: Signature, checkpoint: Checkpoint) -> dict[str, object]:
    config: dict[str, object] = dict(checkpoint.preset.pipeline_config)
    if request.boundary_ratio is not None and not signature.parameter("boundary_ratio"):
        config["boundary_ratio"] = request.boundary_ratio
    if (sigmas := checkpoint.index.get("sample_sigmas")) and len(sigmas) != request.num_inference_steps:
        config["sample_sigmas"] = None  # or the pipeline would ignore the number of steps
    return config


def _implicit_defaults(draft: Draft) -> dict[str, object]:
    """Return what the pipeline and the engine choose for fields that are not given, so that the result can echo it."""
    signature = draft.signature
    defaults: dict[str, object] = {"seed": secrets.randbelow(2**32), "generator_device": "cpu"}
    if signature.kind in ("video", "video with sound"):
        defaults["fps"] = draft.checkpoint.family.fps
    for field in PIPELINE_FIELDS:
        default = signature.defaults.get(signature.parameter(field) or "")
        if isinstance(default, str | int | float):
            with suppress(RequestError):  # such as -1 for "automatic"
                defaults |= Request.parse({field: default}).given()
    return defaults | {"num_outputs_per_prompt": 1}


class _Defaults:
    """Adds default values to a draft, and records in `sources` where each came from.

    A default is skipped if it conflicts with anything in the request, so that it never causes a refusal.
    """

    def __init__(self, draft: Draft) -> None:
        self._draft, self._values, self._extras, self._signature = draft, draft.values, draft.extras, draft.signature
        self.sources: dict[str, str] = {}

    def fill(self, loaded: Mapping[str, Any]) -> None:
        """Apply `loaded`, the sampling options given when loading, and then the checkpoint's preset."""
        values, preset = self._values, self._draft.checkpoint.preset
        if values.get("scheduler") in (None, loaded.get("scheduler")):  # a config applies only to its own scheduler
            self._add_config(loaded.get("scheduler_config", {}), FROM_LOAD)
        self._add(loaded, FROM_LOAD)
        self._add(preset.values, preset.source)
        scheduler = named_scheduler(values.get("scheduler"), self._draft.checkpoint)
        config = {key: value for key, value in preset.scheduler_config.items() if key in scheduler.settings}
        own_shift = "flow_shift" in values or values.get("scheduler_config", {}).keys() & SHIFT_SETTINGS
        if preset.sigmas and not (own_shift or scheduler.is_other_class):
            self._add({"diffusers_kwargs": {"sigmas": list(preset.sigmas)}}, preset.source)
            config |= scheduler.unshifted() if self._extras.get("sigmas") == list(preset.sigmas) else {}
        self._add_config({key: v for key, v in config.items() if scheduler.settings[key] != v}, preset.source)
        scale = values.get("true_cfg_scale", self._signature.defaults.get("true_cfg_scale"))
        if "negative_prompt" in self.sources and values["negative_prompt"] and scale is not None and scale <= 1:
            del values["negative_prompt"], self.sources["negative_prompt"]

    def _add(self, defaults: Mapping[str, Any], source: str) -> None:
        values, extras = self._values, self._extras
        for field, value in defaults.items():
            if field not in (*values, "diffusers_kwargs", "scheduler_config") and self._applies(field):
                values[field], self.sources[field] = value, source
        given = {*extras, *map(self._signature.parameter, values)}
        has_schedule = not extras.keys().isdisjoint(SCHEDULES)
        for key, value in defaults.get("diffusers_kwargs", {}).items():
            other_steps = key in SCHEDULES and (has_schedule or values.get("num_inference_steps") != len(value))
            if key in self._signature.defaults and key not in given and not other_steps:
                extras[key], self.sources[key] = value, source

    def _applies(self, field: str) -> bool:
        if field == "strength" and self._values.keys().isdisjoint(("image_path", "video_path")):
            return False
        if field == "use_tiny_decoder" and self._extras.get("output_type") == "latent":
            return False
        sets_shift = self._values.get("scheduler_config", {}).keys() & SHIFT_SETTINGS or "timesteps" in self._extras
        if field == "flow_shift" and sets_shift:
            return False
        return not self._draft.has_extra_for(field) and self._draft.takes(field)

    def _add_config(self, config: Mapping[str, object], source: str) -> None:
        given = self._values.get("scheduler_config", {})
        overridden = {*given, *(SHIFT_SETTINGS if "flow_shift" in self._values else ())}
        if added := {key: value for key, value in config.items() if key not in overridden}:
            self._values["scheduler_config"] = added | given
            self.sources |= {f"scheduler_config.{key}": source for key in added}
