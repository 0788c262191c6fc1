"""The cache of autotuning choices."""

import time
from collections import Counter

import pytest
import torch

from impasto.compilation import autotune
from impasto.compilation.autotune import autotune_once, kernel_results
from impasto.compilation.cache import cache_folder

CPU = torch.device("cpu")
MIN_CORE_SHARE = autotune._MIN_CORE_SHARE


@pytest.fixture
def calls(monkeypatch):
    monkeypatch.setattr(autotune, "_MIN_SPEEDUP", 0)  # the last correct candidate is chosen
    monkeypatch.setattr(autotune, "_MIN_CORE_SHARE", 0)  # other tests keep this machine busy
    return Counter()


def start(calls, key=(), **values):
    """Autotune as a new process would. Each candidate returns its value, or raises if that is None."""

    def candidate(name, value):
        return lambda: calls.update([name]) or torch.full((2,), value)

    kernel_results(reset=True)
    calls.clear()
    values = {"stock": 1.0, "fast": 1.0, "wrong": 2.0} | values
    return autotune_once("sum", lambda: {name: candidate(name, value) for name, value in values.items()}, CPU, key)


def test_a_second_start_runs_no_candidate(calls):
    first = start(calls)
    assert first.chosen == "fast" and list(first.failures) == ["wrong"] and calls
    second = start(calls)
    assert second.report() == first.report() | {"cached": True} and not calls


def test_another_key_thread_count_or_library_setting_is_tuned_again(calls, monkeypatch):
    start(calls)
    assert not start(calls, key=torch.bfloat16).is_cached
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "ALL")
    assert not start(calls).is_cached
    monkeypatch.setattr(torch, "get_num_threads", lambda: 99)
    assert not start(calls).is_cached


@pytest.mark.parametrize("seconds", [0.5, 2], ids=["in rounds", "in one call"])
@pytest.mark.parametrize(("share", "is_stored"), [(0.5, False), (0.95, True)])
def test_a_choice_is_stored_only_if_its_thread_had_a_core(seconds, share, is_stored, calls, monkeypatch, caplog):
    monkeypatch.setattr(autotune, "_MIN_CORE_SHARE", MIN_CORE_SHARE)
    monkeypatch.setattr(time, "perf_counter", lambda: calls.total() * seconds)
    monkeypatch.setattr(time, "thread_time", lambda: calls.total() * seconds * share)
    assert start(calls).chosen == "fast" and ("busy machine" in caplog.text) != is_stored
    assert start(calls).is_cached == is_stored


def test_a_candidate_that_raised_is_tried_again(calls):
    assert start(calls, fast=None).chosen == "stock"
    assert start(calls, fast=None).is_cached and calls == {"fast": 1}
    assert start(calls).chosen == "fast"


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-3], lambda data: data.replace(b"fast", b"last")]
)
def test_a_damaged_entry_is_replaced(calls, damage):
    start(calls)
    (path,) = (cache_folder() / "choices").iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert not start(calls).is_cached
    assert start(calls).is_cached


def test_a_cache_that_cannot_be_written_is_harmless(calls, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("IMPASTO_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert [start(calls).report()["cached"] for _ in range(2)] == [False, False]


def test_an_engine_lists_the_kernels_that_were_tuned_for_it(engine):
    ours, other = engine("flux"), engine("sd3")
    ours._on_engine_thread(lambda: autotune_once("sum", lambda: {"stock": lambda: torch.ones(1)}, CPU))
    listed = ours.stats()["speed"], other.stats()["speed"]
    ours._on_engine_thread(lambda: kernel_results().clear())  # the engine is shared with other tests
    assert [[entry["what"] for entry in entries] for entries in listed] == [["sum"], []]
