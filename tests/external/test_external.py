"""External models in the engine. The expected images come from calling the adapter without an engine."""

import functools
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from impasto import CancelledError, Engine, ModelError, Preview, Progress, RequestError
from impasto.engine.open_model import open_model
from impasto.external import Setup
from impasto.external.builtin.bagel import Bagel
from impasto.external.builtin.hunyuan_image_3 import HunyuanImage3

from helpers import Gate, error_line, psnr, together, watching
from toy_model import LAYERS, ToyModel, build, run_alone
from tuning import ONE_SEED

STYLES = ("stock", "tuple", "cache")
CALLS = 8 * 3 + 2  # three CFG branches for eight steps, and one for the last two
REQUEST = {"prompt": "a fox", "seed": 3}


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    engines = []

    @functools.cache
    def load(style="stock"):
        folder = build(tmp_path_factory.mktemp(style), style)
        engines.append(Engine.from_pretrained(folder, device="cpu"))
        alone = ToyModel(Setup(folder, torch.device("cpu"), torch.float32, "cpu"))
        return SimpleNamespace(folder=folder, engine=engines[-1], alone=alone)

    yield load
    for engine in engines:
        engine.close()


def image_of(result):
    return np.asarray(result.images[0])


def run_with_reference_cache(model, mask):
    """A reference block cache: every layer runs, and on a cached step a hook replaces the last layer's output."""
    residuals, calls, now = {}, {}, SimpleNamespace(branch=None)

    def begin(module, args):
        now.branch = id(args[2])
        now.step = calls[now.branch] = calls.get(now.branch, -1) + 1

    def first(module, args, output):
        now.start = output[0] if isinstance(output, tuple) else output

    def last(module, args, output):
        states, *rest = output if isinstance(output, tuple) else (output,)
        if now.branch is None:  # the text phase, before any denoiser call
            return output
        if mask[now.step] or residuals[now.branch].shape != states.shape:
            residuals[now.branch] = states - now.start
            return output
        states = now.start + residuals[now.branch]
        return (states, *rest) if isinstance(output, tuple) else states

    with (
        model.denoiser.register_forward_pre_hook(begin),
        model.blocks[0].register_forward_hook(first),
        model.blocks[-1].register_forward_hook(last),
    ):
        return run_alone(model, **REQUEST)


@pytest.mark.parametrize("style", STYLES)
def test_uncached_output_is_the_models_own_and_text_is_not_counted(toy, style):
    model = toy(style)
    for cache in ({}, {"cache_config": {"residual_diff_threshold": 0}}):
        result = model.engine.generate(**REQUEST, **cache)
        assert np.array_equal(image_of(result), run_alone(model.alone, **REQUEST))
        assert (result.request.num_inference_steps, result.metrics["denoiser_calls_total"]) == (10, CALLS)
        assert result.metrics["blocks_computed"] == result.metrics["blocks_total"] == CALLS * LAYERS


@pytest.mark.parametrize("style", STYLES)
def test_the_block_cache_skips_layers_and_keeps_each_branch_apart(toy, style):
    model, mask, ran = toy(style), [1, 0, 1, 0, 0, 1, 0, 1, 0, 1], []
    settings = {"steps_computation_mask": mask, "steps_computation_policy": "static"}
    with model.engine._model.pipeline.blocks[2].register_forward_hook(lambda *_: ran.append(1)):
        result = model.engine.generate(**REQUEST, cache_config=settings)
    assert np.array_equal(image_of(result), run_with_reference_cache(model.alone, mask))
    assert not np.array_equal(image_of(result), run_alone(model.alone, **REQUEST))
    # In the "tuple" style the first step has another shape, so the second has no residual to reuse.
    steps, cached, text = ([3, 4, 6, 8], 10, 0) if style == "tuple" else ([1, 3, 4, 6, 8], 13, 6)
    assert (result.metrics["steps_skipped"], result.warnings) == ([steps], [])
    assert result.metrics["blocks_computed"] == CALLS * LAYERS - cached * (LAYERS - 1)
    assert len(ran) == CALLS - cached + text


