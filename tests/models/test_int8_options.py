"""The transforms that choose int8 kernels, in a real engine."""

import diffusers
import pytest
import safetensors.torch
import torch
from tiny_decoders import taesd

from impasto import Engine, ImpastoWarning, RequestError
from impasto.compilation import autotune
from impasto.compilation.int8 import native
from impasto.compilation.int8.linear import FUSED, INT_MM, PACKED
from impasto.models.transforms.convolutions import convolutions_for

import tiny
from batch_times import assume_large_batches_pay
from helpers import CIFAR, QUICK, ROOT, arrays, psnr, same, stock, together
from kernel_times import assume_gain
from loading import load, made, own_pipeline, write_lora

needs_vnni = pytest.mark.skipif(not torch.cpu._is_vnni_supported(), reason="oneDNN's int8 sums may saturate")


@pytest.fixture
def last_is_fastest(monkeypatch):
    assume_gain(monkeypatch, 2)


@pytest.fixture(scope="module")
def wide_flux(folder, tmp_path_factory):
    """A FLUX whose MLPs are large enough to be autotuned."""
    pipe, path = own_pipeline(folder("flux")), tmp_path_factory.mktemp("wide")
    torch.manual_seed(0)
    sizes = dict(num_attention_heads=16, num_layers=1, num_single_layers=0)
    pipe.transformer = diffusers.FluxTransformer2DModel.from_config(pipe.transformer.config, **sizes)
    pipe.save_pretrained(path)
    return path


def mlp_kernels(engine):
    return engine._model.pipeline.transformer.transformer_blocks[0].ff.net[2].kernels


def choices(engine, word):
    return [entry for entry in engine.stats()["speed"] if word in entry["what"]]


def test_the_native_quantizer_is_used_in_any_mode_and_a_missing_compiler_is_reported(
    wide_flux, last_is_fastest, monkeypatch
):
    native.load_library.cache_clear()
    with monkeypatch.context() as patch:
        patch.setenv("CXX", "no-such-compiler")
        with load(wide_flux, quantization="int8-matmul") as engine:
            assert not mlp_kernels(engine).native
            assert all("no-such-compiler" in entry["failed"]["C++"] for entry in choices(engine, "quantizing"))
            expected = made(engine, "flux")
    with load(wide_flux, quantization="int8-matmul") as engine:
        assert mlp_kernels(engine) == (None, True)
        assert [entry["chosen"] for entry in choices(engine, "quantizing")] == ["C++"] * 2
        assert psnr(made(engine, "flux"), expected) > 55


@needs_vnni
@pytest.mark.filterwarnings("ignore::impasto.ImpastoWarning")
def test_packed_weights_serve_loras_offload_and_sleep(wide_flux, last_is_fastest, tmp_path):
    pipe = own_pipeline(wide_flux)
    pipe.load_lora_weights(lora := write_lora(tmp_path / "lora.safetensors", pipe, 1, endings=("ff.net.2",)))
    options = dict(quantization="int8-matmul", performance_mode="speed", dit_layerwise_offload=True, lora_path=lora)
    warmup = dict(diffusers_kwargs=tiny.CALLS["flux"])
    with torch.compiler.set_stance("force_eager"), load(wide_flux, **options, warmup_request=warmup) as engine:
        assert mlp_kernels(engine) == (PACKED, True)
        engine.sleep()
        engine.wake_up()
        assert psnr(made(engine, "flux"), stock(pipe, 1, **tiny.CALLS["flux"])) > 45


@needs_vnni
@pytest.mark.parametrize("name", ["scenes-flux", "clips-wan"])
def test_a_trained_vae_decodes_in_int8(name, last_is_fastest):
    path, call = ROOT / "benchmarks" / name, QUICK | dict(height=32, width=32, max_sequence_length=8)
    call |= dict(num_frames=9) if name == "clips-wan" else {}
    with load(path, int8_convolutions="vae") as engine:
        result = engine.generate(**call)
        assert {entry["chosen"] for entry in choices(engine, "convolution")} == {"int8"}
    assert 50 < psnr(arrays(result), stock(own_pipeline(path), **call)) < 100
    assert result.model["int8_convolutions"] == "vae"


@needs_vnni
def test_a_tiny_decoder_runs_in_int8_too(last_is_fastest, tmp_path):
    torch.save(taesd(8, width=32, levels=2), tmp_path / "decoder.pth")
    options = dict(tiny_decoder=tmp_path / "decoder.pth", use_tiny_decoder=True)
    with load("demo", int8_convolutions="vae", **options) as engine, load("demo", **options) as exact:
        assert 35 < psnr(arrays(engine.generate(**QUICK)), arrays(exact.generate(**QUICK))) < 100


