"""Tests of `enable_torch_compile`. Only the slow one builds kernels; the others run the traced graphs as they are."""

import diffusers
import pytest
import torch

from impasto import RequestError
from impasto.models.transforms.compile import compiles_whole

import tiny
from helpers import arrays, close, psnr, same, stock_pipeline
from loading import counting_build, load, made, write_lora
from tiny import controls

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore::impasto.ImpastoWarning")]

OFFLOAD = dict(dit_cpu_offload=True, dit_layerwise_offload=True)
CACHE = dict(residual_diff_threshold=1, max_warmup_steps=1, Bn_compute_blocks=1)


@pytest.fixture
def graphs(monkeypatch):
    """Counts the graphs that are built, and their runs."""
    counts = {"built": 0, "run": 0}
    torch.compiler.reset()
    monkeypatch.setattr("impasto.compilation.compiler.build", counting_build(counts))
    return counts


@pytest.mark.slow
def test_real_kernels_are_ready_after_loading(folder, engine):
    from torch._dynamo.utils import counters

    torch.compiler.reset()
    before = counters["stats"]["unique_graphs"]
    with load(folder("ernie"), enable_torch_compile=True, warmup_request=dict(height=64, width=64)) as ours:
        ready = counters["stats"]["unique_graphs"]
        assert psnr(made(ours, "ernie"), made(engine("ernie"), "ernie")) > 50  # with a prompt of another length
    assert before < ready == counters["stats"]["unique_graphs"]


@pytest.mark.parametrize("mode", [dict(enable_torch_compile=True), dict(performance_mode="speed")], ids=["on", "speed"])
def test_with_a_controlnet_and_each_requests_own_ip_adapter_scale(graphs, folder, tmp_path, mode):
    options = dict(controlnet_path=controls.save_controlnet("flux", tmp_path / "net"))
    options |= dict(ip_adapter_path=controls.save_ip_adapter("flux", tmp_path))
    request = tiny.SHORT | dict(seed=1, control_image_path=controls.EDGES, ip_adapter_image_path=tiny.GRADIENT)
    with load(folder("flux"), **options) as eager:
        expected = {scale: arrays(eager.generate(**request, ip_adapter_scale=scale)) for scale in (0.5, 0.9)}
    assert not close(*expected.values())
    with load(folder("flux"), **options, **mode, warmup_request=request | dict(ip_adapter_scale=0.5)) as ours:
        for scale in (0.5, 0.9, 0.5):
            assert close(arrays(ours.generate(**request, ip_adapter_scale=scale)), expected[scale])
    assert graphs["run"]


def test_with_offload_loras_and_caches(graphs, folder, tmp_path):
    path, sizes = folder("wan22"), {key: tiny.WAN[key] for key in ("height", "width", "num_frames")}
    x, y, z = (write_lora(tmp_path / f"{seed}.safetensors", stock_pipeline(path), seed) for seed in range(3))
    requests = [
        tiny.WAN | dict(seed=1) | more
        for more in (
            {},
            dict(lora_path=[]),
            dict(lora_path=y, lora_scale=0.3),
            dict(num_inference_steps=16, speedup=2),
            dict(num_inference_steps=12, lora_path=y, cache_config=CACHE),
            dict(num_inference_steps=12, cache_config=CACHE | dict(cache_type="DBPrune")),
        )
    ]
    with load(path, lora_path=[x, y]) as plain:
        expected = [arrays(plain.generate(**request)) for request in requests]
    with load(path, lora_path=[x, y], enable_torch_compile=True, warmup_request=sizes, **OFFLOAD) as engine:
        built = graphs["built"]
        results = [job.result() for job in [engine.submit(**request) for request in requests]]
        batches = engine.stats()["batch_sizes"]
        graphs["run"] = 0
        assert engine.generate(**requests[0]).metrics["blocks_computed"] == graphs["run"]  # of both transformers
        assert not any(map(compiles_whole, engine._model.denoisers))
        with pytest.raises(RequestError, match=r"lora_path: .* compiled in"):
            engine.submit(**tiny.WAN, lora_path=z)
    assert all(map(close, map(arrays, results), expected))
    assert graphs["built"] == built
    assert batches.keys() - {1}


def test_a_denoiser_that_declares_no_blocks_compiles_whole(graphs, folder, engine):
    with load(folder("sd3"), enable_torch_compile=True, dit_cpu_offload=True) as ours:
        built, graphs["run"] = graphs["built"], 0
        assert compiles_whole(ours._model.denoisers[0])
        assert same(made(ours, "sd3"), made(engine("sd3"), "sd3"))
        with pytest.raises(RequestError, match="cache_backend: this denoiser is compiled whole"):
            made(ours, "sd3", cache_backend="cache_dit")
    assert graphs == {"built": built, "run": 4}


def test_compiling_whole_with_layerwise_offload_is_refused(folder, no_weights):
    with pytest.raises(RequestError, match=r"enable_torch_compile: .*dit_layerwise_offload"):
        load(folder("sd3"), enable_torch_compile=True, dit_layerwise_offload=True)


def test_a_model_that_needs_an_image_warms_up_with_one(folder, monkeypatch):
    def encode(vae, video, **options):
        videos.append(video)
        return stock_encode(vae, video, **options)

    videos, stock_encode = [], diffusers.AutoencoderKLWan.encode
    monkeypatch.setattr(diffusers.AutoencoderKLWan, "encode", encode)
    load(folder("wan22-i2v"), warmup_request=dict(height=32, width=32, num_frames=5)).close()
    assert [video.shape for video in videos] == [(1, 3, 5, 32, 32)]
    assert videos[0][:, :, 0].any() and not videos[0][:, :, 1:].any()  # the image, padded with empty frames
