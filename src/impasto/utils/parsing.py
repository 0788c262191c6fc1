"""Parses users' JSON and YAML into plain data of bounded size and depth. Duplicate keys are refused."""

import functools
import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from impasto.errors import RequestError, one_line

MAX_DEPTH = 32
MAX_VALUES = 1_000_000
MAX_YAML_VALUES = 100_000  # lower, as YAML parses far more slowly
MAX_INT = 2**63 - 1

_JSON_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"?|([\[{,])', re.DOTALL)
_CHARS_PER_VALUE = 256
_YAML = "tag:yaml.org,2002:"
# As in YAML 1.2. By PyYAML's own rules 0042 is 34, 16:9 is 969, 1e-3 is text, and 2024-05-01 is not.
_YAML_NUMBERS = {
    "int": r"[-+]?([0-9][0-9_]*|0x[0-9a-fA-F]+)\Z",
    "float": r"([-+]?([0-9][0-9_]*\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN))\Z",
}


def parse_json(text: str, name: str, field: str | None = None, most: int = MAX_VALUES) -> Any:
    """Parse JSON of at most `most` values. `name` is what an error message calls the text."""
    # Values are counted before parsing, as each can take 30 times its length in memory.
    if sum(map(text.count, "[{,")) > most:
        tokens = itertools.islice(_JSON_TOKEN.finditer(text), 3 * most + 3)  # at most two strings follow each mark
        if sum(token.lastindex or 0 for token in tokens) > most:
            raise _too_many(most, field, name)
    try:
        data = json.loads(text, object_pairs_hook=_unique_keys)
    except RecursionError:
        raise _too_deep(MAX_DEPTH, field, name) from None
    except ValueError as error:
        raise RequestError(f"{name} is not valid JSON ({one_line(error)}); correct it", field) from error
    for _ in _walk(data, field, MAX_DEPTH, most, name):
        pass
    return data


def parse_yaml(text: str, name: str, field: str | None = None) -> Any:
    import yaml

    try:
        _check_yaml_size(yaml.parse(text, _loader()), name, field)
        return yaml.load(text, _loader())
    except RequestError:
        raise
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # the last three from tags like !!bool
        cause = _describe_yaml_error(error, text) if isinstance(error, yaml.MarkedYAMLError) else one_line(error)
        raise RequestError(f"{name} is not valid YAML ({cause}); correct it", field) from error


def check_size(
    value: object, field: str | None, max_depth: int = MAX_DEPTH, max_values: int = MAX_VALUES, finite: bool = False
) -> int:
    """Refuse data too large to validate, store or send, such as a list that holds itself. Return its value count."""
    count = 0
    for item in _walk(value, field, max_depth, max_values):
        count += 1
        if isinstance(item, int) and abs(item) > MAX_INT:
            raise RequestError(f"is outside the limit of {MAX_INT} for any number; lower it", field)
        if finite and isinstance(item, float) and not math.isfinite(item):
            raise RequestError("must be finite", field)
    return count


def _walk(value: object, field: str | None, max_depth: int, max_values: int, name: str = "") -> Iterator[object]:
    level, count = [value], 1
    for _ in range(max_depth):
        yield from level
        groups = [v.values() if isinstance(v, dict) else v for v in level if isinstance(v, dict | list | tuple)]
        if (count := count + sum(map(len, groups))) > max_values:
            raise _too_many(max_values, field, name)
        if not (level := list(itertools.chain.from_iterable(groups))):
            return
    raise _too_deep(max_depth, field, name)


def _unique_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(members := dict(pairs)) < len(pairs):
        _refuse_duplicates(key for key, _ in pairs)
    return members


def _refuse_duplicates(keys: Iterable[str], place: str = "") -> None:
    for key, count in Counter(keys).items():
        if count > 1:
            raise ValueError(f"it sets {key[:100]!r} twice{place}")


@dataclass
class _OpenCollection:
    """A YAML list or map whose end has not been read yet."""

    start: Any  # its CollectionStartEvent
    before: int  # the count of values at its start
    members: list[str | None]  # the text of each scalar member, and None for other members


def _check_yaml_size(events: Iterable[Any], name: str, field: str | None) -> None:
    """Check the limits before anything is built. An alias counts as its whole target, which stops "billion laughs"."""
    import yaml

    count = 0
    sizes: dict[str | None, int] = {}  # by anchor
    opened: list[_OpenCollection] = []
    for event in events:
        if opened and isinstance(event, yaml.NodeEvent):
            opened[-1].members.append(getattr(event, "value", None))
        if isinstance(event, yaml.AliasEvent):
            count += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = 1 + len(event.value) // _CHARS_PER_VALUE
            count += sizes[event.anchor]
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append(_OpenCollection(event, count, []))
            sizes[event.anchor] = MAX_YAML_VALUES  # an alias inside its own target is infinite
            count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            ended = opened.pop()
            sizes[ended.start.anchor] = count - ended.before
            if isinstance(event, yaml.MappingEndEvent):
                keys = (key for key in ended.members[::2] if key and key != "<<")
                _refuse_duplicates(keys, f" in the map that starts at line {ended.start.start_mark.line + 1}")
        if count > MAX_YAML_VALUES:
            raise _too_many(MAX_YAML_VALUES, field, name)
        if len(opened) > MAX_DEPTH:
            raise _too_deep(MAX_DEPTH, field, name)


@functools.cache
def _loader() -> Any:
    """Return a safe loader that reads numbers by YAML 1.2's rules, and reads no dates."""
    import yaml

    base = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    loader: Any = type("Loader", (base,), {})
    kept = {_YAML + kind for kind in ("bool", "null", "merge")}
    loader.yaml_implicit_resolvers = {
        first: [rule for rule in rules if rule[0] in kept] for first, rules in base.yaml_implicit_resolvers.items()
    }
    for kind, pattern in _YAML_NUMBERS.items():
        loader.add_implicit_resolver(_YAML + kind, re.compile(pattern), list("-+.0123456789"))
    loader.add_constructor(_YAML + "int", lambda self, node: _integer(self.construct_scalar(node)))
    return loader


def _describe_yaml_error(error: Any, text: str) -> str:
    """Describe a syntax error, quoting its line so that a tab or a no-break space can be seen."""
    mark = (error.context_mark if "simple key" in (error.context or "") else None) or error.problem_mark
    start = text.rfind("\n", 0, mark.index) + 1
    line = text[start : start + 80].partition("\n")[0]
    quote = "" if re.search(r"[-_](key|secret)", line) else f", {line!r}"  # such as api-key, which must not be shown
    return f"{one_line(error.problem)} at line {mark.line + 1}{quote}"


def _integer(text: str) -> int:
    if len(text) > 100:
        raise ValueError(f"{text[:20]}... is over the limit of {MAX_INT} for any number")
    return int(text.replace("_", ""), 16 if "x" in text else 10)


def _too_many(max_values: int, field: str | None, name: str = "") -> RequestError:
    return RequestError(f"{name} is over the limit of {max_values} values; give fewer".lstrip(), field)


def _too_deep(max_depth: int, field: str | None, name: str = "") -> RequestError:
    return RequestError(f"{name} is nested past the limit of {max_depth} levels; flatten it".lstrip(), field)
