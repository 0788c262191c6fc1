"""What holds for every request and for every order of events."""

import inspect
import json
from collections import Counter
from types import SimpleNamespace

import diffusers
import hypothesis.strategies as st
import pytest
import torch
from hypothesis import example, given

from impasto import RequestError
from impasto.accelerators.block_cache.settings import BlockSettings
from impasto.engine.batching.builder import BatchBuilder
from impasto.engine.batching.size_tuner import BatchSizeTuner
from impasto.engine.executor.local import LocalExecutor
from impasto.engine.open_model import open_model
from impasto.engine.pipeline.denoiser_call import DenoiserCall
from impasto.engine.scheduler import RequestScheduler
from impasto.request import Request, storable

from fuzzing import WORDS, any_value, taken_or_refused

PARAMETERS = inspect.signature(diffusers.StableDiffusionPipeline.__call__).parameters
GOOD = {
    "negative_prompt": st.sampled_from(["", " ", "blurry"]),
    "height": st.integers(1, 1024).map(lambda n: 8 * n),
    "width": st.integers(1, 64).map(lambda n: 8 * n),
    "num_inference_steps": st.integers(1, 4000),
    "guidance_scale": st.just(0) | st.floats(0, 1000),
    "guidance_rescale": st.just(0) | st.floats(0, 1),
}


@pytest.fixture(scope="module")
def processors(folder):
    return {name: open_model({"model_path": folder(name), "device": "cpu"}) for name in ("demo", "sd", "ltx2")}


@given(st.fixed_dictionaries({}, optional=GOOD), st.sets(st.sampled_from(list(GOOD))))
def test_a_value_reaches_the_pipeline_by_either_spelling_and_only_absence_is_the_default(processors, values, moved):
    extras = {name: values[name] for name in moved & values.keys()}
    fields = {name: None if name in extras else values.get(name) for name in GOOD}
    call = processors["sd"].admit({"prompt": "", "diffusers_kwargs": extras, **fields})
    assert {name: call.arguments[name] for name in GOOD if name in call.arguments} == values
    for name in GOOD:
        assert getattr(call.request, name) == values.get(name, PARAMETERS[name].default)


