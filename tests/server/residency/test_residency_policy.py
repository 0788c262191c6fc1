"""The residency policy, with models that only pretend to load and to work, on a clock that the test sets."""

import math
import random
from collections import Counter, deque

import pytest

from impasto.errors import ModelError
from impasto.server.pool.residency.needs import ModelNeeds, divide
from impasto.server.pool.residency.policy import ModelState, ResidencyPolicy
from impasto.server.protocol import MemoryUse, Survey

TICK = 0.25


class Model:
    """Runs one job at a time, each for a second. Moving in takes `load` seconds, and moving out half a second."""

    def __init__(self, size, devices=("gpu",), sleeps=False, pinned=False, load=4, host=None):
        self.base, self.load = Counter(dict.fromkeys(devices, size)), load
        asleep = Counter(host=host or size) if sleeps else None
        self.state = ModelState(self.base, asleep, self.base if pinned else None, must_load=pinned)
        self.jobs, self.ends_at, self.moved_at = deque(), None, None  # each job is its arrival and its extra memory
        self.waits, self.swaps, self.on_device = [], 0, Counter()

    def needs_for(self, extra):
        return self.base + Counter(dict.fromkeys(self.base, extra))


class Machine:
    def __init__(self, *models, **capacity):
        self.models, self.capacity, self.now = models, capacity, 0.0
        self.policy = ResidencyPolicy([model.state for model in models], capacity, lambda: self.now)

    def submit(self, model, count=1, extra=0):
        model.jobs.extend([(self.now, extra)] * count)

    def run(self, seconds, each_tick=lambda: None):
        for _ in range(round(seconds / TICK)):
            each_tick()
            for model in self.models:
                self.advance(model)
            self.policy.plan()
            for model in self.models:
                self.apply_plan(model)
            used = sum((model.on_device for model in self.models), Counter())
            assert all(used[name] <= size for name, size in self.capacity.items()), used
            self.now += TICK

    def serve(self, *models):
        for model in models:
            self.submit(model)
            self.run(60)

    def advance(self, model):
        state = model.state
        if model.ends_at is not None and model.ends_at <= self.now:
            model.ends_at = None
            model.jobs.popleft()
        if state.target and model.moved_at <= self.now:
            model.moved_at = None
            self.policy.finish(state, state.target)
        state.has_jobs, state.is_running = bool(model.jobs), model.ends_at is not None
        state.needs = model.needs_for(max((extra for _, extra in model.jobs), default=0))

    def apply_plan(self, model):
        """Start a move or a job, and work out what the model really takes, apart from the policy's own accounts."""
        state = model.state
        if state.target and model.moved_at is None:
            assert model.ends_at is None
            model.moved_at = self.now + (model.load if state.target == "resident" else 0.5)
            model.swaps += state.target == "resident"
        is_open = state.is_in_place and not state.is_closed and model.ends_at is None
        if is_open and model.jobs and model.needs_for(model.jobs[0][1]) <= state.held:
            model.ends_at = self.now + 1
            model.waits.append(self.now - model.jobs[0][0])
        places = {state.residency, state.target}
        resident = model.needs_for(model.jobs[0][1] if model.ends_at else 0)
        model.on_device = resident if "resident" in places else Counter()
        model.on_device |= state.needs_asleep if "asleep" in places else Counter()

    @property
    def places(self):
        return [model.state.residency for model in self.models]


def test_the_least_recently_used_leaves_and_those_that_fit_stay():
    machine = Machine(a := Model(10), b := Model(10), c := Model(10), gpu=24)
    machine.serve(a, b, a, c)
    assert (machine.places, a.swaps) == (["resident", "unloaded", "resident"], 1)


def test_no_model_leaves_that_can_be_spared():
    machine = Machine(small := Model(2), large := Model(18), other := Model(18), far := Model(20, ["far"]), gpu=24)
    machine.serve(far, small, large, other)
    assert machine.places == ["resident", "unloaded", "resident", "resident"]


