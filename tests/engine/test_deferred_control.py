"""A skipped denoiser call skips the ControlNet too, and a computed one never gets old residuals."""

import functools
import gc
import weakref
from contextlib import contextmanager

import pytest
import torch

from impasto import Engine
from impasto.engine.pipeline.deferred_control import DeferredControl

import tiny
from helpers import arrays, close, same, stock, stock_pipeline, together
from tiny import controls

STEPS = 30
ACCELERATORS = """
from dataclasses import replace
from impasto.accelerators import Accelerator

class EveryOther(Accelerator):
    name = "every_other"

    def denoise(self, call, proceed):
        if call.step % 2 == 0:
            self.last = proceed(call)
        return self.last

class RepeatFirst(Accelerator):
    name = "repeat_first"

    def denoise(self, call, proceed):
        if call.step == 0:
            self.first = call.kwargs
        return proceed(replace(call, kwargs=self.first))
"""


@pytest.fixture(scope="module")
def controlled(folder, tmp_path_factory):
    """Return a function that gives an engine whose checkpoint includes a ControlNet, and that checkpoint."""
    engines, accelerator = [], tmp_path_factory.mktemp("accelerator") / "accelerators.py"
    accelerator.write_text(ACCELERATORS)

    @functools.cache
    def load(family):
        path = tmp_path_factory.mktemp(family)
        pipeline = controls.PIPELINES[family][0]
        pipeline.from_pretrained(folder(family), controlnet=controls.controlnet(family)).save_pretrained(path)
        engines.append(Engine.from_pretrained(path, device="cpu", accelerator_path=accelerator))
        return engines[-1], path

    yield load
    for engine in engines:
        engine.close()


@contextmanager
def counting(engine):
    calls = []
    with engine._model.modules["controlnet"].register_forward_hook(lambda *_: calls.append(None)):
        yield calls


def request(family, **changes):
    return tiny.call_of(family, STEPS) | dict(image_path=controls.EDGES, seed=1) | changes


@pytest.mark.parametrize(
    ("family", "options", "net_calls"),
    [
        ("sd", dict(speedup=3), 10),
        ("sd", dict(speedup=3, diffusers_kwargs=dict(guess_mode=True, control_guidance_end=0.6)), 10),
        ("sd", dict(speedup=1.5, accelerators=dict(cfg_truncation=dict(after=0.3))), 20),
        ("sd", dict(accelerators=dict(every_other={})), 15),
        ("flux", dict(speedup=3, negative_prompt="", true_cfg_scale=2.0), 10),
        ("sd3", dict(speedup=3), 10),
        ("qwenimage", dict(speedup=3), 10),
    ],
)
def test_a_skipped_step_skips_the_net_and_changes_nothing(controlled, monkeypatch, family, options, net_calls):
    engine, _ = controlled(family)
    with counting(engine) as calls:
        ours = engine.generate(**request(family, **options))
    assert len(calls) == net_calls

    monkeypatch.setattr(DeferredControl, "call", lambda self, net, args, kwargs: net(*args, **kwargs))
    with counting(engine) as calls:
        only_denoiser = engine.generate(**request(family, **options))
    assert len(calls) == STEPS
    assert same(arrays(ours), arrays(only_denoiser))


@pytest.mark.parametrize("span", [dict(control_guidance_start=0.3), dict(control_guidance_end=0.6)])
def test_nets_that_return_nothing_at_a_scale_of_zero(folder, tmp_path, span):
    nets = [controls.save_controlnet("sdxl", tmp_path, union=True)] * 2
    call = tiny.call_of("sdxl", 6) | dict(seed=1, control_image_path=[controls.EDGES] * 2)
    call |= dict(diffusers_kwargs=span | dict(control_mode=[0, 3]))
    with Engine.from_pretrained(folder("sdxl"), device="cpu", controlnet_path=nets) as engine:
        deferred = engine.submit(**call, previews=1, listener=lambda event: None).result()
        assert same(arrays(deferred), arrays(engine.generate(**call)))


