"""Jobs share a model and nothing else."""

import asyncio
import gc
import shutil
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from impasto import CancelledError, Engine, GenerationError, ImpastoError, ImpastoWarning, RequestError

import tiny
from helpers import QUICK, Gate, arrays, close, same, together, watching

pytestmark = pytest.mark.filterwarnings("ignore::impasto.ImpastoWarning")


def fail_at(nth, error):
    def on_call(count):
        if count == nth:
            raise error

    return on_call


@pytest.mark.parametrize(
    ("family", "sampler", "extra"),
    [
        ("wan22", {}, {"guidance_scale": 1}),
        ("sd-pag", {}, {"pag_scale": 0}),  # it swaps attention processors on the shared UNet
        ("flux", dict(stochastic_sampling=True), {"guidance_scale": 1}),  # it ignores the generator
    ],
)
def test_sixteen_threads_each_get_their_solo_result(family, sampler, extra, engine):
    shared = engine(family, "FlowMatchEulerDiscreteScheduler", **sampler) if sampler else engine(family)

    def request(i):
        call = tiny.CALLS[family] | dict(prompt=f"fox {i}", num_inference_steps=2 + i % 5, width=32 * (1 + i % 2))
        return dict(seed=i, speedup=2 if i % 3 == 0 else None, diffusers_kwargs=call | (extra if i % 4 == 1 else {}))

    with ThreadPoolExecutor(16) as pool:
        results = list(pool.map(lambda i: shared.generate(**request(i)), range(16)))
    assert len({result.metrics["request_id"] for result in results}) == 16
    for i, result in enumerate(results):
        assert close(arrays(result), arrays(shared.generate(**request(i))))


@pytest.mark.parametrize(("family", "extra"), [("wan22", {}), ("sd-pag", {"pag_scale": 0})])
def test_a_result_equals_fresh_after_anything(family, extra, folder):
    call = tiny.CALLS[family]
    with Engine.from_pretrained(folder(family), device="cpu") as engine:
        fresh = arrays(engine.generate(seed=1, diffusers_kwargs=call | extra))
        engine.generate(**call | dict(width=32, num_inference_steps=16, guidance_scale=1, speedup=2))
        with watching(engine, fail_at(3, RuntimeError("boom"))), pytest.raises(GenerationError, match="boom"):
            engine.generate(**call)
        gate = Gate(3)
        with watching(engine, gate):
            job = engine.submit(**call)
            assert gate.reached.wait(60)
            job.cancel()
            gate.opened.set()
            assert same(arrays(engine.generate(seed=1, diffusers_kwargs=call | extra)), fresh)


def test_progress_and_cancel(demo):
    gate = Gate(7)
    with watching(demo, gate) as calls:
        running = demo.submit(**QUICK | dict(num_inference_steps=10))
        assert gate.reached.wait(60)
        queued = demo.submit(**QUICK)
        assert (running.state, queued.state) == ("running", "queued")
        assert (running.progress.step, running.progress.steps, running.progress.fraction) == (3, 10, 0.3)
        with pytest.raises(TimeoutError):
            running.result(timeout=0.01)
        assert running.cancel() and queued.cancel()
        with pytest.raises(CancelledError):  # at once, while the device is still busy
            running.result()
        gate.opened.set()
        last = demo.submit(**QUICK)
        last.result()
    assert len(calls) == 7 + 6
    assert (queued.state, last.state, last.progress.fraction, last.cancel()) == ("cancelled", "done", 1, False)


def test_a_short_job_passes_a_long_one(demo):
    long = demo.submit(**QUICK | dict(num_inference_steps=1000))
    demo.generate(**QUICK)
    assert long.progress.step < 500
    assert long.cancel()


def test_running_out_of_memory_fails_that_job_alone(demo):
    def exhaust(count):
        if calls[-1]["hidden_states"].shape[1] > 64:
            raise torch.OutOfMemoryError

    with watching(demo, exhaust) as calls:
        first, second = demo.submit(**QUICK, width=128), demo.submit(**QUICK)
        with pytest.raises(GenerationError, match="ran out of memory"):
            first.result()
        assert same(arrays(second.result()), arrays(demo.generate(**QUICK)))
    assert first.state == "failed"


