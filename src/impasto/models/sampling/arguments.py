"""`Draft`, a request while it is being resolved, and its extras: the pipeline arguments that have no request field."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch

from impasto.errors import RequestError, suggestion
from impasto.models.checkpoint import Checkpoint
from impasto.models.sampling.chaining import with_outputs
from impasto.models.sampling.layouts import in_layout
from impasto.models.sampling.media_arguments import declares_text, media_arguments
from impasto.models.sampling.signature import Signature, signature_of
from impasto.request import CONDITION_NAMES, FIELDS, MEDIA_FIELDS, PIPELINE_FIELDS, Request

# Python callers may give these as keywords, as other engines allow, as well as in diffusers_kwargs.
_KEYWORDS = (
    *("prompt_embeds", "prompt_attention_mask", "attention_mask"),
    *("negative_prompt_embeds", "negative_prompt_attention_mask", "negative_attention_mask"),
    *("latents", "audio_latents", "generator", "timesteps", "sigmas"),
    *("frame_rate", "decode_timestep", "decode_noise_scale", "output_type"),
)
_MASKS = {"attention_mask": "prompt_attention_mask", "negative_attention_mask": "negative_prompt_attention_mask"}
_OUTPUT_TYPES = ("np", "pil", "latent")


@dataclass
class Draft:
    """A request that is being resolved for a pipeline. The steps of resolving change its dicts in place."""

    checkpoint: Checkpoint
    signature: Signature
    values: dict[str, Any]  # request fields, without diffusers_kwargs
    extras: dict[str, Any]  # the contents of diffusers_kwargs
    asked: frozenset[str] = frozenset()  # the fields that the request itself gave
    moved: frozenset[str] = frozenset()  # those of them that it gave as extras, under the pipeline's names
    moved_lists: frozenset[str] = frozenset()  # those of these that were lists, which stay lists
    warnings: list[str] = dataclasses.field(default_factory=list)
    # `read_media` fills in the rest.
    media: dict[str, Any] = dataclasses.field(default_factory=dict)  # decoded, by the pipeline's argument
    read_tensors: set[str] = dataclasses.field(default_factory=set)  # those of them that must go to the model's device
    input_size: tuple[int, int] | None = None  # the width and height of the main video, or else of the first image
    input_frames: int | None = None  # the length of a main video that sets the output's

    @classmethod
    def of(cls, request: Request, checkpoint: Checkpoint) -> Self:
        """Start a draft. An extra that has a request field is moved into it, so that it passes the same checks."""
        signature, values = signature_of(checkpoint.pipeline_class), request.given()
        extras = dict(values.pop("diffusers_kwargs", {}))
        for field in PIPELINE_FIELDS:
            key = signature.parameter(field) or FIELDS[field].pipeline_names[0]
            if key not in extras or key in CONDITION_NAMES:  # a field's condition joins those among the extras
                continue
            if field == "image_path" and field in values and key == "control_image":
                continue  # the two go to a sibling that takes both
            if field in values:
                raise RequestError(f"is given twice, also as {key} in diffusers_kwargs; drop one", field)
            if field == "strength" and isinstance(extras[key], list):
                continue  # one for each condition, which the field cannot hold
            values[field] = extras.pop(key)
            if key == "audio_end_in_s" and isinstance(values[field], int | float):
                values[field] -= _audio_start(extras)
        lists = frozenset(f for f in values.keys() - request.given().keys() if isinstance(values[f], list | tuple))
        values = Request.parse(values | {"diffusers_kwargs": extras}).given()
        del values["diffusers_kwargs"]
        moved = frozenset(values.keys() - request.given().keys())
        return cls(checkpoint, signature, values, extras, frozenset(values), moved, lists)

    def value_or_default(self, field: str) -> Any:
        """Return a numeric field's value, or else the pipeline's default for it, or None."""
        default = self.signature.defaults.get(self.signature.parameter(field) or "")
        return self.values.get(field, default if isinstance(default, int | float) and default > 0 else None)

    def output_size(self) -> tuple[int, int] | None:
        width, height = self.value_or_default("width"), self.value_or_default("height")
        return (width, height) if width and height else None

    def has_extra_for(self, field: str) -> bool:
        """Return whether an extra takes a field's place, as embeddings do a prompt's. No default then applies."""
        return f"{field}_embeds" in self.extras or (field == "strength" and field in self.extras)

    def takes(self, field: str) -> bool:
        """Return whether the pipeline has an argument for a field, or the engine can apply the field itself."""
        checkpoint = self.checkpoint
        if FIELDS[field].engine or field in ("num_outputs_per_prompt", "flow_shift") or self.signature.parameter(field):
            return True
        if field == "boundary_ratio":
            return "transformer_2" in checkpoint.components and checkpoint.index.get(field) is not None
        if field == "num_frames":  # the video is cut to it
            return "video_path" in self.values and not hasattr(self.values["video_path"], "shape")
        if field == "guidance_scale":
            return "guider" in checkpoint.components
        return field == "fps" and self.signature.kind not in ("picture", "sound")


def as_request_fields(values: Mapping[str, object]) -> dict[str, object]:
    """Return `values` as request fields: unpack a prompt dict and any Result, and move _KEYWORDS into the extras."""
    values = {key: value for key, value in values.items() if value is not None}
    if isinstance(prompt := values.get("prompt"), Mapping):
        inner = dict(prompt)
        del values["prompt"]
        _merge(values, inner.pop("additional_information", None) or {})
        _merge(values, inner)
    keywords = {key: values.pop(key) for key in _KEYWORDS if key in values}
    if keywords and isinstance(extras := values.get("diffusers_kwargs", {}), Mapping):
        values["diffusers_kwargs"] = _merge(dict(extras), keywords)
    return with_outputs(values)


def check_extras(draft: Draft) -> None:
    """Refuse the extras that the pipeline cannot take, and normalize the rest."""
    extras, signature = draft.extras, draft.signature
    for alias, name in _MASKS.items():
        if alias in extras and alias not in signature.defaults:
            _merge(extras, {name: extras.pop(alias)})
    for key in extras:
        if key == "return_dict":
            raise RequestError(f"{key} is set by the engine; drop it", "diffusers_kwargs")
        if key not in signature.defaults:
            hint = suggestion(key, signature.defaults, "drop it")
            raise RequestError(f"{signature.name} has no argument {key}; {hint}", "diffusers_kwargs")
        default = signature.defaults[key]
        if isinstance(default, int | float) and isinstance(extras[key], str) and not declares_text(signature, key):
            expected = "true or false" if isinstance(default, bool) else "a number"  # even "no" would count as true
            raise RequestError(f"{key} should be {expected}, not {extras[key][:100]!r}", "diffusers_kwargs")
    if "strength" in extras and "conditions" not in signature.defaults:
        raise RequestError(f"should be one number for {signature.name}, not a list", "strength")
    if extras.get("output_type", "np") not in _OUTPUT_TYPES:
        raise RequestError(f"should be one of {', '.join(_OUTPUT_TYPES)}", "output_type")
    if extras.get("output_type") != "latent" and not _has_users_call(draft.checkpoint):
        extras.pop("output_type", None)  # a result holds both images and arrays
    if "generator" in extras:
        _seed_from_generator(draft)
    _steps_from_schedule(draft)
    _check_embeddings(draft)


def pipeline_arguments(draft: Draft) -> dict[str, Any]:
    """Return the pipeline's keyword arguments: fields under the pipeline's names, extras, and the decoded media."""
    signature = draft.signature
    values = {field: value for field, value in draft.values.items() if field not in MEDIA_FIELDS}
    values.pop("num_outputs_per_prompt", None)  # each output is a call of its own
    if "fps" in values and values["fps"].is_integer():
        values["fps"] = int(values["fps"])  # some pipelines index by it
    arguments = {name: values[f] for f in PIPELINE_FIELDS if f in values and (name := signature.parameter(f))}
    arguments |= {k: v for k, v in (("output_type", "np"), ("return_dict", True)) if k in signature.defaults}
    if _has_users_call(draft.checkpoint) and signature.defaults.get("output_type") == "pil":
        arguments["output_type"] = "pil"
    arguments |= draft.extras | draft.media
    if draft.extras.get("padding_mask_crop") is not None:  # pasting the crop back is done on PIL images
        arguments["output_type"] = "pil"
    if "audio_end_in_s" in arguments:  # the pipeline takes an end, where the request has a length
        arguments["audio_end_in_s"] += _audio_start(draft.extras)
    return arguments


def laid_out(draft: Draft, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the media arguments in the layouts that the pipeline needs. The output's size must be settled by now."""
    media = media_arguments(draft.signature) if draft.media else {}
    return {name: in_layout(arguments[name], media[name], draft.output_size()) for name in media.keys() & arguments}


