"""How keys share a queue: the order in which their jobs are sent, and the places that each may take."""

from collections import Counter
from contextlib import suppress

import pytest

from impasto.server.errors import ApiError
from impasto.server.keys import Caller
from impasto.server.protocol import SubmitMsg

CALLERS = {"web-app": Caller("web-app", weight=3), "ops": Caller("ops", is_admin=True)}


@pytest.fixture
def shared(make_pool):
    return lambda **options: make_pool(CALLERS, api_keys="keys.yaml", **{"max_queue_size": 4096} | options).load()


def sent(driver, number=0):
    """Return the owner and the priority of each job that a worker has been sent."""
    specs = [message.spec for message in driver.worker(number).sent if isinstance(message, SubmitMsg)]
    return [(spec.owner, spec.priority) for spec in specs]


def steps_of(attempt):
    return attempt.spec.values["num_inference_steps"]


def work(driver, ticks, reports_progress=True):
    """Let each replica run its jobs in order, ten steps at each tick, and return the steps done for each owner."""
    done, steps = Counter(), Counter()
    for _ in range(ticks):
        driver.now += 2
        for replica in driver.pool.replicas.values():
            job = next(iter(replica.running.values()))  # it fails if the policy leaves a replica idle
            done[job.spec.owner] += 10
            steps[job] += 10
            if steps[job] == steps_of(job):
                driver.finish(job)
            elif reports_progress:
                driver.advance(job, steps[job] / steps_of(job))
    return done


@pytest.mark.parametrize("replicas", [1, 2])
def test_one_job_passes_another_keys_two_hundred(shared, replicas):
    driver = shared(dp_size=replicas)
    driver.submit_many(200, owner="batch")
    (number,) = driver.where(driver.submit(owner="design"))
    assert sent(driver, number) == [("batch", 0)] * 3 + [("design", 1)]


def test_keys_with_few_jobs_stay_out_of_the_batch_of_a_key_with_many(shared):
    driver = shared()
    for job in driver.submit_many(40, owner="batch")[:8]:  # they are seen to run at once, so twelve are sent
        driver.advance(job, 0.1)
    driver.submit_many(4, owner="design")
    driver.submit(owner="web-app")
    specs = [message.spec for message in driver.worker(0).sent if isinstance(message, SubmitMsg)]
    found = Counter((spec.owner, spec.priority, spec.batch_group) for spec in specs)
    assert found == {("batch", 0, 0): 12, ("design", 1, 1): 3, ("design", 0, 0): 1, ("web-app", 1, 1): 1}


