"""Jobs share denoiser calls, and each still gets its solo result."""

import pytest
import torch

from impasto import GenerationError, RequestError
from impasto.engine.scheduler import RequestScheduler

import tiny
from batch_times import assume_large_batches_pay
from helpers import (
    PROMPT,
    QUICK,
    STANDARD_CALL,
    arrays,
    blocked,
    close,
    same,
    stock,
    stock_pipeline,
    together,
    watching,
)
from loading import load, write_lora

pytestmark = pytest.mark.filterwarnings("ignore::impasto.ImpastoWarning")

UNBATCHED = {
    **dict.fromkeys(("glm", "glm-edit"), "kv_caches"),
    **dict.fromkeys(("qwenimage21", "qwenimage21-edit"), "kv_cache"),
    **dict.fromkeys(("sd-pag", "minimax-h3")),
}
CACHES = [
    dict(residual_diff_threshold=0.1, max_warmup_steps=2),
    dict(residual_diff_threshold=0.25, enable_taylorseer=True, taylorseer_order=2, max_continuous_cached_steps=4),
    dict(residual_diff_threshold=0.15, Fn_compute_blocks=2, Bn_compute_blocks=1),
    dict(residual_diff_threshold=0.05, cache_type="DBPrune"),
]


@pytest.fixture(autouse=True)
def largest_batches(monkeypatch):
    assume_large_batches_pay(monkeypatch)


def batched(engine, requests):
    """The results, and the sizes of the batches that made them."""
    before = engine.stats()["batch_sizes"]
    results = [job.result() for job in together(engine, requests)]
    return results, {size for size, count in engine.stats()["batch_sizes"].items() if count > before.get(size, 0)}


def assert_solo(engine, requests, results):
    for request, result in zip(requests, results, strict=True):
        alone = engine.generate(**request)
        assert close(arrays(result), arrays(alone))
        for key in ("steps_skipped", "blocks_computed", "denoiser_calls_computed"):
            assert result.metrics[key] == alone.metrics[key]


@pytest.mark.parametrize("family", [name for name in tiny.ALL_CALLS if not name.startswith(("ltx23", "wan22-ti2v-"))])
@pytest.mark.long
def test_every_family(family, engine):
    def request(i):
        call = tiny.ALL_CALLS[family] | dict(num_inference_steps=3 + i)
        call |= dict(prompt=call["prompt"] + " runs" * i) if "prompt" in call else {}
        cache = dict(residual_diff_threshold=1, max_warmup_steps=1, max_continuous_cached_steps=i)
        more = dict(cache_config=cache) if i > 1 and family not in tiny.UNETS else {}
        return dict(seed=i, diffusers_kwargs=call, **more)

    requests = [request(0), request(1) | dict(speedup=2), request(2), request(3)]
    results, sizes = batched(engine(family), requests)
    assert_solo(engine(family), requests, results)
    assert (sizes == {1}) == (family in UNBATCHED)
    if reason := UNBATCHED.get(family):
        assert reason in engine(family).stats()["batch_obstacles"][0]


def test_minimax_h3_shares_the_calls_that_are_at_one_timestep(engine):
    requests = [dict(seed=seed, diffusers_kwargs=tiny.ALL_CALLS["minimax-h3"]) for seed in range(3)]
    results, sizes = batched(engine("minimax-h3"), requests)
    assert_solo(engine("minimax-h3"), requests, results)
    assert max(sizes) > 1


def test_sixteen_trained_images_match_stock(demo, folder):
    calls = [
        STANDARD_CALL | dict(prompt=f"a {colour} {shape} on water", num_inference_steps=6 + i, true_cfg_scale=1 + i)
        for i, shape in enumerate(["ring", "square", "cross", "circle"])
        for colour in ("red", "blue", "white", "pink")
    ]
    results, sizes = batched(demo, [call | dict(seed=seed) for seed, call in enumerate(calls)])
    assert max(sizes) >= 8
    for seed, (call, result) in enumerate(zip(calls, results, strict=True)):
        assert close(arrays(result), stock(stock_pipeline(folder("demo")), seed, **call))


