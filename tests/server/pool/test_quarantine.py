"""Where the router retries jobs that were running when a worker died."""

import pytest

from impasto.server.errors import WorkerDiedError

KILLED, CRASHED = -9, 7  # exit statuses


def retry(driver, deaths, status=KILLED, replica=0):
    """Submit a job again, as `JobManager` does after a death."""
    return driver.submit(stored=True, deaths=deaths, last_death=WorkerDiedError(status, False, replica=replica))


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


def test_after_two_deaths_a_job_runs_alone(make_pool):
    driver = make_pool().load()
    earlier, again, later = driver.submit(), retry(driver, 2), driver.submit()
    assert driver.where(earlier, again, later) == [0, None, None]
    driver.finish(earlier)
    assert driver.where(again, later) == [0, None]
    driver.finish(again)
    assert driver.where(later) == [0]


def test_at_most_half_of_the_replicas_are_in_quarantine(make_pool):
    driver = make_pool(dp_size=4).load()
    router = driver.pool.router
    retries = [retry(driver, 2, replica=number) for number in range(4)]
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
