"""Tuning the demo with the command, and using its plan."""

import json
import shutil
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from impasto import Engine, ImpastoWarning, Plan, Request, RequestError
from impasto.cli.main import main
from impasto.tune.samples import admit_rows, read_requests

import tiny
from helpers import GENERATE, PROMPT, STANDARD_CALL, arrays, error_line, psnr, same, stock, stock_pipeline
from loading import as_offloaded
from tuning import ONE_SEED, assumed_run_times

pytestmark = pytest.mark.usefixtures("assumed_times")

PROMPTS = (Path(__file__).parents[2] / "examples/prompts.txt").read_text().splitlines()
STEPS = dict(num_inference_steps=16)
TINY = ["--device", "cpu", "--prompt", "a fox", "two boats", "--height", 32, "--width", 32, "--max-sequence-length", 8]
FORECAST = ["--techniques", "forecast", *ONE_SEED]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """One real tuning of the demo, which has trained weights."""
    folder = tmp_path_factory.mktemp("tuned")
    (folder / "prompts.txt").write_text("\n".join(PROMPTS[:12]))
    flags = f"demo --device cpu --num-inference-steps 16 --speedup 4 --prompt-path {folder}/prompts.txt"
    flags += " --num-outputs-per-prompt 1 --techniques forecast fewer-steps"
    with assumed_run_times(), redirect_stdout(StringIO()) as out:
        assert main(["tune", *flags.split(), "--output", f"{folder}/plan.json", "--report", f"{folder}/r.html"]) == 0
    (folder / "out.txt").write_text(out.getvalue())
    return folder


@pytest.fixture
def plan(tuned):
    return tuned / "plan.json"


def test_the_stated_score_is_true_against_stock(plan, demo, folder):
    rows = admit_rows(demo.processor, read_requests(Request(prompt=PROMPTS[:12]), None), has_test=False)
    dealt = [row.request.prompts[0] for row in rows.all]
    scores = [
        psnr(
            demo.generate(prompt=dealt[seed], seed=seed, cache_plan=plan, **STEPS).images[0],
            stock(stock_pipeline(folder("demo")), seed, prompt=dealt[seed], **STANDARD_CALL | STEPS)[0],
        )
        for seed in range(12)
        if seed % 3  # every third is fitted on
    ]
    score = Plan.load(plan).score
    assert (score.mean_psnr, score.worst_psnr) == pytest.approx((np.mean(scores), min(scores)), abs=0.01)
    assert (score.cut, score.samples) == (4, 8)
    assert f"{score.mean_psnr:.1f} dB" in (plan.parent / "out.txt").read_text()


def test_a_plan_beats_no_fitting_and_fewer_steps_on_unseen_prompts(plan, demo):
    call = dict(prompt=PROMPTS[16:28], seed=100, **STEPS)
    full = demo.generate(**call).images

    def fidelity(**options):
        return np.mean(list(map(psnr, demo.generate(**call | options).images, full)))

    assert fidelity(cache_plan=plan) > max(fidelity(speedup=4), fidelity(num_inference_steps=4))


