"""Engines are safe beside one another and beside the caller's own torch code. Events force each interleaving."""

import logging
import pickle
import random
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import diffusers
import numpy as np
import pytest
import torch
import transformers

import impasto
from impasto.compilation.autotune import prefer_attention_kernel
from impasto.models.default_dtype import own_default_dtype
from impasto.models.in_memory import components
from impasto.models.loader_patches import confine_loader_patches
from impasto.utils.generators import Generators, drawing_from, own_generators
from impasto.utils.this_thread import logs_dropped, warnings_ignored

import tiny
from helpers import Gate, arrays, same, stock, stock_pipeline
from loading import load, made, own_pipeline, write_lora

pytestmark = pytest.mark.filterwarnings("ignore::impasto.ImpastoWarning")

BF16 = dict(dit_precision="bf16", vae_precision="bf16")
RUN_SEED = 0x9E3779B9  # what a run's global generators have in addition to its seed


@pytest.fixture
def pool():
    with ThreadPoolExecutor(2) as threads:
        yield threads


@contextmanager
def held_in(owner, name, count=1):
    """Hold the first `count` engine threads that call a method, each at its own gate."""
    gates, stock_method = [Gate(1) for _ in range(count)], getattr(owner, name)
    unused, seen = iter(gates), set()

    def method(*args, **kwargs):
        if (thread := threading.current_thread()).name == "impasto-device" and thread not in seen:
            seen.add(thread)
            next(unused, lambda _: None)(1)
        return stock_method(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        patch.setattr(owner, name, method)
        for gate in gates:
            stack.callback(gate.opened.set)
        yield gates


def callers_work():
    """Build modules and draw numbers from a seed, as a program of the caller's would."""
    torch.manual_seed(7)
    config = transformers.T5Config(vocab_size=8, d_model=4, d_kv=2, d_ff=4, num_layers=1, num_heads=2)
    modules = torch.nn.Linear(4, 4), transformers.T5EncoderModel(config)
    tensors = [weight for module in modules for weight in module.parameters()] + [torch.randn(3), torch.ones(1)]
    with torch.device("meta"):
        assert torch.linspace(0, 1, 2).is_meta
    return [(tensor.dtype, tensor.tolist()) for tensor in tensors]


def random_states():
    return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()


def functions():
    init, model = torch.nn.init, transformers.PreTrainedModel
    return torch.nn.Module.register_parameter, init.uniform_, init.normal_, model.tie_weights, torch.linspace


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (diffusers.models.embeddings.TimestepEmbedding, "__init__"),
        (transformers.models.t5.modeling_t5.T5LayerFF, "__init__"),
        (transformers.PreTrainedModel, "_initialize_weights"),
    ],
)
def test_loads_overlap_with_one_another_a_request_and_the_callers_code(owner, name, folder, engine, pool):
    path, running = folder("flux"), engine("flux")
    expected, before = callers_work(), functions()
    in_fp32 = stock(stock_pipeline(path), 1, **tiny.CALLS["flux"])
    with held_in(owner, name, 2) as gates:
        loads = []
        for gate, options in zip(gates, (BF16, {}), strict=True):
            loads.append(pool.submit(load, path, **options))
            assert gate.reached.wait(60)
            assert callers_work() == expected
        states = random_states()
        assert same(made(running, "flux"), in_fp32)
        for gate, future in zip(gates, loads, strict=True):  # the first in is the first out
            gate.opened.set()
            future.result(60)
    with loads[0].result() as half, loads[1].result() as full:
        assert same(made(full, "flux"), in_fp32)
        assert random_states() == states
        pipe = diffusers.DiffusionPipeline.from_pretrained(path, dtype=torch.bfloat16)
        assert same(made(half, "flux"), stock(pipe, 1, **tiny.CALLS["flux"]))
    assert functions() == before
    assert callers_work() == expected


def tensors_of(module):
    """Return all of a module's tensors by name, those that are plain attributes too."""
    return {
        f"{path}.{name}": (
            value.dtype,
            value.is_meta or value.detach().flatten().clone().view(torch.uint8).numpy().data,
        )
        for path, layer in module.named_modules()
        for name, value in (layer._parameters | layer._buffers | vars(layer)).items()
        if isinstance(value, torch.Tensor)
    }


