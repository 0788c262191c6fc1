"""What the constructors of diffusers' pipelines take, and the class that `pipeline_class_name` names."""

import inspect
import re
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import Any

import diffusers

from impasto.errors import RequestError, suggestion

_FIELD = "pipeline_class_name"


@cache
def constructor_of(pipeline_class: type) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(pipeline_class).parameters


def required_components(pipeline_class: type) -> set[str]:
    parameters = constructor_of(pipeline_class).values()
    required = {p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD}
    return required - {*getattr(pipeline_class, "_optional_components", ())}


def annotated_classes(pipeline_class: type, component: str) -> set[str]:
    """Return the names of the classes that a constructor declares for a component, if it declares any."""
    parameter = constructor_of(pipeline_class).get(component)
    if parameter is None or parameter.annotation is parameter.empty:
        return set()
    names = set(re.findall(r"\b[A-Z]\w+", str(parameter.annotation)))
    return {
        name for name in names if not re.fullmatch("None.*|Optional|Union|List|Tuple|Any|Auto.*|PreTrained.*", name)
    }


def accepts(pipeline_class: type, component: str, class_name: str) -> bool:
    """Whether a constructor takes a component of this class."""
    declared = annotated_classes(pipeline_class, component)
    return component in constructor_of(pipeline_class) and (not declared or class_name in declared)


def named_class(name: str) -> Any:
    """Return the pipeline class of diffusers with this name."""
    bases = diffusers.DiffusionPipeline, diffusers.ModularPipeline
    known = [each for each in dir(diffusers) if each.endswith("Pipeline") and each not in (b.__name__ for b in bases)]
    if name not in known:
        hint = suggestion(name, known, "give a class such as FluxImg2ImgPipeline")
        raise RequestError(f"diffusers {diffusers.__version__} has no pipeline {name[:100]}; {hint}", _FIELD)
    if not issubclass(found := getattr(diffusers, name), bases):
        raise RequestError(f"{name} needs a library that is not installed, or makes no media; give another", _FIELD)
    return found


def components_for(
    pipeline_class: type, index: Mapping[str, Any], components: Mapping[str, Sequence[str]], attached: Collection[str]
) -> set[str]:
    """Return those of a model's components that a class takes. Refuse the class if it needs any others.

    `attached` names the components that load options add.
    """
    name, saved = pipeline_class.__name__, getattr(diffusers, str(index["_class_name"]), None)
    # An entry that is null is absent on purpose, as a text encoder that the model can do without.
    if missing := sorted(required_components(pipeline_class) - {*index, *attached}):
        raise RequestError(f"{name} needs {', '.join(missing)}, which this model lacks; give another class", _FIELD)
    taken = components.keys() & constructor_of(pipeline_class).keys()
    for denoiser in taken & {"transformer", "unet"}:
        class_name = components[denoiser][1]
        # Some annotations are wrong, so trust them only where the saved class's own is right.
        if saved and accepts(saved, denoiser, class_name) and not accepts(pipeline_class, denoiser, class_name):
            wanted = " or ".join(sorted(annotated_classes(pipeline_class, denoiser)))
            raise RequestError(f"{name} runs a {wanted}, and this model has a {class_name}; give another", _FIELD)
    return taken
