import functools
import gc
import json
import os
import shutil
from types import SimpleNamespace

from impasto import Engine  # isort: skip (first, so that no library fetches a kernel as it is imported)

import diffusers
import hypothesis
import pytest
import torch
import transformers

from impasto.cli.main import main
from impasto.models.demo import FOLDER

import gpu_simulator
import tiny
from own_code import own_model  # noqa: F401
from ray_cluster import ray_cluster  # noqa: F401

diffusers.utils.logging.disable_progress_bar()
transformers.logging.disable_progress_bar()

# The same few examples every time. `--hypothesis-profile long` looks for new faults.
_PATIENT = dict(deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck))
hypothesis.settings.register_profile("quick", max_examples=50, derandomize=True, **_PATIENT)
hypothesis.settings.register_profile("long", max_examples=3000, derandomize=False, **_PATIENT)
hypothesis.settings.load_profile("quick")

TEST_DEVICE = os.environ.get("IMPASTO_TEST_DEVICE", "cuda")  # or "simulated", "cpu" or "mps": see docs/devices.md
if TEST_DEVICE == "simulated":
    gpu_simulator.install()
    gpu_simulator.install_in_children()


def pytest_runtest_setup(item):
    if TEST_DEVICE == "simulated" and (marker := item.get_closest_marker("real_gpu")):
        pytest.skip(f"needs a real GPU: {marker.args[0]}")


@pytest.fixture(scope="module", autouse=True)
def _quick_collections():
    """Closing an engine collects garbage, and would walk the libraries' million objects each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """The folder of a tiny family or of "demo", with another scheduler if one is named."""

    @functools.cache
    def build(family, scheduler=None, **settings):
        if family == "demo" and not scheduler:
            return FOLDER
        path = tmp_path_factory.mktemp(family)
        if scheduler is None:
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
    """A shared engine on the CPU, for the same arguments as `folder`."""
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
    """The device of the GPU tests."""
    name = "cuda" if TEST_DEVICE == "simulated" else TEST_DEVICE
    if name == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    return name


@pytest.fixture(scope="session")
def cuda(device):
    """For tests that no other device can stand in for."""
    if device != "cuda":
        pytest.skip("needs a CUDA GPU")


@pytest.fixture
def simulated_gpu():
    """The simulated GPU's state, with its counts at zero. A test may set its `capacity`, for one."""
    if TEST_DEVICE != "simulated":
        pytest.skip("needs the simulated GPU; run `make test-simulated-gpu`")
    state = gpu_simulator.state
    settings = state.capacity, state.capability, state.has_float64
    gc.collect()
    state.reset_counts()
    yield state
    state.capacity, state.capability, state.has_float64 = settings
    state.broken = False


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        capsys.readouterr()
        status = main([str(word) for word in words])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


@pytest.fixture
def no_weights(monkeypatch):
    """Fails the test if any weights are loaded."""

    def refuse(*args, **kwargs):
        pytest.fail("weights were loaded")

    monkeypatch.setattr("impasto.models.model.Model.__init__", refuse)
