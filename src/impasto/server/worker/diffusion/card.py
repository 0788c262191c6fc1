"""The model card in /v1/models: a model's kind of output, its fields and their defaults, for clients' forms."""

from impasto.models import demo
from impasto.models.checkpoint import Checkpoint
from impasto.models.sampling.checks import ignored_fields
from impasto.models.sampling.siblings import pipeline_for
from impasto.models.sampling.signature import REQUIRED, Signature
from impasto.request import FIELDS, PIPELINE_FIELDS
from impasto.server.protocol import Data

_CARD_FIELDS = [name for name in PIPELINE_FIELDS if FIELDS[name].routes and FIELDS[name].on_card]


def card_of(checkpoint: Checkpoint, loaded: Data) -> Data:
    """Return the model card. `loaded` holds the sampling options that the server was started with."""
    plain = pipeline_for(checkpoint, [])
    edit, masked = pipeline_for(checkpoint, ["image_path"]), pipeline_for(checkpoint, ["image_path", "mask_path"])
    return {
        "output": plain.kind,
        "pipeline": plain.name,
        "fields": _offered(plain, checkpoint, loaded),
        "edit_fields": _offered(edit, checkpoint, loaded) if edit.parameter("image_path") else None,
        "takes_image": bool(edit.parameter("image_path")),
        "needs_image": plain.defaults.get(plain.parameter("image_path") or "") is REQUIRED,
        "takes_mask": bool(masked.parameter("mask_path")),
        "takes_block_cache": "unet" not in checkpoint.components,
        "example_prompt": demo.PROMPT if checkpoint.is_demo else None,
        "size_step": checkpoint.family.size_step * (2 if checkpoint.two_stages else 1),
        "frame_step": checkpoint.family.frame_step,
    }


def defaults_of(signature: Signature, checkpoint: Checkpoint, loaded: Data) -> Data:
    """Return the card's fields that a pipeline takes, with their defaults. None is a default computed at run time."""
    fields: Data = {}
    for field in _CARD_FIELDS:
        if parameter := signature.parameter(field):
            default = loaded.get(field, checkpoint.defaults.get(field, signature.defaults[parameter]))
            fields[field] = default if isinstance(default, str | int | float) else None
    if signature.kind not in ("picture", "sound") and not fields.get("fps"):
        fields["fps"] = loaded.get("fps", checkpoint.family.fps)
    if "guider" in checkpoint.components and "guidance_scale" not in fields:
        fields["guidance_scale"] = loaded.get("guidance_scale", checkpoint.defaults.get("guidance_scale"))
    if checkpoint.options.tiny_decoder:
        fields["use_tiny_decoder"] = loaded.get("use_tiny_decoder", False)
    return fields


def _offered(signature: Signature, checkpoint: Checkpoint, loaded: Data) -> Data:
    ignored = ignored_fields(signature, checkpoint)
    return {field: value for field, value in defaults_of(signature, checkpoint, loaded).items() if field not in ignored}
