"""What checkpoints cost a video job on a real server, and how much of it a kill repeats.

    python benchmarks/resume.py [--size 64] [--frames 9] [--rounds 10] [--kills 3] [--block-cache]

The cost compares stored jobs with synchronous ones, which keep no checkpoints, in turns on one worker. It includes the
progress that only a stored job reports. The kills are spread evenly over a job, and each is of a job of its own.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from serving import Server, finished, wait_for

CLIPS = Path(__file__).parent / "clips-wan"
STEPS = 50


def http_cpu_seconds(server):
    return sum(psutil.Process(server.process.pid).cpu_times()[:2])


def measure_cost(server, body, rounds):
    ratios, http_seconds = [], 0
    for _ in range(rounds):
        plain = float(server.http.post("/v1/videos/sync", json=body).raise_for_status().headers["X-inference-time-s"])
        before, job = http_cpu_seconds(server), server.http.post("/v1/videos", json=body).json()
        time.sleep(1.1 * plain)  # polling would take time from the worker
        job = finished(server, job["id"])
        ratios.append(job["inference_time_s"] / plain)
        http_seconds += (http_cpu_seconds(server) - before) / rounds
    calls = job["denoiser_calls_computed"]
    print(f"a job takes {plain:.2f} s, with {calls} calls of {1000 * plain / calls:.0f} ms")
    print(f"with checkpoints: {statistics.median(ratios):.3f}x (median; {min(ratios):.3f} to {max(ratios):.3f})")
    print(f"the HTTP process spends {1000 * http_seconds:.0f} ms of CPU time on a stored job, in all")


def measure_kill(server, body, step):
    unbroken, earlier = server.http.post("/v1/videos/sync", json=body), server.metric("batch_size_sum")
    job = server.http.post("/v1/videos", json=body).json()
    url = f"/v1/videos/{job['id']}"
    wait_for(lambda: (server.http.get(url).json()["step"] or 0) >= step)
    stored, worker = server.metric("checkpoint_bytes"), server.worker
    begun = server.metric("batch_size_sum") - earlier + 1  # the finished calls, and the one that the kill cuts short
    worker.kill()
    job = finished(server, job["id"])
    is_equal = server.http.get(f"{url}/content").content == unbroken.content
    calls = int(unbroken.headers["X-denoiser-calls-computed"])
    repeated = begun + job["denoiser_calls_computed"] - calls
    print(
        f"killed after step {step}, with {stored / 2**20:.1f} MB stored: resumed from step {job['resumed_from_step']}, "
        f"repeated {repeated:.0f} of {calls} calls, and the MP4 is {'the same' if is_equal else 'DIFFERENT'}"
    )
    return is_equal


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", type=int, default=64, help="of a frame's side")
    parser.add_argument("--frames", type=int, default=9)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--kills", type=int, default=3)
    parser.add_argument("--block-cache", action="store_true")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    shape = dict(width=args.size, height=args.size, num_frames=args.frames, max_sequence_length=8)
    body = shape | dict(prompt="a red ring", seed=1, num_inference_steps=STEPS, guidance_scale=3.0)
    flags = ["--warmup-request", json.dumps(shape), *(["--cache-backend", "cache_dit"] if args.block_cache else [])]
    with tempfile.TemporaryDirectory() as folder, Server(folder, CLIPS, *flags, device=args.device) as server:
        if args.rounds:
            measure_cost(server, body, args.rounds)
        steps = [STEPS * (kill + 1) // (args.kills + 1) for kill in range(args.kills)]
        sys.exit(0 if all([measure_kill(server, body, step) for step in steps]) else 1)


if __name__ == "__main__":
    main()
