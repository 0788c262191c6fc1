"""`impasto bench serve`, against a scripted server. The tests of the image and video routes run it on real ones."""

import http.server
import json
import re
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from impasto.bench.client import Outcome
from impasto.bench.load_test import summarize_outcomes
from impasto.bench.options import LoadTestOptions
from impasto.bench.workload import Workload

from helpers import error_line
from serving import port_for

IMAGE = {"b64_json": "AA=="}
# By prompt, or by path. None closes the connection.
REPLIES = {
    "/v1/models": (200, {"data": [{"id": "other"}, {"id": "clips", "task_type": "T2V"}]}),
    "good": (200, {"data": [IMAGE, IMAGE], "peak_memory_mb": 7}),
    "short": (200, {"data": [IMAGE, {}]}),
    "refused": (429, {"error": {"message": "the queue is full"}}),
    "garbled": (200, "<html>"),
    "dropped": None,
    "blank": (200, {"id": "blank"}),
    "erred": (200, {"error": {"message": "no such model"}}),
    "silent": (200, {"id": "silent", "status": "failed"}),
    **{name: (200, {"id": name, "status": "queued"}) for name in ("done", "broken", "stuck", "lost")},
    "/v1/videos/done": (200, {"status": "completed", "num_outputs": 3}),
    "/v1/videos/broken": (200, {"status": "failed", "error": {"message": "out of memory"}}),
    "/v1/videos/stuck": (200, {"status": "in_progress"}),
}


@pytest.fixture
def server():
    seen = SimpleNamespace(bodies=[], keys=set(), in_flight=[], most=0, together=threading.Barrier(1))

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(self.path)

        def do_POST(self):
            seen.bodies.append(body := self.rfile.read(int(self.headers["content-length"])).decode())
            seen.keys.add(self.headers["authorization"])
            seen.in_flight.append(self)
            seen.most = max(seen.most, len(seen.in_flight))
            seen.together.wait(60)
            seen.in_flight.remove(self)
            self.answer(re.search(r'"prompt"\W+(\w+)', body)[1])

        def answer(self, name):
            if reply := REPLIES.get(name, (404, {})):
                self.send_response(reply[0])
                self.end_headers()
                self.wfile.write((reply[1] if isinstance(reply[1], str) else json.dumps(reply[1])).encode())

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site:
        threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
        seen.url = f"http://127.0.0.1:{site.server_port}"
        yield seen
        site.shutdown()


@pytest.fixture
def bench(cli, server):
    def run(prompts, *flags):
        Path("prompts.txt").write_text("\n".join(prompts))
        files = ["--dataset-path", "prompts.txt", "--num-prompts", len(prompts), "--output-file", "results.json"]
        done = cli("bench", "serve", "--base-url", f"{server.url}/v1/", "--warmup-requests", 0, *files, *flags)
        return done, json.loads(Path("results.json").read_text())

    return run


def test_every_kind_of_failed_image_is_counted_and_none_is_retried(bench, server):
    prompts = ["good", "short", "refused", "refused", "garbled", "dropped"]
    flags = ["--num-outputs-per-prompt", 2, "--width", 8, "--height", 4, "--extra-body", '{"seed": 1}']
    run, results = bench(prompts, *flags, "--api-key", "secret")
    assert [results[key] for key in ("completed_requests", "completed_outputs", "failed_requests")] == [1, 2, 5]
    assert run.status == 1 and "- 2 failed: HTTP 429: the queue is full" in run.out
    assert {"the reply has 1 of 2 images", "HTTP 200: <html>"} < results["errors"].keys()
    assert (len(server.bodies), server.most, server.keys) == (6, 1, {"Bearer secret"})
    body = dict(model="other", prompt="good", n=2, size="8x4", response_format="b64_json", seed=1)
    assert json.loads(server.bodies[0]) == body and results["peak_memory_mb_max"] == 7


