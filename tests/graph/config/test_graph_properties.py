"""Property tests of graph validation. No graph is started."""

import os

import hypothesis.strategies as st
import msgspec
import pytest
from hypothesis import example, given

from impasto import RequestError
from impasto.cli.graph import render_mermaid, render_text
from impasto.graph import load_config
from impasto.graph.config.plan import make_plan

from fuzzing import any_value, damaged, taken_or_refused
from graph_kit import node

NAMES = "abcde"


@st.composite
def shapes(draw):
    """Draw {stage: (targets, senders it waits for)}: a valid graph, with up to two edges or waits flipped."""
    names = NAMES[: draw(st.integers(1, len(NAMES)))]
    edges = {(a, b) for n, b in enumerate(names) if n for a in draw(st.sets(st.sampled_from(names[:n]), min_size=1))}
    waits = {(a, b) for a, b in edges if sum(b == target for _, target in edges) > 1}
    pairs = st.sets(st.tuples(st.sampled_from(names), st.sampled_from(names)), max_size=1)
    edges, waits = edges ^ draw(pairs), waits ^ draw(pairs)
    return {n: ([b for b in names if (n, b) in edges], [a for a in names if (a, n) in waits]) for n in names}


def runs_each_stage_once(shape):
    """Simulate a request, and return whether it passes each stage exactly once."""
    ran, inboxes, due = [], {name: [] for name in shape}, ["a"]
    while due and len(ran) <= len(shape):
        ran.append(name := due.pop())
        for target in shape[name][0]:
            inboxes[target].append(name)
            if not (waits := shape[target][1]) or sorted(inboxes[target]) == waits:
                due.append(target)
    joined = all(sorted(inboxes[name]) == waits for name, (_, waits) in shape.items() if waits)
    return sorted(ran) == list(shape) and joined and not inboxes["a"]


@given(shapes())
def test_a_graph_is_accepted_if_and_only_if_a_request_gets_through_it(shape):
    stages = [
        node(name, **({"next": targets} if targets else {}), **({"wait_for": waits, "merge_fn": "m"} if waits else {}))
        for name, (targets, waits) in shape.items()
    ]
    if runs_each_stage_once(shape):
        plan = make_plan(load_config({"stages": stages}))
        assert [name for process in plan.processes for name in process.stages] == list(shape)
    else:
        with pytest.raises(RequestError, match=r"^stages.*\b[a-e]\b"):
            load_config({"stages": stages})


RUNTIME = {"max_seq_len": 8, "resources": {"total_gpu_memory_fraction": 0.5}}
FULL = {
    "name": "full",
    "entry_stage": "a",
    "stages": [
        node("a", next="b", process="p", relay={"credits": 1, "slot_size_mb": 1, "device": "cpu"}),
        node("b", next=["c", "d"], stream_to=["c"], route_fn="route", project_payload={"c": "m.f"}),
        node("c", next="d", gpu=0, runtime=RUNTIME, runtime_arg_map={"max_seq_len": "length"}),
        node("d", wait_for=["b", "c"], merge_fn="merge", tp_size=2, parallelism={"tp": 2}, gpu=[1, 2]),
    ],
    "fused_stages": [["a", "b"]],
    "runtime_overrides": {"a": {"x": [1]}},
    "env_defaults": {"OMP_NUM_THREADS": 1, "X": "y"},
    "capabilities": {"tasks": ["chat"], "voices": ["v"]},
    "endpoints": {"base_path": "/tmp"},
}


def changed(**fields):
    return FULL | fields


@given(damaged(FULL, any_value(["a", "b", "tp", "name", "next"]) | st.sampled_from(NAMES)))
@example(FULL)
@example(changed(runtime_overrides={"a": {"x": "\udcff"}}))
@example(changed(env_defaults={"X": "\0"}))
@example(changed(stages=[node("a", args={"x": {2**64: 1}})], fused_stages=[]))
def test_a_corrupted_graph_is_refused_in_one_line_or_can_be_drawn_saved_and_sent(values):
    with taken_or_refused():
        plan = make_plan(config := load_config(values))
        assert all(name in render_text(config, plan) and name in render_mermaid(config, plan) for name in plan.stages)
        assert msgspec.msgpack.encode(plan.stages)
        assert b"\0" not in b"".join(map(os.fsencode, config.env_defaults.values()))
        assert make_plan(load_config(config.to_dict())).processes == plan.processes
        return
    assert values != FULL
