"""Who gets the device, and how large batches grow, on made-up times."""

from collections import Counter

import pytest

from impasto.engine.batching.size_tuner import BatchSizeTuner
from impasto.engine.scheduler import RequestScheduler


def run(turns, seconds, count):
    """The device time that each task gets in `count` turns, when its calls take `seconds[task]`."""
    used = Counter()
    for _ in range(count):
        task = turns.order()[0]
        turns.charge([task], seconds[task])
        used[task] += seconds[task]
    return used


def test_an_image_gets_as_much_time_as_a_video_behind_a_queue_of_videos():
    turns, videos = RequestScheduler(32), [f"video {i}" for i in range(100)]
    for video in videos:
        turns.add(video, 0, "long")
    seconds = dict.fromkeys(videos, 10.0) | {"picture": 0.1}
    run(turns, seconds, 7)
    turns.add("picture", 0, "short")
    used = run(turns, seconds, 2000)
    assert used.keys() == {"video 0", "video 1", "picture"}
    assert used["picture"] == pytest.approx(used["video 0"], rel=0.15)


def test_each_level_of_priority_doubles_the_share_and_none_starves():
    turns = RequestScheduler(1)
    for priority in (-5, 0, 2):
        turns.add(priority, priority, None)
    used = run(turns, {-5: 1, 0: 1, 2: 1}, 1610)
    assert used == {-5: 10, 0: 320, 2: 1280}


def test_a_stream_of_urgent_newcomers_starves_nobody():
    turns, served = RequestScheduler(1), Counter()
    turns.add("old", -1, None)
    for newcomer in range(500):
        turns.add(newcomer, 3, None)
        task = turns.order()[0]
        turns.charge([task], 1)
        served[task] += 1
        if task != "old" and served[task] == 2:
            turns.remove(task)
    assert served["old"] > 5


def run_offloaded(turns, weights, count, seconds=1.0, arrive=lambda turn: None):
    """The tasks that run in `count` turns, and the number of uploads, when one of the `weights` fits at a time."""
    ran, loaded = [], [None]
    for turn in range(count):
        arrive(turn)
        ran.append(turns.choose(turns.order(), lambda task: weights(task) != loaded[-1]))
        turns.charge(ran[-1:], seconds)
        loaded.extend({weights(ran[-1])} - {loaded[-1]})
    return ran, len(loaded) - 1


def test_resident_weights_go_first_and_the_shares_stay_equal():
    turns = RequestScheduler(1)
    for task in "ab":
        turns.add(task, 0, task)
    ran, uploads = run_offloaded(turns, lambda task: task, 1000)
    assert uploads <= 1000 / 20 + 1
    assert ran.count("a") == pytest.approx(500, abs=11)


def test_a_stream_of_newcomers_on_the_resident_weights_starves_nobody():
    turns = RequestScheduler(1)
    turns.add(0, 0, "resident")
    turns.add("old", 0, "offloaded")

    def replace_the_last(turn):
        if turn % 3 == 0:
            turns.remove(turn)
            turns.add(turn + 3, 0, "resident")

    ran, _ = run_offloaded(turns, lambda task: task == "old", 240, arrive=replace_the_last)
    # It waits 10 turns, after the 15 in which newcomers make up the 10 that it had from them.
    assert all("old" in ran[start : start + 30] for start in range(210))


def test_an_urgent_task_does_not_wait_for_resident_weights():
    turns = RequestScheduler(1)
    turns.add("slow", 0, None)
    turns.add("urgent", 1, None)
    assert turns.choose(turns.order(), lambda task: task == "urgent") == "urgent"


def test_a_lane_enters_in_order_and_widens_with_its_batches():
    turns = RequestScheduler(8)
    for task in range(20):
        turns.add(task, 0, None)
    assert turns.order() == [0, 1]
    turns.batches_hold(0, 4)
    turns.remove(3)
    assert turns.order() == [0, 1, 2, 4, 5, 6, 7, 8]
    for task in {*range(20)} - {3}:
        turns.remove(task)
    assert (turns.active, turns.waiting, turns._lanes) == (0, 0, {})


def test_the_device_holds_a_bounded_number_whatever_their_kinds():
    turns = RequestScheduler(1)
    for task in range(100):
        turns.add(task, 1 if task == 99 else 0, task)
    assert sorted(turns.order()) == [*range(23), 99]
    turns.add("urgent", 2, 0)
    assert "urgent" in turns.order()


def test_full_lanes_leave_room_for_a_short_job():
    turns = RequestScheduler(32)
    for task in range(200):
        turns.add(task, 0, task % 2)
    for task in turns.order():
        turns.batches_hold(task, 32)
    assert len(turns.order()) == 64
    turns.add("short", 0, "short")
    assert len(turns.order()) == 65 and "short" in turns.order()


def test_a_task_that_never_fits_is_given_up_and_holds_up_no_short_job():
    turns = RequestScheduler(32)
    for task in range(12):
        turns.add(task, 0, task)
    turns.order()
    assert turns.retry_with_fewer(0) and 0 not in turns.order()
    turns.add("urgent", 1, None)
    assert "urgent" in turns.order()
    for task in (*range(1, 10), "urgent"):
        turns.finish(task)
    assert 0 in turns.order() and turns.retry_with_fewer(0)
    turns.finish(10)
    assert 0 in turns.order() and not turns.retry_with_fewer(0)
    turns.remove(0)
    for task in range(20, 40):
        turns.add(task, 0, task)
    assert len(turns.order()) == 21


def usual_size(gain, seconds, turns=200):
    sizes = []
    for _ in range(turns):
        sizes.append(gain.limit)
        gain.measured(gain.limit, seconds(gain.limit))
    return Counter(sizes).most_common(1)[0][0]


@pytest.mark.parametrize(
    ("seconds", "most", "size"),
    [
        (lambda n: 0.02 + 0.0001 * n, 32, 32),  # all overhead
        (lambda n: 0.02 + 0.0001 * n, 6, 6),
        (lambda n: 0.1 * n, 32, 1),  # a full device
        (lambda n: 0.02 + 0.002 * n * (1 if n <= 8 else 3), 32, 8),  # past its caches
        (lambda n: 5.0, 32, 1),  # too long to wait for
    ],
)
def test_batches_grow_while_that_pays(seconds, most, size):
    assert usual_size(BatchSizeTuner(most, 2), seconds) == size


def test_a_bad_moment_is_not_held_against_batches():
    gain = BatchSizeTuner(32, 2)
    assert usual_size(gain, lambda n: 0.02 * n * n, turns=20) == 1
    assert usual_size(gain, lambda n: 0.02 + 0.0001 * n) == 32


def test_batches_stay_under_what_ran_out_of_memory():
    gain = BatchSizeTuner(32, 2)
    usual_size(gain, lambda n: 0.02)
    gain.overflowed(12)
    assert usual_size(gain, lambda n: 0.02) == 8
