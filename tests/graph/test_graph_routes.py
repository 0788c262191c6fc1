"""Payloads through running graphs: routes, joins, terminals, batches, errors and settings."""

import os
import threading
from collections import UserDict
from concurrent.futures import ThreadPoolExecutor

import pytest

from impasto import CancelledError, GenerationError, Graph, ModelError, RequestError
from impasto.graph import DeadlineError

from graph_kit import LONG, node, notes, pids, until, until_idle
from helpers import ROOT, blocks


@pytest.fixture(scope="module", params=["apart", "together"])
def running(request):
    """A diamond-shaped graph, once with a process for each stage and once in a single process."""
    stages = [
        node("fork", next=["left", "right"], route_fn="by_route", project_payload={"left": "graph_stages.mark_left"}),
        node("left", next="join", args={"concurrency": 3}),
        node("right", next="join"),
        node("join", wait_for=["left", "right"], merge_fn="merge", wait_for_fn="by_wanted"),
    ]
    placement = {"process": "all"} if request.param == "together" else {}
    with Graph.load({"stages": [stage | placement for stage in stages]}) as graph:
        assert len(set(pids(graph).values()) - {os.getpid()}) == (1 if placement else 4)
        yield graph


@pytest.fixture
def diamond(running):
    yield running
    until_idle(running)
    assert set(running.run({}, timeout=LONG)["merged"]) == {"left", "right"}


def test_fan_out_projects_and_fan_in_merges(diamond):
    assert diamond.run({"n": 1}) == {
        "merged": {
            "left": {"n": 1, "trail": ["fork", "left"], "projected": True},
            "right": {"n": 1, "trail": ["fork", "right"]},
        },
        "trail": ["join"],
    }


def test_a_route_leaves_a_branch_out(diamond):
    before = diamond.stats()
    assert list(diamond.run({"route": "right", "wanted": ["right"]})["merged"]) == ["right"]
    counts = {name: stats["count"] - before[name]["count"] for name, stats in diamond.stats().items()}
    assert counts == {"fork": 1, "left": 0, "right": 1, "join": 1}


def test_a_join_does_not_wait_for_what_it_does_not_want(diamond, tmp_path):
    result = diamond.run({"wanted": "right", "left": {"wait": str(tmp_path / "never")}}, timeout=LONG)
    assert list(result["merged"]) == ["right"]


@pytest.mark.parametrize(
    ("payload", "message"),
    [
        ({"route": []}, r"stage fork failed: route_fn returned \[\]; return some of: left, right"),
        ({"route": "join"}, "route_fn returned 'join'"),
        ({"route": None}, "route_fn returned None"),
        ({"route": "left"}, "stage join failed: it waits for right, which this request's route left out"),
        ({"wanted": ["fork"]}, "stage join failed: wait_for_fn returned"),
        ({"right": {"raise": "other"}}, "stage right failed: ZeroDivisionError: no luck"),
        ({"left": {"raise": "exit"}}, "stage left failed: SystemExit"),
        ({"left": {"odd": 1}}, r"stage left failed: output\['deep'\]\[0\] is a object, which is not plain data"),
    ],
)
def test_an_error_names_its_stage(diamond, payload, message):
    with pytest.raises(GenerationError, match=message):
        diamond.run(payload, timeout=LONG)


def test_a_request_error_keeps_its_field_and_stops_the_other_branch(diamond, tmp_path):
    with pytest.raises(RequestError, match=r"^pitch: is too high") as caught:
        diamond.run({"right": {"raise": "request"}, "left": {"wait": str(tmp_path / "never")}}, timeout=LONG)
    assert caught.value.field == "pitch"
    assert "graph_stages.py" in str(caught.value.__cause__)


def test_bad_submissions_are_refused(diamond):
    loop = []
    loop.append(loop)
    huge = {"seed": 2**64}, r"payload\['seed'\] cannot be sent .* within 64 bits"
    for payload, message in [({"a": {1}}, r"payload\['a'\] is a set"), (loop, "itself"), huge]:
        with pytest.raises(RequestError, match=message):
            diamond.submit(payload)
    for timeout in (0, float("nan"), "1"):
        with pytest.raises(RequestError, match="timeout: must be"):
            diamond.submit({}, timeout=timeout)


