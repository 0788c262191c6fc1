"""Accelerators in the user's own files, starting with the one in examples/."""

import json
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import Image

from impasto import GenerationError, Preview, RequestError

from batch_times import assume_large_batches_pay
from helpers import (
    PROMPT,
    QUICK,
    ROOT,
    STANDARD_CALL,
    arrays,
    close,
    error_line,
    same,
    stock,
    stock_pipeline,
    together,
    watching,
)
from loading import load, own_pipeline
from serving import Server, image_of, refusal

EXAMPLE = ROOT / "examples/accelerator/cfg_cache.py"
CALL = STANDARD_CALL | dict(prompt=PROMPT, num_inference_steps=9)
EVERY_THIRD = {"cfg_cache": {"interval": 3}}

SCALE_OUTPUT = """
from contextlib import contextmanager
from impasto.accelerators import Accelerator, AcceleratorConfig

class ScaleOutput(Accelerator):
    name = "scale"

    class Config(AcceleratorConfig):
        factor: float

    @classmethod
    @contextmanager
    def patch_forward(cls, denoiser, runs, layout):
        with denoiser.proj_out.register_forward_hook(lambda layer, args, output: output * runs[0].config.factor):
            yield
"""
OTHERS = """
class Twice(Accelerator):
    name = "twice"

    def denoise(self, call, proceed):
        proceed(call)
        return proceed(call)

class Faulty(Accelerator):
    name = "faulty"

    class Config(AcceleratorConfig):
        member: str

    def fail_in(self, member, otherwise):
        if member == self.config.member:
            raise KeyError(member)
        return otherwise

    def denoise(self, call, proceed):
        return self.fail_in("denoise", proceed)(call)

    def warnings(self, steps):
        return self.fail_in("warnings", [])

    @classmethod
    @contextmanager
    def patch_forward(cls, denoiser, runs, layout):
        yield [run.fail_in("patch_forward", None) for run in runs if run]

    batch_key = property(lambda self: self.fail_in("batch_key", None))
    skipped_blocks = property(lambda self: self.fail_in("skipped_blocks", 0))
"""


@contextmanager
def watching_last_block(engine):
    calls = []
    with engine._model.denoisers[0].single_transformer_blocks[-1].register_forward_hook(lambda *_: calls.append(None)):
        yield calls


@pytest.fixture(scope="module")
def extended(tmp_path_factory):
    (file := tmp_path_factory.mktemp("accelerators") / "mine.py").write_text(SCALE_OUTPUT + OTHERS)
    with load("demo", accelerator_path=[EXAMPLE, file]) as engine:
        yield engine


@pytest.fixture(scope="module")
def expected(folder):
    """Stock diffusers, with the unconditional output replaced by hand at two steps in three."""
    pipe, outputs = own_pipeline(folder("demo")), []

    def reuse_difference(module, args, output):
        step, branch = divmod(len(outputs), 2)
        outputs.append(output[0])
        measured = 2 * (step - step % 3)
        return (outputs[-2] + (outputs[measured + 1] - outputs[measured]),) if branch and step % 3 else output

    pipe.transformer.register_forward_hook(reuse_difference)
    return stock(pipe, 1, **CALL)


def test_the_example_skips_calls_only_for_the_requests_that_ask(extended, expected, folder):
    result = extended.generate(seed=1, accelerators=EVERY_THIRD, **CALL)
    assert same(arrays(result), expected) and not result.warnings
    assert (result.metrics["denoiser_calls_computed"], result.metrics["denoiser_calls_total"]) == (12, 18)
    plain = arrays(extended.generate(seed=1, **CALL))
    assert same(plain, stock(stock_pipeline(folder("demo")), 1, **CALL)) and not same(plain, expected)


def test_generate_takes_the_example_and_its_image_does_not_load_it_again(cli, expected):
    flags = ["--device", "cpu", "--accelerator-path", EXAMPLE, "--output-file-path"]
    request = ["--prompt", PROMPT, "--seed", 1, "--num-inference-steps", 9, "--accelerators", json.dumps(EVERY_THIRD)]
    assert cli("generate", "demo", *request, *flags, "first.png").status == 0
    assert same([np.asarray(Image.open("first.png"))], expected)
    assert "no accelerator is loaded" in error_line(cli("generate", "--config", "first.png"))
    assert cli("generate", "--config", "first.png", *flags, "second.png").status == 0
    assert same([np.asarray(Image.open("second.png"))], expected)


@pytest.mark.long
def test_serve_takes_the_example(tmp_path, expected):
    with Server(tmp_path, "demo", "--accelerator-path", EXAMPLE) as server:
        fields = dict(seed=1, num_inference_steps=9, accelerators=EVERY_THIRD)
        (entry,) = server.client.images.generate(prompt=PROMPT, extra_body=fields).data
        assert same([np.asarray(image_of(entry))], expected)
        body = dict(prompt=PROMPT, accelerators={"cfg_cache": {"interval": 0}})
        assert refusal(server.http.post("/v1/images/generations", json=body))["param"] == "accelerators"


def test_it_can_be_a_default_and_is_combined_with_the_block_cache(expected):
    with load("demo", accelerator_path=EXAMPLE, accelerators=EVERY_THIRD) as engine:
        alone = engine.generate(seed=1, **CALL)
        both = engine.generate(seed=1, accelerators=EVERY_THIRD, cache_config=dict(residual_diff_threshold=1), **CALL)
    assert same(arrays(alone), expected)
    assert both.metrics["denoiser_calls_computed"] == 12
    assert both.metrics["blocks_computed"] < alone.metrics["blocks_computed"]


