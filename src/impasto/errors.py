"""The errors that a user can cause or fix. A message is one line: the cause, then the remedy."""

import difflib
import inspect
import re
import traceback
import warnings
from collections.abc import Iterable, Sequence


class ImpastoError(Exception):
    """The base of all of Impasto's errors."""


class RequestError(ImpastoError, ValueError):
    """An option is invalid, or this model cannot apply it. `field` names the option, if one is at fault."""

    def __init__(self, message: str, field: str | None = None) -> None:
        message, field = _printable(message, 2000), field and _printable(field, 200)
        super().__init__(f"{field}: {message}" if field else message)
        self.field = field
        self.reason = message


class ModelError(ImpastoError):
    """The model cannot be found or loaded."""


class GenerationError(ImpastoError, RuntimeError):
    """The run failed, or gave no usable output."""


class OutputError(ImpastoError):
    """A file cannot be written."""


class CancelledError(ImpastoError):
    """The job was cancelled, or its engine was closed."""


class ImpastoWarning(UserWarning):
    """The job ran, but not quite as asked. The same text is in `Result.warnings`."""


def warn_caller(message: str) -> None:
    """Issue an ImpastoWarning at the line that called into Impasto."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe()))
    level = next((level for level, name in enumerate(modules, 1) if not name.startswith("impasto.")), 1)
    warnings.warn(message, ImpastoWarning, level)


def one_line(error: BaseException | str, limit: int = 400) -> str:
    """Return a library's error as one line that is short enough to quote."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else text[:limit] + "..."


def some_of(names: Sequence[str]) -> str:
    return names[0][:200] + (f" (and {len(names) - 1} more)" if len(names) > 1 else "")


def _printable(text: str, limit: int) -> str:
    """Escape control characters, as a message may quote any input. Cut a long one's middle, to keep the remedy."""
    if len(text) > limit:
        text = f"{text[: limit // 4]}...{text[-limit // 4 :]}"
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def suggestion(word: str, known: Iterable[str], otherwise: str) -> str:
    """Return "did you mean X?", or else `otherwise`. Try typos, then shortened names (`steps`), then similar ones."""
    word, names = word[:100], list(known)
    parts = _words(word)
    longer = [name for name in names if parts and parts <= _words(name)]
    for candidates, cutoff in ((names, 0.8), (longer, 0), (names, 0.6)):
        if close := difflib.get_close_matches(word, candidates, 1, cutoff):
            return f"did you mean {close[0]}?"
    return otherwise


def _words(name: str) -> set[str]:
    return set(re.findall("[^-_]+", name))
