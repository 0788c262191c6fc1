"""A long run of mixed requests, with random cancels, bad input and kills. It exits with 1 if anything is lost or grows.

    python benchmarks/soak.py {images,videos} [--requests 2000] [--seed 0]

The worker is killed, and the server too, only in the first half. So the second half shows one worker's memory.
Uncached outputs that are not streamed are compared with stock diffusers'.
"""

import argparse
import base64
import io
import json
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import httpx
import numpy as np
import psutil
from PIL import Image

from contenders import SCENES, STANDARD_CALL

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
import tiny
from helpers import psnr, stock, stock_pipeline
from serving import Server, wait_for

CLIENTS, SEEDS, WORKER_KILLS, SERVER_KILLS = 8, 6, 6, 2
GROWTH_MB, GROWTH_DESCRIPTORS = 30, 2
BAD = [{"seed": 2**64}, {"size": "-32x64"}, {"n": 10**6}, {"model": "other"}, {"promt": "a"}, {"quality": "../x"}]


class Soak:
    """Sends one random kind of request at a time, checks its reply, and records the faults."""

    def __init__(self, server, model, call, videos):
        self.server, self.call, self.videos = server, call, videos
        self.route = "/v1/videos/sync" if videos else "/v1/images/generations"
        self.expected = [stock(stock_pipeline(model), seed, **call)[0] for seed in range(SEEDS)]
        self.counts, self.faults, self.accepted = Counter(), [], {}
        self.disturbed = True  # whether a kill may explain a failure

    def one(self, draw):
        seed = draw.randrange(SEEDS)
        body = self.call | {"seed": seed, "priority": draw.randint(-1, 1)}
        kinds = {self.plain: 3, self.cached: 1, self.bad: 1, self.disconnect: 1}
        kinds |= {self.stored: 5, self.deleted: 1} if self.videos else {self.by_url: 1, self.streamed: 2}
        kind = draw.choices(list(kinds), list(kinds.values()))[0]
        try:
            wait_for(lambda: self.server.process.poll() is None and self.server.health() == "ok")
            kind(body, draw)
            self.counts[kind.__name__] += 1
        except (httpx.HTTPError, AssertionError) as error:
            unavailable = isinstance(error, httpx.HTTPStatusError) and error.response.status_code == 503
            if self.disturbed and (unavailable or isinstance(error, httpx.TransportError) or "exited" in str(error)):
                self.counts["cut short by a kill"] += 1
            else:
                self.faults.append(f"{kind.__name__}: {error!r}")

    def post(self, route, body):
        return self.server.http.post(route, json=body).raise_for_status()

    def plain(self, body, draw):
        if self.videos:
            self.check(body["seed"], self.post(self.route, body).content)
        else:
            self.by_url(body, draw, "b64_json")

    def by_url(self, body, draw, form="url"):
        entry = self.post(self.route, body | {"response_format": form}).json()["data"][0]
        data = self.server.http.get(entry["url"]).content if form == "url" else base64.b64decode(entry[form])
        self.check(body["seed"], data)

    def cached(self, body, draw):
        kind = draw.choice([{"speedup": 2}, {"cache_dit_params": {"max_warmup_steps": 1}}])
        self.post(self.route, body | kind | {"num_inference_steps": 16, "prompt": f"a {draw.random()} ring"})

    def streamed(self, body, draw):
        text = self.post(self.route, body | {"stream": True, "partial_images": 1, "progress": True}).text
        assert ".completed" in text or (self.disturbed and "event: error" in text), text[-300:]

    def bad(self, body, draw):
        content = {"json": body | draw.choice(BAD)} if draw.random() < 0.8 else {"content": draw.randbytes(99)}
        reply = self.server.http.post(self.route, **content)
        if reply.status_code == 503:
            reply.raise_for_status()
        assert reply.status_code in (400, 404, 415) and reply.json()["error"]["message"], reply.text[:300]

    def disconnect(self, body, draw):
        try:
            self.server.http.post(self.route, json=body | {"num_inference_steps": 500}, timeout=draw.random() + 0.05)
        except httpx.TimeoutException:
            return

    def stored(self, body, draw):
        self.accepted[self.post("/v1/videos", body).json()["id"]] = body["seed"]

    def deleted(self, body, draw):
        id = self.post("/v1/videos", body | {"num_inference_steps": 50}).json()["id"]
        time.sleep(draw.random() / 2)
        self.server.http.delete(f"/v1/videos/{id}").raise_for_status()
        assert self.server.http.get(f"/v1/videos/{id}").status_code == 404

    def check(self, seed, data):
        """An MP4 is lossy, so a video need only be nearest to its own seed's."""
        if self.videos:
            frames = [frame.to_ndarray(format="rgb24") for frame in av.open(io.BytesIO(data)).decode(video=0)]
            assert np.argmax([psnr(frames, expected) for expected in self.expected]) == seed, "another seed's video"
        else:
            assert psnr(Image.open(io.BytesIO(data)), self.expected[seed]) > 50, "not stock's image"

    def collect(self):
        for id, seed in self.accepted.items():
            video = self.server.http.get(f"/v1/videos/{id}").json()
            try:
                assert (video.get("status"), video.get("seed")) == ("completed", seed), video
                self.check(seed, self.server.http.get(f"/v1/videos/{id}/content").content)
            except AssertionError as error:
                self.faults.append(f"{id} is lost: {error}")

    def kill(self, whole):
        self.server.ready()
        if whole:
            self.server.stop()
            self.server.start()
        else:
            self.server.worker.kill()
        self.counts["server kills" if whole else "worker kills"] += 1

    def footprint(self):
        """Return each process's memory and open files when idle, not counting clients' connections."""
        self.server.idle()
        processes = {"server": psutil.Process(self.server.process.pid), "worker": self.server.worker}
        sockets = {name: len(process.net_connections("tcp")) for name, process in processes.items()}
        return {name: (p.memory_info().rss / 2**20, p.num_fds() - sockets[name]) for name, p in processes.items()}


