"""Where the router retries jobs that were running when a worker died."""

import pytest

from impasto.server.errors import WorkerDiedError
from impasto.server.pool.suspicion import Suspicion, count_server_death
from impasto.server.protocol import ClearMsg, SubmitMsg

KILLED, CRASHED = -9, 7  # exit statuses


def retry(driver, deaths, status=KILLED, replica=0, **fields):
    """Submit a job again, as `JobManager` does after it has shared so many deaths with other jobs."""
    suspicion, death = Suspicion(deaths=deaths, shared_deaths=deaths), WorkerDiedError(status, False, replica=replica)
    return driver.submit(stored=True, suspicion=suspicion, last_death=death, **fields)


def again(driver, attempt):
    fields = {"suspicion": attempt.suspicion, "last_death": driver.error(attempt), "priority": attempt.spec.priority}
    return driver.submit(stored=True, **fields)


@pytest.mark.parametrize(("count", "status", "http_status"), [(1, CRASHED, 500), (1, KILLED, 503), (2, CRASHED, 503)])
def test_only_a_job_that_was_alone_at_a_crash_is_at_fault(make_pool, count, status, http_status):
    driver = make_pool().load()
    jobs = driver.submit_many(count)
    driver.kill(0, status)
    assert {(driver.error(job).code, driver.error(job).status) for job in jobs} == {("worker_died", http_status)}


def test_after_one_kill_a_job_goes_to_the_front_of_the_ordinary_queue(make_pool):
    driver = make_pool(dp_size=2).load()
    *sent, waiting = driver.submit_many(7)
    again = retry(driver, 1)
    driver.now += 10
    driver.finish(sent[1])
    assert driver.where(again, waiting) == [1, None]


def test_a_job_that_may_have_crashed_a_worker_is_kept_from_the_last_replica(make_pool):
    driver = make_pool(dp_size=2).load()
    driver.kill(0, CRASHED)
    again = retry(driver, 1, CRASHED)
    assert driver.where(again, driver.submit()) == [None, 1]
    driver.load(0)
    assert driver.where(again) == [0]


def test_a_single_worker_runs_one_retry_at_a_time_beside_new_jobs(make_pool):
    driver = make_pool().load()
    first, second = retry(driver, 1), retry(driver, 1)
    assert driver.where(first, second, driver.submit()) == [0, None, 0]
    driver.finish(first)
    assert driver.where(second) == [0]


def test_only_running_jobs_are_suspected_and_the_rest_go_on_by_priority_and_age(make_pool):
    driver = make_pool().load()
    jobs = [*driver.submit_many(40), driver.submit(priority=1)]
    for _ in range(2):
        driver.running(jobs[0])
        driver.kill(0)
        jobs = [again(driver, job) for job in jobs]
        driver.worker(0).sent.clear()
        driver.load()
        expected = [SubmitMsg(job.id, job.spec, job is jobs[0]) for job in (jobs[0], jobs[-1], *jobs[1:-1])]
        assert driver.worker(0).sent == expected
    assert [job.suspicion.strikes for job in jobs] == [2] + [0] * 40


def test_a_cancelled_job_that_still_runs_shares_the_blame(make_pool):
    driver = make_pool().load()
    cancelled, bystander = driver.submit_many(2)
    driver.running(cancelled, bystander)
    driver.tasks[cancelled].cancel()
    driver.settle()
    driver.kill(0, CRASHED)
    assert (driver.error(bystander).status, bystander.suspicion.strikes) == (503, 0)


def test_retries_go_by_priority_and_then_by_cost(make_pool):
    driver = make_pool().load()
    driver.kill(0)
    long, short, urgent = retry(driver, 2, steps=900), retry(driver, 2), retry(driver, 2, steps=900, priority=1)
    driver.load()
    assert driver.where(urgent, short, long, driver.submit()) == [0, None, None, 0]
    driver.finish(urgent)
    assert driver.where(short, long) == [0, None]


def test_a_job_is_cleared_when_it_gets_further_than_ever(make_pool):
    driver = make_pool().load()
    job = driver.submit(stored=True)
    for done in range(1, 9):
        driver.running(job)
        driver.advance(job, done / 10)
        driver.kill(0)
        job = again(driver, job)
        driver.load()
    waiting = retry(driver, 1)
    driver.advance(job, 0.8)
    assert (job.suspicion.strikes, driver.where(waiting)) == (1, [None])
    driver.advance(job, 0.9)
    assert (job.suspicion.strikes, driver.where(waiting)) == (0, [0]) and ClearMsg(job.id) in driver.worker(0).sent


@pytest.mark.parametrize(("deaths", "seconds"), [(3, 10), (5, 160)])
def test_after_three_shared_deaths_a_job_runs_alone_for_a_while(make_pool, deaths, seconds):
    driver = make_pool().load()
    earlier, suspect, later = driver.submit(), retry(driver, deaths), driver.submit()
    assert driver.where(earlier, suspect, later) == [0, None, None]
    driver.finish(earlier)
    driver.wait(seconds - 1)
    assert driver.where(suspect, later) == [0, None]
    driver.wait(1)
    assert driver.where(suspect, later) == [0, 0]


@pytest.mark.parametrize("status", [KILLED, CRASHED])
def test_a_job_that_kills_before_it_is_reported_as_running_is_found_at_fault_all_the_same(make_pool, status):
    driver = make_pool().load()
    poison = driver.submit(stored=True)
    for _ in range(20):
        bystander = driver.submit(stored=True)  # a new one each time, as on a busy server
        if driver.where(bystander) == [0]:
            driver.running(bystander)
        driver.kill(0, status)
        driver.tasks[bystander].cancel()
        if poison.suspicion.is_at_fault:
            break
        poison = again(driver, poison)
        driver.load()
    assert poison.suspicion.is_at_fault


@pytest.mark.parametrize("bystander_gets_further", [True, False])
def test_a_job_that_kills_the_whole_server_is_found_beside_the_jobs_of_other_workers(bystander_gets_further):
    poison, bystander = Suspicion(), Suspicion()
    for death in range(1, 9):  # three shared deaths, and then five kills
        assert not poison.is_at_fault
        poison.running = bystander.running = True
        bystander.advance(death / 10 * bystander_gets_further)
        count_server_death([poison, bystander, waiting := Suspicion()])
        assert (bystander.strikes, waiting.deaths) == (0, 0)
    assert poison.is_at_fault == bystander_gets_further


def test_at_most_half_of_the_replicas_are_in_quarantine(make_pool):
    driver = make_pool(dp_size=4).load()
    router = driver.pool.router
    retries = [retry(driver, 3, replica=number) for number in range(4)]
    assert driver.where(*retries) == [0, 1, None, None] and router.queued == 2
    assert set(driver.where(*driver.submit_many(4))) == {2, 3}
    driver.finish(*retries)
    assert len(router.balancer.accepting) == 4


def test_quarantine_moves_off_a_replica_that_cannot_restart(make_pool):
    driver = make_pool(dp_size=2).load()
    driver.kill(0)
    again = retry(driver, 2)
    assert driver.where(again) == [None]
    driver.strand(0)
    assert driver.where(again) == [1]
