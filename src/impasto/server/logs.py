"""Logging for the HTTP process and the worker. A record is always one line, whatever text a client sent."""

import logging
import re

log = logging.getLogger("impasto.server")

_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


class _OneLine(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), super().format(record))


def start_log(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_OneLine("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler], level=max(logging.WARNING, getattr(logging, level.upper())), force=True)
    logging.getLogger("impasto").setLevel(level.upper())