def test_many_keys_with_a_job_each_share_a_batch(shared):
    driver = shared()
    for number in range(10):
        driver.submit(owner=f"app-{number}")
    assert [each.spec.batch_group for each in driver.worker(0).sent if isinstance(each, SubmitMsg)] == [0] * 10


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize(("other", "steps", "ratio"), [("design", 10, 1), ("design", 40, 1), ("web-app", 20, 3)])
def test_keys_get_work_done_in_proportion_to_their_weights(shared, replicas, other, steps, ratio):
    driver = shared(dp_size=replicas)
    driver.submit_many(300, owner="batch", steps=10)
    driver.submit_many(4000 // steps, owner=other, steps=steps)
    done = work(driver, 500 // replicas)
    assert done[other] / done["batch"] == pytest.approx(ratio, rel=0.15)


def test_a_graph_is_shared_by_the_time_that_its_jobs_take(shared):
    driver = shared()
    driver.pool.description = {"concurrency": 1, "stages": ["only"]}
    driver.submit_many(200, owner="batch", steps=10)
    driver.submit_many(50, owner="design", steps=50)
    assert [owner for owner, _ in sent(driver)] == ["batch", "batch", "design", "design"]
    done = work(driver, 300, reports_progress=False)
    assert done["design"] / done["batch"] == pytest.approx(1, rel=0.15)


def test_a_graph_gets_enough_jobs_to_fill_its_widest_stage(shared):
    driver = shared()
    driver.pool.description = {"concurrency": 16, "stages": ["chat", "speak"]}
    driver.submit_many(30, owner="batch")
    assert len(sent(driver)) == 18


def test_a_keys_backlog_of_chats_does_not_hold_up_its_transcription(shared):
    driver = shared()
    driver.pool.description = {"concurrency": 16, "stages": ["listen", "chat"]}
    driver.submit_many(30, owner="web-app", task="chat")
    assert driver.where(driver.submit(owner="web-app", task="transcribe")) == [0]


def test_a_key_saves_up_nothing_while_it_is_idle(shared):
    driver = shared()
    driver.submit_many(150, owner="batch", steps=10)
    work(driver, 100)
    driver.submit_many(50, owner="design", steps=10)
    assert work(driver, 40)["batch"] == pytest.approx(200, abs=30)


def test_a_job_that_did_no_work_costs_its_key_nothing(shared):
    driver = shared()
    driver.submit_many(10, owner="batch")
    driver.tasks[driver.submit(owner="design", steps=10**6)].cancel()
    driver.settle()
    assert driver.where(driver.submit(owner="design")) == [0]


def test_priority_orders_a_keys_own_jobs_and_passes_no_other_key(shared):
    driver = shared()
    driver.submit_many(60, owner="design", steps=10)
    ordinary = driver.submit_many(10, owner="batch", steps=10)
    driver.submit_many(60, owner="batch", steps=10, priority=5)
    assert work(driver, 60)["design"] == pytest.approx(300, abs=40)
    assert max(priority for _, priority in sent(driver)) == 1
    assert not any(driver.tasks[job].done() for job in ordinary[3:])


@pytest.mark.parametrize(("owner", "steps"), [("ops", 200), ("batch", 100)])
def test_only_an_admins_priority_passes_other_keys(shared, owner, steps):
    driver = shared()
    driver.submit_many(30, owner="design", steps=10)
    driver.submit_many(30, owner=owner, steps=10, priority=4)
    for _ in range(20):  # as a worker would, run the most urgent job, or else the oldest
        messages = {message.id: message for message in driver.worker(0).sent if isinstance(message, SubmitMsg)}
        driver.now += 2
        driver.finish(max(driver.pool.replicas[0].running.values(), key=lambda job: messages[job.id].spec.priority))
    done = sum(steps_of(job) for job, task in driver.tasks.items() if task.done() and job.spec.owner == owner)
    assert done == pytest.approx(steps, abs=20)


def test_without_named_keys_every_job_goes_to_the_worker_as_it_came(make_pool):
    driver = make_pool().load()
    driver.submit_many(10, priority=-2)
    driver.submit(owner="admin", priority=3)
    assert sent(driver) == [("", -2)] * 10 + [("admin", 3)]


def fill(pool, owner):
    """Take places until one is refused, and return their number."""
    before = pool.unfinished
    with suppress(ApiError):
        while True:
            pool.acquire_slot(owner)
    return pool.unfinished - before


@pytest.mark.parametrize(("capacity", "alone"), [(256, 204), (8, 6), (2, 1)])
def test_a_key_alone_takes_most_places_and_leaves_some(shared, capacity, alone):
    pool = shared(max_queue_size=capacity).pool
    assert fill(pool, "batch") == alone
    with pytest.raises(ApiError, match="this key has its share"):
        pool.acquire_slot("batch")
    assert fill(pool, "design") > 0


def test_a_new_key_finds_a_place_behind_three_that_took_all_they_could(shared):
    pool = shared(max_queue_size=256).pool
    assert all(fill(pool, f"batch-{number}") for number in range(4)) and pool.unfinished <= 256


def test_the_places_of_finished_jobs_pass_to_the_keys_by_weight(shared):
    pool = shared(max_queue_size=256).pool
    held = Counter({owner: fill(pool, owner) for owner in ("batch", "web-app")})
    for owner in ["batch", "web-app"] * 300:
        pool.release_slot(owner)
        held[owner] -= 1
        held.update({each: fill(pool, each) for each in held})
    assert held["web-app"] / held["batch"] == pytest.approx(3, rel=0.1)