def test_concurrent_jobs_each_match_their_run_alone(toy):
    engine = toy("cache").engine
    speeds = [{}, {"cache_backend": "cache_dit"}, {"speedup": 2, "num_inference_steps": 16}, {}]
    requests = [{"prompt": f"fox {n}", "seed": n} | speed for n, speed in enumerate(speeds)]
    results = [job.result() for job in together(engine, requests)]
    for request, result in zip(requests, results, strict=True):
        assert np.array_equal(image_of(result), image_of(engine.generate(**request)))


def test_a_plan_is_tuned_applied_and_refused_for_other_weights(toy, cli):
    model = toy("tuple")
    flags = ["--model-path", model.folder, "--device", "cpu", "--num-inference-steps", 24]
    assert cli("tune", *flags, "--prompt", "a cat", "a tree", "--seed", 1, "--speedup", 2, *ONE_SEED).status == 0
    with watching(model.engine) as calls:
        result = model.engine.generate(**REQUEST, num_inference_steps=24, cache_plan="plan.json")
    assert len(calls) == result.metrics["denoiser_calls_computed"]
    assert result.metrics["blocks_computed"] < 0.7 * result.metrics["blocks_total"]
    assert psnr(image_of(result), run_alone(model.alone, **REQUEST, steps=24)) > 25
    with pytest.raises(RequestError, match="other weights"):
        toy().engine.generate(**REQUEST, num_inference_steps=24, cache_plan="plan.json")


def test_pauses_are_counted_apart_from_denoiser_calls(toy):
    with Engine.from_pretrained(toy().folder, device="cpu") as engine:
        engine.generate(**REQUEST, diffusers_kwargs={"thoughts": 5})
        assert (engine.stats()["batch_sizes"], engine.stats()["pauses"]) == ({1: CALLS}, 3 * 5)


def test_an_external_model_has_every_attribute_of_a_loaded_pipeline(toy, engine):
    assert vars(toy().engine._model).keys() == vars(engine("flux")._model).keys()


def test_progress_and_previews(toy):
    model, events = toy(), []
    result = model.engine.submit(**REQUEST, previews=2, listener=events.append).result()
    assert {event.step for event in events if isinstance(event, Progress)} == set(range(1, 11))
    assert [event.image.size for event in events if isinstance(event, Preview)] == [(8, 8)] * 2
    assert np.array_equal(image_of(result), run_alone(model.alone, **REQUEST))


@pytest.mark.parametrize("phase", [{"diffusers_kwargs": {"thoughts": 10**9}}, {"num_inference_steps": 4000}])
def test_a_long_job_lets_another_run_and_is_cancelled_at_once(toy, phase):
    model, ran, gate = toy(), [], Gate(nth=1)
    layer = model.engine._model.pipeline.blocks[0]
    job = model.engine.submit(**REQUEST, **phase)
    assert np.array_equal(image_of(model.engine.generate(**REQUEST)), run_alone(model.alone, **REQUEST))
    with layer.register_forward_hook(lambda *_: ran.append(1) or gate(len(ran))):
        assert gate.reached.wait(60)
        job.cancel()
        gate.opened.set()
        model.engine.sleep()
    model.engine.wake_up()
    assert len(ran) == 1
    with pytest.raises(CancelledError):
        job.result()


def test_info_and_generate_from_the_command_line(toy, cli):
    model = toy()
    out = cli("info", model.folder).out
    assert "makes images" in out and "thoughts=2" in out and "on disk" in out
    assert cli("generate", "--model-path", model.folder, "--device", "cpu", "--prompt", "a fox").out.endswith(".png\n")


@pytest.mark.parametrize(
    "option",
    [
        *({name: True} for name in ("dit_cpu_offload", "dit_layerwise_offload", "vae_tiling", "enable_torch_compile")),
        *({name: "fp16"} for name in ("dit_precision", "vae_precision", "variant", "revision", "code_path")),
        {"quantization": "int8"},
        {"performance_mode": "speed"},
        {"attention_backend": "native"},
        {"backend": "diffusers"},
        {"lora_path": "a.safetensors"},
    ],
    ids=lambda option: next(iter(option)),
)
def test_a_load_option_that_cannot_apply_is_refused_by_name(toy, option):
    with pytest.raises(RequestError, match="drop it") as caught:
        Engine.from_pretrained(toy().folder, **option)
    assert caught.value.field in option