def test_each_job_makes_its_own_cache_decisions(demo):
    ways = [*(dict(cache_config=cache) for cache in CACHES), {}, dict(speedup=1.3)]
    requests = [QUICK | dict(seed=i, num_inference_steps=18 + i) | way for i, way in enumerate([*ways, ways[0]])]
    rows = []
    hook = (
        demo._model.denoisers[0]
        .single_transformer_blocks[0]
        .register_forward_hook(lambda block, inputs, output: rows.append(len(output[1])))
    )
    with watching(demo) as calls:
        results, sizes = batched(demo, requests)
    hook.remove()
    assert max(sizes) >= 6
    assert sum(rows) < 0.8 * sum(len(call["hidden_states"]) for call in calls)  # skipped rows are not computed
    assert len({str(result.metrics["steps_skipped"]) for result in results}) >= 6
    assert_solo(demo, requests, results)


@pytest.mark.parametrize(("family", "largest"), [("qwenimage", 4), ("qwenimage-modular", 4), ("ernie", 1)])
def test_prompts_of_other_lengths_with_the_block_cache(family, largest, engine):
    """ERNIE joins its text to the image's tokens, so there only uncached jobs are padded."""
    calls = [tiny.ALL_CALLS[family] | dict(prompt="a fox" + " runs" * i, num_inference_steps=9) for i in range(4)]
    caches = [dict(residual_diff_threshold=1, max_warmup_steps=2, max_continuous_cached_steps=i) for i in range(4)]
    requests = [dict(seed=1, diffusers_kwargs=c, cache_config=cache) for c, cache in zip(calls, caches, strict=True)]
    results, sizes = batched(engine(family), requests)
    assert max(sizes) == largest
    assert_solo(engine(family), requests, results)
    assert max(batched(engine(family), [dict(diffusers_kwargs=call) for call in calls])[1]) == 4


def test_the_outputs_of_one_request_share_batches(demo):
    (result,), sizes = batched(demo, [QUICK | dict(num_outputs_per_prompt=6, num_inference_steps=6)])
    assert max(sizes) == 6
    assert close(arrays(result, 4), arrays(demo.generate(**QUICK | dict(seed=5, num_inference_steps=6))))
    assert sum(result.metrics["stages"].values()) <= result.metrics["total_duration_ms"]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("family", ["flux2", "qwenimage", "flux"])
def test_a_wide_image_never_takes_a_tall_ones_positions(family, precision, folder):
    """These models read the positions of the first row alone."""
    shapes = [(32, 64), (64, 32), (32, 64), (64, 32)]
    requests = [
        tiny.CALLS[family] | dict(seed=i, height=height, width=width, num_inference_steps=2)
        for i, (height, width) in enumerate(shapes)
    ]
    with load(folder(family), dit_precision=precision) as engine:
        if precision == "fp32":
            assert_solo(engine, requests, batched(engine, requests)[0])
        assert max(batched(engine, requests)[1]) == 2


def test_a_denoiser_that_mixes_its_rows_is_found_out(folder):
    requests = [tiny.CALLS["sd"] | dict(seed=i) for i in range(3)]
    with load(folder("sd")) as engine:
        engine._model.denoisers[0].conv_out.register_forward_hook(lambda layer, inputs, out: out - 0.1 * out.mean())
        results, sizes = batched(engine, requests)
        assert sizes == {1}
        assert all(same(arrays(a), arrays(engine.generate(**r))) for a, r in zip(results, requests, strict=True))
        assert "sample" in engine.stats()["batch_obstacles"][0]


def test_runs_with_other_loras_are_not_batched(folder, tmp_path):
    file = write_lora(tmp_path / "x.safetensors", stock_pipeline(folder("flux")), 0)
    ways = [{}, {}, dict(lora_path=file), dict(lora_path=file), dict(lora_path=file, lora_scale=0.5)]
    requests = [tiny.CALLS["flux"] | dict(seed=i, num_inference_steps=8) | way for i, way in enumerate(ways)]
    with load(folder("flux")) as engine:
        results, sizes = batched(engine, requests)
        assert max(sizes) == 2
        assert_solo(engine, requests, results)


