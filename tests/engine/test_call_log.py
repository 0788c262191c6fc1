"""A job that resumes from its checkpoints gives the output of an unbroken run, and repeats few denoiser calls."""

from types import SimpleNamespace

import msgspec
import pytest
import torch
from diffusers.hooks import HookRegistry, ModelHook
from resuming import attempt

from impasto import Engine
from impasto.engine.job import Preview, Progress
from impasto.engine.processor import RequestProcessor
from impasto.engine.resume.job_log import identity_of
from impasto.engine.resume.packing import pack, unpack
from impasto.engine.resume.watching import state_of

import tiny
from batch_times import assume_large_batches_pay
from helpers import PROMPT, arrays, close, same, stock, stock_pipeline, watching
from loading import own_pipeline, write_lora
from tiny import controls

pytestmark = pytest.mark.filterwarnings("ignore:the job was interrupted")

# Calls that fill a KV cache are made again, and so is the last one if the pipeline has altered the denoiser.
REPEATS = {"qwenimage21": 1, "qwenimage21-edit": 2, "glm-edit": 1, "sd-pag": 1}
USUAL = ("wan22", "ltx2", "stableaudio-sde", "qwenimage21", "zimage", "sd-pag", "wan21-modular")
DEMO = dict(prompt=PROMPT, seed=1, num_inference_steps=20, height=32, width=32)
CACHE = dict(residual_diff_threshold=0.25, max_warmup_steps=2)
OWN = """
import itertools, torch
from diffusers import DiffusionPipeline, ImagePipelineOutput

RUNS = itertools.count()

class Own(DiffusionPipeline):
    def __init__(self, unet, scheduler):
        self.register_modules(unet=unet, scheduler=scheduler)

    def __call__(self, prompt="", num_inference_steps=4, generator=None):
        run, seen, chunks = next(RUNS), [], []
        self.unet.note = "an attribute makes the call not stock"
        hook = self.unet.conv_in.register_forward_hook(lambda module, args, output: seen.append(output.mean()))
        try:
            for chunk in range(2):
                x = torch.randn(1, 3, 16, 16) + (chunks[-1] if chunks else 0)  # from the global generator
                self.scheduler.set_timesteps(num_inference_steps)
                for t in self.scheduler.timesteps:
                    noise = self.unet(x, t).sample + (seen[-1] if prompt == "hooked" else 0)
                    x = self.scheduler.step(noise, t, x, generator=generator).prev_sample
                    x = x + (run if prompt == "unsteady" else 0)
                chunks.append(x)
        finally:
            hook.remove()
        return ImagePipelineOutput(images=self.numpy_to_pil(x.sigmoid().permute(0, 2, 3, 1).numpy()))
"""
PATCH = """
from contextlib import nullcontext
from impasto.accelerators import Accelerator

class Patch(Accelerator):
    name = "patch"

    @classmethod
    def patch_forward(cls, denoiser, runs, layout):
        return nullcontext()
"""


def resumed(engine, request, whole, kept):
    """Resume after `kept` calls, and check the output and the counts. Return the attempt, and the calls it repeated."""
    with watching(engine) as calls:
        again = attempt(engine, request, whole.first(kept))
    assert same(arrays(again.result), arrays(whole.result))
    for name in ("denoiser_calls", "blocks"):
        computed, restored = again.metric(f"{name}_computed"), again.metric(f"{name}_restored")
        assert computed + restored == pytest.approx(whole.metric(f"{name}_computed"), abs=name == "blocks")
    assert len(calls) == again.metric("denoiser_calls_computed")
    assert again.metric("steps_skipped") == whole.metric("steps_skipped")
    return again, kept - again.metric("denoiser_calls_restored")


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=() if name in USUAL else pytest.mark.long) for name in tiny.ALL_CALLS]
)
def test_every_family_resumes(engine, folder, family):
    request = dict(seed=1, diffusers_kwargs=tiny.call_of(family, 4))
    whole = attempt(engine(family), request)
    assert "resumed_from_step" not in whole.result.metrics
    again, repeated = resumed(engine(family), request, whole, kept=len(whole.entries[0]) - 1)
    assert repeated == REPEATS.get(family, 0)
    assert again.metric("resumed_from_step") == 3 and again.result.warnings == whole.result.warnings


