"""Sparse and int8 attention. On a CPU the sparse kernel is comfy-kitchen's eager form, and int8 has a stand-in."""

import functools
import json
import math
import re
from collections import Counter
from pathlib import Path

import comfy_kitchen
import pytest
import torch
from torch.overrides import TorchFunctionMode

from impasto import Engine, ImpastoWarning, ModelError, RequestError
from impasto.check.features import FEATURES
from impasto.check.trials import Trials
from impasto.compilation import autotune, background, compiler, denoiser
from impasto.media.record import read_record
from impasto.models.attention import kernels
from impasto.models.attention.router import AttentionRouter
from impasto.models.attention.routes import Routes
from impasto.models.attention.settings import AttentionKernels, SparseSettings
from impasto.tune.trajectory import record

import tiny
from helpers import GENERATE, PROMPT, QUICK, arrays, psnr, same, together
from loading import counting_build, finish_compiling, load, own_pipeline
from tuning import quick_plan

pytestmark = pytest.mark.filterwarnings("ignore::impasto.ImpastoWarning")

dense = torch._C._nn.scaled_dot_product_attention
EVERYWHERE = dict(min_tokens=1, dense_steps=0, dense_layers=[])
LONG = QUICK | dict(height=160, width=160, true_cfg_scale=1, output_type="latent")  # 400 image tokens


def sparse(**settings):
    return dict(attention_backend="sol_attn", attention_backend_config=settings)


def by_definition(query, key, value, tau=1.0, sinks=()):
    """Sol-Attn, one block of queries at a time. A key block that is not chosen counts as copies of its mean."""
    output, scale = torch.empty_like(query), query.shape[-1] ** -0.5
    for row, head in torch.cartesian_prod(torch.arange(len(query)), torch.arange(query.shape[1])):
        queries, keys, values = (x[row, head].split(64) for x in (query, key, value))
        means = torch.stack([block.mean(0) for block in keys])
        keys, means, rows = [block - means.mean(0) for block in keys], means - means.mean(0), []
        for number, block in enumerate(queries):
            centre = block.mean(0)
            in_bits = centre * scale / math.log(2)
            chosen = means @ in_bits > tau * (in_bits.square() @ means.square().mean(0) + 1e-6).sqrt()
            scores = [
                block @ other.T
                if chosen[index] or abs(index - number) <= 1 or index in sinks or number in sinks
                else (centre @ means[index]).expand(len(block), len(other))
                for index, other in enumerate(keys)
            ]
            rows.append((torch.cat(scores, 1) * scale).softmax(1) @ torch.cat(values))
        output[row, head] = torch.cat(rows)
    return output


def with_sinks_at_both_ends(query, key, value, count):
    rolled = (torch.cat([x[:, :, x.shape[2] - count :], x[:, :, : x.shape[2] - count]], 2) for x in (query, key, value))
    output = by_definition(*rolled, sinks=range(math.ceil(2 * count / 64)))
    return torch.cat([output[:, :, count:], output[:, :, :count]], 2)


def routed(settings, query, key, value, latent_tokens=10**6, **arguments):
    """Return the output of one SDPA call under the router, and where it went."""

    class Layer(torch.nn.Module):
        def forward(self):
            return torch.nn.functional.scaled_dot_product_attention(query, key, value, **arguments)

    layer, routes = Layer(), Routes()
    chosen = AttentionKernels(SparseSettings.parse(EVERYWHERE | settings))
    with AttentionRouter(chosen, latent_tokens, routes).applied(layer):
        return layer(), routes


def relative_error(found, expected):
    return float((found.float().cpu() - expected.float().cpu()).norm() / expected.float().norm())


