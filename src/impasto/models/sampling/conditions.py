"""A pipeline's conditions: dataclasses that are built from maps of their fields, or else a list for each field."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import TypeAdapter, ValidationError

from impasto.errors import RequestError, one_line, suggestion
from impasto.models.sampling.arguments import Draft
from impasto.models.sampling.media_arguments import field_types, is_scalar, media_fields
from impasto.utils.schema import describe_invalid, listed


def condition_class(classes: Sequence[type], given: Mapping[str, object], field: str) -> type:
    """Return the class that has all the given fields and needs no others. Numbers and text are checked."""
    known = list(dict.fromkeys(name for each in classes for name in field_types(each)))
    for key in given:
        if key not in known:
            hint = suggestion(str(key), known, f"the fields are {', '.join(known)}")
            raise RequestError(f"has no field {str(key)[:100]}; {hint}", field)
    if not (fitting := [each for each in classes if given.keys() <= field_types(each).keys()]):
        raise RequestError(f"no one condition has all of {', '.join(given)}; give them as several", field)
    condition = min(fitting, key=lambda each: len(_missing(each, given)))
    if missing := _missing(condition, given):
        raise RequestError(f"a {condition.__name__} needs {' and '.join(missing)}; add it", field)
    for name, annotation in field_types(condition).items():
        if name in given and is_scalar(annotation):
            try:
                TypeAdapter(annotation).validate_python(given[name], strict=True)
            except ValidationError as error:
                raise RequestError(describe_invalid(error.errors()[0]), f"{field}.{name}") from None
    return condition


def values_for(classes: Sequence[type], kind: str | None, media: object, field: str) -> tuple[type, dict[str, Any]]:
    """Return the class and the fields of the condition that holds just one image, video or sound."""
    for wanted in (kind, "video") if kind == "image" else (kind,):  # an image is a video of one frame
        for condition in classes:
            for name, argument in media_fields(condition).items():
                if argument.kind == wanted and not _missing(condition, {name: media}):
                    return condition, {name: media}
    names = ", ".join(dict.fromkeys(name for each in classes for name in field_types(each)))
    raise RequestError(f"this file alone makes no condition; give an object with fields from {names}", field)


def build_condition(condition: type, values: Mapping[str, object], field: str) -> object:
    try:
        return condition(**values)
    except (ValueError, TypeError) as error:
        raise RequestError(f"{condition.__name__} refuses it: {one_line(error).rstrip('.')}", field) from error


def align_lists(draft: Draft, name: str, other: str) -> None:
    """Give two media arguments a place for each condition. The pipeline zips its lists, and drops what is left over."""
    given = {key: listed(draft.media[key]) for key in (name, other) if key in draft.media}
    count = max(map(len, given.values()), default=0)
    lists = {key: list(given.get(key, [None] * count)) for key in (name, other)}
    if any(len(items) != count for items in lists.values()) or any(
        first is not None and second is not None for first, second in zip(*lists.values(), strict=True)
    ):
        raise RequestError(
            f"{draft.signature.name} ignores {name} beside {other}; drop one, or give both as conditions"
        )
    if count > 1 and not isinstance(draft.extras.get("frame_index"), list):
        raise RequestError(
            f"needs frame_index, with a frame for each of the {count} inputs; add it", "diffusers_kwargs"
        )
    for key in ("frame_index", "strength"):
        if isinstance(values := draft.extras.get(key), list) and len(values) != count:
            raise RequestError(f"is a list of {len(values)}; give one for each of the {count} images or videos", key)
    if count > 1:
        draft.media |= lists


def _missing(condition: type, given: Mapping[str, object]) -> list[str]:
    required = [f for f in dataclasses.fields(condition) if f.default is f.default_factory is dataclasses.MISSING]
    return [each.name for each in required if each.init and given.get(each.name) is None]
