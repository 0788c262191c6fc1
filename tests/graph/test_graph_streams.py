"""Streaming chunks between stages and to the client."""

import asyncio
import random
import threading

import pytest

from impasto import CancelledError, GenerationError, Graph

from graph_kit import LONG, node, notes, until, until_idle

EARLY = {"can_accept_stream_before_payload": True}
SHAPES = {
    "chained": [node("count", "counter", next="double", stream_to=["double"]), node("double", "doubler", **EARLY)],
    "fanned": [
        node("fork", next=["left", "double"]),
        node("left", next="count", args={"concurrency": 8}),
        node("count", "counter", {"concurrency": 2}, stream_to=["double"]),
        node("double", "doubler"),
    ],
    "stream only": [node("count", "counter", stream_to=["double"]), node("double", "doubler", **EARLY)],
}
SHAPES["fused"] = SHAPES["chained"]


@pytest.fixture(scope="module", params=SHAPES)
def running(request):
    fused = [["count", "double"]] if request.param == "fused" else []
    with Graph.load({"stages": SHAPES[request.param], "fused_stages": fused}) as graph:
        yield graph


@pytest.fixture
def graph(running):
    yield running
    until_idle(running)
    handle = running.submit({"count": 3}, timeout=LONG)
    assert list(handle) == [("double", 0), ("double", 2), ("double", 4)]


def doubled(result):
    return result.get("double", result)


def test_a_chunk_reaches_the_client_while_the_first_stage_still_runs(graph, tmp_path):
    handle = graph.submit({"count": 50, "pause": str(tmp_path / "go")}, timeout=LONG)
    chunks = iter(handle)
    first = next(chunks)
    assert (first.stage, first.data, handle.done()) == ("double", 0, False)
    (tmp_path / "go").touch()
    assert [chunk.data for chunk in chunks] == list(range(2, 100, 2))
    assert doubled(handle.result())["total"] == sum(range(50))


def test_a_handle_can_be_awaited_and_cancelling_the_task_cancels_it(graph, tmp_path):
    paused = graph.submit({"count": 50, "pause": str(tmp_path / "go")}, timeout=LONG)

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(paused, 0.01)
        (tmp_path / "go").touch()
        return await graph.submit({"count": 5}, timeout=LONG)

    assert doubled(asyncio.run(main()))["total"] == sum(range(5))
    with pytest.raises(CancelledError):
        paused.result(0)


@pytest.mark.parametrize("count", [0, 5])
def test_the_payload_comes_first_if_it_can_and_else_through_the_context(graph, count):
    result = doubled(graph.run({"count": count}, timeout=LONG))
    senders = graph.config.topology.senders["double"]
    assert result["first"] == ({"count": count, "trail": ["fork"]} if senders == ["fork"] else None)
    assert result["later"] == ({"count": count} if senders == ["count"] else result["first"])


def test_a_slow_reader_applies_backpressure_and_cancel_closes_the_generator(graph, tmp_path):
    files = {name: str(tmp_path / name) for name in ("yields", "closed", "pause")}
    handle = graph.submit(files, timeout=LONG)
    chunks = iter(handle)
    next(chunks)
    (tmp_path / "pause").touch()
    until(lambda: notes(files["yields"]) >= 7)
    for _ in range(50):  # time enough for an endless generator to run away, if it could
        graph.stats()
    made = notes(files["yields"])
    assert handle.cancel()
    assert made == 7  # one was read, and each of two edges holds two (its credits) with a third waiting to be sent
    until(lambda: notes(files["closed"]))
    with pytest.raises(CancelledError):
        list(chunks)


def test_cancel_ends_the_wait_for_chunks(graph, tmp_path):
    handle = graph.submit({"pause": str(tmp_path / "go")}, timeout=LONG)
    next(iter(handle))
    until(lambda: graph.stats()["double"]["running"])
    handle.cancel()
    until(lambda: not graph.stats()["double"]["running"])
    (tmp_path / "go").touch()


def test_an_error_in_mid_stream_ends_the_iteration(graph):
    with pytest.raises(GenerationError, match="stage count failed: ValueError: the stream broke"):
        list(graph.submit({"count": 9, "break": 1}, timeout=LONG))


def test_a_listener_gets_every_chunk_before_the_end_and_its_error_ends_the_request(graph):
    events, over = [], threading.Event()
    handle = graph.submit({"count": 20}, listener=lambda chunk: events.append(chunk.data))
    handle.add_done_callback(lambda _: (events.append("end"), over.set()))
    assert over.wait(LONG)
    assert events == [*range(0, 40, 2), "end"]
    with pytest.raises(ZeroDivisionError):
        graph.submit({}, listener=lambda chunk: 1 / 0).result(LONG)


def test_reading_requests_in_any_order_cannot_stall_them(graph):
    first, second, third = (graph.submit({"count": 30}, timeout=LONG) for _ in range(3))
    assert [(a.data, b.data) for a, b in zip(first, second, strict=True)] == [(n, n) for n in range(0, 60, 2)]
    assert third.result() and len(list(third)) == 30


