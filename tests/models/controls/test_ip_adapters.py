"""`ip_adapter_path`, against stock diffusers and its own loader."""

import functools
import json
import shutil

import pytest
import torch
import transformers as T
from diffusers.callbacks import IPAdapterScaleCutoffCallback
from diffusers.models.attention_processor import SD3IPAdapterJointAttnProcessor2_0
from diffusers.models.embeddings import IPAdapterTimeImageProjection
from PIL import Image
from safetensors.torch import load_file, save_file

from impasto import Engine, RequestError

import tiny
from helpers import arrays, close, psnr, same, stock, stock_pipeline, together
from loading import load, own_pipeline
from tiny.controls import EDGES, controlnet, load_ip_adapter, save_controlnet, save_ip_adapter
from tiny.text import VISION

CFG = dict(negative_prompt="", true_cfg_scale=2.0)


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    """Return a function that gives the file of a tiny IP-Adapter."""
    return functools.cache(lambda family, *how: save_ip_adapter(family, tmp_path_factory.mktemp(family), *how))


def ours(engine, family, **request):
    return arrays(engine.generate(seed=1, **tiny.CALLS[family] | request))


def theirs(pipe, family, scale, **call):
    pipe.set_ip_adapter_scale(scale)
    return stock(pipe, 1, **tiny.CALLS[family] | call)


@pytest.mark.parametrize(("family", "more"), [("sd", {}), ("sdxl", {}), ("flux", CFG)])
def test_each_request_has_its_own_scale(folder, adapter, family, more):
    pipe = load_ip_adapter(own_pipeline(folder(family)), adapter(family))
    expected = [theirs(pipe, family, scale, ip_adapter_image=EDGES, **more) for scale in (0.4, 1.0)]
    expected.append(stock(stock_pipeline(folder(family)), 1, **tiny.CALLS[family], **more))
    assert not close(expected[0], expected[1])
    requests = [dict(ip_adapter_image_path=EDGES, ip_adapter_scale=0.4), dict(ip_adapter_image_path=EDGES), {}]
    with load(folder(family), ip_adapter_path=adapter(family)) as engine:
        for request, alone in zip(requests, expected, strict=True):
            assert same(ours(engine, family, **request, **more), alone)
        assert same(ours(engine, family, diffusers_kwargs=dict(ip_adapter_image=EDGES), **more), expected[1])
        jobs = together(engine, [tiny.CALLS[family] | each | more | dict(seed=1) for each in requests * 2])
        assert all(close(arrays(job.result()), alone) for job, alone in zip(jobs, expected * 2, strict=True))
        assert engine.stats()["batch_sizes"][2] > 0


def test_a_scale_for_each_block(cli, folder, adapter, tmp_path):
    style = {"up": {"block_0": [0.0, 1.0]}, "mid": 0.3}
    pipe = load_ip_adapter(own_pipeline(folder("sd")), adapter("sd"), adapter("sd"))
    images = [EDGES, tiny.GRADIENT]
    with load(folder("sd"), ip_adapter_path=[adapter("sd")] * 2) as engine:
        for given, each in (([style, 0.5], [style, 0.5]), (style, [style, style]), (json.dumps(style), [style, style])):
            made = ours(engine, "sd", ip_adapter_image_path=images, ip_adapter_scale=given)
            assert same(made, theirs(pipe, "sd", each, ip_adapter_image=images))
        assert not same(made, ours(engine, "sd", ip_adapter_image_path=images))
        for wrong, message in [
            ({"up": {"block_7": 1}}, "up.block_7"),
            ({"up": {"block_0": [1] * 9}}, "Expected"),
            ({"side": 1}, "side"),
            ({"mid": float("nan")}, "finite"),
        ]:
            with pytest.raises(RequestError, match=f"ip_adapter_scale.*{message}"):
                ours(engine, "sd", ip_adapter_image_path=images, ip_adapter_scale=wrong)
    with load(folder("flux"), ip_adapter_path=adapter("flux")) as engine, pytest.raises(RequestError, match="a UNet"):
        ours(engine, "flux", ip_adapter_image_path=EDGES, ip_adapter_scale=style)

    EDGES.save(tmp_path / "style.png")
    flags = ["--prompt", "a fox", "--num-inference-steps", 2, "--ip-adapter-path", adapter("sd")]
    flags += ["--ip-adapter-image-path", "style.png", "--ip-adapter-scale", json.dumps(style)]
    assert cli("generate", folder("sd"), *flags, "--output-file-path", "a.png").status == 0
    assert cli("generate", "--config", "a.png", "--output-file-path", "b.png").status == 0
    assert Image.open("a.png").tobytes() == Image.open("b.png").tobytes()


