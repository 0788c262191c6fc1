"""Quantization, weight files, attention backends and VAE tiling."""

import sys

import diffusers
import pytest
import safetensors.torch
import torch
from torchao.quantization import Float8WeightOnlyConfig, Int8WeightOnlyConfig, quantize_

from impasto import ModelError, RequestError
from impasto.accelerators.forecast.plan import Plan
from impasto.engine.open_model import open_model

import tiny
from helpers import QUICK, arrays, psnr, same, stock, stock_pipeline
from loading import as_offloaded, load, made, own_pipeline, write_lora
from weight_files import write_gguf

WEIGHTS = "diffusion_pytorch_model.safetensors"
OFFLOAD = dict(dit_cpu_offload=True, dit_layerwise_offload=True)


def quantize_experts(pipe, scheme):
    for denoiser in (pipe.transformer, pipe.transformer_2):
        quantize_(
            denoiser,
            scheme(set_inductor_config=False),
            lambda layer, name: isinstance(layer, torch.nn.Linear) and "time_embedder" not in name,
        )


@pytest.mark.parametrize(("method", "scheme"), [("int8", Int8WeightOnlyConfig), ("fp8", Float8WeightOnlyConfig)])
def test_torchao_quantizes_both_transformers(method, scheme, folder, engine):
    pipe = own_pipeline(folder("wan22"))
    quantize_experts(pipe, scheme)
    unquantized = made(engine("wan22"), "wan22")
    for options, copied in (({}, []), (OFFLOAD, [pipe.transformer, pipe.transformer_2])):
        as_offloaded(copied)
        expected = stock(pipe, 1, **tiny.CALLS["wan22"])
        assert not same(expected, unquantized)
        with load(folder("wan22"), quantization=method, **options) as ours:
            assert same(made(ours, "wan22"), expected)


def test_a_quantized_model_keeps_its_image_and_takes_a_lora(demo, folder, tmp_path):
    lora = dict(lora_path=write_lora(tmp_path / "x.safetensors", stock_pipeline(folder("demo")), 1), lora_scale=0.3)
    with load("demo", quantization="int8", **OFFLOAD) as engine, load("demo") as exact:
        base, changed = engine.generate(**QUICK), engine.generate(**QUICK, **lora)
        assert same(arrays(engine.generate(**QUICK)), arrays(base))
        assert psnr(arrays(changed), arrays(exact.generate(**QUICK, **lora))) > 35 > psnr(arrays(changed), arrays(base))
    assert 35 < psnr(arrays(base), arrays(demo.generate(**QUICK))) < 100
    assert base.model["quantization"] == "int8"


def test_a_file_for_each_transformer(folder):
    path = folder("wan22")
    pipe = own_pipeline(path)
    pipe.transformer, pipe.transformer_2 = pipe.transformer_2, pipe.transformer
    as_offloaded([pipe.transformer, pipe.transformer_2])
    swapped = [path / "transformer_2" / WEIGHTS, path / "transformer" / WEIGHTS]
    with load(path, transformer_weights_path=swapped) as engine:
        assert same(made(engine, "wan22"), stock(pipe, 1, **tiny.CALLS["wan22"]))
    quantize_experts(pipe, Int8WeightOnlyConfig)
    with load(path, transformer_weights_path=swapped, quantization="int8") as engine:
        assert same(made(engine, "wan22"), stock(pipe, 1, **tiny.CALLS["wan22"]))


def test_a_gguf_file(folder, engine, tmp_path):
    pipe = own_pipeline(folder("flux"))
    pipe.transformer.load_state_dict(write_gguf(tmp_path / "flux.gguf", "flux", pipe.transformer.state_dict(), "Q4_0"))
    expected = stock(pipe, 1, **tiny.CALLS["flux"])
    for options in ({}, OFFLOAD):
        with load(folder("flux"), transformer_weights_path=tmp_path / "flux.gguf", **options) as ours:
            # Diffusers unpacks in float16, and gguf in float32.
            assert psnr(made(ours, "flux"), expected) > psnr(made(engine("flux"), "flux"), expected) + 10


def test_a_file_of_other_weights_is_refused(folder, tmp_path):
    state = safetensors.torch.load_file(folder("wan21") / "transformer" / WEIGHTS)
    safetensors.torch.save_file({k: v for k, v in state.items() if "blocks.3" not in k}, tmp_path / WEIGHTS)
    for family in ("wan21", "flux"):
        with pytest.raises(ModelError, match=r"cannot load .* as the transformer"):
            load(folder(family), transformer_weights_path=tmp_path / WEIGHTS)