def _has_users_call(checkpoint: Checkpoint) -> bool:
    """Whether a pipeline in memory has its own `__call__`, which may work on the output and so depend on its type."""
    if checkpoint.pipeline is None or checkpoint.is_modular:
        return False
    return not type(checkpoint.pipeline).__call__.__module__.startswith("diffusers.")


def _audio_start(extras: Mapping[str, object]) -> float:
    start = extras.get("audio_start_in_s") or 0
    if not isinstance(start, int | float):
        raise RequestError("audio_start_in_s should be a number", "diffusers_kwargs")
    return start


def _merge(into: dict[str, object], more: object) -> dict[str, object]:
    if not isinstance(more, Mapping):
        raise RequestError("should be a dict", "additional_information")
    for key, value in more.items():
        if value is not None and into.setdefault(key, value) is not value:
            raise RequestError("is given twice; drop one", key)
    return into


def _seed_from_generator(draft: Draft) -> None:
    """Replace a torch.Generator by its seed. One that has already been drawn from is also kept, as a copy."""
    values, extras = draft.values, draft.extras
    generator = extras.pop("generator")
    if not isinstance(generator, torch.Generator):
        raise RequestError("should be one torch.Generator; or give seed", "generator")
    seed = generator.initial_seed()
    if "seed" in values or values.setdefault("generator_device", generator.device.type) != generator.device.type:
        raise RequestError("cannot be given with seed or generator_device; drop one", "generator")
    values["seed"] = seed % 2**63
    unused = torch.Generator(generator.device).manual_seed(values["seed"])
    if not torch.equal(generator.get_state(), unused.get_state()):
        if values.get("num_outputs_per_prompt", 1) > 1 or isinstance(values.get("prompt"), list):
            raise RequestError("has been drawn from, and so can make only one output; give seed", "generator")
        extras["generator"] = generator.clone_state()


