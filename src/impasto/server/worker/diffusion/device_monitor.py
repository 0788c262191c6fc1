"""Tells a worker's `Activity` which of the server's jobs an engine is computing, and how long that may take."""

import threading
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from impasto.engine.engine import Engine
from impasto.engine.job import Job
from impasto.engine.monitor import Monitor
from impasto.models.sampling.resolve import ResolvedRequest
from impasto.result import Result
from impasto.server.worker.activity import Activity

_ESTIMATE_MARGIN = 3  # a real call often takes two or three times its estimate
_WARMUP_SHARE = 0.1  # stands for what no estimate covers, such as encoding text or uploading weights


class DeviceMonitor(Monitor):
    """Translates an engine's jobs to the ids that the HTTP process knows."""

    def __init__(self, engine: Engine, activity: Activity) -> None:
        self.activity = activity
        self._costs = engine.costs
        self._warmup_seconds: float = engine.stats()["warmup_seconds"]
        self._ids: WeakKeyDictionary[Job[Any], str] = WeakKeyDictionary()
        self._batch_groups: WeakKeyDictionary[Job[Any], int] = WeakKeyDictionary()
        self._submitting = threading.Lock()

    def submit(
        self, id: str, batch_group: int, call: ResolvedRequest, submit: Callable[[], Job[Result]]
    ) -> Job[Result]:
        """Call `submit`, which queues `call`, and give its job this id and this group."""
        self.activity.expect(id, self._expected_seconds(call))
        with self._submitting:
            job = submit()
            self._batch_groups[job], self._ids[job] = batch_group, id
        return job

    def on_call(self, jobs: Sequence[Job[Any]], count_blocks: Callable[[], int]) -> None:
        if not all(job in self._ids for job in jobs):
            with self._submitting:  # the engine may start a job before `submit` has returned
                pass
        self.activity.on_device({self._ids[job] for job in jobs if job in self._ids}, count_blocks)

    def may_share(self, one: Job[Any], other: Job[Any]) -> bool:
        has_suspect = any(self.activity.is_suspect(self._ids.get(job, "")) for job in (one, other))
        return not has_suspect and self._batch_groups.get(one, 0) == self._batch_groups.get(other, 0)

    def _expected_seconds(self, call: ResolvedRequest) -> float | None:
        if self._costs is None:
            return None
        least = self._costs.estimator.cost(self._costs.estimator.dimensions_of(call), call).seconds
        return _ESTIMATE_MARGIN * least + _WARMUP_SHARE * self._warmup_seconds if least else None
