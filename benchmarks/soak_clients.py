"""The kinds of request that the soak test sends, each with the check of its reply."""

import base64
import io
import json
import re
import socket
import time
from collections import Counter
from contextlib import suppress

import av
import httpx
import numpy as np
from PIL import Image

from helpers import psnr, stock, stock_pipeline
from serving import png, wait_for

SEEDS, IDLE_SOCKETS, STALLED_BYTES = 6, 300, 30 * 2**20
BAD = [{"seed": 2**64}, {"size": "-32x64"}, {"n": 10**6}, {"model": "other"}, {"promt": "a"}, {"quality": "../x"}]


class Clients:
    """Sends one random kind of request at a time, checks its reply, and records the faults."""

    def __init__(self, server, model, call, videos):
        self.server, self.call, self.videos = server, call, videos
        self.route = "/v1/videos/sync" if videos else "/v1/images/generations"
        self.jobs_route = "/v1/videos" if videos else "/v1/images/jobs"
        self.expected = [stock(stock_pipeline(model), seed, **call)[0] for seed in range(SEEDS)]
        self.large_png = png(Image.new("RGB", (4096, 4096)))
        self.counts, self.faults, self.accepted = Counter(), [], {}
        self.invalid = []  # the ids of stored jobs that must fail
        self.short_times = []  # the start and the end of each short request
        self.sockets = []  # of the stalled clients
        self.kills_expected = False
        # The share of each kind, in a thousand requests or so.
        self.ordinary = {self.short: 300, self.cached: 50, self.bad: 100, self.disconnect: 20}
        self.ordinary |= {self.stored: 400 if videos else 150, self.deleted: 50}
        self.ordinary |= {} if videos else {self.by_url: 125, self.streamed: 125}
        self.harmful = {self.huge: 50, self.largest_allowed: 2, self.large_input: 10}
        self.harmful |= {self.stalled_upload: 15, self.stalled_reader: 10, self.idle_sockets: 2}

    def one(self, draw, kinds):
        body = self.call | {"seed": draw.randrange(SEEDS), "priority": draw.randint(-1, 1)}
        kind = draw.choices(list(kinds), list(kinds.values()))[0]
        try:
            kind(body, draw)
            self.counts[kind.__name__] += 1
        except (httpx.HTTPError, OSError, AssertionError) as error:
            unavailable = isinstance(error, httpx.HTTPStatusError) and error.response.status_code == 503
            if self.kills_expected and (unavailable or isinstance(error, httpx.TransportError | OSError)):
                self.counts["cut short by a kill"] += 1
                wait_for(lambda: self.server.process.poll() is None and self.server.health() == "ok")
            else:
                self.faults.append(f"{kind.__name__}: {error!r}")

    def post(self, route, body):
        return self.server.http.post(route, json=body).raise_for_status()

    def refused(self, reply, statuses=(400,)):
        if reply.status_code == 503:
            reply.raise_for_status()
        assert reply.status_code in statuses, reply.text[:300]
        return reply.json()["error"]

    def short(self, body, draw):
        started = time.monotonic()
        reply = self.post(self.route, body | {"priority": 0})
        self.short_times.append((started, time.monotonic()))
        self.check(
            body["seed"], reply.content if self.videos else base64.b64decode(reply.json()["data"][0]["b64_json"])
        )

    def by_url(self, body, draw):
        entry = self.post(self.route, body | {"response_format": "url"}).json()["data"][0]
        self.check(body["seed"], self.server.http.get(entry["url"]).content)

    def cached(self, body, draw):
        kind = draw.choice([{"speedup": 2}, {"cache_dit_params": {"max_warmup_steps": 1}}])
        self.post(self.route, body | kind | {"num_inference_steps": 16, "prompt": f"a {draw.random()} ring"})

    def streamed(self, body, draw):
        text = self.post(self.route, body | {"stream": True, "partial_images": 1, "progress": True}).text
        assert ".completed" in text or (self.kills_expected and "event: error" in text), text[-300:]

    def bad(self, body, draw):
        content = {"json": body | draw.choice(BAD)} if draw.random() < 0.8 else {"content": draw.randbytes(99)}
        assert self.refused(self.server.http.post(self.route, **content), (400, 404, 415))["message"]

    def disconnect(self, body, draw):
        with suppress(httpx.TimeoutException):
            self.server.http.post(self.route, json=body | {"num_inference_steps": 500}, timeout=draw.random() + 0.05)

    def stored(self, body, draw):
        self.accepted[self.post(self.jobs_route, body).json()["id"]] = body["seed"]

    def deleted(self, body, draw):
        id = self.post(self.jobs_route, body | {"num_inference_steps": 50}).json()["id"]
        time.sleep(draw.random() / 2)
        self.server.http.delete(f"{self.jobs_route}/{id}").raise_for_status()
        assert self.server.http.get(f"{self.jobs_route}/{id}").status_code == 404

    def huge(self, body, draw):
        """Ask for a size that is within --max-pixels, and far beyond the machine. Return the refusal."""
        side = draw.choice([2048, 4096])
        error = self.refused(self.server.http.post(self.route, json=body | {"width": side, "height": side}))
        assert error["code"] == "request_too_large", error
        return error["message"]

    def largest_allowed(self, body, draw):
        """Ask for the size that a refusal suggests, and leave after a second."""
        width, height = map(int, re.findall(r"(\d+) ?x ?(\d+)", self.huge(body, draw))[-1])
        with suppress(httpx.TimeoutException):
            sized = body | {"width": width, "height": height}
            self.server.http.post(self.route, json=sized, timeout=1).raise_for_status()

    def large_input(self, body, draw):
        """Upload a small file that decodes to 50 MB. The video model takes no image, and must refuse it."""
        if self.videos:
            reply = self.server.http.post("/v1/videos", data=body, files={"input_reference": self.large_png})
            if reply.is_success and self.kills_expected:  # with no worker, a stored job is validated when it starts
                self.invalid.append(reply.json()["id"])
            else:
                self.refused(reply)
        else:
            self.server.http.post("/v1/images/edits", data=body, files={"image": self.large_png}).raise_for_status()

    def stalled_upload(self, body, draw):
        with suppress(ConnectionError, TimeoutError):  # the server may refuse it, or stop reading
            self.begin_request(2 * STALLED_BYTES).sendall(b" " * STALLED_BYTES)

    def stalled_reader(self, body, draw):
        streamed = {} if self.videos else {"stream": True, "partial_images": 3, "progress": True}
        content = json.dumps(body | streamed).encode()
        self.begin_request(len(content)).sendall(content)

    def idle_sockets(self, body, draw):
        for _ in range(IDLE_SOCKETS):
            self.connect()

    def connect(self):
        self.sockets.append(connection := socket.socket())
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)  # so that an unread reply stays in the server
        connection.settimeout(5)
        connection.connect(("127.0.0.1", self.server.port))
        return connection

    def begin_request(self, length):
        head = f"POST {self.route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n"
        connection = self.connect()
        connection.sendall(head.encode())
        return connection

    def close_sockets(self):
        while self.sockets:
            self.sockets.pop().close()

    def check(self, seed, data):
        """An MP4 is lossy, so a video need only be nearest to its own seed's."""
        if self.videos:
            frames = [frame.to_ndarray(format="rgb24") for frame in av.open(io.BytesIO(data)).decode(video=0)]
            assert np.argmax([psnr(frames, expected) for expected in self.expected]) == seed, "another seed's video"
        else:
            assert psnr(Image.open(io.BytesIO(data)), self.expected[seed]) > 50, "not stock's image"

    def collect(self):
        for id, seed in self.accepted.items():
            job = self.server.http.get(f"{self.jobs_route}/{id}").json()
            try:
                assert (job.get("status"), job.get("seed")) == ("completed", seed), job
                self.check(seed, self.server.http.get(job["outputs"][0]["url"]).content)
            except AssertionError as error:
                self.faults.append(f"{id} is lost: {error}")
        for id in self.invalid:
            job = self.server.http.get(f"{self.jobs_route}/{id}").json()
            if job.get("status") != "failed" or "input_reference" not in job["error"]["message"]:
                self.faults.append(f"{id} was not refused for its image: {job}")