def test_many_threads_each_get_their_own_answer(diamond):
    with ThreadPoolExecutor(16) as pool:
        results = list(pool.map(lambda n: diamond.run({"n": n}, timeout=LONG), range(200)))
    assert [(r["merged"]["left"]["n"], r["merged"]["right"]["n"]) for r in results] == [(n, n) for n in range(200)]


def test_concurrency_and_credits_bound_what_is_in_flight(diamond, tmp_path):
    actions = {"note": str(tmp_path / "in"), "wait": str(tmp_path / "go")}
    before = diamond.stats()["fork"]["count"]
    handles = [diamond.submit({"left": actions}) for _ in range(12)]

    def state():
        stats = diamond.stats()
        return stats["left"]["running"], stats["left"]["queue"], stats["fork"]["count"] - before, stats["fork"]["queue"]

    # Three are inside left, two wait on its credits, and fork holds a sixth. The rest wait for fork.
    until(lambda: state() == (3, 2, 6, 6) and notes(tmp_path / "in") == 3)
    (tmp_path / "go").touch()
    assert all(handle.result(LONG) for handle in handles)
    assert diamond.stats()["left"]["seconds"] > 0 < diamond.stats()["left"]["queue_seconds"]


def test_cancel_ends_a_request_once_and_a_queued_one_never_starts(diamond, tmp_path):
    actions = {
        "fork": {"note": str(tmp_path / "in"), "deaf": str(tmp_path / "go")},
        "left": {"note": str(tmp_path / "x")},
    }
    handles, ends = [diamond.submit(actions) for _ in range(6)], []
    until(lambda: notes(tmp_path / "in"))
    for handle in handles:
        handle.add_done_callback(ends.append)
        assert handle.cancel() and handle.cancel()
        with pytest.raises(CancelledError):
            handle.result(0)
    until(lambda: diamond.stats()["fork"]["queue"] == 0)
    (tmp_path / "go").touch()
    until_idle(diamond)
    assert (ends, notes(tmp_path / "in"), notes(tmp_path / "x")) == (handles, 1, 0)
    finished = diamond.submit({})
    assert finished.result(LONG) and not finished.cancel()


def test_the_timeout_of_submit_stops_the_request_but_that_of_result_does_not(diamond, tmp_path):
    with pytest.raises(DeadlineError, match=r"took over 0\.05 s"):
        diamond.run({"left": {"wait": str(tmp_path / "never")}}, timeout=0.05)
    handle = diamond.submit({"left": {"wait": str(tmp_path / "go")}}, timeout=float("inf"))
    with pytest.raises(TimeoutError):
        handle.result(0.01)
    (tmp_path / "go").touch()
    assert handle.result(LONG)


def test_terminals():
    stages = [node("fork", next=["left", "right"], route_fn="by_route"), node("left"), node("right")]
    with Graph.load({"stages": stages, "terminal_stages_fn": "graph_stages.by_terminals"}) as graph:
        assert graph.run({}) == {"left": {"trail": ["fork", "left"]}, "right": {"trail": ["fork", "right"]}}
        assert graph.run({"terminals": ["right"]})["trail"] == ["fork", "right"]
        assert list(graph.run({"route": "left"})) == ["left"]
        with pytest.raises(GenerationError, match="never reached the terminal stage right"):
            graph.run({"route": "left", "terminals": "right"}, timeout=LONG)
        with pytest.raises(GenerationError, match="terminal_stages_fn returned"):
            graph.run({"terminals": ["fork"]})
        until_idle(graph)


def test_exclusive_routes_meet_without_a_join():
    stages = [node("fork", next=["left", "right"], route_fn="by_route"), node("left", next="right"), node("right")]
    with Graph.load({"stages": stages[::-1], "entry_stage": "fork"}) as graph:
        assert graph.run({"route": "left"})["trail"] == ["fork", "left", "right"]
        assert graph.run({"route": "right"})["trail"] == ["fork", "right"]
        with pytest.raises(GenerationError, match="stage right failed: a second payload came"):
            graph.run({"right": {"wait": "never"}}, timeout=LONG)


