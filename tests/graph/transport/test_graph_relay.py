"""Payloads and tensors between processes, over the default shared-memory relay."""

import os
import sys

import msgspec
import numpy as np
import pytest
import torch

from impasto import GenerationError, Graph, RequestError
from impasto.graph.transport.codec import pack, unpack

from graph_kit import LONG, node, pids, slots, until
from relay_stages import MB, noise

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(scope="module")
def graph():
    relay = {"slot_size_mb": 4}
    with Graph.load({"stages": [node("a", "echo", next="b", relay=relay), node("b", "echo", relay=relay)]}) as graph:
        yield graph


def test_builtin_types_arrive_unchanged(graph):
    payload = {"a": [1, -2.5, True, None, "é", b"\0" * MB, {3: {}}], "big": 2**63, "inf": float("inf")}
    assert graph.run(payload) == payload
    assert [graph.run(falsy) for falsy in (None, 0, "", [])] == [None, 0, "", []]
    assert graph.run((np.float32(1.5), np.int64(2), bytearray(b"x"))) == [1.5, 2, b"x"]


def test_arrays_of_every_kind(graph):
    grid = np.arange(24).reshape(2, 3, 4)
    arrays = [grid.astype(kind) for kind in ("?", "u1", "i2", ">i4", "f2", "f8", "c16", "U3", "S2", "M8[s]")]
    arrays += [grid.T, grid[:, ::-2], np.array(3.5), np.zeros((0, 3)), np.ones(3, [("a", "i1"), ("b", "f4", (2,))])]
    for sent, received in zip(arrays, graph.run({"deep": [arrays]})["deep"][0], strict=True):
        assert received.flags.writeable
        np.testing.assert_array_equal(received, sent, strict=True)
    assert graph.run(np.zeros(0)).shape == (0,)


def test_torch_tensors_of_every_dtype():
    dtypes = [
        torch.bfloat16,
        torch.float16,
        torch.float8_e4m3fn,
        torch.float64,
        torch.complex64,
        torch.bool,
        torch.uint16,
    ]
    grid = torch.arange(24.0).reshape(4, 6)
    sent = [grid.to(dtype) for dtype in dtypes]
    sent += [grid.T, grid[:1, 2], grid[1, 1], grid[:0], grid.clone().requires_grad_(), (grid * 1j).conj()]
    sent += [torch.randn(MB).bfloat16()]
    with Graph.load({"stages": [node("a", "echo")]}) as graph:
        for ours, received in zip(sent, graph.run(sent, timeout=2 * LONG), strict=True):
            assert (received.dtype, received.shape) == (ours.dtype, ours.shape)
            assert torch.equal(received.to(torch.complex128), ours.to(torch.complex128))


@pytest.mark.parametrize("value", [np.array([{}]), np.ma.array([1]), torch.eye(2).to_sparse(), 1j, {(1, 2): 3}])
def test_an_unserializable_value_is_refused(graph, value):
    with pytest.raises(RequestError, match=r"payload\['x'\] (is|has) a"):
        graph.submit({"x": value})


def test_an_encoded_payload_holds_no_pickle_and_no_tensor_bytes():
    packed = pack({"a": np.zeros(MB)}, "payload")
    assert msgspec.msgpack.decode(packed.body) == {"a": msgspec.msgpack.Ext(0, bytes(4))}
    assert unpack(packed.body, ["it"]) == {"a": "it"}


@pytest.mark.parametrize("sizes", [[4 * MB], [4 * MB + 1], [3 * MB + 7, 5, 37 * MB, 0, MB]])
def test_a_payload_of_any_size_arrives(graph, sizes):
    arrays = [noise(size, size) for size in sizes]
    assert all(map(np.array_equal, graph.run(arrays, timeout=LONG), arrays))


@linux
def test_slots_are_reused_and_a_kept_result_is_never_overwritten(graph):
    handles = [graph.submit(noise(2 * MB, seed)) for seed in range(30)]
    kept = [handle.result(LONG) for handle in handles]
    assert all(np.array_equal(array, noise(2 * MB, seed)) for seed, array in enumerate(kept))
    assert 0 < len(slots(pids(graph)["b"])) <= 12  # two edges, each with 2 credits and 4 pinned slots


@linux
def test_a_slot_takes_memory_only_where_written_and_outlives_the_graph_only_in_a_result():
    before = slots(os.getpid())
    with Graph.load({"stages": [node("a", "echo")]}) as graph:
        result = graph.run(noise(2 * MB))
        folder = f"/proc/{pids(graph)['a']}/fd"
        paths = [entry.path for entry in os.scandir(folder) if "impasto-slot" in os.path.realpath(entry.path)]
        assert {(os.stat(path).st_size, os.stat(path).st_blocks * 512 <= 4 * MB) for path in paths} == {
            (512 * MB, True)
        }
    assert np.array_equal(result, noise(2 * MB))
    del result
    until(lambda: slots(os.getpid()) <= before)


@linux
def test_an_idle_edge_frees_the_memory_of_a_large_payload(monkeypatch):
    def resident():
        paths = [entry.path for entry in os.scandir(f"/proc/{pids(graph)['a']}/fd")]
        return sorted(os.stat(path).st_blocks * 512 for path in paths if "impasto-slot" in os.path.realpath(path))

    monkeypatch.setattr("impasto.graph.transport.relays.shm._IDLE_SECONDS", 0.05)  # of this process's own edge
    with Graph.load({"stages": [node("a", "echo")]}) as graph:
        for seed in (0, 1):
            assert np.array_equal(graph.run(noise(40 * MB, seed)), noise(40 * MB, seed))
            until(lambda: resident()[0] <= 16 * MB)


@pytest.mark.parametrize("fused", [True, False])
def test_only_fused_stages_share_a_tensor(fused):
    stages = [node("a", "address", next="b"), node("b", "address", process="elsewhere" if fused else "a")]
    with Graph.load({"stages": stages, "fused_stages": [["a", "b"]] if fused else []}) as graph:
        first, second = graph.run({"array": noise(100)})["at"]
        assert pids(graph)["a"] == pids(graph)["b"]
        assert (first == second) == fused


@pytest.mark.gpu
@pytest.mark.usefixtures("cuda")
def test_a_gpu_stage_gets_its_tensors_there_and_keeps_to_its_fraction():
    runtime = {"resources": {"total_gpu_memory_fraction": 0.1}}
    stages = [node("a", "gpu_user", next="b", gpu=0, runtime=runtime), node("b", "gpu_user", gpu=0, runtime=runtime)]
    with Graph.load({"stages": stages}) as graph:
        result = graph.run({"tensor": torch.ones(3, dtype=torch.bfloat16), "share": 0.05})
        assert (result["came_on"], result["tensor"].device.type, result["tensor"].tolist()) == ("cuda", "cpu", [4] * 3)
        with pytest.raises(GenerationError, match="stage a failed: OutOfMemoryError"):
            graph.run({"tensor": torch.ones(3), "share": 0.2})