def test_a_kill_at_any_call_gives_stock_diffusers_output(engine, folder):
    call = tiny.call_of("wan22", 4)
    whole = attempt(engine("wan22"), call | dict(seed=1))
    assert same(arrays(whole.result), stock(stock_pipeline(folder("wan22")), 1, **call))
    for kept in range(1, 9):  # the last is a kill during the decode
        again, repeated = resumed(engine("wan22"), call | dict(seed=1), whole, kept)
        assert (again.metric("resumed_from_step"), repeated) == (kept // 2, 0)
        assert again.entries == whole.entries  # so a second kill changes nothing


@pytest.mark.parametrize(
    "options",
    [
        dict(scheduler="uni_pc"),
        dict(speedup=2),
        dict(accelerators={"cfg_truncation": {"after": 0.3}}),
        dict(speedup=2, accelerators={"cfg_truncation": {"after": 0.3}}),
    ],
    ids=str,
)
def test_schedulers_and_accelerators_rebuild_their_state(demo, options):
    whole = attempt(demo, DEMO | options)
    for kept in (len(whole.entries[0]) // 2, len(whole.entries[0]) - 3):
        again, repeated = resumed(demo, DEMO | options, whole, kept)
        assert repeated == 0 and again.result.warnings == whole.result.warnings


@pytest.mark.parametrize(
    ("settings", "most"),
    [
        ({}, 2),
        (dict(max_continuous_cached_steps=2, max_cached_steps=7), 2),
        (dict(max_accumulated_residual_diff_threshold=1.5), 2),
        (dict(enable_taylorseer=True, taylorseer_order=2), 6),
        (dict(force_refresh_step_hint=13), 2),
        (dict(cache_type="DBPrune", residual_diff_threshold=0.1), 40),
    ],
    ids=str,
)
def test_the_block_cache_repeats_only_the_calls_that_made_its_residuals(demo, settings, most):
    request = DEMO | dict(cache_backend="cache_dit", cache_config=CACHE | settings)
    whole = attempt(demo, request)
    assert whole.metric("blocks_computed") < 0.9 * whole.metric("blocks_total")
    for kept in (5, 17, 28):
        again, repeated = resumed(demo, request, whole, kept)
        assert 0 < repeated <= most
    assert again.entries == whole.entries
    again, repeated = resumed(demo, request, whole, kept=40)
    assert repeated == 0 and again.result.warnings == whole.result.warnings


@pytest.mark.parametrize("family", ["wan22", "flux", "qwenimage21"])
def test_the_block_cache_with_two_experts_two_stacks_or_a_kv_cache(engine, family):
    settings = dict(residual_diff_threshold=0.9, max_warmup_steps=1, max_continuous_cached_steps=2)
    request = dict(seed=1, diffusers_kwargs=tiny.call_of(family, 10), cache_backend="cache_dit", cache_config=settings)
    whole = attempt(engine(family), request)
    assert whole.metric("blocks_computed") < whole.metric("blocks_total")
    assert resumed(engine(family), request, whole, kept=len(whole.entries[0]) - 2)[1] <= 2


@pytest.mark.long
@pytest.mark.parametrize(
    "options", [dict(enable_cfg_parallel=True), pytest.param(dict(ulysses_degree=2), marks=pytest.mark.slow)], ids=str
)
def test_several_ranks_resume_with_their_block_caches(options):
    settings = CACHE | dict(enable_taylorseer=True, max_accumulated_residual_diff_threshold=1.5)
    with Engine.from_pretrained("demo", device="cpu", **options) as engine:
        for request, most in ((DEMO, 0), (DEMO | dict(cache_backend="cache_dit", cache_config=settings), 4)):
            whole = attempt(engine, request)
            for kept in (17, 22):
                again = attempt(engine, request, whole.first(kept))
                assert same(arrays(again.result), arrays(whole.result)) and again.entries == whole.entries
                assert kept - again.metric("denoiser_calls_restored") <= most


def test_two_stages_resume_in_the_second(folder, tmp_path):
    tiny.build_upsampler(tmp_path)
    request = dict(prompt="a red fox", seed=1, num_inference_steps=4, height=128, width=128, num_frames=9)
    request |= dict(diffusers_kwargs=dict(max_sequence_length=32, spatio_temporal_guidance_blocks=[2]))
    with Engine.from_pretrained(folder("ltx2"), device="cpu", upsampler_path=tmp_path) as engine:
        whole = attempt(engine, request)
        again, repeated = resumed(engine, request, whole, kept=len(whole.entries[0]) - 1)
    assert again.metric("resumed_from_step") > 4 and repeated == 0


def test_a_controlnet_is_skipped_with_its_denoiser(folder, tmp_path):
    pipeline = controls.PIPELINES["sd"][0]
    pipeline.from_pretrained(folder("sd"), controlnet=controls.controlnet("sd")).save_pretrained(tmp_path)
    request, calls = tiny.call_of("sd", 8) | dict(image_path=controls.EDGES, seed=1), []
    with Engine.from_pretrained(tmp_path, device="cpu") as engine:
        whole = attempt(engine, request)
        assert same(arrays(whole.result), arrays(engine.generate(**request)))
        engine._model.modules["controlnet"].register_forward_hook(lambda *_: calls.append(None))
        resumed(engine, request, whole, kept=len(whole.entries[0]) - 2)
    assert len(calls) == 3  # the first shows the shapes of its outputs


def test_progress_and_previews_go_on_from_the_checkpoint(demo):
    whole = attempt(demo, DEMO, previews=3)
    again = attempt(demo, DEMO, whole.first(25), previews=3)
    steps = [event.step for event in again.events if isinstance(event, Progress)]
    assert steps == list(range(12, 21))
    ours, theirs = ([e.image.tobytes() for e in each.events if isinstance(e, Preview)] for each in (again, whole))
    assert len(theirs) == 3 and ours == theirs[2:]


def test_several_outputs_resume_each_from_its_own_place(demo):
    request = DEMO | dict(num_outputs_per_prompt=3, num_inference_steps=6)
    whole = attempt(demo, request)
    again = attempt(demo, request, {0: whole.entries[0], 1: whole.entries[1][:5]})
    assert all(close(arrays(again.result, index), arrays(whole.result, index)) for index in range(3))
    assert (again.metric("denoiser_calls_restored"), again.metric("denoiser_calls_computed")) == (17, 19)
    assert not again.result.warnings


def test_an_output_that_restarts_for_lack_of_memory_resumes_again(monkeypatch):
    assume_large_batches_pay(monkeypatch)  # or only two outputs run at once
    request, failures = DEMO | dict(num_outputs_per_prompt=4, num_inference_steps=4), []

    def exhaust(layer, inputs):
        if engine.stats()["active"] > 3:
            failures.append(None)
            raise torch.OutOfMemoryError

    with Engine.from_pretrained("demo", device="cpu") as engine:
        whole = attempt(engine, request)
        engine._model.pipeline.vae.decoder.register_forward_pre_hook(exhaust)
        again = attempt(engine, request, whole.first(5))
    assert all(close(arrays(again.result, index), arrays(whole.result, index)) for index in range(4))
    assert failures and again.metric("denoiser_calls_restored") == 20 and not again.result.warnings
    assert [len(entries) for entries in again.entries.values()] == [8] * 4


def test_a_job_stops_writing_at_its_bound(demo):
    size = len(attempt(demo, DEMO | dict(num_inference_steps=2)).entries[0][-1])
    assert len(attempt(demo, DEMO, max_bytes=int(4.5 * size)).entries[0]) == 5


def test_quick_calls_share_a_checkpoint_and_a_kill_repeats_under_a_tenth(demo):
    request = DEMO | dict(num_inference_steps=50)
    whole = attempt(demo, request, group_seconds=3600)
    sizes = [len(msgspec.msgpack.decode(data)) for data in whole.entries[0]]
    assert sum(sizes) == 100 and len(sizes) <= 50 and max(sizes) <= 5
    again = attempt(demo, request, whole.first(40), group_seconds=3600)
    assert again.metric("denoiser_calls_restored") == sum(sizes[:40]) > 60
    assert same(arrays(again.result), arrays(whole.result)) and again.entries == whole.entries


def started_over(again, reason):
    (warning,) = [text for text in again.result.warnings if "interrupted" in text]
    counts = again.metric("resumed_from_step"), again.metric("denoiser_calls_restored")
    return "started over" in warning and reason in warning and counts == (0, 0)


def test_checkpoints_of_another_lora_or_format_are_not_used(demo, folder, tmp_path):
    pipe = own_pipeline(folder("demo"))
    request = DEMO | dict(num_inference_steps=3, lora_path=write_lora(tmp_path / "ink.safetensors", pipe, 0))
    saved = attempt(demo, request).first(4)
    assert attempt(demo, request, saved).metric("resumed_from_step") == 2
    write_lora(tmp_path / "ink.safetensors", own_pipeline(folder("demo")), 1)
    whole = attempt(demo, request)
    for entries, reason in ((saved, "its LoRAs"), ({0: [b"\x01"]}, "another version"), ({}, "no checkpoint")):
        again = attempt(demo, request, entries)
        assert started_over(again, reason)
        assert same(arrays(again.result), arrays(whole.result)) and again.entries == whole.entries


def test_a_pipeline_with_its_own_code_resumes_or_says_why_not(own_model, tmp_path):
    (tmp_path / "patch.py").write_text(PATCH)
    path = own_model("own.py", OWN, _class_name=["own", "Own"])
    options = dict(device="cpu", trust_remote_code=True, accelerator_path=tmp_path / "patch.py")
    with Engine.from_pretrained(path, **options) as engine:

        def twice(**fields):
            whole = attempt(engine, fields | dict(seed=1))
            return whole, attempt(engine, fields | dict(seed=1), whole.first(6))

        whole, again = twice(prompt="chunks")
        assert same(arrays(again.result), arrays(whole.result)) and again.metric("resumed_from_step") == 6
        assert started_over(twice(prompt="unsteady")[1], "inputs to the denoiser at step 1")
        whole, again = twice(prompt="hooked")
        assert started_over(again, "the pipeline failed") and same(arrays(again.result), arrays(whole.result))
        assert started_over(twice(prompt="chunks", accelerators={"patch": {}})[1], "patch patches the denoiser")

        # State inside the denoiser shows when its last call is repeated.
        calls = []
        hook = engine._model.denoisers[0].conv_out.register_forward_hook
        hook(lambda module, args, output: calls.append(None) or output + len(calls))
        assert started_over(twice(prompt="chunks")[1], "output at step 5")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_any_change_to_an_argument_shows(mode):
    changes = [
        lambda latent, cache: latent[3].add_(1e-3),
        lambda latent, cache: cache.keys[0][7].add_(1e-3),
        lambda latent, cache: cache.keys.append(latent),
        lambda latent, cache: cache.keys.__setitem__(0, latent + 1),
        lambda latent, cache: setattr(cache, "mode", "read"),
        lambda latent, cache: torch.rand(1, generator=cache.generator),
    ]
    with mode():
        for change in changes:
            cache = SimpleNamespace(keys=[torch.ones(4096)], mode="write", generator=torch.Generator())
            before = state_of(arguments := (torch.ones(4096), cache))
            assert state_of(arguments) == before
            change(*arguments)
            assert state_of(arguments) != before


def test_a_denoiser_that_draws_noise_repeats_its_calls():
    request = DEMO | dict(num_inference_steps=4)
    with Engine.from_pretrained("demo", device="cpu") as engine:
        layer = engine._model.denoisers[0].proj_out
        layer.register_forward_hook(lambda module, args, output: output + torch.randn_like(output))
        again, repeated = resumed(engine, request, attempt(engine, request), kept=5)
    assert repeated == 5 and "repeated 5 denoiser calls" in again.result.warnings[-1]


def test_a_cache_of_diffusers_starts_over_however_it_was_applied():
    request = DEMO | dict(num_inference_steps=4)
    with Engine.from_pretrained("demo", device="cpu") as engine:
        hook = type("Cache", (ModelHook,), {"_is_stateful": True, "reset_state": lambda self, module: module})()
        HookRegistry.check_if_exists_or_initialize(engine._model.denoisers[0].proj_out).register_hook(hook, "cache")
        whole = attempt(engine, request)
        assert not whole.entries and started_over(attempt(engine, request, {}), "diffusers' caches")


def test_inputs_that_are_only_close_to_the_checkpoints_are_reported(demo):
    whole = attempt(demo, DEMO | dict(num_inference_steps=4))
    group = msgspec.msgpack.decode(whole.entries[0][2])
    sample = group[0][3][0]
    sample[-1] = (torch.frombuffer(bytearray(sample[-1]), dtype=torch.float32) * (1 + 1e-6)).numpy().tobytes()
    again = attempt(
        demo, DEMO | dict(num_inference_steps=4), {0: [*whole.entries[0][:2], msgspec.msgpack.encode(group)]}
    )
    assert again.metric("denoiser_calls_restored") == 3
    assert "may differ slightly from an unbroken run, as step 1" in again.result.warnings[-1]


def test_defaults_and_configs_belong_to_a_jobs_identity(demo, folder, tmp_path, monkeypatch):
    checkpoint = demo.processor.checkpoint
    lora = write_lora(tmp_path / "ink.safetensors", own_pipeline(folder("demo")), 0)

    def identity(**defaults):
        return identity_of(checkpoint, RequestProcessor(checkpoint, defaults).admit(DEMO).request)

    assert identity() == identity()
    seen = [identity(), identity(guidance_scale=1.5), identity(speedup=2), identity(lora_path=lora)]
    for alpha in (4, 16):
        (tmp_path / "adapter_config.json").write_text(f'{{"r": 4, "lora_alpha": {alpha}}}')
        seen.append(identity(lora_path=lora))
    monkeypatch.setitem(checkpoint.index, "boundary_ratio", 0.5)
    assert len({*seen, identity()}) == 7


def test_packing_keeps_dtypes_and_strides():
    values = torch.randn(4, 6, 2)
    tensors = [values.permute(2, 0, 1).bfloat16(), values[:, :3], values[0, 0, 0], values[:0], values > 0]
    tensors.append(values[0].T.expand(3, 2, 6))
    for ours, theirs in zip(unpack(pack(tensors), values.device), tensors, strict=True):
        assert torch.equal(ours, theirs) and (ours.dtype, ours.stride()) == (theirs.dtype, theirs.stride())


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, dict(dit_layerwise_offload=True)], ids=str)
def test_resuming_on_the_device(folder, device, options):
    request = tiny.call_of("wan22", 4) | dict(seed=1)
    with Engine.from_pretrained(folder("wan22"), device=device, **options) as engine:
        assert resumed(engine, request, attempt(engine, request), kept=5)[1] == 0
