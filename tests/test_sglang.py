"""Tests of `DiffGenerator`, the drop-in for SGLang Diffusion's Python API."""

import numpy as np
import pytest
from PIL import Image

from impasto import DiffGenerator, ImpastoError, ImpastoWarning, RequestError
from impasto.engine.job import Job

import tiny
from helpers import PROMPT, QUICK


def test_one_result_or_a_list(demo, tmp_path):
    with DiffGenerator.from_pretrained(model_path="demo", local_mode=True, num_gpus=1, device="cpu") as generator:
        one = generator.generate(sampling_params_kwargs=dict(QUICK, output_path=tmp_path))
        two = generator.generate(sampling_params_kwargs=dict(QUICK, num_outputs_per_prompt=2, save_output=False))
    expected = demo.generate(**QUICK).images[0]
    assert np.array_equal(one.frames, [expected]) and np.array_equal(Image.open(one.output_file_path), expected)
    assert (one.prompt, one.audio, len(one.metrics["steps"])) == (PROMPT, None, 3)
    assert one.generation_time > 0 and one.peak_memory_mb > 0
    assert {"request_id", "stages", "total_duration_ms", "memory_snapshots"} <= set(one.metrics)
    assert [(result.seed, result.output_file_path) for result in two] == [(1, None), (2, None)]
    assert len(list(tmp_path.iterdir())) == 1


def test_server_args_and_shutdown(folder, tmp_path):
    generator = DiffGenerator.from_pretrained(server_args={"model_path": folder("ltx2"), "output_path": tmp_path})
    result = generator.generate({"diffusers_kwargs": tiny.CALLS["ltx2"], "output_file_name": "clip"})
    assert (len(result.frames), len(result.audio), result.output_file_path) == (9, 2, str(tmp_path / "clip.mp4"))
    generator.shutdown()
    with pytest.raises(ImpastoError, match="closed"):
        generator.generate({"prompt": "a"})


def test_an_interrupt_stops_the_job(demo, monkeypatch):
    awaited, result = [], Job.result

    def interrupted(job):
        awaited.append(job)
        raise KeyboardInterrupt

    monkeypatch.setattr(Job, "result", interrupted)
    with pytest.raises(KeyboardInterrupt):
        DiffGenerator(demo, {"save_output": False}).generate({"prompt": PROMPT, "num_inference_steps": 500})
    with pytest.raises(ImpastoError, match="cancelled"):
        result(*awaited)


def test_remote_mode_is_refused():
    with pytest.raises(RequestError, match="local_mode"):
        DiffGenerator.from_pretrained(model_path="demo", local_mode=False)


def test_sglangs_arguments_and_variables(demo, monkeypatch):
    call = QUICK | dict(num_inference_steps=8)
    for name, value in dict(ENABLED="true", RDT="1", WARMUP="2").items():
        monkeypatch.setenv(f"SGLANG_CACHE_DIT_{name}", value)
    with pytest.warns(ImpastoWarning, match=r"SGLANG_CACHE_DIT_ENABLED.*the block cache is on"):
        generator = DiffGenerator.from_pretrained("demo", device="cpu", pin_cpu_memory=True, save_output=False)
    with generator:
        changes = [{"return_frames": True}, {"enable_cache_dit": False}, {"cache_dit_params": {"max_warmup_steps": 5}}]
        skipped = [generator.generate(call | change).metrics["steps_skipped"][0] for change in changes]
        with pytest.raises(RequestError, match=r"3 things must change.*enable_teacache.*enable_upscaling.*hieght"):
            generator.generate(call | dict(enable_teacache=True, enable_upscaling=True, hieght=8))
        assert demo.generate(**call).metrics["steps_skipped"][0] == []  # an Engine reads no variable
    assert skipped == [[2, 3, 4, 6, 7], [], [5, 6, 7]]


def test_one_error_lists_all_the_load_options(monkeypatch, no_weights):
    monkeypatch.setenv("SGLANG_DIFFUSION_CFG_GATE_STEP", "0.5")
    with pytest.raises(RequestError) as caught:
        DiffGenerator.from_pretrained(server_args=dict(model_path="demo", pp_size=2, nnodes=1, dit_precision="fp4"))
    assert [error.field for error in caught.value.errors] == [
        "pp_size",
        "SGLANG_DIFFUSION_CFG_GATE_STEP",
        "dit_precision",
    ]
