"""Fitting plans, and using them."""

import json
import shutil
from contextlib import redirect_stdout
from dataclasses import replace
from io import StringIO
from pathlib import Path
from unittest import mock

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from impasto import Engine, ImpastoWarning, Plan, Request, RequestError
from impasto.accelerators.forecast.forecast import EVEN
from impasto.cli.main import main
from impasto.engine.pipeline.scheduler_call import SchedulerCall
from impasto.tune import evaluate
from impasto.tune.evaluate import Evaluator, train_test_split
from impasto.tune.evaluate import psnr as tuned_psnr
from impasto.tune.search import admit_goal

import tiny
from helpers import GENERATE, PROMPT, STANDARD_CALL, arrays, error_line, psnr, same, stock, stock_pipeline
from loading import as_offloaded

PROMPTS = (Path(__file__).parents[2] / "examples/prompts.txt").read_text().splitlines()
STEPS = dict(num_inference_steps=16)
TINY = ["--device", "cpu", "--prompt", "a fox", "two boats", "--height", 32, "--width", 32, "--max-sequence-length", 8]


def evaluator_for(engine, **values):
    goal = admit_goal(engine.processor, values, [2], None)
    evaluator = Evaluator(engine, goal.resolved, lambda label, done: None)
    evaluator.run_references()
    return evaluator


def last_latents(engine, **request):
    """Return the last latents from each scheduler of a run."""
    last, run = {}, SchedulerCall.run

    def remembering(call, *args):
        result = run(call, *args)
        last[id(call.scheduler)] = result[0]
        return result

    with mock.patch.object(SchedulerCall, "run", remembering):
        assert not engine.generate(**request).warnings
    return last.values()


