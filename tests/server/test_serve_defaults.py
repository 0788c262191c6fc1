"""The sampling flags of `serve` are the defaults of its requests, on one engine and on the diffusion graph."""

import asyncio
import copy
import json

import diffusers as D
import numpy as np
import openai
import pytest
from admission import plain_model

from impasto import RequestError
from impasto.engine.open_model import open_model
from impasto.media.record import PNG_KEY
from impasto.request import NOT_STORED
from impasto.server.openai.bodies import ImageGeneration
from impasto.server.openai.job_specs import job_spec_for
from impasto.server.options import Limits
from impasto.server.protocol import JobSpec
from impasto.server.worker.diffusion.inputs import ServingInputs
from impasto.server.worker.diffusion.redaction import Redactor

import tiny
from helpers import ROOT, close, stock, stock_pipeline
from loading import write_lora
from serving import Server, image_of, png

DEFAULTS = dict(height=64, width=32, num_inference_steps=3, guidance_scale=2.0, negative_prompt="blur")
KARRAS = dict(use_karras_sigmas=True)


def sdxl_server(home, folder, *flags):
    defaults = [word for name, value in DEFAULTS.items() for word in (f"--{name}", value)]
    defaults += ["--scheduler", "dpmpp_2m", "--scheduler-config", json.dumps(KARRAS), "--strength", 0.7]
    return Server(home, folder("sdxl"), "--served-model-name", "sdxl", *defaults, *flags)


@pytest.fixture(scope="module")
def engine_server(folder, tmp_path_factory):
    with sdxl_server(tmp_path_factory.mktemp("engine"), folder) as server:
        yield server


@pytest.fixture(scope="module")
def split_server(folder, tmp_path_factory):
    home = tmp_path_factory.mktemp("split")
    lora = write_lora(home / "ink.safetensors", stock_pipeline(folder("sdxl")), 0, parts=["unet"])
    with sdxl_server(home, folder, "--graph", "diffusion", "--lora-path", lora, "--lora-scale", 0) as server:
        yield server


@pytest.fixture(params=["engine_server", pytest.param("split_server", marks=pytest.mark.long)])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def expected(folder):
    def make(seed, scheduler_class, settings, pipeline=D.DiffusionPipeline, **call):
        pipe = copy.copy(stock_pipeline(folder("sdxl"), pipeline))
        pipe.scheduler = scheduler_class.from_config(pipe.scheduler.config, **settings)
        return stock(pipe, seed, prompt="a fox", **call)

    return make


def test_a_bare_prompt_gets_the_flags(server, expected):
    reply = server.client.images.generate(prompt="a fox")
    image, seed = image_of(reply.data[0]), reply.data[0].seed
    assert close([np.asarray(image)], expected(seed, D.DPMSolverMultistepScheduler, KARRAS, **DEFAULTS))
    assert reply.defaults["num_inference_steps"] == "the options given when loading"
    assert reply.defaults["guidance_rescale"] == "the pipeline"
    assert (DEFAULTS | dict(scheduler="dpmpp_2m", scheduler_config=KARRAS)).items() <= json.loads(
        image.info[PNG_KEY]
    ).items()
    assert DEFAULTS.items() <= server.http.get("/v1/models").json()["data"][0]["fields"].items()


def test_a_request_overrides_the_defaults(server, expected):
    trailing = {"timestep_spacing": "trailing"}
    asked = dict(seed=1, num_inference_steps=2, scheduler="euler_ancestral", scheduler_config=trailing)
    reply = server.client.images.generate(prompt="a fox", size="32x32", extra_body=asked)
    call = DEFAULTS | dict(height=32, num_inference_steps=2)
    wanted = expected(1, D.EulerAncestralDiscreteScheduler, trailing, **call)
    assert close([np.asarray(image_of(reply.data[0]))], wanted)


def test_an_edit_gets_the_defaults_that_its_pipeline_takes(server, expected):
    asked = dict(seed=1, scheduler_config={"solver_order": 1})
    reply = server.client.images.edit(prompt="a fox", image=("a.png", png(tiny.GRADIENT)), extra_body=asked)
    call = {name: value for name, value in DEFAULTS.items() if name not in ("height", "width")}
    call |= dict(pipeline=D.StableDiffusionXLImg2ImgPipeline, image=tiny.GRADIENT, strength=0.7)
    wanted = expected(1, D.DPMSolverMultistepScheduler, KARRAS | {"solver_order": 1}, **call)
    assert close([np.asarray(image_of(reply.data[0]))], wanted)


@pytest.mark.parametrize(
    ("size", "masked", "made"), [("auto", False, (96, 64)), ("48x32", False, (48, 32)), ("auto", True, (48, 32))]
)
def test_an_edit_keeps_its_shape_or_has_the_size_asked_for(size, masked, made, server):
    image = tiny.GRADIENT.resize((96, 64))
    mask = {"mask": ("m.png", png(image.convert("L")))} if masked else {}
    reply = server.client.images.edit(prompt="a fox", image=("a.png", png(image)), size=size, **mask)
    assert image_of(reply.data[0]).size == made


def test_a_scheduler_that_cannot_serve_the_model_is_a_400(server):
    with pytest.raises(openai.BadRequestError) as refused:
        server.client.images.generate(prompt="a", extra_body={"scheduler": "FlowMatchEulerDiscreteScheduler"})
    assert refused.value.param == "scheduler"


