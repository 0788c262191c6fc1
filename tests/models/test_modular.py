"""Checkpoints that exist only as a ModularPipeline."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from impasto import Engine, ModelError, RequestError

import tiny
from helpers import arrays, close, same


def stock(pipe, seed, **call):
    state = pipe(generator=torch.Generator().manual_seed(seed), output_type="pil", **call)
    return [np.asarray(state.get(name)[0]) for name in ("images", "videos", "audio") if state.get(name) is not None]


@pytest.mark.parametrize("family", tiny.MODULAR_CALLS)
def test_equals_stock(family, engine, folder, capsys):
    call = tiny.MODULAR_CALLS[family]
    result = engine(family).generate(seed=3, diffusers_kwargs=call)
    assert "it/s" not in capsys.readouterr().err
    assert same(arrays(result), stock(tiny.load_modular(folder(family)), 3, **call))


def test_guidance_goes_to_each_jobs_own_guider(engine, folder):
    call, pipe = tiny.MODULAR_CALLS["anima"], tiny.load_modular(folder("anima"))
    jobs = {scale: engine("anima").submit(seed=0, guidance_scale=scale, **call) for scale in (9, None, 2)}
    assert jobs[None].result().request.guidance_scale == 4
    for scale, job in jobs.items():
        pipe.update_components(guider=pipe.guider.new(guidance_scale=scale or 4))
        assert close(arrays(job.result()), stock(pipe, 0, **call))
    assert not same(arrays(jobs[9].result()), arrays(jobs[2].result()))


def test_inpainting(engine, folder):
    call = tiny.MODULAR_CALLS["qwenimage-modular"] | dict(image=tiny.GRADIENT, mask_image=tiny.GRADIENT.rotate(90))
    result = engine("qwenimage-modular").generate(seed=0, diffusers_kwargs=call)
    assert same(arrays(result), stock(tiny.load_modular(folder("qwenimage-modular")), 0, **call))


def test_arguments_without_effect_are_refused(engine):
    with pytest.raises(RequestError, match="strength: has no effect without an image"):
        engine("anima").submit(prompt="a", strength=0.3)
    with pytest.raises(RequestError, match="output_type: "):
        engine("anima").submit(prompt="a", output_type="latent")
    with pytest.raises(RequestError, match="has no argument sigma; did you mean sigmas"):
        engine("anima").submit(prompt="a", diffusers_kwargs={"sigma": 1})


def test_a_component_that_fails_to_load_is_an_error(folder, tmp_path):
    model = shutil.copytree(folder("anima"), tmp_path / "model")
    next((model / "vae").glob("*.safetensors")).write_bytes(b"broken")
    with pytest.raises(ModelError, match="Unable to load vae"):
        Engine.from_pretrained(model)


def test_custom_blocks_need_trust_remote_code(folder, tmp_path):
    model = shutil.copytree(folder("anima"), tmp_path / "model")
    stock_blocks = json.loads((model / "modular_model_index.json").read_text())["_blocks_class_name"]
    code = (
        f"import diffusers\nopen({str(tmp_path / 'ran')!r}, 'w').close()\nclass Own(diffusers.{stock_blocks}): pass\n"
    )
    (model / "own_blocks.py").write_text(code)
    (model / "modular_config.json").write_text(json.dumps({"auto_map": {"ModularPipelineBlocks": "own_blocks.Own"}}))
    with pytest.raises(ModelError, match="--trust-remote-code"):
        Engine.from_pretrained(model)
    assert not (tmp_path / "ran").exists()
    with Engine.from_pretrained(model, trust_remote_code=True, device="cpu") as engine:
        assert type(engine._model.pipeline.blocks).__name__ == "Own"
        assert engine.generate(**tiny.MODULAR_CALLS["anima"]).images


def test_components_in_another_repository(cli, engine, folder):
    index = json.loads((folder("anima") / "modular_model_index.json").read_text())
    for entry in index.values():
        if isinstance(entry, list):
            entry[2]["pretrained_model_name_or_path"] = str(folder("anima"))
    Path("index").mkdir()
    Path("index/modular_model_index.json").write_text(json.dumps(index))
    assert "Whether the whole model fits is not known" in cli("info", "index").out
    call = dict(tiny.MODULAR_CALLS["anima"], seed=0)
    with Engine.from_pretrained("index", device="cpu") as pointing:
        assert same(arrays(pointing.generate(**call)), arrays(engine("anima").generate(**call)))
