"""The fixtures that all tests share. tests/conftest.py loads this module as a pytest plugin."""

import functools
import gc
import json
import logging
import math
import os
import shutil
from types import SimpleNamespace

import diffusers
import pytest
import torch
import transformers

from impasto import Engine
from impasto.cli.main import main
from impasto.models.demo import FOLDER

import gpu_simulator
import tiny
from own_code import own_model  # noqa: F401
from ray_cluster import ray_cluster  # noqa: F401
from tuning import assumed_run_times

diffusers.utils.logging.disable_progress_bar()
transformers.logging.disable_progress_bar()

TEST_DEVICE = os.environ.get("IMPASTO_TEST_DEVICE", "cuda")  # or "simulated", "cpu" or "mps"
if TEST_DEVICE == "simulated":
    gpu_simulator.install()
    gpu_simulator.install_in_children()


def pytest_runtest_setup(item):
    torch.manual_seed(12345)  # so that a test's random tensors are the same in every run and in any order
    if TEST_DEVICE == "simulated" and (marker := item.get_closest_marker("real_gpu")):
        pytest.skip(f"needs a real GPU: {marker.args[0]}")


@pytest.fixture(scope="module", autouse=True)
def _freeze_garbage_collector():
    """Exempt existing objects from collection, or each `Engine.close` would walk the libraries' million objects."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """Return a function that gives the model folder of a tiny family or of "demo", with any scheduler it names."""

    @functools.cache
    def build(family, scheduler=None, **settings):
        if family == "demo" and not scheduler:
            return FOLDER
        path = tmp_path_factory.mktemp(family)
        if scheduler is None:
            with torch.random.fork_rng(devices=[]):  # or the first test to ask would draw other numbers
                tiny.build(family, path)
            return path
        shutil.copytree(build(family), path, dirs_exist_ok=True)
        index = json.loads((path / "model_index.json").read_text())
        (path / "model_index.json").write_text(json.dumps(index | {"scheduler": ["diffusers", scheduler]}))
        getattr(diffusers, scheduler)(**settings).save_pretrained(path / "scheduler")
        return path

    return build


@pytest.fixture(scope="session")
def engine(folder):
    """Return a function that gives a shared engine on the CPU. It takes the same arguments as `folder`."""
    engines = []

    @functools.cache
    def load(family, *args, **settings):
        path = "demo" if family == "demo" and not args else folder(family, *args, **settings)
        engines.append(Engine.from_pretrained(path, device="cpu"))
        return engines[-1]

    yield load
    for loaded in engines:
        loaded.close()


@pytest.fixture(scope="session")
def demo(engine):
    return engine("demo")


@pytest.fixture(scope="session")
def device():
    """Return the name of the device that the GPU tests run on."""
    name = "cuda" if TEST_DEVICE == "simulated" else TEST_DEVICE
    if name == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    return name


@pytest.fixture(scope="session")
def cuda(device):
    """Skip the test unless the test device is CUDA, real or simulated."""
    if device != "cuda":
        pytest.skip("needs a CUDA GPU")


@pytest.fixture
def simulated_gpu():
    """Return the simulated GPU's state with its counters reset. Settings such as `capacity` are restored afterwards."""
    if TEST_DEVICE != "simulated":
        pytest.skip("needs the simulated GPU; run `make test-simulated-gpu`")
    state = gpu_simulator.state
    settings = state.capacity, state.capability, state.has_float64, state.seed_mask
    gc.collect()
    state.reset_counts()
    yield state
    state.capacity, state.capability, state.has_float64, state.seed_mask = settings
    state.broken = False


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Return a function that runs an `impasto` command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("impasto.cli.terminal._LOG_INTERVAL", math.inf)  # or a slow run would print more lines

    def run(*words):
        capsys.readouterr()
        handlers = logging.root.handlers.copy()
        try:
            status = main([str(word) for word in words])
        finally:
            logging.root.handlers[:] = handlers  # `serve` adds one that writes to this test's captured stream
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


@pytest.fixture
def assumed_times():
    """Make a tuning's choices independent of this machine's speed and load."""
    with assumed_run_times():
        yield


@pytest.fixture
def no_weights(monkeypatch):
    """Fail the test if any weights are loaded."""

    def refuse(*args, **kwargs):
        pytest.fail("weights were loaded")

    monkeypatch.setattr("impasto.models.model.Model.__init__", refuse)
