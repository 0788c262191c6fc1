"""Tests of LTX: its rules for requests, tensors as arguments, and two-stage generation."""

import diffusers
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from impasto import Engine, ModelError, RequestError

import tiny
from helpers import arrays, close, same, stock, stock_pipeline, watching

CALL = tiny.CALLS["ltx2"]
SIZES = {key: value for key, value in CALL.items() if key != "prompt"}
EMBEDS, MASK = torch.zeros(1, 32, 96), torch.ones(1, 32)
POSITIVE = dict(prompt=None, prompt_embeds=EMBEDS, prompt_attention_mask=MASK)


@pytest.mark.parametrize("family", ["ltx2", "ltx23-i2v"])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(height=100), "height: must be a multiple of 32, not 100; try 96 or 128"),
        (dict(width=16), "width: .* try 32$"),
        (dict(num_frames=12), "num_frames: must be a multiple of 8, plus 1, not 12; try 9 or 17"),
        (dict(num_inference_steps=1), "2 steps or more"),
        (dict(timesteps=[900]), "2 steps or more"),
        (dict(timesteps=[100, 5000, -3]), "timesteps: must fall from at most 1000"),
        (dict(fps=24, frame_rate=25), "fps: is given twice"),
        (dict(seed=1, generator=torch.Generator()), "generator: cannot be given with seed"),
        (POSITIVE | dict(prompt="a"), "prompt_embeds: cannot be given with prompt"),
        (dict(prompt=None, prompt_embeds=EMBEDS), "prompt_embeds: goes with prompt_attention_mask"),
        (dict(negative_prompt_embeds=EMBEDS), "goes with negative_prompt_attention_mask"),
        (POSITIVE | dict(attention_mask=MASK.clone()), "given twice"),
        (POSITIVE | dict(negative_prompt_embeds=EMBEDS[:, :8], negative_attention_mask=MASK), "embeds: has shape"),
        (POSITIVE | dict(negative_prompt_embeds=EMBEDS, negative_attention_mask=MASK[:, :8]), "mask: has shape"),
        (dict(latents="noise"), "latents: should be a tensor"),
        (dict(output_type="mp4"), "output_type: should be one of"),
    ],
)
def test_refused_at_submission(options, message, family, engine):
    image = tiny.GRADIENT if family.endswith("i2v") else None
    with pytest.raises(RequestError, match=message):
        engine(family).submit(**dict(prompt="a fox", image_path=image) | options)


def test_a_prompt_or_embeddings_are_needed(engine):
    with pytest.raises(RequestError, match="prompt: is required"):
        engine("ltx2").submit(negative_prompt_embeds=EMBEDS, negative_attention_mask=MASK)


def test_concurrent_requests_keep_their_own_tensors(engine, folder):
    # Encoding text changes the stock pipeline's tokenizer, and with it the next call's result.
    pipe, jobs, expected = stock_pipeline(folder("ltx2")), [], []
    fresh = diffusers.DiffusionPipeline.from_pretrained(folder("ltx2"))
    engine("ltx2").generate(diffusers_kwargs=CALL)
    for seed in range(3):
        with torch.no_grad():
            text = pipe.encode_prompt(f"fox {seed}", f"blur {seed}", max_sequence_length=32)
        names = ("prompt_embeds", "prompt_attention_mask", "negative_prompt_embeds", "negative_prompt_attention_mask")
        noise = torch.Generator().manual_seed(seed)
        tensors = dict(zip(names, text, strict=True))
        tensors |= dict(latents=torch.randn(1, 4, 2, 2, 2, generator=noise))
        tensors |= dict(audio_latents=torch.randn(1, 2, 9, 2, generator=noise))
        expected.append(stock(fresh, seed, **SIZES, **tensors))
        aliased = {key.replace("prompt_attention", "attention"): value for key, value in tensors.items()}
        ways = (
            dict(diffusers_kwargs=SIZES | tensors),
            dict(diffusers_kwargs=SIZES, **aliased),
            dict(diffusers_kwargs=SIZES, prompt={"additional_information": aliased}),
        )
        jobs.append(ways[seed] | dict(seed=seed))
    results = [job.result() for job in [engine("ltx2").submit(**job) for job in jobs]]
    for result, outputs in zip(results, expected, strict=True):
        assert close(arrays(result), outputs)


