"""Logging for the HTTP process and the worker. A record is always one line, whatever text a client sent."""

import logging
import re
from contextvars import ContextVar

log = logging.getLogger("impasto.server")

# The model that the current task works for, which its records name. It is set only with --models.
logged_model: ContextVar[str | None] = ContextVar("logged_model", default=None)

_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


class _OneLine(logging.Formatter):
    def __init__(self, model: str | None) -> None:
        super().__init__("%(asctime)s %(levelname)s %(model)s%(message)s")
        self._model = model

    def format(self, record: logging.LogRecord) -> str:
        record.model = f"[{model}] " if (model := self._model or logged_model.get()) else ""
        return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), super().format(record))


def start_log(level: str, model: str | None = None) -> None:
    """Log to stderr. `model` is named in every record, for a process that works for one model of several."""
    handler = logging.StreamHandler()
    handler.setFormatter(_OneLine(model))
    logging.basicConfig(handlers=[handler], level=max(logging.WARNING, getattr(logging, level.upper())), force=True)
    logging.getLogger("impasto").setLevel(level.upper())