def test_a_callback_changes_the_scale_of_its_own_run(folder, adapter):
    pipe = load_ip_adapter(own_pipeline(folder("sd")), adapter("sd"))
    cut = dict(callback_on_step_end=IPAdapterScaleCutoffCallback(cutoff_step_ratio=None, cutoff_step_index=0))
    with load(folder("sd"), ip_adapter_path=adapter("sd")) as engine:
        request = tiny.CALLS["sd"] | dict(seed=1, ip_adapter_image_path=EDGES)
        first, second = together(engine, [request | dict(diffusers_kwargs=cut), request])
        assert close(arrays(first.result()), theirs(pipe, "sd", 1.0, ip_adapter_image=EDGES, **cut))
        assert close(arrays(second.result()), theirs(pipe, "sd", 1.0, ip_adapter_image=EDGES))


def test_an_image_given_when_loading_is_a_default(folder, adapter):
    pipe = load_ip_adapter(own_pipeline(folder("sd")), adapter("sd"))
    with load(folder("sd"), ip_adapter_path=adapter("sd"), diffusers_kwargs=dict(ip_adapter_image=EDGES)) as engine:
        assert same(ours(engine, "sd", ip_adapter_scale=0.5), theirs(pipe, "sd", 0.5, ip_adapter_image=EDGES))
        both = [[EDGES, tiny.GRADIENT]]
        assert same(ours(engine, "sd", ip_adapter_image_path=both), theirs(pipe, "sd", 1, ip_adapter_image=both))


def test_several_with_a_controlnet(folder, adapter, tmp_path):
    files, images = [adapter("sd"), adapter("sd", 2, "other.bin")], [EDGES, tiny.GRADIENT]
    pipeline = tiny.controls.PIPELINES["sd"][0].from_pretrained(folder("sd"), controlnet=controlnet("sd"))
    expected = theirs(load_ip_adapter(pipeline, *files), "sd", [0.3, 0.8], ip_adapter_image=images, image=EDGES)
    options = dict(ip_adapter_path=[files[0], files[1].parent], controlnet_path=save_controlnet("sd", tmp_path))
    with load(folder("sd"), **options) as engine:
        request = dict(ip_adapter_image_path=images, control_image_path=EDGES)
        assert same(ours(engine, "sd", **request, ip_adapter_scale=[0.3, 0.8]), expected)
        for changes, message in [
            (dict(ip_adapter_image_path=EDGES), "ip_adapter_image_path: has 1 images, and ip_adapter_path has 2"),
            (dict(ip_adapter_scale=[1, 1, 1]), "ip_adapter_scale: has 3 values for 2 IP-Adapters"),
            (dict(ip_adapter_image_path=None, ip_adapter_scale=1), "ip_adapter_scale: has no effect without an image"),
        ]:
            with pytest.raises(RequestError, match=message):
                ours(engine, "sd", **request | changes)


def test_the_encoder_that_fits_is_found_in_a_repository_like_h94s(folder, adapter, tmp_path):
    shutil.copytree(adapter("sd").parent, tmp_path / "models")
    wider = T.CLIPVisionModelWithProjection(T.CLIPVisionConfig(projection_dim=40, **VISION))
    wider.save_pretrained(tmp_path / "sdxl_models/image_encoder")
    file = shutil.copy(adapter("sdxl"), tmp_path / "sdxl_models/vit-h.safetensors")
    with load(folder("sdxl"), ip_adapter_path=file) as engine:
        pipe = load_ip_adapter(own_pipeline(folder("sdxl")), adapter("sdxl"))
        assert same(ours(engine, "sdxl", ip_adapter_image_path=EDGES), theirs(pipe, "sdxl", 1, ip_adapter_image=EDGES))
    with pytest.raises(RequestError, match=r"has models/ip-adapter.safetensors, sdxl_models/vit-h.safetensors; give"):
        load(folder("sdxl"), ip_adapter_path=tmp_path)
    with pytest.raises(RequestError, match=r"ip_adapter_image_encoder_path: .* projection_dim of 24, not 40"):
        load(folder("sdxl"), ip_adapter_path=file, ip_adapter_image_encoder_path=tmp_path / "sdxl_models/image_encoder")
    shutil.move(tmp_path / "sdxl_models/image_encoder", tmp_path / "wider")
    shutil.move(tmp_path / "models/image_encoder", tmp_path / "sdxl_models")
    shutil.move(tmp_path / "wider", tmp_path / "models/image_encoder")
    load(folder("sd"), ip_adapter_path=tmp_path / "models").close()  # as its ViT-G adapter for SD is
    shutil.rmtree(tmp_path / "sdxl_models/image_encoder")
    with pytest.raises(RequestError, match="ip_adapter_image_encoder_path: is needed"):
        load(folder("sdxl"), ip_adapter_path=file)


