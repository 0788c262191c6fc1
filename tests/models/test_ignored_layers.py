"""`quantization_ignored_layers`, on each way in which layers are quantized."""

import diffusers
import pytest
import torch
from torchao.quantization import Int8WeightOnlyConfig, quantize_

from impasto import RequestError
from impasto.engine.open_model import open_model
from impasto.models.memory.footprint import Footprint
from impasto.models.transforms.quantization import method_for
from impasto.options import ModelOptions
from impasto.utils.module_paths import matches_any, patterns_for

import tiny
from helpers import same, stock
from kernel_times import assume_gain
from loading import load, made, own_pipeline
from weight_files import bytes_of, write

IGNORED = ["transformer_blocks.0", "to_k"]


def is_ignored(path):
    return path.startswith("transformer_blocks.0.") or path.endswith(".to_k")


def in_int8(module):
    return {path for path, layer in module.named_modules() if getattr(layer, "quantizes_input", False)}


def test_a_pattern_is_a_run_of_whole_names():
    paths = ["blocks.1.attn.q", "blocks.1.ff", "blocks.10.attn.q", "blocks.10.ff", "single_blocks.1.attn.q2"]
    assert [path for path in paths if matches_any(path, ["blocks.1"])] == paths[:2]
    assert [path for path in paths if matches_any(path, ["attn.q"])] == [paths[0], paths[2]]
    assert patterns_for(paths[:2], paths) == ["blocks.1"]
    assert patterns_for([paths[1], paths[3], paths[4]], paths) == ["ff", paths[4]]


@pytest.mark.parametrize("source", ["folder", "file"])
def test_int8_matmul_leaves_the_layers_out_and_the_planner_knows(source, folder, tmp_path):
    path, options = folder("flux"), dict(quantization="int8-matmul")
    original = own_pipeline(path).transformer
    if source == "file":
        options["transformer_weights_path"] = write(tmp_path / "flux.safetensors", original.state_dict())
    with load(path, **options) as every, load(path, **options, quantization_ignored_layers=IGNORED) as engine:
        whole, denoiser = every._model.pipeline.transformer, engine._model.pipeline.transformer
        left_out = set(filter(is_ignored, in_int8(whole)))
        assert in_int8(denoiser) == in_int8(whole) - left_out
        assert "single_transformer_blocks.0.attn.to_q" in in_int8(denoiser)
        assert all(torch.equal(denoiser.get_submodule(p).weight, original.get_submodule(p).weight) for p in left_out)
        result = engine.generate(seed=1, diffusers_kwargs=tiny.CALLS["flux"])
        assert result.model["quantization_ignored_layers"] == IGNORED
        added = sum(3 * original.get_submodule(path).weight.numel() for path in left_out)
        assert planned_bytes(engine) - planned_bytes(every) == added > 0
        assert bytes_of(denoiser) > bytes_of(whole)


def planned_bytes(engine):
    checkpoint = engine.processor.checkpoint
    return sum(each.size for each in Footprint(checkpoint, torch.device("cpu"), {}).weights(checkpoint.options))


@pytest.mark.parametrize("family", ["flux", "wan22"])
def test_torchao_leaves_the_layers_out_of_every_transformer(family, folder):
    pipe, ignored = own_pipeline(folder(family)), IGNORED if family == "flux" else ["to_k"]
    for denoiser in [pipe.transformer] if family == "flux" else [pipe.transformer, pipe.transformer_2]:
        quantize_(
            denoiser,
            Int8WeightOnlyConfig(set_inductor_config=False),
            lambda m, path: isinstance(m, torch.nn.Linear) and not is_ignored(path) and "time_embedder" not in path,
        )
    with load(folder(family), quantization="int8", quantization_ignored_layers=ignored) as engine:
        assert same(made(engine, family), stock(pipe, 1, **tiny.CALLS[family]))


@pytest.mark.parametrize("name", ["bnb-8bit", "bnb-4bit"])
def test_bitsandbytes_is_told_exactly_the_layers_to_leave_out(name, folder):
    denoiser = diffusers.FluxTransformer2DModel.from_pretrained(folder("flux") / "transformer")
    linear = [path for path, layer in denoiser.named_modules() if isinstance(layer, torch.nn.Linear)]
    options = ModelOptions.parse(dict(model_path="any", quantization=name, quantization_ignored_layers=IGNORED))
    method = method_for(options, "denoiser")
    config = method.config(torch.float32, method.ignored_paths(denoiser))
    diffusers.quantizers.bitsandbytes.replace_with_bnb_linear(denoiser, config.llm_int8_skip_modules, None, config)
    plain = [path for path in linear if type(denoiser.get_submodule(path)) is torch.nn.Linear]
    assert plain == list(filter(is_ignored, linear))


@pytest.mark.skipif(not torch.cpu._is_vnni_supported(), reason="oneDNN's int8 sums may saturate")
def test_convolutions_are_left_out_of_the_denoiser_only(folder, monkeypatch):
    assume_gain(monkeypatch, 2)
    monkeypatch.setattr("impasto.models.transforms.convolutions._MIN_CHANNELS", 8)
    with load(folder("sd"), int8_convolutions="all", quantization_ignored_layers="conv1") as engine:
        pipeline = engine._model.pipeline
        unet, vae = ({path.rpartition(".")[2] for path in in_int8(part)} for part in (pipeline.unet, pipeline.vae))
    assert "conv2" in unet
    assert "conv1" in vae - unet


@pytest.mark.parametrize(
    ("options", "ignored", "message"),
    [
        (dict(quantization="int8-matmul"), ["to_q", "to_"], "'to_' matches no module of the transformer"),
        (dict(quantization="int8-matmul"), ["transformer_blocks", "single_transformer_blocks"], "leaves no layer"),
        (dict(quantization="int8-matmul"), [""], ""),
        (dict(text_encoder_quantization="int8", int8_convolutions="vae"), ["to_q"], "no option quantizes the denoiser"),
    ],
)
def test_layers_that_cannot_be_left_out_are_refused_before_loading(options, ignored, message):
    with pytest.raises(RequestError, match=f"^quantization_ignored_layers.*{message}"):
        open_model(dict(model_path="demo", device="cpu", quantization_ignored_layers=ignored, **options))
