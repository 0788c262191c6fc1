"""An argument parser whose flags are generated from the option schemas."""

import argparse
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn

from impasto.errors import RequestError, suggestion
from impasto.options import FOR_REPLICAS, ONLY_SERVED
from impasto.request import FIELDS, Request
from impasto.utils.parsing import parse_json
from impasto.utils.problems import Problems
from impasto.utils.rules import BOOLEANS, Arity, Rules, find_rule
from impasto.utils.schema import Schema, allowed_types

# Hints for other programs' flags, whose nearest spelling here means something else.
_FOREIGN_FLAGS = {
    "--output": ["--output-file-path"],
    "--size": ["--width", "--height"],
    "--steps": ["--num-inference-steps"],
    "--replicas": ["--dp-size"],
    "--dtype": ["--dit-precision"],
    "-w": ["--width"],
}
_FLAG = re.compile(r"(--\w|-[A-Za-z])[\w.-]*(=|\Z)")
_MEDIA_HELP = "a file for any other argument of the pipeline, such as last_image; repeat a name for a list"


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def hint_for_key(name: str, value: object, fields: Collection[str]) -> str:
    """Say what to write in a file of options, in place of a key that is none of `fields`."""
    known = {flag(field): field for field in fields}
    if ours := [known[each] for each in _FOREIGN_FLAGS.get(flag(name), ()) if each in known]:
        return f"use {' and '.join(ours)}"
    if isinstance(value, Mapping) and any(flag(str(key)) in known for key in value):
        return "options are not grouped, so move those in it up one level"
    return suggestion(name, fields, "drop it")


