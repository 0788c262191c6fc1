"""A real engine under crashes, a full disk and too little memory. A custom pipeline fails as its prompt asks."""

import json
import resource
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from serving import Server, finished, hanging_up, has_ended, limited, refusal, wait_for

pytestmark = pytest.mark.long

FAULTY = """
import dataclasses, logging, os, pathlib, time, torch
from diffusers import DiffusionPipeline

@dataclasses.dataclass
class Clip:
    frames: list

class Faulty(DiffusionPipeline):
    def __init__(self, unet, scheduler):
        self.register_modules(unet=unet, scheduler=scheduler)

    def __call__(self, prompt=None, num_inference_steps=3, num_frames=2, generator=None) -> Clip:
        marks = pathlib.Path(os.environ["MARKS"])
        (marks / f"began {prompt}").touch()
        x = torch.randn(1, 3, 16, 16, generator=generator).to(self.device, self.unet.dtype)
        if prompt == "crash":
            os._exit(7)
        if prompt == "hang":
            time.sleep(1000)
        if prompt == "bad index":
            x[torch.tensor([9], device=self.device)].sum().item()
        if prompt == "greedy":
            ballast = torch.ones(2**26)
            self.unet(x, 0)
            torch.empty(2**50)
        if prompt == "leak a path":
            logging.getLogger("impasto.engine").info("a note from the engine")
            raise RuntimeError(f"no file {marks / 'weights.bin'}")
        while prompt == "block" and not (marks / "free block").exists():
            time.sleep(0.01)
        while prompt.startswith("hold") and not (marks / f"free {prompt}").exists():
            self.unet(x, 0)
            time.sleep(0.01)
        self.scheduler.set_timesteps(num_inference_steps)
        for t in self.scheduler.timesteps:
            x = self.scheduler.step(self.unet(x, t).sample, t, x, generator=generator).prev_sample
        with (marks / "ended").open("a") as file:
            print(prompt, file=file)
        noise = torch.rand(1, num_frames, 64, 64, 3, generator=generator)
        return Clip(frames=((noise + x.mean().float().cpu().round()) % 1).numpy())
"""
SYNC = "/v1/videos/sync"


def faulty_server(folder, home, *flags, **settings):
    model = shutil.copytree(folder("ddpm"), home / "model")
    (model / "faulty.py").write_text(FAULTY)
    index = json.loads((model / "model_index.json").read_text())
    (model / "model_index.json").write_text(json.dumps(index | {"_class_name": ["faulty", "Faulty"]}))
    env = {"MARKS": str(home), "HF_MODULES_CACHE": str(home / "modules")}
    server = Server(home, model, "--trust-remote-code", *flags, env=env, **settings)
    server.marks = home
    return server


@pytest.fixture(scope="module")
def shared(folder, tmp_path_factory):
    with faulty_server(folder, tmp_path_factory.mktemp("faults"), "--batching-max-size", 1) as server:
        yield server


@pytest.fixture
def server(shared):
    return shared.ready()


def create(server, prompt, **fields):
    reply = server.http.post("/v1/videos", json={"prompt": prompt} | fields)
    assert reply.status_code == 200, reply.text
    return reply.json()


def began(server, prompt):
    wait_for((server.marks / f"began {prompt}").exists, f"{prompt} to begin")


def matches_a_rerun(server, job):
    """Return whether a job's video equals that of a new run with the same seed."""
    assert finished(server, job["id"])["status"] == "completed"
    again = server.http.post(SYNC, json={"prompt": job["prompt"], "seed": job["seed"]})
    return server.http.get(f"/v1/videos/{job['id']}/content").content == again.content


def test_a_killed_worker_and_then_a_killed_server(server):
    job, descriptors = create(server, "hold 1"), psutil.Process(server.process.pid).num_fds()
    with ThreadPoolExecutor() as pool:
        waiter = pool.submit(server.http.post, SYNC, json={"prompt": "hold 2"})
        began(server, "hold 1"), began(server, "hold 2")
        server.worker.kill()
        assert refusal(waiter.result(), 503)["code"] == "worker_died" and waiter.result().headers["retry-after"]
    health = server.http.get("/health")
    assert (health.status_code, health.json()) == (503, {"status": "restarting"})
    assert server.http.get(f"/v1/videos/{job['id']}").json()["status"] == "queued"
    (server.marks / "began hold 1").unlink()
    began(server, "hold 1")
    assert server.metric("worker_deaths_total") >= 1
    assert psutil.Process(server.process.pid).num_fds() <= descriptors + 1  # the waiter's connection

    litter = [server.state_dir / f"job-outputs/video_{'0' * 32}.tmp"]
    for path in litter:
        path.mkdir()
        (path / "0.mp4").touch()
    worker = server.worker
    server.process.kill()
    server.process.wait()
    wait_for(lambda: has_ended(worker), "the worker to follow its parent")
    (server.marks / "free hold 1").touch()
    assert matches_a_rerun(server.start().ready(), job)
    assert not any(path.exists() for path in litter)


def test_a_job_that_keeps_killing_the_worker_fails_alone(server):
    server.http.post("/sleep")
    before, poison, after = (create(server, prompt) for prompt in ("before", "crash", "after"))
    server.http.post("/wake_up")
    assert finished(server, poison["id"])["error"]["code"] == "worker_died"
    assert matches_a_rerun(server.ready(), before) and matches_a_rerun(server, after)


@pytest.mark.gpu
@pytest.mark.real_gpu("only a device-side assert breaks a context")
@pytest.mark.usefixtures("cuda")
def test_a_broken_cuda_context_gets_a_new_worker(folder, tmp_path):
    with faulty_server(folder, tmp_path, device="cuda") as server:
        assert refusal(server.http.post(SYNC, json={"prompt": "bad index"}), 500)["code"] == "worker_died"
        assert server.ready().http.post(SYNC, json={"prompt": "fine"}).status_code == 200


