"""One tuning for several step counts and speeds."""

import json
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from impasto import Engine, Plan, RequestError
from impasto.cli.config import ConfigFile, with_config
from impasto.cli.main import main
from impasto.server.options import Limits
from impasto.server.protocol import JobSpec
from impasto.server.worker.diffusion.inputs import ServingInputs
from impasto.tune import evaluate

from helpers import PROMPT, arrays, same

VERSION_1 = Path(__file__).parents[1] / "promises/stored/plan-v1.json"
SIZE = dict(height=32, width=32, max_sequence_length=8)
TINY = ["--device=cpu", "--techniques=forecast", "--num-outputs-per-prompt=1", "--prompt", "a fox", "two boats"]
TINY += [*(f"--{key}={value}" for key, value in SIZE.items())]
CALL = dict(prompt="a fox", seed=0, **SIZE)


@pytest.fixture(scope="module")
def plans(tmp_path_factory, folder):
    out = tmp_path_factory.mktemp("plans")
    flags = f"--speedup 2 4 --num-inference-steps 12 8 --output {out}/plans.json --report {out}/r.html"
    with redirect_stdout(StringIO()), mock.patch.object(evaluate, "record", wraps=evaluate.record) as record:
        assert main(["tune", "--model-path", str(folder("flux")), *TINY, *flags.split()]) == 0
    assert record.call_count == 2  # one full run to fit on for each step count, whatever the speeds
    return out / "plans.json"


def computed(result):
    return result.metrics["denoiser_calls_computed"]


def test_each_is_the_plan_that_tuning_it_alone_gives(plans, cli, folder, engine):
    cli("tune", "--model-path", folder("flux"), *TINY, "--speedup", 4, "--num-inference-steps", 12)
    call = CALL | dict(num_inference_steps=12)
    alone = engine("flux").generate(cache_plan="plan.json", **call)
    assert same(arrays(engine("flux").generate(cache_plan=plans, speedup=4, **call)), arrays(alone))
    page = (plans.parent / "r.html").read_text()
    assert all(f"{steps} steps at {speedup}x" in page for steps in (8, 12) for speedup in (2, 4))


@pytest.mark.parametrize(("steps", "speedup", "index"), [(12, 2, 0), (12, 4, 1), (8, 2, 2), (8, 4, 3), (8, None, 2)])
def test_a_request_picks_by_its_steps_and_speed(steps, speedup, index, plans, engine):
    result = engine("flux").generate(cache_plan=plans, num_inference_steps=steps, speedup=speedup, **CALL)
    assert result.request.cache_plan == Plan.load(json.loads(plans.read_text())["plans"][index])
    assert result.metrics["blocks_total"] >= (speedup or 2) * result.metrics["blocks_computed"]
    assert not result.warnings


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(num_inference_steps=10), "cache_plan: .*num_inference_steps 12 or 8, not 10"),
        (dict(num_inference_steps=8, speedup=3), "speedup: cache_plan was tuned for 2 or 4, not 3"),
    ],
)
def test_a_miss_says_what_there_is(options, message, plans, engine):
    with pytest.raises(RequestError, match=message):
        engine("flux").submit(cache_plan=plans, **CALL | options)


def test_other_weights_and_a_damaged_set_are_refused(plans, no_weights):
    with pytest.raises(RequestError, match="has other weights"):
        Engine.from_pretrained("demo", cache_plan=plans)
    with pytest.raises(RequestError, match="is damaged"):
        Engine.from_pretrained("demo", cache_plan={"version": 2, "plans": []})


def test_an_engine_and_a_server_pick_from_their_default(plans, folder, tmp_path):
    options = dict(cache_plan=plans, speedup=4)
    with Engine.from_pretrained(folder("flux"), device="cpu", **options) as model:
        results = [model.generate(speedup=speedup, num_inference_steps=8, **CALL) for speedup in (None, 2, 1)]
        assert [getattr(result.request.cache_plan, "speedup", None) for result in results] == [4, 2, None]
        assert (computed(results[0]), computed(results[2])) == (2, 8)
        named = tmp_path / "reversed.json"
        named.write_text(json.dumps({"version": 2, "plans": json.loads(plans.read_text())["plans"][-2::-1]}))
        inputs = ServingInputs(model.processor, options, {"low": str(named)}, Limits())

        def served(**values):
            plan = inputs.admit(
                JobSpec(task="image", values=CALL | dict(quality="auto", lora=[]) | values)
            ).request.cache_plan
            return plan.steps, plan.speedup

        assert [served(), served(speedup=2), served(num_inference_steps=8)] == [(12, 4), (12, 2), (8, 4)]
        assert [served(quality="low"), served(quality="low", num_inference_steps=12)] == [(8, 2), (12, 4)]
        with pytest.raises(RequestError, match="tuned for 2 or 4, not 3"):
            served(speedup=3)


def test_an_image_carries_only_the_plan_that_made_it(plans, cli, folder):
    flags = ["--num-inference-steps", 8, "--cache-plan", plans, "--speedup", 4, "--output-file-path", "a.png"]
    cli("generate", "--model-path", folder("flux"), "--device=cpu", "--prompt=a", "--height=32", "--width=32", *flags)
    assert "plans" not in json.loads(Image.open("a.png").text["impasto"])["cache_plan"]
    cli("generate", "--config", "a.png", "--device", "cpu", "--output-file-path", "b.png")
    assert np.array_equal(Image.open("a.png"), Image.open("b.png"))


def test_a_typed_speedup_picks_from_a_config_files_plans(plans, tmp_path):
    def kept(file, speedup):
        (config := tmp_path / "config.json").write_text(json.dumps({"cache-plan": str(file)}))
        return "cache_plan" in with_config({"speedup": speedup}, ConfigFile(config), ["cache_plan", "speedup"])

    assert [kept(plans, "4"), kept(plans, "1"), kept(VERSION_1, "4")] == [True, False, False]


def test_a_goal_out_of_reach_is_refused_before_any_fitting(cli, folder, monkeypatch):
    monkeypatch.delattr(evaluate.Evaluator, "trajectories")
    run = cli("tune", "--model-path", folder("flux"), *TINY, "--speedup", 2, 9, "--num-inference-steps", 12, 8)
    assert run.status and "8 steps is too short for that; ask for at most 8" in run.err
    assert not list(Path().iterdir())


def test_a_plan_that_names_no_speed_takes_no_speedup(demo):
    with pytest.raises(RequestError, match="speedup: cannot be given with this cache_plan"):
        demo.submit(PROMPT, speedup=3, cache_plan=VERSION_1)