@pytest.mark.parametrize(
    ("family", "scheduler", "settings"),
    [
        ("flux", None, {}),  # one call a step
        ("sd3", None, {}),  # batched CFG
        ("wan22-i2v", None, {}),  # two calls, two transformers, a multistep sampler, more channels in than out
        ("ltx2", None, {}),  # three calls, tuple outputs, two schedulers, rescaled CFG
        ("stableaudio-sde", None, {}),  # Brownian noise
        ("ddpm-variance", None, {}),  # a UNet, fresh noise, clipping, a learned variance
        ("flux", "FlowMatchEulerDiscreteScheduler", dict(stochastic_sampling=True)),
        ("sd", "HeunDiscreteScheduler", dict(steps_offset=1)),
        ("sd", "PNDMScheduler", dict(steps_offset=1)),
        ("sd", "DPMSolverMultistepScheduler", dict(steps_offset=1)),  # a setting of -inf, which JSON lacks
    ],
)
def test_a_plan_replays_what_was_fitted(family, scheduler, settings, engine, tmp_path):
    """On the run that it was fitted to, a saved plan ends where the fit did, and closer than the unfitted rule."""
    model = engine(family, scheduler, **settings) if scheduler else engine(family)
    call = tiny.CALLS[family] | {"num_inference_steps": 12}
    outputs = dict(prompt=[call.pop("prompt"), "two boats"]) if "prompt" in call else dict(num_outputs_per_prompt=2)
    evaluator = evaluator_for(model, diffusers_kwargs=call, **outputs)
    fit = evaluator.fit(evaluator.steps // 3, EVEN)
    candidate = evaluator.score_plan(fit, weighted=True)
    candidate.plan.save(tmp_path / "plan.json")

    def closeness(**cache):
        errors = []
        for trajectory in evaluator.trajectories:
            request = trajectory.request.given() | {"speedup": None}
            pairs = zip(last_latents(model, **request | cache), last_latents(model, **request), strict=True)
            errors += [psnr(ours, full, peak=1) for ours, full in pairs]
        return np.mean(errors)

    assert candidate.score.cut >= 3
    assert closeness(cache_plan=tmp_path / "plan.json") == pytest.approx(fit.closeness, abs=0.01)
    assert fit.closeness > closeness(speedup=3)


@pytest.mark.parametrize(
    ("family", "guidance", "gaps"),
    [("flux", {}, 0), ("wan21", dict(guidance_scale=4), 1), ("sd3", dict(guidance_scale=4), 1), ("ltx2", {}, 2)],
)
def test_each_cfg_branch_but_the_last_is_weighted(family, guidance, gaps, engine):
    call = tiny.CALLS[family] | guidance | {"num_inference_steps": 6}
    evaluator = evaluator_for(engine(family), prompt=[call.pop("prompt"), "two boats"], diffusers_kwargs=call)
    for weights in evaluator.fit(2, EVEN).weights[3]:
        assert [np.count_nonzero(own) for own in weights.branches] == ([gaps] * 2 if gaps else [])


def test_weights_for_branches_are_ignored_when_cfg_is_off(demo):
    evaluator = evaluator_for(demo, prompt=PROMPTS[:2], num_inference_steps=8)
    plan = evaluator.score_plan(evaluator.fit(4, EVEN), weighted=True).plan
    with pytest.warns(ImpastoWarning):
        guided, unguided = (
            demo.generate(prompt=PROMPT, num_inference_steps=8, cache_plan=plan, true_cfg_scale=scale)
            for scale in (3, 1)
        )
    assert not guided.warnings
    assert sum("went on unfitted" in warning for warning in unguided.warnings) == 1


def test_a_plan_is_the_sum_that_its_file_states(demo, folder, tmp_path):
    """The oracle: the stock pipeline, with the documented sum put into its scheduler."""
    pipe = diffusers.DiffusionPipeline.from_pretrained(folder("demo"), dtype=torch.float32)
    evaluator, plan = evaluator_for(demo, prompt=PROMPTS[:2], num_inference_steps=8), tmp_path / "plan.json"
    evaluator.score_plan(evaluator.fit(4, EVEN), weighted=True).plan.save(plan)
    data, answers, history, step = json.loads(plan.read_text()), [], [], pipe.scheduler.step
    pipe.transformer.register_forward_hook(lambda module, args, output: answers.append(output[0]))

    def planned(output, timestep, latent, **more):
        index = len(answers) // 2 - 1
        if index in data["computed"]:
            history.insert(0, (output, latent, answers[-2] - output))
        (weights,) = data["weights"][index]
        total = weights["latents"][0] * latent
        terms = zip(weights["outputs"], weights["latents"][1:], weights["branches"], history, strict=False)
        for a, b, (c,), then in terms:
            total += a * then[0] + b * then[1] + c * then[2]
        return step(total, timestep, latent, **more)

    pipe.scheduler.step = planned
    call = STANDARD_CALL | dict(prompt=PROMPT, num_inference_steps=8)
    assert psnr(demo.generate(seed=1, cache_plan=plan, **call).images[0], stock(pipe, 1, **call)[0]) > 65


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """One real tuning of the demo, which has trained weights."""
    folder = tmp_path_factory.mktemp("tuned")
    (folder / "prompts.txt").write_text("\n".join([*PROMPTS[:7], "<b>a large red ring on sand"]))
    flags = f"--model-path demo --device cpu --num-inference-steps 16 --speedup 4 --prompt-path {folder}/prompts.txt"
    with redirect_stdout(StringIO()) as out:
        assert main(["tune", *flags.split(), "--output", f"{folder}/plan.json", "--report", f"{folder}/r.html"]) == 0
    (folder / "out.txt").write_text(out.getvalue())
    return folder


@pytest.fixture
def plan(tuned):
    return tuned / "plan.json"


def test_the_stated_score_is_true_against_stock(plan, demo, folder):
    prompts = (plan.parent / "prompts.txt").read_text().splitlines()
    scores = [
        psnr(
            demo.generate(prompt=prompts[seed], seed=seed, cache_plan=plan, **STEPS).images[0],
            stock(stock_pipeline(folder("demo")), seed, prompt=prompts[seed], **STANDARD_CALL | STEPS)[0],
        )
        for seed in range(4, 8)
    ]
    score = Plan.load(plan).score
    assert (score.mean_psnr, score.worst_psnr) == pytest.approx((np.mean(scores), min(scores)), abs=0.01)
    assert (score.cut, score.samples) == (4, 4)
    assert f"{score.mean_psnr:.1f} dB" in (plan.parent / "out.txt").read_text()


def test_a_plan_beats_no_fitting_and_fewer_steps_on_unseen_prompts(plan, demo):
    call = dict(prompt=PROMPTS[16:28], seed=100, **STEPS)
    full = demo.generate(**call).images

    def fidelity(**options):
        return np.mean(list(map(psnr, demo.generate(**call | options).images, full)))

    assert fidelity(cache_plan=plan) > max(fidelity(speedup=4), fidelity(num_inference_steps=4))


def test_the_printout_and_the_report(tuned):
    out, page = (tuned / "out.txt").read_text(), (tuned / "r.html").read_text()
    for text in ("unfitted", "block cache", "fewer steps", "Measured speed", "Worst PSNR"):
        assert text in out and text in page
    assert page.count("data:image/png") == 1 + 4 * 5
    assert "&lt;b&gt;a large" in page and "://" not in page


def test_the_image_carries_its_plan(plan, cli):
    shutil.copy(plan, "plan.json")
    flags = ["--num-inference-steps", 16, "--prompt", PROMPT, "--cache-plan", "plan.json"]
    assert "8 of 32 denoiser calls" in cli(*GENERATE, *flags, "--output-file-path", "a.png").err
    Path("plan.json").unlink()
    cli("generate", "--config", "a.png", "--device", "cpu", "--output-file-path", "b.png")
    assert np.array_equal(Image.open("a.png"), Image.open("b.png"))


def test_a_plan_follows_the_weights_and_not_their_path_or_precision(plan, demo, folder, tmp_path):
    stock_pipeline(folder("demo")).save_pretrained(tmp_path, max_shard_size="4MB")
    call = dict(prompt=PROMPT, seed=0, **STANDARD_CALL | STEPS)
    with Engine.from_pretrained(tmp_path, cache_plan=plan, device="cpu") as moved:
        # Align these weights, which are mapped from their files, as the demo's are by their conversion to float32.
        as_offloaded(part for part in moved._model.pipeline.components.values() if isinstance(part, torch.nn.Module))
        assert same(arrays(moved.generate(**call)), arrays(demo.generate(cache_plan=plan, **call)))


def test_a_plan_knows_the_size_that_came_out_its_guidance_and_its_variant(cli, folder):
    shutil.copytree(folder("flux"), "model")
    diffusers.DiffusionPipeline.from_pretrained("model", dtype=torch.float16).save_pretrained("model", variant="fp16")
    with Engine.from_pretrained("model", variant="fp16") as half, Engine.from_pretrained("model") as full:
        assert half.processor.checkpoint.fingerprint == full.processor.checkpoint.fingerprint

    common = ["--model-path", folder("sd3"), "--num-inference-steps", 6, "--prompt", "a", "b"]
    cli("tune", *common, "--speedup", 2)
    assert "warning" not in cli("generate", *common, "--cache-plan", "plan.json", "--height", 64).err

    common = ["--model-path", folder("qwenimage"), "--num-inference-steps", 6, *TINY]
    cli("tune", *common, "--speedup", 2, "--true-cfg-scale", 1)
    run = cli("generate", *common, "--cache-plan", "plan.json", "--negative-prompt", "bad")
    assert "fitted for true_cfg_scale 1.0, not 4.0" in run.err


def test_other_weights_of_the_same_shape_are_refused(plan, folder, tmp_path, no_weights):
    pipe = diffusers.DiffusionPipeline.from_pretrained(folder("demo"), dtype=torch.float32)
    pipe.transformer.proj_out.weight.data *= 1.05
    pipe.save_pretrained(tmp_path)
    with pytest.raises(RequestError, match="cache_plan: it was fitted for the model demo"):
        Engine.from_pretrained(tmp_path, cache_plan=plan)


def test_another_scheduler_is_refused(plan, folder, no_weights):
    with pytest.raises(RequestError, match="scheduler FlowMatchEulerDiscreteScheduler, not UniPCMultistepScheduler"):
        Engine.from_pretrained(folder("demo", "UniPCMultistepScheduler"), cache_plan=plan)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(num_inference_steps=20), "num_inference_steps 16, not 20"),
        (dict(flow_shift=5), "scheduler with shift 3.0, not 5.0"),
        (dict(diffusers_kwargs={"sigmas": [1 - (i / 16) ** 2 for i in range(16)]}), "scheduler with sigmas"),
        (dict(image_path=tiny.GRADIENT, strength=0.5), "step count of 16, and this request runs 8"),
    ],
)
def test_another_schedule_is_refused(options, message, plan, demo):
    with pytest.raises(RequestError, match=message):
        demo.generate(prompt=PROMPT, cache_plan=plan, **STEPS | options)


