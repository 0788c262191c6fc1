"""What a worker reports of its jobs and of its device."""

import threading
from types import SimpleNamespace

import torch

from impasto.server.protocol import DeviceStatus
from impasto.server.worker.activity import Activity
from impasto.server.worker.outbox import Outbox


def tracking(**suspects):
    """Return an activity with these jobs, and the list of what it sends and when it waits for that."""
    sent = []
    activity = Activity(lambda message: sent.append("".join(sorted(message.ids))), lambda: sent.append("flush"))
    for id, suspect in suspects.items():
        activity.add(id, suspect)
    return activity, sent


def test_a_job_is_reported_before_it_runs_and_not_while_it_waits():
    activity, sent = tracking(a=False, b=False)
    with activity.working("a"):
        assert sent == ["a", "flush"]
    assert sent.pop() == ""
    sent.clear()
    for ids in ("a", "b", "a", "ab", "b"):
        activity.on_device(set(ids))
    activity.remove("a"), activity.remove("b")  # the second is cancelled, but still on the device
    assert sent == ["a", "flush", "ab", "flush", "b"]


def test_the_device_waits_only_once_for_a_socket_that_is_not_read(monkeypatch):
    timeouts = []
    outbox = Outbox(channel=None)  # its thread never runs
    activity = Activity(outbox.put, outbox.flush)
    activity.add("a", suspect=False), activity.add("s", suspect=True)
    monkeypatch.setattr(threading.Event, "wait", lambda _, timeout: timeouts.append(timeout))
    for id in "asasas":
        activity.on_device({id})
    assert len(timeouts) == 1


def test_the_calls_of_a_suspect_are_told_apart_until_it_is_cleared():
    activity, sent = tracking(a=False, s=True)
    for ids in "assa":
        activity.on_device({ids})
    activity.clear("s")
    assert [each for each in sent if each != "flush"] == ["a", "s", "a", "as"]


def test_a_call_is_abandoned_once_all_its_jobs_are_cancelled(monkeypatch):
    activity, _ = tracking(a=False, b=False, other=False)
    activity.expect("a", 1), activity.expect("b", 2)
    passed = blocks = 0
    monkeypatch.setattr("impasto.server.worker.activity.time", SimpleNamespace(monotonic=lambda: passed))
    activity.on_device({"other"})
    passed += 1000
    activity.on_device({"a", "b"}, lambda: blocks)
    activity.remove("a")
    passed += 2000
    assert activity.status().abandoned == 0
    activity.remove("b")
    passed += 4000
    assert activity.status() == DeviceStatus(seconds=6000, expected=3, abandoned=4000, invested=1000)
    blocks += 1
    activity.on_checkpoint("other")
    assert activity.status() == DeviceStatus(seconds=0, expected=3, abandoned=4000, invested=0)


def test_compiling_counts_neither_as_a_long_call_nor_as_cancelled_work():
    activity, _ = tracking()
    seen = []

    def backend(graph, inputs):
        probe = threading.Thread(target=lambda: seen.append(activity.status()))
        probe.start(), probe.join()
        return graph

    activity.on_device({"cancelled"})
    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    assert (seen[0].seconds, seen[0].abandoned) == (0, 0) and activity.status().abandoned > 0
