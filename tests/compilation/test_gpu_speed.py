"""GPU tests of the speed mode's kernels and CUDA graphs, and of FP8 matmuls."""

import diffusers
import pytest
import torch

from impasto import Engine
from impasto.compilation import autotune, compiler
from impasto.compilation.cuda_graph import CudaGraph

import tiny
from helpers import QUICK, arrays, psnr, same, together
from loading import made, own_pipeline, write_lora

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.usefixtures("cuda"),
    pytest.mark.filterwarnings("ignore::impasto.ImpastoWarning"),
]

GPU = dict(device="cuda", dit_precision="bf16")


@pytest.mark.parametrize(("heads", "width"), [(24, 128), (3, 32)])
@pytest.mark.real_gpu("it is a Triton kernel")
def test_the_rotary_kernel_agrees_with_diffusers(heads, width):
    from impasto.compilation.triton_kernels import norm_and_rotate

    pieces = [torch.randn(2, tokens, 3, heads, width, device="cuda")[:, :, 1] for tokens in (5, 0, 33)]
    weights, tables = torch.randn(3, width, device="cuda"), torch.randn(2, 38, width, device="cuda")
    normed = torch.cat([torch.rms_norm(x, (width,), w, 1e-2) for x, w in zip(pieces, weights, strict=True)], 1)
    expected = diffusers.models.embeddings.apply_rotary_emb(normed, tables, sequence_dim=1)
    found = norm_and_rotate(pieces, list(weights), [1e-2] * 3, *tables[:, None, :, None])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_a_start_with_another_warm_up_keeps_the_stored_attention_kernel(monkeypatch):
    timings = autotune.AutotuneResult("attention", {"torch's choice": 2, "efficient": 1})
    monkeypatch.setattr("impasto.compilation.denoiser.autotune_attention", lambda *_: timings)
    monkeypatch.setattr("impasto.compilation.denoiser._LONG_CALL", 0)  # so that no CUDA graph is tried
    found = []
    for prompt in ("a red ring", "a blue cross"):
        options = dict(performance_mode="speed", batching_max_size=1, warmup_request=dict(prompt=prompt))
        with torch.compiler.set_stance("force_eager"), Engine.from_pretrained("demo", **GPU, **options) as engine:
            found += [(e["chosen"], e["cached"]) for e in engine.stats()["speed"] if e["what"] == "attention"]
    assert found == [("efficient", False), ("efficient", True)]


@torch.no_grad()
@pytest.mark.real_gpu("it captures CUDA graphs")
def test_a_cuda_graph_replays_new_inputs_and_refuses_what_it_cannot_capture():
    layer, (first, second) = torch.nn.Linear(8, 8).cuda(), torch.randn(2, 4, 8, device="cuda")

    def capture(function):
        def call(args, kwargs):
            return function(*args)

        return CudaGraph(call, call, (first,), {}, None)

    graph = capture(layer)
    outputs = [graph((x,), {}) for x in (second, first)]
    torch.testing.assert_close(outputs, [layer(second), layer(first)])
    with pytest.raises(ValueError, match="reads a value back"):
        capture(lambda x: x * float(x.sum()))
    with pytest.raises(ValueError, match="between the host and the device"):
        capture(lambda x: x + torch.ones(8).cuda())
    with pytest.raises(ValueError, match="reads a value back"):
        capture(lambda x: x.index_put((x[:, 0] > 0,), x[0]))


@pytest.mark.real_gpu("it compiles CUDA kernels")
def test_the_demo_in_real_kernels_at_several_sizes_and_after_sleep():
    requests = [QUICK | dict(num_inference_steps=8, seed=n, height=h) for n, h in enumerate((64, 64, 64, 96))]
    with (
        Engine.from_pretrained("demo", device="cuda", performance_mode="speed") as fast,
        Engine.from_pretrained("demo", device="cuda") as plain,
    ):
        assert not any(entry["failed"] for entry in fast.stats()["speed"]), fast.stats()["speed"]
        ropes = [entry["ms"] for entry in fast.stats()["speed"] if "RoPE" in entry["what"]]
        assert {"Inductor", "comfy-kitchen", "Triton"} <= {name for timings in ropes for name in timings}
        results = [job.result() for job in together(fast, requests)]
        fast.sleep()
        fast.wake_up()
        for request, result in zip(requests, results, strict=True):
            expected = plain.generate(**request).images[0]
            assert min(psnr(found.images[0], expected) for found in (result, fast.generate(**request))) > 45


@pytest.mark.parametrize("family", ["wan21", "qwenimage", "sd3", "sd"])
@pytest.mark.real_gpu("it captures CUDA graphs")
def test_a_family_runs_in_cuda_graphs(family, folder, monkeypatch):
    monkeypatch.setattr(compiler, "build", lambda graph, inputs: graph)
    monkeypatch.setattr(autotune, "_MIN_SPEEDUP", 0)  # the last correct candidate is chosen
    options, warmup = dict(device="cuda", dit_precision="fp32"), dict(diffusers_kwargs=tiny.CALLS[family])
    with (
        Engine.from_pretrained(folder(family), performance_mode="speed", warmup_request=warmup, **options) as fast,
        Engine.from_pretrained(folder(family), **options) as plain,
    ):
        for _ in range(3):
            assert psnr(made(fast, family)[0], made(plain, family)[0]) > 45
        tuned = [entry for entry in fast.stats()["speed"] if "compiled blocks" in entry["ms"] | entry["failed"]]
        if family == "qwenimage":  # its batch of two prompts has a mask, for which diffusers uploads the text's length
            (masked,) = [entry for entry in tuned if entry["what"].startswith("transformer on 2 x")]
            assert masked["failed"] == {"CUDA graph": "the model copies between the host and the device"}
            tuned.remove(masked)
        assert {entry["chosen"] for entry in tuned} == {"CUDA graph"}, tuned


def test_fp8_matmuls_keep_the_image_offloaded_and_after_sleep():
    pytest.importorskip("torchao")
    images = []
    for options in ({}, dict(dit_layerwise_offload=True)):
        with Engine.from_pretrained("demo", quantization="fp8-matmul", **GPU, **options) as engine:
            images.append(arrays(engine.generate(**QUICK)))
            engine.sleep()
            engine.wake_up()
            images.append(arrays(engine.generate(**QUICK)))
    assert all(same(image, images[0]) for image in images)
    with Engine.from_pretrained("demo", **GPU) as exact:
        assert 22 < psnr(images[0][0], exact.generate(**QUICK).images[0]) < 70


def test_fp8_matmuls_take_a_lora(folder, tmp_path):
    pytest.importorskip("torchao")
    file = write_lora(tmp_path / "x.safetensors", own_pipeline(folder("demo")), 1)
    with (
        Engine.from_pretrained("demo", quantization="fp8-matmul", **GPU) as ours,
        Engine.from_pretrained("demo", **GPU) as exact,
    ):
        expected = exact.generate(**QUICK, lora_path=file).images[0]
        base, adapted = (ours.generate(**QUICK, **lora).images[0] for lora in ({}, dict(lora_path=file)))
        assert psnr(adapted, expected) > psnr(base, expected)