@pytest.mark.parametrize(
    ("options", "message", "calls"),
    [(dict(width=32), "width 64, not 32", 8), (dict(true_cfg_scale=1), "cfg_scale 3", 4)],
)
def test_another_size_or_guidance_warns(options, message, calls, plan, demo):
    with pytest.warns(ImpastoWarning, match=message):
        result = demo.generate(prompt=PROMPT, cache_plan=plan, **STEPS | options)
    assert result.metrics["denoiser_calls_computed"] == calls


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "format version 3"),
        ({"version": "2"}, "version: should be a number"),
        ({"fitted_for": {}}, "fitted_for: model: is required"),
        ({"weights": [[{"outputs": [1], "latents": [0, 0], "note": ""}]]}, r"weights: \[0]\[0].note: no such option"),
        ({"computed": [1, 2]}, "computed must rise from 0"),
        ({"computed": [0, 99]}, "stay under 16"),
        ({"weights": [[]]}, "1 rows for 16 steps"),
        ({"weights": [[{"outputs": [float("nan")], "latents": [0, 0]}]] * 16}, "finite"),
        ({"fitted_for": None}, "fitted_for: is required"),
    ],
)
def test_a_damaged_plan(change, message, plan, demo):
    with pytest.raises(RequestError, match=f"cache_plan: .*{message}"):
        demo.submit(prompt=PROMPT, cache_plan=json.loads(plan.read_text()) | change, **STEPS)