def test_models_sleep_while_the_host_has_room_and_the_oldest_sleeper_makes_way():
    models = [Model(20, sleeps=True) for _ in range(4)]
    machine = Machine(*models, gpu=24, host=45)
    machine.serve(*models[:3])
    assert machine.places == ["asleep", "asleep", "resident", "unloaded"]
    machine.serve(models[3])
    assert machine.places == ["unloaded", "asleep", "asleep", "resident"]


def test_a_pinned_model_stays_and_gives_back_only_what_its_large_jobs_took():
    machine = Machine(pinned := Model(8, pinned=True), a := Model(12), b := Model(12), gpu=24)
    machine.serve(a, b)
    machine.submit(pinned, 1000, extra=10)
    machine.run(30)
    assert machine.places == ["resident", "unloaded", "unloaded"]
    machine.serve(a)
    assert (len(a.waits), pinned.swaps) == (2, 1)


def test_a_backlog_keeps_the_device_for_twice_the_cost_of_both_swaps():
    machine = Machine(a := Model(20, load=9.5), b := Model(20, load=4.5), gpu=24)
    machine.serve(a, b, a, b)
    machine.submit(a, 1000)
    machine.run(12)
    machine.serve(b)
    assert len(a.waits) - 2 >= 30
    assert 30 <= b.waits[-1] <= 30 + 1 + 0.5 + 4.5  # the turn, the job that had begun, and the swap


def test_a_more_urgent_job_shortens_the_turn_and_goes_first():
    machine = Machine(a := Model(20), b := Model(20), urgent := Model(20), gpu=24)
    machine.serve(a, b, urgent, b)
    machine.submit(a, 1000)
    machine.run(5)
    machine.submit(b)
    machine.run(1)
    urgent.state.priority = 1
    machine.serve(urgent)
    assert urgent.waits[-1] <= 18 / 4 + 1 + 4.5 < b.waits[-1]


def test_clients_that_wait_for_each_reply_do_not_cause_a_swap_each():
    machine = Machine(a := Model(20), b := Model(20), gpu=24)
    machine.run(600, lambda: [machine.submit(m) for m in (a, b) if not m.jobs and machine.now % 1 == 0.5])
    assert a.swaps + b.swaps <= 600 / 18 and min(len(a.waits), len(b.waits)) > 100


def test_a_job_that_is_cancelled_while_the_other_model_empties_causes_no_swap():
    machine = Machine(a := Model(20), b := Model(20), gpu=24)
    machine.serve(a)
    machine.submit(a, 5)
    machine.run(TICK)
    machine.submit(b)
    machine.run(TICK)
    assert a.state.is_closed
    b.jobs.clear()
    machine.run(10)
    assert (machine.places, len(a.waits), a.swaps) == (["resident", "unloaded"], 6, 1)


def test_another_replica_takes_room_only_from_an_idle_model():
    machine = Machine(a := Model(1), b := Model(1), gpu=2)
    machine.serve(a, b)
    a.state.optional_needs = Counter(gpu=2)
    machine.submit(b, 20)
    machine.run(19)
    assert a.state.held["gpu"] == 1
    machine.run(10)
    assert (a.state.held["gpu"], machine.places) == (2, ["resident", "unloaded"])


