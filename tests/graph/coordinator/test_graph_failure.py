"""Killed processes, leaks, privacy and idleness."""

import asyncio
import json
import os
import pickle
import signal
import socket
import stat
import struct
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

from impasto import CancelledError, GenerationError, Graph, RequestError
from impasto.graph import DeadlineError, StageDiedError
from impasto.graph.worker.inbox import EndedRequests

from graph_kit import LONG, gone, node, notes, pids, slots, until, until_idle

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
CHAIN = [node("a", next="b"), node("b", next="c"), node("c")]
ARRAY = np.arange(2**19)


@pytest.fixture
def base():
    """Short enough for sockets, which pytest's own folders may not be."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder)


def load(base, stages=CHAIN):
    return Graph.load({"stages": stages, "endpoints": {"base_path": base}})


def test_a_killed_stage_fails_its_requests_restarts_and_leaks_nothing(base, tmp_path):
    me = psutil.Process()
    before = me.num_fds(), set(threading.enumerate()), slots(me.pid)
    with load(base) as graph:
        graph.run({"array": ARRAY})
        neighbours = [psutil.Process(pids(graph)[name]) for name in "ac"]
        baseline = [(process.num_fds(), process.num_threads()) for process in neighbours]
        for restarts in (1, 2, 3):
            stuck = {"array": ARRAY, "b": {"deaf": str(tmp_path / "never")}}
            handles = [graph.submit(stuck) for _ in range(4)]
            until(lambda n=restarts: graph.stats()["b"]["queue"] == 2 and graph.stats()["a"]["count"] == 5 * n)
            old = slots(pids(graph)["b"])
            os.kill(pids(graph)["b"], signal.SIGKILL)
            for handle in handles:
                with pytest.raises(GenerationError, match="stage b was killed by signal 9"):
                    handle.result(LONG)
            assert np.array_equal(graph.run({"array": ARRAY}, timeout=LONG)["array"], ARRAY)  # waits for the restart
            assert graph.healthy
            assert [stats["restarts"] for stats in graph.stats().values()] == [0, restarts, 0]
            assert graph.stats()["b"]["count"] == restarts + 1
            until(lambda old=old: not any(old & slots(process.pid) for process in neighbours))
        until_idle(graph)
        # `a` may have kept a few more of the client's slots, each with a descriptor, but no more than an edge has.
        for process, (fds, threads) in zip(neighbours, baseline, strict=True):
            until(lambda p=process, fds=fds, threads=threads: p.num_fds() <= fds + 5 and p.num_threads() == threads)
        children = pids(graph).values()
    assert all(map(gone, children)) and not list(base.iterdir())
    until(lambda: me.num_fds() <= before[0] and set(threading.enumerate()) <= before[1] and slots(me.pid) <= before[2])


def test_a_killed_stage_spares_the_requests_that_had_passed_it_or_left_it_out(base, tmp_path):
    stages = [
        node("a", next=["left", "right"], route_fn="by_route"),
        node("left", "counter", {"concurrency": 4}, next="tail", stream_to=["right"]),
        node("tail", args={"concurrency": 4}),
        node("right", "doubler", {"concurrency": 4}),
    ]
    with load(base, stages) as graph:
        payload = {"count": 9, "pause": str(tmp_path / "go"), "tail": {"wait": str(tmp_path / "end")}}
        spared, cancelled, inside = (graph.submit(payload | way) for way in [{"route": "left"}] * 2 + [{}])
        flights = graph._coordinator._requests.values()
        until(lambda: [flight.passed for flight in flights] == [{"a", "right"}, {"a", "right"}, {"a"}])
        cancelled.cancel()
        os.kill(pids(graph)["right"], signal.SIGKILL)
        with pytest.raises(GenerationError, match="stage right was killed"):
            inside.result(LONG)
        os.kill(pids(graph)["a"], signal.SIGKILL)
        until(lambda: graph.stats()["a"]["restarts"] and graph.healthy)
        (tmp_path / "go").touch()
        until(lambda: graph.stats()["tail"]["running"])
        assert graph.run({"count": 3}, timeout=LONG)["right"]["total"] == 3
        until(lambda: not graph.stats()["right"]["held"])  # the new process ignores a spared request's late chunks
        (tmp_path / "end").touch()
        assert spared.result(LONG)["tail"]["trail"] == ["a", "tail"]
        until_idle(graph)


def test_neither_a_listener_nor_a_stages_figures_can_take_the_graph_down(base):
    def listener(chunk):
        raise asyncio.CancelledError

    with load(base, [node("a", "HugeStats")]) as graph:
        with pytest.raises(asyncio.CancelledError):
            graph.submit(1, listener=listener, timeout=LONG).result()
        assert graph.run(2, timeout=LONG) == 2
        stats = graph.stats()["a"]
        assert (list(stats["own"]), stats["restarts"]) == (["error"], 0)


def test_a_watcher_or_a_callback_that_raises_is_logged_and_stops_nothing(base, caplog):
    with load(base, [node("a")]) as graph:
        graph.watch(lambda down, error: down and 1 / 0)
        for _ in range(2):  # the second time, the threads that called them must still be there
            late, held = (graph.submit({"a": {"wait": "never"}}, timeout=limit) for limit in (0.1, None))
            late.add_done_callback(lambda _: sys.exit())
            with pytest.raises(DeadlineError):
                late.result(LONG)
            until(lambda: graph.stats()["a"]["running"] and not graph._coordinator.backlog)
            os.kill(pids(graph)["a"], signal.SIGKILL)
            with pytest.raises(StageDiedError):
                held.result(LONG)
            assert graph.run({}, timeout=LONG)["trail"] == ["a"]
    assert {record.exc_info[0] for record in caplog.records} == {ZeroDivisionError, SystemExit}


def test_a_slot_that_the_receiver_could_not_map_is_not_lost_to_the_edge(base):
    with load(base, [node("a")]) as graph:
        graph.run({"a": {"import": "numpy"}})
        stage = psutil.Process(pids(graph)["a"])
        limits = stage.rlimit(psutil.RLIMIT_NOFILE)
        stage.rlimit(psutil.RLIMIT_NOFILE, (0, limits[1]))
        for _ in range(8):  # more than the edge has slots
            with pytest.raises(GenerationError, match=r"stage a failed: .*descriptor"):
                graph.run({"array": ARRAY}, timeout=LONG)
        stage.rlimit(psutil.RLIMIT_NOFILE, limits)
        assert np.array_equal(graph.run({"array": ARRAY}, timeout=LONG)["array"], ARRAY)


SCRIPT = """
import os, impasto

