"""Which arguments of a pipeline take media, and in what form, going by their names and annotations."""

import dataclasses
import inspect
import os
import pkgutil
import re
import types
import typing
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image

from impasto.models.media_forms import Form, form_of
from impasto.models.sampling.signature import REQUIRED, Signature
from impasto.request import TENSOR_NAMES, MediaKind, argument_media

Kind = MediaKind | Literal["mask video", "tensor", "condition"]

_SCALARS = {str, int, float, bool}
_ARRAYS = {torch.Tensor, torch.FloatTensor, torch.LongTensor, torch.IntTensor, np.ndarray}
# Most pipelines give their inputs a default of None, so the class's name tells which of them it cannot do without.
_NEEDED_BY = {
    "image": "Img2Img|ImageTo|Image2Video|Inpaint|Fill|Upscale|Pix2Pix|ControlNet|Adapter",
    "mask_image": "Inpaint|Fill",
    "control_image": "Control",
    "control_video": "FunControl",
    "conditioning_frames": "Control",
    "video": "VideoToVideo|LatentUpsample",
    "audio": "AudioToAudio|Inpaint",
}


@dataclass(frozen=True)
class MediaArgument:
    """An argument of a pipeline, or a field of a condition object, that takes media."""

    kind: Kind
    form: Form = dataclasses.field(default_factory=Form)
    types: frozenset[object] = frozenset()  # what its annotation allows outside any list
    conditions: tuple[type, ...] = ()  # the dataclasses that it takes
    is_required: bool = False  # unless latents or image embeddings are given in its place

    def paths(self, value: object) -> Iterator[str]:
        """Yield all the text in a value for this argument that would be opened as a path."""
        if isinstance(value, str | os.PathLike):
            yield os.fspath(value)
        elif isinstance(value, list | tuple):
            for item in value:
                yield from self.paths(item)
        elif isinstance(value, Mapping):
            fields = {name: field for each in self.conditions for name, field in media_fields(each).items()}
            for key, item in value.items():
                if key in fields or not self.conditions:
                    yield from fields.get(key, self).paths(item)


def media_arguments(signature: Signature) -> dict[str, MediaArgument]:
    """Return the arguments of a pipeline that take media or tensors, by name."""
    pipeline_class, found = signature.pipeline_class, {}
    for name, default in signature.defaults.items():
        if name == "prompt" or name.endswith("_rate") or isinstance(default, str | int | float):
            continue
        if argument := _argument(pipeline_class, name, _is_known(pipeline_class)):
            is_needed = name in _NEEDED_BY and bool(re.search(_NEEDED_BY[name], signature.name))
            found[name] = replace(argument, is_required=default is REQUIRED or (is_needed and _is_stock(signature)))
    return found


@cache
def media_fields(condition: type) -> dict[str, MediaArgument]:
    """Return the fields of a condition's dataclass that take media, by name."""
    found = {name: _classify(name, annotation, Form()) for name, annotation in field_types(condition).items()}
    return {
        name: replace(field, form=Form("CS")) if field.kind == "audio" else field
        for name, field in found.items()
        if field
    }


def field_types(condition: type) -> dict[str, Any]:
    """Return the annotations of the fields that a dataclass is made from."""
    hints = _hints(condition)
    return {field.name: hints.get(field.name, field.type) for field in dataclasses.fields(condition) if field.init}


def is_scalar(annotation: object) -> bool:
    """Return whether an annotation allows only text, numbers and lists of them."""
    leaves = set(_leaves(annotation))
    return bool(leaves) and leaves <= _SCALARS


def takes_only_scalars(signature: Signature, name: str) -> bool:
    return is_scalar(_annotations(signature.pipeline_class).get(name))


def declares_text(signature: Signature, name: str) -> bool:
    return str in _leaves(_annotations(signature.pipeline_class).get(name))


def _is_stock(signature: Signature) -> bool:
    return signature.pipeline_class.__module__.startswith("diffusers.")


def _is_known(pipeline_class: type) -> bool:
    """Return whether diffusers names the arguments. In other code, `references` or `loss_mask` may be text."""
    owners = getattr(pipeline_class, "block_types", None) or [pipeline_class]
    return all(owner.__module__.startswith("diffusers.") for owner in owners)


