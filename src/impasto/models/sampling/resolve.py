"""Resolves a request for a pipeline. Every option either reaches the pipeline or is refused by name."""

import secrets
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from impasto.errors import RequestError
from impasto.models.checkpoint import Checkpoint
from impasto.models.lora.registry import lora_choices
from impasto.models.presets import few_step_values
from impasto.models.sampling import checks
from impasto.models.sampling.arguments import Draft, check_extras, pipeline_arguments
from impasto.models.sampling.defaults import FROM_LOAD, FROM_PIPELINE, Defaults
from impasto.models.sampling.schedulers import SchedulerChoice, choose_scheduler
from impasto.models.sampling.signature import Signature
from impasto.request import MAX_SEED, PIPELINE_FIELDS, SAMPLING_FIELDS, Request, read_prompts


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


def resolve(request: Request, checkpoint: Checkpoint, loaded: Mapping[str, object]) -> ResolvedRequest:
    """Validate a request and fill in its defaults. `loaded` is the result of `checked_defaults`."""
    draft = Draft.of(request, checkpoint)
    if not checkpoint.family.text_only:
        draft.signature = draft.signature.for_inputs("image_path" in draft.values, "mask_path" in draft.values)
    values, extras, signature = draft.values, draft.extras, draft.signature
    if path := values.pop("prompt_path", None):
        values["prompt"] = read_prompts(path)
    check_extras(draft)
    checks.refuse_unused(draft)
    checks.check_strength(draft)
    checks.require_denoiser(draft)
    asked = dict(values)
    filled = Defaults(draft)
    filled.fill(loaded)
    checks.check_family_rules(draft)
    scheduler = choose_scheduler(values, signature, checkpoint)
    arguments = pipeline_arguments(draft)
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

    defaults = {field: value for field, value in _implicit_defaults(draft).items() if f"{field}_embeds" not in extras}
    echoed = [field for field in defaults if field in SAMPLING_FIELDS and field not in (*values, "generator_device")]
    sources = dict.fromkeys(echoed, FROM_PIPELINE) | filled.sources
    values = defaults | values | {"diffusers_kwargs": extras or None}
    warnings = checks.check_guidance(asked, values, arguments, signature)
    warnings += checks.check_embedded_guidance(asked, signature, checkpoint)
    resolved = Request.parse(values)
    outputs = len(resolved.prompts) * (resolved.num_outputs_per_prompt or 1)
    if (resolved.seed or 0) + outputs - 1 > MAX_SEED:
        raise RequestError(f"plus the number of outputs is over the limit of {MAX_SEED}; lower it", "seed")
    if "latents" in extras and (resolved.num_outputs_per_prompt or 1) > 1:
        warnings.append("latents: every output starts from these, whatever its seed")
    warnings += _few_step_lora_warnings(resolved, sources, checkpoint)
    config = _pipeline_config(resolved, signature, checkpoint)
    return ResolvedRequest(resolved, signature, arguments, scheduler, warnings, request, sources, config)


def checked_defaults(defaults: Request, checkpoint: Checkpoint) -> dict[str, Any]:
    """Refuse the sampling options given when loading that no request could take, and return them in normal form."""
    draft = Draft.of(defaults, checkpoint)
    values, extras, signature = draft.values, draft.extras, draft.signature
    if "generator" in extras or values.keys() - {*SAMPLING_FIELDS}:
        raise RequestError("holds an input or a count that belongs to a request; give it there", "diffusers_kwargs")
    # A default may apply only to requests with an input image, which can run on a sibling pipeline.
    with_image = replace(draft, signature=signature.for_inputs(not checkpoint.family.text_only, False))
    check_extras(draft if extras.keys() <= signature.defaults.keys() else with_image)
    checks.check_family_rules(draft)
    checks.refuse_unused(replace(draft, values={f: v for f, v in values.items() if not with_image.takes(f)}))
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