def test_a_listener_hears_every_step_of_every_output(demo):
    heard = []
    demo.submit(**QUICK | dict(num_inference_steps=5), listener=heard.append).result()
    assert [(event.step, event.steps) for event in heard] == [(step, 5) for step in range(1, 6)]
    heard.clear()
    demo.submit(**QUICK, num_outputs_per_prompt=5, listener=heard.append).result()
    steps = [round(event.fraction * 15) for event in heard]
    assert steps == sorted(steps) and set(steps) >= set(range(1, 16))


def test_a_callback_cannot_stop_or_block_the_device(demo):
    errors = []

    def wait_inside(event):
        for blocking in (demo.sleep, lambda: demo.generate(**QUICK)):
            with pytest.raises(ImpastoError, match="another thread") as caught:
                blocking()
            errors.append(caught)

    (job,) = together(demo, [QUICK | dict(num_inference_steps=1, listener=wait_inside)])
    job.add_done_callback(lambda job: threading.current_thread() is threading.main_thread() or sys.exit(1))
    assert job.result().images and len(errors) >= 2
    with pytest.raises(RequestError, match="listener: raised ZeroDivisionError"):
        demo.generate(**QUICK, listener=lambda event: 1 / 0)
    with pytest.raises(RequestError, match="listener: should be a function"):
        demo.submit(**QUICK, listener=5)


@pytest.mark.parametrize("more", [dict(speedup=2), dict(cache_backend="cache_dit"), dict(previews=2, listener=id)])
def test_a_jobs_tensors_go_with_it_and_wait_for_no_collection(more, demo):
    def tensors():
        demo.submit_work(lambda model, job: (call for call in ())).result()  # the device's thread has moved on
        return sum(type(thing) is torch.Tensor for thing in gc.get_objects())

    request = QUICK | dict(num_inference_steps=16) | more
    demo.generate(**request)
    gc.collect()
    gc.disable()
    try:
        before = tensors()
        demo.generate(**request)
        assert tensors() == before
    finally:
        gc.enable()


def test_one_failed_output_stops_the_others(demo):
    with watching(demo, fail_at(1, RuntimeError("boom"))) as calls:
        with pytest.raises(GenerationError, match="boom"):
            demo.generate(**QUICK, num_outputs_per_prompt=20, width=48, height=16)
        demo.generate(**QUICK)
    assert len(calls) == 1 + 6
    assert (demo.stats()["active"], demo.stats()["queued"]) == (0, 0)


def test_sleep_lets_jobs_finish_and_waking_reads_no_file(folder, tmp_path):
    path = shutil.copytree(folder("wan22"), tmp_path / "model")
    with Engine.from_pretrained(path) as engine:
        job = engine.submit(seed=1, **tiny.WAN)
        engine.sleep()
        engine.sleep()
        assert job.state == "done"
        assert all(weight.is_cpu for denoiser in engine._model.denoisers for weight in denoiser.parameters())
        with pytest.raises(ImpastoError, match="asleep"):
            engine.submit(**tiny.WAN)
        shutil.rmtree(path)
        engine.wake_up()
        assert same(arrays(engine.generate(seed=1, **tiny.WAN)), arrays(job.result()))


def test_the_callers_global_state_is_left_alone(engine):
    stochastic = engine("flux", "FlowMatchEulerDiscreteScheduler", stochastic_sampling=True)
    before = torch.get_rng_state()
    stochastic.generate(**tiny.CALLS["flux"])
    assert torch.equal(torch.get_rng_state(), before)
    assert torch.is_grad_enabled()


