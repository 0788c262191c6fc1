"""The built-in adapters on their upstream code, at tiny size with random weights, behind a real server.

To opt in, set IMPASTO_TEST_BAGEL or IMPASTO_TEST_HUNYUAN to a checkout, and that name plus _PYTHON to its interpreter.
"""

import base64
import io
import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from impasto.runtime.interpreter import command

from helpers import psnr
from serving import Server, data_url, hanging_up, refusal, wait_for

HERE = Path(__file__).parent
PROMPT, STEPS, LAYERS = "a red fox", 8, 4
SOURCE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 48, 3), np.uint8))
REQUEST = {"prompt": PROMPT, "seed": 5, "num_inference_steps": STEPS}
SMALL = {"width": 64, "height": 64}

# For each case: the request, and the equivalent arguments of the upstream code.
_BAGEL = {"text": PROMPT, "seed": 5, "num_timesteps": STEPS + 1, "cfg_text_scale": 4.0, "image_shapes": [64, 64]}
_HUNYUAN = {"prompt": PROMPT, "seed": 5, "image_size": "64x64"}
CASES = {
    "bagel": {
        "plain": (SMALL, _BAGEL),
        "other": (
            {"width": 96, "height": 48, "guidance_scale": 2, "flow_shift": 1.5, "seed": 6},
            _BAGEL | {"image_shapes": [48, 96], "cfg_text_scale": 2, "timestep_shift": 1.5, "seed": 6},
        ),
        "think": (
            SMALL | {"diffusers_kwargs": {"think": True, "max_think_tokens": 6}},
            _BAGEL | {"think": True, "max_think_token_n": 6},
        ),
        "unguided": (SMALL | {"guidance_scale": 1}, _BAGEL | {"cfg_text_scale": 1}),
        "edit": (
            {"image": data_url(SOURCE)},
            _BAGEL | {"image": "in.png", "cfg_img_scale": 2, "cfg_interval": [0, 1], "cfg_renorm_type": "text_channel"},
        ),
    },
    "hunyuan": {
        "plain": (SMALL, _HUNYUAN),
        "other": (
            {"width": 80, "height": 48, "guidance_scale": 2, "flow_shift": 1.5, "seed": 6},
            _HUNYUAN | {"image_size": "48x80", "seed": 6, "settings": {"diff_guidance_scale": 2, "flow_shift": 1.5}},
        ),
        "think": (
            SMALL | {"diffusers_kwargs": {"bot_task": "think", "max_new_tokens": 6, "system_prompt": "Draw."}},
            _HUNYUAN
            | {"bot_task": "think", "max_new_tokens": 6, "use_system_prompt": "custom", "system_prompt": "Draw."},
        ),
        "recaption": (
            SMALL | {"diffusers_kwargs": {"bot_task": "recaption", "max_new_tokens": 6}},
            _HUNYUAN | {"bot_task": "recaption", "max_new_tokens": 6},
        ),
        "own size": ({}, _HUNYUAN | {"image_size": "auto"}),
    },
}
# Bagel has three branches while the noise level is above 0.4, which is for seven of these steps, and always in an edit.
CALLS = {"bagel": {"plain": 22, "think": 22, "edit": 24}, "hunyuan": dict.fromkeys(("plain", "think", "own size"), 8)}


MASK = [1, 1, 1, 0, 1, 0, 1, 1]


