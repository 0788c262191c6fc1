"""`accelerate`: a stand-in for a pipeline, compared with the pipeline itself."""

import contextlib
import contextvars
import copy
import gc
import inspect
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import diffusers as D
import numpy as np
import pytest
import torch
import transformers as T
from diffusers.callbacks import IPAdapterScaleCutoffCallback, SDCFGCutoffCallback
from PIL import Image
from tiny_decoders import taesd, write
from torch.utils._pytree import tree_flatten

import impasto
from impasto import ImpastoError, ImpastoWarning, RequestError, accelerate
from impasto.compilation import autotune, compiler

import tiny
from batch_times import assume_large_batches_pay
from helpers import PROMPT, STANDARD_CALL, on_device, psnr
from loading import counting_build, own_pipeline, write_lora
from tiny import controls
from tiny.text import VISION
from tuning import quick_plan

pytestmark = pytest.mark.filterwarnings("error::impasto.ImpastoWarning")

SD = tiny.CALLS["sd"] | dict(output_type="np")
DEMO = STANDARD_CALL | dict(prompt=PROMPT)
PROMPTS = [PROMPT, "a small blue square on grass", "a large white cross on water"]


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def identical(ours, theirs):
    """Return whether two outputs have the same types, structure and bits."""
    (mine, structure), (others, expected) = tree_flatten(ours), tree_flatten(theirs)
    mine_as_arrays, others_as_arrays = (
        [np.asarray(leaf.detach().cpu().double() if torch.is_tensor(leaf) else leaf) for leaf in leaves]
        for leaves in (mine, others)
    )
    kinds, other_kinds = ([(type(x), getattr(x, "dtype", None)) for x in leaves] for leaves in (mine, others))
    is_alike = type(ours) is type(theirs) and structure == expected and kinds == other_kinds
    return is_alike and bool(mine) and all(map(np.array_equal, mine_as_arrays, others_as_arrays))


def as_stock(fast, *args, **call):
    """Assert that a seeded call gives what the pipeline itself gives, and return that."""
    ours = fast(*args, generator=seeded(), **call)
    assert identical(ours, fast.original(*args, generator=seeded(), **call))
    return ours


def together(fast, calls):
    """Make each call from a thread of its own, all queued before the engine goes on."""
    engine = fast.engine

    def hold(model, job):
        yield from ()
        deadline = time.monotonic() + 60
        while len(engine._core._jobs) <= len(calls) and time.monotonic() < deadline:
            time.sleep(0.002)

    engine.follow_pipeline()
    engine.submit_work(hold)
    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(lambda call: fast(**call), calls))


@pytest.fixture
def wrap():
    made = []
    yield lambda pipe, **options: made.append(accelerate(pipe, **options)) or made[-1]
    for each in made:
        each.close()


@pytest.fixture
def pipe(folder):
    return own_pipeline(folder("sd"))


@pytest.fixture
def fast(pipe, wrap):
    return wrap(pipe)


@pytest.fixture(scope="module")
def demo_pipe():
    pipe = impasto.demo_pipeline()
    pipe.set_progress_bar_config(disable=True)
    return pipe


@pytest.mark.parametrize("family", tiny.ALL_CALLS)
@pytest.mark.long
def test_every_family_equals_stock(family, folder, wrap):
    call = tiny.ALL_CALLS[family]
    if family in tiny.CALLS:
        fast = wrap(own_pipeline(folder(family)))
    else:
        fast = wrap(tiny.load_modular(folder(family)))
        call = call | dict(output=[o.name for o in fast.blocks.outputs if o.name in ("images", "videos", "audio")])
    torch.manual_seed(1)  # some draw from the global generator too
    ours, state = fast(generator=seeded(), **call), torch.get_rng_state()
    torch.manual_seed(1)
    assert identical(ours, fast.original(generator=seeded(), **call))
    assert torch.equal(state, torch.get_rng_state())
    assert sum(fast.engine.stats()["batch_sizes"].values()) == fast.last_metrics["denoiser_calls_total"] > 0


