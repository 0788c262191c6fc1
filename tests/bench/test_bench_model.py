"""`impasto bench model` compares like with like, and reports a contender that fails."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from impasto.bench.contenders import Contender, choose_contenders
from impasto.bench.report import speedup
from impasto.bench.runner import Runner
from impasto.options import OFFLOAD_FIELDS, ModelOptions
from impasto.request import Request

import tiny
from helpers import PROMPT, STANDARD_CALL, close, error_line, psnr, same, stock, stock_pipeline, watching
from loading import own_pipeline, write_lora

# torch.compile kills its process, as the kernel does to one that takes all of the host's memory.
DYING_COMPILER = """
import os, signal, sys
if "impasto.bench.worker" in sys.orig_argv:
    import torch

    def compile(function, **settings):
        def die(*args, **kwargs):
            print("last words", file=sys.stderr, flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        return die

    torch.compile = compile
"""


def chosen(names=None, **options):
    model = ModelOptions.parse(ModelOptions.pick(options) | {"model_path": "demo"})
    return {each.name: each for each in choose_contenders(model, Request.parse(Request.pick(options)), names)}


def loaded(name, offload=(), **options):
    runner = Runner(Contender(name, {"device": "cpu"} | options))
    runner.load(list(offload))
    return runner


def outputs(runner, tmp_path, seed=3):
    runner.run({"seed": seed}, str(tmp_path / "outputs.npz"))
    with np.load(tmp_path / "outputs.npz") as file:
        return list(file.values())


def test_stock_gets_what_defines_the_work_and_only_given_contenders_get_the_rest():
    shared = dict(
        dit_precision="bf16", vae_tiling=True, height=32, scheduler="euler", **dict.fromkeys(OFFLOAD_FIELDS, True)
    )
    lossy = dict(quantization="int8", attention_backend="sage", speedup=2.0)
    contenders = chosen(**shared, **lossy)
    assert list(contenders) == ["stock", "stock-compiled", "plain", "speed", "given", "given-speed"]
    assert all(shared.items() <= each.options.items() for each in contenders.values())
    speed = {"performance_mode": "speed"}
    assert [each.under_test for each in contenders.values()] == [{}, {}, {}, speed, lossy, lossy | speed]


def test_contenders_that_would_be_the_same_are_left_out():
    base = ["stock", "stock-compiled", "plain", "speed"]
    assert list(chosen()) == list(chosen(performance_mode="speed")) == list(chosen(performance_mode="manual")) == base
    assert list(chosen(performance_mode="speed", speedup=2)) == [*base, "given"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["model", "demo", "--speedup", 2, "--contenders", "stock", "plain"], "--speedup: applies to none of these"),
        (["model", "demo", "--contenders", "fast"], "--contenders: should be 'stock'"),
        (["model", "demo", "--embedding-cache-mb", 1], "there is no flag --embedding-cache-mb"),
        (["model", "demo", "--output-file", "."], "which is a folder"),
        (["modle"], "did you mean model?"),
    ],
)
def test_bad_options_are_refused(cli, words, message):
    assert message in error_line(cli("bench", *words))


def test_speed_is_the_median_of_each_rounds_own_ratio():
    assert speedup([2, 9, 4], [1, 3, 4]) == {"median": 2, "min": 1, "max": 3}
    assert speedup([1, 1], [0, 0]) is None


@pytest.mark.parametrize("family", ["sdxl", "wan22", "ltx2", "ddpm"])
def test_stock_is_stock_diffusers(family, folder, tmp_path):
    call = tiny.CALLS[family]
    runner = loaded("stock", model_path=str(folder(family)), diffusers_kwargs=call)
    assert same(outputs(runner, tmp_path), stock(stock_pipeline(folder(family)), 3, **call))


def test_stock_gets_the_defaults_scheduler_loras_and_offload_and_makes_a_batch(folder, tmp_path):
    lora = write_lora(tmp_path / "lora.safetensors", own_pipeline(folder("demo")), 0)
    options = dict(model_path="demo", num_inference_steps=3, flow_shift=2.0, num_outputs_per_prompt=2)
    options |= dict(lora_path=[str(lora)], lora_scale=[0.5])
    theirs, ours = (loaded(name, ["dit_layerwise_offload"], **options) for name in ("stock", "plain"))
    assert theirs._model.options.dit_layerwise_offload and ours._model._model.options.dit_layerwise_offload
    rows = []
    theirs._model.denoisers[0].register_forward_hook(lambda module, args, output: rows.append(len(output[0])))
    with ours._model:
        assert close(outputs(theirs, tmp_path), outputs(ours, tmp_path)) and rows == [2] * 6
        assert ours._model.stats()["embedding_cache"]["hits"] == 0


def test_the_stages_of_stock_end_where_the_denoiser_starts_and_stops(monkeypatch):
    runner, clock = loaded("stock", model_path="demo", num_inference_steps=2), [0]
    modules = runner._model.modules
    for module, seconds in ((modules["text_encoder"], 1), (modules["transformer"], 10), (modules["vae"].decoder, 100)):
        module.register_forward_pre_hook(lambda *_, seconds=seconds: clock.append(clock[-1] + seconds))
    monkeypatch.setattr("time.perf_counter", lambda: clock[-1])
    assert runner.run({"seed": 0}, None).seconds == dict(encode=2, denoise=40, decode=100, whole=142)


def test_a_request_that_overlaps_a_compilation_is_timed_again(monkeypatch):
    runner, pending = loaded("plain", model_path="demo", num_inference_steps=1), [0, 0, 1, 1]
    with runner._model as engine, watching(engine) as calls:
        monkeypatch.setattr(engine, "stats", lambda: {"compiling": pending.pop() if pending else 0})
        assert runner.run({"seed": 0}, None).discarded_seconds > 0 and len(calls) == 3 * 2
        assert runner.run({"seed": 0}, None).discarded_seconds == 0 and len(calls) == 4 * 2


@pytest.mark.long
def test_a_contender_that_dies_is_reported_and_the_rest_are_scored(demo, folder, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(DYING_COMPILER)
    prompts, file = [PROMPT, "a small blue square on grass"], tmp_path / "results.json"
    words = ["bench", "model", "demo", "--device", "cpu", "--num-inference-steps", "6", "--speedup", "2", "--seed", "7"]
    words += ["--prompt", *prompts, "--rounds", "2", "--output-file", file]
    words += ["--contenders", "stock-compiled", "stock", "given"]
    code = "import sys; from impasto.cli.main import main; print(main(sys.argv[1:]), 'torch' in sys.modules)"
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    out = subprocess.run([sys.executable, "-c", code, *words], env=env, capture_output=True, text=True).stdout
    assert out.endswith("\n1 False\n") and "stock-compiled FAILED: the process was killed (Killed): last words" in out

    call, pipe = STANDARD_CALL | {"num_inference_steps": 6}, stock_pipeline(folder("demo"))
    expected = [
        psnr(demo.generate(prompt, seed=seed, speedup=2, **call).images[0], stock(pipe, seed, prompt=prompt, **call)[0])
        for seed, prompt in enumerate(prompts, 7)
    ]
    results = json.loads(file.read_text())
    given = results["contenders"]["given"]
    assert results["baseline"] == "stock" and results["sampling"].items() >= call.items()
    assert given["psnr"]["each"] == pytest.approx(expected, abs=0.05)
    assert (given["psnr"]["mean"], given["psnr"]["worst"]) == pytest.approx(
        (np.mean(expected), min(expected)), abs=0.05
    )
    assert f"| {given['psnr']['worst']:.1f} dB |" in out and "- given has speedup 2.0" in out


@pytest.mark.gpu
@pytest.mark.parametrize("offload", [[], ["text_encoder_cpu_offload", "dit_layerwise_offload"]])
def test_stock_and_plain_agree_on_the_device(offload, device, tmp_path):
    options = dict(model_path="demo", device=device, num_inference_steps=2)
    theirs, ours = (loaded(name, offload, **options) for name in ("stock", "plain"))
    with ours._model:
        assert close(outputs(theirs, tmp_path), outputs(ours, tmp_path))
    assert all(theirs.run({"seed": 0}, None).seconds.values())
