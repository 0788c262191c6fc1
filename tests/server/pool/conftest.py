"""A real `ReplicaPool` with fake workers and a clock that the test sets, for testing policy without processes."""

import asyncio

import pytest

from impasto.server.keys import Caller
from impasto.server.options import ServeOptions
from impasto.server.pool.fair_share import FairShare
from impasto.server.pool.placement import ReplicaSpecs
from impasto.server.pool.replica import Attempt
from impasto.server.pool.replica_pool import ReplicaPool
from impasto.server.pool.supervisor import Placement
from impasto.server.protocol import Completed, EventMsg, JobSpec, Outcome, ProgressEvent, Query, ReplyMsg, RunningMsg


class FakeWorker:
    """Stands in for `Supervisor`. It records what it is sent, and answers queries at once, unless it is frozen."""

    def __init__(self, launch, name, owner):
        self.owner, self.sent = owner, []
        self.ready = self.stranded = self.stopped = self.frozen = self.killed = False
        self.description, self.deaths, self.stats = None, 0, {}
        self.load_seconds, self.unanswered = 60, []

    async def run(self, must_load):
        try:
            await asyncio.Future()
        finally:
            self.stopped = True

    def send(self, message):
        self.sent.append(message)
        if isinstance(message, Query):
            self.unanswered.append(message)
            self.answer()

    def answer(self):
        while self.unanswered and not self.frozen:
            self.owner.on_message(ReplyMsg(self.unanswered.pop(0).id, self.stats))

    def kill(self):
        self.killed = True


class PoolDriver:
    """Drives a pool from a synchronous test. After each action, the event loop runs until it has settled."""

    def __init__(self, loop, options, callers=None):
        self.loop, self.now, self.tasks = loop, 0.0, {}
        loop.time = lambda: self.now  # so that asyncio's timers follow the same clock
        specs = ReplicaSpecs(options, "unused", {}, lambda _: Placement())
        share = FairShare(lambda name: callers.get(name, Caller(name))) if options.api_keys else None
        self.pool = ReplicaPool(specs, options.max_queue_size, options.stall_timeout, clock=loop.time, fair_share=share)
        self.spawn(self.pool.supervise())

    def settle(self):
        for _ in range(10):
            self.loop.run_until_complete(asyncio.sleep(0))

    def wait(self, seconds):
        """Move the clock on a second at a time, so that timers fire in order."""
        for _ in range(seconds):
            self.now += 1
            self.settle()

    def spawn(self, coroutine):
        task = self.loop.create_task(coroutine)
        self.settle()
        return task

    def worker(self, number):
        return self.pool.replicas[number].worker

    def load(self, *numbers):
        """Let these replicas, or all that are starting, become ready."""
        for number in numbers or list(self.pool.replicas):
            if not (worker := self.worker(number)).ready:
                worker.ready, worker.stranded, worker.description = True, False, {}
                self.loop.call_soon(worker.owner.on_ready)
                self.settle()
        return self

    def kill(self, number, status=-9):
        worker = self.worker(number)
        worker.ready, worker.deaths = False, worker.deaths + 1
        worker.owner.on_change()
        worker.owner.on_death(status)
        self.settle()

    def strand(self, number):
        self.worker(number).stranded = True
        self.worker(number).owner.on_change()
        self.settle()

    def submit(self, steps=30, priority=0, owner="", task="image", **fields):
        """Run an attempt at a job. The cost of an image is proportional to `steps`."""
        attempt = Attempt(JobSpec(task, {"num_inference_steps": steps}, priority=priority, owner=owner), **fields)

        async def run():
            with self.pool.slot(owner):
                return await self.pool.run(attempt)

        self.tasks[attempt] = self.spawn(run())
        return attempt

    def submit_many(self, count, **fields):
        return [self.submit(**fields) for _ in range(count)]

    def where(self, *attempts):
        """Return the number of the replica that has each attempt, or None."""
        replicas = self.pool.replicas.values()
        return [next((r.number for r in replicas if attempt.id in r.running), None) for attempt in attempts]

    def error(self, attempt):
        return self.tasks[attempt].exception()

    def emit(self, attempt, event):
        (number,) = self.where(attempt)
        self.pool.replicas[number].on_message(EventMsg(attempt.id, event))
        self.settle()

    def running(self, *attempts, number=0):
        """Let a worker report that it works on these jobs."""
        self.pool.replicas[number].on_message(RunningMsg([attempt.id for attempt in attempts]))
        self.settle()

    def advance(self, attempt, fraction):
        self.emit(attempt, ProgressEvent(1, 1, fraction))

    def finish(self, *attempts):
        for attempt in attempts:
            self.emit(attempt, Completed(Outcome([], {})))


@pytest.fixture
def make_pool(monkeypatch):
    """Return a function that takes serving options and makes a `PoolDriver` whose replicas are still loading."""
    monkeypatch.setattr("impasto.server.pool.replica.Supervisor", FakeWorker)
    with asyncio.Runner() as runner:
        yield lambda callers=None, **options: PoolDriver(runner.get_loop(), ServeOptions(**options), callers)