@pytest.fixture
def qkv():
    return torch.randn(3, 2, 2, 500, 24, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def sparse_rows(monkeypatch):
    """A list that collects the number of rows of each call of the sparse kernel."""
    rows, kernel = [], comfy_kitchen.sol_attn
    monkeypatch.setattr(comfy_kitchen, "sol_attn", lambda q, *args, **kw: rows.append(len(q)) or kernel(q, *args, **kw))
    return rows


@pytest.fixture(scope="module")
def sparse_demo():
    with pytest.warns(ImpastoWarning, match="on cpu, sol_attn .* slower than dense"):
        engine = load("demo", **sparse(min_tokens=400, dense_layers="0-13"))  # the last two of 16 are sparse
    with engine:
        yield engine


def test_the_settings_reach_the_kernel(qkv):
    assert relative_error(by_definition(*qkv), dense(*qkv)) > 0.1
    torch.testing.assert_close(routed(dict(tau=0.3), *qkv)[0], by_definition(*qkv, tau=0.3))
    torch.testing.assert_close(routed(dict(tau=-100), *qkv, scale=0.5)[0], dense(*qkv, scale=0.5))
    placed = routed(dict(sink_start=130, sink_tokens=70), *qkv)[0]
    torch.testing.assert_close(placed, by_definition(*qkv, sinks=(2, 3)))
    errors = [relative_error(routed(dict(topk_ratio=ratio), *qkv)[0], dense(*qkv)) for ratio in (0.1, 0.9)]
    assert errors[0] > 2 * errors[1] > 0
    query, key, value = qkv[0], *qkv[1:, :, :1]
    grouped = routed({}, query, key, value, enable_gqa=True)[0]
    torch.testing.assert_close(grouped, by_definition(query, key.expand_as(query), value.expand_as(query)))


def test_tokens_beyond_the_latent_are_exact_at_either_end(qkv):
    found, expected = routed({}, *qkv, latent_tokens=2 * 460)[0], dense(*qkv)
    torch.testing.assert_close(found, with_sinks_at_both_ends(*qkv, 40))
    for text in (slice(0, 40), slice(460, 500)):
        torch.testing.assert_close(found[:, :, text], expected[:, :, text])


def test_calls_that_the_sparse_kernel_cannot_take_are_torchs_own(qkv):
    query, key, value = qkv
    cases = {
        "fewer tokens than min_tokens (501)": (dict(min_tokens=501), qkv, {}),
        "keys from another sequence": ({}, (query, key[:, :, :77], value[:, :, :77]), {}),
        "its layer in dense_layers": (dict(dense_layers=0), qkv, {}),
        "a mask": ({}, qkv, dict(attn_mask=torch.arange(500)[None] < 400)),
        "heads 144 wide": ({}, qkv.repeat(1, 1, 1, 1, 6), {}),
        "only sink tokens": (dict(sink_tokens=250), qkv, {}),
        "too few tokens for sink_start": (dict(sink_start=493, sink_tokens=8), qkv, {}),
        "keys or values of an irregular shape": ({}, (query, key, value[..., :8]), {}),
    }
    for reason, (settings, tensors, arguments) in cases.items():
        output, routes = routed(settings, *tensors, **arguments)
        assert torch.equal(output, dense(*tensors, **arguments)) and routes == Routes(set(), {("sol_attn", reason)})
    assert torch.equal(routed({}, *qkv, is_causal=True)[0], dense(*qkv, is_causal=True))


def test_autocast_applies_to_an_intercepted_call(qkv):
    with torch.autocast("cpu"):
        assert routed({}, qkv[0], *qkv[1:].bfloat16())[0].dtype == torch.bfloat16


class SparseStock(TorchFunctionMode):
    """Makes stock diffusers' long self-attention sparse by the definition, in chosen calls of its denoiser."""

    def __init__(self, tokens, text, dense_calls):
        super().__init__()
        self.tokens, self.text, self.dense_calls = tokens, text, dense_calls
        self.calls, self.layer, self.is_inside = 0, 0, False

    def enter(self, *_):
        self.calls, self.layer, self.is_inside = self.calls + 1, 0, True

    def leave(self, *_):
        self.is_inside = False

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is dense and self.is_inside and self.calls > self.dense_calls:
            query, key, value = args[:3] or (kwargs[name] for name in ("query", "key", "value"))
            if query.shape[2] == key.shape[2] == self.tokens + self.text:
                self.layer += 1
                if self.layer != 2:
                    return with_sinks_at_both_ends(query, key, value, self.text)
        return func(*args, **kwargs or {})


# SD3 and the UNet call torch directly. FLUX has its text first, SD3 last, and the others in cross-attention.
@pytest.mark.parametrize(
    ("family", "size", "tokens", "text", "calls_per_step"),
    [("flux", 384, 576, 32, 1), ("sd3", 384, 576, 96, 1), ("wan21", 256, 512, 0, 2), ("sd", 384, 576, 0, 1)],
)
def test_a_run_is_stock_diffusers_with_sparse_attention(family, size, tokens, text, calls_per_step, folder, tmp_path):
    call = tiny.call_of(family, 2) | dict(height=size, width=size, output_type="latent")
    pipe, mode = own_pipeline(folder(family)), SparseStock(tokens, text, calls_per_step)
    module = pipe.components.get("unet") or pipe.transformer
    for name, weight in module.named_parameters():
        weight.data *= 6 if re.search("to_[qkv]", name) else 1  # as built, some attend almost uniformly
    pipe.save_pretrained(tmp_path)
    exact = pipe(generator=torch.Generator().manual_seed(1), **call)[0]
    with module.register_forward_pre_hook(mode.enter), module.register_forward_hook(mode.leave), mode:
        expected = pipe(generator=torch.Generator().manual_seed(1), **call)[0]
    with load(tmp_path, **sparse(min_tokens=tokens, dense_steps=1, dense_layers=[1])) as engine:
        result = engine.generate(seed=1, diffusers_kwargs=call)
    assert relative_error(result.latents[0], expected) < relative_error(exact, expected) / 30
    assert not [text for text in result.warnings if "never ran" in text]


@pytest.mark.parametrize("family", ["qwenimage", "zimage"])
def test_the_sinks_are_all_tokens_but_the_images(family, folder, monkeypatch):
    others, count = set(), AttentionRouter._sink_tokens

    def counted(router, settings, query):
        others.add(query.shape[2] - (sinks := count(router, settings, query)))
        return sinks

    monkeypatch.setattr(AttentionRouter, "_sink_tokens", counted)
    with load(folder(family), **sparse(**EVERYWHERE)) as engine:
        engine.generate(diffusers_kwargs=tiny.call_of(family, 2))
    assert others == {(64 // 16) ** 2}


def test_a_run_without_a_sparse_call_is_stock_and_says_why(sparse_demo, demo):
    expected = arrays(demo.generate(**QUICK))
    for settings, reason in [
        ({}, "each attention call had fewer tokens than min_tokens (400)"),
        (dict(min_tokens=1, dense_steps=3), "no step was computed after the dense_steps"),
    ]:
        result = sparse_demo.generate(**QUICK, accelerators={"sol_attn": settings})
        assert same(arrays(result), expected)
        assert result.warnings == [f"attention_backend: sol_attn never ran, as {reason}"]


def test_a_fifth_of_the_steps_is_dense_by_default(sparse_demo, sparse_rows):
    assert not sparse_demo.generate(**LONG | dict(num_inference_steps=6)).warnings
    assert sparse_rows == [1] * 4 * 2


def test_a_batch_has_only_calls_that_are_routed_alike(sparse_demo, sparse_rows):
    requests = [LONG | dict(seed=n, accelerators={"sol_attn": dict(dense_steps=s)}) for n, s in enumerate((1, 2, 2))]
    with sparse_demo._executor.batch_builder.forcing_size(3):
        results = [job.result() for job in together(sparse_demo, requests)]
    assert sum(sparse_rows) == 2 * (2 + 1 + 1) and max(sparse_rows) > 1
    for request, result in zip(requests, results, strict=True):
        assert relative_error(result.latents[0], sparse_demo.generate(**request).latents[0]) < 1e-4
        assert not result.warnings


def test_prompts_are_not_padded_for_a_batch_as_the_mask_would_make_it_dense(folder, sparse_rows):
    call = tiny.call_of("qwenimage", 2) | dict(true_cfg_scale=1, negative_prompt=None)
    requests = [dict(seed=1, diffusers_kwargs=call | dict(prompt=prompt)) for prompt in ("a fox", "a red fox")]
    with load(folder("qwenimage"), **sparse(**EVERYWHERE, sink_tokens=0)) as engine:
        sparse_rows.clear()
        with engine._executor.batch_builder.forcing_size(2):
            for job in together(engine, requests):
                job.result()
    assert sparse_rows == [1] * 2 * 2 * tiny.DEPTH


@pytest.mark.long
@pytest.mark.parametrize("option", [dict(enable_torch_compile=True), dict(performance_mode="speed")])
def test_one_compiled_graph_serves_dense_and_sparse_steps(option, folder, monkeypatch):
    counts, settings = Counter(), sparse(min_tokens=512, dense_steps=2, dense_layers=[1])
    monkeypatch.setattr(compiler, "build", counting_build(counts))
    monkeypatch.setattr(autotune, "_MIN_SPEEDUP", 0)  # the last correct candidate is chosen
    call = tiny.call_of("wan21", 3) | dict(height=256, width=256, output_type="latent")
    requests = [dict(seed=1, diffusers_kwargs=call, accelerators={"sol_attn": dict(tau=tau)}) for tau in (-100, 1)]
    with load(folder("wan21"), **settings) as plain:
        exact, expected = (plain.generate(**request).latents[0] for request in requests)
    warmup = dict(diffusers_kwargs=call | dict(num_inference_steps=2))
    for _ in range(2):  # the second start loads the stored graphs
        with load(folder("wan21"), **settings, **option, warmup_request=warmup, batching_max_size=1) as engine:
            before = counts.copy()
            found = [engine.generate(**request).latents[0] for request in requests]
            assert not engine.stats()["compiling"]
        assert counts["built"] == before["built"] and counts["run"] > before["run"]
        assert max(map(relative_error, found, (exact, expected))) < relative_error(exact, expected) / 30


@pytest.mark.long
def test_checking_a_graph_in_a_sparse_step_changes_no_layers_kernel(folder, monkeypatch):
    counts, settings = Counter(), sparse(min_tokens=512, dense_steps=0, dense_layers=[0])
    monkeypatch.setattr(compiler, "build", counting_build(counts))
    monkeypatch.setattr(background, "_WORKER", "traced_graphs")
    call = tiny.call_of("wan21", 2) | dict(height=256, width=256, output_type="latent")
    other = dict(seed=1, diffusers_kwargs=call | dict(max_sequence_length=1))  # a size of 1 needs its own graph
    with load(folder("wan21"), **settings) as plain:
        expected = plain.generate(**other).latents[0]
        exact = plain.generate(**other, accelerators={"sol_attn": dict(tau=-100)}).latents[0]
    options = dict(enable_torch_compile=True, warmup_request=dict(diffusers_kwargs=call), batching_max_size=1)
    with load(folder("wan21"), **settings, **options) as engine:
        engine.generate(**other)
        assert engine.stats()["compiling"]
        finish_compiling(engine)
        before, found = counts["run"], engine.generate(**other).latents[0]
    assert counts["run"] - before >= 2 * 2 * tiny.DEPTH
    assert relative_error(found, expected) < relative_error(exact, expected) / 30


@pytest.mark.slow
def test_real_compiled_code_reads_the_output_of_either_kernel(qkv):
    def attend(query, key, value):
        return torch.nn.functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2) + 1

    layer = torch.nn.Module()
    layer.forward = compiler.compile_forward(attend, dynamic=True)
    for settings, expected in [(None, dense(*qkv)), (SparseSettings.parse(EVERYWHERE), by_definition(*qkv))]:
        with AttentionRouter(AttentionKernels(settings), 10**6, Routes()).applied(layer):
            torch.testing.assert_close(layer(*qkv), expected.transpose(1, 2).flatten(2) + 1)


@pytest.mark.long
def test_dense_and_sparse_calls_have_cuda_graphs_of_their_own(folder, monkeypatch):
    states = []

    def replay(self, args, kwargs, state, run):
        states.append(state)
        return self._module(*args, **kwargs)

    monkeypatch.setattr(compiler, "build", lambda graph, inputs: graph)
    monkeypatch.setattr(denoiser.AutotunedDenoiser, "__call__", replay)
    with load(folder("flux"), **sparse(dense_steps=2), performance_mode="speed", batching_max_size=1) as engine:
        states.clear()
        engine.generate(diffusers_kwargs=tiny.CALLS["flux"])
    assert None not in states and states[0] == states[1] != states[2] == states[3]


@pytest.mark.long
def test_other_ranks_use_the_same_kernels(sparse_demo, demo):
    request = LONG | dict(true_cfg_scale=3, negative_prompt="", num_inference_steps=2)
    expected, exact = (engine.generate(**request).latents[0] for engine in (sparse_demo, demo))
    with load("demo", **sparse(min_tokens=400, dense_layers="0-13"), enable_cfg_parallel=True) as engine:
        result = engine.generate(**request)
    assert relative_error(result.latents[0], expected) < relative_error(exact, expected) / 30 and not result.warnings


@pytest.mark.long
def test_a_plan_is_fitted_with_the_backend_and_other_engines_are_warned(demo, sparse_rows):
    call = dict(prompt=[PROMPT, "a small blue cross on grass"], num_inference_steps=6, true_cfg_scale=1)
    with load("demo", **sparse(min_tokens=1, dense_layers="0-14")) as engine:
        sparse_rows.clear()
        resolved = engine.processor.admit(call | dict(prompt=PROMPT, seed=0))
        engine.submit_work(functools.partial(record, resolved, engine.processor.accelerators)).result()
        assert len(sparse_rows) == 4
        plan = quick_plan(engine, **call)
        assert not engine.generate(**call, cache_plan=plan).warnings
    assert "fitted for attention_backend sol_attn" in demo.generate(**call, cache_plan=plan).warnings[0]


def test_sglangs_settings_are_taken_and_an_output_records_them(cli):
    config = dict(tau=1.5, thresh_type="diag", kv_splits="auto", dense_backend="fa", sink_tokens=8, sink_start=0)
    config |= dict(dense_steps=1, dense_layers="0,1,3-15", min_tokens=1)
    flags = "--attention-backend", "sol_attn", "--attention-backend-config", json.dumps(config)
    run = cli(*GENERATE, "--prompt", PROMPT, *flags, "--output-file-path", "a.png")
    assert run.status == 0 and "never ran" not in run.err
    assert read_record(Path("a.png"))["attention_backend_config"] == config


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (sparse(tua=1), "attention_backend_config: tua: no such option; did you mean tau"),
        (sparse(dense_layers="3-1"), "attention_backend_config: dense_layers: should be numbers and ranges"),
        (sparse(dense_steps=-1), "attention_backend_config: dense_steps: should be greater"),
        (sparse(thresh_type="exact"), "attention_backend_config: thresh_type: should be 'diag'"),
        (sparse(dense_backend="sage_attn"), "attention_backend_config: dense_backend: should be"),
        (dict(attention_backend_config=dict(tau=1)), "attention_backend_config: only sol_attn has settings"),
        (dict(accelerators={"sol_attn": {}}), "accelerators: sol_attn needs a model loaded with"),
        (sparse() | dict(accelerators={"sol_attn": dict(tau="x")}), "accelerators: sol_attn: tau: should be"),
        (sparse() | dict(accelerators={"sol_attn": dict(dense_backend="fa")}), "dense_backend: is chosen when loading"),
        (sparse() | dict(ulysses_degree=3), "sol_attn cannot divide a sequence"),
        (dict(attention_backend="int8_attention"), "attention_backend: int8_attention does not run on cpu"),
        (sparse(dense_backend="int8_attention"), "attention_backend: int8_attention does not run on cpu"),
    ],
)
def test_refusals_come_before_weights_load(options, message, monkeypatch):
    monkeypatch.setattr("diffusers.FluxPipeline.from_pretrained", None)
    with pytest.raises(RequestError, match=message):
        load("demo", **options)


