"""The load balancer: queues jobs in the HTTP process, and picks a replica for each.

Jobs of one priority and similar cost share a bucket, as they do in the engine's scheduler. A replica gets a few more of
a bucket's jobs than it runs at once, and the rest wait here, where any replica can take them. Each bucket has its own
limit, so a short or urgent job never waits here behind others: it goes to an engine, which schedules it first.

Where several keys share the server, each has buckets of its own, and only the least served keys may send jobs. The
workers do not schedule by key. They need not, as the in-flight limits leave them little to choose from.
"""

import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from operator import attrgetter

from msgspec.structs import replace

from impasto.server.pool.fair_share import FairShare
from impasto.server.pool.replica import Attempt, Replica
from impasto.server.protocol import Data, JobSpec

_MIN_CONCURRENCY = 2  # an engine interleaves this many similar jobs, even if it cannot batch them
_QUICK = 1.0  # seconds; if a job finishes this fast, all that were in flight with it count as concurrent
_START_AT_ONCE = 1  # in a worker, it gives a job a queue of its own, so that it starts at once beside others' jobs
_MANY_TIMES = 4  # an owner has few jobs if another has this many times more on a replica
_LOAD = attrgetter("load")
# The values assumed when neither the job nor the model card gives one.
_TYPICAL = {"width": 1024, "height": 1024, "num_inference_steps": 30, "num_frames": 49, "fps": 16, "audio_length": 10}


@dataclass(eq=False)
class _Bucket:
    """The jobs that have one owner, one priority and similar cost, and on a shared graph one task."""

    owner: str  # "" for all, if the server is not shared
    task: str  # only on a shared graph, where a backlog for one stage must not keep jobs from the others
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


@dataclass
class _GraphLoad:
    """Measures the work that a graph does for each owner, in seconds, since its jobs have no estimate of cost."""

    concurrency: int  # the jobs that its widest stage runs at once
    limit: int  # the jobs that fill that stage, and keep the others busy
    measured_at: float
    in_flight: dict[Attempt, Replica] = field(default_factory=dict)  # in the order in which they were sent

    def measure(self, now: float) -> dict[str, float]:
        """Return each owner's work since the last call. Each replica is taken to have run its oldest jobs."""
        seconds, self.measured_at = now - self.measured_at, now
        work, seen = defaultdict[str, float](float), Counter[Replica]()
        for attempt, replica in self.in_flight.items():
            seen[replica] += 1
            if seen[replica] <= self.concurrency:
                work[attempt.spec.owner] += seconds
        return work