def test_sd3_with_a_siglip_encoder(folder, tmp_path):
    """SD3's processors need the norms of SD 3.5, and its loader fixes the projection's depth and head width."""
    pipe = own_pipeline(folder("sd3"))
    pipe.transformer = type(pipe.transformer).from_config(pipe.transformer.config, qk_norm="rms_norm")
    pipe.save_pretrained(tmp_path / "model")
    encoder = T.SiglipVisionModel(T.SiglipVisionConfig(**VISION))
    encoder.save_pretrained(tmp_path / "siglip")
    T.SiglipImageProcessor(size=dict(height=16, width=16)).save_pretrained(tmp_path / "siglip")
    projection = IPAdapterTimeImageProjection(16, 32, 64, heads=1, num_queries=2, timestep_in_dim=8)
    layers = torch.nn.ModuleList(SD3IPAdapterJointAttnProcessor2_0(32, 32, 16, 64) for _ in range(tiny.DEPTH))
    torch.save(dict(image_proj=projection.state_dict(), ip_adapter=layers.state_dict()), tmp_path / "ip-adapter.bin")

    plain = stock(pipe, 1, **tiny.CALLS["sd3"])
    pipe.register_modules(
        image_encoder=encoder, feature_extractor=T.SiglipImageProcessor(size=dict(height=16, width=16))
    )
    pipe.load_ip_adapter(str(tmp_path), weight_name="ip-adapter.bin")
    options = dict(ip_adapter_path=tmp_path / "ip-adapter.bin", ip_adapter_image_encoder_path=tmp_path / "siglip")
    with load(tmp_path / "model", **options) as engine:
        made = ours(engine, "sd3", ip_adapter_image_path=EDGES, ip_adapter_scale=0.6)
        assert same(made, theirs(pipe, "sd3", 0.6, ip_adapter_image=EDGES))
        assert same(ours(engine, "sd3"), plain)
        assert not same(made, plain)


def test_files_that_do_not_fit_are_refused_before_weights_load(folder, adapter, no_weights, tmp_path):
    shutil.copytree(adapter("sd").parent, tmp_path, dirs_exist_ok=True)
    save_file(load_file(adapter("sd")) | {"ip_adapter.99.to_k_ip.weight": torch.ones(4)}, tmp_path / "more.safetensors")
    save_file({"weight": torch.ones(1)}, tmp_path / "other.safetensors")
    for family, file, message in [
        ("sd", adapter("sdxl"), "does not fit"),
        ("flux", adapter("sd"), "does not fit"),
        ("sd", adapter("flux"), "does not fit"),
        ("sd", tmp_path / "more.safetensors", "values, and this model takes"),
        ("sd", tmp_path / "other.safetensors", "is no IP-Adapter"),
        ("qwenimage", adapter("sd"), "cannot load one into QwenImagePipeline"),
    ]:
        with pytest.raises(RequestError, match=f"ip_adapter_path: .*{message}"):
            load(folder(family), ip_adapter_path=file)


def test_an_image_with_no_adapter_is_refused(engine):
    with pytest.raises(RequestError, match="ip_adapter_image_path: needs an IP-Adapter"):
        ours(engine("sd"), "sd", ip_adapter_image_path=EDGES)


@pytest.mark.parametrize("quantization", ["int8", "fp8"])
def test_on_a_quantized_denoiser(folder, adapter, quantization):
    with load(folder("flux"), quantization=quantization) as engine:
        plain = ours(engine, "flux")
    with load(folder("flux"), quantization=quantization, ip_adapter_path=adapter("flux")) as engine:
        assert same(ours(engine, "flux"), plain)
        assert not close(ours(engine, "flux", ip_adapter_image_path=EDGES), plain)


@pytest.mark.gpu
def test_with_offload(device, folder, adapter):
    options = dict(device=device, dit_precision="fp32", dit_layerwise_offload=True, image_encoder_cpu_offload=True)
    with Engine.from_pretrained(folder("flux"), ip_adapter_path=adapter("flux"), **options) as engine:
        made = ours(engine, "flux", ip_adapter_image_path=EDGES, ip_adapter_scale=0.5)
    pipe = load_ip_adapter(own_pipeline(folder("flux")), adapter("flux"))
    assert psnr(made[0], theirs(pipe, "flux", 0.5, ip_adapter_image=EDGES)[0]) > 40