def test_a_fidelity_floor_is_met_or_nothing_is_saved(cli, folder):
    command = ["tune", "--model-path", folder("flux"), *TINY, "--num-inference-steps", 10]
    cuts = []
    for floor in (35, 55):
        assert cli(*command, "--min-psnr", floor).status == 0
        score = Plan.load("plan.json").score
        assert score.mean_psnr >= floor
        cuts.append(score.cut)
    assert cuts[0] > cuts[1] > 1

    before = Path("plan.json").read_bytes()
    demo = ["tune", "--model-path", "demo", *TINY, "--num-inference-steps", 5, "--min-psnr", 90]
    run = cli(*demo)
    assert run.status != 0 and "no plan reaches 90 dB" in run.err
    assert Path("plan.json").read_bytes() == before


def test_the_unfitted_rule_is_kept_when_it_scores_best(cli, folder, monkeypatch):
    monkeypatch.setattr("impasto.tune.fit.solve", lambda probes: [0.0] * len(probes[0].start))
    monkeypatch.setattr(Evaluator, "score_block_cache", lambda *args: None)
    run = cli("tune", "--model-path", folder("flux"), *TINY, "--num-inference-steps", 8, "--speedup", 2)
    assert "Wrote the unfitted plan" in run.out
    assert Plan.load("plan.json").weights == []


