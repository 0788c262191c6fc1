"""The contract of every relay back end, tested with each real library between two processes, on host memory."""

import os
import signal
import sys
import time

import numpy as np
import psutil
import pytest
import torch

from impasto import GenerationError, Graph, RequestError
from impasto.errors import CancelledError
from impasto.graph import StageDiedError
from impasto.graph.transport.relays.pull import TRANSFER_TIMEOUT

import rank_stages
from graph_kit import LONG, node, notes, pids, until, until_idle
from ray_cluster import NO_DNS
from relay_kit import OTHER_ADDRESS, stage_fields
from relay_stages import MB, noise

pytestmark = [pytest.mark.long, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]
LIBRARIES = ["nccl", "nixl", "mooncake"]
CREDITS = 2


@pytest.fixture(scope="module", params=["shm", *LIBRARIES, "ray"])
def graph(request, tmp_path_factory):
    with stage_fields(request.param, tmp_path_factory.mktemp("relay")) as fields:
        fields |= {"relay": {"slot_size_mb": 1, "credits": CREDITS}}
        stages = [
            {"name": "sender", "factory": "relay_stages.sender", "next": "receiver", "stream_to": ["receiver"]},
            {"name": "receiver", "factory": "relay_stages.receiver", "terminal": True},
        ]
        stages = [stages[0] | fields, stages[1] | fields | {"can_accept_stream_before_payload": True}]
        cluster = {}
        if request.param == "ray":  # each stage fills a node
            cluster = {"ray_address": request.getfixturevalue("ray_cluster").address, "ray_cpus": 2}
        with Graph.load({"stages": stages, "relay_backend": request.param}, env_defaults=NO_DNS, **cluster) as graph:
            yield graph


def round_trip(graph, data):
    return graph.run({"data": data}, timeout=2 * LONG)["data"]


def works(graph):
    return np.array_equal(round_trip(graph, noise(3 * MB)), noise(3 * MB))


def resource_usage(graph, name):
    return graph.run({"usage": True}, timeout=LONG)[name]


def is_back_to(before, graph, name):
    now = resource_usage(graph, name)
    return now["fds"] <= before["fds"] and now["threads"] <= before["threads"]


def test_arrays_of_every_kind(graph):
    grid = np.arange(24).reshape(2, 3, 4)
    arrays = [grid.astype(kind) for kind in ("?", "u1", "i2", ">i4", "f2", "f8", "c16", "U3", "M8[s]")]
    arrays += [grid.T, grid[:, ::-2], np.array(3.5), np.zeros((0, 3)), np.ones(3, [("a", "i1"), ("b", "f4", (2,))])]
    for sent, received in zip(arrays, round_trip(graph, arrays), strict=True):
        assert received.flags.writeable
        np.testing.assert_array_equal(received, sent, strict=True)


@pytest.mark.parametrize("sizes", [[0], [0, 0], [MB], [MB + 1], [3 * MB + 7, 5, 37 * MB, 0, MB], [3] * 500])
def test_a_payload_of_any_size_arrives(graph, sizes):
    arrays = [noise(size, seed) for seed, size in enumerate(sizes)]
    for sent, received in zip(arrays, round_trip(graph, arrays), strict=True):
        assert np.array_equal(received, sent)


def test_tensors_cross_by_the_library_and_only_on_loopback(graph):
    backend = graph.config.relay_backend
    assert works(graph)
    report = graph.run({"network": OTHER_ADDRESS if backend == "mooncake" else None}, timeout=LONG)
    sender, receiver = report["sender"], report["receiver"]
    connected = any(ports[::-1] in receiver["connections"] for ports in sender["connections"])
    assert connected == bool(sender["listening"]) == (backend in LIBRARIES)
    assert sender["exposed"] == receiver["exposed"] == []
    assert {*sender["peers"], *receiver["peers"]} <= {"127.0.0.1"}


@pytest.mark.parametrize(("count", "size"), [(200, 10), (12, 2 * MB + 3)])
def test_chunks_keep_their_order_and_their_values_though_the_sender_reuses_its_array(graph, count, size):
    handles = [graph.submit({"chunks": count, "chunk_size": size}) for _ in range(2)]
    for handle in handles:
        assert handle.result(LONG)["seen"] == [[number, number, size] for number in range(count)]


@pytest.mark.parametrize("cancel", [False, True])
def test_a_sender_waits_for_a_slow_receiver_until_it_reads_or_the_request_is_cancelled(graph, tmp_path, cancel):
    yields, go = tmp_path / "yields", tmp_path / "go"
    handle = graph.submit({"chunks": 20, "chunk_size": MB, "yields": str(yields), "wait": str(go)})
    until(lambda: notes(yields) > CREDITS)
    with pytest.raises(TimeoutError):
        handle.result(0.3)
    assert notes(yields) == CREDITS + 1
    if cancel:
        handle.cancel()
        with pytest.raises(CancelledError):
            handle.result(LONG)
    else:
        go.touch()
        assert len(handle.result(LONG)["seen"]) == 20
    until_idle(graph)
    assert works(graph)


