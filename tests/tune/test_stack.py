"""Plans with other techniques than the forecast: finding them, and applying them."""

import json
import logging
from pathlib import Path

import numpy as np
import pytest
import tiny_decoders
import torch
from PIL import Image

from impasto import Engine, ImpastoError, ImpastoWarning, Plan, RequestError
from impasto.accelerators.forecast.plan import PlanSet
from impasto.engine.metrics import RunMetrics
from impasto.engine.open_model import open_model
from impasto.server.options import Limits
from impasto.server.protocol import JobSpec
from impasto.server.worker.diffusion.inputs import ServingInputs

import tiny
from helpers import PROMPT, STANDARD_CALL, arrays, psnr, same, stock, stock_pipeline

pytestmark = pytest.mark.usefixtures("assumed_times")

PROMPTS = [PROMPT, "a small blue cross on grass", "a large white square on water"]
INT8 = {"quantization": "int8-matmul"}
CALL = dict(prompt=PROMPT, seed=1, num_inference_steps=4)


def plan_for(engine, steps=4, **fields):
    target = engine.processor.target(engine.processor.admit(CALL | dict(num_inference_steps=steps)))
    count = fields.get("num_inference_steps", steps)
    return Plan(fitted_for=target, steps=count, first_loop=count, computed=[*range(count)], **fields)


@pytest.fixture
def decoder(tmp_path):
    return str(tiny_decoders.write(tiny_decoders.taesd(8, width=8, levels=2), tmp_path / "tiny.safetensors"))


def test_a_plan_of_fewer_steps_is_stock_with_that_count(demo, folder, cli):
    plan_for(demo, 12, num_inference_steps=3).save("plan.json")
    flags = ["--num-inference-steps", 12, "--prompt", PROMPT, "--seed", 1, "--cache-plan", "plan.json"]
    assert "warning" not in cli("generate", "demo", "--device=cpu", *flags, "--output-file-path", "a.png").err
    expected = stock(stock_pipeline(folder("demo")), 1, prompt=PROMPT, **STANDARD_CALL | dict(num_inference_steps=3))
    assert psnr(Image.open("a.png"), expected[0]) > 65
    cli("generate", "--config", "a.png", "--device=cpu", "--output-file-path", "b.png")
    assert np.array_equal(Image.open("a.png"), Image.open("b.png"))


def test_a_plan_applies_each_of_its_techniques(demo, decoder, cli, caplog):
    loading, truncation = INT8 | {"tiny_decoder": decoder}, {"cfg_truncation": {"after": 0.5}}
    plan = plan_for(
        demo, 8, num_inference_steps=4, load_options=loading, use_tiny_decoder=True, accelerators=truncation
    )
    plan.save("plan.json")
    with Engine.from_pretrained("demo", device="cpu", **loading) as by_hand:
        expected = by_hand.generate(**CALL, use_tiny_decoder=True, accelerators=truncation).images[0]
    with Engine.from_pretrained("demo", device="cpu", cache_plan="plan.json") as planned:
        result = planned.generate(**CALL | dict(num_inference_steps=8))
    assert np.array_equal(result.images[0], expected) and not result.warnings

    flags = ["--num-inference-steps", 8, "--prompt", PROMPT, "--seed", 1, "--cache-plan", "plan.json"]
    caplog.clear()
    run = cli("generate", "demo", "--device=cpu", *flags, "--output-file-path", "a.png")
    assert "loading with quantization int8-matmul" in caplog.text and "warning" not in run.err
    cli("generate", "--config", "a.png", "--device=cpu", "--output-file-path", "b.png")
    assert min(psnr(Image.open(name), expected) for name in ("a.png", "b.png")) > 65


def test_an_engine_without_the_load_options_names_them(demo, tmp_path):
    with pytest.raises(RequestError, match="cache_plan: it needs a model that is loaded with quantization int8-matmul"):
        demo.submit(**CALL, cache_plan=plan_for(demo, load_options=INT8))
    with pytest.raises(RequestError, match="loaded with quantization int8-matmul"):
        Engine.from_pretrained("demo", quantization="int8", cache_plan=plan_for(demo, load_options=INT8))

    plan = plan_for(demo, load_options=INT8, fallback=plan_for(demo, num_inference_steps=2))
    with pytest.warns(ImpastoWarning, match="loaded with quantization int8-matmul, so its fallback"):
        result = demo.generate(**CALL, cache_plan=plan)
    assert same(arrays(result), arrays(demo.generate(**CALL | dict(num_inference_steps=2))))

    plan.save(file := tmp_path / "plan.json")
    inputs = ServingInputs(demo.processor, {}, {"low": str(file)}, Limits())
    served = inputs.admit(JobSpec(task="image", values=dict(prompt=PROMPT, quality="low", lora=[])))
    assert served.request.cache_plan == plan.fallback and "its fallback" in served.warnings[0]


