"""Real models that are swapped: unloaded on the CPU, asleep on the simulated GPU, and taking turns on Ray."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

import gpu_simulator
from echo_server import SYNC, echo_env, echo_models_server
from graph_server import write_graph
from helpers import PROMPT, STANDARD_CALL, psnr, stock, stock_pipeline
from ray_cluster import RayCluster
from serving import Server, has_ended, image_of, wait_for

pytestmark = pytest.mark.long

MB = 2**20


def demo_server(folder, *flags, models=None, **settings):
    """Return a server of several demo models. `models` maps each name to its options."""
    entries = {name: {"model_path": "demo"} | each for name, each in (models or {"a": {}, "b": {}}).items()}
    (file := folder / "models.json").write_text(json.dumps({"models": entries}))
    return Server(folder, "--models", file, "--num-inference-steps", 3, *flags, **settings)


def on_simulated_gpu(capacity):
    startup = str(Path(gpu_simulator.__file__).with_name("startup"))
    paths = os.pathsep.join(filter(None, [startup, os.environ.get("PYTHONPATH")]))
    return {"env": {"PYTHONPATH": paths, gpu_simulator.CAPACITY_VARIABLE: str(capacity)}, "device": "cuda"}


@pytest.fixture(scope="module")
def expected(folder):
    return stock(stock_pipeline(folder("demo")), 1, prompt=PROMPT, **STANDARD_CALL | {"num_inference_steps": 3})[0]


def generate(server, model, **fields):
    reply = server.client.images.generate(model=model, prompt=PROMPT, extra_body={"seed": 1} | fields)
    return np.asarray(image_of(reply.data[0]))


def places(server):
    return [each["residency"] for each in server.http.get("/health").json()["models"].values()]


def test_a_model_that_is_loaded_again_gives_the_image_of_stock_diffusers(tmp_path, expected):
    refused = demo_server(tmp_path, "--max-device-memory-gb", 0.01).start()
    assert refused.process.wait() != 0 and "Loading" not in refused.log
    size, unit = re.search(r"models.a: the model can never fit, as it needs ([\d.]+) (.)B of cpu", refused.log).groups()
    with demo_server(tmp_path, "--max-device-memory-gb", 1.5 * float(size) / {"G": 1, "M": 1000}[unit]) as server:
        assert places(server) == ["unloaded", "resident"]
        assert np.array_equal(generate(server, "a"), expected)
        assert places(server) == ["resident", "unloaded"] and len(psutil.Process(server.process.pid).children()) == 1
        assert server.metric("worker_deaths_total") == 0


def test_a_model_with_two_ranks_leaves_with_both_and_comes_back(tmp_path, expected):
    with demo_server(tmp_path, "--max-host-memory-gb", 64, models={"a": {"num_gpus": 2}}) as server:
        ranks = [server.worker, *server.worker.children()]
        ranks[1].suspend()  # so that it cannot follow its leader
        try:
            assert server.http.post("/sleep?model=a").json()["residency"] == "unloaded"
            assert [*map(has_ended, ranks)] == [True, True]
        finally:
            with suppress(psutil.NoSuchProcess):
                ranks[1].kill()
        assert server.http.post("/wake_up?model=a").json()["residency"] == "resident"
        assert psnr(generate(server, "a"), expected) > 50 and len(server.worker.children()) == 1
        assert server.metric("worker_deaths_total") == 0 and "Traceback" not in server.log


def test_a_model_offloads_to_fit_beside_a_pinned_one_and_keeps_the_room_that_it_chose_for(tmp_path):
    """Each has 13 MB of weights, and either would fit by itself."""
    with demo_server(tmp_path, models={"a": {}, "b": {"pinned": True}}, **on_simulated_gpu(30 * MB)) as server:
        assert re.findall(r"\[(.)\] Chose (.*?)\. ", server.log) == [("a", "--dit-layerwise-offload")]
        assert np.array_equal(generate(server, "a"), generate(server, "b"))
        assert server.metric("reserved_bytes", device="cuda:0") <= 30 * MB
        assert generate(server, "a", size="224x224", num_inference_steps=1).shape == (224, 224, 3)
        assert places(server) == ["resident", "resident"] and server.metric("swaps_total") == 0


def test_a_neighbour_sleeps_in_host_memory_for_a_large_request_and_then_gives_the_same_image(tmp_path):
    with demo_server(tmp_path, **on_simulated_gpu(64 * MB)) as server:
        before = generate(server, "b")
        assert places(server) == ["resident", "resident"]
        generate(server, "a", size="304x304", num_inference_steps=1)
        assert places(server) == ["resident", "asleep"]
        assert server.metric("memory_bytes", model="b", kind="allocated") < MB
        assert np.array_equal(generate(server, "b"), before) and places(server) == ["resident", "resident"]
        assert "Chose" not in server.log and server.log.count("Loading b") == 1


def test_models_on_ray_take_turns_even_where_only_the_nodes_are_too_small(tmp_path):
    """The cluster has 4 CPUs, and no node but the first can hold the replica or the graph, which take 2 each."""
    graph = write_graph(tmp_path, {"stages": [{"name": "echo", "factory": "echo_graph.echo", "terminal": True}]})
    with RayCluster((2, 1, 1), env=echo_env(tmp_path)) as cluster:
        flags = ["--ray-address", cluster.address, "--ray-cpus", 2]
        with echo_models_server(tmp_path, {"a": {}, "b": {"graph": str(graph)}}, *flags) as server:
            assert server.http.post(SYNC, json={"model": "a", "prompt": "word"}).text == "word 0;"
            assert places(server) == ["resident", "unloaded"]
            assert "word" in server.http.post("/v1/graph/run", json={"model": "b", "input": "word"}).text
            assert places(server) == ["unloaded", "resident"]
            assert server.metric("worker_deaths_total") == 0


def test_a_model_that_is_larger_than_the_cluster_waits_for_a_node_while_the_others_serve(tmp_path):
    with RayCluster((1,), env=echo_env(tmp_path)) as cluster:
        server = echo_models_server(tmp_path, {"large": {"ray_cpus": 2}, "small": {}}, "--ray-address", cluster.address)
        try:
            server.start()
            wait_for(lambda: server.health() and server.http.get("/health?model=small").status_code == 200)
            assert server.http.post(SYNC, json={"model": "small", "prompt": "word"}).text == "word 0;"
            wait_for(lambda: server.health() == "degraded")  # it is "loading" for the first ten seconds
            assert server.http.get("/health?model=large").json()["status"] == "loading"
            assert "waits for more nodes" in server.log
            cluster.add_node(2)
            assert server.ready().http.post(SYNC, json={"model": "large", "prompt": "word"}).text == "word 0;"
            assert "take turns" not in server.log
        finally:
            server.stop()