@pytest.mark.long
@pytest.mark.parametrize("family", [family for family in tiny.CALLS if "-" not in family])
def test_a_threads_own_default_dtype_loads_what_the_process_wide_one_does(family, folder):
    pipe = diffusers.DiffusionPipeline.from_pretrained(folder(family), dtype=torch.bfloat16)
    confine_loader_patches()
    with own_default_dtype():
        ours = diffusers.DiffusionPipeline.from_pretrained(folder(family), dtype=torch.bfloat16)
    for name, module in components.modules_of(pipe).items():
        assert tensors_of(getattr(ours, name)) == tensors_of(module)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_threads_own_default_dtype_decides_what_torchs_does(dtype):
    def build():
        torch.set_default_dtype(dtype)
        try:
            module, steps = torch.nn.Module(), torch.arange(300, 1000)
            module.legacy = torch.nn.Parameter(torch.Tensor(2).zero_())
            module.named = torch.nn.Parameter(torch.ones(2, dtype=torch.float32) * 2)
            module.register_buffer("legacy_buffer", torch.Tensor([0.1]))
            module.register_buffer("array", torch.from_numpy(np.ones(2, np.float32)))
            module.register_buffer("cast", steps.float())
            values = [steps / 7, 1.01**steps, steps.sqrt(), torch.where(steps > 500, 0.1, 0.0), torch.tensor([0.1])]
            values += [torch.linspace(0, 1, 9), torch.ones(steps[0]), steps.to(torch.get_default_dtype()), steps * 2]
            vars(module).update(enumerate(values))
            return tensors_of(module)
        finally:
            torch.set_default_dtype(torch.float32)

    with own_default_dtype():
        ours = build()
    assert ours == build()


@pytest.mark.parametrize("family", ["flux", "glm"])  # the second also seeds the global generator
def test_runs_and_the_caller_each_keep_their_own_random_sequence(family, folder):
    path, call = folder(family), tiny.CALLS[family]

    def noisy(pipe, step, timestep, tensors):
        return {"latents": tensors["latents"] + torch.randn_like(tensors["latents"])}

    call, pipe, expected = call | dict(callback_on_step_end=noisy), stock_pipeline(path), []
    for seed in (1, 2):
        torch.manual_seed(seed ^ RUN_SEED)
        expected.append(stock(pipe, seed, **call))
    torch.manual_seed(7)
    sequence = [torch.randn(3).tolist() for _ in range(4)]
    with load(path) as first, load(path) as second, held_in(diffusers.DiffusionPipeline, "progress_bar", 2) as gates:
        torch.manual_seed(7)
        jobs, drawn = [], []
        for seed, engine, gate in zip((1, 2), (first, second), gates, strict=True):
            jobs.append(engine.submit(seed=seed, diffusers_kwargs=call))
            assert gate.reached.wait(60)
            drawn.append(torch.randn(3).tolist())
        for job, gate, image in zip(jobs, gates, expected, strict=True):
            gate.opened.set()
            assert same(arrays(job.result(60)), image)
            drawn.append(torch.randn(3).tolist())
    assert drawn == sequence


def draws(device="cpu"):
    half = torch.full((20,), 0.5, device=device)
    found = [torch.randn(20, device=device), torch.rand_like(half), torch.randint(9, (20,), device=device)]
    found += [torch.randperm(20, device=device), torch.multinomial(half, 5)]
    if device == "cpu":
        found += [torch.normal(half, 1), torch.normal(half, half), torch.poisson(half), torch.bernoulli(half)]
        found += [torch.nn.functional.dropout(half), half.clone().exponential_(), torch.binomial(half * 8, half)]
        found += [torch.distributions.Beta(half, half).sample(), torch.randn(2, generator=torch.default_generator)]
    with torch.random.fork_rng():
        torch.manual_seed(3)
        found.append(torch.rand(2, device=device))
    return [each.tolist() for each in (*found, torch.rand(2, device=device))]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_threads_own_generators_give_what_the_global_ones_would(mode):
    before = random_states()
    with mode(), own_generators(), drawing_from(Generators.seeded(5)):
        ours = draws()
    assert random_states() == before
    torch.manual_seed(5)
    assert ours == draws()


@pytest.mark.gpu
def test_a_threads_own_generators_leave_the_gpus_alone(cuda):
    before = torch.cuda.get_rng_state()
    with own_generators(), drawing_from(Generators.seeded(5)):
        ours = draws("cuda")
    assert torch.equal(torch.cuda.get_rng_state(), before)
    torch.manual_seed(5)
    assert ours == draws("cuda")