def test_a_kernel_with_wrong_values_is_refused(monkeypatch):
    monkeypatch.setattr(comfy_kitchen, "sol_attn", lambda q, k, v, **_: v)
    with pytest.raises(ModelError, match="sol_attn gives wrong values on cpu"):
        load("demo", **sparse())


@pytest.fixture
def gpu_kernels(simulated_gpu, monkeypatch):
    """Have comfy-kitchen report its kernels as available on the simulated GPU, after checking the refusal without."""
    with pytest.raises(RequestError, match="sol_attn does not run on cuda"):  # the eager form would be slow
        Engine.from_pretrained("demo", device="cuda", **sparse())
    monkeypatch.setattr(comfy_kitchen, "int8_attention_is_available", lambda device: True)
    monkeypatch.setattr(comfy_kitchen, "sol_attn_is_available", lambda device, width=128: width == 128)
    monkeypatch.setattr(kernels, "has_gpu_kernels", lambda: True)


@pytest.mark.gpu
def test_impasto_check_notices_a_kernel_that_is_wrong_only_when_sparse(gpu_kernels, tmp_path, monkeypatch):
    trials, kernel = Trials(torch.device("cuda", 0), tmp_path), comfy_kitchen.sol_attn
    names = "sparse-attention", "sparse-attention-long"
    assert [trials.run(FEATURES[name]).result for name in names] == ["ok", "ok"]
    monkeypatch.setattr(comfy_kitchen, "sol_attn", lambda q, *args, **kw: kernel(q, *args, **kw, tail=q.is_cpu))
    assert [trials.run(FEATURES[name]).result for name in names] == ["ok", "FAILED"]


