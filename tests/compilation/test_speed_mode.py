"""Tests of `performance_mode="speed"`. Only the slow one builds real kernels.

The others run each traced graph as it is, or trace nothing if they test only speculative CFG batching. Autotuning
always chooses the last correct variant, and batching always counts as faster, so that no test depends on timings.
"""

import functools
import itertools
import math
import shutil
import threading
import time
from collections import Counter

import diffusers
import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from resuming import attempt

from impasto import CancelledError, ImpastoError, ImpastoWarning, RequestError
from impasto.accelerators.forecast.plan import Plan, Score
from impasto.compilation import autotune, background, compiler, denoiser, shapes
from impasto.compilation.cache import cache_folder
from impasto.engine import warmup
from impasto.utils.blocks import repeated_blocks

import tiny
from batch_times import assume_large_batches_pay
from helpers import (
    GENERATE,
    PROMPT,
    STANDARD_CALL,
    Gate,
    arrays,
    close,
    error_line,
    psnr,
    stock,
    stock_pipeline,
    together,
    watching,
)
from loading import counting_build, finish_compiling, load, made, own_pipeline, write_lora
from serving import Server, image_of

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore::impasto.ImpastoWarning")]

CALL = STANDARD_CALL | dict(prompt=PROMPT, num_inference_steps=6, height=32, width=32)
WAN = tiny.WAN | dict(height=32, width=32)
CACHE = dict(residual_diff_threshold=1, max_warmup_steps=1, max_continuous_cached_steps=2)
COUNTS = ("denoiser_calls_total", "denoiser_calls_computed", "blocks_total", "blocks_computed", "steps_skipped")
BUILD, MIN_SPEEDUP = compiler.build, autotune._MIN_SPEEDUP


@pytest.fixture(scope="module", autouse=True)
def graphs(tmp_path_factory):
    """Counts the graphs that are built, and their runs."""
    counts = Counter()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))
        patch.setattr(compiler, "build", counting_build(counts))
        patch.setattr(background, "_WORKER", "traced_graphs")
        patch.setattr(autotune, "_MIN_SPEEDUP", 0)
        patch.setattr(autotune, "_ROUNDS", range(1, 1))
        patch.setattr(denoiser, "_SHORT_CALL", math.inf)
        patch.setattr(shapes, "_MAX_SLOWDOWN", math.inf)
        assume_large_batches_pay(patch)
        torch.compiler.reset()
        yield counts
    torch.compiler.reset()


@pytest.fixture
def untraced():
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.fixture(scope="module")
def shared():
    with torch.compiler.set_stance("force_eager"):
        engine = load_speed("demo", CALL)
    with engine:
        yield engine


@pytest.fixture
def speed_demo(shared, untraced):
    """The demo in the speed mode, with nothing traced."""
    return shared


@pytest.fixture(scope="module")
def expected(folder):
    return functools.partial(stock, stock_pipeline(folder("demo")), 1)


def load_speed(path, call, **options):
    """Load an engine in the speed mode, warmed up with two steps of `call`."""
    return load(path, performance_mode="speed", warmup_request=call | dict(num_inference_steps=2), **options)


def batches_of(engine, **request):
    """Return a request's result, and the number of batches of each size that it ran."""
    before = Counter(engine.stats()["batch_sizes"])
    result = engine.generate(seed=1, **request)
    return result, Counter(engine.stats()["batch_sizes"]) - before


def counts_of(result):
    return {key: result.metrics[key] for key in COUNTS}


def autotune_results(engine, name):
    found = [entry for entry in engine.stats()["speed"] if entry["what"].startswith(name) and entry["ms"]]
    assert found
    return found