def test_a_video_counts_only_once_its_job_completes(bench):
    _, results = bench(["done", "broken", "lost"], "--model", "clips", "--poll-interval", 0.01)
    assert [results[key] for key in ("task", "completed_outputs", "failed_requests")] == ["text-to-video", 3, 2]
    assert results["errors"] == {"the job's status is failed: out of memory": 1, "HTTP 404: {}": 1}
    run, results = bench(["stuck"], "--model", "clips", "--timeout", 0.2)
    assert results["errors"] == {"not finished after 0.2 s": 1} and results["latency_p50"] is None and run.status == 1


def test_a_video_reply_without_a_status_or_a_message_is_described(bench):
    _, results = bench(["blank", "erred", "silent"], "--model", "clips")
    expected = [
        "the reply has no job status",
        "the reply has no job status: no such model",
        "the job's status is failed",
    ]
    assert results["errors"] == dict.fromkeys(expected, 1)


def test_as_many_requests_are_in_flight_as_are_allowed(bench, server):
    server.together = threading.Barrier(3)
    run, results = bench(["good"] * 9, "--max-concurrency", 3, "--request-rate", "inf")
    assert (run.status, results["completed_requests"], server.most) == (0, 9, 3)


def test_failures_add_to_neither_throughput_nor_latency():
    outcomes = [*(Outcome(seconds, outputs=2) for seconds in range(101)), Outcome(500, error="late")]
    expected = dict(throughput_qps=0.5, output_throughput_ops=1, latency_mean=50, latency_p90=90, latency_max=100)
    assert summarize_outcomes(outcomes, 202).items() >= expected.items()


def test_arrivals_are_poisson_sizes_follow_their_weights_and_no_prompt_repeats():
    sizes = '[{"width": 8, "height": 8, "weight": 3}, {"width": 16, "height": 8, "weight": 1}]'
    values = dict(num_prompts=4000, request_rate=10, random_request_config=sizes, warmup_inference_steps=1)
    workload = Workload(LoadTestOptions.parse(values), None, "text-to-image")
    gaps, fields = np.diff(workload.arrivals), [request.fields for request in workload.warmups + workload.requests]
    assert (gaps.mean(), gaps.std()) == pytest.approx((0.1, 0.1), rel=0.1)
    assert np.mean([each["size"] == "8x8" for each in fields]) == pytest.approx(0.75, abs=0.03)
    assert len({each["prompt"] for each in fields}) == 4001
    assert [each.get("num_inference_steps") for each in fields[:2]] == [1, None]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--dataset", "vbench"], "--dataset: nothing is downloaded"),
        (["--width", 8], "--width: needs a height too"),
        (["--num-frames", 5], "--num-frames: is for videos"),
        (["--request-rate", "nan"], "--request-rate: should be greater than 0"),
        (["--random-request-config", '[{"width": 8}]'], "weight: is required"),
        (["--dataset-path", "absent.txt"], "--dataset-path: cannot read"),
        (["--dataset-path", ".", "--task", "image-to-image"], "has no PNG"),
        (["--extra-body", '{"seed": NaN}'], "--extra-body: has NaN"),
        (["--model", "\udcff"], "model: has NaN, infinity or text that is not UTF-8"),
        (["--width", 10**11, "--height", 8, "--task", "image-to-image"], "--width: should be"),
        (["--random-request-config", '[{"weight": 1e308}, {"weight": 1e308}]'], "should be less than"),
        (["--port", 1], "--base-url: has the host and the port"),
    ],
)
def test_bad_options_are_refused_before_any_request(flags, message, cli, server):
    assert message in error_line(cli("bench", "serve", "--base-url", server.url, *flags)) and not server.bodies


@pytest.mark.parametrize("port", ["99999", "abc"])
def test_an_address_with_a_bad_port_is_refused(port, cli):
    assert "is not an address" in error_line(cli("bench", "serve", "--base-url", f"http://127.0.0.1:{port}"))


def test_a_server_that_is_down_is_an_error_and_torch_is_never_imported(request):
    code = "import sys; from impasto.cli.main import main; print(main(sys.argv[1:]), 'torch' in sys.modules)"
    words = ["bench", "serve", "--host", "127.0.0.1", "--port", str(port_for(request)), "--ready-timeout", "0"]
    run = subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True)
    assert run.stdout == "1 False\n" and "is not ready" in run.stderr
