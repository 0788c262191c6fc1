"""Fitting a request to a pipeline: every option reaches it, or is refused by name."""

import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from impasto.errors import RequestError
from impasto.media.image import read_image, read_mask
from impasto.models.checkpoint import Checkpoint
from impasto.models.families import Family
from impasto.models.lora.registry import lora_choices
from impasto.models.presets import few_step_values
from impasto.models.sampling.arguments import check_extras, with_images
from impasto.models.sampling.defaults import FROM_LOAD, FROM_PIPELINE, Defaults
from impasto.models.sampling.guidance import check_embedded_guidance, check_guidance
from impasto.models.sampling.rules import check_rules, timesteps_as_sigmas
from impasto.models.sampling.schedulers import SchedulerChoice, choose_scheduler
from impasto.models.sampling.signature import REQUIRED, SPELLINGS, Signature, signature_of
from impasto.request import CACHE_FIELDS, LORA_FIELDS, MAX_SEED, SAMPLING_FIELDS, Request, read_prompts

# Fields that the engine applies itself, whatever the pipeline.
_ENGINE_FIELDS = (
    *("prompt_path", "seed", "generator_device", "scheduler", "scheduler_config", "diffusers_kwargs"),
    *CACHE_FIELDS,
    *LORA_FIELDS,
)
_PIPELINE_FIELDS = tuple(field for field in Request.model_fields if field not in _ENGINE_FIELDS)


@dataclass(frozen=True)
class ResolvedRequest:
    """How to run a request. Each output adds its own prompt and generator to `arguments`."""

    request: Request
    signature: Signature
    arguments: dict[str, Any]
    scheduler: SchedulerChoice
    warnings: list[str]
    asked: Request  # before the pipeline's defaults were filled in
    sources: dict[str, str]  # of the values that the request left out
    pipeline_config: dict[str, Any]  # changes to the pipeline's own config, for this run


def resolve(request: Request, checkpoint: Checkpoint, loaded: Mapping[str, Any]) -> ResolvedRequest:
    """`loaded` are the sampling options given when loading, as `checked_defaults` returns them."""
    signature = signature_of(checkpoint.pipeline_class)
    values, extras = _lift_extras(request, signature)
    if not checkpoint.family.text_only:
        signature = signature.for_inputs("image_path" in values, "mask_path" in values)
    if path := values.pop("prompt_path", None):
        values["prompt"] = read_prompts(path)
    check_extras(values, extras, signature)
    _refuse_unused(values, signature, checkpoint)
    _refuse_idle_strength(values, extras, signature)
    _require_denoiser(extras, checkpoint)
    asked = dict(values)
    filled = Defaults(values, extras, signature, lambda field: _takes(field, signature, checkpoint))
    filled.fill(loaded, checkpoint)
    check_rules(checkpoint.family, values, extras, stages=2 if checkpoint.two_stages else 1)
    scheduler = choose_scheduler(values, signature, checkpoint)
    arguments = _arguments(values, signature, checkpoint.family) | with_images(extras, checkpoint.family)
    if checkpoint.family.takes_only_sigmas and "timesteps" in arguments:
        timesteps_as_sigmas(arguments, "flow_shift" in values, scheduler.settings["num_train_timesteps"])
        scheduler = scheduler.changed(scheduler.unshifted())
    if checkpoint.is_modular:
        if "output_type" in extras:
            raise RequestError("a modular pipeline's last block always decodes; drop it", "output_type")
        if "mask_path" in values:  # its inpainting may paste the original back, which is done on PIL images
            arguments["output_type"] = "pil"
    if "audio_end_in_s" in arguments:  # an end, where the request has a length
        arguments["audio_end_in_s"] += _audio_start(extras)
    _require_inputs(arguments, signature)

    defaults = {
        field: value for field, value in _defaults(signature, checkpoint).items() if f"{field}_embeds" not in extras
    }
    echoed = [field for field in defaults if field in SAMPLING_FIELDS and field not in (*values, "generator_device")]
    sources = dict.fromkeys(echoed, FROM_PIPELINE) | filled.sources
    values = defaults | values | {"diffusers_kwargs": extras or None}
    warnings = check_guidance(asked, values, arguments, signature)
    warnings += check_embedded_guidance(asked, signature, checkpoint)
    resolved = Request.parse(values)
    outputs = len(resolved.prompts) * (resolved.num_outputs_per_prompt or 1)
    if values["seed"] + outputs - 1 > MAX_SEED:
        raise RequestError(f"plus the number of outputs is over the limit of {MAX_SEED}; lower it", "seed")
    if "latents" in extras and (resolved.num_outputs_per_prompt or 1) > 1:
        warnings.append("latents: every output starts from these, whatever its seed")
    warnings += _few_step_lora_warnings(resolved, sources, checkpoint)
    config = _pipeline_config(resolved, signature, checkpoint)
    return ResolvedRequest(resolved, signature, arguments, scheduler, warnings, request, sources, config)


