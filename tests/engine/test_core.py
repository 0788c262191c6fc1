"""EngineCore's loop, with a fake executor whose denoiser calls are numbers that it doubles."""

import threading
from dataclasses import dataclass

import pytest
import torch

from impasto import CancelledError, ImpastoError
from impasto.engine.core import EngineCore
from impasto.engine.executor.base import CallResult, Executor
from impasto.engine.job_state import JobState
from impasto.engine.monitor import Monitor
from impasto.engine.scheduler import RequestScheduler


@dataclass(eq=False)
class FakeCall:
    number: int
    denoiser = torch.nn.Identity()
    speculative = ()
    output = None


class PairBuilder:
    """Batches any two calls."""

    def build(self, first, candidates):
        return [first, *candidates][:2]

    def batch_size(self, call):
        return 2


class FakeExecutor(Executor):
    """Fails a call with a negative number."""

    def __init__(self):
        super().__init__(PairBuilder())
        self.batches = []

    def load(self):
        raise NotImplementedError

    def execute(self, batch, timed):
        self.batches.append(sorted(call.number for call in batch))
        return [CallResult(2 * call.number, ValueError("negative") if call.number < 0 else None) for call in batch]


@pytest.fixture
def executor():
    return FakeExecutor()


@pytest.fixture
def core(executor):
    core = EngineCore(RequestScheduler(2), executor)
    yield core
    core.close()


def doubling(number, steps, on_step=lambda: None):
    def work(job):
        value = number
        for _ in range(steps):
            value = yield FakeCall(value)
            on_step()
        return value

    return JobState(work)


def add_together(core, *jobs):
    """Add jobs while the engine thread is held, so that its next step sees them all."""
    held, added = threading.Event(), threading.Event()

    def hold(job):
        yield from ()
        held.set()
        added.wait(60)

    core.add(JobState(hold))
    assert held.wait(60)
    handles = [core.add(job) for job in jobs]
    added.set()
    return handles


def test_jobs_share_batches_and_each_gets_its_own_outputs(core, executor):
    jobs = add_together(core, doubling(1, steps=2), doubling(100, steps=3))
    assert [job.result(60) for job in jobs] == [4, 800]
    assert executor.batches == [[1, 100], [2, 200], [400]]


@pytest.mark.parametrize(("apart", "batches"), [([], [[1, 2]]), ([1], [[1], [2]]), ([2], [[1], [2]])])
def test_a_monitor_hears_whose_call_begins_and_keeps_a_job_out_of_batches(core, executor, apart, batches):
    states, heard = {number: doubling(number, steps=1) for number in (1, 2)}, []

    class Apart(Monitor):
        def on_call(self, jobs, count_blocks):
            heard.append(([n for n, state in states.items() if state.handle in jobs], len(executor.batches)))

        def may_share(self, one, other):
            return not any(states[number].handle in (one, other) for number in apart)

    core.monitor = Apart()
    assert [job.result(60) for job in add_together(core, *states.values())] == [2, 4]
    assert sorted(executor.batches) == batches
    assert all((batch, before) in heard for before, batch in enumerate(executor.batches))


def test_an_error_reaches_only_its_own_job(core):
    bad, good = add_together(core, doubling(-1, steps=2), doubling(1, steps=2))
    with pytest.raises(ValueError, match="negative"):
        bad.result(60)
    assert good.result(60) == 4


def test_a_cancelled_job_makes_no_further_call_and_leaves_nothing_behind(core, executor):
    job = doubling(1, steps=5, on_step=lambda: job.handle.cancel())
    with pytest.raises(CancelledError):
        core.add(job).result(60)
    core.drain()
    assert executor.batches == [[1]]
    assert (core.scheduler.num_running, core.scheduler.num_waiting) == (0, 0)


def test_a_broken_executor_fails_running_and_later_jobs(core):
    job = core.add(doubling(1, steps=5, on_step=lambda: core.fail_all(ImpastoError("a rank was lost"))))
    with pytest.raises(ImpastoError, match="a rank was lost"):
        job.result(60)
    with pytest.raises(ImpastoError, match="a rank was lost"):
        core.add(doubling(1, steps=1))
