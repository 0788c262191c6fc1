"""The load balancer: queues jobs in the HTTP process, and picks a replica for each.

Jobs of one priority and similar cost share a bucket, as they do in the engine's scheduler. A replica gets a few more of
a bucket's jobs than it runs at once, and the rest wait here, where any replica can take them. Each bucket has its own
limit, so a short or urgent job never waits here behind others: it goes to an engine, which schedules it first.
"""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter

from impasto.server.pool.replica import Attempt, Replica
from impasto.server.protocol import Data, JobSpec

_MIN_CONCURRENCY = 2  # an engine interleaves this many similar jobs, even if it cannot batch them
_QUICK = 1.0  # seconds; if a job finishes this fast, all that were in flight with it count as concurrent
_LOAD = attrgetter("load")
# The values assumed when neither the job nor the model card gives one.
_TYPICAL = {"width": 1024, "height": 1024, "num_inference_steps": 30, "num_frames": 49, "fps": 16, "audio_length": 10}


@dataclass(eq=False)
class _Bucket:
    """The jobs that have one priority and similar cost."""

    priority: int
    size: int  # log2 of the cost of its jobs
    available: set[Replica]  # the replicas that are under their in-flight limit
    waiting: OrderedDict[Attempt, None] = field(default_factory=OrderedDict)
    retried: OrderedDict[Attempt, None] = field(default_factory=OrderedDict)  # these have waited their turn already
    in_flight: Counter[Replica] = field(default_factory=Counter)
    denoising: Counter[Replica] = field(default_factory=Counter)
    jobs: int = 0


@dataclass(slots=True)
class _Entry:
    """What the load balancer tracks for one attempt."""

    bucket: _Bucket
    cost: int
    replica: Replica | None = None
    sent_at: float = 0.0
    remaining: int = 0  # the part of its cost that is still to do
    denoising: bool = False


