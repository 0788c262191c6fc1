"""Validation of a request against a pipeline: what it would fail on, and what it would silently ignore."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from impasto.errors import RequestError
from impasto.models.checkpoint import Checkpoint
from impasto.models.sampling.arguments import Draft
from impasto.models.sampling.media_arguments import media_arguments
from impasto.models.sampling.signature import REQUIRED, Signature
from impasto.request import MEDIA_FIELDS, PIPELINE_FIELDS


def refuse_unused(draft: Draft) -> None:
    """Refuse a field that the pipeline does not take."""
    values, signature = draft.values, draft.signature
    for field in reversed(PIPELINE_FIELDS):  # so that a mask is reported before its image
        if field not in values or draft.takes(field):
            continue
        if field == "boundary_ratio":
            raise RequestError("this model has one transformer, or no boundary to move; drop it", field)
        if not (field == "num_frames" and signature.kind == "picture" and values[field] == 1):
            hint = "add image_path or drop it" if field == "strength" and "image_path" not in values else "drop it"
            raise RequestError(f"{signature.name} does not take it; {hint}", field)


def check_strength(draft: Draft) -> None:
    """Refuse a strength with no input to start from, which a pipeline for several tasks would take and ignore."""
    has_input = draft.values.keys() & MEDIA_FIELDS or re.search("image|video|audio|latents", " ".join(draft.extras))
    if not has_input and draft.values.get("strength") not in (None, draft.signature.defaults.get("strength")):
        if draft.signature.parameter("video_path"):
            require_inputs(["prompt", *draft.extras], draft.signature)
            raise RequestError("has no effect without a video; add video_path or drop it", "strength")
        raise RequestError("has no effect without an image; add image_path or drop it", "strength")


def check_tiny_decoder(draft: Draft) -> None:
    """Refuse `use_tiny_decoder` if there is no such decoder, or nothing to decode."""
    if draft.values.get("use_tiny_decoder") and not draft.checkpoint.options.tiny_decoder:
        raise RequestError("needs a model that was loaded with tiny_decoder; load one, or drop it", "use_tiny_decoder")
    if draft.values.get("use_tiny_decoder") and draft.extras.get("output_type") == "latent":
        raise RequestError("has no effect on latents, which are not decoded; drop it", "use_tiny_decoder")


def require_denoiser(draft: Draft) -> None:
    """Refuse a request that needs the one of a model's two denoisers that was not loaded."""
    names = [*draft.extras, *(draft.signature.parameter(field) for field in MEDIA_FIELDS if field in draft.values)]
    kind, needed = ("with", "transformer_ref") if "references" in names else ("without", "transformer")
    if draft.checkpoint.left_out == needed:
        hint = f"load with a file for it too, as {needed}=FILE in transformer_weights_path"
        raise RequestError(f"a request {kind} references needs the {needed}, which is not loaded; {hint}")


def require_inputs(arguments: Collection[str], signature: Signature) -> None:
    """Refuse a call that lacks an argument which the pipeline requires."""
    has_stand_in = any(key.endswith(("latents", "image_embeds")) for key in arguments)
    needed = [] if has_stand_in else [name for name, each in media_arguments(signature).items() if each.is_required]
    for name, default in signature.defaults.items():
        if (default is REQUIRED or name in needed) and name not in arguments and name != "generator":
            raise lack_of(name, signature)
    # An image or embeddings may be enough without a prompt; the pipeline will say if not.
    inputs = ("prompt", "prompt_embeds", "image_embeds", *map(signature.parameter, MEDIA_FIELDS))
    if signature.defaults.get("prompt", "") is None and not any(key in inputs for key in arguments):
        raise RequestError(f"is required by {signature.name}; give prompt or prompt_path", "prompt")


def lack_of(name: str, signature: Signature, evidence: str = "") -> RequestError:
    """Return the refusal of a call without the argument `name`. It names the request field for that, if one exists."""
    fields = ("control_image_path", *PIPELINE_FIELDS)  # image_path can stand for a control image too
    field = next((field for field in fields if signature.parameter(field) == name), None)
    where = "give it" if field else f"give {name} there"
    return RequestError(f"is required by {signature.name}{evidence}; {where}", field or "diffusers_kwargs")


