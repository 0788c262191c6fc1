"""The request scheduler and the batch size tuner, on made-up times."""

from collections import Counter

import pytest

from impasto.engine.batching.size_tuner import BatchSizeTuner
from impasto.engine.scheduler import RequestScheduler


def run(scheduler, seconds, count):
    """The device time that each task gets in `count` steps, when its calls take `seconds[task]`."""
    used = Counter()
    for _ in range(count):
        task = scheduler.schedule()[0]
        scheduler.charge([task], seconds[task])
        used[task] += seconds[task]
    return used


def test_an_image_gets_as_much_time_as_a_video_behind_a_queue_of_videos():
    scheduler, videos = RequestScheduler(32), [f"video {i}" for i in range(100)]
    for video in videos:
        scheduler.add(video, 0, "long")
    seconds = dict.fromkeys(videos, 10.0) | {"image": 0.1}
    run(scheduler, seconds, 7)
    scheduler.add("image", 0, "short")
    used = run(scheduler, seconds, 2000)
    assert used.keys() == {"video 0", "video 1", "image"}
    assert used["image"] == pytest.approx(used["video 0"], rel=0.15)


def test_each_level_of_priority_doubles_the_share_and_none_starves():
    scheduler = RequestScheduler(1)
    for priority in (-5, 0, 2):
        scheduler.add(priority, priority, None)
    used = run(scheduler, {-5: 1, 0: 1, 2: 1}, 1610)
    assert used == {-5: 10, 0: 320, 2: 1280}


def test_a_stream_of_urgent_tasks_starves_nobody():
    scheduler, served = RequestScheduler(1), Counter()
    scheduler.add("old", -1, None)
    for new_task in range(500):
        scheduler.add(new_task, 3, None)
        task = scheduler.schedule()[0]
        scheduler.charge([task], 1)
        served[task] += 1
        if task != "old" and served[task] == 2:
            scheduler.remove(task)
    assert served["old"] > 5


def run_offloaded(scheduler, weights, count, seconds=1.0, arrive=lambda step: None):
    """The tasks that run in `count` steps, and the number of uploads, when one of the `weights` fits at a time."""
    ran, loaded = [], [None]
    for step in range(count):
        arrive(step)
        ran.append(scheduler.pick(scheduler.schedule(), lambda task: weights(task) != loaded[-1]))
        scheduler.charge(ran[-1:], seconds)
        loaded.extend({weights(ran[-1])} - {loaded[-1]})
    return ran, len(loaded) - 1


def test_resident_weights_go_first_and_the_shares_stay_equal():
    scheduler = RequestScheduler(1)
    for task in "ab":
        scheduler.add(task, 0, task)
    ran, uploads = run_offloaded(scheduler, lambda task: task, 1000)
    assert uploads <= 1000 / 20 + 1
    assert ran.count("a") == pytest.approx(500, abs=11)


def test_a_stream_of_new_tasks_on_the_resident_weights_starves_nobody():
    scheduler = RequestScheduler(1)
    scheduler.add(0, 0, "resident")
    scheduler.add("old", 0, "offloaded")

    def replace_the_last(step):
        if step % 3 == 0:
            scheduler.remove(step)
            scheduler.add(step + 3, 0, "resident")

    ran, _ = run_offloaded(scheduler, lambda task: task == "old", 240, arrive=replace_the_last)
    # It waits 10 steps, after the 15 in which new tasks make up the 10 that it had from them.
    assert all("old" in ran[start : start + 30] for start in range(210))


def test_an_urgent_task_does_not_wait_for_resident_weights():
    scheduler = RequestScheduler(1)
    scheduler.add("slow", 0, None)
    scheduler.add("urgent", 1, None)
    assert scheduler.pick(scheduler.schedule(), lambda task: task == "urgent") == "urgent"


def test_a_queue_is_admitted_in_order_and_admits_more_for_larger_batches():
    scheduler = RequestScheduler(8)
    for task in range(20):
        scheduler.add(task, 0, None)
    assert scheduler.schedule() == [0, 1]
    scheduler.set_batch_size(0, 4)
    scheduler.remove(3)
    assert scheduler.schedule() == [0, 1, 2, 4, 5, 6, 7, 8]
    for task in {*range(20)} - {3}:
        scheduler.remove(task)
    assert (scheduler.num_running, scheduler.num_waiting, scheduler._queues) == (0, 0, {})


def test_the_device_holds_a_bounded_number_whatever_their_kinds():
    scheduler = RequestScheduler(1)
    for task in range(100):
        scheduler.add(task, 1 if task == 99 else 0, task)
    assert sorted(scheduler.schedule()) == [*range(23), 99]
    scheduler.add("urgent", 2, 0)
    assert "urgent" in scheduler.schedule()


