"""The engine on a GPU, against stock diffusers on the same GPU."""

import base64
import io

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode

from impasto import Engine
from impasto.models.checkpoint import VAE_NAMES
from impasto.models.devices import DTYPES
from impasto.models.formats.quantized import Quantized, set_quantized

import original_names
import tiny
from batch_times import assume_large_batches_pay
from helpers import PROMPT, QUICK, STANDARD_CALL, arrays, on_device, psnr, same, stock, together
from loading import load, made, own_pipeline, write_lora
from weight_files import write_quantized

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::impasto.ImpastoWarning")]

CACHE = dict(residual_diff_threshold=0.25, max_warmup_steps=2, enable_taylorseer=True)


@pytest.fixture(scope="module")
def demo(device):
    with Engine.from_pretrained("demo", device=device) as engine:
        yield engine


@pytest.fixture
def largest_batches(monkeypatch):
    assume_large_batches_pay(monkeypatch)


def worst_psnr(ours, theirs):
    """Return the PSNR of the worst track."""
    pairs = zip(ours, theirs, strict=True)
    return float(np.min([psnr(a, b, 255 if b.dtype == np.uint8 else np.abs(b).max()) for a, b in pairs]))


def stock_like(engine, path):
    """Load a stock pipeline on the engine's device, in the engine's precisions."""
    model = engine._model
    dtype = {"default": DTYPES[model.precision]} | dict.fromkeys(VAE_NAMES, DTYPES[model.vae_precision])
    pipe = diffusers.DiffusionPipeline.from_pretrained(path, dtype=dtype).to(model.device)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def test_a_server_generates_sleeps_and_wakes(device, demo, tmp_path):
    from serving import Server  # here, so that the other tests need none of its packages

    def generate(**more):
        reply = server.http.post("/v1/images/generations", json=QUICK | {"response_format": "b64_json"} | more)
        assert reply.status_code == 200, reply.text
        return Image.open(io.BytesIO(base64.b64decode(reply.json()["data"][0]["b64_json"])))

    with Server(tmp_path, "demo", device=device) as server:
        for more in ({}, {"generator_device": device}, {"num_inference_steps": 16, "speedup": 2}):
            assert psnr(generate(**more), demo.generate(**QUICK | more).images[0]) > 50
        before = generate()
        for route, status in (("/sleep", "asleep"), ("/wake_up", "ok")):
            assert server.http.post(route).status_code == 200
            assert server.health() == status
        assert psnr(generate(), before) > 50


def test_the_demo_and_its_timings(demo, folder):
    result = demo.generate(prompt=PROMPT, seed=1)
    expected = stock(stock_like(demo, folder("demo")), 1, prompt=PROMPT, **STANDARD_CALL)
    assert worst_psnr(arrays(result), expected) > 50
    assert 0 < result.metrics["stages"]["denoise"] <= result.metrics["total_duration_ms"]
    assert demo.stats()["memory"]["peak_allocated_mb"] >= demo.stats()["memory"]["allocated_mb"] > 1


@pytest.mark.parametrize("precision", ["fp32", None])
@pytest.mark.parametrize("family", tiny.CALLS)
def test_every_family(family, precision, device, folder):
    with Engine.from_pretrained(folder(family), device=device, dit_precision=precision) as engine:
        call = on_device(tiny.CALLS[family], device)
        expected = stock(stock_like(engine, folder(family)), 1, **call)
        assert worst_psnr(arrays(engine.generate(seed=1, diffusers_kwargs=call)), expected) > 50


@pytest.mark.parametrize("family", tiny.MODULAR_CALLS)
def test_a_modular_pipeline_agrees_with_the_cpu(family, device, folder, engine):
    request = dict(seed=1, diffusers_kwargs=tiny.MODULAR_CALLS[family])
    with Engine.from_pretrained(folder(family), device=device, dit_precision="fp32") as ours:
        assert worst_psnr(arrays(ours.generate(**request)), arrays(engine(family).generate(**request))) > 35


def test_a_generator_on_the_device(device, demo, folder):
    call = STANDARD_CALL | dict(prompt=PROMPT, num_inference_steps=3)
    expected = stock_like(demo, folder("demo"))(generator=torch.Generator(device).manual_seed(5), **call).images[0]
    assert psnr(demo.generate(seed=5, generator_device=device, **call).images[0], expected) > 50
    assert psnr(demo.generate(generator=torch.Generator(device).manual_seed(5), **call).images[0], expected) > 50


