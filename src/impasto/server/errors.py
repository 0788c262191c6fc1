"""Errors in the form that an HTTP client sees."""

import errno
import os
import re
import signal
from collections.abc import Collection, Mapping

from impasto.errors import ImpastoError, ModelError, OutputError, RequestError, one_line, suggestion
from impasto.runtime.process import cause_of
from impasto.server.logs import log
from impasto.server.protocol import Data, Failed, LoadFailedMsg
from impasto.utils.files import reason

_RETRY_AFTER = 5  # seconds
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOSPC, errno.EDQUOT)
_MAX_CAUSES = 8
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_PATH = re.compile(r"(?<![\w:/.])(?!/v1/)(?:~|\.\.?)?(?:/[^\s/'\"`,;()\[\]]+){2,}/?")


class ApiError(ImpastoError):
    """An error with an HTTP status and OpenAI's `code` and `param`. `retry_after` (seconds) marks it as temporary."""

    def __init__(
        self, status: int, code: str, message: str, param: str | None = None, retry_after: int | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param, self.retry_after = status, code, param, retry_after

    @classmethod
    def from_event(cls, failed: Failed) -> "ApiError":
        return cls(failed.status, failed.code, failed.message, failed.param, failed.retry_after)

    def to_event(self) -> Failed:
        return Failed(self.status, self.code, str(self), self.param, self.retry_after)

    def body(self) -> Data:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"message": str(self), "type": kind, "param": self.param, "code": self.code}

    def headers(self) -> dict[str, str]:
        if self.status == 401:
            return {"WWW-Authenticate": 'Basic realm="Impasto: any name, and the API key as the password"'}
        return {"x-should-retry": "false"} if self.retry_after is None else {"Retry-After": str(self.retry_after)}


class WorkerDiedError(ApiError):
    """The process that had a job died. The job is at fault (500) only if it ran `alone` and the process crashed."""

    def __init__(self, status: int, alone: bool, who: str = "the worker", replica: int = 0) -> None:
        self.alone, self.replica = alone, replica
        self.crashed = status != -signal.SIGKILL  # SIGKILL may come from outside, so it is no crash
        cause = f"{who} died ({cause_of(status)}) and is being restarted"
        if alone and self.crashed:
            super().__init__(500, "worker_died", f"{cause}; change the request")
        else:
            super().__init__(503, "worker_died", f"{cause}; send the request again", retry_after=_RETRY_AFTER)


class UnavailableError(ApiError):
    """The server takes no requests for now, or one `model` of several takes none."""

    def __init__(self, state: str, model: str | None = None) -> None:
        cause = f"the model {model} is {state}" if model else f"the server is {state}"
        if state == "asleep":
            super().__init__(503, state, f"{cause}; POST /wake_up first")
        else:
            super().__init__(503, state, f"{cause}; try again shortly", retry_after=_RETRY_AFTER)


class TooLargeError(RequestError):
    """A request would need more memory than there is, or a longer call than the server allows."""


class StorageError(ApiError):
    """The state folder cannot take a write, for now."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(status, "storage_failed", message, retry_after=_RETRY_AFTER)


def explain(error: BaseException) -> ApiError:
    """Convert any exception to an `ApiError`. An unexpected one is logged, and its text is hidden from the client."""
    if isinstance(error, ApiError):
        return error
    if cause := _shortage_in(error):
        message = f"the server is short of disk or descriptors ({cause}); try again later"
        return ApiError(503, "out_of_resources", message, retry_after=_RETRY_AFTER)
    if isinstance(error, RequestError):
        code = "request_too_large" if isinstance(error, TooLargeError) else "invalid_value"
        return ApiError(400, code, str(error), error.field)
    if isinstance(error, OutputError):
        return ApiError(507, "storage_failed", str(error))
    if isinstance(error, ImpastoError):
        return ApiError(500, "generation_failed", str(error))
    log.error("Unexpected failure", exc_info=error)
    return ApiError(500, "internal_error", f"the server failed ({type(error).__name__}); its log has the details")


def renamed(error: Exception, names: Mapping[str, str]) -> ApiError:
    """Return the error for a route that has other names for some of the fields."""
    found = explain(error)
    if found.param is None or found.param not in names:
        return found
    message = names[found.param] + ": " + str(found).removeprefix(f"{found.param}: ")
    return ApiError(found.status, found.code, message, names[found.param], found.retry_after)


def load_failure(error: Exception) -> LoadFailedMsg:
    """Put a worker's failure to load into a message, which `load_error` turns back into an error."""
    if isinstance(error, RequestError):
        return LoadFailedMsg(error.reason, error.field)
    if isinstance(error, ImpastoError):
        return LoadFailedMsg(str(error), None)
    cause = f"{type(error).__name__}: {one_line(error)}"
    return LoadFailedMsg(f"cannot load the model ({cause}); try --log-level debug", None)


def load_error(failure: LoadFailedMsg) -> ImpastoError:
    return RequestError(failure.message, failure.field) if failure.field else ModelError(failure.message)


def is_shortage(error: Exception) -> bool:
    return isinstance(error, ApiError) and error.code == "out_of_resources"


def _shortage_in(error: BaseException | None) -> str | None:
    """Name the shortage behind an error, if there is one. From native code or another process, only text is left."""
    for _ in range(_MAX_CAUSES):
        for number in _SHORTAGES:
            has_text = isinstance(error, RuntimeError) and os.strerror(number) in str(error)
            if has_text or (isinstance(error, OSError) and error.errno == number):
                return os.strerror(number)
        error = error and error.__cause__
    return None


def without_paths(text: str) -> str:
    return _PATH.sub("<path>", text)


def unavailable(state: str) -> ApiError:
    """Return the 503 for a pool that is in this `ReplicaPool.state`."""
    return UnavailableError(state)


def cannot_sleep() -> ApiError:
    return ApiError(400, "not_supported", "a stage graph cannot sleep; stop the server to free the device")


def cannot_write(error: Exception) -> StorageError:
    remedy = "try again later" if getattr(error, "errno", 0) in (errno.EMFILE, errno.ENFILE) else "free some space"
    return StorageError(507, f"the server cannot write to its disk ({reason(error)}); {remedy}")


def storage_failed(fault: str) -> StorageError:
    return StorageError(503, f"the server cannot store anything, as {fault}; try again later")


def unknown_lora(name: str, known: Collection[str], field: str) -> RequestError:
    hint = suggestion(name[:100], known, "see /v1/list_loras")
    return RequestError(f"no LoRA is named {name[:100]!r}; {hint}", field)


def not_found(what: str, id: str) -> ApiError:
    return ApiError(404, "not_found", f"there is no {what} {id[:80]!r}; it may have expired or been deleted", "id")