class LoadBalancer:
    """Gives each waiting job to the least loaded replica that is under the in-flight limit of its bucket."""

    def __init__(self, metered: bool, clock: Callable[[], float]) -> None:
        """Without `metered`, there is one bucket for each priority, and no in-flight limit."""
        self.accepting: set[Replica] = set()
        self._metered, self._clock = metered, clock
        self._idle: OrderedDict[Replica, None] = OrderedDict()  # accepting replicas with no load
        self._buckets: dict[tuple[int, int], _Bucket] = {}
        self._backlogged: set[_Bucket] = set()  # the buckets that have a waiting job
        self._entries: dict[Attempt, _Entry] = {}
        self._concurrency: dict[int, int] = {}  # by size, the most jobs seen denoising at once on one replica

    @property
    def has_backlog(self) -> bool:
        return bool(self._backlogged)

    @property
    def demand(self) -> float:
        """The number of replicas that all the jobs would fill to their in-flight limits."""
        return sum(bucket.jobs / self._limit(bucket) for bucket in self._buckets.values())

    def set_accepting(self, replica: Replica, accepts: bool) -> None:
        if accepts != (replica in self.accepting):
            (self.accepting.add if accepts else self.accepting.remove)(replica)
            self._update_idle(replica)
            for bucket in self._buckets.values():
                self._update_available(bucket, replica)

    def add(self, attempt: Attempt, cost: int) -> None:
        """Start tracking an attempt. It does not wait for a replica until `enqueue`."""
        key = attempt.spec.priority, cost.bit_length() if self._metered else 0
        if (bucket := self._buckets.get(key)) is None:
            bucket = self._buckets[key] = _Bucket(*key, available=self.accepting.copy())
        bucket.jobs += 1
        self._entries[attempt] = _Entry(bucket, cost)

    def enqueue(self, attempt: Attempt) -> None:
        bucket = self._entries[attempt].bucket
        (bucket.retried if attempt.is_retry else bucket.waiting)[attempt] = None
        self._backlogged.add(bucket)

    def pick(self) -> tuple[Attempt, Replica] | None:
        """Return the next attempt to send and its replica, if any: highest priority first, then lowest cost."""
        buckets = (bucket for bucket in self._backlogged if bucket.available)
        if (bucket := max(buckets, key=lambda bucket: (bucket.priority, -bucket.size), default=None)) is None:
            return None
        return next(iter(bucket.retried or bucket.waiting)), self.least_loaded(bucket.available)

    def least_loaded(self, replicas: set[Replica]) -> Replica:
        """Return the replica with the least load, with no search if one is idle."""
        idle = next(iter(self._idle), None)
        return idle if idle and idle in replicas else min(replicas, key=_LOAD)

    def assign(self, attempt: Attempt, replica: Replica) -> None:
        entry = self._entries[attempt]
        self._dequeue(attempt, entry.bucket)
        entry.replica, entry.sent_at, entry.remaining = replica, self._clock(), entry.cost
        replica.load += entry.cost
        entry.bucket.in_flight[replica] += 1
        self._idle.pop(replica, None)
        self._update_available(entry.bucket, replica)

    def cost_of(self, attempt: Attempt) -> int:
        return self._entries[attempt].cost

    def replica_of(self, attempt: Attempt) -> Replica | None:
        return entry.replica if (entry := self._entries.get(attempt)) else None

    def advance(self, attempt: Attempt, fraction: float) -> bool:
        """Record a job's progress. Return whether that raised the in-flight limit."""
        entry = self._entries[attempt]
        bucket, replica, remaining = entry.bucket, entry.replica, max(1, int(entry.cost * (1 - fraction)))
        assert replica
        replica.load, entry.remaining = replica.load - entry.remaining + remaining, remaining
        denoising = fraction < 1  # after its last step, a job leaves the device to another
        bucket.denoising[replica] += denoising - entry.denoising
        entry.denoising = denoising
        return self._raise_concurrency(bucket.size, bucket.denoising[replica])

    def remove(self, attempt: Attempt, completed: bool = False) -> None:
        if (entry := self._entries.pop(attempt, None)) is None:
            return
        bucket = entry.bucket
        self._dequeue(attempt, bucket)
        if replica := entry.replica:
            if completed and self._clock() - entry.sent_at < _QUICK:
                self._raise_concurrency(bucket.size, bucket.in_flight[replica])
            replica.load -= entry.remaining
            bucket.denoising[replica] -= entry.denoising
            bucket.in_flight[replica] -= 1
            if not bucket.in_flight[replica]:
                del bucket.in_flight[replica], bucket.denoising[replica]
            self._update_idle(replica)
            self._update_available(bucket, replica)
        bucket.jobs -= 1
        if not bucket.jobs:
            del self._buckets[bucket.priority, bucket.size]

    def _limit(self, bucket: _Bucket) -> float:
        """Return the in-flight limit per replica: 1.5x the highest concurrency seen, so that batches can grow."""
        return self._concurrency.get(bucket.size, _MIN_CONCURRENCY) * 3 // 2 if self._metered else math.inf

    def _raise_concurrency(self, size: int, concurrency: int) -> bool:
        if not self._metered or concurrency <= self._concurrency.get(size, _MIN_CONCURRENCY):
            return False
        self._concurrency[size] = concurrency
        for bucket in self._buckets.values():
            for replica in bucket.in_flight if bucket.size == size else ():
                self._update_available(bucket, replica)
        return True

    def _dequeue(self, attempt: Attempt, bucket: _Bucket) -> None:
        bucket.waiting.pop(attempt, None)
        bucket.retried.pop(attempt, None)
        if not (bucket.waiting or bucket.retried):
            self._backlogged.discard(bucket)

    def _update_available(self, bucket: _Bucket, replica: Replica) -> None:
        if replica in self.accepting and bucket.in_flight[replica] < self._limit(bucket):
            bucket.available.add(replica)
        else:
            bucket.available.discard(replica)

    def _update_idle(self, replica: Replica) -> None:
        if replica in self.accepting and not replica.load:
            self._idle[replica] = None
        else:
            self._idle.pop(replica, None)


def estimate_cost(spec: JobSpec, card: Data) -> int:
    """Guess a job's relative cost without the model: pixels or samples, times computed steps. A chat job costs 1."""
    if spec.task not in ("image", "video", "audio"):
        return 1
    values = spec.values
    plan = _plan_of(values, card)
    known = (values, values.get("diffusers_kwargs") or {}, {"num_inference_steps": plan.get("steps")})
    sources = (*known, card.get("fields", {}), _TYPICAL)

    def amount(name: str) -> float:
        found = (source.get(name) for source in sources)  # not validated yet
        return next((min(n, 1e6) for n in found if isinstance(n, int | float) and n > 0), 1)

    size = 1000 * amount("audio_length") if spec.task == "audio" else amount("width") * amount("height")
    if spec.task == "video":
        size *= amount("seconds") * amount("fps") if "seconds" in values else amount("num_frames")
    cut = amount("speedup") if "speedup" in values else (plan.get("score") or {}).get("cut", 1)
    return math.ceil(size * amount("num_outputs_per_prompt") * amount("num_inference_steps") / max(1, cut))


def _plan_of(values: Data, card: Data) -> Data:
    quality = values.get("quality")
    default = card.get("default_plan") if quality == "auto" else None
    return next((plan for plan in card.get("plans", ()) if plan["name"] == quality), default or {})
