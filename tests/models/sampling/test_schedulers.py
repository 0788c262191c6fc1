"""Another scheduler, at load or in a request, gives what stock diffusers gives with that scheduler."""

import copy
import inspect
import json
import shutil

import diffusers as D
import numpy as np
import pytest
from PIL import Image

from impasto import Engine, RequestError
from impasto.engine.open_model import open_model
from impasto.media.record import PNG_KEY
from impasto.models.sampling.schedulers import SAMPLERS

import tiny
from batch_times import assume_large_batches_pay
from helpers import CIFAR, PROMPT, QUICK, arrays, close, error_line, psnr, same, stock, stock_pipeline, together
from tuning import quick_plan

FLOW = dict(use_flow_sigmas=True, prediction_type="flow_prediction")
SDE = dict(algorithm_type="sde-dpmsolver++")
CASES = [
    ("sd", "euler_karras", D.EulerDiscreteScheduler, dict(use_karras_sigmas=True)),
    ("sd", "euler_ancestral", D.EulerAncestralDiscreteScheduler, {}),
    ("sd", "heun", D.HeunDiscreteScheduler, {}),
    ("sd", "dpm_2", D.KDPM2DiscreteScheduler, {}),
    ("sd", "dpm_2_ancestral", D.KDPM2AncestralDiscreteScheduler, {}),
    ("sd", "lms_beta", D.LMSDiscreteScheduler, dict(use_beta_sigmas=True)),
    ("sd", "ddpm", D.DDPMScheduler, {}),
    ("sd", "deis", D.DEISMultistepScheduler, {}),
    ("sd", "lcm", D.LCMScheduler, {}),
    ("sd", "sa_solver", D.SASolverScheduler, {}),
    ("sd", "uni_pc_bh2", D.UniPCMultistepScheduler, {}),
    ("sd", "TCDScheduler", D.TCDScheduler, {}),
    ("sd", "dpmpp_2m_sde_heun", D.DPMSolverMultistepScheduler, dict(SDE, solver_type="heun")),
    ("sd", "dpmpp_3m_sde_gpu", D.DPMSolverMultistepScheduler, dict(SDE, solver_order=3)),
    ("sdxl", "dpmpp_2m_karras", D.DPMSolverMultistepScheduler, dict(use_karras_sigmas=True)),
    ("sdxl", "dpmpp_2m_sde_exponential", D.DPMSolverMultistepScheduler, dict(SDE, use_exponential_sigmas=True)),
    ("ddpm", "ddim", D.DDIMScheduler, {}),
    ("wan21", "euler", D.FlowMatchEulerDiscreteScheduler, dict(shift=3.0)),
    ("wan21", "dpmpp_2m", D.DPMSolverMultistepScheduler, {}),
    ("sd3", "heun", D.FlowMatchHeunDiscreteScheduler, {}),
    ("sd3", "DPMSolverMultistepScheduler", D.DPMSolverMultistepScheduler, FLOW),
    ("hunyuanvideo15", "uni_pc", D.UniPCMultistepScheduler, dict(FLOW, flow_shift=5.0)),
    ("krea2", "uni_pc", D.UniPCMultistepScheduler, FLOW),
    ("zimage", "euler_beta", D.FlowMatchEulerDiscreteScheduler, dict(use_beta_sigmas=True)),
    ("stableaudio", "euler", D.EDMEulerScheduler, {}),
]


def with_scheduler(path, scheduler_class, **settings):
    pipe = copy.copy(stock_pipeline(path))
    pipe.scheduler = scheduler_class.from_config(pipe.scheduler.config, **settings)
    return pipe


@pytest.mark.parametrize(("family", "name", "scheduler_class", "settings"), CASES, ids=lambda v: str(v)[:24])
def test_a_name_gives_stock_with_that_scheduler(family, name, scheduler_class, settings, engine, folder):
    call = tiny.CALLS[family]
    ours = arrays(engine(family).generate(seed=0, scheduler=name, diffusers_kwargs=call))
    assert same(ours, stock(with_scheduler(folder(family), scheduler_class, **settings), 0, **call))
    assert not same(ours, arrays(engine(family).generate(seed=0, diffusers_kwargs=call)))


