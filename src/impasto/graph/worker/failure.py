"""An error in a stage's process, made into plain data."""

import traceback

from impasto.errors import ImpastoError, RequestError, one_line
from impasto.graph.spec import Failure
from impasto.graph.transport.codec import NotPlainError


def failure_of(what: str, error: BaseException) -> Failure:
    trace = _sendable("".join(traceback.format_exception(error)))
    if isinstance(error, RequestError):
        return Failure(_sendable(error.reason), True, error.field and _sendable(error.field), trace)
    kind = "" if isinstance(error, ImpastoError | NotPlainError) or not str(error) else f"{type(error).__name__}: "
    return Failure(_sendable(f"{what}: {kind}{one_line(error)}"), trace=trace)


def _sendable(text: object) -> str:
    return str(text).encode(errors="replace").decode()