def test_a_batch_that_runs_out_of_memory_shrinks(folder):
    """It fails in the last layer, when the block caches have already moved on."""
    requests = [QUICK | dict(seed=i, num_inference_steps=12, cache_config=CACHES[i % 2]) for i in range(8)]
    failures = []

    def exhaust(layer, inputs):
        if len(inputs[0]) > 2:
            failures.append(len(inputs[0]))
            torch.empty(2**60, dtype=torch.uint8)

    with load("demo") as engine:
        engine._model.denoisers[0].proj_out.register_forward_pre_hook(exhaust)
        results, sizes = batched(engine, requests)
        assert max(sizes) == 2 and 0 < len(failures) < 5
        assert_solo(engine, requests, results)


def test_a_job_that_fits_alone_does_not_fail_for_the_others_memory():
    def exhaust(layer, inputs):
        if engine.stats()["active"] > 3:
            failures.append(None)
            raise torch.OutOfMemoryError

    requests, failures = [QUICK | dict(seed=i) for i in range(12)], []
    with load("demo") as engine:
        engine._model.pipeline.vae.decoder.register_forward_pre_hook(exhaust)
        assert_solo(engine, requests, batched(engine, requests)[0])
        first, failures[:] = len(failures), []
        batched(engine, requests)
    assert len(failures) < first


def test_a_trial_holds_only_for_the_processors_that_it_ran_with(folder):
    with load(folder("sd-pag")) as engine:
        for scale in (0, 3, 0):
            requests = [dict(seed=i, diffusers_kwargs=tiny.CALLS["sd-pag"] | dict(pag_scale=scale)) for i in range(3)]
            results, sizes = batched(engine, requests)
            assert_solo(engine, requests, results)
            assert max(sizes) == (1 if scale else 3)


def test_a_job_that_breaks_its_batch_fails_alone(demo):
    def refuse_huge(count):
        if calls[-1]["hidden_states"].abs().max() > 1e5:
            raise RuntimeError("boom")

    requests = [QUICK | dict(seed=i) for i in range(3)]
    batched(demo, requests)
    with watching(demo, refuse_huge) as calls:
        *good, bad = together(demo, [*requests, QUICK | dict(latents=torch.full((1, 64, 32), 1e6))])
        with pytest.raises(GenerationError, match="boom"):
            bad.result()
        assert_solo(demo, requests, [job.result() for job in good])


def test_a_job_that_is_not_finite_spoils_no_other():
    requests = [QUICK | dict(latents=torch.full((1, 64, 32), torch.nan)), *(QUICK | dict(seed=i) for i in range(3))]
    with load("demo") as engine:
        bad, *good = together(engine, requests)
        with pytest.raises(GenerationError, match="not finite"):
            bad.result()
        assert_solo(engine, requests[1:], [job.result() for job in good])
        assert engine.stats()["batch_obstacles"] == [] and max(engine.stats()["batch_sizes"]) > 1


def test_it_can_be_turned_off(folder):
    with load("demo", batching_max_size=1) as engine:
        results, sizes = batched(engine, [STANDARD_CALL | QUICK] * 3)
    assert sizes == {1}
    assert same(arrays(results[2]), stock(stock_pipeline(folder("demo")), **STANDARD_CALL | QUICK))


def test_priority_overtakes_a_queue(monkeypatch):
    ended, charge = [], RequestScheduler.charge
    monkeypatch.setattr(RequestScheduler, "charge", lambda self, tasks, _: charge(self, tasks, 1))  # equally long steps
    with load("demo", batching_max_size=1) as engine:
        with blocked(engine):
            jobs = [engine.submit(**QUICK, priority=priority) for priority in [0] * 10 + [2]]
            for job in jobs:
                job.add_done_callback(ended.append)
        assert all(job.wait(60) for job in jobs)
        assert ended.index(jobs[-1]) < 5
        with pytest.raises(RequestError, match=r"priority: .* 5"):
            engine.submit(PROMPT, priority=6)
