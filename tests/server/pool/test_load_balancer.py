"""Which replica gets a job, and how many jobs a replica gets at once."""

import pytest

from impasto.server.pool.load_balancer import estimate_cost
from impasto.server.protocol import CancelMsg, JobSpec


def test_a_job_goes_to_the_replica_with_the_least_work_left(make_pool):
    driver = make_pool(dp_size=2).load()
    long, shorter = driver.submit(steps=1000), driver.submit(steps=100)
    assert driver.where(long, shorter, driver.submit(steps=1)) == [0, 1, 1]
    driver.advance(long, 0.99)
    assert driver.where(driver.submit(steps=1)) == [0]


def test_jobs_over_the_in_flight_limit_wait_for_whichever_replica_is_free_first(make_pool):
    driver = make_pool(dp_size=2).load()
    *sent, first, second = driver.submit_many(8)
    assert sorted(driver.where(*sent)) == [0, 0, 0, 1, 1, 1] and driver.pool.held == 2
    driver.now += 10
    driver.finish(sent[1])
    assert driver.where(first, second) == [1, None]


def test_a_single_replica_has_no_limit(make_pool):
    driver = make_pool().load()
    assert driver.where(*driver.submit_many(20)) == [0] * 20


@pytest.mark.parametrize("fields", [{"steps": 1}, {"priority": 1}])
def test_a_short_or_urgent_job_does_not_wait_behind_others(make_pool, fields):
    driver = make_pool(dp_size=2).load()
    driver.submit_many(10)
    assert driver.where(driver.submit(**fields)) != [None] and driver.pool.held == 4


def test_waiting_jobs_are_sent_by_priority_and_then_by_cost(make_pool):
    driver = make_pool(dp_size=2)
    jobs = [driver.submit(*fields, stored=True) for fields in ((500, 0), (5, 0), (500, 1))]
    driver.load(0).strand(1)
    assert [message.id for message in driver.worker(0).sent] == [job.id for job in reversed(jobs)]


def test_the_limit_grows_with_the_jobs_that_a_replica_runs_at_once(make_pool):
    driver = make_pool(dp_size=2).load()
    jobs = driver.submit_many(20)
    *two, third = driver.pool.replicas[0].running.values()
    for job in two:
        driver.advance(job, 0.1)
    assert driver.pool.held == 14
    driver.advance(third, 0.1)
    assert [driver.where(*jobs).count(number) for number in (0, 1)] == [4, 4]


@pytest.mark.parametrize(("seconds", "limit"), [(0.9, 4), (1.1, 3)])
def test_the_limit_grows_if_jobs_finish_within_a_second(make_pool, seconds, limit):
    driver = make_pool(dp_size=2).load()
    jobs = driver.submit_many(20)
    driver.now += seconds
    driver.finish(jobs[0])
    assert [len(replica.running) for replica in driver.pool.replicas.values()] == [limit, limit]


def test_cancelled_jobs_leave_no_load_behind(make_pool):
    driver = make_pool(dp_size=2).load()
    jobs = driver.submit_many(8)
    driver.advance(jobs[0], 0.5)
    for job in reversed(jobs):
        driver.tasks[job].cancel()
        driver.settle()
    pool = driver.pool
    assert CancelMsg(jobs[0].id) in driver.worker(0).sent
    assert [replica.load for replica in pool.replicas.values()] == [0, 0]
    assert (pool.held, pool.unfinished, pool.balancer.demand) == (0, 0, 0)


def test_a_cost_follows_the_request_then_its_plan_then_the_model_card():
    plan = {"name": "low", "steps": 12, "score": {"cut": 3}}
    card = {"fields": {"width": 10, "height": 10, "num_inference_steps": 20}, "plans": [plan]}

    def cost(task="image", **values):
        return estimate_cost(JobSpec(task, values), card)

    assert (cost(), cost(width=20, num_outputs_per_prompt=2), cost(speedup=2)) == (2000, 8000, 1000)
    assert (cost(quality="low"), cost("video", seconds=2, fps=4), cost("chat")) == (400, 16000, 1)
    assert cost(width="wide", height=-1) == cost()  # the worker refuses these later
