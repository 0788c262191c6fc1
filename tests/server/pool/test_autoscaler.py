"""When replicas are added and removed."""

from impasto.server.pool.autoscaler import Autoscaler
from impasto.server.protocol import SubmitMsg


def scaling(make_pool, delay, **options):
    """Return a driver, and a function that passes some seconds, runs the autoscaler and counts the replicas."""
    driver = make_pool(**options).load()
    autoscaler = Autoscaler(driver.pool, delay)

    def after(seconds):
        driver.now += seconds
        autoscaler.step()
        driver.settle()
        return {state: count for state, count in driver.pool.replica_counts.items() if count}

    return driver, after


def test_replicas_are_added_once_a_backlog_has_lasted_two_seconds(make_pool):
    driver, after = scaling(make_pool, 60, max_replicas=4)
    driver.submit_many(7)
    assert after(0) == after(1.9) == {"ready": 1}
    assert after(0.2) == after(10) == {"ready": 1, "starting": 2}  # enough for 7 jobs, at 3 each
    driver.submit_many(30)
    assert after(0) == {"ready": 1, "starting": 3}


def test_a_backlog_that_clears_starts_the_wait_again(make_pool):
    driver, after = scaling(make_pool, 60, max_replicas=2)
    jobs = driver.submit_many(4)
    assert after(0) == after(1.5) == {"ready": 1}
    driver.finish(jobs[0])
    after(0)
    driver.submit()
    assert after(0) == after(1.5) == {"ready": 1}


def test_no_replica_is_added_while_the_server_drains(make_pool):
    driver, after = scaling(make_pool, 60, max_replicas=2)
    driver.submit_many(10)
    driver.spawn(driver.pool.drain(1e6))
    assert after(0) == after(10) == {"ready": 1}


def test_spare_replicas_are_removed_after_the_delay_down_to_the_minimum(make_pool):
    driver, after = scaling(make_pool, 60, min_replicas=2, max_replicas=3)
    jobs = driver.submit_many(9)
    after(0), after(2)
    spare = driver.load().worker(2)
    driver.finish(*jobs)
    assert after(59) == {"ready": 3}
    assert after(2) == after(1000) == {"ready": 2} and spare.stopped


def one_leaving(make_pool):
    """Scale up to two replicas, and leave each with one job, which is too little work for two."""
    driver, after = scaling(make_pool, 0, max_replicas=2)
    jobs = driver.submit_many(6)
    after(0), after(2)
    assert driver.load().where(jobs[0], jobs[5]) == [0, 1]
    driver.finish(*jobs[1:5])
    driver.finish(*driver.submit_many(20))  # many quick jobs show that a replica can take far more than two
    assert after(1) == {"ready": 1, "leaving": 1}
    return driver, after, jobs


def test_a_replica_finishes_its_job_before_it_is_removed(make_pool):
    driver, after, jobs = one_leaving(make_pool)
    workers = [driver.worker(0), driver.worker(1)]
    new = driver.submit()
    assert driver.where(new) == [0]
    driver.finish(new)
    assert after(100) == {"ready": 1, "leaving": 1} and not any(worker.stopped for worker in workers)
    driver.finish(jobs[0], jobs[5])
    assert not any(map(driver.error, jobs))
    assert after(1) == {"ready": 1} and [worker.stopped for worker in workers] == [False, True]
    submitted = [message.id for worker in workers for message in worker.sent if isinstance(message, SubmitMsg)]
    assert all(submitted.count(job.id) == 1 for job in jobs)


def test_a_leaving_replica_is_taken_back_in_place_of_a_new_one(make_pool):
    driver, after, _ = one_leaving(make_pool)
    leaving = driver.worker(1)
    driver.submit_many(60)
    after(0)
    assert after(2) == {"ready": 2} and driver.worker(1) is leaving
