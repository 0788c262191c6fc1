"""`impasto info`, on folders from which the weights are gone."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import diffusers
import pytest
import torch

from impasto.engine.engine import open_model
from impasto.extras import EXTRAS
from impasto.models.memory.footprint import Footprint

from helpers import error_line, stock_pipeline


@pytest.fixture
def bare(folder, tmp_path):
    return lambda family: shutil.copytree(folder(family), tmp_path / family, ignore=shutil.ignore_patterns("*tensors"))


def values(module):
    return sum(weight.numel() for weight in module.parameters())


@pytest.mark.parametrize(
    ("family", "kind"), [("wan22-i2v", "video"), ("ltx2", "video with sound"), ("stableaudio", "sound")]
)
def test_it_says_what_a_model_makes_and_weighs(family, kind, cli, bare, folder):
    run = cli("info", bare(family), "--device", "cpu")
    assert (run.status, run.err) == (0, "")
    assert f"makes {kind}." in run.out and "They fit" in run.out
    for name, part in stock_pipeline(folder(family)).components.items():
        if isinstance(part, torch.nn.Module):
            assert re.search(rf"{name} +{values(part):,} +fp32", run.out), name


def test_it_gives_parameters_and_defaults(cli, bare):
    out = cli("info", "--model-path", bare("wan22-i2v")).out
    for line in ("--image-path +required", "--num-frames +81", "--fps +16", "--diffusers-kwargs: .*last_image"):
        assert re.search(line, out)
    assert re.search(r"--guidance-scale +ignored by these weights\n +--true-cfg-scale +3.0", cli("info", "demo").out)


def test_the_flags_that_it_gives_make_it_fit(cli, monkeypatch):
    monkeypatch.setattr("impasto.cli.info.free_bytes", lambda device: 6_000_000)
    out = cli("info", "demo", "--device", "cpu").out
    flags = re.search("add: (.*)", out)[1].split()
    assert flags == ["--dit-precision", "bf16", "--quantization", "int8"] and "changes the output" in out
    assert "They fit" in cli("info", "demo", "--device", "cpu", *flags).out
    monkeypatch.setattr("impasto.cli.info.free_bytes", lambda device: 1000)
    assert "No flags make them fit" in cli("info", "demo", "--device", "cpu").out


def test_on_a_gpu_offload_comes_before_anything_lossy(bare, folder):
    checkpoint = open_model(dict(model_path=bare("wan22"), dit_precision="fp32")).checkpoint
    footprint, pipe = Footprint(checkpoint, torch.device("cuda")), stock_pipeline(folder("wan22"))
    encoder, vae, dit, block = (
        4 * values(part) for part in (pipe.text_encoder, pipe.vae, pipe.transformer, pipe.transformer.blocks[0])
    )

    def peak(**options):
        return footprint.peak(checkpoint.options.model_copy(update=options))

    assert peak() == encoder + vae + 2 * dit
    assert peak(dit_cpu_offload=True) == encoder + vae + dit
    assert peak(dit_cpu_offload=True, text_encoder_cpu_offload=True, vae_cpu_offload=True) == max(encoder, vae, dit)
    assert peak(dit_layerwise_offload=True) == encoder + vae + 2 * dit - 6 * block
    assert footprint.fitting(checkpoint.options, (encoder + vae + dit + 1) / 0.8) == {"dit_cpu_offload": True}


def test_with_no_model_it_describes_the_machine(cli, monkeypatch):
    run = cli("info")
    assert (run.status, run.err) == (0, "")
    assert re.search(rf"cpu +.*{len(os.sched_getaffinity(0))} cores", run.out)
    assert re.search(rf"diffusers +{re.escape(diffusers.__version__)}\n", run.out)
    assert ("cuda:0" in run.out) == torch.cuda.is_available()
    assert re.search(r"speech +installed +onnxruntime \d.*piper-tts \d", run.out)
    monkeypatch.setitem(sys.modules, "piper", None)
    assert f"missing    run `{sys.executable} -m pip install 'piper-tts>=1.3,<2'`\n" in cli("info").out


def test_it_knows_every_extra():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    declared = {
        name: [line.partition(";")[0] for line in lines]
        for name, lines in project["optional-dependencies"].items()
        if name not in ("dev", "bench")
    }
    assert {name: list(needs.values()) for name, needs in EXTRAS.items()} == declared


def test_errors_are_one_line(cli):
    assert "--model-path: is required" in error_line(cli("info", "--device", "cpu"))
    assert "twice" in error_line(cli("info", "demo", "--model-path", "demo"))
    assert "--image-encoder-cpu-offload: demo has no" in error_line(cli("info", "demo", "--image-encoder-cpu-offload"))


def test_a_new_process_says_nothing_on_standard_error():
    run = subprocess.run([sys.executable, "-m", "impasto", "info", "demo"], capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "")


@pytest.mark.parametrize(("words", "status"), [("info --help", 0), ("info demo --quantization int3", 2)])
def test_help_and_flag_errors_do_not_import_torch(words, status):
    run = subprocess.run([sys.executable, "-X", "importtime", "-m", "impasto", *words.split()], capture_output=True)
    assert run.returncode == status and b"pydantic" in run.stderr and not re.search(rb"\| +torch\n", run.stderr)
