"""Tests of `DiffGenerator`, the drop-in for SGLang Diffusion's Python API."""

import numpy as np
import pytest
from PIL import Image

from impasto import DiffGenerator, ImpastoError, ImpastoWarning, RequestError
from impasto.engine.job import Job

import tiny
from helpers import PROMPT, QUICK, stock_pipeline
from loading import write_lora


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
    assert [(result.prompt_index, result.size) for result in two] == [(n, (*expected.size[::-1], 1)) for n in (0, 1)]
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


def test_what_has_no_counterpart_is_refused_or_named(demo):
    generator = DiffGenerator(demo, {"save_output": False})
    with pytest.raises(RequestError, match="server_args: should be a dict"):
        DiffGenerator.from_server_args(object())
    with pytest.raises(RequestError, match="generate_action"):
        generator.generate_action({})
    with pytest.raises(RequestError, match="lora_alpha"):
        generator.set_lora("a", "a.safetensors", lora_alpha=4)
    with pytest.warns(ImpastoWarning, match="cache_dit_params: no effect here"):
        generator.generate(QUICK | {"cache_dit_params": {"max_warmup_steps": 1}})


def test_the_lora_methods_choose_for_later_requests(folder, tmp_path):
    a, b = (str(tmp_path / f"{name}.safetensors") for name in "ab")
    for seed, file in enumerate((a, b)):
        write_lora(file, stock_pipeline(folder("wan22")), seed)
    call = {"diffusers_kwargs": tiny.CALLS["wan22"], "seed": 0}
    with DiffGenerator.from_server_args(dict(model_path=folder("wan22"), lora_path=a, save_output=False)) as generator:
        seen = set()

        def check(**loras):
            frames = np.array(generator.generate(call).frames)
            assert np.array_equal(frames, generator.engine.generate(**call, **loras).frames[0])
            seen.add(frames.tobytes())

        experts = dict(lora_path=[a, b], lora_target=["transformer", "transformer_2"])
        check(lora_path=a)
        generator.set_lora("b", tmp_path / "b.safetensors", target="transformer_2", strength=0.5)
        check(**experts, lora_scale=[1, 0.5])
        generator.unmerge_lora_weights("transformer")
        check(**experts, lora_scale=[0, 0.5])
        status = generator.list_loras()
        assert status["loaded_adapters"] == [dict(nickname="default", path=a), dict(nickname="b", path=b)]
        assert status["active"] == {
            "transformer_2": [dict(nickname="b", path=b, strength=0.5, nicknames=["b"], strengths=[0.5])]
        }
        generator.merge_lora_weights(strength=2)
        for bad, field in (({}, "lora_nickname"), (dict(lora_path="none.safetensors"), "lora_path")):
            with pytest.raises(RequestError, match=field):
                generator.set_lora("c", **bad)
        check(**experts, lora_scale=2)
        generator.set_lora(["default", "b"])
        check(lora_path=[a, b])
        generator.unmerge_lora_weights()
        check(lora_path=[])
    assert len(seen) == 6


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
