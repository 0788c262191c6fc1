"""Chooses the pipeline class that runs a request: the checkpoint's own, or a sibling that takes the request's inputs.

Siblings are diffusers' classes whose names differ only in their task words, such as FluxPipeline and
FluxControlNetInpaintPipeline. They share one set of loaded components.
"""

import importlib
import re
from collections.abc import Collection, Iterable, Iterator
from functools import cache

import diffusers

from impasto.errors import RequestError
from impasto.models.checkpoint import Checkpoint
from impasto.models.components import parts_for
from impasto.models.controls.pipelines import control_component
from impasto.models.pipeline_classes import accepts, annotated_classes, constructor_of, required_components
from impasto.models.sampling.signature import Signature, signature_of
from impasto.request import CONDITION_NAMES, FIELDS, MEDIA_FIELDS

# In order of preference, where several siblings take the same inputs.
_TASKS = {
    "Img2Img": "Img2Img",
    "ImageToVideo": "ImageToVideo|Image2Video",
    "VideoToVideo": "VideoToVideo",
    "AudioToAudio": "AudioToAudio",
    "Inpaint": "Inpaint(ing)?",
    "Condition": "Condition",
    "InContext": "InContext",
    "ControlNet": "ControlNet",
    "Union": "Union",
    "Sparse": "Sparse",
    "Adapter": "Adapter",
}
_CONTROL_TASKS = {"ControlNet", "Union", "Sparse", "Adapter"}
_CONTROL_INPUTS = {"control_image_path", "control_image", "conditioning_frames"}
_INPUT = re.compile(r"(^|_)(images?|video|audio|mask|conditions)$|^conditioning_frames$")
_NOT_AN_INPUT = re.compile(r"^ip_adapter|attention_mask$|^(sample|freeze)_audio$")


def pipeline_for(checkpoint: Checkpoint, given: Collection[str]) -> Signature:
    """Return the pipeline for a request that gives these request fields and `diffusers_kwargs`.

    If none takes all their inputs, the result is the checkpoint's own, so check it with `Signature.parameter`.
    """
    own, inputs = signature_of(checkpoint.pipeline_class), _inputs_among(given)
    extras = {name for name in given if name not in FIELDS}
    if not inputs:
        if any(name.endswith(("latents", "strength")) for name in given):
            return own
        if _tasks(own.name) not in ({"Img2Img"}, {"ImageToVideo"}):
            return own
        plain = (each for each in _siblings(checkpoint) if not _tasks(each.name) and not each.parameter("image_path"))
        return next(plain, own)
    if _takes(own, inputs) and extras <= own.defaults.keys():
        return own
    fitting = [own] if _takes(own, inputs) else []
    fitting += [each for each in _siblings(checkpoint) if _takes(each, inputs) and _is_fed(each, own, given)]
    return min(fitting, key=lambda each: not extras <= each.defaults.keys(), default=own)


def refuse_inputs(checkpoint: Checkpoint, signature: Signature, given: Collection[str]) -> None:
    """Refuse inputs that the chosen pipeline does not take, where there is more to say than that."""
    inputs = _inputs_among(given)
    if _takes(signature, inputs):
        return
    alone = {
        name: ["image_path", name] if name == "mask_path" and "image_path" in inputs else [name] for name in inputs
    }
    refused = [name for name, names in alone.items() if not _takes(pipeline_for(checkpoint, names), names)]
    if not refused:
        raise RequestError(
            f"no pipeline for this model takes it with {' and '.join(inputs[:-1])}; drop one", inputs[-1]
        )
    if checkpoint.options.pipeline_class_name and (names := _simplest(_compatible(checkpoint), inputs)):
        remedy = f"load with --pipeline-class-name {names[0]}, or without that option"
    elif names := _simplest(_relatives(checkpoint), inputs):
        remedy = f"if these weights were made for {' or '.join(names)}, give that as --pipeline-class-name"
    else:
        return
    field = "mask_path" if "mask_path" in refused else refused[-1]
    if field in FIELDS:
        raise RequestError(f"{signature.name} does not take it; drop it, or {remedy}", field)
    raise RequestError(f"{signature.name} has no argument {field}; drop it, or {remedy}", "diffusers_kwargs")


def controlled_pipelines(checkpoint: Checkpoint) -> list[type]:
    """Return the classes that could run a checkpoint with some ControlNet attached, the simplest first."""
    own = checkpoint.pipeline_class
    if control_component(own):
        return [own]
    if checkpoint.options.pipeline_class_name or not own.__module__.startswith("diffusers.pipelines."):
        return []
    siblings = _classes_with_stem(_stem(own.__name__))
    return [each for each in siblings if control_component(each) and _weights_fit(checkpoint, each)]


def _simplest(signatures: Iterable[Signature], inputs: Collection[str]) -> list[str]:
    """Return the names of the pipelines that take the inputs with the fewest tasks."""
    counts = {each.name: len(_tasks(each.name)) for each in signatures if _takes(each, inputs)}
    return [name for name, count in counts.items() if count == min(counts.values())]


