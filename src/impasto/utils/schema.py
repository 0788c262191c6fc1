"""`Schema`, the strict pydantic base class of every set of options, and the field types that go with it."""

import os
import reprlib
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from impasto.errors import RequestError, suggestion
from impasto.utils.parsing import check_size


def _no_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"must be a number, not {value}")
    return value


def _not_empty(value: object) -> object:
    if value == "":
        raise ValueError("is empty; give a path")
    return value


def listed(value: object) -> Any:
    """Wrap a single value in a list, for a field that takes one value or several. None stays None."""
    return value if value is None or isinstance(value, list | tuple) else [value]


def path_as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def allowed_types(annotation: object) -> list[object]:
    """Flatten an annotation into the types that it allows, with `list` before its item type. Literals give values."""
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Literal:
        return list(parts)
    if origin in (None, dict):
        return [origin or annotation]
    parts = parts[:1] if origin is Annotated else parts
    return [list] * (origin is list) + [leaf for part in parts for leaf in allowed_types(part)]


one_or_many = BeforeValidator(listed)
Texts = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
Int = Annotated[int, BeforeValidator(_no_bool)]
Float = Annotated[float, BeforeValidator(_no_bool)]
UserPath = Annotated[Path, BeforeValidator(_not_empty), AfterValidator(lambda path: Path(os.path.expanduser(path)))]


def describe_invalid(error: Mapping[str, Any]) -> str:
    """Describe one of pydantic's validation errors, with the value that caused it."""
    unquoted = error["type"] == "string_type" and isinstance(error["input"], int | float)  # YAML reads no as False
    hint = "; put it in quotes" if unquoted else ""
    return f"{error['msg'].removeprefix('Input ')}, not {reprlib.repr(error['input'])}{hint}"


def _nested_location(values: Any, error: ErrorDetails) -> str:
    """Return a path such as `[2].steps` for an error in a nested map. pydantic's own path also names union members."""
    missing = error["type"] == "missing"
    parts = []
    for part in error["loc"][:-1] if missing else error["loc"]:  # a missing key may be there, as None
        if part in (values if isinstance(values, Mapping) else range(len(values)) if isinstance(values, list) else ()):
            parts.append(part)
            values = values[part]
    if missing:
        parts.append(error["loc"][-1])
    if all(isinstance(part, int) for part in parts[1:]):
        return ""
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts[1:]).removeprefix(".")


class Schema(BaseModel):
    """A frozen set of options that refuses unknown keys. Only None means "not given"."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, protected_namespaces=())

    @classmethod
    def parse(cls, values: Mapping[str, object]) -> Self:
        """Validate `values`, raising a RequestError that names the first bad field."""
        for key, value in values.items():
            if key not in cls.model_fields:
                hint = suggestion(str(key), cls.model_fields, f"the options are {', '.join(cls.model_fields)}")
                raise RequestError(f"no such option; {hint}", str(key))
            check_size(value, key)
        try:
            parsed = cls.model_validate({key: value for key, value in values.items() if value is not None})
        except ValidationError as error:
            first = error.errors()[0]
            if isinstance(cause := first.get("ctx", {}).get("error"), RequestError):
                raise cause from None
            if cause is not None:
                message = str(cause)
            elif first["type"] in ("too_short", "too_long"):  # the message has the length already
                message = first["msg"].replace(" after validation", "")
            elif first["type"] == "missing":
                message = "is required; give it a value"
            elif first["type"] == "extra_forbidden":
                message = "no such option; drop it"
            else:
                message = describe_invalid(first)
            if place := _nested_location(values, first):
                message = f"{place}: {message}"
            raise RequestError(message, str(first["loc"][0]) if first["loc"] else None) from None
        for key, value in parsed:
            if isinstance(value, int):  # it may have come as text, from a form or a flag
                check_size(value, key)
        return parsed

    @classmethod
    def pick(cls, values: Mapping[str, object]) -> dict[str, Any]:
        """Return the items of `values` that are fields of this schema."""
        return {key: value for key, value in values.items() if key in cls.model_fields}

    def given(self) -> dict[str, Any]:
        """Return the fields that are not None."""
        return {key: value for key, value in self if value is not None}