@pytest.mark.parametrize("name", ["euler", "ddim", "dpmpp_2m", "uni_pc"])
def test_the_settings_that_a_plan_holds_are_those_that_run(name, folder, tmp_path):
    """Stable Diffusion 1.5's config has no timestep_spacing, whose default differs by class, and a key of DDIM's."""
    path = shutil.copytree(folder("sd"), tmp_path / "sd")
    saved = dict(beta_schedule="scaled_linear", skip_prk_steps=True, steps_offset=1, clip_sample_range=2.0)
    (path / "scheduler/scheduler_config.json").write_text(json.dumps(saved))
    index = json.loads((path / "model_index.json").read_text()) | {"scheduler": ["diffusers", "PNDMScheduler"]}
    (path / "model_index.json").write_text(json.dumps(index))
    choice = open_model(dict(model_path=path, device="cpu")).admit(dict(prompt="a", scheduler=name)).scheduler
    running = choice.build(D.PNDMScheduler.from_pretrained(path, subfolder="scheduler")).config
    own = inspect.signature(getattr(D, choice.name)).parameters  # a config also carries the keys that it ignores
    assert choice.settings == {key: running[key] for key in own}


def test_ddim_does_not_clip_latents_and_so_equals_euler(engine, folder):
    call = tiny.CALLS["sdxl"]
    ours = arrays(engine("sdxl").generate(seed=0, scheduler="ddim", **call))
    assert close(ours, stock(stock_pipeline(folder("sdxl")), 0, **call))
    assert not close(ours, stock(with_scheduler(folder("sdxl"), D.DDIMScheduler), 0, **call))


def test_a_sampler_with_its_own_noise_follows_the_seed(engine, folder):
    call = tiny.CALLS["sd"]
    first, again = (arrays(engine("sd").generate(seed=0, scheduler="dpmpp_sde", **call)) for _ in range(2))
    assert same(first, again)
    fixed = engine("sd").generate(seed=0, scheduler="dpmpp_sde", scheduler_config={"noise_sampler_seed": 7}, **call)
    pipe = with_scheduler(folder("sd"), D.DPMSolverSDEScheduler, noise_sampler_seed=7)
    assert same(arrays(fixed), stock(pipe, 0, **call))


def test_unipc_takes_a_pipelines_list_of_sigmas(engine, folder):
    call = tiny.CALLS["zimage"]
    pipe = with_scheduler(folder("zimage"), D.UniPCMultistepScheduler, **FLOW, flow_shift=3.0)
    expected = stock(pipe, 0, sigmas=np.array([1, 0.75, 0.5, 0.25]), **call)
    assert same(arrays(engine("zimage").generate(seed=0, scheduler="uni_pc", **call)), expected)


@pytest.mark.parametrize("name", ["uni_pc", "euler_beta"])
def test_on_trained_flow_weights_another_solver_reaches_the_same_image(name, demo):
    """Comparing with stock is not enough: a scheduler that misread the denoiser's output would do so there too."""
    call = dict(prompt=PROMPT, seed=1, true_cfg_scale=1, num_inference_steps=20)
    assert 30 < psnr(demo.generate(scheduler=name, **call).images[0], demo.generate(**call).images[0]) < 100


@pytest.mark.long
def test_on_pretrained_weights_two_solvers_reach_the_same_image():
    config = {"timestep_spacing": "trailing"}
    with Engine.from_pretrained(**CIFAR, device="cpu", num_inference_steps=30) as model:
        ddim = model.generate(seed=0, scheduler="ddim", scheduler_config=config | {"clip_sample": False})
        dpm = model.generate(seed=0, scheduler="dpmpp_2m", scheduler_config=config)
    assert 22 < psnr(ddim.images[0], dpm.images[0]) < 100


