"""`impasto check` passes what works, and reports what does not."""

import os
import re
import subprocess
import sys

import pytest
import torch

from impasto.check.features import FEATURES
from impasto.check.trials import Trials
from impasto.engine.engine import Engine
from impasto.models.formats import quantized
from impasto.models.memory.offload import Sleep

from helpers import error_line

# A kernel that kills its process, as one built for another processor would.
CRASHING_KERNEL = """
import os, signal, sys, torch
layer_norm = torch.nn.functional.layer_norm

def crashing(input, *args, **kwargs):
    if input.dtype == torch.float16:
        print("last words", file=sys.stderr, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    return layer_norm(input, *args, **kwargs)

torch.nn.functional.layer_norm = crashing
"""


def rows(table):
    cells = [[cell.strip() for cell in line.split("|")[1:]] for line in table.splitlines() if line.startswith("|")]
    return {name: rest for name, *rest in cells[2:]}


@pytest.mark.long
def test_a_crash_fails_its_own_row_and_the_rest_still_run(cli, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(CRASHING_KERNEL)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    run = cli("check", "fp32", "fp16", "int8-matmul", "bnb-4bit", "--device", "cpu")
    found = rows(run.out)
    assert list(found) == ["fp32", "fp16", "int8-matmul", "bnb-4bit"]
    assert found["fp32"] == ["ok", "exact", "50 dB", ""]
    assert found["fp16"] == ["FAILED", "", "", "the process was killed (Killed): last words"]
    assert found["int8-matmul"][0] == "ok" and re.fullmatch(r"\d\d\.\d dB", found["int8-matmul"][1])
    assert found["bnb-4bit"][0] == "skipped" and "needs a CUDA GPU" in found["bnb-4bit"][3]
    assert (run.status, run.err) == (1, "") and run.out.endswith("2 ok, 1 failed, 1 skipped.\n")
    assert run.out.count(f"torch {torch.__version__}") == 1 and sys.prefix not in run.out


def test_a_kernel_with_wrong_values_fails(tmp_path, monkeypatch):
    trials, product = Trials(torch.device("cpu"), tmp_path), quantized.int8_linear
    names = ("int8-matmul", "int8-matmul-wide", "int8-file")
    assert [trials.run(FEATURES[name]).result for name in names] == ["ok"] * 3
    monkeypatch.setattr(quantized, "int8_linear", lambda *args: 0.8 * product(*args))
    for name in names:
        outcome = trials.run(FEATURES[name])
        assert outcome.result == "FAILED" and outcome.psnr < FEATURES[name].floor, name


@pytest.mark.parametrize(
    ("name", "ignored", "note"),
    [("lora", "lora_path", "too far from that of stock"), ("speedup", "speedup", "no work was skipped")],
)
def test_an_option_that_is_ignored_fails(name, ignored, note, tmp_path, monkeypatch):
    generate = Engine.generate
    monkeypatch.setattr(Engine, "generate", lambda engine, **options: generate(engine, **options | {ignored: None}))
    outcome = Trials(torch.device("cpu"), tmp_path).run(FEATURES[name])
    assert outcome.result == "FAILED" and note in outcome.note


def test_the_stock_row_does_not_depend_on_the_precision_in_which_noise_is_drawn(tmp_path, monkeypatch):
    def as_in_torch_2_11(*args, **kwargs):
        noise = randn(*args, **kwargs)
        return noise if noise.dtype == torch.float32 else randn(*args, **kwargs)

    trials, randn = Trials(torch.device("cpu"), tmp_path), torch.randn
    trials.precision = "bf16"
    monkeypatch.setattr(torch, "randn", as_in_torch_2_11)
    outcome = trials.run(FEATURES["stock"])
    assert outcome.result == "ok" and outcome.psnr < 100, outcome  # rounded, so the two were computed apart


def test_a_usage_error_is_one_line(cli):
    assert "did you mean int8-matmul?" in error_line(cli("check", "int8-matmull"))
    assert "drop one" in error_line(cli("check", "sleep", "--quick"))
    assert "device: should be auto" in error_line(cli("check", "--device", "tpu"))


def test_the_command_itself_imports_no_torch():
    run = subprocess.run([sys.executable, "-X", "importtime", "-m", "impasto", "check", "--help"], capture_output=True)
    assert run.returncode == 0 and b"nvfp4" in run.stdout and not re.search(rb"\| +torch\n", run.stderr)


@pytest.mark.gpu
def test_every_quick_feature_passes_on_the_device(device, cli):
    run = cli("check", "--quick", "--device", device)
    found = rows(run.out)
    assert run.status == 0, run.out
    assert list(found) == [name for name, feature in FEATURES.items() if not feature.slow]
    if device == "cuda":  # the others depend on the card, or on a package
        assert all(re.search("attention|fp8-matmul|bnb", name) for name, row in found.items() if row[0] != "ok"), found


@pytest.mark.gpu
def test_a_sleep_that_frees_nothing_fails(cuda, tmp_path, monkeypatch):
    monkeypatch.setattr(Sleep, "_move", lambda *args: None)
    outcome = Trials(torch.device("cuda", 0), tmp_path).run(FEATURES["sleep"])
    assert outcome.result == "FAILED" and "sleep left" in outcome.note


@pytest.mark.slow
def test_the_slow_features_pass(cli):
    run = cli("check", *(name for name, feature in FEATURES.items() if feature.slow))
    assert run.status == 0, run.out
