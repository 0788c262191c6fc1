"""Tests of automatic offload, with published models at their real size on the meta device."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch

from impasto import ModelError
from impasto.engine.open_model import open_model
from impasto.models import sources
from impasto.models.components import skeleton
from impasto.models.memory import activations
from impasto.models.memory.footprint import Footprint
from impasto.models.memory.planner import Machine, Planner
from impasto.utils import host_memory as host

import real_size
from helpers import QUICK, error_line, stock_pipeline
from loading import load

GB, GIB = 10**9, 2**30
HD = dict(height=704, width=1280, num_frames=121)


@pytest.fixture(scope="module")
def configs(tmp_path_factory):
    parent = tmp_path_factory.mktemp("configs")
    return {model: real_size.write_configs(model, parent) for model in real_size.MODELS}


def planner(path, device_gib, host_gib=128, request=None, part=None, tensor_ranks=1, **options):
    processor = open_model(dict(model_path=path, **options))
    machine = Machine.of(processor.checkpoint.options, device_gib, host_gib)
    loras = processor.loras.initial
    return Planner(Footprint(processor.checkpoint, machine.device, request or {}, part, tensor_ranks, loras), machine)


def meta(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


@pytest.mark.parametrize(
    ("model", "size", "gigabytes", "fits"),
    [
        ("FLUX.1-dev", {}, 33.7, "whole"),
        ("Qwen-Image", {}, 57.7, "whole"),
        ("Wan2.1-1.3B", {}, 14.7, "whole"),
        ("Wan2.2-5B", HD, 24.2, "tiled"),
        ("Wan2.2-A14B", {}, 69.0, "whole"),
        ("LTX-2", {}, 67.5, "whole"),
    ],
)
def test_a_published_model_gets_a_placement_on_12_gib(model, size, gigabytes, fits, configs):
    planning = planner(configs[model], 12, request=size)
    plan = planning.plan()
    assert sum(each.size for each in planning.footprint.weights(plan.options)) / GB == pytest.approx(
        gigabytes, rel=0.01
    )
    assert (plan.fits, plan.refusal, planning.footprint.unknown) == (fits, None, {})
    assert plan.chosen and all(field.endswith("_offload") for field in plan.chosen)
    assert plan.device_bytes < 11 * GIB and ("in tiles" in plan.summary) == (fits == "tiled")
    assert planning.footprint.size.frames > 1 or model in ("FLUX.1-dev", "Qwen-Image")


@pytest.mark.parametrize(
    ("gib", "chosen"),
    [
        (48, ()),
        (40, ("text_encoder_cpu_offload",)),  # at this size, the activations no longer fit beside it
        (32, ("text_encoder_layerwise_offload",)),
        (16, ("dit_layerwise_offload",)),
        (8, ("text_encoder_layerwise_offload", "dit_layerwise_offload")),
    ],
)
def test_a_smaller_gpu_gets_costlier_offload(gib, chosen, configs):
    size = dict(height=2048, width=2048) if gib == 40 else {}
    assert planner(configs["FLUX.1-dev"], gib, request=size).plan().chosen == chosen


def test_the_denoiser_is_offloaded_for_a_whole_decode_that_barely_fits(configs):
    planning = planner(configs["Wan2.1-1.3B"], 9, request=dict(num_frames=9))
    plan = planning.plan()
    assert plan.fits == "tiled" and planning.footprint.peak(plan.options, "whole") < planning.machine.free
    assert "dit_cpu_offload" in plan.chosen


def test_the_weights_on_the_device_are_those_of_stock_modules(folder):
    checkpoint = open_model(dict(model_path=folder("wan22"), dit_precision="fp32")).checkpoint
    footprint, pipe = Footprint(checkpoint, None, {}), stock_pipeline(folder("wan22"))
    modules = pipe.text_encoder, pipe.vae, pipe.transformer, pipe.transformer.blocks[0]
    encoder, vae, dit, block = (sum(weight.nbytes for weight in module.parameters()) for module in modules)

    def need(**changes):
        options = checkpoint.options.model_copy(update=changes)
        return footprint.peak(options, "weights"), footprint.host_bytes(options)

    assert need() == (encoder + vae + 2 * dit, 0)
    assert need(dit_cpu_offload=True) == (encoder + vae + dit, 2 * dit)
    assert need(dit_cpu_offload=True, text_encoder_cpu_offload=True, vae_cpu_offload=True)[0] == max(encoder, vae, dit)
    assert need(dit_layerwise_offload=True) == (encoder + vae + 2 * dit - 6 * block, 8 * block)


@pytest.mark.parametrize(
    ("model", "size", "arguments"),
    [
        (
            "FLUX.1-dev",
            {},
            dict(hidden_states=meta(1, 4096, 64), pooled_projections=meta(1, 768), timestep=meta(1), guidance=meta(1))
            | dict(img_ids=meta(4096, 3), txt_ids=meta(512, 3)),
        ),
        ("Wan2.2-A14B", {}, dict(hidden_states=meta(1, 16, 21, 60, 104), timestep=meta(1))),
        ("Wan2.2-5B", HD, dict(hidden_states=meta(1, 48, 31, 44, 80), timestep=meta(1, 31 * 22 * 40))),
    ],
)
def test_the_estimate_for_a_denoiser_covers_a_real_call(model, size, arguments, configs):
    checkpoint = open_model(dict(model_path=configs[model])).checkpoint
    footprint = Footprint(checkpoint, None, size)
    weights = next(each for each in footprint.weights(checkpoint.options) if each.name == "transformer")
    denoiser = torch.nn.Module.to(skeleton(checkpoint, "transformer"), torch.bfloat16)
    with torch.inference_mode(), activations.PeakMemory() as memory:
        denoiser(encoder_hidden_states=meta(1, 512, 4096), **arguments)
    assert memory.peak <= footprint.activations(weights, "whole") < 2 * memory.peak


@pytest.mark.parametrize(("model", "size"), [("FLUX.1-dev", (2048, 2048)), ("Wan2.1-1.3B", (480, 480, 9))])
def test_the_estimates_for_a_decode_cover_stock_tiles(model, size, configs):
    vae, size = skeleton(open_model(dict(model_path=configs[model])).checkpoint, "vae"), activations.OutputSize(*size)
    whole = activations.decode_bytes(vae, size, torch.float32)
    estimate = activations.tiled_decode_bytes(vae, size, torch.float32, whole, retry=True)
    vae.enable_tiling()
    vae.blend_v = vae.blend_h = lambda above, tile, extent: tile  # which work in index, a row at a time
    tiled = activations.decode_bytes(vae, size, torch.float32)
    assert 0.95 * tiled < estimate < 1.3 * tiled < whole < activations.decode_bound(vae, size, torch.float32)


def test_peak_memory_counts_tensors_that_are_alive_together():
    with torch.inference_mode(), activations.PeakMemory() as memory:
        x = torch.empty(1000, device="meta")
        for _ in range(5):
            x = (x + 1).view(10, 100).mul_(2).flatten()
    assert memory.peak == 8000


def test_flags_that_were_given_are_kept(configs):
    plan = planner(configs["FLUX.1-dev"], 32, text_encoder_layerwise_offload=False, vae_cpu_offload=True).plan()
    assert plan.chosen == ("text_encoder_cpu_offload", "dit_cpu_offload")
    assert (plan.options.text_encoder_layerwise_offload, plan.options.vae_cpu_offload) == (False, True)
    refusal = planner(configs["FLUX.1-dev"], 16, dit_layerwise_offload=False).plan().refusal
    assert "take 23.8 GB while the transformer works, and 16.6 GB is free" in refusal
    assert "--dit-layerwise-offload is ruled out, as it was set to false" in refusal


def test_quantized_weights_need_less_offload(configs):
    quantized = dict(quantization="int8-matmul", text_encoder_quantization="int8")
    assert planner(configs["FLUX.1-dev"], 24).plan().chosen
    assert planner(configs["FLUX.1-dev"], 24, **quantized).plan().chosen == ()


def test_a_process_plans_for_the_weights_that_it_holds(configs):
    assert planner(configs["FLUX.1-dev"], 12, part="encode").plan().chosen == ()
    assert planner(configs["FLUX.1-dev"], 12, part="denoise").plan().chosen == ("dit_layerwise_offload",)
    assert planner(configs["FLUX.1-dev"], 16, tensor_ranks=2).plan().chosen == ("text_encoder_layerwise_offload",)
    assert "sharded by --tp-size" in planner(configs["FLUX.1-dev"], 8, tensor_ranks=2).plan().refusal


def test_a_checkpoint_stored_by_bitsandbytes_counts_as_its_files_and_stays_on_the_gpu(configs, tmp_path):
    path = shutil.copytree(configs["FLUX.1-dev"], tmp_path / "nf4")
    config = path / "transformer" / "config.json"
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"quantization_config": {"quant_method": "bitsandbytes"}})
    )
    sparse_file(path / "transformer" / "diffusion_pytorch_model.safetensors", int(6.7 * GB))
    assert planner(path, 12).plan().chosen == ("text_encoder_layerwise_offload",)
    refusal = planner(path, 6).plan().refusal
    assert "take 6.7 GB" in refusal or "take 7." in refusal
    assert "--dit-layerwise-offload is ruled out, as the transformer is quantized by bitsandbytes" in refusal


def sparse_file(path, size):
    with path.open("wb") as file:
        file.truncate(size)


@pytest.mark.parametrize(("width", "refused"), [(2, False), (4, True)])
def test_weights_that_are_cast_must_fit_in_host_memory(width, refused, configs, tmp_path):
    path = shutil.copytree(configs["FLUX.1-dev"], tmp_path / "flux")
    sparse_file(path / "transformer" / "diffusion_pytorch_model.safetensors", width * 11_901_408_320)
    plan = planner(path, 16, host_gib=16).plan()
    assert plan.host_is_short and "The host has 17.2 GB free" in plan.summary
    assert ("casts or quantizes 23.8 GB of weights, and the host has 17.2 GB" in (plan.refusal or "")) == refused


def test_a_weight_file_is_copied_and_so_must_fit_in_host_memory(folder):
    file = folder("flux") / "transformer/diffusion_pytorch_model.safetensors"
    host_gib, options = 0.9 * file.stat().st_size / GIB, dict(dit_precision="fp32")
    assert planner(folder("flux"), 16, host_gib, **options).plan().refusal is None
    refusal = planner(folder("flux"), 16, host_gib, transformer_weights_path=file, **options).plan().refusal
    assert "does not fit in host memory" in refusal


def test_vram_is_reserved_for_the_loras_that_are_given_when_loading(configs, tmp_path, cli):
    shapes = {"lora_A": [2**18, 3072], "lora_B": [3072, 2**18]}  # 3.2 GB, in a sparse file
    size, header = 2 * 3072 * 2**18, {}
    for index, (role, shape) in enumerate(shapes.items()):
        entry = dict(dtype="BF16", shape=shape, data_offsets=[index * size, (index + 1) * size])
        header[f"transformer.transformer_blocks.0.attn.to_q.{role}.weight"] = entry
    text, lora = json.dumps(header).encode(), tmp_path / "x.safetensors"
    with lora.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + 2 * size)
    plain, heavy = (planner(configs["FLUX.1-dev"], 28, **options).plan() for options in ({}, dict(lora_path=lora)))
    assert "dit_layerwise_offload" in set(heavy.chosen) - set(plain.chosen)
    out = cli("info", configs["FLUX.1-dev"], "--device-memory", 28, "--host-memory", 64, "--lora-path", lora).out
    assert "The weights include 3.2 GB of LoRAs" in out and "--dit-layerwise-offload" in out


def test_a_model_on_the_hub_is_refused_before_its_weights_are_asked_for(configs, cli, monkeypatch):
    def download(repository, allow_patterns, revision):
        assert all(pattern.endswith(".json") for pattern in allow_patterns)
        return configs["FLUX.1-dev"]

    name = "transformer/diffusion_pytorch_model"
    sizes = {f"{name}.safetensors": int(23.8 * GB), f"{name}.fp8.safetensors": int(11.9 * GB)}
    files = [SimpleNamespace(rfilename=path, size=size) for path, size in sizes.items()]
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr("huggingface_hub.model_info", lambda *_, **__: SimpleNamespace(siblings=files))
    monkeypatch.setattr("diffusers.DiffusionPipeline.download", lambda *_, **__: pytest.fail("it was downloaded"))
    monkeypatch.setattr("impasto.models.memory.planner.host_memory", lambda: host.HostMemory(32 * GB, 30 * GB, 4 * GB))
    sources.hub_file_sizes.cache_clear()
    run = cli("generate", "some/flux", "--prompt", "a fox", "--device", "cpu", "--dit-precision", "fp32")
    assert "casts or quantizes 47.6 GB of weights, and the host has 36.0 GB with swap" in error_line(run)


def test_the_check_can_be_turned_off(monkeypatch):
    monkeypatch.setattr("impasto.models.memory.planner.host_memory", lambda: host.HostMemory(10**6, 10**6))
    with pytest.raises(ModelError, match=r"does not fit in host memory.*--auto-offload false"):
        load("demo", quantization="int8-matmul")
    with load("demo", quantization="int8-matmul", auto_offload=False) as engine:
        assert engine.generate(**QUICK).images


@pytest.mark.parametrize(
    ("membership", "folder_name", "names", "prefix"),
    [
        ("0::/pod/box", "pod", ("memory.max", "memory.current"), ""),
        ("4:memory:/pod/box", "memory/pod", ("memory.limit_in_bytes", "memory.usage_in_bytes"), "total_"),
    ],
)
def test_host_memory_is_within_the_limit_of_a_container(membership, folder_name, names, prefix, tmp_path, monkeypatch):
    (pod := tmp_path / folder_name).mkdir(parents=True)
    for name, value in zip(names, (1000, 700), strict=True):
        (pod / name).write_text(f"{value}\n")
    (pod / "memory.stat").write_text(f"{prefix}active_file 100\n{prefix}inactive_file 150\n")
    (tmp_path / "cgroup").write_text(f"3:cpu:/other\n{membership}\n")
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host, "_MEMBERSHIP", tmp_path / "cgroup")
    assert (host.host_memory().total, host.host_memory().available) == (1000, 550)
