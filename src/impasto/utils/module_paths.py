"""Patterns for the paths of modules. A pattern is a run of whole names in a path, such as `blocks.0` or `to_out`."""

from collections import defaultdict
from collections.abc import Collection, Iterable


def matches_any(path: str, patterns: Iterable[str]) -> bool:
    return any(pattern[1:-1] in path if is_partial(pattern) else f".{pattern}." in f".{path}." for pattern in patterns)


def is_partial(pattern: str) -> bool:
    """Return whether a pattern such as `*embed*` matches its text anywhere, even inside a name."""
    return len(pattern) > 2 and pattern[0] == pattern[-1] == "*"


def patterns_for(chosen: Collection[str], paths: Iterable[str]) -> list[str]:
    """Return a few patterns that, among `paths`, match the chosen ones and no others, unless a whole path does."""
    matched = defaultdict(set)
    for path in paths:
        names = path.split(".")
        for start in (index for index, name in enumerate(names) if not name.isdigit()):
            for stop in range(start + 1, len(names) + 1):
                matched[".".join(names[start:stop])].add(path)
    left, patterns = set(chosen), []
    usable = {path: {path} for path in chosen} | {key: found for key, found in matched.items() if found <= left}
    while left:
        patterns.append(max(usable, key=lambda pattern: len(usable[pattern] & left)))
        left -= usable[patterns[-1]]
    return sorted(patterns)
