"""The block cache inside a plan's computed steps, against stock diffusers with hooks that do the same by hand."""

import itertools

import pytest

from impasto.accelerators.forecast.plan import Plan, Score
from impasto.tune.block_cache import with_block_cache

import tiny
from helpers import arrays, close, stock
from loading import own_pipeline

pytestmark = pytest.mark.filterwarnings("ignore::impasto.ImpastoWarning")


def plan_for(engine, call, computed=None):
    steps, target = call["num_inference_steps"], engine.processor.target(engine.processor.admit(call))
    return Plan(fitted_for=target, steps=steps, first_loop=steps, computed=computed or list(range(steps)))


def full_steps(plan):
    return [step for step, bit in enumerate(plan.cache_config["steps_computation_mask"]) if bit]


def by_hand(path, call, computed, full, order):
    """Run stock Wan. Steps outside `full` extrapolate the later blocks' residual, and those outside `computed` all."""
    pipe, calls, steps = own_pipeline(path), itertools.count(), itertools.count()
    residuals, outputs, current = ({}, {}), {}, {}

    def extend(known, step, is_sloped):
        *earlier, last = known
        slope = (known[last] - known[earlier[-1]]) / (last - earlier[-1]) if earlier and is_sloped else 0
        return known[last] + slope * (step - last)

    def after_last_block(block, args, output):
        step, branch = divmod(next(calls), 2)
        if step in full:
            residuals[branch][step] = output - current["first"]
            return output
        return current["first"] + extend(residuals[branch], step, order and max(residuals[branch]) > 2)

    def forecast(output, *args, scheduler_step=pipe.scheduler.step, **kwargs):
        if (step := next(steps)) in computed:
            outputs[step] = output
        return scheduler_step(extend(outputs, step, True), *args, **kwargs)

    pipe.transformer.blocks[0].register_forward_hook(lambda block, args, output: current.update(first=output))
    pipe.transformer.blocks[-1].register_forward_hook(after_last_block)
    pipe.scheduler.step = forecast
    return stock(pipe, 1, **call)


@pytest.mark.parametrize(
    ("steps", "computed", "share", "order", "full"),
    [
        (12, [0, 2, 4, 6, 8, 10], 0.5, 1, [0, 4, 8]),
        (12, [0, 2, 4, 6, 8, 10], 0.5, 0, [0, 4, 8]),
        (12, list(range(12)), 0.75, 1, [0, 4, 8]),
        (4, [0, 1, 2, 3], 0.25, 1, [0, 1, 3]),
    ],
)
def test_cached_steps_run_one_block_and_the_others_are_forecast(steps, computed, share, order, full, engine, folder):
    call, loaded = tiny.WAN | dict(num_inference_steps=steps, height=32, width=32), engine("wan21")
    plan = Plan.load(with_block_cache(plan_for(loaded, call, computed), share, order).model_dump())
    result = loaded.generate(seed=1, cache_plan=plan, **call)
    assert full_steps(plan) == full and not result.warnings
    assert result.metrics["blocks_computed"] == 2 * (len(full) * (tiny.DEPTH - 1) + len(computed))
    assert close(arrays(result), by_hand(folder("wan21"), call, computed, full, order))
    assert not close(arrays(result), by_hand(folder("wan21"), call, computed, computed, order))


def test_the_mask_goes_on_through_a_second_transformer_whose_first_step_runs_in_full(engine):
    call, loaded = tiny.WAN | dict(num_inference_steps=12, height=32, width=32), engine("wan22")
    plan = with_block_cache(plan_for(loaded, call), 2 / 3)
    second_calls = []
    with loaded._model.denoisers[1].register_forward_hook(lambda *_: second_calls.append(None)):
        result = loaded.generate(cache_plan=plan, **call)
    takeover = 12 - len(second_calls) // 2
    assert takeover not in (0, 3, 6, 9, 12) and not result.warnings
    assert result.metrics["steps_skipped"] == [[step for step in range(12) if step not in (0, 3, 6, 9, takeover)]]


def test_it_works_in_a_plan_of_fewer_steps(engine):
    call, loaded = tiny.WAN | dict(num_inference_steps=12, height=32, width=32), engine("wan21")
    fewer = dict(num_inference_steps=4, steps=4, first_loop=4, computed=[0, 1, 2, 3])
    plan = with_block_cache(plan_for(loaded, call).model_copy(update=fewer), 0.5)
    metrics = loaded.generate(cache_plan=plan, **call).metrics
    assert metrics["denoiser_calls_total"] == 8 and metrics["steps_skipped"] == [[1, 3]]


def test_the_limits_of_the_share(engine):
    score = Score(samples=1, cut=1, speed=1, mean_psnr=50, worst_psnr=50)
    plan = plan_for(engine("wan21"), tiny.WAN).model_copy(update={"score": score})
    cached = with_block_cache(plan, 1)
    assert full_steps(cached) == [0] and cached.score is None and plan.cache_config is None
    assert with_block_cache(cached, 0.1).cache_config is None
    with pytest.raises(ValueError, match="share"):
        with_block_cache(plan, 1.5)


def test_a_plan_that_is_only_a_block_cache_does_not_become_a_forecast(engine):
    plan = plan_for(engine("wan21"), tiny.WAN, [0, 3]).model_copy(update={"cache_config": {"Fn_compute_blocks": 2}})
    cached = with_block_cache(plan, 0.5)
    assert not cached.skips_steps and full_steps(cached) == [0, 2]
