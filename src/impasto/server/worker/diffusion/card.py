"""The model card in /v1/models: a model's kind of output, its fields and their defaults, for clients' forms."""

from collections.abc import Collection, Iterator

from impasto.errors import RequestError
from impasto.models import demo
from impasto.models.checkpoint import Checkpoint
from impasto.models.sampling.checks import ignored_fields, lack_of
from impasto.models.sampling.media_arguments import media_arguments
from impasto.models.sampling.schedulers import choose_scheduler, usable_samplers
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
        "input_fields": _input_fields(plain, checkpoint, loaded),
        "takes_image": bool(edit.parameter("image_path")),
        "needs_image": plain.parameter("image_path") in required,
        "takes_mask": bool(masked.parameter("mask_path")),
        "media": _media(plain, checkpoint, required),
        "takes_block_cache": "unet" not in checkpoint.components,
        "takes_flow_shift": _takes_flow_shift(plain, checkpoint),
        "schedulers": usable_samplers(checkpoint, plain),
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
    for form_name, field, _ in _inputs(plain, checkpoint):
        name = plain.parameter(field)
        is_required = name is not None and name in required and lack_of(name, plain).field == field
        found[form_name] = {"kind": MEDIA_FIELDS[field], "required": is_required}
    of_fields = set(map(plain.parameter, _media_fields(plain)))
    for name, argument in media_arguments(plain).items():
        if name not in of_fields or argument.kind == "condition":
            found[f"diffusers_kwargs[{name}]"] = {"kind": argument.kind, "required": name in required}
    if not checkpoint.options.ip_adapter_path:
        return {name: entry for name, entry in found.items() if "ip_adapter" not in name}
    return found


def _media_fields(plain: Signature) -> list[str]:
    """Return the request fields for files that the routes for this kind of output have."""
    routes = _ROUTES.get(plain.kind or "", ALL)
    return [field for field in MEDIA_FIELDS if set(routes) & set(FIELDS[field].routes)]


def _inputs(plain: Signature, checkpoint: Checkpoint) -> Iterator[tuple[str, str, Signature]]:
    """Yield each file input that the model takes: its name in a form, its request field, and the pipeline it runs."""
    for field in _media_fields(plain):
        is_mask = MEDIA_FIELDS[field] == "mask"
        ways = [[field], ["image_path", field], ["video_path", field]] if is_mask else [[field]]
        pipelines = (pipeline_for(checkpoint, given) for given in ways)
        if pipeline := next((each for each in pipelines if each.parameter(field)), None):
            is_reference = field == "image_path" and _ROUTES.get(plain.kind or "") == ("video",)
            yield "input_reference" if is_reference else FIELDS[field].http_names[0], field, pipeline


def _input_fields(plain: Signature, checkpoint: Checkpoint, loaded: Data) -> dict[str, Data]:
    """Return the fields and defaults for each input that selects another pipeline."""
    others = {name: pipeline for name, _, pipeline in _inputs(plain, checkpoint) if pipeline.name != plain.name}
    return {name: _offered(pipeline, checkpoint, loaded) for name, pipeline in others.items()}


def _takes_flow_shift(plain: Signature, checkpoint: Checkpoint) -> bool:
    try:
        choose_scheduler({"flow_shift": 1.0}, plain, checkpoint)
    except RequestError:
        return False
    return True


def _offered(signature: Signature, checkpoint: Checkpoint, loaded: Data) -> Data:
    ignored = ignored_fields(signature, checkpoint)
    return {field: value for field, value in defaults_of(signature, checkpoint, loaded).items() if field not in ignored}