@cache
def _argument(pipeline_class: type, name: str, is_known: bool) -> MediaArgument | None:
    annotations, form = _annotations(pipeline_class), form_of(pipeline_class, name)
    annotation = annotations.get(name)
    is_typed = any(leaf is Image.Image or leaf in _ARRAYS for leaf in _leaves(annotation))
    argument = _classify(name, annotation, form)
    if argument and argument.kind == "mask" and name != "mask_image":
        if annotations.keys() & {"video", "control_video"} and name == "mask":
            argument = replace(argument, kind="mask video")
        elif is_typed and Image.Image not in _leaves(annotation):
            argument = replace(argument, kind="tensor")
    is_plain = re.search(f"(images?|videos?|audio)$|{TENSOR_NAMES.pattern}", name)
    return argument if argument and (is_known or is_typed or is_plain or argument.conditions) else None


def _classify(name: str, annotation: object, form: Form) -> MediaArgument | None:
    leaves, outer = list(_leaves(annotation)), frozenset(_leaves(annotation, in_lists=False))
    is_list = form.is_list or outer == {list}
    conditions = _conditions(leaves) or (_conditions([pkgutil.resolve_name(form.condition)]) if form.condition else ())
    if conditions:
        return MediaArgument("condition", replace(form, is_list=is_list), outer, conditions)
    if is_scalar(annotation) and name != "image":
        return None
    if form.is_opaque or TENSOR_NAMES.search(name):
        return MediaArgument("tensor", form, outer)
    kind: Kind | None = argument_media(name) or ("image" if Image.Image in leaves or form.layout else None)
    if kind is None:
        is_tensor = _ARRAYS.intersection(leaves) and not _SCALARS.intersection(leaves)
        return MediaArgument("tensor", form, outer) if is_tensor else None
    if kind == "video":  # its list is that of its frames
        is_tensor = bool(leaves) and _ARRAYS.issuperset(leaves) and list not in outer
        form = replace(form, layout=form.layout or ("BTCHW" if is_tensor else None))
        return MediaArgument("mask video" if "mask" in name else kind, form, outer)
    # An image that is annotated as a tensor nearly always goes through an image processor, which takes PIL images too.
    layout = form.layout or ("BCS" if kind == "audio" else None)
    return MediaArgument(kind, replace(form, layout=layout, is_list=is_list and kind != "mask"), outer)


def _conditions(leaves: list[object]) -> tuple[type, ...]:
    """Return the dataclasses that hold media among some types and their subclasses."""
    bases = [leaf for leaf in leaves if isinstance(leaf, type) and leaf.__module__ not in ("builtins", "typing")]
    classes = dict.fromkeys(each for base in bases for each in (base, *type.__subclasses__(base)))
    records = (each for each in classes if dataclasses.is_dataclass(each) and not issubclass(each, dict))  # no outputs
    return tuple(filter(_holds_media, records))


def _holds_media(condition: type) -> bool:
    return any(leaf is Image.Image or leaf in _ARRAYS for t in field_types(condition).values() for leaf in _leaves(t))


def _leaves(annotation: object, in_lists: bool = True) -> Iterator[object]:
    """Yield the types that an annotation allows, but for None. Without `in_lists`, any list counts as `list`."""
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Literal:
        yield from map(type, parts)
    elif origin in (typing.Union, types.UnionType) or (origin in (list, tuple) and in_lists):
        for part in parts:
            yield from _leaves(part, in_lists)
    elif annotation not in (None, type(None), Ellipsis, REQUIRED) and isinstance(origin or annotation, type):
        yield origin or annotation


@cache
def _annotations(pipeline_class: type) -> dict[str, object]:
    found: dict[str, object] = {}
    for base in reversed(pipeline_class.__mro__):
        if call := vars(base).get("__call__"):
            parameters = inspect.signature(call).parameters.values()
            found |= {p.name: p.annotation for p in parameters if p.annotation is not p.empty or p.name not in found}
            found |= _hints(call)
    return found


def _hints(owner: object) -> dict[str, Any]:
    with suppress(NameError, TypeError, AttributeError):  # a name that is imported only for type checkers
        return typing.get_type_hints(owner)
    return {}