def test_noise_from_the_global_generator_is_each_runs_own(device, folder):
    path = folder("flux", "FlowMatchEulerDiscreteScheduler", stochastic_sampling=True)
    requests = [dict(seed=seed, diffusers_kwargs=tiny.CALLS["flux"]) for seed in (1, 2)]
    with Engine.from_pretrained(path, device=device, batching_max_size=1) as engine:
        results = [job.result() for job in together(engine, requests)]
        for request, result in zip(requests, results, strict=True):
            assert same(arrays(result), arrays(engine.generate(**request)))


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize(("precision", "floor"), [("fp32", 45), ("bf16", 25)])
def test_a_batch_gives_each_its_own_image(precision, floor, cached, device, largest_batches):
    cache = dict(cache_config=CACHE) if cached else {}
    requests = [QUICK | cache | dict(seed=i, num_inference_steps=8 + i) for i in range(5)]
    with Engine.from_pretrained("demo", device=device, dit_precision=precision) as engine:
        results = [job.result() for job in together(engine, requests)]
        assert max(engine.stats()["batch_sizes"]) > 2, engine.stats()["batch_obstacles"]
        for request, result in zip(requests, results, strict=True):
            assert psnr(result.images[0], engine.generate(**request).images[0]) > floor


@pytest.mark.parametrize("family", ["flux", "wan22", "ltx2", "qwenimage", "sd3", "sd"])
def test_a_family_batches_and_skips_steps_in_the_default_precision(family, device, folder, largest_batches):
    call = tiny.CALLS[family] | dict(num_inference_steps=16)
    requests = [dict(seed=seed, speedup=2, diffusers_kwargs=call) for seed in range(3)]
    with Engine.from_pretrained(folder(family), device=device) as engine:
        result, *_ = [job.result() for job in together(engine, requests)]
        assert max(engine.stats()["batch_sizes"]) > 1, engine.stats()["batch_obstacles"]
        assert result.metrics["denoiser_calls_computed"] * 2 == result.metrics["denoiser_calls_total"]
        assert worst_psnr(arrays(result), arrays(engine.generate(**requests[0]))) > 25


@pytest.mark.parametrize("options", [dict(speedup=3), dict(cache_config=CACHE)])
def test_skipping_work_keeps_the_image(options, demo):
    request = QUICK | dict(num_inference_steps=24)
    fast = demo.generate(**request, **options)
    assert fast.metrics["blocks_computed"] < 0.8 * fast.metrics["blocks_total"]
    assert psnr(fast.images[0], demo.generate(**request).images[0]) > 25


def test_a_plan_is_tuned_and_used(demo):
    prompts = [PROMPT, "a small blue square on grass", "a large green ring on snow"]
    plan = demo.tune(prompts, num_inference_steps=10, speedup=2, num_outputs_per_prompt=1)
    request = QUICK | dict(num_inference_steps=10, seed=99)
    fast = demo.generate(**request, cache_plan=plan)
    assert fast.metrics["blocks_computed"] < 0.7 * fast.metrics["blocks_total"]
    assert psnr(fast.images[0], demo.generate(**request).images[0]) > 22


def test_previews_leave_the_output_alone(demo):
    events, request = [], QUICK | dict(num_inference_steps=8)
    result = demo.submit(**request, previews=2, listener=events.append).result()
    assert sum(hasattr(event, "image") for event in events) == 2
    assert same(arrays(result), arrays(demo.generate(**request)))


@pytest.mark.parametrize("options", [{}, dict(dit_layerwise_offload=True), dict(dit_cpu_offload=True)])
def test_a_lora_applies_to_one_request_only(options, device, folder, tmp_path):
    file = write_lora(tmp_path / "x.safetensors", own_pipeline(folder("flux")), 1)
    with Engine.from_pretrained(folder("flux"), device=device, **options) as engine:
        pipe, base = stock_like(engine, folder("flux")), made(engine, "flux")
        pipe.load_lora_weights(file)
        expected = stock(pipe, 1, **tiny.CALLS["flux"])
        assert worst_psnr(made(engine, "flux", lora_path=file), expected) > max(50, worst_psnr(base, expected))
        assert same(made(engine, "flux"), base)


@pytest.mark.parametrize("method", ["int8", "fp8", "int8-matmul"])
def test_quantized_weights_are_offloaded_and_sleep(method, device, demo):
    pytest.importorskip("torchao")
    outputs = []
    for options in ({}, dict(dit_layerwise_offload=True), dict(dit_cpu_offload=True)):
        with Engine.from_pretrained("demo", device=device, quantization=method, **options) as engine:
            outputs.append(arrays(engine.generate(**QUICK)))
            engine.sleep()
            engine.wake_up()
            outputs.append(arrays(engine.generate(**QUICK)))
    assert all(same(output, outputs[0]) for output in outputs)
    assert 22 < worst_psnr(outputs[0], arrays(demo.generate(**QUICK))) < 100


