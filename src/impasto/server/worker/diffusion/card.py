"""The model card in /v1/models: a model's kind of output, its fields and their defaults, for clients' forms."""

from collections.abc import Collection

from impasto.models import demo
from impasto.models.checkpoint import Checkpoint
from impasto.models.sampling.checks import ignored_fields, lack_of
from impasto.models.sampling.media_arguments import media_arguments
from impasto.models.sampling.siblings import pipeline_for
from impasto.models.sampling.signature import Signature
from impasto.models.sampling.sizing import resizes_input
from impasto.request import ALL, FIELDS, MEDIA_FIELDS, PIPELINE_FIELDS
from impasto.server.protocol import Data

_CARD_FIELDS = [name for name in PIPELINE_FIELDS if FIELDS[name].routes and FIELDS[name].on_card]
_ROUTES = {"picture": ("image", "edit"), "video": ("video",), "video with sound": ("video",), "sound": ("audio",)}


def card_of(checkpoint: Checkpoint, loaded: Data, needs: Collection[str] = ()) -> Data:
    """Return the model card. `loaded` holds the server's sampling options, and `needs` what its warm-up lacked."""
    plain = pipeline_for(checkpoint, [])
    edit, masked = pipeline_for(checkpoint, ["image_path"]), pipeline_for(checkpoint, ["image_path", "mask_path"])
    required = {name for name, argument in media_arguments(plain).items() if argument.is_required}
    required |= {plain.parameter(name) or name if name in FIELDS else name for name in needs}
    required -= loaded.get("diffusers_kwargs", {}).keys()
    return {
        "output": plain.kind,
        "pipeline": plain.name,
        "fields": _offered(plain, checkpoint, loaded),
        "edit_fields": _offered(edit, checkpoint, loaded) if edit.parameter("image_path") else None,
        "takes_image": bool(edit.parameter("image_path")),
        "needs_image": plain.parameter("image_path") in required,
        "takes_mask": bool(masked.parameter("mask_path")),
        "media": _media(plain, checkpoint, required),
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
    if resizes_input(signature):
        fields |= {side: loaded.get(side) for side in ("height", "width")}
    if checkpoint.options.ip_adapter_path:
        fields["ip_adapter_scale"] = loaded.get("ip_adapter_scale", 1.0)
    if signature.kind not in ("picture", "sound") and not fields.get("fps"):
        fields["fps"] = loaded.get("fps", checkpoint.family.fps)
    if "guider" in checkpoint.components and "guidance_scale" not in fields:
        fields["guidance_scale"] = loaded.get("guidance_scale", checkpoint.defaults.get("guidance_scale"))
    if checkpoint.options.tiny_decoder:
        fields["use_tiny_decoder"] = loaded.get("use_tiny_decoder", False)
    return fields


def _media(plain: Signature, checkpoint: Checkpoint, required: Collection[str]) -> dict[str, Data]:
    """Describe each input that takes files, under its name in a form."""
    found: dict[str, Data] = {}
    routes = _ROUTES.get(plain.kind or "", ALL)
    fields = {field: kind for field, kind in MEDIA_FIELDS.items() if set(routes) & set(FIELDS[field].routes)}
    for field, kind in fields.items():
        ways = [[field], ["image_path", field], ["video_path", field]] if kind == "mask" else [[field]]
        if any(pipeline_for(checkpoint, given).parameter(field) for given in ways):
            name = plain.parameter(field)
            is_required = name is not None and name in required and lack_of(name, plain).field == field
            is_reference = field == "image_path" and routes == ("video",)
            found["input_reference" if is_reference else FIELDS[field].http_names[0]] = {
                "kind": kind,
                "required": is_required,
            }
    of_fields = set(map(plain.parameter, fields))
    for name, argument in media_arguments(plain).items():
        if name not in of_fields or argument.kind == "condition":
            found[f"diffusers_kwargs[{name}]"] = {"kind": argument.kind, "required": name in required}
    if not checkpoint.options.ip_adapter_path:
        return {name: entry for name, entry in found.items() if "ip_adapter" not in name}
    return found


def _offered(signature: Signature, checkpoint: Checkpoint, loaded: Data) -> Data:
    ignored = ignored_fields(signature, checkpoint)
    return {field: value for field, value in defaults_of(signature, checkpoint, loaded).items() if field not in ignored}