def test_a_four_step_model_gets_a_plan(demo):
    plan = demo.tune(PROMPTS, min_psnr=36, num_inference_steps=4, num_outputs_per_prompt=1, techniques=["int8"])
    assert plan.load_options["quantization"] == "int8-matmul" and plan.fallback is None
    assert plan.score.speed == pytest.approx(6 / 4)
    full = [demo.generate(PROMPTS[seed], seed=seed, num_inference_steps=4).images[0] for seed in (1, 2)]
    with Engine.from_pretrained("demo", device="cpu", cache_plan=plan) as engine:
        ours = [engine.generate(PROMPTS[seed], seed=seed, num_inference_steps=4).images[0] for seed in (1, 2)]
    assert plan.score.mean_psnr == pytest.approx(np.mean(list(map(psnr, ours, full))), abs=0.01)


@pytest.mark.long
def test_the_stack_beats_its_parts_and_keeps_a_fallback(demo, caplog):
    options = dict(min_psnr=28, num_inference_steps=12, num_outputs_per_prompt=2, height=32, width=32)
    alone = [demo.tune(PROMPTS, techniques=name, **options).score.speed for name in ("forecast", "fewer-steps", "int8")]
    with caplog.at_level(logging.INFO, "impasto.tune"):
        plan = demo.tune(PROMPTS, **options)
    assert plan.score.speed > max(alone) and plan.load_options
    assert min(plan.score.mean_psnr, plan.fallback.score.mean_psnr) >= 28
    assert "It needs load options: quantization int8-matmul" in caplog.text


def test_the_tiny_decoder_is_used_only_if_the_floor_allows(decoder):
    """It has random weights, so its images are far from the VAE's."""
    options = dict(num_inference_steps=4, num_outputs_per_prompt=1, techniques=["tiny-decoder", "fewer-steps"])
    with Engine.from_pretrained("demo", device="cpu", tiny_decoder=decoder) as engine:
        low, high = (engine.tune(PROMPTS, min_psnr=floor, **options) for floor in (1, 20))
        assert (low.use_tiny_decoder, high.use_tiny_decoder) == (True, False)
        result = engine.generate(**CALL, cache_plan=low)
    assert result.request.use_tiny_decoder and not result.warnings


def test_a_technique_that_cannot_act_is_left_out_with_its_reason(cli, folder):
    flags = ["--num-inference-steps", 6, "--speedup", 2, "--num-outputs-per-prompt", 2, "--device", "cpu"]
    out = cli("tune", folder("ddpm"), *flags).out
    for text in ("block-cache: this model has no stack", "sparse-attention: it is faster only on", "cfg-truncation: "):
        assert text in out


def test_a_technique_with_no_step_to_act_on_or_with_its_name_taken_is_left_out(cli, folder):
    Path("mine.py").write_text(
        "from impasto.accelerators.base import Accelerator\nclass Mine(Accelerator):\n    name = 'cfg_truncation'\n"
        "    from_request = classmethod(lambda cls, request, checkpoint: None)\n"
    )
    flags = ["--num-inference-steps=10", "--speedup=5", "--num-outputs-per-prompt=1", "--height=32", "--width=32"]
    flags += ["--techniques", "forecast", "block-cache", "cfg-truncation", "--accelerator-path=mine.py"]
    out = cli("tune", folder("flux"), "--device=cpu", "--max-sequence-length=8", *flags, "--prompt", "a", "b").out
    assert "block-cache: it was tried on 2 of 10 steps" in out and "cfg-truncation: a file in accelerator_path" in out