@pytest.mark.parametrize(
    ("family", "batches"),
    [
        ("wan21", {1: 2, 2: 3}),
        ("wan22", {1: 4, 2: 2}),  # each transformer's first step is not batched
        ("qwenimage", {1: 2, 2: 3}),  # its negative prompt is shorter
        ("ltx2", {1: 12}),  # its calls differ in boolean arguments
        ("sd", {1: 4}),  # the pipeline batches CFG itself
        ("sd-pag", {1: 4}),
    ],
)
def test_families_match_stock(family, batches, untraced, folder, engine):
    call = tiny.CALLS[family]
    with load_speed(
        folder(family), {key: call[key] for key in ("height", "width", "num_frames") if key in call}
    ) as ours:
        result, sizes = batches_of(ours, diffusers_kwargs=call)
    assert close(arrays(result), stock(stock_pipeline(folder(family)), 1, **call))
    assert counts_of(result) == counts_of(engine(family).generate(diffusers_kwargs=call))
    assert sum(size * count for size, count in sizes.items()) == result.metrics["denoiser_calls_computed"]
    assert sizes == batches


def test_cfg_calls_share_a_batch_from_the_second_step(speed_demo, expected):
    with watching(speed_demo) as calls:
        result = speed_demo.generate(seed=1, **CALL)
    assert [len(call["hidden_states"]) for call in calls] == [1, 1, 2, 2, 2, 2, 2]
    assert close(arrays(result), expected(**CALL))
    assert result.metrics["denoiser_calls_total"] == result.metrics["denoiser_calls_computed"] == 12
    assert result.model["performance_mode"] == "speed"


def test_a_job_resumes_between_a_call_and_its_speculative_one(speed_demo):
    request = CALL | dict(seed=1)
    whole = attempt(speed_demo, request)
    again = attempt(speed_demo, request, whole.first(5))
    assert close(arrays(again.result), arrays(whole.result))
    assert (again.metric("denoiser_calls_restored"), len(again.entries[0])) == (5, 12)


def test_a_dropped_cfg_branch_is_not_speculated(speed_demo, demo):
    request = CALL | dict(seed=1, accelerators={"cfg_truncation": {"after": 0.5}})
    with watching(speed_demo) as calls:
        result = speed_demo.generate(**request)
    assert [len(call["hidden_states"]) for call in calls] == [1, 1, 2, 2, 1, 1, 1]
    assert close(arrays(result), arrays(demo.generate(**request)))


@pytest.mark.parametrize("option", [dict(performance_mode="speed"), dict(enable_torch_compile=True)], ids=str)
def test_a_compiled_model_takes_a_cfg_batch_that_is_cut(option, graphs, folder, engine):
    call, truncation = tiny.CALLS["sd3"], dict(accelerators={"cfg_truncation": {"after": 0.5}})
    with load(folder("sd3"), warmup_request=call, batching_max_size=1, **option) as compiled:
        before = graphs["run"]
        result = compiled.generate(seed=1, **call, **truncation)
    assert close(arrays(result), made(engine("sd3"), "sd3", **truncation)) and graphs["run"] > before
    assert 4 * result.metrics["blocks_computed"] == 3 * result.metrics["blocks_total"]


def test_a_step_is_charged_for_its_whole_batch_once(speed_demo):
    """The sleep is a lower bound on the time, however busy the machine is."""
    with watching(speed_demo, lambda count: time.sleep(0.03)):
        metrics = speed_demo.generate(**CALL).metrics
    assert len(metrics["steps"]) == 6 and min(metrics["steps"]) >= 30
    assert sum(metrics["stages"].values()) <= metrics["total_duration_ms"]


def test_with_batching_off_no_call_is_speculated(untraced, expected):
    with load_speed("demo", CALL, batching_max_size=1) as engine:
        result, sizes = batches_of(engine, **CALL)
    assert sizes == {1: 12}
    assert close(arrays(result), expected(**CALL))


def changing(steps, change):
    def callback(pipe, step, timestep, tensors):
        return change(pipe, tensors) or {} if step in steps else {}

    return dict(callback_on_step_end=callback, callback_on_step_end_tensor_inputs=NAMES)


def scale_in_place(pipe, tensors):
    tensors["negative_prompt_embeds"].mul_(-2)


