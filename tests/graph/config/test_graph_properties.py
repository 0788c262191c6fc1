"""What holds for every graph that is loaded, and for every message on an edge. Nothing here starts a process."""

import os
import queue
import socket
import struct
import tempfile
import threading
from contextlib import closing, suppress
from types import SimpleNamespace

import hypothesis.extra.numpy as hnp
import hypothesis.strategies as st
import msgspec
import numpy as np
import psutil
import pytest
from hypothesis import example, given

from impasto import RequestError
from impasto.cli import draw
from impasto.graph import load_config
from impasto.graph.config.plan import make_plan
from impasto.graph.spec import RelaySpec
from impasto.graph.transport.codec import pack
from impasto.graph.transport.link import Frame, Header, Hello, SocketLink
from impasto.graph.transport.port import Port
from impasto.runtime import ipc

from graph_kit import node
from junk import corrupted, damaged, junk, taken_or_refused

NAMES = "abcde"


@st.composite
def shapes(draw):
    """Each stage's targets and the senders that it waits for: a sound graph, with up to two edges or waits flipped."""
    names = NAMES[: draw(st.integers(1, len(NAMES)))]
    edges = {(a, b) for n, b in enumerate(names) if n for a in draw(st.sets(st.sampled_from(names[:n]), min_size=1))}
    waits = {(a, b) for a, b in edges if sum(b == target for _, target in edges) > 1}
    pairs = st.sets(st.tuples(st.sampled_from(names), st.sampled_from(names)), max_size=1)
    edges, waits = edges ^ draw(pairs), waits ^ draw(pairs)
    return {n: ([b for b in names if (n, b) in edges], [a for a in names if (a, n) in waits]) for n in names}


def answers(shape):
    """Whether a request passes each stage exactly once, found by running it."""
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
def test_a_graph_is_accepted_just_when_a_request_gets_through_it(shape):
    stages = [
        node(name, **({"next": targets} if targets else {}), **({"wait_for": waits, "merge_fn": "m"} if waits else {}))
        for name, (targets, waits) in shape.items()
    ]
    if answers(shape):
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


@given(damaged(FULL, junk(["a", "b", "tp", "name", "next"]) | st.sampled_from(NAMES)))
@example(FULL)
@example(changed(runtime_overrides={"a": {"x": "\udcff"}}))
@example(changed(env_defaults={"X": "\0"}))
@example(changed(stages=[node("a", args={"x": {2**64: 1}})], fused_stages=[]))
def test_a_damaged_graph_is_refused_in_a_line_or_can_be_drawn_saved_and_sent(values):
    with taken_or_refused():
        plan = make_plan(config := load_config(values))
        assert all(name in draw.text(config, plan) and name in draw.mermaid(config, plan) for name in plan.stages)
        assert msgspec.msgpack.encode(plan.stages)
        assert b"\0" not in b"".join(map(os.fsencode, config.env_defaults.values()))
        assert make_plan(load_config(config.to_dict())).processes == plan.processes
        return
    assert values != FULL


DTYPES = st.sampled_from(["?", "u1", ">i2", "f2", "f8", "c8", "U2", "M8[s]", "u1,f4"]).map(np.dtype)
ARRAYS = hnp.arrays(DTYPES, hnp.array_shapes(min_dims=0, min_side=0, max_side=5))
PAYLOADS = st.lists(ARRAYS | ARRAYS.map(np.transpose) | st.none() | st.binary(max_size=3), max_size=4)


def facts(value):
    return (value.dtype, value.shape, value.tobytes()) if isinstance(value, np.ndarray) else value


@pytest.fixture(scope="module")
def edge():
    """A port's address, and what it receives."""
    arrived = queue.SimpleQueue()

    def deliver(source, header, value, ack):
        arrived.put((header.number, value))
        ack()

    receiver = SimpleNamespace(relay=RelaySpec(), deliver=deliver, fail=lambda *failure: arrived.put(failure))
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{folder}/port")
        listener.listen()
        with closing(Port(listener, {"b": receiver})):
            yield listener.getsockname(), arrived


@given(st.sampled_from(["shm", "inline"]), st.sampled_from([7, 64, 100, 4096]), st.lists(PAYLOADS, max_size=3))
def test_messages_arrive_whole_and_in_order_wherever_they_are_cut(edge, backend, size, payloads):
    address, arrived = edge
    with closing(SocketLink(address, Hello("a", "b", RelaySpec(backend, size, credits=1)))) as link:
        for number, payload in enumerate(payloads):
            link.send(Header("payload", number, "id", flow=0), pack(payload, "it"), threading.Event())
        got = [arrived.get(timeout=60) for _ in payloads]
    assert [number for number, _ in got] == list(range(len(payloads)))
    assert [list(map(facts, value)) for _, value in got] == [list(map(facts, payload)) for payload in payloads]


@given(st.lists(st.binary(max_size=20), max_size=3), st.integers(0, 100), st.integers(1, 9))
def test_frames_that_trickle_in_and_stop_anywhere_give_the_whole_ones_and_then_an_end(messages, cut, step):
    frames = [struct.pack("!Q", len(body)) + body for body in map(msgspec.msgpack.encode, messages)]
    data, (ours, theirs) = b"".join(frames)[:cut], socket.socketpair()

    def trickle():
        with theirs:
            for start in range(0, len(data), step):
                theirs.sendall(data[start : start + step])

    sender, got = ipc.spawn("trickle", trickle), []
    with ours, suppress(EOFError):
        while True:
            got.append(ipc.read(ours)[0])
    sender.join()
    assert got == [message for n, message in enumerate(messages) if len(b"".join(frames[: n + 1])) <= cut]


FRAME = msgspec.msgpack.encode(Frame(Header("chunk", 1, "id", 1), b"body", [0, 0, 8, 8, None]))


@given(corrupted(FRAME, [b"", b"\xc1", b"\xff", b"\xdd\xff\xff\xff\xff", b"\x91" * 5000]), st.sampled_from([0, 2**60]))
@example(FRAME, 2**63)
def test_a_damaged_frame_is_an_error_that_a_port_expects_and_leaks_no_descriptor(body, extra):
    before = psutil.Process().num_fds()
    ours, theirs = socket.socketpair()
    with ours, theirs, suppress(EOFError, ValueError):
        socket.send_fds(theirs, [struct.pack("!Q", len(body) + extra) + body], [theirs.fileno()])
        theirs.shutdown(socket.SHUT_WR)
        os.close(*ipc.read(ours, Frame)[1])
    assert psutil.Process().num_fds() <= before