def test_its_warnings_reach_the_user(extended):
    with pytest.warns(UserWarning, match="no separate call for each CFG branch"):
        extended.generate(accelerators=EVERY_THIRD, **CALL | dict(true_cfg_scale=1, negative_prompt=None))


def test_a_patched_forward_is_shared_only_by_runs_with_equal_settings(extended, folder, monkeypatch):
    assume_large_batches_pay(monkeypatch)
    factors = [0.5, 0.5, 0.9, None]
    requests = [CALL | dict(seed=1, accelerators=factor and {"scale": {"factor": factor}}) for factor in factors]
    results = [job.result() for job in together(extended, requests)]
    assert max(extended.stats()["batch_sizes"]) == 2
    pipe = own_pipeline(folder("demo"))
    for factor, result in zip(factors, results, strict=True):
        with pipe.transformer.proj_out.register_forward_hook(lambda layer, args, out, by=factor or 1: out * by):
            assert close(arrays(result), stock(pipe, 1, **CALL))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(accelerators={"cfg_cach": {}}), "there is no cfg_cach; did you mean cfg_cache"),
        (dict(accelerators={"cfg_cache": {"intervall": 2}}), "cfg_cache: intervall"),
        (dict(accelerators={"cfg_cache": {"interval": 0}}), "cfg_cache: interval"),
        (dict(accelerators=EVERY_THIRD, speedup=2), "cfg_cache cannot be combined with forecast"),
    ],
)
def test_a_bad_request_is_refused_by_name(options, message, extended):
    with pytest.raises(RequestError, match=f"accelerators: {message}"):
        extended.submit(**CALL | options)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "is not a Python file"),
        ("1 / 0", "raised ZeroDivisionError"),
        ("def broken(:", "raised SyntaxError"),
        ("from impasto.accelerators import Accelerator", "has no subclass of Accelerator with a name"),
        (SCALE_OUTPUT.replace('"scale"', '"forecast"'), "the name forecast in .* is taken"),
    ],
)
def test_a_bad_file_is_refused_before_weights_load(source, message, tmp_path, no_weights):
    if source:
        (tmp_path / "mine.py").write_text(source)
    with pytest.raises(RequestError, match=f"accelerator_path: .*{message}"):
        load("demo", accelerator_path=tmp_path / "mine.py")


@pytest.mark.parametrize("option", [dict(ulysses_degree=2), dict(enable_torch_compile=True)], ids=str)
def test_a_patched_forward_is_refused_where_it_would_not_take_effect(option, tmp_path, no_weights):
    (tmp_path / "scale.py").write_text(SCALE_OUTPUT)
    with pytest.raises(RequestError, match=f"scale patches the denoiser, which rules out {next(iter(option))}"):
        load("demo", accelerator_path=tmp_path / "scale.py", accelerators={"scale": {"factor": 2}}, **option)


@pytest.mark.parametrize("member", ["denoise", "patch_forward", "batch_key", "skipped_blocks", "warnings"])
def test_an_error_in_it_names_its_file_and_fails_no_other_job(member, extended, monkeypatch):
    assume_large_batches_pay(monkeypatch)
    *plain, faulty = together(extended, [QUICK, QUICK, QUICK | dict(accelerators={"faulty": {"member": member}})])
    with pytest.raises(GenerationError, match=rf"the accelerator in mine\.py raised KeyError: '{member}'"):
        faulty.result()
    assert all(close(arrays(job.result()), arrays(extended.generate(**QUICK))) for job in plain)


def test_previews_leave_its_output_unchanged(extended, expected):
    events = []
    job = extended.submit(seed=1, accelerators=EVERY_THIRD, previews=2, listener=events.append, **CALL)
    assert same(arrays(job.result()), expected)
    assert sum(isinstance(event, Preview) for event in events) == 2


@pytest.mark.long
def test_it_works_with_cfg_parallelism(expected):
    with load("demo", accelerator_path=EXAMPLE, enable_cfg_parallel=True) as engine:
        assert close(arrays(engine.generate(seed=1, accelerators=EVERY_THIRD, **CALL)), expected)


def test_the_block_cache_counts_steps_in_a_row_for_each_branch(extended):
    """Each branch alternates computed and cached calls, over the 9 steps of one and the 5 that the other sees."""
    cache = dict(residual_diff_threshold=1, max_warmup_steps=0, max_continuous_cached_steps=1)
    with watching(extended) as calls, watching_last_block(extended) as full_calls:
        extended.generate(accelerators={"cfg_cache": {"interval": 2}}, cache_config=cache, **CALL)
    assert (len(calls), len(full_calls)) == (9 + 5, 5 + 3)


def test_each_of_the_calls_that_it_makes_from_one_has_its_own_block_cache(extended):
    cache = dict(residual_diff_threshold=1, max_warmup_steps=5, enable_taylorseer=True)
    once = extended.generate(seed=1, cache_config=cache, **CALL)
    twice = extended.generate(seed=1, cache_config=cache, accelerators={"twice": {}}, **CALL)
    assert same(arrays(twice), arrays(once))
    assert twice.metrics["blocks_computed"] == 2 * once.metrics["blocks_computed"]


def test_a_step_that_the_mask_forces_and_the_forecast_skips_forces_the_next_computed_one(extended):
    cache = dict(steps_computation_mask=[1, 0, 0, 1, 0, 0, 0, 0, 0, 0], steps_computation_policy="static")
    with watching_last_block(extended) as full_calls:
        extended.generate(speedup=2, cache_config=cache, **CALL | dict(num_inference_steps=10))
    assert len(full_calls) == 2 * 2  # both branches, at steps 0 and 4
