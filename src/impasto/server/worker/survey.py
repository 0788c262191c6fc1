"""The service of the worker that surveys all models before any of them loads."""

import importlib

import msgspec

from impasto.server.errors import load_failure
from impasto.server.logs import log
from impasto.server.protocol import Data, MemoryUse, Survey


class Surveyor:
    """Calls `survey(replicas)` in the module of each model's service, with the settings of each replica."""

    def __init__(self, settings: Data) -> None:
        self._answers = [_answer(**model) for model in settings["models"]]

    def describe(self) -> Data:
        return {"models": self._answers}


def _answer(service: str, replicas: list[Data]) -> object:
    try:
        survey = getattr(importlib.import_module(service.partition(":")[0]), "survey", None)
        return msgspec.to_builtins(survey(replicas) if survey else Survey([[] for _ in replicas], MemoryUse([])))
    except Exception as error:
        log.debug("The survey failed", exc_info=error)
        return {"failure": msgspec.to_builtins(load_failure(error))}
