"""The ControlNets that a pipeline takes, read from its constructor."""

import inspect
import typing
from collections.abc import Iterable
from typing import Any

import diffusers

from impasto.models.pipeline_classes import constructor_of

COMPONENTS = ("controlnet", "adapter")  # a pipeline's names for a ControlNet and for a T2I-Adapter


def control_component(pipeline_class: type) -> str | None:
    """Return the name under which a pipeline takes a ControlNet or a T2I-Adapter, if it does."""
    return next((name for name in COMPONENTS if name in constructor_of(pipeline_class)), None)


def net_classes(pipeline_class: type) -> list[Any]:
    """Return the classes that a pipeline takes as its ControlNet, including any that holds several."""
    if (name := control_component(pipeline_class)) is None:
        return []
    annotation = inspect.signature(pipeline_class, eval_str=True).parameters[name].annotation
    options = typing.get_args(annotation) or [annotation]
    return [each for each in options if inspect.isclass(each) and issubclass(each, diffusers.ModelMixin)]


def pipeline_taking(net_class: type, pipelines: Iterable[type]) -> type | None:
    return next((each for each in pipelines if net_class in net_classes(each)), None)


def holds_several(net_class_name: str) -> bool:
    return "Multi" in net_class_name
