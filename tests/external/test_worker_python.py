"""--worker-python with a second environment, which has extra packages, another version of one, and no Impasto."""

import os
import shutil
import subprocess
import sys
import sysconfig
import time
import venv
from importlib import metadata
from pathlib import Path

import msgspec
import numpy as np
import pytest
import safetensors.torch
import torch
from admin_client import ADMIN_FLAGS, add
from packaging.requirements import Requirement
from PIL import Image

from impasto import Engine, Graph, RequestError
from impasto.external import Setup
from impasto.runtime.interpreter import GRAPH_NEEDS, command

from helpers import error_line
from serving import Server, hanging_up, image_of, refusal
from toy_model import ToyModel, build, run_alone

pytestmark = pytest.mark.long

PLUGIN = """
import toy_model

class Guest(toy_model.ToyModel):
    requires = ("ftfy<1",)
"""
STAGES = """
import sys
from importlib import metadata

def report():
    return lambda payload: {"seen": [*payload["seen"], [sys.prefix, metadata.version("ftfy")]]}

def foreign():
    import only_there
    return report()
"""


def environment(folder):
    venv.create(folder, symlinks=True)
    return folder / "bin" / "python", next(folder.glob("lib/*/site-packages"))


def install(packages, name, version, entry_points=""):
    (record := packages / f"{name}-{version}.dist-info").mkdir()
    (record / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    (record / "entry_points.txt").write_text(entry_points)


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    python, packages = environment(tmp_path_factory.mktemp("other"))
    for library in Path(sysconfig.get_path("purelib")).iterdir():
        if not library.name.startswith(("impasto", "ftfy", "fastapi", "torchao")) and library.suffix != ".pth":
            (packages / library.name).symlink_to(library)
    install(packages, "ftfy", "0.1")
    install(packages, "guest", "1", "[impasto.models]\nguest = guest:Guest\n")
    shutil.copy(Path(__file__).with_name("toy_model.py"), packages)
    (packages / "guest.py").write_text(PLUGIN)
    return python


@pytest.fixture(autouse=True)
def no_shared_path(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)


def test_a_model_that_only_the_other_environment_has_is_served_and_generated(python, tmp_path):
    (folder := tmp_path / "model").mkdir()
    build(folder, "cache")
    expected = run_alone(ToyModel(Setup(folder, torch.device("cpu"), torch.float32, "cpu")), "a fox", 3)
    assert subprocess.run([python, "-P", "-c", "import impasto"], capture_output=True).returncode
    server = Server(tmp_path, folder, "--worker-python", python, "--stall-timeout", 3, *ADMIN_FLAGS)
    server.command[:3] = command(None, "impasto")
    with server.start():
        assert server.worker.cmdline()[0] == str(python)
        assert np.array_equal(
            image_of(server.client.images.generate(prompt="a fox", extra_body={"seed": 3}).data[0]), expected
        )
        fields = {"prompt": "a fox", "cache_dit_params": {"residual_diff_threshold": 1}}
        report = server.http.post("/v1/images/generations", json=fields).json()
        assert report["blocks_computed"] < report["blocks_total"]
        lora = safetensors.torch.save({f"layer.lora_{side}.weight": torch.ones(2, 2) for side in "AB"})
        message = refusal(add(server, "loras", "ink", lora))["message"]
        assert "no denoiser that takes a LoRA" in message and str(tmp_path) not in message
        endless = {"prompt": "a fox", "diffusers_kwargs": {"thoughts": 10**9}}
        with hanging_up(server, "/v1/images/generations", endless):
            time.sleep(5)  # longer than --stall-timeout: a text phase has no steps, but is not a stall
            assert server.metric("active_runs") and not server.metric("worker_deaths_total")
    flags = ["--model-path", folder, "--device", "cpu", "--prompt", "a fox", "--seed", 3, "--output-file-path", "a.png"]
    relative = os.path.relpath(python, tmp_path)
    subprocess.run(command(None, "impasto", "generate", *flags, "--worker-python", relative), cwd=tmp_path, check=True)
    assert np.array_equal(Image.open(tmp_path / "a.png"), expected)


@pytest.fixture
def graph_file(tmp_path):
    (tmp_path / "two_envs.py").write_text(STAGES)
    stages = "{name: here, factory: two_envs.report, next: there}, "
    stages += "{name: there, factory: two_envs.foreign, terminal: true}"
    (tmp_path / "graph.yaml").write_text(f"stages: [{stages}]")
    return tmp_path / "graph.yaml"


def test_one_stage_of_a_graph_runs_in_an_environment_with_only_msgspec(graph_file, tmp_path, cli):
    python, packages = environment(tmp_path / "lean")
    (packages / "msgspec").symlink_to(Path(msgspec.__file__).parent)
    (packages / "only_there.py").touch()
    install(packages, "ftfy", "0.1")
    with Graph.load(graph_file, there_worker_python=str(python)) as graph:
        here, there = graph.submit({"seen": []}).result()["seen"]
    assert here[0] == sys.prefix and here[1] != "0.1"
    assert there == [str(python.parents[1]), "0.1"]
    assert "there is for another environment" in cli("graph", "check", graph_file, "--there-worker-python", python).out
    with pytest.raises(RequestError, match=r"stages\.there\.worker_python: differs"):
        Graph.load(graph_file, there_worker_python=str(python), fused_stages=[["here", "there"]])


def test_the_graph_service_imports_with_only_the_libraries_that_are_asked_for():
    absent = {Requirement(line).name for line in metadata.requires("impasto")} - {"impasto", *GRAPH_NEEDS.values()}
    blocked = [module for module, names in metadata.packages_distributions().items() if names[0].lower() in absent]
    assert {"psutil", "torch"} <= set(blocked)
    code = f"import sys; sys.modules.update(dict.fromkeys({blocked})); import impasto.server.worker.graph.service"
    assert subprocess.run([sys.executable, "-c", f"{code}, impasto.server.worker.main"]).returncode == 0


def test_an_interpreter_that_cannot_do_the_work_is_refused(graph_file, tmp_path, cli):
    bare, packages = environment(tmp_path / "bare")
    install(packages, "transformers", "4.49.0")
    errors = {
        tmp_path / "absent": "No such file",
        tmp_path / "bare": "VENV/bin/python",
        shutil.which("true"): "does not answer as Python",
        bare: f"run `{bare} -m pip install msgspec",
    }
    for python, error in errors.items():
        for words in (["serve", "demo"], ["generate", "--model-path", "demo"], ["serve", "--graph", graph_file]):
            message = error_line(cli(*words, "--worker-python", python))
            assert "--worker-python: " in message and error in message
        with pytest.raises(RequestError, match=r"stages\.there\.worker_python"):
            Graph.load(graph_file, there_worker_python=str(python))
    assert "transformers==4.49.0`" in message  # pinned, so that pip does not upgrade it
    with pytest.raises(RequestError, match="worker_python: an Engine runs in the process"):
        Engine.from_pretrained("demo", worker_python=bare)


def test_libraries_that_clash_there_are_reported_in_a_line(tmp_path):
    python, packages = environment(tmp_path / "broken")
    for library in Path(sysconfig.get_path("purelib")).iterdir():
        if library.name != "torch" and library.suffix != ".pth":
            (packages / library.name).symlink_to(library)
    (packages / "torch.py").write_text("raise ImportError('it wants another numpy')")
    run = subprocess.run(command(None, "impasto", "info", "demo", "--worker-python", python), capture_output=True)
    (line,) = run.stderr.decode().splitlines()
    assert run.returncode == 1 and "it wants another numpy" in line and f"{python} -m pip check" in line


OLD_TORCH = """
from impasto.utils.libraries import configure_libraries
configure_libraries()
import torch, torch._dynamo
from diffusers import AutoencoderKL, DiffusionPipeline, ModularPipeline
from torch._library.infer_schema import SUPPORTED_PARAM_TYPES as types
from transformers import PreTrainedModel

del torch.float8_e8m0fnu, torch.nn.attention._sdpa_kernel, types[list[int]]
from impasto import Engine
"""


def test_the_engine_is_imported_without_what_bagels_torch_lacks():
    """These are the parts of today's torch whose absence from 2.5.1 has stopped the import."""
    done = subprocess.run([sys.executable, "-c", OLD_TORCH], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
