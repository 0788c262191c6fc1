"""When a worker counts as stuck, and when one that is busy with cancelled work is replaced. Loading takes 60 s."""

import pytest

from impasto.server.errors import WorkerDiedError
from impasto.server.pool.suspicion import Suspicion
from impasto.server.protocol import AdmitMsg, JobSpec


def probe(driver, number=0, **status):
    """Let the worker give this status, and return whether it is killed for it."""
    worker = driver.worker(number)
    worker.stats, worker.killed = status, False
    driver.wait(1)
    return worker.killed


def abandon(driver):
    """Cancel a job that then stays on the device."""
    driver.running(job := driver.submit())
    driver.tasks[job].cancel()
    driver.settle()


@pytest.mark.parametrize(
    ("status", "is_replaced"),
    [
        ({"abandoned": 59}, False),
        ({"abandoned": 61}, True),
        ({"abandoned": 61, "invested": 100}, False),
        ({"abandoned": 161, "invested": 100}, True),
        ({"abandoned": 61, "seconds": 70, "expected": 100}, False),
        ({"abandoned": 61, "seconds": 70, "expected": 500}, True),
        ({"abandoned": 61, "seconds": 70, "expected": 50}, True),
        ({"seconds": 1000}, False),
    ],
)
def test_a_worker_is_replaced_only_if_that_costs_less_than_waiting(make_pool, status, is_replaced):
    driver = make_pool().load()
    abandon(driver)
    assert probe(driver, **status) == is_replaced


def test_jobs_wait_for_a_replacement_with_no_suspicion_unless_it_cannot_load(make_pool):
    driver = make_pool().load()
    job = driver.submit()
    abandon(driver)
    driver.running(job)
    assert probe(driver, abandoned=61)
    held = driver.submit()
    driver.kill(0)
    late = driver.submit()
    assert job.suspicion == Suspicion() and driver.pool.can_retry and driver.pool.health() == "restarting"
    assert not driver.tasks[held].done() and not driver.tasks[late].done()
    assert (driver.pool.deaths, driver.pool.replacements) == (0, 1)
    driver.strand(0)
    assert {driver.error(each).code for each in (held, late, driver.submit())} == {"restarting"}


def test_replacements_take_a_fifth_of_the_time_at_most(make_pool):
    driver = make_pool().load()
    abandon(driver)
    assert probe(driver, abandoned=61)
    driver.kill(0)
    abandon(driver.load())
    assert [probe(driver, abandoned=61) for _ in range(240)] == [False] * 239 + [True]


@pytest.mark.parametrize("has_bystander", [False, True])
def test_a_silent_worker_is_replaced_if_it_last_ran_only_cancelled_work(make_pool, has_bystander):
    driver = make_pool().load()
    job, bystander = driver.submit_many(2)
    driver.running(job, *[bystander] * has_bystander)
    (worker := driver.worker(0)).frozen = True
    driver.wait(100)
    driver.tasks[job].cancel()
    driver.wait(58)
    assert not worker.killed
    driver.wait(3)
    assert worker.killed != has_bystander


def test_a_pause_of_the_host_is_no_silence(make_pool):
    driver = make_pool().load()
    driver.submit()
    driver.worker(0).frozen = True
    driver.wait(1)
    driver.now += 600
    driver.settle()
    assert driver.pool.health() == "ok"


def test_neither_a_query_nor_a_suspect_goes_to_a_silent_worker(make_pool):
    driver = make_pool(dp_size=2).load()
    driver.worker(0).frozen = True
    driver.wait(31)
    fields = {"suspicion": Suspicion(deaths=2), "last_death": WorkerDiedError(-9, False, replica=0)}
    assert driver.where(driver.submit(stored=True, **fields)) == [1]
    driver.worker(1).frozen = True
    driver.wait(31)
    assert driver.spawn(driver.pool.query(lambda id: AdmitMsg(id, JobSpec("video", {})))).exception().code == "stuck"


def test_jobs_avoid_a_replica_that_is_busy_with_cancelled_work(make_pool):
    driver = make_pool(dp_size=2).load()
    abandon(driver)
    probe(driver, abandoned=5)
    assert driver.where(*driver.submit_many(2)) == [1, 1]
    driver.running()
    probe(driver)
    assert driver.where(driver.submit()) == [0]


@pytest.mark.parametrize(
    ("seconds", "expected", "health"),
    [(29, 0.1, "ok"), (31, 0.1, "stuck"), (900, 100, "ok"), (1001, 100, "stuck"), (1001, None, "ok")],
)
def test_a_call_is_stuck_only_when_it_is_far_longer_than_expected(make_pool, seconds, expected, health):
    driver = make_pool().load()
    driver.submit()
    assert not probe(driver, seconds=seconds, expected=expected) and driver.pool.health() == health
    probe(driver)
    assert driver.pool.health() == "ok"


def test_health_is_ok_while_one_replica_answers(make_pool):
    driver = make_pool(dp_size=2).load()
    for number, health in enumerate(("ok", "stuck")):
        driver.worker(number).frozen = True
        driver.wait(31)
        assert driver.pool.health() == health and [each.number for each in driver.pool.stuck] == [*range(number + 1)]
    job = driver.submit()
    driver.worker(1).frozen = False
    driver.worker(1).answer()
    driver.settle()
    assert driver.pool.health() == "ok" and driver.where(job) == [1]