def test_a_request_overrides_what_was_given_at_load(folder):
    call, path = tiny.CALLS["sd"], folder("sd")
    karras, third = dict(use_karras_sigmas=True), dict(solver_order=3)
    with Engine.from_pretrained(path, device="cpu", scheduler="dpmpp_2m", scheduler_config=karras) as model:
        for asked, scheduler_class, settings in [
            ({}, D.DPMSolverMultistepScheduler, karras),
            (dict(scheduler_config=third), D.DPMSolverMultistepScheduler, karras | third),
            (dict(scheduler="euler"), D.EulerDiscreteScheduler, {}),
        ]:
            result = model.generate(seed=0, **call, **asked)
            assert same(arrays(result), stock(with_scheduler(path, scheduler_class, **settings), 0, **call))
            assert result.request.scheduler_config == (settings or None)


def test_flow_shift_goes_to_the_chosen_scheduler(engine, folder):
    call = tiny.CALLS["wan21"]
    pipe = with_scheduler(folder("wan21"), D.FlowMatchEulerDiscreteScheduler, shift=8.0)
    ours = engine("wan21").generate(seed=0, scheduler="euler", flow_shift=8, **call)
    assert same(arrays(ours), stock(pipe, 0, **call))


def test_requests_with_different_schedulers_share_batches(engine, monkeypatch):
    assume_large_batches_pay(monkeypatch)
    model = engine("sd")
    requests = [dict(tiny.CALLS["sd"], seed=0, scheduler=name) for name in ("euler", "euler_karras", "euler_ancestral")]
    alone = [arrays(model.generate(**request)) for request in requests]
    before = model.stats()["batch_sizes"]
    for job, expected in zip(together(model, requests), alone, strict=True):
        assert close(arrays(job.result()), expected)
    assert any(size > 1 and count > before.get(size, 0) for size, count in model.stats()["batch_sizes"].items())


def test_a_plan_belongs_to_its_scheduler(demo):
    call = dict(QUICK, num_inference_steps=6, true_cfg_scale=1)
    plan = quick_plan(demo, **call | dict(prompt=[PROMPT, "a ring"], scheduler="uni_pc"))
    for name in ("uni_pc", "UniPCMultistepScheduler"):
        assert demo.generate(cache_plan=plan, scheduler=name, **call).metrics["denoiser_calls_computed"] == 3
    with pytest.raises(RequestError, match="fitted for the scheduler UniPCMultistepScheduler, not FlowMatchEuler"):
        demo.submit(cache_plan=plan, **call)
    with pytest.raises(RequestError, match="fitted for a scheduler with solver_order 2, not 3"):
        demo.submit(cache_plan=plan, scheduler="uni_pc", scheduler_config={"solver_order": 3}, **call)
    with pytest.raises(RequestError, match="cache_plan: it was fitted for the scheduler UniPC"):
        open_model(dict(model_path="demo", cache_plan=plan))
    assert open_model(dict(model_path="demo", cache_plan=plan, scheduler="uni_pc")).admit(call).request.cache_plan