class LoadBalancer:
    """Gives each waiting job to the least loaded replica that is under the in-flight limit of its bucket."""

    def __init__(self, metered: bool, clock: Callable[[], float], fair_share: FairShare | None = None) -> None:
        """Without `metered`, there is one bucket for each priority, and no in-flight limit."""
        self.accepting: set[Replica] = set()
        self._metered, self._clock, self._fair_share = metered, clock, fair_share
        self._idle: OrderedDict[Replica, None] = OrderedDict()  # accepting replicas with no load
        self._buckets: dict[tuple[str, str, int, int], _Bucket] = {}
        self._backlogged: set[_Bucket] = set()  # the buckets that have a waiting job
        self._entries: dict[Attempt, _Entry] = {}
        self._concurrency: dict[int, int] = {}  # by size, the most jobs seen denoising at once on one replica
        self._graph: _GraphLoad | None = None  # for a shared graph, whose jobs report no progress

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

    def add(self, attempt: Attempt, card: Data) -> None:
        """Start tracking an attempt. It does not wait for a replica until `enqueue`."""
        if self._fair_share and not self._graph and (concurrency := card.get("concurrency")):
            self._graph = _GraphLoad(concurrency, concurrency + len(card["stages"]), self._clock())
        spec, cost = attempt.spec, estimate_cost(attempt.spec, card)
        owner, task = spec.owner if self._fair_share else "", spec.task if self._graph else ""
        key = owner, task, spec.priority, cost.bit_length() if self._metered else 0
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
        buckets = (bucket for bucket in self._in_turn() if bucket.available)
        if (bucket := max(buckets, key=lambda bucket: (bucket.priority, -bucket.size), default=None)) is None:
            return None
        return next(iter(bucket.retried or bucket.waiting)), self.least_loaded(bucket.available)

    def least_loaded(self, replicas: set[Replica]) -> Replica:
        """Return the replica with the least load, with no search if one is idle."""
        idle = next(iter(self._idle), None)
        return idle if idle and idle in replicas else min(replicas, key=_LOAD)

    def worker_spec(self, attempt: Attempt, replica: Replica) -> JobSpec:
        """Return the spec to send. On a shared server, a key's own priority would put it ahead of other keys.

        A job in a batch takes as long as the whole batch. So an owner that has few jobs, beside one that has many, is
        batched only with owners like itself.
        """
        spec = attempt.spec
        if not self._fair_share:
            return spec
        running = Counter(each.spec.owner for each in replica.running.values())
        is_first = bool(running) and not running.pop(spec.owner, 0)
        has_few = max(running.values(), default=0) >= _MANY_TIMES * max(1, self._fair_share.places_of(spec.owner))
        if not self._is_urgent(self._entries[attempt].bucket):
            spec = replace(spec, priority=_START_AT_ONCE if is_first or has_few else 0)
        return replace(spec, batch_group=int(has_few))

    def assign(self, attempt: Attempt, replica: Replica) -> None:
        entry = self._entries[attempt]
        if self._graph:
            self._charge(self._graph.measure(self._clock()))
            self._graph.in_flight[attempt] = replica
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
        """Record a job's progress. Return whether another job may now be sent."""
        entry = self._entries[attempt]
        bucket, replica, remaining = entry.bucket, entry.replica, max(1, int(entry.cost * (1 - fraction)))
        assert replica
        self._charge({bucket.owner: entry.remaining - remaining})
        replica.load, entry.remaining = replica.load - entry.remaining + remaining, remaining
        denoising = fraction < 1  # after its last step, a job leaves the device to another
        bucket.denoising[replica] += denoising - entry.denoising
        entry.denoising = denoising
        may_pass_turn = self._fair_share is not None and self.has_backlog
        return self._raise_concurrency(bucket.size, bucket.denoising[replica]) or may_pass_turn

    def remove(self, attempt: Attempt, completed: bool = False) -> None:
        if (entry := self._entries.pop(attempt, None)) is None:
            return
        bucket = entry.bucket
        self._dequeue(attempt, bucket)
        if replica := entry.replica:
            if self._graph:
                self._charge(self._graph.measure(self._clock()))
                del self._graph.in_flight[attempt]
            elif completed:
                self._charge({bucket.owner: entry.remaining})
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
            del self._buckets[bucket.owner, bucket.task, bucket.priority, bucket.size]

    def _in_turn(self) -> Iterable[_Bucket]:
        """Return the buckets that may send a job: of each least served owner, those of its highest priority."""
        if not self._fair_share:
            return self._backlogged
        highest: dict[str, int] = {}
        for bucket in self._backlogged:
            highest[bucket.owner] = max(bucket.priority, highest.get(bucket.owner, bucket.priority))
        owners = self._fair_share.least_served(highest)
        tops = (bucket for bucket in self._backlogged if bucket.priority == highest[bucket.owner])
        return [bucket for bucket in tops if bucket.owner in owners or self._is_urgent(bucket)]

    def _is_urgent(self, bucket: _Bucket) -> bool:
        """Return whether these jobs go ahead of other owners' jobs, as only an admin's may."""
        assert self._fair_share
        return bucket.priority > 0 and self._fair_share.caller_named(bucket.owner).is_admin

    def _charge(self, work: Mapping[str, float]) -> None:
        if self._fair_share:
            self._fair_share.charge(work, {bucket.owner for bucket in self._backlogged})

    def _limit(self, bucket: _Bucket) -> float:
        """Return the in-flight limit per replica: 1.5x the highest concurrency seen, so that batches can grow."""
        if self._graph:
            return self._graph.limit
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
