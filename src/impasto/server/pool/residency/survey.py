"""Asks a short-lived worker, before any weights load, which devices each model uses and how much memory it needs."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence

import msgspec

from impasto.errors import ImpastoError
from impasto.server.errors import load_error
from impasto.server.pool.placement import ReplicaSpecs
from impasto.server.pool.supervisor import Launch, Placement, Supervisor
from impasto.server.protocol import Data, FromWorker, LoadFailedMsg, MemoryUse, StartMsg, Survey

_SURVEYOR = "impasto.server.worker.survey:Surveyor"


async def survey_models(models: Sequence[ReplicaSpecs], device_bytes: int | None) -> list[Survey | ImpastoError]:
    """Return each model's survey, or the error in its options. `device_bytes` is the operator's cap on a device."""
    found: dict[int, Survey | ImpastoError] = {}
    asked: dict[str | None, dict[int, Data]] = defaultdict(dict)  # by the Python that the model runs in
    for index, specs in enumerate(models):
        launches = [specs.launch(number) for number in range(specs.max_replicas)]
        if resources := launches[0].placement.resources:
            found[index] = Survey([list(resources)] * len(launches), MemoryUse(list(resources.values())))
        else:
            replicas = [launch.start.settings | {"device_bytes": device_bytes} for launch in launches]
            asked[launches[0].python][index] = {"service": launches[0].start.service, "replicas": replicas}
    for python, questions in asked.items():
        start = StartMsg(_SURVEYOR, {"models": list(questions.values())}, models[0].launch(0).start.log_level, False)
        answers = (await _Survey(Launch(start, python, Placement())).run())["models"]
        for index, answer in zip(questions, answers, strict=True):
            failure = answer.get("failure") and msgspec.convert(answer["failure"], LoadFailedMsg)
            found[index] = load_error(failure) if failure else msgspec.convert(answer, Survey)
    return [found[index] for index in range(len(models))]


class _Survey:
    """Runs a worker until it has described itself, and ends it, so that its CUDA contexts are gone before any load."""

    def __init__(self, launch: Launch) -> None:
        self._worker = Supervisor(launch, "the survey of the models", self)

    async def run(self) -> Data:
        self._task = asyncio.create_task(self._worker.run(must_load=lambda: True))
        try:
            await asyncio.wait([self._task])
        finally:
            self._task.cancel()
        if self._worker.description is None:
            self._task.result()
        return self._worker.description or {}

    def on_ready(self) -> None:
        self._task.cancel()

    def on_message(self, message: FromWorker) -> None: ...

    def on_death(self, status: int) -> None: ...

    def on_change(self) -> None: ...
