"""Rules that translate another program's options: each is applied, accepted as having no effect, or refused."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, Literal

from impasto.errors import RequestError

Options = Mapping[str, object]
Arity = Literal["switch", "one", "many"]  # the values that follow a flag; a switch may have a boolean

BOOLEANS = dict.fromkeys(("1", "true", "t", "yes", "y", "on"), True) | dict.fromkeys(
    ("0", "false", "f", "no", "n", "off"), False
)


@dataclass(frozen=True)
class Rule:
    """What one option of another program means here.

    `convert` takes its value and the options beside it. It returns Impasto's options, or else a note that tells the
    user why it has no effect, or it raises a RequestError.
    """

    convert: Callable[[Any, Options], Options | str]
    arity: Arity = "one"


Rules = Mapping[str, Rule | None]  # by name, or by a pattern with *. None keeps an option as it is


def as_bool(value: object) -> bool:
    if (result := BOOLEANS.get(str(value).strip().lower())) is None:
        raise RequestError(f"should be true or false, not {str(value)[:50]!r}")
    return result


def equals(value: object, expected: object) -> bool:
    """Compare a value that may have come as text, from a flag or a variable."""
    text = str(value).strip().lower()
    if isinstance(expected, bool):
        return BOOLEANS.get(text) is expected
    if isinstance(expected, int | float):
        try:
            return float(text) == expected
        except ValueError:
            return False
    return text == str(expected).lower()


def renamed(name: str, arity: Arity = "one") -> Rule:
    return Rule(lambda value, _: {name: value}, arity)


def sets(**options: object) -> Rule:
    """Return the rule of a value that stands for these options."""
    return Rule(lambda *_: options)


def switch(**options: object) -> Rule:
    """Return the rule of a switch that stands for these options when it is on."""
    return Rule(lambda value, _: options if as_bool(value) else {}, "switch")


def by_value(rules: Mapping[Any, Rule], otherwise: Rule) -> Rule:
    def convert(value: object, given: Options) -> Options | str:
        return next((rule for key, rule in rules.items() if equals(value, key)), otherwise).convert(value, given)

    return Rule(convert, otherwise.arity)


def idle_if(is_idle: Callable[[Any, Options], object], otherwise: Rule) -> Rule:
    """Return a rule that accepts the option silently where it would change nothing in its own program."""
    return Rule(lambda value, given: {} if is_idle(value, given) else otherwise.convert(value, given), otherwise.arity)


def ignored(note: str = "", *idle: object, arity: Arity | None = None) -> Rule:
    """Return the rule of an option that changes no output here. A `note` is shown, unless the value is in `idle`."""
    return _unless(idle, Rule(lambda *_: note or {}, arity or _arity(idle, "one")))


def unsupported(remedy: str, *idle: object) -> Rule:
    """Return the rule of a feature that Impasto lacks. The values in `idle` turn it off, and are accepted."""

    def refuse(*_: object) -> Options:
        raise RequestError(f"is not supported; {remedy}")

    return _unless(idle, Rule(refuse, _arity(idle, "many")))


def _unless(idle: tuple[object, ...], rule: Rule) -> Rule:
    return idle_if(lambda value, _: any(equals(value, each) for each in (*idle, [], {}, "")), rule)


def _arity(idle: tuple[object, ...], default: Arity) -> Arity:
    return default if not idle else "switch" if isinstance(idle[0], bool) else "one"


def each(names: str, rule: Rule) -> dict[str, Rule]:
    """Return rows that give one rule to several names, which are separated by spaces."""
    return dict.fromkeys(names.split(), rule)


def find_rule(rules: Rules, name: str) -> Rule | None:
    if name in rules:
        return rules[name]
    return next((rule for key, rule in rules.items() if "*" in key and fnmatchcase(name, key)), None)


@dataclass
class Translation:
    """Another program's options in Impasto's terms."""

    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)  # the name that each value was given under, if another
    notes: dict[str, str] = field(default_factory=dict)  # by the name of an option that has no effect
    errors: list[RequestError] = field(default_factory=list)


def translate(given: Mapping[Any, object], rules: Rules) -> Translation:
    """Apply the rules. An option without one is kept, for the caller to check."""
    found = {name: find_rule(rules, str(name)) for name in given}
    result = Translation({name: value for name, value in given.items() if found[name] is None})
    for name, rule in found.items():
        if rule is None or given[name] is None:
            continue
        try:
            options = rule.convert(given[name], given)
        except RequestError as error:
            result.errors.append(RequestError(error.reason, str(name)))
            continue
        if isinstance(options, str):
            result.notes[name] = options
            continue
        for ours, value in options.items():
            if (before := result.values.get(ours)) is None:
                result.values[ours], result.origins[ours] = value, name
            elif not equals(before, value):
                other = result.origins.get(ours, ours)
                result.errors.append(RequestError(f"disagrees with {other}; keep one", str(name)))
    return result


def describe_notes(notes: Mapping[str, str]) -> list[str]:
    """Return a line for each distinct note, with the options that it is about."""
    names = {note: [name for name in notes if notes[name] == note] for note in notes.values()}
    return [f"{', '.join(each)}: no effect here; {note}" for note, each in names.items()]