def test_a_file_records_the_scheduler_and_reproduces_itself(cli, folder):
    flags = ["--scheduler", "uni_pc", "--scheduler-config", '{"solver_order": 3}', "--num-inference-steps", 4]
    run = cli("generate", "demo", "--device", "cpu", "--prompt", PROMPT, *flags, "--output-file-path", "a.png")
    assert run.status == 0, run.err
    record = json.loads(Image.open("a.png").info[PNG_KEY])
    assert (record["scheduler"], record["scheduler_config"]) == ("uni_pc", {"solver_order": 3})
    for name, more in {"b.png": [], "c.png": ["--scheduler", "euler"]}.items():  # euler has no solver_order
        assert cli("generate", "--config", "a.png", "--device", "cpu", "--output-file-path", name, *more).status == 0
    assert np.array_equal(Image.open("a.png"), Image.open("b.png"))
    assert not np.array_equal(Image.open("a.png"), Image.open("c.png"))
    assert "--scheduler: ddim cannot serve" in error_line(
        cli("generate", "demo", "--prompt", "a", "--scheduler", "ddim")
    )


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("flux", dict(scheduler="DDIMScheduler"), "scheduler: DDIMScheduler cannot serve .* flow matching; choose"),
        ("wan21", dict(scheduler="euler_ancestral"), "scheduler: euler_ancestral cannot serve this model"),
        ("sd", dict(scheduler="FlowMatchEulerDiscreteScheduler"), "scheduler: FlowMatch.* cannot serve"),
        ("sd", dict(scheduler="EDMEulerScheduler"), "scheduler: EDMEulerScheduler cannot serve"),
        ("minimax-h3", dict(scheduler="uni_pc"), "scheduler: uni_pc cannot serve .*; choose from euler, lcm$"),
        ("sd", dict(scheduler="dpmpp2m"), "did you mean dpmpp_2m"),
        ("sd", dict(scheduler="AutoencoderKL"), "diffusers has no scheduler for AutoencoderKL"),
        ("zimage", dict(scheduler="res_multistep"), "no scheduler for res_multistep; choose from euler, lcm, uni_pc"),
        ("zimage", dict(scheduler="dpmpp_2m"), "set_timesteps takes sigmas, and DPMSolverMultistepScheduler is not"),
        ("flux3", dict(scheduler="heun"), "set_timesteps takes sigmas"),
        ("flux", dict(scheduler="dpmpp_2m"), "scheduler: .* only with use_dynamic_shifting"),
        ("sd", dict(scheduler="ddim_karras"), "DDIMScheduler has no karras spacing"),
        ("wan21", dict(scheduler="dpmpp_2m_karras"), "do not fall from 1 to 0"),
        ("ddpm", dict(scheduler="euler"), "needs its input scaled"),
        ("ddpm", dict(scheduler="uni_pc"), "step takes generator"),
        ("flux", dict(scheduler="heun", scheduler_config={"shift": 2}), "^scheduler: FluxPipeline needs"),
        ("wan21", dict(scheduler_config={"solver_type": "bh1"}), "scheduler_config: .* gives NaN"),
        ("flux", dict(scheduler_config={"shfit": 2}), "has no setting shfit; did you mean shift"),
        ("flux", dict(scheduler_config={"use_beta_sigmas": "false"}), "use_beta_sigmas should be a valid boolean"),
        ("sd", dict(scheduler_config={"timestep_spacing": "even"}), "timestep_spacing should be 'leading'"),
        ("flux", dict(scheduler_config={"shift": {"a": 1}}), "scheduler_config: shift should be text"),
        ("flux", dict(scheduler_config={"shift": float("nan")}), "scheduler_config: shift should be text"),
        ("flux", dict(scheduler_config={"shift": None}), "scheduler_config: .* fails with these settings"),
        ("flux", dict(scheduler_config={"num_train_timesteps": 10**12}), "over the limit of 10,000"),
        ("wan21", dict(scheduler_config={"solver_order": 500}), "over the limit of 4"),
        ("flux", dict(scheduler_config={"shift": 2}, flow_shift=3), "and so does flow_shift"),
        ("krea2", dict(scheduler_config={"shift": 2}), "a fixed shift has no effect"),
    ],
)
def test_what_cannot_work_is_refused_before_any_weights_load(family, options, message, folder):
    model = dict(model_path=folder(family), device="cpu")
    with pytest.raises(RequestError, match=message):
        open_model(model | options)
    with pytest.raises(RequestError, match=message):
        open_model(model).admit(dict(options, diffusers_kwargs=tiny.ALL_CALLS[family]))


def test_a_scheduler_that_fails_only_in_the_run_is_named_in_the_error(engine):
    with pytest.raises(RequestError, match="scheduler: DDPMPipeline cannot run with this DDIMScheduler"):
        engine("ddpm-variance").generate(scheduler="ddim", num_inference_steps=2)


def test_every_sampler_name_has_a_case():
    tested = {name for _, name, _, _ in CASES} | {"dpmpp_sde"}
    assert all(any(name.startswith(sampler) for name in tested) for sampler in SAMPLERS)
