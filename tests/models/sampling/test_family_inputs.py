"""Input images and guidance in the most used model families, compared with stock diffusers."""

import copy

import diffusers as D
import numpy as np
import pytest
import torch
from diffusers.modular_pipelines.minimax_h3 import MiniMaxH3ImageReference
from PIL import Image

from impasto import RequestError

import tiny
from helpers import arrays, same, stock, stock_pipeline

pytestmark = pytest.mark.filterwarnings("error::impasto.ImpastoWarning")

FIRST, SECOND = tiny.GRADIENT, tiny.GRADIENT.rotate(90)


def stock_modular(pipe, seed, **call):
    state = pipe(generator=torch.Generator().manual_seed(seed), output_type="pil", **call)
    return [np.asarray(state.get(name)[0]) for name in ("images", "videos", "audio") if state.get(name) is not None]


@pytest.fixture
def files(tmp_path):
    FIRST.save(tmp_path / "first.png")
    SECOND.save(tmp_path / "second.png")
    return [str(tmp_path / "first.png"), str(tmp_path / "second.png")]


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(("family", "stem"), [("zimage", "ZImage"), ("sdxl", "StableDiffusionXL")])
def test_an_image_and_a_mask(family, stem, masked, engine, folder, files):
    mask = Image.new("L", (64, 64))
    mask.paste(255, (0, 0, 32, 64))
    call = dict(tiny.CALLS[family] if masked else tiny.BASE, strength=0.75)
    result = engine(family).generate(seed=1, image_path=files[0], mask_path=mask if masked else None, **call)
    pipe = stock_pipeline(folder(family), getattr(D, f"{stem}{'Inpaint' if masked else 'Img2Img'}Pipeline"))
    assert same(arrays(result), stock(pipe, 1, image=FIRST, **({"mask_image": mask} if masked else {}), **call))


def test_qwen_image_21_edits_with_two_images(engine, folder, files):
    call = tiny.CALLS["qwenimage21"]
    result = engine("qwenimage21").generate(seed=1, image_path=files, diffusers_kwargs=call)
    assert same(arrays(result), stock(stock_pipeline(folder("qwenimage21")), 1, image=[FIRST, SECOND], **call))


@pytest.mark.parametrize(("family", "count"), [("flux3", 2), ("flux3-distilled", 1)])
def test_flux3_takes_references(family, count, engine, folder, files):
    call = tiny.MODULAR_CALLS[family]
    ours = arrays(engine(family).generate(seed=1, image_path=files[:count], diffusers_kwargs=call))
    assert same(ours, stock_modular(tiny.load_modular(folder(family)), 1, image=[FIRST, SECOND][:count], **call))
    assert not same(ours, arrays(engine(family).generate(seed=1, diffusers_kwargs=call)))


def test_flux3_has_a_scheduler_although_its_index_names_none(engine, folder):
    call, pipe = tiny.MODULAR_CALLS["flux3"], tiny.load_modular(folder("flux3"))
    settings = dict(use_flow_sigmas=True, prediction_type="flow_prediction", flow_shift=2.0)
    pipe.update_components(scheduler=D.UniPCMultistepScheduler(**settings))
    result = engine("flux3").generate(seed=1, scheduler="uni_pc", flow_shift=2, diffusers_kwargs=call)
    assert same(arrays(result), stock_modular(pipe, 1, **call))


def test_minimax_h3_takes_keyframes(engine, folder, files):
    call = dict(tiny.MODULAR_CALLS["minimax-h3"], num_inference_steps=3)
    ours = engine("minimax-h3").generate(seed=1, image_path=files[0], diffusers_kwargs={"last_image": files[1]}, **call)
    pipe = tiny.load_modular(folder("minimax-h3"))
    assert same(arrays(ours), stock_modular(pipe, 1, image=FIRST, last_image=SECOND, **call))
    assert (ours.fps, ours.sample_rate) == (24, 8000)


def test_minimax_h3_takes_reference_images_from_files(engine, folder, files):
    call = dict(prompt="a red fox", num_inference_steps=3, height=32, width=32)
    ours = engine("minimax-h3").generate(seed=1, diffusers_kwargs={"references": files}, **call)
    references = [MiniMaxH3ImageReference.from_file(file) for file in files]
    pipe = tiny.load_modular(folder("minimax-h3"))
    assert same(arrays(ours), stock_modular(pipe, 1, references=references, num_frames=124, **call))


def test_hunyuan_video_15_starts_from_an_image_with_the_guidance_asked_for(engine, folder, files):
    family, call = "hunyuanvideo15-i2v", dict(tiny.BASE, num_frames=5, num_inference_steps=2)
    pipe = copy.copy(stock_pipeline(folder(family)))
    usual = stock(pipe, 1, image=FIRST, **call)
    pipe.guider = pipe.guider.new(guidance_scale=2.0)
    guided = arrays(engine(family).generate(seed=1, image_path=files[0], guidance_scale=2, **call))
    assert same(guided, stock(pipe, 1, image=FIRST, **call)) and not same(guided, usual)
    assert same(arrays(engine(family).generate(seed=1, image_path=files[0], **call)), usual)


@pytest.mark.parametrize("family", ["krea2", "hunyuanvideo15"])
def test_weights_that_take_no_image_refuse_one(family, engine):
    with pytest.raises(RequestError, match=r"image_path: .* does not take it"):
        engine(family).submit("a", image_path=FIRST)
