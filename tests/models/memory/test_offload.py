"""Offload does not change outputs. On a CPU the device's weights are real copies, told from the host's by address."""

import gc
import itertools
import math
from contextlib import contextmanager

import pytest
import torch

from impasto import GenerationError, RequestError
from impasto.models.components import role_of
from impasto.models.formats.quantized import QuantizedLinear
from impasto.models.memory import offload
from impasto.options import ModelOptions
from impasto.utils.blocks import all_blocks

import tiny
from helpers import arrays, close, same, stock
from loading import addresses, as_offloaded, load, made, own_pipeline

pytestmark = pytest.mark.filterwarnings("ignore::impasto.ImpastoWarning")

COMPONENTS = dict(dit_cpu_offload=True, text_encoder_cpu_offload=True, vae_cpu_offload=True)
EVERYTHING = COMPONENTS | dict(dit_layerwise_offload=True, text_encoder_layerwise_offload=True)


@contextmanager
def residents(groups):
    """Record, for each call of a group's first or last layer, that group and the groups that are on the device."""
    host = {name: addresses(module) for name, module in groups.items()}
    seen, handles = [], []
    for name, module in groups.items():

        def look(*_, name=name):
            seen.append((name, {other for other in groups if addresses(groups[other]) != host[other]}))

        layers = [layer for layer in module.modules() if isinstance(layer, torch.nn.Linear | torch.nn.Conv3d)]
        handles += [layer.register_forward_pre_hook(look) for layer in (layers[0], layers[-1])]
    yield seen
    for handle in handles:
        handle.remove()


@pytest.mark.parametrize("family", ["flux", "flux2klein", "sd3", "wan22-i2v", "ltx2", "stableaudio", "ernie", "sd"])
def test_the_output_is_stock(family, folder):
    pipe = own_pipeline(folder(family))
    modules = {name: part for name, part in pipe.components.items() if isinstance(part, torch.nn.Module)}
    as_offloaded(part for name, part in modules.items() if role_of(name, type(part)))
    with load(folder(family), **EVERYTHING) as engine:
        assert same(made(engine, family), stock(pipe, 1, **tiny.CALLS[family]))


@pytest.mark.parametrize(
    ("options", "offloaded"),
    [
        (COMPONENTS, {"text_encoder", "transformer", "transformer_2", "vae"}),
        (dict(dit_cpu_offload=True), {"transformer", "transformer_2"}),
        (dict(text_encoder_cpu_offload=True), {"text_encoder"}),
    ],
)
def test_a_component_is_on_the_device_only_for_its_own_work(options, offloaded, folder, engine):
    requests = [tiny.CALLS["wan22"] | dict(seed=i, num_inference_steps=2 + 2 * i, speedup=i + 1) for i in range(3)]
    with load(folder("wan22"), **options) as ours:
        names = ("text_encoder", "transformer", "transformer_2", "vae")
        with residents({name: getattr(ours._model.pipeline, name) for name in names}) as seen:
            results = [job.result() for job in [ours.submit(**request) for request in requests]]
    assert {name for name, _ in seen} == set(names)
    assert all(present == {name} & offloaded for name, present in seen)
    for request, result in zip(requests, results, strict=True):
        assert close(arrays(result), arrays(engine("wan22").generate(**request)))


def test_one_block_is_on_the_device_at_a_time(folder):
    with load(folder("wan22"), dit_layerwise_offload=True) as engine:
        blocks = dict(enumerate(block for denoiser in engine._model.denoisers for block in denoiser.blocks))
        with residents(blocks) as seen:
            made(engine, "wan22")
    assert {name for name, _ in seen} == set(range(2 * tiny.DEPTH))
    assert all(present == {name} for name, present in seen)


def test_one_layer_of_a_text_encoder_is_on_the_device_at_a_time(folder):
    with load(folder("flux"), text_encoder_layerwise_offload=True) as engine:
        pipeline = engine._model.pipeline
        layers = dict(enumerate([*all_blocks(pipeline.text_encoder), *pipeline.text_encoder_2.encoder.block]))
        with residents(layers) as seen:
            made(engine, "flux")
    assert len(layers) == pipeline.text_encoder.config.num_hidden_layers + pipeline.text_encoder_2.config.num_layers
    assert {name for name, _ in seen} == set(layers)
    assert all(present == {name} for name, present in seen)


def test_jobs_in_different_experts_do_not_upload_them_at_every_step(folder, monkeypatch):
    monkeypatch.setattr("impasto.engine.scheduler._MAX_DEFERRED_SECONDS", math.inf)  # a slow machine would reach it
    calls = []
    with load(folder("wan22"), dit_cpu_offload=True, batching_max_size=1) as engine:
        for expert in engine._model.denoisers:
            expert.register_forward_pre_hook(lambda module, _: calls.append(module))
        requests = [tiny.CALLS["wan22"] | dict(num_inference_steps=20, boundary_ratio=ratio) for ratio in (0.95, 0.3)]
        for job in [engine.submit(**request) for request in requests]:
            job.result()
    assert len(calls) == 80
    assert len(list(itertools.groupby(calls))) <= 4  # as many as one job after the other


