"""Fits a request's control images, image prompts and scales to the model's ControlNets and IP-Adapters."""

from typing import Any

from PIL import Image

from impasto.errors import RequestError
from impasto.models.controls.ip_scales import one_for_each
from impasto.models.controls.pipelines import control_component, holds_several
from impasto.models.sampling.arguments import Draft
from impasto.models.sampling.siblings import controlled_pipelines
from impasto.utils.schema import listed

_CONTROL, _CONTROL_SCALE = "control_image_path", "controlnet_conditioning_scale"
_IP_IMAGE, _IP_SCALE = "ip_adapter_image_path", "ip_adapter_scale"


def refuse_unattached(draft: Draft) -> None:
    """Refuse an image or a scale whose ControlNet or IP-Adapter is not loaded, or is not used by the request."""
    checkpoint, values = draft.checkpoint, draft.values
    for field in (_CONTROL, _CONTROL_SCALE):
        if field not in values or draft.takes(field):
            continue
        if field == _CONTROL_SCALE and checkpoint.options.controlnet_path:
            raise RequestError(f"has no effect without a control image; add {_CONTROL} or drop it", field)
        if not checkpoint.options.controlnet_path and controlled_pipelines(checkpoint):
            raise RequestError("needs a ControlNet; load with controlnet_path, or drop it", field)
    # A component that was given in Python may have an adapter that no config shows.
    has_adapter = checkpoint.options.ip_adapter_path or "image_encoder" in checkpoint.components
    if _IP_IMAGE in values.keys() - draft.moved and not has_adapter:
        raise RequestError("needs an IP-Adapter; load with ip_adapter_path, or drop it", _IP_IMAGE)


def fit_controls(draft: Draft) -> None:
    """Give each ControlNet and IP-Adapter its image and its scale. The media must have been read."""
    if _IP_SCALE in draft.asked and any(listed(draft.values[_IP_SCALE])) and not _has_image_prompt(draft):
        raise RequestError(f"has no effect without an image; add {_IP_IMAGE} or drop it", _IP_SCALE)
    if name := control_component(draft.signature.pipeline_class):
        _fit_controlnets(draft, name)
    if draft.checkpoint.options.ip_adapter_path:
        _fit_ip_adapters(draft)
    if draft.checkpoint.options.textual_inversion_path:
        _check_inversions(draft)


def _fit_controlnets(draft: Draft, component: str) -> None:
    checkpoint, values, signature = draft.checkpoint, draft.values, draft.signature
    nets, class_name = checkpoint.attachments.controlnets, checkpoint.component_classes.get(component, "")
    several, argument = holds_several(class_name), signature.parameter(_CONTROL) or ""
    count = len(nets) or len(listed(draft.media.get(argument, [])))
    if nets and argument in draft.media:
        images = draft.media[argument]
        if len(listed(images)) != count and (several or "Union" not in class_name):  # that takes one for each mode
            cause = f"has {len(listed(images))} images, and controlnet_path has {count}"
            raise RequestError(f"{cause}; give one for each", _CONTROL)
        if component == "adapter":
            converted = [_for_adapter(image, net.config) for image, net in zip(listed(images), nets, strict=True)]
            draft.media[argument] = converted if several else converted[0]
    scale = values.get(_CONTROL_SCALE, signature.defaults.get(signature.parameter(_CONTROL_SCALE) or ""))
    if several and count and scale is not None:  # only some pipelines repeat a lone scale
        values[_CONTROL_SCALE] = one_for_each(listed(scale), count, "ControlNet", _CONTROL_SCALE)
    elif not several and isinstance(scale, list) and "Union" not in class_name:
        (values[_CONTROL_SCALE],) = one_for_each(scale, 1, "ControlNet", _CONTROL_SCALE)


def _for_adapter(image: object, config: dict[str, Any]) -> object:
    return image.convert("L") if isinstance(image, Image.Image) and config.get("in_channels") == 1 else image


def _fit_ip_adapters(draft: Draft) -> None:
    values, count = draft.values, len(draft.checkpoint.attachments.ip_adapters)
    if (argument := draft.signature.parameter(_IP_IMAGE)) is None:
        cause = f"{draft.signature.name}, which runs this request, cannot use an IP-Adapter"
        raise RequestError(f"{cause}; load the model without it", "ip_adapter_path")
    if not _has_image_prompt(draft):
        # The adapters' layers fail with no image, and at a scale of 0 they add nothing.
        values[_IP_SCALE], draft.media[argument] = 0.0, [Image.new("RGB", (64, 64))] * count
    elif _IP_IMAGE in values and len(values[_IP_IMAGE]) != count:
        cause = f"has {len(values[_IP_IMAGE])} images, and ip_adapter_path has {count}"
        raise RequestError(f"{cause}; give one for each", _IP_IMAGE)
    one_for_each(listed(values.get(_IP_SCALE, 1)), count, "IP-Adapter", _IP_SCALE)


def _check_inversions(draft: Draft) -> None:
    """Warn where a pipeline would use only the first of a token's vectors."""
    if hasattr(draft.signature.pipeline_class, "maybe_convert_prompt"):
        return
    text = str([draft.values.get("prompt"), draft.values.get("negative_prompt")])
    for token, _, vectors in (each for file in draft.checkpoint.attachments.inversions for each in file.embeddings):
        if vectors.ndim == 2 and len(vectors) > 1 and token in text and f"{token}_1" not in text:
            cause = f"{draft.signature.name} reads only the first of the {len(vectors)} vectors of {token}"
            draft.warnings.append(f"prompt: {cause}; write {token}_1 and so on after it")


def _has_image_prompt(draft: Draft) -> bool:
    return any(
        "ip_adapter_image" in name and value is not None for name, value in (draft.values | draft.extras).items()
    )