@pytest.fixture(scope="module", params=CASES)
def upstream(request, tmp_path_factory):
    name, variable = request.param, f"IMPASTO_TEST_{request.param.upper()}"
    if variable not in os.environ:
        pytest.skip(f"set {variable} to a checkout, and {variable}_PYTHON to its interpreter")
    checkout, python = (os.path.abspath(os.environ[key]) for key in (variable, f"{variable}_PYTHON"))
    home = tmp_path_factory.mktemp(name)
    (home / "model").mkdir()
    SOURCE.save(home / "in.png")
    env = {"PYTHONPATH": str(HERE / "stubs")}
    calls = {case: theirs for case, (_, theirs) in CASES[name].items()}
    calls |= {f"{case} cached": calls[case] | {"mask": MASK} for case in CALLS[name]}
    if name == "hunyuan":
        calls["base"] = _HUNYUAN | {"image_size": "auto", "settings": {"sequence_template": "pretrain"}}
    script = [python, HERE / f"reference_{name}.py", checkout, home / "model", json.dumps(calls)]
    subprocess.run(script, env=os.environ | env, cwd=home, check=True)
    flags = ["--code-path", checkout, "--trust-remote-code", "--worker-python", python]

    def run(verb, *words, stubs=True, model="model", fails=False):
        words = command(None, "impasto", verb, "--model-path", home / model, "--device", "cpu", *flags, *words)
        variables = os.environ | (env if stubs else {"PYTHONPATH": ""})
        done = subprocess.run(words, env=variables, cwd=home, capture_output=True, text=True)
        assert bool(done.returncode) == fails, done.stderr
        return done

    server = Server(home, home / "model", *flags, "--warmup-request", json.dumps(SMALL), env=env)
    server.command[:3] = command(None, "impasto")
    with server:
        assert server.worker.cmdline()[0] == python
        yield SimpleNamespace(name=name, home=home, server=server, run=run)


def decoded(entry):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(entry["b64_json"]))))


def generate(upstream, case, **more):
    body = REQUEST | CASES[upstream.name][case][0] | more
    reply = upstream.server.http.post("/v1/images/" + ("edits" if "image" in body else "generations"), json=body)
    assert reply.status_code == 200, reply.text
    return decoded(reply.json()["data"][0]), reply.json()


def reference(upstream, case):
    return np.asarray(Image.open(upstream.home / f"{case}.png"))


def test_uncached_output_equals_upstreams(upstream):
    for case in CASES[upstream.name]:
        image, report = generate(upstream, case)
        assert image.std() > 10
        assert np.array_equal(image, reference(upstream, case)), case
        assert report["blocks_computed"] == report["blocks_total"]
    assert not np.array_equal(reference(upstream, "plain"), reference(upstream, "think"))


def test_the_block_cache_skips_blocks_of_denoising_alone(upstream):
    settings = {"steps_computation_mask": MASK, "steps_computation_policy": "static"}
    skipped = MASK.count(0) * {"bagel": 3, "hunyuan": 1}[upstream.name] * (LAYERS - 1)
    for case, calls in CALLS[upstream.name].items():
        image, report = generate(upstream, case, cache_dit_params=settings)
        assert (report["blocks_total"], report["blocks_computed"]) == (calls * LAYERS, calls * LAYERS - skipped)
        assert not report["warnings"]
        assert np.array_equal(image, reference(upstream, f"{case} cached")), case
        assert not np.array_equal(image, reference(upstream, case))


def test_the_threshold_decides_what_is_skipped(upstream):
    image, _ = generate(upstream, "think", cache_dit_params={"residual_diff_threshold": 0})
    assert np.array_equal(image, reference(upstream, "think"))
    # With no warm-up the second step asks to reuse the first, which may be of another shape.
    settings = {"residual_diff_threshold": 1, "max_warmup_steps": 0, "enable_taylorseer": True}
    image, report = generate(upstream, "think", cache_dit_params=settings)
    assert report["blocks_computed"] < 0.7 * report["blocks_total"]
    assert psnr(image, reference(upstream, "think")) > 20


def test_progress_and_previews_leave_the_image_as_it_is(upstream):
    body = REQUEST | CASES[upstream.name]["think"][0] | {"stream": True, "partial_images": 2, "progress": True}
    lines = upstream.server.http.post("/v1/images/generations", json=body).text.splitlines()
    events = [json.loads(line[5:]) for line in lines if line.startswith("data: {")]
    steps = [event["step"] for event in events if event.get("steps") == STEPS]
    assert steps == sorted(steps) and len(set(steps)) > 2  # queued progress events are coalesced
    first, second, last = [decoded(event) for event in events if "b64_json" in event]
    assert np.array_equal(last, reference(upstream, "think"))
    assert psnr(first, last) < psnr(second, last)


