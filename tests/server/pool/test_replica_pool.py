"""The pool's states: opening, a full queue, lost and stalled replicas, sleep and draining."""

import pytest

from impasto.server.errors import ApiError
from impasto.server.protocol import CancelMsg, SleepMsg, StageDiedMsg, StagesMsg, WakeMsg


def test_the_server_opens_once_every_replica_is_ready_or_stranded(make_pool):
    driver = make_pool(dp_size=3).load(0, 1)
    assert driver.pool.state == driver.error(driver.submit()).code == "loading"
    driver.strand(2)
    assert (driver.pool.state, driver.pool.replica_counts) == (
        "ok",
        {"ready": 2, "starting": 1, "leaving": 0, "stuck": 0},
    )


def test_a_full_queue_suggests_a_retry_after_the_usual_time_between_jobs(make_pool):
    driver = make_pool(max_queue_size=1).load()
    for _ in range(30):
        driver.now += 1000  # idle time does not count
        job = driver.submit()
        driver.now += 20
        driver.finish(job)
    driver.submit()
    with pytest.raises(ApiError) as caught:
        driver.pool.acquire_slot()
    assert (caught.value.status, caught.value.retry_after) == (429, 20)


def test_clients_wait_for_a_restart_until_no_replica_can_load(make_pool):
    driver = make_pool(dp_size=2).load()
    *sent, waiting, stored = *driver.submit_many(7), driver.submit(stored=True)
    driver.kill(0), driver.kill(1), driver.strand(0)
    assert {driver.error(job).code for job in sent} == {"worker_died"}
    assert driver.pool.can_retry and not driver.tasks[waiting].done()
    driver.strand(1)
    assert driver.error(waiting).code == "restarting" and not driver.pool.can_retry
    assert driver.load(1).where(stored) == [1]


def test_a_dead_stage_fails_the_jobs_and_is_no_worker_death(make_pool):
    driver = make_pool().load()
    job, replica = driver.submit(), driver.pool.replicas[0]
    replica.on_message(StageDiedMsg(["think"], ["think"], 3))
    driver.settle()
    assert "stage think died" in str(driver.error(job)) and driver.worker(0).sent[-1] == CancelMsg(job.id)
    assert (driver.pool.state, driver.pool.deaths) == ("restarting", 0)
    replica.on_message(StagesMsg([]))
    assert driver.pool.state == "ok"


@pytest.mark.parametrize("sign_of_life", ["batch_sizes", "pauses", "progress"])
def test_a_worker_is_killed_when_it_makes_no_steps_and_not_while_it_does(make_pool, sign_of_life):
    driver = make_pool(stall_timeout=5).load()
    job, worker = driver.submit(), driver.worker(0)
    for step in range(10):
        if sign_of_life == "progress":
            driver.advance(job, step / 10)
        else:
            worker.stats = {sign_of_life: step}
        driver.wait(4)
    assert not worker.killed
    driver.wait(2)
    assert worker.killed


def test_an_idle_worker_is_killed_only_if_it_leaves_a_query_unanswered(make_pool):
    driver = make_pool(stall_timeout=5).load()
    worker = driver.worker(0)
    driver.wait(20)
    worker.frozen = True
    driver.wait(5)
    assert not worker.killed
    driver.wait(1)
    assert worker.killed


def test_sleep_waits_for_queued_jobs_and_holds_new_ones(make_pool):
    driver = make_pool(dp_size=2).load()
    jobs = driver.submit_many(8)
    sleeping, late = driver.spawn(driver.pool.sleep()), driver.submit(stored=True)
    assert driver.error(driver.submit()).code == "asleep"
    driver.finish(*jobs[:-1])
    assert not sleeping.done()
    driver.finish(jobs[-1])
    assert sleeping.done() and driver.where(late) == [None]
    assert all(isinstance(driver.worker(number).sent[-1], SleepMsg) for number in (0, 1))
    driver.spawn(driver.pool.wake())
    assert driver.pool.state == "ok" and driver.where(late) != [None]


def test_a_worker_that_restarts_while_the_server_sleeps_is_put_to_sleep(make_pool):
    driver = make_pool().load()
    driver.spawn(driver.pool.sleep())
    driver.kill(0)
    driver.load().spawn(driver.pool.wake())
    assert list(map(type, driver.worker(0).sent)) == [SleepMsg, SleepMsg, WakeMsg]


def test_draining_refuses_new_jobs_and_waits_for_the_others(make_pool):
    driver = make_pool().load()
    job, draining = driver.submit(), driver.spawn(driver.pool.drain(1e6))
    assert driver.error(driver.submit()).code == "draining" and not draining.done()
    driver.finish(job)
    assert draining.done()