NAMES = ["prompt_embeds", "negative_prompt_embeds"]
CHANGES = {
    # The steps at which to change, the change, and the number of speculative calls that are wasted.
    "new negative": ([2], lambda pipe, tensors: {NAMES[1]: -2 * tensors[NAMES[1]]}, 1),
    "new positive": ([2], lambda pipe, tensors: {NAMES[0]: -2 * tensors[NAMES[0]]}, 0),
    "in place": ([2], scale_in_place, 0),
    "shorter": ([2], lambda pipe, tensors: {NAMES[1]: tensors[NAMES[1]][:, :5]}, 1),
    "every step": (range(8), lambda pipe, tensors: {NAMES[1]: tensors[NAMES[1]].roll(1, -1)}, 3),
    "guidance stops": ([2], lambda pipe, tensors: setattr(pipe, "_guidance_scale", 1), 1),
}


@pytest.fixture(scope="module")
def video(folder):
    with torch.compiler.set_stance("force_eager"):
        engine = load_speed(folder("wan21"), WAN)
    with engine:
        yield engine


@pytest.mark.parametrize("change", CHANGES)
def test_a_wrong_speculative_call_is_dropped(change, video, untraced, folder):
    steps, function, wasted = CHANGES[change]
    plain = WAN | dict(num_inference_steps=8)
    call, pipe = plain | changing(steps, function), stock_pipeline(folder("wan21"))
    result, sizes = batches_of(video, diffusers_kwargs=call)
    theirs = stock(pipe, 1, **call)
    assert close(arrays(result), theirs)
    assert not close(arrays(video.generate(seed=1, **plain)), theirs)
    assert sum(size * count for size, count in sizes.items()) == result.metrics["denoiser_calls_computed"] + wasted


def test_a_guider_that_hooks_the_blocks_between_calls(untraced, folder):
    """The guider's third call has the first one's arguments, and a different output."""
    family, call = "wan21-modular", WAN
    guider = diffusers.SkipLayerGuidance(skip_layer_config=diffusers.LayerSkipConfig([1]), skip_layer_guidance_stop=1.0)
    with load(folder(family)) as plain, load_speed(folder(family), call, dit_cpu_offload=True) as ours:
        unguided = arrays(ours.generate(seed=1, **call))
        for engine in (plain, ours):
            engine._model.pipeline.guider = guider
        found, wanted = (arrays(engine.generate(seed=1, **call)) for engine in (ours, plain))
    assert close(found, wanted) and not close(unguided, wanted)


def test_a_speculative_call_that_fails_does_not_fail_its_job(speed_demo, expected):
    def refuse_pairs(count):
        if len(calls[-1]["hidden_states"]) > 1:
            raise torch.OutOfMemoryError

    call = CALL | dict(height=48)  # a size that no other test uses, since the engine remembers the failure
    with watching(speed_demo, refuse_pairs) as calls:
        result = speed_demo.generate(seed=1, **call)
    assert close(arrays(result), expected(**call))
    assert sum(len(call["hidden_states"]) > 1 for call in calls) == 1


def test_skipped_steps_and_blocks_are_those_of_the_manual_mode(speed_demo, demo, tmp_path):
    call = CALL | dict(num_inference_steps=12)
    plan = tmp_path / "plan.json"
    target = demo.processor.target(demo.processor.admit(call))
    score = Score(samples=4, cut=3, speed=2.5, mean_psnr=31, worst_psnr=29)
    Plan(fitted_for=target, steps=12, first_loop=12, computed=[0, 1, 5, 9], score=score).save(plan)
    unfitted = dict(speedup=2, num_inference_steps=16)
    for caching, pairs in [(unfitted, True), (dict(cache_plan=plan), True), (dict(cache_config=CACHE), False)]:
        result, sizes = batches_of(speed_demo, **call | caching)
        manual = demo.generate(seed=1, **call | caching)
        assert close(arrays(result), arrays(manual))
        assert counts_of(result) == counts_of(manual) and result.metrics["steps_skipped"] != [[]]
        computed = result.metrics["denoiser_calls_computed"]
        assert sizes == ({1: 2, 2: computed / 2 - 1} if pairs else {1: computed})


