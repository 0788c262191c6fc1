"""The counts behind a request's estimated cost, against torch's own counter on published architectures."""

import math
import resource
import sys
from types import SimpleNamespace

import diffusers as D
import psutil
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from impasto.engine.costs import Costs
from impasto.engine.memory_budget import Memory, MemoryBudget
from impasto.engine.open_model import open_model
from impasto.models.components import skeleton
from impasto.models.cost import estimator
from impasto.models.cost.decoder import DecoderWork
from impasto.models.cost.denoiser import DenoiserWork
from impasto.models.cost.dimensions import Dimensions
from impasto.models.cost.work import Layer, Shapes, Work, measure_speed
from impasto.models.memory.activations import OutputSize, decode_bytes, latent_shape
from impasto.server.errors import TooLargeError
from impasto.server.worker.diffusion.cost_limits import CostLimits
from impasto.utils import host_memory as host

import real_size


def operations(function, *args, **kwargs):
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        function(*args, **kwargs)
    return counter.get_total_flops()


def wan():
    model = D.WanTransformer3DModel(num_layers=2)
    return model, (torch.empty(1, 16, 21, 90, 160), torch.empty(1), torch.empty(1, 512, 4096)), 21 * 45 * 80, 21


def flux():
    model = D.FluxTransformer2DModel(num_layers=1, num_single_layers=2)
    prompt = torch.empty(1, 512, 4096), torch.empty(1, 768)
    ids = torch.empty(128**2, 3), torch.empty(512, 3)
    return model, (torch.empty(1, 128**2, 64), *prompt, torch.empty(1), *ids), 128**2, 1


def unet():
    model = D.UNet2DConditionModel(cross_attention_dim=768, layers_per_block=1)
    return model, (torch.empty(1, 4, 128, 128), torch.empty(1), torch.empty(1, 77, 768)), 128**2, 1


@pytest.mark.parametrize("build", [wan, flux, unet])
def test_a_denoisers_operations_are_counted_from_its_layers(build):
    with torch.device("meta"):
        model, arguments, tokens, frames = build()
        expected = operations(model, *arguments)
    work = DenoiserWork(model).of(tokens, frames, 1)
    assert 0.8 < (work.linear + work.attention) / expected < 1.05


@pytest.mark.parametrize(
    ("build", "size"),
    [(D.AutoencoderKL, OutputSize(256, 384)), (D.AutoencoderKLWan, OutputSize(480, 832, 25))],
)
def test_a_small_decode_scales_up_to_a_large_one(build, size):
    with torch.device("meta"):
        vae = build()
    decoder = DecoderWork.measure(vae, torch.float32, torch.device("cuda"), is_video=size.frames > 1)
    dimensions = Dimensions(size.width, size.height, size.frames)
    work, expected = (
        decoder.work(dimensions, None),
        operations(vae.decode, torch.empty(latent_shape(vae, size), device="meta")),
    )
    assert work.linear + work.attention == pytest.approx(expected, rel=0.05)
    assert decoder.peak(dimensions, None) == pytest.approx(decode_bytes(vae, size, torch.float32), rel=0.1)


def test_the_speed_is_timed_at_the_shapes_that_do_most_of_the_work(monkeypatch):
    with torch.device("meta"):
        model = D.UNet2DConditionModel(attention_head_dim=160, cross_attention_dim=768, layers_per_block=1)
    heads, attend = set(), torch.nn.functional.scaled_dot_product_attention
    spy = lambda *states: heads.add(states[0].shape[-1]) or attend(*states)  # noqa: E731
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    speed = measure_speed(DenoiserWork(model).shapes, torch.device("cpu"), torch.float32)
    assert heads == {320 // 160} and 0 < speed.linear + speed.attention + speed.moved < math.inf


@pytest.mark.parametrize("kernel", [(), (7,), (3, 3), (3, 3, 3)])
def test_a_layer_of_any_rank_can_be_timed(kernel):
    shapes = Shapes()
    shapes.layers[Layer(24, 5000, kernel)] = 1
    assert 0 < measure_speed(shapes, torch.device("cpu"), torch.float32).linear < math.inf


@pytest.mark.parametrize(
    ("name", "size", "free_gb"),
    [("FLUX.1-dev", dict(width=2048, height=2048), 4), ("Wan2.2-A14B", dict(width=1280, height=720), 11)],
)
def test_a_published_model_is_admitted_at_its_largest_size_on_a_slow_gpu(name, size, free_gb, tmp_path, monkeypatch):
    monkeypatch.setattr(estimator, "measure_speed", lambda *_: Work(70e12, 50e12, 200e9))
    monkeypatch.setattr(MemoryBudget, "_free_now", lambda _: None)
    processor = open_model({"model_path": real_size.write_configs(name, tmp_path)})
    checkpoint, device = processor.checkpoint, torch.device("cuda")
    modules = {part: skeleton(checkpoint, part) for part in ("transformer", "vae")}
    model = SimpleNamespace(checkpoint=checkpoint, options=checkpoint.options, device=device, modules=modules)
    model.precision, model.vae_precision, model.denoisers = "bf16", "fp32", [modules["transformer"]]
    budget = MemoryBudget(device)
    budget._most_room = Memory(8e9, free_gb * 1e9)
    limits = CostLimits(processor, Costs(estimator.Estimator(model), budget), None, 1800)
    limits.check(processor.admit({"prompt": "a fox"} | size))
    with pytest.raises(TooLargeError):
        limits.check(processor.admit({"prompt": "a fox", "width": 4096, "height": 4096}))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces these limits")
@pytest.mark.parametrize(("limit", "used"), [(resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")])
def test_the_memory_at_hand_heeds_the_cgroup_and_ulimit(monkeypatch, limit, used):
    monkeypatch.setattr(host, "_cgroup_limits", lambda: [(2**29, 2**27), (2**40, 0)])
    assert host.allocatable_bytes() == 3 * 2**27
    before = resource.getrlimit(limit)
    resource.setrlimit(limit, (getattr(psutil.Process().memory_info(), used) + 2**28, before[1]))
    try:
        assert host.allocatable_bytes() == pytest.approx(2**28, rel=0.1)
    finally:
        resource.setrlimit(limit, before)
