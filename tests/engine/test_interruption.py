"""A model stops at its next block once no job wants its output, and the next request is none the worse."""

import threading
from collections import Counter
from contextlib import ExitStack, contextmanager

import diffusers
import pytest
import torch

import impasto
from impasto import CancelledError, Engine
from impasto.compilation import autotune, compiler, denoiser
from impasto.models import interruption

import tiny
from batch_times import assume_large_batches_pay
from helpers import QUICK, STANDARD_CALL, Gate, arrays, close, same, stock, stock_pipeline, together
from loading import as_offloaded, counting_build, load, made, own_pipeline, write_lora
from serving import wait_for
from tiny import controls

pytestmark = pytest.mark.filterwarnings("ignore::impasto.ImpastoWarning")

CACHE = dict(cache_backend="cache_dit", cache_config=dict(residual_diff_threshold=1, max_warmup_steps=1))
FIRST, SECOND = "transformer_blocks.0", "single_transformer_blocks.0"


@contextmanager
def held(module, first, later, nth=1, rows=None):
    """Hold the nth call of the layer `first`. Yield the gate, and the calls that the layer `later` has had since."""
    gate, counts, calls = Gate(nth), Counter(), []

    def hold(_, args, kwargs):
        if rows is None or len(kwargs["hidden_states"]) == rows:
            counts[first] += 1
            gate(counts[first])

    def note(*_):
        if gate.opened.is_set():
            calls.append(None)

    with ExitStack() as stack:
        stack.enter_context(module.get_submodule(first).register_forward_pre_hook(hold, with_kwargs=True))
        stack.enter_context(module.get_submodule(later).register_forward_pre_hook(note))
        stack.callback(gate.opened.set)
        yield gate, calls


def later_calls(engine, component, first, later, nth=1, **request):
    """Cancel a job inside the layer `first`, and return how often the layer `later` still ran."""
    with held(engine._model.modules[component], first, later, nth) as (gate, calls):
        job = engine.submit(**request)
        job.add_done_callback(lambda _: gate.reached.set())
        assert gate.reached.wait(60)
        assert job.cancel(), job.result()
        gate.opened.set()
        engine._core.drain()
    return len(calls)


@pytest.mark.parametrize(
    ("family", "component", "first", "later", "nth"),
    [
        ("flux", "transformer", FIRST, SECOND, 2),
        ("flux", "text_encoder_2", "encoder.embed_tokens", "encoder.final_layer_norm", 1),
        ("sd", "unet", "down_blocks.0.resnets.0", "down_blocks.1", 2),
        ("sd", "vae", "decoder.up_blocks.0.resnets.0", "decoder.up_blocks.0.resnets.1", 1),
        ("wan22-i2v", "vae", "decoder.conv_in", "decoder.conv_out", 2),  # in the second frame, with a filled cache
        ("wan22-i2v", "vae", "encoder.conv_in", "encoder.conv_out", 2),
        ("glm", "vision_language_encoder", "model.language_model.embed_tokens", "lm_head", 3),  # at its third token
    ],
)
def test_a_cancel_stops_the_model_at_its_next_block(family, component, first, later, nth, engine, folder):
    call = tiny.CALLS[family] | dict(prompt=f"a fox in {first}")  # which is in no cache
    assert later_calls(engine(family), component, first, later, nth, seed=1, diffusers_kwargs=call) == 0
    torch.manual_seed(1 ^ 0x9E3779B9)  # for a language model's draws
    expected = stock(stock_pipeline(folder(family)), 1, **call)
    assert same(arrays(engine(family).generate(seed=1, diffusers_kwargs=call)), expected)


def test_a_cancel_stops_a_controlnet(folder):
    pipe = controls.PIPELINES["sd"][0].from_pretrained(folder("sd"), controlnet=controls.controlnet("sd").eval())
    request = tiny.CALLS["sd"] | dict(image_path=controls.EDGES, seed=1)
    with Engine.from_pipeline(pipe) as engine:
        assert later_calls(engine, "controlnet", "conv_in", "mid_block", 2, **request) == 0
        assert same(arrays(engine.generate(**request)), stock(pipe, 1, image=controls.EDGES, **tiny.CALLS["sd"]))


def test_offload_loras_and_the_block_cache_outlive_a_cancel(folder, tmp_path):
    pipe, call = own_pipeline(folder("flux")), tiny.CALLS["flux"]
    lora = dict(lora_path=write_lora(tmp_path / "a.safetensors", pipe, 1))
    with load(folder("flux"), dit_layerwise_offload=True, vae_cpu_offload=True) as engine:
        before, weights = made(engine, "flux", **lora, **CACHE), list(engine._model.denoisers[0].parameters())
        assert later_calls(engine, "transformer", f"{FIRST}.attn", SECOND, **call, **lora, **CACHE) == 0
        assert list(map(id, engine._model.denoisers[0].parameters())) == list(map(id, weights))
        assert same(made(engine, "flux", **lora, **CACHE), before)
        as_offloaded([pipe.transformer, pipe.vae])
        assert same(made(engine, "flux"), stock(pipe, 1, **call))


def test_a_vae_that_the_pipeline_has_upcast_is_cast_back(folder):
    pipe = diffusers.DiffusionPipeline.from_pretrained(folder("sdxl"), dtype=torch.float16)
    pipe.set_progress_bar_config(disable=True)
    call = tiny.CALLS["sdxl"] | dict(num_inference_steps=1)
    with Engine.from_pipeline(pipe) as engine:
        assert later_calls(engine, "vae", "decoder.conv_in", "decoder.conv_out", **call) == 0
        assert same(arrays(engine.generate(seed=1, **call)), stock(pipe, 1, **call))


