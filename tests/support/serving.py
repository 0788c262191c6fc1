"""A real `impasto serve` process, for tests."""

import base64
import http.client
import io
import json
import os
import socket
import subprocess
import sys
import time
import weakref
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import openai
import psutil
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from video_client import AnySizeVideo, VideoClient

PATIENCE = 180  # seconds; nothing waits this long unless it has failed


def wait_for(condition, what="the condition"):
    """Poll `condition()` and return its first true value."""
    started = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - started
        assert waited < PATIENCE, f"timed out waiting for {what}"
        time.sleep(min(0.1, 0.005 + waited / 10))  # frequent polls would take CPU from a model that is loading
    return value


def port_for(owner):
    """Reserve a free port while `owner` lives. Linux still lets a server bind it, and gives it to nobody else."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    port, release = holder.getsockname()[1], weakref.finalize(owner, holder.close)
    if sys.platform != "linux":
        release()
    return port


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def image_of(entry):
    """Return the image in an entry of a reply, or in an event."""
    return Image.open(io.BytesIO(base64.b64decode(entry.b64_json)))


def png(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(png(image)).decode()


class Server:
    """A server process with its files in `folder`. `with Server(tmp_path, "demo") as server` waits until it is warm."""

    def __init__(self, folder, *words, key=None, env=None, device="cpu"):
        self.port = port_for(self)
        self.url = f"http://127.0.0.1:{self.port}"
        self.state_dir = Path(folder) / "state"
        self.log_file = Path(folder) / f"server-{self.port}.log"
        flags = ["--port", self.port, "--state-dir", self.state_dir, *(["--device", device] if device else [])]
        self.command = [sys.executable, "-m", "impasto", "serve", *map(str, [*words, *flags])]
        self.env = {name: value for name, value in os.environ.items() if name != "IMPASTO_API_KEY"}
        self.env |= ({"IMPASTO_API_KEY": key} if key else {}) | (env or {})
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=PATIENCE, trust_env=False)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "none", max_retries=0, timeout=PATIENCE)
        self.videos = VideoClient(self.client)
        self.process = None

    def start(self, *more_words):
        with self.log_file.open("ab") as log:
            self.process = subprocess.Popen([*self.command, *map(str, more_words)], stderr=log, env=self.env)
        return self

    def health(self):
        """Return the status from /health, or None while nothing listens."""
        assert self.process.poll() is None, f"the server has exited:\n{self.log}"
        with suppress(httpx.TransportError):
            return self.http.get("/health").json()["status"]

    def ready(self):
        wait_for(lambda: self.health() in ("ok", "asleep"), "a warm server")
        return self

    def stop(self):
        if self.process and self.process.poll() is None:
            children = psutil.Process(self.process.pid).children(recursive=True)
            self.process.kill()
            self.process.wait()
            wait_for(lambda: all(map(has_ended, children)), "the worker to follow its parent")

    @property
    def log(self):
        return self.log_file.read_text()

    @property
    def worker(self):
        return wait_for(lambda: psutil.Process(self.process.pid).children(), "a worker")[0]

    def metric(self, name, **labels):
        """Return the sum of the samples of impasto_NAME that have these labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == f"impasto_{name}"]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def idle(self):
        names = ("queue_jobs", "active_runs", "queued_runs")
        wait_for(lambda: not any(map(self.metric, names)), "an empty queue")

    def __enter__(self):
        try:
            return (self if self.process else self.start()).ready()
        except BaseException:
            self.stop()
            raise

    def __exit__(self, *exception):
        self.stop()
        self.http.close()
        self.client.close()


def refusal(reply, status=400):
    """Return the error in a reply, after checking its status and that it has OpenAI's format."""
    assert reply.status_code == status, reply.text
    error = reply.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


@contextmanager
def hanging_up(server, path, body, headers=None):
    """Send a request, and close the connection at the end of the block without reading the answer."""
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    try:
        connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json", **(headers or {})})
        yield
    finally:
        connection.close()


def finished(server, id):
    """Wait for a video job to complete or fail, and return it. Each state on the way must have the SDK's type."""

    def once_ended():
        job = server.http.get(f"/v1/videos/{id}").json()
        AnySizeVideo.model_validate(job, strict=True)
        return job if job["status"] in ("completed", "failed") else None

    return wait_for(once_ended, f"{id} to end")


def ended(server, job):
    """Wait for a video or an image job to complete or fail, and return it."""
    url = f"/v1/videos/{job['id']}" if job["object"] == "video" else f"/v1/images/jobs/{job['id']}"
    return wait_for(lambda: (now := server.http.get(url).json())["completed_at"] and now, f"{job['id']} to end")


@contextmanager
def limited(process, kind, value):
    """Lower one of a psutil process's resource limits during the block. Linux only."""
    before = process.rlimit(kind)
    process.rlimit(kind, (value, before[1]))
    try:
        yield
    finally:
        if process.is_running():
            process.rlimit(kind, before)
