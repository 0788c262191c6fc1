"""Several replicas on one machine: real processes, most of them around a service that starts at once."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from gate_accelerator import GATE_FLAGS, GATED

from echo_server import SYNC, completes, create, replica_counts, worker_of, workers_of
from graph_server import GraphServer, asking, listen, recording
from helpers import PROMPT, STANDARD_CALL, psnr, stock
from loading import own_pipeline, write_lora
from serving import PATIENCE, Server, finished, has_ended, image_of, refusal, wait_for

pytestmark = pytest.mark.long


def free(marks, *prompts):
    for prompt in prompts:
        (marks / f"free {prompt}").touch()


def test_two_replicas_match_stock_through_a_worker_death(tmp_path, folder):
    pipe = own_pipeline(folder("demo"))
    lora = write_lora(tmp_path / "ink.safetensors", pipe, 0)
    pipe.load_lora_weights(lora)

    def matches_stock(entry, steps):
        expected = stock(pipe, entry.seed, **STANDARD_CALL | {"prompt": PROMPT, "num_inference_steps": steps})[0]
        return psnr(np.asarray(image_of(entry)), expected) > 50

    def generate(seed):
        return server.client.images.generate(prompt=PROMPT, extra_body={"seed": seed, "num_inference_steps": 8}).data[0]

    flags = ["--dp-size", 2, "--num-gpus", 2, "--lora-path", lora, "--lora-scale", 0, *GATE_FLAGS]
    env = {"MARKS": str(tmp_path)}
    with Server(tmp_path, "demo", *flags, key="secret", env=env) as server, ThreadPoolExecutor(8) as pool:
        workers = psutil.Process(server.process.pid).children()
        assert len(workers) == 2 and not any("IMPASTO_API_KEY" in worker.environ() for worker in workers)
        server.http.post("/v1/set_lora", json={"lora_nickname": "ink"})
        assert [server.http.post(path).json()["status"] for path in ("/sleep", "/wake_up")] == ["asleep", "ok"]
        assert all(matches_stock(entry, 8) for entry in pool.map(generate, range(8)))
        assert all(server.metric("batch_size_count", replica=number) for number in "01")

        (hold := tmp_path / "hold 15").touch()  # between the two previews
        fields = {"stream": True, "partial_images": 2, "extra_body": {"num_inference_steps": 30} | GATED}
        events = iter(server.client.images.generate(prompt=PROMPT, **fields))
        first = next(events)
        assert server.metric("replica_jobs") == 1  # the job is unfinished, so the kills interrupt it
        for worker in workers:
            worker.kill()
        hold.unlink()
        second, last = events
        assert (first.partial_image_index, second.partial_image_index) == (0, 1) and matches_stock(last, 30)
        assert psnr(image_of(first), image_of(second)) > 15
        assert server.metric("worker_deaths_total") == 2


def test_routing_retries_and_sleep(echo, tmp_path):
    server = echo("--dp-size", 2).start().ready()
    assert replica_counts(server) == {"ready": 2}
    jobs = [create(server, "hold long", num_frames=100), *(create(server, f"hold {n}", num_frames=1) for n in range(3))]
    doomed, other = worker_of(tmp_path, "hold long"), worker_of(tmp_path, "hold 0")
    assert doomed != other and all(worker_of(tmp_path, f"hold {n}") == other for n in range(3))

    with ThreadPoolExecutor() as pool:
        create(server, "hold longer", num_frames=200)
        waiter = pool.submit(server.http.post, SYNC, json={"prompt": "hold awaited", "num_frames": 1})
        assert (worker_of(tmp_path, "hold longer"), worker_of(tmp_path, "hold awaited")) == (other, doomed)
        (tmp_path / "unloadable").touch()
        doomed.kill()
        assert worker_of(tmp_path, "hold long", 2) == worker_of(tmp_path, "hold awaited", 2) == other
        assert server.health() == "ok" and replica_counts(server) == {"ready": 1, "starting": 1}
        free(tmp_path, "hold awaited", "hold long", "hold longer", "hold 0", "hold 1", "hold 2")
        assert waiter.result().text == "hold awaited 0;"
        assert all(finished(server, job["id"])["status"] == "completed" for job in jobs)

        # With no replica able to load, a waiting client gets an error and a stored job waits.
        waiter = pool.submit(server.http.post, SYNC, json={"prompt": "hold last"})
        worker_of(tmp_path, "hold last").kill()
        assert refusal(waiter.result(), 503)["code"] == "restarting"
        patient = create(server, "patient")
        (tmp_path / "unloadable").unlink()
        assert completes(server, patient)
        wait_for(lambda: replica_counts(server) == {"ready": 2})

        # Sleep waits for jobs that no replica has yet.
        waiters = [pool.submit(server.http.post, SYNC, json={"prompt": "hold queued"}) for _ in range(4)]
        stored = [create(server, "hold queued") for _ in range(10)]
        wait_for(lambda: server.metric("queue_jobs") == 14 and server.metric("held_jobs"))
        sleeping = pool.submit(server.http.post, "/sleep")
        wait_for(lambda: server.health() == "asleep")
        late = create(server, "late")
        free(tmp_path, "hold queued")
        assert sleeping.result().status_code == 200 and {waiter.result().status_code for waiter in waiters} == {200}
    assert all(completes(server, job) for job in stored) and server.metric("held_jobs") == 1
    workers = psutil.Process(server.process.pid).children()
    assert {path.name for path in tmp_path.glob("asleep *")} == {f"asleep {worker.pid}" for worker in workers}
    server.http.post("/wake_up")
    assert completes(server, late) and not list(tmp_path.glob("asleep *"))

    server.process.terminate()
    assert server.process.wait(PATIENCE) == 0 and all(map(has_ended, workers)) and "Traceback" not in server.log


def test_a_job_that_crashes_its_replica_fails_alone(echo, tmp_path):
    server = echo("--dp-size", 3).start().ready()
    bystanders = [create(server, f"hold {number}") for number in range(3)]
    with ThreadPoolExecutor() as pool:
        waiter = pool.submit(server.http.post, SYNC, json={"prompt": "crash"})
        workers_of(tmp_path, "crash", 2)
        free(tmp_path, "hold 0", "hold 1", "hold 2")
        assert refusal(waiter.result(), 500)["code"] == "worker_died"
    assert all(completes(server, job) for job in bystanders)


def test_replicas_come_and_go_with_the_queue(echo, tmp_path):
    server = echo("--max-replicas", 3, "--scale-down-delay", 0).start().ready()
    assert replica_counts(server) == {"ready": 1}
    # Enough for a fourth replica. A longer backlog would end quickly and so raise the in-flight limit, after which
    # replicas would be chosen for removal before the test has emptied one.
    prompts = [f"hold queued {number}" for number in range(10)]
    jobs = [create(server, prompt) for prompt in prompts]
    wait_for(lambda: replica_counts(server) == {"ready": 3})
    by_worker = {worker_of(tmp_path, prompt): prompt for prompt in prompts[:9]}
    assert len(by_worker) == 3

    # Each is left with one job, and then one with none. Three replicas are too many for the two that remain.
    idle, last = by_worker.popitem()
    free(tmp_path, *(prompt for prompt in prompts if prompt not in (last, *by_worker.values())))
    wait_for(lambda: server.metric("queue_jobs") == 3)
    free(tmp_path, last)
    wait_for(lambda: has_ended(idle))
    assert not any(map(has_ended, by_worker))
    free(tmp_path, *prompts)
    assert all(completes(server, job) for job in jobs)
    wait_for(lambda: replica_counts(server) == {"ready": 1} and len(psutil.Process(server.process.pid).children()) == 1)
    assert not server.metric("worker_deaths_total")


def test_replicas_of_a_graph(tmp_path):
    with GraphServer(tmp_path, "--dp-size", 2) as server, ThreadPoolExecutor(4) as pool:
        server.client.audio.voices.create(name="high", consent="yes", audio_sample=recording(600))

        def pitch(_):
            return listen(server.speech("a b c", "high", response_format="wav"))[1]

        def used_both():
            assert set(pool.map(pitch, range(4))) == {600}
            return all(server.metric("graph_stage_requests_total", replica=number) for number in "01")

        wait_for(used_both)
        server.stages[0].kill()
        assert set(pool.map(pitch, range(4))) == {600}
        assert server.client.chat.completions.create(model="echo_graph", messages=asking("a")).choices
