"""Tests of the speed mode's merging of a lone LoRA. The reference is stock diffusers with the LoRA loaded."""

import functools
import logging
from collections import Counter

import pytest
import safetensors.torch
import torch

from impasto import Engine
from impasto.bench.contenders import Contender
from impasto.bench.runner import Runner
from impasto.compilation import autotune, background, compiler
from impasto.engine.open_model import open_model
from impasto.models.lora.updates import LowRank

import tiny
from helpers import GENERATE, arrays, close, stock, stock_pipeline, together
from loading import counting_build, finish_compiling, load, own_pipeline, write_lora

pytestmark = pytest.mark.filterwarnings("ignore::impasto.ImpastoWarning")

CALL = tiny.WAN | dict(height=32, width=32, num_inference_steps=2)
SPEED = dict(performance_mode="speed", warmup_request=CALL, batching_max_size=1)
LAYERS = 4 * tiny.DEPTH  # the queries and values of two attentions in each block


@pytest.fixture(autouse=True)
def _uncompiled(monkeypatch, request):
    monkeypatch.setattr(autotune, "_ROUNDS", range(1, 1))
    with torch.compiler.set_stance("default" if "graphs" in request.fixturenames else "force_eager"):
        yield


@pytest.fixture(scope="module")
def path(folder):
    return folder("wan21")


@pytest.fixture(scope="module")
def lora(path, tmp_path_factory):
    return write_lora(tmp_path_factory.mktemp("lora") / "ink.safetensors", stock_pipeline(path), 0)


@pytest.fixture(scope="module")
def expected(path, lora):
    pipe = own_pipeline(path)
    pipe.load_lora_weights(lora)
    return functools.cache(lambda scale: stock(pipe, 1, **CALL, attention_kwargs=dict(scale=scale)))


@pytest.fixture
def update_calls(monkeypatch):
    calls, forward = [], LowRank.forward
    monkeypatch.setattr(LowRank, "forward", lambda self, inputs: calls.append(self) or forward(self, inputs))
    return calls


@pytest.fixture
def graphs(monkeypatch):
    """Counts the runs of traced graphs, which are always chosen and never built."""
    counts = Counter()
    monkeypatch.setattr(compiler, "build", counting_build(counts))
    monkeypatch.setattr(background, "_WORKER", "traced_graphs")
    monkeypatch.setattr(autotune, "_MIN_SPEEDUP", 0)
    yield counts
    torch.compiler.reset()


def decision(engine):
    (entry,) = (entry for entry in engine.stats()["speed"] if entry["what"] == "LoRA")
    return entry["chosen"], entry["reason"]


def weights(module):
    return {name: weight.clone() for name, weight in module.named_parameters() if "impasto_loras" not in name}


def are_equal(ours, theirs):
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)


@pytest.mark.parametrize(
    "options", [{}, dict(dit_layerwise_offload=True), dict(dit_cpu_offload=True)], ids=["plain", "layerwise", "offload"]
)
def test_every_scale_matches_stock_and_nothing_drifts(path, lora, expected, update_calls, options):
    with load(path, lora_path=lora, lora_scale=0.5, **SPEED, **options) as engine:
        assert decision(engine)[0] == f"merged at scale 0.5 into {LAYERS} of {LAYERS} layers"
        merged = weights(engine._model.denoisers[0])
        assert close(arrays(engine.generate(seed=1, **CALL)), expected(0.5)) and not update_calls
        requests = [dict(lora_scale=1), dict(lora_path=[]), {}, dict(lora_scale=-0.3), dict(lora_scale=0)]
        jobs = together(engine, [CALL | dict(seed=1) | request for request in requests])
        for job, scale in zip(jobs, (1, 0, 0.5, -0.3, 0), strict=True):
            assert close(arrays(job.result()), expected(scale))
        engine.sleep()
        engine.wake_up()
        assert update_calls and are_equal(weights(engine._model.denoisers[0]), merged)
        update_calls.clear()
        assert close(arrays(engine.generate(seed=1, **CALL)), expected(0.5)) and not update_calls
    assert not close(expected(0.5), expected(1)) and not close(expected(0.5), expected(0))
    assert close(stock(own_pipeline(path), 1, **CALL), expected(0))  # the mapped files are as they were


@pytest.mark.long
def test_graphs_that_were_compiled_with_it_merged_serve_no_other_scale(path, lora, expected, graphs):
    with load(path, lora_path=lora, **SPEED, vae_cpu_offload=True) as engine:
        assert close(arrays(engine.generate(seed=1, lora_scale=0.5, **CALL)), expected(0.5))
        finish_compiling(engine)
        for scale in (1, 0, -0.3, 1):
            graphs["run"] = 0
            assert close(arrays(engine.generate(seed=1, lora_scale=scale, **CALL)), expected(scale))
            assert graphs["run"]


