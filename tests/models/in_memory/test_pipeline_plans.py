"""Plans pass between a model's files and the pipeline that was loaded from them, and tuning works from memory."""

import gc
import shutil

import diffusers as D
import pytest
import safetensors.torch
import torch

from impasto import Engine, RequestError
from impasto.engine.open_model import open_model
from impasto.models.demo import FOLDER
from impasto.tune.engines import Engines
from impasto.tune.samples import Rows
from impasto.tune.store import Store

from helpers import PROMPT, arrays, same, stock
from loading import load, own_pipeline, write_lora
from tiny import controls, load_modular
from tuning import quick_plan

pytestmark = pytest.mark.filterwarnings("ignore::impasto.ImpastoWarning")

SIZE = dict(height=64, width=64, num_inference_steps=8, max_sequence_length=8)


def on_disk(path):
    return open_model({"model_path": path, "device": "cpu"}).checkpoint.fingerprint


def in_memory(pipe):
    return open_model({}, pipeline=pipe).checkpoint.fingerprint


@pytest.mark.parametrize("family", ["flux", "wan22", "ddpm"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_fingerprint_is_that_of_the_files_in_any_precision(folder, family, dtype):
    assert in_memory(D.DiffusionPipeline.from_pretrained(folder(family), dtype=dtype)) == on_disk(folder(family))


def test_a_modular_pipelines_fingerprint_is_that_of_its_files(folder):
    assert in_memory(load_modular(folder("anima"))) == on_disk(folder("anima"))


def test_tensors_that_loading_renames_keep_the_fingerprint(folder, tmp_path):
    shutil.copytree(folder("ddpm"), tmp_path, dirs_exist_ok=True)
    (file,) = tmp_path.glob("unet/*.safetensors")
    old = {key.replace(".to_q.", ".query."): value.clone() for key, value in safetensors.torch.load_file(file).items()}
    safetensors.torch.save_file(old, file)
    assert in_memory(own_pipeline(tmp_path)) == on_disk(tmp_path) != on_disk(folder("ddpm"))


def test_attachments_keep_the_fingerprint_and_other_weights_change_it(folder, tmp_path):
    shutil.copytree(folder("sd"), tmp_path / "model")
    pipe = D.StableDiffusionControlNetPipeline.from_pretrained(tmp_path / "model", controlnet=controls.controlnet("sd"))
    base = on_disk(folder("sd"))
    pipe.load_lora_weights(write_lora(tmp_path / "lora.safetensors", pipe, 1, parts=("unet",)))
    controls.load_ip_adapter(pipe, controls.save_ip_adapter("sd", tmp_path))
    assert in_memory(pipe) == base
    pipe.fuse_lora()
    assert (fused := in_memory(pipe)) != base
    pipe.unload_lora_weights(), pipe.unload_ip_adapter()
    D.StableDiffusionPipeline.from_pipe(pipe).save_pretrained(tmp_path / "fused")
    assert on_disk(tmp_path / "fused") == fused
    pipe.unet = D.UNet2DConditionModel.from_pretrained(folder("sd"), subfolder="unet")
    pipe.unet.register_to_config(_name_or_path=str(tmp_path / "gone"))
    shutil.rmtree(tmp_path / "model")
    pipe.enable_sequential_cpu_offload(device="cpu")
    assert in_memory(pipe) == base


@pytest.mark.long
def test_a_plan_from_memory_runs_on_the_files_and_is_refused_for_other_weights(tmp_path):
    pipe, request = own_pipeline(FOLDER), dict(prompt=PROMPT, seed=1, **SIZE)
    with Engine.from_pipeline(pipe) as engine:
        plan = quick_plan(engine, **SIZE)
    with Engine.from_pipeline(pipe, cache_plan=plan) as engine, load(FOLDER, cache_plan=plan) as from_files:
        result = engine.generate(**request)
        assert same(arrays(result), arrays(from_files.generate(**request)))
        assert result.metrics["steps_skipped"][0] and not result.warnings
        pipe.load_lora_weights(write_lora(tmp_path / "lora.safetensors", pipe, 1))
        pipe.fuse_lora()
        with pytest.raises(RequestError, match=r"cache_plan: .* has other weights"):
            engine.generate(**request)

    pipe, with_int8 = own_pipeline(FOLDER), plan.model_copy(update={"load_options": {"quantization": "int8-matmul"}})
    with Engine.from_pipeline(pipe, cache_plan=with_int8) as engine, load(FOLDER, cache_plan=with_int8) as from_files:
        assert same(made := arrays(engine.generate(**request)), arrays(from_files.generate(**request)))
        assert not same(made, arrays(result))


@pytest.mark.long
def test_tuning_int8_leaves_the_pipeline_and_the_engine_as_they_were(assumed_times, monkeypatch):
    pipe, tried, get = own_pipeline(FOLDER), [], Engines.get
    right = stock(pipe, 1, prompt=PROMPT, **SIZE)

    def recorded(engines, plan=None):
        tried.append((engine := get(engines, plan))._model.options.quantization)
        return engine

    monkeypatch.setattr(Engines, "get", recorded)
    monkeypatch.setattr(Rows, "TIMED", 1)
    with Engine.from_pipeline(pipe) as engine:
        quick_plan(engine, techniques=["forecast", "int8"], **SIZE)
        assert "int8-matmul" in tried
        assert same(arrays(engine.generate(PROMPT, seed=1, **SIZE)), right)
    assert same(stock(pipe, 1, prompt=PROMPT, **SIZE), right)


def test_stored_runs_serve_only_the_state_of_the_pipeline_that_made_them(folder, tmp_path):
    pipe = own_pipeline(folder("sd"))
    with Engine.from_pipeline(pipe) as engine:
        for change in (lambda: pipe.enable_freeu(1, 1, 2, 2), lambda: setattr(pipe, "scheduler", D.DDIMScheduler())):
            Store(engine.processor).write(b"a run", "key")
            engine.follow_pipeline()
            assert (store := Store(engine.processor)).has("key")
            change()
            engine.follow_pipeline()
            assert not Store(engine.processor).has("key")
    del engine
    gc.collect()
    assert not store.folder.exists()