def test_an_attention_backend_serves_both_transformers_of_its_engine_alone(folder, engine, monkeypatch):
    flash, attention = [], torch.nn.functional.scaled_dot_product_attention

    def watched(*args, **kwargs):
        if kwargs.get("query", torch.empty(0)).shape[-1] == tiny.HEADS["attention_head_dim"]:
            flash.append(torch.backends.cuda.flash_sdp_enabled())
        return attention(*args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    with load(folder("wan22"), attention_backend="_native_math") as ours:
        output, count = made(ours, "wan22"), len(flash)
        assert psnr(output, made(engine("wan22"), "wan22")) > 50
    assert count and flash == [False] * count + [True] * count


def test_a_backend_for_another_device_is_refused_before_weights_load(folder, monkeypatch):
    monkeypatch.setattr(diffusers.FluxPipeline, "from_pretrained", None)
    with pytest.raises(RequestError, match="attention_backend: _native_cudnn does not run on cpu"):
        load(folder("flux"), attention_backend="_native_cudnn")


def test_vae_tiling_and_slicing(folder, engine):
    pipe, call = own_pipeline(folder("flux")), tiny.CALLS["flux"]
    pipe.vae.enable_tiling()
    with load(folder("flux"), vae_tiling=True, vae_slicing=True) as ours:
        result = ours.generate(seed=1, **call)
        assert ours._model.pipeline.vae.use_slicing
    assert same(arrays(result), stock(pipe, 1, **call)) and not same(arrays(result), made(engine("flux"), "flux"))
    assert result.model["vae_tiling"] is True


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("flux", dict(quantization="int3"), "quantization: should be"),
        ("flux", dict(quantization="fp8-matmul"), "quantization: fp8-matmul needs an NVIDIA GPU"),
        ("flux", dict(quantization="bnb-4bit"), "quantization: bnb-4bit needs a CUDA GPU"),
        ("flux", dict(quantization="bnb-8bit", dit_cpu_offload=True), "quantization: .* cannot be offloaded"),
        ("flux", dict(quantization="int8", transformer_weights_path="a.gguf"), "quantization: .* already"),
        ("flux", dict(transformer_weights_path="absent.gguf"), "transformer_weights_path: .* not a file"),
        ("flux", dict(transformer_weights_path="a.ckpt"), "transformer_weights_path: .* .safetensors or .gguf"),
        ("wan22", dict(transformer_weights_path="a.gguf"), "each of transformer, transformer_2"),
        ("wan22", dict(transformer_weights_path="unet=a.gguf"), "no denoiser unet; it has transformer, transformer_2"),
        ("wan21", dict(text_encoder_path=["a.gguf", "a.gguf"]), "text_encoder_path: names 2"),
        ("ddpm", dict(vae_path="a.gguf"), "vae_path: .* no VAE"),
        ("ddpm", dict(text_encoder_quantization="int8"), "text_encoder_quantization: .* no text encoder"),
        ("flux", dict(base_model="demo"), "base_model: is for a model_path that is a single file"),
        ("flux", dict(attention_backend="flsh"), "attention_backend: .* did you mean flash"),
        ("flux", dict(attention_backend="sage_attn"), "attention_backend: sage is not usable"),
        ("flux", dict(attention_backend="flash_hub"), "attention_backend: .* --trust-remote-code"),
        ("sd", dict(attention_backend="_native_math"), "attention_backend: .* torch's own"),
        ("ddpm", dict(vae_tiling=True), "vae_tiling: .* no VAE"),
    ],
)
def test_refusals_come_before_weights_load(family, options, message, folder, tmp_path, monkeypatch, no_weights):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.gguf").touch()
    with pytest.raises(RequestError, match=message):
        load(folder(family), **options)


def test_a_missing_extra_says_how_to_install_it(monkeypatch, no_weights):
    monkeypatch.setitem(sys.modules, "torchao", None)
    with pytest.raises(RequestError, match=r"needs torchao; .*pip install 'torchao>="):
        load("demo", quantization="fp8")


def test_a_plan_records_the_denoisers_int8_convolutions(folder, monkeypatch):
    monkeypatch.setattr("impasto.models.transforms.convolutions._MIN_CHANNELS", 1)  # the tiny VAE is too narrow
    request = dict(prompt="a cat", num_inference_steps=6)
    processors = {
        value: open_model(dict(model_path=folder("sd"), device="cpu", int8_convolutions=value))
        for value in (None, "vae", "denoiser", "all")
    }

    def warned(fitted_with):
        target = processors[fitted_with].target(processors[fitted_with].admit(request))
        values = request | dict(cache_plan=Plan(fitted_for=target, steps=6, first_loop=6, computed=[0, 1, 4]))
        return {value for value, each in processors.items() if "int8_convolutions" in str(each.admit(values).warnings)}

    assert warned(None) == {"denoiser", "all"} and warned("all") == {None, "vae"}