@pytest.mark.parametrize("field", [{"negative_prompt": "blur"}, {"height": 9}, {"diffusers_kwargs": {"thought": 1}}])
def test_a_request_that_cannot_apply_is_refused_by_name(toy, field):
    with pytest.raises(RequestError) as caught:
        toy().engine.submit(**REQUEST, **field)
    assert caught.value.field in field


def test_an_external_model_cannot_be_split_among_processes(toy):
    with pytest.raises(ModelError, match="cannot be split"):
        Engine(open_model({"model_path": toy().folder}), "denoise")


def test_load_errors_say_what_to_do(toy, tmp_path, monkeypatch):
    folder = shutil.copytree(toy().folder, tmp_path / "model")
    (folder / "net.safetensors").write_text("cut short")
    with pytest.raises(ModelError, match="check its files"):
        Engine.from_pretrained(folder)
    monkeypatch.setattr(ToyModel, "__init__", lambda self, setup: __import__("absent_kernels"))
    with pytest.raises(ModelError, match=r"imports absent_kernels.*install it.*--worker-python"):
        Engine.from_pretrained(folder)
    with pytest.raises(RequestError, match=r"^code_path: demo is not a folder"):
        Engine.from_pretrained("demo", code_path=folder)


def test_a_model_with_no_stack_and_weights_of_another_format(toy, tmp_path, monkeypatch):
    source, load, fingerprints = toy().folder, ToyModel.__init__, set()
    monkeypatch.setattr(ToyModel, "__init__", lambda self, setup: load(self, setup) or delattr(self, "blocks"))
    monkeypatch.setattr(ToyModel, "files", ("*.pt",))
    for weights in ("one", "two"):
        folder = shutil.copytree(source, tmp_path / weights)
        (folder / "weights.pt").write_text(weights)
        fingerprints.add(open_model({"model_path": folder}).checkpoint.fingerprint)
    assert len(fingerprints) == 2
    with Engine.from_pretrained(folder, device="cpu") as engine:
        assert engine.generate(**REQUEST, speedup=1.5).metrics["denoiser_calls_computed"] < CALLS
        with pytest.raises(RequestError, match="no stack"):
            engine.generate(**REQUEST, cache_backend="cache_dit")


def test_a_broken_entry_point_does_not_block_other_adapters(toy, tmp_path, monkeypatch):
    (record := tmp_path / "broken-1.dist-info").mkdir()
    (record / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[impasto.models]\nbroken = absent_module:Model\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert open_model({"model_path": toy().folder}).checkpoint.pipeline_class is ToyModel
    with pytest.raises(ModelError, match="absent_module:Model cannot be imported"):
        open_model({"model_path": tmp_path})


def test_a_distilled_hunyuan_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"cfg_distilled": True}))
    with pytest.raises(ModelError, match="is distilled"):
        HunyuanImage3(Setup(tmp_path, torch.device("cpu"), torch.bfloat16, "cpu"))


@pytest.mark.parametrize(("adapter", "marker"), [(Bagel, "llm_config.json"), (HunyuanImage3, "config.json")])
def test_each_missing_piece_is_named_before_any_of_the_upstream_code_runs(adapter, marker, cli, tmp_path):
    folder, code = tmp_path / "model", tmp_path / "code"
    (code / adapter.code_file).parent.mkdir(parents=True)
    folder.mkdir()
    (folder / marker).write_text(json.dumps({"architectures": ["HunyuanImage3ForCausalMM"]}))

    def error_of(*flags):
        return error_line(cli("generate", "--model-path", folder, "--prompt", "a fox", *flags))

    download = f"`hf download {adapter.hub_id} --local-dir "
    assert download in error_line(cli("generate", "--model-path", adapter.hub_id, "--prompt", "a fox"))
    assert f"{download}{folder}`" in error_of()
    for pattern in adapter.files:
        (folder / pattern.replace("*", "model")).touch()
    assert "--code-path: is needed" in error_of() and adapter.code_source in error_of()
    assert f"has no {adapter.code_file}" in error_of("--code-path", code)
    (code / adapter.code_file).write_text("raise SystemExit('it ran')")
    assert "pass --trust-remote-code" in error_of("--code-path", code)
    message = error_of("--code-path", code, "--trust-remote-code")
    assert "needs transformers" in message and "--worker-python" in message