def test_the_printout_and_the_report(tuned):
    out, page = (tuned / "out.txt").read_text(), (tuned / "r.html").read_text()
    for text in ("4 of 16 steps", "simply 4 steps", "not among the techniques given"):
        assert text in out and text in page
    assert out.count("not among the techniques given") == 1  # one line names all such techniques
    assert "(chosen)" in out and "Measured speed" in out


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
    cli("tune", *common, "--speedup", 2, *FORECAST)
    assert "warning" not in cli("generate", *common, "--cache-plan", "plan.json", "--height", 64).err

    common = ["--model-path", folder("qwenimage"), "--num-inference-steps", 6, *TINY]
    cli("tune", *common, "--speedup", 2, *FORECAST, "--true-cfg-scale", 1)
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
        ({"version": 4}, "format version 4"),
        ({"version": "2"}, "version: should be a number"),
        ({"fitted_for": {}}, "fitted_for: model: is required"),
        ({"weights": [[{"outputs": [1], "latents": [0, 0], "note": ""}]]}, r"weights: \[0]\[0].note: no such option"),
        ({"computed": [1, 2]}, "computed must rise from 0"),
        ({"computed": [0, 99]}, "stay under 16"),
        ({"weights": [[]]}, "1 rows for 16 steps"),
        ({"weights": [[{"outputs": [float("nan")], "latents": [0, 0]}]] * 16}, "finite"),
        ({"load_options": {"trust_remote_code": True}}, "load_options may hold only"),
        ({"load_options": {"quantization": "int3"}}, "quantization: should be"),
        ({"use_tiny_decoder": True}, "needs a tiny_decoder"),
        ({"fitted_for": None}, "fitted_for: is required"),
    ],
)
def test_a_damaged_plan(change, message, plan, demo):
    with pytest.raises(RequestError, match=f"cache_plan: .*{message}"):
        demo.submit(prompt=PROMPT, cache_plan=json.loads(plan.read_text()) | change, **STEPS)


def test_a_fidelity_floor_is_met_or_nothing_is_saved(cli, folder):
    command = ["tune", "--model-path", folder("flux"), *TINY, "--num-inference-steps", 10, *FORECAST]
    cuts = []
    for floor in (35, 55):
        run = cli(*command, "--min-psnr", floor)
        score = Plan.load("plan.json").score
        assert score.mean_psnr >= floor and f"0 of the 1 (0%) fell below {floor}.0 dB" in run.out
        cuts.append(score.cut)
    assert cuts[0] > cuts[1] > 1

    before = Path("plan.json").read_bytes()
    run = cli("tune", "--model-path", "demo", *TINY, "--num-inference-steps", 5, "--min-psnr", 90, *ONE_SEED)
    assert run.status != 0 and "no plan reaches 90.0 dB" in run.err
    assert Path("plan.json").read_bytes() == before


def test_one_prompt_cannot_be_both_fitted_on_and_scored(demo):
    with pytest.raises(RequestError, match="prompt: tuning needs 2 different prompts"):
        demo.tune(["a", "a"], speedup=2)


def test_a_model_without_prompts_is_tuned_on_seeds(cli, folder):
    flags = ["--num-inference-steps", 6, "--speedup", 2, "--num-outputs-per-prompt", 6, "--device", "cpu"]
    assert "on 3 validation runs" in cli("tune", "--model-path", folder("ddpm"), *flags).out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "either --speedup or --min-psnr"),
        (["--speedup", 2, "--min-psnr", 30], "either --speedup or --min-psnr"),
        (["--speedup", 1], "must be above 1"),
        (["--speedup", 2, "--coverage", 0.9], "--coverage: is the share of outputs that reach a floor"),
        (["--min-psnr", 30, "--coverage", 1], "no number of runs shows that every output"),
        (["--min-psnr", 30, "--coverage", 90], "as it is a share"),
        (["--min-psnr", 30, "--coverage", 0.9], "a coverage needs 3 different prompts"),
        (["--min-psnr", 30, "--coverage", 0.999, "--prompt", "a", "b", "c"], "takes 3,688 test runs or more"),
        (["--min-psnr", 30, "--confidence", 0.9], "--confidence: is that of a coverage"),
        (["--min-psnr", 30, "--metric", "ssim"], "--min-psnr: is a floor for PSNR"),
        (["--min-score", 30, "--metric", "ssim"], "--min-score"),
        (["--speedup", 2, "--report", "plan.json"], "--report: is the plan's own file"),
        (["--speedup", 2, "--output", "."], "which is a folder"),
    ],
)
def test_a_bad_goal_is_refused_before_the_weights_load(flags, message, cli, folder, no_weights):
    assert message in error_line(cli("tune", "--model-path", folder("flux"), *TINY, *flags))
    assert not list(Path().iterdir())