def test_concurrent_requests_get_their_own_speculative_calls(speed_demo, folder):
    calls = [
        CALL | dict(prompt=f"a {colour} ring on water", negative_prompt=negative, num_inference_steps=4 + i)
        for i, (colour, negative) in enumerate([("red", ""), ("blue", "sand"), ("pink", "a cross")])
    ]
    calls += [CALL | dict(true_cfg_scale=1.0), CALL | dict(width=16)]
    jobs = together(speed_demo, [call | dict(seed=seed) for seed, call in enumerate(calls)])
    for seed, (call, job) in enumerate(zip(calls, jobs, strict=True)):
        assert close(arrays(job.result()), stock(stock_pipeline(folder("demo")), seed, **call))
    assert max(speed_demo.stats()["batch_sizes"]) >= 6


def test_a_cancel_in_a_shared_batch_spares_the_other_job(speed_demo, expected):
    gate = Gate(4)
    with watching(speed_demo, gate) as calls:
        cancelled, kept = together(speed_demo, [CALL | dict(seed=2, prompt="a blue cross"), CALL | dict(seed=1)])
        assert gate.reached.wait(60)
        cancelled.cancel()
        gate.opened.set()
        assert close(arrays(kept.result()), expected(**CALL))
    with pytest.raises(CancelledError):
        cancelled.result()
    assert [len(call["hidden_states"]) for call in calls[3:]] == [4, 2, 2, 2]


def test_compiled_whole_at_the_warm_ups_size_and_by_blocks_at_others(graphs, folder, engine):
    pipe, other = stock_pipeline(folder("wan21")), WAN | dict(width=48, max_sequence_length=20)
    with load_speed(folder("wan21"), WAN, batching_max_size=2) as ours:
        assert {entry["chosen"] for entry in autotune_results(ours, "transformer")} == {"compiled whole"}
        tuned, built = ours.stats()["speed"], graphs["built"]
        for _ in range(2):
            graphs["run"] = 0
            assert close(arrays(ours.generate(seed=1, **WAN)), stock(pipe, 1, **WAN))
            assert (graphs["built"], graphs["run"]) == (built, 5)
            ours.sleep()
            ours.wake_up()

        assert close(arrays(ours.generate(seed=1, **other)), stock(pipe, 1, **other))
        assert graphs["run"] == 5 + 5 * tiny.DEPTH
        graphs["run"] = 0
        cached, manual = (each.generate(seed=1, **other, cache_config=CACHE) for each in (ours, engine("wan21")))
        assert close(arrays(cached), arrays(manual)) and counts_of(cached) == counts_of(manual)
        assert graphs["run"] == cached.metrics["blocks_computed"] < cached.metrics["blocks_total"]
        assert ours.stats()["speed"] == tuned


def test_a_second_start_reuses_the_choices_and_graphs(graphs, folder, monkeypatch):
    def start(call=WAN, **options):
        built, graphs["run"] = graphs["built"], 0
        with load_speed(folder("wan21"), call, batching_max_size=1, **options) as engine:
            stats, graphs["run"] = engine.stats(), 0
            assert close(arrays(engine.generate(seed=1, **call)), stock(stock_pipeline(folder("wan21")), 1, **call))
            assert graphs["run"] == 8 * tiny.DEPTH and not engine.stats()["compiling"]
        return [entry for entry in stats["speed"] if entry["ms"]], stats["batch_sizes"], graphs["built"] - built

    monkeypatch.setattr(denoiser, "_SHORT_CALL", 0)  # as for a large model
    monkeypatch.setattr(denoiser, "_MIN_BLOCKS_SHARE", 0)
    first, calls, built = start()
    assert calls and built and not any(entry["cached"] for entry in first)
    assert start() == ([entry | {"cached": True} for entry in first], {}, 0)

    other, calls, built = start(WAN | dict(width=48))
    assert calls and not built and not any(entry["cached"] for entry in other)
    shutil.rmtree(cache_folder() / "graphs")
    again, calls, built = start()
    assert calls and built and all(entry["cached"] for entry in again)