@pytest.mark.gpu
def test_the_wiring_of_both_kernels_on_a_gpu(gpu_kernels, folder, sparse_rows, monkeypatch):
    keys = []

    def int8_attention(q, k, v, *, scale, attn_mask):
        keys.append(k.shape[2])
        return dense(q, k, v, attn_mask, scale=scale)

    monkeypatch.setattr(comfy_kitchen, "int8_attention", int8_attention)
    outputs, counts = [], []
    both = sparse(min_tokens=1, dense_steps=1, dense_layers=[0], dense_backend="int8_attention", tau=-100)
    for options in ({}, dict(attention_backend="int8_attention"), both):
        with Engine.from_pretrained(folder("wan21"), device="cuda", dit_precision="fp32", **options) as engine:
            keys.clear(), sparse_rows.clear()
            result = engine.generate(seed=1, diffusers_kwargs=tiny.call_of("wan21", 2) | dict(height=96))
        assert not result.warnings
        outputs.append(arrays(result)), counts.append((len(keys), len(sparse_rows)))
    attentions, long = 4 * 2 * tiny.DEPTH, 2 * (tiny.DEPTH - 1)  # two steps of two calls, with self and cross
    assert counts == [(0, 0), (attentions, 0), (attentions - long, long)]
    assert same(outputs[1], outputs[0]) and psnr(outputs[2], outputs[0]) > 50


