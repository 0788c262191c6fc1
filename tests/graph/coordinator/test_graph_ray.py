"""Stage graphs on a real two-node Ray cluster."""

import io
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import psutil
import pytest
import torch

from impasto import Graph, RequestError
from impasto.errors import ModelError
from impasto.graph import NoRoomError, StageDiedError, load_config
from impasto.graph.config.plan import make_plan
from impasto.runtime.ray.connection import connect

import rank_stages
import tiny
from echo_server import SYNC, create
from graph_kit import LONG, gone, node, notes, pids, until, until_idle
from helpers import psnr, stock, stock_pipeline
from ray_cluster import RayCluster
from relay_stages import MB, noise
from serving import PATIENCE, Server, finished, has_ended, refusal, wait_for

pytestmark = pytest.mark.long

NOWHERE = "127.0.0.1:1"  # for what is refused before any connection


@pytest.fixture(scope="module")
def nodes():
    with RayCluster(gpus=1) as started:
        yield started


def store_used_by_actor_of(pid):
    """The bytes of its node's object store that it has touched."""
    return sum(part.rss for part in psutil.Process(pid).parent().memory_maps() if "plasma" in part.path)


def replace_the_node(nodes, graph, stage):
    """Only after the graph has stopped waiting for one."""
    with pytest.raises(NoRoomError, match=f"stage {stage}.* is waiting for room .* needs 4 CPUs and 0 GPUs"):
        graph.run({}, timeout=LONG)
    assert not graph.healthy
    new = nodes.add_node(gpus=1)
    until(lambda: graph.healthy)
    return new