def test_arguments_reach_the_pipeline_untouched(fast):
    assert isinstance(as_stock(fast, "a fox", 64, 64, 3).images[0], Image.Image)
    embeds, negative = fast.encode_prompt("a fox", "cpu", 1, True)
    for changes in [
        dict(prompt=["a", "b"], negative_prompt=["c", "d"], num_images_per_prompt=2),
        dict(prompt=None, prompt_embeds=embeds, negative_prompt_embeds=negative),
        dict(latents=torch.randn(1, 4, 8, 8), output_type="latent"),
        dict(output_type="pt", return_dict=False),
        dict(guidance_scale=5000, an_unknown_keyword=1),  # a request would refuse both
        dict(guidance_scale=1, negative_prompt="it has no effect"),
    ]:
        as_stock(fast, **SD | changes)
    assert fast(**SD, latents=torch.full((1, 4, 8, 8), torch.nan)).images.shape == (1, 64, 64, 3)


@pytest.mark.parametrize("count", [0, 1, 2])
def test_generators_advance_as_with_stock(count, fast, pipe):
    pipe.scheduler = D.EulerAncestralDiscreteScheduler.from_config(pipe.scheduler.config)

    def call_twice(target):
        torch.manual_seed(7)
        own = [seeded(seed) for seed in range(count)]
        call = SD | dict(num_images_per_prompt=2, generator=own[0] if count == 1 else own or None)
        return [target(**call).images, target(**call).images, [g.get_state() for g in (torch.default_generator, *own)]]

    ours = call_twice(fast)
    assert identical(ours, call_twice(pipe)) and not identical(*ours[:2])


def test_the_callers_modes_apply(fast):
    call = SD | dict(output_type="latent")
    plain = as_stock(fast, **call).images
    assert not plain.is_inference() and plain.requires_grad_().sum().backward() is None
    with torch.inference_mode():
        assert as_stock(fast, **call).images.is_inference()
    with torch.autocast("cpu", torch.bfloat16):
        assert not torch.equal(as_stock(fast, **call | dict(num_inference_steps=2)).images.float(), plain)
    assert torch.equal(as_stock(fast, **call).images, plain)
    user, seen = contextvars.ContextVar("user"), []
    user.set("Ada")
    fast(**call, callback_on_step_end=lambda *_: seen.append(user.get()) or {})
    assert set(seen) == {"Ada"}


def test_errors_arrive_as_their_own_types(fast):
    with pytest.raises(ValueError, match="divisible by 8") as caught:
        fast(**SD | dict(height=63))
    assert type(caught.value) is ValueError
    with pytest.raises(TypeError, match="multiple values"):
        fast("a fox", **SD)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied") as caught:  # inside the denoiser
        fast(prompt_embeds=torch.zeros(1, 4, 3), guidance_scale=1)
    assert type(caught.value) is RuntimeError
    for error in (KeyError("mine"), StopIteration(), SystemExit()):

        def stop(*_, error=error):
            raise error

        with pytest.raises(type(error)) as caught:
            fast(**SD, callback_on_step_end=stop)
        assert caught.value is error
    with pytest.raises(ImpastoError, match="callback cannot wait for the engine"):
        fast(**SD, callback_on_step_end=lambda *_: fast(**SD))
    as_stock(fast, **SD)


def test_callbacks_change_the_run(fast):
    def halve(pipe, step, timestep, tensors):
        return {"latents": tensors["latents"] / 2}

    plain = as_stock(fast, **SD)
    for callback in (halve, SDCFGCutoffCallback(cutoff_step_ratio=0.3)):
        assert not identical(as_stock(fast, **SD, callback_on_step_end=callback), plain)