@given(
    st.lists(st.text("ab 猫", max_size=3), min_size=1, max_size=4),
    st.integers(1, 5),
    st.integers(0, 9) | st.integers(2**63 - 20, 2**63 - 1),
)
def test_each_output_has_the_next_seed_and_a_record_that_means_it_alone(processors, prompts, count, seed):
    admit, values = processors["demo"].admit, {"prompt": prompts, "num_outputs_per_prompt": count, "seed": seed}
    if seed + len(prompts) * count > 2**63:
        with pytest.raises(RequestError, match="seed"):
            admit(values)
        return
    outputs = admit(values).request.outputs()
    assert [(out.prompt, out.seed) for out in outputs] == [(prompts[i // count], seed + i) for i in range(len(outputs))]
    assert len(outputs) == len(prompts) * count
    assert admit(json.loads(json.dumps(storable(outputs[-1])))).request == outputs[-1]


KEYWORDS = ["sigmas", "timesteps", "latents", "prompt_embeds", "generator", "output_type", "frame_rate"]
INNER = [*KEYWORDS, "height", "prompt", "image", "additional_information", "secondary", "cache_config", "version"]
INNER += ["quantize_config", "parallelism_config", "quant_type", "scm_preset", *BlockSettings.model_fields, *WORDS]
OPEN = ["prompt", "diffusers_kwargs", "cache_config", "cache_dit_config", "cache_plan"]


@pytest.mark.parametrize("name", ["demo", "ltx2"])
@given(
    st.dictionaries(st.sampled_from([*Request.model_fields, *KEYWORDS]), any_value(), max_size=2)
    | st.dictionaries(
        st.sampled_from(OPEN), st.dictionaries(st.sampled_from(INNER), any_value(INNER), max_size=2), max_size=1
    )
)
@example({"timesteps": True})
@example({"diffusers_kwargs": {"timesteps": None, "a\n\udcff": 1}})
@example({"diffusers_kwargs": {"timesteps": None}})
def test_any_request_is_refused_in_a_line_or_can_be_stored(processors, name, values):
    with taken_or_refused():
        call = processors[name].admit({"prompt": "a"} | values)
        assert json.loads(json.dumps(storable(call.request)))["seed"] == call.request.seed


EVENTS = st.lists(
    st.tuples(st.just("add"), st.tuples(st.integers(-5, 5), st.integers(0, 30), st.sampled_from([1, 1, 3, 20])))
    | st.tuples(st.sampled_from(["cancel", "finish", "out of memory", "batch", "step"]), st.integers(0, 99)),
    max_size=60,
)


@given(st.sampled_from([1, 4, 32]), EVENTS)
def test_no_task_is_lost_or_starved_and_each_queue_is_admitted_in_order(largest_batch, events):
    scheduler, queues, entered, count = RequestScheduler(largest_batch), {}, set(), 0

    def look():
        order = scheduler.schedule()
        entered.update(order)
        assert len(set(order)) == len(order) == scheduler.num_running and set(order) <= queues.keys()
        assert scheduler.num_running + scheduler.num_waiting == len(queues) and bool(order) == bool(queues)
        assert len(order) <= 1.5 * max(16, 2 * largest_batch) + 10  # and a place for each higher priority
        first_outside = {queues[task]: task for task in reversed(queues) if task not in entered}
        assert all(task < first_outside.get(queues[task], count) for task in order)
        return order

    for event, detail in events:
        if event == "add":
            for _ in range(detail[2]):
                scheduler.add(count, *detail[:2])
                queues[count], count = detail[:2], count + 1
        elif order := look():
            task = list(queues)[detail % len(queues)] if event == "cancel" else order[detail % len(order)]
            if event == "step":
                scheduler.charge(order[: 1 + detail % 4], detail / 100)
            elif event == "batch":
                scheduler.set_batch_size(task, 1 + detail % largest_batch)
            elif event != "out of memory" or not scheduler.requeue_after_oom(task):
                (scheduler.finish if event == "finish" else scheduler.remove)(task)
                del queues[task]
    while queues:
        scheduler.finish(task := look()[0])
        del queues[task]
    assert (scheduler.schedule(), scheduler.num_running, scheduler.num_waiting) == ([], 0, 0)


@given(st.dictionaries(st.integers(-2, 2), st.sampled_from([0.25, 1, 3]), min_size=2))
def test_device_time_is_shared_by_priority_whatever_a_call_costs(costs):
    scheduler, used = RequestScheduler(1), Counter()
    for priority in costs:
        scheduler.add(priority, priority, None)
    for _ in range(100):
        task = scheduler.schedule()[0]
        scheduler.charge([task], costs[task])
        used[task] += costs[task]
    shares = [used[priority] / 2**priority for priority in costs]
    assert max(shares) - min(shares) <= max(cost / 2**priority for priority, cost in costs.items())


@given(st.integers(1, 40), st.lists(st.none() | st.floats(1e-6, 10), max_size=80))
def test_a_batch_limit_stays_in_bounds_and_under_what_ran_out_of_memory(max_size, times):
    tuner, ceiling = BatchSizeTuner(max_size, max_seconds=2), max_size
    for seconds in times:
        if seconds is not None:
            tuner.record_time(tuner.limit, seconds)
        elif tuner.limit > 1:
            ceiling = tuner.limit - 1
            tuner.record_oom(tuner.limit)
        assert 1 <= tuner.limit <= ceiling


class Denoiser(torch.nn.Module):
    def __init__(self, flaw, max_rows):
        super().__init__()
        self.flaw, self.max_rows = flaw, max_rows

    def forward(self, sample, timestep):
        if len(sample) > self.max_rows:
            raise torch.OutOfMemoryError
        if (timestep < 0).any():
            raise ValueError("a bad call")
        timestep = timestep[:1] if self.flaw == "reads the first row" else timestep
        return (sample - sample.mean() if self.flaw == "mixes rows" else sample) * timestep[:, None]


@given(
    st.sampled_from([None, None, "mixes rows", "reads the first row"]),
    st.integers(1, 8),
    st.lists(st.tuples(st.sampled_from([2, 2, 3]), st.sampled_from([1, 1, 2, 3, -1])), min_size=2, max_size=10),
)
def test_whatever_shares_a_batch_each_call_gets_its_own_output_or_its_own_error(flaw, max_rows, shapes):
    denoiser, builder = Denoiser(flaw, max_rows), BatchBuilder(8, 2)
    executor = LocalExecutor(lambda: SimpleNamespace(device=torch.device("cpu")), builder)
    executor.load()
    torch_state = SimpleNamespace(
        code_path=None, key=None, swaps_processors=False, applied=torch.no_grad, use_loras=lambda: None
    )
    noise = torch.Generator().manual_seed(0)
    inputs = [(torch.randn(1, width, generator=noise), torch.tensor([float(step)])) for width, step in shapes]
    waiting = [DenoiserCall(denoiser, {}, args, {}, torch_state) for args in inputs]
    while waiting:
        with builder.forcing_size(8):
            batch = builder.build(waiting[0], waiting[1:])
            results = executor.execute(batch, timed=True)
        assert batch[0] is waiting[0] and len(batch) <= 8
        for call, result in zip(batch, results, strict=True):
            waiting.remove(call)
            if call.args[1] < 0:
                assert isinstance(result.error, ValueError)
            else:
                torch.testing.assert_close(result.output, denoiser(*call.args))
    if not flaw and max_rows > 1 and shapes[0] == shapes[1] and all(step > 0 for _, step in shapes):
        assert max(executor.batch_sizes) > 1 or max_rows < 3