def test_queued_requests_form_a_batch_and_only_the_bad_one_fails(tmp_path):
    with Graph.load({"stages": [node("batcher", "Batcher")]}) as graph:

        def submit_while_blocked(gate, *payloads):
            graph.submit({"n": -1, "note": str(tmp_path / f"{gate}.in"), "wait": str(tmp_path / gate)})
            until(lambda: notes(tmp_path / f"{gate}.in"))
            handles = [graph.submit(payload) for payload in payloads]
            until(lambda: not graph._coordinator.backlog and graph.stats()["batcher"]["queue"] == len(payloads))
            (tmp_path / gate).touch()
            return handles

        handles = submit_while_blocked("one", *({"n": n} for n in range(6)))
        assert [h.result(LONG) for h in handles] == [[n, 4 if n < 4 else 2, h.id] for n, h in enumerate(handles)]
        good, poisoned, refused = submit_while_blocked("two", {"n": 1}, {"poison": 1}, {"refuse": 1})
        assert good.result(LONG)[0] == 1
        with pytest.raises(GenerationError, match="poisoned"):
            poisoned.result(LONG)
        with pytest.raises(RequestError, match="n: is odd"):
            refused.result(LONG)
        with pytest.raises(GenerationError, match="a batch of 1 returned 0"):
            graph.run({"short": 1})


def test_settings_reach_the_factory_and_the_process(monkeypatch):
    monkeypatch.setenv("ALREADY", "mine")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr("impasto.graph.config.plan.usable_cores", lambda: 6)
    runtime = {"max_seq_len": 64, "video_fps": 2.5, "sglang_server_args": {"mem_fraction_static": 0.4}}
    mapping = {"max_seq_len": "length", "video_fps": "rate"}
    config = {
        "stages": [
            node("a", next="b"),
            node("b", "report", {"x": 1, "y": 1}, runtime=runtime, runtime_arg_map=mapping),
        ],
        "env_defaults": {"ALREADY": "theirs", "ABSENT": 7},
        "runtime_overrides": {"b": {"y": 2}},
    }
    with Graph.load(config, model_path="org/model", b_memory_fraction=0.5, runtime_overrides={"b": {"z": 3}}) as graph:
        handle = graph.submit(UserDict(n=1))  # as a tokenizer's output is
        seen = handle.result(LONG)
    mapped = {"length": 64, "rate": 2.5, "mem_fraction_static": 0.4, "fraction": 0.5}
    assert seen["args"] == {"model_path": "org/model", "device": "cpu", "x": 1, "y": 2, "z": 3, **mapped}
    assert [seen["env"][name] for name in ("ALREADY", "ABSENT", "OMP_NUM_THREADS")] == ["mine", "7", "3"]
    assert (seen["torch"], seen["id"], seen["was"]) == (False, handle.id, {"n": 1})


@pytest.mark.parametrize(
    ("stage", "error", "message"),
    [
        (node("b", "fragile", {"flag": "."}), ModelError, "^stage b could not start: OSError: the weights are gone$"),
        (node("b", "crashing"), ModelError, "^stage b could not start: its process exited with status 7$"),
        (node("b", "absent"), RequestError, "stages.b.factory: cannot import"),
        (node("b", "not_a_stage"), RequestError, "returned a int"),
        (node("b", "echo"), RequestError, "a streams to this stage; give it a `chunks` parameter"),
    ],
)
def test_a_failed_start_is_one_line_and_leaves_nothing(stage, error, message):
    before = set(threading.enumerate())
    with pytest.raises(error, match=message):
        Graph.load({"stages": [node("a", next="b", stream_to=["b"]), stage]})
    until(lambda: set(threading.enumerate()) <= before)


def test_the_docs_show_the_example_and_their_code_runs(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    page = (ROOT / "docs/reference/graphs.md").read_text()
    assert (ROOT / "examples/graph/words.yaml").read_text() in page
    parts, programs = blocks("docs/reference/graphs.md", "py"), blocks("docs/reference/graphs.md", "python")
    assert parts[0] in (ROOT / "examples/graph/words.py").read_text()
    for code in (*parts, programs[0]):
        exec(code, {"__name__": "__main__"})
    assert capsys.readouterr().out.startswith("shout TO!\nshout BE!\n{'words': 2}\n")