@pytest.mark.parametrize("layout", ["rotated-int8", "fp8", "nvfp4"])
def test_quantized_files_agree_with_the_cpu_in_batches_with_a_lora_and_offloaded(
    layout, device, folder, tmp_path, largest_batches
):
    pipe = own_pipeline(folder("demo"))
    encoder = {key: value for key, value in pipe.text_encoder_2.state_dict().items() if "embed_tokens" not in key}
    states = dict(
        transformer_weights_path=original_names.FLUX(pipe.transformer.state_dict()), text_encoder_path=encoder
    )
    files = {key: write_quantized(tmp_path / f"{key}.sft", s, layout, input_scale=False) for key, s in states.items()}
    lora = write_lora(tmp_path / "lora.safetensors", pipe, 1)
    # The noise is given, as in torch 2.11 a seed gives other noise in 16 bits than in 32.
    noises = torch.randn(2, 1, (32 // pipe.vae_scale_factor) ** 2, pipe.transformer.config.in_channels)
    requests = [QUICK | dict(lora_path=lora, lora_scale=0.1, diffusers_kwargs=dict(latents=each)) for each in noises]
    with load("demo", **files) as engine:
        expected = [arrays(engine.generate(**request)) for request in requests]
    for options in ({}, dict(dit_layerwise_offload=True, text_encoder_layerwise_offload=True)):
        with Engine.from_pretrained("demo", device=device, dit_precision="bf16", **files, **options) as engine:
            for job, image in zip(together(engine, requests), expected, strict=True):
                assert worst_psnr(arrays(job.result()), image) > 30
            assert max(engine.stats()["batch_sizes"]) > 1, engine.stats()["batch_obstacles"]


@pytest.mark.parametrize("has_input_scale", [True, False])
def test_an_fp8_layer_rounds_its_input_only_at_the_files_scale(has_input_scale, cuda):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a GPU that multiplies in fp8")
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(256, 128, bias=False), torch.randn(2, 24, 256).bfloat16()
    codes = (100 * torch.randn(128, 256)).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = dict(scale=torch.tensor(0.003)) | (dict(input_scale=torch.tensor(2.0**-6)) if has_input_scale else {})
    set_quantized([layer], Quantized("float8_e4m3fn", (128, 256), codes, scales), torch.bfloat16)
    rounded = (inputs * 2**6).to(torch.float8_e4m3fn).float() / 2**6 if has_input_scale else inputs.float()
    expected = rounded @ (codes.float() * 0.003).T
    error = layer.cuda()(inputs.cuda()).float().cpu() - expected
    assert error.norm() < 0.01 * expected.norm()  # rounding the input makes a difference of 0.026


@pytest.mark.parametrize("method", ["bnb-8bit", "bnb-4bit"])
@pytest.mark.real_gpu("bitsandbytes calls its CUDA kernels")
def test_bitsandbytes(method, cuda, demo):
    pytest.importorskip("bitsandbytes")
    with Engine.from_pretrained("demo", device="cuda", quantization=method) as engine:
        assert engine._model.denoisers[0].is_quantized
        assert worst_psnr(arrays(engine.generate(**QUICK)), arrays(demo.generate(**QUICK))) > 18


@pytest.mark.parametrize(
    ("backend", "operator"),
    [("_native_cudnn", "cudnn"), ("_native_flash", "flash"), ("_native_efficient", "efficient")],
)
@pytest.mark.real_gpu("these are CUDA kernels")
def test_an_attention_backend_of_torch(backend, operator, cuda, demo):
    with Engine.from_pretrained("demo", device="cuda", dit_precision="bf16", attention_backend=backend) as engine:
        assert worst_psnr(arrays(engine.generate(**QUICK)), arrays(demo.generate(**QUICK))) > 25
        attention, seen = engine._model.denoisers[0].transformer_blocks[0].attn, set()
        tokens = torch.zeros(1, 64, attention.to_q.in_features, device="cuda", dtype=torch.bfloat16)
        with torch.no_grad(), Operators(seen):
            attention(tokens, tokens)
    assert f"_scaled_dot_product_{operator}_attention" in seen


class Operators(TorchDispatchMode):
    def __init__(self, seen):
        super().__init__()
        self.seen = seen

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.add(operator.overloadpacket.__name__)
        return operator(*args, **kwargs or {})