@pytest.mark.parametrize("through", ["argument", "fast", "pipe", "thread"])
def test_interrupt_stops_the_loop(through, fast, pipe):
    def stop(own, step, timestep, tensors):
        assert fast.num_timesteps == len(fast.scheduler.timesteps) == len(own.scheduler.timesteps)
        if step == 1 and through == "thread":
            with ThreadPoolExecutor(1) as pool:
                pool.submit(setattr, fast, "_interrupt", True)
        elif step == 1:
            dict(argument=own, fast=fast, pipe=pipe)[through]._interrupt = True
        return {}

    ours = fast(generator=seeded(), callback_on_step_end=stop, **SD)
    assert fast.last_metrics["denoiser_calls_total"] == 2
    as_stock(fast, **SD)
    assert identical(ours, pipe(generator=seeded(), callback_on_step_end=stop, **SD))


def test_ctrl_c_ends_the_run_before_it_is_raised(fast, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores SIGINT
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    steps = []

    def press(pipe, step, timestep, tensors):
        if step == 1:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            while not next(iter(fast.engine._core._jobs)).handle.done():
                time.sleep(0.002)
            time.sleep(0.05)
        steps.append(step)
        return {}

    with pytest.raises(KeyboardInterrupt):
        fast(**SD, callback_on_step_end=press)
    assert steps == [0, 1]
    as_stock(fast, **SD)
    assert steps == [0, 1]


def test_the_progress_bar_and_warnings_are_the_pipelines(fast, capsys):
    fast(**SD)
    assert not capsys.readouterr().err
    fast.set_progress_bar_config(desc="painting")
    with pytest.warns(FutureWarning, match="`callback` as an input argument"):
        fast(**SD, callback=lambda *_: None, callback_steps=1)
    assert "painting: 100%" in capsys.readouterr().err


def test_it_passes_for_the_pipeline(fast, pipe):
    assert isinstance(fast, D.StableDiffusionPipeline) and fast.unet is pipe.unet and fast.device == pipe.device
    assert inspect.signature(fast) == inspect.signature(fast.__call__) == inspect.signature(pipe.__call__)
    assert fast.to("cpu") is fast and "enable_freeu" in dir(fast) and not hasattr(fast, "missing")
    assert D.AutoPipelineForImage2Image.from_pipe(fast).unet is pipe.unet
    assert D.StableDiffusionImg2ImgPipeline.from_pipe(fast).unet is pipe.unet
    fast(**SD, guidance_scale=3)
    assert fast.guidance_scale == 3 and not hasattr(pipe, "_guidance_scale")
    pipe(**SD, guidance_scale=4)
    assert fast.guidance_scale == 4
    with copy.deepcopy(fast) as other:
        assert other.unet is not pipe.unet and identical(as_stock(other, **SD), as_stock(fast, **SD))


def test_changes_between_calls_take_effect(fast, pipe, tmp_path):
    lora = write_lora(tmp_path / "ink.safetensors", pipe, 0, ("to_q", "to_v", "q_proj"), ("unet", "text_encoder"))
    call = SD | dict(prompt=f"a {controls.TOKEN}", num_inference_steps=2)
    outputs = [as_stock(fast, **call)]
    for change in [
        lambda: setattr(fast, "scheduler", D.HeunDiscreteScheduler.from_config(pipe.scheduler.config)),
        lambda: pipe.load_textual_inversion(str(controls.save_inversion(tmp_path / "toy.safetensors"))),
        lambda: fast.load_lora_weights(lora, adapter_name="ink"),
        lambda: pipe.set_adapters(["ink"], [0.3]),
        lambda: call.update(cross_attention_kwargs={"scale": 0.5}),
        lambda: (pipe.fuse_lora(lora_scale=2), pipe.unload_lora_weights()),
        lambda: fast.enable_freeu(s1=0.9, s2=0.2, b1=1.2, b2=1.4),
        lambda: vars(pipe.vae).update(use_tiling=True, tile_latent_min_size=4, tile_sample_min_size=32),
    ]:
        change()
        outputs.append(as_stock(fast, **call))
        assert not identical(*outputs[-2:])


def test_a_controlnet_and_an_ip_adapter_are_kept(folder, wrap, tmp_path):
    pipe = D.StableDiffusionControlNetPipeline.from_pretrained(folder("sd"), controlnet=controls.controlnet("sd"))
    pipe.set_progress_bar_config(disable=True)
    fast, call = wrap(pipe), SD | dict(image=controls.EDGES)
    outputs = [as_stock(fast, **call), as_stock(fast, **call, controlnet_conditioning_scale=0.2)]
    controls.load_ip_adapter(fast, controls.save_ip_adapter("sd", tmp_path))
    call["ip_adapter_image"] = tiny.GRADIENT
    outputs.append(as_stock(fast, **call))
    pipe.set_ip_adapter_scale(0.4)
    outputs.append(as_stock(fast, **call))
    outputs.append(as_stock(fast, **call, callback_on_step_end=IPAdapterScaleCutoffCallback(cutoff_step_ratio=0.3)))
    assert len({output.images.tobytes() for output in outputs}) == len(outputs)


@pytest.mark.parametrize("offload", ["model_cpu", "sequential_cpu", "group"])
@pytest.mark.gpu
def test_offload_hooks_are_kept(offload, pipe, wrap, cuda):
    if offload == "group":
        pipe.enable_group_offload(torch.device("cuda"), offload_type="leaf_level")
    else:
        getattr(pipe, f"enable_{offload}_offload")(device="cuda")
    fast, call = wrap(pipe), SD | dict(num_inference_steps=2)
    for _ in range(2):
        assert psnr(fast(generator=seeded(), **call).images, pipe(generator=seeded(), **call).images, 1) > 80
        assert not any(weight.is_cuda for weight in pipe.unet.parameters())


@pytest.mark.gpu
def test_it_follows_the_pipeline_to_a_gpu(fast, pipe, cuda):
    call = SD | dict(num_inference_steps=2, output_type="pt")
    assert fast(**call).images.is_cpu and fast.to("cuda") is fast
    call = on_device(call | dict(latents=torch.randn(1, 4, 8, 8)), "cuda")
    assert as_stock(fast, **call).images.is_cuda


def test_a_prior_returns_its_embeddings(folder, wrap):
    sdxl, width = own_pipeline(folder("sdxl")), tiny.WIDTH
    sizes = dict(embedding_dim=width, num_embeddings=sdxl.tokenizer_2.model_max_length, num_layers=1)
    prior = D.PriorTransformer(**sizes, **tiny.HEADS).eval()
    prior.clip_std.data += 1
    vision = T.CLIPVisionModelWithProjection(T.CLIPVisionConfig(projection_dim=width, **VISION)).eval()
    scheduler = D.UnCLIPScheduler(prediction_type="sample")
    pipe = D.KandinskyV22PriorPipeline(prior, vision, sdxl.text_encoder_2, sdxl.tokenizer_2, scheduler, None)
    assert as_stock(wrap(pipe), ["a", "b"], num_inference_steps=3).image_embeds.std() > 0


def test_a_modular_pipeline_returns_its_state_or_what_is_asked(folder, wrap, capsys):
    fast, call = wrap(tiny.load_modular(folder("anima"))), tiny.call_of("anima", 2)
    images = as_stock(fast, **call, output="images")
    assert identical(fast(generator=seeded(), **call).get("images"), images)
    assert not capsys.readouterr().err
    fast = wrap(D.ModularPipeline.from_pretrained(str(folder("anima"))))
    fast.load_components(dtype=torch.float32)
    assert identical(fast(generator=seeded(), **call, output="images"), images) and "2/2" in capsys.readouterr().err


def test_a_call_uses_what_a_method_has_stored(pipe, wrap):
    parts = pipe.components | dict(scheduler=D.DPMSolverMultistepScheduler(algorithm_type="sde-dpmsolver++"))
    del parts["image_encoder"]
    fast = wrap(D.LEditsPPPipelineStableDiffusion(**parts, requires_safety_checker=False))
    edits = []
    for image in (tiny.GRADIENT, controls.EDGES):
        fast.invert(image, num_inversion_steps=4, generator=seeded())
        edits.append(as_stock(fast, editing_prompt=["a hat"], use_intersect_mask=False, output_type="np"))
    assert not identical(*edits)


def test_a_call_uses_what_an_earlier_one_has_stored(pipe, wrap):
    class Chained(D.StableDiffusionPipeline):
        last = None

        def __call__(self, **kwargs):
            self.last = super().__call__(latents=self.last, **SD | dict(output_type="latent") | kwargs).images
            self.history.append(self.last)
            return self.history

    chained = Chained(**pipe.components, requires_safety_checker=False)
    chained.history = []
    fast = wrap(chained)
    ours = [fast(generator=seeded()) for _ in range(2)][-1]
    assert identical(ours, [chained(generator=seeded()) for _ in range(2)][-1]) and len(ours) == 2


def test_calls_from_threads_share_batches(fast, pipe, monkeypatch):
    assume_large_batches_pay(monkeypatch)
    calls = [SD | dict(prompt=f"fox {n}", guidance_scale=2 + n) for n in range(3)]
    outputs = together(fast, [call | dict(generator=seeded(n)) for n, call in enumerate(calls)] + [SD, SD])
    assert max(fast.engine.stats()["batch_sizes"]) == 5
    for n, call in enumerate(calls):
        assert psnr(outputs[n].images, pipe(generator=seeded(n), **call).images, 1) > 80
    assert psnr(outputs[3].images, outputs[4].images, 1) < 40  # with no generator, each has its own noise


def test_calls_from_threads_keep_their_own_settings(fast, pipe, tmp_path):
    pipe.load_lora_weights(
        write_lora(tmp_path / "ink.safetensors", pipe, 0, ("to_q", "q_proj"), ("unet", "text_encoder"))
    )
    halve = dict(callback_on_step_end=lambda *given: {"latents": given[-1]["latents"] / 2})
    settings = [(0.5, {}), (0.25, {}), (0.5, halve), (1.0, dict(height=32, guidance_scale=1))]
    calls = [SD | dict(num_inference_steps=2, cross_attention_kwargs={"scale": s}) | more for s, more in settings]
    for call, ours in zip(calls, together(fast, [call | dict(generator=seeded()) for call in calls]), strict=True):
        assert psnr(ours.images, pipe(generator=seeded(), **call).images, 1) > 80


def test_a_call_waits_for_a_method_that_another_thread_is_in(pipe, wrap):
    halfway = threading.Event()

    class Slow(D.StableDiffusionPipeline):
        def change(self):
            self.unet.conv_in.bias.data += 1
            halfway.set()
            time.sleep(0.3)
            self.unet.conv_out.register_forward_hook(lambda layer, args, output: -output)

    fast = wrap(Slow(**pipe.components, requires_safety_checker=False))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(fast.change)
        assert halfway.wait(60)
        ours = fast(generator=seeded(), **SD)
    assert identical(ours, fast.original(generator=seeded(), **SD))


def test_speedup_skips_forward_passes_and_stays_faithful(demo_pipe, wrap):
    passes = []
    with demo_pipe.transformer.register_forward_pre_hook(lambda *_: passes.append(1)):
        fast = wrap(demo_pipe, speedup=3)
        ours = fast(generator=seeded(), **DEMO).images[0]
        assert len(passes) == fast.last_metrics["denoiser_calls_computed"] == 32
        full = demo_pipe(generator=seeded(), **DEMO).images[0]
        assert len(passes) - 32 == fast.last_metrics["denoiser_calls_total"] == 100
    assert psnr(ours, full) > 35


@pytest.mark.parametrize(
    ("options", "is_stochastic"),
    [(dict(speedup=2.5), False), (dict(speedup=2.5), True), (dict(accelerators={"cfg_truncation": {}}), False)],
)
def test_each_image_of_a_call_is_accelerated_as_if_alone(options, is_stochastic, folder, wrap):
    pipe = own_pipeline(folder("sd" if is_stochastic else "demo"))
    call = (SD if is_stochastic else DEMO) | dict(num_inference_steps=20, output_type="np")
    if is_stochastic:
        pipe.scheduler = D.EulerAncestralDiscreteScheduler.from_config(pipe.scheduler.config)
    fast = wrap(pipe, **options)
    both = fast(**call | dict(prompt=PROMPTS[:2], negative_prompt=["", ""], generator=[seeded(0), seeded(1)])).images
    assert fast.last_metrics["steps_skipped"][0]
    for n, image in enumerate(both):
        assert psnr(image, fast(**call | dict(prompt=PROMPTS[n], generator=seeded(n))).images[0], 1) > 80


def test_speedup_of_a_short_run_is_fewer_steps(pipe, wrap):
    fast = wrap(pipe, speedup=2)
    with pytest.warns(ImpastoWarning, match="ran as 4 steps in place of 8") as caught:
        ours = fast("a fox", 64, 64, 8, generator=seeded())
    assert caught[0].filename == __file__ and identical(ours, pipe("a fox", 64, 64, 4, generator=seeded()))
    steps = []
    fast("a fox", 64, 64, 8, callback_on_step_end=lambda _, step, *rest: steps.append(step) or {})
    assert len(steps) == len(fast.last_metrics["steps"]) >= 8 > fast.last_metrics["denoiser_calls_computed"]


def test_a_plan_is_checked_as_for_a_request(demo, demo_pipe, pipe, wrap):
    plan, call = quick_plan(demo, num_inference_steps=8), DEMO | dict(num_inference_steps=8)
    fast = wrap(copy.copy(demo_pipe), cache_plan=plan)
    expected = demo.generate(seed=0, cache_plan=plan, **call).images
    assert identical(fast(generator=seeded(), **call, callback_on_step_end=lambda *_: {}).images, expected)
    with pytest.warns(ImpastoWarning, match="fitted for width 64, not 32"):
        fast(**call | dict(width=32))
    with pytest.raises(RequestError, match="fitted for num_inference_steps 8, not 9"):
        fast(**call | dict(num_inference_steps=9))
    fast.scheduler = type(fast.scheduler).from_config(fast.scheduler.config, shift=7.0)
    with pytest.raises(RequestError, match="fitted for a scheduler with shift"):
        fast(**call)
    with pytest.raises(RequestError, match="has other weights"):
        accelerate(pipe, cache_plan=plan)


def test_a_plan_from_its_own_engine_fits_the_same_call(fast, wrap):
    call = dict(height=64, width=64, num_inference_steps=8, guidance_scale=4)
    plan = quick_plan(fast.engine, **call, diffusers_kwargs=dict(eta=0.5))
    planned = wrap(fast, cache_plan=plan)
    planned(PROMPTS[:2], negative_prompt=["a", "b"], eta=0.5, output_type="np", **call)
    assert planned.last_metrics["denoiser_calls_computed"] == len(plan.computed) < plan.steps
    with pytest.warns(ImpastoWarning, match="fitted for diffusers_kwargs .*eta"):
        planned(PROMPT, **call)


def test_options_leave_the_pipeline_and_other_wrappers_alone(demo_pipe, wrap, tmp_path):
    call = DEMO | dict(num_inference_steps=2)
    before, plain = demo_pipe(generator=seeded(), **call), wrap(demo_pipe)
    lora = dict(lora_path=write_lora(tmp_path / "ink.safetensors", demo_pipe, 0), lora_scale=0.5)
    decoder = dict(tiny_decoder=write(taesd(8, width=8, levels=2), tmp_path / "tiny.pth"), use_tiny_decoder=True)
    for options in (lora, decoder, dict(quantization="int8")):
        ours = wrap(demo_pipe, **options)(generator=seeded(), **call)
        with impasto.Engine.from_pretrained("demo", device="cpu", **options) as engine:
            assert identical(ours.images, engine.generate(seed=0, **call).images) and not identical(ours, before)
        assert identical(as_stock(plain, **call), before)


def test_a_textual_inversion_serves_only_the_stand_in(pipe, wrap, tmp_path):
    file, call = controls.save_inversion(tmp_path / "toy.safetensors"), SD | dict(prompt="a <own>")
    before = pipe(generator=seeded(), **call)
    ours = wrap(pipe, textual_inversion_path=file, textual_inversion_token="<own>")(generator=seeded(), **call)
    assert identical(pipe(generator=seeded(), **call), before) and not identical(ours, before)
    pipe.load_textual_inversion(str(file), token="<own>")
    assert identical(ours, pipe(generator=seeded(), **call))


def test_accelerating_again_adds_options(demo_pipe, wrap, tmp_path):
    lora, call = write_lora(tmp_path / "ink.safetensors", demo_pipe, 0), DEMO | dict(num_inference_steps=2)
    first = wrap(demo_pipe, lora_path=lora, speedup=3)
    second = wrap(first, cache_backend="none")  # with the speedup, so short a run would warn
    assert second.original is demo_pipe
    assert identical(*(each(generator=seeded(), **call) for each in (second, wrap(demo_pipe, lora_path=lora))))


@pytest.mark.parametrize("option", [dict(num_inference_steps=4), dict(seed=1), dict(scheduler="euler"), dict(sped=2)])
def test_sampling_defaults_and_unknown_options_are_refused(option, demo_pipe):
    with pytest.raises(RequestError) as caught:
        accelerate(demo_pipe, **option)
    assert caught.value.field in option


@pytest.mark.parametrize("field", ["controlnet_path", "ip_adapter_path"])
def test_attachments_that_calls_could_not_use_are_refused(field, pipe):
    with pytest.raises(RequestError, match=f"{field}: is not an option of accelerate; .* the pipeline's"):
        accelerate(pipe, **{field: "other"})


def test_a_stand_in_is_refused_as_an_engines_pipeline(fast):
    with pytest.raises(impasto.ModelError, match="use its engine, or give its original"):
        impasto.Engine.from_pipeline(fast)


def test_dropping_a_stand_in_ends_its_engine_even_after_an_error(pipe):
    fast = accelerate(pipe)
    thread = fast.engine._core._thread
    fast(**SD)
    gc.disable()
    try:
        with contextlib.suppress(ValueError):
            fast(**SD | dict(height=63))
        del fast
        thread.join(20)
    finally:
        gc.enable()
    assert not thread.is_alive()


def test_closing_leaves_the_pipeline_usable(pipe):
    with accelerate(pipe) as fast:
        ours = fast(generator=seeded(), **SD)
    with pytest.raises(ImpastoError, match="closed"):
        fast(**SD)
    assert identical(ours, pipe(generator=seeded(), **SD))


@pytest.mark.long
def test_ltx2_runs_in_two_stages(folder, wrap, tmp_path):
    tiny.build_upsampler(tmp_path)
    fast, call = wrap(own_pipeline(folder("ltx2")), upsampler_path=tmp_path), tiny.call_of("ltx2", 2)
    assert identical(fast(generator=seeded(), **call), tiny.stock_two_stage(folder("ltx2"), tmp_path, 0, **call))


@pytest.mark.long
def test_the_first_call_is_the_speed_modes_warm_up(demo_pipe, wrap, monkeypatch):
    counts = Counter()
    monkeypatch.setattr(compiler, "build", counting_build(counts))
    monkeypatch.setattr(autotune, "_ROUNDS", range(1, 1))
    fast, call = wrap(demo_pipe, performance_mode="speed", batching_max_size=1), DEMO | dict(num_inference_steps=2)
    assert not counts and not fast.engine.stats()["batch_sizes"]
    expected = demo_pipe(generator=seeded(), **call).images[0]
    for _ in range(2):
        assert psnr(fast(generator=seeded(), **call).images[0], expected) > 55
        assert counts and not fast.engine._model.compiler.is_warming_up


@pytest.mark.long
def test_a_program_exits_with_a_call_still_running():
    program = """if True:
        import threading, impasto
        fast, started = impasto.accelerate(impasto.demo_pipeline()), threading.Event()
        call = dict(height=64, width=64, num_inference_steps=100_000)
        call["callback_on_step_end"] = lambda *_: started.set() or {}
        threading.Thread(target=fast, args=["a ring"], kwargs=call, daemon=True).start()
        assert started.wait(60)
    """
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120, capture_output=True)