def shouter():
    return str.upper

depth = os.environ["DEPTH"] = os.environ.get("DEPTH", "") + "."
if {condition}:
    with impasto.Graph.load(dict(stages=[dict(name="a", factory=shouter, terminal=True)])) as graph:
        print(graph.run("hello"))
"""


@pytest.mark.parametrize(
    ("condition", "said"), [("__name__ == '__main__'", "HELLO\n"), ("len(depth) < 4", "do that under `if __name__")]
)
def test_a_script_may_hold_its_own_stages_and_never_starts_graphs_without_end(condition, said, tmp_path):
    (tmp_path / "app.py").write_text(SCRIPT.format(condition=condition))
    done = subprocess.run([sys.executable, tmp_path / "app.py"], capture_output=True, text=True, timeout=LONG)
    assert said in done.stdout + done.stderr


def test_a_stage_can_terminate_a_process_that_it_forked(base, tmp_path):
    with load(base, [node("a")]) as graph:
        assert graph.run({"a": {"fork": str(tmp_path / "in")}}, timeout=LONG)["trail"] == ["a"]


def test_aborts_fill_no_memory(base):
    with load(base) as graph:
        for delay in range(100):
            handle = graph.submit({"array": ARRAY})
            with suppress(TimeoutError):
                handle.result(delay / 10000)
            handle.cancel()
        until_idle(graph)
        assert np.array_equal(graph.run({"array": ARRAY}, timeout=LONG)["array"], ARRAY)
        assert all(len(slots(pid)) <= 12 for pid in pids(graph).values())


def test_health_tells_the_truth_when_a_stage_cannot_restart(base, tmp_path):
    with load(base, [node("b", "fragile", {"flag": tmp_path / "broken"})]) as graph:
        (tmp_path / "broken").touch()
        os.kill(pids(graph)["b"], signal.SIGKILL)
        until(lambda: graph.stats()["b"]["restarts"])
        assert not graph.healthy
        for _ in range(2):  # one that waits for the restart, and one that comes after it failed
            with pytest.raises(GenerationError, match=r"stage b could not start: .* gone; load the graph again"):
                graph.run({}, timeout=LONG)


def test_a_frozen_stage_blocks_neither_cancel_nor_stats_nor_close(base, monkeypatch):
    monkeypatch.undo()  # the long wait for stats that conftest.py sets
    with load(base) as graph:
        frozen = pids(graph)["a"]
        os.kill(frozen, signal.SIGSTOP)
        assert all(graph.submit({"bytes": bytes(2**16)}).cancel() for _ in range(1000))
        waiting = graph.submit({})
        assert graph.stats()["a"]["count"] == 0
    assert gone(frozen) and not graph.healthy
    for attempt in (waiting.result, lambda: graph.run({})):
        with pytest.raises(CancelledError, match="the graph was closed"):
            attempt()


def test_a_graph_outlives_the_thread_that_loaded_it(base):
    with ThreadPoolExecutor(1) as pool:
        graph = pool.submit(load, base).result()
    with graph:
        time.sleep(1.5)  # a child tied to that thread would have had its alarm by now
        assert graph.run({})["trail"] == ["a", "b", "c"]
        assert not any(stats["restarts"] for stats in graph.stats().values())


@contextmanager
def coordinator(base, payload):
    """Another process that runs a request, and the processes under it."""
    config = {"stages": CHAIN, "endpoints": {"base_path": str(base)}}
    code = "import json, sys, impasto; impasto.Graph.load(json.loads(sys.argv[1])).run(json.loads(sys.argv[2]))"
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, "-c", code, json.dumps(config), json.dumps(payload)], env=env) as parent:
        try:
            until(lambda: notes(payload["b"]["note"]))
            yield parent, psutil.Process(parent.pid).children(recursive=True)
        finally:
            parent.kill()


def test_killing_the_coordinator_leaves_no_child_and_no_folder(base, tmp_path):
    with coordinator(base, {"a": {"child": 1}, "b": {"note": str(tmp_path / "in"), "hold_gil": 1}}) as (_, children):
        assert len(children) == 4
    until(lambda: all(gone(child.pid) for child in children))
    assert not list(base.iterdir())


def test_the_next_graph_removes_the_folder_of_one_that_was_killed_whole(base, tmp_path):
    with coordinator(base, {"b": {"note": str(tmp_path / "in"), "deaf": "never"}}) as (parent, children):
        (theirs,) = base.iterdir()
        load(base).close()
        assert theirs.exists()
        everyone = [parent, *children]
        for signum in (signal.SIGSTOP, signal.SIGKILL):
            for process in everyone:
                process.send_signal(signum)
    assert theirs.exists()
    load(base).close()
    assert not list(base.iterdir())


class Bait:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_the_sockets_are_private_and_take_no_pickle(base, tmp_path):
    with load(base) as graph:
        graph.run({})
        (folder,) = base.iterdir()
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
        assert not any(psutil.Process(pid).net_connections("inet") for pid in pids(graph).values())
        bait = pickle.dumps(Bait(tmp_path / "ran"))
        for address in filter(Path.is_socket, folder.iterdir()):
            with socket.socket(socket.AF_UNIX) as sock:
                sock.settimeout(LONG)
                sock.connect(str(address))
                sock.sendall(struct.pack("!Q", len(bait)) + bait)
                assert sock.recv(1) == b""
        assert not (tmp_path / "ran").exists()
        assert graph.run({}, timeout=LONG)["trail"] == ["a", "b", "c"]


def test_a_base_path_too_long_for_sockets_is_refused(base):
    with pytest.raises(RequestError, match=r"endpoints\.base_path: .* too long for sockets"):
        load(base / ("x" * 100))


def test_an_idle_graph_never_wakes(base):
    def switches(tasks):
        return [line for task in tasks for line in (task / "status").read_text().splitlines() if "ctxt_sw" in line]

    def asleep():
        before = switches(tasks), [process.cpu_times() for process in processes]
        time.sleep(1.1)
        return before == (switches(tasks), [process.cpu_times() for process in processes])

    others = set(threading.enumerate())
    with load(base) as graph:
        graph.run({"n": 1}, timeout=LONG)
        processes = [psutil.Process(pid) for pid in pids(graph).values()]
        tasks = [task for process in processes for task in Path(f"/proc/{process.pid}/task").iterdir()]
        tasks += [Path(f"/proc/self/task/{thread.native_id}") for thread in set(threading.enumerate()) - others]
        until(asleep)


def test_the_memory_of_ended_requests_empties_when_none_is_in_flight():
    ended = EndedRequests(floor=1)
    ended.add(3, floor=1)
    assert [number in ended for number in (1, 2, 3, 4)] == [False, False, True, False]
    ended.add(2, floor=4)  # these two ended on different threads, and are told out of order
    ended.add(1, floor=2)
    assert [number in ended for number in (1, 2, 3, 4)] == [True, True, True, False]
    assert not ended._above
