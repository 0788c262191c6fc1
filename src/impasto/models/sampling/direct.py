"""Describes a direct call of a pipeline as a request, so that plans and `speedup` can be checked against it."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch.utils._pytree import tree_leaves

from impasto.errors import RequestError
from impasto.models.checkpoint import Checkpoint
from impasto.models.sampling.resolve import SCHEDULES, ResolvedRequest
from impasto.models.sampling.schedulers import named_scheduler
from impasto.models.sampling.signature import signature_of
from impasto.request import PIPELINE_FIELDS, SAMPLING_FIELDS, Request

_NO_SETTINGS = ("output", "return_dict", "callback", "batch_size")  # as prefixes; they do not change the sampling


def describe_call(arguments: Mapping[str, Any], checkpoint: Checkpoint) -> ResolvedRequest:
    """Return a request with the settings of a call. Nothing is refused: the pipeline judges its own arguments."""
    signature = signature_of(checkpoint.pipeline_class)
    given = {name: value for name, value in arguments.items() if value is not None}
    extras = given | {name: given[name].tolist() for name in SCHEDULES if hasattr(given.get(name), "tolist")}
    values: dict[str, object] = {}
    for field in PIPELINE_FIELDS:
        name = signature.parameter(field) or ""
        if field not in SAMPLING_FIELDS:
            extras.pop(name, None)
        elif (value := given.get(name, signature.defaults.get(name))) is not None:
            with suppress(RequestError):  # such as a guidance scale for each step, which stays among the extras
                values |= Request.parse({field: value}).given()
                extras.pop(name, None)
    extras = {name: v for name, v in extras.items() if _is_setting(name, v) and v != _default(signature.defaults, name)}
    for name in SCHEDULES:
        if isinstance(extras.get(name), list | tuple):
            values["num_inference_steps"] = len(extras[name])
    request = Request().but(**values, diffusers_kwargs=extras or None)
    return ResolvedRequest(request, signature, given, named_scheduler(None, checkpoint), [], request, {}, {})


def _is_setting(name: str, value: object) -> bool:
    """Tell settings from inputs, such as prompts, images and generators, which a plan does not depend on."""
    kinds = int | float if "prompt" in name else int | float | str
    return not name.startswith(_NO_SETTINGS) and all(isinstance(leaf, kinds) for leaf in tree_leaves(value))


def _default(defaults: Mapping[str, object], name: str) -> object:
    return defaults[name] if name in defaults and _is_setting(name, defaults[name]) else None