def test_bfloat16_layers_are_merged_only_where_update_and_weight_survive(path, lora, tmp_path):
    state = safetensors.torch.load_file(lora)
    for layer, factor in (("blocks.0.attn1.to_q", 1e-3), ("blocks.1.attn1.to_q", 100)):
        state[f"transformer.{layer}.lora_B.weight"] *= factor
    safetensors.torch.save_file(state, file := tmp_path / "uneven.safetensors")
    base = {name: weight.bfloat16() for name, weight in weights(stock_pipeline(path).transformer).items()}
    with load(path, lora_path=file, dit_precision="bf16", **SPEED) as engine:
        chosen, reason = decision(engine)
        found = weights(engine._model.denoisers[0])
    assert chosen == f"merged at scale 1 into {LAYERS - 2} of {LAYERS} layers"
    assert "1 where rounding would lose the update" in reason and "1 where rounding would lose the base" in reason
    assert all(torch.equal(found[key], base[key]) for key in (f"blocks.{i}.attn1.to_q.weight" for i in (0, 1)))
    up, down = (state[f"transformer.blocks.2.attn1.to_q.lora_{side}.weight"].bfloat16().float() for side in "BA")
    torch.testing.assert_close(
        found["blocks.2.attn1.to_q.weight"], (base["blocks.2.attn1.to_q.weight"] + up @ down).bfloat16()
    )


def test_a_partly_merged_lora_matches_the_plain_engine(path, lora, tmp_path):
    state = safetensors.torch.load_file(lora)
    state["transformer.blocks.0.attn1.to_v.dora_scale"] = torch.full((tiny.WIDTH, 1), 3.0)
    state["transformer.blocks.0.attn1.norm_q.diff"] = torch.full((tiny.WIDTH,), 0.5)
    state["transformer.blocks.0.attn1.to_v.diff_b"] = torch.full((tiny.WIDTH,), 0.5)
    safetensors.torch.save_file(state, file := tmp_path / "mixed.safetensors")
    with load(path, lora_path=file) as plain, load(path, lora_path=file, **SPEED) as engine:
        assert "1 DoRA" in decision(engine)[1] and "1 not linear" in decision(engine)[1]
        for request in (CALL | dict(seed=1, lora_scale=scale) for scale in (1, 0.4, 0)):
            assert close(arrays(engine.generate(**request)), arrays(plain.generate(**request)))


def test_quantized_layers_are_left_apart(path, lora):
    with load(path, lora_path=lora, quantization="int8-matmul", **SPEED) as engine:
        assert decision(engine) == ("not merged", f"layers left apart: {LAYERS} quantized")


def test_several_loras_and_an_unused_one_are_not_merged(path, lora, expected, tmp_path):
    other = write_lora(tmp_path / "other.safetensors", stock_pipeline(path), 1)
    for options, reason in [
        (dict(lora_path=[lora, other], lora_scale=[1, 0]), "2 were given when loading"),
        (dict(lora_path=lora, lora_scale=0), "the warm-up does not use it"),
    ]:
        with load(path, **options, **SPEED) as engine:
            assert close(arrays(engine.generate(seed=1, lora_path=lora, **CALL)), expected(1))
            assert decision(engine) == ("not merged", reason)


def test_the_callers_own_module_keeps_its_weights(path, lora, expected):
    denoiser = own_pipeline(path).transformer
    before, processor = weights(denoiser), open_model(dict(model_path=path, device="cpu", lora_path=lora, **SPEED))
    with Engine(processor, components={"transformer": denoiser}) as engine:
        assert close(arrays(engine.generate(seed=1, **CALL)), expected(1))
    assert are_equal(weights(denoiser), before)


@pytest.mark.long
def test_generate_merges_its_requests_lora(cli, folder, tmp_path, caplog):
    file = write_lora(tmp_path / "ink.safetensors", stock_pipeline(folder("demo")), 0)
    flags = ["--lora-path", file, "--lora-scale", 0.25, "--performance-mode", "speed", "--output-path", tmp_path]
    with caplog.at_level(logging.INFO, "impasto"):
        assert cli(*GENERATE, "--prompt", "a ring", *flags).status == 0
    assert any(message.startswith("LoRA: merged at scale 0.25") for message in caplog.messages)


def test_a_speed_contender_of_bench_merges_its_requests_lora(path, lora):
    options = dict(
        model_path=str(path), device="cpu", performance_mode="speed", lora_path=[str(lora)], lora_scale=[0.25]
    )
    runner = Runner(Contender("speed", CALL | options))
    runner.load([])
    with runner._model as engine:
        assert decision(engine)[0] == f"merged at scale 0.25 into {LAYERS} of {LAYERS} layers"
