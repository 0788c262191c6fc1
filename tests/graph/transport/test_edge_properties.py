"""Property tests of messages on an edge, with both ends in this process."""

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

from impasto.graph.spec import RelaySpec
from impasto.graph.transport.codec import pack
from impasto.graph.transport.edge import EdgeListener, Frame, Header, Hello, SocketEdgeSender
from impasto.runtime import ipc

from fuzzing import corrupted

DTYPES = st.sampled_from(["?", "u1", ">i2", "f2", "f8", "c8", "U2", "M8[s]", "u1,f4"]).map(np.dtype)
ARRAYS = hnp.arrays(DTYPES, hnp.array_shapes(min_dims=0, min_side=0, max_side=5))
PAYLOADS = st.lists(ARRAYS | ARRAYS.map(np.transpose) | st.none() | st.binary(max_size=3), max_size=4)


def comparable(value):
    return (value.dtype, value.shape, value.tobytes()) if isinstance(value, np.ndarray) else value


@pytest.fixture(scope="module")
def edge():
    """Yield a listener's address, and a queue of the messages that it receives."""
    arrived = queue.SimpleQueue()

    def deliver(source, header, value, ack):
        arrived.put((header.number, value))
        ack()

    handler = SimpleNamespace(relay=RelaySpec(), deliver=deliver, fail=lambda *failure: arrived.put(failure))
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{folder}/edges")
        listener.listen()
        with closing(EdgeListener(listener, {"b": handler})):
            yield listener.getsockname(), arrived


@given(st.sampled_from(["shm", "inline"]), st.sampled_from([7, 64, 100, 4096]), st.lists(PAYLOADS, max_size=3))
def test_messages_arrive_intact_and_in_order_for_any_segment_size(edge, backend, size, payloads):
    address, arrived = edge
    with closing(SocketEdgeSender(address, Hello("a", "b", RelaySpec(backend, size, credits=1)))) as sender:
        for number, payload in enumerate(payloads):
            sender.send(Header("payload", number, "id", flow=0), pack(payload, "it"), threading.Event())
        got = [arrived.get(timeout=60) for _ in payloads]
    assert [number for number, _ in got] == list(range(len(payloads)))
    assert [list(map(comparable, value)) for _, value in got] == [
        list(map(comparable, payload)) for payload in payloads
    ]


@given(st.lists(st.binary(max_size=20), max_size=3), st.integers(0, 100), st.integers(1, 9))
def test_a_stream_cut_at_any_byte_gives_its_complete_frames_and_then_eof(messages, cut, step):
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
def test_a_corrupted_frame_raises_what_a_listener_handles_and_leaks_no_descriptor(body, extra):
    before = psutil.Process().num_fds()
    ours, theirs = socket.socketpair()
    with ours, theirs, suppress(EOFError, ValueError):
        socket.send_fds(theirs, [struct.pack("!Q", len(body) + extra) + body], [theirs.fileno()])
        theirs.shutdown(socket.SHUT_WR)
        os.close(*ipc.read(ours, Frame)[1])
    assert psutil.Process().num_fds() <= before
