"""The arguments and the kind of output of a pipeline class, read from the signature of its `__call__`."""

import dataclasses
import inspect
import typing
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from impasto.media.formats import OutputKind
from impasto.models.controls.pipelines import control_component
from impasto.models.families import family_of
from impasto.request import FIELDS

REQUIRED = inspect.Parameter.empty

# The fields of a pipeline's output that hold each medium.
IMAGE_FIELDS = ("images", "image", "prediction")
VIDEO_FIELDS = ("frames", "video", "videos")
AUDIO_FIELDS = ("audios", "audio", "sound")


class Signature:
    """The parameters of a pipeline class, and the kind of output that it declares."""

    def __init__(self, pipeline_class: type) -> None:
        self.pipeline_class = pipeline_class
        self.name = pipeline_class.__name__
        self.defaults: dict[str, Any] = {}  # every parameter's default, or REQUIRED
        self.kind = family_of(self.name, {}).kind  # None if the class does not declare it
        for base in pipeline_class.__mro__:
            if (call := vars(base).get("__call__")) is None:
                continue
            parameters = list(inspect.signature(call).parameters.values())[1:]
            named = {p.name: p.default for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
            self.defaults = named | self.defaults
            self.kind = self.kind or _annotated_kind(call)
            if not any(p.kind is p.VAR_KEYWORD for p in parameters):
                break  # **kwargs may be passed on to a base class, but never counts as taking anything itself
        self._is_controlled_by_image = bool(control_component(pipeline_class)) and "strength" not in self.defaults

    def parameter(self, field: str) -> str | None:
        """Return the pipeline's name for a request field, or None if it does not take the field."""
        names = FIELDS[field].pipeline_names
        if field == "num_outputs_per_prompt" and self.defaults.keys().isdisjoint(["prompt", "ensemble_size"]):
            names = (*names, "batch_size")
        if field == "control_image_path" and self._is_controlled_by_image:
            names = (*names, "image")
        return next((name for name in names if name in self.defaults), None)


@cache
def signature_of(pipeline_class: type) -> Signature:
    return Signature(pipeline_class)


def _annotated_kind(call: Callable[..., object]) -> OutputKind | None:
    returned = inspect.signature(call).return_annotation
    if isinstance(returned, str):
        with suppress(NameError, TypeError, AttributeError):
            returned = typing.get_type_hints(call)["return"]
    classes = [c for c in typing.get_args(returned) or [returned] if dataclasses.is_dataclass(c)]
    fields = {field.name for c in classes for field in dataclasses.fields(c)}
    if fields & set(VIDEO_FIELDS):
        return "video with sound" if fields & set(AUDIO_FIELDS) else "video"
    if fields & set(AUDIO_FIELDS):
        return "sound"
    return "picture" if fields & set(IMAGE_FIELDS) else None