def lacked_input(error: BaseException) -> str | None:
    """Return the request field or the argument that an error from `lack_of` asks for, even in another process."""
    if not isinstance(error, RequestError) or not error.reason.startswith("is required"):
        return None
    found = re.search(r"give (\w+) there$", error.reason)
    return found[1] if found else error.field


def check_family_rules(draft: Draft) -> None:
    """Refuse a size, frame count, step count or embedding shape that the model's family cannot run."""
    family, values, extras = draft.checkpoint.family, draft.values, draft.extras
    stages = 2 if draft.checkpoint.two_stages else 1  # the first of two stages runs at half the size
    for side in ("height", "width"):
        check_multiple(side, values.get(side), family.size_step * stages, 0)
    check_multiple("num_frames", values.get("num_frames"), family.frame_step, 1)
    if values.get("num_inference_steps", family.min_steps) < family.min_steps:
        raise RequestError(f"this model needs {family.min_steps} steps or more", "num_inference_steps")
    for name in ("prompt_embeds", "prompt_attention_mask") if family.batches_embeddings else ():
        negative = f"negative_{name}"
        shapes = [tuple(getattr(extras[key], "shape", ())) for key in (name, negative) if key in extras]
        if len(set(shapes)) > 1:
            raise RequestError(f"has shape {shapes[1]}, and {name} has {shapes[0]}; make them agree", negative)


def check_guidance(
    asked: Mapping[str, object], values: Mapping[str, Any], arguments: Collection[str], signature: Signature
) -> list[str]:
    """Refuse or warn about a negative prompt with CFG off, and the reverse. Pipelines silently ignore both.

    `asked` holds the fields that the request gave, and `values` all fields with their defaults filled in.
    """
    changed = {f for f in ("negative_prompt", "true_cfg_scale") if f in asked and asked[f] != signature.defaults.get(f)}
    has_negative = "negative_prompt" in changed and str(asked["negative_prompt"]).strip()
    if (scale := values.get("true_cfg_scale")) is not None:
        if has_negative and scale <= 1:
            raise RequestError(f"has no effect at true_cfg_scale {scale:g}; raise that above 1", "negative_prompt")
        no_negative = not any(key.startswith("negative_prompt") for key in arguments)
        if "true_cfg_scale" in changed and scale > 1 and no_negative and "negative_prompt" not in values:
            raise RequestError('has no effect without a negative prompt; give one, even ""', "true_cfg_scale")
    elif has_negative and values.get("guidance_scale", 2) <= 1:
        return [f"negative_prompt is ignored by most pipelines at guidance_scale {values['guidance_scale']:g}"]
    return []


def check_embedded_guidance(asked: Mapping[str, object], signature: Signature, checkpoint: Checkpoint) -> list[str]:
    """Return a warning if the request sets a guidance_scale that these weights ignore."""
    changed = asked.get("guidance_scale") not in (None, signature.defaults.get("guidance_scale"))
    if not changed or "guidance_scale" not in ignored_fields(signature, checkpoint):
        return []
    return ["guidance_scale is ignored by these weights, which have no guidance input; true_cfg_scale guides them"]


def ignored_fields(signature: Signature, checkpoint: Checkpoint) -> tuple[str, ...]:
    """Return the fields that the pipeline takes but these weights ignore."""
    # In a pipeline with true_cfg_scale, guidance_scale is an input of the transformer, which some checkpoints lack.
    if signature.parameter("true_cfg_scale") and not checkpoint.config_of("transformer").get("guidance_embeds", True):
        return ("guidance_scale",)
    return ()


def check_multiple(field: str, value: int | None, step: int, offset: int) -> None:
    if value is not None and (extra := (value - offset) % step):
        nearest = " or ".join(str(n) for n in (value - extra, value - extra + step) if n)
        rule = f"a multiple of {step}" + (f", plus {offset}" if offset else "")
        raise RequestError(f"must be {rule}, not {value}; try {nearest}", field)