def test_previews_do_not_run_the_net(controlled):
    (engine, path), events = controlled("sd"), []
    with counting(engine) as calls:
        result = engine.submit(**request("sd"), previews=2, listener=events.append).result()
    assert sum(hasattr(event, "image") for event in events) == 2
    assert len(calls) == STEPS
    assert same(arrays(result), stock(stock_pipeline(path), 1, **tiny.call_of("sd", STEPS), image=controls.EDGES))


@pytest.mark.parametrize("family", ["sd", "flux"])
def test_controlled_requests_share_batches(controlled, family):
    engine, _ = controlled(family)
    requests = [request(family, num_inference_steps=6, image_path=each) for each in (controls.EDGES, tiny.GRADIENT)]
    alone = [engine.generate(**each) for each in requests]
    assert engine.stats()["batch_sizes"].get(2) is None
    for job, expected in zip(together(engine, requests), alone, strict=True):
        assert close(arrays(job.result()), arrays(expected))
    assert engine.stats()["batch_sizes"][2] > 0


@pytest.mark.parametrize("family", ["flux", "sd3"])
def test_the_block_cache_keeps_the_residuals_between_its_blocks(controlled, family):
    """On a repeat of the same inputs, skipped blocks and their stored residual must give the computed output."""
    engine, _ = controlled(family)
    settings = dict(Fn_compute_blocks=1, max_warmup_steps=1, residual_diff_threshold=0.99)
    outputs = []
    with engine._model.denoisers[0].register_forward_hook(lambda *call: outputs.append(call[2][0])):
        repeated = dict(accelerators=dict(repeat_first={}), num_inference_steps=3)
        result = engine.generate(**request(family, cache_config=settings, **repeated))
    assert result.metrics["blocks_computed"] < result.metrics["blocks_total"]
    assert not result.warnings
    torch.testing.assert_close(outputs[-1], outputs[0], atol=1e-4, rtol=1e-4)


class Doubler(torch.nn.Module):
    calls = 0

    def forward(self, value, options):
        self.calls += 1
        return [value * options["scale"]], None


@pytest.mark.parametrize(
    ("use", "waits"),
    [
        (lambda r: torch.cat([torch.zeros_like(r), r]), True),
        (lambda r: r.to("cpu", torch.float16).chunk(2)[1] * 3, True),
        (lambda r: (r + 1, r.mul_(5))[0], False),
        (lambda r: (r[:1], r.mul_(5))[0], False),
        (lambda r: r / r.max().item(), False),
        (lambda r: r[r > 3], False),
        (lambda r: torch.tensor(r.numpy()), False),
    ],
)
def test_what_a_pipeline_does_to_residuals_gives_the_same_values(use, waits):
    net, control, value, options = Doubler(), DeferredControl(), torch.arange(4.0), {"scale": 2}
    control.call(net, (torch.ones(4), options), {})
    residual = control.call(net, (value, options), {})[0][0]
    options["scale"] = 100
    used = use(residual)
    assert net.calls == (1 if waits else 2)
    (ours,), _ = control.resolve((used,), {})
    assert type(ours) is torch.Tensor
    assert (used.shape, used.dtype) == (ours.shape, ours.dtype)
    assert torch.equal(ours, use(value * 2))
    assert net.calls == 2


def test_a_skipped_call_frees_its_inputs_without_the_garbage_collector():
    net, control, value = Doubler(), DeferredControl(), torch.arange(4.0)
    control.call(net, (torch.ones(4), {"scale": 2}), {})
    (control.call(net, (torch.ones(4), {"scale": 2}), {})[0][0] * 2).half()  # torch imports its meta kernels
    gc.disable()
    try:
        used, reference = (control.call(net, (value, {"scale": 2}), {})[0][0] * 2).half(), weakref.ref(value)
        del used, value
        assert reference() is None
    finally:
        gc.enable()
