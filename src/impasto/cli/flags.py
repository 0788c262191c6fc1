"""Flags, generated from the option schemas."""

import argparse
import typing
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NoReturn

from impasto.errors import RequestError, suggestion
from impasto.options import FOR_REPLICAS, ONLY_SERVED
from impasto.utils.parsing import parse_json
from impasto.utils.schema import Schema

# Other programs' flags, whose nearest spelling here means something else.
_INSTEAD = {"--output": ["--output-file-path"], "--size": ["--width", "--height"], "--dtype": ["--dit-precision"]}


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


class Parser(argparse.ArgumentParser):
    """Leaves out what was not typed, so that a typed flag can beat the config file even when it equals the default."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **settings)

    def error(self, message: str) -> NoReturn:
        raise RequestError(f"{message}; see `{self.prog} --help`")

    def add_schema(self, title: str, schema: type[Schema], without: Sequence[str] = ()) -> None:
        group = self.add_argument_group(title)
        for name, field in schema.model_fields.items():
            if name in without:
                continue
            types = list(_leaves(field.annotation))
            settings: dict[str, Any] = {"metavar": "PATH" if name.endswith("path") else name.split("_")[-1].upper()}
            if bool in types:
                settings = {"nargs": "?", "const": True, "metavar": "BOOL"}
            elif list in types:
                settings |= {"nargs": "*" if name == "lora_path" else "+", "action": "extend"}
                if name in ("speedup", "num_inference_steps"):
                    settings["metavar"] = "N"
            elif dict in types:
                settings = {"type": _json_object, "metavar": "JSON"}
            elif int in types or float in types:
                settings = {"metavar": "N"}
            elif words := [word for word in types if isinstance(word, str)]:
                settings = {"metavar": "|".join(words)}
            group.add_argument(flag(name), help=field.description, **settings)
            if field.default is True:
                group.add_argument(
                    flag(f"no_{name}"), dest=name, action="store_false", help=f"do not {field.description}"
                )

    def parse(self, words: Sequence[str]) -> dict[str, Any]:
        typed, unknown = self.parse_known_args([_dashed(word) for word in words])
        if unknown:
            word, see = unknown[0].partition("=")[0], f"see `{self.prog} --help`"
            if not word.startswith("-"):
                raise RequestError(f"{unknown[0]!r} belongs to no flag; put quotes around text, or {see}")
            if word in map(flag, FOR_REPLICAS):
                raise RequestError(ONLY_SERVED, word)
            known = self._option_string_actions
            ours = [name for name in _INSTEAD.get(word, ()) if name in known]
            hint = f"use {' and '.join(ours)}" if ours else suggestion(word, known, see)
            raise RequestError(f"there is no flag {word}; {hint}")
        values = vars(typed)
        if "model" in values:
            if "model_path" in values:
                cause = f"{values['model']!r} belongs to no flag, and would give the model twice"
                raise RequestError(f"{cause}; put quotes around text, or drop it")
            values["model_path"] = values.pop("model")
        if len(values.get("prompt", ())) == 1:
            values["prompt"] = values["prompt"][0]
        return values

    def peek(self, words: Sequence[str], field: str) -> str | None:
        """The value of one flag, for when that decides how the others are read."""
        parser = Parser(prog=self.prog, add_help=False)
        parser.add_argument(flag(field))
        return vars(parser.parse_known_args(words)[0]).get(field)

    @property
    def fields(self) -> list[str]:
        return [action.dest for action in self._actions if action.dest not in ("help", "config", "model")]


def _leaves(annotation: Any) -> Iterator[Any]:
    """The types, or for a Literal the words, that an annotation allows."""
    origin = typing.get_origin(annotation)
    if origin is Literal:
        yield from typing.get_args(annotation)
    elif origin in (None, list, dict):
        yield origin or annotation
    else:
        for part in typing.get_args(annotation):
            yield from _leaves(part)


def _dashed(word: str) -> str:
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if name.startswith("--") and " " not in name else word


def _json_object(text: str) -> Any:
    try:
        return parse_json(text, "it")
    except RequestError as error:
        raise argparse.ArgumentTypeError(f"{error}. An example is '{{\"eta\": 0.5}}'") from error