class Parser(argparse.ArgumentParser):
    """A parser that returns only the flags that were typed, so that even a default value overrides a config file."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **settings)
        self._one_or_many: list[str] = []  # fields whose type is `T | list[T]`

    def error(self, message: str) -> NoReturn:
        raise RequestError(f"{message}; see `{self.prog} --help`")

    def choose_command(self, words: Sequence[str], summaries: Mapping[str, str]) -> str:
        """Return the command that `words` start with. If there is none, print the help or raise a RequestError."""
        if words and words[0] in summaries:
            return words[0]
        commands = self.add_subparsers(title="commands", metavar="COMMAND")
        for name, summary in summaries.items():
            commands.add_parser(name, help=summary)
        if not words or words[0].startswith("-"):
            self.parse_known_args(words[:1] or ["--help"])
        hint = suggestion(words[0], summaries, f"start with one of: {', '.join(summaries)}")
        raise RequestError(f"there is no command {' '.join([*self.prog.split()[1:], words[0]])}; {hint}")

    def add_schema(self, title: str, schema: type[Schema], without: Sequence[str] = ()) -> None:
        """Add a group with a flag for each field of a schema. Values stay text, for the schema to convert."""
        group = self.add_argument_group(title)
        for name, field in schema.model_fields.items():
            if name in without:
                continue
            types = allowed_types(field.annotation)
            noun = "N" if int in types or float in types else name.split("_")[-1].upper()
            settings: dict[str, Any] = {"metavar": noun}
            if bool in types:
                settings = {"nargs": "?", "const": True, "metavar": "BOOL"}
            elif list in types:
                allow_empty = schema is Request and FIELDS[name].allow_empty
                settings |= {"nargs": "*" if allow_empty else "+", "action": "extend"}
                if types[0] is not list:
                    self._one_or_many.append(name)
            elif dict in types:
                settings = {"type": _json_object, "metavar": "JSON"}
            elif words := [word for word in types if isinstance(word, str)]:
                settings = {"metavar": "|".join(words)}
            group.add_argument(flag(name), help=field.description, **settings)
            if field.default is True:
                negated = flag(f"no_{name}")
                group.add_argument(negated, dest=name, action="store_false", help=f"do not {field.description}")
        if schema is Request and "image_path" not in without:
            group.add_argument(
                "--media", nargs="+", action="extend", type=_named_file, metavar="NAME=FILE", help=_MEDIA_HELP
            )

    def parse(self, words: Sequence[str]) -> dict[str, Any]:
        """Return the typed flags by field name. An unknown flag is refused with a suggestion."""
        typed, unknown = self.parse_known_args([_dashed(word) for word in words])
        if unknown:
            raise self._unknown(unknown[0])
        return self._finished(vars(typed))

    def parse_with_rules(self, words: Sequence[str], rules: Rules, problems: Problems) -> dict[str, Any]:
        """Like `parse`, but add each fault to `problems` and go on. A flag that has a rule keeps its words as text."""
        typed, foreign, loose = argparse.Namespace(), dict[str, object](), list[str]()
        for group in _by_flag([_dashed(word) for word in words]):
            word, equals, text = group[0].partition("=")
            name, is_flag = word.lstrip("-").replace("-", "_"), _FLAG.match(group[0])
            # Without a rule, argparse parses the group, unless it starts with an unknown flag.
            rule = find_rule(rules, name) if is_flag and len(word) > 2 else None  # no peer has a flag such as -w
            with problems.collecting():
                if rule is not None:
                    foreign[name], rest = _take(word, [text] * bool(equals) + group[1:], rule.arity)
                elif is_flag and word not in self._option_string_actions:
                    raise self._unknown(word)
                else:
                    rest = self.parse_known_args(group, typed)[1]
                    rest = [*filter(None, [vars(typed).pop("model", None)]), *rest]
                loose += rest[:2]
        values = vars(typed)
        if loose and not loose[0].startswith("-") and not {"model_path", "model"} & {*values, *foreign}:
            values["model_path"] = loose.pop(0)
        if loose:
            problems.add(self._unknown(loose[0]))
        return self._finished(values) | foreign

    def _unknown(self, given: str) -> RequestError:
        word, see = given.partition("=")[0], f"see `{self.prog} --help`"
        if not word.startswith("-"):
            return RequestError(f"{given!r} belongs to no flag; put quotes around text, or {see}")
        if word in map(flag, FOR_REPLICAS):
            return RequestError(ONLY_SERVED, word)
        known = self._option_string_actions
        ours = [name for name in _FOREIGN_FLAGS.get(word, ()) if name in known]
        hint = f"use {' and '.join(ours)}" if ours else suggestion(word, known, see)
        return RequestError(f"there is no flag {word}; {hint}")

    def _finished(self, values: dict[str, Any]) -> dict[str, Any]:
        if "model" in values:
            if "model_path" in values:
                cause = f"{values['model']!r} belongs to no flag, and would give the model twice"
                raise RequestError(f"{cause}; put quotes around text, or drop it")
            values["model_path"] = values.pop("model")
        return values | {name: values[name][0] for name in self._one_or_many if len(values.get(name, ())) == 1}

    def peek(self, words: Sequence[str], field: str) -> str | None:
        """Return the value of one flag before the rest are parsed, for a flag that decides how they are read."""
        parser = Parser(prog=self.prog, add_help=False)
        parser.add_argument(flag(field))
        return vars(parser.parse_known_args(words)[0]).get(field)

    @property
    def fields(self) -> list[str]:
        return [action.dest for action in self._actions if action.dest not in ("help", "config", "model", "media")]


def _dashed(word: str) -> str:
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if name.startswith("--") and " " not in name else word


def _by_flag(words: Sequence[str]) -> list[list[str]]:
    """Group the words, so that each flag starts a group. All that follows `--` is one group."""
    groups: list[list[str]] = []
    for word in words:
        if not groups or ((_FLAG.match(word) or word == "--") and groups[-1][0] != "--"):
            groups.append([])
        groups[-1].append(word)
    return groups


def _take(name: str, words: list[str], arity: Arity) -> tuple[object, list[str]]:
    """Split the words after a flag into its value and the rest."""
    if arity == "many":
        return words[0] if len(words) == 1 else words or True, []
    if arity == "switch" and not (words and words[0].lower() in BOOLEANS):
        return True, words
    if not words:
        raise RequestError("expected one argument", name)
    return words[0], words[1:]


def _named_file(text: str) -> tuple[str, str]:
    name, _, file = text.partition("=")
    if not (file and (name := name.replace("-", "_")).isidentifier()):
        raise argparse.ArgumentTypeError(f"{text!r} should be NAME=FILE. An example is last_image=end.png")
    return name, file


def _json_object(text: str) -> object:
    try:
        return parse_json(text, "it")
    except RequestError as error:
        raise argparse.ArgumentTypeError(f"{error}. An example is '{{\"eta\": 0.5}}'") from error