def test_a_job_overtakes_a_long_one_which_is_then_cancelled(upstream):
    server = upstream.server
    with hanging_up(server, "/v1/images/generations", REQUEST | SMALL | {"num_inference_steps": 1000, "n": 10}):
        wait_for(lambda: server.metric("active_runs"))
        assert np.array_equal(generate(upstream, "think")[0], reference(upstream, "think"))
        assert server.metric("queue_jobs")
        before = server.metric("batch_size_count")
    server.idle()
    assert 0 < before <= server.metric("batch_size_count") < before + 1000  # of 10,000 steps
    assert np.array_equal(generate(upstream, "plain")[0], reference(upstream, "plain"))


def test_what_the_model_cannot_do_is_refused(upstream):
    wrong = {
        "bagel": [{"width": 1040, "height": 64}, {"width": 72, "height": 64}, {"diffusers_kwargs": {"think": 2}}],
        "hunyuan": [{"guidance_scale": 1}, {"diffusers_kwargs": {"bot_task": "auto"}}],
    }
    for body in [*wrong[upstream.name], {"negative_prompt": "blur"}]:
        error = refusal(upstream.server.http.post("/v1/images/generations", json=REQUEST | body))
        assert error["param"] == next(iter(body))
    ineffective = {"bagel": ["max_think_tokens", "cfg_renorm_min", "cfg_img_scale"], "hunyuan": ["max_new_tokens"]}
    for key in ineffective[upstream.name]:
        body = REQUEST | CASES[upstream.name].get("unguided", (SMALL,))[0] | {"diffusers_kwargs": {key: 2}}
        error = refusal(upstream.server.http.post("/v1/images/generations", json=body))
        assert f"{key} has no effect" in error["message"]
    assert "runs only on CUDA" in upstream.run("generate", "--prompt", PROMPT, stubs=False, fails=True).stderr


def test_the_template_of_the_released_hunyuan_makes_images_but_no_text(upstream):
    if upstream.name != "hunyuan":
        pytest.skip("only HunyuanImage-3 has templates")
    settings = shutil.copytree(upstream.home / "model", upstream.home / "base") / "generation_config.json"
    settings.write_text(settings.read_text().replace('"instruct"', '"pretrain"'))
    words = ["generate", "--prompt", PROMPT, "--seed", 5, "--output-file-path", "ours base.png"]
    upstream.run(*words, model="base")
    assert np.array_equal(reference(upstream, "ours base"), reference(upstream, "base"))
    assert not np.array_equal(reference(upstream, "base"), reference(upstream, "own size"))
    words += ["--diffusers-kwargs", '{"bot_task": "think", "max_new_tokens": 6}']
    assert "bot_task think needs weights" in upstream.run(*words, model="base", fails=True).stderr


def test_the_command_line_gives_upstreams_image(upstream):
    case, *words = {"bagel": ("edit", "--image-path", "in.png"), "hunyuan": ("own size",)}[upstream.name]
    words += ["--prompt", PROMPT, "--seed", 5, "--num-inference-steps", STEPS, "--output-file-path", "ours.png"]
    assert upstream.run("generate", *words).stdout == "ours.png\n"
    assert np.array_equal(reference(upstream, "ours"), reference(upstream, case))


def test_a_plan_is_tuned_and_skips_calls(upstream):
    shape = ["--width", 64, "--height", 64, "--num-inference-steps", 20, "--seed", 5]
    upstream.run("tune", "--prompt", "a cat", "a tree", "--speedup", 2, *shape)
    run = upstream.run(
        "generate", "--prompt", PROMPT, "--cache-plan", "plan.json", "--output-file-path", "a.png", *shape
    )
    computed, total = map(int, re.search(r"(\d+) of (\d+) denoiser calls", run.stderr).groups())
    assert computed < 0.7 * total
    full, _ = generate(upstream, "plain", num_inference_steps=20)
    assert psnr(reference(upstream, "a"), full) > 25


def test_a_speedup_skips_calls(upstream):
    for case in ("think", "edit") if upstream.name == "bagel" else ("think",):
        full, _ = generate(upstream, case, num_inference_steps=20, **SMALL)
        image, report = generate(upstream, case, num_inference_steps=20, speedup=2, **SMALL)
        assert report["denoiser_calls_computed"] < 0.7 * report["denoiser_calls_total"]
        assert image.shape == (64, 64, 3) and psnr(image, full) > 25
