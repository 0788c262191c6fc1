"""Helpers that start servers of the service in echo_service.py, and follow their jobs."""

import json
import os
from pathlib import Path

import psutil

from serving import Server, finished, wait_for

SYNC = "/v1/videos/sync"


def echo_env(marks):
    paths = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"MARKS": str(marks), "PYTHONPATH": os.pathsep.join(paths)}


def echo_server(folder, *flags, model="echo", **settings):
    server = Server(folder, model, *flags, env=echo_env(folder), **settings)
    server.command[2] = "echo_service"
    return server


def echo_models_server(folder, models, *flags, **settings):
    """Return a server with --models. `models` maps each name to its options, in which model_path may be left out."""
    file = Path(folder) / "models.json"
    entries = {name: each if "graph" in each else {"model_path": "echo"} | each for name, each in models.items()}
    file.write_text(json.dumps({"models": entries}))
    return echo_server(folder, *flags, model=f"--models={file}", **settings)


def workers_of(marks, prompt, count=1):
    """Wait until a held job has begun `count` times, and return the ids of the processes that began it, in order."""
    file = marks / f"began {prompt}"
    wait_for(lambda: file.exists() and len(file.read_text().split()) >= count, f"{prompt} to begin")
    return list(map(int, file.read_text().split()))


def worker_of(marks, prompt, attempt=1):
    return psutil.Process(workers_of(marks, prompt, attempt)[attempt - 1])


def replica_counts(server):
    return {state: count for state, count in server.http.get("/health").json()["replicas"].items() if count}


def create(server, prompt, key=None, **fields):
    headers = {"Idempotency-Key": key} if key else {}
    reply = server.http.post("/v1/videos", json={"prompt": prompt} | fields, headers=headers)
    assert reply.status_code == 200, reply.text
    return reply.json()


def status(server, job):
    return server.http.get(f"/v1/videos/{job['id']}").json().get("status", "gone")


def running(server, job):
    wait_for(lambda: status(server, job) == "in_progress", f"{job['prompt']} to run")


def completes(server, job):
    """Wait for a job, and return whether its output is what the echo service should give."""
    finished(server, job["id"])
    return server.http.get(f"/v1/videos/{job['id']}/content").text == f"{job['prompt']} {job['seed']};"
