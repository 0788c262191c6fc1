from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from impasto.accelerators.forecast.plan import Plan, Score

import tiny
from echo_server import echo_server
from helpers import PROMPT
from loading import own_pipeline, write_lora
from serving import Server, png
from web_site import web_site


@pytest.fixture(scope="session")
def sites():
    """Two sites on loopback. Servers are allowed to fetch from the first only."""
    pages = {"/image": png(tiny.GRADIENT), "/huge": bytes(2**20 + 1)}
    with web_site(pages) as allowed, web_site(pages) as other:
        yield SimpleNamespace(allowed=allowed, other=other)


@pytest.fixture(scope="session")
def demo_server(tmp_path_factory, folder, demo, sites):
    """A server of the demo model, with two LoRAs that are off by default, a plan, and low limits."""
    files = tmp_path_factory.mktemp("private")
    pipe = own_pipeline(folder("demo"))
    loras = [write_lora(files / f"{name}.safetensors", pipe, seed) for seed, name in enumerate(("ink", "oil"))]
    target = demo.processor.target(demo.processor.admit({"prompt": PROMPT, "num_inference_steps": 12}))
    score = Score(samples=4, cut=3, speed=2.5, mean_psnr=31, worst_psnr=29)
    target = target.model_copy(update={"model": str(folder("demo"))})
    Plan(fitted_for=target, steps=12, first_loop=12, computed=[0, 1, 5, 9], score=score).save(files / "plan.json")
    flags = [
        *("--lora-path", *loras, "--lora-scale", 0, "--plan", f"low={files / 'plan.json'}", "high=exact"),
        *("--max-body-mb", 1, "--max-pixels", 128 * 128, "--max-steps", 500, "--max-outputs", 4),
        *("--allowed-media-domains", sites.allowed.host),
    ]
    with Server(files, "demo", *flags) as server:
        server.files = files
        yield server


@pytest.fixture
def echo(tmp_path):
    """Return a function that makes unstarted servers of the echo service, which share a state folder."""
    with ExitStack() as stack:
        yield lambda *flags, **settings: stack.push(echo_server(tmp_path, *flags, **settings))