def checked_defaults(defaults: Request, checkpoint: Checkpoint) -> dict[str, Any]:
    """Refuse the sampling options given when loading that no request could take, and return them in normal form."""
    plain = signature_of(checkpoint.pipeline_class)
    values, extras = _lift_extras(defaults, plain)
    if "generator" in extras or values.keys() - {*SAMPLING_FIELDS}:
        raise RequestError("holds an input or a count that belongs to a request; give it there", "diffusers_kwargs")
    edit = plain.for_inputs(not checkpoint.family.text_only, False)
    check_extras(values, extras, plain if extras.keys() <= plain.defaults.keys() else edit)
    check_rules(checkpoint.family, values, extras, stages=2 if checkpoint.two_stages else 1)
    _refuse_unused({f: v for f, v in values.items() if not _takes(f, edit, checkpoint)}, plain, checkpoint)
    choose_scheduler(values, plain, checkpoint)
    check_guidance(values, _defaults(plain, checkpoint) | dict(checkpoint.defaults) | values, extras, plain)
    return values | {"diffusers_kwargs": extras}


def _few_step_lora_warnings(request: Request, sources: dict[str, str], checkpoint: Checkpoint) -> Iterator[str]:
    """A LoRA's name changes no default, so say where the model's defaults are not those that it was made for."""
    for lora, scale in zip(lora_choices(request), request.lora_scale or (), strict=True):
        file = lora.weight_name or lora.source
        wanted = few_step_values(checkpoint.pipeline_class.__name__, file) if scale else {}
        defaulted = [field for field in wanted if sources.get(field, FROM_LOAD) != FROM_LOAD]
        if fields := [field for field in defaulted if getattr(request, field) != wanted[field]]:
            found = " and ".join(f"{field} {getattr(request, field)}" for field in fields)
            cure = " and ".join(f"{field} {wanted[field]}" for field in fields)
            yield f"lora_path: {file} is named for few steps, and this runs with {found}; it may want {cure}"


def _pipeline_config(request: Request, signature: Signature, checkpoint: Checkpoint) -> dict[str, Any]:
    config = dict(checkpoint.preset.pipeline_config)
    if request.boundary_ratio is not None and not signature.parameter("boundary_ratio"):
        config["boundary_ratio"] = request.boundary_ratio
    if (sigmas := checkpoint.index.get("sample_sigmas")) and len(sigmas) != request.num_inference_steps:
        config["sample_sigmas"] = None  # with which the pipeline would ignore the number of steps
    return config


def _lift_extras(request: Request, signature: Signature) -> tuple[dict[str, Any], dict[str, Any]]:
    """Move the extra arguments that have a field into it, so that they pass the same checks."""
    values = request.given()
    extras = dict(values.pop("diffusers_kwargs", {}))
    for field in _PIPELINE_FIELDS:
        parameter = signature.parameter(field)
        for key in [parameter] if parameter else SPELLINGS.get(field, (field,))[:1]:
            if key not in extras:
                continue
            if field in values:
                raise RequestError(f"is given twice, also as {key} in diffusers_kwargs; drop one", field)
            values[field] = extras.pop(key)
            if key == "audio_end_in_s" and isinstance(values[field], int | float):
                values[field] -= _audio_start(extras)
    return Request.parse(values).given(), extras


def _audio_start(extras: dict[str, Any]) -> float:
    start = extras.get("audio_start_in_s") or 0
    if not isinstance(start, int | float):
        raise RequestError("audio_start_in_s should be a number", "diffusers_kwargs")
    return start