def test_closing_cancels_jobs_and_frees_the_model():
    threads = set(threading.enumerate())
    engine = Engine.from_pretrained("demo", device="cpu")
    weights = weakref.ref(engine._model.denoisers[0])
    jobs = [engine.submit(**QUICK | dict(num_inference_steps=1000)) for _ in range(12)]
    engine.close()
    gc.collect()
    assert {job.state for job in jobs} == {"cancelled"}
    assert weights() is None
    assert not [thread for thread in set(threading.enumerate()) - threads if "impasto" in thread.name]
    with pytest.raises(ImpastoError, match="closed"):
        engine.submit(**QUICK)


def test_a_job_keeps_its_engine_alive():
    job = Engine.from_pretrained("demo", device="cpu").submit(**QUICK)
    gc.collect()
    assert job.result().images[0].size == (64, 64)


def test_ready_means_warm(monkeypatch):
    import diffusers

    sizes, forward = [], diffusers.FluxTransformer2DModel.forward

    def counting(self, hidden_states, **kwargs):
        sizes.append(hidden_states.shape[1])
        return forward(self, hidden_states, **kwargs)

    monkeypatch.setattr(diffusers.FluxTransformer2DModel, "forward", counting)
    with Engine.from_pretrained("demo", device="cpu", warmup_request={"width": 32}):
        assert sizes == [32] * 4
    extras = {"prompt": "a", "sigmas": [1, 0.6, 0.3]}
    with Engine.from_pretrained("demo", device="cpu", warmup_request={"diffusers_kwargs": extras, "cache_config": {}}):
        assert sizes[4:] == [64] * 6


def test_awaiting_gives_the_result_and_its_warnings_while_the_loop_runs(demo):
    gate = Gate(1)

    async def main():
        jobs = asyncio.gather(demo.submit(**QUICK, height=66), demo.submit(**QUICK))
        await asyncio.to_thread(gate.reached.wait, 60)
        gate.opened.set()  # only a loop that is not blocked gets here
        return await jobs

    with watching(demo, gate), pytest.warns(ImpastoWarning, match="height: 66"):
        _, result = asyncio.run(main())
    assert close(arrays(result), arrays(demo.generate(**QUICK)))


def test_awaiting_raises_the_jobs_error_or_that_it_was_cancelled(demo):
    async def result_of(job):
        return await job

    with watching(demo, fail_at(1, RuntimeError("broken"))), pytest.raises(GenerationError, match="broken"):
        asyncio.run(result_of(demo.submit(**QUICK)))
    with watching(demo, gate := Gate(1)):
        job = demo.submit(**QUICK)
        job.cancel(), gate.opened.set()
    with pytest.raises(CancelledError):  # not asyncio's, which would end the task as if it had been cancelled
        asyncio.run(result_of(job))


def test_cancelling_the_task_that_awaits_cancels_the_job(demo):
    async def give_up(job):
        await asyncio.wait_for(job, 0.01)

    with watching(demo, gate := Gate(1)):
        job = demo.submit(**QUICK)
        with pytest.raises(TimeoutError):
            asyncio.run(give_up(job))
        gate.opened.set()
    assert job.state == "cancelled"


def test_a_requests_warning_points_at_the_line_that_made_it(engine):
    with pytest.warns(ImpastoWarning, match="speedup") as warned:
        engine("flux").generate(**tiny.CALLS["flux"], speedup=2)
    assert {warning.filename for warning in warned if warning.category is ImpastoWarning} == {__file__}


def test_ctrl_c_while_a_job_is_being_queued_does_not_block_closing(folder, monkeypatch):
    engine = Engine.from_pretrained(folder("flux"))
    changed = engine._core._changed
    notify_all = changed.notify_all

    def interrupted():
        if threading.current_thread() is not threading.main_thread():
            return notify_all()
        monkeypatch.setattr(changed, "notify_all", notify_all)
        notify_all()
        raise KeyboardInterrupt

    monkeypatch.setattr(changed, "notify_all", interrupted)
    with pytest.raises(KeyboardInterrupt):
        engine.submit(**tiny.CALLS["flux"])
    closing = threading.Thread(target=engine.close, daemon=True)
    closing.start()
    closing.join(20)
    assert not closing.is_alive()
