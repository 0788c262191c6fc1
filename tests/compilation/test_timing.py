"""Tests of how candidates are timed on a GPU. A model of its stream, with its own clock, takes the GPU's place."""

import time

import pytest
import torch

from impasto.compilation.autotune import autotune

CUDA = torch.device("cuda:1")  # not the current one
MS = 1e-3


class Stream:
    """Runs kernels in order, each once the host has launched it."""

    def __init__(self):
        self.now = self.busy_until = 0.0

    def launch(self, host_seconds, kernel_seconds):
        self.now += host_seconds
        self.busy_until = max(self.busy_until, self.now) + kernel_seconds
        return torch.ones(1)

    def record_event(self, _):
        return Event(self, max(self.busy_until, self.now))

    def synchronize(self, *_):
        self.now = max(self.busy_until, self.now)


class Event:
    def __init__(self, stream, seconds):
        self.seconds, self.synchronize = seconds, stream.synchronize

    def elapsed_time(self, end):
        return (end.seconds - self.seconds) / MS


@pytest.fixture
def stream(monkeypatch):
    def exchange_device(index):
        current.append(index)
        return current[-2]

    stream, current = Stream(), [0]
    streams = [Stream(), stream]
    monkeypatch.setattr(torch.cuda, "_exchange_device", exchange_device)
    monkeypatch.setattr(torch.cuda, "_maybe_exchange_device", exchange_device)
    monkeypatch.setattr(time, "perf_counter", lambda: stream.now)
    monkeypatch.setattr(torch.accelerator, "synchronize", stream.synchronize)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stream)
    monkeypatch.setattr(torch.cuda, "Event", dict)
    monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: streams[current[-1]].launch(0, cycles / 2e9))
    return stream


def test_a_kernel_is_timed_without_its_launch(stream):
    candidates = {
        "stock": lambda: stream.launch(0.05 * MS, 0.06 * MS),
        "custom operator": lambda: stream.launch(0.6 * MS, 0.02 * MS),
    }
    result = autotune("norm", candidates, CUDA, is_kernel=True)
    assert result.seconds == pytest.approx({"stock": 0.06 * MS, "custom operator": 0.02 * MS})


def test_a_modules_time_is_that_of_the_host_if_the_gpu_waits_for_it(stream):
    def call(host_seconds):
        return [stream.launch(host_seconds, 2 * MS) for _ in range(50)]

    result = autotune("denoiser", {"stock": lambda: call(3 * MS), "CUDA graph": lambda: call(0)}, CUDA)
    assert result.seconds == pytest.approx({"stock": 150 * MS, "CUDA graph": 100 * MS})


def test_a_module_gains_nothing_from_following_a_light_load(stream):
    calls = []

    def call(name, seconds):
        is_boosted = calls[-1:] == ["stock"] and name != "stock"
        calls.append(name)
        return stream.launch(0, seconds * (0.95 if is_boosted else 1))

    times = {"stock": 170 * MS, "compiled": 128 * MS, "CUDA graph": 124 * MS}
    result = autotune("denoiser", {name: lambda name=name: call(name, times[name]) for name in times}, CUDA)
    assert result.seconds == pytest.approx(times) and result.chosen == "CUDA graph"


@pytest.mark.parametrize(("seconds", "is_brief"), [(5, False), (0.1, True)])
def test_a_long_call_or_one_that_jobs_wait_for_is_checked_once_and_timed_once(seconds, is_brief, stream):
    candidates = dict.fromkeys(("stock", "compiled"), lambda: stream.launch(0, seconds))
    autotune("denoiser", candidates, CUDA, is_brief=is_brief)
    assert stream.now == pytest.approx(4 * seconds)