def test_running_out_of_memory_fails_that_request_alone(server):
    neighbour = create(server, "hold 3")
    began(server, "hold 3")
    worker, baseline = server.worker, server.worker.memory_info().rss
    for _ in range(2):
        reply = server.http.post(SYNC, json={"prompt": "greedy"})
        assert "out of memory" in refusal(reply, 500)["message"] and reply.headers["x-should-retry"] == "false"
    wait_for(lambda: worker.memory_info().rss < baseline + 2**27, "the 256 MB of ballast to be freed")
    (server.marks / "free hold 3").touch()
    assert matches_a_rerun(server, neighbour) and server.worker == worker


def test_a_worker_is_replaced_when_it_makes_no_steps_and_not_while_it_does(folder, tmp_path):
    with faulty_server(folder, tmp_path, "--stall-timeout", 5) as server:
        assert "--warmup-request" in server.log
        with hanging_up(server, SYNC, {"prompt": "hold"}):
            began(server, "hold")
            steps = server.metric("batch_size_count")
            time.sleep(8)  # only to outlast the timeout; pool/test_replica_pool.py tests the policy on a fake clock
            assert server.metric("batch_size_count") > steps
            assert server.metric("worker_deaths_total") == 0
        assert refusal(server.http.post(SYNC, json={"prompt": "hang"}), 503)["code"] == "worker_died"
        assert "--stall-timeout" in server.log


def test_a_call_that_hangs_is_stuck_and_once_it_is_cancelled_the_worker_is_replaced(folder, tmp_path):
    with faulty_server(folder, tmp_path, "--stall-timeout", 120) as server, ThreadPoolExecutor() as pool:
        with hanging_up(server, SYNC, {"prompt": "hang"}):
            began(server, "hang")
            waiter = pool.submit(server.http.post, SYNC, json={"prompt": "patient"})
            wait_for(lambda: server.health() == "stuck")
        assert waiter.result().status_code == 200 and server.health() == "ok"
        assert (server.metric("worker_replacements_total"), server.metric("worker_deaths_total")) == (1, 0)


def test_a_failure_shows_no_path(server):
    message = finished(server, create(server, "leak a path")["id"])["error"]["message"]
    assert "no file <path>" in message and server.marks.name not in message
    assert f"no file {server.marks}" in server.log and "INFO a note from the engine" in server.log


def test_a_higher_priority_finishes_first(server):
    create(server, "block")  # holds the engine's thread, so that neither job gets a head start
    began(server, "block")
    jobs = [create(server, f"priority {level}", priority=level, num_inference_steps=100) for level in (-5, 5)]
    create(server, "marker")  # admission is first in, first out, so after this the engine has both jobs
    assert not list(server.marks.glob("began priority *"))
    (server.marks / "free block").touch()
    assert [finished(server, job["id"])["status"] for job in jobs] == ["completed"] * 2
    ended = (server.marks / "ended").read_text().splitlines()
    assert [prompt for prompt in ended if prompt.startswith("priority")] == ["priority 5", "priority -5"]


def test_leaving_or_deleting_frees_the_device(server):
    with hanging_up(server, SYNC, {"prompt": "hold 4"}):
        began(server, "hold 4")
    server.idle()  # the job never ends by itself, so this shows that it was cancelled

    server.http.post("/sleep")
    unwanted, wanted = create(server, "unwanted"), create(server, "wanted")
    server.http.delete(f"/v1/videos/{unwanted['id']}")
    assert server.http.get(f"/v1/videos/{wanted['id']}").json()["status"] == "queued"
    server.http.post("/wake_up")
    assert finished(server, wanted["id"])["status"] == "completed"
    assert not (server.marks / "began unwanted").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="sets another process's limit")
def test_a_worker_needs_no_disk_to_encode_a_video(server):
    with limited(server.worker, resource.RLIMIT_FSIZE, 100_000):
        job = finished(server, create(server, "large", num_frames=100)["id"])
    assert len(server.http.get(job["outputs"][0]["url"]).content) > 100_000


@pytest.mark.skipif(sys.platform != "linux", reason="sets another process's limit")
def test_a_worker_that_is_short_of_descriptors_delays_a_stored_job(server):
    assert matches_a_rerun(server, create(server, "early"))  # which imports what a run needs
    with limited(server.worker, resource.RLIMIT_NOFILE, 3):
        job = create(server, "delayed")
        reply = server.http.post(SYNC, json={"prompt": "refused"})
        assert refusal(reply, 503)["code"] == "out_of_resources" and reply.headers["retry-after"]
        wait_for(lambda: f"{job['id']} is delayed" in server.log)
    assert matches_a_rerun(server, job)


def test_a_failed_warm_up_exits_with_one_line(folder, tmp_path):
    server = faulty_server(folder, tmp_path, "--warmup-request", '{"prompt": "greedy"}').start()
    try:
        assert wait_for(server.health) == "loading"
        assert server.http.get("/health").status_code == 503
        assert server.process.wait(180) == 1
    finally:
        server.stop()
    loading, line = server.log.splitlines()
    assert loading.endswith("Loading model and warming up")
    assert line.startswith("impasto: error: ") and "out of memory" in line


def test_a_worker_that_is_still_loading_ends_with_its_parent(folder, tmp_path):
    server = faulty_server(folder, tmp_path, "--warmup-request", '{"prompt": "hold for ever"}').start()
    try:
        worker = server.worker
        wait_for(lambda: worker.num_threads() > 1, "the worker to start loading")
    finally:
        server.stop()
    assert has_ended(worker)