def _takes(field: str, signature: Signature, checkpoint: Checkpoint) -> bool:
    """Whether the pipeline has an argument for a field, or the engine applies it to the run's view of the pipeline."""
    if field in (*_ENGINE_FIELDS, "num_outputs_per_prompt", "flow_shift") or signature.parameter(field):
        return True
    if field == "boundary_ratio":
        return "transformer_2" in checkpoint.components and checkpoint.index.get(field) is not None
    if field == "guidance_scale":
        return "guider" in checkpoint.components
    return field == "fps" and signature.kind not in ("picture", "sound")


def _refuse_unused(values: dict[str, Any], signature: Signature, checkpoint: Checkpoint) -> None:
    for field in reversed(_PIPELINE_FIELDS):  # a mask is blamed before its image
        if field not in values or _takes(field, signature, checkpoint):
            continue
        if field == "boundary_ratio":
            raise RequestError("this model has one transformer, or no boundary to move; drop it", field)
        if not (field == "num_frames" and signature.kind == "picture" and values[field] == 1):
            cure = "add image_path or drop it" if field == "strength" and "image_path" not in values else "drop it"
            raise RequestError(f"{signature.name} does not take it; {cure}", field)


def _refuse_idle_strength(values: dict[str, Any], extras: dict[str, Any], signature: Signature) -> None:
    """A pipeline for several tasks takes a strength even when there is nothing to start from."""
    starts = "image_path" in values or any(re.search("image|video|audio|latents", key) for key in extras)
    if not starts and values.get("strength") not in (None, signature.defaults.get("strength")):
        raise RequestError("has no effect without an image; add image_path or drop it", "strength")


def _require_denoiser(extras: dict[str, Any], checkpoint: Checkpoint) -> None:
    kind, needed = ("with", "transformer_ref") if "references" in extras else ("without", "transformer")
    if checkpoint.left_out == needed:
        cure = f"load with a file for it too, as {needed}=FILE in transformer_weights_path"
        raise RequestError(f"a request {kind} references needs the {needed}, which is not loaded; {cure}")


def _arguments(values: dict[str, Any], signature: Signature, family: Family) -> dict[str, Any]:
    values = dict(values)
    values.pop("num_outputs_per_prompt", None)  # each output is a call of its own
    if "image_path" in values:
        if len(values["image_path"]) > 1 and signature.parameter("strength"):
            raise RequestError(f"{signature.name} starts from one image; give one", "image_path")
        pictures = [read_image(source) for source in values["image_path"]]
        values["image_path"] = pictures[0] if len(pictures) == 1 and not family.lists_images else pictures
    if "mask_path" in values:
        values["mask_path"] = read_mask(values["mask_path"])
    if "fps" in values and values["fps"].is_integer():
        values["fps"] = int(values["fps"])  # some pipelines index by it
    named = {signature.parameter(field): values[field] for field in _PIPELINE_FIELDS if field in values}
    arguments = {name: value for name, value in named.items() if name}
    return arguments | {k: v for k, v in (("output_type", "np"), ("return_dict", True)) if k in signature.defaults}


def _require_inputs(arguments: dict[str, Any], signature: Signature) -> None:
    for name, default in signature.defaults.items():
        if default is REQUIRED and name not in arguments and name != "generator":
            field = next((field for field in _PIPELINE_FIELDS if signature.parameter(field) == name), None)
            where = "give it" if field else f"give {name} there"
            raise RequestError(f"is required by {signature.name}; {where}", field or "diffusers_kwargs")
    # With an image or embeddings there may be something to go on; the pipeline will say if not.
    has_input = any(
        key in ("prompt", "prompt_embeds", "image_embeds", signature.parameter("image_path")) for key in arguments
    )
    if signature.defaults.get("prompt", "") is None and not has_input:
        raise RequestError(f"is required by {signature.name}; give prompt or prompt_path", "prompt")


def _defaults(signature: Signature, checkpoint: Checkpoint) -> dict[str, Any]:
    """What the pipeline and the engine choose for fields that are not given, so that the result can echo it."""
    defaults: dict[str, Any] = {"seed": secrets.randbelow(2**32), "generator_device": "cpu"}
    if signature.kind in ("video", "video with sound"):
        defaults["fps"] = checkpoint.family.fps
    for field in _PIPELINE_FIELDS:
        default = signature.defaults.get(signature.parameter(field) or "")
        if isinstance(default, str | int | float):
            with suppress(RequestError):  # such as -1 for "automatic"
                defaults |= Request.parse({field: default}).given()
    return defaults | {"num_outputs_per_prompt": 1}