def test_batches_are_compiled_in_the_warm_up_though_the_default_size_is_too_slow_to_batch(graphs, folder, monkeypatch):
    monkeypatch.setattr(denoiser, "_SHORT_CALL", 0)
    monkeypatch.setattr(denoiser.AutotunedDenoiser, "longest_call", 4)
    monkeypatch.setattr(warmup, "_SIDE_STEP", 16)
    with load("demo", performance_mode="speed") as engine:
        _, batches = batches_of(engine, **CALL, num_outputs_per_prompt=2)
        assert max(batches) == 4 and engine._model.compiler.misses == 0


def test_choices_that_were_timed_on_a_busy_machine_are_not_kept(untraced, monkeypatch, caplog):
    def are_cached():
        with load_speed("demo", CALL, batching_max_size=1) as engine:
            return {entry["cached"] for entry in autotune_results(engine, "transformer")}

    monkeypatch.setattr(shapes, "_MAX_SLOWDOWN", 3)
    with monkeypatch.context() as patch:
        patch.setattr("impasto.compilation.timing._clock", functools.partial(next, itertools.count(step=1000)))
        assert are_cached() == {False} and "autotuned on a busy machine" in caplog.text
    monkeypatch.setattr(shapes, "_MAX_SLOWDOWN", math.inf)
    assert [are_cached(), are_cached()] == [{False}, {True}]


def test_a_new_size_is_tuned_in_the_background_once_it_recurs(graphs, folder):
    def runs_of(call):
        graphs["run"] = 0
        assert close(arrays(engine.generate(seed=1, **call)), stock(stock_pipeline(folder("flux")), 1, **call))
        return graphs["run"]

    call = dict(prompt=PROMPT, height=32, width=32, max_sequence_length=8, num_inference_steps=3)
    with load_speed(folder("flux"), call, batching_max_size=1) as engine:
        other, built, tuned = call | dict(width=48), graphs["built"], engine.stats()["speed"]
        blocks = len(repeated_blocks(engine._model.denoisers[0]))
        assert [runs_of(other), runs_of(other), engine.stats()["compiling"]] == [3 * blocks, 3 * blocks, 0]
        assert runs_of(other) == 2 * blocks and engine.stats()["compiling"] == 2  # the denoiser and the decoder
        finish_compiling(engine)
        runs_of(other)
        assert runs_of(other) == runs_of(call) == 3 + 1 and graphs["built"] == built
        new = [entry for entry in engine.stats()["speed"] if entry not in tuned]
        assert [entry["chosen"] for entry in new] == ["compiled whole", "compiled"]

        for _ in range(3):
            runs_of(call | dict(width=16))
        child = psutil.Process(engine._model.compiler.background._process.pid)
    child.wait(60)


def test_a_compiled_decoder_serves_the_warm_ups_size_alone(graphs, expected, monkeypatch):
    monkeypatch.setattr(denoiser.AutotunedDenoiser, "_variants_to_try", lambda self, seconds: [denoiser.STOCK])
    with load_speed("demo", CALL, batching_max_size=1) as engine:
        for call, runs in [(CALL, 1), (CALL | dict(width=16), 0)]:
            graphs["run"] = 0
            assert close(arrays(engine.generate(seed=1, **call)), expected(**call))
            assert graphs["run"] == runs


def test_a_unet_compiles_when_told_to_whatever_the_timings(graphs, folder, monkeypatch):
    monkeypatch.setattr(autotune, "_MIN_SPEEDUP", math.inf)
    options = dict(enable_torch_compile=True, batching_max_size=1, vae_cpu_offload=True)
    with load_speed(folder("sd"), tiny.CALLS["sd"], **options) as engine:
        graphs["run"] = 0
        assert close(made(engine, "sd"), stock(stock_pipeline(folder("sd")), 1, **tiny.CALLS["sd"]))
        assert autotune_results(engine, "unet")[0]["chosen"].startswith("compiled")
    assert graphs["run"] >= 4