def _inputs_among(given: Iterable[str]) -> list[str]:
    return [name for name in given if (name in MEDIA_FIELDS or _INPUT.search(name)) and not _NOT_AN_INPUT.search(name)]


def _takes(signature: Signature, inputs: Collection[str]) -> bool:
    """Whether each input has a parameter of its own, or a place in a list of conditions."""
    parameters = [signature.parameter(name) if name in FIELDS else name for name in inputs]
    single = [name for name in parameters if name not in CONDITION_NAMES]
    return signature.defaults.keys() >= set(parameters) and len(set(single)) == len(single)


def _is_fed(sibling: Signature, own: Signature, given: Collection[str]) -> bool:
    """Whether a request has the inputs for the tasks that a sibling adds, and the sibling drops none that it needs."""
    tasks, own_tasks = _tasks(sibling.name), _tasks(own.name)
    if "Inpaint" in tasks - own_tasks and sibling.parameter("mask_path") and not any("mask" in n for n in given):
        return False
    if own_tasks & _CONTROL_TASKS:
        return bool(tasks & _CONTROL_TASKS)
    return not tasks & _CONTROL_TASKS or not _CONTROL_INPUTS.isdisjoint(given)


def _siblings(checkpoint: Checkpoint) -> Iterable[Signature]:
    return () if checkpoint.options.pipeline_class_name else _compatible(checkpoint)


def _compatible(checkpoint: Checkpoint) -> Iterator[Signature]:
    """Yield the siblings that the checkpoint's components can run, the simplest first."""
    own = checkpoint.pipeline_class
    if own.__module__.startswith("diffusers.pipelines."):
        for sibling in _classes_with_stem(_stem(own.__name__)):
            if sibling is not own and _can_fill(checkpoint, sibling) and _weights_fit(checkpoint, sibling):
                yield signature_of(sibling)


def _relatives(checkpoint: Checkpoint) -> Iterator[Signature]:
    """Yield the family's other pipelines that could be built from the checkpoint, whose weights may not suit them."""
    own = checkpoint.pipeline_class
    if not own.__module__.startswith("diffusers.pipelines."):
        return
    denoisers = {name: checkpoint.components[name][1] for name in parts_for(checkpoint, "denoiser")}
    names = dir(importlib.import_module(own.__module__.rpartition(".")[0]))
    for other in _pipeline_classes(n for n in names if n[:3] == own.__name__[:3] and _stem(n) != _stem(own.__name__)):
        uses_all = parts_for(checkpoint, "text encoder").keys() <= constructor_of(other).keys()
        uses_all &= all(accepts(other, *denoiser) for denoiser in denoisers.items())
        if uses_all and signature_of(other).kind == signature_of(own).kind and _can_fill(checkpoint, other):
            yield signature_of(other)


def _can_fill(checkpoint: Checkpoint, other: type) -> bool:
    """Whether the checkpoint has the components that another class requires beyond those of its own."""
    classes, control = checkpoint.component_classes, control_component(other)
    if required_components(other) - {*constructor_of(checkpoint.pipeline_class), *classes}:
        return False
    return control not in classes or accepts(other, control, classes[control])


def _weights_fit(checkpoint: Checkpoint, sibling: type) -> bool:
    own, denoisers = checkpoint.pipeline_class, parts_for(checkpoint, "denoiser")
    tasks, own_tasks = _tasks(sibling.__name__), _tasks(own.__name__)
    if signature_of(sibling).kind != signature_of(own).kind:
        return False
    if checkpoint.family.own_weights in tasks ^ own_tasks:
        return False
    # It must use every denoiser, and every setting that is on, such as a refiner's or a boundary between two denoisers.
    dropped = constructor_of(own).keys() - constructor_of(sibling).keys()
    if any(name in denoisers or (checkpoint.index.get(name) is True and "safety" not in name) for name in dropped):
        return False
    for name in (*denoisers, *parts_for(checkpoint, "text encoder")):
        ours, theirs = annotated_classes(own, name), annotated_classes(sibling, name)
        if ours and theirs and ours.isdisjoint(theirs):
            return False
    # A denoiser with more channels in than out was trained to be given its task's input.
    configs = [checkpoint.config_of(name) for name in denoisers] if own_tasks - tasks - _CONTROL_TASKS else []
    return not any((config.get("in_channels") or 0) > (config.get("out_channels") or 10**6) for config in configs)


@cache
def _classes_with_stem(stem: str) -> list[type]:
    def rank(name: str) -> tuple[int, list[int]]:
        return len(_tasks(name)), sorted(map(list(_TASKS).index, _tasks(name)))

    return _pipeline_classes(sorted((name for name in dir(diffusers) if _stem(name) == stem), key=rank))


def _pipeline_classes(names: Iterable[str]) -> list[type]:
    found = (getattr(diffusers, name, None) for name in names if name.endswith("Pipeline"))
    return [each for each in found if isinstance(each, type) and issubclass(each, diffusers.DiffusionPipeline)]


@cache
def _tasks(name: str) -> frozenset[str]:
    return frozenset(task for task, words in _TASKS.items() if re.search(words, name))


def _stem(name: str) -> str:
    return re.sub("|".join([*_TASKS.values(), "Video"]), "", name)
