"""A served model on two ranks of this machine."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import tiny
from echo_server import SYNC, create
from serving import PATIENCE, Server, finished, has_ended, refusal, wait_for

pytestmark = pytest.mark.long

CALL = tiny.CALLS["wan21"]
SHAPE = {name: CALL[name] for name in ("width", "height", "num_frames", "max_sequence_length")}


def test_a_killed_follower_restarts_the_group_and_the_job_runs_again(tmp_path, folder):
    fields = SHAPE | {"seed": 1, "num_inference_steps": 4}
    flags = ["--num-gpus", 2, "--warmup-request", json.dumps(SHAPE)]
    with Server(tmp_path, folder("wan21"), *flags) as server, ThreadPoolExecutor() as pool:
        undisturbed = server.http.post(SYNC, json=fields | {"prompt": "a fox"})
        assert undisturbed.status_code == 200, undisturbed.text
        leader = server.worker
        (follower,) = leader.children()
        follower.suspend()  # so that the jobs are still running when it is killed
        job = create(server, "a fox", **fields)
        waiter = pool.submit(server.http.post, SYNC, json=fields | {"prompt": "a dog"})
        wait_for(lambda: server.metric("replica_jobs") == 2)
        follower.kill()
        error = refusal(waiter.result(), 503)
        assert error["code"] == "worker_died" and "(Killed)" in error["message"]  # so no job is at fault
        assert has_ended(leader) and "rank 1 died (Killed)" in server.log

        assert finished(server, job["id"])["status"] == "completed"
        assert server.http.get(f"/v1/videos/{job['id']}/content").content == undisturbed.content
        ranks = [server.worker, *server.worker.children()]
        assert len(ranks) == 2 and server.metric("worker_deaths_total") == 1

        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0 and "Traceback" not in server.log
        wait_for(lambda: all(map(has_ended, ranks)))
