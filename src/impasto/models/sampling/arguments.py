"""Arguments that have no flag: tensors, generators and schedules, under the names that other engines give them."""

import os
import pkgutil
from collections.abc import Mapping
from typing import Any

import torch
from PIL import Image

from impasto.errors import RequestError, suggestion
from impasto.media.image import read_image
from impasto.models.families import Family
from impasto.models.sampling.signature import Signature
from impasto.utils.schema import listed

# Python callers may give these as keywords, as well as in diffusers_kwargs.
_KEYWORDS = (
    *("prompt_embeds", "prompt_attention_mask", "attention_mask"),
    *("negative_prompt_embeds", "negative_prompt_attention_mask", "negative_attention_mask"),
    *("latents", "audio_latents", "generator", "timesteps", "sigmas"),
    *("frame_rate", "decode_timestep", "decode_noise_scale", "output_type"),
)
_MASKS = {"attention_mask": "prompt_attention_mask", "negative_attention_mask": "negative_prompt_attention_mask"}
_OUTPUT_TYPES = ("np", "pil", "latent")


def gather(values: Mapping[str, Any]) -> dict[str, Any]:
    """Move such keywords, and whatever a prompt given as a dict holds, to where a Request has them."""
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


def check_extras(values: dict[str, Any], extras: dict[str, Any], signature: Signature) -> None:
    """Refuse what the pipeline cannot take, and respell the rest in place."""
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
        _take_generator(values, extras)
    _count_schedule(values, extras)
    _check_embeddings(values, extras, signature)


def with_images(extras: dict[str, Any], family: Family) -> dict[str, Any]:
    """`extras` as the pipeline takes them: arguments such as last_image are read from their files."""

    def read(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [read(key, item) for item in value]
        return read_image(value, key) if isinstance(value, str | bytes | os.PathLike) else value

    arguments = {key: read(key, value) if key.endswith(("image", "images")) else value for key, value in extras.items()}
    if family.image_reference and (references := extras.get("references")) is not None:
        wrap = pkgutil.resolve_name(family.image_reference)
        items = read("references", list(listed(references)))
        arguments["references"] = [wrap(image=item) if isinstance(item, Image.Image) else item for item in items]
    if extras.get("padding_mask_crop") is not None:  # pasting the crop back is done on PIL images
        arguments["output_type"] = "pil"
    return arguments


def _merge(into: dict[str, Any], more: Any) -> dict[str, Any]:
    if not isinstance(more, Mapping):
        raise RequestError("should be a dict", "additional_information")
    for key, value in more.items():
        if value is not None and into.setdefault(key, value) is not value:
            raise RequestError("is given twice; drop one", key)
    return into


def _take_generator(values: dict[str, Any], extras: dict[str, Any]) -> None:
    generator = extras.pop("generator")
    if not isinstance(generator, torch.Generator):
        raise RequestError("should be one torch.Generator; or give seed", "generator")
    seed = generator.initial_seed()
    if "seed" in values or values.setdefault("generator_device", generator.device.type) != generator.device.type:
        raise RequestError("cannot be given with seed or generator_device; drop one", "generator")
    values["seed"] = seed % 2**63
    if not torch.equal(
        generator.get_state(), torch.Generator(generator.device).manual_seed(values["seed"]).get_state()
    ):
        if values.get("num_outputs_per_prompt", 1) > 1 or isinstance(values.get("prompt"), list):
            raise RequestError("has been drawn from, and so can make only one output; give seed", "generator")
        extras["generator"] = generator.clone_state()


def _count_schedule(values: dict[str, Any], extras: dict[str, Any]) -> None:
    """A list of sigmas or timesteps overrides the step count inside the pipeline."""
    for key in ("sigmas", "timesteps"):
        if hasattr(extras.get(key), "tolist"):
            extras[key] = extras[key].tolist()
        if (schedule := extras.get(key)) is None:
            extras.pop(key, None)
            continue
        if not (schedule and isinstance(schedule, list | tuple) and all(isinstance(n, int | float) for n in schedule)):
            raise RequestError("should be a list of numbers", key)
        steps = values.setdefault("num_inference_steps", len(schedule))
        if steps != len(schedule):
            raise RequestError(f"is {steps}, but {key} lists {len(schedule)}; drop one", "num_inference_steps")


def _check_embeddings(values: dict[str, Any], extras: dict[str, Any], signature: Signature) -> None:
    for text in ("prompt", "negative_prompt"):
        embeds, mask = f"{text}_embeds", f"{text}_attention_mask"
        if embeds in extras and text in values:
            raise RequestError(f"cannot be given with {text}; drop one", embeds)
        if mask in signature.defaults and (embeds in extras) != (mask in extras):
            raise RequestError(f"goes with {mask}; give both", embeds)
    for key, value in extras.items():
        if key.endswith(("latents", "prompt_embeds", "attention_mask")) and not isinstance(value, torch.Tensor | list):
            raise RequestError(f"should be a tensor, not {type(value).__name__}", key)
