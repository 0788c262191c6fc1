"""A stage with tp_size above 1."""

import os
import signal
import time

import psutil
import pytest
import torch

from impasto import GenerationError, Graph, ModelError, RequestError
from impasto.graph import StageDiedError, load_config
from impasto.graph.config.plan import make_plan
from impasto.graph.worker.factory import import_code

import rank_stages
from graph_kit import LONG, gone, node, pids, until, until_idle

pytestmark = pytest.mark.long

X = torch.linspace(-2, 2, 8)


def split(factory, size=2, **fields):
    return node("split", "echo", tp_size=size, **fields) | {"factory": f"rank_stages.{factory}"}


@pytest.fixture(scope="module")
def mlp():
    stages = [node("first", "echo", next="split"), split("mlp", wait_for="first") | {"merge_fn": rank_stages.merge}]
    with Graph.load({"stages": stages}) as graph:
        yield graph
        ranks = graph.run({"x": X}, timeout=LONG)["pids"]
    until(lambda: all(map(gone, ranks)))


@pytest.fixture(scope="module")
def talker():
    stages = [
        node("count", "counter", next="split", stream_to=["split"]),
        split("talker", can_accept_stream_before_payload=True),
    ]
    with Graph.load({"stages": stages}) as graph:
        yield graph


def test_a_split_mlp_equals_the_whole_one(mlp):
    inputs = torch.randn(24, 8, generator=torch.Generator().manual_seed(1))
    handles = [mlp.submit({"x": x, "mark": mark}) for mark, x in enumerate(inputs)]
    results = [handle.result(LONG) for handle in handles]
    torch.testing.assert_close(torch.stack([result["y"] for result in results]), rank_stages.whole_mlp()(inputs))
    assert [result["marks"] for result in results] == [[mark, mark] for mark in range(24)]
    assert len({os.getpid(), *results[0]["pids"]}) == 3


def test_idle_ranks_use_no_cpu_and_listen_only_on_loopback(mlp):
    def idle_for_a_second():
        before = [sum(rank.cpu_times()[:2]) for rank in ranks]
        time.sleep(1)
        return all(sum(rank.cpu_times()[:2]) - used < 0.05 for rank, used in zip(ranks, before, strict=True))

    ranks = [psutil.Process(pid) for pid in mlp.run({"x": X})["pids"]]
    assert idle_for_a_second() or idle_for_a_second()  # the request's clean-up may run into the first second
    assert {each.laddr.ip for rank in ranks for each in rank.net_connections()} == {"127.0.0.1"}


def test_an_error_in_every_rank_fails_that_request_alone(mlp):
    ranks = mlp.run({"x": X})["pids"]
    handles = [mlp.submit({"x": X, "raise": [0, 1] if number == 2 else []}) for number in range(5)]
    with pytest.raises(RequestError, match="pitch: is too high"):
        handles.pop(2).result(LONG)
    assert [handle.result(LONG)["pids"] for handle in handles] == [ranks] * 4


def test_a_payload_that_cannot_go_to_the_other_ranks_fails_that_request_alone(mlp):
    ranks = mlp.run({"x": X})["pids"]
    with pytest.raises(GenerationError, match="is a set, which is not plain data"):
        mlp.run({"odd": 1}, timeout=LONG)
    assert mlp.run({"x": X}, timeout=LONG)["pids"] == ranks


@pytest.mark.parametrize(
    ("options", "message"),
    [({"raise": [1]}, "is too high"), ({"raise_late": 0}, "failed in rank 0: ValueError: too late")],
)
def test_an_error_in_one_rank_restarts_the_group(mlp, options, message):
    ranks = mlp.run({"x": X})["pids"]
    with pytest.raises(StageDiedError, match=message):
        mlp.run({"x": X} | options, timeout=LONG)
    until(lambda: all(map(gone, ranks)))
    torch.testing.assert_close(mlp.run({"x": X}, timeout=LONG)["y"], rank_stages.whole_mlp()(X))


def test_every_rank_gets_the_chunks_and_the_late_payload(talker):
    handle = talker.submit({"count": 3}, timeout=LONG)
    assert [chunk.data for chunk in handle] == [[0, 100], [1, 101], [2, 102]]
    assert handle.result()["count"] == [3, 3]


@pytest.mark.parametrize("how", ["endless", "spin"])
def test_a_cancel_stops_every_rank_at_the_same_place(talker, how):
    before = talker.run({"count": 1}, timeout=LONG)["closed"]
    leader = pids(talker)["split"]
    for _ in range(8):
        handle = talker.submit({"count": 0, how: True})
        next(iter(handle))
        time.sleep(0.02)
        handle.cancel()
    after = talker.run({"count": 1}, timeout=LONG)["closed"]
    assert after[0] == after[1]
    assert how == "spin" or after[0] == before[0] + 8
    until_idle(talker)
    assert pids(talker)["split"] == leader


def test_a_killed_rank_fails_the_request_and_takes_the_group_with_it(talker):
    until(lambda: talker.healthy)
    leader = psutil.Process(talker.stats()["split"]["pid"])
    (follower,) = leader.children()
    handle = talker.submit({"count": 0, "spin": True})
    next(iter(handle))
    follower.send_signal(signal.SIGKILL)
    with pytest.raises(StageDiedError, match=r"stage split lost rank 1 \(Killed"):
        handle.result(LONG)
    until(lambda: gone(leader.pid))
    assert talker.run({"count": 2}, timeout=LONG)["count"] == [2, 2]
    leader = psutil.Process(talker.stats()["split"]["pid"])
    (follower,) = leader.children()
    leader.kill()
    until(lambda: gone(follower.pid) and pids(talker)["split"] != leader.pid)


@pytest.mark.parametrize(
    ("factory", "error", "message"),
    [
        ("picky", ModelError, "could not start in rank 1: OSError: no such shard"),
        ("crowded", RequestError, "cannot have concurrency"),
    ],
)
def test_a_rank_that_cannot_start_fails_the_load(factory, error, message):
    with pytest.raises(error, match=message):
        Graph.load({"stages": [split(factory)]})


def test_a_rank_cannot_be_given_by_hand():
    plan = make_plan(load_config({"stages": [split("mlp", args={"tp_rank": 0})]}))
    with pytest.raises(RequestError, match="each rank is given its tp_rank"):
        import_code(plan.stages["split"])


def test_a_built_in_stage_refuses_ranks():
    with pytest.raises(RequestError, match=r"stages\.denoise\.tp_size: .*an engine with its own tp_size"):
        Graph.load("diffusion", model_path="demo", denoise_tp_size=2)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_each_rank_has_its_own_gpu():
    with Graph.load({"stages": [split("mlp", gpu=[0, 1])]}) as graph:
        torch.testing.assert_close(graph.run({"x": X})["y"], rank_stages.whole_mlp()(X), atol=1e-3, rtol=1e-3)