def run_part(soak, draws, kills):
    """`kills` maps the index of a request to whether the whole server, and not only its worker, is killed there."""
    killing = threading.Lock()

    def send(index):
        if index in kills:
            with killing:
                soak.kill(kills[index])
        soak.one(draws[index])

    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(send, range(len(draws))))
    soak.server.ready()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["images", "videos"])
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    videos, draw, eighth = options.kind == "videos", random.Random(options.seed), options.requests // 8
    with tempfile.TemporaryDirectory() as folder:
        model, call = SCENES, STANDARD_CALL | {"prompt": "a large red ring on sand", "num_inference_steps": 3}
        if videos:
            model, call = Path(folder, "model"), tiny.WAN | {"height": 32, "width": 32, "num_inference_steps": 2}
            tiny.build("wan21", model)
        flags = ["--log-level=warning", "--embedding-cache-mb=1", "--max-queue-size=2000"]
        with Server(folder, model, *flags, "--warmup-request", json.dumps(call)) as server:
            soak, marks = Soak(server, model, call, videos), []
            indexes = draw.sample(range(4 * eighth), WORKER_KILLS + SERVER_KILLS)
            first_half = 4 * eighth, {index: i < SERVER_KILLS for i, index in enumerate(indexes)}
            for count, kills in [first_half, *[(eighth, {})] * 4]:
                run_part(soak, [random.Random(draw.random()) for _ in range(count)], kills)
                marks.append(soak.footprint())
                soak.disturbed = False
            soak.collect()
            soak.faults += [f"left behind: {file.name}" for file in (server.state_dir / "job-scratch").iterdir()]

    print(f"{8 * eighth} requests: {dict(soak.counts)}; {len(soak.accepted)} stored jobs were accepted and kept")
    for name in ("server", "worker"):
        sizes, descriptors = zip(*(mark[name] for mark in marks[1:]), strict=True)
        print(f"{name}, at each eighth from the fifth: {[round(size) for size in sizes]} MB, {descriptors} descriptors")
        if sizes[-1] - sizes[0] > GROWTH_MB or descriptors[-1] - descriptors[0] > GROWTH_DESCRIPTORS:
            soak.faults.append(f"the {name} grows")
    print(f"{len(soak.faults)} faults", *soak.faults[:20], sep="\n")
    return bool(soak.faults)


if __name__ == "__main__":
    sys.exit(main())