def _steps_from_schedule(draft: Draft) -> None:
    """Take the step count from a list of sigmas or timesteps, which overrides it inside the pipeline."""
    extras = draft.extras
    for key in ("sigmas", "timesteps"):
        if hasattr(extras.get(key), "tolist"):
            extras[key] = extras[key].tolist()
        if (schedule := extras.get(key)) is None:
            extras.pop(key, None)
            continue
        if not (schedule and isinstance(schedule, list | tuple) and all(isinstance(n, int | float) for n in schedule)):
            raise RequestError("should be a list of numbers", key)
        steps = draft.values.setdefault("num_inference_steps", len(schedule))
        if steps != len(schedule):
            raise RequestError(f"is {steps}, but {key} lists {len(schedule)}; drop one", "num_inference_steps")


def _check_embeddings(draft: Draft) -> None:
    extras = draft.extras
    for text in ("prompt", "negative_prompt"):
        embeds, mask = f"{text}_embeds", f"{text}_attention_mask"
        if embeds in extras and text in draft.values:
            raise RequestError(f"cannot be given with {text}; drop one", embeds)
        if mask in draft.signature.defaults and (embeds in extras) != (mask in extras):
            raise RequestError(f"goes with {mask}; give both", embeds)
    for key, value in extras.items():
        is_tensor = isinstance(value, torch.Tensor | list | str | bytes | os.PathLike)  # a file is checked when read
        if key.endswith(("latents", "prompt_embeds", "attention_mask")) and not is_tensor:
            raise RequestError(f"should be a tensor, not {type(value).__name__}", key)