def test_an_offloaded_denoiser_with_no_repeated_blocks_compiles_when_told_to(graphs, folder):
    options = dict(enable_torch_compile=True, batching_max_size=1, dit_cpu_offload=True, vae_cpu_offload=True)
    with load_speed(folder("sd3"), tiny.CALLS["sd3"], **options) as engine:
        built, graphs["run"] = graphs["built"], 0
        assert close(made(engine, "sd3"), stock(stock_pipeline(folder("sd3")), 1, **tiny.CALLS["sd3"]))
    assert graphs["run"] >= 4 and graphs["built"] == built


@pytest.mark.parametrize("offload", ["dit_cpu_offload", "dit_layerwise_offload"])
@pytest.mark.parametrize("must_compile", [False, True])
@pytest.mark.parametrize("family", ["sd3", "sd", "flux"])
def test_compiling_and_offload_run_together_or_are_refused_by_name(family, must_compile, offload, untraced, folder):
    options, call = {"enable_torch_compile": must_compile, offload: True}, tiny.CALLS[family]
    if (family, must_compile, offload) == ("sd3", True, "dit_layerwise_offload"):
        with pytest.raises(RequestError, match=r"enable_torch_compile: .* rules out dit_layerwise_offload"):
            load_speed(folder(family), call, **options)
        return
    with load_speed(folder(family), call, **options) as engine:
        assert close(made(engine, family), stock(stock_pipeline(folder(family)), 1, **call))


def test_compiled_blocks_with_offload_and_loras(graphs, folder, tmp_path):
    path, call = folder("wan21"), WAN
    pipe = own_pipeline(path)
    known, unknown, second = (write_lora(tmp_path / f"{seed}.safetensors", pipe, seed) for seed in range(3))
    wanted = [stock(pipe, 1, **call)]
    pipe.load_lora_weights(known)
    wanted += [stock(pipe, 1, **call, attention_kwargs=dict(scale=scale)) for scale in (1, 0.3)]
    loras = dict(lora_path=[known, second], lora_scale=[1, 0])  # a lone one would be merged
    with load_speed(path, call, **loras, dit_layerwise_offload=True, vae_cpu_offload=True) as engine:
        built, graphs["run"] = graphs["built"], 0
        jobs = together(engine, [call | dict(seed=1, lora_path=known, lora_scale=scale) for scale in (0, 1, 0.3)])
        assert all(close(arrays(job.result()), theirs) for job, theirs in zip(jobs, wanted, strict=True))
        assert graphs["built"] == built and graphs["run"] == 3 * 5 * tiny.DEPTH
        with pytest.raises(RequestError, match=r"lora_path: .* drop performance_mode"):
            engine.submit(**call, lora_path=unknown)
    assert not close(wanted[1], wanted[2])


def test_shards_load_in_threads(untraced, folder, tmp_path, monkeypatch):
    def read(*args, **kwargs):
        threads.add(threading.current_thread().name)
        return stock_read(*args, **kwargs)

    pipe, utilities = stock_pipeline(folder("wan21")), diffusers.models.model_loading_utils
    pipe.save_pretrained(tmp_path, max_shard_size="100KB")
    threads, stock_read = set(), utilities.load_state_dict
    monkeypatch.setattr(utilities, "load_state_dict", read)
    monkeypatch.delenv("HF_ENABLE_PARALLEL_LOADING", raising=False)
    with load_speed(tmp_path, WAN, batching_max_size=1) as engine:
        assert close(arrays(engine.generate(seed=1, **WAN)), stock(pipe, 1, **WAN))
    assert any(name.startswith("ThreadPool") for name in threads)
    assert not diffusers.models.modeling_utils.HF_ENABLE_PARALLEL_LOADING


def broken(forward, dynamic):
    def fail(*args, **kwargs):
        raise RuntimeError("no compiler")

    return fail