def begin_a_long_transfer(graph, tmp_path):
    """Start a request that never ends by itself, and return its handle once part of its payload has arrived."""
    receiver = psutil.Process(pids(graph)["receiver"])
    start = receiver.memory_info().rss
    handle = graph.submit({"zeros": 400 * MB, "wait": str(tmp_path / "never")})
    until(lambda: receiver.memory_info().rss > start + 16 * MB)
    return handle


def test_finished_and_cancelled_transfers_leak_nothing(graph, tmp_path):
    assert works(graph)
    before = {name: resource_usage(graph, name) for name in ("sender", "receiver")}
    for _ in range(20):
        assert graph.run({"zeros": 10 * MB}, timeout=LONG) == {"size": 10 * MB}
    begin_a_long_transfer(graph, tmp_path).cancel()
    until_idle(graph)
    assert works(graph)
    for name, earlier in before.items():
        until(lambda: resource_usage(graph, name)["memory"] < earlier["memory"] + 100 * MB)  # noqa: B023
        assert resource_usage(graph, name)["fds"] <= earlier["fds"] + 8  # a library's further connections, or slots


def test_a_receiver_out_of_memory_fails_that_request_alone(graph):
    assert works(graph)
    before = pids(graph)
    graph.run({"memory_limit": 150 * MB}, timeout=LONG)
    try:
        with pytest.raises(GenerationError, match=r"stage receiver failed: .*Unable to allocate"):
            graph.run({"zeros": 300 * MB}, timeout=LONG)
    finally:
        graph.run({"memory_limit": None}, timeout=LONG)
    assert works(graph)
    assert pids(graph) == before


@pytest.mark.parametrize(("victim", "survivor"), [("receiver", "sender"), ("sender", "receiver")])
def test_a_death_during_a_transfer_neither_hangs_the_other_end_nor_leaks(graph, tmp_path, victim, survivor):
    assert graph.run({"zeros": 40 * MB}, timeout=LONG) == {"size": 40 * MB}
    before, processes = resource_usage(graph, survivor), pids(graph)
    handle = begin_a_long_transfer(graph, tmp_path)
    os.kill(processes[victim], signal.SIGKILL)
    killed = time.monotonic()
    with pytest.raises(StageDiedError):
        handle.result(LONG)
    assert works(graph)
    assert pids(graph)[survivor] == processes[survivor]
    until(lambda: is_back_to(before, graph, survivor))
    until(lambda: resource_usage(graph, survivor)["memory"] < before["memory"] + 100 * MB)
    assert time.monotonic() - killed < 0.9 * TRANSFER_TIMEOUT, "only the timeout freed it"


def test_torch_tensors_of_every_kind(graph):
    grid = torch.arange(24.0).reshape(4, 6)
    dtypes = [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.complex64, torch.bool, torch.uint16]
    sent = [grid.to(dtype) for dtype in dtypes]
    sent += [grid.T, grid[:1, 2], grid[1, 1], grid[:0], (grid * 1j).conj(), torch.randn(MB + 1).bfloat16()]
    for ours, received in zip(sent, round_trip(graph, sent), strict=True):
        assert (received.dtype, received.shape) == (ours.dtype, ours.shape)
        assert torch.equal(received.to(torch.complex128), ours.to(torch.complex128))


def test_nccl_edges_live_beside_a_stages_default_process_group():
    stages = [
        node("before", "echo", next="split"),
        node("split", "echo", tp_size=2, next="after") | {"factory": "rank_stages.mlp"},
        node("after", "echo", process="before"),
    ]
    inputs = torch.randn(12, 8, generator=torch.Generator().manual_seed(1))
    with Graph.load({"stages": stages, "relay_backend": "nccl"}, env_defaults=NO_DNS) as graph:
        handles = [graph.submit({"x": x}) for x in inputs]
        outputs = torch.stack([handle.result(LONG)["y"] for handle in handles])
    torch.testing.assert_close(outputs, rank_stages.whole_mlp()(inputs))


@pytest.mark.gpu
@pytest.mark.usefixtures("cuda")
def test_nccl_carries_a_tensor_from_one_gpu_to_another():
    if torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs two GPUs")
    stages = [node("a", "gpu_user", next="b", gpu=0), node("b", "gpu_user", gpu=1)]
    with Graph.load({"stages": stages, "relay_backend": "nccl"}, env_defaults=NO_DNS) as graph:
        result = graph.run({"tensor": torch.ones(3, dtype=torch.bfloat16)}, timeout=2 * LONG)
    assert (result["came_on"], result["tensor"].tolist()) == ("cuda", [4] * 3)


@pytest.mark.parametrize("backend", ["nixl", "mooncake"])
def test_a_missing_package_is_refused_with_its_extra(backend, monkeypatch):
    monkeypatch.setitem(sys.modules, backend, None)
    with pytest.raises(RequestError, match=f"{backend} is not installed.*pip install '{backend}") as caught:
        Graph.load({"stages": [node("a", "echo")], "relay_backend": backend})
    assert caught.value.field == "relay_backend"


def test_a_package_that_does_not_load_fails_the_start(tmp_path, monkeypatch):
    (tmp_path / "mooncake.py").write_text("raise ImportError('libibverbs.so.1: cannot open shared object file')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RequestError, match=r"mooncake does not load \(libibverbs"):
        Graph.load({"stages": [node("a", "echo")], "relay_backend": "mooncake"})