@needs_vnni
@pytest.mark.long
def test_a_pretrained_unet_runs_in_int8_alone_and_in_a_batch(last_is_fastest, monkeypatch):
    assume_large_batches_pay(monkeypatch)
    pipe = own_pipeline(CIFAR["model_path"], revision=CIFAR["revision"])
    requests = [dict(seed=seed, num_inference_steps=5) for seed in (5, 6)]
    with Engine.from_pretrained(**CIFAR, device="cpu", int8_convolutions="denoiser") as engine:
        for request, job in zip(requests, together(engine, requests), strict=True):
            assert 38 < psnr(arrays(job.result()), stock(pipe, **request)) < 100
        assert max(engine.stats()["batch_sizes"]) == 2


@needs_vnni
def test_a_lora_changes_an_int8_convolution_for_its_own_request_only(folder, last_is_fastest, tmp_path, monkeypatch):
    monkeypatch.setattr("impasto.models.transforms.convolutions._MIN_CHANNELS", 8)
    pipe, path = own_pipeline(folder("sd")), "down_blocks.0.resnets.0.conv1"
    weight, generator = pipe.unet.get_submodule(path).weight, torch.Generator().manual_seed(0)
    down, up = (torch.randn(shape, generator=generator) for shape in ((2, *weight.shape[1:]), (len(weight), 2, 1, 1)))
    lora = tmp_path / "lora.safetensors"
    safetensors.torch.save_file({f"unet.{path}.lora_A.weight": down, f"unet.{path}.lora_B.weight": up}, lora)
    pipe.load_lora_weights(lora)
    with load(folder("sd"), int8_convolutions="denoiser") as engine:
        assert engine._model.pipeline.unet.get_submodule(path).quantizes_input
        plain, expected = made(engine, "sd"), stock(pipe, 1, **tiny.CALLS["sd"])
        assert psnr(made(engine, "sd", lora_path=lora), expected) > psnr(plain, expected) + 10
        assert same(made(engine, "sd"), plain)


@needs_vnni
def test_a_shape_that_is_timed_as_slower_does_not_change_which_convolutions_are_quantized(last_is_fastest, monkeypatch):
    def with_one_slower(label, *args, **kwargs):
        result = measure(label, *args, **kwargs)
        if not labels:
            result.seconds["int8"] = 1.05 * result.seconds["stock"]
        labels.append(label)
        return result

    measure, labels = autotune.autotune, []
    monkeypatch.setattr(autotune, "autotune", with_one_slower)
    monkeypatch.setattr("impasto.models.transforms.convolutions._MIN_CHANNELS", 8)
    with load(ROOT / "benchmarks/scenes-flux", int8_convolutions="vae") as engine:
        assert len(labels) > 1
        assert [entry["chosen"] for entry in choices(engine, "convolution")] == ["int8"] * len(labels)
        layers = convolutions_for(engine._model.options, engine._model.pipeline.vae, "VAE").values()
        assert {layer.quantizes_input for layer in layers} == {True}


def test_int8_convolutions_that_cannot_apply_are_refused_or_reported(monkeypatch):
    with pytest.raises(RequestError, match="int8_convolutions: the transformer has no convolutions"):
        load("demo", int8_convolutions="all")
    with pytest.raises(RequestError, match="int8_convolutions: would choose for each rank apart"):
        load("demo", int8_convolutions="vae", enable_cfg_parallel=True)
    assume_gain(monkeypatch, 1)
    with pytest.warns(ImpastoWarning, match="the convolutions of the vae are no faster"):
        engine = load("demo", int8_convolutions="vae")
    with engine, load("demo") as exact:
        assert same(arrays(engine.generate(**QUICK)), arrays(exact.generate(**QUICK)))


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::impasto.ImpastoWarning")
@pytest.mark.parametrize(("gain", "kernel"), [(2, INT_MM), (0.5, FUSED)])
def test_the_speed_mode_chooses_a_cuda_kernel_for_int8_layers(gain, kernel, wide_flux, cuda, monkeypatch):
    assume_gain(monkeypatch, gain)
    options = dict(device="cuda", dit_precision="fp32", quantization="int8-matmul", performance_mode="speed")
    warmup = dict(diffusers_kwargs=tiny.CALLS["flux"])
    with (
        torch.compiler.set_stance("force_eager"),
        Engine.from_pretrained(wide_flux, **options, warmup_request=warmup) as engine,
    ):
        assert mlp_kernels(engine).matmul == kernel
        assert all(entry["failed"] == {} for entry in choices(engine, "int8 layer"))
        assert psnr(made(engine, "flux"), stock(own_pipeline(wide_flux), 1, **tiny.CALLS["flux"])) > 40