def test_rows_bring_their_own_images_and_sizes(cli, folder, engine):
    for number in range(3):
        tiny.GRADIENT.rotate(90 * number).save(f"{number}.png")
    rows = [dict(prompt="a fox", image_path=f"{k}.png", height=32, width=32 + 16 * k) for k in range(3)]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    common = dict(num_inference_steps=8, strength=1, max_sequence_length=8)
    flags = [f"--{name}={value}" for name, value in common.items()]
    flags += ["--device=cpu", "--speedup=2", "--num-outputs-per-prompt=1", "--techniques=forecast"]
    assert cli("tune", folder("flux"), "--requests=rows.jsonl", *flags).status == 0
    model = engine("flux")
    pairs = [
        [model.generate(**rows[k], **common, seed=k, cache_plan=plan) for plan in ("plan.json", None)] for k in (1, 2)
    ]
    assert not any(planned.warnings for planned, _ in pairs)
    scores = [psnr(planned.images[0], full.images[0]) for planned, full in pairs]
    assert Plan.load("plan.json").score.mean_psnr == pytest.approx(np.mean(scores), abs=0.01)

    with pytest.raises(RequestError, match=r"requests: \[1]: strength: differs from the first row's"):
        model.tune(requests=[rows[0], rows[1] | dict(strength=0.5)], speedup=2, **common)
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, [*rows, dict(prompt="a", image_path="none.png")])))
    assert "rows.jsonl, line 4: " in cli("tune", folder("flux"), "--requests=rows.jsonl", *flags).err


def test_stereo_audio_is_scored_as_it_is_delivered(engine):
    """Its array is transposed in memory."""
    model, call = engine("stableaudio"), dict(num_inference_steps=4, audio_length=1.0)
    plan = model.tune(["a", "b"], speedup=2, num_outputs_per_prompt=1, techniques="fewer-steps", **call)
    ours, full = (model.generate("b", seed=1, cache_plan=each, **call).audio[0] for each in (plan, None))
    assert not full.flags.c_contiguous
    assert plan.score.mean_psnr == pytest.approx(10 * np.log10(np.abs(full).max() ** 2 / np.square(ours - full).mean()))


def test_a_modular_pipeline_runs_on_each_engine_that_is_loaded(cli, folder):
    flags = ["--num-inference-steps=2", "--num-frames=1", "--height=32", "--width=32", "--max-sequence-length=8"]
    flags += ["--min-psnr=1", "--num-outputs-per-prompt=1", "--techniques=int8", "--prompt", "a", "b"]
    assert cli("tune", folder("wan21-modular"), "--device=cpu", *flags).status == 0
    assert Plan.load("plan.json").load_options["quantization"] == "int8-matmul"


@pytest.mark.long
def test_an_engine_with_several_ranks_is_tuned_without_load_options(folder):
    call = dict(height=32, width=32, max_sequence_length=8, num_inference_steps=6, num_outputs_per_prompt=1)
    with Engine.from_pretrained(folder("sd3"), device="cpu", num_gpus=2, enable_cfg_parallel=True) as engine:
        plan = engine.tune(PROMPTS, speedup=2, **call)
        assert not plan.load_options and engine.generate(PROMPT, cache_plan=plan, **call).images


def test_a_fallback_is_sought_when_the_best_plan_keeps_every_step(demo):
    """int8 alone is the fastest, and three steps of four reach the floor too."""
    call = dict(num_inference_steps=4, num_outputs_per_prompt=1)
    scores = [
        psnr(*(demo.generate(PROMPTS[seed], seed=seed, num_inference_steps=steps).images[0] for steps in (3, 4)))
        for seed in (1, 2)
    ]
    plan = demo.tune(PROMPTS, min_psnr=np.mean(scores) - 0.2, techniques=["int8", "fewer-steps"], **call)
    assert plan.load_options and plan.fallback.num_inference_steps == 3


def test_a_plans_tiny_decoder_is_found_from_another_folder(decoder, monkeypatch):
    monkeypatch.chdir(Path(decoder).parent)
    with Engine.from_pretrained("demo", device="cpu", tiny_decoder=Path(decoder).name) as engine:
        plan = engine.tune(
            PROMPTS, min_psnr=1, num_inference_steps=4, num_outputs_per_prompt=1, techniques="tiny-decoder"
        )
    monkeypatch.chdir(Path(decoder).parent.parent)
    with Engine.from_pretrained("demo", device="cpu", cache_plan=plan) as engine:
        assert engine.generate(**CALL).request.use_tiny_decoder


