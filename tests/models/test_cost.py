"""The counts behind a request's estimated cost, against torch's own counter on published architectures."""

import resource
import sys

import diffusers as D
import psutil
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from impasto.models.cost.decoder import DecoderWork
from impasto.models.cost.denoiser import DenoiserWork
from impasto.models.cost.extent import Extent
from impasto.models.memory import host
from impasto.models.memory.activations import OutputSize, decode_bytes, latent_shape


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
    extent = Extent(size.width, size.height, size.frames)
    work, expected = (
        decoder.work(extent, None),
        operations(vae.decode, torch.empty(latent_shape(vae, size), device="meta")),
    )
    assert work.linear + work.attention == pytest.approx(expected, rel=0.05)
    assert decoder.peak(extent, None) == pytest.approx(decode_bytes(vae, size, torch.float32), rel=0.1)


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
