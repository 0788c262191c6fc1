"""`Draft`, a request while it is being resolved, and its extras: the pipeline arguments that have no request field."""

import os
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from PIL import Image

from impasto.errors import RequestError, suggestion
from impasto.media.image import READERS
from impasto.models.checkpoint import Checkpoint
from impasto.models.sampling.signature import Signature, signature_of
from impasto.request import FIELDS, LIST_FIELDS, MEDIA_FIELDS, PIPELINE_FIELDS, MediaKind, Request, argument_media
from impasto.utils.schema import listed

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

    @classmethod
    def of(cls, request: Request, checkpoint: Checkpoint) -> Self:
        """Start a draft. An extra that has a request field is moved into it, so that it passes the same checks."""
        signature, values = signature_of(checkpoint.pipeline_class), request.given()
        extras = dict(values.pop("diffusers_kwargs", {}))
        for field in PIPELINE_FIELDS:
            if (key := signature.parameter(field) or FIELDS[field].pipeline_names[0]) not in extras:
                continue
            if field in values:
                raise RequestError(f"is given twice, also as {key} in diffusers_kwargs; drop one", field)
            values[field] = extras.pop(key)
            if key == "audio_end_in_s" and isinstance(values[field], int | float):
                values[field] -= _audio_start(extras)
        return cls(checkpoint, signature, Request.parse(values).given(), extras)

    def takes(self, field: str) -> bool:
        """Return whether the pipeline has an argument for a field, or the engine can apply the field itself."""
        checkpoint = self.checkpoint
        if FIELDS[field].engine or field in ("num_outputs_per_prompt", "flow_shift") or self.signature.parameter(field):
            return True
        if field == "boundary_ratio":
            return "transformer_2" in checkpoint.components and checkpoint.index.get(field) is not None
        if field == "guidance_scale":
            return "guider" in checkpoint.components
        return field == "fps" and self.signature.kind not in ("picture", "sound")


def as_request_fields(values: Mapping[str, object]) -> dict[str, object]:
    """Return `values` as request fields: unpack a prompt given as a dict, and move _KEYWORDS into diffusers_kwargs."""
    values = {key: value for key, value in values.items() if value is not None}
    if isinstance(prompt := values.get("prompt"), Mapping):
        inner = dict(prompt)
        del values["prompt"]
        _merge(values, inner.pop("additional_information", None) or {})
        _merge(values, inner)
    keywords = {key: values.pop(key) for key in _KEYWORDS if key in values}
    if keywords and isinstance(extras := values.get("diffusers_kwargs", {}), Mapping):
        values["diffusers_kwargs"] = _merge(dict(extras), keywords)
    return values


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
    if extras.get("output_type", "np") not in _OUTPUT_TYPES:
        raise RequestError(f"should be one of {', '.join(_OUTPUT_TYPES)}", "output_type")
    if extras.get("output_type") != "latent":  # a result holds both images and arrays
        extras.pop("output_type", None)
    if "generator" in extras:
        _seed_from_generator(draft)
    _steps_from_schedule(draft)
    _check_embeddings(draft)


def pipeline_arguments(draft: Draft) -> dict[str, Any]:
    """Return the pipeline's keyword arguments: fields under the pipeline's names, then extras, with media decoded."""
    signature, family, values = draft.signature, draft.checkpoint.family, dict(draft.values)
    values.pop("num_outputs_per_prompt", None)  # each output is a call of its own
    if len(values.get("image_path", ())) > 1 and signature.parameter("strength"):
        raise RequestError(f"{signature.name} starts from one image; give one", "image_path")
    for field, kind in MEDIA_FIELDS.items():
        if field in values:
            read, given = READERS[kind], values[field]
            values[field] = [read(item, field) for item in given] if field in LIST_FIELDS else read(given, field)
    if len(values.get("image_path", ())) == 1 and not family.lists_images:
        values["image_path"] = values["image_path"][0]
    if "fps" in values and values["fps"].is_integer():
        values["fps"] = int(values["fps"])  # some pipelines index by it
    arguments = {name: values[f] for f in PIPELINE_FIELDS if f in values and (name := signature.parameter(f))}
    arguments |= {k: v for k, v in (("output_type", "np"), ("return_dict", True)) if k in signature.defaults}
    # In a model's own code, a string under `references` or `*mask` may be text and not a path.
    is_known = family.image_reference or signature.pipeline_class.__module__.startswith("diffusers.")
    kinds = {key: argument_media(key) for key in draft.extras if is_known or key.endswith(("image", "images"))}
    arguments |= {key: _decoded(value, key, kinds.get(key)) for key, value in draft.extras.items()}
    if family.image_reference and (references := listed(arguments.get("references"))) is not None:
        wrap = pkgutil.resolve_name(family.image_reference)
        arguments["references"] = [wrap(image=item) if isinstance(item, Image.Image) else item for item in references]
    if draft.extras.get("padding_mask_crop") is not None:  # pasting the crop back is done on PIL images
        arguments["output_type"] = "pil"
    if "audio_end_in_s" in arguments:  # the pipeline takes an end, where the request has a length
        arguments["audio_end_in_s"] += _audio_start(draft.extras)
    return arguments


def _decoded(value: object, key: str, kind: MediaKind | None) -> object:
    """Decode the files in an extra that holds media. Other values, such as tensors, pass through."""
    if kind and isinstance(value, list | tuple):
        items = [_decoded(item, key, kind) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return READERS[kind](value, key) if kind and isinstance(value, str | bytes | os.PathLike) else value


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
        if key.endswith(("latents", "prompt_embeds", "attention_mask")) and not isinstance(value, torch.Tensor | list):
            raise RequestError(f"should be a tensor, not {type(value).__name__}", key)
