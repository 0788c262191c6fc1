"""A server's replicas on a real Ray cluster of two nodes, each with resources for one rank."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from admin_client import ADMIN_FLAGS, add, added, delete, holders

import tiny
from echo_server import (
    SYNC,
    completes,
    create,
    echo_env,
    echo_models_server,
    echo_server,
    replica_counts,
    worker_of,
    workers_of,
)
from helpers import PROMPT, STANDARD_CALL, psnr, stock
from loading import own_pipeline, write_lora
from ray_cluster import RayCluster
from serving import PATIENCE, Server, has_ended, image_of, png, refusal, wait_for

pytestmark = pytest.mark.long

STEPS = 10


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    marks = tmp_path_factory.mktemp("nodes")
    with RayCluster((1,), env=echo_env(marks) | {"XDG_CACHE_HOME": str(marks)}) as cluster:
        cluster.marks = marks
        yield cluster


@pytest.fixture
def cluster(nodes):
    if sum(node.alive for node in nodes.nodes) < 2:
        nodes.add_node(1)
    return nodes


def workers_on(node, module="impasto.server.worker.main"):
    def is_worker(process):
        try:
            return module in process.cmdline()
        except psutil.NoSuchProcess:
            return False

    return list(filter(is_worker, node.processes()))


def ranks_on(node):
    return workers_on(node) + workers_on(node, "impasto.engine.executor.worker_main")


def test_no_image_is_lost_with_a_node(cluster, tmp_path, folder):
    pipe = own_pipeline(folder("demo"))
    lora = write_lora(tmp_path / "ink.safetensors", pipe, 0)
    pipe.load_lora_weights(lora)
    head, doomed = cluster.nodes[0], cluster.nodes[-1]

    def generate(seed):
        fields = {"seed": seed, "num_inference_steps": STEPS}
        return image_of(server.client.images.generate(prompt=PROMPT, extra_body=fields).data[0])

    def edit(_):
        image = ("in.png", png(tiny.GRADIENT))
        fields = {"seed": 1, "num_inference_steps": 4}
        return image_of(server.client.images.edit(image=image, prompt=PROMPT, extra_body=fields).data[0])

    flags = ["--ray-address", cluster.address, "--dp-size", 2, "--lora-path", lora]
    with Server(tmp_path, "demo", *flags, key="secret", device=None) as server, ThreadPoolExecutor(12) as pool:
        wait_for(lambda: replica_counts(server) == {"ready": 2})
        (survivor,), (victim,) = workers_on(head), workers_on(doomed)
        assert not psutil.Process(server.process.pid).children() and "IMPASTO_API_KEY" not in victim.environ()
        lora.unlink()  # the nodes have their own copies, and a request's image travels with it
        edits = list(pool.map(edit, range(4)))
        assert all(psnr(edits[0], other) > 50 for other in edits)
        assert all(server.metric("replica_completed_total", replica=number) for number in "01")

        victim.suspend()  # so that it still has its jobs when the node is killed
        images = pool.map(generate, range(12))
        wait_for(lambda: server.metric("replica_completed_total") > 4)
        doomed.kill()
        call = STANDARD_CALL | {"prompt": PROMPT, "num_inference_steps": STEPS}
        for seed, image in enumerate(images):
            assert psnr(np.asarray(image), stock(pipe, seed, **call)[0]) > 50
        assert server.metric("worker_deaths_total") == 1 and replica_counts(server) == {"ready": 1, "starting": 1}

        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0 and "Traceback" not in server.log
        wait_for(lambda: has_ended(survivor))


def test_replicas_follow_the_queue_and_the_nodes(cluster, tmp_path):
    marks, head, doomed = cluster.marks, cluster.nodes[0], cluster.nodes[-1]
    flags = ["--ray-address", cluster.address, "--max-replicas", 2, "--scale-down-delay", 0]
    with echo_server(tmp_path, *flags) as server, ThreadPoolExecutor() as pool:
        assert replica_counts(server) == {"ready": 1}
        waiter = pool.submit(server.http.post, SYNC, json={"prompt": "hold queued 0"})
        worker_of(marks, "hold queued 0")
        prompts = [f"hold queued {number}" for number in range(12)]
        jobs = [create(server, prompt) for prompt in prompts[1:]]
        wait_for(lambda: replica_counts(server) == {"ready": 2})
        lost = [prompt for prompt in prompts[:6] if doomed.holds(worker_of(marks, prompt).pid)]
        assert len(lost) == 3

        doomed.kill()
        new = cluster.add_node(1)
        assert all(new.holds(worker_of(marks, prompt, 2).pid) for prompt in lost)
        for prompt in prompts:
            (marks / f"free {prompt}").touch()
        assert waiter.result().text == "hold queued 0 0;" and all(completes(server, job) for job in jobs)
        assert all(len(workers_of(marks, prompt)) == 1 + (prompt in lost) for prompt in prompts)
        wait_for(lambda: replica_counts(server) == {"ready": 1} and len(workers_on(head) + workers_on(new)) == 1)
    # The server was killed, and Ray ends what it had started.
    wait_for(lambda: not workers_on(head) + workers_on(new))


def test_two_models_share_the_cluster_and_only_one_goes_down_with_a_node(cluster, tmp_path):
    models = {"a": {}, "b": {}, "here": {"ray_address": None}}
    with echo_models_server(tmp_path, models, "--ray-address", cluster.address) as server:
        jobs = [create(server, f"hold model {name}", model=name) for name in models]
        a, b, here = (worker_of(cluster.marks if name != "here" else tmp_path, f"hold model {name}") for name in models)
        assert cluster.node_of(a.pid) != cluster.node_of(b.pid) and here.ppid() == server.process.pid
        lost = "a" if cluster.nodes[-1].holds(a.pid) else "b"
        cluster.nodes[-1].kill()
        wait_for(lambda: server.health() == "degraded")
        codes = {name: server.http.get("/health", params={"model": name}).status_code for name in models}
        assert codes == dict.fromkeys(models, 200) | {lost: 503}
        new = cluster.add_node(1)
        assert new.holds(worker_of(cluster.marks, f"hold model {lost}", 2).pid)
        for name in models:
            ((cluster.marks if name != "here" else tmp_path) / f"free hold model {name}").touch()
        assert all(completes(server, job) for job in jobs) and server.health() == "ok"
    wait_for(lambda: not any(map(workers_on, cluster.nodes)))


def test_a_job_goes_to_the_node_with_the_least_work_left(cluster, tmp_path):
    with echo_server(tmp_path, "--ray-address", cluster.address, "--dp-size", 2) as server:
        wait_for(lambda: replica_counts(server) == {"ready": 2})
        frames = {"hold long": 100, "hold a": 1, "hold b": 1, "hold c": 1}
        for prompt, count in frames.items():
            create(server, prompt, num_frames=count)
        long, *short = (cluster.node_of(worker_of(cluster.marks, prompt).pid) for prompt in frames)
        assert len(set(short)) == 1 and long not in short
    wait_for(lambda: not any(map(workers_on, cluster.nodes)))


def test_an_added_lora_is_on_each_node_until_it_is_deleted(cluster, tmp_path):
    (folder := tmp_path / "trained").mkdir()
    (folder / "adapter_model.safetensors").write_text(weights := "weights" * 2**20)  # several chunks
    (folder / "adapter_config.json").write_text("{}")
    with echo_server(tmp_path, "--ray-address", cluster.address, "--dp-size", 2, *ADMIN_FLAGS) as server:
        wait_for(lambda: replica_counts(server) == {"ready": 2})
        added(server, "loras", "ink", folder / "adapter_model.safetensors")
        psutil.Process(min(holders(cluster.marks, "ink"))).kill()
        wait_for(lambda: len(holders(cluster.marks, "ink")) == 3, "a new worker")
        for file in (copies := holders(cluster.marks, "ink").values()):
            assert file.is_relative_to(cluster.marks) and file.read_text() == weights
            assert file.with_name("adapter_config.json").exists()
        added(server, "loras", "twin", folder / "adapter_model.safetensors")
        wait_for(lambda: replica_counts(server) == {"ready": 2})
        assert delete(server, "loras", "ink").status_code == 200
        wait_for(lambda: not any(file.parent.exists() for file in copies), "the copies to be deleted")
        assert {file.read_text() for file in holders(cluster.marks, "twin").values()} == {weights}
    wait_for(lambda: not any(map(workers_on, cluster.nodes)))


def test_a_rank_group_spans_the_nodes_and_outlives_one(cluster, tmp_path, folder):
    head, doomed = cluster.nodes[0], cluster.nodes[-1]
    call = STANDARD_CALL | {"prompt": PROMPT, "num_inference_steps": STEPS}
    pipe = own_pipeline(folder("demo"))
    pipe.load_lora_weights(lora := write_lora(tmp_path / "oil.safetensors", pipe, 1))
    expected = stock(pipe, 1, **call)[0]

    def matches_stock():
        reply = server.client.images.generate(prompt=PROMPT, extra_body={"seed": 1, "num_inference_steps": STEPS})
        return psnr(np.asarray(image_of(reply.data[0])), expected) > 50

    flags = ["--ray-address", cluster.address, "--ulysses-degree", 2, "--lora-path", lora, *ADMIN_FLAGS]
    with Server(tmp_path, "demo", *flags) as server, ThreadPoolExecutor() as pool:
        (survivor,), (victim,) = ranks_on(head), ranks_on(doomed)
        assert matches_stock()
        assert not list(cluster.marks.rglob(lora.name))  # a copy would be on one rank's node only
        assert "first rank" in refusal(add(server, "loras", "ink", lora))["message"]
        victim.suspend()
        waiter = pool.submit(matches_stock)
        wait_for(lambda: server.metric("replica_jobs"))
        doomed.kill()
        wait_for(lambda: has_ended(survivor))
        wait_for(lambda: server.health() == "restarting")
        new = cluster.add_node(1)
        assert waiter.result() and len(ranks_on(head)) == len(ranks_on(new)) == 1
        assert server.metric("worker_deaths_total") == 1
