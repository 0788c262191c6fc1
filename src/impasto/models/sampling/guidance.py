"""Guidance options that a pipeline would take and then ignore."""

from typing import Any

from impasto.errors import RequestError
from impasto.models.checkpoint import Checkpoint
from impasto.models.sampling.signature import Signature


def check_guidance(
    asked: dict[str, Any], values: dict[str, Any], arguments: dict[str, Any], signature: Signature
) -> list[str]:
    """Pipelines drop a negative prompt, or its scale, without a word when the other is missing."""

    def changed(field: str) -> bool:
        return field in asked and asked[field] != signature.defaults.get(field)

    has_negative = changed("negative_prompt") and asked["negative_prompt"].strip()
    if (scale := values.get("true_cfg_scale")) is not None:
        if has_negative and scale <= 1:
            raise RequestError(f"has no effect at true_cfg_scale {scale:g}; raise that above 1", "negative_prompt")
        no_negative = not any(key.startswith("negative_prompt") for key in arguments)
        if changed("true_cfg_scale") and scale > 1 and no_negative and "negative_prompt" not in values:
            raise RequestError('has no effect without a negative prompt; give one, even ""', "true_cfg_scale")
    elif has_negative and values.get("guidance_scale", 2) <= 1:
        return [f"negative_prompt is ignored by most pipelines at guidance_scale {values['guidance_scale']:g}"]
    return []


def check_embedded_guidance(asked: dict[str, Any], signature: Signature, checkpoint: Checkpoint) -> list[str]:
    changed = asked.get("guidance_scale") not in (None, signature.defaults.get("guidance_scale"))
    if not changed or "guidance_scale" not in ignored_fields(signature, checkpoint):
        return []
    return ["guidance_scale is ignored by these weights, which have no guidance input; true_cfg_scale guides them"]


def ignored_fields(signature: Signature, checkpoint: Checkpoint) -> tuple[str, ...]:
    """Beside true_cfg_scale, guidance_scale is an input of the transformer, and not every checkpoint has it."""
    if signature.parameter("true_cfg_scale") and not checkpoint.config_of("transformer").get("guidance_embeds", True):
        return ("guidance_scale",)
    return ()
