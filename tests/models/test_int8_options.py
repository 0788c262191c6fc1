"""The transforms that choose int8 kernels, in a real engine."""

import diffusers
import pytest
import torch

from impasto.compilation import autotune
from impasto.compilation.int8 import native
from impasto.compilation.int8.linear import PACKED

import tiny
from helpers import psnr, stock
from loading import load, made, own_pipeline, write_lora

needs_vnni = pytest.mark.skipif(not torch.cpu._is_vnni_supported(), reason="oneDNN's int8 sums may saturate")


@pytest.fixture
def last_is_fastest(monkeypatch):
    """Replace the timings, so that each choice is the last candidate that passes its check."""

    def untimed(*args, **kwargs):
        result = measure(*args, **kwargs)
        result.seconds = {name: 1 / 2**place for place, name in enumerate(result.seconds)}
        return result

    measure = autotune.autotune
    monkeypatch.setattr(autotune, "time_call", lambda *_: 10)
    monkeypatch.setattr(autotune, "autotune", untimed)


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