def skewed(forward, dynamic):
    return lambda *args, **kwargs: torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda output: output * 1.01, forward(*args, **kwargs)
    )


@pytest.mark.parametrize(("variant", "failure"), [(broken, "no compiler"), (skewed, "differs by more than rounding")])
def test_a_failing_variant_is_not_chosen_and_is_reported(variant, failure, expected, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda forward, dynamic, **options: variant(forward, dynamic))
    with pytest.warns(ImpastoWarning, match=f"performance_mode: no compiled .*{failure}") as warned:
        engine = load_speed("demo", CALL)
    with engine:
        for call in (CALL, CALL | dict(height=16)):
            assert close(arrays(engine.generate(seed=1, **call)), expected(**call))
        for entry in autotune_results(engine, ""):
            assert "compiled" not in entry["chosen"] and failure in str(entry["failed"])
    assert {warning.filename for warning in warned if warning.category is ImpastoWarning} <= {load.__code__.co_filename}
    with pytest.raises(ImpastoError, match=f"does not compile .*{failure}.*drop enable_torch_compile"):
        load_speed("demo", CALL, enable_torch_compile=True)


def test_the_simpler_variant_is_chosen_unless_another_is_clearly_faster(monkeypatch):
    monkeypatch.setattr(autotune, "_MIN_SPEEDUP", MIN_SPEEDUP)
    assert autotune.AutotuneResult("", {"stock": 1, "blocks": 0.999, "graph": 1.5}).chosen == "stock"
    assert autotune.AutotuneResult("", {"stock": 1, "blocks": 0.5, "graph": 0.499}).chosen == "blocks"
    assert autotune.AutotuneResult("", {"stock": 1, "blocks": 2, "graph": 0.8}).chosen == "graph"


@pytest.mark.parametrize("value", ["fast", "SPEED", "", True])
def test_a_bad_value_is_refused_before_loading(value, cli, no_weights):
    with pytest.raises(RequestError, match=r"performance_mode: .*speed"):
        load("demo", performance_mode=value)
    assert "performance" in error_line(cli(*GENERATE, "--prompt", PROMPT, "--performance-mode", value))


def test_performance_mode_is_not_a_request_field(demo):
    with pytest.raises(RequestError, match="performance_mode"):
        demo.submit(PROMPT, performance_mode="speed")


def test_the_cli_accepts_the_speed_mode(cli, untraced, expected, tmp_path):
    flags = [word for key, value in CALL.items() for word in ("--" + key.replace("_", "-"), value)]
    run = cli(*GENERATE[:-2], *flags, "--seed", 1, "--performance-mode", "speed")
    assert run.status == 0 and "Loading and compiling" in run.err, run.err
    (file,) = tmp_path.rglob("*.png")
    with Image.open(file) as image:
        assert close([np.asarray(image)], expected(**CALL))
        assert '"performance_mode": "speed"' in str(image.info)


def test_the_server_accepts_the_speed_mode(expected, tmp_path):
    flags = "--performance-mode", "speed", "--warmup-request", '{"height": 16, "width": 16}', "--batching-max-size", 2
    with Server(tmp_path, "demo", *flags, env={"TORCHDYNAMO_DISABLE": "1"}) as server:
        reply = server.client.images.generate(prompt=PROMPT, response_format="b64_json", extra_body=CALL | {"seed": 1})
        assert "transformer on" in server.log
    assert close([np.asarray(image_of(reply.data[0]))], expected(**CALL))


@pytest.mark.slow
def test_real_kernels_match_stock(graphs, expected, monkeypatch):
    monkeypatch.setattr(compiler, "build", BUILD)
    torch.compiler.reset()
    with load_speed("demo", CALL, enable_torch_compile=True) as engine:
        assert all("compiled" in entry["chosen"] and not entry["failed"] for entry in autotune_results(engine, ""))
        for call in (CALL, CALL | dict(height=32, width=48)):
            assert psnr(arrays(engine.generate(seed=1, **call))[0], expected(**call)[0]) > 50
