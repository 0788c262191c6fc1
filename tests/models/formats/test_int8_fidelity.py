"""Trained models in 8 bits, against the same run in float32."""

import functools
import json

import diffusers
import pytest

from impasto import Engine

import original_names
from helpers import CIFAR, ROOT, STANDARD_CALL, arrays, psnr, stock, together
from loading import load, own_pipeline
from tuning import ONE_SEED
from weight_files import write_quantized

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore::impasto.ImpastoWarning")]

FLOOR_DB = 42
STEPS = dict(num_inference_steps=12)
MODELS = {
    "scenes-flux": (
        original_names.FLUX,
        STANDARD_CALL | STEPS,
        ["a small blue cross on grass", "a large white square on water"],
    ),
    "clips-wan": (
        original_names.WAN,
        dict(height=32, width=32, num_frames=9, max_sequence_length=8, guidance_scale=3.0) | STEPS,
        ["a red circle moving left on sand", "a black square moving up on grass"],
    ),
}


@functools.cache
def reference(name):
    """Return a model's stock pipeline, its requests, and their outputs in float32."""
    (_, call, prompts), pipe = MODELS[name], own_pipeline(ROOT / "benchmarks" / name)
    requests = [dict(prompt=prompt, seed=seed, **call) for seed, prompt in enumerate(prompts, 100)]
    return pipe, requests, [stock(pipe, **request) for request in requests]


@pytest.mark.parametrize("source", ["files", "int8-matmul"])
@pytest.mark.parametrize("name", MODELS)
def test_int8_stays_near_float32_alone_in_a_batch_and_with_a_plan(name, source, tmp_path, cli, assumed_times):
    (naming, call, prompts), path = MODELS[name], ROOT / "benchmarks" / name
    pipe, requests, expected = reference(name)
    options = dict(quantization="int8-matmul", text_encoder_quantization="int8-matmul")
    if source == "files":
        encoder = pipe.components.get("text_encoder_2", pipe.text_encoder).state_dict()
        del encoder["encoder.embed_tokens.weight"]
        states = dict(transformer_weights_path=naming(pipe.transformer.state_dict()), text_encoder_path=encoder)
        options = {key: write_quantized(tmp_path / f"{key}.sft", s, "rotated-int8") for key, s in states.items()}
    flags = [f"--{key}={value}" for key, value in (call | options).items()]
    assert cli("tune", path, *flags, "--device=cpu", "--speedup=2", *ONE_SEED, "--prompt", *prompts).status == 0
    plan = json.loads((tmp_path / "plan.json").read_text())
    with load(path, **options) as engine, load(path) as exact:
        full = engine.generate(**requests[0])
        assert FLOOR_DB <= psnr(arrays(full), expected[0]) < 100
        for job, image in zip(together(engine, requests), expected, strict=True):
            assert psnr(arrays(job.result()), image) >= FLOOR_DB
        assert max(engine.stats()["batch_sizes"]) >= len(requests)

        planned = engine.generate(**requests[1], cache_plan=plan)
        assert planned.metrics["blocks_computed"] <= full.metrics["blocks_total"] / 2
        plan["fitted_for"]["fingerprint"] = exact.processor.checkpoint.fingerprint
        assert psnr(arrays(planned), arrays(exact.generate(**requests[1], cache_plan=plan))) >= FLOOR_DB


def test_a_pretrained_unet():
    pipe = diffusers.DiffusionPipeline.from_pretrained(CIFAR["model_path"], revision=CIFAR["revision"])
    with Engine.from_pretrained(**CIFAR, device="cpu", quantization="int8-matmul") as engine:
        image = arrays(engine.generate(seed=5, num_inference_steps=5))
    assert FLOOR_DB <= psnr(image, stock(pipe, 5, num_inference_steps=5)) < 100