def test_a_graph_spans_the_nodes_and_outlives_one(nodes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stages = [node("a", next="b"), node("b", next="c"), node("c", "echo", process="a")]
    with Graph.load({"stages": stages}, ray_address=nodes.address, ray_cpus=2) as graph:
        homes = {name: nodes.node_of(pid) for name, pid in pids(graph).items()}
        assert {homes["a"], homes["b"]} == {nodes.nodes[0], nodes.nodes[-1]}
        assert {name: stats["node"] for name, stats in graph.stats().items()} == {n: h.id for n, h in homes.items()}
        assert all(store_used_by_actor_of(pid) < MB for pid in pids(graph).values())
        result = graph.run({"data": noise(20 * MB)}, timeout=LONG)
        assert result["trail"] == ["a", "b"] and np.array_equal(result["data"], noise(20 * MB))
        assert all(store_used_by_actor_of(pid) >= 8 * MB for pid in pids(graph).values())

        victim, survivor = ("a", "b") if homes["a"] is nodes.nodes[-1] else ("b", "a")
        kept = pids(graph)[survivor]
        held = graph.submit({"b": {"note": "reached", "wait": "never"}})
        until(lambda: notes(tmp_path / "reached"))  # so the stage has this working folder
        nodes.nodes[-1].kill()
        with pytest.raises(StageDiedError, match=f"stage {victim}.* was lost with its Ray actor or node"):
            held.result(LONG)
        new = replace_the_node(nodes, graph, victim)
        assert np.array_equal(graph.run({"data": noise(MB)}, timeout=LONG)["data"], noise(MB))
        assert new.holds(pids(graph)[victim]) and pids(graph)[survivor] == kept
        until_idle(graph)
        last = pids(graph)
    assert all(map(gone, last.values()))
    with connect(nodes.address).reserve(2, cpus=2) as everything:
        assert everything.wait(LONG)


def test_a_stages_ranks_span_the_nodes_and_outlive_one(nodes):
    stages = [node("split", "echo", tp_size=2) | {"factory": "rank_stages.mlp"}]
    inputs = torch.randn(6, 8, generator=torch.Generator().manual_seed(1))
    with Graph.load({"stages": stages}, ray_address=nodes.address, ray_cpus=2) as graph:
        results = [handle.result(LONG) for handle in [graph.submit({"x": x}) for x in inputs]]
        torch.testing.assert_close(torch.stack([each["y"] for each in results]), rank_stages.whole_mlp()(inputs))
        ranks = results[0]["pids"]
        assert {nodes.node_of(pid) for pid in ranks} == {nodes.nodes[0], nodes.nodes[-1]}
        nodes.nodes[-1].kill()
        until(lambda: graph.stats()["split"]["restarts"])
        replace_the_node(nodes, graph, "split")
        torch.testing.assert_close(graph.run({"x": inputs[0]}, timeout=LONG)["y"], results[0]["y"])
        assert all(map(gone, ranks))


def test_a_transfer_library_joins_stages_on_two_nodes(nodes):
    stages = [node("a", "echo", next="b"), node("b", "echo")]
    with Graph.load({"stages": stages}, relay_backend="nccl", ray_address=nodes.address, ray_cpus=2) as graph:
        assert np.array_equal(graph.run(noise(3 * MB), timeout=LONG), noise(3 * MB))
        ours, theirs = (psutil.Process(pid).net_connections() for pid in pids(graph).values())
        assert {each.laddr for each in ours} & {each.raddr for each in theirs}


def stages_on(ray_node):
    return [child for each in ray_node.processes() if "LauncherActor" in each.name() for child in each.children()]


def frames_of(data):
    with av.open(io.BytesIO(data)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def test_a_served_graph_loses_no_stored_job_with_a_node(nodes, tmp_path, folder):
    call = tiny.CALLS["wan21"] | {"num_inference_steps": 4}
    shape = {name: call[name] for name in ("width", "height", "num_frames", "max_sequence_length")}
    fields = {name: value for name, value in call.items() if name != "prompt"}
    head, doomed = nodes.nodes[0], nodes.nodes[-1]
    flags = ["--graph", "diffusion", "--ray-address", nodes.address, "--warmup-request", json.dumps(shape)]
    with Server(tmp_path, folder("wan21"), *flags, device=None) as server, ThreadPoolExecutor() as pool:
        worker, survivors, victims = server.worker, stages_on(head), stages_on(doomed)
        assert sorted(map(len, (survivors, victims))) == [1, 2] and not worker.children()
        for victim in victims:
            victim.suspend()  # so that the jobs are still in the graph when the node goes
        jobs = [create(server, call["prompt"], seed=seed, **fields) for seed in range(3)]
        waiter = pool.submit(server.http.post, SYNC, json=call)
        wait_for(lambda: server.metric("replica_jobs") == 4)
        doomed.kill()
        wait_for(lambda: server.health() == "restarting")
        jobs.append(create(server, call["prompt"], seed=3, **fields))
        assert "Retry-After" in waiter.result().headers and refusal(waiter.result(), 503)
        assert "is waiting for room in the cluster" in server.log

        new = nodes.add_node(gpus=1)
        clips = [stock(stock_pipeline(folder("wan21")), seed, **call)[0] for seed in range(4)]
        for seed, job in enumerate(jobs):
            assert finished(server, job["id"])["status"] == "completed"
            frames = frames_of(server.http.get(f"/v1/videos/{job['id']}/content").content)
            assert np.argmax([psnr(frames, clip) for clip in clips]) == seed  # MP4 loses much of a random model's noise
        assert server.worker == worker and not any(map(has_ended, survivors))

        stages = stages_on(head) + stages_on(new)
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0 and "Traceback" not in server.log
        wait_for(lambda: all(map(has_ended, stages)))


def test_stages_that_share_a_gpu_get_the_same_one(nodes, tmp_path):
    """The GPUs are only numbers, so each process notes what it was given, and fails once all have."""
    python = tmp_path / "python"
    python.write_text(f"""#!{sys.executable}
import json, os, pathlib, socket, sys, time
from impasto.runtime import ipc
(spec, _), _ = ipc.read(socket.socket(fileno=int(sys.argv[-1])))
(stage,) = spec["stages"]
folder = pathlib.Path({str(tmp_path)!r})
seen = os.getsid(0), os.environ["CUDA_VISIBLE_DEVICES"], stage["gpu"], stage["relay"]["device"]
(folder / stage["name"]).write_text(json.dumps(seen))
while sum(bool(file.read_text()) for file in folder.iterdir()) < 5:
    time.sleep(0.01)
sys.exit(3)
""")
    python.chmod(0o755)
    shared = {"gpu": 5, "runtime": {"resources": {"total_gpu_memory_fraction": 0.4}}}
    stages = [node("a", next="b", **shared), node("b", next="c", gpu=2), node("c", next="d", **shared), node("d")]
    with pytest.raises(ModelError, match="could not start: its process exited with status 3"):
        Graph.load({"stages": [each | {"worker_python": str(python)} for each in stages]}, ray_address=nodes.address)
    a, b, c, d = (json.loads((tmp_path / name).read_text()) for name in "abcd")
    assert a == c and a[0] != b[0]
    assert a[1:] == b[1:] == ["0", 0, "cuda:0"]
    assert d[1:] == ["", None, "cpu"]


def test_a_python_that_the_node_lacks_fails_the_start(nodes):
    with pytest.raises(ModelError, match=r"stage a could not start: .*/no/such/python"):
        Graph.load({"stages": [node("a", worker_python="/no/such/python")]}, ray_address=nodes.address)


@pytest.mark.parametrize(
    ("stages", "overrides", "message"),
    [
        ([node("a")], {"ray_address": NOWHERE, "relay_backend": "shm"}, "relay_backend: shm cannot cross"),
        ([node("a")], {"relay_backend": "ray"}, "relay_backend: is for a Ray cluster"),
        ([node("a")], {"ray_cpus": 2}, "ray_cpus: is for a Ray cluster"),
        ([node("a")], {"ray_address": "head"}, "ray_address: 'head' is not an address"),
        ([node("a", gpu=0, next="b"), node("b", gpu=1, process="a")], {"ray_address": NOWHERE}, "b.process: has GPUs"),
        ([node("a", gpu=0, relay={"device": "cuda:1"})], {"ray_address": NOWHERE}, "a.relay.device: cuda:1 is not"),
    ],
)
def test_what_a_cluster_cannot_do_is_refused(stages, overrides, message):
    with pytest.raises(RequestError, match=message):
        make_plan(load_config({"stages": stages}, **overrides))


def test_the_relay_is_rays_only_where_none_was_chosen():
    plain = load_config({"stages": [node("a")]}, a_gpu=0)
    on_ray = load_config(plain, ray_address=NOWHERE)
    assert (plain.relay_backend, on_ray.relay_backend) == ("shm", "ray")
    assert load_config(on_ray.to_dict()) == on_ray
    with pytest.raises(RequestError, match="shm cannot cross"):
        load_config(load_config(plain, relay_backend="shm"), ray_address=NOWHERE)


def test_the_command_plans_for_a_cluster_without_joining_it(cli):
    done = cli("graph", "check", "diffusion", "--model-path", "demo", "--ray-address", NOWHERE, "--ray-cpus", 3)
    rows = [line.split() for line in done.out.splitlines()]
    assert ["denoise", "denoise", "CPU", "3"] in rows
    assert ["denoise", "ray"] in [row[:2] for row in rows]