def test_the_callers_seeding_can_be_scripted_and_pickled_beside_an_engine(engine):
    def seeded():
        torch.manual_seed(2)
        return torch.rand(2)

    made(engine("flux"), "flux")
    assert torch.equal(torch.jit.script(seeded)(), seeded())
    for function in torch.seed, torch.get_rng_state, torch.cuda.manual_seed_all:
        assert pickle.loads(pickle.dumps(function)) is function


def test_the_callers_compiled_code_does_not_trace_our_kernels():
    generator = torch.Generator().manual_seed(0)  # which makes Dynamo leave the draw outside its graphs
    noisy = torch.compile(lambda x: x + torch.randn(2, generator=generator), backend="eager")
    traced = []
    with pytest.MonkeyPatch.context() as patch:
        convert = torch._dynamo.convert_frame._compile
        patch.setattr(
            torch._dynamo.convert_frame, "_compile", lambda code, *a, **k: traced.append(code) or convert(code, *a, **k)
        )
        assert torch.equal(noisy(torch.zeros(2)), torch.randn(2, generator=torch.Generator().manual_seed(0)))
    assert {code.co_filename for code in traced} == {__file__}


@contextmanager
def overlapping(pool, make):
    """Have two other threads inside `make()`. Afterwards they leave in the order that they came."""

    def inside(gate):
        with make():
            gate(1)

    gates, futures = [Gate(1), Gate(1)], []
    try:
        for gate in gates:
            futures.append(pool.submit(inside, gate))
            assert gate.reached.wait(60)
        yield
    finally:
        for gate, future in zip(gates, futures, strict=False):
            gate.opened.set()
            future.result(60)


def test_one_threads_silence_hides_nothing_of_anothers(pool, caplog):
    logger = logging.getLogger("neighbor.part")
    with warnings.catch_warnings(record=True, action="always") as caught:
        filters = list(warnings.filters)
        with overlapping(pool, warnings_ignored), overlapping(ThreadPoolExecutor(2), lambda: logs_dropped("neighbor")):
            warnings.warn("heard", stacklevel=1)
            logger.warning("heard")
            with warnings_ignored(), logs_dropped("neighbor"):
                warnings.warn("unheard", stacklevel=1)
                logger.warning("unheard")
        assert warnings.filters == filters
    assert [str(each.message) for each in caught] == caplog.messages == ["heard"]


def test_engines_that_overlap_restore_the_order_of_attention_kernels(pool):
    before = torch._C._get_sdp_priority_order()
    with overlapping(pool, lambda: prefer_attention_kernel("cuDNN")):
        assert torch._C._get_sdp_priority_order() != before
    assert torch._C._get_sdp_priority_order() == before


@pytest.mark.parametrize("layer", ["unet.conv_in", "text_encoder"])
def test_a_scale_in_a_call_of_the_pipeline_itself_is_not_taken_for_a_setting(
    layer, folder, tmp_path, pool, monkeypatch
):
    pipe, call = own_pipeline(folder("sd")), tiny.CALLS["sd"] | dict(num_inference_steps=2)
    pipe.load_lora_weights(
        write_lora(tmp_path / "a.safetensors", pipe, 0, ("to_q", "q_proj"), ("unet", "text_encoder"))
    )
    expected, gate, noticed = stock(pipe, 1, **call), Gate(1), threading.Event()
    component, _, path = layer.partition(".")

    def hold(*_):
        if threading.current_thread().name != "impasto-device" and not gate.reached.is_set():
            gate(1)

    def watched(modules, look=components.is_in_scaled_call):
        return look(modules) and not noticed.set()

    getattr(pipe, component).get_submodule(path).register_forward_pre_hook(hold)
    monkeypatch.setattr(components, "is_in_scaled_call", watched)
    with impasto.accelerate(pipe) as fast:
        model = fast.engine._model
        scaled = pool.submit(stock, pipe, 1, cross_attention_kwargs={"scale": 0.5}, **call)
        assert gate.reached.wait(60)
        ours = pool.submit(stock, fast, 1, **call)
        ours.add_done_callback(lambda _: noticed.set())
        assert noticed.wait(60)
        gate.opened.set()
        assert same(ours.result(60), expected)
        assert not same(scaled.result(60), expected)
        assert fast.engine._model.modules["unet"] is model.modules["unet"]  # nothing was loaded again