@pytest.mark.parametrize(("nth", "cancelled"), [(1, 1), (1, 2), (4, 1), (4, 2)])
def test_a_batch_goes_on_while_one_of_its_jobs_lives(nth, cancelled, folder, monkeypatch):
    """The first batch of two is a trial, which a cancel must not count as failed. The fourth is a real one."""
    assume_large_batches_pay(monkeypatch)
    call, pipe = tiny.CALLS["flux"] | dict(num_inference_steps=8), stock_pipeline(folder("flux"))
    with load(folder("flux")) as engine:
        with held(engine._model.denoisers[0], FIRST, SECOND, nth, rows=2) as (gate, calls):
            jobs = together(engine, [call | dict(seed=seed) for seed in (0, 1)])
            assert gate.reached.wait(60)
            for job in jobs[:cancelled]:
                job.cancel()
            gate.opened.set()
            engine._core.drain()
        assert bool(calls) == (cancelled == 1)
        assert cancelled == 2 or close(arrays(jobs[1].result()), stock(pipe, 1, **call))
        batches = engine.stats()["batch_sizes"].get(2, 0)
        for seed, job in enumerate(together(engine, [call | dict(seed=seed) for seed in (0, 1)])):
            assert close(arrays(job.result()), stock(pipe, seed, **call))
        assert engine.stats()["batch_sizes"][2] > batches
        assert not engine.stats()["batch_obstacles"]


def test_closing_stops_a_call_of_a_stand_in_and_leaves_the_pipeline_alone(folder):
    pipe, call = own_pipeline(folder("flux")), tiny.CALLS["flux"]
    expected = stock(pipe, 1, **call)
    before = [vars(layer).copy() for layer in pipe.transformer.modules()]
    fast, errors = impasto.accelerate(pipe), []
    fast(**call)

    def run():
        with pytest.raises(CancelledError) as raised:
            fast(**call)
        errors.append(raised)

    with held(fast.engine._model.denoisers[0], FIRST, SECOND) as (gate, calls):
        threads = [threading.Thread(target=run), threading.Thread(target=fast.close)]
        threads[0].start()
        assert gate.reached.wait(60)
        threads[1].start()
        wait_for(lambda: fast.engine._core.is_idle)  # its job is cancelled
        assert same(stock(pipe, 1, **call), expected)
        gate.opened.set()
        for thread in threads:
            thread.join(60)
    assert errors
    assert not calls
    assert [vars(layer) for layer in pipe.transformer.modules()] == before


@pytest.mark.long
def test_compiled_blocks_stop_and_nothing_is_compiled_again(folder, monkeypatch):
    counts = Counter()
    monkeypatch.setattr(compiler, "build", counting_build(counts))
    call = tiny.CALLS["wan21"]
    with load(folder("wan21"), enable_torch_compile=True, warmup_request=call) as engine:
        before, built = made(engine, "wan21"), counts["built"]
        runs = counts["run"]
        assert later_calls(engine, "transformer", "blocks.0", "blocks.1", **call) == 0
        assert counts["run"] == runs + 1
        assert same(made(engine, "wan21"), before)
        assert counts["built"] == built > 0
        assert not engine.stats()["compiling"]


@pytest.mark.parametrize("is_hooked", [False, True])
def test_a_model_still_compiles_as_one_graph(is_hooked):
    model = torch.nn.Sequential(*(torch.nn.Sequential(torch.nn.Linear(2, 2)) for _ in range(2)))
    if is_hooked:  # which makes Dynamo trace the block's whole `__call__`
        model[0].register_forward_hook(lambda module, args, output: output + 1)
    inputs, graphs, interrupt = torch.ones(2), [], interruption.Interrupt()
    expected = model(inputs)
    interruption.make_interruptible([model], torch.device("cpu"))
    compiled = torch.compile(lambda x: model(x), fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    with interruption.listening(interrupt):
        for interrupt.is_set in (False, True):
            assert torch.equal(compiled(inputs), expected)
        with pytest.raises(interruption.Interrupted):
            model(inputs)
    assert len(graphs) == 1


def test_a_cancel_is_no_evidence_against_a_kernel():
    def cancelled():
        raise interruption.Interrupted

    with pytest.raises(interruption.Interrupted):
        autotune.autotune("sum", {denoiser.STOCK: lambda: torch.ones(1), "other": cancelled}, torch.device("cpu"))


@pytest.mark.gpu
def test_the_host_stays_a_few_large_blocks_ahead_of_the_gpu(cuda, monkeypatch):
    waits, synchronize = [], torch.cuda.Event.synchronize
    monkeypatch.setattr(torch.cuda.Event, "synchronize", lambda event: waits.append(event) or synchronize(event))
    with Engine.from_pretrained("demo", device="cuda") as engine:
        request = STANDARD_CALL | QUICK
        expected = arrays(engine.generate(**request))
        assert not engine._core._interrupt.queued  # small blocks cost no event
        few = len(waits)
        monkeypatch.setattr(interruption, "_LARGE_INPUT", 1)
        assert same(arrays(engine.generate(**request)), expected)
        assert len(engine._core._interrupt.queued) == 4
        assert len(waits) > 2 * few + 6
        assert later_calls(engine, "transformer", FIRST, SECOND, **request) == 0