def test_a_load_option_that_the_full_run_had_too_is_no_difference():
    """As when a sparser attention is tuned for a model that is loaded with sparse attention."""
    with Engine.from_pretrained("demo", device="cpu", **INT8) as engine:
        assert not engine.generate(**CALL, cache_plan=plan_for(engine, load_options=INT8)).warnings


def test_an_engine_that_was_asleep_stays_so(folder):
    with Engine.from_pretrained("demo", device="cpu") as engine:
        engine.sleep()
        for attempt in (lambda: engine.tune(PROMPTS, speedup=2), lambda: engine.generate(**CALL)):
            with pytest.raises(ImpastoError, match="asleep"):
                attempt()


@pytest.mark.gpu
def test_the_callers_engine_sleeps_while_another_is_measured(cuda, monkeypatch):
    with Engine.from_pretrained("demo", device="cuda") as engine:
        devices, begin = set(), RunMetrics.begin_run
        weight = lambda: next(engine._model.denoisers[0].parameters())  # noqa: E731
        monkeypatch.setattr(RunMetrics, "begin_run", lambda run: devices.add(weight().device.type) or begin(run))
        engine.tune(PROMPTS, min_psnr=20, num_inference_steps=2, num_outputs_per_prompt=1, techniques=["int8"])
        assert devices == {"cuda", "cpu"} and weight().device == torch.device("cuda", 0)
        assert engine.generate(**CALL).images


def test_load_options_that_are_refused_here_give_way_to_the_fallback(demo, cli, caplog):
    """As with a plan from another machine."""
    absent = {"tiny_decoder": "/absent/tiny.safetensors"}
    plan = plan_for(demo, load_options=absent, fallback=plan_for(demo, num_inference_steps=2))
    expected = demo.generate(**CALL | dict(num_inference_steps=2)).images[0]
    with (
        Engine.from_pretrained("demo", device="cpu", cache_plan=plan) as engine,
        pytest.warns(ImpastoWarning, match="its fallback"),
    ):
        assert np.array_equal(engine.generate(**CALL).images[0], expected)
    assert "tiny.safetensors does not exist" in caplog.text and "loading with" not in caplog.text

    plan.save("plan.json")
    flags = ["--num-inference-steps", 4, "--prompt", PROMPT, "--seed", 1, "--cache-plan", "plan.json"]
    assert "its fallback" in cli("generate", "demo", "--device=cpu", *flags, "--output-file-path", "a.png").err
    assert psnr(Image.open("a.png"), expected) > 65

    with pytest.raises(RequestError, match=r"^cache_plan: .*does not exist.*tune again"):
        Engine.from_pretrained("demo", device="cpu", cache_plan=plan_for(demo, load_options=absent))
    with pytest.raises(RequestError, match=r"^scheduler: "):
        Engine.from_pretrained("demo", device="cpu", cache_plan=plan, scheduler="none such")


@pytest.mark.gpu
def test_a_plan_with_int8_convolutions_runs_its_fallback_on_a_gpu(cuda, demo):
    plan = plan_for(demo, load_options={"int8_convolutions": "vae"}, fallback=plan_for(demo, num_inference_steps=2))
    with (
        Engine.from_pretrained("demo", device="cuda", cache_plan=plan) as engine,
        pytest.warns(ImpastoWarning, match="its fallback"),
    ):
        assert engine.generate(**CALL).request.cache_plan == plan.fallback


def test_of_several_plans_only_that_for_the_default_steps_needs_its_load_options(demo, tmp_path):
    plans = PlanSet(plans=[plan_for(demo, load_options=INT8), plan_for(demo, 8, num_inference_steps=2)])
    plans.save(file := tmp_path / "plans.json")
    options = dict(cache_plan=str(file), num_inference_steps=8)
    processor = open_model(dict(model_path="demo", device="cpu") | options)
    assert processor.checkpoint.options.quantization is None
    assert processor.admit(dict(prompt=PROMPT)).arguments["num_inference_steps"] == 2
    card = ServingInputs(processor, options, {"low": str(file)}, Limits()).describe()
    assert card["default_plan"]["steps"] == card["plans"][0]["steps"] == 8