@pytest.mark.gpu
@pytest.mark.real_gpu("these are comfy-kitchen's CUDA kernels")
@pytest.mark.parametrize("width", [40, 64, 128])
def test_the_cuda_kernels_agree_with_their_definitions(width, cuda):
    generator = torch.Generator().manual_seed(0)
    blocks = torch.randn(3, 2, 2, 16, 1, width, generator=generator)  # so that the choice of blocks is seldom close
    qkv = (0.5 * blocks + torch.randn(3, 2, 2, 16, 64, width, generator=generator)).flatten(3, 4)[:, :, :, :1000]
    qkv = qkv.bfloat16().float()
    on_gpu, mask = qkv.to("cuda", torch.bfloat16), torch.arange(1000)[None] < 900
    assert kernels.is_available("sol_attn", on_gpu.device) and kernels.is_available("int8_attention", on_gpu.device)
    expected = with_sinks_at_both_ends(*qkv, 40)
    assert relative_error(routed({}, *on_gpu, latent_tokens=2 * 960)[0], expected) < 0.1
    assert relative_error(kernels.int8_attention(*on_gpu, None, None), dense(*qkv)) < 0.05
    assert relative_error(kernels.int8_attention(*on_gpu, mask.cuda(), 0.05), dense(*qkv, mask, scale=0.05)) < 0.05


@pytest.mark.gpu
@pytest.mark.real_gpu("it compiles CUDA kernels, and captures them")
@pytest.mark.parametrize("options", [sparse(min_tokens=1), dict(attention_backend="int8_attention")])
def test_the_speed_mode_keeps_a_backends_output(options, cuda):
    request = QUICK | dict(num_inference_steps=20)
    with (
        Engine.from_pretrained("demo", device="cuda", **options) as plain,
        Engine.from_pretrained("demo", device="cuda", performance_mode="speed", **options) as fast,
    ):
        expected = plain.generate(**request).images[0]
        for result in (fast.generate(**request), fast.generate(**request)):
            assert psnr(result.images[0], expected) > 35 and not result.warnings