@pytest.mark.parametrize("draws", [0, 5])
def test_a_generator(draws, engine, folder):
    generator = torch.Generator().manual_seed(7)
    torch.rand(draws, generator=generator)
    result = engine("ltx2").generate(generator=generator, diffusers_kwargs=CALL)
    expected = stock_pipeline(folder("ltx2"))(generator=generator, **CALL)
    assert result.seeds == [7] and np.array_equal(result.frames, expected.frames)


def test_timesteps_are_run_as_given(engine):
    call = {key: value for key, value in CALL.items() if key != "num_inference_steps"}
    shifting = engine("ltx2", "FlowMatchEulerDiscreteScheduler", use_dynamic_shifting=True, shift_terminal=0.1)
    with watching(shifting) as calls:
        result = shifting.generate(timesteps=[1000, 700, 200], diffusers_kwargs=call)
    assert [call["timestep"][0].item() for call in calls[::3]] == pytest.approx([1000, 700, 200])
    assert result.request.num_inference_steps == 3


def test_latents_out(engine, folder, tmp_path):
    result = engine("ltx2").generate(seed=1, output_type="latent", diffusers_kwargs=CALL)
    expected = stock_pipeline(folder("ltx2"))(generator=torch.Generator().manual_seed(1), output_type="latent", **CALL)
    assert torch.equal(result.latents[0], expected.frames) and torch.equal(result.audio_latents[0], expected.audio)
    with pytest.raises(RequestError, match=r"cannot save latents as a.mp4; end the name in .safetensors"):
        result.save(tmp_path / "a.mp4")
    saved = load_file(*result.save(tmp_path / "a"))
    assert torch.equal(saved["latents"], expected.frames) and torch.equal(saved["audio_latents"], expected.audio)


@pytest.fixture(scope="module")
def upsampler(tmp_path_factory):
    tiny.build_upsampler(path := tmp_path_factory.mktemp("upsampler"))
    return path


@pytest.mark.parametrize("family", ["ltx2", "ltx23", "ltx2-i2v", "ltx23-i2v"])
def test_two_stages(family, folder, upsampler):
    call = tiny.CALLS[family] | dict(height=64, width=128, num_inference_steps=6)
    expected = tiny.stock_two_stage(folder(family), upsampler, 2, **call)
    with Engine.from_pretrained(folder(family), upsampler_path=upsampler, device="cpu") as engine:
        result = engine.generate(seed=2, diffusers_kwargs=call)
        assert result.frames[0].shape == (9, 64, 128, 3)
        assert same(arrays(result), [expected.frames[0], expected.audio[0]])

        fast = engine.generate(speedup=2, diffusers_kwargs=call | dict(num_inference_steps=16))
        fewer = engine.generate(seed=2, speedup=2, diffusers_kwargs=call | dict(num_inference_steps=12))
        assert same(arrays(fewer), arrays(result))
        cached = engine.generate(
            cache_config=dict(max_warmup_steps=2, residual_diff_threshold=1), diffusers_kwargs=call
        )
        assert fast.metrics["steps_skipped"] == [list(range(1, 16, 2))] and "a cut of 1.73x" in fast.warnings[0]
        assert cached.metrics["steps_skipped"] == [[2, 3, 4, 8]]
        with pytest.raises(RequestError, match="height: must be a multiple of 64"):
            engine.submit(diffusers_kwargs=call | dict(height=96))


def test_an_upsampler_that_does_not_belong(folder, upsampler):
    with pytest.raises(RequestError, match="upsampler_path: FluxPipeline has no second stage"):
        Engine.from_pretrained("demo", upsampler_path=upsampler)
    with pytest.raises(ModelError, match="cannot load the upsampler"):
        Engine.from_pretrained(folder("ltx2"), upsampler_path=folder("ltx2") / "vae")


def test_stock_still_refuses_timesteps(folder):
    """When diffusers accepts timesteps here, the family's takes_only_sigmas can be removed."""
    with pytest.raises(ValueError, match="timesteps"):
        diffusers.DiffusionPipeline.from_pretrained(folder("ltx2"))(timesteps=[900, 500], **CALL)