def test_a_vae_that_its_pipeline_casts_keeps_the_cast(folder):
    with load(folder("sd"), **COMPONENTS) as engine:
        made(engine, "sd")
        pipeline = engine._model.pipeline
        pipeline.vae.to(torch.float64)  # while it is on the device
        pipeline.text_encoder(torch.zeros(1, 4, dtype=torch.long))
        assert pipeline.vae.dtype == torch.float64


def test_a_pipeline_computes_on_the_device_while_its_weights_are_elsewhere(folder):
    """Torch's meta device stands in for a GPU: it refuses to mix with the host's tensors."""
    pipe, options = own_pipeline(folder("sd3")), ModelOptions(model_path="any", **EVERYTHING)
    modules = {name: part for name, part in pipe.components.items() if isinstance(part, torch.nn.Module)}
    placed = offload.Offload(modules, options, torch.device("meta"))
    assert pipe._execution_device.type == "meta"
    with torch.no_grad():
        text, pooled = torch.zeros(1, 4, tiny.WIDTH, device="meta"), torch.zeros(1, tiny.WIDTH, device="meta")
        latent = pipe.transformer(torch.zeros(1, 4, 8, 8, device="meta"), text, pooled, torch.ones(1, device="meta"))
        assert pipe.vae.decode(latent[0])[0].is_meta
    placed.release()
    assert not any(weight.is_meta for module in modules.values() for weight in module.parameters())


def tensor_bytes():
    """Return the size of all live weights and activations. A generator's state, 5 kB of uint8, is not counted."""
    gc.collect()
    tensors = [item for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter)]
    return sum(tensor.nbytes for tensor in tensors if tensor.dtype != torch.uint8 and tensor.layout == torch.strided)


@pytest.mark.parametrize("place", ["a block", "an upload", "the decoder"])
def test_memory_returns_after_running_out(place, folder, monkeypatch):
    calls, failed, copy = [], False, offload._copy

    def exhaust(*_):
        calls.append(None)
        if len(calls) >= {"a block": 3, "an upload": 100, "the decoder": 1}[place] and not failed:
            torch.empty(2**60, dtype=torch.uint8)

    with load(folder("wan22"), **EVERYTHING) as engine:
        fresh, pipeline = made(engine, "wan22"), engine._model.pipeline
        baseline, host = tensor_bytes(), addresses(pipeline.transformer.blocks)
        if place == "an upload":
            monkeypatch.setattr(offload, "_copy", lambda *arguments: exhaust() or copy(*arguments))
        else:
            layer = pipeline.transformer.blocks[2].ffn if place == "a block" else pipeline.vae.decoder.conv_out
            layer.register_forward_hook(exhaust)
        failing = engine.submit(seed=1, diffusers_kwargs=tiny.CALLS["wan22"])
        with pytest.raises(GenerationError, match="ran out of memory") as held:
            failing.result()
        failed = True
        assert addresses(pipeline.transformer.blocks) == host
        assert tensor_bytes() <= baseline, held
        assert same(made(engine, "wan22"), fresh)
        assert tensor_bytes() == baseline


@pytest.mark.parametrize(
    ("family", "field"),
    [
        ("ddpm", "text_encoder_cpu_offload"),
        ("ddpm", "text_encoder_layerwise_offload"),
        ("ddpm", "vae_cpu_offload"),
    ],
)
def test_offloading_what_is_not_there_is_refused(family, field, folder, no_weights):
    with pytest.raises(RequestError, match=f"{field}: .* has no"):
        load(folder(family), **{field: True})


def test_quantized_layers_are_streamed_like_any_others(folder):
    quantized = dict(quantization="int8-matmul", text_encoder_quantization="int8")
    with load(folder("flux"), **quantized) as engine:
        as_offloaded(engine._model.modules.values())
        expected = made(engine, "flux")
    with load(folder("flux"), **quantized, **EVERYTHING) as engine:
        pipeline = engine._model.pipeline
        blocks = dict(enumerate([*all_blocks(pipeline.transformer), *all_blocks(pipeline.text_encoder_2)]))
        assert all(any(isinstance(layer, QuantizedLinear) for layer in block.modules()) for block in blocks.values())
        with residents(blocks) as seen:
            assert same(made(engine, "flux"), expected)
    assert {name for name, _ in seen} == set(blocks)
    assert all(present == {name} for name, present in seen)