@pytest.mark.parametrize("seed", range(20))
def test_any_load_stays_within_capacity_starves_nobody_and_seldom_swaps(seed):
    draw, seconds = random.Random(seed), 400
    gpus, pinned = ["x", "y", "z"][: draw.randint(1, 3)], [Model(4, ["x"], pinned=True)] * draw.randint(0, 1)
    models = [
        Model(draw.randint(2, 14), draw.sample(gpus, draw.randint(1, len(gpus))), draw.random() < 0.6, load=2)
        for _ in range(draw.randint(2, 5))
    ]
    machine = Machine(*pinned, *models, **dict.fromkeys(gpus, 24), host=draw.choice([0, 15, 100]))
    rates = {model: draw.choice([0.005, 0.05, 1]) for model in machine.models}
    longest = 0

    def arrive():
        nonlocal longest
        for model, rate in rates.items():
            if draw.random() < rate and len(model.jobs) < 2:
                machine.submit(model, extra=draw.choice([0, 0, 0, 6]))
            if model.jobs and model.ends_at is None and draw.random() < 0.002:
                model.jobs.pop()
            longest = max(longest, machine.now - model.jobs[0][0] if model.jobs else 0)

    machine.run(seconds, arrive)
    turn, swap = 2 * (2.5 + 2.5), 1 + 2.5 + 1
    assert longest <= 2 * len(machine.models) * (turn + swap)
    # A model that has jobs leaves only after a whole turn, and an idle one after a quarter of both swaps.
    assert all(model.swaps <= (seconds / turn if rates[model] == 1 else len(model.waits) + 2) for model in models)
    assert all(model.swaps == 1 for model in pinned)
    machine.run(200)
    assert not any(model.jobs for model in machine.models)


def needs_of(weights, devices=(["cuda:0"],), pinned=False, **use):
    needs = ModelNeeds(Survey(list(devices), MemoryUse([weights], **use)), len(devices), pinned)
    needs.is_measured = True
    return needs


@pytest.mark.parametrize("seed", range(20))
def test_shares_never_part_models_that_fit_together(seed):
    draw = random.Random(seed)
    models = [needs_of(draw.randint(100, 1500), working=draw.randint(1, 300), batch=2000) for _ in range(5)]
    divide({"cuda:0": 2400}, models)
    for mask in range(2 ** len(models)):
        chosen = [model for index, model in enumerate(models) if mask >> index & 1]
        if sum(model.use.weights[0] + model.use.working for model in chosen) <= 2400:
            assert sum(model.use.weights[0] + model.share for model in chosen) <= 2400


def test_a_model_that_is_always_alone_batches_in_all_that_a_pinned_one_leaves():
    pinned, a, b = needs_of(400, pinned=True), *(needs_of(1200, working=100, batch=10**6) for _ in "ab")
    divide({"cuda:0": 2400}, [pinned, a, b])
    assert (a.device_bytes(0), pinned.device_bytes(0)) == (2000, 2400)
    assert a.share == 100 + math.floor(700 * 1300 / 1700)


def test_a_pinned_model_does_not_batch_in_what_a_neighbour_has_saved_by_offloading():
    pinned, other = needs_of(1000, pinned=True, working=100, batch=10**6), needs_of(2000, working=100)
    other.use = MemoryUse([300], working=100, host=1700)
    divide({"cuda:0": 2400}, [pinned, other])
    assert (pinned.share, other.device_bytes(0)) == (100, 1300)


def test_a_pinned_model_batches_beside_a_graph_once_that_is_measured():
    pinned, graph = needs_of(1000, pinned=True, working=100, batch=500), needs_of(None)
    divide(capacity := {"cuda:0": 2400, "host": 4000}, [pinned, graph])
    assert pinned.share == 100
    graph.use = MemoryUse([200])
    divide(capacity, [pinned, graph])
    assert pinned.share == 500


def test_every_replica_and_every_load_chooses_offload_for_the_same_memory():
    pinned, model = needs_of(1000, [["cuda:1"]], pinned=True), needs_of(2000, [["cuda:0"], ["cuda:1"]])
    divide(capacity := {"cuda:0": 2400, "cuda:1": 2400}, [pinned, model])
    assert model.offload_bytes == 1400
    divide(capacity, [model])
    assert (model.offload_bytes, model.device_bytes(1)) == (1400, 2400)


def test_replicas_on_one_device_divide_it_and_may_be_too_many_for_it():
    model = needs_of(600, [["cpu"]] * 2)
    divide({"cpu": 1000, "host": 4000}, [model])
    assert model.device_bytes(0) == 500
    with pytest.raises(ModelError, match=r"needs 1\.2 kB of cpu memory, and has 1\.0 kB; raise --cap"):
        model.check(model.ceiling, {"cpu": "--cap"})
