"""Tests of `impasto info`, on model folders without their weight files."""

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

from impasto.utils.extras import EXTRAS

import real_size
from helpers import error_line, stock_pipeline


@pytest.fixture
def without_weights(folder, tmp_path):
    return lambda family: shutil.copytree(folder(family), tmp_path / family, ignore=shutil.ignore_patterns("*tensors"))


def count_values(module):
    return sum(weight.numel() for weight in module.parameters())


@pytest.mark.parametrize(
    ("family", "kind"), [("wan22-i2v", "video"), ("ltx2", "video with audio"), ("stableaudio", "audio")]
)
def test_info_states_the_kind_of_output_and_the_weights(family, kind, cli, without_weights, folder):
    run = cli("info", without_weights(family), "--device", "cpu")
    assert (run.status, run.err) == (0, "")
    assert f"makes {kind}." in run.out and "It fits" in run.out
    for name, part in stock_pipeline(folder(family)).components.items():
        if isinstance(part, torch.nn.Module):
            assert re.search(rf"{name} +{count_values(part):,} +fp32", run.out), name


def test_info_lists_parameters_and_defaults(cli, without_weights):
    out = cli("info", "--model-path", without_weights("wan22-i2v")).out
    for line in (
        "--image-path +required",
        "--num-frames +81",
        "--fps +16",
        "last_image +image",
        "--diffusers-kwargs: .*image_embeds",
    ):
        assert re.search(line, out)
    assert re.search(r"--guidance-scale +ignored by these weights\n +--true-cfg-scale +3.0", cli("info", "demo").out)


def test_the_total_is_the_sum_of_its_table(cli):
    rows = re.findall(r"(\w+) +([\d,]+) +(?:fp32 +)?([\d.]+) ([kM])B", cli("info", "demo", "--device", "cpu").out)
    counts = [int(count.replace(",", "")) for _, count, _, _ in rows]
    sizes = [float(size) * {"k": 1e3, "M": 1e6}[unit] for _, _, size, unit in rows]
    assert [name for name, *_ in rows] == ["text_encoder", "text_encoder_2", "transformer", "vae", "total"]
    assert counts[-1] == sum(counts[:-1]) and sizes[-1] == pytest.approx(4 * counts[-1], rel=0.01)


def test_the_suggested_flags_make_the_model_fit(cli):
    small = ["info", "demo", "--device", "cpu", "--host-memory", "0.008"]
    out = cli(*small).out
    flags = re.search("add: (.*)", out)[1].split()
    assert flags == ["--dit-precision", "bf16", "--quantization", "int8"] and "changes the output" in out
    assert "It fits" in cli(*small, *flags).out
    assert "No flags make it fit" in cli("info", "demo", "--device", "cpu", "--host-memory", "0.0001").out


def test_info_plans_for_a_gpu_that_is_not_here(cli, tmp_path):
    flux = ["info", real_size.write_configs("FLUX.1-dev", tmp_path), "--host-memory", "64", "--device-memory"]
    out = cli(*flux, "16").out
    assert "Chose --dit-layerwise-offload. At 1024 x 1024" in out and "GPU of 16 GiB" in out and "It fits" in out
    assert re.search("transformer +11,901,408,320 +bf16 +23.8 GB", out)
    assert "Chose" not in cli(*flux, "48").out
    assert "Chose" in cli(*flux, "48", "--height", "3072", "--width", "3072").out
    assert "add: --auto-offload true" in cli(*flux, "16", "--auto-offload", "false").out
    for method, size in (("bnb-4bit", r"6\.\d"), ("fp8-matmul", r"1\d\.\d")):  # which this machine may not take
        assert re.search(rf"transformer +\S+ +{method} +{size} GB", cli(*flux, "16", "--quantization", method).out)
    assert "--device-memory: should be greater than 0" in error_line(cli(*flux, "0"))


def test_with_no_model_info_describes_the_machine(cli, monkeypatch):
    run = cli("info")
    assert (run.status, run.err) == (0, "")
    assert re.search(rf"cpu +.*{len(os.sched_getaffinity(0))} cores", run.out)
    assert re.search(rf"diffusers +{re.escape(diffusers.__version__)}\n", run.out)
    assert ("cuda:0" in run.out) == torch.cuda.is_available()
    assert re.search(r"speech +installed +onnxruntime \d.*piper-tts \d", run.out)
    monkeypatch.setitem(sys.modules, "piper", None)
    assert f"missing    run `{sys.executable} -m pip install 'piper-tts>=1.3,<2'`\n" in cli("info").out


def test_the_table_of_extras_matches_pyproject():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    declared = {
        name: [line.partition(";")[0] for line in lines]
        for name, lines in project["optional-dependencies"].items()
        if name not in ("dev", "bench")
    }
    assert {name: list(needs.values()) for name, needs in EXTRAS.items()} == declared


def test_errors_are_one_line(cli):
    assert "--model-path: is required" in error_line(cli("info", "--device", "cpu"))
    assert "twice" in error_line(cli("info", "demo", "--model-path", "demo"))
    assert "--attention-backend: there is no" in error_line(cli("info", "demo", "--attention-backend", "other"))


def test_a_new_process_says_nothing_on_standard_error():
    run = subprocess.run([sys.executable, "-m", "impasto", "info", "demo"], capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "")


@pytest.mark.parametrize(("words", "status"), [("info --help", 0), ("info demo --quantization int3", 2)])
def test_help_and_flag_errors_do_not_import_torch(words, status):
    run = subprocess.run([sys.executable, "-X", "importtime", "-m", "impasto", *words.split()], capture_output=True)
    assert run.returncode == status and b"pydantic" in run.stderr and not re.search(rb"\| +torch\n", run.stderr)