@pytest.mark.long
def test_the_diffusion_graph_equals_stock_diffusers(split_server, expected):
    client, (wanted,) = split_server.client, expected(1, D.DPMSolverMultistepScheduler, KARRAS, **DEFAULTS)

    def generate(**fields):
        return image_of(client.images.generate(prompt="a fox", extra_body={"seed": 1} | fields).data[0])

    assert np.array_equal(generate(), wanted)
    assert not np.array_equal(generate(lora="ink"), wanted)
    assert client.models.retrieve("sdxl").stages == ["encode", "denoise", "decode"]
    assert split_server.metric("graph_stage_run_seconds_total", stage="denoise") > 0
    assert split_server.metric("batch_size_count") > 0
    with pytest.raises(openai.BadRequestError, match="partial_images"):
        client.images.generate(prompt="a fox", stream=True, partial_images=1)
    with pytest.raises(openai.NotFoundError, match="has POST /v1/images/generations"):
        client.chat.completions.create(model="sdxl", messages=[{"role": "user", "content": "Hello."}])


def serving_inputs(limits=None, **options):
    options |= dict(model_path=str(ROOT / "benchmarks/scenes-flux"), device="cpu")
    return ServingInputs(open_model(options), options, {}, Limits.parse(limits or {}))


def test_a_default_past_a_limit_stops_the_start():
    with pytest.raises(RequestError, match="num_inference_steps: 20 steps is over the limit of 10"):
        serving_inputs({"max_steps": 10}, num_inference_steps=20)


def test_the_limit_on_pixels_sees_a_size_that_follows_the_input():
    values = dict(prompt="a", image_path=png(tiny.GRADIENT.resize((32, 128))), width=64, quality="auto", lora=[])
    with pytest.raises(RequestError, match="height: 16,384 pixels is over the limit of 8,192"):
        serving_inputs({"max_pixels": 8192}).admit(JobSpec("image", values))


def test_the_default_step_count_picks_among_the_default_plans():
    plans = ROOT / "tests/promises/stored/plan-v2-set.json"
    last = json.loads(plans.read_text())["plans"][-1]
    steps = last["fitted_for"]["num_inference_steps"]
    served = serving_inputs(cache_plan=str(plans), num_inference_steps=steps)
    call = served.admit(JobSpec("image", dict(prompt="a", quality="auto", lora=[])))
    assert call.request.num_inference_steps == served.describe()["default_plan"]["steps"] == steps
    with pytest.raises(RequestError, match=r"cache_plan: it was fitted for num_inference_steps .* not 999"):
        serving_inputs(cache_plan=str(plans), num_inference_steps=999)


def test_a_record_hides_the_path_of_a_default_image():
    options = dict(model_path="demo", diffusers_kwargs={"ip_adapter_image": "/secret/style.png", "prompt_2": "a"})
    record = Redactor("demo", open_model(options).checkpoint, options).record(options)
    assert record["diffusers_kwargs"] == {"ip_adapter_image": NOT_STORED, "prompt_2": "a"}


PLANS = str(ROOT / "tests/promises/stored/plan-v2-set.json")
ACCELERATORS, BLOCK_CACHE = {"mine": {"every": 2}}, {"residual_diff_threshold": 1}


@pytest.fixture
def to_engine(monkeypatch):
    """Return a function that gives the request fields which a body hands to the engine of a server with plans."""
    options = dict(model_path=str(ROOT / "benchmarks/scenes-flux"), device="cpu", cache_plan=PLANS)
    processor, seen = open_model(options), []
    inputs = ServingInputs(processor, options, {"fast": PLANS}, Limits())
    resolved = processor.admit(dict(prompt="a", speedup=1))
    monkeypatch.setattr(processor, "admit", lambda values: seen.append(values) or resolved)

    def convert(**body):
        inputs.admit(asyncio.run(job_spec_for(plain_model(), ImageGeneration.parse(body), "image")))
        return seen.pop()

    return convert


def test_a_requests_accelerators_replace_the_default_plan(to_engine):
    assert "num_inference_steps" in to_engine()
    assert to_engine(accelerators=ACCELERATORS) == {"accelerators": ACCELERATORS}


def test_accelerators_combine_with_each_other_and_with_a_named_plan(to_engine):
    both, expected = dict(cache_dit_params=BLOCK_CACHE, accelerators=ACCELERATORS), dict(cache_config=BLOCK_CACHE)
    expected["accelerators"] = ACCELERATORS
    assert to_engine(speedup=1, **both) == expected | {"speedup": 1}
    planned = to_engine(quality="fast", **both)
    assert expected.items() <= planned.items() and planned["cache_plan"]


@pytest.mark.parametrize("asked", [dict(accelerators=ACCELERATORS), dict(cache_dit_params={})], ids=str)
@pytest.mark.parametrize("quality", ["exact", "high"])
def test_an_exact_request_takes_no_accelerator(quality, asked, to_engine):
    with pytest.raises(RequestError, match="cannot be given with quality; drop one"):
        to_engine(quality=quality, **asked)


def test_a_client_never_sees_or_sets_the_accelerator_path():
    options = dict(model_path="demo", accelerator_path=["/my secret/skip.py"])
    redactor = Redactor("demo", open_model(dict(model_path="demo")).checkpoint, options)
    assert redactor.record(options)["accelerator_path"] == NOT_STORED
    assert redactor.warning("/my secret/skip.py failed", JobSpec("image", {})) == "<path> failed"
    with pytest.raises(RequestError, match="accelerator_path: no such option"):
        ImageGeneration.parse({"accelerator_path": ["skip.py"]})