def test_requests_that_overtake_one_another_cannot_stall_the_stages(graph, tmp_path):
    """With the fanned shape, `double` is occupied by a request whose stream comes only after all the others."""
    slow = graph.submit({"count": 9, "left": {"wait": str(tmp_path / "go")}}, timeout=LONG)
    before = graph.stats()["count"]["count"]
    others = [graph.submit({"count": 9}, timeout=LONG) for _ in range(10)]
    until(lambda: graph.stats()["count"]["count"] - before >= 10 or all(handle.done() for handle in others))
    (tmp_path / "go").touch()
    assert [doubled(handle.result())["total"] for handle in (slow, *others)] == [36] * 11


def test_random_cancels_and_timeouts_lose_no_credit(graph):
    rng = random.Random(0)
    handles = [graph.submit({"count": 20}, timeout=rng.choice([LONG, rng.uniform(0.001, 0.2)])) for _ in range(100)]
    for handle in handles:
        seen = []
        try:
            for chunk in handle:
                seen.append(chunk.data)
                if rng.random() < 0.05:
                    handle.cancel()
        except (CancelledError, TimeoutError):
            assert seen == list(range(0, 2 * len(seen), 2))
        else:
            assert seen == list(range(0, 40, 2))


def test_a_receiver_that_accepts_no_early_chunk_starts_with_its_payload(tmp_path):
    with Graph.load({"stages": [SHAPES["chained"][0], node("double", "doubler")]}) as graph:
        payload = {"count": 30, "pause": str(tmp_path / "go")}
        handle = graph.submit(payload)
        until(lambda: graph.stats()["double"]["held"])
        assert graph.stats()["double"]["running"] == 0
        (tmp_path / "go").touch()
        assert handle.result(LONG) == {"total": 435, "first": payload, "later": payload}


def test_chunks_of_an_inner_stage_all_come_before_the_result():
    with Graph.load({"stages": [node("count", "counter", next="b"), node("b")]}) as graph:
        for _ in range(30):
            assert list(graph.submit({"count": 3})) == [("count", 0), ("count", 1), ("count", 2)]


def test_a_receiver_is_skipped_by_route_fn_or_stream_done_to_fn():
    hooks = {"route_fn": "by_route", "stream_done_to_fn": "by_told"}
    stages = [
        node("count", "counter", next=["left", "right"], stream_to=["right"], **hooks),
        node("left"),
        node("right", "doubler", next="tail", stream_to=["tail"], **EARLY),
        node("tail", "doubler", **EARLY),
    ]
    with Graph.load({"stages": stages}) as graph:
        for count in (0, 7):
            for actions in ({}, {"told": "right"}):
                assert graph.run({"count": count, **actions}, timeout=LONG)["tail"]["total"] == count * (count - 1)
            for actions in ({"route": "left"}, {"told": []}, {"route": "left", "told": []}):
                assert list(graph.run({"count": count, **actions}, timeout=LONG)) == ["left"]
        with pytest.raises(GenerationError, match="never reached the terminal stage left, tail"):
            graph.run({"count": 2, "route": "right", "told": []}, timeout=LONG)
        with pytest.raises(GenerationError, match="stream_done_to_fn returned 'left'"):
            graph.run({"count": 2, "told": "left"}, timeout=LONG)
        until_idle(graph)


def random_graph(seed):
    """Yield the stages of a random graph of fan-outs, joins and streams, with one credit on every edge."""
    rng, names = random.Random(seed), "abcdefg"
    senders = {name: rng.sample(names[:i], min(i, rng.choice([1, 1, 2]))) for i, name in enumerate(names)}
    for i, name in enumerate(names):
        stream_to = [other for other in names[i + 1 :] if rng.random() < 0.3]
        fields = {"stream_to": stream_to, "can_accept_stream_before_payload": rng.random() < 0.7}
        if targets := [other for other in names if name in senders[other]]:
            fields["next"] = targets
        if len(senders[name]) > 1:
            fields |= {"wait_for": senders[name], "merge_fn": "merge"}
            fields |= {"wait_for_fn": "first_to_come"} if rng.random() < 0.5 else {}
        if stream_to and rng.random() < 0.3:
            fields["stream_done_to_fn"] = "by_chance"
        args = {"name": name, "concurrency": rng.choice([1, 1, 3]), "streams": bool(stream_to)}
        yield node(name, "erratic", args, process=rng.choice("xy"), relay={"credits": 1}, **fields)


@pytest.mark.parametrize("seed", range(6))
def test_no_random_graph_deadlocks(seed):
    with Graph.load({"stages": list(random_graph(seed))}) as graph:
        for handle in [graph.submit(number, timeout=LONG) for number in range(40)]:
            try:
                assert handle.result()
            except GenerationError as error:
                assert "never reached the terminal" in str(error) or "route left out" in str(error)
        until_idle(graph)
        assert graph.stats()["a"]["count"] > 0