def test_a_model_without_prompts_is_tuned_on_seeds(cli, folder):
    run = cli("tune", "--model-path", folder("ddpm"), "--num-inference-steps", 6, "--speedup", 2, "--device", "cpu")
    assert "Fitted on 8 runs, and scored on 8 others" in run.out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "either --speedup or --min-psnr"),
        (["--speedup", 2, "--min-psnr", 30], "either --speedup or --min-psnr"),
        (["--speedup", 2, "--num-inference-steps", 4], "4 steps is too short"),
        (["--speedup", 9, "--num-inference-steps", 8], "ask for at most 4"),
        (["--speedup", 2, "--report", "plan.json"], "--report: is the plan's own file"),
        (["--speedup", 2, "--output", "."], "which is a folder"),
    ],
)
def test_a_goal_that_cannot_be_met(flags, message, cli, folder):
    assert message in error_line(cli("tune", "--model-path", folder("flux"), *TINY, *flags))
    assert not list(Path().iterdir())


def test_no_prompt_or_seed_is_both_fitted_on_and_scored():
    fitted, scored = train_test_split(Request(prompt=["a", "b", "a", "c", "d", "b"], num_outputs_per_prompt=2, seed=0))
    assert [r.prompt for r in fitted] == ["a", "b", "a", "b"] and [r.prompt for r in scored] == ["c", "c", "d", "d"]
    assert len({r.seed for r in fitted + scored}) == 8
    with pytest.raises(RequestError, match="2 different prompts"):
        train_test_split(Request(prompt=["a", "a"], seed=0))


def test_memory_held_for_fitting_does_not_grow_with_the_latent(engine, monkeypatch):
    monkeypatch.setattr(evaluate, "_FIT_BYTES", 15 * 2**15)
    monkeypatch.setattr("impasto.tune.fit._VALUES_PER_RUN", 1)
    call = tiny.CALLS["wan21"] | dict(prompt=list("abcdefgh"), height=128, width=128, num_frames=5, guidance_scale=1)
    evaluator = evaluator_for(engine("wan21"), **call | dict(num_inference_steps=6))
    assert [t.latent_values for t in evaluator.trajectories] == [2048] * 3
    assert {len(kept) for t in evaluator.trajectories for kept in t.latents.values()} == {1024}
    fit = evaluator.fit(2, EVEN)
    assert (
        evaluator.score_plan(fit, weighted=True).score.mean_psnr
        > evaluator.score_plan(fit, weighted=False).score.mean_psnr
    )


def test_psnr_does_not_wrap_around():
    black, white = ({"pixels": np.full((1, 2, 2, 3), level, np.uint8)} for level in (0, 255))
    assert tuned_psnr(black, white) == tuned_psnr(white, black) == 0
    audio = np.array([[0.01, -0.01]], np.float32)
    assert tuned_psnr(white | {"samples": audio * 0.9}, white | {"samples": audio}) == pytest.approx(20, abs=1e-3)


def test_the_block_cache_is_a_candidate(cli, folder, monkeypatch):
    monkeypatch.setattr(
        Evaluator,
        "score_plan",
        lambda *args, score=Evaluator.score_plan, **named: with_zero_psnr(score(*args, **named)),
    )
    command = ["--model-path", folder("flux"), *TINY, "--num-inference-steps", 12]
    assert "Wrote the block cache plan" in cli("tune", *command, "--speedup", 2).out
    assert Plan.load("plan.json").score.cut == pytest.approx(96 / 47)  # 5 steps of 8 blocks, and 7 of 1
    assert "94 of 192 blocks" in cli("generate", *command, "--cache-plan", "plan.json").err


def with_zero_psnr(candidate):
    return replace(candidate, score=candidate.score.model_copy(update={"mean_psnr": 0}))


def test_a_block_cache_plans_mask_spans_both_transformers(engine):
    call = tiny.CALLS["wan22"] | dict(prompt=["a", "b"], num_inference_steps=20, height=32, width=32)
    plan = evaluator_for(engine("wan22"), **call).score_block_cache(1.7, order=1).plan
    skipped = engine("wan22").generate(cache_plan=plan, **call).metrics["steps_skipped"][0]
    assert set(range(20)) - set(skipped) == {*plan.computed, 7}  # the second takes over at step 7