def test_full_queues_leave_room_for_a_short_job():
    scheduler = RequestScheduler(32)
    for task in range(200):
        scheduler.add(task, 0, task % 2)
    for task in scheduler.schedule():
        scheduler.set_batch_size(task, 32)
    assert len(scheduler.schedule()) == 64
    scheduler.add("short", 0, "short")
    assert len(scheduler.schedule()) == 65 and "short" in scheduler.schedule()


def test_a_task_that_never_fits_is_given_up_and_holds_up_no_short_job():
    scheduler = RequestScheduler(32)
    for task in range(12):
        scheduler.add(task, 0, task)
    scheduler.schedule()
    assert scheduler.requeue_after_oom(0) and 0 not in scheduler.schedule()
    scheduler.add("urgent", 1, None)
    assert "urgent" in scheduler.schedule()
    for task in (*range(1, 10), "urgent"):
        scheduler.finish(task)
    assert 0 in scheduler.schedule() and scheduler.requeue_after_oom(0)
    scheduler.finish(10)
    assert 0 in scheduler.schedule() and not scheduler.requeue_after_oom(0)
    scheduler.remove(0)
    for task in range(20, 40):
        scheduler.add(task, 0, task)
    assert len(scheduler.schedule()) == 21


def test_waiting_ten_seconds_is_worth_one_level_of_priority_at_admission():
    def admitted_first(seconds_later):
        now = [0.0]
        scheduler = RequestScheduler(1, clock=lambda: now[0])
        for task in range(24):  # as many as the device holds
            scheduler.add(task, 1, task)
        scheduler.schedule()
        scheduler.add("early", 0, "early")
        now[0] += seconds_later
        scheduler.add("urgent", 1, "urgent")
        scheduler.remove(0)
        return {"early", "urgent"} & set(scheduler.schedule())

    assert admitted_first(seconds_later=9) == {"urgent"}
    assert admitted_first(seconds_later=11) == {"early"}


def usual_size(tuner, seconds, steps=200):
    sizes = []
    for _ in range(steps):
        sizes.append(tuner.limit)
        tuner.record_time(tuner.limit, seconds(tuner.limit))
    return Counter(sizes).most_common(1)[0][0]


@pytest.mark.parametrize(
    ("seconds", "max_size", "size"),
    [
        (lambda n: 0.02 + 0.0001 * n, 32, 32),  # all overhead
        (lambda n: 0.02 + 0.0001 * n, 6, 6),
        (lambda n: 0.1 * n, 32, 1),  # a full device
        (lambda n: 0.02 + 0.002 * n * (1 if n <= 8 else 3), 32, 8),  # past its caches
        (lambda n: 5.0, 32, 1),  # too long to wait for
    ],
)
def test_batches_grow_while_that_pays(seconds, max_size, size):
    assert usual_size(BatchSizeTuner(max_size, 2), seconds) == size


def test_batch_sizes_are_measured_again_after_a_slow_period():
    tuner = BatchSizeTuner(32, 2)
    assert usual_size(tuner, lambda n: 0.02 * n * n, steps=20) == 1
    assert usual_size(tuner, lambda n: 0.02 + 0.0001 * n) == 32


@pytest.mark.parametrize("slow_batches", [4, 10, 20])
def test_a_slow_start_holds_batches_back_for_about_as_long_again(slow_batches):
    tuner = BatchSizeTuner(32, 2)
    assert usual_size(tuner, lambda n: 0.02 * n * n, steps=slow_batches) <= 2
    usual_size(tuner, lambda n: 0.02 + 0.0001 * n, steps=slow_batches + 6)
    assert tuner.limit == 32


def test_batches_stay_under_what_ran_out_of_memory():
    tuner = BatchSizeTuner(32, 2)
    usual_size(tuner, lambda n: 0.02)
    tuner.record_oom(12)
    assert usual_size(tuner, lambda n: 0.02) == 8


def test_a_task_starts_once_memory_is_released_though_no_other_has_ended():
    released = []
    scheduler = RequestScheduler(1, fits=lambda task, beside: not beside or bool(released))
    for task in ("long", "short"):
        scheduler.add(task, 0, task)
    assert scheduler.schedule() == ["long"]
    released.append("a finished output")
    assert scheduler.schedule() == ["long", "short"]


def test_a_task_that_lacks_memory_is_overtaken_only_while_earlier_ones_delay_it():
    sizes = {"long": 5, "large": 9, "small": 2, "later": 2}
    scheduler = RequestScheduler(1, fits=lambda task, beside: sum(sizes[each] for each in (task, *beside)) <= 10)
    for task in ("long", "large", "small"):
        scheduler.add(task, 0, task)
    assert set(scheduler.schedule()) == {"long", "small"}
    scheduler.finish("long")
    scheduler.add("later", 0, "later")
    assert scheduler.schedule() == ["small"]
    scheduler.finish("small")
    assert scheduler.schedule() == ["large"]
    scheduler.finish("large")
    assert scheduler.schedule() == ["later"]
